//! Text on its way to a terminal.

use std::time::Duration;

use chrono::{DateTime, Utc};

type Time = DateTime<Utc>;

/// Replaces what a terminal would act on, or what would reorder the line, with something visible.
pub fn clean(text: &str) -> String {
    let visible = |c: char| match c {
        '\n' | '\r' | '\t' => ' ',
        '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{2028}' | '\u{2029}' => '\u{fffd}',
        '\u{200e}' | '\u{200f}' | '\u{061c}' => '\u{fffd}',
        c if c.is_control() => '\u{fffd}',
        c => c,
    };
    text.chars().map(visible).collect()
}

/// `1 pod`, `2 pods`.
pub fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or(u64::MAX);
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A word of a command that is printed to be pasted into a shell.
pub fn shell_word(word: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_=/.:@,".contains(c);
    if !word.is_empty() && word.chars().all(is_plain) {
        return word.to_owned();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}

/// Two units at most: `8s`, `2m10s`, `4h12m`, `3d2h`.
pub fn span(span: Duration) -> String {
    let seconds = span.as_secs();
    let (big, small) = match seconds {
        0..60 => return format!("{seconds}s"),
        60..3600 => ((seconds / 60, "m"), (seconds % 60, "s")),
        3600..86400 => ((seconds / 3600, "h"), (seconds / 60 % 60, "m")),
        _ => ((seconds / 86400, "d"), (seconds / 3600 % 24, "h")),
    };
    if small.0 == 0 {
        format!("{}{}", big.0, big.1)
    } else {
        format!("{}{}{}{}", big.0, big.1, small.0, small.1)
    }
}

/// The time from `earlier` to `later`, or `0s` if that is negative.
pub fn between(earlier: Time, later: Time) -> String {
    span((later - earlier).to_std().unwrap_or_default())
}

/// The local time of day.
pub fn clock(time: Time) -> String {
    time.with_timezone(&chrono::Local)
        .format("%H:%M:%S")
        .to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escape_sequences_and_overrides_stay_text() {
        assert_eq!(
            clean("a\u{1b}[2J\u{9b}b\n\u{202e}日本"),
            "a\u{fffd}[2J\u{fffd}b \u{fffd}日本"
        );
    }

    #[test]
    fn spans_have_two_units_at_most() {
        assert_eq!(
            [8, 130, 600, 15125, 266_400].map(|it| span(Duration::from_secs(it))),
            ["8s", "2m10s", "10m", "4h12m", "3d2h"]
        );
    }
}

//! Text on its way to a terminal.

mod hints;

use std::time::Duration;

use chrono::{DateTime, Utc};
pub use hints::{Place, rewrite_commands};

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

/// Text for a line or a table cell of Markdown, in which nothing is a link, a mention or markup.
pub fn markdown(text: &str) -> String {
    let text = clean(text);
    if text.is_empty() {
        return text;
    }
    // Escapes would not keep GitHub from linking `@name` or `#1`, but a code span does. Its fence
    // must be longer than any run of backquotes inside.
    let longest = text.split(|c| c != '`').map(str::len).max();
    let fence = "`".repeat(longest.unwrap_or(0) + 1);
    let pad = if text.contains('`') { " " } else { "" };
    // A table is split at `|` before code spans are read. After a backslash, ours would be lost.
    let text = text.replace("\\|", "\\ |").replace('|', "\\|");
    format!("{fence}{pad}{text}{pad}{fence}")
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

/// One unit, and no seconds, so that it seldom changes: `<1m`, `5m`, `3h`, `12d`.
pub fn age(earlier: Time, later: Time) -> String {
    match (later - earlier).num_minutes() {
        ..1 => "<1m".to_owned(),
        minutes @ 1..60 => format!("{minutes}m"),
        minutes @ 60..1440 => format!("{}h", minutes / 60),
        minutes => format!("{}d", minutes / 1440),
    }
}

/// How long [`age`] stays as it is.
pub fn until_older(earlier: Time, later: Time) -> Duration {
    let seconds = (later - earlier).num_seconds().max(0).unsigned_abs();
    let unit = match seconds {
        ..3600 => 60,
        3600..86400 => 3600,
        _ => 86400,
    };
    Duration::from_secs(unit - seconds % unit)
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
    fn markdown_stays_text() {
        assert_eq!(markdown("[a](b) <i>\n@sam"), "`[a](b) <i> @sam`");
        assert_eq!(markdown(r"``a` | b\|c"), r"``` ``a` \| b\ \|c ```");
    }

    #[test]
    fn spans_have_two_units_at_most() {
        assert_eq!(
            [8, 130, 600, 15125, 266_400].map(|it| span(Duration::from_secs(it))),
            ["8s", "2m10s", "10m", "4h12m", "3d2h"]
        );
    }
}

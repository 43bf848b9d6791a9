//! A time on the command line, as `--since` and `--until` take it.

use std::str::FromStr;

use chrono::{DateTime, Local, NaiveDateTime, TimeDelta};

use crate::api::{Span, Time};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Moment {
    /// From now, in whichever direction the flag means.
    Relative(TimeDelta),
    At(Time),
}

impl FromStr for Moment {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let span = text.parse::<Span>().ok();
        if let Some(delta) = span.and_then(|it| TimeDelta::from_std(it.0).ok()) {
            return Ok(Self::Relative(delta));
        }
        if let Ok(time) = DateTime::parse_from_rfc3339(text) {
            return Ok(Self::At(time.to_utc()));
        }
        let spaced = text.replacen('T', " ", 1);
        let local = ["", ":00", " 00:00:00"].into_iter().find_map(|rest| {
            NaiveDateTime::parse_from_str(&format!("{spaced}{rest}"), "%Y-%m-%d %H:%M:%S").ok()
        });
        let time = local.and_then(|it| it.and_local_timezone(Local).earliest());
        time.map(|it| Self::At(it.to_utc())).ok_or_else(|| {
            "write a duration such as 2h or 3d, a local time such as 2027-01-04 or \
             '2027-01-04 09:00', or 2027-01-04T09:00:00Z"
                .to_owned()
        })
    }
}

impl Moment {
    pub fn before(self, now: Time) -> Time {
        match self {
            Self::Relative(delta) => now.checked_sub_signed(delta).unwrap_or_default(),
            Self::At(time) => time,
        }
    }

    /// None if that is beyond the calendar.
    pub fn after(self, now: Time) -> Option<Time> {
        match self {
            Self::Relative(delta) => now.checked_add_signed(delta),
            Self::At(time) => Some(time),
        }
    }
}

#[cfg(test)]
mod tests {
    use chrono::TimeZone;

    use super::*;

    #[test]
    fn it_is_a_duration_a_local_time_or_an_exact_one() {
        let local = |hour| {
            Moment::At(
                Local
                    .with_ymd_and_hms(2027, 1, 4, hour, 0, 0)
                    .unwrap()
                    .to_utc(),
            )
        };
        let exact = Moment::At("2027-01-04T08:00:00Z".parse().unwrap());
        for (text, expected) in [
            ("90m", Some(Moment::Relative(TimeDelta::minutes(90)))),
            ("2027-01-04", Some(local(0))),
            ("2027-01-04 09:00", Some(local(9))),
            ("2027-01-04T09:00", Some(local(9))),
            ("2027-01-04T09:00:00+01:00", Some(exact)),
            ("2027-02-30", None),
            ("Monday", None),
        ] {
            assert_eq!(text.parse().ok(), expected, "{text}");
        }
    }
}

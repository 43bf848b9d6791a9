//! Percentages, pod counts and durations, as people write them.

use std::{borrow::Cow, fmt, marker::PhantomData, str::FromStr, time::Duration};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// 0 to 100.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Percent(u8);

impl Percent {
    pub const ZERO: Self = Self(0);
    pub const ALL: Self = Self(100);

    pub fn get(self) -> u8 {
        self.0
    }

    /// This share of `total`, rounded up: 10% of 11 is 2.
    pub fn of(self, total: u32) -> u32 {
        u32::try_from((u64::from(total) * u64::from(self.0)).div_ceil(100)).unwrap_or(total)
    }

    /// `part` of `whole` as the nearest percentage. It is 0 or 100 only if that is exact, because
    /// those mean that one side gets nothing.
    pub fn share(part: u64, whole: u64) -> Self {
        if part == 0 {
            Self::ZERO
        } else if part >= whole {
            Self::ALL
        } else {
            let nearest = (u128::from(part) * 100 + u128::from(whole) / 2) / u128::from(whole);
            Self(nearest.clamp(1, 99) as u8)
        }
    }
}

impl FromStr for Percent {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.strip_suffix('%').unwrap_or(text).trim().parse() {
            Ok(value @ 0..=100) => Ok(Self(value)),
            _ => Err(format!(
                "{text:?} is not a whole percentage from 0% to 100%, such as 25%"
            )),
        }
    }
}

impl fmt::Display for Percent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}%", self.0))
    }
}

/// A percentage that may exceed 100.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ratio(u32);

impl Ratio {
    pub fn fraction(self) -> f64 {
        f64::from(self.0) / 100.0
    }
}

impl FromStr for Ratio {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let whole = text.strip_suffix('%').unwrap_or(text).trim().parse();
        whole
            .map(Self)
            .map_err(|_| format!("{text:?} is not a whole percentage, such as 20%"))
    }
}

impl fmt::Display for Ratio {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}%", self.0))
    }
}

/// The value of a shared check's parameter. A number is kept as text too.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Parameter(pub String);

impl FromStr for Parameter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(Self(text.to_owned()))
    }
}

/// A number of pods, or a share of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Amount {
    Count(u32),
    Share(Percent),
}

impl Amount {
    pub fn of(self, total: u32) -> u32 {
        match self {
            Self::Count(count) => count.min(total),
            Self::Share(share) => share.of(total),
        }
    }
}

impl Default for Amount {
    fn default() -> Self {
        Self::Count(0)
    }
}

impl FromStr for Amount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.ends_with('%') {
            return text.parse().map(Self::Share);
        }
        text.parse()
            .map(Self::Count)
            .map_err(|_| format!("{text:?} is neither a count such as 2 nor a share such as 20%"))
    }
}

impl Serialize for Amount {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Count(count) => count.serialize(serializer),
            Self::Share(share) => share.serialize(serializer),
        }
    }
}

/// A duration such as `90s` or `1h30m`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Span(pub Duration);

impl Span {
    /// Keeps all arithmetic on deadlines far from overflow.
    pub const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);

    pub const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // The parser reads `5M` as five months, which nobody means here.
        let parsed = if text.contains('M') {
            None
        } else {
            humantime::parse_duration(text).ok()
        };
        match parsed {
            Some(span) if span <= Self::LONGEST => Ok(Self(span)),
            Some(_) => Err(format!("{text:?} is longer than a year")),
            None => Err(format!(
                "{text:?} is not a duration with a unit, such as 30s, 5m or 1h30m"
            )),
        }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seconds = self.0.as_secs();
        let millis = u64::from(self.0.subsec_millis());
        let parts = [
            (seconds / 3600, "h"),
            (seconds / 60 % 60, "m"),
            (seconds % 60, "s"),
            (millis, "ms"),
        ];
        let text: String = parts
            .iter()
            .filter(|(n, _)| *n > 0)
            .map(|(n, unit)| format!("{n}{unit}"))
            .collect();
        f.pad(if text.is_empty() { "0s" } else { &text })
    }
}

/// What ends a step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Pause {
    #[default]
    Manual,
    For(Span),
}

impl Pause {
    pub const NONE: Self = Self::For(Span(Duration::ZERO));
}

impl FromStr for Pause {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text == "manual" {
            return Ok(Self::Manual);
        }
        text.parse()
            .map(Self::For)
            .map_err(|error| format!("{error}, nor \"manual\""))
    }
}

impl fmt::Display for Pause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Manual => f.pad("manual"),
            Self::For(span) => span.fmt(f),
        }
    }
}

/// Reads any scalar through `FromStr`, so that `10` and `"10"` give the same value or the same
/// error.
struct Scalar<T>(&'static str, PhantomData<T>);

impl<T: FromStr<Err = String>> de::Visitor<'_> for Scalar<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
        self.visit_str(&format!("{number:?}"))
    }
}

macro_rules! scalar {
    ($name:ident, $expected:literal, $schema:tt) => {
        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_any(Scalar($expected, PhantomData))
            }
        }

        impl JsonSchema for $name {
            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    };
}

scalar!(Percent, "a percentage such as 25%", {
    "type": ["string", "integer"], "pattern": "^(100|[0-9]{1,2})%?$", "minimum": 0, "maximum": 100
});
scalar!(Ratio, "a percentage such as 20%", {
    "type": ["string", "integer"], "pattern": "^[0-9]{1,9}%?$", "minimum": 0
});
scalar!(Amount, "a count such as 2, or a share such as 20%", {
    "type": ["string", "integer"], "pattern": "^([0-9]+|(100|[0-9]{1,2})%)$", "minimum": 0
});
scalar!(Parameter, "text", {"type": ["string", "number"]});
scalar!(Span, "a duration such as 30s", {
    "type": "string", "pattern": "^(0|([0-9.]+(ms|s|m|h|d))+)$"
});
scalar!(Pause, "\"manual\", or a duration such as 5m", {
    "type": "string", "pattern": "^(manual|0|([0-9.]+(ms|s|m|h|d))+)$"
});

macro_rules! serialize_as_text {
    ($($name:ident),*) => {$(
        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }
    )*};
}

serialize_as_text!(Percent, Ratio, Span, Pause);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_of_pods_round_up() {
        for (amount, total, pods) in [("10%", 11, 2), ("1%", 3, 1), ("50%", 0, 0), ("7", 3, 3)] {
            assert_eq!(
                amount.parse::<Amount>().unwrap().of(total),
                pods,
                "{amount} of {total}"
            );
        }
    }

    #[test]
    fn a_share_is_zero_or_all_only_when_exact() {
        let shares = [(0, 5), (1, 1000), (1, 3), (999, 1000), (5, 5)];
        assert_eq!(
            shares.map(|(a, b)| Percent::share(a, b).get()),
            [0, 1, 33, 99, 100]
        );
    }

    #[test]
    fn durations_read_back_as_written() {
        for text in ["0s", "500ms", "1m30s", "48h"] {
            assert_eq!(text.parse::<Span>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn ambiguous_values_are_refused() {
        for text in ["5", "5M", "-1s", "", "999999h"] {
            assert!(text.parse::<Span>().is_err(), "{text}");
        }
        for text in ["101%", "0.5", "-1", "ten"] {
            assert!(text.parse::<Percent>().is_err(), "{text}");
        }
    }
}

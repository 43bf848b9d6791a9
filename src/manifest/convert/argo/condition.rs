//! The conditions of Argo's expression language that amount to limits on one number.

/// The values that pass. Both ends are inclusive.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Range {
    pub min: Option<f64>,
    pub max: Option<f64>,
    /// Both an empty result and NaN pass. A check cannot tell the two apart, so if a condition
    /// passes only one of them, both hold the step.
    pub passes_without_data: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Comparison {
    Below,
    AtMost,
    Equal,
    Unequal,
    AtLeast,
    Above,
}

use Comparison::*;

/// Each operator, its meaning, and its meaning with the sides swapped. `<=` must be tried before
/// `<`.
const OPERATORS: [(&str, Comparison, Comparison); 6] = [
    ("<=", AtMost, AtLeast),
    (">=", AtLeast, AtMost),
    ("==", Equal, Equal),
    ("!=", Unequal, Unequal),
    ("<", Below, Above),
    (">", Above, Below),
];
const RESULTS: [&str; 4] = [
    "result",
    "result[0]",
    "asFloat(result)",
    "asFloat(result[0])",
];
const EMPTY: [&str; 1] = ["len(result)==0"];
const NAN: [&str; 2] = ["isNaN(result)", "isNaN(result[0])"];
const HAS_DATA: [&str; 5] = [
    "len(result)>0",
    "len(result)!=0",
    "len(result)==1",
    "!isNaN(result)",
    "!isNaN(result[0])",
];

/// Reads a `successCondition`: limits joined by `&&`, with optional `||` alternatives for missing
/// data. None for any other form.
pub fn success(text: &str) -> Option<Range> {
    let text = compact(text);
    let alternatives: Vec<_> = text.split("||").collect();
    let has = |guards: &[&str]| alternatives.iter().any(|it| guards.contains(it));
    let mut rest = alternatives
        .iter()
        .filter(|it| !EMPTY.contains(it) && !NAN.contains(it));
    let (Some(limits), None) = (rest.next(), rest.next()) else {
        return None;
    };
    let mut range = Range {
        passes_without_data: has(&EMPTY) && has(&NAN),
        ..Range::default()
    };
    for term in without_brackets(limits)
        .split("&&")
        .filter(|it| !HAS_DATA.contains(it))
    {
        range.narrow(comparison(term)?)?;
    }
    range.min.or(range.max).map(|_| range)
}

/// Reads a `failureCondition`, which is limits joined by `||`, as the range that does not fail.
/// Missing data holds the step, whatever the condition says of it.
pub fn failure(text: &str) -> Option<Range> {
    let text = compact(text);
    let mut range = Range::default();
    for alternative in text
        .split("||")
        .filter(|it| !EMPTY.contains(it) && !NAN.contains(it))
    {
        let mut terms = without_brackets(alternative)
            .split("&&")
            .filter(|it| !HAS_DATA.contains(it));
        let (Some(term), None) = (terms.next(), terms.next()) else {
            return None;
        };
        let (sign, limit) = comparison(term)?;
        let opposite = match sign {
            Below => AtLeast,
            AtMost => Above,
            Equal => Unequal,
            Unequal => Equal,
            AtLeast => Below,
            Above => AtMost,
        };
        range.narrow((opposite, limit))?;
    }
    range.min.or(range.max).map(|_| range)
}

/// Removes white space, and writes `and` and `or` as operators.
fn compact(text: &str) -> String {
    let word = |it| match it {
        "and" => "&&",
        "or" => "||",
        _ => it,
    };
    text.split_whitespace().map(word).collect()
}

/// Strips outer brackets, even if they are not a pair, as in `(a) && (b)`. The terms that this
/// leaves do not parse as comparisons, so the condition is refused and never misread.
fn without_brackets(text: &str) -> &str {
    text.strip_prefix('(')
        .and_then(|it| it.strip_suffix(')'))
        .unwrap_or(text)
}

fn comparison(term: &str) -> Option<(Comparison, f64)> {
    let (sides, plain, swapped) = OPERATORS
        .into_iter()
        .find_map(|(sign, plain, swapped)| Some((term.split_once(sign)?, plain, swapped)))?;
    let (sign, number) = match sides {
        (left, right) if RESULTS.contains(&left) => (plain, right),
        (left, right) if RESULTS.contains(&right) => (swapped, left),
        _ => return None,
    };
    Some((sign, number.parse().ok().filter(|it: &f64| it.is_finite())?))
}

impl Range {
    /// A strict limit becomes the next number inside it, so that `errors < 1` still fails on one
    /// error.
    fn narrow(&mut self, (sign, limit): (Comparison, f64)) -> Option<()> {
        let (min, max) = match sign {
            Below => (None, Some(limit.next_down())),
            AtMost => (None, Some(limit)),
            Equal => (Some(limit), Some(limit)),
            Unequal => return None,
            AtLeast => (Some(limit), None),
            Above => (Some(limit.next_up()), None),
        };
        self.min = self.min.into_iter().chain(min).reduce(f64::max);
        self.max = self.max.into_iter().chain(max).reduce(f64::min);
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_condition_is_read_exactly_or_not_at_all() {
        let range = |min, max, passes_without_data| {
            Some(Range {
                min,
                max,
                passes_without_data,
            })
        };
        for (text, wanted) in [
            ("result[0] >= 0.95", range(Some(0.95), None, false)),
            ("result < 1", range(None, Some(0.9999999999999999), false)),
            ("0.5 >= asFloat(result[0])", range(None, Some(0.5), false)),
            ("result[0] == 0", range(Some(0.0), Some(0.0), false)),
            (
                "len(result) > 0 and result[0] >= 1 && result[0] <= 9",
                range(Some(1.0), Some(9.0), false),
            ),
            (
                "len(result) == 0 || result[0] <= 2",
                range(None, Some(2.0), false),
            ),
            (
                "len(result) == 0 || isNaN(result[0]) || result[0] <= 2",
                range(None, Some(2.0), true),
            ),
            ("result[0] < 1 || result[0] > 9", None),
            ("(result[0] > 1) && (result[0] < 9)", None),
            ("result[0] != 0", None),
            ("result[1] > 0", None),
            ("result[0] < inf", None),
            ("all(result, {# < 1})", None),
            ("", None),
        ] {
            assert_eq!(success(text), wanted, "{text}");
        }
        for (text, wanted) in [
            ("result[0] > 5", range(None, Some(5.0), false)),
            (
                "result[0] < 1 or result[0] > 9",
                range(Some(1.0), Some(9.0), false),
            ),
            (
                "len(result) > 0 && result[0] != 0",
                range(Some(0.0), Some(0.0), false),
            ),
            ("result[0] > 1 && result[0] < 9", None),
            ("result[0] == 1", None),
        ] {
            assert_eq!(failure(text), wanted, "{text}");
        }
    }
}

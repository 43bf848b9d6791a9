//! From an answer to Pass, Fail, NoData or Error.

use super::probe::Answer;
use crate::api::{Check, Judgement, Measurement, OnNoData, Prometheus, Time};

/// Four significant digits, with no exponent where a person would not write one.
pub fn number(value: f64) -> String {
    match value.abs() {
        f64::MAX => format!("{}Inf", if value < 0.0 { "-" } else { "+" }),
        0.0 | 1e-6..1e12 => {
            let rounded: f64 = format!("{value:.3e}").parse().unwrap_or(value);
            (if value.abs() >= 1000.0 {
                value.round()
            } else {
                rounded
            })
            .to_string()
        }
        _ => format!("{value:.3e}"),
    }
}

/// `max 0.01`, `stable +20% +0.02`
pub fn limits(it: &Prometheus) -> String {
    let relative = it.vs_stable.iter().flat_map(|vs| {
        [('+', vs.max_increase), ('-', vs.max_decrease)]
            .into_iter()
            .filter_map(|(sign, ratio)| {
                let slack = if vs.slack > 0.0 {
                    format!(" {sign}{}", number(vs.slack))
                } else {
                    String::new()
                };
                Some(format!("stable {sign}{}{slack}", ratio?))
            })
    });
    let absolute = [("min", it.min), ("max", it.max)]
        .into_iter()
        .filter_map(|(word, it)| Some(format!("{word} {}", number(it?))));
    absolute.chain(relative).collect::<Vec<_>>().join(", ")
}

fn compare(it: &Prometheus, value: Option<f64>, stable: Option<f64>) -> (Judgement, String) {
    let Some(value) = value else {
        return (
            Judgement::NoData,
            "the query gave nothing, or NaN".to_owned(),
        );
    };
    let shown = number(value);
    let beyond = |min: Option<f64>, max: Option<f64>| {
        let below = min
            .filter(|it| value < *it)
            .map(|it| format!("{shown} is below the min of {}", number(it)));
        below.or(max
            .filter(|it| value > *it)
            .map(|it| format!("{shown} is above the max of {}", number(it))))
    };
    match (beyond(it.min, it.max), it.vs_stable, stable) {
        (Some(why), ..) => (Judgement::Fail, why),
        (None, None, _) => (Judgement::Pass, format!("{shown}, with {}", limits(it))),
        (None, Some(_), None) => (
            Judgement::NoData,
            "the query gave nothing for stable, or NaN".to_owned(),
        ),
        (None, Some(vs), Some(stable)) => {
            let room = |ratio: crate::api::Ratio| stable.abs() * ratio.fraction() + vs.slack;
            match beyond(
                vs.max_decrease.map(|it| stable - room(it)),
                vs.max_increase.map(|it| stable + room(it)),
            ) {
                Some(why) => (
                    Judgement::Fail,
                    format!("{why}, as stable has {}", number(stable)),
                ),
                None => (
                    Judgement::Pass,
                    format!("{shown}, and stable has {}", number(stable)),
                ),
            }
        }
    }
}

/// None if the answer counts for nothing.
pub fn measurement(check: &Check, answer: &Answer, at: Time) -> Option<Measurement> {
    let side = |index: usize| match answer {
        // JSON has no infinity.
        Answer::Values(values) => values
            .get(index)
            .copied()
            .flatten()
            .filter(|it| !it.is_nan())
            .map(|it| it.clamp(f64::MIN, f64::MAX)),
        _ => None,
    };
    let (value, stable) = (side(0), side(1));
    let (result, message) = match answer {
        Answer::Values(_) => compare(check.prometheus.as_ref()?, value, stable),
        Answer::Passed(message) => (Judgement::Pass, message.clone()),
        Answer::Failed(message) => (Judgement::Fail, message.clone()),
        Answer::Error(message) => (Judgement::Error, message.clone()),
        Answer::Log(_) | Answer::Outdated => return None,
    };
    let result = match (result, check.on_no_data) {
        (Judgement::NoData, OnNoData::Pass) => Judgement::Pass,
        (Judgement::NoData, OnNoData::Fail) => Judgement::Fail,
        _ => result,
    };
    Some(Measurement {
        at,
        result,
        value,
        stable,
        message: crate::api::clip(&message),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{Judgement::*, *};

    #[test]
    fn only_a_value_within_every_limit_passes_and_only_one_beyond_fails() {
        let (nan, inf) = (Some(f64::NAN), Some(f64::INFINITY));
        let slower = json!({"vsStable": {"maxIncrease": "50%", "slack": 1}});
        for (limits, values, result) in [
            (json!({"max": 0.01}), vec![Some(0.01)], Pass),
            (json!({"max": 0.01}), vec![Some(0.011)], Fail),
            (json!({"max": 0.01}), vec![inf], Fail),
            (json!({"min": 99}), vec![Some(99.0)], Pass),
            (json!({"min": 99}), vec![Some(98.9)], Fail),
            (json!({"min": 99}), vec![None], NoData),
            (json!({"max": 1}), vec![nan], NoData),
            (slower.clone(), vec![Some(4.0), Some(2.0)], Pass),
            (slower.clone(), vec![Some(4.1), Some(2.0)], Fail),
            (slower.clone(), vec![Some(1.0), Some(0.0)], Pass),
            (slower.clone(), vec![Some(0.0), Some(-2.0)], Pass),
            (slower, vec![Some(1.0), nan], NoData),
            (
                json!({"max": 1, "vsStable": {"maxIncrease": "200%"}}),
                vec![Some(2.0), None],
                Fail,
            ),
            (
                json!({"vsStable": {"maxDecrease": "25%"}}),
                vec![Some(2.9), Some(4.0)],
                Fail,
            ),
            (
                json!({"vsStable": {"maxDecrease": "25%"}}),
                vec![Some(9.0), Some(4.0)],
                Pass,
            ),
        ] {
            let mut check = json!({"name": "it", "prometheus": {"query": "q"}});
            json_patch::merge(&mut check["prometheus"], &limits);
            let judged = |on_no_data| {
                let check = Check {
                    on_no_data,
                    ..serde_json::from_value(check.clone()).unwrap()
                };
                measurement(&check, &Answer::Values(values.clone()), Time::UNIX_EPOCH)
                    .unwrap()
                    .result
            };
            let wanted = if result == NoData {
                [NoData, Pass, Fail]
            } else {
                [result; 3]
            };
            assert_eq!(
                [OnNoData::Wait, OnNoData::Pass, OnNoData::Fail].map(judged),
                wanted,
                "{limits} {values:?}"
            );
        }
    }

    #[test]
    fn numbers_are_short() {
        let shown = [0.0, 0.052631, 99.95, 1234.56, -3.0, 1e-9, f64::MAX].map(number);
        assert_eq!(
            shown,
            ["0", "0.05263", "99.95", "1235", "-3", "1.000e-9", "+Inf"]
        );
    }
}

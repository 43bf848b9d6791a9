//! Argo's steps each change one thing. Ours each state everything, so Argo's are folded into them.

use super::analysis;
use crate::{
    api::{Amount, Condition, Match, PathMatch, PathType, Pause, Percent, Span, Step},
    manifest::convert::{
        draft::Draft,
        field::{Field, Flaw},
        stock::Stock,
        text::{comparison, percent},
    },
};

const STRAIGHT_ON: Pause = Pause::For(Span::seconds(0));

/// What Argo's steps so far add up to.
#[derive(Default)]
struct State {
    weight: Percent,
    scale: Option<Amount>,
    /// By the name of their route.
    headers: Vec<(String, Match)>,
    mirror: Option<(String, Percent, Vec<Match>)>,
}

impl State {
    /// None while there is nothing to run. With a router that is a pod without traffic.
    fn step(&self, has_router: bool) -> Option<Step> {
        let step = Step {
            pause: STRAIGHT_ON,
            ..Step::default()
        };
        if !has_router {
            let replicas = Some(Amount::Share(self.weight));
            return (self.weight > Percent::ZERO).then_some(Step { replicas, ..step });
        }
        let step = Step {
            replicas: self.scale,
            weight: Some(self.weight),
            ..step
        };
        Some(match &self.mirror {
            Some((_, share, matches)) => Step {
                mirror: Some(*share),
                matches: matches.clone(),
                ..step
            },
            None => Step {
                matches: self.headers.iter().map(|(_, it)| it.clone()).collect(),
                ..step
            },
        })
    }

    /// Whether the step was one of those that change pods or traffic.
    fn change(&mut self, field: &Field, has_router: bool, whole: u32) -> bool {
        let keys = [
            "setWeight",
            "setCanaryScale",
            "setHeaderRoute",
            "setMirrorRoute",
        ];
        let Some(key) = keys.into_iter().find(|it| field.get(it).exists()) else {
            return false;
        };
        let field = field.get(key);
        let share = |count: u32| Percent::share(count.into(), whole.into());
        let result = match key {
            "setWeight" => {
                self.weight = field.read().map_or(self.weight, share);
                Ok(())
            }
            _ if !has_router => Err(field.flaw("needs a router")),
            "setCanaryScale" => {
                // A step has at least one pod.
                let count = field
                    .get("replicas")
                    .read()
                    .map(|it: u32| Amount::Count(it.max(1)));
                let by_share = || {
                    field
                        .get("weight")
                        .read()
                        .map(|it: u32| Amount::Share(share(it.max(1))))
                };
                self.scale = count
                    .or_else(by_share)
                    .filter(|_| !field.get("matchTrafficWeight").is_true());
                field.ignore(&["matchTrafficWeight"]);
                Ok(())
            }
            "setHeaderRoute" => self.header_route(&field),
            _ => self.mirror_route(&field),
        };
        field.or_lose(result).is_some()
    }

    /// With no match, the step takes its route away.
    fn header_route(&mut self, field: &Field) -> Result<(), Flaw> {
        let name = field.get("name").text().unwrap_or_default();
        self.headers.retain(|(it, _)| *it != name);
        let header = |it: &Field| {
            condition(
                it.get("headerName").text().unwrap_or_default(),
                &it.get("headerValue"),
            )
        };
        let headers: Vec<_> = field
            .get("match")
            .items()
            .iter()
            .map(header)
            .collect::<Result<_, _>>()?;
        if !headers.is_empty() && self.mirror.is_some() {
            return Err(field.flaw("a step cannot both route by a match and mirror"));
        }
        // Routers differ in whether one header is enough. Asking for all lets in no more than any of them does.
        self.headers.extend((!headers.is_empty()).then(|| {
            (
                name,
                Match {
                    headers,
                    ..Match::default()
                },
            )
        }));
        Ok(())
    }

    fn mirror_route(&mut self, field: &Field) -> Result<(), Flaw> {
        let name = field.get("name").text().unwrap_or_default();
        self.mirror.take_if(|(it, ..)| *it == name);
        let share = field.get("percentage").read().map_or(Percent::ALL, percent);
        let matches: Vec<_> = field
            .get("match")
            .items()
            .iter()
            .map(mirrored)
            .collect::<Result<_, _>>()?;
        if matches.is_empty() || share == Percent::ZERO {
            return Ok(());
        }
        if self.mirror.is_some() || !self.headers.is_empty() {
            return Err(field.flaw("a step has one mirror, and cannot also route by a match"));
        }
        self.mirror = Some((name, share, matches));
        Ok(())
    }
}

fn condition(name: String, field: &Field) -> Result<Condition, Flaw> {
    let (r#type, value) =
        comparison(field).ok_or_else(|| field.flaw("needs one of exact, prefix and regex"))?;
    Ok(Condition {
        r#type,
        name,
        value,
    })
}

fn mirrored(field: &Field) -> Result<Match, Flaw> {
    let types = [
        ("exact", PathType::Exact),
        ("prefix", PathType::PathPrefix),
        ("regex", PathType::RegularExpression),
    ];
    let path = |(key, r#type)| {
        Some(PathMatch {
            r#type,
            value: field.get("path").get(key).text()?,
        })
    };
    let headers = field
        .get("headers")
        .entries()
        .into_iter()
        .map(|(name, it)| condition(name.to_owned(), &it));
    Ok(Match {
        method: field.get("method").get("exact").read(),
        path: types.into_iter().find_map(path),
        headers: headers.collect::<Result<_, _>>()?,
        ..Match::default()
    })
}

pub fn add<'a>(draft: &mut Draft<'a>, plan: &Field<'a>, stock: &'a Stock<'a>) {
    let (mut state, has_router) = (State::default(), draft.has_router());
    let whole = plan.get("trafficRouting").get("maxTrafficWeight");
    let total = whole.positive().unwrap_or(100);
    if total > 100 {
        whole.lose("weights are whole percentages, so finer ones are rounded");
    }
    let background = plan.get("analysis");
    let (start, mut from_step) = (background.get("startingStep").positive().unwrap_or(0), 1);
    for (index, field) in (0..).zip(plan.get("steps").items()) {
        let before = field.ledger.count();
        if state.change(&field, has_router, total) {
            draft.steps.extend(state.step(has_router));
        } else if let Some(key) = ["pause", "analysis"]
            .into_iter()
            .find(|it| field.get(it).exists())
        {
            wait(draft, &state, &field.get(key), stock, key == "pause");
        }
        field
            .get("experiment")
            .lose_if_set("no third set of pods is run; vsStable compares the canary with stable");
        field.audit();
        let reached = draft.steps.len().max(1);
        draft
            .gates
            .extend((field.ledger.count() > before).then_some(reached - 1));
        if index <= start {
            from_step = reached;
        }
    }
    analysis::add(draft, &background, stock, from_step);
}

/// A pause or an analysis ends the step before it, or repeats that step if it has its wait already.
fn wait<'a>(
    draft: &mut Draft<'a>,
    state: &State,
    field: &Field<'a>,
    stock: &'a Stock<'a>,
    is_a_pause: bool,
) {
    if draft.steps.last().is_none_or(|it| it.pause != STRAIGHT_ON) {
        draft.steps.push(state.step(draft.has_router()).unwrap_or_else(|| {
            field.lose_in_part(
                "comes before any new pod; here one pod runs by then, and gets its share of traffic",
            );
            Step { replicas: Some(Amount::Count(1)), ..Step::default() }
        }));
    }
    let pause = match is_a_pause {
        true => field
            .get("duration")
            .duration()
            .map_or(Pause::Manual, Pause::For),
        false => Pause::For(analysis::add(draft, field, stock, draft.steps.len())),
    };
    draft
        .steps
        .last_mut()
        .into_iter()
        .for_each(|it| it.pause = pause);
}

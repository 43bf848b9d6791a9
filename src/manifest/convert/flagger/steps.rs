//! Flagger's three strategies: by weight, A/B and blue/green.

use super::{Canary, Provider, matches};
use crate::{
    api::{Amount, Pause, Percent, Span, Step},
    manifest::convert::{
        draft::Draft,
        text::{lasting, percent},
    },
};

/// One is kept free for a mirror.
const MOST_WEIGHTS: usize = 49;
const LADDER: [&str; 4] = [
    "stepWeight",
    "stepWeights",
    "maxWeight",
    "stepWeightPromotion",
];
/// What Flagger runs with no router, unless it is told.
const DEFAULT_ITERATIONS: u32 = 10;

impl Canary<'_> {
    pub(super) fn steps(&self, draft: &mut Draft) {
        let analysis = &self.analysis;
        let iterations = analysis.get("iterations").positive();
        let share = analysis
            .get("mirrorWeight")
            .positive()
            .map_or(Percent::ALL, percent);
        let mirror = analysis.get("mirror").is_true().then_some(share);
        let whole = |count| Step {
            replicas: Some(Amount::Share(Percent::ALL)),
            weight: Some(Percent::ZERO),
            pause: Pause::For(lasting(Span::default(), count, self.interval)),
            ..Step::default()
        };
        // Flagger too ignores the settings of the strategies that it does not run.
        if self.skips_analysis || !draft.has_router() {
            analysis.ignore(&LADDER);
            analysis.ignore(&["match"]);
            draft.steps.extend(
                (!self.skips_analysis).then(|| whole(iterations.unwrap_or(DEFAULT_ITERATIONS))),
            );
            return;
        }
        let mirror =
            mirror.filter(|_| matches!(self.provider, Provider::Istio | Provider::Gateway));
        let conditions = analysis.get("match").items();
        if let Some(count) = iterations {
            analysis.ignore(&LADDER);
            let matches = conditions
                .iter()
                .filter_map(|it| matches::for_canary(it, self.provider))
                .collect();
            draft.steps.push(Step {
                matches,
                mirror: mirror.filter(|_| conditions.is_empty()),
                ..whole(count)
            });
        } else {
            if !conditions.is_empty() {
                analysis
                    .get("match")
                    .lose("weights cannot be limited to the requests that match");
            }
            let mirror = mirror.filter(|_| self.provider == Provider::Istio);
            draft
                .steps
                .extend(mirror.map(|_| Step { mirror, ..whole(1) }));
            let pause = Pause::For(self.interval);
            let step = |weight| Step {
                weight: Some(percent(weight)),
                pause,
                ..Step::default()
            };
            draft.steps.extend(self.weights().into_iter().map(step));
        }
        if draft.steps.iter().any(|it| it.mirror.is_some()) {
            draft.note(
                "Only GET and HEAD are mirrored, unless a match of the step names another method.",
            );
        }
    }

    fn weights(&self) -> Vec<u32> {
        let [step, listed, most, back] = LADDER.map(|it| self.analysis.get(it));
        if back.positive().is_some_and(|it| it < 100) {
            back.lose("traffic returns to the primary at once, when that is ready");
        }
        let (list, most) = (
            listed.read::<Vec<u32>>().unwrap_or_default(),
            most.positive(),
        );
        let most = list.last().copied().or(most).unwrap_or(100).min(100);
        let weights: Vec<u32> = match step.positive() {
            // The last step may overshoot: by 20 up to 50 is 20, 40 and 60.
            Some(step) => (1..=most.div_ceil(step))
                .map(|count| count * step)
                .collect(),
            None => list,
        };
        if weights.is_empty() {
            self.analysis
                .lose_in_part("has no stepWeight, stepWeights or iterations");
        } else if weights.len() > MOST_WEIGHTS {
            self.analysis
                .lose_in_part("has more steps than a Rollout may have, so some are left out");
        }
        weights
            .iter()
            .copied()
            .step_by(weights.len().div_ceil(MOST_WEIGHTS).max(1))
            .collect()
    }
}

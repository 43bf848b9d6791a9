//! How many pods and how much traffic the user has allowed a release so far.

use std::collections::BTreeMap;

use crate::{
    api::{Pace, Percent, Release, Step},
    schedule::Setting,
};

#[derive(Clone, Copy, Default)]
pub struct Limit {
    pub pods: u32,
    pub weight: u64,
}

pub struct Limits {
    setting: Setting,
    /// The plans and sizes since the release in flight began. What one of them allowed may still
    /// be under way.
    plans: Vec<Vec<Step>>,
    sizes: Vec<u32>,
    /// For each release, the last step whose gate a person approved, or whose pause ran its time.
    passed: BTreeMap<u64, usize>,
    /// The weights that people have set, each with the number of its release.
    set: Vec<(u64, Percent)>,
    /// Those that they have continued from. A release has until its next gate to come down.
    let_go: Vec<(u64, Percent)>,
    /// The release that was taken a step back, and its weight until the next approval. A pod that
    /// the later step had asked for may still start.
    back_at: Option<(u64, u64)>,
}

impl Limits {
    pub fn new(setting: Setting, plan: Vec<Step>) -> Self {
        Self {
            setting,
            plans: vec![plan],
            sizes: vec![setting.replicas],
            passed: BTreeMap::new(),
            set: Vec::new(),
            let_go: Vec::new(),
            back_at: None,
        }
    }

    pub fn edit_plan(&mut self, plan: Vec<Step>) {
        self.plans.push(plan);
    }

    pub fn scale(&mut self, replicas: u32) {
        self.sizes.push(replicas);
    }

    pub fn begin(&mut self, release: &Release) {
        self.plans.drain(..self.plans.len() - 1);
        self.sizes.drain(..self.sizes.len() - 1);
        self.sizes.insert(0, release.replicas);
    }

    pub fn pass(&mut self, release: u64, step: usize) {
        let highest = self.passed.entry(release).or_default();
        *highest = step.max(*highest);
        self.let_go.clear();
        self.back_at = None;
    }

    pub fn go_back(&mut self, release: u64, weight: u64) {
        self.back_at = Some((release, weight));
    }

    pub fn set_weight(&mut self, release: u64, weight: Percent) {
        self.set.push((release, weight));
    }

    pub fn let_go_of_weight(&mut self, release: u64, weight: Percent) {
        if let Some(at) = self.set.iter().position(|it| *it == (release, weight)) {
            self.let_go.push(self.set.remove(at));
        }
    }

    pub fn of(&self, release: &Release) -> Limit {
        let mut limit = self.of_furthest_step(release);
        if let Some((_, weight)) = self.back_at.filter(|it| it.0 == release.number) {
            limit.weight = weight;
        }
        limit
    }

    fn of_furthest_step(&self, release: &Release) -> Limit {
        let replicas = self.sizes.iter().copied().max().unwrap_or(0);
        let passed = self.passed.get(&release.number).copied().unwrap_or(0);
        let passed_weight = self
            .plans
            .iter()
            .filter_map(|plan| plan.get(passed.checked_sub(1)?))
            .map(|step| step.weight(replicas))
            .max();
        let mut limit = Limit::default();
        for plan in &self.plans {
            // An edited plan goes on with its first step that is larger than the one passed.
            let next = plan
                .iter()
                .position(|step| Some(step.weight(replicas)) > passed_weight)
                .unwrap_or(plan.len().saturating_sub(1))
                .max(passed);
            let Some(step) = plan.get(next).filter(|_| release.pace != Pace::Recall) else {
                return Limit {
                    pods: replicas,
                    weight: 100,
                };
            };
            limit.pods = limit.pods.max(step.pods(replicas));
            if !self.setting.is_a_switch() {
                limit.weight = limit.weight.max(step.weight(replicas).get().into());
            }
        }
        let by_hand = self.set.iter().chain(&self.let_go);
        for (_, weight) in by_hand.filter(|(number, _)| *number == release.number) {
            let weight = u32::from(weight.get());
            limit.pods = limit.pods.max((replicas * weight).div_ceil(100));
            limit.weight = limit.weight.max(weight.into());
        }
        if self.setting.mover.is_full_size() {
            limit.pods = replicas;
        }
        limit
    }
}

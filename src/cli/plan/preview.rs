//! What `plan` finds out about one Rollout.

use serde::Serialize;

use crate::{
    api::{Judgement, Span, Style, When},
    view::Batch,
};

/// The plan for one Rollout. Its fields are those of `-o json`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Preview {
    pub name: String,
    pub namespace: String,
    pub workload: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// The images of its change, if it has one.
    #[serde(skip)]
    pub change: Option<String>,
    pub replicas: u32,
    pub style: Style,
    /// A router splits the traffic.
    pub routed: bool,
    /// With no router, the Service is switched from the old pods to the new.
    pub switched: bool,
    /// The Services that stay on the stable pods until the end.
    pub other_services: Vec<String>,
    pub batches: Vec<Batch>,
    /// For each step, how its routes differ from the step before.
    pub route_diffs: Vec<String>,
    pub peak_extra_pods: u32,
    /// It leaves out the time that pods take to start, and that people take to approve.
    pub least_duration: Span,
    pub approvals: usize,
    pub checks: Vec<Trial>,
    pub refusals: Vec<String>,
    pub warnings: Vec<String>,
}

/// A check, with what its query gives for the stable pods now.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Trial {
    pub name: String,
    pub when: When,
    pub limit: String,
    /// None for a check that reads no number. That may have any effect, so it is not tried.
    pub result: Option<Judgement>,
    pub value: Option<f64>,
    #[serde(skip)]
    pub in_percent: bool,
    pub message: String,
}

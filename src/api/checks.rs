//! What a release is judged by.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{OnFailure, Ratio, Span, Spec, Time, validate::Mistakes, variables};

const MOST_CHECKS: usize = 20;
const LONGEST_QUERY: usize = 4096;
/// The name under which pod health is shown.
pub const POD_HEALTH: &str = "pods";

/// One of `prometheus`, `webhook` and `job`, and when to ask it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Check {
    pub name: String,
    #[serde(default)]
    pub when: When,
    /// The first step that it applies to.
    #[serde(default = "first_step")]
    pub from_step: usize,
    /// The time between measurements.
    #[serde(default = "default_interval")]
    pub interval: Span,
    /// It fails on reaching this many failures in one step. The default is 3 for During, and else 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure_threshold: Option<u32>,
    /// The default is the Rollout's `onFailure`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub on_failure: Option<Consequence>,
    #[serde(default)]
    pub on_no_data: OnNoData,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prometheus: Option<Prometheus>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub webhook: Option<Webhook>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub job: Option<Job>,
}

fn first_step() -> usize {
    1
}

fn default_interval() -> Span {
    Span::seconds(30)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum When {
    /// Again and again, while the new pods serve.
    #[default]
    During,
    /// Once, before anything moves.
    BeforeRelease,
    /// In each step, once its pods are ready and before its traffic is sent.
    BeforeTraffic,
    /// Each time that old pods are about to be taken away.
    BeforeEviction,
    /// Once, after the last gate.
    BeforeFinish,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Consequence {
    Rollback,
    /// Stop where it is and wait for a person.
    Pause,
    /// Ask again, for as long as it takes.
    Wait,
    /// Say so, and go on. Such a check never holds a release for more than its first answer.
    Warn,
}

impl From<OnFailure> for Consequence {
    fn from(it: OnFailure) -> Self {
        if it == OnFailure::Pause {
            Self::Pause
        } else {
            Self::Rollback
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum OnNoData {
    /// Hold the step, and at the deadline stop for a person.
    #[default]
    Wait,
    Pass,
    Fail,
}

/// A Secret in the Rollout's namespace with the label kubectl-rollouts.io/use=true. Its keys may be
/// token, username and password, ca.crt, header.<name>, and url.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SecretRef {
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Prometheus {
    /// Without /api/v1. It may be left to the Secret.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_ref: Option<SecretRef>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub headers: BTreeMap<String, String>,
    /// The value of $(window), and how long after the traffic has settled the first measurement comes.
    #[serde(default = "default_window")]
    pub window: Span,
    #[serde(default = "default_timeout")]
    pub timeout: Span,
    /// PromQL that gives one value. $(pods) is a regular expression of the measured side's pod names.
    pub query: String,
    /// Inclusive.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub min: Option<f64>,
    /// Inclusive.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vs_stable: Option<VsStable>,
}

fn default_window() -> Span {
    Span::seconds(60)
}

fn default_timeout() -> Span {
    Span::seconds(10)
}

/// Limits that follow from the same query on the stable pods, at the same instant.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct VsStable {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_increase: Option<Ratio>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_decrease: Option<Ratio>,
    /// Added to the allowance, for values near zero.
    #[serde(default)]
    pub slack: f64,
}

/// A POST that passes with any 2xx.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Webhook {
    /// It may be left to the Secret.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_ref: Option<SecretRef>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub headers: BTreeMap<String, String>,
    #[serde(default = "default_timeout")]
    pub timeout: Span,
    /// Sent in the payload, with its variables filled in.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub metadata: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Job {
    /// A suspended CronJob, whose template is run.
    pub cron_job: String,
    #[serde(default = "default_job_timeout")]
    pub timeout: Span,
}

fn default_job_timeout() -> Span {
    Span::seconds(300)
}

/// Where a request goes, and with what.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Endpoint {
    pub url: Option<String>,
    pub secret: Option<String>,
    pub headers: BTreeMap<String, String>,
}

impl Endpoint {
    pub(super) fn new(
        url: &Option<String>,
        secret: &Option<SecretRef>,
        headers: &BTreeMap<String, String>,
    ) -> Self {
        Self {
            url: url.clone(),
            secret: secret.as_ref().map(|it| it.name.clone()),
            headers: headers.clone(),
        }
    }
}

impl Check {
    pub fn threshold(&self) -> u32 {
        self.failure_threshold
            .unwrap_or(if self.when == When::During { 3 } else { 1 })
    }

    pub fn consequence(&self, spec: &Spec) -> Consequence {
        self.on_failure.unwrap_or(spec.on_failure().into())
    }

    pub fn window(&self) -> Span {
        self.prometheus
            .as_ref()
            .map(|it| it.window)
            .unwrap_or_default()
    }

    pub fn timeout(&self) -> Span {
        let timeouts = [
            self.prometheus.as_ref().map(|it| it.timeout),
            self.webhook.as_ref().map(|it| it.timeout),
            self.job.as_ref().map(|it| it.timeout),
        ];
        timeouts.into_iter().flatten().next().unwrap_or_default()
    }

    /// None for a Job.
    pub fn endpoint(&self) -> Option<Endpoint> {
        let of_webhook = self
            .webhook
            .as_ref()
            .map(|it| Endpoint::new(&it.url, &it.secret_ref, &it.headers));
        self.prometheus
            .as_ref()
            .map(|it| Endpoint::new(&it.url, &it.secret_ref, &it.headers))
            .or(of_webhook)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Judgement {
    Pass,
    Fail,
    NoData,
    Error,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Measurement {
    pub at: Time,
    pub result: Judgement,
    #[serde(default)]
    pub value: Option<f64>,
    #[serde(default)]
    pub stable: Option<f64>,
    pub message: String,
}

/// What the record keeps of one check in the release in flight.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct CheckState {
    pub name: String,
    /// The occasion, such as a step, that `failures` and `passed` are about.
    pub occasion: String,
    /// Counts measurements, and so names the next one's Job.
    pub serial: u64,
    pub failures: u32,
    pub passed: bool,
    pub last: Option<Measurement>,
    /// The latest values, oldest first.
    pub trend: Vec<Option<f64>>,
}

/// These would speak to the API server itself when a request goes through its proxy, or break the request.
pub fn is_a_reserved_header(name: &str) -> bool {
    let name = name.to_lowercase();
    [
        "authorization",
        "connection",
        "content-length",
        "host",
        "transfer-encoding",
        "upgrade",
    ]
    .contains(&&*name)
        || ["impersonate-", "proxy-", "x-remote-"]
            .iter()
            .any(|it| name.starts_with(it))
}

impl Mistakes {
    pub(super) fn checks(&mut self, spec: &Spec) {
        self.at_most("checks", spec.checks.len(), MOST_CHECKS);
        let steps = spec.steps.as_ref().map_or(1, Vec::len);
        for (index, check) in spec.checks.iter().enumerate().take(MOST_CHECKS) {
            let field = |name: &str| format!("checks[{index}]{name}");
            self.name(&field(".name"), &check.name, 63);
            if check.name == POD_HEALTH
                || spec.checks[..index].iter().any(|it| it.name == check.name)
            {
                self.add(&field(".name"), format!("{:?} is taken", check.name));
            }
            if !(1..=steps.max(1)).contains(&check.from_step) {
                self.add(
                    &field(".fromStep"),
                    format!("must be a step, from 1 to {}", steps.max(1)),
                );
            }
            if check.threshold() == 0 {
                self.add(&field(".failureThreshold"), "must be at least 1");
            }
            if check.interval < Span::seconds(1) {
                self.add(&field(".interval"), "must be at least 1s");
            }
            let source = match (&check.prometheus, &check.webhook, &check.job) {
                (Some(prometheus), None, None) => {
                    let has_both_sides = steps > 0 && check.when != When::BeforeRelease;
                    self.prometheus(&field(".prometheus"), prometheus, has_both_sides);
                    field(".prometheus")
                }
                (None, Some(_), None) => field(".webhook"),
                (None, None, Some(job)) => {
                    self.name(&field(".job.cronJob"), &job.cron_job, 52);
                    field(".job")
                }
                _ => {
                    self.add(
                        &field(""),
                        "needs exactly one of prometheus, webhook and job",
                    );
                    continue;
                }
            };
            if check.timeout() < Span::seconds(1) {
                self.add(&format!("{source}.timeout"), "must be at least 1s");
            }
            check
                .endpoint()
                .iter()
                .for_each(|it| self.endpoint(&source, it, variables::OF_CHECKS));
        }
    }

    fn prometheus(&mut self, field: &str, it: &Prometheus, has_both_sides: bool) {
        let mut add = |name: &str, problem: &str| self.add(&format!("{field}{name}"), problem);
        if it.query.trim().is_empty() || it.query.len() > LONGEST_QUERY {
            add(
                ".query",
                &format!("must have 1 to {LONGEST_QUERY} characters"),
            );
        }
        variables::unknown(&it.query, variables::OF_CHECKS)
            .iter()
            .for_each(|problem| add(".query", problem));
        if it.window < Span::seconds(1) {
            add(".window", "must be at least 1s");
        }
        let numbers = [it.min, it.max, it.vs_stable.map(|it| it.slack)];
        if numbers.iter().flatten().any(|it| !it.is_finite())
            || it.min.zip(it.max).is_some_and(|(min, max)| min > max)
        {
            add(
                "",
                "needs limits that are numbers, with min no higher than max",
            );
        }
        match it.vs_stable {
            None if it.min.is_none() && it.max.is_none() => add("", "needs min, max or vsStable"),
            None => {}
            Some(VsStable {
                max_increase: None,
                max_decrease: None,
                ..
            }) => add(".vsStable", "needs maxIncrease or maxDecrease"),
            Some(VsStable { slack, .. }) if slack < 0.0 => {
                add(".vsStable.slack", "must not be negative")
            }
            Some(_) if !has_both_sides => add(".vsStable", "needs a step in which both sides run"),
            Some(_) if !variables::names(&it.query).any(|it| it == "pods" || it == "revision") => {
                add(
                    ".vsStable",
                    "needs $(pods) or $(revision) in the query, or both sides would be the same",
                );
            }
            Some(_) => {}
        }
    }

    pub(super) fn endpoint(&mut self, field: &str, endpoint: &Endpoint, known: &[&str]) {
        match (&endpoint.url, &endpoint.secret) {
            (None, None) => self.add(field, "needs a url, or a secretRef whose Secret has one"),
            (_, Some(name)) => self.name(&format!("{field}.secretRef.name"), name, 253),
            _ => {}
        }
        if let Some(url) = &endpoint.url {
            let filled = variables::expand(url, |_| Some("1".to_owned()))
                .parse::<http::Uri>()
                .ok();
            let authority = filled
                .as_ref()
                .filter(|it| matches!(it.scheme_str(), Some("http" | "https")))
                .and_then(|it| it.authority());
            let problem = match authority {
                None => Some("is not an http or https URL".to_owned()),
                Some(it) if it.as_str().contains('@') => {
                    Some("has credentials in it; put them in a Secret".to_owned())
                }
                Some(_) => variables::unknown(url, known),
            };
            problem
                .into_iter()
                .for_each(|it| self.add(&format!("{field}.url"), it));
        }
        let field = format!("{field}.headers");
        self.pairs(
            &field,
            endpoint
                .headers
                .iter()
                .map(|(name, value)| (name, Some(value)))
                .collect(),
            16,
        );
        for name in endpoint
            .headers
            .keys()
            .filter(|it| is_a_reserved_header(it))
        {
            self.add(
                &field,
                format!("may not set {name:?}; credentials go in a Secret"),
            );
        }
    }
}

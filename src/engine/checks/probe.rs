//! What the driver is asked to find out, with every variable filled in.

use serde_json::{Value, json};

use crate::{
    api::{Check, Endpoint, Percent, Record, Release, Revision, Span, When, variables},
    engine::{movers::Inventory, pass::Pass},
    model::Pod,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Probe {
    pub id: String,
    pub timeout: Span,
    pub question: Question,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Question {
    /// For the measured side, then for stable if it is compared. None for a side that has no pod.
    Prometheus {
        endpoint: Endpoint,
        queries: Vec<Option<String>>,
    },
    Webhook {
        endpoint: Endpoint,
        payload: Value,
    },
    Log {
        pod: String,
        container: String,
        previous: bool,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    /// One for each query. None where it gave nothing, or NaN.
    Values(Vec<Option<f64>>),
    Passed(String),
    Failed(String),
    Error(String),
    Log(String),
    /// Too old to say anything about now.
    Outdated,
}

#[derive(Clone, Default)]
struct Side {
    revision: String,
    pods: Vec<String>,
}

/// The values of the variables.
pub struct Facts<'a> {
    pub record: &'a Record,
    step: usize,
    weight: Percent,
    canary: Side,
    stable: Side,
}

/// A record is untrusted. Held to what a name can have, a value needs no escape in a query, a header or a shell.
pub fn plain(text: &str) -> String {
    text.chars()
        .filter(|it| it.is_ascii_alphanumeric() || "-._".contains(*it))
        .collect()
}

impl Side {
    fn new(revision: Option<&Revision>, pods: &[Pod]) -> Self {
        let pods = pods
            .iter()
            .filter(|it| !it.is_terminating())
            .map(|it| plain(it.name()))
            .collect();
        Self {
            revision: revision.map(|it| plain(&it.0)).unwrap_or_default(),
            pods,
        }
    }
}

impl<'a> Facts<'a> {
    /// With no release, the measured side is stable.
    pub fn new(record: &'a Record, release: Option<&Release>, inventory: &Inventory) -> Self {
        let Some(release) = release else {
            let pods: Vec<Pod> = inventory
                .stable
                .pods
                .iter()
                .chain(&inventory.others)
                .copied()
                .collect();
            let stable = Side::new(
                record
                    .status
                    .stable_revision
                    .as_ref()
                    .or(inventory.revision()),
                &pods,
            );
            return Self {
                record,
                step: 0,
                weight: Percent::ZERO,
                canary: stable.clone(),
                stable,
            };
        };
        let (new, old) = (
            u64::from(inventory.canary.ready()),
            u64::from(inventory.stable.ready()),
        );
        Self {
            record,
            step: release.step,
            weight: if record.network().is_some() {
                release.routed.weight
            } else {
                Percent::share(new, new + old)
            },
            canary: Side::new(Some(&release.revision), &inventory.canary.pods),
            stable: Side::new(Some(&release.from), &inventory.stable.pods),
        }
    }

    fn value(&self, name: &str, side: &Side, window: Span) -> Option<String> {
        let (record, traffic) = (self.record, self.record.traffic());
        Some(match name {
            "name" => record.name.clone(),
            "namespace" => record.namespace.clone(),
            "revision" => side.revision.clone(),
            "step" => self.step.to_string(),
            "weight" => self.weight.get().to_string(),
            "stableWeight" => (100 - self.weight.get()).to_string(),
            "service" => traffic.map(|it| it.service.clone()).unwrap_or_default(),
            "canaryService" => traffic.map(|it| it.canary_service()).unwrap_or_default(),
            "window" => window.to_string(),
            // A backslash would mean something else in each of PromQL's three kinds of string.
            "pods" => format!("({})", side.pods.join("|").replace('.', "[.]")),
            _ => return None,
        })
    }

    pub fn get(&self, name: &str) -> String {
        self.value(name, &self.canary, Span::default())
            .unwrap_or_default()
    }

    fn fill(&self, text: &str, side: &Side, window: Span) -> String {
        variables::expand(text, |name| self.value(name, side, window))
    }

    fn endpoint(&self, check: &Check) -> Option<Endpoint> {
        let Endpoint {
            url,
            secret,
            headers,
        } = check.endpoint()?;
        let in_url = |name: &str| {
            let value = self.value(name, &self.canary, check.window())?;
            Some(form_urlencoded::byte_serialize(value.as_bytes()).collect())
        };
        let headers = headers
            .into_iter()
            .map(|(name, it)| (name, self.fill(&it, &self.canary, check.window())));
        Some(Endpoint {
            url: url.map(|it| variables::expand(&it, in_url)),
            secret,
            headers: headers.collect(),
        })
    }

    /// Flagger's fields come first, so that what was written for its webhooks works.
    fn payload(&self, check: &Check) -> Value {
        let metadata = check.webhook.iter().flat_map(|it| &it.metadata);
        let metadata: Value = metadata
            .map(|(key, it)| (key, self.fill(it, &self.canary, check.window())))
            .collect();
        let mut payload = json!({
            "phase": "Progressing", "checksum": self.canary.revision, "metadata": metadata,
            "check": check.name, "when": check.when, "workload": self.record.workload().to_string(),
            "stableRevision": self.stable.revision, "step": self.step, "steps": self.record.steps().len(),
            "weight": self.weight.get(), "pods": self.canary.pods,
            "images": self.record.status.release.as_ref().map(|it| &it.images),
        });
        for name in ["name", "namespace", "revision", "service", "canaryService"] {
            crate::model::json::set(&mut payload, &[name], self.get(name));
        }
        payload
    }
}

/// None for a Job, which the engine runs by itself.
pub fn of(check: &Check, facts: &Facts, serial: &str) -> Option<Probe> {
    let endpoint = facts.endpoint(check)?;
    let question = match &check.prometheus {
        Some(prometheus) => {
            let measured = if check.when == When::BeforeRelease {
                &facts.stable
            } else {
                &facts.canary
            };
            let sides = [Some(measured), prometheus.vs_stable.map(|_| &facts.stable)];
            // An empty pattern would match every series that has no such label.
            let by_pods = variables::names(&prometheus.query).any(|it| it == "pods");
            let query = |side: &Side| {
                (!by_pods || !side.pods.is_empty())
                    .then(|| facts.fill(&prometheus.query, side, prometheus.window))
            };
            Question::Prometheus {
                endpoint,
                queries: sides.into_iter().flatten().map(query).collect(),
            }
        }
        None => Question::Webhook {
            endpoint,
            payload: facts.payload(check),
        },
    };
    Some(Probe {
        id: format!("{}/{serial}", check.name),
        timeout: check.timeout(),
        question,
    })
}

impl<'a> Pass<'a> {
    pub(super) fn facts(&self, release: &Release) -> Facts<'a> {
        Facts::new(self.record, Some(release), self.inventory())
    }
}

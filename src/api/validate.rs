//! Checks a spec against the rules that its types cannot state. Names end up in URLs and selectors,
//! so stored records are checked as strictly as files.

use std::fmt;

use super::{
    Amount, HISTORY_LIMITS, HoldMode, Percent, RollbackWindow, Span, Spec, Style, Traffic,
};

pub(super) const MAX_STEPS: usize = 50;

/// A field of a spec that breaks a rule.
#[derive(Clone, Debug, PartialEq)]
pub struct Mistake {
    /// Such as `spec.steps[1].weight`.
    pub field: String,
    pub problem: String,
}

impl fmt::Display for Mistake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.field, self.problem)
    }
}

/// Checks a Kubernetes object name of at most `max_length` characters.
pub fn check_name(name: &str, max_length: usize) -> Result<(), String> {
    let letter = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let part = |part: &str| {
        part.starts_with(letter)
            && part.ends_with(letter)
            && part.chars().all(|c| letter(c) || c == '-')
    };
    if !name.split('.').all(part) {
        Err(format!(
            "{name:?} is not a valid name: use lower-case letters, digits, '-' and '.'"
        ))
    } else if name.len() > max_length {
        Err(format!("{name:?} is longer than {max_length} characters"))
    } else {
        Ok(())
    }
}

/// Whether these have the form of an apiVersion with a group, and of a kind.
pub(super) fn is_a_kind(api_version: &str, kind: &str) -> bool {
    api_version.split('/').count() == 2
        && api_version
            .split('/')
            .all(|part| check_name(part, 253).is_ok())
        && (1..=63).contains(&kind.len())
        && kind.chars().all(|it| it.is_ascii_alphanumeric())
}

/// Collects mistakes. Each module of `api` adds the checks for its own part of the spec.
#[derive(Default)]
pub(super) struct Mistakes(pub(super) Vec<Mistake>);

impl Mistakes {
    pub(super) fn into_vec(self) -> Vec<Mistake> {
        self.0
    }

    pub(super) fn add(&mut self, field: &str, problem: impl Into<String>) {
        self.0.push(Mistake {
            field: format!("spec.{field}"),
            problem: problem.into(),
        });
    }

    pub(super) fn at_most(&mut self, field: &str, count: usize, max: usize) {
        if count > max {
            self.add(field, format!("has {count} entries; the limit is {max}"));
        }
    }

    pub(super) fn name(&mut self, field: &str, name: &str, max_length: usize) {
        if let Err(problem) = check_name(name, max_length) {
            self.add(field, problem);
        }
    }

    fn workload(&mut self, spec: &Spec) {
        let workload = &spec.workload_ref;
        let style = spec.style();
        let (version, kind) = (workload.api_version(), &workload.kind);
        let (Some(definition), true) = (workload.definition(), is_a_kind(version, kind)) else {
            let advice =
                "use a Deployment, StatefulSet or DaemonSet, or a custom kind with its apiVersion";
            return self.add(
                "workloadRef.kind",
                format!("cannot release {version} {kind:?}: {advice}"),
            );
        };
        if !definition.fits(style) {
            self.add(
                "style",
                format!("{style} does not fit a {kind}; InPlace does"),
            );
        }
        if spec.hold == HoldMode::OnChange && !definition.is_built_in() {
            self.add(
                "hold",
                format!(
                    "OnChange does not fit a {version} {kind}: the admission policy covers \
                     Kubernetes' own Deployments, StatefulSets and DaemonSets. Use Always"
                ),
            );
        } else if spec.hold == HoldMode::OnChange && style == Style::Primary {
            self.add(
                "hold",
                "OnChange does not fit Primary, whose workload is parked between releases. Use \
                 Always, or another style",
            );
        }
        if style == Style::BlueGreen && spec.traffic.is_none() {
            self.add(
                "style",
                "BlueGreen needs traffic.service, which is what it switches",
            );
        }
        if style == Style::InPlace && spec.keep_stable > Span::default() {
            self.add(
                "keepStable",
                "does not fit InPlace, which keeps no old pods",
            );
        }
        if matches!(style, Style::InPlace | Style::Primary)
            && spec
                .traffic
                .as_ref()
                .is_some_and(|it| it.isolation_label.is_some())
        {
            self.add("traffic.isolationLabel", format!("does not fit {style}"));
        }
        let Some(primary) = &spec.primary else { return };
        if style != Style::Primary {
            self.add("primary", "needs `style: Primary`");
        }
        for (index, entry) in primary.ignore_config.iter().enumerate() {
            let is_valid = match entry.split_once('/') {
                Some(("configmap" | "secret", name)) => check_name(name, 253).is_ok(),
                _ => false,
            };
            if !is_valid {
                self.add(
                    &format!("primary.ignoreConfig[{index}]"),
                    format!("{entry:?} is neither configmap/NAME nor secret/NAME"),
                );
            }
        }
    }

    fn steps(&mut self, spec: &Spec) {
        let style = spec.style();
        let evicts = style == Style::InPlace && spec.workload_ref.is_updated_by_eviction();
        let Some(steps) = &spec.steps else {
            if style != Style::BlueGreen {
                self.add("steps", "is missing; `steps: []` releases at once");
            }
            return;
        };
        if steps.len() > MAX_STEPS {
            self.add(
                "steps",
                format!("has {} steps; the limit is {MAX_STEPS}", steps.len()),
            );
        }
        let full_size = style.is_full_size(&spec.workload_ref);
        let routed = spec.traffic.as_ref().is_some_and(Traffic::has_router);
        for (index, step) in steps.iter().enumerate() {
            let mut add =
                |field: &str, problem: &str| self.add(&format!("steps[{index}]{field}"), problem);
            match step.replicas {
                Some(Amount::Count(0) | Amount::Share(Percent::ZERO)) => {
                    add(".replicas", "must be at least 1 or 1%")
                }
                Some(amount) if full_size && amount != Amount::Share(Percent::ALL) => add(
                    ".replicas",
                    "does not fit: this style starts all new pods at once",
                ),
                None if step.weight.is_none()
                    && step.node_selector.is_empty()
                    && !step.matches_or_mirrors()
                    && !full_size =>
                {
                    add("", "needs replicas or a weight, such as `weight: 10%`")
                }
                _ => {}
            }
            if full_size && !routed && step.weight > Some(Percent::ZERO) {
                add(".weight", "needs a router in this style");
            }
            if step.weight_by_pods && (style != Style::Canary || step.weight.is_some()) {
                add(
                    ".weightByPods",
                    "fits only a step with no weight, in the Canary style",
                );
            }
            if !step.node_selector.is_empty() && !evicts {
                add(
                    ".nodeSelector",
                    "fits only a DaemonSet in the InPlace style",
                );
            }
            let by_routers = [
                (".matches", !step.matches.is_empty()),
                (".mirror", step.mirror.is_some()),
                (
                    ".requestHeaderModifier",
                    step.request_header_modifier.is_some(),
                ),
            ];
            for (field, _) in by_routers.into_iter().filter(|(_, used)| *used && !routed) {
                add(field, "needs a router, such as traffic.httpRoutes");
            }
            if step.mirror == Some(Percent::ZERO) {
                add(".mirror", "must be at least 1%");
            }
            if step.mirror.is_some()
                && step.request_header_modifier.is_some()
                && step.weight <= Some(Percent::ZERO)
            {
                add(
                    ".requestHeaderModifier",
                    "does not reach mirrored requests, and this step has no others",
                );
            }
            self.matches(&format!("steps[{index}].matches"), &step.matches);
            if let Some(modifier) = &step.request_header_modifier {
                self.header_modifier(&format!("steps[{index}].requestHeaderModifier"), modifier);
            }
        }
    }
}

impl Spec {
    pub fn mistakes(&self) -> Vec<Mistake> {
        let mut found = Mistakes::default();
        let workload = &self.workload_ref;
        found.workload(self);
        // Leave room for the hash that the canary's name adds to the workload's.
        found.name("workloadRef.name", &workload.name, 240);
        if let Some(group) = &self.group {
            found.name("group", group, 63);
        }
        if let Some(traffic) = &self.traffic {
            found.traffic(self, traffic);
        }
        found.steps(self);
        found.pod_labels(self);
        found.checks(self);
        found.notifications(self);
        if self.progress_deadline < Span::seconds(1) {
            found.add("progressDeadline", "must be at least 1s");
        }
        if let Some(hours) = &self.hours {
            found.hours(hours);
        }
        if self
            .history_limit
            .is_some_and(|it| !HISTORY_LIMITS.contains(&it))
        {
            let (least, most) = HISTORY_LIMITS.into_inner();
            found.add("historyLimit", format!("must be from {least} to {most}"));
        }
        let most = RollbackWindow::MAX_REVISIONS.min(self.history_limit.unwrap_or(u32::MAX));
        if self.rollback_window.is_some_and(|it| it.revisions > most) {
            let problem = format!("must be at most {most}, which is as far as the history goes");
            found.add("rollbackWindow.revisions", problem);
        }
        found.0
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn unsupported_kinds_and_combinations_are_named_by_their_field() {
        let (service, kruise) = (json!({"service": "web"}), "apps.kruise.io/v1beta1");
        let by_node = json!([{"nodeSelector": {"zone": "a"}}]);
        let isolated = json!({"service": "web", "httpRoutes": ["web"], "isolationLabel": "tier"});
        let subsets = json!({
            "service": "web",
            "istio": {"virtualServices": ["web"], "destinationRule": "web"},
        });
        let matching = |it| {
            json!({
                "traffic": {"service": "web", "httpRoutes": ["web"]},
                "steps": [{"matches": [it]}],
            })
        };
        let header =
            |kind, value| json!({"headers": [{"type": kind, "name": "x", "value": value}]});
        let custom = |version, path, value| {
            let patch = json!([{"op": "add", "path": path, "value": value}]);
            json!({
                "traffic": {
                    "service": "web",
                    "custom": [
                        {"apiVersion": version, "kind": "Thing", "name": "web", "patch": patch},
                    ],
                },
            })
        };
        for (version, kind, more, field) in [
            ("apps/v1", "StatefulSet", json!({}), ""),
            (kruise, "CloneSet", json!({}), ""),
            ("example.com/v1", "Herd", json!({}), ""),
            ("apps/v1", "DaemonSet", json!({"steps": by_node}), ""),
            (
                "apps/v1",
                "Deployment",
                json!({"style": "BlueGreen", "traffic": service, "steps": null}),
                "",
            ),
            ("apps/v1", "ReplicaSet", json!({}), "workloadRef.kind"),
            ("apps/v1beta2", "Deployment", json!({}), "workloadRef.kind"),
            ("batch/v1", "Job", json!({}), "workloadRef.kind"),
            ("v1", "Secret", json!({}), "workloadRef.kind"),
            (
                "rbac.authorization.k8s.io/v1",
                "Role",
                json!({}),
                "workloadRef.kind",
            ),
            ("example.com/v1/..", "Herd", json!({}), "workloadRef.kind"),
            (
                "apps/v1",
                "StatefulSet",
                json!({"style": "Canary"}),
                "style",
            ),
            (
                "apps/v1",
                "StatefulSet",
                json!({"style": "Primary"}),
                "style",
            ),
            (kruise, "DaemonSet", json!({"style": "Primary"}), "style"),
            (
                kruise,
                "CloneSet",
                json!({"style": "BlueGreen", "traffic": service}),
                "style",
            ),
            (
                "apps/v1",
                "Deployment",
                json!({"style": "BlueGreen"}),
                "style",
            ),
            ("apps/v1", "Deployment", json!({"steps": null}), "steps"),
            ("apps/v1", "Deployment", json!({"primary": {}}), "primary"),
            (
                "apps/v1",
                "StatefulSet",
                json!({"keepStable": "1m"}),
                "keepStable",
            ),
            (
                "apps/v1",
                "StatefulSet",
                json!({"traffic": isolated}),
                "traffic.isolationLabel",
            ),
            (
                "apps/v1",
                "Deployment",
                json!({"steps": [{"mirror": 5}]}),
                "steps[0].mirror",
            ),
            (
                "apps/v1",
                "Deployment",
                matching(json!({"method": "GET"})),
                "",
            ),
            (
                "apps/v1",
                "Deployment",
                matching(json!({})),
                "steps[0].matches[0]",
            ),
            (
                "apps/v1",
                "Deployment",
                matching(json!({"path": {"value": "api"}})),
                "steps[0].matches[0].path.value",
            ),
            (
                "apps/v1",
                "Deployment",
                matching(header("Exact", "a\r\nb: c")),
                "steps[0].matches[0].headers",
            ),
            (
                "apps/v1",
                "Deployment",
                matching(header("RegularExpression", "(")),
                "steps[0].matches[0].headers[0].value",
            ),
            (
                "apps/v1",
                "Deployment",
                custom("traefik.io/v1alpha1", "/spec/weight", "$(weight)"),
                "",
            ),
            (
                "apps/v1",
                "Deployment",
                custom("traefik.io/v1alpha1", "/spec/weight", "$(wait)"),
                "traffic.custom[0].patch[0]",
            ),
            (
                "apps/v1",
                "Deployment",
                custom("traefik.io/v1alpha1", "/metadata/ownerReferences", "x"),
                "traffic.custom[0].patch[0]",
            ),
            (
                "apps/v1",
                "Deployment",
                custom("v1", "/spec/x", "x"),
                "traffic.custom[0].kind",
            ),
            (
                "apps/v1",
                "Deployment",
                custom("apps/v1", "/spec/x", "x"),
                "traffic.custom[0].kind",
            ),
            (
                "apps/v1",
                "Deployment",
                custom("rbac.authorization.k8s.io/v1", "/rules", "x"),
                "traffic.custom[0].kind",
            ),
            ("apps/v1", "Deployment", json!({"traffic": subsets}), ""),
            (
                "apps/v1",
                "StatefulSet",
                json!({"traffic": subsets}),
                "traffic.istio.destinationRule",
            ),
            (
                kruise,
                "DaemonSet",
                json!({"steps": by_node}),
                "steps[0].nodeSelector",
            ),
            (
                "apps/v1",
                "DaemonSet",
                json!({"style": "Primary", "steps": [{"replicas": 1}]}),
                "steps[0].replicas",
            ),
            (
                "apps/v1",
                "DaemonSet",
                json!({"style": "Primary", "steps": [{"weight": 5}]}),
                "steps[0].weight",
            ),
            (
                "apps/v1",
                "Deployment",
                json!({"style": "InPlace", "steps": [{"replicas": 1, "weightByPods": true}]}),
                "steps[0].weightByPods",
            ),
        ] {
            let mut spec: Value = json!({
                "workloadRef": {"apiVersion": version, "kind": kind, "name": "web"},
                "steps": [],
            });
            json_patch::merge(&mut spec, &more);
            let mistakes = serde_json::from_value::<Spec>(spec).unwrap().mistakes();
            let fields: Vec<&str> = mistakes
                .iter()
                .map(|it| it.field.trim_start_matches("spec."))
                .collect();
            assert_eq!(fields.join(" "), field, "{version} {kind} {more}");
        }
    }
}

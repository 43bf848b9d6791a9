//! Flagger's metrics: its built-in ones, inline queries and MetricTemplates.

use std::collections::BTreeMap;

use super::{Canary, Provider};
use crate::{
    api::{Check, OnNoData, Prometheus, Span},
    manifest::convert::{
        draft::Draft,
        field::{Field, Flaw},
        text::filled,
    },
};

const SUCCESS_RATE: &str = "request-success-rate";
const DURATION: &str = "request-duration";

impl<'a> Canary<'a> {
    pub(super) fn metrics(&self, draft: &mut Draft) {
        // Only built-in metrics and inline queries use it.
        self.spec.ignore(&["metricsServer"]);
        if self.skips_analysis {
            return self.analysis.ignore(&["metrics"]);
        }
        for metric in self.analysis.get("metrics").items() {
            metric.or_lose(self.metric(draft, &metric));
        }
    }

    fn metric(&self, draft: &mut Draft, metric: &Field<'a>) -> Result<(), Flaw> {
        // Flagger counts an empty result as a failure.
        let check = Check {
            on_no_data: OnNoData::Fail,
            ..self.check(metric)
        };
        let (range, bare) = (
            metric.get("thresholdRange"),
            metric.get("threshold").read::<f64>(),
        );
        let limited = |query, is_a_floor: bool| {
            let bare = bare.or(Some(0.0)).filter(|_| !range.exists());
            Prometheus {
                url: None,
                secret_ref: None,
                headers: BTreeMap::new(),
                window: metric
                    .get("interval")
                    .duration()
                    .unwrap_or(Span::seconds(60)),
                timeout: Span::seconds(10),
                query,
                min: range.get("min").read().or(bare.filter(|_| is_a_floor)),
                max: range.get("max").read().or(bare.filter(|_| !is_a_floor)),
                vs_stable: None,
            }
        };
        let variables = self.variables(draft, metric);
        let lookup = |name: &str| {
            variables
                .get(name)
                .cloned()
                .ok_or_else(|| format!("has {{{{ {name} }}}}, which cannot be filled in"))
        };
        // Flagger runs each that applies.
        let mut found = Vec::new();
        if [SUCCESS_RATE, DURATION].contains(&&*check.name) {
            let query = self.built_in(&check.name, &variables);
            let query = query.ok_or_else(|| {
                metric.flaw("is not built in for this provider; use a MetricTemplate")
            })?;
            found.push(Prometheus {
                url: Some(self.server(draft)),
                ..limited(query, check.name == SUCCESS_RATE)
            });
        }
        if metric.get("query").text().is_some() {
            let query = filled(&metric.get("query"), &lookup)?;
            found.push(Prometheus {
                url: Some(self.server(draft)),
                ..limited(query, false)
            });
        }
        if metric.get("templateRef").exists() {
            let reference = metric.get("templateRef");
            found.push(self.with_referent(draft, "MetricTemplate", &reference, |draft, spec, secret| {
                let provider = spec.get("provider");
                if provider.get("type").text().is_some_and(|it| it != "prometheus") {
                    return Err(provider
                        .get("type")
                        .flaw("only Prometheus is asked; a webhook or a Job can ask others"));
                }
                if provider.get("insecureSkipVerify").is_true() {
                    provider
                        .get("insecureSkipVerify")
                        .lose("certificates are checked; put ca.crt in a Secret");
                }
                let headers =
                    provider.get("headers").read::<BTreeMap<String, Vec<String>>>().unwrap_or_default();
                let (query, secret_ref) =
                    (filled(&spec.get("query"), &lookup)?, secret(&provider.get("secretRef"))?);
                let url = provider.get("address").text().map(|it| draft.url(&it));
                if secret_ref.is_some() && url.as_ref().is_some_and(|it| it.contains(".svc")) {
                    draft
                        .note("From outside the cluster, a Service with credentials needs --prometheus URL.");
                }
                let headers = headers.into_iter().map(|(name, values)| (name, values.join(", "))).collect();
                Ok(Prometheus { url, secret_ref, headers, ..limited(query, false) })
            })?);
        }
        if found.is_empty() {
            return Err(metric.flaw("is not built in, and has no templateRef or query"));
        }
        found.into_iter().try_for_each(|it| {
            draft.check(
                metric,
                Check {
                    prometheus: Some(it),
                    ..check.clone()
                },
            )
        })
    }

    fn variables(&self, draft: &Draft, metric: &Field) -> BTreeMap<String, String> {
        let ingress = draft
            .spec
            .traffic
            .iter()
            .flat_map(|it| &it.ingresses)
            .next();
        let fixed = [
            ("name", "$(name)"),
            ("namespace", "$(namespace)"),
            ("interval", "$(window)"),
            ("target", &draft.spec.workload_ref.name),
            ("service", &self.service),
            ("ingress", ingress.unwrap_or(&draft.spec.workload_ref.name)),
        ];
        let own = metric
            .get("templateVariables")
            .read::<BTreeMap<String, String>>()
            .unwrap_or_default();
        let own = own
            .into_iter()
            .map(|(key, value)| (format!("variables.{key}"), value));
        fixed
            .into_iter()
            .map(|(key, value)| (key.to_owned(), value.to_owned()))
            .chain(own)
            .collect()
    }

    /// A wrong guess is safe: a check that cannot be measured holds the release.
    fn server(&self, draft: &mut Draft) -> String {
        if let Some(url) = self.spec.get("metricsServer").text() {
            return draft.url(&url);
        }
        let url = match self.provider {
            Provider::Istio => "http://prometheus.istio-system.svc:9090",
            Provider::Linkerd => "http://prometheus.linkerd-viz.svc:9090",
            _ => "http://flagger-prometheus.flagger-system.svc:9090",
        };
        draft.note(format!(
            "Prometheus is taken to be at {url}. Set spec.metricsServer to Flagger's -metrics-server if that differs."
        ));
        url.to_owned()
    }

    /// The share of good replies in percent, or the time of a reply in milliseconds.
    fn built_in(&self, name: &str, variables: &BTreeMap<String, String>) -> Option<String> {
        let (target, ingress) = (variables.get("target")?, variables.get("ingress")?);
        let (labels, requests, good, times) = match self.provider {
            Provider::Istio => (
                format!(
                    r#"reporter="destination",destination_workload_namespace="$(namespace)",destination_workload="{target}""#
                ),
                "istio_requests_total",
                r#"response_code!~"5..""#,
                "istio_request_duration_milliseconds",
            ),
            Provider::Linkerd => (
                format!(r#"direction="inbound",namespace="$(namespace)",deployment="{target}""#),
                "response_total",
                r#"classification!="failure""#,
                "response_latency_ms",
            ),
            Provider::Nginx => (
                format!(r#"namespace="$(namespace)",ingress="{ingress}",canary!="""#),
                "nginx_ingress_controller_requests",
                r#"status!~"5..""#,
                "nginx_ingress_controller_response_duration_seconds",
            ),
            Provider::Gateway | Provider::Kubernetes => (
                r#"kubernetes_namespace="$(namespace)",kubernetes_pod_name=~"$(pods)""#.to_owned(),
                "http_request_duration_seconds_count",
                r#"status!~"5..""#,
                "http_request_duration_seconds",
            ),
            Provider::Traefik | Provider::Other => return None,
        };
        let rate =
            |series: &str, more: &str| format!("(rate({series}{{{labels}{more}}}[$(window)]))");
        let scale = if times.ends_with("_seconds") {
            "1000 * "
        } else {
            ""
        };
        let of_times = |suffix| rate(&format!("{times}_{suffix}"), "");
        Some(match (name, self.provider) {
            (SUCCESS_RATE, _) => {
                format!(
                    "100 * sum{} / sum{}",
                    rate(requests, &format!(",{good}")),
                    rate(requests, "")
                )
            }
            // For this provider alone, Flagger takes the mean.
            (_, Provider::Nginx) => {
                format!("{scale}sum{} / sum{}", of_times("sum"), of_times("count"))
            }
            _ => format!(
                "{scale}histogram_quantile(0.99, sum by (le) {})",
                of_times("bucket")
            ),
        })
    }
}

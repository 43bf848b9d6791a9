//! The rules that checks and their endpoints must keep.

use super::{Check, Endpoint, Limits, POD_HEALTH, Source, VsStable, When};
use crate::api::{Span, Spec, validate::Mistakes, variables};

const MAX_CHECKS: usize = 20;
const MAX_QUERY_LEN: usize = 4096;
const MAX_HEADERS: usize = 16;

/// Headers that would break a request, or that the API server would act on when the request goes
/// through its proxy.
fn is_reserved_header(name: &str) -> bool {
    const NAMES: [&str; 6] = [
        "authorization",
        "connection",
        "content-length",
        "host",
        "transfer-encoding",
        "upgrade",
    ];
    const PREFIXES: [&str; 3] = ["impersonate-", "proxy-", "x-remote-"];
    let name = name.to_lowercase();
    NAMES.contains(&&*name) || PREFIXES.iter().any(|it| name.starts_with(it))
}

/// What is wrong with a URL that may have the variables `known` in it.
fn url_problem(url: &str, known: &[&str]) -> Option<String> {
    let filled = variables::expand(url, |_| Some("1".to_owned()))
        .parse::<http::Uri>()
        .ok();
    let authority = filled
        .as_ref()
        .filter(|it| matches!(it.scheme_str(), Some("http" | "https")))
        .and_then(|it| it.authority());
    match authority {
        None => Some("is not an http or https URL".to_owned()),
        Some(it) if it.as_str().contains('@') => {
            Some("has credentials in it; put them in a Secret".to_owned())
        }
        Some(_) => variables::unknown(url, known),
    }
}

impl Mistakes {
    pub(in crate::api) fn checks(&mut self, spec: &Spec) {
        self.at_most("checks", spec.checks.len(), MAX_CHECKS);
        let steps = spec.steps.as_ref().map_or(1, Vec::len);
        for (index, check) in spec.checks.iter().enumerate().take(MAX_CHECKS) {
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
            self.source(&field(""), check, steps);
        }
    }

    fn source(&mut self, check_field: &str, check: &Check, steps: usize) {
        let Some(source) = check.source() else {
            let [others @ .., last] = Check::SOURCE_FIELDS;
            let problem = format!("needs exactly one of {} and {last}", others.join(", "));
            return self.add(check_field, problem);
        };
        let field = format!("{check_field}.{}", source.field());
        let query = match source {
            Source::Prometheus(prometheus) => Some(&prometheus.query),
            Source::Webhook(_) => None,
            Source::Job(job) => {
                self.name(&format!("{field}.cronJob"), &job.cron_job, 52);
                None
            }
        };
        if let Some(query) = query {
            self.query(&format!("{field}.query"), query);
        }
        if let Some(limits) = source.limits() {
            let why_no_comparison = if steps == 0 || check.when == When::BeforeRelease {
                Some("needs a step in which both sides run")
            } else if query.is_some_and(|it| !names_a_side(it)) {
                Some("needs $(pods) or $(revision) in the query, or both sides would be the same")
            } else {
                None
            };
            self.limits(&field, limits, why_no_comparison);
        }
        if source.timeout() < Span::seconds(1) {
            self.add(&format!("{field}.timeout"), "must be at least 1s");
        }
        if let Some(endpoint) = source.endpoint() {
            self.endpoint(&field, &endpoint, variables::OF_CHECKS);
        }
    }

    fn query(&mut self, field: &str, query: &str) {
        if query.trim().is_empty() || query.len() > MAX_QUERY_LEN {
            self.add(field, format!("must have 1 to {MAX_QUERY_LEN} characters"));
        }
        if let Some(problem) = variables::unknown(query, variables::OF_CHECKS) {
            self.add(field, problem);
        }
    }

    /// `why_no_comparison` is set if this check cannot be compared with stable.
    fn limits(&mut self, field: &str, limits: Limits, why_no_comparison: Option<&str>) {
        let mut add = |name: &str, problem: &str| self.add(&format!("{field}{name}"), problem);
        let Limits {
            min,
            max,
            vs_stable,
            window,
        } = limits;
        if window < Span::seconds(1) {
            add(".window", "must be at least 1s");
        }
        let numbers = [min, max, vs_stable.map(|it| it.slack)];
        if numbers.iter().flatten().any(|it| !it.is_finite())
            || min.zip(max).is_some_and(|(min, max)| min > max)
        {
            add(
                "",
                "needs limits that are numbers, with min no higher than max",
            );
        }
        let Some(VsStable {
            max_increase,
            max_decrease,
            slack,
        }) = vs_stable
        else {
            if min.is_none() && max.is_none() {
                add("", "needs min, max or vsStable");
            }
            return;
        };
        if max_increase.is_none() && max_decrease.is_none() {
            add(".vsStable", "needs maxIncrease or maxDecrease");
        } else if slack < 0.0 {
            add(".vsStable.slack", "must not be negative");
        } else if let Some(why) = why_no_comparison {
            add(".vsStable", why);
        }
    }

    /// `known` lists the variables that the URL may use.
    pub(in crate::api) fn endpoint(&mut self, field: &str, endpoint: &Endpoint, known: &[&str]) {
        if let Some(name) = &endpoint.secret {
            self.name(&format!("{field}.secretRef.name"), name, 253);
        } else if endpoint.url.is_none() {
            self.add(field, "needs a url, or a secretRef whose Secret has one");
        }
        if let Some(problem) = endpoint.url.as_ref().and_then(|it| url_problem(it, known)) {
            self.add(&format!("{field}.url"), problem);
        }
        let field = format!("{field}.headers");
        let pairs = endpoint
            .headers
            .iter()
            .map(|(name, value)| (name, Some(value)));
        self.pairs(&field, pairs.collect(), MAX_HEADERS);
        for name in endpoint.headers.keys().filter(|it| is_reserved_header(it)) {
            self.add(
                &field,
                format!("may not set {name:?}; credentials go in a Secret"),
            );
        }
    }
}

/// Whether the query differs between the canary and stable.
fn names_a_side(query: &str) -> bool {
    variables::names(query).any(|it| it == "pods" || it == "revision")
}

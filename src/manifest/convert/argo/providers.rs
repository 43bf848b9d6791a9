//! What a metric asks: Prometheus, a web server or a Job.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::condition::{self, Range};
use crate::{
    api::{Check, Consequence, Job, OnNoData, Prometheus, Span, Webhook, variables},
    manifest::convert::{
        draft::Draft,
        field::{Field, Flaw},
        text::{Lookup, fill, filled, slug},
    },
    model::json::{digest, drop_nulls},
};

/// Argo sets a Job no limit.
const JOB_TIMEOUT: Span = Span::seconds(3600);
const LONGEST_CRON_JOB: usize = 52;
const CONDITIONS: [&str; 2] = ["successCondition", "failureCondition"];

pub fn add(draft: &mut Draft, metric: &Field, check: Check, lookup: &Lookup) -> Result<(), Flaw> {
    match metric.get("provider").entries().first() {
        Some(("prometheus", provider)) => prometheus(draft, metric, provider, check, lookup),
        Some(("web", provider)) => web(draft, metric, provider, check, lookup),
        Some(("job", provider)) => job(draft, metric, provider, check, lookup),
        Some((_, provider)) => {
            Err(provider.flaw("only Prometheus is asked; a webhook or a Job can ask others"))
        }
        None => Err(metric.get("provider").flaw("is missing")),
    }
}

/// The headers, unless the connection needs more than a check can state.
fn connection(provider: &Field, lookup: &Lookup) -> Result<BTreeMap<String, String>, Flaw> {
    let authentication = provider.get("authentication");
    // The API server's copy has empty maps here.
    let is_set = |it: &Value| {
        it.as_object()
            .is_none_or(|it| it.values().any(|it| *it != json!({})))
    };
    if authentication.take().is_some_and(|it| is_set(&it)) {
        return Err(authentication.flaw("a check takes a token or a password, from its secretRef"));
    }
    if provider.get("insecure").is_true() {
        provider
            .get("insecure")
            .lose("certificates are checked; put ca.crt in a Secret");
    }
    let header = |it: &Field| {
        Ok((
            it.get("key").text().unwrap_or_default(),
            filled(&it.get("value"), lookup)?,
        ))
    };
    provider.get("headers").items().iter().map(header).collect()
}

fn prometheus(
    draft: &mut Draft,
    metric: &Field,
    provider: &Field,
    check: Check,
    lookup: &Lookup,
) -> Result<(), Flaw> {
    if provider.get("rangeQuery").exists() {
        return Err(provider
            .get("rangeQuery")
            .flaw("a query must give one value"));
    }
    let range = |key, parse: fn(&str) -> Option<Range>| {
        let field = metric.get(key);
        let why = "only limits on one number can be carried over, such as `result[0] >= 0.95`";
        field
            .text()
            .map(|_| parse(&filled(&field, lookup)?).ok_or_else(|| field.flaw(why)))
            .transpose()
    };
    let (good, bearable) = (
        range(CONDITIONS[0], condition::success)?,
        range(CONDITIONS[1], condition::failure)?,
    );
    let delay = metric.get("initialDelay").duration();
    let asked = Prometheus {
        query: filled(&provider.get("query"), lookup)?,
        headers: connection(provider, lookup)?,
        url: Some(draft.url(&filled(&provider.get("address"), lookup)?)),
        // The query has its own range, so this only delays the first measurement.
        window: delay.unwrap_or(check.interval).max(Span::seconds(1)),
        timeout: provider
            .get("timeout")
            .duration()
            .unwrap_or(Span::seconds(30)),
        secret_ref: None,
        min: None,
        max: None,
        vs_stable: None,
    };
    let within = |range: Range| Check {
        prometheus: Some(Prometheus {
            min: range.min,
            max: range.max,
            ..asked.clone()
        }),
        on_no_data: if range.takes_no_data {
            OnNoData::Pass
        } else {
            OnNoData::Wait
        },
        ..check.clone()
    };
    let first = bearable
        .or(good)
        .ok_or_else(|| metric.flaw("has no condition, and a check needs a limit"))?;
    draft.check(metric, within(first))?;
    // Between the two conditions, Argo stops for a person.
    let Some(good) = good.filter(|it| *it != first && check.on_failure != Some(Consequence::Warn))
    else {
        return Ok(());
    };
    let unclear = Check {
        name: format!("{}-unclear", check.name),
        on_failure: Some(Consequence::Pause),
        failure_threshold: Some(metric.get("inconclusiveLimit").positive().unwrap_or(0) + 1),
        ..within(good)
    };
    draft.check(metric, unclear)
}

fn web(
    draft: &mut Draft,
    metric: &Field,
    provider: &Field,
    check: Check,
    lookup: &Lookup,
) -> Result<(), Flaw> {
    if let Some(field) = CONDITIONS
        .map(|it| metric.get(it))
        .into_iter()
        .find(|it| it.text().is_some())
    {
        return Err(field
            .flaw("a webhook is judged by its status, and not by its reply; a Job can read that"));
    }
    if provider.get("method").text().is_none_or(|it| it != "POST") {
        return Err(provider
            .get("method")
            .flaw("a webhook is a POST; a Job can make any request"));
    }
    if let Some(field) = ["body", "jsonBody"]
        .map(|it| provider.get(it))
        .into_iter()
        .find(Field::exists)
    {
        return Err(field.flaw("a webhook has its own payload, with your values under metadata"));
    }
    // With no condition, nothing looks at what it picks.
    provider.ignore(&["jsonPath"]);
    let webhook = Webhook {
        headers: connection(provider, lookup)?,
        url: Some(draft.url(&filled(&provider.get("url"), lookup)?)),
        timeout: provider
            .get("timeoutSeconds")
            .duration()
            .filter(|it| !it.0.is_zero())
            .unwrap_or(Span::seconds(10)),
        secret_ref: None,
        metadata: BTreeMap::new(),
    };
    draft.check(
        metric,
        Check {
            webhook: Some(webhook),
            ..check
        },
    )
}

fn job(
    draft: &mut Draft,
    metric: &Field,
    provider: &Field,
    check: Check,
    lookup: &Lookup,
) -> Result<(), Flaw> {
    // Argo too judges a Job by its end alone.
    metric.ignore(&CONDITIONS);
    let spec = provider.get("spec");
    let timeout = spec
        .get("activeDeadlineSeconds")
        .duration()
        .unwrap_or(JOB_TIMEOUT);
    let body = spec
        .take()
        .filter(Value::is_object)
        .ok_or_else(|| spec.flaw("is missing, or is not a map"))?;
    let mut template = json!({"metadata": provider.get("metadata").take(), "spec": body});
    // Nothing fills our variables into a Job.
    let constant = |name: &str| {
        let known = |it: &str| {
            if it == "name" {
                Some(draft.name.clone())
            } else {
                draft.namespace.clone()
            }
        };
        let value = lookup(name)?;
        match &*value {
            "$(namespace)" if draft.namespace.is_none() => {
                Err(format!("{{{{{name}}}}} needs metadata.namespace"))
            }
            "$(name)" | "$(namespace)" => Ok(variables::expand(&value, known)),
            _ => Ok(value),
        }
    };
    fill_all(&mut template, &constant).map_err(|why| spec.flaw(why))?;
    let mut name = slug(
        &format!("{}-{}", draft.name, draft.check_name(&check.name)),
        usize::MAX,
    );
    if name.len() > LONGEST_CRON_JOB {
        let hash: String = digest(&json!(name)).chars().take(8).collect();
        name = format!("{}-{hash}", slug(&name, LONGEST_CRON_JOB - 9));
    }
    draft.check(
        metric,
        Check {
            job: Some(Job {
                cron_job: name.clone(),
                timeout,
            }),
            ..check
        },
    )?;
    let mut spec = json!({"suspend": true, "schedule": "@yearly", "jobTemplate": template});
    drop_nulls(&mut spec);
    draft
        .objects
        .push(draft.object("batch/v1", "CronJob", &name, spec));
    Ok(())
}

fn fill_all(value: &mut Value, lookup: &Lookup) -> Result<(), String> {
    match value {
        Value::String(text) => fill(text, lookup).map(|it| *text = it),
        Value::Array(items) => items.iter_mut().try_for_each(|it| fill_all(it, lookup)),
        Value::Object(map) => map.values_mut().try_for_each(|it| fill_all(it, lookup)),
        _ => Ok(()),
    }
}

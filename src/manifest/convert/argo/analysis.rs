//! From an analysis to checks: its templates, their arguments and their metrics.

use std::collections::{BTreeMap, HashSet};

use super::{GROUP, providers};
use crate::{
    api::{Check, Consequence, Span},
    manifest::convert::{
        draft::{Draft, blank_check, version},
        field::{Field, Flaw},
        stock::Stock,
        text::lasting,
    },
};

/// Far more than the checks that a Rollout may have.
const MOST_TEMPLATES: usize = 100;

/// By their placeholder. One with no equivalent is a loss only where it is used.
type Arguments = BTreeMap<String, Result<String, String>>;

/// Adds the checks, and returns how long Argo would go on measuring.
pub fn add<'a>(
    draft: &mut Draft<'a>,
    analysis: &Field<'a>,
    stock: &'a Stock<'a>,
    from_step: usize,
) -> Span {
    // Only about the records of a run.
    analysis.ignore(&["measurementRetention", "analysisRunMetadata"]);
    let templates = templates(draft, analysis, stock);
    let sources: Vec<_> = templates
        .iter()
        .map(|it| it.get("spec"))
        .chain([analysis.clone()])
        .collect();
    // Argo merges the templates, so each sees the arguments of all.
    let mut arguments = Arguments::new();
    for argument in sources.iter().flat_map(|it| it.get("args").items()) {
        let name = format!("args.{}", argument.get("name").text().unwrap_or_default());
        arguments.extend(value(&argument).map(|it| (name, it)));
    }
    let dry_runs = sources.iter().flat_map(|it| it.get("dryRun").items());
    let dry_runs: Vec<_> = dry_runs
        .filter_map(|it| it.get("metricName").text())
        .collect();
    let mut longest = Span::default();
    for template in &templates {
        template.get("spec").ignore(&["measurementRetention"]);
        for metric in template.get("spec").get("metrics").items() {
            let name = metric.get("name").text().unwrap_or_default();
            // A dry run that goes unrecognised only makes the check stricter.
            let is_dry = dry_runs
                .iter()
                .any(|it| [&name, ".*", "*"].contains(&&**it));
            let check = Check {
                from_step,
                on_failure: is_dry.then_some(Consequence::Warn),
                ..blank_check(&name)
            };
            longest = longest.max(
                metric
                    .or_lose(measure(draft, &metric, check, &arguments))
                    .unwrap_or_default(),
            );
        }
        template.audit();
    }
    longest
}

/// With those that they name in turn, each once.
fn templates<'a>(draft: &Draft, analysis: &Field<'a>, stock: &'a Stock<'a>) -> Vec<Field<'a>> {
    let (mut references, mut seen, mut found) = (
        analysis.get("templates").items(),
        HashSet::new(),
        Vec::new(),
    );
    let mut next = 0;
    while let Some(reference) = references.get(next).cloned() {
        next += 1;
        let mut open = || -> Result<Option<Field<'a>>, Flaw> {
            let is_global = reference.get("clusterScope").is_true();
            let kind = if is_global {
                "ClusterAnalysisTemplate"
            } else {
                "AnalysisTemplate"
            };
            let name = reference.get("templateName").name()?;
            let object = stock.find(GROUP, kind, &name, draft.namespace().filter(|_| !is_global));
            let object = object
                .ok_or_else(|| reference.flaw(format!("{kind} {name:?} is not in the input")))?;
            if seen.len() >= MOST_TEMPLATES {
                return Err(
                    reference.flaw(format!("an analysis may have {MOST_TEMPLATES} templates"))
                );
            }
            if !seen.insert((kind, name)) {
                return Ok(None);
            }
            let root = reference.ledger.open(object)?;
            root.ignore(&["metadata"]);
            version(&root, &["v1alpha1"]).map(|_| Some(root))
        };
        if let Some(root) = reference.or_lose(open()).flatten() {
            references.extend(root.get("spec").get("templates").items());
            found.push(root);
        }
    }
    found
}

/// None if it is only declared.
fn value(argument: &Field) -> Option<Result<String, String>> {
    let Some(from) = argument.get("valueFrom").take() else {
        return argument.get("value").read().map(Ok);
    };
    let why = match from["fieldRef"]["fieldPath"].as_str() {
        Some("metadata.name") => return Some(Ok("$(name)".to_owned())),
        Some("metadata.namespace") => return Some(Ok("$(namespace)".to_owned())),
        _ if from.get("podTemplateHashValue").is_some() => {
            "is Argo's hash, which pods no longer have; select them with pod=~\"$(pods)\""
        }
        _ if from.get("secretKeyRef").is_some() => {
            "comes from a Secret; give the check a secretRef"
        }
        _ => "comes from a field that may change with each release",
    };
    Some(Err(why.to_owned()))
}

fn measure(
    draft: &mut Draft,
    metric: &Field,
    mut check: Check,
    arguments: &Arguments,
) -> Result<Span, Flaw> {
    // An error or an unclear result holds the release, however often it comes.
    metric.ignore(&["consecutiveErrorLimit", "inconclusiveLimit"]);
    if metric
        .get("consecutiveSuccessLimit")
        .positive()
        .is_some_and(|it| it > 1)
    {
        metric
            .get("consecutiveSuccessLimit")
            .lose("passes in a row are not counted; the latest must be one");
    }
    let (interval, delay) = (
        metric.get("interval").duration(),
        metric.get("initialDelay").duration(),
    );
    check.interval = interval.unwrap_or(check.interval).max(Span::seconds(1));
    // Argo fails above its limit and we on reaching ours. Below zero it has none.
    let limit = u32::try_from(metric.get("failureLimit").integer().unwrap_or(0)).ok();
    check.failure_threshold = limit.map(|it| it + 1);
    check.on_failure.get_or_insert(if limit.is_some() {
        Consequence::Rollback
    } else {
        Consequence::Wait
    });
    let repeats = metric.get("count").positive().unwrap_or(1) - 1;
    let duration = lasting(delay.unwrap_or_default(), repeats, check.interval);
    let lookup = |name: &str| match arguments.get(name) {
        Some(Ok(value)) => Ok(value.clone()),
        Some(Err(why)) => Err(format!("{{{{{name}}}}} {why}")),
        None => Err(format!("{{{{{name}}}}} has no value")),
    };
    providers::add(draft, metric, check, &lookup)?;
    if interval.is_none() || metric.get("count").exists() {
        draft.note("A check has no count: it repeats from its step until the release ends.");
    }
    Ok(duration)
}

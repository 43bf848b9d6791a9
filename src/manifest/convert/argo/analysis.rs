//! From an analysis to checks: its templates, their arguments and their metrics.

use std::collections::{BTreeMap, HashSet};

use super::{GROUP, providers};
use crate::{
    api::{Check, Consequence, Span},
    manifest::convert::{
        builder::{Builder, blank_check, version},
        field::Field,
        input_index::InputIndex,
        text::total_duration,
    },
    manifest::problem::FileProblem,
};

/// Far more than the checks that a Rollout may have.
const MAX_TEMPLATES: usize = 100;

/// The value of each argument, by its placeholder. An error says why it has no equivalent, and is a
/// loss only if the argument is used.
type Arguments = BTreeMap<String, Result<String, String>>;

/// Adds the checks, and returns how long Argo would go on measuring.
pub fn add<'a>(
    builder: &mut Builder<'a>,
    analysis: &Field<'a>,
    inputs: &'a InputIndex<'a>,
    from_step: usize,
) -> Span {
    // These only affect the records that Argo keeps of a run.
    analysis.ignore(&["measurementRetention", "analysisRunMetadata"]);
    let templates = templates(builder, analysis, inputs);
    let sources: Vec<_> = templates
        .iter()
        .map(|it| it.get("spec"))
        .chain([analysis.clone()])
        .collect();
    // Argo merges the templates, so each sees the arguments of all.
    let mut arguments = Arguments::new();
    for argument in sources.iter().flat_map(|it| it.get("args").items()) {
        let name = format!("args.{}", argument.get("name").text().unwrap_or_default());
        arguments.extend(argument_value(&argument).map(|it| (name, it)));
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
            // Patterns other than these are not matched. That is safe: the check is then enforced.
            let is_dry = dry_runs
                .iter()
                .any(|it| [&name, ".*", "*"].contains(&&**it));
            let check = Check {
                from_step,
                on_failure: is_dry.then_some(Consequence::Warn),
                ..blank_check(&name)
            };
            let duration = metric.or_lose(add_metric(builder, &metric, check, &arguments));
            longest = longest.max(duration.unwrap_or_default());
        }
        template.lose_unread();
    }
    longest
}

/// The templates that `analysis` names, and those that they name in turn, each once.
fn templates<'a>(
    builder: &Builder,
    analysis: &Field<'a>,
    inputs: &'a InputIndex<'a>,
) -> Vec<Field<'a>> {
    let mut references = analysis.get("templates").items();
    let mut seen = HashSet::new();
    let mut found = Vec::new();
    let mut next = 0;
    while let Some(reference) = references.get(next).cloned() {
        next += 1;
        let mut open = || -> Result<Option<Field<'a>>, FileProblem> {
            let (kind, namespace) = if reference.get("clusterScope").is_true() {
                ("ClusterAnalysisTemplate", None)
            } else {
                ("AnalysisTemplate", builder.namespace())
            };
            let name = reference.get("templateName").name()?;
            let object = inputs.find(GROUP, kind, &name, namespace);
            let object = object
                .ok_or_else(|| reference.problem(format!("{kind} {name:?} is not in the input")))?;
            if seen.len() >= MAX_TEMPLATES {
                return Err(
                    reference.problem(format!("an analysis may have {MAX_TEMPLATES} templates"))
                );
            }
            if !seen.insert((kind, name)) {
                return Ok(None);
            }
            let root = reference.tracker.open(object)?;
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

/// None if the argument is declared without a value.
fn argument_value(argument: &Field) -> Option<Result<String, String>> {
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

/// Adds the check for one metric, and returns how long Argo would measure it.
fn add_metric(
    builder: &mut Builder,
    metric: &Field,
    mut check: Check,
    arguments: &Arguments,
) -> Result<Span, FileProblem> {
    // These need no equivalent: an error or an unclear result holds our release, however often it
    // comes.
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
    let interval = metric.get("interval").duration();
    let delay = metric.get("initialDelay").duration();
    check.interval = interval.unwrap_or(check.interval).max(Span::seconds(1));
    // Argo fails above its limit, and we fail on reaching our threshold. A negative limit means
    // that Argo never fails.
    let limit = u32::try_from(metric.get("failureLimit").integer().unwrap_or(0)).ok();
    check.failure_threshold = limit.map(|it| it + 1);
    check.on_failure.get_or_insert(if limit.is_some() {
        Consequence::Rollback
    } else {
        Consequence::Wait
    });
    let repeats = metric.get("count").positive().unwrap_or(1) - 1;
    let duration = total_duration(delay.unwrap_or_default(), repeats, check.interval);
    let lookup = |name: &str| match arguments.get(name) {
        Some(Ok(value)) => Ok(value.clone()),
        Some(Err(why)) => Err(format!("{{{{{name}}}}} {why}")),
        None => Err(format!("{{{{{name}}}}} has no value")),
    };
    providers::add(builder, metric, check, &lookup)?;
    if interval.is_none() || metric.get("count").exists() {
        builder.note("A check has no count: it repeats from its step until the release ends.");
    }
    Ok(duration)
}

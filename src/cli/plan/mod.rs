//! `plan`: what a release would do, and whether it can start. Nothing here writes.

mod group;
mod preview;

use std::time::Duration;

use preview::{Preview, Trial};
use serde_json::Value;

use super::{
    apply,
    connection::Connection,
    failure::Failure,
    names::Names,
    output::{self, row, table},
    show,
    start::{self, Flags},
    target::Target,
};
use crate::{
    api::{Check, Compare, Judgement, Pause, Record, Span, Split, Style, When},
    checks,
    cluster::{Api, Cluster},
    engine::{
        Seen,
        checks::{
            judge,
            variables::{self, Variables},
        },
        movers::Inventory,
        network::Network,
    },
    manifest::{Files, Input},
    model::{
        Change,
        json::{count, entries, put},
        marks::is_deploy_tool_key,
    },
    preflight::{self, Finding, Report, room},
    text::{clean, counted},
    view::{Batch, View},
};

/// Keeps the sum of the steps from overflowing, whatever `count` is.
const LONGEST_COUNT: Duration = Duration::from_secs(365 * 24 * 3600);

impl From<Finding> for Failure {
    fn from(finding: Finding) -> Self {
        finding
            .advice
            .into_iter()
            .fold(Self::error(finding.message), Self::hint)
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Json,
    Yaml,
}

/// Preview a release and run its preflight, writing nothing
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kubectl rollouts plan web
  kubectl rollouts plan group/shop
  kubectl rollouts plan -f rollout.yaml
  kubectl rollouts plan deploy/web --image app=web:1.9 --steps 5,25,50

It exits 1 if the release would be refused.")]
pub struct Plan {
    #[command(flatten)]
    names: Names,
    #[command(flatten)]
    files: Files,
    #[command(flatten)]
    flags: Flags,
    /// The output format
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

/// Where `compare` would find its counts.
async fn try_counting(cluster: &Cluster, seen: &Seen, settings: &Compare) -> String {
    match preflight::compare::try_reading(cluster, settings, &seen.record, &seen.snapshot).await {
        Some(Ok(reading)) => format!("reads {}", reading.origin),
        Some(Err(why)) => why,
        None => "no pod is ready to look for counts on".to_owned(),
    }
}

/// Measures each metric once, on the pods that run now.
async fn try_checks(cluster: &Cluster, seen: &Seen, view: &View) -> Vec<Trial> {
    let record = &seen.record;
    let observed = seen.observe();
    let values = Variables::new(record, None, observed.inventory());
    let trial = async |check: &Check| {
        let answer = match variables::probe(check, &values, "") {
            Some(probe) if check.limits().is_some() => {
                Some(checks::take(cluster, &record.namespace, &probe).await)
            }
            _ => None,
        };
        let measured = answer.and_then(|it| judge::measurement(check, &it, cluster.now().wall));
        let message = match (&measured, &check.compare) {
            (Some(measured), _) => clean(&measured.message),
            (None, Some(settings)) => clean(&try_counting(cluster, seen, settings).await),
            (None, None) => "not tried".to_owned(),
        };
        Trial {
            name: check.name.clone(),
            when: check.when,
            limit: view
                .checks
                .iter()
                .find(|it| it.name == check.name)
                .map(|it| it.limit.clone())
                .unwrap_or_default(),
            result: measured.as_ref().map(|it| it.result),
            value: measured.as_ref().and_then(|it| it.value),
            in_percent: check.limits().is_some_and(|it| it.are_in_percent()),
            message,
        }
    };
    futures::future::join_all(record.checks().map(trial)).await
}

impl Plan {
    pub async fn run(self, connection: &Connection) -> Result<(), Failure> {
        let has_flags = self.flags.has_plan() || !self.flags.images.is_empty();
        let input = match (self.names.is_empty(), self.files.is_empty()) {
            (false, true) => {
                self.names.require("plan")?;
                self.names.require_one_for("a flag of start", has_flags)?;
                Input::default()
            }
            (true, false) if !has_flags => apply::read(&self.files, connection)?,
            _ => {
                return Err(Failure::usage(
                    "give either a NAME, with start's flags if you like, or -f",
                ));
            }
        };
        let cluster = connection.open().await?;
        let mut reports = Vec::new();
        for document in &input.rollouts {
            let (_, mut record) = apply::merge(&cluster, connection, document).await?;
            let in_files = input.shared_checks(document, cluster.checks_namespace.as_deref())?;
            for shared in &in_files {
                output::say(&format!("Taking the checks of {shared} from the files."));
            }
            record.spec.write_out(&in_files);
            reports.push(preflight::run(&cluster, &record, None).await?);
        }
        let mut unreadable = Vec::new();
        match self.names.one() {
            Some(name @ Target::Rollout(_)) if !has_flags => {
                reports.push(preflight::run(&cluster, &name.record(&cluster).await?, None).await?)
            }
            Some(name) => {
                let workload = start::require_workload(&cluster, name).await?;
                let template = self.flags.template(&workload)?;
                let record = self.flags.record(&cluster, name, &workload).await?;
                reports.push(preflight::run(&cluster, &record, Some(&template)).await?);
            }
            None if self.names.is_empty() => {}
            None => {
                for found in self.names.find(&cluster).await? {
                    match found.record {
                        Ok(record) => reports.push(preflight::run(&cluster, &record, None).await?),
                        Err(error) => unreadable.push(Failure::from(error)),
                    }
                }
                if reports.is_empty() && unreadable.is_empty() {
                    output::say("No Rollouts found.");
                }
            }
        }
        let now = cluster.now().wall;
        let mut previews = Vec::new();
        for report in reports.iter().filter(|it| it.seen.workload().is_some()) {
            let view = View::new(&report.seen, None, now);
            previews.push(preview(
                report,
                &view,
                try_checks(&cluster, &report.seen, &view).await,
            )?);
        }
        let groups = group::previews(&previews);
        let mut document = serde_json::json!({"items": previews});
        if !groups.is_empty() {
            document["groups"] = serde_json::json!(groups);
        }
        match self.output {
            Some(Format::Json) => output::print(&output::json(&document)?)?,
            Some(Format::Yaml) => output::print(&output::yaml(&document)?)?,
            None if groups.is_empty() => previews
                .iter()
                .try_for_each(|it| output::print(&describe(it)))?,
            None => {
                let groups = groups.iter().map(group::describe);
                let sections: Vec<String> = groups.chain(previews.iter().map(describe)).collect();
                output::print(&sections.join("\n"))?
            }
        }
        let refusals = reports
            .iter()
            .filter_map(|it| output::require_preflight(it).err());
        let failure = unreadable.into_iter().chain(refusals).reduce(Failure::also);
        failure.map_or(Ok(()), Err)
    }
}

fn preview(report: &Report, view: &View, checks: Vec<Trial>) -> Result<Preview, Failure> {
    let record = &report.seen.record;
    let observed = report.seen.observe();
    let inventory = observed.inventory();
    let network = observed.network();
    let steps = record.steps();
    let style = record.style();
    let switched = network.as_ref().is_some_and(Network::is_a_switch);
    let splits = steps
        .iter()
        .map(|step| step.split(observed.mover().batch_size(step), inventory.desired));
    let route_diffs = route_diffs(network.as_ref(), splits)?;
    // While a primary is updated, it surges beside the canary's pods.
    let primary_surge = match inventory.serving {
        Some(primary) if style == Style::Primary => room::surge(primary),
        _ => 0,
    };
    let messages = |findings: &[Finding]| findings.iter().map(|it| clean(&it.message)).collect();
    Ok(Preview {
        name: record.name.clone(),
        namespace: record.namespace.clone(),
        workload: view.workload.clone(),
        group: view.group.clone(),
        change: (view.stable_revision.is_some() && view.revision != view.stable_revision)
            .then(|| view.images.clone()),
        replicas: inventory.desired,
        style,
        routed: network.is_some() && !switched,
        switched,
        other_services: record
            .traffic()
            .map(|it| it.other_services.clone())
            .unwrap_or_default(),
        batches: view.batches.clone(),
        route_diffs,
        peak_extra_pods: room::extra_pods(record, inventory).saturating_add(primary_surge),
        least_duration: least_duration(record, inventory, network.as_ref(), &view.batches),
        approvals: steps
            .iter()
            .filter(|step| step.pause == Pause::Manual)
            .count(),
        checks,
        refusals: messages(&report.refusals),
        warnings: messages(&report.warnings),
    })
}

/// The sum of the waits that a release cannot avoid.
fn least_duration(
    record: &Record,
    inventory: &Inventory,
    network: Option<&Network>,
    batches: &[Batch],
) -> Span {
    let steps = record.steps();
    let style = record.style();
    let pausing: Duration = steps
        .iter()
        .map(|step| match step.pause {
            Pause::For(span) => span.0,
            Pause::Manual => Duration::ZERO,
        })
        .sum();

    let settle = network.map(|it| it.traffic.settle.0).unwrap_or_default();
    let settling = if network.is_some_and(Network::is_a_switch) || style == Style::InPlace {
        settle
    } else {
        // Traffic settles after the canary's first endpoints, after the Service changes, and after
        // the routes are restored.
        settle * 3
    };

    // Each wave of new pods waits `minReadySeconds`. A partition is lowered one pod at a time, and
    // a primary becomes ready after its canary.
    let mut sizes: Vec<u32> = batches.iter().map(|it| it.pods).collect();
    sizes.dedup();
    let by_partition =
        !record.workload().is_deployment() && !record.workload().is_updated_by_eviction();
    let waves = if by_partition {
        inventory.desired as usize
    } else {
        sizes.len() + usize::from(style == Style::Primary)
    };
    let min_ready = inventory
        .workload
        .map_or(0, |it| count(&it["spec"]["minReadySeconds"]));
    let readying = Span::seconds(u64::from(min_ready) * waves as u64).0;

    let first_measurement = |step: usize| {
        let checks = record.checks();
        let running = checks.filter(|it| it.when == When::During && it.applies_to(step));
        let repeats = |it: &Check| it.count.map_or(0, |count| count.saturating_sub(1));
        let repeating = |it: &Check| it.interval.0.saturating_mul(repeats(it)).min(LONGEST_COUNT);
        running
            .map(|it| settle + it.window().0 + repeating(it))
            .max()
            .unwrap_or_default()
    };
    let measuring: Duration = (1..=steps.len()).map(first_measurement).sum();
    let comparing = record.checks().filter_map(|it| it.compare.as_ref());
    let warm_up = comparing.map(|it| it.warm_up().0).max();
    let measuring = measuring.max(warm_up.unwrap_or_default());
    Span(pausing + settling + readying + measuring + record.spec.keep_stable.0)
}

/// How the routes change at each step's split, and then at the finish.
fn route_diffs(
    network: Option<&Network>,
    splits: impl Iterator<Item = Split>,
) -> Result<Vec<String>, Failure> {
    let diff = |((_, old), (title, new)): (&(String, String), &(String, String))| {
        similar::TextDiff::from_lines(old, new)
            .unified_diff()
            .context_radius(2)
            .header(title, title)
            .to_string()
    };
    let mut diffs = Vec::new();
    let mut before = routes(network, &Split::NONE)?;
    for split in splits.chain([Split::ALL]) {
        let after = routes(network, &split)?;
        diffs.push(before.iter().zip(&after).map(diff).collect());
        before = after;
    }
    Ok(diffs)
}

/// For each router, the title and the YAML of the object that would carry `split`.
fn routes(network: Option<&Network>, split: &Split) -> Result<Vec<(String, String)>, Failure> {
    let mut all = Vec::new();
    for router in network.iter().flat_map(|it| &it.routers) {
        let mut route = router
            .written()
            .map(|it| Value::clone(it))
            .unwrap_or_default();
        let write = router.preview(split);
        match write.as_ref().map(|it| &it.change) {
            Some(Change::Patch(change) | Change::Create(change)) => {
                json_patch::merge(&mut route, change)
            }
            _ if router.borrowed().is_none() && split.is_none() => route = Value::Null,
            _ => {}
        }
        let annotations =
            entries(&route["metadata"]["annotations"]).filter(|(key, _)| !is_deploy_tool_key(key));
        let annotations: Value = annotations.map(|(key, it)| (key, it.clone())).collect();
        let mut shown = route["spec"].clone();
        put(
            &mut shown,
            &["(annotations)"],
            Some(annotations).filter(|it| entries(it).next().is_some()),
        );
        let text = if shown.is_null() {
            String::new()
        } else {
            output::yaml(&shown)? + "\n"
        };
        all.push((write.map_or_else(|| router.title(), |it| it.title()), text));
    }
    Ok(all)
}

fn describe(preview: &Preview) -> String {
    let line = |batch: &Batch| {
        row![
            batch.label(),
            batch.pods,
            match batch.step {
                None => 0,
                Some(_) if preview.style == Style::InPlace =>
                    preview.replicas.saturating_sub(batch.pods),
                Some(_) => preview.replicas,
            },
            batch.traffic(),
            show::pause(batch)
        ]
    };
    let header = row!["STEP", "NEW PODS", "OLD PODS", "SHARE", "PAUSE"];
    let by = if preview.routed {
        "route weights"
    } else if preview.switched {
        "the Service, which is switched at the end"
    } else {
        "pod counts, as there is no router"
    };
    let mut text = format!(
        "Rollout {}/{} releases {}. Traffic follows {by}.\n\n{}\n\n\
         Peak extra pods: {}\n\
         Least duration:  {}, plus pod starts, any checks and {}\n",
        preview.namespace,
        preview.name,
        preview.workload,
        table(
            &[header]
                .into_iter()
                .chain(preview.batches.iter().map(line))
                .collect::<Vec<_>>()
        ),
        preview.peak_extra_pods,
        preview.least_duration,
        counted(preview.approvals, "approval"),
    );
    if let Some(group) = &preview.group {
        text +=
            &format!("Group:           {group}, whose members wait for each other at each step\n");
    }
    if !preview.other_services.is_empty() {
        let names = preview.other_services.join(", ");
        text += &format!("Other Services:  {names}, on the stable pods until the end\n");
    }
    if !preview.checks.is_empty() {
        let line = |trial: &Trial| {
            let detail = if trial.result == Some(Judgement::Pass) && trial.value.is_some() {
                ""
            } else {
                &trial.message
            };
            row![
                trial.name,
                format!("{:?}", trial.when),
                trial.limit,
                trial
                    .value
                    .map_or("-".to_owned(), |it| judge::show(it, trial.in_percent)),
                detail
            ]
        };
        let header = row!["CHECK", "WHEN", "LIMIT", "STABLE NOW", ""];
        text += &format!(
            "\n{}\n",
            table(
                &[header]
                    .into_iter()
                    .chain(preview.checks.iter().map(line))
                    .collect::<Vec<_>>()
            )
        );
    }
    for (batch, diff) in preview
        .batches
        .iter()
        .zip(&preview.route_diffs)
        .filter(|(_, diff)| !diff.is_empty())
    {
        let title = batch.step.map_or_else(
            || "At the finish, before the routes are restored".to_owned(),
            |it| format!("Step {it}"),
        );
        text += &format!("\n{title}:\n");
        text.extend(
            diff.lines()
                .filter(|line| !line.starts_with("+++") && !line.starts_with("@@"))
                .map(|line| clean(line) + "\n"),
        );
    }
    text
}

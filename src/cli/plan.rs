//! What a release would do, and whether it can. Nothing here writes.

use serde::Serialize;
use serde_json::Value;

use super::{
    apply,
    connection::Connection,
    failure::Failure,
    output::{self, row, table},
    show,
    start::{self, Flags},
    target::Target,
};
use crate::{
    api::{Check, Judgement, Pause, Span, Split, Style, When},
    checks,
    cluster::{Api, Cluster},
    engine::{
        Seen,
        checks::{
            judge,
            probe::{self, Facts},
        },
        network::Network,
    },
    manifest::Files,
    model::{
        Change,
        json::{count, entries, put},
        marks::is_deploy_tool_key,
    },
    preflight::{self, Finding, Report, quota},
    text::{clean, counted},
    view::{Batch, View},
};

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
  kubectl rollouts plan -f rollout.yaml
  kubectl rollouts plan deploy/web --image app=web:1.9 --steps 5,25,50

It exits 1 if the release would be refused.")]
pub struct Plan {
    /// The Rollout, or a workload such as deploy/web
    #[arg(value_name = "NAME")]
    name: Option<Target>,
    #[command(flatten)]
    files: Files,
    #[command(flatten)]
    flags: Flags,
    /// The output format
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Preview {
    name: String,
    namespace: String,
    workload: String,
    replicas: u32,
    style: Style,
    routed: bool,
    /// With no router, the Service is switched from the old pods to the new.
    switched: bool,
    batches: Vec<Batch>,
    /// For each step, how its routes differ from the step before.
    route_diffs: Vec<String>,
    peak_extra_pods: u32,
    /// Without the time that pods take to start, and people to approve.
    least_duration: Span,
    approvals: usize,
    checks: Vec<Trial>,
    refusals: Vec<String>,
    warnings: Vec<String>,
}

/// A check, with what its query gives for the stable pods now.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Trial {
    name: String,
    when: When,
    limit: String,
    /// None for a webhook or a Job, which may do anything and so is not tried.
    result: Option<Judgement>,
    value: Option<f64>,
    message: String,
}

async fn try_checks(cluster: &Cluster, seen: &Seen, view: &View) -> Vec<Trial> {
    let (record, observed) = (&seen.record, seen.observe());
    let facts = Facts::new(record, None, observed.inventory());
    let trial = async |check: &Check| {
        let answer = match probe::of(check, &facts, "") {
            Some(probe) if check.limits().is_some() => {
                Some(checks::take(cluster, &record.namespace, &probe).await)
            }
            _ => None,
        };
        let measured = answer.and_then(|it| judge::measurement(check, &it, cluster.now().wall));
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
            message: measured.map_or_else(|| "not tried".to_owned(), |it| clean(&it.message)),
        }
    };
    futures::future::join_all(record.spec.checks.iter().map(trial)).await
}

impl Plan {
    pub async fn run(self, connection: &Connection) -> Result<(), Failure> {
        let has_flags = self.flags.has_plan() || !self.flags.images.is_empty();
        let documents = match &self.name {
            Some(_) if self.files.is_empty() => Vec::new(),
            None if !self.files.is_empty() && !has_flags => apply::documents(&self.files)?,
            _ => {
                return Err(Failure::usage(
                    "give either a NAME, with start's flags if you like, or -f",
                ));
            }
        };
        let cluster = connection.open().await?;
        let mut reports = Vec::new();
        for document in &documents {
            let (_, record) = apply::merge(&cluster, connection, document).await?;
            reports.push(preflight::run(&cluster, &record, None).await?);
        }
        match &self.name {
            Some(name @ Target::Rollout(_)) if !has_flags => {
                reports.push(preflight::run(&cluster, &name.record(&cluster).await?, None).await?)
            }
            Some(name) => {
                let workload = start::require_workload(&cluster, name).await?;
                let (template, record) = (
                    self.flags.template(&workload)?,
                    self.flags.record(&cluster, name, &workload).await?,
                );
                reports.push(preflight::run(&cluster, &record, Some(&template)).await?);
            }
            None => {}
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
        match self.output {
            Some(Format::Json) => {
                output::print(&output::json(&serde_json::json!({"items": previews}))?)?
            }
            Some(Format::Yaml) => {
                output::print(&output::yaml(&serde_json::json!({"items": previews}))?)?
            }
            None => previews
                .iter()
                .try_for_each(|it| output::print(&describe(it)))?,
        }
        reports.iter().try_for_each(output::require_preflight)
    }
}

fn preview(report: &Report, view: &View, checks: Vec<Trial>) -> Result<Preview, Failure> {
    let (record, observed) = (&report.seen.record, report.seen.observe());
    let (mover, inventory) = (observed.mover(), observed.inventory());
    let network = observed.network();
    let steps = record.steps();

    let mut route_diffs = Vec::new();
    let mut before = routes(network.as_ref(), &Split::NONE)?;
    for split in steps
        .iter()
        .map(|step| step.split(mover.batch_size(step), inventory.desired))
        .chain([Split::ALL])
    {
        let after = routes(network.as_ref(), &split)?;
        let diff = |((_, old), (title, new)): (&(String, String), &(String, String))| {
            similar::TextDiff::from_lines(old, new)
                .unified_diff()
                .context_radius(2)
                .header(title, title)
                .to_string()
        };
        route_diffs.push(before.iter().zip(&after).map(diff).collect());
        before = after;
    }

    let timed = |step: &crate::api::Step| {
        if let Pause::For(span) = step.pause {
            Some(span.0)
        } else {
            None
        }
    };
    let (style, switched) = (
        record.style(),
        network.as_ref().is_some_and(Network::is_a_switch),
    );
    // Once for the canary's first endpoints, once for the Service, and once for the restored routes.
    let settles = if switched || style == Style::InPlace {
        1
    } else {
        3
    };
    let settle = network
        .as_ref()
        .map(|it| it.traffic.settle.0)
        .unwrap_or_default();
    let settling = settle * settles;
    let mut sizes: Vec<u32> = view.batches.iter().map(|it| it.pods).collect();
    sizes.dedup();
    let min_ready = inventory
        .workload
        .map_or(0, |it| count(&it["spec"]["minReadySeconds"]));
    let by_partition =
        !record.workload().is_deployment() && !record.workload().is_updated_by_eviction();
    // A partition is lowered a pod at a time, and a primary has to become ready after its canary.
    let waves = if by_partition {
        inventory.desired as usize
    } else {
        sizes.len() + usize::from(style == Style::Primary)
    };
    let readying = Span::seconds(u64::from(min_ready) * waves as u64).0;
    let measuring = |step: usize| {
        let running = record
            .spec
            .checks
            .iter()
            .filter(|it| it.when == When::During && it.from_step <= step);
        running
            .map(|it| settle + it.window().0)
            .max()
            .unwrap_or_default()
    };
    let promoting = inventory
        .serving
        .filter(|_| style == Style::Primary)
        .map_or(0, quota::surge);
    let messages = |findings: &[Finding]| findings.iter().map(|it| clean(&it.message)).collect();
    Ok(Preview {
        name: record.name.clone(),
        namespace: record.namespace.clone(),
        workload: view.workload.clone(),
        replicas: inventory.desired,
        style,
        routed: network.is_some() && !switched,
        switched,
        batches: view.batches.clone(),
        route_diffs,
        peak_extra_pods: quota::extra_pods(record, inventory).saturating_add(promoting),
        least_duration: Span(
            steps.iter().filter_map(timed).sum::<std::time::Duration>()
                + settling
                + readying
                + (1..=steps.len())
                    .map(measuring)
                    .sum::<std::time::Duration>()
                + record.spec.keep_stable.0,
        ),
        approvals: steps
            .iter()
            .filter(|step| step.pause == Pause::Manual)
            .count(),
        checks,
        refusals: messages(&report.refusals),
        warnings: messages(&report.warnings),
    })
}

/// What carries each router's split, as YAML, with this one.
fn routes(network: Option<&Network>, split: &Split) -> Result<Vec<(String, String)>, Failure> {
    let mut all = Vec::new();
    for router in network.iter().flat_map(|it| &it.routers) {
        let (mut route, write) = (
            router
                .written()
                .map(|it| Value::clone(it))
                .unwrap_or_default(),
            router.preview(split),
        );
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
    let by = match (preview.routed, preview.switched) {
        (true, _) => "route weights",
        (_, true) => "the Service, which is switched at the end",
        _ => "pod counts, as there is no router",
    };
    let mut text = format!(
        "Rollout {}/{} releases {}. Traffic follows {by}.\n\n{}\n\nPeak extra pods: {}\nLeast duration:  {}, plus pod starts and {}\n",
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
    if !preview.checks.is_empty() {
        let line = |it: &Trial| {
            let detail = if it.result == Some(Judgement::Pass) && it.value.is_some() {
                ""
            } else {
                &it.message
            };
            row![
                it.name,
                format!("{:?}", it.when),
                it.limit,
                it.value.map_or("-".to_owned(), judge::number),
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

//! `status`: where a Rollout or a group stands.

use futures::StreamExt;
use serde_json::{Value, json};

use super::{
    cells::{self, driver, or_dash, pause, percent},
    listing::fail_with,
};
use crate::{
    api::{Record, Served, Time},
    cli::{
        connection::Connection,
        failure::Failure,
        names::{Found, Name, Names},
        output::{self, Format, print_document, row, table},
    },
    cluster::{Api, Cluster, hold_policy},
    engine::compare::words,
    text::{self, clean},
    view::{self, Batch, BatchState, GroupView, View, direct_read},
};

const READS_AT_ONCE: usize = 8;

/// Show where a Rollout or a group stands, and why
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kubectl rollouts status web
  kubectl rollouts status group/shop
  kubectl rollouts status deploy/web -o json | jq .phase")]
pub struct Status {
    #[command(flatten)]
    names: Names,
    /// The output format; wide adds pods and events
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

/// A Rollout's name, and its view or why it cannot be read.
type Member = (String, Result<View, String>);

async fn read(cluster: &Cluster, record: Record) -> Result<View, Failure> {
    let mut seen = direct_read::one(cluster, record).await?;
    hold_policy::show_if_gone(cluster, [&mut seen]).await;
    let view = View::new(&seen, None, cluster.now().wall);
    Ok(view.aimed_at(&cluster.place_of(&seen.record.namespace)))
}

/// Of those that are named and can be read.
pub async fn views(cluster: &Cluster, names: &Names) -> Vec<View> {
    let found = names.find_any(cluster).await.unwrap_or_default();
    let members = read_each(cluster, found).await.into_iter();
    members.flat_map(|(_, view)| view).collect()
}

/// One that cannot be read fails no other.
async fn read_each(cluster: &Cluster, found: Vec<Found>) -> Vec<Member> {
    let read = async |found: Found| {
        let view = match found.record {
            Ok(record) => read(cluster, record).await,
            Err(error) => Err(error.into()),
        };
        (found.name, view.map_err(|failure| clean(&failure.message)))
    };
    let reads = futures::stream::iter(found).map(&read);
    reads.buffered(READS_AT_ONCE).collect().await
}

impl Status {
    pub fn new(name: Name, output: Option<Format>) -> Self {
        let names = name.into();
        Self { names, output }
    }

    pub async fn run(self, connection: &Connection) -> Result<(), Failure> {
        self.names.require("show")?;
        let cluster = connection.open().await?;
        if let Some(target) = self.names.one() {
            let view = read(&cluster, target.record(&cluster).await?).await?;
            return self.print_one(&cluster, view).await;
        }
        let members = read_each(&cluster, self.names.find(&cluster).await?).await;
        let views: Vec<&View> = members.iter().flat_map(|(_, view)| view).collect();
        let group = self.names.group().and_then(|name| as_group(name, &members));
        let now = cluster.now().wall;
        let describe = |view: &&View| describe(view, now, self.output);
        match (self.output, group) {
            (Some(Format::Json | Format::Yaml), Some(group)) => {
                let mut document = json!(group);
                document["namespace"] = json!(*cluster.namespace);
                document["members"] = json!(views);
                document["unreadable"] = unreadable(&members);
                print_document(&document, self.output)?
            }
            (Some(Format::Json | Format::Yaml), None) => {
                print_document(&json!({"items": views}), self.output)?
            }
            _ if members.is_empty() => output::say("No Rollouts found."),
            (Some(Format::Name), _) => {
                let names = views.iter().map(|it| format!("rollout/{}\n", it.name));
                output::print(&names.collect::<String>())?
            }
            (format, Some(group)) => {
                let mut sections = vec![describe_group(&group, &cluster.namespace, &members, now)];
                if format == Some(Format::Wide) {
                    sections.extend(views.iter().map(describe));
                }
                output::print(&sections.join("\n\n"))?
            }
            (_, None) => {
                let sections: Vec<String> = views.iter().map(describe).collect();
                output::print(&sections.join("\n\n\n"))?
            }
        }
        let errors = members.iter().filter_map(|(name, view)| {
            Some(Failure::error(format!("{name}: {}", view.as_ref().err()?)))
        });
        fail_with(errors.collect())
    }

    async fn print_one(&self, cluster: &Cluster, view: View) -> Result<(), Failure> {
        if self.output == Some(Format::Name) {
            return output::print(&format!("rollout/{}", view.name));
        }
        let members = members_around(cluster, &view).await;
        let group = view.group.as_ref().and_then(|it| as_group(it, &members));
        let now = cluster.now().wall;
        match (self.output, group) {
            (Some(Format::Json | Format::Yaml), None) => print_document(&view, self.output),
            (Some(Format::Json | Format::Yaml), Some(group)) => {
                let fellows = members.iter().filter(|(name, _)| *name != view.name);
                let mut document = json!(view);
                document["fellows"] = fellows.map(fellow).collect();
                document["waitsFor"] = json!(group.waits_for);
                print_document(&document, self.output)
            }
            (format, group) => {
                let mut sections = vec![describe(&view, now, format)];
                sections
                    .extend(group.map(|it| describe_group(&it, &view.namespace, &members, now)));
                output::print(&sections.join("\n\n"))
            }
        }
    }
}

/// The members of this Rollout's group, itself included. Its own status does not depend on them, so
/// a failure to list them is only a warning.
async fn members_around(cluster: &Cluster, view: &View) -> Vec<Member> {
    let Some(group) = &view.group else {
        return Vec::new();
    };
    let mut found = match Names::from(Name::Group(group.clone())).find(cluster).await {
        Ok(found) => found,
        Err(failure) => {
            output::say(&format!("warning: {}", failure.message));
            return Vec::new();
        }
    };
    found.retain(|it| it.name != view.name);
    let mut members = read_each(cluster, found).await;
    members.push((view.name.clone(), Ok(view.clone())));
    members.sort_by(|a, b| a.0.cmp(&b.0));
    members
}

fn as_group(name: &str, members: &[Member]) -> Option<GroupView> {
    let members: Vec<_> = members.iter().map(|(name, view)| (&**name, view)).collect();
    GroupView::new(name, &members)
}

fn unreadable(members: &[Member]) -> Value {
    let entry =
        |(name, view): &Member| Some(json!({"name": name, "message": view.as_ref().err()?}));
    members.iter().filter_map(entry).collect()
}

fn fellow((name, view): &Member) -> Value {
    match view {
        Ok(view) => json!({"name": name, "phase": view.phase, "message": view.message}),
        Err(why) => json!({"name": name, "phase": null, "message": why}),
    }
}

fn describe_group(group: &GroupView, namespace: &str, members: &[Member], now: Time) -> String {
    let count = text::counted(members.len(), "member");
    let mut facts = vec![
        row!["Group:", format!("{namespace}/{} ({count})", group.name)],
        row!["Phase:", group.phase],
        row!["Why:", group.message],
    ];
    if !group.waits_for.is_empty() {
        facts.push(row!["Waits for:", group.waits_for.join(", ")]);
    }
    if group.unattended {
        facts.push(row!["Driver:", "UNATTENDED"]);
    }
    let headings = [
        "MEMBER", "PHASE", "STEP", "READY", "WEIGHT", "DRIVER", "IMAGES", "WHY",
    ];
    let mut rows = vec![headings.map(str::to_owned).to_vec()];
    rows.extend(members.iter().map(|(name, view)| match view {
        Ok(view) => headings.map(|it| cells::of_rollout(view, it, now)).to_vec(),
        Err(why) => row![name, "Unreadable", "-", "-", "-", "-", "-", why],
    }));
    format!("{}\n\n{}", table(&facts), table(&rows))
}

fn describe(view: &View, now: Time, format: Option<Format>) -> String {
    let revision = |revision: &Option<_>, images: &str, (ready, wanted)| {
        let revision = or_dash(revision.as_ref());
        format!("{images} ({revision}), {ready}/{wanted} ready")
    };
    let old_pods = (view.stable_replicas.ready, view.stable_replicas.desired);
    let mut facts = vec![
        row![
            "Rollout:",
            format!(
                "{}/{} ({}, {})",
                view.namespace, view.name, view.workload, view.style
            )
        ],
        row!["Phase:", view.phase],
        row!["Why:", view.message],
    ];
    if view.stable_revision.is_some() {
        facts.push(row![
            "Stable:",
            revision(&view.stable_revision, &view.stable_images, old_pods)
        ]);
    }
    if view.revision.is_some() && view.revision != view.stable_revision {
        let pods = view.release.as_ref().map_or((0, 0), |_| view.ready());
        facts.push(row!["New:", revision(&view.revision, &view.images, pods)]);
    }
    if let Some(release) = &view.release {
        facts.push(row![
            "Started:",
            release.started.describe(&format!(
                "started it {} ago",
                text::between(release.started.at, now)
            ))
        ]);
    }
    if let Some(wave) = &view.wave {
        facts.push(row!["Wave:", format!("{} of {}", wave.number, wave.waves)]);
    }
    if view.driver.is_some() || view.unattended {
        facts.push(row!["Driver:", driver(view, now)]);
    }
    if view.unattended {
        let note = "nothing moves and nothing is checked until `wait` or `watch` runs";
        facts.push(row!["Note:", note]);
    }
    facts.extend(view.exceptions().into_iter().map(|it| row!["Note:", it]));
    let mut sections = vec![table(&facts)];

    let batch = |batch: &Batch| {
        let state = match batch.state {
            BatchState::Passed => "passed",
            BatchState::Current => "current",
            BatchState::Ahead => "",
        };
        row![
            batch.label(),
            batch.pods,
            batch.traffic(),
            pause(batch),
            state
        ]
    };
    let mut section = |header: Vec<String>, rows: Vec<Vec<String>>| {
        if !rows.is_empty() {
            sections.push(table(&[vec![header], rows].concat()));
        }
    };
    let share = if view.desired_weight.is_some() {
        "WEIGHT"
    } else {
        "SHARE"
    };
    section(
        row!["STEP", "PODS", share, "PAUSE", ""],
        view.batches.iter().map(batch).collect(),
    );
    let routes = view.routes.iter().map(|it| {
        row![
            it.name,
            it.label(),
            percent(it.share),
            percent(Some(it.desired_weight)),
            it.message
        ]
    });
    section(
        row!["ROUTE", "RULE", "LIVE", "WANTED", "STATE"],
        routes.collect(),
    );
    let check = |check: &view::Check| {
        let measured = check
            .measured_at
            .map(|at| format!("{} ago", text::between(at, now)));
        let result = or_dash(check.result.map(|result| format!("{result:?}")));
        let value = or_dash(check.value.is_some().then(|| check.outcome()));
        // A value that passes needs no explanation.
        let detail = if check.passing && check.value.is_some() {
            ""
        } else {
            &check.message
        };
        row![
            check.name,
            result,
            value,
            or_dash(check.stable()),
            check.limit,
            check.sparkline(),
            or_dash(check.count()),
            or_dash(measured),
            detail
        ]
    };
    let header = row![
        "CHECK", "RESULT", "CANARY", "STABLE", "LIMIT", "TREND", "FAILED", "MEASURED", "DETAIL"
    ];
    section(header, view.checks.iter().map(check).collect());
    let side = |(name, side): (&str, Served)| {
        row![
            name,
            words::figure(side.requests_per_second),
            or_dash(side.share.map(words::percent)),
            or_dash(side.error_rate.map(words::percent)),
            or_dash(side.mean_seconds.map(words::duration)),
            or_dash(side.p99_within_seconds.map(words::duration))
        ]
    };
    let sides = view.measured.iter();
    let sides = sides.flat_map(|it| [("canary", it.canary), ("stable", it.stable)]);
    section(
        row![
            "SIDE",
            "REQUESTS/S",
            "SHARE",
            "ERRORS",
            "MEAN",
            "99% WITHIN"
        ],
        sides.map(side).collect(),
    );
    section(
        row!["LOG OF THE FAILING POD"],
        view.failure_log.iter().map(|it| row![it]).collect(),
    );
    if format == Some(Format::Wide) {
        section(
            row!["POD", "NODE", "RESTARTS", "STATE"],
            view.pods
                .iter()
                .map(|it| row![it.name, it.node, it.restarts, it.state])
                .collect(),
        );
        section(
            row!["TIME", "REASON", "EVENT"],
            view.events
                .iter()
                .map(|it| row![text::clock(it.at), it.reason, it.message])
                .collect(),
        );
    }
    sections.join("\n\n")
}

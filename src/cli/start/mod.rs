//! The `start` command: one release with no YAML, of a new image or of what another command changes.

mod child;
mod destination;
mod effect;
mod flags;
mod following;
mod going_back;
mod grouping;
mod member;
mod replan;
mod selection;
mod waves;
mod wrapper;

use std::ffi::OsString;

pub use flags::Flags;
use selection::Selection;
use serde_json::json;

use super::{
    action::{self, Action},
    connection::Connection,
    failure::Failure,
    follow::{self, DriveFlags, Follower},
    freeze,
    group::{self, Group},
    names::Name,
    output::{require_preflight, say},
    redo,
    target::{self, Target},
    verdict::{self, Aim},
    wait::Milestone,
};
use crate::{
    api::{Outcome, Pace, Revision, Span},
    cluster::{Api, Cluster, store},
    driver::Driver,
    engine::{self, Seen, requests::Command},
    model::{Object, json::text, template},
    preflight,
};

/// Release a new image, or whatever a command changes, in steps and with no YAML
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kubectl rollouts start deploy/web --image app=web:1.9
  kubectl rollouts start deploy/web --image app=web:1.9 --steps 5,25,50 --pause 5m
  kubectl rollouts start deploy/web --image app=web:1.9 --service web --route httproute/web
  kubectl rollouts start deploy/web --image app=web:1.9.1 --full --reason hotfix
  kubectl rollouts start deploy/web --pause 5m -- kubectl apply -f web.yaml
  kubectl rollouts start -l app.kubernetes.io/instance=shop --pause 5m \\
    --on-rollback 'helm rollback shop' -- helm upgrade shop ./chart
  kubectl rollouts start deploy/web --image app=web:1.9 --wave staging --wave eu,us --bake 1h

It uses the workload's Rollout. If there is none, it makes one that removes itself after \
the release.

With --image it returns at the first gate that waits for approval. With a command it stays until \
the end. Several workloads are a group: they move in step, and if one is rolled back, all are.

With --wave it stays until the end too. Run the same command again, on any machine, to carry on.")]
pub struct Start {
    /// The workload, such as deploy/web; with a command there may be several
    #[arg(value_name = "WORKLOAD")]
    workload: Vec<Target>,
    /// In place of names, the workloads whose labels match, such as app.kubernetes.io/instance=shop
    #[arg(short = 'l', long, value_name = "SELECTOR")]
    #[arg(requires = "command", conflicts_with = "workload")]
    selector: Option<String>,
    #[command(flatten)]
    flags: Flags,
    /// With a command, when to return [default: done]
    #[arg(long = "for", value_name = "WHAT", requires = "command")]
    milestone: Option<Milestone>,
    /// A shell command to run if what the command changed is rolled back, such as `helm rollback`
    #[arg(long, value_name = "COMMAND")]
    #[arg(requires = "command", conflicts_with = "no_wait")]
    on_rollback: Option<String>,
    /// Run the command even if a workload does not exist yet, as for a first install
    #[arg(long, requires = "command")]
    allow_missing: bool,
    /// For a hotfix: skip all pauses and checks, but never readiness or settling
    #[arg(long, conflicts_with_all = ["steps", "pause", "compare", "uses", "waves"])]
    full: bool,
    #[command(flatten)]
    waves: waves::WaveFlags,
    #[command(flatten)]
    drive: DriveFlags,
    /// The command that changes the workloads, with its arguments
    #[arg(last = true, value_name = "COMMAND", conflicts_with_all = ["images", "revision"])]
    command: Vec<OsString>,
}

pub async fn require_workload(cluster: &Cluster, target: &Target) -> Result<Object, Failure> {
    let missing = || {
        Failure::error(format!(
            "{} does not exist in namespace {:?}",
            target.workload(),
            cluster.namespace
        ))
    };
    target.read_workload(cluster).await?.ok_or_else(missing)
}

impl Start {
    pub async fn run(self, connection: &Connection) -> Result<(), Failure> {
        if self.workload.is_empty() && self.selector.is_none() {
            return Err(Failure::usage(
                "name a workload, such as deploy/web, or select some with -l",
            ));
        }
        if !self.command.is_empty() && self.waves.are_given() {
            return Box::pin(waves::run(&self, connection)).await;
        }
        if !self.command.is_empty() {
            return wrapper::run(&self, connection).await;
        }
        let example = "kubectl rollouts start deploy/web -- helm upgrade web ./chart";
        match &self.workload[..] {
            _ if self.flags.images.is_empty() => {
                let message = "give --image CONTAINER=IMAGE, or a command after `--`";
                Err(Failure::usage(message).hint(example))
            }
            [_] if self.waves.are_given() => Box::pin(waves::run(&self, connection)).await,
            [target] => self.set_images(target, connection).await,
            _ => Err(Failure::usage(
                "--image takes one workload; for several, give a command after `--`",
            )),
        }
    }

    fn pace(&self) -> Pace {
        if self.full { Pace::Full } else { Pace::Staged }
    }

    /// A driver that starts the release first takes the request of `--full` for a promotion.
    async fn take_credit(
        &self,
        follower: &mut Follower,
        revision: &Revision,
    ) -> Result<(), Failure> {
        if self.full {
            let credit = Command::Credit {
                revision: revision.clone(),
            };
            follower
                .session
                .ask(&credit, self.drive.reason.as_deref())
                .await?;
        }
        Ok(())
    }

    fn selection(&self) -> Selection<'_> {
        match &self.selector {
            Some(selector) => Selection::Labelled(selector),
            None => Selection::Named(&self.workload),
        }
    }

    async fn set_images(&self, target: &Target, connection: &Connection) -> Result<(), Failure> {
        let cluster = connection.open().await?;
        let (user, workload) = tokio::join!(cluster.user(), require_workload(&cluster, target));
        let workload = workload?;
        let template = self.flags.template(&workload)?;
        let mut record = self.flags.record(&cluster, target, &workload).await?;
        let config = cluster
            .gather(&record.namespace, |_| {
                engine::config_needs(&record, &template)
            })
            .await?;
        let revision = engine::revision(&record, &config, &template);
        self.drive.check_revision(Some(&revision))?;
        let is_new = record.uid.is_empty();
        if record.status.rejected.contains(&revision) {
            let failure = verdict::rejected(&record, &revision);
            let session = target::session_for(&Driver::new(cluster, &user), record);
            return follow::run(session, None, async |_| Err(failure)).await;
        }
        if record.status.release.is_none() {
            let report = preflight::run(&cluster, &record, Some(&template)).await?;
            if report.running.as_ref() == Ok(&revision)
                && template::revision(&template) == *workload.revision()
            {
                say(&format!(
                    "{workload} already runs {}.",
                    template::images(&template)
                ));
                return Ok(());
            }
            require_preflight(&report)?;
            report
                .running
                .map_err(|cause| Failure::error(cause.message))?;
        } else {
            redo::require_rights(&cluster, &record).await?;
        }
        if self.full && record.is_paused() {
            return Err(
                Failure::error(format!("nothing was changed: {} is paused", record.name)).hint(
                    format!(
                        "`kubectl rollouts continue {}` ends the pause.",
                        record.name
                    ),
                ),
            );
        }
        freeze::require_none(&cluster, &self.drive).await?;
        if is_new {
            flags::describe(&record).iter().for_each(|line| say(line));
            warn_if_rolled_back(&workload, &revision);
            record = store::create(&cluster, record).await?;
        }
        let action = SetImages {
            start: self,
            is_new,
        };
        let (names, driver) = (
            Name::One(target.clone()).into(),
            Driver::new(cluster, &user),
        );
        action::run_on(&action, &names, &driver, vec![record.into()]).await
    }
}

/// A one-off Rollout has no list of rejected revisions, but the workload knows its last release.
fn warn_if_rolled_back(workload: &Object, revision: &Revision) {
    if let Some(last) = workload.last_release()
        && last["revision"] == revision.0
        && last["outcome"] == json!(Outcome::RolledBack)
    {
        let (images, why) = (text(&last["images"]), text(&last["message"]));
        say(&format!(
            "warning: the last release of {images} was rolled back: {why}"
        ));
    }
}

/// `start --image`, once the Rollout is stored.
struct SetImages<'a> {
    start: &'a Start,
    /// This process made the Rollout.
    is_new: bool,
}

impl SetImages<'_> {
    async fn release(&self, follower: &mut Follower, drive: &DriveFlags) -> Result<(), Failure> {
        let template = |seen: &Seen| self.start.flags.template(redo::workload(seen)?);
        match follower.set_template(template).await {
            Ok(revision) => {
                self.start.take_credit(follower, &revision).await?;
                follower.release(&revision, self.start.pace(), drive).await
            }
            Err(failure) if self.is_new => {
                follower.session.ask(&Command::Delete, None).await?;
                follower.until(&Aim::Gone).await.and(Err(failure))
            }
            Err(failure) => Err(failure),
        }
    }
}

impl Action for SetImages<'_> {
    const VERB: &'static str = "release";

    fn timeout(&self) -> Option<Span> {
        self.start.drive.timeout
    }

    async fn alone(&self, follower: &mut Follower) -> Result<(), Failure> {
        self.release(follower, &self.start.drive).await
    }

    async fn together(&self, group: &mut Group) -> Result<(), Failure> {
        group.read_all().await?;
        // A change that the named member has held so far is about to be replaced.
        let check = async |member: &mut group::Member| {
            if member.is_named {
                return Ok(());
            }
            member.preflight().await
        };
        group.each(check).await?;
        let record_only = self.start.drive.without_waiting();
        group
            .each_named(async |it| self.release(it, &record_only).await)
            .await?;
        group.pursue(&self.start.drive).await
    }
}

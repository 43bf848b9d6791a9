//! The `wait` command: how a pipeline learns what became of its change.

mod result;

use std::{cell::RefCell, collections::BTreeMap, rc::Rc, time::Duration};

use futures::future::join_all;
use serde_json::json;

use super::{
    action::{self, Action},
    connection::Connection,
    failure::{self, Exit, Failure},
    follow::{DriveFlags, Follower, aim},
    group::{Group, Member},
    images::{self, Image},
    names::{Found, Names},
    output::{self, say},
    rollback::Rollback,
    target::{self, Target},
    verdict::{self, Aim, Until},
};
use crate::{
    api::{self, Outcome, PastRelease, Revision, Span, State},
    cluster::Cluster,
    driver::{Driver, Session},
    engine::{
        Seen,
        requests::{self, Command},
    },
    model::{Object, json::text},
};

/// With no `--timeout`, how long a change with the expected images may take to be applied.
const ARRIVAL_TIMEOUT: Span = Span(Duration::from_secs(60));

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Milestone {
    /// The end of the release; it blocks at gates
    Done,
    /// A gate that waits for approval, or the end
    Gate,
}

impl From<Milestone> for Until {
    fn from(milestone: Milestone) -> Self {
        match milestone {
            Milestone::Done => Self::Done,
            Milestone::Gate => Self::Gate,
        }
    }
}

/// Drive the release of the workload's current template, and exit with how it went
#[derive(Clone, clap::Args)]
#[command(after_help = "\
Examples:
  helm upgrade web ./chart && kubectl rollouts wait web --timeout 30m
  kubectl rollouts wait web --image app=web:1.9 --timeout 30m
  kubectl rollouts wait web --for gate
  kubectl rollouts wait web --on-interrupt rollback -o json --by \"$ACTOR\" --change \"$COMMIT\"
  kubectl rollouts wait -l app.kubernetes.io/instance=shop --timeout 30m

Exit codes: 0 it is stable (or at a gate), 3 rolled back, 4 timed out, 5 another revision took over,
6 stopped and needs a person.")]
pub struct Wait {
    #[command(flatten)]
    names: Names,
    /// What to wait for
    #[arg(long = "for", value_name = "WHAT", default_value = "done")]
    milestone: Milestone,
    /// The image that must be live in the end, as CONTAINER=IMAGE; may be repeated
    #[arg(long = "image", value_name = "CONTAINER=IMAGE")]
    images: Vec<Image>,
    /// Wait only for this revision
    #[arg(long, value_name = "REVISION")]
    revision: Option<String>,
    /// Give up after this long, with exit code 4; it never rolls back
    #[arg(long, value_name = "DURATION")]
    timeout: Option<Span>,
    /// What a signal does, such as that of a pipeline which is cancelled
    #[arg(long, value_name = "WHAT", default_value = "leave")]
    on_interrupt: OnInterrupt,
    /// End with the result on stdout
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<ResultFormat>,
    /// The revision that is being waited for, by the name of its Rollout.
    #[arg(skip)]
    followed: Rc<RefCell<BTreeMap<String, Revision>>>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum OnInterrupt {
    /// The release stays where it is
    Leave,
    /// The release is rolled back, and the exit code is 3
    Rollback,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum ResultFormat {
    Json,
}

impl Action for Wait {
    const VERB: &str = "release";

    fn timeout(&self) -> Option<Span> {
        self.timeout
    }

    async fn open(&self, driver: &Driver, found: Found) -> Result<Session, Failure> {
        let record = found.record?;
        let is_idle = record.status.release.is_none() && record.status.way_back().is_none();
        if let Some(damage) = record.damage().filter(|_| is_idle && found.is_named) {
            return Err(Failure::error(damage));
        }
        Ok(target::session_for(driver, record))
    }

    async fn alone(&self, follower: &mut Follower) -> Result<(), Failure> {
        follower.recheck_policy().await?;
        self.wait(follower).await
    }

    async fn together(&self, group: &mut Group) -> Result<(), Failure> {
        group
            .each_named(async |it| it.recheck_policy().await)
            .await?;
        group.read_all().await?;
        let is_particular = self.revision.is_some() || !self.images.is_empty();
        if is_particular && let Some(named) = group.only_named() {
            let wanted = match &self.revision {
                Some(revision) => Revision(revision.clone()),
                None => self.await_change(&mut named.follower).await?,
            };
            let in_flight = named.status().and_then(|it| it.release.as_ref());
            // What the others are doing by now is no part of a release that is over.
            if ![named.subject(), in_flight.map(|it| &it.revision)].contains(&Some(&wanted)) {
                return self.wait(&mut named.follower).await;
            }
            group.read_all().await?;
        }
        group.preflight().await?;
        let until = self.milestone.into();
        // Then a driver may have rolled any of them back before this command began.
        let is_at_rest = group.members.iter().all(|it| it.aim(until).is_none());
        let follow = async |member: &mut Member| {
            if member.is_named && is_particular {
                self.wait(&mut member.follower).await
            } else if member.has_newer_template()
                || (is_at_rest && !member.follower.seen()?.record.spec.disabled)
            {
                self.follow_any(&mut member.follower).await
            } else {
                if let Some(revision) = member.subject().cloned() {
                    self.adopt(&mut member.follower, &revision).await?;
                }
                let outcome = member.follow(until).await;
                self.followed.borrow_mut().remove(&member.name);
                outcome
            }
        };
        group.drive(until, follow).await?;
        let no_flags = DriveFlags::default();
        let serve = async |member: &mut Member| match member.aim(until) {
            None if member.is_named && member.seen().is_some() => {
                member.follower.until_serving(&no_flags).await
            }
            _ => Ok(()),
        };
        group.each(serve).await
    }
}

impl Wait {
    pub async fn run(self, connection: &Connection) -> Result<(), Failure> {
        let names = &self.names;
        names.require("wait for")?;
        names.require_one_for("--revision", self.revision.is_some())?;
        names.require_one_for("--image", !self.images.is_empty())?;
        let cluster = connection.open().await;
        let outcome = match &cluster {
            Ok(cluster) => self.run_in(cluster).await,
            Err(failure) => Err(failure.clone()),
        };
        if self.output.is_some() {
            let document = result::document(cluster.as_ref().ok(), names, &outcome).await;
            output::print(&output::json(&document)?)?;
        }
        outcome
    }

    async fn run_in(&self, cluster: &Cluster) -> Result<(), Failure> {
        let (driver, found) = match self.names.one() {
            Some(target) => {
                let (user, record) = tokio::join!(cluster.user(), target.find(cluster));
                let Some(record) = record? else {
                    return self.without_rollout(target, cluster).await;
                };
                (Driver::new(cluster.clone(), &user), vec![record.into()])
            }
            None => action::find_in(&self.names, cluster.clone()).await?,
        };
        match action::run_on(self, &self.names, &driver, found).await {
            Err(failure)
                if failure.is_interruption && self.on_interrupt == OnInterrupt::Rollback =>
            {
                Err(Box::pin(self.take_back(&driver, failure)).await)
            }
            outcome => outcome,
        }
    }

    /// Rolls back what was being waited for, and nothing that has come since.
    async fn take_back(&self, driver: &Driver, interruption: Failure) -> Failure {
        let followed = self.followed.take();
        if followed.is_empty() {
            return interruption;
        }
        say("Interrupted, so rolling back. Another signal leaves the rest undone.");
        let roll_back = async |(name, revision): (String, Revision)| {
            // The members of a group reach each other too, and each session needs its own identity.
            let driver = Driver::new(driver.cluster.clone(), &driver.user);
            let why = "the wait for it was interrupted";
            let outcome = Rollback::of_revision(driver, &name, &revision, why).await;
            (name, outcome)
        };
        let outcomes = join_all(followed.into_iter().map(&roll_back)).await;
        match failure::sum_up("roll back", outcomes) {
            Ok(()) => Failure::new(Exit::RolledBack, "interrupted, and rolled back"),
            Err(failure) => failure,
        }
    }

    /// Notes that `revision` is this command's, and who the pipeline says is behind it.
    async fn adopt(&self, follower: &mut Follower, revision: &Revision) -> Result<(), Failure> {
        let (record, cluster) = (&follower.seen()?.record, &follower.session.driver.cluster);
        // To roll an undo back would keep the version that someone wants to be rid of.
        if !record.is_way_back(revision) {
            let mut followed = self.followed.borrow_mut();
            followed.insert(record.name.clone(), revision.clone());
        }
        if cluster.person.is_some() || cluster.change.is_some() {
            let revision = revision.clone();
            follower
                .session
                .ask(&Command::Credit { revision }, None)
                .await?;
        }
        Ok(())
    }

    async fn wait(&self, follower: &mut Follower) -> Result<(), Failure> {
        let seen = follower.refresh().await?;
        if seen.workload().is_none()
            && let Some((_, why)) = seen.snapshot.unreadable.first()
        {
            return Err(Failure::error(why));
        }
        match &self.revision {
            Some(revision) => self.named(follower, &Revision(revision.clone())).await?,
            None if self.images.is_empty() => self.follow(follower, &live(&seen)).await?,
            None => self.follow_images(follower).await?,
        }
        let seen = follower.seen()?;
        // A driver may have ended our release before we began, and put the stable template back.
        if let Some(past) = seen.record.status.unreported_failure()
            && self.may_be_ours(seen, past)
            && requests::subject(&seen.record, seen.workload()).is_none()
        {
            return verdict::ended_as(past);
        }
        if !self.images.is_empty() {
            return self.require_live(seen);
        }
        if let State::Stable {
            revision,
            last: Some(last),
        } = seen.state()
            && last.outcome == Outcome::RolledBack
            && self.revision.is_none()
        {
            say(&format!(
                "warning: {} was rolled back before this command began, and the template is \
                 {revision} again; `--image` says what must be live",
                last.revision
            ));
        }
        Ok(())
    }

    /// Like [`Self::wait`], for a member of a group that `--image` and `--revision` are not about.
    async fn follow_any(&self, follower: &mut Follower) -> Result<(), Failure> {
        let any = Self {
            images: Vec::new(),
            revision: None,
            ..self.clone()
        };
        any.wait(follower).await
    }

    async fn follow(&self, follower: &mut Follower, revision: &Revision) -> Result<(), Failure> {
        let seen = follower.seen()?.clone();
        if requests::subject(&seen.record, seen.workload()).is_some() {
            if seen.record.status.stable_revision.as_ref() != Some(revision) {
                self.adopt(follower, revision).await?;
            }
            follower.preflight(&seen).await?;
        }
        let until = self.milestone.into();
        let outcome = follower.until(&aim(&seen, revision, until)).await;
        self.followed.borrow_mut().remove(&seen.record.name);
        outcome
    }

    /// Follows the revision of `--revision`, or tells how its release ended.
    async fn named(&self, follower: &mut Follower, revision: &Revision) -> Result<(), Failure> {
        let seen = follower.seen()?;
        let (status, live) = (&seen.record.status, live(seen));
        let in_flight = status.release.as_ref().map(|it| &it.revision);
        if *revision == live || in_flight == Some(revision) {
            return self.follow(follower, revision).await;
        }
        match status.history.iter().rfind(|it| it.revision == *revision) {
            Some(past) => verdict::ended_as(past),
            None => {
                let message = format!("the revision is {live}, not {revision}");
                Err(Failure::new(Exit::Superseded, message))
            }
        }
    }

    /// Follows whichever revision has the images. It drives no other.
    async fn follow_images(&self, follower: &mut Follower) -> Result<(), Failure> {
        let mut superseded = None;
        loop {
            let revision = self.await_change(follower).await?;
            match self.follow(follower, &revision).await {
                // What took over may have the images too.
                Err(failure)
                    if failure.exit == Exit::Superseded
                        && superseded.replace(revision.clone()) != Some(revision)
                        && self.is_in_live_template(follower.seen()?) => {}
                outcome => return outcome,
            }
        }
    }

    /// The revision that has the images, once one has been applied.
    async fn await_change(&self, follower: &mut Follower) -> Result<Revision, Failure> {
        let seen = follower.seen()?;
        if let Some(found) = self.find_change(seen) {
            return found;
        }
        let (workload, wanted) = (
            seen.record.workload().clone(),
            images::describe(&self.images),
        );
        if seen.workload().is_some() && seen.state() == State::NotHeld {
            follower.until(&Aim::Held).await?;
        }
        say(&format!("Waiting for {workload} to be given {wanted}."));
        let arrival = follower.observe_until(|seen| self.find_change(seen));
        if self.timeout.is_some() {
            return arrival.await;
        }
        let late = |_| {
            let message = format!("{workload} was not given {wanted} within {ARRIVAL_TIMEOUT}");
            let hint = "Another change may have taken its place. `--timeout` waits longer.";
            Err(Failure::new(Exit::Superseded, message).hint(hint))
        };
        let limited = tokio::time::timeout(ARRIVAL_TIMEOUT.0, arrival);
        limited.await.unwrap_or_else(late)
    }

    /// The revision to follow, or how its release has failed. None if there is no such change yet.
    fn find_change(&self, seen: &Seen) -> Option<Result<Revision, Failure>> {
        let (workload, status) = (seen.workload()?, &seen.record.status);
        if self.is_in_live_template(seen) {
            return Some(Ok(workload.revision().clone()));
        }
        if let Err(failure) = images::set_all(&self.images, workload, workload.template()) {
            return Some(Err(failure));
        }
        if let Some(release) = &status.release
            && self.had_images(seen, &release.revision, &release.images)
        {
            return Some(Ok(release.revision.clone()));
        }
        // Images that were released and then replaced may be on their way back, as by a Git revert.
        let mut history = status.history.iter();
        let past = history.rfind(|past| self.had_images(seen, &past.revision, &past.images))?;
        verdict::ended_as(past).err().map(Err)
    }

    fn is_in_live_template(&self, seen: &Seen) -> bool {
        let workload = seen.workload();
        workload.is_some_and(|it| images::are_in(&self.images, it, it.template()))
    }

    /// Whether a revision has the images. Once its template is gone, only `listed` tells.
    fn had_images(&self, seen: &Seen, revision: &Revision, listed: &str) -> bool {
        match (seen.workload(), seen.observe().mover().template(revision)) {
            (Some(workload), Some(template)) => images::are_in(&self.images, workload, &template),
            _ => images::are_listed(&self.images, listed),
        }
    }

    /// Whether the flags leave it open that this release was of the caller's change.
    fn may_be_ours(&self, seen: &Seen, past: &PastRelease) -> bool {
        let is_named = |revision: &String| *revision == past.revision.0;
        self.revision.as_ref().is_none_or(is_named)
            && (self.images.is_empty() || self.had_images(seen, &past.revision, &past.images))
    }

    /// Fails unless what serves has the images, or with `--for gate`, what waits there.
    fn require_live(&self, seen: &Seen) -> Result<(), Failure> {
        let status = &seen.record.status;
        let at_gate = match (self.milestone, status.advancing()) {
            (Milestone::Gate, Some(release)) if release.gate.is_some() => Some(&release.revision),
            // It waits for the rest of its group, which tells how that went.
            (_, Some(release)) if release.group.is_some() && self.is_in_live_template(seen) => {
                Some(&release.revision)
            }
            _ => None,
        };
        let serving = at_gate.or(status.stable_revision.as_ref());
        // In the Primary style this is the primary's template, which someone may have edited.
        let template = serving.and_then(|it| seen.observe().mover().template(it));
        let is_live = match (seen.workload(), template) {
            (Some(workload), Some(template)) => images::are_in(&self.images, workload, &template),
            (Some(workload), None) => {
                serving.is_none_or(|it| it == workload.revision()) && self.is_in_live_template(seen)
            }
            (None, _) => false,
        };
        if is_live {
            return Ok(());
        }
        Err(self.not_live(seen.record.workload()))
    }

    fn not_live(&self, workload: impl std::fmt::Display) -> Failure {
        let message = format!("{workload} does not run {}", images::describe(&self.images));
        Failure::new(Exit::Superseded, message)
    }

    /// A Rollout that `start` made is deleted when its release ends, and leaves the outcome on the
    /// workload.
    async fn without_rollout(&self, target: &Target, cluster: &Cluster) -> Result<(), Failure> {
        let workload = target.read_workload(cluster).await?;
        let last = workload.as_ref().and_then(|it| it.last_release());
        let last = last.unwrap_or(json!({}));
        let revision = Revision(text(&last["revision"]).to_owned());
        let is_current = |workload: &Object| {
            last["template"] == workload.revision().0
                && self.revision.as_ref().is_none_or(|it| *it == revision.0)
        };
        let outcome = serde_json::from_value(last["outcome"].clone());
        let (Some(workload), Ok(outcome)) = (workload.filter(is_current), outcome) else {
            return Err(target.missing(cluster).await);
        };
        let title = api::title(&revision, text(&last["images"]), "");
        let ended = verdict::ended(&title, outcome, text(&last["message"]));
        let pods = workload.pod_counts();
        if self.images.is_empty() {
            ended?;
            if pods.ready == 0 && workload.size() > 0 {
                let message = format!("{title} was released, but {workload} has no ready pod");
                return Err(Failure::new(Exit::NeedsPerson, message));
            }
            return Ok(());
        }
        let is_live =
            images::set_all(&self.images, &workload, workload.template())? == *workload.template();
        // A note from version 0.1.0 lists no images.
        let listed = last["images"].as_str();
        if listed.map_or(!is_live, |listed| images::are_listed(&self.images, listed)) {
            ended?;
        }
        if !is_live {
            Err(self.not_live(&workload))
        } else if pods.updated < pods.all || (pods.available == 0 && workload.size() > 0) {
            Err(Failure::error(format!(
                "{workload} has the images in its template, but of its {} pods {} run them and {} \
                 are available",
                pods.all, pods.updated, pods.available
            )))
        } else {
            Ok(())
        }
    }
}

/// The revision of the live template, or with the workload gone, the one in flight.
fn live(seen: &Seen) -> Revision {
    let in_flight = seen.record.status.release.as_ref().map(|it| &it.revision);
    let live = seen.workload().map(Object::revision);
    live.or(in_flight).cloned().unwrap_or_default()
}

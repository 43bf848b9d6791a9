//! `start … -- COMMAND`: holds the workloads, runs the command, releases what it changed, and gives
//! the workloads back.
//!
//! Each has a Rollout of its own, and several are a group, which any driver can carry on. So a kill
//! at any point leaves nothing that running it again does not pick up.

use std::ffi::OsString;

use super::{
    Start,
    child::{self, Interruptions},
    destination::{self, Destination},
    effect::Effect,
    flags,
    following::{Setback, follow_all},
    going_back, grouping,
    member::{Member, attending, each},
    selection::{self, Found, Selection},
};
use crate::{
    api::{Pace, Record, Spec, State, WorkloadRef},
    cli::{
        connection::Connection,
        failure::Failure,
        freeze,
        output::{require_preflight, say},
        recap, redo,
        target::Target,
        verdict::{self, Until},
    },
    cluster::Cluster,
    driver::{Driver, protocol::AskError},
    engine::requests::{Command, Refusal},
    model::Kind,
    preflight,
};

pub struct Wrapper<'a> {
    start: &'a Start,
    selection: Selection<'a>,
    driver: Driver,
    destination: Destination,
    pub members: Vec<Member>,
    /// Begins each line of progress, to tell the contexts of a wave apart.
    pub prefix: String,
    /// The name of their group, if there are several.
    group: Option<String>,
}

pub async fn run(start: &Start, connection: &Connection) -> Result<(), Failure> {
    let cluster = connection.open().await?;
    destination::require_same(&start.command, connection, &cluster)?;
    let destination = Destination::new(connection, &cluster)?;
    let selection = start.selection();
    let (user, found) = tokio::join!(cluster.user(), selection.find(&cluster));
    let found = found?;
    if let Some(gap) = selection.gap(&found, &cluster) {
        if !start.allow_missing {
            selection::require_no_other(&cluster, &found, &gap).await?;
        }
        say(&format!("warning: {gap}; a first version has no steps"));
    }
    let records = plan(start, &cluster, &found).await?;
    warn_of_waiting(&start.command, &found);
    if start.on_rollback.is_some() && start.milestone.map(Until::from) == Some(Until::Gate) {
        say(
            "warning: with --for gate, --on-rollback does not run for a rollback after that gate is reached",
        );
    }

    let mut interruptions = Interruptions::new(start.drive.timeout);
    let mut wrapper = Wrapper::new(start, Driver::new(cluster, &user), destination);
    let outcome = wrapper.deploy(records, &mut interruptions).await;
    wrapper.finish(outcome, &mut interruptions).await
}

/// Each workload's Rollout, stored or not. It refuses what it can before anything is changed.
pub async fn plan(start: &Start, cluster: &Cluster, found: &Found) -> Result<Vec<Record>, Failure> {
    if start.flags.names_traffic() && found.existing.len() + found.missing.len() > 1 {
        let message = "--service and --route are for one workload, and there are several";
        let hint = "Leave them out, or give a workload a Rollout with `apply`.";
        return Err(Failure::usage(message).hint(hint));
    }
    freeze::require_none(cluster, &start.drive).await?;
    let mut records = Vec::new();
    for (workload, object) in &found.existing {
        let target = Target::Workload(workload.clone());
        records.push(match target.find(cluster).await? {
            Some(record) => {
                if record.status.one_off && start.flags.has_other_plan_than(&record.spec) {
                    say(&format!(
                        "warning: {workload} keeps the steps and checks of the `start` before this one"
                    ));
                }
                record
            }
            None => start.flags.one_off(cluster, &target, object).await?.0,
        });
    }
    // The flags are for those that have no Rollout of their own.
    if let Some(record) = records.first()
        && found.missing.is_empty()
        && !start.waves.are_given()
        && records.iter().all(|it| !it.status.one_off)
    {
        start.flags.require_no_plan(record)?;
    }
    records.extend(grouping::fellows_of(cluster, &records).await?);
    for record in &records {
        if record.spec.disabled {
            let (name, workload) = (&record.name, record.workload());
            let message = format!("Rollout {name:?} is disabled, so {workload} cannot be held");
            return Err(Failure::error(message));
        }
        if record.status.release.is_some() {
            redo::require_rights(cluster, record).await?;
            continue;
        }
        // With --image, the template that will be released is known already.
        let mut named = found.existing.iter().filter(|_| start.command.is_empty());
        let named = named.find(|(workload, _)| workload.is_same(record.workload()));
        let template = named.map(|it| start.flags.template(&it.1)).transpose()?;
        let mut report = preflight::run(cluster, record, template.as_ref()).await?;
        // They are printed later, for the workloads that the command changes.
        report.warnings.clear();
        require_preflight(&report)?;
        report.running.map_err(|it| Failure::error(it.message))?;
    }
    Ok(records)
}

/// Helm 4 passes over a held Deployment or StatefulSet, but waits for a DaemonSet's pods, which
/// wait for Helm.
fn warn_of_waiting(command: &[OsString], found: &Found) {
    let flags = ["--wait", "--atomic", "--rollback-on-failure"];
    let flag = flags
        .iter()
        .find(|it| command.contains(&OsString::from(it)));
    let mut workloads = found.existing.iter().map(|(workload, _)| workload);
    let daemon_set = workloads.find(|it| Kind::of(it) == Kind::DAEMON_SET);
    if let (Some(flag), Some(daemon_set)) = (flag, daemon_set) {
        say(&format!(
            "warning: {daemon_set} gets new pods only after the command has ended, so Helm 4's \
             {flag} would time out if it changes"
        ));
    }
}

impl<'a> Wrapper<'a> {
    pub fn new(start: &'a Start, driver: Driver, destination: Destination) -> Self {
        Self {
            start,
            selection: start.selection(),
            driver,
            destination,
            members: Vec::new(),
            prefix: String::new(),
            group: None,
        }
    }

    async fn deploy(
        &mut self,
        records: Vec<Record>,
        interruptions: &mut Interruptions,
    ) -> Result<(), Failure> {
        for record in records {
            self.add(record).await?;
        }
        let held = interruptions.during(self.hold()).await;
        held.map_err(|it| it.hint("The command was not run."))?;
        let ran = self.run_command(interruptions).await;
        // Nothing may cut this short: without it we could not tell what to take back.
        let inspected = each(&mut self.members, Member::inspect).await;

        let prepared = match ran.and(inspected) {
            Ok(()) => interruptions.during(self.prepare()).await,
            Err(failure) => {
                self.spare_earlier_changes();
                Err(failure)
            }
        };
        let released = match prepared {
            Ok(()) => interruptions
                .during(async { Ok(self.release().await) })
                .await
                .unwrap_or_else(|mut failure| {
                    failure.message += "; nothing was rolled back";
                    Err(Setback::Stay(failure))
                }),
            Err(failure) => Err(Setback::GoBack(failure)),
        };
        let (cause, on_rollback) = match released {
            Ok(()) => return Ok(()),
            Err(Setback::Stay(failure)) => return Err(failure),
            Err(Setback::Stalled(failure)) => (failure, None),
            Err(Setback::GoBack(failure)) => (failure, self.on_rollback()),
        };
        Err(going_back::run(&mut self.members, cause, on_rollback, interruptions).await)
    }

    /// Holds the members, and makes a group of them.
    pub async fn hold(&mut self) -> Result<(), Failure> {
        let hold = async |member: &mut Member| {
            member.before = Some(member.hold().await?);
            Ok(())
        };
        each(&mut self.members, hold).await?;
        self.group = grouping::form(&mut self.members, self.start.selector.as_deref()).await?;
        Ok(())
    }

    pub async fn run_command(&mut self, interruptions: &mut Interruptions) -> Result<(), Failure> {
        let mut command = self.destination.aim(child::program(&self.start.command));
        let title = format!("`{}`", command.get_program().to_string_lossy());
        let ran = match each(&mut self.members, Member::pause_one_off).await {
            Ok(()) => attending(&mut self.members, interruptions.run(&mut command, &title)).await,
            Err(failure) => Err(failure.hint("The command was not run.")),
        };
        for member in &mut self.members {
            member.lift_our_pause().await;
        }
        ran
    }

    pub async fn add(&mut self, record: Record) -> Result<(), Failure> {
        let prefix = match self.selection {
            Selection::Named([_]) if record.group().is_none() => self.prefix.clone(),
            _ => format!("{}{}: ", self.prefix, record.workload()),
        };
        let member = Member::new(&self.driver, record, prefix).await?;
        self.members.push(member);
        Ok(())
    }

    /// Stdout is the first command's alone, which a script may be parsing.
    pub fn on_rollback(&self) -> Option<std::process::Command> {
        let mut command = child::shell(self.start.on_rollback.as_ref()?);
        command.stdout(std::io::stderr());
        Some(self.destination.aim(command))
    }

    /// A command that failed has no claim to a change that was held before it ran.
    pub fn spare_earlier_changes(&mut self) {
        for member in &mut self.members {
            let earlier = member.before.as_ref().map(|it| &it.live);
            if member.held_change() == earlier && !member.is_one_off() {
                member.effect = Effect::Nothing;
            }
        }
    }

    /// Everything that must go well before the first release starts.
    pub async fn prepare(&mut self) -> Result<(), Failure> {
        if let Some(name) = &self.group {
            grouping::confirm(&mut self.members, name).await?;
        }
        // A command that changes nothing is taken for a second try of the one that began these.
        if self.members.iter().all(|it| it.change().is_none()) {
            for member in self.members.iter_mut().filter(|it| it.is_busy()) {
                member.effect = Effect::Changed(member.baseline()?.live.clone());
            }
        }
        let first_new = self.members.len();
        self.add_created().await?;
        let (old, new) = self.members.split_at_mut(first_new);
        let is_idle = new.is_empty() && old.iter().all(|it| it.change().is_none());
        if !self.start.drive.no_wait {
            attending(&mut *old, each(new, Member::await_first_version)).await?;
        }
        for member in old.iter_mut() {
            let checked = check(member, self.start).await;
            checked.map_err(|it| member.blame(it))?;
        }
        if is_idle {
            let prefix = &self.prefix;
            say(&format!(
                "{prefix}No pod template has changed, so there is nothing to release."
            ));
        }
        Ok(())
    }

    async fn add_created(&mut self) -> Result<(), Failure> {
        let cluster = self.driver.cluster.clone();
        let mut found = self.selection.find(&cluster).await?;
        let is_new = |workload: &WorkloadRef| {
            let mut members = self.members.iter();
            !members.any(|it| it.workload.is_same(workload))
        };
        found.missing.retain(is_new);
        let has_members = !self.members.is_empty();
        if let Some(gap) = self.selection.gap(&found, &cluster)
            && (!has_members || !found.missing.is_empty())
        {
            return Err(Failure::error(format!("after the command, still {gap}")));
        }
        found.existing.retain(|(workload, _)| is_new(workload));
        for (workload, _) in found.existing {
            say(&format!("{workload} is new, and starts with no steps."));
            let record = match Target::Workload(workload.clone()).find(&cluster).await? {
                Some(record) if record.spec.disabled => continue,
                Some(record) => record,
                None => flags::one_off(&cluster, Spec::new(workload, Vec::new())).await?,
            };
            self.add(record).await?;
        }
        Ok(())
    }

    pub async fn release(&mut self) -> Result<(), Setback> {
        let (start, members) = (self.start, &mut self.members);
        let escapes: Vec<Failure> = members.iter().filter_map(Member::escape).collect();
        let (mut changed, mut busy, mut idle) = (Vec::new(), Vec::new(), Vec::new());
        for member in members {
            match member.effect {
                Effect::Changed(_) => changed.push(member),
                Effect::Busy => busy.push(member),
                Effect::Nothing | Effect::Escaped(_) => idle.push(member),
            }
        }
        for member in &mut busy {
            say(&format!(
                "{} has an earlier release in flight, which takes its own course.",
                member.workload
            ));
            member.allow_release();
        }
        let work = async {
            // Now, so that someone else can deploy them meanwhile. `finish` reports a failure.
            each(idle, Member::give_back).await.ok();
            for member in &mut changed {
                let asked = request(member, start).await;
                asked.map_err(|it| Setback::GoBack(member.blame(it)))?;
            }
            if start.drive.no_wait {
                changed.clear();
            }
            let until = start.milestone.map_or(Until::Done, Until::from);
            follow_all(changed, until, escapes).await
        };
        attending(busy, work).await
    }

    /// Gives back what is at rest, stops driving the rest, and says how to go on with that.
    async fn finish(
        mut self,
        outcome: Result<(), Failure>,
        interruptions: &mut Interruptions,
    ) -> Result<(), Failure> {
        interruptions.drop_deadline();
        let giving_back = each(&mut self.members, Member::give_back);
        let outcome = match (outcome, interruptions.during(giving_back).await) {
            (Err(first), Err(second)) => Err(first.also(second)),
            (first, second) => first.and(second),
        };
        for member in &mut self.members {
            member.follower.leave(member.reported).await;
            member.follower.print_events();
        }
        let next_steps = self.next_steps();
        match outcome {
            Ok(()) => next_steps.iter().for_each(|line| say(line)),
            Err(failure) => return Err(next_steps.into_iter().fold(failure, Failure::hint)),
        }
        Ok(())
    }

    /// One set of commands for the group, and one for each member that has left it.
    fn next_steps(&self) -> Vec<String> {
        let is_in_group =
            |it: &&Member| it.group().is_some() && it.group() == self.group.as_deref();
        let (together, alone): (Vec<_>, Vec<_>) = self.members.iter().partition(is_in_group);
        let mut lines = Vec::new();
        if let (Some(group), Some(first)) = (&self.group, together.first()) {
            let views = together.iter().filter_map(|it| it.follower.view());
            let of_group = recap::next_steps_of_group(group, &views.collect::<Vec<_>>());
            lines.extend(of_group.iter().map(|it| first.follower.place().aim(it)));
        }
        lines.extend(alone.iter().flat_map(|it| it.follower.next_steps()));
        lines
    }
}

/// The preflight of a change that is held.
async fn check(member: &mut Member, start: &Start) -> Result<(), Failure> {
    if member.held_change().is_none() {
        return Ok(());
    }
    let seen = member.follower.refresh().await?;
    if let State::Rejected(revision) = seen.state()
        && !seen.record.status.was_rolled_back_for_fellow(revision)
    {
        return Err(verdict::rejected(&seen.record, revision));
    }
    if let Some((workload, revision)) = seen.workload().zip(member.held_change())
        && member.is_one_off()
    {
        super::warn_if_rolled_back(workload, revision);
    }
    member.replan(&start.flags).await?;
    let seen = member.follower.seen()?;
    member.follower.preflight(seen).await
}

async fn request(member: &mut Member, start: &Start) -> Result<(), Failure> {
    member.allow_release();
    let Some(revision) = member.held_change().cloned() else {
        return Ok(());
    };
    // With no pods there is nothing to try, and nobody would be left to ship it later.
    let is_idle = member.follower.seen()?.observe().inventory().desired == 0;
    let pace = if is_idle && member.is_one_off() {
        say(&format!(
            "{} has no pods, so it gets no steps.",
            member.workload
        ));
        Pace::Full
    } else {
        start.pace()
    };
    member
        .follower
        .waive_freeze(&revision, &start.drive)
        .await?;
    start.take_credit(&mut member.follower, &revision).await?;
    let command = Command::Release { revision, pace };
    let session = &mut member.follower.session;
    match session.ask(&command, start.drive.reason.as_deref()).await {
        // A newer change has come, which following the release will show.
        Err(AskError::Refused(Refusal::NotCurrent(_))) => Ok(()),
        asked => Ok(asked?),
    }
}

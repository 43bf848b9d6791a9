//! What is done in one context, a step at a time. A step that a lost connection has cut short may
//! be done again. `site.rs` has their order.

use futures::future::try_join_all;

use super::{
    at_rest,
    link::Link,
    standing::{self, Run, Standing},
    survey::{self, Fate, Surveyed},
};
use crate::{
    api::{
        Join, Pace, Record, Revision, Span, Spec, State, Wave, WaveNote, WaveStage, WorkloadRef,
    },
    cli::{
        failure::{Exit, Failure},
        output::say,
        redo,
        start::{
            Start,
            child::Interruptions,
            destination::Destination,
            effect::{Baseline, Effect},
            flags,
            member::{Member, each},
            wrapper::Wrapper,
        },
    },
    cluster::{Api, Cluster},
    driver::{Driver, protocol::Role},
    engine::requests::{self, Command},
    model::{Kind, Query, Selector},
};

/// What all contexts of a wave have in common.
pub struct Plan<'a> {
    pub start: &'a Start,
    /// Of the request.
    pub digest: &'a str,
    pub run: &'a Run,
    pub wave: Wave,
}

/// How far it has got with setting the image or running the command.
#[derive(Clone, Copy, PartialEq)]
enum Change {
    /// What it has done is not known yet.
    Begun,
    Inspected,
    /// The workloads' notes tell of all that this process has changed, if anything.
    Noted,
}

pub struct Work<'a> {
    plan: &'a Plan<'a>,
    link: Link<'a>,
    cluster: Cluster,
    pub wrapper: Wrapper<'a>,
    /// The last survey.
    pub workloads: Vec<Surveyed>,
    change: Change,
    /// How long the pods have baked after their release, or without one.
    baked_at_rest: Span,
}

impl<'a> Work<'a> {
    pub async fn open(plan: &'a Plan<'a>, link: &Link<'a>) -> Result<Self, Failure> {
        let (start, context) = (plan.start, link.context);
        let cluster = context.cluster().await?.clone();
        let destination = if start.command.is_empty() {
            Destination::default()
        } else {
            Destination::new(&context.connection, &cluster)?
        };
        let driver = Driver::new(cluster.clone(), &cluster.user().await);
        let mut wrapper = Wrapper::new(start, driver, destination);
        wrapper.prefix = format!("{}: ", context.name());
        Ok(Self {
            plan,
            link: link.clone(),
            cluster,
            wrapper,
            workloads: Vec::new(),
            change: Change::Noted,
            baked_at_rest: Span::default(),
        })
    }

    pub async fn survey(&mut self) -> Result<Standing, Failure> {
        self.workloads = survey::read(&self.cluster, &self.plan.start.selection()).await?;
        let (run, number) = (self.plan.run, self.plan.wave.number);
        Ok(Standing::of(&self.workloads, run, number))
    }

    /// Holds the workloads, and marks them before they change. If this process is killed, no other
    /// driver then takes the change for a release of its own.
    pub async fn hold(&mut self, records: &[Record]) -> Result<(), Failure> {
        for record in records {
            if !self.has_member(record.workload()) {
                self.wrapper.add(record.clone()).await?;
            }
        }
        self.wrapper.hold().await?;
        let wave = &self.plan.wave;
        let mark = async |member: &mut Member| {
            // An earlier release that is in flight may be none of ours.
            if member.follower.seen()?.record.status.release.is_none() {
                join(member, Some(wave)).await?;
            }
            Ok(())
        };
        each(&mut self.wrapper.members, mark).await
    }

    fn has_member(&self, workload: &WorkloadRef) -> bool {
        let mut members = self.wrapper.members.iter();
        members.any(|it| it.workload.is_same(workload))
    }

    pub fn is_unnoted(&self) -> bool {
        self.change != Change::Noted
    }

    pub async fn run_command(&mut self, interruptions: &mut Interruptions) -> Result<(), Failure> {
        say(&format!("{}running the command", self.wrapper.prefix));
        self.change = Change::Begun;
        self.wrapper.run_command(interruptions).await
    }

    pub async fn set_images(&mut self) -> Result<(), Failure> {
        self.change = Change::Begun;
        let flags = &self.plan.start.flags;
        let set = async |member: &mut Member| {
            let written = member
                .follower
                .set_template(|seen| flags.template(redo::workload(seen)?));
            written.await.map(drop)
        };
        // Any others are the rest of its group.
        each(self.wrapper.members.first_mut(), set).await
    }

    pub async fn inspect(&mut self) -> Result<(), Failure> {
        if self.change == Change::Begun {
            each(&mut self.wrapper.members, Member::inspect).await?;
            self.change = Change::Inspected;
        }
        Ok(())
    }

    /// Checks what has changed, and notes it on the workloads. From then on, no run makes the
    /// change again.
    pub async fn note_change(&mut self) -> Result<(), Failure> {
        self.inspect().await?;
        if self.plan.start.waves.retry {
            each(&mut self.wrapper.members, lift_rejection).await?;
        }
        self.wrapper.prepare().await?;
        self.write_missing_notes().await?;
        self.change = Change::Noted;
        Ok(())
    }

    pub async fn write_missing_notes(&self) -> Result<(), Failure> {
        let write = async |member: &Member| {
            let mut known = self.workloads.iter();
            let before = known.find(|it| it.workload.is_same(&member.workload));
            if before.is_some_and(|it| it.note_of(&self.plan.run.name).is_some()) {
                return Ok(());
            }
            let note = self.first_note(member, before).await?;
            survey::write_note(&self.cluster, &member.workload, |_| Some(note.clone())).await
        };
        try_join_all(self.wrapper.members.iter().map(&write)).await?;
        Ok(())
    }

    async fn first_note(
        &self,
        member: &Member,
        before: Option<&Surveyed>,
    ) -> Result<WaveNote, Failure> {
        let seen = member.follower.seen()?;
        let stable = seen.record.status.stable_revision.clone();
        let from = member.before.as_ref().map(|it| it.stable.clone());
        let from = from.or(stable).unwrap_or_default();
        let mut note = WaveNote {
            wave: self.plan.wave.clone(),
            at: self.cluster.now().wall,
            revision: member.change().unwrap_or(&from).clone(),
            from,
            ..WaveNote::default()
        };
        if member.change().is_some() {
            note.shares_traffic = self.shares_traffic(member).await?;
        } else if let Some(before) = before {
            let old = before.note.as_ref();
            let old = old.filter(|it| standing::attempt(self.plan.digest, it).is_some());
            // Another command may have changed the config or the routes of the same pods.
            if old.is_some() || self.plan.start.command.is_empty() {
                note.baked = before.baked();
            }
            // After `--retry`, what an earlier attempt has released is still ours to take back.
            if let Some(old) = old
                && old.stage < WaveStage::Finished
                && matches!(before.fate(old), Fate::Released(_))
            {
                (note.from, note.revision) = (old.from.clone(), old.revision.clone());
                note.shares_traffic = old.shares_traffic;
            }
        }
        Ok(note)
    }

    /// Whether a Service sends requests to the old pods for as long as they run. Only a Deployment
    /// keeps any until the end.
    async fn shares_traffic(&self, member: &Member) -> Result<bool, Failure> {
        let seen = member.follower.seen()?;
        if seen.record.network().is_some() || !member.workload.is_deployment() {
            return Ok(false);
        }
        let labels = &redo::workload(seen)?.template()["metadata"]["labels"];
        let query = Query::labelled(Kind::SERVICE, "");
        let services = self.cluster.read(&self.cluster.namespace, &query).await?;
        let mut selectors = services.iter().map(|it| &it["spec"]["selector"]);
        Ok(selectors.any(|it| Selector::of_labels(it).selects(labels)))
    }

    /// Takes up the Rollouts that an earlier run has left, as the last survey found them.
    pub async fn resume(&mut self) -> Result<(), Failure> {
        let run = &self.plan.run.name;
        for surveyed in self.workloads.clone() {
            let Some(record) = &surveyed.record else {
                continue;
            };
            let is_marked = record.status.wave().is_some_and(|it| it.run == *run);
            let (from, revision) = match surveyed.change_of(run) {
                Some((note, Fate::InFlight | Fate::GoingBack(_) | Fate::Released(_))) => {
                    (Some(&note.from), Some(&note.revision))
                }
                // The run was killed between two notes.
                None if is_marked => (
                    record.status.stable_revision.as_ref(),
                    requests::subject(record, Some(&surveyed.object)),
                ),
                Some(_) if is_marked || record.status.one_off => (None, None),
                _ => continue,
            };
            if !self.has_member(&surveyed.workload) {
                self.wrapper.add(record.clone()).await?;
            }
            if let (Some(from), Some(revision)) = (from, revision) {
                self.adopt(&surveyed.workload, from, revision).await?;
            }
        }
        Ok(())
    }

    /// Holds each workload that has completed its release and has no Rollout left, to take it back.
    pub async fn resume_completed(&mut self) -> Result<(), Failure> {
        for surveyed in self.workloads.clone() {
            let workload = &surveyed.workload;
            if let Some((note, Fate::Released(_))) = surveyed.change_of(&self.plan.run.name)
                && !self.has_member(workload)
            {
                let spec = Spec::new(workload.clone(), Vec::new());
                let record = flags::one_off(&self.cluster, spec).await?;
                self.wrapper.add(record).await?;
                if let Some(member) = self.wrapper.members.last_mut() {
                    member.hold().await?;
                }
                self.adopt(workload, &note.from, &note.revision).await?;
            }
        }
        Ok(())
    }

    /// Makes a member as it would be had this process changed it from `from` to `revision`.
    async fn adopt(
        &mut self,
        workload: &WorkloadRef,
        from: &Revision,
        revision: &Revision,
    ) -> Result<(), Failure> {
        let mut members = self.wrapper.members.iter_mut();
        let Some(member) = members.find(|it| it.workload.is_same(workload)) else {
            return Ok(());
        };
        let Some(seen) = member.look().await? else {
            return Ok(());
        };
        // One that is being given back has nothing left to drive but that.
        let Ok(mut before) = Baseline::of(&seen) else {
            return Ok(());
        };
        before.stable = from.clone();
        before.stable_template = seen.observe().mover().template(from);
        member.before = Some(before);
        member.effect = Effect::Changed(revision.clone());
        // It starts only once every context of the wave has its change.
        member.postpone_release();
        // The killed run's Lease has yet to expire, and no other driver can carry a wave on.
        member.follower.session.set_role(Role::TakeOver);
        Ok(())
    }

    /// Lets each release see the other contexts, and be seen by them.
    pub async fn connect(&mut self) -> Result<(), Failure> {
        let (wave, link) = (&self.plan.wave, &self.link);
        let connect = async |member: &mut Member| {
            let Effect::Changed(revision) = member.effect.clone() else {
                let is_ours = member.follower.seen()?.record.status.wave() == Some(wave);
                return if is_ours {
                    join(member, None).await
                } else {
                    Ok(())
                };
            };
            if member.has_work() {
                join(member, Some(wave)).await?;
            }
            let mut relay = link.relay(revision, member.baseline()?.since);
            relay.exchange(&mut member.follower.session);
            member.follower.relay = Some(relay);
            Ok(())
        };
        each(&mut self.wrapper.members, connect).await
    }

    /// Whether the last survey found a change of this run that is held, or has a release in flight.
    pub fn has_change_in_flight(&self) -> bool {
        self.workloads.iter().any(|surveyed| {
            let release = surveyed.record.iter().flat_map(|it| &it.status.release);
            let mut revisions = release.map(|it| &it.revision);
            surveyed
                .change_of(&self.plan.run.name)
                .is_some_and(|(note, fate)| {
                    fate == Fate::InFlight || revisions.any(|it| *it == note.revision)
                })
        })
    }

    pub fn has_begun(&self) -> bool {
        let mut members = self.wrapper.members.iter();
        members.any(|it| it.change().is_some() && it.held_change().is_none())
    }

    /// Bakes what the last survey found not to have baked under a release.
    pub async fn bake_at_rest(&mut self) -> Result<(), Failure> {
        let (wave, run) = (&self.plan.wave, &self.plan.run.name);
        // The context may have moved on to another version since it passed.
        let mut notes = self.workloads.iter().filter_map(|it| it.note_of(run));
        if notes.any(|it| it.stage >= WaveStage::Passed && it.baked >= wave.bake) {
            return Ok(());
        }
        let is_released =
            |it: &&Surveyed| matches!(it.change_of(run), Some((_, Fate::Released(_))));
        let mut workloads: Vec<&Surveyed> = self.workloads.iter().filter(is_released).collect();
        let has_change = !workloads.is_empty();
        if !has_change {
            workloads = self.workloads.iter().collect();
        }
        let has_baked = workloads.iter().all(|it| it.baked() >= wave.bake);
        // After the last wave nothing waits for it. Pods that were there before must still serve.
        let time = if has_baked || wave.number == wave.waves {
            Span::default()
        } else {
            wave.bake
        };
        if !time.0.is_zero() {
            say(&format!(
                "{}baking for {time}, as the pods are not known to have had all traffic for that \
                 long. With no release in flight, only their health is judged.",
                self.wrapper.prefix
            ));
        }
        if !time.0.is_zero() && workloads.iter().all(|it| it.is_scaled_to_zero()) {
            let message = "it is scaled to zero, so a bake would show nothing";
            return Err(Failure::error(message).hint("Scale it up, or leave the context out."));
        }
        // A release that this process has seen to its end has just shown that the pods serve.
        let is_fresh = has_change && !self.wrapper.members.is_empty();
        if !time.0.is_zero() || !is_fresh {
            let baked = at_rest::bake(&self.cluster, &workloads, time).await;
            baked.map_err(|failure| match failure.exit {
                Exit::NeedsPerson if has_change => Failure {
                    exit: Exit::RolledBack,
                    ..failure
                },
                _ => failure,
            })?;
        }
        self.baked_at_rest = if has_baked { wave.bake } else { time };
        Ok(())
    }

    pub async fn note_passed(&mut self) -> Result<(), Failure> {
        let write = async |surveyed: &Surveyed| {
            let Some(old) = surveyed.note_of(&self.plan.run.name) else {
                return Ok(());
            };
            let note = WaveNote {
                wave: self.plan.wave.clone(),
                stage: WaveStage::Passed,
                baked: surveyed.baked().max(self.baked_at_rest).max(old.baked),
                ..old.clone()
            };
            // Another run may have come meanwhile.
            let change = |now: Option<WaveNote>| match now {
                Some(now) if now.wave.run == note.wave.run => Some(note.clone()),
                other => other,
            };
            survey::write_note(&self.cluster, &surveyed.workload, change).await
        };
        try_join_all(self.workloads.iter().map(&write)).await?;
        Ok(())
    }

    /// Lets the next run make the change again.
    pub async fn erase_notes(&self) -> Result<(), Failure> {
        let run = &self.plan.run.name;
        for surveyed in self.workloads.iter().filter(|it| it.note_of(run).is_some()) {
            let change = |now: Option<WaveNote>| now.filter(|it| it.wave.run != *run);
            survey::write_note(&self.cluster, &surveyed.workload, change).await?;
        }
        Ok(())
    }

    /// Takes the wave's mark off a Rollout whose held change is someone else's.
    pub async fn unmark_unchanged(&mut self) -> Result<(), Failure> {
        let unmark = async |member: &mut Member| {
            let is_at_rest = member.follower.seen()?.record.status.release.is_none();
            if is_at_rest && member.change().is_none() && !member.is_one_off() {
                join(member, None).await?;
            }
            Ok(())
        };
        each(&mut self.wrapper.members, unmark).await
    }

    /// Gives back what is at rest.
    pub async fn give_back(&mut self) -> Result<(), Failure> {
        let run = &self.plan.run.name;
        let give_back = async |member: &mut Member| {
            if let Some(seen) = member.look().await?
                && seen.record.status.wave().is_some_and(|it| it.run == *run)
                && !member.has_work()
            {
                join(member, None).await?;
            }
            member.give_back().await
        };
        each(&mut self.wrapper.members, give_back).await
    }

    /// Stops driving.
    pub async fn leave(&mut self) {
        let leave = async |member: &mut Member| {
            member.follower.leave(member.reported).await;
            member.follower.print_events();
            Ok(())
        };
        each(&mut self.wrapper.members, leave).await.ok();
        self.wrapper.members.clear();
    }
}

impl Member {
    /// Whether it was last seen with a held change, or a release that is going forward.
    fn has_work(&self) -> bool {
        let seen = self.follower.session.seen();
        seen.is_some_and(|it| requests::subject(&it.record, it.workload()).is_some())
    }
}

/// Sets the wave of the member's release, and leaves its group as it is.
async fn join(member: &mut Member, wave: Option<&Wave>) -> Result<(), Failure> {
    let stored = member.follower.seen()?.record.status.requests.join.clone();
    let stored = stored.unwrap_or_default();
    if stored.wave.as_ref() == wave || member.follower.session.is_gone() {
        return Ok(());
    }
    let join = Join {
        wave: wave.cloned(),
        ..stored
    };
    let session = &mut member.follower.session;
    Ok(session.ask(&Command::Join(join), None).await?)
}

async fn lift_rejection(member: &mut Member) -> Result<(), Failure> {
    let (State::Rejected(revision), Some(_)) = (member.follower.seen()?.state(), member.change())
    else {
        return Ok(());
    };
    let command = Command::Release {
        revision: revision.clone(),
        pace: Pace::Staged,
    };
    Ok(member.follower.session.ask(&command, None).await?)
}

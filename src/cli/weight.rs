//! `set-weight` and `step-back`: a release at a share of the traffic that a person has chosen.

use super::{
    action::{self, Action},
    connection::Connection,
    failure::Failure,
    follow::{DriveFlags, Follower, aim},
    group::Group,
    names::{Name, Names},
    target::Target,
    verdict::Until,
};
use crate::{
    api::{Percent, Span},
    driver::protocol::AskError,
    engine::requests::{
        Command, Refusal,
        weights::{self, Change},
    },
};

/// Keep the release in flight at this share of the traffic, with the pods that it needs
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kubectl rollouts set-weight web 5 --reason 'latency looks odd'
  kubectl rollouts set-weight web 0   No traffic, and the new pods stay for a look

It stays there until `continue` returns to the plan, or `promote` goes to the next step that has \
more traffic.")]
pub struct SetWeight {
    /// The Rollout, or its workload as deploy/web
    name: Target,
    /// The new version's share of the traffic, in percent
    weight: Percent,
    #[command(flatten)]
    drive: DriveFlags,
}

/// Take the release in flight back to the pods and the traffic of an earlier step
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kubectl rollouts step-back web
  kubectl rollouts step-back web --to-step 1   Safe to repeat in a script

It stays there until `promote` or `continue`, and passes the later gates again.")]
pub struct StepBack {
    /// The Rollout, or its workload as deploy/web
    name: Target,
    /// The step to go to; the default is the one before
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..))]
    to_step: Option<u8>,
    #[command(flatten)]
    drive: DriveFlags,
}

impl SetWeight {
    pub async fn run(self, connection: &Connection) -> Result<(), Failure> {
        let steer = Steer {
            change: Some(Change::Set(self.weight)),
            drive: self.drive,
        };
        action::run(&steer, &Names::from(Name::One(self.name)), connection).await
    }
}

impl StepBack {
    pub async fn run(self, connection: &Connection) -> Result<(), Failure> {
        let steer = Steer {
            change: self.to_step.map(|step| Change::BackTo(step.into())),
            drive: self.drive,
        };
        action::run(&steer, &Names::from(Name::One(self.name)), connection).await
    }
}

struct Steer {
    /// None for the step before.
    change: Option<Change>,
    drive: DriveFlags,
}

impl Action for Steer {
    const VERB: &str = "set the weight of";
    /// They wait for a member that is held.
    const NEEDS_FELLOWS: bool = false;

    fn timeout(&self) -> Option<Span> {
        self.drive.timeout
    }

    async fn alone(&self, follower: &mut Follower) -> Result<(), Failure> {
        let seen = follower.refresh_unless_in_flight().await?;
        let (record, name) = (&seen.record, &seen.record.name);
        let refuse = |refusal| advise(refusal, name);
        let release = weights::splittable(record).map_err(refuse)?;
        let before = Change::BackTo(weights::previous_step(release));
        let (revision, change) = (&release.revision, self.change.unwrap_or(before));
        self.drive.check_revision(Some(revision))?;
        weights::check(record, change).map_err(refuse)?;
        if matches!(change, Change::Set(weight) if weight > weights::present_weight(record, release))
        {
            follower.refresh().await?;
            follower.require_thaw(revision, &self.drive).await?;
        }
        let command = Command::Weight {
            revision: revision.clone(),
            change,
        };
        match follower
            .session
            .ask(&command, self.drive.reason.as_deref())
            .await
        {
            Err(AskError::Refused(Refusal::Weight(refusal))) => return Err(refuse(refusal)),
            asked => asked?,
        }
        let there = aim(&seen, revision, Until::Weight);
        follower.pursue(&there, &self.drive).await
    }

    async fn together(&self, group: &mut Group) -> Result<(), Failure> {
        group.each_named(async |it| self.alone(it).await).await
    }
}

fn advise(refusal: weights::Refusal, name: &str) -> Failure {
    use weights::Refusal::*;
    let hint = match refusal {
        NotInFlight => {
            format!("`kubectl rollouts undo {name} --full` goes back to the version before.")
        }
        NoEarlierStep => format!("`kubectl rollouts set-weight {name} 0` takes all traffic away."),
        AheadOfGroup(_) => format!("`kubectl rollouts promote {name}` takes them all on."),
        Changed | NotPassed(_) => {
            format!("`kubectl rollouts status {name}` shows where it stands.")
        }
        Raise(_, weight) => {
            format!(
                "`kubectl rollouts set-weight {name} {}` raises it.",
                weight.get()
            )
        }
        TooLate | Switched | Unrouted | Stopped => {
            format!("`kubectl rollouts rollback {name}` gives all traffic to the old version.")
        }
    };
    Failure::error(format!("nothing was changed: {refusal}")).hint(hint)
}

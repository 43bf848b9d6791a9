//! `delete`, of one Rollout, of several, or of all.

use std::collections::BTreeMap;

use futures::{
    FutureExt,
    future::{LocalBoxFuture, Shared},
};

use super::{
    action::{self, Action},
    connection::Connection,
    failure::{self, Exit, Failure},
    follow::{self, DriveFlags, Follower},
    group::Group,
    halt::Halt,
    names::{Found, Names},
    output::{self, say},
    signals, target,
    verdict::Aim,
};
use crate::{
    api::{Release, Span, State},
    cluster::{
        ApiError, Fault,
        store::{self, StoreError},
    },
    driver::{Driver, Session},
    engine::{
        Seen,
        requests::{self, Command},
    },
    model::Object,
    text::counted,
};

/// Roll back what is in flight, give the workload back and forget the Rollout
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kubectl rollouts delete web
  kubectl rollouts delete group/shop
  kubectl rollouts delete --all -A   Every Rollout of the cluster

A change that is still held does not ship: the workload gets its stable template back. \
The rest of a group in flight is rolled back too, and stays held.")]
pub struct Delete {
    #[command(flatten)]
    names: Names,
    /// With --all, those of all namespaces
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    #[command(flatten)]
    drive: DriveFlags,
}

impl Delete {
    pub async fn run(self, connection: &Connection) -> Result<(), Failure> {
        self.check_usage(connection)?;
        if self.names.all {
            return self.delete_all(connection).await;
        }
        action::run(&self, &self.names, connection).await
    }

    fn check_usage(&self, connection: &Connection) -> Result<(), Failure> {
        if self.all_namespaces && !self.names.all {
            return Err(Failure::usage(
                "-A goes only with --all; for one Rollout, name its namespace with -n",
            ));
        }
        self.names.require(Self::VERB)?;
        // kubectl lets -A win. Here that would delete more than -n says.
        if self.all_namespaces && connection.namespace.is_some() {
            return Err(Failure::usage("give either -n or -A, not both"));
        }
        let has_revision = self.drive.revision.is_some();
        self.names.require_one_for("--revision", has_revision)
    }

    async fn delete(&self, follower: &mut Follower) -> Result<(), Failure> {
        let seen = follower.refresh_unless_in_flight().await?;
        let record = &seen.record;
        let title = format!("{}/{}", record.namespace, record.name);
        if self.names.all {
            follower.prefix = format!("{title}: ");
        }
        let stable = record.status.stable_revision.as_ref();
        self.drive
            .check_revision(requests::subject(record, seen.workload()).or(stable))?;
        let why = self.drive.reason.as_deref();
        follower.session.ask(&Command::Delete, why).await?;
        if let Some(release) = &record.helm_release {
            say(&format!(
                "warning: the Helm release {release:?} renders the Rollout {title}. Take it \
                     out of the chart, or the next upgrade makes it again."
            ));
        }
        if self.drive.no_wait {
            return Ok(());
        }
        follower.until(&Aim::Gone).await?;
        let mut line = format!("rollout/{} deleted", record.name);
        if self.all_namespaces {
            line += &format!(" from namespace {}", record.namespace);
        }
        output::print(&line)
    }

    async fn delete_all(&self, connection: &Connection) -> Result<(), Failure> {
        let cluster = connection.open().await?;
        let namespace = if self.all_namespaces {
            output::forget_namespace();
            ""
        } else {
            &*cluster.namespace
        };
        let (user, listed) = tokio::join!(
            cluster.user(),
            store::list_objects(&cluster, namespace, None)
        );
        let (objects, denied) = listed?;
        if objects.is_empty() && self.all_namespaces {
            say("No Rollouts found.");
        } else if objects.is_empty() {
            say(&format!("No Rollouts found in namespace {namespace:?}."));
        }
        // Both stores may have a Rollout of one name.
        let mut by_title: BTreeMap<String, Vec<Object>> = BTreeMap::new();
        for object in objects {
            let title = format!("{}/{}", object.namespace(), store::name_of(&object));
            by_title.entry(title).or_default().push(object);
        }
        let batch = Batch {
            command: self,
            driver: Driver::new(cluster.clone(), &user),
            stop: signals::stop().boxed_local().shared(),
        };
        let delete = async |objects: Vec<Object>| batch.delete_each(&objects).await;
        sum_up(action::throttled(by_title, delete).await, denied)?;
        match store::archive::remove_all(&cluster, namespace).await {
            Ok(0) => {}
            Ok(releases) => say(&format!(
                "Also removed the history of {} that had no lasting Rollout.",
                crate::text::counted(releases, "release")
            )),
            Err(error) if error.fault == Fault::Forbidden => {
                say(&format!("warning: the history of `start` stays: {error}"));
            }
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }
}

impl Action for Delete {
    const VERB: &str = "delete";

    fn timeout(&self) -> Option<Span> {
        self.drive.timeout
    }

    async fn open(&self, driver: &Driver, found: Found) -> Result<Session, Failure> {
        if !found.is_named {
            return Ok(target::session_for(driver, found.record?));
        }
        let (namespace, why) = (&driver.cluster.namespace, self.drive.reason.as_deref());
        target::session_to_go_back(driver, namespace, found.record, why).await
    }

    async fn alone(&self, follower: &mut Follower) -> Result<(), Failure> {
        self.delete(follower).await
    }

    /// The members that stay are driven until the release that they shared with the others is over.
    async fn together(&self, group: &mut Group) -> Result<(), Failure> {
        let named = group.members.iter().filter(|it| it.is_named);
        let leaving: Vec<String> = named.map(|it| it.name.clone()).collect();
        let is_shared = |release: &Release| {
            let mut fellows = release.group.iter().flat_map(|it| &it.fellows);
            fellows.any(|it| leaving.contains(&it.name))
        };
        let is_cancelling = group.members.iter().any(|member| {
            member.is_named && member.advancing().is_some_and(Release::is_before_commit)
        });
        let is_over = |seen: &Seen| {
            let (record, status) = (&seen.record, &seen.record.status);
            let is_going_back = |release: &Release| is_shared(release) || release.ending.is_some();
            !status.release.as_deref().is_some_and(is_going_back)
                && status.requests.rollback.is_none()
                && !status.is_recalling()
                && !record.is_leaving()
        };
        let halt = Halt::default();
        group
            .each(async |member| {
                let follower = &mut member.follower;
                if member.is_named {
                    return self.delete(follower).await.inspect_err(|_| halt.raise());
                }
                // That release may not know yet of a change that is only held.
                let seen = follower.refresh_unless_in_flight().await?;
                if let State::ChangeHeld(revision) = seen.state()
                    && is_cancelling
                {
                    let revision = revision.clone();
                    let (command, why) = (Command::Rollback { revision }, "a fellow was deleted");
                    follower.session.ask(&command, Some(why)).await?;
                }
                if self.drive.no_wait || is_over(follower.seen()?) {
                    return Ok(());
                }
                follower.halt = halt.listener();
                follower.until_seen(is_over).await?;
                follower.until(&Aim::Quiet).await
            })
            .await
    }
}

/// What the deletions of `--all` share.
struct Batch<'a> {
    command: &'a Delete,
    driver: Driver,
    /// A signal must also stop those that have yet to begin.
    stop: Shared<LocalBoxFuture<'static, ()>>,
}

impl Batch<'_> {
    /// `objects` have one name. Only one of them counts at a time, so each round removes one.
    async fn delete_each(&self, objects: &[Object]) -> Result<(), Failure> {
        let (misnamed, records): (Vec<_>, Vec<_>) =
            objects.iter().partition(|it| store::is_misnamed(it));
        for (round, object) in records.into_iter().enumerate() {
            if round > 0 && self.command.drive.no_wait {
                return Err(Failure::error(
                    "it is in both stores, and only the deletion of one is recorded",
                ));
            }
            self.delete(object.namespace(), store::name_of(object))
                .await?;
        }
        match misnamed.first() {
            Some(object) => Err(StoreError::Misnamed(object.name().to_owned()).into()),
            None => Ok(()),
        }
    }

    /// A Rollout that goes by itself meanwhile, as one that `start` made does, is no failure.
    async fn delete(&self, namespace: &str, name: &str) -> Result<(), Failure> {
        let load = || store::load(&self.driver.cluster, namespace, name);
        let why = self.command.drive.reason.as_deref();
        let open = async {
            match load().await.transpose() {
                Some(found) => target::session_to_go_back(&self.driver, namespace, found, why)
                    .await
                    .map(Some),
                None => Ok(None),
            }
        };
        let session = tokio::select! {
            biased;
            () = self.stop.clone() => return Err(Failure::error("interrupted before its turn")),
            session = open => session?,
        };
        let Some(session) = session else {
            return Ok(());
        };
        let work = async |follower: &mut Follower| self.command.delete(follower).await;
        let outcome = follow::run(session, self.command.drive.timeout, work).await;
        let may_be_gone = outcome.as_ref().is_err_and(|it| it.exit == Exit::Error)
            && self.stop.clone().now_or_never().is_none();
        if may_be_gone && load().await == Ok(None) {
            return Ok(());
        }
        outcome
    }
}

/// One failure that names every Rollout that is left. Its exit code is theirs if they agree.
fn sum_up(
    outcomes: BTreeMap<String, Result<(), Failure>>,
    denied: Option<ApiError>,
) -> Result<(), Failure> {
    let total = counted(outcomes.len(), "Rollout");
    let mut left: Vec<(String, Failure)> = outcomes
        .into_iter()
        .filter_map(|(title, outcome)| Some((title, outcome.err()?)))
        .collect();
    let message = match left.len() {
        0 => "there may be more Rollouts".to_owned(),
        count => format!("could not delete {count} of {total}"),
    };
    left.extend(denied.map(|error| ("not listed".to_owned(), error.into())));
    failure::of_all(message, left)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_exit_code_is_that_of_the_failures_if_they_agree() {
        let exit = |exits: &[Option<Exit>]| {
            let outcome = |exit: &Option<Exit>| exit.map_or(Ok(()), |it| Err(Failure::new(it, "")));
            let outcomes = ["a", "b", "c"]
                .map(String::from)
                .into_iter()
                .zip(exits.iter().map(outcome));
            sum_up(outcomes.collect(), None).err().map(|it| it.exit)
        };
        let (late, stuck) = (Some(Exit::TimedOut), Some(Exit::NeedsPerson));
        assert_eq!(exit(&[]), None);
        assert_eq!(exit(&[None, None]), None);
        assert_eq!(exit(&[late, None, late]), late);
        assert_eq!(exit(&[late, None, stuck]), Some(Exit::Error));
    }
}

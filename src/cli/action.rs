//! Runs a command on what its command line names: a Rollout, a group, or many of each.

use std::{collections::BTreeMap, time::Duration};

use futures::{FutureExt, StreamExt, future::join_all, stream};
use tokio::sync::Semaphore;

use super::{
    connection::Connection,
    failure::{self, Failure},
    follow::{self, Follower},
    group::{Group, Member},
    names::{self, Found, Names},
    output::say,
    signals, target,
};
use crate::{
    api::Span,
    cluster::Cluster,
    driver::{Driver, Session},
    engine::Seen,
};

/// How many of a lot are worked on at once. It limits the load on the API server.
const MAX_BUSY: usize = 8;
/// One that takes longer is waiting for the cluster, perhaps until its deadline. It goes on, but no
/// longer counts as busy, so that a few stuck ones do not hold up the rest.
const BUSY_FOR: Duration = Duration::from_secs(3);
/// How many may be under way in all. Each keeps a few watches open.
const MAX_OPEN: usize = 200;

/// What a command does.
pub trait Action {
    /// As in "could not promote web".
    const VERB: &str;
    /// Whether the other members of a group have to be driven too.
    const NEEDS_FELLOWS: bool = true;
    /// Which Rollouts `-l` and `--all` pick, if the command makes sense only for some.
    const APPLIES_TO: Option<fn(&Seen) -> bool> = None;

    fn timeout(&self) -> Option<Span>;

    async fn open(&self, driver: &Driver, found: Found) -> Result<Session, Failure> {
        Ok(target::session_for(driver, found.record?))
    }

    async fn alone(&self, follower: &mut Follower) -> Result<(), Failure>;

    async fn together(&self, group: &mut Group) -> Result<(), Failure>;
}

/// Connects, and finds what is named.
pub async fn find(names: &Names, connection: &Connection) -> Result<(Driver, Vec<Found>), Failure> {
    find_in(names, connection.open().await?).await
}

pub async fn find_in(names: &Names, cluster: Cluster) -> Result<(Driver, Vec<Found>), Failure> {
    let (user, found) = tokio::join!(cluster.user(), names.find(&cluster));
    let found = found?;
    if found.is_empty() {
        let namespace = &cluster.namespace;
        say(&format!("No Rollouts found in namespace {namespace:?}."));
    }
    Ok((Driver::new(cluster, &user), found))
}

pub async fn run<A: Action>(
    action: &A,
    names: &Names,
    connection: &Connection,
) -> Result<(), Failure> {
    names.require(A::VERB)?;
    let (driver, found) = find(names, connection).await?;
    run_on(action, names, &driver, found).await
}

/// Like [`run`], for a caller that has found what `names` names.
pub async fn run_on<A: Action>(
    action: &A,
    names: &Names,
    driver: &Driver,
    mut found: Vec<Found>,
) -> Result<(), Failure> {
    if A::NEEDS_FELLOWS && names.group().is_none() && !names.all {
        found = names::with_fellows(&driver.cluster, found).await?;
    }
    if names.name.is_some() {
        return act(action, driver, found, Manner::Named).await.map(drop);
    }
    let mut units: BTreeMap<String, Vec<Found>> = BTreeMap::new();
    for it in found {
        let group = it.group.as_ref().map(|name| format!("group/{name}"));
        let title = group.unwrap_or_else(|| it.name.clone());
        units.entry(title).or_default().push(it);
    }
    // A signal must also stop those that have yet to begin.
    let stop = signals::stop().boxed_local().shared();
    let outcomes = throttled(units, async |members| {
        if stop.clone().now_or_never().is_some() {
            return Err(Failure::interruption("interrupted before its turn"));
        }
        act(action, driver, members, Manner::Selected).await
    })
    .await;
    if !outcomes.is_empty() && outcomes.values().all(|it| *it == Ok(Acted::No)) {
        let message = format!("none of those Rollouts has anything to {}", A::VERB);
        return Err(Failure::error(message));
    }
    let outcomes = outcomes.into_iter();
    failure::sum_up(A::VERB, outcomes.map(|(title, it)| (title, it.map(drop))))
}

#[derive(Clone, Copy, PartialEq)]
enum Manner {
    Named,
    /// By `-l` or `--all`, which pass over what the command does not apply to.
    Selected,
}

#[derive(PartialEq)]
enum Acted {
    Yes,
    No,
}

/// `members` is one Rollout, or those of one group.
async fn act<A: Action>(
    action: &A,
    driver: &Driver,
    members: Vec<Found>,
    manner: Manner,
) -> Result<Acted, Failure> {
    let filter = A::APPLIES_TO.filter(|_| manner == Manner::Selected);
    let mut acted = Acted::Yes;
    match <[Found; 1]>::try_from(members) {
        Ok([found]) => {
            let prefix = format!("{}: ", found.name);
            let work = async |follower: &mut Follower| {
                if manner == Manner::Selected {
                    follower.prefix = prefix;
                }
                if let Some(applies) = filter
                    && !applies(&follower.refresh().await?)
                {
                    acted = Acted::No;
                    return Ok(());
                }
                action.alone(follower).await
            };
            follow::run(action.open(driver, found).await?, action.timeout(), work).await?;
        }
        Err(members) => {
            let work = async |group: &mut Group| {
                if let Some(applies) = filter {
                    group.read_all().await?;
                    if !group.members.iter().filter_map(Member::seen).any(applies) {
                        acted = Acted::No;
                        return Ok(());
                    }
                }
                action.together(group).await
            };
            let group = open_group(action, driver, members).await;
            group.run(action.timeout(), work).await?;
        }
    }
    Ok(acted)
}

async fn open_group(action: &impl Action, driver: &Driver, members: Vec<Found>) -> Group {
    let name = members.iter().find_map(|it| it.group.clone());
    let open = async |found: Found| {
        if !found.may_be_driven(&driver.cluster).await? {
            return Ok(None);
        }
        let (name, is_named) = (found.name.clone(), found.is_named);
        let session = action.open(driver, found).await?;
        Ok(Some(Member::new(name, session, is_named)))
    };
    let mut group = Group {
        name: name.unwrap_or_default(),
        members: Vec::new(),
        lost: Vec::new(),
    };
    for opened in join_all(members.into_iter().map(&open)).await {
        match opened {
            Ok(member) => group.members.extend(member),
            Err(failure) => group.lost.push(failure),
        }
    }
    group
}

/// Does `work` on all, a few at a time, and keeps the outcome of each under its title.
pub async fn throttled<T, Outcome>(
    items: BTreeMap<String, T>,
    work: impl AsyncFn(T) -> Outcome,
) -> BTreeMap<String, Outcome> {
    let busy = Semaphore::new(MAX_BUSY);
    let take_turn = async |(title, item): (String, T)| {
        let permit = busy.acquire().await;
        let mut work = std::pin::pin!(work(item));
        if let Ok(outcome) = tokio::time::timeout(BUSY_FOR, &mut work).await {
            return (title, outcome);
        }
        drop(permit);
        (title, work.await)
    };
    let turns = stream::iter(items).map(&take_turn);
    turns.buffer_unordered(MAX_OPEN).collect().await
}

//! How a command line names Rollouts: one of them, `group/NAME`, `-l SELECTOR` or `--all`.

use std::{collections::BTreeSet, fmt, str::FromStr};

use futures::future::join_all;

use super::{failure::Failure, output::say, target::Target};
use crate::{
    api::{Membership, Record, check_name},
    cluster::{
        Api, Cluster,
        store::{self, StoreError},
    },
    model::{Kind, Object, Query, marks},
};

/// A Rollout, or with `group/shop` every member of a group.
#[derive(Clone, Debug)]
pub enum Name {
    One(Target),
    Group(String),
}

impl FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once('/') {
            Some((kind, name)) if ["group", "groups"].contains(&&*kind.to_lowercase()) => {
                check_name(name, 63)?;
                Ok(Self::Group(name.to_owned()))
            }
            _ => text.parse().map(Self::One),
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::One(target) => target.fmt(f),
            Self::Group(name) => write!(f, "group/{name}"),
        }
    }
}

/// The arguments of every command that takes one Rollout or several.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Names {
    /// The Rollout, its workload as deploy/web, or a group as group/shop
    pub name: Option<Name>,
    /// In place of a name, the Rollouts whose labels match. One that `start` made has its workload's
    #[arg(short = 'l', long, value_name = "SELECTOR")]
    pub selector: Option<String>,
    /// In place of a name, every Rollout of the namespace
    #[arg(long)]
    pub all: bool,
}

impl From<Name> for Names {
    fn from(name: Name) -> Self {
        Self {
            name: Some(name),
            ..Self::default()
        }
    }
}

/// A Rollout that a command is for.
#[derive(Clone, Debug)]
pub struct Found {
    pub name: String,
    /// Of a record that is damaged, as far as its spec or its fellows tell.
    pub group: Option<String>,
    pub record: Result<Record, StoreError>,
    /// False if it is only in the group of one that was asked for.
    pub is_named: bool,
    /// It was asked for, or the release of one that was names it.
    is_trusted: bool,
    /// What can be read of a damaged record.
    without_status: Option<Record>,
}

impl Names {
    pub fn is_empty(&self) -> bool {
        self.name.is_none() && self.selector.is_none() && !self.all
    }

    pub fn one(&self) -> Option<&Target> {
        match &self.name {
            Some(Name::One(target)) => Some(target),
            _ => None,
        }
    }

    pub fn group(&self) -> Option<&str> {
        match &self.name {
            Some(Name::Group(name)) => Some(name),
            _ => None,
        }
    }

    /// Fails unless Rollouts are named in exactly one way. `verb` is what the command does to them.
    pub fn require(&self, verb: &str) -> Result<(), Failure> {
        if self.is_empty() {
            let message = format!("name the Rollout to {verb}, or give --all or -l SELECTOR");
            return Err(Failure::usage(message));
        }
        self.check()
    }

    fn check(&self) -> Result<(), Failure> {
        let mistake = match (&self.name, &self.selector, self.all) {
            (Some(_), _, true) => "give either a NAME or --all, not both",
            (Some(_), Some(_), _) => "give either a NAME or -l, not both",
            (_, Some(_), true) => "give either -l or --all, not both",
            // A variable that a script has left unset must not select everything.
            (_, Some(selector), _) if selector.trim().is_empty() => {
                "the selector after -l is empty"
            }
            _ => return Ok(()),
        };
        Err(Failure::usage(mistake))
    }

    /// Fails if a flag that can be right for only one Rollout `is_given` for several.
    pub fn require_one_for(&self, flag: &str, is_given: bool) -> Result<(), Failure> {
        if !is_given || self.one().is_some() {
            return Ok(());
        }
        Err(Failure::usage(format!(
            "{flag} is for one Rollout, and does not go with a group, -l or --all"
        )))
    }

    /// In order of their names. It fails if there is none, except with `--all`.
    pub async fn find(&self, cluster: &Cluster) -> Result<Vec<Found>, Failure> {
        let found = self.find_any(cluster).await?;
        if !found.is_empty() {
            return Ok(found);
        }
        self.none_found(cluster).await.map_or(Ok(found), Err)
    }

    /// The error for finding nothing, if that is one.
    pub async fn none_found(&self, cluster: &Cluster) -> Option<Failure> {
        let what = match (&self.name, &self.selector) {
            (Some(Name::One(target)), _) => return Some(target.missing(cluster).await),
            (Some(Name::Group(name)), _) => format!("there is no group {name:?}"),
            (None, Some(selector)) => format!("no Rollout matches {selector:?}"),
            (None, None) => return None,
        };
        let failure = Failure::error(format!("{what} in namespace {:?}", cluster.namespace));
        Some(failure.hint(
            "`start` makes a group only if several workloads change, and its Rollouts are gone \
             after their release. `kubectl rollouts list` shows the releases in progress, and \
             `kubectl rollouts history` those that have ended.",
        ))
    }

    /// Like [`Self::find`], but to find none is no error.
    pub async fn find_any(&self, cluster: &Cluster) -> Result<Vec<Found>, Failure> {
        self.check()?;
        if let Some(target) = self.one() {
            return match target.find(cluster).await {
                Ok(record) => Ok(record.map(Found::from).into_iter().collect()),
                Err(ref error @ StoreError::Damaged(ref name, ..)) => {
                    Ok(vec![Found::unreadable(name, error.clone())])
                }
                Err(error) => Err(error.into()),
            };
        }
        let (mut found, denied) = list(cluster).await?;
        if let Some(group) = self.group() {
            if let Some(error) = denied {
                say(&format!(
                    "warning: the group may have more members: {error}"
                ));
            }
            for it in found.iter_mut().filter(|it| it.was_last_in(group)) {
                it.group = Some(group.to_owned());
            }
            found.retain(|it| it.group.as_deref() == Some(group));
            return Ok(found);
        }
        if let Some(selector) = &self.selector {
            let (names, errors) = matching(cluster, selector, &found).await?;
            found.retain(|it| names.contains(&it.name));
            found.extend(errors.into_iter().map(Found::unlisted));
        }
        found.extend(denied.map(Found::unlisted));
        Ok(found)
    }
}

impl From<Record> for Found {
    fn from(record: Record) -> Self {
        // A late rollback goes on after the release has ended, and with it a group that `start` made.
        let status = &record.status;
        let recalled = status.history.last().filter(|_| status.is_recalling());
        let recalled_with = recalled.and_then(|it| it.group.as_ref()?.name.as_deref());
        Self {
            name: record.name.clone(),
            group: record.group().or(recalled_with).map(str::to_owned),
            record: Ok(record),
            is_named: true,
            is_trusted: true,
            without_status: None,
        }
    }
}

impl Found {
    fn unreadable(name: &str, error: StoreError) -> Self {
        Self {
            name: name.to_owned(),
            group: None,
            record: Err(error),
            is_named: true,
            is_trusted: true,
            without_status: None,
        }
    }

    /// Stands for the Rollouts that could not be looked for.
    pub fn unlisted(error: StoreError) -> Self {
        Self::unreadable("not listed", error)
    }

    pub fn of(object: &Object) -> Self {
        let error = match store::decode(object) {
            Ok(record) => return record.into(),
            Err(error) => error,
        };
        let without_status = store::decode_spec(object).ok();
        Self {
            group: without_status.as_ref().and_then(|it| it.spec.group.clone()),
            without_status,
            ..Self::unreadable(store::name_of(object), error)
        }
    }

    /// A status that is damaged or was emptied no longer tells of a group that `start` made.
    fn has_lost_status(&self) -> bool {
        let record = self.record.as_ref().ok();
        record.is_none_or(|it| it.status.binding.is_none() && !it.status.one_off)
    }

    pub fn may_have_fellows(&self) -> bool {
        self.group.is_some() || self.has_lost_status()
    }

    fn membership(&self) -> Option<&Membership> {
        let release = self.record.as_ref().ok()?.status.release.as_ref()?;
        release.group.as_ref()
    }

    /// Whether its release in flight moves with the Rollout of this name.
    fn moves_with(&self, name: &str) -> bool {
        let mut fellows = self.membership().into_iter().flat_map(|it| &it.fellows);
        fellows.any(|it| it.name == name)
    }

    /// A group that `start` made ends with its release, and can still be named to undo or retry that.
    fn was_last_in(&self, group: &str) -> bool {
        let Ok(Record { status, .. }) = &self.record else {
            return false;
        };
        let last = status.history.iter().rfind(|it| !it.went_back);
        let name = last.and_then(|it| it.group.as_ref()?.name.as_deref());
        let has_moved_on = status.release.is_some() && !status.is_going_back();
        self.group.is_none() && name == Some(group) && !has_moved_on
    }

    /// Anyone who may write a ConfigMap can write a record that claims to be in a group. So one that
    /// nobody has named is driven only if the hold of its workload names it.
    pub async fn may_be_driven(&self, cluster: &Cluster) -> Result<bool, Failure> {
        let Some(record) = self.record.as_ref().ok().or(self.without_status.as_ref()) else {
            return Ok(true);
        };
        if self.is_trusted || record.resource.is_some() {
            return Ok(true);
        }
        let target = Target::Workload(record.workload().clone());
        let workload = target.read_workload(cluster).await?;
        let is_held = workload.is_some_and(|it| it.label(marks::HELD_BY) == Some(&record.name));
        Ok(is_held && record.spec.workload_ref == *record.workload())
    }
}

/// Every Rollout of the namespace, and the error if one of the two stores is forbidden.
pub async fn list(cluster: &Cluster) -> Result<(Vec<Found>, Option<StoreError>), Failure> {
    let (objects, denied) = store::list(cluster, &cluster.namespace, None).await?;
    let mut all: Vec<Found> = objects.iter().map(Found::of).collect();
    for index in 0..all.len() {
        if all[index].group.is_none() && all[index].has_lost_status() {
            let fellow = all.iter().find(|it| it.moves_with(&all[index].name));
            all[index].group = fellow.and_then(|it| it.group.clone());
        }
    }
    Ok((all, denied.map(StoreError::from)))
}

/// `named`, and the other members of their groups. It reads nothing if none can be in a group.
pub async fn with_fellows(cluster: &Cluster, named: Vec<Found>) -> Result<Vec<Found>, Failure> {
    if !named.iter().any(Found::may_have_fellows) {
        return Ok(named);
    }
    match list(cluster).await {
        Ok((all, _)) => Ok(add_fellows(named, all)),
        // Nothing says that there are any.
        Err(_) if named.iter().all(|it| it.group.is_none()) => Ok(named),
        Err(failure) => Err(failure),
    }
}

/// `all` are the Rollouts of the namespace.
fn add_fellows(mut named: Vec<Found>, all: Vec<Found>) -> Vec<Found> {
    for it in named.iter_mut().filter(|it| it.group.is_none()) {
        let listed = all.iter().find(|other| other.name == it.name);
        it.group = listed.and_then(|other| other.group.clone());
    }
    let is_fellow = |other: &Found| {
        other.group.is_some()
            && named.iter().any(|it| it.group == other.group)
            && named.iter().all(|it| it.name != other.name)
    };
    let as_fellow = |other: Found| Found {
        is_named: false,
        is_trusted: named.iter().any(|it| it.moves_with(&other.name)),
        ..other
    };
    let fellows: Vec<Found> = all.into_iter().filter(is_fellow).map(as_fellow).collect();
    named.extend(fellows);
    named.sort_by(|a, b| a.name.cmp(&b.name));
    named
}

/// The names of those among `all` that the selector matches. A Rollout that `start` made has no labels
/// and goes by its workload's. Copying those would have Helm and Argo CD take it for theirs.
///
/// A kind of workload that cannot be read gives an error beside the names, and hides no other.
async fn matching(
    cluster: &Cluster,
    selector: &str,
    all: &[Found],
) -> Result<(BTreeSet<String>, Vec<StoreError>), Failure> {
    let listed = store::list(cluster, &cluster.namespace, Some(selector)).await;
    let hint = format!("The selector was {selector:?}.");
    let (objects, _) = listed.map_err(|error| Failure::from(error).hint(hint))?;
    let names = objects.iter().map(|it| store::name_of(it).to_owned());
    let mut names: BTreeSet<String> = names.collect();
    let records = all.iter().filter_map(|it| it.record.as_ref().ok());
    let one_offs: Vec<&Record> = records.filter(|it| it.status.one_off).collect();
    let kinds: BTreeSet<Kind> = one_offs.iter().map(|it| Kind::of(it.workload())).collect();
    let read = async |kind: Kind| {
        let query = Query::labelled(kind, selector);
        (kind, cluster.read(&cluster.namespace, &query).await)
    };
    let mut errors = Vec::new();
    for (kind, workloads) in join_all(kinds.into_iter().map(&read)).await {
        let workloads = workloads.unwrap_or_else(|error| {
            errors.push(error.into());
            Vec::new()
        });
        for record in one_offs.iter().filter(|it| Kind::of(it.workload()) == kind) {
            names.remove(&record.name);
            let name = &record.workload().name;
            if workloads.iter().any(|it| it.name() == name) {
                names.insert(record.name.clone());
            }
        }
    }
    Ok((names, errors))
}

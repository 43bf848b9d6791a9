//! Makes one group of the workloads that a command is run for.
//!
//! Each joins through its status, since a chart may own its spec. That happens before the command
//! runs, so whatever the command changes is released as one by any driver, wherever we are killed.

use super::{
    effect::Effect,
    member::{Member, each},
};
use crate::{
    api::{Join, Record, check_name},
    cli::{
        failure::Failure,
        follow::subject,
        names::{self, Found},
        output::say,
    },
    cluster::Cluster,
    engine::requests::Command,
};

/// The other members of the groups that `records` are in. The command may change those too, and one
/// that nobody drives would keep the rest waiting.
pub async fn fellows_of(cluster: &Cluster, records: &[Record]) -> Result<Vec<Record>, Failure> {
    let grouped = records.iter().filter(|it| it.group().is_some());
    let grouped = grouped.cloned().map(Found::from).collect();
    let mut fellows = Vec::new();
    for found in names::with_fellows(cluster, grouped).await? {
        let is_known = records.iter().any(|it| it.name == found.name);
        if is_known || !found.may_be_driven(cluster).await? {
            continue;
        }
        let record = found.record?;
        let is_held = record.status.stable_revision.is_some();
        if is_held && !record.spec.disabled && !record.is_leaving() {
            fellows.push(record);
        }
    }
    Ok(fellows)
}

/// Returns the name of the group, or None for a single workload. A release in flight is left as it is.
pub async fn form(
    members: &mut [Member],
    selector: Option<&str>,
) -> Result<Option<String>, Failure> {
    let [first, _, ..] = &*members else {
        return Ok(None);
    };
    let name = match members.iter().find_map(Member::group) {
        Some(existing) => existing.to_owned(),
        None => free_name(members, stem(selector, &first.workload.name)).await?,
    };
    let join = async |member: &mut Member| {
        let is_at_rest = member.follower.seen()?.record.status.release.is_none();
        if is_at_rest && member.group().is_none() {
            member.set_group(Some(&name)).await?;
        }
        Ok(())
    };
    each(members, join).await?;
    Ok(Some(name))
}

/// Brings the group in line with what the command has changed.
pub async fn confirm(members: &mut [Member], name: &str) -> Result<(), Failure> {
    let is_changed = |member: &Member| matches!(member.effect, Effect::Changed(_));
    let changed = members.iter().filter(|it| is_changed(it));
    let groups: Vec<String> = changed
        .map(|it| it.group().unwrap_or(name).to_owned())
        .collect();
    // The change joins a release of its group that is in flight, and both end the same way.
    for member in members.iter_mut().filter(|it| it.is_busy()) {
        let release = member.follower.seen()?.record.status.release.as_ref();
        let group = release.and_then(|it| it.group.as_ref()?.name.as_ref());
        if group.is_some_and(|it| groups.contains(it)) {
            member.effect = Effect::Changed(member.baseline()?.live.clone());
        }
    }
    let mut changed: Vec<&mut Member> = members.iter_mut().filter(|it| is_changed(it)).collect();
    if changed.len() < 2 {
        // Or a later deploy of the other workloads would have to wait for this one.
        return each(changed, async |it| it.set_group(None).await).await;
    }
    let titles: Vec<String> = changed.iter().map(|it| it.workload.to_string()).collect();
    changed.retain(|it| it.group().is_none());
    each(changed, async |it| it.set_group(Some(name)).await).await?;
    if groups.iter().all(|it| it == name) {
        say(&format!("Releasing {} as group/{name}.", titles.join(", ")));
    }
    Ok(())
}

/// `shop` for the selector `app.kubernetes.io/instance=shop`, and else the first workload's name.
fn stem<'a>(selector: Option<&'a str>, first_workload: &'a str) -> &'a str {
    let first_term = selector.and_then(|it| it.split(',').next());
    let value = first_term
        .filter(|it| !it.contains("!="))
        .and_then(|it| Some(it.rsplit_once('=')?.1.trim()));
    // That leaves room for a number.
    let mut candidates = value.into_iter().chain([first_workload]);
    candidates
        .find(|it| check_name(it, 58).is_ok())
        .unwrap_or("release")
}

/// `stem`, with a number if other Rollouts are in a group of that name.
async fn free_name(members: &[Member], stem: &str) -> Result<String, Failure> {
    let Some(first) = members.first() else {
        return Ok(stem.to_owned());
    };
    let (mut others, _) = names::list(&first.follower.session.driver.cluster).await?;
    let ours = members.iter().filter_map(|it| it.follower.session.seen());
    others.retain(|other| ours.clone().all(|it| it.record.name != other.name));
    let (mut name, mut number) = (stem.to_owned(), 1);
    while others.iter().any(|it| it.group.as_ref() == Some(&name)) {
        number += 1;
        name = format!("{stem}-{number}");
    }
    Ok(name)
}

impl Member {
    /// A killed `start` may have left it in a group with no change to release. That does not count.
    pub fn group(&self) -> Option<&str> {
        let seen = self.follower.session.seen()?;
        let is_in_earnest = seen.record.spec.group.is_some() || subject(seen).is_some();
        seen.record.group().filter(|_| is_in_earnest)
    }

    /// Puts it into a group until its next release has ended, or takes it out. `spec.group` stays.
    pub async fn set_group(&mut self, name: Option<&str>) -> Result<(), Failure> {
        let record = &self.follower.seen()?.record;
        let old = record.status.requests.join.clone().unwrap_or_default();
        if old.group.as_deref() == name || self.follower.session.is_gone() {
            return Ok(());
        }
        let group = name.map(str::to_owned);
        let command = Command::Join(Join { group, ..old });
        Ok(self.follower.session.ask(&command, None).await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_is_named_after_its_selector_if_that_gives_a_name() {
        for (selector, expected) in [
            (Some("app.kubernetes.io/instance=shop"), "shop"),
            (Some("app==shop,tier=web"), "shop"),
            (Some("tier!=db"), "api"),
            (Some("app in (a,b)"), "api"),
            (Some("app=Shop_2"), "api"),
            (Some("app="), "api"),
            (None, "api"),
        ] {
            assert_eq!(stem(selector, "api"), expected, "{selector:?}");
        }
        assert_eq!(stem(None, &"a".repeat(63)), "release");
    }
}

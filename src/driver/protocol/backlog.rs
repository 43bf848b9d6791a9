//! What we know from live reads and from the replies to our writes, and the watches have yet to show.
//!
//! The watches are used only while this is empty. So a driver never sees the past after the present,
//! and never decides without the effect of its own last write.

use std::{cmp::Ordering, collections::HashMap};

use crate::{
    engine::Seen,
    model::{Kind, Object, Snapshot},
};

/// How two resourceVersions are ordered. Kubernetes does not promise that they are numbers, and two
/// that differ and are none have no order.
pub(super) fn order(a: &str, b: &str) -> Option<Ordering> {
    if a == b {
        return Some(Ordering::Equal);
    }
    Some(a.parse::<u64>().ok()?.cmp(&b.parse().ok()?))
}

enum Expected {
    /// The object exists, in this version or a later one.
    AtLeast(String),
    /// The object is gone, or has a later version.
    Past(String),
}

impl Expected {
    fn is_met_by(&self, shown: Option<&str>) -> bool {
        match self {
            Self::AtLeast(version) => shown
                .and_then(|it| order(it, version))
                .is_some_and(Ordering::is_ge),
            Self::Past(version) => {
                shown.is_none_or(|it| order(it, version) == Some(Ordering::Greater))
            }
        }
    }
}

/// By the object's UID.
#[derive(Default)]
pub(super) struct Backlog(HashMap<String, Expected>);

/// The UID and the version of each object. The engine does not look at Leases.
pub(super) fn versions(snapshot: &Snapshot) -> impl Iterator<Item = (&str, &str)> {
    let all = snapshot.versions();
    all.filter_map(|(kind, uid, version)| (kind != Kind::LEASE).then_some((uid, version)))
}

impl Backlog {
    /// Notes a version that a write has made.
    pub fn expect(&mut self, object: &Object) {
        let expected = Expected::AtLeast(object.resource_version().to_owned());
        self.0.insert(object.uid().to_owned(), expected);
    }

    /// Notes that this version of an object has been replaced or deleted.
    pub fn expect_past(&mut self, uid: &str, version: &str) {
        self.0
            .insert(uid.to_owned(), Expected::Past(version.to_owned()));
    }

    /// Notes how `live` differs from `before`.
    pub fn expect_changes(&mut self, before: &Snapshot, live: &Snapshot) {
        let mut before: HashMap<&str, &str> = versions(before).collect();
        for (uid, version) in versions(live) {
            if before.remove(uid) != Some(version) {
                self.0
                    .insert(uid.to_owned(), Expected::AtLeast(version.to_owned()));
            }
        }
        for (uid, version) in before {
            self.expect_past(uid, version);
        }
    }

    /// Forgets what the watches now show. True if nothing is left.
    pub fn is_cleared_by(&mut self, cached: &Seen) -> bool {
        if !self.0.is_empty() {
            let record = (&*cached.record.uid, &*cached.record.resource_version);
            let shown: HashMap<&str, &str> = versions(&cached.snapshot).chain([record]).collect();
            self.0
                .retain(|uid, expected| !expected.is_met_by(shown.get(&**uid).copied()));
        }
        self.0.is_empty()
    }

    /// Starts over from a live read of everything. `before` is what the watches had, if they were
    /// current, and else the last read.
    pub fn after_live_read(before: &Snapshot, live: &Snapshot) -> Self {
        let mut backlog = Self::default();
        for (uid, version) in versions(before) {
            backlog.expect_past(uid, version);
        }
        backlog.expect_changes(&Snapshot::default(), live);
        backlog
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::{Record, Spec, WorkloadRef};

    fn snapshot(services: &[(&str, &str)]) -> Snapshot {
        Snapshot::new(services.iter().map(|(name, version)| {
            let metadata = json!({"name": name, "uid": name, "resourceVersion": version});
            Object::new(Kind::SERVICE, json!({"metadata": metadata}))
        }))
    }

    fn is_cleared(backlog: &mut Backlog, services: &[(&str, &str)]) -> bool {
        let spec = Spec::new(WorkloadRef::deployment("web"), Vec::new());
        backlog.is_cleared_by(&Seen::new(
            Record::new("shop", "web", spec),
            snapshot(services),
        ))
    }

    #[test]
    fn watches_are_behind_until_they_show_each_change_creation_and_deletion() {
        let before = snapshot(&[("changed", "8"), ("deleted", "7")]);
        let live = [("changed", "9"), ("created", "10")];
        for (shown, is_current) in [
            (&[("changed", "8"), ("created", "10")][..], false),
            (&[("changed", "9")], false),
            (
                &[("changed", "9"), ("created", "10"), ("deleted", "7")],
                false,
            ),
            (&live, true),
            (&[("changed", "11"), ("created", "10"), ("new", "12")], true),
        ] {
            let mut backlog = Backlog::after_live_read(&before, &snapshot(&live));
            assert_eq!(is_cleared(&mut backlog, shown), is_current, "{shown:?}");
        }
    }

    #[test]
    fn an_object_that_the_watches_have_shown_may_go() {
        let live = snapshot(&[("a", "1"), ("b", "2")]);
        let mut backlog = Backlog::after_live_read(&Snapshot::default(), &live);
        assert!(!is_cleared(&mut backlog, &[("a", "1")]));
        assert!(is_cleared(&mut backlog, &[("b", "2")]));
    }

    #[test]
    fn versions_that_are_no_numbers_must_be_the_same() {
        let mut backlog = Backlog::after_live_read(&Snapshot::default(), &snapshot(&[("a", "x")]));
        assert!(!is_cleared(&mut backlog, &[("a", "y")]));
        assert!(is_cleared(&mut backlog, &[("a", "x")]));
    }
}

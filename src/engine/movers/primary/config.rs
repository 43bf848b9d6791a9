//! Tracked ConfigMaps and Secrets. Their content is part of a revision, and the primary runs on
//! copies of them.
//!
//! A Secret's values go into a salted digest and into its copy, and nowhere else.

use serde_json::{Value, json};

use crate::{
    api::{MAX_REJECTED, Record, Revision},
    model::{Kind, Object, Query, Snapshot, Write, config, json::*, marks, spelling, template},
};

/// Starts the salt that stands in for none, in a copy that version 0.1.0 made.
const UPGRADED: &str = "upgraded-";

/// What the template refers to, except for `ignoreConfig`. Each is (kind, name, is optional).
fn listed(record: &Record, template: &Value) -> Vec<(Kind, String, bool)> {
    let ignored = record
        .spec
        .primary
        .as_ref()
        .map_or(&[][..], |it| &it.ignore_config);
    let references = config::references(template)
        .into_iter()
        .map(|((kind, name), optional)| (kind, name, optional));
    references
        .filter(|(kind, name, _)| !ignored.contains(&kind.title(name)))
        .collect()
}

pub fn needs(record: &Record, template: &Value) -> Vec<Query> {
    let mut queries: Vec<Query> = listed(record, template)
        .iter()
        .map(|(kind, name, _)| Query::named(*kind, name))
        .collect();
    // Rights to Secrets are needed only where one is tracked.
    if queries.iter().any(|query| query.kind == Kind::SECRET) {
        queries.push(Query::labelled(Kind::SECRET, marks::made_by(&record.name)));
    }
    queries
}

/// The objects that count towards the template's revision.
pub fn tracked<'a>(record: &Record, snapshot: &'a Snapshot, template: &Value) -> Vec<&'a Object> {
    // A copy of a service account's token would never be filled in or renewed.
    let wanted = |it: &&Object| {
        it.annotation(marks::TRACK) != Some("false")
            && it["type"] != "kubernetes.io/service-account-token"
    };
    listed(record, template)
        .iter()
        .filter_map(|(kind, name, _)| snapshot.get(*kind, name))
        .filter(wanted)
        .collect()
}

/// The title of the first object that the pods require and that does not exist.
pub fn missing(record: &Record, snapshot: &Snapshot, template: &Value) -> Option<String> {
    let absent = listed(record, template)
        .into_iter()
        .find(|(kind, name, optional)| !optional && snapshot.get(*kind, name).is_none());
    absent.map(|(kind, name, _)| kind.title(&name))
}

pub fn content(object: &Object) -> [&Value; 2] {
    [&object["data"], &object["binaryData"]]
}

/// A random value that only those who may read Secrets can know. Without it, anyone who sees a
/// revision could test guesses of the Secret's values against it.
///
/// It starts as the Secret's UID, and is handed down from copy to copy. So a Secret that is deleted
/// and made again with the same values is no new revision.
fn salt(record: &Record, snapshot: &Snapshot, secret: &Object) -> String {
    let stem = format!("{}-{}-", secret.name(), record.workload().name);
    let copies = secret_copies(record, snapshot).filter(|copy| {
        let revision = copy.label(marks::REVISION).unwrap_or_default();
        copy.name().strip_prefix(&stem) == Some(revision)
    });
    let preferred = copies.min_by_key(|copy| (copy.annotation(marks::SALT).is_none(), copy.name()));
    match preferred.map(|copy| (copy, copy.annotation(marks::SALT))) {
        Some((_, Some(salt))) => salt.to_owned(),
        Some((copy, None)) => format!("{UPGRADED}{}", copy.uid()),
        None => secret.uid().to_owned(),
    }
}

fn secret_copies<'a>(record: &Record, snapshot: &'a Snapshot) -> impl Iterator<Item = &'a Object> {
    let secrets = snapshot.all(Kind::SECRET);
    secrets.filter(|it| it.label(marks::ROLLOUT) == Some(&record.name))
}

/// Whether version 0.1.0, which used no salt, has given something this name.
fn is_from_before_salts(record: &Record, snapshot: &Snapshot, revision: &Revision) -> bool {
    let copies = || secret_copies(record, snapshot);
    if copies().any(|copy| copy.label(marks::REVISION) == Some(&revision.0)) {
        return true;
    }
    // Whoever writes the record could put guesses in it, and see which one we take up. So it is
    // believed only where that version may have been.
    let is_upgraded = |copy: &Object| {
        let salt = copy.annotation(marks::SALT);
        salt.is_none_or(|salt| salt.starts_with(UPGRADED))
    };
    let status = &record.status;
    let requests = status
        .requests
        .release
        .iter()
        .chain(&status.requests.rollback);
    let mut named = (status
        .release
        .iter()
        .flat_map(|it| [&it.revision, &it.from]))
    .chain(&status.stable_revision)
    .chain(status.rejected.iter().take(MAX_REJECTED))
    .chain(requests.map(|it| &it.revision));
    let may_be_upgraded = copies().next().is_none() || copies().any(is_upgraded);
    may_be_upgraded && named.any(|it| it == revision)
}

/// The template's revision, combined with the content of its tracked config if it has any.
pub fn revision(record: &Record, snapshot: &Snapshot, template: &Value) -> Revision {
    let own = with_config(record, snapshot, template, template::revision(template));
    if !spelling::has_ephemeral_volume(template) {
        return own;
    }
    let earlier = with_config(
        record,
        snapshot,
        template,
        spelling::earlier_revision(template),
    );
    let known = record.status.known_as(&[own.clone(), earlier]);
    known.cloned().unwrap_or(own)
}

/// `plain` is the hash of the template alone.
fn with_config(
    record: &Record,
    snapshot: &Snapshot,
    template: &Value,
    plain: Revision,
) -> Revision {
    let tracked = tracked(record, snapshot, template);
    if tracked.is_empty() {
        return plain;
    }
    let contents = tracked
        .iter()
        .map(|it| json!([it.to_string(), content(it)]));
    let contents: Value = contents.collect();
    let secrets = tracked.iter().filter(|it| it.kind() == Kind::SECRET);
    let salts: Vec<String> = secrets.map(|it| salt(record, snapshot, it)).collect();
    // A revision keeps the name that it has, or an upgrade would look like a change.
    let unsalted = Revision(digest(&json!([plain, contents])));
    if salts.is_empty() || is_from_before_salts(record, snapshot, &unsalted) {
        return unsalted;
    }
    Revision(digest(&json!([plain, contents, salts])))
}

/// What a copy's name adds to that of its source.
pub fn suffix(workload: &Object, revision: &Revision) -> String {
    format!("-{}-{revision}", workload.name())
}

/// Creates the copy of `source`. It is immutable, so that a primary's pod that restarts gets the
/// config that it ran with before.
pub fn copy(record: &Record, snapshot: &Snapshot, workload: &Object, source: &Object) -> Write {
    let labels = json!({(marks::ROLLOUT): record.name, (marks::REVISION): workload.revision()});
    let mut copy = json!({
        "metadata": {"labels": labels, "ownerReferences": [workload.as_owner()]},
        "immutable": true,
    });
    for field in ["type", "data", "binaryData"] {
        put(&mut copy, &[field], source.get(field).cloned());
    }
    if source.kind() == Kind::SECRET {
        let salt = salt(record, snapshot, source);
        set(&mut copy, &["metadata", "annotations", marks::SALT], salt);
    }
    Write::create(
        source.kind(),
        &format!("{}{}", source.name(), suffix(workload, workload.revision())),
        copy,
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::{Release, Spec, WorkloadRef};

    /// What version 0.1.0 computes for [`template`] with the password "one".
    const UNSALTED: &str = "00e20dec";

    fn template() -> Value {
        json!({"spec": {"volumes": [{"secret": {"secretName": "db"}}]}})
    }

    fn record() -> Record {
        let spec = Spec::new(WorkloadRef::deployment("web"), Vec::new());
        Record::new("shop", "web", spec)
    }

    fn secret(uid: &str, password: &str) -> Object {
        let metadata = json!({"name": "db", "uid": uid});
        let secret = json!({"metadata": metadata, "data": {"password": password}});
        Object::new(Kind::SECRET, secret)
    }

    fn revision_with(record: &Record, secrets: impl IntoIterator<Item = Object>) -> Revision {
        revision(record, &Snapshot::new(secrets), &template())
    }

    #[test]
    fn a_revision_does_not_follow_from_the_values_of_a_secret() {
        let of = |uid, password| revision_with(&record(), [secret(uid, password)]);
        assert_ne!(of("a", "one").0, UNSALTED);
        assert_ne!(of("a", "one"), of("b", "one"));
        assert_ne!(of("a", "one"), of("a", "two"));
    }

    #[test]
    fn a_revision_that_was_stored_without_a_salt_keeps_its_name() {
        let old = Revision(UNSALTED.to_owned());
        let [mut stable, mut in_flight, mut rejected] = [record(), record(), record()];
        stable.status.stable_revision = Some(old.clone());
        in_flight.status.release = Some(Box::new(Release {
            revision: old.clone(),
            ..Release::default()
        }));
        rejected.status.reject(&old);
        for record in [stable, in_flight, rejected] {
            assert_eq!(revision_with(&record, [secret("a", "one")]), old);
        }
    }

    #[test]
    fn the_salt_outlives_the_secret_and_ends_the_trust_in_unsalted_names() {
        let (mut record, first) = (record(), secret("a", "one"));
        let salted = revision_with(&record, [first.clone()]);
        let metadata = json!({
            "name": format!("db-web-{salted}"),
            "labels": {marks::ROLLOUT: "web", marks::REVISION: salted},
            "annotations": {marks::SALT: first.uid()},
        });
        let copy = Object::new(Kind::SECRET, json!({"metadata": metadata}));
        record.status.reject(&Revision(UNSALTED.to_owned()));
        assert_eq!(revision_with(&record, [secret("b", "one"), copy]), salted);
    }
}

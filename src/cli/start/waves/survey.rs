//! Reading how things stand in one context, and writing the notes that a later survey reads.

use futures::future::try_join_all;
use serde_json::{Value, json};

use crate::{
    api::{Outcome, Record, Revision, Span, Status, Style, WaveNote, WorkloadRef},
    cli::{
        failure::Failure,
        start::{grouping, member::MAX_ATTEMPTS, selection::Selection},
        target::Target,
    },
    cluster::{Api, Cluster, Fault},
    engine::{self, Seen},
    model::{Object, Write, json::text, marks},
};

/// One workload, as it is now.
#[derive(Clone)]
pub struct Surveyed {
    pub workload: WorkloadRef,
    pub object: Object,
    pub record: Option<Record>,
    /// Of this run, or of any other.
    pub note: Option<WaveNote>,
}

/// What has become of the change that a note tells of.
#[derive(Clone, Debug, PartialEq)]
pub enum Fate {
    /// There was no change.
    Unchanged,
    /// It is held, or on its way.
    InFlight,
    /// It is stable, and had all traffic for this long before that.
    Released(Span),
    /// It is being rolled back, for this reason.
    GoingBack(String),
    RolledBack(String),
    /// Another deploy has given the workload this revision.
    Superseded(Revision),
}

/// The selected workloads come first, and then the other members of their groups.
pub async fn read(cluster: &Cluster, selection: &Selection<'_>) -> Result<Vec<Surveyed>, Failure> {
    let found = selection.find(cluster).await?.existing.into_iter();
    let named = found.map(|(workload, object)| read_one(cluster, workload, object));
    let mut all = try_join_all(named).await?;
    let records: Vec<Record> = all.iter().flat_map(|it| it.record.clone()).collect();
    for record in grouping::fellows_of(cluster, &records).await? {
        if let Some(object) = look(cluster, &record).await?.workload() {
            let (workload, record) = (record.workload().clone(), Some(record));
            all.push(Surveyed::new(workload, object.clone(), record));
        }
    }
    Ok(all)
}

async fn read_one(
    cluster: &Cluster,
    workload: WorkloadRef,
    object: Object,
) -> Result<Surveyed, Failure> {
    let target = Target::Workload(workload.clone());
    let record = target.find(cluster).await?;
    // The workload is read after its record. The other way round, a release that ends in between
    // would look like a change that nothing holds.
    let fresh = match &record {
        Some(record) => look(cluster, record).await?.workload().cloned(),
        None => target.read_workload(cluster).await?,
    };
    Ok(Surveyed::new(workload, fresh.unwrap_or(object), record))
}

/// The objects around a record, read live.
pub async fn look(cluster: &Cluster, record: &Record) -> Result<Seen, Failure> {
    let objects = cluster.gather(&record.namespace, |so_far| engine::needs(record, so_far));
    Ok(Seen::new(record.clone(), objects.await?))
}

/// A note that cannot be read counts as none, so that nothing is skipped because of it.
fn note_on(workload: &Object) -> Option<WaveNote> {
    serde_json::from_str(workload.annotation(marks::WAVE)?).ok()
}

/// Replaces a workload's note with what `change` makes of it. One that is gone needs none.
pub async fn write_note(
    cluster: &Cluster,
    workload: &WorkloadRef,
    change: impl Fn(Option<WaveNote>) -> Option<WaveNote>,
) -> Result<(), Failure> {
    let target = Target::Workload(workload.clone());
    for _ in 0..MAX_ATTEMPTS {
        let Some(object) = target.read_workload(cluster).await? else {
            return Ok(());
        };
        let note = change(note_on(&object)).map(|it| json!(it).to_string());
        let Some(write) = Write::field(&object, &["metadata", "annotations", marks::WAVE], note)
        else {
            return Ok(());
        };
        match cluster.write(&cluster.namespace, &write).await {
            Err(error) if error.fault == Fault::Conflict => {}
            written => return Ok(written.map(drop)?),
        }
    }
    Err(Failure::error(format!("{workload} keeps changing")))
}

impl Surveyed {
    fn new(workload: WorkloadRef, object: Object, record: Option<Record>) -> Self {
        Self {
            note: note_on(&object),
            workload,
            object,
            record,
        }
    }

    pub fn is_stalled(&self) -> bool {
        let release = self.record.as_ref().and_then(|it| it.status.advancing());
        release.is_some_and(|it| it.stall.is_some())
    }

    /// A workload that is parked behind its primary is not.
    pub fn is_scaled_to_zero(&self) -> bool {
        let is_parked = self.record.iter().any(|it| it.style() == Style::Primary);
        self.object.size() == 0 && !is_parked
    }

    pub fn note_of(&self, run: &str) -> Option<&WaveNote> {
        self.note.as_ref().filter(|it| it.wave.run == run)
    }

    pub fn fate(&self, note: &WaveNote) -> Fate {
        let status = self.record.as_ref().map(|it| &it.status);
        let last = self.object.last_release().unwrap_or_default();
        fate(note, self.object.revision(), status, &last)
    }

    /// The note of this run, with what has become of its change.
    pub fn change_of(&self, run: &str) -> Option<(&WaveNote, Fate)> {
        self.note_of(run).map(|note| (note, self.fate(note)))
    }

    /// How long the template that it has is known to have had all traffic, in any run.
    pub fn baked(&self) -> Span {
        let Some(note) = &self.note else {
            return Span::default();
        };
        match self.fate(note) {
            Fate::Released(baked) if !note.shares_traffic => baked.max(note.baked),
            Fate::Released(_) => note.baked,
            Fate::Unchanged if *self.object.revision() == note.revision => note.baked,
            _ => Span::default(),
        }
    }
}

/// `live` is the revision of the workload's template, `status` that of its Rollout if it has one, and
/// `last` what an earlier Rollout left on the workload.
fn fate(note: &WaveNote, live: &Revision, status: Option<&Status>, last: &Value) -> Fate {
    let (from, revision) = (&note.from, &note.revision);
    if from == revision {
        return Fate::Unchanged;
    }
    let none = Status::default();
    let status = status.unwrap_or(&none);
    let ending = ending_of(revision, status, last);
    let why = match &ending {
        Some((Outcome::RolledBack | Outcome::Cancelled, message, _)) => message.clone(),
        _ => "it was taken back".to_owned(),
    };
    if let Some(release) = status
        .release
        .as_ref()
        .filter(|it| it.revision == *revision)
    {
        return match &release.ending {
            Some(ending) if matches!(ending.outcome, Outcome::RolledBack | Outcome::Cancelled) => {
                Fate::GoingBack(ending.cause.message.clone())
            }
            Some(_) => Fate::Superseded(live.clone()),
            None if status.requests.rollback.is_some() => Fate::GoingBack(why),
            None => Fate::InFlight,
        };
    }
    if status.rejected.contains(revision) && status.release.is_none() && !status.is_going_back() {
        return Fate::RolledBack(why);
    }
    // Once its Rollout is gone, nothing counts the config of a primary toward the revision.
    let is_as_left = status.stable_revision.is_none() && last["template"] == live.0;
    let live = match &ending {
        Some((Outcome::Completed, ..)) if is_as_left => revision,
        Some((Outcome::RolledBack, ..)) if is_as_left => from,
        _ => live,
    };
    let is_stable = status.stable_revision.as_ref().is_none_or(|it| it == live);
    if live == revision && is_stable {
        let completed = ending.filter(|(outcome, ..)| *outcome == Outcome::Completed);
        Fate::Released(completed.map(|(.., baked)| baked).unwrap_or_default())
    } else if live == revision {
        Fate::InFlight
    } else if live == from && is_stable && status.release.is_none() {
        Fate::RolledBack(why)
    } else if live == from {
        Fate::GoingBack(why)
    } else {
        Fate::Superseded(live.clone())
    }
}

/// How the last release of `revision` ended: its outcome, its message, and how long it had baked.
fn ending_of(
    revision: &Revision,
    status: &Status,
    last: &Value,
) -> Option<(Outcome, String, Span)> {
    if let Some(past) = status.history.iter().rfind(|it| it.revision == *revision) {
        return Some((past.outcome, past.message.clone(), past.baked));
    }
    if last["revision"] != revision.0 {
        return None;
    }
    let outcome = serde_json::from_value(last["outcome"].clone()).ok()?;
    let baked = text(&last["baked"]).parse().unwrap_or_default();
    Some((outcome, text(&last["message"]).to_owned(), baked))
}

#[cfg(test)]
mod tests {
    use super::{Fate::*, *};

    #[test]
    fn the_fate_of_a_change_shows_with_a_rollout_and_without() {
        let note = json!({"from": "v1", "revision": "v2"});
        let note: WaveNote = serde_json::from_value(note).unwrap();
        let left = |outcome, template| json!({"revision": "v2", "template": template, "outcome": outcome, "message": "crashed", "baked": "9s"});
        let held = |stable| json!({"stableRevision": stable});
        let cause = json!({"reason": "PodsFailing", "message": "crashed"});
        let ending = json!({"outcome": "RolledBack", "cause": cause, "templateRestored": false});
        let in_flight = |ending| json!({"stableRevision": "v1", "release": {"revision": "v2", "ending": ending}});
        let (crashed, taken) = (|| "crashed".to_owned(), || "it was taken back".to_owned());
        let (none, baked) = (Value::Null, Released(Span::seconds(9)));
        for (live, status, last, expected) in [
            ("v2", held("v1"), none.clone(), InFlight),
            // The note of an earlier attempt says nothing about this one.
            ("v2", held("v1"), left("RolledBack", "v1"), InFlight),
            ("v2", in_flight(&none), none.clone(), InFlight),
            ("v2", in_flight(&ending), none.clone(), GoingBack(crashed())),
            (
                "v1",
                none.clone(),
                left("RolledBack", "v1"),
                RolledBack(crashed()),
            ),
            ("v2", none.clone(), left("Completed", "v2"), baked.clone()),
            // A primary's revision, which counted its config.
            ("t2", none.clone(), left("Completed", "t2"), baked),
            (
                "v2",
                none.clone(),
                left("Bypassed", "v2"),
                Released(Span::default()),
            ),
            ("v2", none.clone(), none.clone(), Released(Span::default())),
            (
                "v1",
                held("v2"),
                left("Completed", "v2"),
                GoingBack(taken()),
            ),
            (
                "v1",
                none.clone(),
                left("Completed", "v2"),
                RolledBack(taken()),
            ),
            (
                "v3",
                none.clone(),
                left("Completed", "v2"),
                Superseded(Revision("v3".into())),
            ),
        ] {
            let case = format!("{live} {status} {last}");
            let status: Option<Status> = serde_json::from_value(status).unwrap();
            let found = fate(&note, &Revision(live.into()), status.as_ref(), &last);
            assert_eq!(found, expected, "{case}");
        }
    }
}

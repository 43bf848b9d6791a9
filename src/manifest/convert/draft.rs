//! A Rollout in the making, and what is the same for every peer.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{
    Conversion, Peer,
    field::{Field, Flaw},
    order::Stage,
    text::{slug, with_svc},
};
use crate::{
    api::{
        API_VERSION, Amount, Check, KIND, Notification, POD_HEALTH, Pause, Spec, Step, Traffic,
        WorkloadRef,
    },
    manifest::{labels::check_namespace, node::Node, rollout},
    model::{
        json::{put, remove, set},
        template::LAST_APPLIED,
    },
    text::clean,
};

/// Leaves room for a number.
const LONGEST_CHECK: usize = 40;

/// Metadata that only means something to the API server, or to the stored object.
const SERVERS: [&str; 11] = [
    "creationTimestamp",
    "deletionGracePeriodSeconds",
    "deletionTimestamp",
    "finalizers",
    "generateName",
    "generation",
    "managedFields",
    "ownerReferences",
    "resourceVersion",
    "selfLink",
    "uid",
];

pub struct Draft<'a> {
    root: Field<'a>,
    pub name: String,
    pub namespace: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub spec: Spec,
    pub steps: Vec<Step>,
    /// Indices of the steps in which something was lost.
    pub gates: Vec<usize>,
    /// What kept traffic from the first batch was lost, so a single pod goes before it.
    pub unshielded: bool,
    pub objects: Vec<Value>,
    pub order: Vec<Stage>,
    notes: Vec<String>,
}

pub fn workload_ref(field: &Field) -> Result<WorkloadRef, Flaw> {
    Ok(WorkloadRef {
        name: field.get("name").name()?,
        kind: field
            .get("kind")
            .text()
            .ok_or_else(|| field.get("kind").flaw("is missing"))?,
        api_version: field.get("apiVersion").text().filter(|it| it != "apps/v1"),
    })
}

/// The version of a document, which must be one of these: another may give a field another meaning.
pub fn version(root: &Field, known: &[&'static str]) -> Result<&'static str, Flaw> {
    let field = root.get("apiVersion");
    let text = field.text().unwrap_or_default();
    let found = known.iter().copied().find(|it| {
        text.split_once('/')
            .is_some_and(|(_, version)| version == *it)
    });
    found.ok_or_else(|| field.flaw(format!("only {} can be converted", known.join(" and "))))
}

/// A check with our defaults, which has yet to be told what to ask.
pub fn blank_check(name: &str) -> Check {
    Check {
        name: name.to_owned(),
        when: Default::default(),
        from_step: 1,
        interval: crate::api::Span::seconds(30),
        failure_threshold: None,
        on_failure: None,
        on_no_data: Default::default(),
        prometheus: None,
        webhook: None,
        job: None,
    }
}

impl<'a> Draft<'a> {
    /// Annotations are left to the caller.
    pub fn new(root: &Field<'a>, workload: WorkloadRef) -> Result<Self, Flaw> {
        let metadata = root.get("metadata");
        metadata.ignore(&SERVERS);
        let namespace = metadata.get("namespace").optional_name()?;
        namespace
            .as_deref()
            .map_or(Ok(()), check_namespace)
            .map_err(|it| metadata.get("namespace").flaw(it))?;
        Ok(Self {
            root: root.clone(),
            name: metadata.get("name").name()?,
            namespace,
            labels: metadata.get("labels").read().unwrap_or_default(),
            spec: Spec::new(workload, Vec::new()),
            steps: Vec::new(),
            gates: Vec::new(),
            unshielded: false,
            objects: Vec::new(),
            order: Vec::new(),
            notes: Vec::new(),
        })
    }

    pub fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref()
    }

    pub fn has_router(&self) -> bool {
        self.spec.traffic.as_ref().is_some_and(Traffic::has_router)
    }

    pub fn note(&mut self, note: impl Into<String>) {
        let note = note.into();
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    /// A new object in the Rollout's namespace.
    pub fn object(&self, api_version: &str, kind: &str, name: &str, spec: Value) -> Value {
        let mut object = json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec});
        self.namespace
            .iter()
            .for_each(|it| set(&mut object, &["metadata", "namespace"], &**it));
        object
    }

    /// Puts out an object of the user's, changed.
    pub fn reissue(&mut self, mut object: Value) {
        for key in SERVERS {
            remove(&mut object, &["metadata", key]);
        }
        remove(&mut object, &["metadata", "annotations", LAST_APPLIED]);
        remove(&mut object, &["status"]);
        put(&mut object, &["metadata", "namespace"], self.namespace());
        self.objects.push(object);
    }

    /// The address as a driver must write it.
    pub fn url(&mut self, url: &str) -> String {
        let Some(inner) = with_svc(url, self.namespace().unwrap_or("$(namespace)")) else {
            return url.to_owned();
        };
        let host = inner.split(['/', '?', '#']).nth(2).unwrap_or_default();
        self.note(format!(
            "A short host name is taken for a Service, and written {host}."
        ));
        inner
    }

    /// A name like `wanted` that no check has yet.
    pub fn check_name(&self, wanted: &str) -> String {
        let base = slug(wanted, LONGEST_CHECK);
        let is_free = |name: &String| {
            name != POD_HEALTH && self.spec.checks.iter().all(|it| it.name != *name)
        };
        let numbered = (2..).map(|number| format!("{base}-{number}"));
        std::iter::once(base.clone())
            .chain(numbered)
            .find(is_free)
            .unwrap_or(base)
    }

    /// A check that `lint` would refuse is a loss, and not the end of the conversion.
    pub fn check(&mut self, source: &Field, check: Check) -> Result<(), Flaw> {
        // An analysis that several steps repeat is running already.
        let again = |it: &Check| Check {
            name: slug(&check.name, LONGEST_CHECK),
            from_step: it.from_step,
            ..check.clone()
        };
        if self
            .spec
            .checks
            .iter()
            .any(|it| it.from_step <= check.from_step && *it == again(it))
        {
            return Ok(());
        }
        self.spec.checks.push(Check {
            name: self.check_name(&check.name),
            ..check
        });
        self.objection(source, "spec.checks")
            .inspect_err(|_| drop(self.spec.checks.pop()))
    }

    pub fn notification(&mut self, source: &Field, notification: Notification) -> Result<(), Flaw> {
        self.spec.notifications.push(notification);
        self.objection(source, "spec.notifications")
            .inspect_err(|_| drop(self.spec.notifications.pop()))
    }

    fn objection(&self, source: &Field, list: &str) -> Result<(), Flaw> {
        // The steps may not all be there yet.
        let mut mistakes = self.spec.mistakes().into_iter();
        match mistakes.find(|it| it.field.starts_with(list) && !it.field.ends_with(".fromStep")) {
            Some(mistake) => Err(source.flaw(format!("would give a mistake in {mistake}"))),
            None => Ok(()),
        }
    }

    /// A person looks in place of what was lost: at the first step, at the last, and where it was.
    fn add_gates(&mut self) {
        let is_full_size = self.spec.style().is_full_size(&self.spec.workload_ref);
        let ends = [0, self.steps.len().saturating_sub(1)];
        for index in self.gates.iter().chain(&ends) {
            self.steps
                .get_mut(*index)
                .into_iter()
                .for_each(|it| it.pause = Pause::Manual);
        }
        if self.steps.is_empty() || (self.unshielded && !is_full_size) {
            self.spec
                .checks
                .iter_mut()
                .filter(|it| it.from_step > 1)
                .for_each(|it| it.from_step += 1);
            self.steps.insert(
                0,
                Step {
                    replicas: (!is_full_size).then_some(Amount::Count(1)),
                    ..Step::default()
                },
            );
        }
    }

    pub fn finish(mut self, peer: Peer) -> Result<Conversion, Vec<Flaw>> {
        self.root.audit();
        let losses = self.root.ledger.losses();
        if !losses.is_empty() {
            self.add_gates();
        }
        self.spec.steps = Some(std::mem::take(&mut self.steps));
        let mut manifest = self.object(API_VERSION, KIND, &self.name, without_defaults(&self.spec));
        if !self.labels.is_empty() {
            set(&mut manifest, &["metadata", "labels"], json!(self.labels));
        }
        // By the reader that `lint` uses, so that nothing comes out which it would refuse.
        let rollout = rollout::read(
            &Node::on_line(manifest.clone(), 1),
            clean(&self.root.origin()),
        );
        let rollout = rollout.map_err(|problems| {
            let flaws = problems.iter().map(|it| {
                self.root.flaw(format!(
                    "would give a Rollout with a mistake in {}: {}",
                    it.field, it.what
                ))
            });
            flaws.chain(losses.iter().cloned()).collect::<Vec<_>>()
        })?;
        self.hand_over(&manifest);
        self.objects.push(manifest);
        Ok(Conversion {
            peer,
            rollout,
            objects: self.objects,
            losses,
            notes: self.notes,
            order: self.order,
        })
    }
}

/// People go on to edit the output, so it states only what matters, and every gate.
fn without_defaults(spec: &Spec) -> Value {
    let mut value = json!(spec);
    let of_check = [
        "fromStep",
        "interval",
        "onNoData",
        "prometheus/timeout",
        "webhook/timeout",
        "job/timeout",
    ];
    let of_checks =
        (0..spec.checks.len()).flat_map(|index| of_check.map(|it| format!("/checks/{index}/{it}")));
    let of_spec = [
        "/maxUnready",
        "/progressDeadline",
        "/keepStable",
        "/paused",
        "/disabled",
        "/traffic/settle",
    ];
    for pointer in of_checks.chain(of_spec.map(str::to_owned)) {
        let (mut shorter, (parent, key)) =
            (value.clone(), pointer.rsplit_once('/').unwrap_or_default());
        shorter
            .pointer_mut(parent)
            .and_then(|it| remove(it, &[key]));
        if serde_json::from_value::<Spec>(shorter.clone()).is_ok_and(|it| it == *spec) {
            value = shorter;
        }
    }
    value
}

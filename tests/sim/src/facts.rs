//! What the model assumes of Kubernetes, as scripts that also run on a real control plane.

use std::{collections::BTreeMap, rc::Rc};

use futures_executor::LocalPool;
use serde_json::{Value, json};

use crate::{
    clock::Clock,
    model::{Kind, Object, Pod, json::*},
    schedule::Router,
    schedule::{Setting, Traffic},
    world::{self, World, image},
};

pub trait Plane {
    fn create(&mut self, object: &Value);
    /// A merge patch. False if a precondition fails.
    fn patch(&mut self, kind: &str, name: &str, patch: &Value) -> bool;
    fn delete(&mut self, kind: &str, name: &str);
    fn list(&mut self, kind: &str) -> Vec<Value>;
    /// Lets the controllers finish. Here the model and the real thing must give the same [`summary`].
    fn rest(&mut self);
}

pub type Fact = fn(&mut dyn Plane);

pub const FACTS: [(&str, Fact); 13] = [
    (
        "a paused Deployment starts nothing, and scales the old ReplicaSet",
        |plane| {
            held(plane, "app:v2");
            change(plane, json!({"replicas": 6}));
        },
    ),
    ("a resumed one rolls out", |plane| {
        held(plane, "app:v2");
        change(plane, json!({"paused": false}));
    }),
    (
        "a rollout that cannot get ready stops at its limits, and scaling its ReplicaSet to 0 undoes it",
        |plane| {
            held(plane, "app:v2-neverready");
            change(plane, json!({"paused": false}));
            change(plane, json!({"paused": true}));
            let intruder = plane
                .list("ReplicaSet")
                .into_iter()
                .find(|it| it.to_string().contains("neverready"))
                .unwrap_or_default();
            plane.patch(
                "ReplicaSet",
                text(&intruder["metadata"]["name"]),
                &json!({"spec": {"replicas": 0}}),
            );
            plane.rest();
        },
    ),
    (
        "a ReplicaSet with labels of its own is not adopted, and a hand-over retires the old one",
        |plane| {
            beside(plane);
            hand_over(plane);
        },
    ),
    (
        "with a third template, a hand-over shrinks only the old ReplicaSet",
        |plane| {
            beside(plane);
            change(plane, template("app:v3"));
            hand_over(plane);
        },
    ),
    (
        "scaled to zero and back, it revives the newest ReplicaSet",
        |plane| {
            held(plane, "app:v2");
            change(plane, json!({"replicas": 0}));
            change(plane, json!({"replicas": 2}));
        },
    ),
    ("a Service follows its selector", |plane| {
        beside(plane);
        plane.patch(
            "Service",
            "web",
            &json!({"spec": {"selector": {"pod-template-hash": "ours"}}}),
        );
        plane.rest();
    }),
    ("what has two owners outlives one", |plane| {
        beside(plane);
        plane.delete("Deployment", "web");
        plane.rest();
    }),
    (
        "a stamp makes an earlier write conflict, and is no new generation",
        |plane| {
            held(plane, "app:v2");
            let read = plane.list("Deployment").remove(0);
            plane.patch(
                "Deployment",
                "web",
                &json!({"metadata": {"labels": {"stamp": "1"}}}),
            );
            let late = json!({"metadata": {"resourceVersion": read["metadata"]["resourceVersion"]}, "spec": {"replicas": 1}});
            assert!(!plane.patch("Deployment", "web", &late));
            assert_eq!(
                plane.list("Deployment")[0]["metadata"]["generation"],
                read["metadata"]["generation"]
            );
            plane.rest();
        },
    ),
    (
        "a paused Deployment keeps two ReplicaSets at its ceiling by correcting the larger",
        |plane| {
            beside(plane);
            let ours = |plane: &mut dyn Plane, spec: Value| {
                plane.patch("ReplicaSet", "ours", &json!({"spec": spec}));
                plane.rest();
            };
            ours(
                plane,
                json!({"replicas": 1, "template": {"metadata": {"labels": {"release": "ours"}}}}),
            );
            hand_over(plane);
            ours(plane, json!({"replicas": 2}));
            let old = named(plane, "ReplicaSet", "app:v1");
            plane.patch("ReplicaSet", &old, &json!({"spec": {"replicas": 1}}));
            plane.rest();
            ours(plane, json!({"replicas": 0}));
        },
    ),
    (
        "a partition lets only the pods above it through, and a lost pod below it comes back old",
        |plane| {
            held_by(plane, Kind::STATEFUL_SET, partition(i32::MAX));
            for held_at in [2, i32::MAX] {
                plane.patch(
                    "StatefulSet",
                    "web",
                    &json!({"spec": {"updateStrategy": partition(held_at)}}),
                );
                plane.rest();
            }
            plane.delete("Pod", "web-2");
            plane.rest();
        },
    ),
    (
        "a StatefulSet that is scaled to zero and back has the new template, whatever its partition",
        |plane| {
            held_by(plane, Kind::STATEFUL_SET, partition(i32::MAX));
            for replicas in [0, 2] {
                plane.patch(
                    "StatefulSet",
                    "web",
                    &json!({"spec": {"replicas": replicas}}),
                );
                plane.rest();
            }
        },
    ),
    (
        "OnDelete replaces nothing, and a lost pod comes back new",
        |plane| {
            held_by(plane, Kind::DAEMON_SET, json!({"type": "OnDelete"}));
            let pod = named(plane, "Pod", "app:v1");
            plane.delete("Pod", &pod);
            plane.rest();
        },
    ),
];

fn named(plane: &mut dyn Plane, name_of_kind: &str, wanted: &str) -> String {
    let mut objects = plane
        .list(name_of_kind)
        .into_iter()
        .map(|it| Object::new(kind(name_of_kind), it));
    objects
        .find(|it| image(it) == wanted)
        .map(|it| it.name().to_owned())
        .unwrap_or_default()
}

fn partition(partition: i32) -> Value {
    json!({"rollingUpdate": {"partition": partition}})
}

fn held_by(plane: &mut dyn Plane, kind: Kind, strategy: Value) {
    plane.create(&world::manifests("web", kind, 3, Router::Http)[0].1);
    plane.rest();
    let mut spec = template("app:v2");
    spec["updateStrategy"] = strategy;
    plane.patch(kind.name, "web", &json!({"spec": spec}));
    plane.rest();
}

fn template(image: &str) -> Value {
    json!({"template": {"spec": {"containers": world::containers(image)}}})
}

fn change(plane: &mut dyn Plane, spec: Value) {
    plane.patch("Deployment", "web", &json!({"spec": spec}));
    plane.rest();
}

fn held(plane: &mut dyn Plane, image: &str) {
    world::manifests("web", Kind::DEPLOYMENT, 4, Router::Http)
        .iter()
        .for_each(|(_, manifest)| plane.create(manifest));
    plane.rest();
    change(plane, json!({"paused": true}));
    change(plane, template(image));
}

/// A full-size ReplicaSet of the new template, owned by the Deployment and the route.
fn beside(plane: &mut dyn Plane) {
    held(plane, "app:v2");
    let [deployment, route] = [Kind::DEPLOYMENT, Kind::HTTP_ROUTE]
        .map(|kind| Object::new(kind, plane.list(kind.name).remove(0)));
    let (mut template, labels) = (
        deployment.template().clone(),
        json!({"app": "web", "pod-template-hash": "ours"}),
    );
    template["metadata"]["labels"] = labels.clone();
    let metadata = json!({"name": "ours", "labels": {"made-by": "us"}, "ownerReferences": [deployment.as_owner(), route.as_owner()]});
    let spec = json!({"replicas": 4, "selector": {"matchLabels": labels}, "template": template});
    plane.create(
        &json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": metadata, "spec": spec}),
    );
    plane.rest();
}

fn hand_over(plane: &mut dyn Plane) {
    let mut owner = Object::new(Kind::DEPLOYMENT, plane.list("Deployment").remove(0)).as_owner();
    owner["controller"] = json!(true);
    let annotations = json!({"deployment.kubernetes.io/desired-replicas": "4", "deployment.kubernetes.io/max-replicas": "5"});
    let metadata = json!({"labels": {"app": "web", "pod-template-hash": "ours"}, "annotations": annotations, "ownerReferences": [owner]});
    plane.patch("ReplicaSet", "ours", &json!({"metadata": metadata}));
    plane.rest();
}

/// By image: each ReplicaSet's size and whether it is controlled, its ready pods, and the Service's endpoints.
pub fn summary(plane: &mut dyn Plane) -> Value {
    let mut list = |kind: Kind| {
        plane
            .list(kind.name)
            .into_iter()
            .map(|it| Object::new(kind, it))
            .collect::<Vec<_>>()
    };
    let (sets, pods, slices, deployments) = (
        list(Kind::REPLICA_SET),
        list(Kind::POD),
        list(Kind::ENDPOINT_SLICE),
        list(Kind::DEPLOYMENT),
    );
    let endpoints: Vec<&Value> = slices
        .iter()
        .flat_map(|it| items(&it["endpoints"]))
        .filter(|it| it["conditions"]["ready"] == true)
        .collect();
    let describe = |set: &Object| {
        let ready = || {
            pods.iter()
                .filter(|pod| image(pod) == image(set) && Pod::new(pod).is_ready())
        };
        let selected = ready()
            .filter(|pod| {
                endpoints
                    .iter()
                    .any(|it| it["targetRef"]["uid"] == pod.uid())
            })
            .count();
        let counts = [
            set.replicas(),
            count(&set["status"]["availableReplicas"]),
            ready().count() as u32,
            selected as u32,
        ];
        (
            image(set).to_owned(),
            json!([counts, set.controller().is_some()]),
        )
    };
    // The number of nodes differs, so a DaemonSet's old pods are not counted.
    let new = pods
        .iter()
        .filter(|pod| image(pod) != "app:v1" && Pod::new(pod).is_ready())
        .count();
    let whole = |it: &Object| {
        let ready = pods.iter().filter(|pod| Pod::new(pod).is_ready()).count() as u32;
        let tally = it.pod_counts();
        json!([
            it.is_observed() && [tally.all, tally.ready, ready] == [it.size(); 3],
            pods.is_empty(),
            new
        ])
    };
    let replacing: Vec<Value> = [Kind::STATEFUL_SET, Kind::DAEMON_SET]
        .into_iter()
        .flat_map(list)
        .map(|it| whole(&it))
        .collect();
    json!({"replacing": replacing, "sets": sets.iter().map(describe).collect::<BTreeMap<_, _>>(), "observed": deployments.iter().all(Object::is_observed)})
}

struct Model {
    pool: LocalPool,
    world: Rc<World>,
    summaries: Vec<Value>,
}

fn kind(name: &str) -> Kind {
    crate::schedule::WATCHED
        .into_iter()
        .chain([Kind::STATEFUL_SET, Kind::DAEMON_SET])
        .find(|kind| kind.name == name)
        .expect("a kind of the model")
}

impl Plane for Model {
    fn create(&mut self, object: &Value) {
        self.world
            .store
            .borrow_mut()
            .create(kind(text(&object["kind"])), object.clone());
    }

    fn patch(&mut self, name_of_kind: &str, name: &str, patch: &Value) -> bool {
        let change = crate::model::Change::Patch(patch.clone());
        self.world
            .store
            .borrow_mut()
            .write(&crate::model::Write {
                kind: kind(name_of_kind),
                name: name.to_owned(),
                namespace: None,
                change,
                event: None,
                despite_status: None,
                stops: None,
            })
            .is_ok()
    }

    fn delete(&mut self, name_of_kind: &str, name: &str) {
        self.world
            .store
            .borrow_mut()
            .delete(kind(name_of_kind), name);
    }

    fn list(&mut self, name_of_kind: &str) -> Vec<Value> {
        self.world
            .store
            .borrow()
            .all(kind(name_of_kind))
            .map(|it| Value::clone(it))
            .collect()
    }

    fn rest(&mut self) {
        self.world.clock.run(&mut self.pool, |_| true);
        let summary = summary(self);
        self.summaries.push(summary);
    }
}

/// The model's summary at each rest.
pub fn predict(fact: Fact) -> Vec<Value> {
    let pool = LocalPool::new();
    let world = World::start(
        Clock::new(&pool),
        Setting::plain(Traffic::Marker).lags,
        Router::Http,
    );
    world::set_nodes(&mut world.store.borrow_mut(), 3);
    let mut model = Model {
        pool,
        world,
        summaries: Vec::new(),
    };
    fact(&mut model);
    model.summaries
}

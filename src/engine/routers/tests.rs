//! Properties that every router must have, on generated routes. A failure names its seed.

mod generate;
mod oracle;

use fastrand::Rng;
use serde_json::{Value, json};

use super::*;
use crate::{
    api::{Release, Spec, WorkloadRef},
    model::{Change, json::*, marks},
};
use generate::Flavour;

const SEEDS: u64 = 100;

/// One generated router, and what stands in for the API server.
struct Bench {
    flavour: Flavour,
    record: Record,
    traffic: Traffic,
    objects: Vec<Object>,
}

impl Bench {
    fn new(flavour: Flavour, rng: &mut Rng) -> Self {
        let (traffic, objects) = generate::router(flavour, rng);
        let mut record = Record::new(
            "shop",
            "web",
            Spec::new(WorkloadRef::deployment("web"), Vec::new()),
        );
        record.status.release = Some(Box::new(Release {
            hash: "abc".to_owned(),
            ..Release::default()
        }));
        Self {
            flavour,
            record,
            traffic,
            objects,
        }
    }

    fn see<T>(&self, look: impl FnOnce(RouterContext, &dyn Router) -> T) -> T {
        let snapshot = Snapshot::new(self.objects.clone());
        let context = RouterContext {
            record: &self.record,
            traffic: &self.traffic,
            snapshot: &snapshot,
            owns_canary: true,
        };
        look(context, &*routers(context)[0])
    }

    /// The last object is the user's route, or the copy of their Ingress.
    fn route(&self) -> Value {
        Value::clone(self.objects.last().unwrap())
    }

    fn store(&mut self, write: Write) {
        let at = self
            .objects
            .iter()
            .position(|it| it.kind() == write.kind && it.name() == write.name);
        match write.change {
            Change::Create(object) => self.objects.push(Object::new(write.kind, object)),
            Change::Patch(patch) => {
                let mut object = Value::clone(&self.objects[at.unwrap()]);
                json_patch::merge(&mut object, &patch);
                if object["metadata"]["annotations"] == json!({}) {
                    remove(&mut object, &["metadata", "annotations"]);
                }
                self.objects[at.unwrap()] = Object::new(write.kind, object);
            }
            _ => drop(self.objects.remove(at.unwrap())),
        }
    }

    fn subsets(&mut self, pinned: bool) {
        let side = pinned.then_some(crate::api::Side::Stable);
        for define in [pinned, !pinned] {
            let writes = self.see(|context, _| {
                let subsets = istio::Subsets::new(context)?;
                Some(if define {
                    subsets.define(side).into_iter().collect()
                } else if pinned {
                    subsets.pin()
                } else {
                    subsets.unpin()
                })
            });
            writes.into_iter().flatten().for_each(|it| self.store(it));
        }
    }

    /// Renders until nothing is left to do, which takes one write, and one more for a create.
    fn give(&mut self, split: &Split) {
        for attempt in 0.. {
            let Some(write) = self.see(|_, router| router.render(split)) else {
                break;
            };
            assert!(
                attempt <= usize::from(self.flavour == Flavour::Ingress),
                "rendered again: {write:?}"
            );
            self.store(write);
        }
    }

    /// A split that this router takes.
    fn split(&self, rng: &mut Rng) -> Split {
        let fits = |split: &Split| self.see(|_, router| router.objection(split).is_none());
        let tries = std::iter::repeat_with(|| generate::split(rng)).take(20);
        tries.into_iter().find(fits).unwrap_or(Split::NONE)
    }

    fn all(&self) -> Vec<Value> {
        self.objects.iter().map(|it| Value::clone(it)).collect()
    }
}

fn for_each_router(flavours: &[Flavour], property: impl Fn(&mut Bench, &mut Rng)) {
    for (flavour, seed) in flavours
        .iter()
        .flat_map(|it| (0..SEEDS).map(move |seed| (*it, seed)))
    {
        let mut rng = Rng::with_seed(seed);
        let mut bench = Bench::new(flavour, &mut rng);
        let original = json!(bench.all());
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            property(&mut bench, &mut rng)
        }));
        assert!(
            outcome.is_ok(),
            "{flavour:?}, seed {seed}:\n{original}\nbecame\n{}",
            json!(bench.all())
        );
    }
}

#[test]
fn any_series_of_splits_reads_back_and_is_restored_exactly() {
    for_each_router(&Flavour::ALL, |bench, rng| {
        let original = bench.all();
        bench.subsets(true);
        for _ in 0..3 {
            let split = bench.split(rng);
            bench.give(&split);
            let (shares, selected) = bench.see(|_, it| {
                (
                    it.shares(),
                    split.matches_or_mirrors() && it.carries_selection(&split),
                )
            });
            assert!(shares.iter().any(|it| it.role == Role::Weight));
            assert_eq!(
                shares.iter().any(|it| it.role != Role::Weight),
                selected,
                "{split:?}"
            );
            for share in shares {
                let wanted = match share.role {
                    Role::Weight => Some(split.weight),
                    Role::Match => Some(Percent::ALL),
                    Role::Mirror => split.mirror,
                };
                assert_eq!(Some(share.weight), wanted, "{share:?} of {split:?}");
            }
        }
        bench.give(&Split::NONE);
        bench.subsets(false);
        assert_eq!(bench.all(), original);
    });
}

#[test]
fn every_request_keeps_its_rule_and_other_backends_keep_their_share() {
    let selected = std::cell::Cell::new(0);
    for_each_router(
        &[
            Flavour::Http,
            Flavour::Grpc,
            Flavour::Istio,
            Flavour::Subsets,
        ],
        |bench, rng| {
            let (original, split) = (bench.route(), bench.split(rng));
            bench.subsets(true);
            bench.give(&split);
            let route = bench.route();
            for request in std::iter::repeat_with(|| generate::request(bench.flavour, rng)).take(40)
            {
                let [before, after] =
                    [&original, &route].map(|it| oracle::serve(bench.flavour, it, &request));
                let picked = split
                    .selection()
                    .iter()
                    .any(|it| oracle::selects(it, &request));
                let wanted = before.map(|it| it.under(&split, picked));
                selected.set(
                    selected.get()
                        + usize::from(picked && wanted.as_ref().is_some_and(|it| it.canary > 0)),
                );
                assert_eq!(after, wanted, "{request:?} under {split:?}");
            }
        },
    );
    assert!(
        selected.get() > 300,
        "only {} requests were picked out",
        selected.get()
    );
}

#[test]
fn an_ingress_copy_has_our_paths_alone_and_the_original_is_never_written() {
    for_each_router(&[Flavour::Ingress], |bench, rng| {
        let (original, split) = (
            bench.objects[0].clone(),
            Split {
                weight: Percent::share(1, 3),
                ..bench.split(rng)
            },
        );
        bench.give(&split);
        let leading = |object: &Object, service: &str| -> Vec<_> {
            let paths = ingress::paths(object).filter(|(_, it)| it["service"]["name"] == service);
            paths
                .map(|(path, it)| (path, it["service"]["port"].clone()))
                .collect()
        };
        let copy = &bench.objects[1];
        assert_eq!(leading(copy, "web-canary"), leading(&original, "web"));
        assert_eq!(
            ingress::paths(copy).count(),
            leading(&original, "web").len()
        );
        assert_eq!(*bench.objects[0], *original);
    });
}

#[test]
fn a_custom_patch_changes_only_what_it_names() {
    for_each_router(&[Flavour::Custom], |bench, rng| {
        let (mut wanted, split) = (
            bench.route(),
            Split::of(Percent::share(rng.u64(1..=100), 100)),
        );
        bench.give(&Split::of(Percent::share(1, 2)));
        bench.give(&split);
        let services = wanted["spec"]["weighted"]["services"]
            .as_array_mut()
            .unwrap();
        services[0]["weight"] = json!(100 - split.weight.get());
        services.push(json!({"name": "web-canary", "port": 80, "weight": split.weight.get()}));
        let route = bench.route();
        assert_eq!(route["spec"], wanted["spec"]);
        assert_eq!(
            route["metadata"]["annotations"]["note"],
            split.weight.get().to_string()
        );
    });
}

#[test]
fn an_edit_made_meanwhile_survives() {
    for_each_router(&Flavour::ALL, |bench, rng| {
        let mut wanted = bench.all();
        let at = wanted.len() - 1;
        bench.subsets(true);
        let split = bench.split(rng);
        bench.give(&split);
        let (seed, mut live) = (rng.u64(..), Value::clone(&bench.objects[at]));
        for route in [&mut live, &mut wanted[at]] {
            generate::edit(bench.flavour, route, &mut Rng::with_seed(seed));
        }
        bench.objects[at] = Object::new(bench.objects[at].kind(), live);
        if rng.bool() {
            let split = bench.split(rng);
            bench.give(&split);
        }
        bench.give(&Split::NONE);
        bench.subsets(false);
        assert_eq!(bench.all(), wanted);
    });
}

#[test]
fn a_route_that_was_applied_again_is_left_as_applied() {
    for_each_router(
        &[
            Flavour::Http,
            Flavour::Grpc,
            Flavour::Istio,
            Flavour::Custom,
        ],
        |bench, rng| {
            let (mut wanted, split) = (bench.route(), bench.split(rng));
            bench.give(&split);
            generate::edit(bench.flavour, &mut wanted, rng);
            let mut live = wanted.clone();
            let path = ["metadata", "annotations", marks::ORIGINAL];
            put(&mut live, &path, remove(&mut bench.route(), &path));
            bench.objects = vec![Object::new(bench.objects[0].kind(), live)];
            assert!(!bench.see(|_, it| it.feeds_canary()));
            bench.give(&Split::NONE);
            assert_eq!(bench.route(), wanted);
        },
    );
}

#[test]
fn with_the_note_gone_nothing_is_left_for_the_canary() {
    for_each_router(
        &[Flavour::Http, Flavour::Grpc, Flavour::Istio],
        |bench, rng| {
            let split = bench.split(rng);
            bench.give(&split);
            let mut live = bench.route();
            remove(&mut live, &["metadata", "annotations"]);
            bench.objects = vec![Object::new(bench.objects[0].kind(), live)];
            bench.give(&Split::NONE);
            assert!(!bench.see(|_, it| it.feeds_canary()));
        },
    );
}

#[test]
fn nothing_that_a_cluster_can_send_makes_a_router_panic() {
    for_each_router(&Flavour::ALL, |bench, rng| {
        let split = bench.split(rng);
        bench.subsets(true);
        bench.give(&split);
        for object in &mut bench.objects {
            let mut value = Value::clone(object);
            generate::mangle(&mut value["spec"], rng);
            *object = Object::new(object.kind(), value);
        }
        let restored = bench.see(|_, router| {
            drop((
                router.obstacle(),
                router.shares(),
                router.acceptance(),
                router.render(&split),
            ));
            router.render(&Split::NONE)
        });
        restored.into_iter().for_each(|it| bench.store(it));
        assert!(!bench.see(|_, it| it.is_noted()));
    });
}

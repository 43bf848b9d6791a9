//! A model of the cluster: only what the promises lean on. `facts` holds it against a real one.

mod deployments;
mod endpoints;
mod pods;
mod policy;
mod replacing;
pub mod routers;
mod store;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    rc::Rc,
    task::Poll,
    time::Duration,
};

pub use endpoints::{OTHER_PORT, PORT, has_port, service_ports};
pub use pods::{containers, image, never_gets_ready};
pub use replacing::{REVISION_HASH, set_nodes};
use routers::Router;
use serde_json::{Value, json};
pub use store::{ADDED_FIELD, NAMESPACE, Store, as_received};

use crate::{
    clock::{Clock, ms},
    model::{Kind, Object, json::items},
};

/// How far behind each part of the cluster runs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Lags {
    pub controllers: Duration,
    pub pod_watch: Duration,
    pub service_watch: Duration,
    /// From a write to the gateway's traffic. The route's status comes sooner.
    pub routes: Duration,
    pub endpoints: Duration,
    pub pod_start: Duration,
}

/// A kind as some watcher has it.
pub type Mirror = RefCell<Vec<Object>>;

pub struct World {
    pub clock: Rc<Clock>,
    pub store: RefCell<Store>,
    pub lags: Lags,
    /// How long a pod serves after it is told to stop.
    pub drain: Cell<Duration>,
    /// Whether a Deployment's status counts its pods. Only the Primary style reads that, and it is slow.
    pub tallies: Cell<bool>,
    pub router: Router,
    pub gateway_routes: Mirror,
    pub gateway_subsets: Mirror,
    pub gateway_endpoints: Mirror,
    /// Counts changes to the gateway's mirrors.
    pub gateway_version: Cell<u64>,
    seen_pods: Mirror,
    seen_services: Mirror,
    /// Pods that the kubelet has started, and those it is stopping.
    tended: RefCell<BTreeSet<(String, bool)>>,
    /// Pods whose image starts with this are not ready.
    crashing: Cell<Option<&'static str>>,
    watchers: Cell<usize>,
}

/// A workload, its Service and its route, all with this name.
pub fn manifests(name: &str, kind: Kind, replicas: u32, router: Router) -> Vec<(Kind, Value)> {
    let (labels, metadata) = (json!({"app": name}), json!({"name": name}));
    let template =
        json!({"metadata": {"labels": labels}, "spec": {"containers": containers("app:v1")}});
    let rolling = |limits| json!({"type": "RollingUpdate", "rollingUpdate": limits});
    let mut workload = match kind {
        Kind::STATEFUL_SET => {
            json!({"replicas": replicas, "serviceName": "peers", "updateStrategy": rolling(json!({"partition": 0}))})
        }
        Kind::DAEMON_SET => json!({"updateStrategy": rolling(json!({"maxUnavailable": 1}))}),
        _ => {
            json!({"replicas": replicas, "strategy": rolling(json!({"maxSurge": "25%", "maxUnavailable": "25%"}))})
        }
    };
    (workload["selector"], workload["template"]) = (json!({"matchLabels": labels}), template);
    let own = [
        (kind, workload),
        (
            Kind::SERVICE,
            json!({"selector": labels, "ports": service_ports(PORT)}),
        ),
    ];
    let manifest = |(kind, spec): (Kind, Value)| {
        (
            kind,
            json!({"apiVersion": kind.api_version, "kind": kind.name, "metadata": metadata, "spec": spec}),
        )
    };
    own.into_iter()
        .chain(router.specs(name))
        .map(manifest)
        .collect()
}

impl World {
    pub fn start(clock: Rc<Clock>, lags: Lags, router: Router) -> Rc<Self> {
        let world = Rc::new(Self {
            clock,
            store: RefCell::default(),
            lags,
            drain: Cell::default(),
            tallies: Cell::default(),
            router,
            gateway_routes: Mirror::default(),
            gateway_subsets: Mirror::default(),
            gateway_endpoints: Mirror::default(),
            gateway_version: Cell::default(),
            seen_pods: Mirror::default(),
            seen_services: Mirror::default(),
            tended: RefCell::default(),
            crashing: Cell::default(),
            watchers: Cell::default(),
        });
        world.control(&[Kind::DEPLOYMENT, Kind::REPLICA_SET], |world| {
            deployments::sync(&mut world.store.borrow_mut(), world.tallies.get())
        });
        world.control(
            &[Kind::STATEFUL_SET, Kind::DAEMON_SET, Kind::POD, Kind::NODE],
            |world| {
                replacing::sync_stateful_sets(&mut world.store.borrow_mut());
                replacing::sync_daemon_sets(
                    &mut world.store.borrow_mut(),
                    &world.seen_pods.borrow(),
                );
            },
        );
        world.control(&[Kind::REPLICA_SET], |world| {
            pods::sync_sets(&mut world.store.borrow_mut(), &world.seen_pods.borrow())
        });
        world.control(&pods::owners(router.kind()), |world| {
            pods::collect(&mut world.store.borrow_mut(), world.router.kind())
        });
        world.control(&[Kind::POD], Self::tend_pods);
        world.control(&[Kind::HTTP_ROUTE, Kind::GRPC_ROUTE], Self::accept_routes);
        world.mirror(Kind::POD, lags.pod_watch, |world, pods| {
            pods::sync_sets(&mut world.store.borrow_mut(), &pods);
            replacing::sync_daemon_sets(&mut world.store.borrow_mut(), &pods);
            world.seen_pods.replace(pods);
            world.sync_endpoints();
        });
        world.mirror(Kind::SERVICE, lags.service_watch, |world, services| {
            world.seen_services.replace(services);
            world.sync_endpoints();
        });
        // Istio sends subsets and routes to its proxies apart.
        world.mirror(Kind::DESTINATION_RULE, lags.endpoints, |world, rules| {
            world.reload(&world.gateway_subsets, rules)
        });
        world.mirror(router.kind(), lags.routes, |world, routes| {
            world.reload(&world.gateway_routes, routes)
        });
        world.mirror(Kind::ENDPOINT_SLICE, lags.endpoints, |world, slices| {
            world.reload(&world.gateway_endpoints, slices)
        });
        world
    }

    pub fn new_watcher(&self) -> usize {
        self.watchers.replace(self.watchers.get() + 1)
    }

    /// Waits until one of these kinds is past version `since`.
    pub async fn changed(&self, watcher: usize, kinds: &[Kind], since: u64) {
        std::future::poll_fn(|context| {
            let mut store = self.store.borrow_mut();
            if store.version(kinds) > since {
                return Poll::Ready(());
            }
            store.watch(kinds, watcher, context.waker());
            Poll::Pending
        })
        .await;
    }

    pub fn later(self: &Rc<Self>, delay: Duration, deed: impl FnOnce(&Rc<Self>) + 'static) {
        let world = self.clone();
        self.clock.spawn(async move {
            world.clock.sleep(delay).await;
            deed(&world);
        });
    }

    /// Calls `react` a while after each change to these kinds.
    fn on_change(
        self: &Rc<Self>,
        kinds: Vec<Kind>,
        lag: Duration,
        react: impl Fn(&Rc<Self>) + 'static,
    ) {
        let (world, watcher) = (self.clone(), self.new_watcher());
        self.clock.spawn(async move {
            let mut since = 0;
            loop {
                world.changed(watcher, &kinds, since).await;
                world.clock.sleep(lag).await;
                since = world.store.borrow().version(&kinds);
                react(&world);
            }
        });
    }

    fn control(self: &Rc<Self>, kinds: &[Kind], sync: fn(&Rc<Self>)) {
        self.on_change(kinds.to_vec(), self.lags.controllers.max(ms(1)), sync);
    }

    /// Hands each state of a kind to `receive`, in order and `lag` late.
    fn mirror(self: &Rc<Self>, kind: Kind, lag: Duration, receive: fn(&Self, Vec<Object>)) {
        self.on_change(vec![kind], Duration::ZERO, move |world| {
            let objects = world.store.borrow().list(kind);
            world.later(lag, move |world| receive(world, objects));
        });
    }

    fn sync_endpoints(&self) {
        endpoints::sync(
            &mut self.store.borrow_mut(),
            &self.seen_services.borrow(),
            &self.seen_pods.borrow(),
        );
    }

    fn reload(&self, mirror: &Mirror, objects: Vec<Object>) {
        mirror.replace(objects);
        self.gateway_version.set(self.gateway_version.get() + 1);
    }

    fn is_healthy(&self, pod: &Object) -> bool {
        let crashing = self.crashing.get();
        !never_gets_ready(pod) && !crashing.is_some_and(|it| image(pod).starts_with(it))
    }

    pub fn set_crashing(&self, images: Option<&'static str>) {
        self.crashing.set(images);
        let mut store = self.store.borrow_mut();
        for pod in store.list(Kind::POD) {
            if pod["status"]["phase"] == "Running" && !pod.is_terminating() {
                pods::set_ready(&mut store, pod.name(), self.is_healthy(&pod));
            }
        }
    }

    /// The kubelet.
    fn tend_pods(self: &Rc<Self>) {
        for pod in self.store.borrow().all(Kind::POD) {
            let (name, stopping) = (pod.name().to_owned(), pod.is_terminating());
            if !self
                .tended
                .borrow_mut()
                .insert((pod.uid().to_owned(), stopping))
            {
                continue;
            }
            let (uid, delay) = (
                pod.uid().to_owned(),
                if stopping
                    && !self
                        .seen_pods
                        .borrow()
                        .iter()
                        .any(|it| it.uid() == pod.uid())
                {
                    // No status counts this pod yet, and it may still become an endpoint, so P1 needs it to drain.
                    self.drain
                        .get()
                        .max(self.lags.pod_watch + self.lags.endpoints + self.lags.controllers)
                } else if stopping {
                    self.drain.get()
                } else {
                    self.lags.pod_start
                },
            );
            self.later(delay, move |world| {
                let mut store = world.store.borrow_mut();
                // A StatefulSet's next pod has the same name.
                match store.get(Kind::POD, &name).filter(|it| it.uid() == uid) {
                    Some(_) if stopping => store.remove(Kind::POD, &name),
                    Some(pod) => pods::set_ready(&mut store, &name, world.is_healthy(&pod)),
                    None => {}
                }
            });
        }
    }

    fn accept_routes(self: &Rc<Self>) {
        let mut store = self.store.borrow_mut();
        for route in store.list(self.router.kind()) {
            if route["status"]["parents"][0]["conditions"][0]["observedGeneration"]
                == route.generation()
            {
                continue;
            }
            let condition = |name| json!({"type": name, "status": "True", "observedGeneration": route.generation()});
            // One kind of route has a gateway that we know, and the other has not.
            let controller = match self.router {
                Router::Http => "projectcontour.io/gateway-controller",
                _ => "example.com/gateway",
            };
            let report = |parent| json!({"parentRef": parent, "controllerName": controller, "conditions": [condition("Accepted"), condition("ResolvedRefs")]});
            let parents: Value = items(&route["spec"]["parentRefs"])
                .iter()
                .map(report)
                .collect();
            store.patch(
                route.kind(),
                route.name(),
                &json!({"status": {"parents": parents}}),
            );
        }
    }
}

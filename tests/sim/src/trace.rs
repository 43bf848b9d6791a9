//! The readable account of a run: each write, event and excuse, and the cluster when it changes.

use std::{collections::BTreeMap, fmt::Write as _};

use serde_json::Value;

use crate::{
    cluster::Fault,
    model::{Change, Kind, Object, Pod, Write, json::*, marks, slice::SERVICE_NAME},
    run::Run,
    world::{as_received, has_port, image, routers::canary_weight},
};

#[derive(Default)]
pub struct Trace {
    pub text: String,
    /// As it was last described, for each Rollout.
    clusters: BTreeMap<usize, String>,
}

impl Run {
    /// Adds a line with the time in seconds and the next point, if the run is traced.
    pub fn note(&self, line: impl FnOnce() -> String) {
        if let Some(trace) = &self.shared.trace {
            let (now, point, line) = (self.now().as_secs_f64(), self.shared.points.get(), line());
            let line = line.replace(marks::PREFIX, "");
            let line = match self.schedule.setting.group {
                Some(_) => format!("{:<6} {line}", self.name()),
                None => line,
            };
            writeln!(trace.borrow_mut().text, "{now:8.3} #{point:<3} {line}").ok();
        }
    }

    pub fn note_cluster(&self) {
        let Some(trace) = &self.shared.trace else {
            return;
        };
        let cluster = self.describe_cluster();
        let before = trace
            .borrow_mut()
            .clusters
            .insert(self.index, cluster.clone());
        if before.as_ref() != Some(&cluster) {
            self.note(|| format!("    = {cluster}"));
        }
    }

    /// Such as `2 app:v1 ready; endpoints web 2; the gateway has 10%, web 2`.
    fn describe_cluster(&self) -> String {
        let store = self.world.store.borrow();
        let mut pods: BTreeMap<_, u32> = BTreeMap::new();
        for pod in store.all(Kind::POD) {
            let state = match (pod.is_terminating(), Pod::new(pod).is_ready()) {
                (true, _) => "stopping",
                (_, true) => "ready",
                _ => "starting",
            };
            *pods.entry((image(pod), state)).or_default() += 1;
        }
        let pods = pods
            .iter()
            .map(|((image, state), count)| format!("{count} {image} {state}"));
        let endpoints = |slices: &[Object]| {
            let count = |slice: &Object| {
                let service = slice.label(SERVICE_NAME).unwrap_or_default();
                let count = items(&slice["endpoints"]).len();
                if count > 0 && !has_port(slice) {
                    format!("{service} {count} without the port")
                } else {
                    format!("{service} {count}")
                }
            };
            Vec::from_iter(slices.iter().map(count)).join(", ")
        };
        let routes = self.world.gateway_routes.borrow();
        format!(
            "{}; endpoints {}; the gateway has {}%, {}",
            Vec::from_iter(pods).join(", "),
            endpoints(&store.list(Kind::ENDPOINT_SLICE)),
            routes.iter().map(canary_weight).max().unwrap_or(0),
            endpoints(&self.world.gateway_endpoints.borrow()),
        )
    }

    pub fn note_write(&self, writer: &str, write: &Write, reply: &Result<Object, Fault>) {
        let is_renewal = write.kind == Kind::LEASE && matches!(write.change, Change::Patch(_));
        if !is_renewal {
            self.note(|| format!("{writer} {} {}", write.title(), self.describe(write, reply)));
        }
    }

    fn describe(&self, write: &Write, reply: &Result<Object, Fault>) -> String {
        match (&write.change, reply) {
            (_, Err(fault)) => format!("fails: {fault:?}"),
            (Change::Delete { .. }, _) => "deleted".to_owned(),
            (Change::Evict { .. }, _) => "evicted".to_owned(),
            (_, Ok(object)) if self.schedule.setting.is_record(write) => {
                let status = &self.decode(&as_received(object)).status;
                let release = status.release.as_ref();
                let place = release.map(|it| format!(" at {:?} {}", it.stage, it.step));
                format!(
                    "{}{}, driver {}, epoch {}/{}: {}",
                    status.phase,
                    place.unwrap_or_default(),
                    status.driver.as_ref().map_or("none", |it| &it.name),
                    status.fenced,
                    status.epoch,
                    status.message
                )
            }
            (_, Ok(route)) if write.kind == self.world.router.kind() => {
                format!("gives the canary {}%", canary_weight(route))
            }
            (Change::Patch(patch), _) => {
                let parts = [&patch["metadata"]["labels"], &patch["spec"]].into_iter();
                Vec::from_iter(parts.filter(|it| !it.is_null()).map(Value::to_string)).join(" ")
            }
            _ => "created".to_owned(),
        }
    }
}

//! A gateway on paper, for what Traefik lacks: it accepts every route of a namespace and carries no traffic.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use serde_json::{Value, json};

use crate::{Api, ApiError, Namespace, items, text};

const PERIOD: Duration = Duration::from_millis(200);

/// Writes the status of HTTPRoutes and GRPCRoutes until it is dropped.
pub struct PaperGateway(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

impl PaperGateway {
    pub fn start(namespace: &Namespace) -> Self {
        let api = namespace.within(namespace.name());
        let (stop, stopped) = mpsc::channel();
        let thread = thread::spawn(move || {
            while stopped.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
                for kind in ["HTTPRoute", "GRPCRoute"] {
                    match accept_all(&api, kind) {
                        Ok(()) | Err(ApiError { code: 404, .. }) => {}
                        Err(error) => eprintln!("paper gateway: {error}"),
                    }
                }
            }
        });
        Self(Some((stop, thread)))
    }
}

fn accept_all(api: &Api, kind: &str) -> Result<(), ApiError> {
    let collection = api.path(kind, "");
    for route in items(&api.request("GET", &collection, None)?["items"]) {
        let status = accepted(route);
        if route["status"] != status {
            let path = format!("{collection}/{}/status", text(&route["metadata"]["name"]));
            api.request(
                "PATCH",
                &path,
                Some(("application/merge-patch+json", &json!({"status": status}))),
            )?;
        }
    }
    Ok(())
}

fn accepted(route: &Value) -> Value {
    let conditions = ["Accepted", "ResolvedRefs"].map(|name| {
        json!({
            "type": name,
            "status": "True",
            "reason": name,
            "message": "",
            "observedGeneration": route["metadata"]["generation"],
            "lastTransitionTime": route["metadata"]["creationTimestamp"],
        })
    });
    let report = |parent| json!({"parentRef": parent, "controllerName": "example.com/paper", "conditions": conditions});
    json!({"parents": items(&route["spec"]["parentRefs"]).iter().map(report).collect::<Value>()})
}

impl Drop for PaperGateway {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

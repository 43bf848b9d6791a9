//! Finds the Service and the routes in front of a workload, for `start` and `plan` without a file.

use futures::future::join_all;

use super::{Finding, list, rights};
use crate::{
    api::{Record, Spec, Style, Traffic, WorkloadRef},
    cluster::{ApiError, Cluster, Fault},
    engine::routers::{self, Discovery, RouterContext, RouterKind},
    model::{Kind, Object, Selector, Snapshot, marks},
};

/// What the user named, completed with what was found.
#[derive(Default)]
pub struct Found {
    /// None if no route leads to the workload, unless the style switches the Service itself.
    pub traffic: Option<Traffic>,
    pub warnings: Vec<String>,
}

/// The kinds that route traffic by themselves. The others are used only when the user names one.
fn discoverable() -> impl Iterator<Item = &'static dyn RouterKind> {
    routers::KINDS
        .into_iter()
        .filter(|kind| kind.companion().is_none())
}

fn with_routes<'a>(service: &str, routes: impl IntoIterator<Item = (Kind, &'a str)>) -> Traffic {
    let mut traffic = Traffic::new(service);
    for (kind, name) in routes {
        if let Some(kind) = routers::kind_of(kind) {
            kind.add(&mut traffic, name.to_owned());
        }
    }
    traffic
}

/// None if the route does not lead to the Service. The error says why its kind does not support
/// it. Any other obstacle is left for the preflight to refuse.
fn suitability(snapshot: &Snapshot, service: &str, route: &Object) -> Option<Result<(), String>> {
    let kind = routers::kind_of(route.kind())?;
    let traffic = with_routes(service, [(route.kind(), route.name())]);
    // A router needs a record, and reads only its name and namespace here.
    let spec = Spec::new(WorkloadRef::deployment(service), Vec::new());
    let record = Record::new(route.namespace(), service, spec);
    let context = RouterContext {
        record: &record,
        traffic: &traffic,
        snapshot,
        owns_canary: false,
    };
    let router = kind.router(context, route.name())?;
    if router.shares().is_empty() {
        return None;
    }
    match kind.discovery(route, snapshot) {
        Discovery::Use => Some(Ok(())),
        Discovery::Ignore => None,
        Discovery::Unsupported => Some(router.obstacle().map_or(Ok(()), |it| Err(it.message))),
    }
}

/// Lists the Services and these kinds of route. Also returns the kinds that the user may not list.
async fn read(
    cluster: &Cluster,
    namespace: &str,
    mut kinds: Vec<Kind>,
) -> Result<(Snapshot, Vec<(Kind, ApiError)>), ApiError> {
    kinds.extend(discoverable().flat_map(|kind| kind.optional_kinds()));
    kinds.push(Kind::SERVICE);
    let replies = join_all(kinds.iter().map(|kind| list(cluster, namespace, *kind))).await;
    let (mut objects, mut denied) = (Vec::new(), Vec::new());
    for (kind, reply) in kinds.into_iter().zip(replies) {
        match reply {
            Ok(found) => objects.extend(found),
            Err(error) if error.fault == Fault::Forbidden && kind != Kind::SERVICE => {
                denied.push((kind, error))
            }
            Err(error) => return Err(error),
        }
    }
    Ok((Snapshot::new(objects), denied))
}

/// The names of the user's Services that select the workload's pods.
fn services_of<'a>(snapshot: &'a Snapshot, workload: &Object) -> Vec<&'a str> {
    let labels = &workload.template()["metadata"]["labels"];
    snapshot
        .all(Kind::SERVICE)
        .filter(|it| it.label(marks::ROLLOUT).is_none())
        .filter(|it| Selector::of_labels(&it["spec"]["selector"]).selects(labels))
        .map(Object::name)
        .collect()
}

/// `service` and `routes` are what the user named. Routes are searched for only if none is named.
pub async fn traffic(
    cluster: &Cluster,
    workload: &Object,
    service: Option<&str>,
    routes: &[(Kind, String)],
    style: Style,
) -> Result<Found, Finding> {
    let named = || routes.iter().map(|(kind, name)| (*kind, &**name));
    let is_named = |kind: &Kind| named().any(|(named, _)| named == *kind);
    let mut kinds: Vec<Kind> = discoverable().map(|it| it.kind()).collect();
    let searching = !kinds.iter().any(is_named);
    if !searching {
        if let Some(service) = service {
            return Ok(Found {
                traffic: Some(with_routes(service, named())),
                warnings: Vec::new(),
            });
        }
        kinds.retain(is_named);
    }
    let namespace = workload.namespace();
    let (snapshot, denied) = read(cluster, namespace, kinds.clone()).await?;
    let candidates = service.map_or_else(|| services_of(&snapshot, workload), |name| vec![name]);

    let (mut choices, mut warnings) = (Vec::new(), Vec::new());
    for service in &candidates {
        let mut leading = Vec::new();
        for route in kinds.iter().flat_map(|kind| snapshot.all(*kind)) {
            let id = (route.kind(), route.name());
            if !searching && !named().any(|named| named == id) {
                continue;
            }
            match suitability(&snapshot, service, route) {
                Some(Err(why)) if searching => warnings.push(format!("left out: {why}")),
                Some(_) => leading.push(id),
                None => {}
            }
        }
        if !leading.is_empty() {
            let found = if searching { leading } else { Vec::new() };
            choices.push(with_routes(service, found.into_iter().chain(named())));
        }
    }
    if choices.len() > 1 {
        let names: Vec<&str> = choices.iter().map(|it| &*it.service).collect();
        let message = format!(
            "routes lead to {workload} through several Services: {}",
            names.join(", ")
        );
        return Err(Finding::new(message).advise("Choose one with --service."));
    }
    // There may be a route among the kinds that we could not list. If we found another, that is
    // only a warning: the unknown route keeps all its requests on stable. If we found none, traffic
    // would follow pod counts, and the unknown route would expose the canary. So refuse.
    let unread: Vec<Kind> = denied.iter().map(|(kind, _)| *kind).collect();
    if choices.is_empty()
        && let Some(refusal) = rights::refusal(namespace, &rights::for_routes(&unread))
    {
        return Err(refusal);
    }
    for (kind, error) in &denied {
        warnings.push(format!("{} were not looked for: {error}", kind.plural));
    }
    let switches_service = matches!(style, Style::BlueGreen | Style::Primary);
    let traffic = match (choices.pop(), candidates.first()) {
        // What the user named is kept even if it does not fit: the preflight will say what is
        // wrong.
        (None, Some(first))
            if service.is_some()
                || !routes.is_empty()
                || (switches_service && candidates.len() == 1) =>
        {
            Some(with_routes(first, named()))
        }
        (None, None) if !routes.is_empty() => {
            return Err(Finding::new(format!(
                "no Service selects the pods of {workload}"
            )));
        }
        (None, Some(_)) if switches_service => {
            let finding = Finding::new(format!("several Services select the pods of {workload}"));
            return Err(finding.advise("Choose one with --service."));
        }
        (choice, _) => choice,
    };
    Ok(Found { traffic, warnings })
}

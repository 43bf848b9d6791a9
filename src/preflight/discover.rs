//! Finds the Service and the routes in front of a workload.

use futures::future::join_all;

use super::{Finding, list, rights};
use crate::{
    api::{Record, Spec, Traffic, WorkloadRef},
    cluster::{ApiError, Cluster, Fault},
    engine::routers::{self, RouterContext},
    model::{Kind, Object, Selector, Snapshot, marks},
};

/// A DestinationRule leads nowhere by itself, so subsets are used only when one is named.
const SOUGHT: [Kind; 4] = [
    Kind::HTTP_ROUTE,
    Kind::GRPC_ROUTE,
    Kind::INGRESS,
    Kind::VIRTUAL_SERVICE,
];

/// What the user named, with what was found for the rest.
#[derive(Default)]
pub struct Found {
    /// None if no route leads to the workload, unless the style switches the Service itself.
    pub traffic: Option<Traffic>,
    pub warnings: Vec<String>,
}

fn with_routes<'a>(service: &str, routes: impl IntoIterator<Item = (Kind, &'a str)>) -> Traffic {
    let mut traffic = Traffic::new(service);
    routes
        .into_iter()
        .for_each(|(kind, name)| routers::add(&mut traffic, kind, name));
    traffic
}

/// None if the route does not lead to the Service. The error says why it cannot split its traffic.
fn suitability(snapshot: &Snapshot, service: &str, route: &Object) -> Option<Result<(), String>> {
    let traffic = with_routes(service, [(route.kind(), route.name())]);
    let record = Record::new(
        route.namespace(),
        service,
        Spec::new(WorkloadRef::deployment(service), Vec::new()),
    );
    let router = routers::routers(RouterContext {
        record: &record,
        traffic: &traffic,
        snapshot,
        owns_canary: false,
    })
    .pop()?;
    // Whatever else is in the way is for the preflight to refuse.
    let of_its_class =
        route.kind() == Kind::INGRESS && routers::ingress::controller(route, snapshot).is_err();
    let obstacle = router.obstacle().filter(|_| of_its_class);
    (!router.shares().is_empty() && !routers::ingress::is_a_canary(route))
        .then(|| obstacle.map_or(Ok(()), |it| Err(it.message)))
}

/// `service` and `routes` are what the user named.
pub async fn traffic(
    cluster: &Cluster,
    workload: &Object,
    service: Option<&str>,
    routes: &[(Kind, String)],
    switches: bool,
) -> Result<Found, Finding> {
    let named = || routes.iter().map(|(kind, name)| (*kind, &**name));
    let seeks = named().all(|(kind, _)| kind == Kind::DESTINATION_RULE);
    if let Some(service) = service.filter(|_| !seeks) {
        return Ok(Found {
            traffic: Some(with_routes(service, named())),
            warnings: Vec::new(),
        });
    }
    let namespace = workload.namespace();
    let sought = SOUGHT
        .into_iter()
        .filter(|kind| seeks || named().any(|(it, _)| it == *kind));
    let kinds: Vec<Kind> = sought.chain([Kind::INGRESS_CLASS, Kind::SERVICE]).collect();
    let (mut objects, mut denied) = (Vec::new(), Vec::<(Kind, ApiError)>::new());
    for (kind, reply) in kinds
        .iter()
        .zip(join_all(kinds.iter().map(|it| list(cluster, namespace, *it))).await)
    {
        match reply {
            Ok(found) => objects.extend(found),
            Err(error) if error.fault == Fault::Forbidden && *kind != Kind::SERVICE => {
                denied.push((*kind, error))
            }
            Err(error) => return Err(error.into()),
        }
    }
    let snapshot = Snapshot::new(objects);
    let selects = |it: &&Object| {
        let selector = Selector::of_labels(&it["spec"]["selector"]);
        it.label(marks::ROLLOUT).is_none()
            && selector.selects(&workload.template()["metadata"]["labels"])
    };
    let candidates: Vec<&str> = service.map_or_else(
        || {
            snapshot
                .all(Kind::SERVICE)
                .filter(selects)
                .map(Object::name)
                .collect()
        },
        |named| vec![named],
    );

    let (mut choices, mut warnings) = (Vec::new(), Vec::new());
    for service in &candidates {
        let mut leading = Vec::new();
        let all = SOUGHT.into_iter().flat_map(|kind| snapshot.all(kind));
        for route in all.filter(|it| seeks || named().any(|named| named == (it.kind(), it.name())))
        {
            match suitability(&snapshot, service, route) {
                Some(Err(why)) if seeks => warnings.push(format!("left out: {why}")),
                Some(_) => leading.push((route.kind(), route.name())),
                None => {}
            }
        }
        if !leading.is_empty() {
            choices.push(with_routes(
                service,
                leading.into_iter().filter(|_| seeks).chain(named()),
            ));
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
    // A route that is not moved keeps all its requests on stable. With none found, pod counts would rule instead.
    let unread: Vec<Kind> = denied.iter().map(|(kind, _)| *kind).collect();
    if let Some(refusal) =
        rights::refusal(namespace, &rights::for_routes(&unread)).filter(|_| choices.is_empty())
    {
        return Err(refusal);
    }
    warnings.extend(
        denied
            .iter()
            .map(|(kind, error)| format!("{} were not looked for: {error}", kind.plural)),
    );
    // The preflight says what is wrong with what the user named.
    let traffic = match (choices.pop(), candidates.first()) {
        (None, Some(first))
            if service.is_some() || !routes.is_empty() || (switches && candidates.len() == 1) =>
        {
            Some(with_routes(first, named()))
        }
        (None, None) if !routes.is_empty() => {
            return Err(Finding::new(format!(
                "no Service selects the pods of {workload}"
            )));
        }
        (None, Some(_)) if switches => {
            let finding = Finding::new(format!("several Services select the pods of {workload}"));
            return Err(finding.advise("Choose one with --service."));
        }
        (choice, _) => choice,
    };
    Ok(Found { traffic, warnings })
}

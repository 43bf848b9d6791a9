//! The rights that a release needs, its rollback included, and the Role that grants them.

use std::collections::BTreeMap;

use super::Finding;
use crate::{
    api::{KRUISE_GROUP, Record, Style, WORKLOAD_KINDS, WorkloadKind},
    cluster::store::Backend,
    engine::routers::{self, Access},
    model::{Freeze, Kind, Query, Scope},
};

const MANAGE: &[&str] = &["get", "list", "watch", "create", "patch", "delete"];
const PATCH: &[&str] = &["get", "list", "watch", "patch"];
const READ: &[&str] = &["get", "list", "watch"];

/// One rule of a Role.
#[derive(Clone, Debug, PartialEq)]
pub struct Right {
    pub kind: Kind,
    pub verbs: Vec<&'static str>,
    /// The object's name, if a rule that is limited by `resourceNames` is enough.
    pub name: Option<String>,
    /// Set only for another namespace than the Rollout's.
    pub(super) namespace: Option<String>,
}

fn right(kind: Kind, verbs: &[&'static str], name: Option<&str>) -> Right {
    Right {
        kind,
        verbs: verbs.to_vec(),
        name: name.map(str::to_owned),
        namespace: None,
    }
}

const EVICTION: Kind = Kind::new("v1", "Eviction", "pods/eviction");
const PORT_FORWARD: Kind = Kind::new("v1", "PodPortForwardOptions", "pods/portforward");
/// A WebSocket is a GET. Newer API servers ask for `create` as well, as for kubectl's POST.
const PORT_FORWARD_VERBS: &[&str] = &["get", "create"];

fn for_records(backend: Backend) -> Vec<Right> {
    let status = Kind::ROLLOUT.with_plural("rollouts/status");
    match backend {
        Backend::ConfigMap => vec![right(Kind::CONFIG_MAP, MANAGE, None)],
        Backend::Resource => vec![
            right(
                Kind::ROLLOUT,
                &["get", "list", "watch", "patch", "delete"],
                None,
            ),
            right(status, &["update"], None),
        ],
    }
}

fn for_every_release() -> Vec<Right> {
    vec![
        right(Kind::LEASE, MANAGE, None),
        right(
            Kind::POD,
            &["get", "list", "watch", "patch", "delete"],
            None,
        ),
    ]
}

fn for_traffic() -> [Right; 2] {
    [
        right(Kind::SERVICE, MANAGE, None),
        right(Kind::ENDPOINT_SLICE, READ, None),
    ]
}

fn for_jobs() -> [Right; 2] {
    [
        right(Kind::CRON_JOB, READ, None),
        right(
            Kind::JOB,
            &["get", "list", "watch", "create", "delete"],
            None,
        ),
    ]
}

/// Rights that few releases need, which a printed Role has only on request.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Extra {
    /// The Primary style: making and deleting workloads
    Primary,
    /// Secrets, which checks and notifications read, and the Primary style copies
    Secrets,
    /// OpenKruise's workloads
    Kruise,
    /// Making a ReferenceGrant for the canary Service, for routes in other namespaces
    Grants,
    /// Nodes, for the controller of all namespaces, where a step has a nodeSelector
    Nodes,
}

/// The rights of a person. Unlike the controller, they may keep Rollouts in either store, and they
/// reach Services through the API server's proxy.
pub fn all(extras: &[Extra]) -> Vec<Right> {
    let mut rights = Backend::BOTH.map(for_records).concat();
    rights
        .iter_mut()
        .filter(|it| it.kind == Kind::ROLLOUT)
        .for_each(|it| it.verbs = MANAGE.to_vec());
    rights.extend(for_releases(extras));
    rights.push(right(
        Kind::new("v1", "Proxy", "services/proxy"),
        &["get", "create"],
        None,
    ));
    if extras.contains(&Extra::Secrets) {
        rights.push(right(PORT_FORWARD, PORT_FORWARD_VERBS, None));
    }
    rights
}

/// To take credentials to a Service from outside the cluster.
pub(super) fn to_forward_a_port() -> Vec<Right> {
    vec![
        right(Kind::SERVICE, &["get"], None),
        right(Kind::ENDPOINT_SLICE, &["list"], None),
        right(PORT_FORWARD, PORT_FORWARD_VERBS, None),
    ]
}

/// The rights of the resident controller.
pub fn of_controller(extras: &[Extra], all_namespaces: bool) -> Vec<Right> {
    let mut rights = [for_records(Backend::Resource), for_releases(extras)].concat();
    if extras.contains(&Extra::Primary) {
        rights.push(right(Kind::CONFIG_MAP, MANAGE, None));
    } else {
        rights.push(to_read_shared_checks());
        // For the history of a Rollout that `start` made.
        rights.push(right(Kind::CONFIG_MAP, &["create"], None));
        rights.push(right(
            Kind::CONFIG_MAP,
            &["list", "watch"],
            Some(Freeze::NAME),
        ));
    }
    rights.extend(super::neighbours::PEERS.map(|(_, kind, _)| right(kind, &["list"], None)));
    if all_namespaces {
        let optional = routers::KINDS
            .into_iter()
            .flat_map(|it| it.optional_kinds());
        rights.extend(optional.map(|kind| right(*kind, &["list", "watch"], None)));
    }
    if extras.contains(&Extra::Nodes) {
        rights.push(right(Kind::NODE, READ, None));
    }
    rights
}

/// The rights for any Rollout, including those that only the preflight, logs, Events and request
/// counts use.
fn for_releases(extras: &[Extra]) -> Vec<Right> {
    let primary = extras.contains(&Extra::Primary);
    let mut rights = for_every_release();
    let (kruise, usual): (Vec<_>, Vec<_>) = WORKLOAD_KINDS
        .iter()
        .partition(|it| it.group() == KRUISE_GROUP);
    // The Primary style makes and deletes a copy of the workload.
    let (copied, others): (Vec<&WorkloadKind>, Vec<_>) =
        usual.into_iter().partition(|it| it.fits(Style::Primary));
    let verbs = if primary { MANAGE } else { PATCH };
    rights.extend(copied.into_iter().map(|it| right(it.into(), verbs, None)));
    rights.extend(others.into_iter().map(|it| right(it.into(), PATCH, None)));
    rights.extend([
        right(Kind::REPLICA_SET, MANAGE, None),
        right(Kind::CONTROLLER_REVISION, READ, None),
        to_change(Kind::DISRUPTION_BUDGET),
        right(EVICTION, &["create"], None),
    ]);
    rights.extend(for_traffic());
    rights.extend(for_routes(&routers::KINDS.map(|it| it.kind())));
    rights.push(right(Kind::REFERENCE_GRANT, READ, None));
    if extras.contains(&Extra::Grants) {
        rights.push(to_make_grants());
    }
    rights.extend(for_jobs());
    rights.extend([
        right(Kind::EVENT, &["create", "list"], None),
        right(Kind::new("v1", "Log", "pods/log"), &["get"], None),
        right(Kind::new("v1", "Proxy", "pods/proxy"), &["get"], None),
        right(Kind::NETWORK_POLICY, READ, None),
        to_change(Kind::AUTOSCALER),
        to_change(Kind::SCALED_OBJECT),
    ]);
    rights.extend(super::room::READS.map(|(kind, verb)| right(kind, &[verb], None)));
    let neighbours = super::policies::kinds().chain([super::balancers::BINDING]);
    rights.extend(neighbours.map(|kind| right(kind, &["list"], None)));
    if extras.contains(&Extra::Secrets) {
        rights.push(right(
            Kind::SECRET,
            if primary { MANAGE } else { &["get"] },
            None,
        ));
    }
    if extras.contains(&Extra::Kruise) {
        rights.extend(kruise.into_iter().map(|it| right(it.into(), PATCH, None)));
    }
    rights
}

/// The rights that this Rollout cannot release or roll back without.
pub(super) fn needed(record: &Record, tracks_secrets: bool) -> Vec<Right> {
    let workload = record.workload();
    let primary = record.style() == Style::Primary;
    let mut rights = [for_records(Backend::of(record)), for_every_release()].concat();
    // The Primary style copies ConfigMaps. With the ConfigMap store we have that right already.
    if primary && Backend::of(record) == Backend::Resource {
        rights.push(right(Kind::CONFIG_MAP, MANAGE, None));
    }
    let kind = Kind::of(workload);
    rights.push(if primary {
        right(kind, MANAGE, None)
    } else {
        right(kind, PATCH, Some(&workload.name))
    });
    match (workload.is_deployment(), primary) {
        (true, false) => rights.push(right(Kind::REPLICA_SET, MANAGE, None)),
        (true, true) => rights.extend([
            right(Kind::REPLICA_SET, READ, None),
            right(Kind::AUTOSCALER, PATCH, None),
        ]),
        (false, true) => rights.push(right(Kind::CONTROLLER_REVISION, READ, None)),
        (false, false) => {
            rights.extend([
                right(Kind::CONTROLLER_REVISION, READ, None),
                right(EVICTION, &["create"], None),
            ]);
            // The API server checks disruption budgets on an eviction. For a partition we must.
            if !workload.is_updated_by_eviction() {
                rights.push(right(Kind::DISRUPTION_BUDGET, READ, None));
            }
        }
    }
    if record
        .steps()
        .iter()
        .any(|step| !step.node_selector.is_empty())
    {
        rights.push(right(Kind::NODE, READ, None));
    }
    if record.checks().any(|it| it.job.is_some()) {
        rights.extend(for_jobs());
    }
    let secrets = record.checks().filter_map(|it| it.endpoint()?.secret);
    rights.extend(secrets.map(|name| right(Kind::SECRET, &["get"], Some(&name))));
    if tracks_secrets {
        rights.push(right(Kind::SECRET, MANAGE, None));
    }
    match (record.network(), record.traffic()) {
        (Some(_), _) => {
            rights.extend(for_traffic());
            let routes = routers::listed_queries(record);
            if routes.iter().any(|route| route.namespace.is_some()) {
                rights.push(right(Kind::REFERENCE_GRANT, READ, None));
            }
            rights.extend(routes.into_iter().map(for_listed));
        }
        (None, Some(traffic)) => rights.push(right(Kind::SERVICE, READ, Some(&traffic.service))),
        (None, None) => {}
    }
    rights
}

/// Needed only by a Rollout with a `use`, and only when a release begins.
pub fn to_read_shared_checks() -> Right {
    right(Kind::CONFIG_MAP, &["get"], None)
}

/// A release goes ahead without it, as the Roles that earlier versions printed lack it.
pub(super) fn to_list_events() -> Right {
    right(Kind::EVENT, &["list"], None)
}

pub(super) fn without_events(namespace: &str) -> Finding {
    Finding::new(format!(
        "you may not list events in namespace {namespace:?}, so some failures of pods are caught \
         later and not explained"
    ))
    .advise(PRINTED_ROLE)
}

pub(super) const PRINTED_ROLE: &str =
    "The Role that `kubectl rollouts install --role-only` prints has that right.";

/// What a release does to an autoscaler or a budget. It goes ahead without this right too.
pub(super) fn to_change(neighbour: Kind) -> Right {
    let is_made = neighbour == Kind::DISRUPTION_BUDGET;
    right(neighbour, if is_made { MANAGE } else { PATCH }, None)
}

/// A Role as YAML, or a ClusterRole if the rights include Nodes.
pub fn role(name: &str, namespace: Option<&str>, rights: &[Right]) -> String {
    let cluster_wide = rights.iter().any(|it| it.kind == Kind::NODE);
    let kind = if cluster_wide { "ClusterRole" } else { "Role" };
    let namespace = namespace
        .map(|it| format!("  namespace: {it:?}\n"))
        .unwrap_or_default();
    let rule = |it: &Right| {
        format!(
            "- {{apiGroups: [{:?}], resources: [{}], verbs: [{}]}}\n",
            it.kind.group(),
            it.kind.plural,
            it.verbs.join(", ")
        )
    };
    let rules: String = rights.iter().map(rule).collect();
    format!(
        "apiVersion: rbac.authorization.k8s.io/v1\nkind: {kind}\nmetadata:\n  name: \
         {name}\n{namespace}rules:\n{rules}"
    )
}

fn for_route(kind: Kind, name: Option<&str>) -> Right {
    // A custom router is always patched.
    match routers::kind_of(kind).map_or(Access::Patch, |it| it.access()) {
        Access::Patch => right(kind, PATCH, name),
        Access::Copy => right(kind, MANAGE, None),
    }
}

fn for_listed(route: Query) -> Right {
    let name = match &route.scope {
        Scope::Name(name) => Some(&**name),
        Scope::Labels(_) => None,
    };
    Right {
        namespace: route.namespace.clone(),
        ..for_route(route.kind, name)
    }
}

/// Needed only where the user's ReferenceGrants do not cover the canary Service.
pub(super) fn to_make_grants() -> Right {
    right(Kind::REFERENCE_GRANT, &["create", "delete"], None)
}

pub(super) fn for_routes(kinds: &[Kind]) -> Vec<Right> {
    kinds.iter().map(|it| for_route(*it, None)).collect()
}

/// Such as "you may not get, patch httproutes". It names a namespace other than the Rollout's.
pub fn denial(missing: &[Right]) -> String {
    let describe = |it: &Right| {
        let what = format!("{} {}", it.verbs.join(", "), it.kind.plural);
        match &it.namespace {
            Some(namespace) => format!("{what} in namespace {namespace:?}"),
            None => what,
        }
    };
    let denied: Vec<String> = missing.iter().map(describe).collect();
    format!("you may not {}", denied.join("; "))
}

/// A refusal that prints the roles to ask for. None if nothing is missing.
pub fn refusal(namespace: &str, missing: &[Right]) -> Option<Finding> {
    // Those of the Rollout's namespace come last, so that its name can end the sentence.
    let mut missing = missing.to_vec();
    missing.sort_by_key(|it| it.namespace.is_none());
    let mut message = denial(&missing);
    if missing.last()?.namespace.is_none() {
        message += &format!(" in namespace {namespace:?}");
    }
    let (cluster_wide, mut namespaced): (Vec<Right>, Vec<Right>) =
        missing.into_iter().partition(|it| it.kind == Kind::NODE);
    // Without it, whoever gets this Role would be warned at each release.
    let policy = super::policies::BACKEND_TLS;
    if namespaced
        .iter()
        .any(|it| it.namespace.is_none() && it.kind.group() == policy.group())
    {
        namespaced.push(right(policy, &["list"], None));
    }
    let mut by_namespace: BTreeMap<String, Vec<Right>> = BTreeMap::new();
    for right in namespaced {
        let its = right.namespace.as_deref().unwrap_or(namespace).to_owned();
        by_namespace.entry(its).or_default().push(right);
    }
    let wanted = match (by_namespace.len(), cluster_wide.is_empty()) {
        (0, _) => "this ClusterRole",
        (1, true) => "this Role",
        (1, false) => "this Role and this ClusterRole",
        (_, true) => "these Roles",
        (_, false) => "these Roles and this ClusterRole",
    };
    let finding = Finding::obstacle(message)
        .advise(format!(
            "A release and its rollback need that. Ask to be bound to {wanted}:"
        ))
        .advise("");
    let roles: Vec<String> = (by_namespace.iter())
        .map(|(namespace, rights)| (Some(&**namespace), rights))
        .chain([(None, &cluster_wide)])
        .filter(|(_, rights)| !rights.is_empty())
        .map(|(namespace, rights)| role("rollouts-extra", namespace, rights))
        .collect();
    Some(roles.join("---\n").lines().fold(finding, Finding::advise))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn rights_follow_the_kind_and_the_style() {
        let by_node = json!([{"nodeSelector": {"zone": "a"}}]);
        for (kind, style, steps, secrets, beyond_the_basics) in [
            (
                "Deployment",
                "Canary",
                json!([]),
                false,
                "deployments replicasets",
            ),
            (
                "Deployment",
                "Primary",
                json!([]),
                true,
                "deployments replicasets horizontalpodautoscalers secrets",
            ),
            (
                "StatefulSet",
                "InPlace",
                json!([]),
                false,
                "statefulsets controllerrevisions pods/eviction poddisruptionbudgets",
            ),
            (
                "DaemonSet",
                "InPlace",
                by_node,
                false,
                "daemonsets controllerrevisions pods/eviction nodes",
            ),
            (
                "DaemonSet",
                "Primary",
                json!([]),
                false,
                "daemonsets controllerrevisions",
            ),
        ] {
            let spec = json!({
                "workloadRef": {"kind": kind, "name": "web"},
                "style": style,
                "steps": steps,
            });
            let record = Record::new("shop", "web", serde_json::from_value(spec).unwrap());
            let rights = needed(&record, secrets);
            let plurals: Vec<&str> = rights
                .iter()
                .skip(1 + for_every_release().len())
                .map(|it| it.kind.plural)
                .collect();
            assert_eq!(plurals.join(" "), beyond_the_basics);

            let role = all(&[Extra::Primary, Extra::Secrets]);
            let granted = |it: &Right| {
                role.iter().any(|rule| {
                    rule.kind == it.kind && it.verbs.iter().all(|verb| rule.verbs.contains(verb))
                })
            };
            assert!(
                rights.iter().all(|it| it.kind == Kind::NODE || granted(it)),
                "{kind} {style}"
            );
        }
    }
}

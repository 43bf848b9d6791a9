//! The manifests that `install` prints.

mod admission;
pub mod crd;
mod guard;
mod hold_on_change;

pub use guard::guard;
pub use hold_on_change::hold_on_change;
use serde_json::{Value, json};

use crate::{
    api::GROUP,
    model::json::set,
    preflight::rights::{self, Extra, Right},
};

const NAME: &str = "kubectl-rollouts";
const RBAC: &str = "rbac.authorization.k8s.io";
const PORT: u16 = 8080;

/// The controller's image of this very version. The release workflow sets it for the binaries that
/// it builds, and publishes it.
pub fn default_image() -> Option<&'static str> {
    option_env!("ROLLOUTS_DEFAULT_IMAGE").filter(|it| !it.is_empty())
}

/// The controller's namespace, and whether it drives the Rollouts of all namespaces.
pub struct Placement<'a> {
    pub namespace: &'a str,
    pub all_namespaces: bool,
}

/// `rest` with a type, a name and our label.
fn object(
    api_version: &str,
    kind: &str,
    name: &str,
    namespace: Option<&str>,
    mut rest: Value,
) -> Value {
    let mut metadata = json!({"name": name, "labels": {"app.kubernetes.io/name": NAME}});
    if let Some(namespace) = namespace {
        set(&mut metadata, &["namespace"], namespace);
    }
    json_patch::merge(
        &mut rest,
        &json!({"apiVersion": api_version, "kind": kind, "metadata": metadata}),
    );
    rest
}

fn rules(rights: &[Right]) -> Value {
    rights
        .iter()
        .map(|it| {
            let mut rule = json!({
                "apiGroups": [it.kind.group()],
                "resources": [it.kind.plural],
                "verbs": it.verbs,
            });
            if let Some(name) = &it.name {
                rule["resourceNames"] = json!([name]);
            }
            rule
        })
        .collect()
}

/// ClusterRoles that aggregate into the built-in `view`, `edit` and `admin` roles. `edit` may write
/// the status, because approvals are kept there.
pub fn aggregated_roles() -> [Value; 2] {
    let role = |name: &str, into: &[&str], rules: Value| {
        let labels: Value = into
            .iter()
            .map(|it| (format!("{RBAC}/aggregate-to-{it}"), "true"))
            .collect();
        object(
            &format!("{RBAC}/v1"),
            "ClusterRole",
            &format!("{NAME}-{name}"),
            None,
            json!({"metadata": {"labels": labels}, "rules": rules}),
        )
    };
    let rule = |resource: &str, verbs: &[&str]| {
        json!({
            "apiGroups": [GROUP],
            "resources": [resource],
            "verbs": verbs,
        })
    };
    let write = rule(
        "rollouts",
        &[
            "get",
            "list",
            "watch",
            "create",
            "update",
            "patch",
            "delete",
            "deletecollection",
        ],
    );
    [
        role(
            "view",
            &["view", "edit", "admin"],
            json!([rule("rollouts", &["get", "list", "watch"])]),
        ),
        role(
            "edit",
            &["edit", "admin"],
            json!([write, rule("rollouts/status", &["update"])]),
        ),
    ]
}

pub fn namespace(name: &str) -> Value {
    object(
        "v1",
        "Namespace",
        name,
        None,
        json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}),
    )
}

/// The service account, its role and the binding.
pub fn rbac(place: &Placement, extras: &[Extra]) -> [Value; 3] {
    let (kind, scope) = if place.all_namespaces {
        ("ClusterRole", None)
    } else {
        ("Role", Some(place.namespace))
    };
    let version = format!("{RBAC}/v1");
    let name = format!("{NAME}-controller");
    let binding = json!({
        "roleRef": {"apiGroup": RBAC, "kind": kind, "name": name},
        "subjects": [{"kind": "ServiceAccount", "name": NAME, "namespace": place.namespace}],
    });
    [
        object(
            "v1",
            "ServiceAccount",
            NAME,
            Some(place.namespace),
            json!({}),
        ),
        object(
            &version,
            kind,
            &name,
            scope,
            json!({"rules": rules(&rights::of_controller(extras, place.all_namespaces))}),
        ),
        object(&version, &format!("{kind}Binding"), &name, scope, binding),
    ]
}

/// What lets the controller of one namespace read the shared checks in another. The names have its
/// namespace in them, since the controllers of other teams need the same.
pub fn rbac_for_shared_checks(place: &Placement, namespace: &str) -> [Value; 2] {
    let version = format!("{RBAC}/v1");
    let name = format!("{NAME}-checks-{}", place.namespace);
    let role = json!({"rules": rules(&[rights::to_read_shared_checks()])});
    let binding = json!({
        "roleRef": {"apiGroup": RBAC, "kind": "Role", "name": name},
        "subjects": [{"kind": "ServiceAccount", "name": NAME, "namespace": place.namespace}],
    });
    [("Role", role), ("RoleBinding", binding)]
        .map(|(kind, rest)| object(&version, kind, &name, Some(namespace), rest))
}

/// The controller's Deployment. It has two replicas, so that one is there to take over. `flags` are
/// passed to the `controller` command.
pub fn deployment(place: &Placement, image: &str, flags: &[String]) -> Value {
    let scope = if place.all_namespaces {
        "--all-namespaces".to_owned()
    } else {
        format!("--namespace={}", place.namespace)
    };
    let args = [
        &["controller".to_owned(), scope, format!("--listen=:{PORT}")],
        flags,
    ]
    .concat();
    let probe =
        |path: &str| json!({"httpGet": {"path": path, "port": "http"}, "timeoutSeconds": 5});
    let container = json!({
        "name": "controller",
        "image": image,
        "args": args,
        "ports": [{"name": "http", "containerPort": PORT}],
        "livenessProbe": probe("/healthz"),
        "readinessProbe": probe("/readyz"),
        "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}, "limits": {"memory": "512Mi"}},
        "securityContext": {
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"]},
        },
    });
    let labels = json!({"app.kubernetes.io/name": NAME});
    let apart = json!({
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": labels},
    });
    let pod = json!({
        "serviceAccountName": NAME,
        "containers": [container],
        "topologySpreadConstraints": [apart],
        "enableServiceLinks": false,
        "nodeSelector": {"kubernetes.io/os": "linux"},
        "securityContext": {
            "runAsNonRoot": true,
            "runAsUser": 65532,
            "runAsGroup": 65532,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    });
    let spec = json!({
        "replicas": 2,
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod},
    });
    object(
        "apps/v1",
        "Deployment",
        NAME,
        Some(place.namespace),
        json!({"spec": spec}),
    )
}

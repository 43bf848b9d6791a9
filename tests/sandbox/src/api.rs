//! A blocking client for the API server, on raw JSON.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::{Value, json};

use crate::{RUNTIME, items, lock, text, wait_for};

pub(crate) const JSON: &str = "application/json";
pub(crate) const STRATEGIC: &str = "application/strategic-merge-patch+json";
const MANAGER: &str = "fieldManager=sandbox";
const DEADLINE: Duration = Duration::from_secs(30);

/// A failed request. The code is 0 if there was no answer.
#[derive(Debug)]
pub struct ApiError {
    pub code: u16,
    pub message: String,
}

impl std::fmt::Display for ApiError {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for ApiError {}

/// The administrator's view of one namespace, and of objects that have none.
///
/// A `kind` is written as for kubectl: `Deployment`, `deployments`, `deploy`, or `statefulsets.apps` to name the group.
#[derive(Clone)]
pub struct Api {
    pub(crate) client: kube::Client,
    namespace: String,
    resources: Arc<Mutex<Vec<Resource>>>,
}

#[derive(Clone)]
struct Resource {
    /// Every way to write the kind, in lower case.
    names: Vec<String>,
    api_version: String,
    plural: String,
    namespaced: bool,
}

impl Api {
    pub(crate) fn new(client: kube::Client) -> Self {
        Self {
            client,
            namespace: "default".into(),
            resources: Arc::default(),
        }
    }

    /// The same connections, looking at another namespace.
    pub fn within(&self, namespace: &str) -> Self {
        Self {
            namespace: namespace.into(),
            ..self.clone()
        }
    }

    #[track_caller]
    pub fn get(&self, kind: &str, name: &str) -> Value {
        must(self.request("GET", &self.path(kind, name), None))
    }

    /// The object, or `None` if it does not exist.
    #[track_caller]
    pub fn find(&self, kind: &str, name: &str) -> Option<Value> {
        match self.request("GET", &self.path(kind, name), None) {
            Err(ApiError { code: 404, .. }) => None,
            outcome => Some(must(outcome)),
        }
    }

    /// The objects that match a label selector, which may be empty.
    #[track_caller]
    pub fn list(&self, kind: &str, selector: &str) -> Vec<Value> {
        let selector: String = selector
            .bytes()
            .map(|byte| format!("%{byte:02X}"))
            .collect();
        let list = must(self.request(
            "GET",
            &format!("{}?labelSelector={selector}", self.path(kind, "")),
            None,
        ));
        items(&list["items"]).to_vec()
    }

    #[track_caller]
    pub fn create(&self, object: &Value) -> Value {
        must(self.request(
            "POST",
            &format!("{}?{MANAGER}", must(self.collection_of(object))),
            Some((JSON, object)),
        ))
    }

    /// A forced server-side apply, as the field manager `sandbox`.
    #[track_caller]
    pub fn apply(&self, object: &Value) -> Value {
        must(self.try_apply(object))
    }

    pub fn try_apply(&self, object: &Value) -> Result<Value, ApiError> {
        let path = format!(
            "{}/{}?force=true&{MANAGER}",
            self.collection_of(object)?,
            text(&object["metadata"]["name"])
        );
        self.request(
            "PATCH",
            &path,
            Some(("application/apply-patch+yaml", object)),
        )
    }

    /// Applies each document of a YAML stream.
    #[track_caller]
    pub fn apply_yaml(&self, yaml: &str) -> Vec<Value> {
        let documents: Vec<Value> = must(serde_saphyr::from_multiple(yaml));
        must(
            documents
                .iter()
                .map(|document| self.try_apply(document))
                .collect(),
        )
    }

    /// A JSON Patch if `patch` is an array, else a merge patch. `name` may end in a subresource, as in `web/status`.
    #[track_caller]
    pub fn patch(&self, kind: &str, name: &str, patch: &Value) -> Value {
        let format = if patch.is_array() {
            "application/json-patch+json"
        } else {
            "application/merge-patch+json"
        };
        must(self.request(
            "PATCH",
            &format!("{}?{MANAGER}", self.path(kind, name)),
            Some((format, patch)),
        ))
    }

    /// Begins a deletion, with dependents collected in the background as by kubectl.
    #[track_caller]
    pub fn delete(&self, kind: &str, name: &str) {
        must(self.request(
            "DELETE",
            &self.path(kind, name),
            Some((JSON, &json!({"propagationPolicy": "Background"}))),
        ));
    }

    /// Waits until the object exists and satisfies `condition`, and returns it. A failure shows the object.
    #[track_caller]
    pub fn wait_until(
        &self,
        kind: &str,
        name: &str,
        what: &str,
        mut condition: impl FnMut(&Value) -> bool,
    ) -> Value {
        wait_for(&format!("{kind} {name}: {what}"), || {
            match self.find(kind, name) {
                Some(object) if condition(&object) => Ok(object),
                Some(mut object) => {
                    object["metadata"]["managedFields"].take();
                    Err(object.to_string())
                }
                None => Err("no such object".into()),
            }
        })
    }

    #[track_caller]
    pub fn wait_gone(&self, kind: &str, name: &str) {
        wait_for(&format!("{kind} {name} to go"), || {
            self.find(kind, name)
                .map_or(Ok(()), |object| Err(object.to_string()))
        });
    }

    /// Any request. The body comes with its content type. A reply that is not JSON is returned as a string.
    pub fn request(
        &self,
        method: &str,
        path: &str,
        body: Option<(&str, &Value)>,
    ) -> Result<Value, ApiError> {
        let reply = RUNTIME.block_on(send(&self.client, method, path, body))?;
        Ok(serde_json::from_slice(&reply)
            .unwrap_or_else(|_| String::from_utf8_lossy(&reply).into()))
    }

    /// The URL path of an object, or of its collection if `name` is empty.
    #[track_caller]
    pub fn path(&self, kind: &str, name: &str) -> String {
        let collection = self.collection(&must(self.resource(kind)), &self.namespace);
        if name.is_empty() {
            collection
        } else {
            format!("{collection}/{name}")
        }
    }

    fn collection_of(&self, object: &Value) -> Result<String, ApiError> {
        let api_version = text(&object["apiVersion"]);
        let resource =
            self.resource(&format!("{}.{}", text(&object["kind"]), group(api_version)))?;
        let namespace = object["metadata"]["namespace"]
            .as_str()
            .unwrap_or(&self.namespace);
        Ok(self.collection(
            &Resource {
                api_version: api_version.into(),
                ..resource
            },
            namespace,
        ))
    }

    fn collection(&self, resource: &Resource, namespace: &str) -> String {
        let scope = if resource.namespaced {
            format!("/namespaces/{namespace}")
        } else {
            String::new()
        };
        format!("{}{scope}/{}", root(&resource.api_version), resource.plural)
    }

    /// Asks the server again on a miss, since a test may have added the kind.
    fn resource(&self, kind: &str) -> Result<Resource, ApiError> {
        let name = kind.to_lowercase();
        let search = |known: &[Resource]| {
            known
                .iter()
                .find(|resource| resource.names.contains(&name))
                .cloned()
        };
        let mut known = lock(&self.resources);
        if search(&known).is_none() {
            *known = self.discover()?;
        }
        search(&known).ok_or_else(|| ApiError {
            code: 404,
            message: format!("the server has no kind {kind:?}"),
        })
    }

    fn discover(&self) -> Result<Vec<Resource>, ApiError> {
        let groups = self.request("GET", "/apis", None)?;
        let versions = items(&groups["groups"])
            .iter()
            .flat_map(|group| items(&group["versions"]));
        let mut resources = Vec::new();
        for api_version in ["v1"]
            .into_iter()
            .chain(versions.map(|version| text(&version["groupVersion"])))
        {
            // A group is listed a moment before it is served.
            let list = self
                .request("GET", &root(api_version), None)
                .unwrap_or_default();
            for entry in items(&list["resources"])
                .iter()
                .filter(|entry| !text(&entry["name"]).contains('/'))
            {
                let names = [&entry["kind"], &entry["name"]]
                    .into_iter()
                    .chain(items(&entry["shortNames"]));
                let names = names.map(|name| text(name).to_lowercase());
                resources.push(Resource {
                    names: names
                        .flat_map(|name| [format!("{name}.{}", group(api_version)), name])
                        .collect(),
                    api_version: api_version.into(),
                    plural: text(&entry["name"]).into(),
                    namespaced: entry["namespaced"] == true,
                });
            }
        }
        Ok(resources)
    }
}

fn group(api_version: &str) -> &str {
    api_version.split_once('/').map_or("", |(group, _)| group)
}

fn root(api_version: &str) -> String {
    format!(
        "/{}/{api_version}",
        if group(api_version).is_empty() {
            "api"
        } else {
            "apis"
        }
    )
}

#[track_caller]
pub(crate) fn must<T>(outcome: Result<T, impl std::fmt::Display>) -> T {
    match outcome {
        Ok(value) => value,
        Err(error) => panic!("{error:#}"),
    }
}

pub(crate) fn connect(kubeconfig: &str) -> anyhow::Result<kube::Client> {
    RUNTIME.block_on(async {
        let kubeconfig = Kubeconfig::from_yaml(kubeconfig)?;
        let mut config =
            kube::Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?;
        config.default_retry = false;
        config.proxy_url = None;
        Ok(config.try_into()?)
    })
}

pub(crate) async fn send(
    client: &kube::Client,
    method: &str,
    path: &str,
    body: Option<(&str, &Value)>,
) -> Result<Vec<u8>, ApiError> {
    let failure = |code, reason: &dyn std::fmt::Display| ApiError {
        code,
        message: format!("{method} {path}: {reason:#}"),
    };
    let exchange = async {
        let (content_type, body) = body.map_or((JSON, String::new()), |(format, body)| {
            (format, body.to_string())
        });
        let request = http::Request::builder()
            .method(method)
            .uri(path)
            .header("content-type", content_type);
        let response = client.send(request.body(body.into_bytes().into())?).await?;
        anyhow::Ok((
            response.status(),
            response.into_body().collect_bytes().await?,
        ))
    };
    let outcome = tokio::time::timeout(DEADLINE, exchange)
        .await
        .map_err(|error| failure(0, &error))?;
    let (status, reply) = outcome.map_err(|error| failure(0, &error))?;
    if !status.is_success() {
        return Err(failure(
            status.as_u16(),
            &format!("{status}: {}", String::from_utf8_lossy(&reply)),
        ));
    }
    Ok(reply.into())
}

//! From kubectl's flags and kubeconfig to a client.

use std::{path::PathBuf, time::Duration};

use kube::config::{
    AuthInfo, Cluster as Endpoint, Context, ExecInteractiveMode, KubeConfigOptions, Kubeconfig,
    NamedAuthInfo, NamedCluster, NamedContext,
};

use super::{Cluster, error::root_cause, outbound::Outbound, transport};
use crate::api::{Span, check_name};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const INSIDE: &str = "(in cluster)";
const MERGED: &str = "merged";

// kubectl hands a plugin its connection flags unparsed.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The namespace; the default is the context's
    #[arg(short, long, global = true)]
    pub namespace: Option<String>,
    /// The kubeconfig context to use
    #[arg(long, global = true)]
    pub context: Option<String>,
    /// The kubeconfig file, in place of $KUBECONFIG or ~/.kube/config
    #[arg(long, global = true, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig cluster to use
    #[arg(long, global = true, hide_short_help = true)]
    cluster: Option<String>,
    /// The kubeconfig user to use
    #[arg(long, global = true, hide_short_help = true)]
    user: Option<String>,
    /// The address of the API server
    #[arg(short, long, global = true, hide_short_help = true, value_name = "URL")]
    server: Option<String>,
    /// A bearer token
    #[arg(long, global = true, hide_short_help = true)]
    token: Option<String>,
    /// The user name for basic authentication
    #[arg(long, global = true, hide_short_help = true)]
    username: Option<String>,
    /// The password for basic authentication
    #[arg(long, global = true, hide_short_help = true)]
    password: Option<String>,
    /// The user to impersonate
    #[arg(
        long = "as",
        global = true,
        hide_short_help = true,
        value_name = "USER"
    )]
    impersonate: Option<String>,
    /// The UID to impersonate
    #[arg(long, global = true, hide_short_help = true, value_name = "UID")]
    as_uid: Option<String>,
    /// A group to impersonate; may be repeated
    #[arg(long, global = true, hide_short_help = true, value_name = "GROUP")]
    as_group: Vec<String>,
    /// The file with the certificate authority
    #[arg(long, global = true, hide_short_help = true, value_name = "FILE")]
    certificate_authority: Option<String>,
    /// The file with the client certificate
    #[arg(long, global = true, hide_short_help = true, value_name = "FILE")]
    client_certificate: Option<String>,
    /// The file with the client key
    #[arg(long, global = true, hide_short_help = true, value_name = "FILE")]
    client_key: Option<String>,
    /// Do not check the server's certificate
    #[arg(long, global = true, hide_short_help = true, value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    insecure_skip_tls_verify: Option<bool>,
    /// The name to expect in the server's certificate
    #[arg(long, global = true, hide_short_help = true, value_name = "NAME")]
    tls_server_name: Option<String>,
    /// How long one request may take; 0 means the default, 10s
    #[arg(long, global = true, hide_short_help = true, value_name = "DURATION", value_parser = seconds_or_span)]
    request_timeout: Option<Span>,
    /// Accepted as kubectl does; replies are never compressed
    #[arg(long, global = true, hide_short_help = true, value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    disable_compression: Option<bool>,
    /// Accepted as kubectl does; nothing is cached on disk
    #[arg(long, global = true, hide_short_help = true, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    #[command(flatten)]
    pub outbound: Outbound,
}

/// kubectl reads a bare number as seconds.
fn seconds_or_span(text: &str) -> Result<Span, String> {
    if text.bytes().all(|it| it.is_ascii_digit()) {
        format!("{text}s").parse()
    } else {
        text.parse()
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error(
        "no kubeconfig found at {0}; point KUBECONFIG or --kubeconfig at the file that kubectl uses"
    )]
    NoKubeconfig(String),
    #[error("cannot read the kubeconfig {0}: {1}")]
    Unreadable(String, String),
    #[error(
        "the kubeconfig has no current context; choose one with --context, or `kubectl config use-context`"
    )]
    NoContext,
    #[error("the kubeconfig has no {0} {1:?}")]
    Missing(&'static str, String),
    #[error("invalid namespace: {0}")]
    Namespace(String),
    #[error("cannot connect with context {0:?}: {1}")]
    Client(String, String),
}

impl Connection {
    /// `interactive` lets a credential plugin use the terminal. It must not while the dashboard has it.
    pub async fn open(&self, interactive: bool) -> Result<Cluster, ConnectError> {
        let (mut config, context) = match self.load()? {
            Ok(file) => self.configure(file).await?,
            Err(_) if self.server.is_some() => self.configure(Kubeconfig::default()).await?,
            Err(missing) => (
                kube::Config::incluster().map_err(|_| missing)?,
                INSIDE.to_owned(),
            ),
        };
        if let Some(exec) = config.auth_info.exec.as_mut().filter(|_| !interactive) {
            exec.interactive_mode = Some(ExecInteractiveMode::Never);
        }
        let namespace = self
            .namespace
            .clone()
            .filter(|it| !it.is_empty())
            .unwrap_or_else(|| config.default_namespace.clone());
        check_name(&namespace, 63).map_err(ConnectError::Namespace)?;
        let timeout = self
            .request_timeout
            .map(|it| it.0)
            .filter(|it| !it.is_zero())
            .unwrap_or(DEFAULT_TIMEOUT);
        let server = config
            .cluster_url
            .to_string()
            .trim_end_matches('/')
            .to_owned();
        let client = transport::client(config, timeout)
            .map_err(|error| ConnectError::Client(context.clone(), root_cause(&*error)))?;
        let mut cluster = Cluster::new(client, server, context, namespace, timeout);
        (cluster.is_inside, cluster.outbound) =
            (*cluster.context == *INSIDE, self.outbound.clone().into());
        Ok(cluster)
    }

    /// The context's, with no request made.
    pub fn default_namespace(&self) -> String {
        let of_context = self.load().ok().and_then(Result::ok).and_then(|file| {
            let name = self.context.clone().or(file.current_context)?;
            file.contexts
                .into_iter()
                .find(|it| it.name == name)?
                .context?
                .namespace
        });
        of_context
            .filter(|it| !it.is_empty())
            .unwrap_or_else(|| "default".to_owned())
    }

    /// The inner error means that there is no file at all. As kubectl does, this passes over the
    /// missing files of a list.
    pub fn load(&self) -> Result<Result<Kubeconfig, ConnectError>, ConnectError> {
        let listed = std::env::var_os("KUBECONFIG").filter(|it| !it.is_empty());
        let paths: Vec<PathBuf> = match (&self.kubeconfig, listed) {
            (Some(path), _) if !path.exists() => {
                return Err(ConnectError::NoKubeconfig(path.display().to_string()));
            }
            (Some(path), _) => vec![path.clone()],
            (None, Some(list)) => std::env::split_paths(&list).collect(),
            (None, None) => vec![
                std::env::home_dir()
                    .unwrap_or_default()
                    .join(".kube")
                    .join("config"),
            ],
        };
        let mut merged: Option<Kubeconfig> = None;
        for path in paths.iter().filter(|path| path.exists()) {
            let unreadable = |error| {
                ConnectError::Unreadable(
                    path.display().to_string(),
                    first_line(&root_cause(&error)),
                )
            };
            let file = Kubeconfig::read_from(path).map_err(unreadable)?;
            merged = Some(merged.unwrap_or_default().merge(file).map_err(unreadable)?);
        }
        let places = paths
            .iter()
            .map(|path| path.display().to_string())
            .collect::<Vec<_>>()
            .join(" or ");
        Ok(merged.ok_or(ConnectError::NoKubeconfig(places)))
    }

    async fn configure(&self, file: Kubeconfig) -> Result<(kube::Config, String), ConnectError> {
        let name = self
            .context
            .clone()
            .or(file.current_context)
            .filter(|it| !it.is_empty());
        let context = match &name {
            Some(name) => {
                let found = file.contexts.into_iter().find(|it| it.name == *name);
                found
                    .and_then(|it| it.context)
                    .ok_or_else(|| ConnectError::Missing("context", name.clone()))?
            }
            None if self.server.is_some() || self.cluster.is_some() => Context::default(),
            None => return Err(ConnectError::NoContext),
        };
        let cluster_name = self.cluster.as_ref().unwrap_or(&context.cluster);
        let endpoint = match file
            .clusters
            .into_iter()
            .find(|it| it.name == *cluster_name)
        {
            Some(found) => found.cluster.unwrap_or_default(),
            None if self.server.is_some() && self.cluster.is_none() => Endpoint::default(),
            None => return Err(ConnectError::Missing("cluster", cluster_name.clone())),
        };
        let user = file
            .auth_infos
            .into_iter()
            .find(|it| Some(&it.name) == self.user.as_ref().or(context.user.as_ref()));
        if let (None, Some(name)) = (&user, &self.user) {
            return Err(ConnectError::Missing("user", name.clone()));
        }
        let user = user.and_then(|it| it.auth_info).unwrap_or_default();

        // A flag can point elsewhere than the context does, and the dashboard must not hide that.
        let title = self
            .server
            .clone()
            .or(self.cluster.clone())
            .or(name)
            .unwrap_or_default();
        let context = Context {
            cluster: MERGED.into(),
            user: Some(MERGED.into()),
            ..context
        };
        let merged = Kubeconfig {
            clusters: vec![NamedCluster {
                name: MERGED.into(),
                cluster: Some(self.endpoint(endpoint)),
                ..Default::default()
            }],
            auth_infos: vec![NamedAuthInfo {
                name: MERGED.into(),
                auth_info: Some(self.credentials(user)),
                ..Default::default()
            }],
            contexts: vec![NamedContext {
                name: MERGED.into(),
                context: Some(context),
                ..Default::default()
            }],
            current_context: Some(MERGED.into()),
            ..Kubeconfig::default()
        };
        let config =
            kube::Config::from_custom_kubeconfig(merged, &KubeConfigOptions::default()).await;
        Ok((
            config.map_err(|error| ConnectError::Client(title.clone(), error.to_string()))?,
            title,
        ))
    }

    fn endpoint(&self, mut endpoint: Endpoint) -> Endpoint {
        if let Some(server) = &self.server {
            endpoint.server = Some(if server.contains("://") {
                server.clone()
            } else {
                format!("https://{server}")
            });
        }
        if self.certificate_authority.is_some() || self.insecure_skip_tls_verify == Some(true) {
            endpoint.certificate_authority = self.certificate_authority.clone();
            endpoint.certificate_authority_data = None;
            endpoint.insecure_skip_tls_verify = None;
        }
        endpoint.insecure_skip_tls_verify = self
            .insecure_skip_tls_verify
            .or(endpoint.insecure_skip_tls_verify);
        endpoint.tls_server_name = self.tls_server_name.clone().or(endpoint.tls_server_name);
        endpoint
    }

    fn credentials(&self, mut user: AuthInfo) -> AuthInfo {
        if self.token.is_some() || self.username.is_some() {
            (user.exec, user.auth_provider, user.token_file) = (None, None, None);
            user.token = self.token.clone().map(Into::into);
            user.username = self.username.clone();
            user.password = self.password.clone().map(Into::into);
        }
        if self.client_certificate.is_some() {
            (user.client_certificate, user.client_certificate_data) =
                (self.client_certificate.clone(), None);
        }
        if self.client_key.is_some() {
            (user.client_key, user.client_key_data) = (self.client_key.clone(), None);
        }
        user.impersonate = self.impersonate.clone().or(user.impersonate);
        user.impersonate_uid = self.as_uid.clone().or(user.impersonate_uid);
        if !self.as_group.is_empty() {
            user.impersonate_groups = Some(self.as_group.clone());
        }
        user
    }
}

/// The rest of a parser's message quotes the file, which holds credentials.
fn first_line(text: &str) -> String {
    text.lines().next().unwrap_or_default().to_owned()
}

//! From kubectl's connection flags and the kubeconfig to a [`Cluster`].

use std::{path::PathBuf, rc::Rc, time::Duration};

use kube::config::{
    AuthInfo, Cluster as Endpoint, Context, ExecInteractiveMode, KubeConfigOptions, Kubeconfig,
    NamedAuthInfo, NamedCluster, NamedContext,
};
use reqwest::Url;

use super::{failure::Failure, output};
use crate::{
    api::{Span, check_name},
    cluster::{
        Cluster,
        outbound::{self, AllowedUrl, Outbound},
        root_cause, without_userinfo,
    },
    text::Place,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// Shown in place of a context's name.
const IN_CLUSTER: &str = "(in cluster)";
/// The name of each entry in the kubeconfig that is built from the file and the flags.
const MERGED: &str = "merged";

// kubectl passes its connection flags to a plugin unparsed, so they are all repeated here.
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
    pub cluster: Option<String>,
    /// The kubeconfig user to use
    #[arg(long, global = true, hide_short_help = true)]
    pub user: Option<String>,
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
    #[arg(long, global = true, hide_short_help = true, value_name = "DURATION")]
    #[arg(value_parser = seconds_or_span)]
    request_timeout: Option<Span>,
    /// Accepted as kubectl does; replies are never compressed
    #[arg(long, global = true, hide_short_help = true, value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    disable_compression: Option<bool>,
    /// Accepted as kubectl does; nothing is cached on disk
    #[arg(long, global = true, hide_short_help = true, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    #[command(flatten)]
    pub outbound: OutboundFlags,
    #[command(flatten)]
    pub credit: CreditFlags,
}

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "History")]
pub struct CreditFlags {
    /// The person that a pipeline acts for. It is recorded beside the pipeline's own user
    #[arg(long, global = true, hide_short_help = true, value_name = "PERSON")]
    by: Option<String>,
    /// The commit, pull request or ticket behind a release
    #[arg(long, global = true, hide_short_help = true, value_name = "TEXT")]
    change: Option<String>,
}

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Checks")]
pub struct OutboundFlags {
    /// Send every Prometheus query here, in place of the URL in the Rollout
    #[arg(long, global = true, hide_short_help = true, value_name = "URL", value_parser = http_url)]
    prometheus: Option<Url>,
    /// Let checks and notifications call only URLs that begin so, such as
    /// https://*.example.com/hooks, or any for `*`; may be repeated. A driver of other people's
    /// Rollouts calls none without it
    #[arg(long = "allow-url", global = true, hide_short_help = true)]
    #[arg(value_name = "URL", value_parser = allowed_url)]
    allowed: Vec<AllowedUrl>,
    /// Look here for the shared checks that a Rollout's own namespace does not have
    #[arg(long, global = true, hide_short_help = true, value_name = "NAMESPACE")]
    #[arg(value_parser = namespace_name)]
    pub checks_namespace: Option<String>,
    /// Whether no `--allow-url` means no URL, and not any.
    #[arg(skip)]
    pub deny_by_default: bool,
}

impl OutboundFlags {
    /// The same flags as arguments, for the controller's Deployment.
    pub fn to_args(&self) -> impl Iterator<Item = String> {
        let allowed = self.allowed.iter().map(|allowed| match allowed {
            AllowedUrl::Any => "--allow-url=*".to_owned(),
            AllowedUrl::Under(url) => format!("--allow-url={url}"),
        });
        let prometheus = self.prometheus.iter();
        let shared = self.checks_namespace.iter();
        allowed
            .chain(prometheus.map(|url| format!("--prometheus={url}")))
            .chain(shared.map(|name| format!("--checks-namespace={name}")))
    }

    fn policy(&self) -> Outbound {
        let mut allowed = self.allowed.clone();
        if allowed.is_empty() && !self.deny_by_default {
            allowed.push(AllowedUrl::Any);
        }
        Outbound {
            prometheus: self.prometheus.clone(),
            allowed,
        }
    }
}

fn namespace_name(name: &str) -> Result<String, String> {
    check_name(name, 63).map(|()| name.to_owned())
}

fn check_namespace(name: &str) -> Result<(), Failure> {
    check_name(name, 63).map_err(|why| Failure::usage(format!("invalid namespace: {why}")))
}

fn http_url(text: &str) -> Result<Url, &'static str> {
    outbound::http_url(text).ok_or("it is not an http or https URL")
}

fn allowed_url(text: &str) -> Result<AllowedUrl, &'static str> {
    match text {
        "*" => Ok(AllowedUrl::Any),
        _ => http_url(text).map(AllowedUrl::Under),
    }
}

/// kubectl reads a bare number as seconds.
fn seconds_or_span(text: &str) -> Result<Span, String> {
    if text.bytes().all(|it| it.is_ascii_digit()) {
        format!("{text}s").parse()
    } else {
        text.parse()
    }
}

fn no_kubeconfig(paths: &[PathBuf]) -> Failure {
    let paths: Vec<_> = paths.iter().map(|path| path.to_string_lossy()).collect();
    Failure::error(format!(
        "no kubeconfig found at {}; point KUBECONFIG or --kubeconfig at the file that kubectl uses",
        paths.join(" or ")
    ))
}

fn missing(entry: &str, name: &str) -> Failure {
    Failure::error(format!("the kubeconfig has no {entry} {name:?}"))
}

fn cannot_connect(context: &str, why: &str) -> Failure {
    Failure::error(format!("cannot connect with context {context:?}: {why}"))
}

fn forbid_prompts(config: &mut kube::Config) {
    if let Some(exec) = &mut config.auth_info.exec {
        exec.interactive_mode = Some(ExecInteractiveMode::Never);
    }
}

impl Connection {
    /// A credential plugin may use the terminal, to have the user log in.
    pub async fn open(&self) -> Result<Cluster, Failure> {
        let (config, context) = self.config().await?;
        let cluster = self.finish(Cluster::new(config, &context, self.timeout()), &context)?;
        output::aim_hints_at(cluster.place_of(&cluster.namespace));
        Ok(cluster)
    }

    /// A credential plugin must keep off the terminal, as while the dashboard has it.
    pub async fn open_without_prompts(&self) -> Result<Cluster, Failure> {
        let (mut config, context) = self.config().await?;
        forbid_prompts(&mut config);
        self.finish(Cluster::new(config, &context, self.timeout()), &context)
    }

    /// For one of several contexts. Its credential plugin may not prompt, and holds up nothing else
    /// however long it takes.
    pub async fn open_in_background(&self) -> Result<Cluster, Failure> {
        let (mut config, context) = self.config().await?;
        forbid_prompts(&mut config);
        let cluster = Cluster::new_in_background(config, &context, self.timeout()).await;
        self.finish(cluster, &context)
    }

    /// Like [`Self::open_in_background`], but the login gets only as long as a request does.
    pub async fn open_in_time(&self) -> Result<Cluster, Failure> {
        let timeout = self.timeout();
        match tokio::time::timeout(timeout, self.open_in_background()).await {
            Ok(outcome) => outcome,
            Err(_) => {
                let why =
                    format!("its credential plugin did not end within {timeout:?}; log in first");
                Err(cannot_connect(self.context_name(), &why))
            }
        }
    }

    /// A connection for each of these contexts, which the user gave with `flag`. It sends no request.
    pub fn for_contexts(&self, names: &[String], flag: &str) -> Result<Vec<Self>, Failure> {
        if let Some(other) = self.flag_for_one_cluster() {
            return Err(Failure::usage(format!(
                "{other} is for one cluster, and cannot be used with {flag}"
            ))
            .hint("Each context takes its server and its login from the kubeconfig."));
        }
        let file = self.load()?;
        let file = file.ok_or_else(|| no_kubeconfig(&self.kubeconfig_paths()))?;
        let mut connections: Vec<Self> = Vec::new();
        for name in names {
            if !file.contexts.iter().any(|it| it.name == *name) {
                return Err(Failure::usage(format!(
                    "{flag}: the kubeconfig has no context {name:?}"
                ))
                .hint("`kubectl config get-contexts` lists them."));
            }
            if connections.iter().any(|it| it.context_name() == name) {
                return Err(Failure::usage(format!(
                    "{flag}: the context {name:?} is named twice"
                )));
            }
            let connection = Self {
                context: Some(name.clone()),
                ..self.clone()
            };
            connections.push(connection);
        }
        if let Some(namespace) = self.namespace.as_ref().filter(|it| !it.is_empty()) {
            check_namespace(namespace)?;
        }
        Ok(connections)
    }

    /// What `--context` or [`Self::for_contexts`] has named. Empty for the current context.
    pub fn context_name(&self) -> &str {
        self.context.as_deref().unwrap_or_default()
    }

    /// The first flag that would send every context to one server, or one credential to every server.
    fn flag_for_one_cluster(&self) -> Option<&'static str> {
        let all = [
            ("--context", &self.context),
            ("--cluster", &self.cluster),
            ("--user", &self.user),
            ("--server", &self.server),
            ("--token", &self.token),
            ("--username", &self.username),
            ("--password", &self.password),
            ("--client-certificate", &self.client_certificate),
            ("--client-key", &self.client_key),
            ("--certificate-authority", &self.certificate_authority),
            ("--tls-server-name", &self.tls_server_name),
        ];
        let (flag, _) = all.into_iter().find(|(_, value)| value.is_some())?;
        Some(flag)
    }

    /// The client's configuration, and what to call the context.
    async fn config(&self) -> Result<(kube::Config, String), Failure> {
        let (mut config, context) = match self.load()? {
            Some(file) => self.configure(file).await?,
            None if self.server.is_some() => self.configure(Kubeconfig::default()).await?,
            None => match kube::Config::incluster() {
                Ok(config) => (config, IN_CLUSTER.to_owned()),
                Err(_) => return Err(no_kubeconfig(&self.kubeconfig_paths())),
            },
        };
        if let Some(namespace) = self.namespace.as_ref().filter(|it| !it.is_empty()) {
            config.default_namespace.clone_from(namespace);
        }
        check_namespace(&config.default_namespace)?;
        Ok((config, context))
    }

    /// The deadline of each request.
    fn timeout(&self) -> Duration {
        match self.request_timeout {
            Some(Span(timeout)) if !timeout.is_zero() => timeout,
            _ => DEFAULT_TIMEOUT,
        }
    }

    /// Gives a new connection the settings of the flags.
    fn finish(&self, new: Result<Cluster, String>, context: &str) -> Result<Cluster, Failure> {
        let mut cluster = new.map_err(|why| cannot_connect(context, &why))?;
        cluster.is_inside = context == IN_CLUSTER;
        cluster.checks_namespace = self.outbound.checks_namespace.clone();
        cluster.outbound = self.outbound.policy().into();
        // Those flags say where to go, and a context would say otherwise.
        let has_context = !cluster.is_inside && self.server.is_none() && self.cluster.is_none();
        cluster.place = Rc::new(Place {
            namespace: None,
            context: has_context.then(|| context.to_owned()),
            kubeconfig: self.kubeconfig.as_ref().map(|it| it.display().to_string()),
        });
        let given = |text: &Option<String>| text.clone().filter(|it| !it.trim().is_empty());
        (cluster.person, cluster.change) = (given(&self.credit.by), given(&self.credit.change));
        Ok(cluster)
    }

    /// Where the flags and the kubeconfig lead, for a command that does not connect.
    pub fn place(&self) -> Place {
        let namespace = self.namespace.clone().filter(|it| !it.is_empty());
        Place {
            namespace: Some(namespace.unwrap_or_else(|| self.default_namespace())),
            context: Some(self.current_context()).filter(|it| !it.is_empty()),
            kubeconfig: self.kubeconfig.as_ref().map(|it| it.display().to_string()),
        }
    }

    /// That of `--context`, or else the kubeconfig's. Empty if there is none.
    pub fn current_context(&self) -> String {
        let of_file = || self.load().ok()??.current_context;
        self.context.clone().or_else(of_file).unwrap_or_default()
    }

    /// The same for another namespace, or with None for each context's own.
    pub fn in_namespace(&self, namespace: Option<String>) -> Self {
        Self {
            namespace,
            ..self.clone()
        }
    }

    /// The same, even if someone changes the kubeconfig's current context before it connects.
    pub fn pinned(self) -> Self {
        Self {
            context: Some(self.current_context()).filter(|it| !it.is_empty()),
            ..self
        }
    }

    pub fn without_context(self) -> Self {
        Self {
            context: None,
            ..self
        }
    }

    /// The context's namespace. It sends no request.
    pub fn default_namespace(&self) -> String {
        let of_context = self.load().ok().flatten().and_then(|file| {
            let name = self.context.clone().or(file.current_context)?;
            let named = file.contexts.into_iter().find(|it| it.name == name)?;
            named.context?.namespace
        });
        of_context
            .filter(|it| !it.is_empty())
            .unwrap_or_else(|| "default".to_owned())
    }

    /// The flags that were given and that choose a server or an identity without a kubeconfig.
    pub fn overrides(&self) -> Vec<&'static str> {
        let all = [
            ("--server", self.server.is_some()),
            ("--token", self.token.is_some()),
            ("--username", self.username.is_some()),
            ("--as", self.impersonate.is_some()),
            ("--client-certificate", self.client_certificate.is_some()),
        ];
        let given = all.into_iter().filter(|(_, is_given)| *is_given);
        given.map(|(flag, _)| flag).collect()
    }

    pub fn kubeconfig_paths(&self) -> Vec<PathBuf> {
        let list = std::env::var_os("KUBECONFIG").filter(|it| !it.is_empty());
        let home = std::env::home_dir().unwrap_or_default();
        match (&self.kubeconfig, list) {
            (Some(path), _) => vec![path.clone()],
            (None, Some(list)) => std::env::split_paths(&list).collect(),
            (None, None) => vec![home.join(".kube").join("config")],
        }
    }

    /// Merges the kubeconfig files. None if there is no file at all. As in kubectl, a missing file
    /// is an error only if `--kubeconfig` names it.
    pub fn load(&self) -> Result<Option<Kubeconfig>, Failure> {
        let paths = self.kubeconfig_paths();
        if self.kubeconfig.as_ref().is_some_and(|path| !path.exists()) {
            return Err(no_kubeconfig(&paths));
        }
        let mut merged: Option<Kubeconfig> = None;
        for path in paths.iter().filter(|path| path.exists()) {
            let unreadable = |error| {
                // After its first line, the parser's message quotes the file and its credentials.
                let cause = root_cause(&error);
                let why = cause.lines().next().unwrap_or_default();
                let path = path.display();
                Failure::error(format!("cannot read the kubeconfig {path}: {why}"))
            };
            let file = Kubeconfig::read_from(path).map_err(unreadable)?;
            merged = Some(merged.unwrap_or_default().merge(file).map_err(unreadable)?);
        }
        Ok(merged)
    }

    /// Picks the context, cluster and user from `file`, and lets the flags override them.
    async fn configure(&self, file: Kubeconfig) -> Result<(kube::Config, String), Failure> {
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
                    .ok_or_else(|| missing("context", name))?
            }
            None if self.server.is_some() || self.cluster.is_some() => Context::default(),
            None => {
                return Err(Failure::error(
                    "the kubeconfig has no current context; choose one with --context, or \
                     `kubectl config use-context`",
                ));
            }
        };
        let cluster_name = self.cluster.as_ref().unwrap_or(&context.cluster);
        let endpoint = match file
            .clusters
            .into_iter()
            .find(|it| it.name == *cluster_name)
        {
            Some(found) => found.cluster.unwrap_or_default(),
            None if self.server.is_some() && self.cluster.is_none() => Endpoint::default(),
            None => return Err(missing("cluster", cluster_name)),
        };
        let user = file
            .auth_infos
            .into_iter()
            .find(|it| Some(&it.name) == self.user.as_ref().or(context.user.as_ref()));
        if let (None, Some(name)) = (&user, &self.user) {
            return Err(missing("user", name));
        }
        let user = user.and_then(|it| it.auth_info).unwrap_or_default();

        // `--server` or `--cluster` may point away from the context, so show the flag in its place.
        let title = self
            .server
            .as_deref()
            .map(without_userinfo)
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
        let config = kube::Config::from_custom_kubeconfig(merged, &KubeConfigOptions::default())
            .await
            .map_err(|error| cannot_connect(&title, &error.to_string()))?;
        Ok((config, title))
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
            user.exec = None;
            user.auth_provider = None;
            user.token_file = None;
            user.token = self.token.clone().map(Into::into);
            user.username = self.username.clone();
            user.password = self.password.clone().map(Into::into);
        }
        if self.client_certificate.is_some() {
            user.client_certificate = self.client_certificate.clone();
            user.client_certificate_data = None;
        }
        if self.client_key.is_some() {
            user.client_key = self.client_key.clone();
            user.client_key_data = None;
        }
        user.impersonate = self.impersonate.clone().or(user.impersonate);
        user.impersonate_uid = self.as_uid.clone().or(user.impersonate_uid);
        if !self.as_group.is_empty() {
            user.impersonate_groups = Some(self.as_group.clone());
        }
        user
    }
}

//! A running cluster, and how it is brought up.

use std::ffi::OsStr;
use std::net::Ipv4Addr;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};

use crate::api::{self, Api, must};
use crate::control::{Control, Order, Port};
use crate::control_plane::{self, API_PORT, Process};
use crate::credentials::{ADMIN, CERTIFICATE, Credentials, INNER_KUBECONFIG};
use crate::node::{self, Nodes, cgroups::Cgroups};
use crate::state::StateDir;
use crate::wait::{PATIENCE, poll};
use crate::{Audited, Kinds, Namespace, audit, inside, items, programs, text};

/// A handle to a cluster, which stops when the last handle goes or this process ends. It is also an [`Api`] on the
/// namespace `default`.
#[derive(Clone)]
pub struct Cluster {
    api: Api,
    pub(crate) host: Arc<Host>,
}

/// The namespaces, and the means to run things in them. Fields are dropped in order: processes before their files.
pub(crate) struct Host {
    pub control: Control,
    pub credentials: Credentials,
    api_port: Port,
    kinds: Kinds,
    audited: bool,
    pub nodes: Nodes,
    folders: Vec<PathBuf>,
    pub state: StateDir,
}

impl Host {
    pub fn program(&self, name: &str) -> Result<PathBuf> {
        programs::find(&self.folders, name)
            .with_context(|| format!("the sandbox has no program {name:?}"))
    }

    pub fn start(&self, name: &str, Process { program, args, env }: Process) -> Result<()> {
        let program = self.program(program)?;
        self.control.order(&Order::Start {
            name: name.into(),
            program,
            args,
            env,
        })
    }

    pub fn start_alone(&self, process: Process) -> Result<()> {
        self.start(process.program, process)
    }

    /// Polls until `probe` succeeds, and gives up early if a process has died.
    pub fn wait<T>(&self, what: &str, mut probe: impl FnMut() -> Result<T>) -> Result<T> {
        let outcome = poll(PATIENCE * 2, || match self.control.order(&Order::Check) {
            Ok(()) => probe().map(Ok),
            Err(death) => Ok(Err(death)),
        });
        outcome
            .flatten()
            .with_context(|| format!("cannot wait for {what}"))
    }

    pub fn server(&self) -> String {
        format!("https://{}", self.api_port.address)
    }
}

impl Cluster {
    /// Fetches the programs if need be, and returns once the control plane is at work.
    pub fn start() -> Result<Self> {
        Self::start_with(Kinds::Standard)
    }

    /// As [`Self::start`], with other custom kinds.
    pub fn start_with(kinds: Kinds) -> Result<Self> {
        Self::bring_up(kinds, false, Nodes::StandIn)
    }

    /// As [`Self::start`], with an API server that keeps an [audit log](Self::audit).
    pub fn start_audited() -> Result<Self> {
        Self::bring_up(Kinds::Standard, true, Nodes::StandIn)
    }

    /// As [`Self::start`], with one real node in place of the stand-in kubelet. It needs root.
    pub fn start_with_real_node() -> Result<Self> {
        node::check_machine()?;
        Self::bring_up(Kinds::Standard, false, Nodes::Real)
    }

    fn bring_up(kinds: Kinds, audited: bool, nodes: Nodes) -> Result<Self> {
        let state = StateDir::create()?;
        std::fs::write(
            state.path().join(audit::POLICY),
            audit::policy().to_string(),
        )?;
        // Before the programs, so that nobody downloads them only to learn that they cannot run.
        let control = Control::launch(state.path(), nodes)?;
        let host = Host {
            folders: programs::provide(nodes)?,
            credentials: Credentials::create(state.path())?,
            api_port: control.forward((Ipv4Addr::LOCALHOST, API_PORT).into())?,
            kinds,
            audited,
            nodes,
            control,
            state,
        };
        let inner =
            host.credentials
                .kubeconfig(&format!("https://127.0.0.1:{API_PORT}"), ADMIN, "default");
        let outer = host
            .credentials
            .kubeconfig(&host.server(), ADMIN, "default");
        std::fs::write(host.state.path().join(INNER_KUBECONFIG), inner)?;
        std::fs::write(host.state.path().join("kubeconfig"), &outer)?;

        if nodes == Nodes::Real {
            // Before any process has a file open, which would keep a mount from becoming read-only.
            let busybox = host.program("busybox")?;
            host.control.order(&Order::PrepareNode { busybox })?;
        }
        host.start_alone(control_plane::etcd())?;
        host.start_alone(control_plane::api_server(kinds, audited, nodes))?;
        let api = host.wait("the API server", || {
            // Connecting anew each time, as the certificate is only now being written.
            let api = Api::new(api::connect(&outer)?);
            api.request("GET", "/readyz", None)?;
            Ok(api)
        })?;

        // The garbage collector looks for new kinds only twice a minute, so these come before it.
        let definitions = kinds.definitions()?;
        for definition in &definitions {
            api.try_apply(definition)?;
        }
        for spec in definitions.iter().map(|definition| &definition["spec"]) {
            let served = items(&spec["versions"])
                .iter()
                .find(|version| version["served"] == true);
            let version = text(&served.context("a definition serves no version")?["name"]);
            let plural = &spec["names"]["plural"];
            host.wait(text(plural), || {
                let list = api.request(
                    "GET",
                    &format!("/apis/{}/{version}", text(&spec["group"])),
                    None,
                )?;
                ensure!(
                    items(&list["resources"])
                        .iter()
                        .any(|it| it["name"] == *plural),
                    "it is not served"
                );
                Ok(())
            })?;
        }
        if kinds != Kinds::OldGatewayApi {
            host.wait("the Gateway API", || {
                Ok(api.try_apply(&crate::gateway::class())?)
            })?;
        }
        host.start_alone(control_plane::controller_manager(kinds))?;
        host.start_alone(control_plane::scheduler())?;
        match nodes {
            Nodes::StandIn => {
                for node in inside::nodes() {
                    api.request("POST", "/api/v1/nodes", Some((api::JSON, &node)))?;
                }
                host.control.order(&Order::RunKubelet)?;
            }
            Nodes::Real => node::start(&host, &api)?,
        }
        if kinds == Kinds::Autoscalers {
            for object in inside::usage::registration() {
                api.try_apply(&object)?;
            }
            host.wait("the pods' usage", || {
                Ok(api.request("GET", "/apis/metrics.k8s.io/v1beta1", None)?)
            })?;
        }
        // The built-in `edit` role is empty until a controller has aggregated it.
        host.wait("the controller manager", || {
            let role = api.request(
                "GET",
                "/apis/rbac.authorization.k8s.io/v1/clusterroles/admin",
                None,
            )?;
            role["rules"]
                .to_string()
                .contains("replicasets")
                .then_some(())
                .ok_or(anyhow!("it has done nothing"))
        })?;
        Ok(Self {
            api,
            host: Arc::new(host),
        })
    }

    /// A new namespace, named `name`, or `name-2` and so on if that has been used.
    #[track_caller]
    pub fn namespace(&self, name: &str) -> Namespace {
        Namespace::create(self, name)
    }

    /// The folder with the cluster's files. It goes with the cluster.
    pub fn dir(&self) -> &Path {
        self.host.state.path()
    }

    /// The folders of a real node's cgroups.
    pub fn cgroups(&self) -> Vec<PathBuf> {
        Cgroups::of(self.dir()).folders().to_vec()
    }

    /// Gives a real node the image in an OCI archive, which must lie under [`Self::dir`].
    #[track_caller]
    pub fn load_image(&self, archive: &Path) {
        must(node::load_image(&self.host, archive));
    }

    /// A PEM file with the authority of the API server's certificate.
    pub fn authority(&self) -> PathBuf {
        self.dir().join(CERTIFICATE)
    }

    /// A client certificate that the API server accepts as `user` until then, and its key.
    #[track_caller]
    pub fn client_certificate(&self, user: &str, until: std::time::SystemTime) -> (String, String) {
        crate::api::must(self.host.credentials.authority.issue(user, until))
    }

    /// A certificate for a server named `host`, its key, and its private authority.
    #[track_caller]
    pub fn server_certificate(&self, host: &str) -> [String; 3] {
        must(self.host.credentials.authority.issue_for_host(host))
    }

    /// The administrator's kubeconfig file.
    pub fn kubeconfig(&self) -> PathBuf {
        self.dir().join("kubeconfig")
    }

    /// The path of one of the sandbox's programs, such as `kubectl`.
    #[track_caller]
    pub fn program(&self, name: &str) -> PathBuf {
        must(self.host.program(name))
    }

    /// A command that finds this cluster in `KUBECONFIG`, and the sandbox's `kubectl` and `helm` on its `PATH`. Its
    /// home is the cluster's folder, so the user's settings and caches stay out of it.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let inherited = std::env::var_os("PATH").unwrap_or_default();
        let path = self
            .host
            .folders
            .iter()
            .cloned()
            .chain(std::env::split_paths(&inherited));
        let mut command = Command::new(program);
        command.env("PATH", must(std::env::join_paths(path)));
        command
            .env("KUBECONFIG", self.kubeconfig())
            .env("HOME", self.dir());
        for name in [
            "HTTP_PROXY",
            "HTTPS_PROXY",
            "http_proxy",
            "https_proxy",
            "KUBERNETES_SERVICE_HOST",
            "HELM_NAMESPACE",
        ] {
            command.env_remove(name);
        }
        command
    }

    /// Every request of [`crate::USERS`] so far, and every change to a route, a Deployment, or what tells that a pod is ready.
    pub fn audit(&self) -> Result<Vec<Audited>> {
        self.audit_since(std::time::UNIX_EPOCH)
    }

    /// The same, for what was answered from then on.
    pub fn audit_since(&self, since: std::time::SystemTime) -> Result<Vec<Audited>> {
        let log = std::fs::read_to_string(self.dir().join(audit::LOG));
        audit::parse(&log.context("the cluster is not audited")?, since)
    }

    /// Kills the API server, runs `meanwhile`, and returns once a new one is ready. Every user of the cluster feels
    /// this, so a test should start one of its own for it.
    #[track_caller]
    pub fn restart_api_server(&self, meanwhile: impl FnOnce()) {
        let process =
            control_plane::api_server(self.host.kinds, self.host.audited, self.host.nodes);
        must(self.host.control.order(&Order::Stop {
            name: process.program.into(),
        }));
        meanwhile();
        must(self.host.start_alone(process));
        must(self.host.wait("the API server", || {
            Ok(self.request("GET", "/readyz", None)?)
        }));
    }
}

impl Deref for Cluster {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.api
    }
}

/// Runs a command that must succeed, and returns its standard output.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let line = format!(
        "{:?} {:?}",
        command.get_program(),
        command.get_args().collect::<Vec<_>>()
    );
    let output = must(
        command
            .output()
            .with_context(|| format!("cannot run {line}")),
    );
    let (stdout, stderr) = (
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr),
    );
    assert!(
        output.status.success(),
        "{line} ended with {}\n{stdout}{stderr}",
        output.status
    );
    stdout.into_owned()
}

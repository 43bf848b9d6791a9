//! Makes the supervisor's namespaces look like a machine of their own. None of it reaches the host.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::image::Layer;
use super::{NAME, cgroups, registry};
use crate::control_plane::{API_PORT, SERVICE_RANGE};
use crate::inside::{HOST, forward};
use crate::programs::{Packages, output_of};
use crate::state;

pub const BRIDGE: &str = "cni0";
pub const POD_RANGE: &str = "10.244.0.0/16";

/// Where the daemons keep things, whatever their flags say. Each starts empty, and is in memory.
const PRIVATE_FOLDERS: [&str; 3] = ["/run", "/var/lib", "/var/log"];

/// The kubelet sets these unless it finds them so, and they belong to no namespace. It is shown
/// plain files in their place.
const KUBELET_SYSCTLS: [(&str, &str); 6] = [
    ("kernel/keys/root_maxbytes", "25000000"),
    ("kernel/keys/root_maxkeys", "1000000"),
    ("kernel/panic", "10"),
    ("kernel/panic_on_oops", "1"),
    ("vm/overcommit_memory", "1"),
    ("vm/panic_on_oom", "0"),
];

pub fn prepare(state: &Path, busybox: &Path) -> Result<()> {
    for needed in [state, busybox] {
        ensure!(
            !PRIVATE_FOLDERS.iter().any(|it| needed.starts_with(it)),
            "the node cannot see {}, as it has its own {PRIVATE_FOLDERS:?}. \
             Name other folders in SANDBOX_CACHE and TMPDIR",
            needed.display()
        );
    }
    let layer = Layer::build(state, busybox).context("cannot make the image")?;
    mount_cgroups()?;
    protect_host(state)?;
    connect(busybox)?;
    drop_packets_for_unknown_services()?;
    registry::start(layer)
}

/// `options` is split at spaces.
fn mount(options: &str, source: impl AsRef<Path>, target: impl AsRef<Path>) -> Result<()> {
    let mut mount = Command::new("mount");
    mount.arg("--no-mtab").args(options.split(' '));
    output_of(mount.arg(source.as_ref()).arg(target.as_ref())).map(drop)
}

/// Mounted from inside a cgroup namespace, each hierarchy has the node's group as its root.
fn mount_cgroups() -> Result<()> {
    let hierarchies = cgroups::hierarchies()?;
    // The host's sysfs would show the host's network devices.
    mount("-t sysfs", "sysfs", "/sys")?;
    mount("-t tmpfs", "tmpfs", cgroups::ROOT)?;
    for hierarchy in hierarchies {
        let options = match hierarchy.controllers.as_str() {
            "" => "-t cgroup2".into(),
            name if name.starts_with("name=") => format!("-t cgroup -o none,{name}"),
            controllers => format!("-t cgroup -o {controllers}"),
        };
        fs::create_dir(hierarchy.mount_point())?;
        mount(&options, "cgroup", hierarchy.mount_point())?;
    }
    Ok(())
}

/// Leaves the daemons nothing of the root file system or the kernel's settings to write to.
fn protect_host(state: &Path) -> Result<()> {
    let logs = state::log_folder(state);
    for writable in [state, &logs] {
        mount("--bind", writable, writable)?;
    }
    for folder in PRIVATE_FOLDERS {
        mount("-t tmpfs", "tmpfs", folder)?;
    }
    for folder in ["/proc/sys/fs", "/proc/sys/kernel", "/proc/sys/vm"] {
        mount("--bind -o ro", folder, folder)?;
    }
    for (name, value) in KUBELET_SYSCTLS {
        let file = Path::new("/run").join(name.replace('/', "."));
        fs::write(&file, value)?;
        mount("--bind", file, Path::new("/proc/sys").join(name))?;
    }
    // With `bind`, only this namespace's mount becomes read-only, and not the file system.
    mount("-o remount,bind,ro", "none", "/")?;
    // The kubelet shares its volumes with containers. unshare has cut the ties to the host's mounts.
    output_of(Command::new("mount").args(["--no-mtab", "--make-rshared", "/"])).map(drop)
}

/// A bridge for the pods. There is no route to anywhere else.
fn connect(busybox: &Path) -> Result<()> {
    for line in [
        format!("hostname {NAME}"),
        format!("ip link add {BRIDGE} type bridge"),
        // A bridge otherwise takes a port's address, which changes as pods come and go.
        format!("ip link set {BRIDGE} address 02:00:0a:f4:00:01"),
        format!("ip address add {HOST}/16 dev {BRIDGE}"),
        format!("ip link set {BRIDGE} up"),
        format!("ip route add {SERVICE_RANGE} dev {BRIDGE}"),
    ] {
        output_of(Command::new(busybox).args(line.split(' ')))?;
    }
    for setting in ["ipv4/ip_forward", "bridge/bridge-nf-call-iptables"] {
        fs::write(Path::new("/proc/sys/net").join(setting), "1")
            .with_context(|| format!("cannot set net/{setting}; is br_netfilter loaded?"))?;
    }
    // The Service `kubernetes` leads here.
    let api_server = (Ipv4Addr::LOCALHOST, API_PORT).into();
    forward(TcpListener::bind((HOST, API_PORT))?, api_server);
    Ok(())
}

/// A connection can come before kube-proxy has rules for its Service. The kernel would remember for
/// two minutes that it needs no translation, and so fail a later one that gets the same source
/// port. A dropped packet is not remembered. kube-proxy puts its own rules before this one, so a
/// Service with no endpoints still refuses connections.
fn drop_packets_for_unknown_services() -> Result<()> {
    let mut iptables = Command::new("iptables");
    iptables.envs(Packages::locate()?.environment()?);
    output_of(iptables.args(["-A", "OUTPUT", "-d", SERVICE_RANGE, "-j", "DROP"])).map(drop)
}

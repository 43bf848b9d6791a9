//! How each of the node's daemons is configured and started. Their working folder is the state folder.

use std::fs;

use anyhow::Result;
use serde_json::{Value, json};

use super::image::PAUSE;
use super::machine::{BRIDGE, POD_RANGE};
use super::registry;
use crate::cluster::Host;
use crate::control_plane::Process;
use crate::credentials::INNER_KUBECONFIG;
use crate::inside::HOST;
use crate::programs::Packages;

/// Writes the daemons' files, and returns how to start them.
pub fn configure(host: &Host) -> Result<[Process; 4]> {
    let (state, packages) = (host.state.path(), Packages::locate()?);
    let (cni, registries) = (state.join("cni"), state.join("registries"));
    // Root may lack CAP_SYS_RESOURCE, so no daemon lowers an OOM score.
    let containerd = format!(
        r#"version = 2
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{PAUSE}:1"
        disable_apparmor = true
        restrict_oom_score_adj = true
        registry.config_path = {registries:?}
        cni.conf_dir = {cni:?}
        cni.bin_dir = {:?}"#,
        packages.cni_plugins()
    );
    let corefile = format!(
        "cluster.local {{\nbind {HOST}\nkubernetes {{\nkubeconfig {INNER_KUBECONFIG} sandbox\n}}\n}}"
    );
    // Our registry takes the place of every other, whichever an image names.
    // containerd 1.6 ignores a file without the empty table.
    let hosts = format!("server = \"http://{}\"\n[host]\n", registry::ADDRESS);
    for (file, contents) in [
        (state.join("containerd.toml"), containerd),
        (registries.join("_default/hosts.toml"), hosts),
        (cni.join("pods.conflist"), network().to_string()),
        (state.join("kubelet.json"), kubelet().to_string()),
        (state.join("Corefile"), corefile),
    ] {
        fs::create_dir_all(file.parent().unwrap_or(state))?;
        fs::write(file, contents)?;
    }

    let kubelet = format!("--kubeconfig={INNER_KUBECONFIG} --config=kubelet.json --node-ip={HOST}");
    // The size of the conntrack table is the host's to set.
    let proxy = format!(
        "--kubeconfig={INNER_KUBECONFIG} --proxy-mode=iptables --cluster-cidr={POD_RANGE}
        --oom-score-adj=0 --conntrack-max-per-core=0
        --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0"
    );
    let environment = packages.environment()?;
    let daemons = [
        ("containerd", "--config=containerd.toml"),
        ("kubelet", &kubelet),
        ("kube-proxy", &proxy),
        ("coredns", "-conf=Corefile"),
    ];
    Ok(daemons.map(|(program, args)| {
        let mut process = Process::new(program, args).env("TMPDIR", "/run");
        process.env.extend(environment.clone());
        process
    }))
}

fn network() -> Value {
    let bridge = json!({
        "type": "bridge",
        "bridge": BRIDGE,
        "isDefaultGateway": true,
        // So that a pod can reach itself through its Service.
        "hairpinMode": true,
        "ipam": {"type": "host-local", "subnet": POD_RANGE},
    });
    json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]})
}

/// Back-offs, probes and the ending of pods keep their defaults, since tests are here to meet them.
fn kubelet() -> Value {
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "cgroupDriver": "cgroupfs",
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        "failSwapOn": false,
        "oomScoreAdj": 0,
        // Nothing outside the node's network can reach it.
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        "clusterDNS": [HOST],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        // This one node has the pods of every test.
        "maxPods": 500,
        "registryPullQPS": 0,
        "serializeImagePulls": false,
        "kubeAPIQPS": 500,
        "kubeAPIBurst": 1000,
        // By default a full emptyDir goes unnoticed for up to two minutes.
        "volumeStatsAggPeriod": "5s",
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "100Mi"},
    })
}

//! The programs that the sandbox runs, and getting them into a cache.

mod conda;
mod download;

use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::{Context, Result};

/// In the last three fields, `{name}`, `{version}` and `{arch}` are filled in.
pub struct Program<'a> {
    name: &'a str,
    version: &'a str,
    conda_package: &'a str,
    /// The project's own release, and the checksum file that it publishes with it.
    url: &'a str,
    checksums: &'a str,
    /// The program's path in the release, if that is an archive.
    member: Option<&'a str>,
}

const fn kubernetes(name: &'static str, conda_package: &'static str) -> Program<'static> {
    Program {
        name,
        version: "1.34.3",
        conda_package,
        url: "https://dl.k8s.io/release/v{version}/bin/linux/{arch}/{name}",
        checksums: "https://dl.k8s.io/release/v{version}/bin/linux/{arch}/{name}.sha256",
        member: None,
    }
}

const PROGRAMS: &[Program] = &[
    kubernetes("kube-apiserver", "kubernetes-server"),
    kubernetes("kube-controller-manager", "kubernetes-server"),
    kubernetes("kube-scheduler", "kubernetes-server"),
    kubernetes("kubectl", "kubernetes-client"),
    Program {
        name: "etcd",
        version: "3.4.16",
        conda_package: "etcd",
        url: "https://github.com/etcd-io/etcd/releases/download/v{version}/etcd-v{version}-linux-{arch}.tar.gz",
        checksums: "https://github.com/etcd-io/etcd/releases/download/v{version}/SHA256SUMS",
        member: Some("etcd-v{version}-linux-{arch}/etcd"),
    },
    Program {
        name: "traefik",
        version: "3.7.1",
        conda_package: "traefik",
        url: "https://github.com/traefik/traefik/releases/download/v{version}/traefik_v{version}_linux_{arch}.tar.gz",
        checksums: "https://github.com/traefik/traefik/releases/download/v{version}/traefik_v{version}_checksums.txt",
        member: Some("traefik"),
    },
    Program {
        name: "helm",
        version: "4.2.0",
        conda_package: "kubernetes-helm",
        url: "https://get.helm.sh/helm-v{version}-linux-{arch}.tar.gz",
        checksums: "https://get.helm.sh/helm-v{version}-linux-{arch}.tar.gz.sha256sum",
        member: Some("linux-{arch}/helm"),
    },
    Program {
        name: "prometheus",
        version: "2.34.0",
        conda_package: "prometheus",
        url: "https://github.com/prometheus/prometheus/releases/download/v{version}/prometheus-{version}.linux-{arch}.tar.gz",
        checksums: "https://github.com/prometheus/prometheus/releases/download/v{version}/sha256sums.txt",
        member: Some("prometheus-{version}.linux-{arch}/prometheus"),
    },
];

/// Returns the folders that hold every program, the preferred one first, after fetching those that are missing.
pub fn provide() -> Result<Vec<PathBuf>> {
    let own = std::env::var_os("SANDBOX_PROGRAMS")
        .map(fs::canonicalize)
        .transpose();
    let own = own.context("cannot open the folder that SANDBOX_PROGRAMS names")?;
    let cache = cache()?;
    let folders: Vec<_> = own.into_iter().chain([cache.clone()]).collect();
    let missing = || {
        PROGRAMS
            .iter()
            .filter(|program| find(&folders, program.name).is_none())
            .collect::<Vec<_>>()
    };
    if missing().is_empty() {
        return Ok(folders);
    }

    fs::create_dir_all(&cache)
        .with_context(|| format!("cannot create {}; set SANDBOX_CACHE", cache.display()))?;
    let lock = File::create(cache.join(".lock"))?;
    if lock.try_lock().is_err() {
        eprintln!("sandbox: waiting for another process that is fetching the programs");
        lock.lock()?;
    }
    // A program enters the cache by a rename, so an interrupted fetch leaves only this folder behind.
    let staging = cache.join(".staging");
    let _ = fs::remove_dir_all(&staging);
    fs::create_dir(&staging)?;
    if !missing().is_empty() {
        eprintln!(
            "sandbox: fetching programs into {} (once, about 800 MB)",
            cache.display()
        );
        if let Err(error) = conda::install(&missing(), &staging, &cache) {
            eprintln!("sandbox: {error:#}; turning to the projects' own releases");
        }
    }
    for program in missing() {
        download::install(program, &staging, &cache).with_context(|| {
            let Program { name, version, .. } = program;
            format!("cannot get {name} {version}. Install micromamba, or put it in a folder and name that in SANDBOX_PROGRAMS")
        })?;
    }
    fs::remove_dir_all(&staging)?;
    Ok(folders)
}

pub fn find(folders: &[PathBuf], name: &str) -> Option<PathBuf> {
    folders
        .iter()
        .map(|folder| folder.join(name))
        .find(|path| path.is_file())
}

/// A folder for this set of versions, so that a changed pin never finds an old program.
fn cache() -> Result<PathBuf> {
    let variable = |name| {
        std::env::var_os(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    };
    let shared = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    let root = variable("SANDBOX_CACHE").or_else(|| Some(shared?.join("rollouts-sandbox")));
    let mut versions: Vec<_> = PROGRAMS.iter().map(|program| program.version).collect();
    versions.dedup();
    let root = root.context("there is no home folder to cache programs in; set SANDBOX_CACHE")?;
    Ok(std::path::absolute(root)?.join(versions.join("_")))
}

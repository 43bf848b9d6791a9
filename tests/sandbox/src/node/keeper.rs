//! The process between the caller and the node's namespaces. It outlives both, to clean up.

use std::os::fd::AsFd;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::net::{self, RecvFlags};

use super::cgroups::Cgroups;
use crate::control::SUPERVISE;
use crate::wait::{PATIENCE, poll};

/// The first argument of a process that is to be the keeper.
pub const KEEP: &str = "--keep-node";

const NAMESPACES: &str =
    "--cgroup --ipc --mount --net --pid --uts --fork --kill-child --mount-proc";

/// Its standard input is the control socket, which the supervisor inherits.
pub fn run(state: &Path) -> Result<()> {
    let cgroups = Cgroups::plan(state)?;
    let outcome = run_supervisor(state, &cgroups);
    poll(PATIENCE, || cgroups.remove()).context("cannot remove the node's cgroups")?;
    // A caller that still lives wants the logs, and removes the folder itself.
    if caller_is_gone() {
        let _ = std::fs::remove_dir_all(state);
    }
    outcome
}

fn run_supervisor(state: &Path, cgroups: &Cgroups) -> Result<()> {
    cgroups.create()?;
    let mut unshare = Command::new("unshare");
    // containerd leaves its shims to process 1, and a waiting shell reaps them.
    unshare
        .args(NAMESPACES.split(' '))
        .args(["sh", "-c", r#""$@"; exit"#, "init"])
        .arg(std::env::current_exe()?)
        .arg(SUPERVISE)
        .arg(state);
    let spawned = cgroups.within(|| unshare.spawn())?;
    let mut unshare = spawned.context("cannot run unshare")?;
    while unshare.try_wait()?.is_none() {
        if caller_is_gone() {
            cgroups.thaw();
        }
        std::thread::sleep(Duration::from_millis(200));
    }
    Ok(())
}

fn caller_is_gone() -> bool {
    let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT;
    matches!(
        net::recv(std::io::stdin().as_fd(), &mut [0], flags),
        Ok((0, _))
    )
}

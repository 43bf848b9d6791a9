//! The folder that holds one cluster's data, credentials and logs.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::node::cgroups::Cgroups;

const PREFIX: &str = "rollouts-sandbox-";
/// etcd preallocates more than the 64 MiB that containers give to `/dev/shm`.
const ROOM_NEEDED: u64 = 1 << 30;

/// The supervisor removes the folder when its caller goes. If both are killed, the next start does.
pub struct StateDir {
    path: PathBuf,
    _lock: File,
}

impl StateDir {
    pub fn create() -> Result<Self> {
        let parent = parent();
        sweep(&parent);
        let path = parent.join(format!(
            "{PREFIX}{}",
            &crate::credentials::random_token()[..8]
        ));
        DirBuilder::new()
            .mode(0o700)
            .create(&path)
            .with_context(|| format!("cannot create {}", path.display()))?;
        // Locked before it gets its name, or another start could find it free and sweep it.
        let lock = File::create(path.join("lock.new"))?;
        lock.lock()?;
        fs::rename(path.join("lock.new"), path.join("lock"))?;
        Ok(Self { path, _lock: lock })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for StateDir {
    fn drop(&mut self) {
        remove(&self.path);
    }
}

/// The folder stays for as long as the cgroups that it lists, so that a later start tries again.
fn remove(state: &Path) {
    let cgroups = Cgroups::of(state);
    cgroups.thaw();
    if cgroups.remove().is_ok() {
        let _ = fs::remove_dir_all(state);
    }
}

/// Memory where there is enough of it, since etcd syncs every write.
fn parent() -> PathBuf {
    let memory = Path::new("/dev/shm");
    let roomy =
        rustix::fs::statvfs(memory).is_ok_and(|fs| fs.f_bavail * fs.f_frsize >= ROOM_NEEDED);
    let writable = rustix::fs::access(memory, rustix::fs::Access::WRITE_OK).is_ok();
    if roomy && writable {
        memory.into()
    } else {
        std::env::temp_dir()
    }
}

/// Removes this user's state folders whose owner is dead.
fn sweep(parent: &Path) {
    let user = rustix::process::geteuid().as_raw();
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let ours = entry.file_name().to_string_lossy().starts_with(PREFIX)
            && entry
                .metadata()
                .is_ok_and(|meta| meta.is_dir() && meta.uid() == user);
        if ours && File::open(entry.path().join("lock")).is_ok_and(|lock| lock.try_lock().is_ok()) {
            remove(&entry.path());
        }
    }
}

/// Where the processes' output goes: beside the state, or in `SANDBOX_LOGS` to outlive it.
pub fn log_folder(state: &Path) -> PathBuf {
    match std::env::var_os("SANDBOX_LOGS") {
        Some(folder) => Path::new(&folder).join(state.file_name().unwrap_or_default()),
        None => state.join("logs"),
    }
}

fn log_file(state: &Path, name: &str) -> PathBuf {
    log_folder(state).join(format!("{name}.log"))
}

pub fn open_log(state: &Path, name: &str) -> Result<File> {
    let path = log_file(state, name);
    fs::create_dir_all(path.parent().unwrap_or(state))
        .and_then(|()| File::options().create(true).append(true).open(&path))
        .with_context(|| format!("cannot write {}", path.display()))
}

pub fn log_tail(state: &Path, name: &str) -> String {
    let log = fs::read_to_string(log_file(state, name)).unwrap_or_default();
    let lines: Vec<_> = log.lines().collect();
    lines[lines.len().saturating_sub(15)..].join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_start_removes_abandoned_folders_and_spares_live_ones() {
        let (live, abandoned) = (StateDir::create().unwrap(), StateDir::create().unwrap());
        abandoned._lock.unlock().unwrap();
        StateDir::create().unwrap();
        // Polled, because a concurrent start may be the one that is removing it.
        crate::wait_for("the sweep", || {
            if abandoned.path.exists() {
                Err("the folder".into())
            } else {
                Ok(())
            }
        });
        assert!(live.path.exists());
    }
}

//! The node's cgroups: one in each v1 hierarchy, below the caller's own so that its limits hold.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

pub const ROOT: &str = "/sys/fs/cgroup";
/// A file in the state folder that lists them, for whoever has to clean up.
const LIST: &str = "cgroups";
/// The whole node competes with single processes, which have 1024.
const CPU_SHARES: &str = "4096";

/// A line of `/proc/self/cgroup`.
pub struct Hierarchy {
    /// Such as `cpu,cpuacct` or `name=systemd`. Empty for v2.
    pub controllers: String,
    own_group: String,
}

impl Hierarchy {
    pub fn mount_point(&self) -> PathBuf {
        Path::new(ROOT).join(match self.controllers.as_str() {
            "" => "unified",
            named => named.trim_start_matches("name="),
        })
    }

    fn own_folder(&self) -> PathBuf {
        self.mount_point()
            .join(self.own_group.trim_start_matches('/'))
    }
}

/// Those that are mounted.
pub fn hierarchies() -> Result<Vec<Hierarchy>> {
    let mut all = parse(&fs::read_to_string("/proc/self/cgroup")?);
    all.retain(|hierarchy| hierarchy.mount_point().is_dir());
    Ok(all)
}

fn parse(table: &str) -> Vec<Hierarchy> {
    let row = |line: &str| {
        let (controllers, own_group) = line.split_once(':')?.1.split_once(':')?;
        Some(Hierarchy {
            controllers: controllers.into(),
            own_group: own_group.into(),
        })
    };
    table.lines().filter_map(row).collect()
}

pub fn check() -> Result<()> {
    require_v1(&hierarchies()?)
}

fn require_v1(hierarchies: &[Hierarchy]) -> Result<()> {
    for wanted in ["cpu", "cpuacct", "cpuset", "memory", "pids", "devices"] {
        let has_it = |it: &Hierarchy| it.controllers.split(',').any(|name| name == wanted);
        ensure!(
            hierarchies.iter().any(has_it),
            "the real node needs cgroups v1 or hybrid, and {ROOT} has no v1 controller {wanted:?}. \
             Use a machine that was booted with systemd.unified_cgroup_hierarchy=0"
        );
    }
    Ok(())
}

/// Named after the state folder, so that several nodes can run at once.
pub struct Cgroups(Vec<PathBuf>);

impl Cgroups {
    /// Only notes them in `state`. That comes first, so that no kill leaves one that is not listed.
    pub fn plan(state: &Path) -> Result<Self> {
        let name = state.file_name().context("the state folder has no name")?;
        let hierarchies = hierarchies()?;
        let groups = Vec::from_iter(hierarchies.iter().map(|it| it.own_folder().join(name)));
        fs::write(state.join(LIST), serde_json::to_vec(&groups)?)?;
        Ok(Self(groups))
    }

    /// Those that `state` lists. A cluster without a real node has none.
    pub fn of(state: &Path) -> Self {
        let list = fs::read(state.join(LIST)).unwrap_or_default();
        Self(serde_json::from_slice(&list).unwrap_or_default())
    }

    pub fn folders(&self) -> &[PathBuf] {
        &self.0
    }

    pub fn create(&self) -> Result<()> {
        for group in &self.0 {
            fs::create_dir(group).with_context(|| format!("cannot create {}", group.display()))?;
            // A new cpuset is empty, and admits no process.
            for file in ["cpuset.cpus", "cpuset.mems"] {
                if let Ok(inherited) = fs::read(group.with_file_name(file)) {
                    fs::write(group.join(file), inherited)?;
                }
            }
            if group.join("cpu.shares").exists() {
                fs::write(group.join("cpu.shares"), CPU_SHARES)?;
            }
        }
        Ok(())
    }

    /// Runs `spawn` with this process inside, so that what it starts is born there.
    pub fn within<T>(&self, spawn: impl FnOnce() -> T) -> Result<T> {
        const PROCESSES: &str = "cgroup.procs";
        let move_to = |file: PathBuf| {
            fs::write(&file, "0").with_context(|| format!("cannot write {}", file.display()))
        };
        let entered = self.0.iter().try_for_each(|it| move_to(it.join(PROCESSES)));
        let spawned = entered.map(|()| spawn());
        for group in &self.0 {
            move_to(group.with_file_name(PROCESSES))?;
        }
        spawned
    }

    /// runc freezes a container for a moment to signal it. If runc is killed just then, the
    /// container cannot die, and nor can the namespace.
    pub fn thaw(&self) {
        for group in self.0.iter().flat_map(|group| deepest_first(group)) {
            if group.join("freezer.state").exists() {
                let _ = fs::write(group.join("freezer.state"), "THAWED");
            }
        }
    }

    /// Fails while a process is left in one.
    pub fn remove(&self) -> io::Result<()> {
        for group in self.0.iter().flat_map(|group| deepest_first(group)) {
            match fs::remove_dir(group) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }
}

fn deepest_first(group: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(group).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .flat_map(|entry| deepest_first(&entry.path()))
        .chain([group.to_owned()])
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hybrid_cgroups_will_do_and_pure_v2_is_refused_with_the_reason() {
        let hybrid = parse(
            "6:name=systemd:/a:b\n5:pids:/\n4:devices:/\n3:memory:/\n2:cpuset:/\n\
             1:cpu,cpuacct:/\n0::/user.slice\n",
        );
        require_v1(&hybrid).unwrap();
        assert_eq!(hybrid[0].own_folder(), Path::new(ROOT).join("systemd/a:b"));
        let refusal = require_v1(&parse("0::/user.slice\n")).unwrap_err();
        assert!(refusal.to_string().contains("needs cgroups v1"));
    }
}

//! The real node's programs that come as Debian packages. They are unpacked into the cache, and
//! never installed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::output_of;

const PACKAGES: &str = "busybox-static containerd containernetworking-plugins iptables runc
    libip4tc2 libip6tc2 libmnl0 libnetfilter-conntrack3 libnfnetlink0 libnftnl11 libseccomp2
    libxtables12";

/// The folder that the packages are unpacked in.
pub struct Packages(PathBuf);

impl Packages {
    pub fn locate() -> Result<Self> {
        Ok(Self(super::cache(super::NODE_PROGRAMS)?.join("debian")))
    }

    /// The folders with programs.
    pub fn folders(&self) -> [PathBuf; 3] {
        ["usr/bin", "usr/sbin", "bin"].map(|folder| self.0.join(folder))
    }

    pub fn cni_plugins(&self) -> PathBuf {
        self.0.join("usr/lib/cni")
    }

    /// What the programs need to find each other and their libraries.
    pub fn environment(&self) -> Result<Vec<(String, String)>> {
        let system = ["/usr/bin", "/bin"].map(PathBuf::from);
        let path = std::env::join_paths(self.folders().into_iter().chain(system))?;
        let libraries = format!(
            "{}/usr/lib/{}-linux-gnu",
            self.0.display(),
            std::env::consts::ARCH
        );
        Ok(vec![
            ("PATH".into(), path.display().to_string()),
            ("XTABLES_LIBDIR".into(), format!("{libraries}/xtables")),
            ("LD_LIBRARY_PATH".into(), libraries),
        ])
    }

    pub(super) fn are_unpacked(&self) -> bool {
        self.0.is_dir()
    }

    pub(super) fn unpack(&self, staging: &Path) -> Result<()> {
        let [lists, archives, root] = ["lists", "archives", "root"].map(|it| staging.join(it));
        fs::create_dir_all(lists.join("partial"))?;
        fs::create_dir_all(&archives)?;
        // The host's sources, but not its lists and caches, nor the hooks that would refresh those.
        let settings = staging.join("apt.conf");
        let lines = [
            format!("Dir::State::Lists {lists:?};"),
            format!("Dir::Cache {staging:?};"),
            r#"APT::Sandbox::User "root";"#.into(),
            "#clear APT::Update;".into(),
        ];
        fs::write(&settings, lines.join("\n") + "\n")?;
        for line in ["update", &format!("download {PACKAGES}")] {
            let mut apt = Command::new("apt-get");
            apt.arg("--config-file").arg(&settings);
            output_of(apt.args(line.split_whitespace()).current_dir(&archives)).context(
                "cannot get the real node's packages, which takes Debian and its apt-get",
            )?;
        }
        for archive in fs::read_dir(&archives)? {
            output_of(
                Command::new("dpkg-deb")
                    .arg("--extract")
                    .arg(archive?.path())
                    .arg(&root),
            )?;
        }
        // Installing would have made these links.
        for family in ["iptables", "ip6tables"] {
            for tool in ["", "-save", "-restore"] {
                let link = root.join(format!("usr/sbin/{family}{tool}"));
                std::os::unix::fs::symlink("xtables-nft-multi", link)?;
            }
        }
        Ok(fs::rename(root, &self.0)?)
    }
}

//! Building the real plugin.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

pub const NAME: &str = "kubectl-rollouts";

/// Where Cargo puts the plugin: one folder above its examples.
pub fn folder() -> Result<PathBuf> {
    Ok(std::env::current_exe()?
        .ancestors()
        .nth(2)
        .context("the demo is not in a target folder")?
        .into())
}

pub fn build() -> Result<PathBuf> {
    let folder = folder()?;
    let profile = folder.ends_with("release").then_some("--release");
    // Naming the example too selects the features that the dependencies have just been built with.
    cargo_build(
        ["--workspace", "--example", env!("CARGO_CRATE_NAME")]
            .into_iter()
            .chain(profile),
    )?;
    Ok(folder.join(NAME))
}

pub fn cargo_build<'a>(flags: impl IntoIterator<Item = &'a str>) -> Result<()> {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(["build", "--bin", NAME]).args(flags);
    cargo.args([
        "--manifest-path",
        concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml"),
    ]);
    // `cargo run` sets these for us. Build scripts watch them, and would run again.
    for (name, _) in std::env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"]
            .iter()
            .any(|prefix| name.to_string_lossy().starts_with(prefix))
        {
            cargo.env_remove(name);
        }
    }
    ensure!(
        cargo.status().context("cannot run cargo")?.success(),
        "cannot build {NAME}"
    );
    Ok(())
}

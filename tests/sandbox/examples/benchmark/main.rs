//! `cargo benchmark [PART…]`: the release build beside its baselines, on the sandbox. See docs/performance.md.

#[expect(dead_code, reason = "the demo builds the plugin in its own profile")]
#[path = "../demo/build.rs"]
mod build;
mod commands;
mod crowd;
mod fleet;
mod footprint;
mod link;
mod process;
mod reactions;
mod release;
mod report;
mod resident;
mod rig;
mod tenfold;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

type Part = fn(&Path) -> Result<()>;

const PARTS: [(&str, Part); 15] = [
    ("size", size),
    ("rollback", reactions::rollback),
    ("ready", reactions::ready),
    ("release", release::run),
    ("resident", resident::run),
    ("commands", commands::run),
    ("rest", footprint::rest),
    ("pods", footprint::pods),
    ("fleet", fleet::run),
    ("storm", fleet::storm),
    ("crowd", crowd::run),
    ("takeover", fleet::takeover),
    ("group", tenfold::group),
    ("contexts", tenfold::contexts),
    ("endurance", footprint::endurance),
];

fn main() -> Result<()> {
    sandbox::intercept();
    let (wanted, known) = (
        Vec::from_iter(std::env::args().skip(1)),
        PARTS.map(|(name, _)| name),
    );
    for name in &wanted {
        ensure!(
            known.contains(&&**name),
            "there is no part {name:?}; there are {}",
            known.join(", ")
        );
    }
    let plugin = match std::env::var_os("BENCHMARK_PLUGIN") {
        Some(path) => std::path::absolute(path)?,
        None => release_build()?,
    };
    println!("| Measure | Ours | Baseline | Ratio |\n|---|---|---|---|");
    let chosen = PARTS
        .iter()
        .filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|it| it == name));
    chosen.into_iter().try_for_each(|(_, part)| part(&plugin))
}

fn size(plugin: &Path) -> Result<()> {
    report::state(
        "The binary",
        format!("{:.1} MB", plugin.metadata()?.len() as f64 / 1e6),
    );
    Ok(())
}

fn release_build() -> Result<PathBuf> {
    build::cargo_build(["--release", "--package", build::NAME])?;
    Ok(build::folder()?.with_file_name("release").join(build::NAME))
}

//! Running the real plugin.

use std::path::Path;

use anyhow::{Result, ensure};
use sandbox::Namespace;
use serde_json::Value;

pub struct Plugin<'a> {
    pub namespace: &'a Namespace,
    executable: &'a Path,
}

impl<'a> Plugin<'a> {
    pub fn new(namespace: &'a Namespace, executable: &'a Path) -> Self {
        Self {
            namespace,
            executable,
        }
    }

    /// Prints a command and runs it in our terminal.
    pub fn show(&self, args: &[&str]) -> Result<()> {
        self.show_ending_with(0, args)
    }

    pub fn show_ending_with(&self, code: i32, args: &[&str]) -> Result<()> {
        let line = format!("kubectl rollouts {}", args.join(" "));
        println!("\n$ {line}");
        let status = self
            .namespace
            .command(self.executable)
            .args(args)
            .status()?;
        ensure!(status.code() == Some(code), "`{line}` ended with {status}");
        Ok(())
    }

    pub fn status(&self) -> Option<Value> {
        let output = self
            .namespace
            .command(self.executable)
            .args(["status", "web", "-o", "json"])
            .output()
            .ok()?;
        serde_json::from_slice(&output.stdout).ok()
    }
}

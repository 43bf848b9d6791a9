//! Getting a program from its project's own release. `curl` does the transfer, since it knows the machine's proxies
//! and certificates.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use ring::digest::{SHA256, digest};

use super::Program;

pub fn install(program: &Program, staging: &Path, cache: &Path) -> Result<()> {
    let fill = |template: &str| {
        template
            .replace("{name}", program.name)
            .replace("{version}", program.version)
            .replace("{arch}", super::architecture())
    };
    let (url, release, checksums) = (
        fill(program.url),
        staging.join("release"),
        staging.join("checksums"),
    );
    eprintln!("sandbox: downloading {url}");
    fetch(&fill(program.checksums), &checksums)?;
    fetch(&url, &release)?;

    let file_name = url.rsplit('/').next().unwrap_or(&url);
    let checksums = fs::read_to_string(checksums)?;
    let expected = checksum_of(file_name, &checksums)
        .with_context(|| format!("{file_name} has no published checksum"))?;
    let actual = crate::hex(digest(&SHA256, &fs::read(&release)?).as_ref());
    ensure!(
        actual.eq_ignore_ascii_case(expected),
        "{url} has the checksum {actual}, but {expected} is published"
    );

    let executable = match program.member.map(fill) {
        Some(member) => {
            run(Command::new("tar")
                .arg("--no-same-owner")
                .arg("-xzf")
                .arg(&release)
                .arg("-C")
                .arg(staging)
                .arg(&member))?;
            staging.join(member)
        }
        None => release,
    };
    fs::set_permissions(&executable, Permissions::from_mode(0o755))?;
    Ok(fs::rename(executable, cache.join(program.name))?)
}

/// Reads the output of `sha256sum`, or a file that is one bare checksum.
fn checksum_of<'a>(file_name: &str, checksums: &'a str) -> Option<&'a str> {
    checksums.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        let checksum = words.next()?;
        words
            .next()
            .is_none_or(|name| name.rsplit(['*', '/']).next() == Some(file_name))
            .then_some(checksum)
    })
}

fn fetch(url: &str, to: &Path) -> Result<()> {
    let mut curl = Command::new("curl");
    curl.args([
        "--fail",
        "--location",
        "--progress-bar",
        "--proto-redir",
        "=https",
    ]);
    curl.args(["--connect-timeout", "20", "--speed-time", "60"]);
    if cfg!(test) {
        curl.args(["--noproxy", "*", "--silent"]);
    }
    run(curl.arg("--output").arg(to).arg(url)).with_context(|| format!("cannot download {url}"))
}

fn run(command: &mut Command) -> Result<()> {
    let name = command.get_program().display().to_string();
    let status = command
        .status()
        .with_context(|| format!("cannot run {name}"))?;
    ensure!(status.success(), "{name} ended with {status}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    use super::*;
    use crate::state::StateDir;

    const TOOL: &[u8] = b"#!/bin/sh\n";

    fn sum(bytes: &[u8]) -> String {
        crate::hex(digest(&SHA256, bytes).as_ref())
    }

    /// Installs from a local server that offers `release` as `tool-1.0`, and returns what reached the cache.
    fn install_from(release: &[u8], checksums: &str, member: Option<&str>) -> Result<Vec<u8>> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let base = format!("http://{}", listener.local_addr()?);
        let (release, checksums) = (release.to_vec(), checksums.as_bytes().to_vec());
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten().take(2) {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let body = if head[0].starts_with("GET /tool-1.0 ") {
                    &release
                } else {
                    &checksums
                };
                write!(
                    stream,
                    "HTTP/1.0 200 OK\r\ncontent-length: {}\r\n\r\n",
                    body.len()
                )
                .unwrap();
                stream.write_all(body).unwrap();
            }
        });
        let (url, checksums) = (
            &format!("{base}/{{name}}-{{version}}"),
            &format!("{base}/sums"),
        );
        let program = Program {
            name: "tool",
            version: "1.0",
            conda_package: "",
            url,
            checksums,
            member,
        };
        let (staging, cache) = (StateDir::create()?, StateDir::create()?);
        let outcome = install(&program, staging.path(), cache.path());
        let installed = cache.path().join("tool");
        assert_eq!(installed.exists(), outcome.is_ok());
        outcome?;
        assert_eq!(installed.metadata()?.permissions().mode() & 0o777, 0o755);
        Ok(fs::read(installed)?)
    }

    #[test]
    fn a_bare_program_with_a_bare_checksum_is_installed() {
        assert_eq!(install_from(TOOL, &sum(TOOL), None).unwrap(), TOOL);
    }

    #[test]
    fn a_program_is_taken_from_an_archive_named_in_a_list_of_checksums() {
        let source = StateDir::create().unwrap();
        fs::create_dir(source.path().join("v1.0")).unwrap();
        fs::write(source.path().join("v1.0/tool"), TOOL).unwrap();
        let archive = Command::new("tar")
            .args(["-czf", "-", "v1.0"])
            .current_dir(source.path())
            .output()
            .unwrap()
            .stdout;
        let checksums = format!(
            "{}  other-tool-1.0\n{}  tool-1.0\n",
            sum(b"other"),
            sum(&archive)
        );
        assert_eq!(
            install_from(&archive, &checksums, Some("v{version}/{name}")).unwrap(),
            TOOL
        );
    }

    #[test]
    fn a_wrong_or_missing_checksum_installs_nothing() {
        let wrong = install_from(TOOL, &sum(b"other"), None).unwrap_err();
        assert!(wrong.to_string().contains("has the checksum"), "{wrong}");
        let missing = install_from(TOOL, &format!("{}  other\n", sum(TOOL)), None).unwrap_err();
        assert!(
            missing.to_string().contains("no published checksum"),
            "{missing}"
        );
    }
}

//! What the user asked for, as a digest by which a second run recognises the first.
//!
//! It leaves out what differs between machines: contexts, namespaces and where files are. It also
//! leaves out the steps and the bake, so that a second run may change those.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use sha2::{Digest, Sha256};
use walkdir::WalkDir;

use crate::{
    cli::{failure::Failure, images, start::Start},
    model::json,
};

/// Larger files count by their size alone.
const MAX_FILE_SIZE: u64 = 16 << 20;
const MAX_FILES: usize = 5000;

pub fn digest(start: &Start) -> String {
    let workloads = start.workload.iter().map(|it| it.workload().to_string());
    let mut workloads: Vec<String> = workloads.collect();
    workloads.sort();
    json::digest(&serde_json::json!([
        workloads,
        start.selector,
        images::describe(&start.flags.images),
        command_digest(&start.command),
    ]))
}

/// Fails if the command would read its input from stdin, which the first context would use up.
pub fn require_repeatable(words: &[OsString]) -> Result<(), Failure> {
    let is_stdin = |word: &OsString| word == "-f-" || value_in(word) == Path::new("-");
    if deploy_tool(words).is_none() || !words.iter().any(is_stdin) {
        return Ok(());
    }
    let message = "the command runs once for each context, so it cannot read its input from stdin";
    Err(Failure::usage(message).hint("Put the input in a file."))
}

fn deploy_tool(words: &[OsString]) -> Option<&str> {
    let program = Path::new(words.first()?).file_stem()?.to_str()?;
    ["helm", "kubectl"].contains(&program).then_some(program)
}

/// `values.yaml` in `--values=values.yaml`, or else the whole word.
fn value_in(word: &OsString) -> PathBuf {
    match word.to_str().and_then(|it| it.split_once('=')) {
        Some((flag, value)) if flag.starts_with('-') => value.into(),
        _ => word.into(),
    }
}

/// The files in a word such as `-fvalues.yaml`, `a.yaml,b.yaml` or `--set-file=key=path`.
fn files_in(word: &OsString) -> impl Iterator<Item = PathBuf> {
    let word = word.to_str().unwrap_or_default();
    let parts = word.strip_prefix("-f").unwrap_or(word).split([',', '=']);
    parts.map(PathBuf::from).filter(|path| path.is_file())
}

/// `helm upgrade shop ./chart` is the same line for every version. If only the line counted, a new
/// chart would carry on where the last one stopped, and skip the first waves. So the files count
/// too. That is only for Helm and kubectl, as another program may well write to a file that it names.
fn command_digest(words: &[OsString]) -> Vec<u8> {
    let mut hash = Sha256::new();
    let tool = deploy_tool(words);
    hash.update(tool.unwrap_or_default());
    for (index, word) in words.iter().enumerate().skip(tool.iter().len()) {
        let path = value_in(word);
        let is_kubeconfig = word.to_string_lossy().starts_with("--kubeconfig")
            || words[..index].last().is_some_and(|it| it == "--kubeconfig");
        hash.update([0]);
        match tool {
            Some(_) if is_kubeconfig => {}
            Some(_) if path.exists() => add_files(&mut hash, &path),
            Some(_) => {
                hash.update(word.as_encoded_bytes());
                files_in(word).for_each(|path| add_files(&mut hash, &path));
            }
            None => hash.update(word.as_encoded_bytes()),
        }
    }
    hash.finalize().to_vec()
}

/// Hidden files, such as `.git`, differ between checkouts. A pipe is not read, as that would empty it.
fn add_files(hash: &mut Sha256, root: &Path) {
    let walk = WalkDir::new(root).follow_links(true).sort_by_file_name();
    let entries = walk.into_iter().filter_entry(|entry| {
        entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".")
    });
    let files = entries.flatten().filter(|it| it.file_type().is_file());
    for file in files.take(MAX_FILES) {
        let name = file.path().strip_prefix(root).unwrap_or(file.path());
        for part in name {
            hash.update(part.as_encoded_bytes());
            hash.update([0]);
        }
        let size = file.metadata().map_or(0, |it| it.len());
        hash.update(size.to_be_bytes());
        if size <= MAX_FILE_SIZE {
            hash.update(std::fs::read(file.path()).unwrap_or_default());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<OsString> {
        line.split(' ').map(OsString::from).collect()
    }

    #[test]
    fn a_chart_counts_by_what_is_in_it_and_not_by_where_it_is() {
        let digest = |program: &str, files: &[(&str, &str)]| {
            let folder = tempfile::tempdir().unwrap();
            for (name, content) in files {
                std::fs::write(folder.path().join(name), content).unwrap();
            }
            let mut line = words(&format!("{program} upgrade shop"));
            line.push(folder.path().into());
            command_digest(&line)
        };
        let first = digest("helm", &[("values.yaml", "tag: 1")]);
        let elsewhere = [("values.yaml", "tag: 1"), (".cache", "x")];
        assert_eq!(first, digest("/opt/bin/helm", &elsewhere));
        assert_ne!(first, digest("helm", &[("values.yaml", "tag: 2")]));
    }

    #[test]
    fn a_file_counts_however_it_is_named() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let path = file.path().display();
        for flag in ["-f", "-f other.yaml,", "--set-file key=", "--set-file=key="] {
            let line = words(&format!("helm upgrade shop chart {flag}{path}"));
            let before = command_digest(&line);
            std::fs::write(file.path(), flag).unwrap();
            assert_ne!(command_digest(&line), before, "{flag}");
        }
    }

    #[test]
    fn a_file_that_another_program_names_may_change() {
        let log = tempfile::NamedTempFile::new().unwrap();
        let line = [OsString::from("deploy.sh"), log.path().into()];
        let before = command_digest(&line);
        std::fs::write(log.path(), "deployed staging").unwrap();
        assert_eq!(command_digest(&line), before);
        assert_ne!(command_digest(&words("deploy.sh 2")), before);
    }

    #[test]
    fn stdin_cannot_go_to_several_contexts() {
        for (line, is_refused) in [
            ("kubectl apply -f -", true),
            ("kubectl apply -f-", true),
            ("helm upgrade shop chart --values=-", true),
            ("kubectl apply -f web.yaml", false),
            ("deploy.sh -", false),
        ] {
            let outcome = require_repeatable(&words(line));
            assert_eq!(outcome.is_err(), is_refused, "{line}");
        }
    }
}

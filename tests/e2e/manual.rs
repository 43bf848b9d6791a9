//! The manual, held against the product.

use std::{collections::BTreeSet, path::Path, process::Command};

use regex::Regex;

use crate::{namespace, recipes::blocks, support::*};

tests![
    the_tutorial_runs_as_written,
    troubleshooting_lists_every_reason,
    the_concepts_list_every_phase,
    every_documented_command_line_is_accepted,
];

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(Path::new(ROOT).join(path)).unwrap()
}

/// A command of a `console` block, with what the page shows below it.
struct Shown {
    command: String,
    output: Vec<String>,
    exit_code: i32,
}

fn shown_commands(page: &str) -> Vec<Shown> {
    let mut commands: Vec<Shown> = Vec::new();
    let text = blocks(page, "console").concat().replace("\\\n", "");
    let mut lines = text.lines();
    while let Some(line) = lines.next() {
        match line.strip_prefix("$ ") {
            Some("echo $?") => {
                commands.last_mut().unwrap().exit_code = lines.next().unwrap().parse().unwrap();
            }
            Some(command) => commands.push(Shown {
                command: command.into(),
                output: Vec::new(),
                exit_code: 0,
            }),
            None => commands.last_mut().unwrap().output.push(line.into()),
        }
    }
    commands
}

/// Blanks out what differs from run to run: times, durations, measurements and the width of columns.
fn comparable(line: &str) -> String {
    let varying = Regex::new(
        r"\d{4}-\d\d-\d\d|\d\d:\d\d(:\d\d)?|\b(\d+[hms])+\b|[\d.]+% of (the canary's|stable's) \d+",
    );
    let line = varying.unwrap().replace_all(line, "#");
    line.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Each line of the page must be printed, and in that order. `...` stands for any text.
#[track_caller]
fn assert_shows(shown: &Shown, printed: &str) {
    let mut rest = printed.lines().map(comparable);
    for line in shown.output.iter().map(|it| comparable(it)) {
        if line.is_empty() || line == "..." {
            continue;
        }
        let parts: Vec<_> = line.split("...").map(regex::escape).collect();
        let pattern = Regex::new(&format!("^{}$", parts.join(".*"))).unwrap();
        assert!(
            rest.any(|it| pattern.is_match(&it)),
            "`{}` did not print\n{line}\nbut\n{printed}",
            shown.command
        );
    }
}

fn the_tutorial_runs_as_written() {
    // What `cargo demo --cluster-only` sets up.
    let ns = namespace();
    let app = ns.app(10);
    let limit = std::time::Duration::from_secs(1200);
    let load = app.traffic().rate(100).limit(limit).start();
    let gateway = format!("http://{}", ns.gateway().address());

    let commands = shown_commands("tutorial");
    assert!(commands.len() > 10);
    for shown in commands {
        let ran = ns.finish(
            with_plugin_on_path(&mut ns.command("sh"))
                .current_dir(ROOT)
                .env("GATEWAY", &gateway)
                .args(["-c", &format!("exec 2>&1; {}", shown.command)]),
        );
        let printed = ran.exits(shown.exit_code).stdout;
        assert_shows(&shown, &printed.replace(ns.name(), "demo"));
    }

    let report = load.stop();
    let failures = report.failures();
    let is_from_bad_version = failures.iter().all(|it| it.version.contains("errors"));
    assert!(!failures.is_empty() && is_from_bad_version, "{report}");
}

/// The variants of an enum in `src/api/reasons.rs`.
fn variants(name: &str) -> BTreeSet<String> {
    let source = read("src/api/reasons.rs");
    let (_, rest) = source.split_once(&format!("pub enum {name} {{")).unwrap();
    let (body, _) = rest.split_once('}').unwrap();
    let names = Regex::new(r"(?m)^    (\w+),").unwrap();
    let found = names.captures_iter(body).map(|it| it[1].to_owned());
    let found: BTreeSet<_> = found.collect();
    assert!(found.len() > 10, "{body}");
    found
}

/// The capitalized code words in the first column of the tables that have this heading there.
fn first_column(page: &str, heading: &str) -> BTreeSet<String> {
    let text = read(format!("docs/{page}.md"));
    let words = Regex::new(r"`([A-Z]\w+)`").unwrap();
    text.split("\n\n")
        .filter(|paragraph| paragraph.starts_with(&format!("| {heading} |")))
        .flat_map(str::lines)
        .filter_map(|row| row.split('|').nth(1))
        .flat_map(|cell| words.captures_iter(cell))
        .map(|it| it[1].to_owned())
        .collect()
}

fn troubleshooting_lists_every_reason() {
    assert_eq!(
        first_column("troubleshooting", "Reason"),
        variants("Reason")
    );
}

fn the_concepts_list_every_phase() {
    assert_eq!(first_column("concepts", "Phase"), variants("Phase"));
}

/// Most of these lines need a cluster of their own. With `--help` at the end, the command, the flags
/// and their values are still parsed.
fn every_documented_command_line_is_accepted() {
    let command_line = Regex::new(r"kubectl rollouts (.+?)( -- | [|>#&]|$)").unwrap();
    let mut count = 0;
    for file in std::fs::read_dir(Path::new(ROOT).join("docs")).unwrap() {
        let path = file.unwrap().path();
        if path.extension().unwrap() != "md" {
            continue;
        }
        let page = path.file_stem().unwrap().to_str().unwrap();
        let scripts = blocks(page, "sh").concat().replace("\\\n", "");
        for found in scripts.lines().filter_map(|it| command_line.captures(it)) {
            let arguments = found[1].trim_end_matches([' ', ';']);
            let script = format!("\"$0\" {arguments} --help");
            ::sandbox::run(
                Command::new("sh")
                    .args(["-c", &script, BINARY])
                    .env("REVISION", "7f4b21aa"),
            );
            count += 1;
        }
    }
    assert!(count > 50, "only {count} command lines were found");
}

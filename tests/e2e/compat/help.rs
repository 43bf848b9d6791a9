//! Reads the commands, arguments and flags out of a binary's `--help`.

use super::{Program, interface::Facts};
use crate::support::Plugin;

/// Stands for the command where all have a flag alike.
pub const EVERY_COMMAND: &str = "*";

pub fn facts(program: &Program) -> Facts {
    let root = program.run("--help").ok().stdout;
    let mut facts = Facts::default();
    facts.extend("flag (none)", &flags(&root));
    let mut flags_by_command = Vec::new();
    for command in commands(&root) {
        let help = program.run(&format!("{command} --help")).ok().stdout;
        facts.add(format!("command {command}"), usage(&help));
        facts.extend(&format!("argument {command}"), &arguments(&help));
        flags_by_command.push((command, flags(&help)));
    }
    for (command, flags) in &flags_by_command {
        for (flag, traits) in &flags.0 {
            let mut others = flags_by_command.iter().map(|(_, other)| other.0.get(flag));
            let is_global = others.all(|other| other == Some(traits));
            let command = if is_global { EVERY_COMMAND } else { command };
            facts.add(format!("flag {command} {flag}"), traits.clone());
        }
    }
    facts
}

/// With their aliases.
fn commands(help: &str) -> Vec<String> {
    let list = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let mut names = Vec::new();
    for entry in entries(list.take_while(|line| !line.is_empty())) {
        names.extend(entry.head.split(' ').next().map(str::to_owned));
        let whole = format!("{} {}", entry.head, entry.body);
        names.extend(bracketed(&whole, "alias").chain(bracketed(&whole, "aliases")));
    }
    names.retain(|name| name != "help");
    names
}

/// What a command can do without. A flag or an argument that becomes required takes this away.
fn usage(help: &str) -> Vec<&'static str> {
    let usage = help
        .lines()
        .find(|line| line.starts_with("Usage:"))
        .unwrap();
    let mut traits = Vec::new();
    if !usage.contains(" -") {
        traits.push("needs-no-flag");
    }
    if !usage.contains(" <") {
        traits.push("needs-no-argument");
    }
    traits
}

/// By position.
fn arguments(help: &str) -> Facts {
    let mut facts = Facts::default();
    let all = described(help).into_iter();
    for (index, entry) in all.filter(|it| it.head.starts_with(['<', '['])).enumerate() {
        facts.add((index + 1).to_string(), values(&entry.body));
    }
    facts
}

/// By long name. The heads are such as `-o, --output <FORMAT>` and `--insecure[=<BOOL>]`.
fn flags(help: &str) -> Facts {
    let mut facts = Facts::default();
    for Entry { head, body } in described(help) {
        if !head.starts_with('-') {
            continue;
        }
        let (short, rest) = head.split_once(", ").unwrap_or(("", &head));
        let long = rest.split([' ', '[', '.']).next().unwrap();
        let takes_value = rest.contains('<');
        let mut traits = Vec::new();
        if !short.is_empty() {
            traits.push(short.to_owned());
        }
        if !takes_value || rest.contains("[=") {
            traits.push("without-value".to_owned());
        }
        if takes_value {
            traits.extend(values(&body));
            traits.extend(bracketed(&body, "default").map(|it| format!("default={it}")));
        }
        facts.add(long, traits);
    }
    facts
}

/// The allowed values, which clap lists in brackets, or one a line if they have descriptions.
fn values(body: &str) -> Vec<String> {
    let mut values: Vec<String> = bracketed(body, "possible values").collect();
    if let Some((_, list)) = body.split_once("Possible values:") {
        let names = list
            .split(" - ")
            .filter_map(|item| item.split([':', ' ']).next());
        values.extend(names.filter(|name| !name.is_empty()).map(str::to_owned));
    }
    if values.is_empty() {
        return vec!["any-value".to_owned()];
    }
    values.iter().map(|it| format!("value={it}")).collect()
}

/// The items of a note such as `[label: a, b]`.
fn bracketed(text: &str, label: &str) -> impl Iterator<Item = String> {
    let after = text.split_once(&format!("[{label}: "));
    let inside = after.and_then(|(_, rest)| rest.split(']').next());
    inside
        .into_iter()
        .flat_map(|it| it.split(", "))
        .map(str::to_owned)
}

/// A line of a list, and the lines that are indented below it, joined.
struct Entry {
    head: String,
    body: String,
}

/// The arguments and flags.
fn described(help: &str) -> Vec<Entry> {
    let lines = help.lines().take_while(|line| *line != "Examples:");
    entries(lines.filter(|line| line.starts_with(' ')))
}

fn entries<'a>(lines: impl Iterator<Item = &'a str>) -> Vec<Entry> {
    const BODY_INDENT: &str = "          ";
    let mut entries: Vec<Entry> = Vec::new();
    for line in lines {
        match entries.last_mut() {
            Some(entry) if line.starts_with(BODY_INDENT) => {
                entry.body += &format!(" {}", line.trim());
            }
            _ => entries.push(Entry {
                head: line.trim().to_owned(),
                body: String::new(),
            }),
        }
    }
    for entry in &mut entries {
        entry.body = entry.body.trim().to_owned();
    }
    entries
}

//! Printing. It avoids `println!`, which panics on a closed pipe: a release must go on even if
//! whatever reads its progress has exited.

use std::{
    cell::{Cell, RefCell},
    io::{ErrorKind, Write},
    process::ExitCode,
};

use serde::Serialize;

use super::failure::Failure;
use crate::{
    model::json::set,
    preflight,
    text::{Place, clean},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Json,
    Yaml,
    Wide,
    Name,
}

thread_local! {
    /// Where the commands in hints are aimed, once that is known.
    static PLACE: RefCell<Place> = RefCell::default();
    /// The dashboard has the terminal.
    static IS_SILENT: Cell<bool> = const { Cell::new(false) };
}

pub fn aim_hints_at(place: Place) {
    PLACE.set(place);
}

/// For a command that spans namespaces. Whatever knows a hint's namespace has to add it.
pub fn forget_namespace() {
    PLACE.with_borrow_mut(|place| place.namespace = None);
}

/// `text`, with commands in it that can be pasted.
pub fn aimed(text: &str) -> String {
    PLACE.with_borrow(|place| place.aim(text))
}

/// Runs `work` with nothing said on stderr.
pub async fn silently<T>(work: impl Future<Output = T>) -> T {
    IS_SILENT.set(true);
    let outcome = work.await;
    IS_SILENT.set(false);
    outcome
}

/// One line of progress on stderr. Control characters in it are made harmless.
pub fn say(line: &str) {
    if !IS_SILENT.get() {
        writeln!(std::io::stderr(), "{}", clean(&aimed(line))).ok();
    }
}

/// Prints a failure, and returns its exit code.
pub fn fail(failure: Failure) -> ExitCode {
    say(&format!("error: {}", failure.message));
    for hint in &failure.hints {
        say(&format!("  {hint}"));
    }
    ExitCode::from(failure.exit as u8)
}

/// Prints the preflight's warnings, or fails with its refusals.
pub fn require_preflight(report: &preflight::Report) -> Result<(), Failure> {
    let mut refusals = report.refusals.iter().cloned();
    if let Some(first) = refusals.next() {
        let others = refusals.flat_map(|it| {
            [format!("Also: {}", it.message)]
                .into_iter()
                .chain(it.advice)
        });
        return Err(others.fold(first.into(), Failure::hint));
    }
    for warning in &report.warnings {
        say(&format!("warning: {}", warning.message));
        warning
            .advice
            .iter()
            .for_each(|line| say(&format!("  {line}")));
    }
    Ok(())
}

/// Writes data to stdout, unchanged. False if the reader has closed the pipe, which is no error.
pub fn emit(text: &str) -> Result<bool, Failure> {
    let mut stdout = std::io::stdout().lock();
    match writeln!(stdout, "{}", text.trim_end_matches('\n')).and_then(|()| stdout.flush()) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(Failure::error(format!("cannot write the output: {error}"))),
    }
}

pub fn print(text: &str) -> Result<(), Failure> {
    emit(text).map(drop)
}

pub fn json(value: &impl Serialize) -> Result<String, Failure> {
    serde_json::to_string_pretty(value)
        .map_err(|error| Failure::error(format!("cannot write JSON: {error}")))
}

pub fn yaml(value: &impl Serialize) -> Result<String, Failure> {
    serde_saphyr::to_string(value)
        .map_err(|error| Failure::error(format!("cannot write YAML: {error}")))
}

/// As YAML if that is asked for, and else as JSON.
pub fn print_document(document: &impl Serialize, format: Option<Format>) -> Result<(), Failure> {
    print(&match format {
        Some(Format::Yaml) => yaml(document)?,
        _ => json(document)?,
    })
}

/// The JSON of `item`, with the context that it comes from as one more field.
pub fn in_context(item: &impl Serialize, context: &str) -> serde_json::Value {
    let mut fields = serde_json::json!(item);
    set(&mut fields, &["context"], clean(context));
    fields
}

/// Columns three spaces apart, as kubectl prints them.
pub fn table(rows: &[Vec<String>]) -> String {
    let width = |cell: &str| ratatui::text::Span::raw(cell).width();
    let rows: Vec<Vec<String>> = rows
        .iter()
        .map(|row| row.iter().map(|cell| clean(cell)).collect())
        .collect();
    let columns = rows.iter().map(Vec::len).max().unwrap_or_default();
    let widest = |column| {
        rows.iter()
            .filter_map(|row| row.get(column).map(|it: &String| width(it)))
            .max()
            .unwrap_or_default()
    };
    let widths: Vec<usize> = (0..columns).map(widest).collect();
    let line = |row: &Vec<String>| {
        let cells = row
            .iter()
            .zip(&widths)
            .map(|(cell, room)| format!("{cell}{}", " ".repeat(room + 3 - width(cell))));
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// A row of [`table`] from values of any kind.
macro_rules! row {
    ($($cell:expr),* $(,)?) => { vec![$($cell.to_string()),*] };
}

pub(crate) use row;

//! Prints what `list` or `history` reads, from one cluster or from several.

use std::time::Duration;

use futures::{StreamExt, stream::FuturesUnordered};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    api::Time,
    cli::{
        connection::Connection,
        contexts::Contexts,
        failure::Failure,
        output::{self, Format, print_document, row, table},
    },
    cluster::Cluster,
    text::clean,
};

/// A table waits this long for all contexts, so that its rows are usually in their order. The rows
/// of a slower one follow when it answers.
const GRACE: Duration = Duration::from_secs(1);

/// What one cluster has to show.
pub struct Part<T> {
    pub items: Vec<T>,
    /// The cluster answered, but these could not be shown whole. They fail the command.
    pub problems: Vec<Failure>,
    /// What to say if there is neither an item nor a problem.
    pub if_empty: String,
    pub now: Time,
}

pub trait Listing {
    type Item: Serialize;

    /// The heading of the column that says `Unknown` for a context that could not be read.
    const STATE_COLUMN: &'static str;

    async fn read(&self, cluster: &Cluster) -> Result<Part<Self::Item>, Failure>;

    /// The columns to show. `items` is None with `--contexts`, where the headings may be printed
    /// before all items are known.
    fn headings(&self, items: Option<&[Self::Item]>) -> Vec<&'static str>;

    fn cell(item: &Self::Item, heading: &str, now: Time) -> String;

    /// For `-o name`.
    fn name(item: &Self::Item) -> String;
}

pub async fn print<L: Listing>(
    listing: &L,
    connection: &Connection,
    contexts: &Contexts,
    format: Option<Format>,
) -> Result<(), Failure> {
    match contexts.connections(connection)? {
        Some(connections) => print_several(listing, &connections, format).await,
        None => print_one(listing, &connection.open().await?, format).await,
    }
}

async fn print_one<L: Listing>(
    listing: &L,
    cluster: &Cluster,
    format: Option<Format>,
) -> Result<(), Failure> {
    let part = listing.read(cluster).await?;
    match format {
        Some(Format::Json | Format::Yaml) => print_document(&json!({"items": part.items}), format)?,
        _ if part.items.is_empty() && part.problems.is_empty() => output::say(&part.if_empty),
        Some(Format::Name) => {
            let names: Vec<String> = part.items.iter().map(L::name).collect();
            output::print(&names.join("\n"))?
        }
        _ => {
            let headings = listing.headings(Some(&part.items));
            let mut rows = vec![headings.iter().map(ToString::to_string).collect()];
            rows.extend(
                part.items
                    .iter()
                    .map(|it| cells::<L>(it, &headings, part.now)),
            );
            output::print(&table(&rows))?
        }
    }
    fail_with(part.problems)
}

fn cells<L: Listing>(item: &L::Item, headings: &[&str], now: Time) -> Vec<String> {
    headings.iter().map(|it| L::cell(item, it, now)).collect()
}

/// What a context gave, or why it is unknown.
struct Answer<'a, T> {
    /// Its place on the command line.
    place: usize,
    context: &'a str,
    part: Result<Part<T>, Failure>,
}

async fn print_several<L: Listing>(
    listing: &L,
    connections: &[Connection],
    format: Option<Format>,
) -> Result<(), Failure> {
    let mut pending = FuturesUnordered::new();
    for (place, connection) in connections.iter().enumerate() {
        pending.push(async move {
            let part = match connection.open_in_time().await {
                Ok(cluster) => listing.read(&cluster).await,
                Err(failure) => Err(failure),
            };
            Answer {
                place,
                context: connection.context_name(),
                part,
            }
        });
    }
    let mut answers = Vec::new();
    if let Some(Format::Json | Format::Yaml) = format {
        // A document cannot be printed in parts.
        answers = pending.collect().await;
        answers.sort_by_key(|it| it.place);
        print_document(&document(&answers), format)?;
    } else {
        let early = async {
            while let Some(answer) = pending.next().await {
                answers.push(answer);
            }
        };
        tokio::time::timeout(GRACE, early).await.ok();
        answers.sort_by_key(|it| it.place);
        let mut printed = 0;
        loop {
            let lines = lines(listing, connections, &answers, format);
            if lines.len() > printed {
                output::print(&lines[printed..].join("\n"))?;
                printed = lines.len();
            }
            match pending.next().await {
                Some(answer) => answers.push(answer),
                None => break,
            }
        }
        for Answer { context, part, .. } in &answers {
            if let Ok(part) = part
                && part.items.is_empty()
                && part.problems.is_empty()
            {
                output::say(&format!("{context}: {}", part.if_empty));
            }
        }
    }
    answers.sort_by_key(|it| it.place);
    fail_with(answers.into_iter().flat_map(problems).collect())
}

/// All lines for these answers. One more answer only adds lines, though it may widen the columns.
fn lines<L: Listing>(
    listing: &L,
    connections: &[Connection],
    answers: &[Answer<L::Item>],
    format: Option<Format>,
) -> Vec<String> {
    if format == Some(Format::Name) {
        let mut lines = Vec::new();
        for answer in answers {
            let items = answer.part.iter().flat_map(|part| &part.items);
            lines.extend(items.map(|it| format!("{}\t{}", clean(answer.context), L::name(it))));
        }
        return lines;
    }
    let headings = listing.headings(None);
    let mut rows = Vec::new();
    for Answer { context, part, .. } in answers {
        let Ok(part) = part else {
            let cell = |it: &&str| {
                if *it == L::STATE_COLUMN {
                    "Unknown"
                } else {
                    "-"
                }
            };
            let cells = headings.iter().map(cell).map(str::to_owned);
            rows.push([row![context], cells.collect()].concat());
            continue;
        };
        for item in &part.items {
            rows.push([row![context], cells::<L>(item, &headings, part.now)].concat());
        }
    }
    if rows.is_empty() {
        return Vec::new();
    }
    // Leave room for the names of the contexts that have yet to answer.
    let longest = connections
        .iter()
        .map(|it| it.context_name().chars().count())
        .max();
    let mut header = vec![format!("{:1$}", "CONTEXT", longest.unwrap_or(0))];
    header.extend(headings.iter().map(ToString::to_string));
    rows.insert(0, header);
    table(&rows).lines().map(str::to_owned).collect()
}

fn document<T: Serialize>(answers: &[Answer<T>]) -> Value {
    let (mut items, mut unknown) = (Vec::new(), Vec::new());
    for Answer { context, part, .. } in answers {
        match part {
            Ok(part) => items.extend(part.items.iter().map(|it| output::in_context(it, context))),
            Err(failure) => {
                unknown.push(json!({"context": clean(context), "message": clean(&failure.message)}))
            }
        }
    }
    json!({"items": items, "unknown": unknown})
}

fn problems<T>(answer: Answer<T>) -> Vec<Failure> {
    let (label, failures) = match answer.part {
        Ok(part) => ("", part.problems),
        Err(failure) => (" is unknown", vec![failure]),
    };
    let name = |failure: Failure| Failure {
        message: format!("context {:?}{label}: {}", answer.context, failure.message),
        ..failure
    };
    failures.into_iter().map(name).collect()
}

/// One failure that names them all.
pub fn fail_with(problems: Vec<Failure>) -> Result<(), Failure> {
    let add = |mut all: Failure, next: Failure| {
        all.hints.push(next.message);
        all.hints.extend(next.hints);
        all
    };
    problems.into_iter().reduce(add).map_or(Ok(()), Err)
}

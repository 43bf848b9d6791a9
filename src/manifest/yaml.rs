//! From text to documents, within limits. No message quotes the text, which may hold a Secret.

use std::thread;

use serde::de::IgnoredAny;
use serde_saphyr::{
    DuplicateKeyPolicy, Error, NonFiniteFloatPolicy, Options, budget::BudgetBreach,
};

use super::{node::Node, problem::Problem};

const MAX_DEPTH: usize = 64;
const MAX_DOCUMENTS: usize = 10_000;
const MAX_VALUES: usize = 1_000_000;
/// How much aliases may repeat, in parser events: one for a scalar, two for a list or a map.
const MAX_REPEATED: usize = 100_000;
const MAX_TEXT_MIB: usize = 32;
/// The parser recurses. At the depth limit it can need over 2 MiB of stack, and Windows gives the
/// main thread only 1 MiB.
const STACK_SIZE: usize = 32 << 20;
/// The prefix of a message about bad syntax, which tells it from one about a limit.
const INVALID_YAML: &str = "invalid YAML";

/// Empty documents are left out.
pub fn parse(text: &str) -> Result<Vec<Node>, Problem> {
    thread::scope(|scope| {
        let parser = thread::Builder::new()
            .stack_size(STACK_SIZE)
            .spawn_scoped(scope, || parse_json_or_yaml(text));
        let parser =
            parser.map_err(|error| Problem::new(format!("cannot start the parser: {error}")))?;
        parser
            .join()
            .unwrap_or_else(|_| Err(Problem::new("cannot be parsed")))
    })
}

fn parse_json_or_yaml(text: &str) -> Result<Vec<Node>, Problem> {
    if !text.trim_start().starts_with('{') {
        return parse_yaml(text);
    }
    match split_json(text) {
        Ok(values) if values.len() > MAX_DOCUMENTS => Err(too_many_documents()),
        Ok(values) => parse_json(&values),
        // YAML's flow style also begins with a brace.
        Err(error) => parse_yaml(text).map_err(|problem| {
            let meant_as_json =
                text.trim_start()[1..].trim_start().starts_with('"') && !text.contains("\n---");
            if !meant_as_json {
                return problem;
            }
            let message = error.to_string();
            let reason = message.split(" at line ").next().unwrap_or_default();
            Problem::new(format!("invalid JSON: {reason}")).at(error.line() as u64)
        }),
    }
}

/// JSON values may follow each other with no `---` between them, as `jq` prints them.
fn split_json(text: &str) -> serde_json::Result<Vec<&str>> {
    let mut stream = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    let (mut values, mut start) = (Vec::new(), 0);
    while values.len() <= MAX_DOCUMENTS && stream.next().transpose()?.is_some() {
        values.push(&text[start..stream.byte_offset()]);
        start = stream.byte_offset();
    }
    Ok(values)
}

/// Parses each JSON value with the YAML parser, because that one records lines.
fn parse_json(values: &[&str]) -> Result<Vec<Node>, Problem> {
    let mut documents = Vec::new();
    let mut lines_above = 0;
    let mut size = 0;
    for value in values {
        // Valid JSON has tabs only as white space, where YAML may refuse them.
        let parsed = parse_yaml(&value.replace('\t', " ")).or_else(|problem| {
            // YAML also refuses some characters and very long keys. Then parse it as JSON, and give
            // every field the value's first line.
            if !problem.what.starts_with(INVALID_YAML) {
                return Err(problem);
            }
            let json = serde_json::from_str(value).map_err(|_| problem)?;
            let line = value.lines().take_while(|it| it.trim().is_empty()).count() as u64 + 1;
            Ok(vec![Node::on_line(json, line)])
        });
        let moved = |problem: Problem| Problem {
            line: problem.line.map(|it| it + lines_above),
            ..problem
        };
        for mut node in parsed.map_err(moved)? {
            node.move_down(lines_above);
            size += node.size();
            documents.push(node);
        }
        // The parser's own count starts again with each value.
        if size > MAX_VALUES {
            return Err(too_many_values());
        }
        lines_above += value.matches('\n').count() as u64;
    }
    Ok(documents)
}

fn parse_yaml(text: &str) -> Result<Vec<Node>, Problem> {
    serde_saphyr::from_str_multiple_with_options(text, options()).map_err(|error| {
        let problem = explain(&error);
        let Some(line) = error
            .location()
            .map(|it| it.line())
            .filter(|line| *line > 0)
        else {
            return problem;
        };
        if problem.what.starts_with(INVALID_YAML)
            && let Some(advice) = likely_cause(text, line as usize)
        {
            return problem.at(line).advise(advice);
        }
        problem.at(line)
    })
}

/// Advice for syntax errors that come from copying out of a chart or a web page. The parser often
/// notices them late, so the two lines above `line` are searched too.
fn likely_cause(text: &str, line: usize) -> Option<&'static str> {
    text.lines()
        .take(line)
        .skip(line.saturating_sub(3))
        .map(|it| it.trim_start_matches(' '))
        .find_map(|line| {
            if line.contains("{{") {
                Some("If this is a template, render it first: `helm template CHART`.")
            } else if line.contains('\u{a0}') {
                Some("There is a no-break space here or just above. Replace it with a plain one.")
            } else if line.starts_with("```") {
                Some("Remove the ``` lines that Markdown puts around code.")
            } else if line.starts_with("//") {
                Some("JSON has no comments, and YAML's begin with #.")
            } else {
                None
            }
        })
}

/// As lenient as kubectl, since most documents in a stream are not ours to judge.
fn options() -> Options {
    let mut options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_documents: MAX_DOCUMENTS,
            max_nodes: MAX_VALUES,
            max_events: 4 * MAX_VALUES,
            max_aliases: MAX_REPEATED,
            max_anchors: MAX_REPEATED,
            max_merge_keys: MAX_REPEATED,
            max_total_scalar_bytes: MAX_TEXT_MIB << 20,
            enforce_alias_anchor_ratio: false,
        },
        duplicate_keys: DuplicateKeyPolicy::PassThrough,
        emit_comments: false,
        ignore_binary_tag_for_string: true,
        legacy_octal_numbers: true,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        reject_unsupported_tags: false,
        with_snippet: false,
    };
    options.alias_limits.max_total_replayed_events = MAX_REPEATED;
    options
}

fn too_many_documents() -> Problem {
    Problem::new(format!(
        "has more documents than the limit of {MAX_DOCUMENTS}"
    ))
}

fn too_many_values() -> Problem {
    Problem::new(format!(
        "has more keys and values than the limit of {MAX_VALUES}"
    ))
}

/// Words a parser error without quoting the input.
fn explain(error: &Error) -> Problem {
    let too_deep = || {
        Problem::new(format!(
            "is nested deeper than the limit of {MAX_DEPTH} levels"
        ))
    };
    let repeats = || {
        Problem::new(format!(
            "its aliases repeat more than the limit of {MAX_REPEATED} values"
        ))
    };
    let invalid = |reason: &str| Problem::new(format!("{INVALID_YAML}: {reason}"));
    match error {
        Error::AliasError { error, .. } | Error::WithSnippet { error, .. } => explain(error),
        Error::Budget { breach, .. } => match breach {
            BudgetBreach::Depth { .. } => too_deep(),
            BudgetBreach::Documents { .. } => too_many_documents(),
            BudgetBreach::Nodes { .. } | BudgetBreach::Events { .. } => too_many_values(),
            BudgetBreach::ScalarBytes { .. } | BudgetBreach::RecordedAnchorBytes { .. } => {
                Problem::new(format!(
                    "its aliases expand to more than the limit of {MAX_TEXT_MIB} MiB"
                ))
            }
            _ => repeats(),
        },
        Error::AliasReplayLimitExceeded { .. } => repeats(),
        Error::AliasReplayStackDepthExceeded { .. } => too_deep(),
        Error::ExternalMessage { msg, .. } if msg.contains("recursion limit") => too_deep(),
        Error::ExternalMessage { msg, .. } if msg.starts_with("unexpected character") => {
            invalid("a value cannot begin with this character").advise("Put the value in quotes.")
        }
        Error::ExternalMessage { msg, .. } if msg.contains("tab") => {
            invalid(msg).advise("Indent with spaces.")
        }
        Error::ExternalMessage { msg, .. } => invalid(msg)
            .advise("Check the indentation, quotes and brackets here and on the line above."),
        Error::Message { msg, .. } => invalid(msg),
        Error::UnknownAnchor { .. } => invalid("an alias has no anchor before it in its document")
            .advise("Put a value that begins with * in quotes."),
        Error::RecursiveReferencesRequireWeakTypes { .. } => {
            invalid("an anchor contains an alias of itself")
        }
        Error::MergeValueNotMapOrSeqOfMaps { .. } => invalid("<< takes a map or a list of maps"),
        Error::TaggedScalarCannotDeserializeIntoString { .. } => {
            invalid("this tag is not supported")
                .advise("Remove the tag, and put the value in quotes.")
        }
        Error::Eof { .. } => invalid("the file ends too early"),
        _ => invalid("this value cannot be read"),
    }
}

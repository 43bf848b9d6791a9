//! What is said when a wave does not pass: what went back, what runs where, and how to go on.

use super::{
    board::Halt,
    context::Context,
    site::Ending,
    standing::Run,
    survey::{Fate, Surveyed},
};
use crate::{
    api::WorkloadRef,
    cli::failure::{Exit, Failure},
    model::template,
    text::shell_word,
};

/// `earlier` has the contexts of the earlier waves as they are now, and `later` names those that
/// were not started.
pub fn of(
    halt: Halt,
    endings: Vec<(&str, Ending)>,
    earlier: &[(&Context, Result<Vec<Surveyed>, Failure>)],
    later: &[&str],
    run: &Run,
) -> Failure {
    let is_going_back = matches!(halt, Halt::GoBack(_));
    let mut failure = halt.failure().clone();
    let advice = std::mem::take(&mut failure.hints);
    let (mut back, mut is_stuck) = (Vec::new(), false);
    for (name, ending) in endings {
        match ending {
            Ending::Quiet => {}
            Ending::WentBack(remarks) => {
                back.push(name);
                let remarks = remarks.iter().map(|it| format!("{name}: {it}"));
                failure.hints.extend(remarks);
            }
            Ending::NotBack(why) => {
                is_stuck = true;
                let why = why.message;
                failure = failure.hint(format!("{name} is not known to be back: {why}"));
            }
        }
    }
    if !back.is_empty() {
        failure = failure.hint(format!("Back on the old version: {}.", back.join(", ")));
    }
    if !later.is_empty() {
        failure = failure.hint(format!("Not started: {}.", later.join(", ")));
    }
    for (context, survey) in earlier {
        failure = failure.hint(what_runs(context, survey));
    }
    failure.hints.extend(advice);
    if is_stuck {
        failure.exit = Exit::NeedsPerson;
        failure =
            failure.hint("Run the same command again, without --retry, to finish the rollback.");
    } else if !is_going_back && !matches!(failure.exit, Exit::RolledBack | Exit::Superseded) {
        failure = failure.hint(
            "Releases in flight stay where they are, with no checks unless a controller runs. Run \
             the same command again to carry on.",
        );
    }
    let mut undos = Vec::new();
    for (context, survey) in earlier.iter().rev() {
        let workloads = survey.iter().flatten();
        undos.extend(workloads.filter_map(|it| undo(context, it, run)));
    }
    if !undos.is_empty() && !matches!(failure.exit, Exit::TimedOut) {
        failure = failure.hint("To take the earlier waves back:");
        failure.hints.extend(undos);
    }
    failure
}

fn what_runs(context: &Context, survey: &Result<Vec<Surveyed>, Failure>) -> String {
    let name = context.name();
    let workloads = match survey {
        Ok(workloads) => workloads,
        Err(why) => return format!("What {name} runs is unknown: {}", why.message),
    };
    let describe = |it: &Surveyed| {
        let images = template::images(it.object.template());
        let stable = it
            .record
            .as_ref()
            .and_then(|it| it.status.stable_revision.as_ref());
        match stable.filter(|stable| *stable != it.object.revision()) {
            Some(stable) => format!("{stable} in {}, with {images} on its way", it.workload),
            None => format!("{images} in {}", it.workload),
        }
    };
    let all: Vec<String> = workloads.iter().map(describe).collect();
    format!("{name} runs {}.", all.join("; "))
}

/// The command that undoes what the run has released, if that still runs.
fn undo(context: &Context, surveyed: &Surveyed, run: &Run) -> Option<String> {
    let (note, Fate::Released(_)) = surveyed.change_of(&run.name)? else {
        return None;
    };
    // A Rollout of its own may be for a kind that has no name on the command line.
    let name = match &surveyed.record {
        Some(record) if !record.status.one_off => record.name.clone(),
        _ => qualified(&surveyed.workload),
    };
    let mut words = vec![
        name,
        format!("--to-revision={}", note.from),
        format!("--context={}", context.name()),
        format!("--namespace={}", surveyed.object.namespace()),
    ];
    let kubeconfig = context.connection.kubeconfig.iter();
    words.extend(kubeconfig.map(|path| format!("--kubeconfig={}", path.display())));
    let words: Vec<String> = words.iter().map(|it| shell_word(it)).collect();
    Some(format!("kubectl rollouts undo {}", words.join(" ")))
}

/// OpenKruise has kinds with the same names as Kubernetes.
fn qualified(workload: &WorkloadRef) -> String {
    match workload.api_version().split_once('/') {
        Some((group, version)) if group != "apps" => {
            let kind = workload.kind.to_lowercase();
            format!("{kind}.{version}.{group}/{}", workload.name)
        }
        _ => workload.to_string(),
    }
}

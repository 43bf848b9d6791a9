//! What a command says when it ends with work left: what is done, what is live, and how to go on.

use crate::{
    api::{Outcome, Phase, Release},
    cluster::store,
    engine::{Seen, network::Network},
    text::{Place, counted, shell_word},
    view::View,
};

/// How far a rollback has got, for a command that ends early. `since` counts the releases that had
/// ended when the command began.
pub fn rollback_so_far(seen: &Seen, since: u64) -> String {
    let status = &seen.record.status;
    let last = status.history.last();
    if status.is_recalling()
        && let Some(last) = last
    {
        return format!(
            "the rollback of {} came after the old pods had gone, and {} is not fully released \
             again yet",
            last.title(),
            last.old_title()
        );
    }
    if let Some(release) = status.release.as_ref().filter(|it| it.ending.is_some()) {
        return format!(
            "the rollback of {} has begun: {}",
            release.title(),
            done_and_left(seen, release)
        );
    }
    if let Some(request) = &status.requests.rollback {
        return format!(
            "the rollback of {} is recorded, but traffic has not moved",
            request.revision
        );
    }
    match last.filter(|last| last.number > since) {
        Some(last) if matches!(last.outcome, Outcome::RolledBack | Outcome::Cancelled) => {
            format!("{} was rolled back", last.title())
        }
        _ if status.requests.delete.is_some() => {
            "the deletion is recorded, but nothing was rolled back and traffic has not moved".into()
        }
        _ => "nothing was rolled back".to_owned(),
    }
}

fn done_and_left(seen: &Seen, release: &Release) -> String {
    let observed = seen.observe();
    let is_unread = seen.workload().is_none() || seen.unreadable().next().is_some();
    let traffic = match observed.network() {
        _ if observed.is_withdrawn() && !is_unread => {
            format!("all traffic is back on {}", release.old_title())
        }
        Some(network) if is_unread && is_off_every_route(&network) => {
            "its routes give it no more traffic".to_owned()
        }
        _ if is_unread => "traffic has not moved, as far as can be read".to_owned(),
        None => "its pods get requests until they stop".to_owned(),
        Some(network) => {
            let weights = network.routers.iter().map(|router| router.weight());
            match weights.max().filter(|weight| weight.get() > 0) {
                Some(weight) if weight >= release.routed.weight => {
                    format!("traffic has not moved, and it still has {weight}")
                }
                Some(weight) => format!("it still has {weight} of the traffic"),
                None if network.main_endpoints.canary == 0
                    && network.other_with_new_pods().is_none() =>
                {
                    format!("all traffic is back on {}", release.old_title())
                }
                None => "its pods still get requests through the Service".to_owned(),
            }
        }
    };
    let mut left = Vec::new();
    if seen.workload().map(|it| it.revision()) == Some(&release.revision) {
        left.push("restore the template".to_owned());
    }
    match observed.inventory().canary.pods.len() {
        0 => {}
        pods => left.push(format!("remove {}", counted(pods, "new pod"))),
    }
    left.push("clean up".to_owned());
    format!("{traffic}. Left to do: {}", left.join(", "))
}

fn is_off_every_route(network: &Network) -> bool {
    let mut routers = network.routers.iter();
    !network.routers.is_empty() && routers.all(|it| it.object().is_some() && !it.feeds_canary())
}

/// After a rollback or an undo, which leave Helm's own history as it is.
pub fn helm_reminder(seen: &Seen, place: &Place) -> Vec<String> {
    let Some(release) = seen.workload().and_then(store::helm_release) else {
        return Vec::new();
    };
    let mut arguments = format!("{} -n {}", shell_word(&release), seen.record.namespace);
    for (flag, value) in [
        ("--kube-context", &place.context),
        ("--kubeconfig", &place.kubeconfig),
    ] {
        arguments.extend(value.iter().map(|it| format!(" {flag} {}", shell_word(it))));
    }
    vec![
        format!("Helm's release {release:?} may still have the bad version, and deploy it again."),
        // After a pipeline's own `helm rollback`, a second one with no number is the bad revision.
        format!(
            "Find the last good revision with `helm history {arguments}`, and give its \
             number to `helm rollback`."
        ),
    ]
}

/// The lines to print at exit if work is left: what is live, and how to go on.
pub fn next_steps(view: &View) -> Vec<String> {
    if !has_work(view) {
        return Vec::new();
    }
    [vec![what_is_live(view)], ways_on(view, &view.name)].concat()
}

/// The same for a group: a line for each member that has work left, and one set of commands.
pub fn next_steps_of_group(group: &str, members: &[View]) -> Vec<String> {
    let busy = members.iter().filter(|view| has_work(view));
    let needs_person = |view: &&View| {
        (
            view.controls.resume,
            view.phase == Phase::WaitingForApproval,
        )
    };
    let Some(foremost) = busy.clone().max_by_key(needs_person) else {
        return Vec::new();
    };
    let live = busy.map(|view| format!("{}: {}", view.name, what_is_live(view)));
    live.chain(ways_on(foremost, &format!("group/{group}")))
        .collect()
}

fn has_work(view: &View) -> bool {
    view.release.is_some() || view.phase == Phase::Pending || view.unattended
}

fn what_is_live(view: &View) -> String {
    let (title, phase, (ready, wanted)) = (view.title(), view.phase, view.ready());
    let live = match (&view.release, view.weight) {
        (None, _) => format!("{} is {phase}.", view.name),
        (Some(_), Some(_)) if phase != Phase::Promoting => {
            let exposure = view.exposure();
            format!("{title} has {exposure}, with {ready}/{wanted} new pods ready ({phase}).")
        }
        _ => format!("{title} has {ready}/{wanted} new pods ready ({phase})."),
    };
    let driver = match view.driver.as_ref().filter(|it| !it.is_me) {
        Some(driver) => format!("{} carries it on.", driver.name),
        None => "Nothing moves and nothing is checked until you run a command below.".to_owned(),
    };
    format!("{live} {driver}")
}

fn ways_on(view: &View, name: &str) -> Vec<String> {
    let name = format!("{name} -n {}", view.namespace);
    let command = match view.phase {
        _ if view.reason.is_freeze() => "wait",
        _ if view.controls.resume => "continue",
        Phase::WaitingForApproval | Phase::Stalled if view.controls.approve => "promote",
        _ => "wait",
    };
    let mut lines = vec![format!("Go on:      kubectl rollouts {command} {name}")];
    if !view.is_way_back
        && !matches!(
            view.phase,
            Phase::RollingBack | Phase::Terminating | Phase::Disabling
        )
    {
        lines.push(format!("Roll back:  kubectl rollouts rollback {name}"));
    }
    lines.push(format!("Watch:      kubectl rollouts watch {name}"));
    lines
}

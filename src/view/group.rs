//! A group as one release. No object stands for it, so this is worked out from its members.

use serde::Serialize;

use super::View;
use crate::api::{Phase, Reason};

/// The phases in the order in which they speak for a group. It is Healthy only if no member has
/// anything else to say.
const URGENCY: [Phase; 13] = [
    Phase::RollingBack,
    Phase::Stalled,
    Phase::Paused,
    Phase::WaitingForApproval,
    Phase::Progressing,
    Phase::Promoting,
    Phase::Pending,
    Phase::Terminating,
    Phase::Disabling,
    Phase::RolledBack,
    Phase::Initial,
    Phase::Healthy,
    Phase::Disabled,
];

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct GroupView {
    pub name: String,
    pub phase: Phase,
    pub reason: Reason,
    pub message: String,
    /// The members that others are waiting for.
    pub waits_for: Vec<String>,
    /// A member has work to do, and nobody drives it.
    pub unattended: bool,
}

impl GroupView {
    /// `members` has each one's name, and its view or why it cannot be read. None if it is empty.
    pub fn new(name: &str, members: &[(&str, &Result<View, String>)]) -> Option<Self> {
        let views: Vec<&View> = members.iter().flat_map(|(_, view)| *view).collect();
        let lead = views.iter().min_by_key(|view| {
            let urgency = URGENCY.iter().position(|phase| *phase == view.phase);
            // The member that has failed or is behind knows more than those that follow it.
            let follows = waits_for_fellows(view) || view.reason.is_from_fellow();
            (urgency, follows)
        });
        let unreadable = members
            .iter()
            .find_map(|(name, view)| Some((name, view.as_ref().err()?)));
        let (phase, reason, message) = match (lead, unreadable) {
            (Some(lead), None) => (lead.phase, lead.reason, message(lead)),
            (Some(lead), _) if lead.phase == Phase::RollingBack => {
                (lead.phase, lead.reason, message(lead))
            }
            (_, Some((name, why))) => {
                (Phase::Stalled, Reason::Unreadable, format!("{name}: {why}"))
            }
            (None, None) => return None,
        };
        let mut waits_for = Vec::new();
        // At a gate, all wait for a person.
        if phase != Phase::WaitingForApproval && views.iter().any(|view| waits_for_fellows(view)) {
            let behind = members
                .iter()
                .filter(|(_, view)| view.as_ref().map_or(true, is_behind));
            waits_for.extend(behind.map(|(name, _)| (*name).to_owned()));
        }
        Some(Self {
            name: name.to_owned(),
            phase,
            reason,
            message,
            waits_for,
            unattended: views.iter().any(|view| view.unattended),
        })
    }
}

fn message(lead: &View) -> String {
    match lead.phase {
        Phase::Healthy => "no release is in flight".to_owned(),
        Phase::WaitingForApproval => lead.bare_message().to_owned(),
        _ => format!("{}: {}", lead.name, lead.bare_message()),
    }
}

fn waits_for_fellows(view: &View) -> bool {
    matches!(view.reason, Reason::WaitingForGroup | Reason::GroupBlocked)
}

/// It has a change, and waits for something other than its fellows.
fn is_behind(view: &View) -> bool {
    let has_change = view.release.is_some()
        || (view.stable_revision.is_some() && view.revision != view.stable_revision);
    has_change && !waits_for_fellows(view)
}

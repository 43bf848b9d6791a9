//! Flagger's webhooks, which become checks or notifications, and its alerts.

use std::collections::BTreeMap;

use super::Canary;
use crate::{
    api::{Check, Consequence, Format, Notification, Span, Topic, Webhook, When},
    manifest::convert::{
        draft::Draft,
        field::{Field, Flaw},
        text::literal,
    },
};

const EVENTS: [Topic; 9] = [
    Topic::Started,
    Topic::WaitingForApproval,
    Topic::StepPassed,
    Topic::CheckFailed,
    Topic::Stalled,
    Topic::RolledBack,
    Topic::Superseded,
    Topic::Bypassed,
    Topic::Completed,
];
const ERRORS: [Topic; 3] = [Topic::Stalled, Topic::RolledBack, Topic::Bypassed];

impl<'a> Canary<'a> {
    pub(super) fn hooks(&self, draft: &mut Draft) {
        for hook in self.analysis.get("webhooks").items() {
            hook.or_lose(self.hook(draft, &hook));
        }
        for alert in self.analysis.get("alerts").items() {
            alert.or_lose(self.alert(draft, &alert));
        }
    }

    fn hook(&self, draft: &mut Draft, hook: &Field) -> Result<(), Flaw> {
        // A call that fails is made again after the interval.
        hook.ignore(&["retries", "muteAlert"]);
        if hook.get("disableTLS").is_true() {
            hook.get("disableTLS")
                .lose("certificates are checked; put ca.crt in a Secret");
        }
        let (kind, mut check) = (hook.get("type"), self.check(hook));
        let (when, is_a_gate) = match kind.text().as_deref() {
            Some("confirm-rollout") => (When::BeforeRelease, true),
            Some("event") => return notify(draft, hook, &EVENTS),
            Some("post-rollout") => {
                draft.note(
                    "A post-rollout hook gets the phase Healthy or RolledBack, not Succeeded or Failed.",
                );
                return notify(draft, hook, &[Topic::RolledBack, Topic::Completed]);
            }
            Some("pre-rollout" | "rollout" | "confirm-traffic-increase" | "confirm-promotion")
            | None
                if self.skips_analysis =>
            {
                hook.skip();
                return Ok(());
            }
            Some("pre-rollout") => (When::BeforeTraffic, false),
            Some("rollout") | None => (When::During, false),
            Some("confirm-traffic-increase") => (When::BeforeTraffic, true),
            Some("confirm-promotion") => (When::BeforeFinish, true),
            Some("rollback") => {
                return Err(kind.flaw(
                    "no check fails on success; have the caller run `kubectl rollouts rollback`",
                ));
            }
            Some(_) => return Err(kind.flaw("is unknown")),
        };
        if is_a_gate {
            (check.on_failure, check.failure_threshold) = (Some(Consequence::Wait), None);
        }
        let entry = |(key, it): (&str, Field)| Ok((key.to_owned(), literal(&it)?));
        let webhook = Webhook {
            metadata: hook
                .get("metadata")
                .entries()
                .into_iter()
                .map(entry)
                .collect::<Result<_, Flaw>>()?,
            url: Some(draft.url(&literal(&hook.get("url"))?)),
            timeout: hook.get("timeout").duration().unwrap_or(Span::seconds(10)),
            secret_ref: None,
            headers: BTreeMap::new(),
        };
        draft.check(
            hook,
            Check {
                when,
                webhook: Some(webhook),
                ..check
            },
        )
    }

    fn alert(&self, draft: &mut Draft, alert: &Field<'a>) -> Result<(), Flaw> {
        alert.ignore(&["name"]);
        let events = match alert.get("severity").text().as_deref() {
            None | Some("info") => None,
            Some("warn") => Some([&[Topic::WaitingForApproval], &ERRORS[..]].concat()),
            Some("error") => Some(ERRORS.to_vec()),
            Some(_) => return Err(alert.get("severity").flaw("is unknown")),
        };
        let reference = alert.get("providerRef");
        let notification =
            self.with_referent(draft, "AlertProvider", &reference, |draft, spec, secret| {
                let format = match spec.get("type").text().as_deref() {
                    Some("slack") => Format::Slack,
                    Some("msteams") => Format::Teams,
                    _ => return Err(spec.get("type").flaw("only slack and msteams have a format here")),
                };
                if spec.get("channel").text().is_some() {
                    draft.note(
                        "An alert names no channel, and goes to the one that its webhook address belongs to.",
                    );
                }
                spec.ignore(&["username"]);
                spec.get("proxy").lose_if_set("a driver takes its proxy from HTTPS_PROXY");
                // As in Flagger, the Secret's address wins.
                let secret_ref = secret(&spec.get("secretRef"))?;
                let url =
                    spec.get("address").text().filter(|_| secret_ref.is_none()).map(|it| draft.url(&it));
                Ok(Notification { url, secret_ref, format, events })
            })?;
        draft.notification(alert, notification)
    }
}

fn notify(draft: &mut Draft, hook: &Field, events: &[Topic]) -> Result<(), Flaw> {
    if !hook.get("metadata").entries().is_empty() {
        return Err(hook
            .get("metadata")
            .flaw("this hook would be a notification, which sends no metadata of yours"));
    }
    // A notice is sent until it arrives.
    hook.ignore(&["timeout"]);
    let url = Some(draft.url(&literal(&hook.get("url"))?));
    draft.notification(
        hook,
        Notification {
            url,
            secret_ref: None,
            format: Format::Json,
            events: Some(events.to_vec()),
        },
    )
}

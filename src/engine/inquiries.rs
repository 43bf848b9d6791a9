//! Logs and Events that the driver fetches in the background. No decision waits for them.

use std::{collections::BTreeMap, time::Duration};

use super::probe::{Answer, Probe, Question};
use crate::{
    api::{POD_HEALTH, Span},
    model::{Event, Events, Tick},
};

/// How long a question that could not be answered rests. Most likely we lack the right.
const AFTER_ERROR: Duration = Duration::from_secs(60);

/// Each has one question at a time, which bounds the requests however many pods fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Log,
    TroubledPod,
    LostPod,
    Workload,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inquiries(BTreeMap<Topic, Inquiry>);

#[derive(Clone, Debug, PartialEq)]
struct Inquiry {
    probe: Probe,
    occasion: String,
    asked_at: Tick,
    is_open: bool,
    /// It stays while the same question is asked again.
    answer: Option<Answer>,
}

impl Inquiries {
    /// Asks, unless this was the topic's last question and occasion.
    pub(super) fn ask(&mut self, topic: Topic, question: Question, occasion: &str, now: Tick) {
        let earlier = self.0.get(&topic);
        let earlier = earlier.filter(|it| it.probe.question == question);
        if earlier.is_some_and(|it| it.occasion == occasion) {
            return;
        }
        let inquiry = Inquiry {
            answer: earlier.and_then(|it| it.answer.clone()),
            probe: Probe {
                id: format!("{}/{occasion}", probe_id(topic, now)),
                timeout: Span::seconds(5),
                question,
            },
            occasion: occasion.to_owned(),
            asked_at: now,
            is_open: true,
        };
        self.0.insert(topic, inquiry);
    }

    /// Asks the topic's question again if that is due, and otherwise says when it will be.
    pub(super) fn repeat(&mut self, topic: Topic, every: Duration, now: Tick) -> Option<Tick> {
        let inquiry = self.0.get_mut(&topic).filter(|it| !it.is_open)?;
        let due = match inquiry.answer {
            Some(Answer::Error(_)) => inquiry.asked_at + AFTER_ERROR,
            _ => inquiry.asked_at + every,
        };
        if due > now {
            return Some(due);
        }
        inquiry.probe.id = probe_id(topic, now);
        inquiry.asked_at = now;
        inquiry.is_open = true;
        None
    }

    pub(super) fn is_answered(&self, topic: Topic) -> bool {
        self.0.get(&topic).is_some_and(|it| !it.is_open)
    }

    /// The Events that were last fetched for the topic, if they are about the object with this UID.
    pub(super) fn events(&self, topic: Topic, uid: &str) -> Events<'_> {
        let all: &[Event] = match self.0.get(&topic).and_then(|it| it.answer.as_ref()) {
            Some(Answer::Events(events)) => events,
            _ => &[],
        };
        Events::about(uid, all)
    }

    /// The log that was last fetched, if this was the question.
    pub(super) fn log(&self, question: &Question) -> Option<&str> {
        let inquiry = self.0.get(&Topic::Log)?;
        match &inquiry.answer {
            Some(Answer::Log(log)) if inquiry.probe.question == *question => Some(log),
            _ => None,
        }
    }

    /// The probes that the driver should have in flight.
    pub fn probes(&self) -> impl Iterator<Item = &Probe> {
        self.0.values().filter(|it| it.is_open).map(|it| &it.probe)
    }

    /// Takes in the answer to a probe. It is dropped if the probe is not one of these.
    pub fn answer(&mut self, id: &str, answer: &Answer) {
        if let Some(inquiry) = self.0.values_mut().find(|it| it.probe.id == id) {
            inquiry.answer = Some(answer.clone());
            inquiry.is_open = false;
        }
    }
}

fn probe_id(topic: Topic, now: Tick) -> String {
    format!("{POD_HEALTH}/{topic:?}/{}", now.as_nanos())
}

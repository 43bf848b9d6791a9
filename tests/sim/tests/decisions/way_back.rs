//! What does not stop a release that goes back to an earlier revision, and what does.

use kubectl_rollouts::internals::{
    api::{Cause, Pace, Reason, Stage},
    engine::requests::Command,
};
use sim::Example;

use super::{at_rest, at_stage, roll_back, rows::*};

const STARTS: &[&str] = &["save Progressing Started"];

fn undo_is_requested() -> Example {
    let mut example = at_rest(canary());
    pause(&mut example);
    ship(&mut example);
    example.ask(|revision| Command::Undo { revision });
    example
}

fn recall_is_requested() -> Example {
    let mut example = undo_is_requested();
    let request = example.record.status.requests.release.as_mut().unwrap();
    (request.pace, request.undo) = (Pace::Recall, false);
    example
}

#[test]
fn an_earlier_pause_a_preflight_a_queue_or_an_invalid_spec_does_not_stop_it() {
    let rows: &[Row] = &[
        ("it was paused before", nothing, STARTS),
        ("the spec is invalid", spoil_spec, STARTS),
        (
            "the preflight fails",
            |it| it.memory.objection = Some(Cause::new(Reason::PreflightFailed, "")),
            STARTS,
        ),
        (
            "the controller is full",
            |it| it.memory.objection = Some(Cause::new(Reason::Queued, "")),
            STARTS,
        ),
    ];
    for situation in [undo_is_requested, recall_is_requested] {
        check(situation, rows);
        let mut example = situation();
        spoil_spec(&mut example);
        example.step();
        delete(&mut example);
        example.run_until(|record| record.status.release.is_none());
        assert_eq!(example.record.status.history[0].reason, Reason::Completed);
    }
}

#[test]
fn a_later_pause_stops_only_an_undo() {
    check(
        undo_is_requested,
        &[("undo", pause, &["save Paused Paused"])],
    );
    check(recall_is_requested, &[("recall", pause, STARTS)]);
}

#[test]
fn a_late_rollback_stays_the_outcome_while_and_after_the_old_revision_is_released_again() {
    let mut example = at_stage(canary(), Stage::Retire);
    let recalled = |it: &Example| it.record.status.last_recalled().map(|past| past.number);
    assert_eq!(recalled(&example), None);
    roll_back(&mut example);
    example.run_until(|record| record.status.is_recalling());
    assert_eq!(recalled(&example), Some(1));
    example.run();
    assert_eq!(example.record.status.releases_ended(), 2);
    assert_eq!(recalled(&example), Some(1));
}

//! The dashboard without a cluster: views in, keys in, screens and effects out.

mod cockpit;
mod keys;
mod screens;
mod together;

use chrono::{Local, TimeDelta, TimeZone};
use crossterm::event::{KeyCode, KeyEvent};
use ratatui::{buffer::Buffer, layout::Rect};
use unicode_width::UnicodeWidthStr;

use super::{draw::draw, effect::Effect, host::Setup, state::State};
use crate::{
    api::{
        self, Attribution, Cause, Controls, Ending, Event, Gate, Pause, Phase, Reason, Record,
        Release, Revision, Spec, Stage, Style, Time,
    },
    driver::fleet::{Key, Rights},
    engine::requests::Command,
    view::{
        board::{Board, Context, Row, RowKey},
        *,
    },
};

/// In local time, so that screens are the same in every time zone.
fn ago(seconds: i64) -> Time {
    Local
        .with_ymd_and_hms(2030, 1, 15, 14, 13, 30)
        .unwrap()
        .to_utc()
        - TimeDelta::seconds(seconds)
}

fn act(by: &str, seconds: i64) -> Attribution {
    Attribution {
        by: by.into(),
        at: ago(seconds),
        ..Attribution::default()
    }
}

fn revision(hash: &str) -> Revision {
    Revision(hash.into())
}

fn pods(count: usize) -> Vec<PodView> {
    let pod = |index: usize| PodView {
        name: format!("web-7f4b21-{:05x}", (index + 1) * 211_111 % 0xfffff),
        batch: Some((index + 1).min(3)),
        node: format!("node-{}", index % 3),
        restarts: 0,
        health: Health::Ready,
        state: "Ready".into(),
    };
    (0..count).map(pod).collect()
}

fn old_pods(count: usize) -> Vec<PodView> {
    let old = |pod: PodView| PodView {
        name: pod.name.replace("7f4b21", "5d9c7b"),
        batch: None,
        ..pod
    };
    pods(count).into_iter().map(old).collect()
}

/// At the last of three gates.
fn at_gate() -> View {
    let batch = |step, pods, weight, pause: Option<&str>, state| {
        let pause = pause.map(|it| it.parse::<Pause>().unwrap());
        Batch {
            step,
            pods,
            weight,
            selection: None,
            pause,
            state,
            approval: (step == Some(1)).then(|| act("ci", 660)),
        }
    };
    let route = |name: &str, rule: &str| Route {
        role: Role::Weight,
        name: name.into(),
        rule: rule.into(),
        weight: Some(50),
        share: Some(50),
        desired_weight: 50,
        state: RouteState::Accepted,
        message: "accepted by gateway/public".into(),
    };
    let event = |seconds, reason, message: &str| Event {
        serial: 1,
        at: ago(seconds),
        reason,
        message: message.into(),
    };
    View {
        name: "web".into(),
        namespace: "shop".into(),
        workload: "deployment/web".into(),
        style: Style::Canary,
        group: None,
        wave: None,
        phase: Phase::WaitingForApproval,
        reason: Reason::WaitingForApproval,
        message: "step 3 of 3 is ready and waits for approval".into(),
        outage: None,
        revision: Some(revision("7f4b21")),
        images: "web:1.9".into(),
        stable_revision: Some(revision("5d9c7b")),
        stable_images: "web:1.8".into(),
        step: 3,
        steps: 3,
        weight: Some(50),
        desired_weight: Some(50),
        share_after_commit: None,
        pod_share: 33,
        replicas: Replicas {
            desired: 10,
            updated: 5,
            ready: 5,
        },
        stable_replicas: Replicas {
            desired: 10,
            updated: 10,
            ready: 10,
        },
        routes: vec![
            route("httproute/web", "/api"),
            route("httproute/web-int", "/"),
        ],
        checks: vec![Check {
            name: "pods".into(),
            result: Some(crate::api::Judgement::Pass),
            passing: true,
            message: "none failing".into(),
            ..Check::default()
        }],
        measured: None,
        failure_log: Vec::new(),
        batches: vec![
            batch(Some(1), 1, 5, Some("manual"), BatchState::Passed),
            batch(Some(2), 2, 10, Some("5m"), BatchState::Passed),
            batch(Some(3), 5, 50, Some("manual"), BatchState::Current),
            batch(None, 10, 100, None, BatchState::Ahead),
        ],
        pods: pods(5),
        stable_pods: old_pods(10),
        freeze: None,
        history: Vec::new(),
        leaked_pods: 0,
        left_out_nodes: Vec::new(),
        is_way_back: false,
        helm_release: None,
        gate: Some(GateView {
            visit: 3,
            since: ago(130),
            until: None,
        }),
        release: Some(ReleaseView {
            number: 4,
            started: act("alice", 900),
            weights: vec![(ago(870), 5), (ago(640), 10), (ago(140), 50)],
            previous_step: 2,
            ..ReleaseView::default()
        }),
        last_release: None,
        driver: Some(DriverView {
            name: "sam@laptop".into(),
            last_seen: None,
            is_me: true,
        }),
        unattended: false,
        lost_driver: None,
        controls: Controls::default(),
        events: vec![
            event(660, Reason::Approved, "ci approved web:1.9 at step 1"),
            event(320, Reason::StepPassed, "step 2 passed; on to 5 new pods"),
            event(140, Reason::WeightChanged, "weight 10% → 50%"),
            event(
                130,
                Reason::WaitingForApproval,
                "step 3 of 3 is ready and waits for approval",
            ),
        ],
    }
}

fn at_rest(name: &str) -> View {
    let mut view = View {
        name: name.into(),
        phase: Phase::Healthy,
        reason: Reason::Held,
        message: "no release is in flight; the next change to the pod template starts one".into(),
        revision: Some(revision("5d9c7b")),
        images: "web:1.8".into(),
        step: 0,
        checks: Vec::new(),
        pods: Vec::new(),
        gate: None,
        release: None,
        driver: None,
        events: Vec::new(),
        ..at_gate()
    };
    view.batches
        .iter_mut()
        .for_each(|it| (it.state, it.approval) = (BatchState::Ahead, None));
    view.routes
        .iter_mut()
        .for_each(|it| (it.share, it.desired_weight) = (Some(0), 0));
    view
}

fn record() -> Record {
    let workload = serde_json::from_str(r#"{"kind": "Deployment", "name": "web"}"#).unwrap();
    Record::new("shop", "web", Spec::new(workload, Vec::new()))
}

/// What a record that gives this view would allow.
fn controls(view: &View) -> Controls {
    let mut record = record();
    record.status.stable_revision = view.stable_revision.clone();
    let release = view.release.as_ref().map(|release| Release {
        stage: release.stage,
        gate: view.gate.as_ref().map(|gate| Gate {
            visit: gate.visit,
            since: gate.since,
            until: None,
            approval: None,
        }),
        ending: release.ending.map(|outcome| Ending {
            outcome,
            cause: Cause::new(view.reason, &view.message),
            template_restored: true,
        }),
        ..Release::default()
    });
    record.status.release = release.map(Box::new);
    api::State::of(&record, view.revision.as_ref()).controls(view.phase)
}

fn key(context: usize, name: &str) -> RowKey {
    let rollout = Key::new("shop", name);
    RowKey { context, rollout }
}

fn put(state: &mut State, view: View) {
    put_in(state, 0, view);
}

fn put_in(state: &mut State, context: usize, mut view: View) {
    view.controls = controls(&view);
    let rollout = Key::new(&view.namespace, &view.name);
    let row = Row {
        group: view.group.clone(),
        is_named: match &state.board.focus {
            Focus::Rollout(name) => *name == view.name,
            _ => true,
        },
        is_vouched: true,
        fully_read: true,
        gone: false,
        ours: view.driver.as_ref().is_some_and(|it| it.is_me),
        recalling: false,
        rights: Rights::Enough,
        stale: None,
        view: Ok(view),
    };
    state.board.rows.insert(RowKey { context, rollout }, row);
}

/// With no rows yet.
fn empty(scope: Option<&str>, focus: Focus, contexts: &[&str]) -> State {
    let setup = Setup {
        scope: scope.map(Into::into),
        namespace: Some("shop".into()),
        has_selector: false,
        read_only: false,
    };
    let mut board = Board::new(focus, contexts.len() > 1);
    board.contexts.extend(contexts.iter().map(|name| Context {
        name: (*name).to_owned(),
        user: Some("sam".into()),
        ..Context::default()
    }));
    State::new(setup, board, ago(0))
}

fn dashboard(scope: Option<&str>, views: impl IntoIterator<Item = View>) -> State {
    let mut state = empty(scope, Focus::All, &["prod-eu"]);
    views.into_iter().for_each(|view| put(&mut state, view));
    state.refresh(ago(0));
    state
}

/// The commands that these effects send.
fn commands(effects: Vec<Effect>) -> Vec<(RowKey, Command, Option<String>)> {
    let of_effect = |effect| match effect {
        Effect::Ask { commands, why, .. } => commands
            .into_iter()
            .map(move |(key, command)| (key, command, why.clone())),
        other => panic!("{other:?} sends no command"),
    };
    effects.into_iter().flat_map(of_effect).collect()
}

fn screen(state: &State, width: u16, height: u16) -> String {
    let mut buffer = Buffer::empty(Rect::new(0, 0, width, height));
    draw(state, &mut buffer);
    let row = |y| {
        let (mut text, mut x) = (String::new(), 0);
        while x < width {
            text.push_str(buffer[(x, y)].symbol());
            x += buffer[(x, y)].symbol().width().max(1) as u16;
        }
        text.trim_end().to_owned()
    };
    (0..height).map(row).collect::<Vec<_>>().join("\n")
}

/// Types as a person does, with a frame after each key. Returns the effects.
fn press(state: &mut State, keys: &str) -> Vec<Effect> {
    let one = |key| {
        let code = match key {
            '\r' => KeyCode::Enter,
            '\t' => KeyCode::Tab,
            '\x1b' => KeyCode::Esc,
            key => KeyCode::Char(key),
        };
        let effect = state.press(KeyEvent::from(code));
        state.refresh(ago(0));
        screen(state, 80, 24);
        effect
    };
    keys.chars().filter_map(one).collect()
}

//! After a change on purpose, `INSTA_UPDATE=always cargo test --lib tui` writes the snapshots
//! again.

use insta::assert_snapshot;

use super::*;
use crate::{api::Outcome, tui::meter::Metered};

fn in_phase(phase: Phase) -> View {
    let flying = |stage, ending| {
        let release = Some(ReleaseView {
            stage,
            ending,
            ..at_gate().release.unwrap()
        });
        View {
            gate: None,
            release,
            ..at_gate()
        }
    };
    let changed = || View {
        revision: Some(revision("7f4b21")),
        images: "web:1.9".into(),
        ..at_rest("web")
    };
    let unheld = || View {
        stable_revision: None,
        ..at_rest("web")
    };
    let (mut view, reason, message) = match phase {
        Phase::Initial => (
            unheld(),
            Reason::WorkloadStale,
            "deployment/web is not held yet",
        ),
        Phase::Healthy => return at_rest("web"),
        Phase::Pending => (
            changed(),
            Reason::ChangeHeld,
            "7f4b21 is held and waits for its release",
        ),
        Phase::Progressing => (
            flying(Stage::Steps, None),
            Reason::PodsStarting,
            "4 of 5 new pods are ready",
        ),
        Phase::WaitingForApproval => return at_gate(),
        Phase::Paused => (at_gate(), Reason::Paused, "sam paused"),
        Phase::Promoting => (
            flying(Stage::Finish, None),
            Reason::PodsStarting,
            "5 of 10 new pods are ready",
        ),
        Phase::RollingBack => (
            flying(Stage::Steps, Some(Outcome::RolledBack)),
            Reason::Settling,
            "settling",
        ),
        Phase::RolledBack => (
            changed(),
            Reason::RevisionRejected,
            "web:1.9 was rolled back before, and is not released",
        ),
        Phase::Stalled => {
            return View {
                driver: at_gate().driver,
                unattended: false,
                phase,
                ..abandoned()
            };
        }
        Phase::Disabling => (at_rest("web"), Reason::Settling, "settling"),
        Phase::Disabled => (
            unheld(),
            Reason::Disabled,
            "deployment/web is not held, and rolls out by itself",
        ),
        Phase::Terminating => (
            at_rest("web"),
            Reason::Deleted,
            "deployment/web is given back",
        ),
    };
    match phase {
        Phase::Progressing => {
            (view.pods[4].health, view.pods[4].state, view.replicas.ready) =
                (Health::Starting, "Starting".into(), 4);
            view.pods.sort_by_key(|pod| pod.health);
            view.routes.iter_mut().for_each(|it| it.share = Some(10));
        }
        Phase::Promoting => {
            (view.batches[2].state, view.batches[3].state) =
                (BatchState::Passed, BatchState::Current)
        }
        Phase::RollingBack => view
            .routes
            .iter_mut()
            .for_each(|it| (it.share, it.desired_weight) = (Some(0), 0)),
        _ => {}
    }
    View {
        phase,
        reason,
        message: message.into(),
        ..view
    }
}

fn abandoned() -> View {
    let mut view = View {
        phase: Phase::Progressing,
        reason: Reason::DeadlineExceeded,
        message: "4 of 5 new pods are ready; one is OOMKilled".into(),
        gate: None,
        driver: None,
        unattended: true,
        lost_driver: Some(DriverView {
            name: "alice@mbp".into(),
            last_seen: Some(ago(110)),
            is_me: false,
        }),
        checks: vec![Check {
            name: "pods".into(),
            result: Some(crate::api::Judgement::Fail),
            message: "1 failing: OOMKilled".into(),
            ..Check::default()
        }],
        ..at_gate()
    };
    view.replicas.ready = 4;
    view.pods.reverse();
    (
        view.pods[0].health,
        view.pods[0].state,
        view.pods[0].restarts,
    ) = (Health::Failing, "OOMKilled".into(), 14);
    let reset = &mut view.routes[1];
    (reset.share, reset.state, reset.message) = (
        Some(0),
        RouteState::Reset,
        "reset by kustomize-controller".into(),
    );
    view
}

fn fleet(resting: usize) -> State {
    let api = View {
        name: "api".into(),
        namespace: "data".into(),
        ..at_gate()
    };
    let rest = (0..resting).map(|number| at_rest(&format!("app-{number:03}")));
    dashboard(Some("all namespaces"), rest.chain([abandoned(), api]))
}

#[test]
fn every_phase() {
    use Phase::*;
    let flying = [
        Progressing,
        WaitingForApproval,
        Paused,
        Promoting,
        RollingBack,
        Stalled,
    ];
    for phase in [
        Initial,
        Healthy,
        Pending,
        RolledBack,
        Disabling,
        Disabled,
        Terminating,
    ]
    .into_iter()
    .chain(flying)
    {
        assert_snapshot!(
            format!("phase_{phase}"),
            screen(&dashboard(None, [in_phase(phase)]), 80, 24)
        );
    }
}

#[test]
fn the_main_sizes() {
    for (width, height) in [(40, 10), (60, 18), (80, 24), (120, 36), (200, 30)] {
        assert_snapshot!(
            format!("unattended_{width}x{height}"),
            screen(&dashboard(None, [abandoned()]), width, height)
        );
    }
}

#[test]
fn each_side_is_shown_as_measured_and_an_approval_says_what_judges_it() {
    let side = |requests_per_second, error_rate| api::Served {
        requests_per_second,
        share: Some(requests_per_second / 100.0),
        error_rate: Some(error_rate),
        mean_seconds: Some(0.021),
        p99_within_seconds: Some(0.1),
    };
    let measured = api::Measured {
        source: "the pods' http_requests_total".into(),
        canary: side(48.0, 0.5),
        stable: side(52.0, 0.0048),
    };
    let mut state = dashboard(None, [at_gate()]);
    state.metered = Metered::Figures(measured.clone());
    assert_snapshot!("measured_80x24", screen(&state, 80, 24));
    press(&mut state, "a");
    assert_snapshot!("approve_unjudged", screen(&state, 80, 24));

    let mut view = at_gate();
    view.measured = Some(measured);
    view.checks.push(Check {
        name: "traffic".into(),
        result: Some(api::Judgement::Undecided),
        passing: true,
        message: "about 4 more minutes at this traffic".into(),
        ..Check::default()
    });
    let mut state = dashboard(None, [view]);
    press(&mut state, "a");
    assert_snapshot!("approve_undecided", screen(&state, 80, 24));
}

#[test]
fn dialogs_and_pages() {
    let all = [
        ("approve", "amlooks fine"),
        ("promote", "Awe"),
        ("rollback", "r"),
        ("quit", "q"),
        ("help", "?"),
    ];
    for (name, keys) in all {
        let mut state = dashboard(None, [at_gate()]);
        press(&mut state, keys);
        assert_snapshot!(name, screen(&state, 80, 24));
    }
    for (name, view, key) in [
        ("take_over", abandoned(), "t"),
        ("continue", in_phase(Phase::Paused), "p"),
    ] {
        let mut state = dashboard(None, [view]);
        press(&mut state, key);
        assert_snapshot!(name, screen(&state, 80, 24));
    }
}

#[test]
fn lists() {
    assert_snapshot!("list_empty", screen(&dashboard(Some("shop"), []), 80, 8));
    assert_snapshot!("list_80x24", screen(&fleet(3), 80, 24));
    let mut state = fleet(998);
    press(&mut state, "j");
    assert_snapshot!("list_of_1000", screen(&state, 120, 36));
    press(&mut state, "/app-99");
    assert_snapshot!("list_filtered", screen(&state, 120, 14));
}

#[test]
fn five_hundred_pods_leave_room_for_the_rest() {
    let mut view = View {
        pods: pods(500),
        replicas: Replicas {
            desired: 1000,
            updated: 500,
            ready: 499,
        },
        ..at_gate()
    };
    (view.batches[2].pods, view.batches[3].pods) = (500, 1000);
    (view.pods[0].health, view.pods[0].state, view.pods[0].batch) =
        (Health::Failing, "Error".into(), Some(3));
    assert_snapshot!("many_pods", screen(&dashboard(None, [view]), 120, 30));
}

#[test]
fn stale_and_read_only_with_wide_characters() {
    let mut view = at_gate();
    view.release.as_mut().unwrap().started.why =
        Some("接続プールを二十から五十に増やす 🚀".repeat(2));
    view.routes[0].rule = "/商品".into();
    let mut state = dashboard(None, [view]);
    state.setup.read_only = true;
    state.board.contexts[0].stale = Some((ago(12), "cannot reach the API server".into()));
    assert_snapshot!("stale", screen(&state, 80, 24));
}

#[test]
fn no_size_is_too_small_and_the_context_shows_wherever_it_can() {
    for keys in ["", "\t\tG", "?G", "a", "Aw", "q", "/"] {
        let mut state = fleet(3);
        press(&mut state, keys);
        for width in [0, 1, 2, 3, 5, 7, 8, 9, 12, 40, 118, 190] {
            for height in [0, 1, 2, 3, 4, 5, 7, 17] {
                let screen = screen(&state, width, height);
                assert!(
                    width < 40 || height < 17 || screen.contains("prod-eu"),
                    "{screen}"
                );
            }
        }
    }
}

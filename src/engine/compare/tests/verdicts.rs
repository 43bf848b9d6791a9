//! What happens in one release, with traffic that has no chance in it.

use serde_json::json;

use super::*;
use crate::api::Judgement::*;

impl Service {
    /// Has each pod serve, and reads, `intervals` times. Gives the results without repeats.
    fn run(&mut self, intervals: usize, mut serve: impl FnMut(&mut Pod)) -> Vec<Judgement> {
        let mut interval = |_| {
            self.pods.iter_mut().for_each(&mut serve);
            self.read()
        };
        let mut results: Vec<Judgement> = (0..intervals).map(&mut interval).collect();
        results.dedup();
        results
    }

    fn passed() -> Self {
        let mut service = Self::new(json!({}));
        assert_eq!(service.run(30, errors(0.5, 0.5)), [Undecided, Pass]);
        service
    }
}

/// 100 requests on each pod, with this many errors on a canary pod and on a stable one.
fn errors(canary: f64, stable: f64) -> impl Fn(&mut Pod) {
    move |pod| match pod.side {
        Side::Canary => pod.serve(100.0, canary),
        Side::Stable => pod.serve(100.0, stable),
    }
}

/// 100 requests on each pod, of which the canary's take these times. Stable's take 20 ms.
fn timed(canary: &[(f64, f64)]) -> impl Fn(&mut Pod) {
    move |pod| {
        pod.serve(100.0, 0.0);
        match pod.side {
            Side::Canary => canary.iter().for_each(|(n, time)| pod.time(*n, *time)),
            Side::Stable => pod.time(100.0, 0.02),
        }
    }
}

#[test]
fn the_forecast_says_when_a_healthy_canary_will_pass() {
    let mut service = Service::new(json!({}));
    let thin = |pod: &mut Pod| pod.serve(20.0, 0.0);
    assert_eq!(service.run(3, thin), [Undecided]);
    assert_eq!(
        service.explain(Undecided).message,
        "warming up; about 8 more minutes at this traffic"
    );
    assert_eq!(service.run(7 * 6, thin), [Undecided]);
    assert_eq!(service.run(9, thin), [Undecided, Pass]);
    assert_eq!(
        service.explain(Pass).message,
        "good enough: errors 0% against 0%, latency not judged"
    );
}

#[test]
fn a_canary_that_fails_half_its_requests_is_caught_during_its_warm_up() {
    let mut service = Service::new(json!({}));
    assert_eq!(service.run(5, errors(50.0, 0.5)), [Undecided, Fail]);
    assert_eq!(
        service.explain(Fail).message,
        "worse: 50% of the canary's 400 requests failed, above the limit of 10% (failAbove)"
    );
}

#[test]
fn a_canary_that_breaks_both_sides_does_not_pass_for_being_like_stable() {
    let mut service = Service::new(json!({"warmUp": "0s"}));
    assert_eq!(service.run(6, errors(30.0, 30.0)), [Undecided, Fail]);
}

#[test]
fn a_late_fault_takes_the_pass_away_at_once_and_then_fails() {
    let mut service = Service::passed();
    assert_eq!(service.run(1000, errors(0.5, 0.5)), [Pass]);
    assert_eq!(service.run(2, errors(8.0, 0.5)).last(), Some(&Undecided));
    assert_eq!(service.run(4, errors(8.0, 0.5)).last(), Some(&Fail));
    let message = service.explain(Fail).message;
    assert!(
        message.starts_with("worse: 8% of the canary's"),
        "{message}"
    );
}

#[test]
fn one_burst_on_the_canary_or_an_outage_of_both_sides_does_not_fail_it() {
    for (intervals, canary, stable) in [(1, 100.0, 0.5), (12, 8.0, 8.0)] {
        let mut service = Service::passed();
        let mut results = service.run(intervals, errors(canary, stable));
        results.extend(service.run(60, errors(0.5, 0.5)));
        assert!(!results.contains(&Fail), "{results:?}");
        assert_eq!(results.last(), Some(&Pass));
        // And the tests are as sharp afterwards.
        assert_eq!(service.run(6, errors(8.0, 0.5)).last(), Some(&Fail));
    }
}

#[test]
fn what_was_counted_before_the_first_reading_is_no_evidence() {
    let mut service = Service::new(json!({}));
    service.pods[0].serve(5000.0, 4000.0);
    assert_eq!(service.run(30, errors(0.5, 0.5)), [Undecided, Pass]);
}

#[test]
fn a_pod_that_restarts_or_joins_warms_up_before_it_is_compared() {
    for has_gateway in [false, true] {
        let mut service = Service::new(json!({}));
        service.has_gateway = has_gateway;
        service.run(30, errors(0.5, 0.5));
        service.pods[0].restart();
        service.pods[1].restart();
        service.pods.remove(2);
        service.pods.push(Pod::new(Side::Canary, 10));
        assert!(!service.run(7, errors(8.0, 0.5)).contains(&Fail));
        assert_eq!(service.run(9, errors(8.0, 0.5)).last(), Some(&Fail));
    }
}

#[test]
fn a_counter_that_falls_with_no_restart_in_sight_loses_one_interval() {
    let mut service = Service::passed();
    service.pods[0].totals = Totals::default();
    assert_eq!(service.run(6, errors(0.5, 0.5)), [Pass]);
    let canary = service.explain(Pass).measured.unwrap().canary;
    assert_eq!(
        (canary.requests_per_second, canary.error_rate),
        (10.0, Some(0.005))
    );
}

#[test]
fn each_step_is_cleared_anew_and_suspicion_carries_over() {
    let mut service = Service::passed();
    service.comparison.begin_step();
    assert_eq!(service.run(30, errors(0.5, 0.5)), [Undecided, Pass]);

    let steps_until_failure = (1..10).find(|_| {
        service.comparison.begin_step();
        service.run(3, errors(5.0, 0.5)).contains(&Fail)
    });
    assert!(matches!(steps_until_failure, Some(2..=4)));
}

#[test]
fn with_different_users_only_the_ceiling_applies_and_nothing_is_held_against_the_next_step() {
    let mut service = Service::new(json!({}));
    service.basis = Basis::DifferentUsers;
    assert_eq!(service.run(60, errors(3.0, 0.1)), [Undecided, Pass]);
    assert_eq!(
        service.explain(Pass).message,
        "errors are under 10%; not compared with stable, as the sides have different users"
    );
    service.basis = Basis::Stable;
    service.comparison.begin_step();
    assert_eq!(service.run(60, errors(0.1, 0.1)), [Undecided, Pass]);
    service.basis = Basis::DifferentUsers;
    assert_eq!(service.run(9, errors(40.0, 0.1)).last(), Some(&Fail));
}

#[test]
fn no_requests_and_too_few_are_no_data_and_continuing_gives_more_time() {
    let mut service = Service::passed();
    let only_stable = |pod: &mut Pod| {
        if pod.side == Side::Stable {
            pod.serve(100.0, 0.0);
        }
    };
    assert_eq!(service.run(12, only_stable), [Pass, NoData]);
    assert_eq!(
        service.explain(NoData).message,
        "the canary gets no requests but probes"
    );

    let mut service = Service::new(json!({}));
    let trickle = |pod: &mut Pod| pod.serve(3.0, 0.0);
    assert_eq!(service.run(200, trickle), [Undecided, NoData]);
    service.comparison.forgive(&service.settings);
    assert_eq!(service.run(150, trickle), [Undecided, Pass]);
}

#[test]
fn continuing_after_a_failure_judges_only_what_comes_next() {
    let mut service = Service::passed();
    assert_eq!(service.run(20, errors(8.0, 0.5)).last(), Some(&Fail));
    service.comparison.forgive(&service.settings);
    assert_eq!(service.run(30, errors(0.5, 0.5)), [Undecided, Pass]);
}

#[test]
fn latency_fails_beyond_its_margin_on_average_or_in_the_tail() {
    let verdict = |times: &[(f64, f64)], settings| {
        let mut service = Service::new(settings);
        let results = service.run(30, timed(times));
        assert_eq!(results.len(), 2, "{results:?}");
        service.explain(results[1]).message
    };
    assert_eq!(
        verdict(&[(100.0, 0.028)], json!({})),
        "good enough: errors 0% against 0%, latency 28ms against 20ms"
    );
    assert_eq!(
        verdict(&[(100.0, 0.04)], json!({})),
        "worse: the canary's requests take 40ms on average, and stable's 20ms"
    );
    assert_eq!(
        verdict(&[(92.0, 0.02), (8.0, 0.09)], json!({})),
        "worse: 8% of the canary's requests took over 50ms, and 0% of stable's over 25ms"
    );
    assert_eq!(
        verdict(&[(100.0, 0.04)], json!({"latencyMargin": "150%"})),
        "good enough: errors 0% against 0%, latency 40ms against 20ms"
    );
    assert_eq!(
        verdict(&[(100.0, 2.0)], json!({"latency": false})),
        "good enough: errors 0% against 0%, latency not judged"
    );
}

#[test]
fn a_few_milliseconds_are_not_held_against_a_very_quick_service() {
    let mut service = Service::new(json!({}));
    let results = service.run(60, |pod| {
        pod.serve(100.0, 0.0);
        let is_canary = pod.side == Side::Canary;
        pod.time(100.0, if is_canary { 0.0055 } else { 0.001 });
    });
    assert_eq!(results, [Undecided, Pass]);
}

#[test]
fn the_share_on_display_counts_the_pods_that_were_not_read() {
    let service = Service::new(json!({}));
    let runs = |side| service.side(side).map(|it| it.run.clone()).collect();
    let pods = Population {
        canary: runs(Side::Canary),
        stable: runs(Side::Stable),
        probe_rate: 0.0,
    };
    let mut ledger = Ledger::default();
    for (number, requests) in [(0, 0.0), (1, 100.0)] {
        let counter = |pod: &Pod| Counter {
            side: pod.side,
            keeper: Keeper::Pod(pod.run.pod.clone()),
            totals: Totals {
                requests,
                ..Totals::default()
            },
            may_count_probes: false,
        };
        let reading = Reading {
            origin: origin(false),
            counters: service.pods[..3].iter().map(counter).collect(),
        };
        ledger.add(reading, &pods, INTERVAL * number);
    }
    let measured = ledger.measured().unwrap();
    assert_eq!(measured.stable.requests_per_second, 90.0);
    assert_eq!(measured.canary.share, Some(0.1));
}

#[test]
fn probes_neither_clear_a_canary_with_no_users_nor_make_a_busier_one_look_slow() {
    let serve = |canary_users: f64| {
        move |pod: &mut Pod| {
            let users = if pod.side == Side::Canary {
                canary_users
            } else {
                1.0
            };
            pod.serve(3.0 + users, 0.0);
            pod.time(3.0, 0.0001);
            pod.time(users, 0.1);
        }
    };
    let mut service = Service::new(json!({}));
    (service.probe_rate, service.basis) = (Some(0.2), Basis::DifferentUsers);
    assert_eq!(service.run(100, serve(0.0)), [Undecided, NoData]);

    let mut service = Service::new(json!({}));
    service.probe_rate = Some(0.1);
    assert!(!service.run(150, serve(20.0)).contains(&Fail));
}

#[test]
fn two_replicas_of_prometheus_do_not_replay_a_burst() {
    let mut service = Service::new(json!({}));
    service.is_scraped = true;
    service.run(30, errors(0.5, 0.5));
    let behind = service.pods.clone();
    service.pods.iter_mut().for_each(errors(60.0, 0.5));
    let ahead = service.pods.clone();
    for _ in 0..10 {
        for replica in [&ahead, &behind] {
            service.pods = replica.clone();
            assert_ne!(service.read(), Fail);
        }
    }
}

#[test]
fn a_slow_prometheus_lends_no_cold_requests_to_the_comparison() {
    let mut service = Service::new(json!({}));
    service.is_scraped = true;
    service
        .pods
        .extend((10..15).map(|it| Pod::new(Side::Canary, it)));
    let mut truth = service.pods.clone();
    let mut results = Vec::new();
    for interval in 0..90 {
        let canary_errors = if interval <= 6 { 8.0 } else { 0.5 };
        for (number, pod) in truth.iter_mut().enumerate() {
            errors(canary_errors, 0.5)(pod);
            // Each pod is scraped once a minute, at a time of its own.
            if (interval + number) % 6 == 0 {
                service.pods[number] = pod.clone();
            }
        }
        results.push(service.read());
    }
    assert!(!results.contains(&Fail), "{results:?}");
    assert_eq!(results.last(), Some(&Pass));
}

#[test]
fn one_bad_moment_under_heavy_traffic_does_not_hold_a_canary_for_long() {
    let mut service = Service::new(json!({}));
    service.read();
    service.run(1, |pod| pod.serve(10_000.0, 3000.0));
    let results = service.run(45, |pod| pod.serve(10_000.0, 50.0));
    assert_eq!(results, [Undecided, Pass]);
}

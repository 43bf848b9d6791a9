//! Tests on a real cluster. They share one, which starts on first use, and each works in a namespace of its own.
//!
//! A test is a plain function that panics. Its module lists it in `tests!`, and `main` lists the module.

#[macro_use]
mod runner;

mod audit;
mod autoscalers;
mod budgets;
mod canary;
mod chart_record;
mod checks;
mod cockpit;
mod commands;
mod compat;
mod connection;
mod contexts;
mod controller;
mod convert;
mod dashboard;
mod dashboard_groups;
mod delete_all;
mod doctor;
mod drain;
mod faults;
mod files;
mod foreign_routes;
mod freeze;
mod gateway_routes;
mod groups;
mod health;
mod helm;
mod in_place;
mod interference;
mod kinds;
mod krew;
mod kruise;
mod lowered_weight;
mod manual;
mod mistakes;
mod model;
mod on_change;
mod other_services;
mod packaging;
mod plan_edits;
mod pod_labels;
mod policies;
mod preflight;
mod primary;
mod recipes;
mod resident;
mod resource;
mod rollback_window;
mod room;
mod routers;
mod routing;
mod sandbox;
mod serving;
mod set_weight;
mod stable_lost;
mod start_command;
mod styles;
mod support;
mod verbose;
mod waves;
mod way_back;
mod workload_changes;
mod zero_replicas;

use std::process::ExitCode;

use ::sandbox::{Cluster, Kinds, Namespace};
use runner::{Shared, test_name};

/// Tests mostly wait, so more of them run at once than there are cores.
const THREADS: usize = 6;

fn main() -> ExitCode {
    ::sandbox::intercept();
    sandbox::intercept_owner();
    if let Some(binary) = compat::capture::requested() {
        compat::capture::run(&binary);
        return ExitCode::SUCCESS;
    }

    let modules = [
        audit::trials(),
        autoscalers::trials(),
        budgets::trials(),
        canary::trials(),
        chart_record::trials(),
        checks::compare::trials(),
        checks::counts::trials(),
        checks::hooks::trials(),
        checks::logins::trials(),
        checks::metrics::trials(),
        checks::notices::trials(),
        checks::pods::trials(),
        checks::shared::trials(),
        checks::sources::trials(),
        checks::untrusted::trials(),
        checks::vigilance::trials(),
        cockpit::trials(),
        commands::trials(),
        compat::carry_on::trials(),
        compat::interface::trials(),
        compat::schema::trials(),
        connection::trials(),
        contexts::trials(),
        controller::trials(),
        resource::trials(),
        convert::trials(),
        dashboard::trials(),
        dashboard_groups::trials(),
        delete_all::trials(),
        doctor::trials(),
        drain::trials(),
        faults::kills::trials(),
        faults::trials(),
        files::trials(),
        foreign_routes::trials(),
        freeze::trials(),
        gateway_routes::trials(),
        groups::trials(),
        health::trials(),
        helm::command::trials(),
        helm::controller::trials(),
        helm::policy::trials(),
        in_place::trials(),
        interference::trials(),
        primary::trials(),
        styles::trials(),
        kinds::trials(),
        krew::trials(),
        kruise::trials(),
        lowered_weight::trials(),
        on_change::trials(),
        other_services::trials(),
        packaging::trials(),
        plan_edits::trials(),
        pod_labels::trials(),
        workload_changes::trials(),
        zero_replicas::trials(),
        manual::trials(),
        mistakes::trials(),
        model::trials(),
        policies::trials(),
        preflight::trials(),
        rollback_window::trials(),
        room::trials(),
        recipes::trials(),
        routers::custom::trials(),
        routers::ingress::trials(),
        routers::istio::trials(),
        routers::together::trials(),
        sandbox::trials(),
        serving::trials(),
        set_weight::trials(),
        stable_lost::trials(),
        start_command::trials(),
        verbose::trials(),
        waves::trials(),
        way_back::trials(),
    ];
    runner::run(modules.into_iter().flatten().collect(), THREADS)
}

fn cluster() -> &'static Cluster {
    static CLUSTER: Shared = Shared::new(Cluster::start);
    CLUSTER.get()
}

/// A new namespace on the shared cluster, named after the running test.
fn namespace() -> Namespace {
    cluster().namespace(test_name())
}

/// The same on a second cluster, which has the kinds of Istio and Traefik. Commands look for those wherever they are
/// served, so adding them to the first would change what other tests see, depending on when they ran.
fn namespace_with_routers() -> Namespace {
    static CLUSTER: Shared = Shared::new(|| Cluster::start_with(Kinds::Routers));
    CLUSTER.get().namespace(test_name())
}

/// The same on a third, which has KEDA's kind and feeds autoscalers.
fn namespace_with_autoscalers() -> Namespace {
    static CLUSTER: Shared = Shared::new(|| Cluster::start_with(Kinds::Autoscalers));
    CLUSTER.get().namespace(test_name())
}

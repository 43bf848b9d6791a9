//! Tests on a real cluster. They share one, which starts on first use, and each works in a namespace of its own.
//!
//! A test is a plain function that panics. Its module lists it in `tests!`, and `main` lists the module.

/// Defines the module's `trials`. A function that is left out shows up as dead code.
macro_rules! tests {
    ($($test:ident),* $(,)?) => {
        pub fn trials() -> Vec<libtest_mimic::Trial> {
            vec![$(crate::trial(concat!(module_path!(), "::", stringify!($test)), $test)),*]
        }
    };
}

mod canary;
mod checks;
mod commands;
mod compat;
mod connection;
mod controller;
mod convert;
mod dashboard;
mod doctor;
mod faults;
mod files;
mod gateway_routes;
mod in_place;
mod interference;
mod kinds;
mod krew;
mod kruise;
mod mistakes;
mod model;
mod plan_edits;
mod preflight;
mod primary;
mod recipes;
mod resident;
mod resource;
mod routers;
mod routing;
mod sandbox;
mod styles;
mod support;
mod verbose;
mod workload_changes;

use std::cell::Cell;
use std::process::ExitCode;
use std::sync::OnceLock;

use ::sandbox::{Cluster, Kinds, Namespace};
use libtest_mimic::{Arguments, Trial};

/// Tests mostly wait, so more of them run at once than there are cores.
const THREADS: usize = 6;

thread_local! {
    static TEST_NAME: Cell<&'static str> = const { Cell::new("test") };
}

fn main() -> ExitCode {
    ::sandbox::intercept();
    sandbox::intercept_owner();
    if let Some(binary) = compat::capture::requested() {
        compat::capture::run(&binary);
        return ExitCode::SUCCESS;
    }

    let mut arguments = Arguments::from_args();
    let from_environment = std::env::var("RUST_TEST_THREADS")
        .ok()
        .and_then(|count| count.parse().ok());
    arguments.test_threads = arguments
        .test_threads
        .or(from_environment)
        .or(Some(THREADS));
    let modules = [
        canary::trials(),
        checks::hooks::trials(),
        checks::metrics::trials(),
        checks::notices::trials(),
        checks::pods::trials(),
        checks::untrusted::trials(),
        commands::trials(),
        compat::carry_on::trials(),
        compat::interface::trials(),
        compat::schema::trials(),
        connection::trials(),
        controller::trials(),
        resource::trials(),
        convert::trials(),
        dashboard::trials(),
        doctor::trials(),
        faults::kills::trials(),
        faults::trials(),
        files::trials(),
        gateway_routes::trials(),
        in_place::trials(),
        interference::trials(),
        primary::trials(),
        styles::trials(),
        kinds::trials(),
        krew::trials(),
        kruise::trials(),
        plan_edits::trials(),
        workload_changes::trials(),
        mistakes::trials(),
        model::trials(),
        preflight::trials(),
        recipes::trials(),
        routers::custom::trials(),
        routers::ingress::trials(),
        routers::istio::trials(),
        routers::together::trials(),
        sandbox::trials(),
        verbose::trials(),
    ];
    libtest_mimic::run(&arguments, modules.into_iter().flatten().collect()).exit_code()
}

fn trial(path: &'static str, test: fn()) -> Trial {
    let name = path.split_once("::").map_or(path, |(_crate, name)| name);
    Trial::test(name, move || {
        TEST_NAME.set(name);
        test();
        Ok(())
    })
}

/// A cluster that starts on first use. If it cannot, every test that needs it fails with the reason.
struct Shared(Kinds, OnceLock<Result<Cluster, String>>);

impl Shared {
    fn get(&self) -> &Cluster {
        let cluster = self
            .1
            .get_or_init(|| Cluster::start_with(self.0).map_err(|error| format!("{error:#}")));
        cluster
            .as_ref()
            .unwrap_or_else(|error| panic!("the sandbox cannot start: {error}"))
    }
}

fn cluster() -> &'static Cluster {
    static CLUSTER: Shared = Shared(Kinds::Standard, OnceLock::new());
    CLUSTER.get()
}

/// A new namespace on the shared cluster, named after the running test.
fn namespace() -> Namespace {
    cluster().namespace(test_name())
}

/// The same on a second cluster, which has the kinds of Istio and Traefik. Commands look for those wherever they are
/// served, so adding them to the first would change what other tests see, depending on when they ran.
fn namespace_with_routers() -> Namespace {
    static CLUSTER: Shared = Shared(Kinds::Routers, OnceLock::new());
    CLUSTER.get().namespace(test_name())
}

fn test_name() -> &'static str {
    TEST_NAME.get().rsplit("::").next().unwrap_or_default()
}

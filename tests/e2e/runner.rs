//! Lists and runs tests that share a cluster. `tests/node` uses this too.

use std::cell::Cell;
use std::process::ExitCode;
use std::sync::OnceLock;

use ::sandbox::Cluster;
use libtest_mimic::{Arguments, Trial};

/// Defines the module's `trials`. A function that is left out shows up as dead code.
macro_rules! tests {
    ($($test:ident),* $(,)?) => {
        pub fn trials() -> Vec<libtest_mimic::Trial> {
            vec![$(crate::runner::trial(concat!(module_path!(), "::", stringify!($test)), $test)),*]
        }
    };
}

thread_local! {
    static TEST_NAME: Cell<&'static str> = const { Cell::new("test") };
}

/// Starts them in order, `threads` at a time unless the user has asked for another number.
pub fn run(trials: Vec<Trial>, threads: usize) -> ExitCode {
    let mut arguments = Arguments::from_args();
    let from_environment = std::env::var("RUST_TEST_THREADS")
        .ok()
        .and_then(|count| count.parse().ok());
    arguments.test_threads = arguments
        .test_threads
        .or(from_environment)
        .or(Some(threads));
    libtest_mimic::run(&arguments, trials).exit_code()
}

pub fn trial(path: &'static str, test: fn()) -> Trial {
    let name = path.split_once("::").map_or(path, |(_crate, name)| name);
    Trial::test(name, move || {
        TEST_NAME.set(name);
        test();
        Ok(())
    })
}

pub fn test_name() -> &'static str {
    TEST_NAME.get().rsplit("::").next().unwrap_or_default()
}

/// A cluster that starts on first use. If it cannot, every test that needs it fails with the reason.
pub struct Shared {
    start: fn() -> ::sandbox::Result<Cluster>,
    cluster: OnceLock<::sandbox::Result<Cluster>>,
}

impl Shared {
    pub const fn new(start: fn() -> ::sandbox::Result<Cluster>) -> Self {
        Self {
            start,
            cluster: OnceLock::new(),
        }
    }

    pub fn get(&self) -> &Cluster {
        let cluster = self.cluster.get_or_init(self.start).as_ref();
        cluster.unwrap_or_else(|error| panic!("the sandbox cannot start: {error:#}"))
    }
}

//! The program in the node's containers. It answers as the stand-in's pods do, and the markers in
//! its image's tag make it fail for real.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};
use std::{env, fs, future};

use anyhow::{Result, bail};
use http::Response;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;

use crate::inside::{Behaviour, Server};

/// The first argument of a process that is to be the app.
pub const BE_THE_APP: &str = "--be-the-app";
/// The variable in which an image has its tag.
pub const TAG: &str = "IMAGE_TAG";
/// Where the real node's app answers `/ready` and `/live`.
pub const PROBE_PORT: u16 = 8081;

const PORT: u16 = 8080;
const DRAIN_SECONDS: u64 = 5;
const MIB: usize = 1 << 20;

/// Words between dashes, each with an optional number.
#[derive(Clone)]
pub struct Markers(String);

impl Markers {
    pub fn new(words: &str) -> Self {
        Self(words.into())
    }

    /// `None` if the marker is absent.
    pub fn number(&self, name: &str, default: u64) -> Option<u64> {
        self.0
            .split('-')
            .find_map(|word| match word.strip_prefix(name)? {
                "" => Some(default),
                digits => digits.parse().ok(),
            })
    }

    pub fn has(&self, name: &str) -> bool {
        self.number(name, 0).is_some()
    }

    /// Returns when the marker is due, which is never if it is absent.
    async fn due(&self, name: &str, default_seconds: u64) {
        match self.number(name, default_seconds) {
            Some(seconds) => sleep(Duration::from_secs(seconds)).await,
            None => future::pending().await,
        }
    }

    fn passes(&self, probe: &str, age: Duration) -> bool {
        let age = age.as_secs();
        let since = |name| self.number(name, 0).is_some_and(|seconds| age >= seconds);
        if probe == "/live" {
            return !since("unlive");
        }
        let flapping = self.number("flapping", 2);
        let flapped = flapping.is_some_and(|period| age / period.max(1) % 2 == 1);
        !(self.has("neverready") || since("unready") || flapped)
    }
}

pub fn run() -> Result<()> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().build()?.block_on(async {
        let (tag, more) = (env::var(TAG)?, env::var("MARKERS").unwrap_or_default());
        let markers = Markers::new(&format!("{tag}-{more}"));
        let behaviour = Behaviour::of(&format!("app:{tag}")).marked(&more);
        println!("starting {tag}");
        tokio::select! {
            biased;
            end = drain() => end,
            () = markers.due("succeed", 1) => Ok(()),
            () = markers.due("fail", 1) => bail!("error: the work has failed"),
            end = crash(&markers) => end,
            end = exhaust_memory(&markers) => end,
            end = fill_scratch(&markers) => end,
            end = serve(&markers, &behaviour) => end,
        }
    })
}

async fn drain() -> Result<()> {
    let seconds = env::var("DRAIN_SECONDS").map_or(Ok(DRAIN_SECONDS), |it| it.parse())?;
    signal(SignalKind::terminate())?.recv().await;
    println!("stopping in {seconds} s");
    sleep(Duration::from_secs(seconds)).await;
    Ok(())
}

async fn crash(markers: &Markers) -> Result<()> {
    // A pod's /dev/shm outlives its containers.
    let first_run = fs::File::create_new("/dev/shm/has-run").is_ok();
    let once = first_run && markers.has("crashonce");
    markers
        .due(if once { "crashonce" } else { "crash" }, 0)
        .await;
    bail!("panic: the database is unreachable")
}

/// Bounded, so that a container without a limit does the machine no harm.
async fn exhaust_memory(markers: &Markers) -> Result<()> {
    markers.due("oom", 0).await;
    println!("loading the cache");
    std::hint::black_box(vec![1u8; 256 * MIB]);
    bail!("the marker oom needs a memory limit below 256Mi")
}

async fn fill_scratch(markers: &Markers) -> Result<()> {
    markers.due("fill", 0).await;
    fs::write("/scratch/filling", vec![1; 8 * MIB])?;
    future::pending().await
}

async fn serve(markers: &Markers, behaviour: &Behaviour) -> Result<()> {
    sleep(Duration::from_secs(
        markers.number("slowstart", 5).unwrap_or(0),
    ))
    .await;
    let port = markers
        .number("port", 9090)
        .map_or(Ok(PORT), u16::try_from)?;
    let pod = env::var("HOSTNAME")?;
    let _server = Server::open(Ipv4Addr::UNSPECIFIED, &[port], &pod, behaviour).await;
    let probes = TcpListener::bind((Ipv4Addr::UNSPECIFIED, PROBE_PORT)).await?;
    println!("listening on port {port}");
    let started = Instant::now();
    loop {
        let ((stream, _), markers) = (probes.accept().await?, markers.clone());
        let service = service_fn(move |request| {
            let passes = markers.passes(request.uri().path(), started.elapsed());
            let status = if passes { 200 } else { 500 };
            future::ready(Response::builder().status(status).body(String::new()))
        });
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

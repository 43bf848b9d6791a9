//! Sending requests through a gateway, and counting who answered. No request is ever repeated.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::grpc::Channel;
use crate::inside::{ECHO, SEEN};
use crate::{RUNTIME, lock, wait_for};

const TIMEOUT: Duration = Duration::from_secs(15);
/// Connections of a [`Load`], so that one slow reply does not stop it.
const CONNECTIONS: u32 = 4;

/// The gateway deals requests out in turn, so a load that ran during a sample would skew it. The load stands aside
/// meanwhile, and the sample's failed requests are kept here and count as its own.
pub(crate) type Floor = Arc<RwLock<Vec<Reply>>>;

/// A kind of request, to be sent in a burst or steadily.
#[derive(Clone)]
pub struct Traffic {
    gateway: SocketAddr,
    floor: Floor,
    host: String,
    method: String,
    path: String,
    headers: Vec<(String, String)>,
    grpc: bool,
    keep_alive: bool,
    rate: u32,
    limit: Duration,
}

/// What is kept open between requests.
#[derive(Default)]
struct Connection {
    http: Option<BufReader<TcpStream>>,
    grpc: Option<Channel>,
}

#[derive(Clone, Debug)]
pub struct Reply {
    pub sent: Instant,
    pub took: Duration,
    /// 0 if the connection failed.
    pub status: u16,
    /// The image tag and the name of the pod that answered. Empty if none did.
    pub version: String,
    pub pod: String,
    /// The path as the pod saw it, without the query.
    pub path: String,
    /// After [`Traffic::echo`], the request's headers as the pod saw them. Repeated ones are joined by commas.
    pub seen: BTreeMap<String, String>,
    /// The body, the gRPC status or the connection's error, if the request failed.
    pub error: Option<String>,
}

impl Reply {
    fn note(&mut self, header: &str, value: &[u8]) {
        let value = || String::from_utf8_lossy(value).into_owned();
        match header.to_ascii_lowercase().as_str() {
            "x-version" => self.version = value(),
            "x-pod" => self.pod = value(),
            "x-path" => self.path = value(),
            other => {
                if let Some(name) = other.strip_prefix(SEEN) {
                    let entry = self.seen.entry(name.into());
                    entry
                        .and_modify(|all| *all = format!("{all},{}", value()))
                        .or_insert_with(value);
                }
            }
        }
    }
}

impl Traffic {
    pub(crate) fn new(gateway: SocketAddr, floor: Floor, host: &str) -> Self {
        Self {
            gateway,
            floor,
            host: host.into(),
            method: "GET".into(),
            path: "/".into(),
            headers: Vec::new(),
            grpc: false,
            keep_alive: true,
            rate: 50,
            limit: Duration::from_secs(600),
        }
    }

    pub fn method(self, method: &str) -> Self {
        Self {
            method: method.into(),
            ..self
        }
    }

    /// Unary gRPC calls over cleartext HTTP/2, to a method such as `shop.Cart/Add`.
    pub fn grpc(self, method: &str) -> Self {
        Self {
            grpc: true,
            path: format!("/{method}"),
            ..self
        }
    }

    /// A new connection for each HTTP request.
    pub fn fresh_connections(self) -> Self {
        Self {
            keep_alive: false,
            ..self
        }
    }

    /// Asks the pods to fill [`Reply::seen`].
    pub fn echo(self) -> Self {
        self.header(ECHO, "1")
    }

    pub fn path(self, path: &str) -> Self {
        Self {
            path: path.into(),
            ..self
        }
    }

    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    /// Requests a second for [`Self::start`]. The default is 50.
    pub fn rate(self, rate: u32) -> Self {
        Self { rate, ..self }
    }

    /// How long a load may run. The default is ten minutes.
    pub fn limit(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    /// Sends `requests` one after another, as fast as they are answered.
    pub fn sample(&self, requests: usize) -> Report {
        let (mut connection, mut failed) = (
            Connection::default(),
            self.floor.write().unwrap_or_else(PoisonError::into_inner),
        );
        let replies: Vec<Reply> = (0..requests).map(|_| self.send(&mut connection)).collect();
        failed.extend(
            replies
                .iter()
                .filter(|reply| reply.error.is_some())
                .cloned(),
        );
        Report { replies }
    }

    /// Waits until `version` has within three points of `percent`, over 200 requests of which none fails. Route status
    /// runs ahead of traffic, so call this before the sample that is to be judged.
    #[track_caller]
    pub fn wait_share(&self, version: &str, percent: f64) {
        wait_for(&format!("{version} to get {percent}% of requests"), || {
            let report = self.sample(200);
            let reached =
                report.failures().is_empty() && (report.share(version) - percent).abs() <= 3.0;
            if reached {
                Ok(())
            } else {
                Err(report.to_string())
            }
        });
    }

    /// Sends steadily in the background.
    pub fn start(&self) -> Load {
        let (started, shared) = (Instant::now(), Arc::new(Shared::default()));
        let gap = Duration::from_secs(1) / self.rate;
        let workers = (0..CONNECTIONS).map(|index| {
            let (traffic, shared) = (self.clone(), shared.clone());
            thread::spawn(move || {
                let (mut connection, mut due) = (Connection::default(), started + gap * index);
                while !shared.stopped.load(Ordering::Relaxed) && started.elapsed() < traffic.limit {
                    thread::sleep(due.saturating_duration_since(Instant::now()));
                    let turn = traffic.floor.read();
                    let reply = traffic.send(&mut connection);
                    drop(turn);
                    lock(&shared.replies).push(reply);
                    // After a stall it carries on at its pace, and does not catch up in a burst.
                    due = (due + gap * CONNECTIONS).max(Instant::now());
                }
            })
        });
        Load {
            workers: workers.collect(),
            shared,
            floor: self.floor.clone(),
            started,
            end: started + self.limit,
        }
    }

    fn send(&self, connection: &mut Connection) -> Reply {
        let sent = Instant::now();
        let mut reply = Reply {
            sent,
            took: Duration::ZERO,
            status: 0,
            version: String::new(),
            pod: String::new(),
            path: String::new(),
            seen: BTreeMap::new(),
            error: None,
        };
        let outcome = if self.grpc {
            RUNTIME.block_on(async {
                tokio::time::timeout(TIMEOUT, self.call(&mut connection.grpc, &mut reply)).await?
            })
        } else {
            self.exchange(&mut connection.http, &mut reply)
                .map_err(Into::into)
        };
        if let Err(error) = outcome {
            (reply.status, reply.error) = (0, Some(error.to_string()));
        }
        Reply {
            took: sent.elapsed(),
            ..reply
        }
    }

    async fn call(
        &self,
        connection: &mut Option<Channel>,
        reply: &mut Reply,
    ) -> anyhow::Result<()> {
        let channel = match connection.take() {
            Some(channel) => channel,
            None => Channel::open(self.gateway).await?,
        };
        let outcome = channel.call(&self.host, &self.path, &self.headers).await?;
        for (name, value) in &outcome.headers {
            reply.note(name.as_str(), value.as_bytes());
        }
        (reply.status, reply.error, *connection) = (outcome.status, outcome.error, Some(channel));
        Ok(())
    }

    /// Just enough HTTP for our pods and the gateway's errors. A general client costs too much in a debug build.
    fn exchange(
        &self,
        connection: &mut Option<BufReader<TcpStream>>,
        reply: &mut Reply,
    ) -> io::Result<()> {
        let mut stream = match connection.take() {
            Some(stream) => stream,
            None => {
                let stream = TcpStream::connect_timeout(&self.gateway, TIMEOUT)?;
                stream.set_nodelay(true)?;
                stream.set_read_timeout(Some(TIMEOUT))?;
                BufReader::new(stream)
            }
        };
        let mut request = format!(
            "{} {} HTTP/1.1\r\nhost: {}\r\n",
            self.method, self.path, self.host
        );
        for (name, value) in &self.headers {
            request += &format!("{name}: {value}\r\n");
        }
        stream.get_mut().write_all((request + "\r\n").as_bytes())?;
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            if stream.read_until(b'\n', &mut head)? == 0 {
                return Err(io::Error::other("the connection closed without a reply"));
            }
        }
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut response = httparse::Response::new(&mut headers);
        response.parse(&head).map_err(io::Error::other)?;
        let header = |name| {
            let found = response
                .headers
                .iter()
                .find(|header| header.name.eq_ignore_ascii_case(name));
            found
                .map(|header| String::from_utf8_lossy(header.value).into_owned())
                .unwrap_or_default()
        };
        let length = if self.method == "HEAD" {
            Some(0)
        } else {
            header("content-length").parse().ok()
        };
        let mut body = vec![0; length.unwrap_or(0)];
        stream.read_exact(&mut body)?;
        reply.status = response.code.unwrap_or(0);
        response
            .headers
            .iter()
            .for_each(|header| reply.note(header.name, header.value));
        reply.error = (reply.status != 200).then(|| String::from_utf8_lossy(&body).trim().into());
        let reusable = length.is_some() && header("connection") != "close";
        *connection = (self.keep_alive && reusable).then_some(stream);
        Ok(())
    }
}

/// Steady traffic, until it is stopped or dropped or reaches its limit.
pub struct Load {
    workers: Vec<JoinHandle<()>>,
    shared: Arc<Shared>,
    floor: Floor,
    started: Instant,
    end: Instant,
}

#[derive(Default)]
struct Shared {
    stopped: AtomicBool,
    replies: Mutex<Vec<Reply>>,
}

impl Load {
    /// Everything so far.
    pub fn report(&self) -> Report {
        let mut replies = lock(&self.shared.replies).clone();
        let sampled = self.floor.read().unwrap_or_else(PoisonError::into_inner);
        replies.extend(
            sampled
                .iter()
                .filter(|reply| reply.sent >= self.started)
                .cloned(),
        );
        Report { replies }
    }

    /// Panics if the load had reached its limit, since its report would pass for more than it covers.
    #[track_caller]
    pub fn stop(mut self) -> Report {
        assert!(
            Instant::now() < self.end,
            "the load reached its time limit before it was stopped"
        );
        self.halt();
        self.report()
    }

    fn halt(&mut self) {
        self.shared.stopped.store(true, Ordering::Relaxed);
        for worker in self.workers.drain(..) {
            let _ = worker.join();
        }
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.halt();
    }
}

/// What became of some requests. It displays as a summary with the first failures.
#[derive(Clone, Debug)]
pub struct Report {
    pub replies: Vec<Reply>,
}

impl Report {
    pub fn total(&self) -> usize {
        self.replies.len()
    }

    /// Replies by version, including the errors that a pod answered with.
    pub fn versions(&self) -> BTreeMap<&str, usize> {
        let mut counts = BTreeMap::new();
        for reply in self
            .replies
            .iter()
            .filter(|reply| !reply.version.is_empty())
        {
            *counts.entry(reply.version.as_str()).or_default() += 1;
        }
        counts
    }

    /// The percentage of all requests that `version` answered.
    pub fn share(&self, version: &str) -> f64 {
        100.0
            * self
                .versions()
                .get(version)
                .map_or(0.0, |&count| count as f64)
            / self.total() as f64
    }

    /// The names of the pods that answered.
    pub fn pods(&self) -> BTreeSet<String> {
        self.replies
            .iter()
            .filter(|reply| !reply.pod.is_empty())
            .map(|reply| reply.pod.clone())
            .collect()
    }

    /// The requests that did not end in a 200, and the calls that did not end in OK.
    pub fn failures(&self) -> Vec<&Reply> {
        self.replies
            .iter()
            .filter(|reply| reply.error.is_some())
            .collect()
    }

    /// Only the requests sent in a period.
    pub fn between(&self, from: Instant, to: Instant) -> Self {
        Self {
            replies: self
                .replies
                .iter()
                .filter(|reply| (from..to).contains(&reply.sent))
                .cloned()
                .collect(),
        }
    }

    #[track_caller]
    pub fn assert_no_failures(&self) {
        assert!(
            self.total() > 0 && self.failures().is_empty(),
            "expected requests, and none to fail: {self}"
        );
    }

    /// Asserts that `version` has within three points of `percent`.
    #[track_caller]
    pub fn assert_share(&self, version: &str, percent: f64) {
        let share = self.share(version);
        assert!(
            (share - percent).abs() <= 3.0,
            "expected {percent}% for {version}, measured {share:.1}%: {self}"
        );
    }
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let failures = self.failures();
        write!(
            formatter,
            "{} requests, {} failed, by version {:?}",
            self.total(),
            failures.len(),
            self.versions()
        )?;
        for Reply {
            sent,
            took,
            status,
            error,
            ..
        } in failures.into_iter().take(10)
        {
            let (offset, error) = (
                sent.duration_since(self.replies[0].sent),
                error.as_deref().unwrap_or_default(),
            );
            write!(
                formatter,
                "\n  at {offset:.2?}, after {took:.2?}: {status} {error}"
            )?;
        }
        Ok(())
    }
}

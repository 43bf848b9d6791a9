//! Memory, processor time and requests: at rest, with many pods, and over many releases.

use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use sandbox::{App, Terminal, USERS};
use serde_json::json;

use crate::process::{self, Background};
use crate::report::state;
use crate::rig::{Rig, in_parallel, manifests, poll};

/// Every watch is renewed twice in this time.
const REST: Duration = Duration::from_secs(125);
const UNRELATED_PODS: usize = 2000;
const RELEASES: usize = 200;

pub fn rest(plugin: &Path) -> Result<()> {
    let rig = Rig::start(plugin)?;
    rig.install_crd();
    rig.app(4);
    rig.hold("web", Duration::ZERO, &json!([{"weight": 25}]));
    let lines = ["watch web", "watch", "controller"];
    let start = |(line, user)| {
        Terminal::spawn(
            rig.plugin(line)
                .env("KUBECONFIG", rig.ns.kubeconfig_for(user)),
            120,
            36,
        )
    };
    let running: Vec<Terminal> = lines.into_iter().zip(USERS).map(start).collect();
    running
        .iter()
        .zip(["HEALTHY", "web", "ready"])
        .for_each(|(it, text)| drop(it.wait_for(text)));
    sleep(Duration::from_secs(3));
    let times = || {
        running
            .iter()
            .map(|it| process::processor_time(it.pid()))
            .collect::<Result<Vec<_>>>()
    };
    let (since, before) = (SystemTime::now(), times()?);
    sleep(REST);
    for (index, after) in times()?.into_iter().enumerate() {
        let requests = rig.requests(USERS[index], since)?;
        let renewals = requests.iter().filter(|it| it.verb == "watch").count();
        let writes = requests.iter().filter(|it| it.is_write()).count();
        let (reads, load) = (
            requests.len() - renewals - writes,
            (after - before[index]).div_duration_f64(REST),
        );
        state(
            &format!("`{}` at rest for {REST:?}", lines[index]),
            format!(
                "{renewals} renewals, {reads} reads, {writes} writes, {:.2}% of a core",
                load * 100.0
            ),
        );
    }
    Ok(())
}

pub fn pods(plugin: &Path) -> Result<()> {
    let rig = Rig::start(plugin)?;
    rig.ns.gateway();
    let mut pod = manifests("other", 0)[0]["spec"]["template"].take();
    (
        pod["apiVersion"],
        pod["kind"],
        pod["metadata"]["generateName"],
    ) = (json!("v1"), json!("Pod"), json!("other-"));
    // Left unscheduled, they cost the API server as much and the stand-in kubelet nothing.
    pod["spec"]["schedulerName"] = json!("none");
    in_parallel(UNRELATED_PODS, |_| drop(rig.ns.create(&pod)));
    for count in [50, 500] {
        let name = format!("web-{count}");
        manifests(&name, count)
            .iter()
            .for_each(|it| drop(rig.ns.apply(it)));
        poll(Duration::from_secs(1), "pods", || {
            rig.ns.get("Deployment", &name)["status"]["availableReplicas"] == count
        })?;
        rig.hold(
            &name,
            Duration::ZERO,
            &json!([{"weight": 10, "pause": "0s"}, {"weight": 50, "pause": "0s"}]),
        );
        let dashboard = rig.dashboard(&name);
        sleep(Duration::from_secs(3));
        let resting = process::peak_mebibytes(dashboard.pid())?;
        state(
            &format!("`watch` of {count} pods"),
            format!("{resting:.1} MiB"),
        );

        let (since, start) = (SystemTime::now(), Instant::now());
        App::existing(&rig.ns, &name).set_image("app:v1");
        rig.await_end(&name, 1)?;
        let (took, peak) = (start.elapsed(), process::peak_mebibytes(dashboard.pid())?);
        let (busy, requests) = (
            process::processor_time(dashboard.pid())?,
            rig.requests(USERS[0], since)?.len(),
        );
        state(
            &format!("The same, driving a release to {count} new pods"),
            format!("{peak:.1} MiB, {took:.1?}, {busy:.1?} of a core, {requests} requests"),
        );
    }
    Ok(())
}

pub fn endurance(plugin: &Path) -> Result<()> {
    let rig = Rig::start(plugin)?;
    let app = rig.app(2);
    rig.hold(
        "web",
        Duration::ZERO,
        &json!([{"weight": 50, "pause": "0s"}]),
    );
    let (driver, mut sizes) = (Background::spawn(rig.plugin("watch --drive"))?, Vec::new());
    for release in 1..=RELEASES {
        app.set_image(&format!("app:v{release}"));
        rig.await_end("web", release)?;
        if release % 50 == 0 {
            sizes.push(format!("{:.1}", process::mebibytes(driver.pid())?));
        }
    }
    state(
        "`watch --drive` after 50, 100, 150 and 200 releases",
        format!("{} MiB", sizes.join(", ")),
    );
    Ok(())
}

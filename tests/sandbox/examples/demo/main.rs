//! `cargo demo`: a good release and a bad one under steady traffic, on a real local cluster.

mod build;
mod plugin;
mod steps;

use std::io::{IsTerminal, stdin, stdout};
use std::path::Path;
use std::process::ExitCode;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use sandbox::{App, Cluster, Load, Namespace};

use plugin::Plugin;
use steps::Recorder;

const USAGE: &str = "usage: cargo demo [--cluster-only]
  --cluster-only  start the cluster, the app and its traffic, with no release, and keep them until Ctrl-C";

const ROLLOUT: &str = r#"apiVersion: kubectl-rollouts.io/v1
kind: Rollout
metadata: {name: web}
spec:
  workloadRef: {kind: Deployment, name: web}
  traffic:
    service: web
    httpRoutes: [web]
    settle: 2s
  steps:
  - {weight: 10%}
  - {weight: 25%}
  - {weight: 50%}
  checks:
  - name: traffic
    # `compare: {}` would do. These settings make it decide sooner, to keep the demo short.
    interval: 2s
    compare: {warmUp: 4s, passBelow: 2%}
"#;

/// It starts and is ready, and fails a fifth of its requests.
const BAD: &str = "v3-errors20";
const ROLLED_BACK: i32 = 3;

/// How long the unattended demo stays at a gate to measure it, and a finished release stays on the screen.
const AT_A_GATE: Duration = Duration::from_secs(5);
const TRAFFIC_LIMIT: Duration = Duration::from_secs(2 * 3600);

fn main() -> ExitCode {
    sandbox::intercept();
    let args: Vec<_> = std::env::args().skip(1).collect();
    let outcome = match args.join(" ").as_str() {
        "" => demo(),
        "--cluster-only" => cluster_only(),
        other => {
            eprintln!("{USAGE}");
            return ExitCode::from(if matches!(other, "-h" | "--help") {
                0
            } else {
                2
            });
        }
    };
    outcome.map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn start() -> Result<Namespace> {
    println!("Starting etcd, the API server, the controller manager and the scheduler");
    let namespace = Cluster::start()?.namespace("demo");
    println!("Deploying 10 pods of app:v1 behind Traefik");
    namespace.app(10);
    Ok(namespace)
}

fn send_traffic(app: &App) -> Load {
    println!("Sending 100 requests a second through the gateway, for up to two hours");
    app.traffic().rate(100).limit(TRAFFIC_LIMIT).start()
}

fn cluster_only() -> Result<()> {
    build::build()?;
    let namespace = start()?;
    println!("Starting Prometheus at {}", namespace.prometheus().url());
    let _load = send_traffic(&App::existing(&namespace, "web"));
    print_access(&namespace, &build::folder()?);
    loop {
        std::thread::park();
    }
}

fn demo() -> Result<()> {
    let executable = build::build()?;
    let namespace = start()?;
    let app = App::existing(&namespace, "web");
    let plugin = Plugin::new(&namespace, &executable);
    let load = send_traffic(&app);

    namespace.write("rollout.yaml", ROLLOUT);
    println!("\n$ cat rollout.yaml\n{}", ROLLOUT.trim_end());
    plugin.show(&["apply", "-f", "rollout.yaml"])?;
    print_access(&namespace, &build::folder()?);

    let attended = stdin().is_terminal() && stdout().is_terminal();
    let recorder = Recorder::default();
    let outcome = recorder.during(&plugin, || {
        if attended {
            by_hand(&app, &plugin)
        } else {
            by_itself(&app, &plugin)
        }
    });
    let report = load.report();
    recorder.print(&report);
    outcome?;
    let (all, expected) = (
        report.failures().len(),
        report
            .failures()
            .iter()
            .filter(|it| it.version == BAD)
            .count(),
    );
    println!(
        "\nFailed requests: {all} of {}, of which {expected} were errors from {BAD}",
        report.total()
    );
    // A person may have shipped another broken image on purpose.
    ensure!(attended || all == expected, "{report}");
    Ok(())
}

fn by_hand(app: &App, plugin: &Plugin) -> Result<()> {
    println!("\nIn the dashboard, a approves a step, r rolls back, y confirms and q quits.");
    println!(
        "Once app:v2 is released, app:{BAD} follows. Press nothing, and the check catches it."
    );
    println!("Press Enter to ship app:v2 and open it.");
    stdin().read_line(&mut String::new())?;
    ship(app, "app:v2");
    std::thread::scope(|scope| {
        let (_watching, closed) = channel::<()>();
        scope.spawn(move || {
            let is_open_after = |time| closed.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
            while is_open_after(Duration::from_secs(1)) {
                if plugin
                    .status()
                    .is_some_and(|status| status["lastRelease"]["outcome"] == "Completed")
                {
                    if is_open_after(AT_A_GATE) {
                        app.set_image(&format!("app:{BAD}"));
                    }
                    break;
                }
            }
        });
        plugin.show(&["watch", "web"])
    })
}

fn by_itself(app: &App, plugin: &Plugin) -> Result<()> {
    ship(app, "app:v2");
    plugin.show(&["wait", "web", "--for", "gate"])?;
    for _ in ROLLOUT.matches("weight:") {
        sleep(AT_A_GATE);
        plugin.show(&["promote", "web"])?;
    }
    expect_only(app, "v2")?;

    ship(app, &format!("app:{BAD}"));
    plugin.show_ending_with(ROLLED_BACK, &["wait", "web"])?;
    plugin.show(&["history", "web"])?;
    expect_only(app, "v2")
}

fn ship(app: &App, image: &str) {
    println!("\nSetting the image of deployment/web to {image}");
    app.set_image(image);
}

fn expect_only(app: &App, version: &str) -> Result<()> {
    let sample = app.sample(200);
    if sample.share(version) < 100.0 {
        bail!("{version} should have all the traffic now: {sample}");
    }
    println!("{version} answers 100% of requests");
    Ok(())
}

fn print_access(namespace: &Namespace, plugin_folder: &Path) {
    let mut folders = vec![plugin_folder.display().to_string()];
    for name in ["kubectl", "helm"] {
        let program = namespace.cluster().program(name);
        folders.extend(program.parent().map(|it| it.display().to_string()));
    }
    folders.dedup();
    println!("\nTo reach this cluster, paste this into a second terminal:\n");
    println!("  export KUBECONFIG='{}'", namespace.kubeconfig().display());
    println!("  export PATH='{}':\"$PATH\"", folders.join(":"));
    println!("  export GATEWAY=http://{}", namespace.gateway().address());
    println!("\nAny image name works there. Try app:v2, app:v3-crash or app:v3-errors20.");
    println!("docs/tutorial.md has a guided tour.");
}

//! `watch` in a pseudo-terminal, by keystrokes, and without a terminal.

use std::{
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use ::sandbox::{App, Fault, Namespace, Terminal, vt100::Color, wait_for};
use serde_json::{Value, json};

use crate::support::*;

tests![
    keys_take_a_release_to_its_end_and_no_request_fails,
    a_key_rolls_back,
    quitting_at_a_gate_lets_another_process_continue,
    the_quit_dialog_can_roll_back_first,
    a_dialog_closes_when_someone_else_passes_its_gate,
    the_list_drives_only_what_the_user_acts_on,
    drive_takes_only_records_that_a_hold_names,
    rollouts_at_rest_cost_no_watch_and_no_request,
    a_viewer_gets_a_read_only_dashboard,
    a_lost_connection_shows_stale_and_recovers,
    signals_restore_the_terminal_and_give_up_the_lease,
    a_credential_plugin_speaks_only_before_the_dashboard,
    control_characters_stay_text_on_every_page,
    a_one_off_release_stays_on_the_screen_when_it_has_ended,
    without_a_terminal_each_change_is_a_line,
];

const ESC: &str = "\x1b";

pub fn open(command: &Command) -> Terminal {
    Terminal::spawn(command, 120, 36)
}

fn wait_gate(terminal: &Terminal, step: usize) {
    terminal.wait_for(&format!("WAITING FOR APPROVAL  step {step} of 2"));
}

/// Presses a key, waits for its question, and says yes.
pub fn confirm(terminal: &Terminal, key: &str, question: &str) {
    terminal.send(key);
    terminal.wait_for(question);
    terminal.send("y");
}

/// An Esc with another key right behind it would be read as Alt.
pub fn escape(terminal: &Terminal, from: &str) {
    terminal.send(ESC);
    terminal.wait_until(&format!("{from:?} to go"), |screen| !screen.contains(from));
}

#[track_caller]
pub fn assert_ends_tidily(terminal: &mut Terminal) -> String {
    assert_eq!(terminal.wait_exit(), 0, "{}", terminal.text());
    let screen = terminal.screen();
    assert!(!screen.alternate_screen() && !screen.hide_cursor() && !screen.bracketed_paste());
    terminal.text()
}

fn leases(ns: &Namespace) -> Vec<Value> {
    ns.list("Lease", "kubectl-rollouts.io/driver")
}

/// A record that no command has seen.
pub fn plant(ns: &Namespace, name: &str, spec: &str) {
    ns.create(&json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": format!("{name}.rollout"), "labels": {"kubectl-rollouts.io/record": "true"}},
        "data": {"format": "1", "spec": spec},
    }));
}

pub fn plain_spec(workload: &str) -> Value {
    json!({"workloadRef": {"kind": "Deployment", "name": workload}, "steps": [{"replicas": 1}]})
}

fn keys_take_a_release_to_its_end_and_no_request_fails() {
    let ns = crate::namespace();
    let (app, original) = held(&ns, 10, &spec(&[10, 50]));
    let load = app.load();
    let mut terminal = Terminal::spawn(&ns.plugin("watch web"), 80, 24);
    terminal.wait_for("HEALTHY");
    app.set_image("app:v2");
    for (step, weight, pods) in [(1, 10, 1), (2, 50, 5)] {
        wait_gate(&terminal, step);
        terminal.wait_for(&format!("live  {weight}%  want  {weight}%  accepted"));
        terminal.wait_for(&format!("new {pods}/{pods} ready · old 10/10 ready"));
        assert_share(&app, "v2", weight.into());
        confirm(&terminal, "a", &format!("Weight {weight}% → "));
    }
    terminal.wait_for("is released and stable");
    terminal.send("q");
    assert_eq!(assert_ends_tidily(&mut terminal).trim(), "");
    assert_share(&app, "v2", 100.0);
    load.stop().assert_no_failures();
    original.assert_restored(&ns);
}

fn a_key_rolls_back() {
    let ns = crate::namespace();
    let (app, original) = held(&ns, 4, &spec(&[25, 50]));
    let load = app.load();
    app.set_image("app:v2");
    let terminal = open(&ns.plugin("watch deploy/web"));
    wait_gate(&terminal, 1);
    terminal.send("r");
    terminal.wait_for("All traffic returns to app:v1 (4/4 ready)");
    // Neither Enter nor a pasted y confirms, or the reason would come too late.
    terminal.send("\r\x1b[200~y\x1b[201~mtoo slow\r");
    terminal.wait_for("Reason: too slow");
    terminal.send("y");
    terminal.wait_for("ROLLED BACK");
    assert_eq!(
        ns.status()["lastRelease"]["message"],
        "admin rolled back: \"too slow\""
    );
    assert_share(&app, "v1", 100.0);
    load.stop().assert_no_failures();
    original.assert_restored(&ns);
}

fn quitting_at_a_gate_lets_another_process_continue() {
    let ns = crate::namespace();
    let (app, _) = held(&ns, 4, &spec(&[25, 50]));
    app.set_image("app:v2");
    let mut terminal = open(&ns.plugin("watch web"));
    wait_gate(&terminal, 1);
    terminal.send("q");
    terminal.wait_for("stays at 1 new pod and 25% of the traffic");
    escape(&terminal, "Quit in the middle");
    terminal.send("\x03\x03");
    let said = assert_ends_tidily(&mut terminal);
    assert!(
        said.contains("25% of the traffic") && said.contains("kubectl rollouts promote web"),
        "{said}"
    );
    assert_eq!(
        (&ns.status()["driver"], leases(&ns)),
        (&Value::Null, vec![])
    );

    let next = open(&ns.plugin("watch web"));
    wait_gate(&next, 1);
    confirm(&next, "A", "Type web to go on");
    next.send("\x7fweb");
    next.wait_for("y promote");
    next.send("y");
    next.wait_for("is released and stable");
    assert_share(&app, "v2", 100.0);
}

fn the_quit_dialog_can_roll_back_first() {
    let ns = crate::namespace();
    let (app, original) = held(&ns, 2, &spec(&[25, 50]));
    app.set_image("app:v2");
    let mut terminal = open(&ns.plugin("watch web"));
    wait_gate(&terminal, 1);
    confirm(&terminal, "qr", "The dashboard quits when that is done");
    assert_ends_tidily(&mut terminal);
    assert_eq!(
        (&ns.status()["phase"], image(&ns)),
        (&json!("RolledBack"), json!("app:v1"))
    );
    original.assert_restored(&ns);
}

fn a_dialog_closes_when_someone_else_passes_its_gate() {
    let ns = crate::namespace();
    let (app, _) = held(&ns, 4, &spec(&[25, 50]));
    app.set_image("app:v2");
    let terminal = open(&ns.plugin("watch web"));
    wait_gate(&terminal, 1);
    terminal.send("a");
    terminal.wait_for("y approve");
    ns.run("promote web").ok();
    wait_gate(&terminal, 2);
    terminal.send("y");
    terminal.wait_for("kind: Rollout");
    let status = ns.status();
    assert_eq!(
        (&status["phase"], &status["step"]),
        (&json!("WaitingForApproval"), &json!(2))
    );
}

fn the_list_drives_only_what_the_user_acts_on() {
    let ns = crate::namespace();
    let (app, _) = held(&ns, 2, &spec(&[25, 50]));
    ns.apply(&App::manifests("quiet", "app:v1", 1)[0]);
    ns.write(
        "quiet.json",
        &rollout("quiet", &plain_spec("quiet")).to_string(),
    );
    ns.run("apply -f quiet.json").ok();
    plant(&ns, "wreck", "{");
    app.set_image("app:v2");

    let terminal = open(&ns.plugin("watch"));
    let screen = terminal.wait_for("2 need attention");
    assert!(
        ["Pending", "UNATTENDED", "Stalled", "Healthy"]
            .iter()
            .all(|it| screen.contains(it)),
        "{screen}"
    );
    terminal.send("!");
    terminal.wait_until("only two rows", |it| {
        it.contains("2 of 3") && !it.contains("Healthy")
    });
    terminal.send("!/qui\r");
    terminal.wait_for("1 of 3: matching \"qui\"");
    escape(&terminal, "matching");
    assert_eq!(ns.status()["phase"], "Pending");

    terminal.send("g");
    terminal.wait_for("t take over");
    confirm(
        &terminal,
        "t",
        "The change that waits starts its release at once",
    );
    wait_gate(&terminal, 1);
    terminal.send("p");
    terminal.wait_for("PAUSED");
    confirm(&terminal, "p", "y continue");
    wait_gate(&terminal, 1);
    assert_share(&app, "v2", 25.0);
}

fn drive_takes_only_records_that_a_hold_names() {
    let ns = crate::namespace();
    let (app, _) = held(&ns, 2, &spec(&[25, 50]));
    ns.apply(&App::manifests("other", "app:v1", 1)[0]);
    plant(&ns, "planted", &plain_spec("other").to_string());
    plant(&ns, "wreck", "{");
    let watch = ns.spawn("watch --drive");
    watch.wait_to_say("is damaged");
    app.set_image("app:v2");
    ns.wait_status("the first gate", |it| it["phase"] == "WaitingForApproval");
    ns.run("promote web --full --no-wait").ok();
    ns.wait_status("the end", |it| {
        it["phase"] == "Healthy" && it["driver"].is_null()
    });
    watch.signal("TERM");
    watch
        .finish()
        .ok()
        .prints("/web  WaitingForApproval  step 1/2  ready 1/1  25%")
        .prints("/planted  Initial");
    assert_eq!(ns.get("Deployment", "other")["spec"]["paused"], Value::Null);
}

fn rollouts_at_rest_cost_no_watch_and_no_request() {
    let ns = crate::namespace();
    for number in 0..120 {
        plant(
            &ns,
            &format!("app-{number:03}"),
            &plain_spec(&format!("app-{number:03}")).to_string(),
        );
    }
    let proxy = ns.proxy(|_| Fault::Pass);
    let terminal = open(ns.plugin("watch").env("KUBECONFIG", proxy.kubeconfig()));
    terminal.wait_for("1 of 120");
    let watches = || proxy.requests().iter().filter(|it| it.is_watch()).count();
    // Three for the list, and the selected row's record, workload and freeze.
    wait_for("six watches", || {
        if watches() == 6 {
            Ok(())
        } else {
            Err(watches().to_string())
        }
    });
    terminal.wait_for("t take over");
    // Whatever polled would never fall silent.
    wait_for("three seconds without a request", || {
        match proxy.requests().pop() {
            Some(last) if last.at.elapsed() < Duration::from_secs(3) => Err(format!("{last:?}")),
            _ => Ok(()),
        }
    });
    assert_eq!(watches(), 6);
    terminal.send("G");
    terminal.wait_for("deployment/app-119 · Canary");
}

fn a_viewer_gets_a_read_only_dashboard() {
    let ns = crate::namespace();
    let (app, _) = held(&ns, 2, &spec(&[25, 50]));
    to_gate(&ns, &app, "app:v2");
    ns.grant("sam", "ClusterRole", "view");
    let before = versions(&ns);
    let mut viewer = ns.plugin("watch web");
    viewer.env("KUBECONFIG", ns.kubeconfig_for("sam"));
    for (command, why) in [
        (viewer, "read-only: you may not"),
        (ns.plugin("watch web --read-only"), "--read-only"),
    ] {
        let mut terminal = open(&command);
        terminal.wait_for("READ-ONLY");
        let screen = terminal.wait_for("UNATTENDED");
        assert!(
            !screen.contains("a approve") && !screen.contains("r roll back"),
            "{screen}"
        );
        terminal.send("a");
        terminal.wait_for(why);
        terminal.send("q");
        assert_ends_tidily(&mut terminal);
    }
    assert_eq!(versions(&ns), before);
}

fn a_lost_connection_shows_stale_and_recovers() {
    let ns = crate::namespace();
    let (app, _) = held(&ns, 2, &spec(&[25, 50]));
    app.set_image("app:v2");
    let down = Arc::new(AtomicBool::new(false));
    let is_down = down.clone();
    let proxy = ns.proxy(move |_| {
        if is_down.load(Ordering::SeqCst) {
            Fault::Answer(503)
        } else {
            Fault::Pass
        }
    });
    let terminal = open(ns.plugin("watch web").env("KUBECONFIG", proxy.kubeconfig()));
    wait_gate(&terminal, 1);
    down.store(true, Ordering::SeqCst);
    proxy.cut();
    let screen = terminal.wait_for("STALE");
    assert!(
        !screen.contains("a approve") && screen.contains("r roll back"),
        "{screen}"
    );
    terminal.send("a");
    terminal.wait_for("not while the screen is STALE");
    down.store(false, Ordering::SeqCst);
    terminal.wait_until("recovery", |screen| {
        !screen.contains("STALE") && screen.contains("a approve")
    });
    confirm(&terminal, "a", "y approve");
    wait_gate(&terminal, 2);
}

fn signals_restore_the_terminal_and_give_up_the_lease() {
    let ns = crate::namespace();
    let (app, _) = held(&ns, 2, &spec(&[25, 50]));
    to_gate(&ns, &app, "app:v2");
    for signal in ["TERM", "HUP", "INT"] {
        let mut terminal = open(&ns.plugin("watch web"));
        ns.wait_status("a driver", |it| !it["driver"].is_null());
        wait_gate(&terminal, 1);
        send_signal(terminal.pid(), signal);
        assert!(
            assert_ends_tidily(&mut terminal).contains("nothing is checked until"),
            "{signal}"
        );
        assert_eq!(
            (&ns.status()["weight"], leases(&ns)),
            (&json!(25), vec![]),
            "{signal}"
        );
    }
}

fn a_credential_plugin_speaks_only_before_the_dashboard() {
    let ns = crate::namespace();
    held(&ns, 1, &spec(&[25, 50]));
    let mut config: Value =
        serde_json::from_str(&ns.kubectl(&["config", "view", "--raw", "-o", "json"])).unwrap();
    let version = "client.authentication.k8s.io/v1";
    // It has expired already, so a request runs the plugin again unless it ran in the last 2 s.
    let status = json!({"token": config["users"][0]["user"]["token"], "expirationTimestamp": "2020-01-01T00:00:00Z"});
    ns.write(
        "credential.json",
        &json!({"apiVersion": version, "kind": "ExecCredential", "status": status}).to_string(),
    );
    let script = "echo 'PLUGIN NOISE' >&2; [ -e login ] || { read -r code; echo $code > login; }; \
                  echo run >> runs; cat credential.json";
    let exec = json!({"apiVersion": version, "command": "sh", "args": ["-c", script], "interactiveMode": "IfAvailable"});
    config["users"][0]["user"] = json!({"exec": exec});
    let kubeconfig = ns.write("exec.kubeconfig", &config.to_string());

    let terminal = open(ns.plugin("watch web").env("KUBECONFIG", kubeconfig));
    terminal.wait_for("PLUGIN NOISE");
    terminal.send("1234\r");
    terminal.wait_for("HEALTHY");
    let read = |name: &str| std::fs::read_to_string(ns.dir().join(name)).unwrap();
    let runs = read("runs").len();
    App::existing(&ns, "web").set_image("app:v2");
    wait_gate(&terminal, 1);
    std::thread::sleep(Duration::from_secs(2));
    confirm(&terminal, "a", "Weight 25% → ");
    wait_gate(&terminal, 2);
    assert!(read("runs").len() > runs);
    assert_eq!(read("login"), "1234\n");
    assert!(!terminal.text().contains("NOISE"), "{}", terminal.text());
}

fn control_characters_stay_text_on_every_page() {
    let ns = crate::namespace();
    let mut spec = spec(&[25, 50]);
    // A rollback would take the crashing pod and its log away.
    spec["onFailure"] = json!("Pause");
    held(&ns, 2, &spec);
    let nasty = "日本\u{1b}[2J\u{1b}[31mred\u{7}";
    let container =
        json!({"name": "app", "image": "app:v2-crash", "env": [{"name": "NOTE", "value": nasty}]});
    let change = json!({
        "metadata": {"annotations": {"kubernetes.io/change-cause": nasty}},
        "spec": {"template": {"spec": {"containers": [container]}}},
    });
    ns.kubectl(&["patch", "deploy/web", "-p", &change.to_string()]);
    let terminal = open(ns.plugin("watch web").env("NO_COLOR", "1"));
    terminal.wait_for("CrashLoopBackOff");
    let pages = [
        ("d", "Pod template", "[31mred"),
        ("yG", "Rollout web", "[31mred"),
        ("l", "Log of web-", "v2-crash"),
    ];
    for (keys, title, text) in pages {
        terminal.wait_for("[31mred");
        terminal.send(keys);
        terminal.wait_until(title, |screen| {
            screen.contains(title) && screen.contains(text)
        });
        let screen = terminal.screen();
        let mut cells = (0..36).flat_map(|row| (0..120).map(move |column| (row, column)));
        assert!(
            cells
                .all(|(row, column)| screen.cell(row, column).unwrap().fgcolor() == Color::Default)
        );
        escape(&terminal, title);
    }
    terminal.resize(60, 14);
    terminal.wait_until("a smaller frame", |screen| {
        screen.contains(&format!("╰{}╯", "─".repeat(58)))
    });
}

fn a_one_off_release_stays_on_the_screen_when_it_has_ended() {
    let ns = crate::namespace();
    ns.app(2);
    ns.run("start deploy/web --image app=app:v2 --steps 50 --settle 1s")
        .ok();
    let mut terminal = open(&ns.plugin("watch web"));
    terminal.wait_for("WAITING FOR APPROVAL");
    confirm(&terminal, "a", "Weight 50% → ");
    assert!(terminal.wait_for("FINISHED").contains("app:v2"));
    terminal.send("q");
    assert_ends_tidily(&mut terminal);
    assert_eq!(ns.find("ConfigMap", "web.rollout"), None);
}

fn without_a_terminal_each_change_is_a_line() {
    let ns = crate::namespace();
    ns.app(2);
    ns.run("start deploy/web --image app=app:v2 --steps 50 --settle 1s")
        .ok();
    let watch = ns.spawn("watch web -o json");
    ns.wait_status("a driver", |it| !it["driver"].is_null());
    ns.run("promote web").ok();
    let ran = watch.finish().ok();
    let lines: Vec<Value> = ran
        .stdout
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert_eq!(
        (&lines[0]["phase"], &lines[0]["weight"]),
        (&json!("WaitingForApproval"), &json!(50))
    );
    assert!(lines.iter().any(|it| it["phase"] == "Promoting"));
    assert!(lines.windows(2).all(|pair| pair[0] != pair[1]));
    assert_eq!(lines.last().unwrap()["gone"], true);
}

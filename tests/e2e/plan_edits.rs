//! The Rollout changes in the middle of a release.

use serde_json::{Value, json};

use crate::{namespace, support::*};

tests![
    edited_steps_pass_no_gate_unapproved,
    an_approval_stays_with_its_step_when_one_is_inserted_before_it,
    an_edit_of_the_traffic_waits_for_the_end_of_the_release,
    deleting_between_batches_ships_nothing_and_gives_every_field_back,
    disabling_ships_nothing_and_enabling_holds_again,
    a_paused_release_of_a_broken_revision_gives_way_to_the_next,
];

fn edited_steps_pass_no_gate_unapproved() {
    let ns = namespace();
    let (app, _) = held(&ns, 4, &spec(&[25, 50, 75]));
    let load = app.load();
    to_gate(&ns, &app, "app:v2");
    let _driver = resident(&ns);
    let first = await_gate(&ns, 1, 25)["gate"]["visit"].clone();
    ns.store(&spec(&[25, 60])).ok();
    assert_eq!(
        await_gate(&ns, 1, 25)["gate"]["visit"],
        first,
        "an edit of later steps disturbs nothing"
    );

    ns.store(&spec(&[5, 60])).ok();
    assert_ne!(await_gate(&ns, 1, 5)["gate"]["visit"], first);
    ns.run("promote web").ok();
    await_gate(&ns, 2, 60);

    // The step is now beyond the plan.
    ns.store(&spec(&[20])).ok();
    await_gate(&ns, 1, 20);
    assert_eq!(app.pods_of("app:v2").len(), 1);
    events(&ns, "PlanEdited", 2);
    load.stop().assert_no_failures();
}

fn an_approval_stays_with_its_step_when_one_is_inserted_before_it() {
    let ns = namespace();
    let (app, _) = held(&ns, 4, &spec(&[10, 50]));
    to_gate(&ns, &app, "app:v2");
    ns.run("promote web").ok();
    let approved = || {
        let batches = ns.status()["batches"].as_array().unwrap().clone();
        let approved = batches.iter().filter(|it| it["approval"].is_object());
        Value::from_iter(approved.map(|it| it["weight"].clone()))
    };
    assert_eq!(approved(), json!([10]));

    ns.store(&spec(&[5, 10, 50])).ok();
    assert_eq!(approved(), json!([10]));
    ns.run("wait web --for gate").ok();
    assert_eq!(approved(), json!([10]));
    let status = ns.status();
    assert_eq!(json!([status["step"], status["weight"]]), json!([3, 50]));
}

fn an_edit_of_the_traffic_waits_for_the_end_of_the_release() {
    let ns = namespace();
    let (app, original) = held(&ns, 2, &spec(&[50]));
    to_gate(&ns, &app, "app:v2");
    let mut edited = spec(&[50]);
    edited["traffic"]["canaryService"] = json!("preview");
    ns.store(&edited)
        .ok()
        .says("take effect when this release ends");
    ns.run("promote web").ok();
    original.assert_restored(&ns);
    assert_eq!(ns.find("Service", "preview"), None);
    events(&ns, "EditFrozen", 1);

    to_gate(&ns, &app, "app:v3");
    assert!(ns.find("Service", "preview").is_some());
    ns.run("rollback web").ok();

    // At rest, another workloadRef gives the first workload back.
    ns.apply(&::sandbox::App::manifests("api", "app:v1", 0)[0]);
    ns.store(&json!({"workloadRef": {"kind": "Deployment", "name": "api"}, "steps": []}))
        .ok();
    assert_eq!(
        ["web", "api"].map(|it| ns.get("Deployment", it)["spec"]["paused"].clone()),
        [json!(null), json!(true)]
    );
}

fn deleting_between_batches_ships_nothing_and_gives_every_field_back() {
    let ns = namespace();
    let app = ns.app(2);
    let (original, before, pods, load) = (
        Original::of(&ns),
        ns.get("Deployment", "web"),
        app.pods_of("app:v1"),
        app.load(),
    );
    let given_back = || {
        ns.run("delete web").ok();
        let after = ns.get("Deployment", "web");
        assert_eq!(
            (&after["spec"], &after["metadata"]["labels"]),
            (&before["spec"], &before["metadata"]["labels"])
        );
        ns.kubectl(&["rollout", "status", "deploy/web", "--timeout=30s"]);
        assert_eq!(
            (app.pods_of("app:v1"), ns.list("ReplicaSet", "").len()),
            (pods.clone(), 1)
        );
        original.assert_restored(&ns);
    };
    ns.store(&spec(&[10, 50])).ok();
    to_gate(&ns, &app, "app:v2");
    given_back();

    // A change that is only held does not ship either.
    ns.store(&spec(&[10, 50])).ok();
    app.set_image("app:v3");
    given_back();
    load.stop().assert_no_failures();
}

fn disabling_ships_nothing_and_enabling_holds_again() {
    let ns = namespace();
    let (app, original) = held(&ns, 2, &spec(&[50]));
    let load = app.load();
    to_gate(&ns, &app, "app:v2");
    let mut disabled = spec(&[50]);
    disabled["disabled"] = json!(true);
    ns.store(&disabled).ok();
    let status = ns.status();
    assert_eq!(
        json!([
            status["phase"],
            status["lastRelease"]["outcome"],
            image(&ns)
        ]),
        json!(["Disabled", "Cancelled", "app:v1"])
    );
    assert_eq!(ns.get("Deployment", "web")["spec"]["paused"], json!(null));
    original.assert_restored(&ns);

    ns.store(&spec(&[50])).ok();
    to_gate(&ns, &app, "app:v2");
    assert_eq!(ns.status()["weight"], 50);
    load.stop().assert_no_failures();
}

fn a_paused_release_of_a_broken_revision_gives_way_to_the_next() {
    let ns = namespace();
    let (app, _) = held(&ns, 2, &spec(&[50]));
    let (stable, _driver) = (app.pods_of("app:v1"), resident(&ns));
    app.set_image("app:v2-neverready");
    ns.wait_status("a new pod", |it| {
        it["replicas"]["updated"] == 1 && it["step"] == 1
    });
    ns.run("pause web").ok();
    app.set_image("app:v3");
    let status = ns.wait_status("the end of the release", |it| {
        it["lastRelease"]["outcome"] == "Superseded"
    });
    assert_eq!(
        (
            status["phase"].as_str(),
            app.pods().len(),
            app.pods_of("app:v1")
        ),
        (Some("Paused"), 2, stable)
    );
    ns.run("continue web").ok();
    assert_eq!(app.pods_of("app:v3").len(), 1);
}

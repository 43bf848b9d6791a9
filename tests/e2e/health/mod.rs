//! What Flux and Argo CD make of a workload and its Rollout, under a controller. Neither tool runs:
//! kubectl applies in their place, and `rules` and `settings` judge.

mod rules;
mod settings;

use ::sandbox::{App, Namespace, wait_for};
use rules::{Health, Status};
use serde_json::{Value, json};

use crate::{on_change::install_policies, resident::*, support::*};

tests![
    flux_follows_a_deployment_that_is_always_held,
    flux_follows_a_deployment_that_is_held_on_a_change,
    flux_follows_a_stateful_set,
    argo_cd_follows_a_deployment_by_its_deploy_id,
    the_script_judges_other_deployments_as_argo_cd_does,
];

#[derive(Clone, Copy, PartialEq)]
enum Tool {
    /// Applies on the server, and has no `deployId`.
    Flux,
    /// Applies on the client, with the page's replacement for `deployId`.
    ArgoCd,
}

/// The workload `web` and its Rollout, as a tool keeps them.
struct Synced<'a> {
    ns: &'a Namespace,
    controller: Controller,
    tool: Tool,
    kind: &'static str,
    hold: Option<&'static str>,
}

impl<'a> Synced<'a> {
    fn new(ns: &'a Namespace, tool: Tool, kind: &'static str) -> Self {
        if kind == "StatefulSet" {
            settings::install_expression(ns);
        }
        Self {
            ns,
            controller: Controller::of(ns, ""),
            tool,
            kind,
            hold: None,
        }
    }

    fn sync(&self, tag: &str) {
        let [mut workload, ..] = App::manifests("web", &format!("app:{tag}"), 2);
        workload["kind"] = json!(self.kind);
        let mut spec =
            json!({"workloadRef": {"kind": self.kind, "name": "web"}, "steps": [{"replicas": 1}]});
        if let Some(hold) = self.hold {
            spec["hold"] = json!(hold);
        }
        let (mut kustomization, flags) = match self.tool {
            Tool::Flux => (
                json!({}),
                "--server-side --force-conflicts --field-manager=kustomize-controller",
            ),
            Tool::ArgoCd => (
                settings::block("replacements"),
                "--field-manager=argocd-controller",
            ),
        };
        kustomization["resources"] = json!(["workload.json", "rollout.json"]);
        self.ns.write("git/workload.json", &workload.to_string());
        self.ns
            .write("git/rollout.json", &rollout("web", &spec).to_string());
        self.ns
            .write("git/kustomization.yaml", &kustomization.to_string());
        let line = format!("apply -k git {flags}");
        self.ns.kubectl(&Vec::from_iter(line.split(' ')));
    }

    /// The tool looks before the controller has, and must not find the last deploy's outcome.
    #[track_caller]
    fn sync_unseen(&self, tag: &str) {
        self.controller.process.signal("STOP");
        self.sync(tag);
        self.ns
            .wait_until(self.kind, "web", "its own controller", |it| {
                it["status"]["observedGeneration"] == it["metadata"]["generation"]
            });
        let seen = self.look();
        self.controller.process.signal("CONT");
        assert_eq!(seen.verdict, Status::InProgress, "{seen:?}");
    }

    fn look(&self) -> Look {
        // The Rollout is read last, so that its verdict is no older than the workload.
        let objects = [self.kind, "Rollout"].map(|kind| {
            let object = self.ns.get(kind, "web");
            (settings::flux(self.ns, &object), object)
        });
        let flux = objects[0].0.max(objects[1].0);
        let [(of_workload, _), (of_rollout, message)] = objects
            .each_ref()
            .map(|(_, it)| settings::argo_cd(self.ns, it));
        let argo_cd = of_workload.max(of_rollout);
        let verdict = match (self.tool, argo_cd) {
            (Tool::Flux, _) => flux,
            (Tool::ArgoCd, Health::Healthy) => Status::Current,
            (Tool::ArgoCd, Health::Degraded) => Status::Failed,
            (Tool::ArgoCd, Health::Progressing | Health::Suspended) => Status::InProgress,
        };
        let unaided = rules::argo_cd(&objects[0].1);
        Look {
            verdict,
            flux,
            argo_cd,
            unaided,
            message,
        }
    }

    /// Waits as the tool does, for its first verdict, or for a gate.
    #[track_caller]
    fn outcome(&self) -> Look {
        wait_for("a verdict or a gate", || match self.look() {
            seen if seen.verdict != Status::InProgress || seen.argo_cd == Health::Suspended => {
                Ok(seen)
            }
            seen => Err(format!("{seen:?}")),
        })
    }

    /// The verdict is a success, and the other tool comes to agree.
    #[track_caller]
    fn assert_succeeds(&self, tag: &str) {
        let seen = self.outcome();
        assert_eq!(seen.verdict, Status::Current, "{seen:?}");
        let running = App::existing(self.ns, "web").pods_of(&format!("app:{tag}"));
        assert_eq!(running.len(), 2);
        let is_paused = self.kind == "Deployment" && self.hold.is_none();
        let unaided = if is_paused {
            Health::Suspended
        } else {
            Health::Healthy
        };
        wait_for("both tools to be content", || match self.look() {
            it if (it.flux, it.argo_cd, it.unaided)
                == (Status::Current, Health::Healthy, unaided) =>
            {
                Ok(())
            }
            it => Err(format!("{it:?}")),
        });
    }

    #[track_caller]
    fn assert_fails(&self, saying: &[&str]) {
        let seen = self.outcome();
        assert_eq!(
            (seen.flux, seen.argo_cd),
            (Status::Failed, Health::Degraded),
            "{seen:?}"
        );
        assert!(seen.message.starts_with(saying[0]), "{seen:?}");
        assert!(
            saying.iter().all(|it| seen.message.contains(it)),
            "{seen:?}"
        );
        // Flux tries again much later than this test, and by then the controller has come to rest.
        self.ns.wait_until("Rollout", "web", "the tripwire", |it| {
            let fields = &authored(it)["owners"]["kustomize-controller"]["f:spec"];
            self.tool != Tool::Flux || (fields["f:paused"].is_object() && !rules::is_behind(it))
        });
    }

    #[track_caller]
    fn release(&self, tag: &str) {
        self.sync_unseen(tag);
        let seen = self.outcome();
        assert_eq!(
            (seen.flux, seen.argo_cd),
            (Status::InProgress, Health::Suspended),
            "{seen:?}"
        );
        self.ns.run("promote web --no-wait").ok();
        self.ns
            .wait_until("Rollout", "web", "the gate to open", |it| {
                it["status"]["phase"] != "WaitingForApproval"
            });
        self.assert_succeeds(tag);
    }

    fn generations(&self) -> [Value; 2] {
        [self.kind, "Rollout"]
            .map(|kind| self.ns.get(kind, "web")["metadata"]["generation"].clone())
    }

    /// A first install, a release, a failure, its revert, the same commit again, and a fix.
    fn go_through_every_state(&self) {
        self.sync_unseen("v1-slowstart2");
        self.assert_succeeds("v1-slowstart2");
        self.release("v2");

        // A tool that applies at intervals soon finds nothing to change.
        self.sync("v2");
        self.assert_succeeds("v2");
        let settled = self.generations();
        self.sync("v2");
        assert_eq!(self.generations(), settled);

        self.sync_unseen("v3-crash");
        self.assert_fails(&["app:v3-crash", "exit"]);
        // After a rollback, the workload has this template already.
        self.sync_unseen("v2");
        self.assert_succeeds("v2");

        self.sync_unseen("v3-crash");
        self.assert_fails(&["app:v3-crash", "is not released"]);
        self.release("v4");
        self.controller.assert_rights_sufficed();
    }
}

#[derive(Debug)]
struct Look {
    /// Of the tool that applies, in the terms of kstatus.
    verdict: Status,
    flux: Status,
    argo_cd: Health,
    /// What Argo CD says of the workload with no script.
    unaided: Health,
    /// What Argo CD shows for the Rollout.
    message: String,
}

fn flux_follows_a_deployment_that_is_always_held() {
    let ns = namespace_with_crd();
    let synced = Synced::new(&ns, Tool::Flux, "Deployment");
    synced.go_through_every_state();

    // The progress deadline is the user's to state without a conflict, and comes back in the end.
    let mut stated = App::manifests("web", "app:v4", 2)[0].clone();
    stated["spec"]["progressDeadlineSeconds"] = json!(90);
    ns.write("stated.json", &stated.to_string());
    ns.kubectl(&[
        "apply",
        "--server-side",
        "--field-manager=kustomize-controller",
        "--dry-run=server",
        "-f",
        "stated.json",
    ]);
    ns.kubectl(&["delete", "rlt", "web", "--timeout=60s"]);
    let given_back = authored(&ns.get("Deployment", "web"));
    assert_eq!(given_back["spec"]["progressDeadlineSeconds"], 600);
    assert_eq!(given_back["labels"], json!({"app": "web"}));
    assert!(
        !given_back["owners"]
            .to_string()
            .contains("progressDeadline"),
        "{given_back}"
    );

    // As an earlier version leaves it, which gives a workload back and knows nothing of the deadline.
    let left = json!({
        "metadata": {"labels": {"kubectl-rollouts.io/progress-deadline": "300"}},
        "spec": {"progressDeadlineSeconds": i32::MAX},
    });
    ns.patch("Deployment", "web", &left);
    ns.run("doctor --fix").ok();
    let mended = authored(&ns.get("Deployment", "web"));
    assert_eq!(mended["spec"]["progressDeadlineSeconds"], 300);
    assert_eq!(mended["labels"], json!({"app": "web"}));
}

fn flux_follows_a_deployment_that_is_held_on_a_change() {
    let ns = namespace_with_crd();
    install_policies(&ns, "--hold-on-change");
    let mut synced = Synced::new(&ns, Tool::Flux, "Deployment");
    synced.hold = Some("OnChange");
    synced.go_through_every_state();
    assert_eq!(
        ns.get("Deployment", "web")["spec"]["progressDeadlineSeconds"],
        600
    );
}

fn flux_follows_a_stateful_set() {
    let ns = namespace_with_crd();
    Synced::new(&ns, Tool::Flux, "StatefulSet").go_through_every_state();
}

fn argo_cd_follows_a_deployment_by_its_deploy_id() {
    let ns = namespace_with_crd();
    Synced::new(&ns, Tool::ArgoCd, "Deployment").go_through_every_state();
    assert_eq!(ns.get("Rollout", "web")["spec"]["deployId"], "app:v4");
}

fn the_script_judges_other_deployments_as_argo_cd_does() {
    let ns = namespace_with_crd();
    let image = |image: &str| json!({"template": {"spec": {"containers": [{"name": "app", "image": image}]}}});
    let [deployment, ..] = App::manifests("web", "app:v1", 1);
    let created = ns.apply(&deployment);
    assert_eq!(settings::argo_cd(&ns, &created).0, Health::Progressing);
    for (change, expected) in [
        (json!({}), Health::Healthy),
        (image("app:v2-neverready"), Health::Progressing),
        (json!({"progressDeadlineSeconds": 1}), Health::Degraded),
        (json!({"paused": true}), Health::Suspended),
    ] {
        ns.patch("Deployment", "web", &json!({"spec": change}));
        ns.wait_until("Deployment", "web", &format!("{expected:?}"), |it| {
            let health = rules::argo_cd(it);
            assert_eq!(settings::argo_cd(&ns, it).0, health, "{it}");
            health == expected && !rules::is_behind(it)
        });
    }
}

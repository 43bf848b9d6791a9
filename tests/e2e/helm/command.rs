//! The path with nothing installed: `start … -- helm …`.

use super::{
    Path,
    chart::{API, SELECTOR, SERVICES, Shop, Values, WEB},
    story,
};
use crate::{namespace, recipes::blocks, support::*};

tests![helm_runs_inside_start, the_recipe_takes_back_both_services];

struct Wrapped;

/// `start` on the whole Helm release, with one step.
fn start(shop: &Shop, flags: &[&str], helm: &str) -> Ran {
    let mut command = shop
        .ns
        .plugin(&format!("start -l {SELECTOR} --steps 50 --settle 1s"));
    command.args(flags).args(["--", "helm"]);
    shop.ns.finish(command.args(helm.split_whitespace()))
}

impl Path for Wrapped {
    const ROLLED_BACK: i32 = 3;

    fn install(&self, shop: &Shop, helm: &str) -> Ran {
        start(shop, &[], helm)
    }

    fn ship(&self, shop: &Shop, helm: &str, _changed: &[&str]) -> Ran {
        let flags = ["--pause", "0s", "--on-rollback", "helm rollback shop"];
        start(shop, &flags, &format!("{helm} --wait"))
    }

    fn ship_to_gate(&self, shop: &Shop, helm: &str, _service: &str) -> Ran {
        start(shop, &["--for", "gate"], helm)
    }

    fn uninstall(&self, shop: &Shop, helm: &str) -> Ran {
        start(shop, &[], helm)
    }

    fn assert_at_rest(&self, shop: &Shop) {
        for service in SERVICES {
            let deployment = shop.ns.get("Deployment", service);
            assert!(deployment["spec"]["paused"].is_null(), "{service} is held");
            let record = format!("{service}.rollout");
            assert_eq!(shop.ns.find("ConfigMap", &record), None);
        }
    }
}

fn helm_runs_inside_start() {
    let ns = namespace();
    story(&Shop::create(&ns), &Wrapped);
}

fn the_recipe_takes_back_both_services() {
    let ns = namespace();
    let shop = Shop::create(&ns);
    let mut scripts = blocks("recipes", "sh").into_iter();
    let script = scripts.find(|it| it.contains("helm upgrade")).unwrap();
    let recipe = |tag: &str| {
        let mut shell = ns.command("sh");
        shell.env("TAG", tag).args(["-euc", &script]);
        Running::start(with_plugin_on_path(&mut shell), ns.dir())
    };
    recipe("v1").finish().ok();
    shop.await_serving();
    let loads = SERVICES.map(|service| shop.traffic(service).rate(20).start());
    let borrowed = shop.borrowed();

    let running = recipe("v2");
    running.wait_to_say("Shifting the traffic");
    for service in SERVICES {
        running.wait_to_say(&format!("{service}: step 1 of 2 is ready"));
    }
    shop.traffic(API).wait_share("v2", 10.0);
    ns.run(&format!("rollback {WEB} --reason errors")).ok();

    // The recipe's pauses are longer than this waits.
    let ran = running.finish().exits(3).says("Rollback was a success");
    ran.says("Back on the old version: deployment/shop-api, deployment/shop-web");
    shop.assert_deployed(Values::tags("v1", "v1"));
    assert_eq!(shop.borrowed(), borrowed);
    Wrapped.assert_at_rest(&shop);
    for load in loads {
        load.stop().assert_no_failures();
    }
}

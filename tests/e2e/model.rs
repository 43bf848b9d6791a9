//! Holds the simulation's model of Kubernetes against the real control plane.

use ::sandbox::{Namespace, holds_for, wait_for};
use serde_json::Value;
use sim::facts::{FACTS, Plane, predict, summary};

tests![the_model_agrees_with_the_control_plane];

struct Real {
    ns: Namespace,
    fact: &'static str,
    predicted: std::vec::IntoIter<Value>,
}

impl Plane for Real {
    fn create(&mut self, object: &Value) {
        self.ns.create(object);
    }

    fn patch(&mut self, kind: &str, name: &str, patch: &Value) -> bool {
        match self.ns.request(
            "PATCH",
            &self.ns.path(kind, name),
            Some(("application/merge-patch+json", patch)),
        ) {
            Ok(_) => true,
            Err(error) if error.code == 409 => false,
            Err(error) => panic!("{}", error.message),
        }
    }

    fn delete(&mut self, kind: &str, name: &str) {
        self.ns.delete(kind, name);
    }

    fn list(&mut self, kind: &str) -> Vec<Value> {
        self.ns.list(kind, "")
    }

    fn rest(&mut self) {
        let (fact, predicted) = (self.fact, self.predicted.next().unwrap());
        let mut agrees = || {
            Some(summary(self))
                .filter(|it| *it != predicted)
                .map_or(Ok(()), |real| Err(format!("{real}, not {predicted}")))
        };
        wait_for(fact, &mut agrees);
        holds_for(std::time::Duration::from_millis(500), fact, agrees);
    }
}

fn the_model_agrees_with_the_control_plane() {
    for (fact, script) in FACTS {
        script(&mut Real {
            ns: crate::namespace(),
            fact,
            predicted: predict(script).into_iter(),
        });
    }
}

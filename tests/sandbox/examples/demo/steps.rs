//! Noting when a release stood at each gate, to set the traffic of that time beside the weight.

use std::sync::Mutex;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use sandbox::Report;
use serde_json::Value;

use crate::plugin::Plugin;

const POLL: Duration = Duration::from_millis(300);

#[derive(PartialEq)]
struct Gate {
    version: String,
    step: Value,
    weight: Value,
}

struct Visit {
    gate: Gate,
    from: Instant,
    to: Instant,
}

#[derive(Default)]
pub struct Recorder {
    visits: Mutex<Vec<Visit>>,
}

impl Recorder {
    /// Follows the Rollout while `work` runs.
    pub fn during<T>(&self, plugin: &Plugin, work: impl FnOnce() -> T) -> T {
        std::thread::scope(|scope| {
            let (_working, done) = channel::<()>();
            scope.spawn(move || {
                let mut was_waiting = false;
                while done.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
                    let asked = Instant::now();
                    let gate = waiting_gate(plugin);
                    let continues = std::mem::replace(&mut was_waiting, gate.is_some());
                    let mut visits = self.visits.lock().unwrap();
                    // A visit runs from after its first sighting to before its last, so it is all at the gate.
                    match (gate, visits.last_mut()) {
                        (Some(gate), Some(last)) if continues && last.gate == gate => {
                            last.to = asked
                        }
                        (Some(gate), _) => visits.push(Visit {
                            gate,
                            from: Instant::now(),
                            to: asked,
                        }),
                        (None, _) => {}
                    }
                }
            });
            work()
        })
    }

    pub fn print(&self, report: &Report) {
        println!(
            "\n{:<16}{:>6}{:>8}{:>10}{:>10}",
            "VERSION", "STEP", "WEIGHT", "MEASURED", "REQUESTS"
        );
        for Visit { gate, from, to } in self.visits.lock().unwrap().iter() {
            let sent = report.between(*from, *to);
            let measured = if sent.total() == 0 {
                "-".into()
            } else {
                format!("{:.1}%", sent.share(&gate.version))
            };
            let (step, weight) = (gate.step.to_string(), format!("{}%", gate.weight));
            println!(
                "{:<16}{step:>6}{weight:>8}{measured:>10}{:>10}",
                gate.version,
                sent.total()
            );
        }
    }
}

fn waiting_gate(plugin: &Plugin) -> Option<Gate> {
    let mut status = plugin
        .status()
        .filter(|status| status["phase"] == "WaitingForApproval")?;
    let deployment = plugin.namespace.find("Deployment", "web")?;
    let image = deployment["spec"]["template"]["spec"]["containers"][0]["image"].as_str()?;
    let version = image.rsplit(':').next()?.into();
    Some(Gate {
        version,
        step: status["step"].take(),
        weight: status["weight"].take(),
    })
}

//! Translating the manifests of Kruise Rollouts, Flagger and Argo Rollouts.
//!
//! ```text
//! stock ──fields──> kruise | flagger | argo ──> draft ──> Conversion ──> render
//!           └──> ledger ──what nobody took──────────┘
//! ```
//!
//! A translation takes each field that it carries over or knows to be harmless. What is left is a loss, so a field
//! that a peer adds later cannot vanish unnoticed.

mod argo;
mod draft;
mod field;
mod flagger;
mod kruise;
mod order;
mod render;
mod stock;
#[cfg(test)]
mod tests;
mod text;

use std::collections::HashSet;

use serde_json::Value;
pub use stock::Object;

use self::{
    field::{Flaw, Ledger},
    order::Stage,
    stock::Stock,
};
use super::{Document, Invalid, invalid::Problem};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer {
    Kruise,
    Flagger,
    Argo,
}

impl Peer {
    /// Whose release this kind describes. Templates describe none.
    pub fn of(api_version: &str, kind: &str) -> Option<Self> {
        match (crate::api::group_of(api_version), kind) {
            (kruise::GROUP, "Rollout") => Some(Self::Kruise),
            (flagger::GROUP, "Canary") => Some(Self::Flagger),
            (argo::GROUP, "Rollout") => Some(Self::Argo),
            _ => None,
        }
    }

    fn resource(self) -> &'static str {
        match self {
            Self::Kruise => "Kruise Rollout",
            Self::Flagger => "Flagger Canary",
            Self::Argo => "Argo Rollout",
        }
    }
}

/// One release of a peer's, in our terms.
#[derive(Debug)]
pub struct Conversion {
    peer: Peer,
    /// It has manual gates in place of its `losses`.
    rollout: Document,
    /// What else is needed, and last the Rollout.
    objects: Vec<Value>,
    losses: Vec<Flaw>,
    /// What was assumed, or works differently with no safeguard lost.
    notes: Vec<String>,
    order: Vec<Stage>,
}

#[derive(Debug)]
pub struct Converted {
    conversions: Vec<Conversion>,
    /// Titles of the documents that played no part.
    pub unused: Vec<String>,
}

impl Converted {
    pub fn losses(&self) -> Option<Invalid> {
        let losses: Vec<_> = self
            .conversions
            .iter()
            .flat_map(|it| it.losses.clone())
            .collect();
        (!losses.is_empty()).then_some(Invalid(losses))
    }

    pub fn notes(&self) -> impl Iterator<Item = String> {
        self.conversions.iter().flat_map(|it| {
            it.notes
                .iter()
                .map(|note| format!("rollout/{}: {note}", it.rollout.name))
        })
    }
}

fn translate(peer: Peer, object: &Object, stock: &Stock) -> Result<Conversion, Vec<Flaw>> {
    let ledger = Ledger::default();
    let draft = ledger.open(object).and_then(|root| match peer {
        Peer::Kruise => kruise::translate(&root),
        Peer::Flagger => flagger::translate(&root, stock),
        Peer::Argo => argo::translate(&root, stock),
    });
    draft.map_err(|flaw| vec![flaw])?.finish(peer)
}

pub fn all(objects: &[Object]) -> Result<Converted, Invalid> {
    let stock = Stock::new(objects);
    let (mut conversions, mut flaws, mut made) = (Vec::new(), Vec::new(), HashSet::new());
    for (peer, object) in objects.iter().filter_map(|it| Some((it.peer()?, it))) {
        match translate(peer, object, &stock) {
            Ok(conversion) => {
                let twice = conversion
                    .objects
                    .iter()
                    .map(order::id)
                    .find(|id| !made.insert(id.clone()));
                flaws.extend(twice.map(|id| {
                    let problem =
                        Problem::new(format!("{id} would be made twice")).at(object.node.line);
                    (
                        object.file.clone(),
                        problem.advise("Convert them one at a time."),
                    )
                }));
                conversions.push(conversion);
            }
            Err(found) => flaws.extend(found),
        }
    }
    if conversions.is_empty() && flaws.is_empty() {
        let problem = Problem::new(
            "nothing to convert: no Kruise Rollout, Flagger Canary or Argo Rollout found",
        );
        let advice = "Templates are converted with what uses them: repeat -f to name both.";
        flaws.push((String::new(), problem.advise(advice)));
    }
    if flaws.is_empty() {
        Ok(Converted {
            conversions,
            unused: stock.unused(),
        })
    } else {
        Err(Invalid(flaws))
    }
}

/// A Kruise Rollout needs no other object, so it can stand for one of ours, provided that nothing is lost.
pub fn kruise_rollout(object: &Object) -> Result<Document, Vec<Flaw>> {
    let Conversion {
        rollout,
        mut losses,
        ..
    } = translate(Peer::Kruise, object, &Stock::new(&[]))?;
    let Some((_, last)) = losses.last_mut() else {
        return Ok(rollout);
    };
    last.advice = Some(
        "`kubectl rollouts convert --lossy` puts manual gates in place of what is lost.".into(),
    );
    Err(losses)
}

//! A freeze of a namespace. It is a ConfigMap of plain keys, so that Git can hold one too.

use serde_json::{Value, json};

use super::{Kind, Object, Query, Write, json::text, marks};
use crate::api::{self, Attribution, Time};

#[derive(Clone, Debug, PartialEq)]
pub struct Freeze {
    pub act: Attribution,
    /// None until someone lifts it. An end that cannot be read is none.
    pub until: Option<Time>,
}

impl Freeze {
    pub const NAME: &str = "kubectl-rollouts-freeze";

    pub fn query() -> Query {
        Query::named(Kind::CONFIG_MAP, Self::NAME)
    }

    /// For all namespaces at once.
    pub fn query_all() -> Query {
        Query::labelled(Kind::CONFIG_MAP, marks::FREEZE)
    }

    /// None if it is another ConfigMap, or the freeze is over.
    pub fn in_force(object: &Object, now: Time) -> Option<Self> {
        let field = |key: &str| object["data"][key].as_str().filter(|it| !it.is_empty());
        let created = text(&object["metadata"]["creationTimestamp"]);
        let act = Attribution {
            by: api::clip(field("by").unwrap_or(object.last_writer())),
            is_field_manager: field("by").is_none(),
            at: field("since")
                .unwrap_or(created)
                .parse()
                .unwrap_or_default(),
            why: field("reason").map(api::clip),
            ..Attribution::default()
        };
        let until: Option<Time> = field("until").and_then(|it| it.parse().ok());
        (object.name() == Self::NAME && until.is_none_or(|it| it > now))
            .then_some(Self { act, until })
    }

    /// `stored` is the namespace's ConfigMap, if it has one.
    pub fn write(&self, stored: Option<&Object>) -> Write {
        let data = json!({
            "by": self.act.who(),
            "since": self.act.at,
            "reason": self.act.why.as_deref().unwrap_or_default(),
            "until": self.until.map_or(Value::from(""), |it| json!(it)),
        });
        let object = json!({"metadata": {"labels": {(marks::FREEZE): "true"}}, "data": data});
        match stored {
            Some(stored) => Write::patch(stored, object),
            None => Write::create(Kind::CONFIG_MAP, Self::NAME, object),
        }
    }

    /// `alice has frozen releases until 2026-12-31 09:00 UTC: "sales"`
    pub fn describe(&self) -> String {
        let end = match self.until {
            Some(until) => format!("until {}", until.format("%Y-%m-%d %H:%M UTC")),
            None => "until further notice".to_owned(),
        };
        self.act.describe(&format!("has frozen releases {end}"))
    }
}

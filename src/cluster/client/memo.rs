//! For a preflight, whose checks each ask for what they need, and often for the same.

use std::{cell::RefCell, collections::HashMap, rc::Rc};

use http::Method;
use tokio::sync::OnceCell;

use super::Cluster;
use crate::{
    cluster::ApiError,
    model::{Object, Query, json::*},
};

#[derive(Default)]
pub(super) struct Memo {
    /// By the namespace that was read, and the query.
    pub answers: RefCell<HashMap<(String, Query), Vec<Object>>>,
    groups: OnceCell<Vec<String>>,
}

impl Cluster {
    /// The same connection, on which a read that has been answered is not sent again. Nothing is
    /// ever forgotten, so it must not be kept for long, and no write may rest on it.
    pub fn remembering(&self) -> Self {
        Self {
            memo: Some(self.memo.clone().unwrap_or_default()),
            ..self.clone()
        }
    }

    /// Like [`Self::remembering`], with answers that the caller has for a Rollout in `namespace`.
    pub fn knowing(
        &self,
        namespace: &str,
        answers: impl Iterator<Item = (Query, Vec<Object>)>,
    ) -> Self {
        let keyed =
            |(query, found): (Query, _)| ((query.namespace_or(namespace).to_owned(), query), found);
        let memo = Memo {
            answers: RefCell::new(answers.map(keyed).collect()),
            ..Memo::default()
        };
        Self {
            memo: Some(Rc::new(memo)),
            ..self.clone()
        }
    }

    /// Whether the cluster has this API group. One request answers for all of them.
    pub async fn has_group(&self, group: &str) -> Result<bool, ApiError> {
        let discover = async || {
            let attempt = || "discover the API groups".to_owned();
            let list = self.call(Method::GET, "/apis", None, attempt).await?;
            let groups = items(&list["groups"]).iter();
            Ok(groups.map(|it| text(&it["name"]).to_owned()).collect())
        };
        let memo = self.memo.clone().unwrap_or_default();
        let groups = memo.groups.get_or_try_init(discover).await?;
        Ok(group.is_empty() || groups.iter().any(|it| it == group))
    }
}

//! Finds what we left in a cluster that no record accounts for. Nothing here writes.
//!
//! The marks of one lost Rollout are gathered as its remains, and a record is rebuilt from them. The
//! ordinary driver then takes them down, so there is only one order of teardown to get right.

mod loose;
mod rebuild;
mod records;
mod remains;
mod site;

use serde::Serialize;

pub use rebuild::{Settings, is_rebuilt};
pub use remains::{is_made_up, unfinished};

use crate::{
    api::Record,
    cluster::{Api, ApiError, Cluster},
    model::{Metadata, Object, Write},
};

/// Scripts read these names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Problem {
    Hold,
    Marker,
    NarrowedService,
    RouteChanged,
    CanaryReplicaSet,
    CanaryService,
    Primary,
    Stamp,
    DeadLease,
    /// A `doctor --fix` that did not get to its end.
    UnfinishedFix,
    Unattended,
    HoldLifted,
    DamagedRecord,
    /// A record in a ConfigMap, where the CRD is installed.
    InConfigMap,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub namespace: String,
    pub problem: Problem,
    /// Such as `service/web`.
    pub object: String,
    pub rollout: Option<String>,
    pub message: String,
    /// Whether `--fix` mends it. If not, the message says what does.
    pub fixable: bool,
}

impl Finding {
    fn new<'a>(
        problem: Problem,
        object: impl Into<Metadata<'a>>,
        message: impl Into<String>,
    ) -> Self {
        let object = object.into();
        Self {
            namespace: object.namespace().to_owned(),
            problem,
            object: object.to_string(),
            rollout: None,
            message: message.into(),
            fixable: true,
        }
    }
}

#[derive(Default)]
pub struct Report {
    pub findings: Vec<Finding>,
    /// What could not be looked at. With any of these, no findings does not mean clean.
    pub unreadable: Vec<ApiError>,
    /// Records that take leftovers down once they are stored and driven. One with a UID is stored already.
    pub teardowns: Vec<Record>,
    /// Records at rest that can become resources.
    pub moves: Vec<Object>,
    /// Writes, with their namespaces, that remove what nothing depends on.
    pub sweeps: Vec<(String, Write)>,
}

/// An empty namespace means all of them.
pub async fn examine(
    cluster: &Cluster,
    namespace: &str,
    settings: &Settings,
) -> Result<Report, ApiError> {
    let (sites, unreadable) = site::read(cluster, namespace).await?;
    let mut report = Report {
        unreadable,
        ..Report::default()
    };
    let (now, has_crd) = (
        cluster.now().wall,
        cluster.serves(crate::model::Kind::ROLLOUT).await?,
    );
    for site in &sites {
        let all = remains::gather(site);
        for remains in all.iter().filter(|it| !site.accounts_for(&it.name)) {
            let rebuilt = rebuild::record(site, remains, settings);
            report
                .findings
                .extend(remains.findings(site).into_iter().map(|mut finding| {
                    if let Err(why) = &rebuilt {
                        finding.fixable = false;
                        finding.message = format!("{}; {why}", finding.message);
                    }
                    finding
                }));
            report.teardowns.extend(rebuilt);
        }
        loose::examine(site, &all, now, &mut report);
        records::examine(site, now, has_crd, &mut report);
    }
    Ok(report)
}

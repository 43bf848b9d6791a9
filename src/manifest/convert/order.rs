//! The order of a cut-over: what to do, and the commands that do it.

use serde_json::Value;

use super::draft::Draft;
use crate::model::{json::text, marks};

#[derive(Debug)]
pub struct Stage {
    pub what: String,
    pub commands: Vec<Command>,
}

#[derive(Debug)]
pub enum Command {
    Shell(String),
    /// Pipes these objects of the output, by their [`id`], into a command.
    Pipe(Vec<String>, &'static str),
}

/// Such as `service/web`, or `shop/service/web` where the namespace is stated.
pub fn id(object: &Value) -> String {
    let (kind, metadata) = (text(&object["kind"]).to_lowercase(), &object["metadata"]);
    let parts = [text(&metadata["namespace"]), &kind, text(&metadata["name"])];
    parts
        .into_iter()
        .filter(|it| !it.is_empty())
        .collect::<Vec<_>>()
        .join("/")
}

impl Draft<'_> {
    pub fn stage(&mut self, what: impl Into<String>, commands: impl IntoIterator<Item = Command>) {
        self.order.push(Stage {
            what: what.into(),
            commands: commands.into_iter().collect(),
        });
    }

    fn line(&self, arguments: &str) -> String {
        let namespace = self
            .namespace
            .as_ref()
            .map(|it| format!(" -n {it}"))
            .unwrap_or_default();
        format!("kubectl{namespace} {arguments}")
    }

    pub fn kubectl(&self, arguments: &str) -> Command {
        Command::Shell(self.line(arguments))
    }

    /// Shell for the live value of a field.
    pub fn live(&self, object: &str, field: &str) -> String {
        format!(
            "$({})",
            self.line(&format!("get {object} -o jsonpath='{{{field}}}'"))
        )
    }

    /// None if no object of these kinds was made.
    pub fn apply(&self, kinds: &[&str]) -> Option<Command> {
        let of_kind = |kind| self.objects.iter().filter(move |it| it["kind"] == kind);
        let ids: Vec<_> = kinds.iter().copied().flat_map(of_kind).map(id).collect();
        (!ids.is_empty()).then_some(Command::Pipe(ids, "kubectl apply -f -"))
    }

    pub fn let_the_network_settle(&mut self) {
        let what = "Let every proxy catch up, so that no request is on its way to what goes next. A cloud load \
                    balancer may need longer.";
        self.stage(what, [Command::Shell("sleep 10".to_owned())]);
    }

    /// The last stages of every cut-over.
    pub(super) fn hand_over(&mut self, rollout: &Value) {
        let spec = &self.spec;
        let endpoints = (spec.checks.iter().filter_map(|it| it.endpoint()))
            .chain(spec.notifications.iter().map(|it| it.endpoint()));
        let secrets: std::collections::BTreeSet<_> = endpoints.filter_map(|it| it.secret).collect();
        let labels = secrets
            .iter()
            .map(|it| self.kubectl(&format!("label secret/{it} {}=true", marks::USE)));
        let commands: Vec<_> = labels.chain(self.apply(&["CronJob"])).collect();
        if !commands.is_empty() {
            self.stage("Provide what the checks and notifications use.", commands);
        }
        let what = "Store the Rollout, which holds the workload. Then put these objects in your manifests in place \
                    of the old ones, and let deploy tools go on.";
        self.stage(
            what,
            [Command::Pipe(
                vec![id(rollout)],
                "kubectl rollouts apply -f -",
            )],
        );
    }
}

//! The flags that stand in for a Rollout's file, and the Rollout that is made from them.

use clap::builder::{EnumValueParser, TypedValueParser};
use serde_json::Value;

use crate::{
    api::{
        Check, CheckEntry, Compare, Pause, Percent, Record, Span, Spec, Step, Style, Traffic, Use,
        WorkloadRef, check_name, check_router_name,
    },
    cli::{
        failure::Failure,
        images::{self, Image},
        output::say,
        target::Target,
    },
    cluster::Cluster,
    engine::routers,
    model::{Kind, Object},
    preflight::discover,
};

/// Parses `--route`, such as `ingress/web`. The kind is written as for kubectl. A name alone means
/// an HTTPRoute. A route in another namespace is written `httproute/edge/web`.
fn route(text: &str) -> Result<(Kind, String), String> {
    let (written, name) = text.split_once('/').unwrap_or(("httproute", text));
    let resource = written.split('.').next().unwrap_or_default().to_lowercase();
    let found = routers::KINDS.into_iter().find(|router| {
        router.kind().name.eq_ignore_ascii_case(&resource)
            || router.kind().plural == resource
            || router.short_name() == Some(&resource)
    });
    let router = found.ok_or_else(|| {
        let known = routers::KINDS
            .map(|it| it.kind().name.to_lowercase())
            .join(", ");
        format!("{written:?} is not a router; use one of {known}, or traffic.custom in a Rollout")
    })?;
    check_router_name(router.kind().name, name).map(|()| (router.kind(), name.to_owned()))
}

fn service_name(name: &str) -> Result<String, String> {
    check_name(name, 63).map(|()| name.to_owned())
}

/// Parses `--use`, such as `golden` or `golden,limit=2%`.
fn shared_checks(text: &str) -> Result<Use, String> {
    let mut parts = text.split(',');
    let name = parts.next().unwrap_or_default();
    check_name(name, 253).map_err(|why| format!("{why}. Write NAME, or NAME,PARAMETER=VALUE"))?;
    let mut entry = Use {
        config_map: name.to_owned(),
        with: Default::default(),
    };
    for part in parts {
        let Some((parameter, value)) = part.split_once('=') else {
            return Err(format!(
                "{part:?} is not PARAMETER=VALUE; for a second ConfigMap, repeat --use"
            ));
        };
        if (entry.with.insert(parameter.to_owned(), value.parse()?)).is_some() {
            return Err(format!("{parameter:?} is given twice"));
        }
    }
    Ok(entry)
}

fn style_parser() -> impl TypedValueParser<Value = Style> {
    EnumValueParser::<StyleFlag>::new().map(Style::from)
}

/// The flags that `start` and `plan` take in place of a file.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Flags {
    /// The new image, as CONTAINER=IMAGE; may be repeated
    #[arg(long = "image", value_name = "CONTAINER=IMAGE")]
    pub images: Vec<Image>,
    /// The canary's weight at each step, in percent [default: 10,50]
    #[arg(long, value_name = "WEIGHTS", value_delimiter = ',')]
    steps: Option<Vec<Percent>>,
    /// Wait this long at each step, in place of an approval
    #[arg(long, value_name = "DURATION")]
    pause: Option<Pause>,
    /// How long proxies take to catch up with a change to a route or a Service [default: 5s]
    #[arg(long, value_name = "DURATION")]
    settle: Option<Span>,
    /// How new pods take the place of old ones
    #[arg(long, ignore_case = true, value_parser = style_parser())]
    style: Option<Style>,
    /// The Service in front of the workload; the default is the one that selects its pods
    #[arg(long, value_name = "NAME", value_parser = service_name)]
    service: Option<String>,
    /// An httproute, grpcroute, ingress or virtualservice to shift traffic on; may be repeated. The
    /// default is every one that names the Service. Add a destinationrule to use Istio's subsets. Write
    /// httproute/NAMESPACE/NAME for a route in another namespace
    #[arg(long = "route", value_name = "KIND/NAME", value_parser = route)]
    routes: Vec<(Kind, String)>,
    /// Roll back if the new pods have more errors than the old, or are slower. A step waits until
    /// they are good enough
    #[arg(long)]
    compare: bool,
    /// Judge the release by the shared checks in this ConfigMap; may be repeated. Give parameters as
    /// in golden,limit=2%
    #[arg(long = "use", value_name = "NAME", value_parser = shared_checks)]
    uses: Vec<Use>,
    /// How many of the workload's releases the history keeps from now on [default: 10]
    #[arg(long, value_name = "N")]
    history_limit: Option<u32>,
}

impl Flags {
    /// Whether any flag but `--image` is given.
    pub fn has_plan(&self) -> bool {
        self.steps.is_some()
            || self.pause.is_some()
            || self.settle.is_some()
            || self.style.is_some()
            || self.service.is_some()
            || !self.routes.is_empty()
            || self.compare
            || !self.uses.is_empty()
            || self.history_limit.is_some()
    }

    /// Whether the flags ask for other steps or checks than `spec` has.
    pub fn has_other_plan_than(&self, spec: &Spec) -> bool {
        let steps = self.steps(&spec.workload_ref);
        self.has_plan() && (spec.steps.as_ref() != Some(&steps) || spec.checks != self.checks())
    }

    fn checks(&self) -> Vec<CheckEntry> {
        let compare = self.compare.then(|| Check {
            compare: Some(Compare::default()),
            ..Check::named("compare")
        });
        let uses = self.uses.iter().cloned().map(CheckEntry::Shared);
        compare.into_iter().map(Into::into).chain(uses).collect()
    }

    /// The workload's template with the new images.
    pub fn template(&self, workload: &Object) -> Result<Value, Failure> {
        images::set_all(&self.images, workload, workload.template())
    }

    /// The workload's Rollout, or a new one that is not stored yet.
    pub async fn record(
        &self,
        cluster: &Cluster,
        target: &Target,
        workload: &Object,
    ) -> Result<Record, Failure> {
        if let Some(record) = Target::Workload(target.workload()).find(cluster).await? {
            self.require_no_plan(&record)?;
            return Ok(record);
        }
        let (record, warnings) = self.one_off(cluster, target, workload).await?;
        for warning in warnings {
            say(&format!("warning: {warning}"));
        }
        Ok(record)
    }

    /// Fails if the flags give a plan, since `record` has its own.
    pub fn require_no_plan(&self, record: &Record) -> Result<(), Failure> {
        if !self.has_plan() {
            return Ok(());
        }
        let (workload, name) = (record.workload(), &record.name);
        let message =
            format!("{workload} has the Rollout {name:?}, so the plan cannot be given by flags");
        let hint = "Leave the flags out. To change the plan, edit the Rollout's file and `apply` it again.";
        Err(Failure::usage(message).hint(hint))
    }

    /// Whether they name a Service or a route, which can be right for only one workload.
    pub fn names_traffic(&self) -> bool {
        self.service.is_some() || !self.routes.is_empty()
    }

    pub fn steps(&self, workload: &WorkloadRef) -> Vec<Step> {
        // A style that starts all new pods at once defaults to a single step with no traffic.
        let full_size = self.style.is_some_and(|it| it.is_full_size(workload));
        let weights = match &self.steps {
            Some(weights) => weights.clone(),
            None if full_size => vec![Percent::ZERO],
            None => vec![Percent::share(1, 10), Percent::share(1, 2)],
        };
        let step = |weight: Percent| Step {
            weight: Some(weight),
            pause: self.pause.unwrap_or_default(),
            ..Step::default()
        };
        weights.into_iter().map(step).collect()
    }

    /// A new Rollout that removes itself after one release, and warnings about its routes.
    pub async fn one_off(
        &self,
        cluster: &Cluster,
        target: &Target,
        workload: &Object,
    ) -> Result<(Record, Vec<String>), Failure> {
        let mut spec = Spec::new(target.workload(), self.steps(&target.workload()));
        spec.style = self.style;
        spec.history_limit = self.history_limit;
        spec.checks = self.checks();

        let found = discover::traffic(
            cluster,
            workload,
            self.service.as_deref(),
            &self.routes,
            spec.style(),
        )
        .await?;
        spec.traffic = found.traffic;
        if let (Some(Traffic { settle, .. }), Some(wanted)) = (&mut spec.traffic, self.settle) {
            *settle = wanted;
        }
        if let Some(mistake) = spec.mistakes().first() {
            return Err(Failure::usage(mistake.to_string()));
        }
        Ok((one_off(cluster, spec).await?, found.warnings))
    }
}

/// A Rollout that is named after its workload, and not stored yet.
pub async fn one_off(cluster: &Cluster, spec: Spec) -> Result<Record, Failure> {
    let name = spec.workload_ref.name.clone();
    check_name(&name, 63).map_err(|why| {
        Failure::usage(format!("cannot name a Rollout after the workload: {why}"))
            .hint("Use `apply -f`.")
    })?;
    let mut record = Record::new(&cluster.namespace, &name, spec);
    record.status.one_off = true;
    Ok(cluster.with_default_backend(record).await?)
}

/// Lines that tell the user what was found and chosen for them.
pub fn describe(record: &Record) -> Vec<String> {
    let lines = [
        describe_style(record),
        Some(describe_traffic(record)),
        record.traffic().and_then(describe_other_services),
    ];
    lines.into_iter().flatten().collect()
}

/// A line about what the style does to the pods. Canary, the default, needs none.
fn describe_style(record: &Record) -> Option<String> {
    let workload = record.workload();
    Some(match record.style() {
        Style::Canary => return None,
        Style::InPlace => format!("Replacing the pods of {workload} in batches."),
        Style::BlueGreen => format!("Starting a full set of new pods beside those of {workload}."),
        Style::Primary => {
            format!("Serving from {workload}-primary, a copy, with {workload} as the canary.")
        }
    })
}

/// A line about how traffic will move.
fn describe_traffic(record: &Record) -> String {
    match record.traffic().filter(|it| it.has_router()) {
        Some(traffic) => {
            let routes: Vec<String> = routers::listed(traffic)
                .iter()
                .map(|(kind, name)| kind.title(name))
                .collect();
            format!(
                "Shifting the traffic of service/{} on {}.",
                traffic.service,
                routes.join(", ")
            )
        }
        None if record.network().is_some() => {
            "No route leads to the workload, so its Service will be switched at the end.".to_owned()
        }
        None => "No route leads to the workload, so traffic will follow pod counts.".to_owned(),
    }
}

fn describe_other_services(traffic: &Traffic) -> Option<String> {
    let names = traffic.other_services.iter();
    let titles: Vec<String> = names.map(|name| Kind::SERVICE.title(name)).collect();
    let list = titles.join(", ");
    (!list.is_empty()).then(|| format!("Keeping {list} on the stable pods until the end."))
}

/// [`Style`] as a flag, which keeps the argument parser out of the lower layers.
#[derive(Clone, Copy, clap::ValueEnum)]
#[value(rename_all = "verbatim")]
enum StyleFlag {
    /// New pods run beside a full set of old ones until all traffic has moved
    Canary,
    /// Pods are replaced in batches, without doubling them
    InPlace,
    /// A full set of new pods gets no traffic, until one switch gives it all
    BlueGreen,
    /// A copy of the workload serves, and the workload itself is the canary. Config is released too
    Primary,
}

impl From<StyleFlag> for Style {
    fn from(flag: StyleFlag) -> Self {
        match flag {
            StyleFlag::Canary => Self::Canary,
            StyleFlag::InPlace => Self::InPlace,
            StyleFlag::BlueGreen => Self::BlueGreen,
            StyleFlag::Primary => Self::Primary,
        }
    }
}

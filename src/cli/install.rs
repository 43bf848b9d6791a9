//! `install`: prints manifests. It never applies them.

use super::{connection::Connection, failure::Failure, output};
use crate::{
    api::check_name,
    cluster::hold_policy,
    install::{self, Placement},
    preflight::rights::{self, Extra},
};

/// Where the controller runs with `-A` and no `-n`.
const OWN_NAMESPACE: &str = "rollouts-system";

/// Print the CRD and what the controller needs, or the Role for a person
#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("deployment").args(["controller", "image"]).multiple(true)))]
#[command(group(clap::ArgGroup::new("policies").multiple(true)))]
#[command(after_help = "\
Examples:
  kubectl rollouts install -n shop --controller | kubectl apply -f -
  kubectl rollouts install -A --guard --image example.com/kubectl-rollouts:v0.2.0 --with secrets \\
      --allow-url http://prometheus.monitoring.svc:9090
  kubectl rollouts install -A --hold-on-change --policy-only | kubectl apply -f -
  kubectl rollouts install --role-only -n shop | kubectl apply -f -
  kubectl create rolebinding sam-rollouts -n shop --role rollouts --user sam

It only prints, and needs no cluster. The plugin works without any of this.")]
pub struct Install {
    /// Let the controller drive all namespaces; it then lives in -n, or else in rollouts-system
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Add a Deployment of the controller, with the image that was published with this binary
    #[arg(long)]
    controller: bool,
    /// Add a Deployment of the controller with this image
    #[arg(long, value_name = "IMAGE")]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    image: Option<String>,
    /// The most releases that each of its replicas has in flight
    #[arg(long, value_name = "N", requires = "deployment")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    workers: Option<u16>,
    /// Add an admission policy that refuses to lift a hold, or to drop the marker of a release
    #[arg(long, group = "policies")]
    guard: bool,
    /// Add the admission policy behind `hold: OnChange`, in this version of its API or else in the
    /// one that the cluster serves
    #[arg(long, value_name = "VERSION", num_args = 0..=1, require_equals = true, group = "policies")]
    #[arg(value_parser = ["v1", "v1beta1", "v1alpha1"])]
    hold_on_change: Option<Option<String>>,
    /// Print only the policies of --hold-on-change and --guard
    #[arg(long, requires = "policies", conflicts_with_all = ["deployment", "with", "crd_only"])]
    policy_only: bool,
    /// Rights to add
    #[arg(long, value_name = "EXTRAS", value_delimiter = ',')]
    with: Vec<Extra>,
    /// Print only the CRD and its view and edit roles
    #[arg(long, conflicts_with_all = ["controller", "image", "with"])]
    crd_only: bool,
    /// Print only the Role that a person needs for a whole release
    #[arg(long, conflicts_with_all = ["all_namespaces", "controller", "image", "policies", "crd_only"])]
    role_only: bool,
}

/// With no cluster to ask, the newest.
async fn served_policy_version(connection: &Connection) -> Result<&'static str, Failure> {
    let served = match connection.open().await {
        Ok(cluster) => hold_policy::served_version(&cluster).await.ok(),
        Err(_) => None,
    };
    let Some(served) = served else {
        output::say(
            "warning: no cluster answers, so the policy is for Kubernetes 1.36 and later; \
             --hold-on-change=v1beta1 is for 1.34 and 1.35",
        );
        return Ok(hold_policy::VERSIONS[0]);
    };
    served.ok_or_else(|| {
        Failure::error("this cluster does not serve MutatingAdmissionPolicy")
            .hint(hold_policy::HOW_TO_ENABLE)
            .hint("--hold-on-change=v1 prints the policy for another cluster.")
    })
}

impl Install {
    /// The image of the Deployment, if one is asked for. A default image alone adds none: scripts
    /// apply what a plain `install` prints, and must not start a controller by it.
    fn image<'a>(&'a self, default: Option<&'a str>) -> Result<Option<&'a str>, Failure> {
        if self.image.is_some() || !self.controller {
            return Ok(self.image.as_deref());
        }
        if default.is_none() {
            return Err(Failure::usage(
                "this binary is not from a release, so no image was published for it",
            )
            .hint(
                "In a checkout, `packaging/image` builds one. Push it, and name it with --image.",
            ));
        }
        Ok(default)
    }

    pub async fn run(self, connection: &Connection) -> Result<(), Failure> {
        let named = connection.namespace.as_deref().filter(|it| !it.is_empty());
        let namespace = match (named, self.all_namespaces) {
            (Some(name), _) => name.to_owned(),
            (None, true) => OWN_NAMESPACE.to_owned(),
            (None, false) => connection.default_namespace(),
        };
        check_name(&namespace, 63)
            .map_err(|why| Failure::usage(format!("invalid namespace: {why}")))?;
        if self.with.contains(&Extra::Nodes) && !self.all_namespaces {
            let why = if self.role_only {
                "has no place in a Role"
            } else {
                "needs -A"
            };
            return Err(Failure::usage(format!(
                "Nodes are in no namespace, so `--with nodes` {why}"
            )));
        }
        let checks_namespace = connection.outbound.checks_namespace.as_deref();
        if self.role_only {
            let mut roles = vec![rights::role("rollouts", named, &rights::all(&self.with))];
            if checks_namespace.is_some() {
                let read = [rights::to_read_shared_checks()];
                roles.push(rights::role("rollouts-checks", checks_namespace, &read));
            }
            return output::print(&roles.join("---\n"));
        }
        let place = Placement {
            namespace: &namespace,
            all_namespaces: self.all_namespaces,
        };
        let mut objects = vec![install::crd::definition()];
        objects.extend(install::aggregated_roles());
        if !self.crd_only {
            objects.extend(
                (self.all_namespaces && named.is_none()).then(|| install::namespace(&namespace)),
            );
            objects.extend(install::rbac(&place, &self.with));
            if let Some(other) = checks_namespace.filter(|it| *it != namespace)
                && !self.all_namespaces
            {
                objects.extend(install::rbac_for_shared_checks(&place, other));
            }
        }
        let flags: Vec<String> = self
            .workers
            .map(|it| format!("--workers={it}"))
            .into_iter()
            .chain(connection.outbound.to_args())
            .collect();
        objects.extend(
            self.image(install::default_image())?
                .map(|image| install::deployment(&place, image, &flags)),
        );
        if self.policy_only {
            objects.clear();
        }
        if self.guard {
            objects.extend(install::guard(&place));
        }
        if let Some(version) = &self.hold_on_change {
            let api_version = match version {
                Some(version) => format!("admissionregistration.k8s.io/{version}"),
                None => served_policy_version(connection).await?.to_owned(),
            };
            objects.extend(install::hold_on_change(&place, &api_version));
        }
        let documents = objects
            .iter()
            .map(|it| Ok(format!("{}\n", output::yaml(it)?.trim_end())));
        output::print(
            &documents
                .collect::<Result<Vec<_>, Failure>>()?
                .join("---\n"),
        )
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        install: Install,
    }

    #[test]
    fn the_default_image_is_used_only_when_a_controller_is_asked_for() {
        let published = Some("example.com/published:v1");
        for (line, expected) in [
            ("install", None),
            ("install -A --guard", None),
            ("install --controller", published),
            ("install --controller --workers 5", published),
            ("install --image own:v2", Some("own:v2")),
            ("install --controller --image own:v2", Some("own:v2")),
        ] {
            let install = Line::try_parse_from(line.split(' ')).unwrap().install;
            assert_eq!(install.image(published), Ok(expected), "{line}");
        }
    }
}

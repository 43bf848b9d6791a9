//! `doctor`: prints what [`crate::doctor`] finds, and with `--fix` carries out its repairs.

use serde_json::json;

use super::{
    connection::Connection,
    failure::{Exit, Failure},
    follow::{self, Follower},
    output::{self, row, say},
    target,
    verdict::Aim,
};
use crate::{
    api::{Record, Span},
    cluster::{Api, Fault, store},
    doctor::{self, Finding, Problem, Report, Settings},
    driver::Driver,
    text::Place,
    text::counted,
};

/// `--fix` examines and repairs in rounds: one repair can uncover another, and a write can
/// conflict.
const MAX_ROUNDS: usize = 6;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Json,
}

/// Find what a lost Rollout left behind, and releases that nobody drives
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kubectl rollouts doctor -A
  kubectl rollouts doctor --fix                Traffic goes back to stable, then the leftovers go
  kubectl rollouts doctor --fix --settle 30s   Behind a gateway that is slow to follow a route

Without --fix it writes nothing. With it, a change that is still held does not ship: the \
workload gets its stable template back. Rollouts that have a record are only reported, but for \
those at rest in a ConfigMap: where the CRD is installed, they become Rollout resources.

Exit codes: 0 clean, 6 something was found or is left, 1 something could not be read, \
4 timed out.")]
pub struct Doctor {
    /// Take the leftovers down, in an order that fails no request
    #[arg(long)]
    fix: bool,
    /// Look in every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Print the findings for a script
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
    /// How long the network takes to catch up with a write
    #[arg(long, value_name = "DURATION", default_value = "20s", requires = "fix")]
    settle: Span,
    /// Give up on a Rollout after this long, with exit code 4
    #[arg(long, value_name = "DURATION", requires = "fix")]
    timeout: Option<Span>,
}

impl Doctor {
    pub async fn run(self, connection: &Connection) -> Result<(), Failure> {
        let cluster = connection.open().await?;
        let user = if self.fix {
            cluster.user().await
        } else {
            String::new()
        };
        let driver = Driver::new(cluster.clone(), &user);
        let namespace = if self.all_namespaces {
            output::forget_namespace();
            ""
        } else {
            &cluster.namespace
        };
        let settings = Settings {
            settle: self.settle,
            act: driver.act(None),
        };

        let mut report = doctor::examine(&cluster, namespace, &settings).await?;
        let mut fixed = report.findings.clone();
        let mut failures = Vec::new();
        let mut torn_down = false;
        let rounds = if self.fix { MAX_ROUNDS } else { 0 };
        for _ in 0..rounds {
            if !report.teardowns.is_empty() && failures.is_empty() {
                for record in report.teardowns {
                    failures.extend(self.tear_down(&driver, record).await?);
                }
                torn_down = true;
            } else if !report.migrations.is_empty() {
                move_over(&driver, &report).await?;
            } else if report.cleanups.is_empty() {
                break;
            } else {
                // A teardown has just removed the marker label from a Service's selector. If the
                // endpoints controller saw the pods lose it first, the Service would be empty.
                let has_markers = report
                    .findings
                    .iter()
                    .any(|it| it.problem == Problem::Marker);
                if std::mem::take(&mut torn_down) && has_markers {
                    say(&format!(
                        "Giving the network {} to settle before taking the markers off.",
                        self.settle
                    ));
                    tokio::time::sleep(self.settle.0).await;
                }
                sweep(&driver, &report).await?;
            }
            report = doctor::examine(&cluster, namespace, &settings).await?;
        }
        fixed.retain(|old| old.fixable && !report.findings.iter().any(|new| is_same(old, new)));
        self.print(&report, &fixed)?;
        failures
            .into_iter()
            .next()
            .map_or_else(|| exit_status(report), Err)
    }

    /// Drives a rebuilt record until it is gone. If it gets stuck, that failure is returned as
    /// `Ok`, so that the other Rollouts are still repaired.
    async fn tear_down(
        &self,
        driver: &Driver,
        mut record: Record,
    ) -> Result<Option<Failure>, Failure> {
        let has_generated_name = doctor::has_generated_name(&record);
        let what = if has_generated_name {
            "marks that name no Rollout".to_owned()
        } else {
            format!("what is left of Rollout {:?}", record.name)
        };
        say(&format!(
            "Taking down {what} in namespace {:?}.",
            record.namespace
        ));
        if record.uid.is_empty() {
            record = match store::save(&driver.cluster, None, &record).await {
                Ok(saved) => saved,
                Err(error) => return Ok(Some(error.into())),
            };
        }
        let session = target::session_for(driver, record);
        let work = async |follower: &mut Follower| {
            // The events of a made-up record would tell of a hold and a release that never were.
            if has_generated_name {
                follower.mute_events();
            }
            follower.until(&Aim::Gone).await
        };
        match follow::run(session, self.timeout, work).await {
            Err(failure) if matches!(failure.exit, Exit::TimedOut | Exit::NeedsPerson) => {
                Ok(Some(failure))
            }
            outcome => outcome.map(|()| None),
        }
    }

    fn print(&self, report: &Report, fixed: &[Finding]) -> Result<(), Failure> {
        if self.output.is_some() {
            let unreadable: Vec<String> =
                report.unreadable.iter().map(ToString::to_string).collect();
            let all = json!({"items": report.findings, "fixed": fixed, "unreadable": unreadable});
            return output::print(&output::json(&all)?);
        }
        let line = |it: &Finding, fix: &str| {
            let problem = format!("{:?}", it.problem);
            let rollout = it.rollout.as_deref().unwrap_or("-");
            let own = Place {
                namespace: Some(it.namespace.clone()),
                ..Place::default()
            };
            let message = output::aimed(&own.aim(&it.message));
            row![it.namespace, it.object, problem, rollout, fix, message]
        };
        let mut rows = vec![row![
            "NAMESPACE",
            "OBJECT",
            "PROBLEM",
            "ROLLOUT",
            "FIX",
            "MESSAGE"
        ]];
        rows.extend(fixed.iter().map(|it| line(it, "done")));
        rows.extend(
            report
                .findings
                .iter()
                .map(|it| line(it, if it.fixable { "--fix" } else { "by hand" })),
        );
        if !self.all_namespaces {
            rows.iter_mut().for_each(|row| drop(row.remove(0)));
        }
        if rows.len() > 1 {
            output::print(&output::table(&rows))
        } else {
            Ok(())
        }
    }
}

fn is_same(a: &Finding, b: &Finding) -> bool {
    (&a.namespace, &a.object, a.problem) == (&b.namespace, &b.object, b.problem)
}

async fn move_over(driver: &Driver, report: &Report) -> Result<(), Failure> {
    for stored in &report.migrations {
        match store::move_over(&driver.cluster, stored).await {
            Err(store::StoreError::Api(error))
                if matches!(error.fault, Fault::Conflict | Fault::Exists) => {}
            moved => moved?,
        }
    }
    Ok(())
}

async fn sweep(driver: &Driver, report: &Report) -> Result<(), Failure> {
    for (namespace, write) in &report.cleanups {
        match driver.cluster.write(namespace, write).await {
            Err(error) if !matches!(error.fault, Fault::Conflict | Fault::NotFound) => {
                return Err(error.into());
            }
            _ => {}
        }
    }
    Ok(())
}

fn exit_status(report: Report) -> Result<(), Failure> {
    if let Some(error) = report.unreadable.into_iter().next() {
        return Err(Failure::from(error).hint("What could not be read may have leftovers too."));
    }
    let failure = match report.findings.len() {
        0 => {
            say("Nothing is left behind on your workloads, Services and routes.");
            return Ok(());
        }
        count => Failure::new(
            Exit::NeedsPerson,
            format!("found {}", counted(count, "problem")),
        ),
    };
    Err(
        match report.findings.iter().filter(|it| it.fixable).count() {
            0 => failure,
            count => failure.hint(format!("The same command with --fix mends {count}.")),
        },
    )
}

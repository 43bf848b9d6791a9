//! `convert`: translates the manifests of other rollout tools, with no cluster.

use super::{
    failure::Failure,
    output::{self, say},
};
use crate::{
    api::clip,
    manifest::{Converted, Files},
};

/// Translate Kruise Rollouts, Flagger Canaries and Argo Rollouts, offline
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kubectl rollouts convert -f canary.yaml -f metrics.yaml -f deployment.yaml
  kubectl rollouts convert --lossy -R -f deploy/

Include the templates, the workload, its Services and its routes. The output begins with the \
order of the cut-over. What cannot be carried over is listed, and exits 2.")]
pub struct Convert {
    #[command(flatten)]
    files: Files,
    /// Put manual gates and a comment in place of what cannot be carried over
    #[arg(long)]
    lossy: bool,
    /// Print only these objects, named as in the cut-over's commands
    #[arg(long, value_name = "[NAMESPACE/]KIND/NAME", value_delimiter = ',')]
    only: Vec<String>,
}

impl Convert {
    pub fn run(self) -> Result<(), Failure> {
        if self.files.is_empty() {
            return Err(Failure::usage("name a file with -f")
                .hint("kubectl rollouts convert -f canary.yaml"));
        }
        let converted = self.files.convert()?;
        if !self.lossy
            && let Some(losses) = converted.losses()
        {
            let failure = Failure::usage("not everything can be carried over");
            let failure = losses.to_string().lines().fold(failure, Failure::hint);
            return Err(
                failure.hint("With --lossy, manual gates and a comment take the place of these.")
            );
        }
        if !self.only.is_empty() {
            return output::print(&converted.render_only(&self.only).map_err(Failure::usage)?);
        }
        print_notes(&converted);
        let lossy = if self.lossy { " --lossy" } else { "" };
        output::print(&converted.render(&format!(
            "kubectl rollouts convert{lossy} {}",
            self.files.flags()
        )))
    }
}

/// Prints the notes on stderr. The output usually goes to a file, where a comment is easy to miss.
fn print_notes(converted: &Converted) {
    if !converted.unused.is_empty() {
        say(&format!(
            "Passing over what needs no change, or is not used: {}",
            clip(&converted.unused.join(", "))
        ));
    }
    converted
        .notes()
        .for_each(|note| say(&format!("note: {note}")));
    if let Some(losses) = converted.losses() {
        say("warning: manual gates stand in for what is not carried over");
        losses
            .to_string()
            .lines()
            .for_each(|line| say(&format!("  {line}")));
    }
}

//! Verbs that people bring from other tools. Each does what they meant, or says what does.

use super::{
    connection::Connection,
    failure::Failure,
    names::Name,
    output::{self, Format},
    show,
    target::Target,
};

/// `list`, or with a name `status`
#[derive(clap::Args)]
pub struct Get {
    /// A name, with or without the word `rollout` before it
    #[arg(value_name = "NAME", num_args = 0..=2)]
    words: Vec<Name>,
    /// List them in all namespaces
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// List only those whose labels match
    #[arg(short = 'l', long, value_name = "SELECTOR")]
    selector: Option<String>,
    /// The output format
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
    #[arg(short, long, hide = true)]
    watch: bool,
}

/// Says which command was meant
#[derive(clap::Args)]
pub struct Unclear {
    /// The Rollout
    #[arg(value_name = "NAME", num_args = 0..=2)]
    words: Vec<Name>,
}

/// The name among `rollout web`, `rollouts` or `web`.
fn name_in(words: &[Name]) -> Result<Option<&Name>, Failure> {
    let is_kind = |word: &Name| match word {
        Name::One(Target::Rollout(word)) => ["rollout", "rollouts", "ro"].contains(&&**word),
        _ => false,
    };
    match words {
        [] => Ok(None),
        [kind] if is_kind(kind) => Ok(None),
        [kind, name] if is_kind(kind) => Ok(Some(name)),
        [name] => Ok(Some(name)),
        _ => Err(Failure::usage("give one name, such as web or deploy/web")),
    }
}

impl Get {
    pub async fn run(self, connection: &Connection) -> Result<(), Failure> {
        let name = name_in(&self.words)?;
        if self.watch {
            output::aim_hints_at(connection.place());
            let name = name.map(|it| format!(" {it}")).unwrap_or_default();
            let hint = format!("`kubectl rollouts watch{name}` opens the dashboard.");
            return Err(Failure::usage("`get` does not watch").hint(hint));
        }
        let Some(name) = name else {
            let list = show::List::new(self.all_namespaces, self.selector, self.output);
            return list.run(connection).await;
        };
        if self.all_namespaces || self.selector.is_some() {
            return Err(Failure::usage("a NAME goes with neither -A nor -l"));
        }
        show::Status::new(name.clone(), self.output)
            .run(connection)
            .await
    }
}

impl Unclear {
    /// Either meaning would be a bad surprise to someone who had the other in mind.
    pub fn stop(self, connection: &Connection) -> Result<(), Failure> {
        let choices = [
            ("pause", "keeps the release where it is"),
            ("rollback", "gives all traffic back to the old version"),
        ];
        self.refuse("stop", &choices, connection)
    }

    /// `kubectl rollout resume`, one letter away, lifts the hold.
    pub fn resume(self, connection: &Connection) -> Result<(), Failure> {
        let choices = [("continue", "ends a pause"), ("promote", "passes a gate")];
        self.refuse("resume", &choices, connection)
    }

    fn refuse(
        self,
        verb: &str,
        choices: &[(&str, &str)],
        connection: &Connection,
    ) -> Result<(), Failure> {
        output::aim_hints_at(connection.place());
        let name = name_in(&self.words)?.map_or("--all".to_owned(), ToString::to_string);
        let hint =
            |(verb, effect): &(&str, &str)| format!("`kubectl rollouts {verb} {name}` {effect}.");
        let failure = Failure::usage(format!(
            "there is no command `{verb}`, and nothing was changed"
        ));
        Err(choices.iter().map(hint).fold(failure, Failure::hint))
    }
}

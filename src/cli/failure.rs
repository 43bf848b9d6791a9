//! How a command fails: an exit code, what happened, and what to do next.

use crate::{
    cluster::{ApiError, Fault, store::StoreError},
    driver::protocol::AskError,
    engine::requests::Refusal,
    manifest,
    text::Place,
};

/// The exit codes. Scripts rely on these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Error = 1,
    Usage = 2,
    RolledBack = 3,
    TimedOut = 4,
    Superseded = 5,
    NeedsPerson = 6,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub exit: Exit,
    pub message: String,
    /// Lines to print below the message.
    pub hints: Vec<String>,
    /// The number of the release whose failure this reports.
    pub release: Option<u64>,
    /// A signal has cut the command short.
    pub is_interruption: bool,
}

impl Failure {
    pub fn new(exit: Exit, message: impl Into<String>) -> Self {
        Self {
            exit,
            message: message.into(),
            hints: Vec::new(),
            release: None,
            is_interruption: false,
        }
    }

    pub fn error(message: impl Into<String>) -> Self {
        Self::new(Exit::Error, message)
    }

    pub fn usage(message: impl Into<String>) -> Self {
        Self::new(Exit::Usage, message)
    }

    pub fn interruption(message: &str) -> Self {
        Self {
            is_interruption: true,
            ..Self::error(message)
        }
    }

    /// The same, with commands in it that can be pasted.
    pub fn aimed_at(mut self, place: &Place) -> Self {
        for text in self.hints.iter_mut().chain([&mut self.message]) {
            *text = place.aim(text);
        }
        self
    }

    /// Of a command that would have taken a release forward. `why` describes the freeze.
    pub fn frozen(why: &str) -> Self {
        Self::new(Exit::NeedsPerson, format!("nothing was changed: {why}"))
            .hint("To go on all the same, add --ignore-freeze --reason 'WHY'.")
    }

    pub fn hint(mut self, hint: impl Into<String>) -> Self {
        self.hints.push(hint.into());
        self
    }

    /// Adds what else went wrong. The exit code stays that of the first failure.
    pub fn also(mut self, other: Self) -> Self {
        self.hints.push(format!("Also: {}", other.message));
        self.hints.extend(other.hints);
        self
    }

    pub fn reporting(self, release: u64) -> Self {
        Self {
            release: Some(release),
            ..self
        }
    }
}

/// One failure that lists them all, each after its title. Its exit code is theirs if they agree.
pub fn of_all(message: String, failures: Vec<(String, Failure)>) -> Result<(), Failure> {
    let Some(first) = failures.first().map(|(_, failure)| failure.exit) else {
        return Ok(());
    };
    let is_unanimous = failures.iter().all(|(_, failure)| failure.exit == first);
    let mut sum = Failure::new(if is_unanimous { first } else { Exit::Error }, message);
    for (title, failure) in failures {
        sum.is_interruption |= failure.is_interruption;
        sum.hints.push(format!("{title}: {}", failure.message));
        let hints = failure.hints.iter().map(|hint| format!("  {hint}"));
        sum.hints.extend(hints);
    }
    Err(sum)
}

/// One outcome for a lot. `verb` is what was to be done to each.
pub fn sum_up(
    verb: &str,
    outcomes: impl IntoIterator<Item = (String, Result<(), Failure>)>,
) -> Result<(), Failure> {
    let failures: Vec<(String, Failure)> = outcomes
        .into_iter()
        .filter_map(|(title, outcome)| Some((title, outcome.err()?)))
        .collect();
    let titles: Vec<&str> = failures.iter().map(|(title, _)| title.as_str()).collect();
    let titles = crate::api::clip(&titles.join(", "));
    of_all(format!("could not {verb} {titles}"), failures)
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        let failure = Self::error(error.to_string());
        match error.fault {
            Fault::Forbidden => {
                failure.hint("`kubectl rollouts install --role-only` prints the Role to ask for.")
            }
            _ => failure,
        }
    }
}

impl From<StoreError> for Failure {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Api(error) => error.into(),
            StoreError::Damaged(ref name, ..) => Self::error(error.to_string()).hint(format!(
                "`kubectl rollouts rollback {name}` works out a new status, and rolls back."
            )),
            other => Self::error(other.to_string()),
        }
    }
}

impl From<AskError> for Failure {
    fn from(error: AskError) -> Self {
        match error {
            AskError::Store(error) => error.into(),
            AskError::Refused(Refusal::Stopped(_)) => {
                Self::new(Exit::NeedsPerson, error.to_string())
            }
            other => Self::error(other.to_string()),
        }
    }
}

impl From<manifest::Invalid> for Failure {
    fn from(invalid: manifest::Invalid) -> Self {
        let text = invalid.to_string();
        let mut lines = text.lines().map(str::to_owned);
        Self {
            exit: Exit::Usage,
            message: lines.next().unwrap_or_default(),
            hints: lines.collect(),
            release: None,
            is_interruption: false,
        }
    }
}

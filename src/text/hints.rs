//! Commands that a message tells the reader to run.
//!
//! A message is stored in the cluster and read on any machine, so it names no context. Whoever shows
//! it adds what the command needs to be pasted there.

use super::shell_word;

const PROGRAM: &str = "kubectl rollouts ";
/// These need no cluster.
const OFFLINE: [&str; 4] = ["completion", "convert", "lint", "version"];

/// Where a command has to be aimed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Place {
    pub namespace: Option<String>,
    pub context: Option<String>,
    /// Only if it was given by a flag. The variable is still set when a command is pasted.
    pub kubeconfig: Option<String>,
}

impl Place {
    /// `text`, with the flags for this place in each command that lacks them.
    pub fn aim(&self, text: &str) -> String {
        rewrite_commands(text, |arguments, is_quoted| {
            let quote = if is_quoted { "`" } else { "" };
            format!("{quote}{PROGRAM}{}{quote}", self.with_flags(arguments))
        })
    }

    fn with_flags(&self, arguments: &str) -> String {
        let verb = arguments.split(' ').next().unwrap_or_default();
        if OFFLINE.contains(&verb) {
            return arguments.to_owned();
        }
        let end = [" | ", " -- "].map(|it| arguments.find(it).unwrap_or(arguments.len()));
        let (own, rest) = arguments.split_at(end[0].min(end[1]));
        // Of `install`, only the Role is for the user's namespace.
        let is_namespaced = verb != "install" || own.contains("--role-only");
        let namespace = self.namespace.as_ref().filter(|_| is_namespaced);
        let namespace = missing_flag(own, &["-n", "--namespace", "-A"], namespace);
        let cluster = missing_flag(own, &["--context"], self.context.as_ref())
            + &missing_flag(own, &["--kubeconfig"], self.kubeconfig.as_ref());
        let is_piped = rest.starts_with(" | kubectl ");
        let of_pipe = if is_piped { &cluster } else { "" };
        format!("{own}{namespace}{cluster}{rest}{of_pipe}")
    }
}

/// ` -n shop`, unless one of the flag's `names` is among the arguments.
fn missing_flag(arguments: &str, names: &[&str], value: Option<&String>) -> String {
    let mut words = arguments.split([' ', '=', '\'']);
    match (names.first(), value) {
        (Some(name), Some(value)) if !words.any(|word| names.contains(&word)) => {
            format!(" {name} {}", shell_word(value))
        }
        _ => String::new(),
    }
}

/// Replaces each command with what `rewrite` makes of its arguments, and of whether it stood in
/// backquotes. One that does not is a command only at the start of the text, or after a colon or an
/// indent, and it goes on to the end.
pub fn rewrite_commands(text: &str, rewrite: impl Fn(&str, bool) -> String) -> String {
    let (mut done, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once(PROGRAM) {
        if let Some((before, (arguments, after))) =
            before.strip_suffix('`').zip(after.split_once('`'))
        {
            done += before;
            done += &rewrite(arguments, true);
            rest = after;
        } else if text.starts_with(PROGRAM) || before.ends_with(": ") || before.ends_with("  ") {
            return done + before + &rewrite(after, false);
        } else {
            done += before;
            done += PROGRAM;
            rest = after;
        }
    }
    done + rest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_gets_the_flags_that_it_lacks_and_only_once() {
        let place = Place {
            namespace: Some("shop".to_owned()),
            context: Some("eu's".to_owned()),
            kubeconfig: None,
        };
        for (text, expected) in [
            (
                "`kubectl rollouts wait web` or `kubectl rollouts doctor -A` helps",
                "`kubectl rollouts wait web -n shop CTX` or `kubectl rollouts doctor -A CTX` helps",
            ),
            (
                "Go on:  kubectl rollouts promote web -n other",
                "Go on:  kubectl rollouts promote web -n other CTX",
            ),
            (
                "kubectl rollouts start web -- helm -n x upgrade",
                "kubectl rollouts start web -n shop CTX -- helm -n x upgrade",
            ),
            (
                "`kubectl rollouts install --crd-only | kubectl apply -f -`",
                "`kubectl rollouts install --crd-only CTX | kubectl apply -f - CTX`",
            ),
            (
                "`kubectl rollouts lint -f x`",
                "`kubectl rollouts lint -f x`",
            ),
            ("with kubectl rollouts it is", "with kubectl rollouts it is"),
        ] {
            let aimed = place.aim(text);
            assert_eq!(aimed, expected.replace("CTX", r"--context 'eu'\''s'"));
            assert_eq!(place.aim(&aimed), aimed);
        }
    }
}

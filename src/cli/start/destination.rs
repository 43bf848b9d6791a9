//! Makes the user's commands work on the cluster and in the namespace where we hold the workloads.
//! Anywhere else, what they change would ship with no steps.

use std::{ffi::OsString, io::Write, path::Path, process::Command};

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::{
    cli::{connection::Connection, failure::Failure, output::say},
    cluster::Cluster,
};

/// The environment that passes our connection flags on.
#[derive(Default)]
pub struct Destination {
    variables: Vec<(&'static str, OsString)>,
    /// The first file of `KUBECONFIG`, which is removed when this is dropped.
    _context_file: Option<NamedTempFile>,
}

impl Destination {
    pub fn new(connection: &Connection, cluster: &Cluster) -> Result<Self, Failure> {
        for flag in connection.overrides() {
            if flag == "--server" {
                let message = "--server cannot be passed on to the command";
                let hint = "Put the server in a kubeconfig, and name that with --kubeconfig.";
                return Err(Failure::usage(message).hint(hint));
            }
            say(&format!("warning: {flag} is not passed on to the command"));
        }
        let mut variables = Vec::new();
        if connection.namespace.is_some() {
            variables.push(("HELM_NAMESPACE", OsString::from(&*cluster.namespace)));
            // In a pod with no kubeconfig, kubectl goes by this.
            if cluster.is_inside {
                variables.push(("POD_NAMESPACE", OsString::from(&*cluster.namespace)));
            }
        }
        if let Some(context) = &connection.context {
            variables.push(("HELM_KUBECONTEXT", context.into()));
        }
        let cannot = |why: String| {
            Failure::error(format!("cannot make a kubeconfig for the command: {why}"))
        };
        let context = chosen_context(connection, &cluster.namespace)?;
        let file = context.as_ref().map(temporary_file).transpose();
        let file = file.map_err(|error| cannot(error.to_string()))?;
        if file.is_some() || connection.kubeconfig.is_some() {
            // The command may change its folder.
            let paths = connection.kubeconfig_paths().into_iter();
            let paths = paths.filter_map(|path| std::path::absolute(path).ok());
            let first = file.iter().map(|file| file.path().to_owned());
            let list = std::env::join_paths(first.chain(paths));
            let list = list.map_err(|error| cannot(error.to_string()))?;
            variables.push(("KUBECONFIG", list));
        }
        Ok(Self {
            variables,
            _context_file: file,
        })
    }

    pub fn aim(&self, mut command: Command) -> Command {
        command.envs(self.variables.iter().cloned());
        command
    }
}

/// A kubeconfig with only the context that the flags ask for, if they ask for one. In a list of files
/// the first wins, and the others supply the cluster and the user, so no credential is copied.
fn chosen_context(connection: &Connection, namespace: &str) -> Result<Option<Value>, Failure> {
    let flags = [
        &connection.namespace,
        &connection.context,
        &connection.cluster,
        &connection.user,
    ];
    if flags.iter().all(|flag| flag.is_none()) {
        return Ok(None);
    }
    let Some(file) = connection.load()? else {
        return Ok(None);
    };
    let name = connection.context.clone().or(file.current_context);
    let name = name.unwrap_or_else(|| "rollouts".to_owned());
    let named = file.contexts.into_iter().find(|it| it.name == name);
    let stored = named.and_then(|it| it.context).unwrap_or_default();
    let context = json!({
        "cluster": connection.cluster.clone().unwrap_or(stored.cluster),
        "user": connection.user.clone().or(stored.user).unwrap_or_default(),
        "namespace": namespace,
    });
    Ok(Some(json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": name,
        "contexts": [{"name": name, "context": context}],
    })))
}

fn temporary_file(content: &Value) -> std::io::Result<NamedTempFile> {
    let mut file = NamedTempFile::with_prefix("kubectl-rollouts-")?;
    file.write_all(content.to_string().as_bytes())?;
    Ok(file)
}

/// Fails if the command is Helm or kubectl, and is told to work somewhere else than we do.
pub fn require_same(
    words: &[OsString],
    connection: &Connection,
    cluster: &Cluster,
) -> Result<(), Failure> {
    let words: Vec<_> = words.iter().map(|word| word.to_string_lossy()).collect();
    let words: Vec<&str> = words.iter().map(|word| &**word).collect();
    let program = words.first().and_then(|it| Path::new(it).file_stem());
    let Some(program @ ("helm" | "kubectl")) = program.and_then(|it| it.to_str()) else {
        return Ok(());
    };
    // Our own flag replaces Helm's variable.
    let inherited = |name: &str, flag: &Option<String>| {
        let is_used = program == "helm" && flag.is_none();
        std::env::var(name)
            .ok()
            .filter(|it| is_used && !it.is_empty())
    };
    let namespace = value_of(&words, &["-n", "--namespace"])
        .or_else(|| inherited("HELM_NAMESPACE", &connection.namespace));
    let context = value_of(&words, &["--context", "--kube-context"])
        .or_else(|| inherited("HELM_KUBECONTEXT", &connection.context));
    // With a kubeconfig of its own, the command misses whatever we pass on in `KUBECONFIG`.
    let kubectl_misses_a_flag = (connection.context.is_some() && context.is_none())
        || (connection.namespace.is_some() && namespace.is_none());
    let misses_a_flag = connection.cluster.is_some()
        || connection.user.is_some()
        || (program == "kubectl" && kubectl_misses_a_flag);
    let is_our_file = |path: &String| match &connection.kubeconfig_paths()[..] {
        [ours] if !misses_a_flag => {
            std::fs::canonicalize(ours).ok() == std::fs::canonicalize(path).ok()
        }
        _ => false,
    };
    let kubeconfig = value_of(&words, &["--kubeconfig"]);
    let differences = [
        (
            "namespace",
            namespace.filter(|it| **it != *cluster.namespace),
        ),
        ("context", context.filter(|it| **it != *cluster.context)),
        ("kubeconfig", kubeconfig.filter(|it| !is_our_file(it))),
    ];
    for (what, theirs) in differences {
        if let Some(theirs) = theirs {
            let message = format!(
                "{program} would use the {what} {theirs:?}, but the workloads would be held in \
                 namespace {:?} of context {:?}",
                cluster.namespace, cluster.context
            );
            let hint = format!("Give --{what} before the `--`. It is passed on to the command.");
            return Err(Failure::usage(message).hint(hint));
        }
    }
    Ok(())
}

/// The last value of a flag, written `--flag VALUE`, `--flag=VALUE` or `-fVALUE`.
fn value_of(words: &[&str], names: &[&str]) -> Option<String> {
    let mut words = words.iter().take_while(|word| **word != "--");
    let mut found = None;
    while let Some(word) = words.next() {
        for name in names {
            match word.strip_prefix(name) {
                Some("") => found = words.next().copied(),
                Some(rest) if rest.starts_with('=') => found = rest.strip_prefix('='),
                Some(rest) if !name.starts_with("--") => found = Some(rest),
                _ => {}
            }
        }
    }
    found.map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flag_is_found_however_it_is_written() {
        for (line, expected) in [
            ("helm upgrade web . -n shop", Some("shop")),
            ("helm -nshop upgrade", Some("shop")),
            ("helm -n=shop upgrade", Some("shop")),
            ("helm --namespace a --namespace=shop", Some("shop")),
            ("helm upgrade --no-hooks --namespaced", None),
            ("kubectl exec web -- head -n 3", None),
            ("helm -n", None),
        ] {
            let words: Vec<&str> = line.split(' ').collect();
            let found = value_of(&words, &["-n", "--namespace"]);
            assert_eq!(found.as_deref(), expected, "{line}");
        }
    }
}

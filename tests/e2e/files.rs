//! The commands that read files or describe the plugin: `lint`, `version` and `completion`.

use std::{
    env, fs,
    io::Write,
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
    process::{Command, Stdio},
    time::Duration,
};

use sandbox::{Fault, Namespace, run};
use serde_json::Value;
use tempfile::TempDir;

tests![
    lint_reads_folders_and_standard_input,
    lint_reads_what_helm_and_kustomize_print,
    lint_exits_2_with_the_mistakes_of_every_file,
    lint_refuses_what_it_cannot_read,
    lint_warns_of_a_workload_that_states_the_hold,
    the_published_schema_is_current,
    version_needs_no_cluster,
    kubectl_completes_commands_flags_and_values,
    kubectl_completes_names_from_the_cluster_on_the_line,
    completion_is_silent_when_the_cluster_is,
    bash_completes_through_its_script,
];

const BINARY: &str = env!("CARGO_BIN_EXE_kubectl-rollouts");
const DEPLOYMENT: &str =
    "apiVersion: apps/v1\nkind: Deployment\nmetadata: {name: web}\nspec:\n  replicas: 2\n";

fn rollout(name: &str) -> String {
    format!(
        "apiVersion: kubectl-rollouts.io/v1\nkind: Rollout\nmetadata:\n  name: {name}\nspec:\n  \
         workloadRef: {{kind: Deployment, name: {name}}}\n  steps:\n  - weight: 10%\n"
    )
}

fn folder(files: &[(&str, &str)]) -> TempDir {
    let dir = TempDir::new().unwrap();
    for (name, contents) in files {
        let path = dir.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }
    dir
}

/// The exit code, stdout and stderr of the plugin, where there is no kubeconfig.
fn offline(dir: &TempDir, line: &str, stdin: &[u8]) -> (i32, String, String) {
    let mut command = Command::new(BINARY);
    command
        .args(line.split(' '))
        .current_dir(dir)
        .env_clear()
        .env("HOME", dir.path());
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(stdin).unwrap();
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (
        output.status.code().unwrap(),
        text(output.stdout),
        text(output.stderr),
    )
}

fn lint_reads_folders_and_standard_input() {
    let dir = folder(&[
        ("d/b.yml", &rollout("b")),
        ("d/a.yaml", &rollout("a")),
        ("d/in/c.yaml", &rollout("c")),
        ("d/notes.txt", "{"),
    ]);
    symlink("..", dir.path().join("d/in/loop")).unwrap();
    let top = "d/a.yaml:1: rollout/a is valid\nd/b.yml:1: rollout/b is valid\n";
    assert_eq!(
        offline(&dir, "lint -f d", b""),
        (0, top.to_owned(), String::new())
    );

    let as_powershell_saves_it: Vec<_> = format!("\u{feff}# é\n{}", rollout("e"))
        .replace('\n', "\r\n")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let all = format!("{top}d/in/c.yaml:1: rollout/c is valid\n<stdin>:2: rollout/e is valid\n");
    assert_eq!(
        offline(&dir, "lint -R -f d -f -", &as_powershell_saves_it),
        (0, all, String::new())
    );
}

fn lint_reads_what_helm_and_kustomize_print() {
    let dir = folder(&[
        ("Chart.yaml", "apiVersion: v2\nname: shop\nversion: 1.0.0\n"),
        ("templates/empty.yaml", "# nothing here\n"),
        ("templates/rollout.yaml", &rollout("web")),
        ("templates/web.yaml", DEPLOYMENT),
        (
            "kustomization.yaml",
            "namespace: shop\nresources: [templates/rollout.yaml, templates/web.yaml]\n",
        ),
    ]);
    for (program, verb) in [("helm", "template"), ("kubectl", "kustomize")] {
        let printed = run(crate::cluster().command(program).arg(verb).arg(dir.path()));
        let (code, stdout, stderr) = offline(&dir, "lint -f -", printed.as_bytes());
        assert!(
            code == 0 && stdout.ends_with("rollout/web is valid\n"),
            "{printed}{stderr}"
        );
        assert_eq!(
            stderr,
            "Passing over other kinds, which are for kubectl: deployment/web\n"
        );
    }
}

fn lint_exits_2_with_the_mistakes_of_every_file() {
    let dir = folder(&[
        ("a.yaml", &rollout("a").replace("weight", "setWeight")),
        ("b.yaml", &rollout("b").replace("steps", "stesp")),
        ("c.yaml", &rollout("c")),
    ]);
    let (code, stdout, stderr) = offline(&dir, "lint -f a.yaml -f b.yaml -f c.yaml", b"");
    assert_eq!((code, stdout.as_str()), (2, ""));
    assert_eq!(
        stderr.lines().map(str::trim).collect::<Vec<_>>(),
        [
            "error: a.yaml:8: spec.steps[0].setWeight: unknown field",
            "Argo's `setWeight: 20` is `weight: 20%` here.",
            "b.yaml:7: spec.stesp: unknown field",
            "Did you mean `steps`?",
        ]
    );
}

fn lint_refuses_what_it_cannot_read() {
    let dir = folder(&[
        ("d/in/web.yaml", DEPLOYMENT),
        ("big", &"#".repeat(17 << 20)),
        ("deep", &"[".repeat(9999)),
        ("zip", "PK\0\0"),
    ]);
    for (line, message) in [
        ("lint", "name a file with -f"),
        ("lint -f gone.yaml", "gone.yaml: no such file"),
        ("lint -f d", "Add -R"),
        (
            "lint -R -f d",
            "no Rollout found: the input has only deployment/web",
        ),
        ("lint -f -", "the input is empty"),
        ("lint -f big", "limit of 16 MiB"),
        ("lint -f deep", "limit of 64 levels"),
        ("lint -f zip", "is not text"),
    ] {
        let (code, _, stderr) = offline(&dir, line, b"");
        assert!(code == 2 && stderr.contains(message), "{line}: {stderr}");
    }
}

fn lint_warns_of_a_workload_that_states_the_hold() {
    let dir = folder(&[
        ("web.yaml", &rollout("web")),
        ("other.yaml", &rollout("other")),
    ]);
    let paused = format!("{DEPLOYMENT}  paused: false\n");
    let (code, _, stderr) = offline(&dir, "lint -f web.yaml -f -", paused.as_bytes());
    assert!(
        code == 0 && stderr.contains("warning: <stdin>:1: deployment/web states spec.paused"),
        "{stderr}"
    );
    assert!(
        !offline(&dir, "lint -f other.yaml -f -", paused.as_bytes())
            .2
            .contains("warning")
    );
}

fn the_published_schema_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/rollout.schema.json");
    let printed = run(Command::new(BINARY).args(["lint", "--schema"]));
    if env::var_os("UPDATE_SCHEMA").is_some() {
        fs::write(path, &printed).unwrap();
    }
    // As values, since the order of keys depends on the features that a build turns on.
    let [printed, published] = [printed, fs::read_to_string(path).unwrap()]
        .map(|it| serde_json::from_str::<Value>(&it).unwrap());
    assert_eq!(printed["properties"]["kind"]["const"], "Rollout");
    assert!(
        printed == published,
        "run `UPDATE_SCHEMA=1 cargo test --test e2e -- schema`"
    );
}

fn version_needs_no_cluster() {
    let (dir, version) = (folder(&[]), concat!("v", env!("CARGO_PKG_VERSION")));
    assert!(
        offline(&dir, "version", b"")
            .1
            .starts_with(&format!("kubectl-rollouts {version} "))
    );
    let data: Value = serde_json::from_str(&offline(&dir, "version -o json", b"").1).unwrap();
    assert_eq!(data["version"], version);
}

/// A command with the plugin and its script for kubectl on `PATH`, as the manual says to put them.
fn installed(ns: &Namespace, program: &Path) -> Command {
    let script = ns.dir().join("kubectl_complete-rollouts");
    if !script.exists() {
        // Another thread's child could inherit a file that we open for writing, and make it busy to run.
        run(Command::new("sh")
            .args(["-c", r#""$0" completion kubectl > "$1""#, BINARY])
            .arg(&script));
        fs::set_permissions(script, fs::Permissions::from_mode(0o755)).unwrap();
    }
    let inherited = env::var_os("PATH").unwrap_or_default();
    let ours = [ns.dir(), Path::new(BINARY).parent().unwrap()].map(Path::to_owned);
    let mut command = ns.command(program);
    command.env(
        "PATH",
        env::join_paths(ours.into_iter().chain(env::split_paths(&inherited))).unwrap(),
    );
    command.current_dir(ns.dir());
    command
}

/// What kubectl offers for `kubectl rollouts <line>`, without the help, and then its directive.
fn complete(ns: &Namespace, line: &str) -> Vec<String> {
    let mut kubectl = installed(ns, &ns.cluster().program("kubectl"));
    let reply = run(kubectl
        .args(["__complete", "rollouts"])
        .args(line.split(' ')));
    reply
        .lines()
        .map(|it| it.split('\t').next().unwrap().to_owned())
        .collect()
}

fn with_rollouts(names: &[&str]) -> Namespace {
    let ns = crate::namespace();
    let documents: Vec<_> = names.iter().map(|it| rollout(it)).collect();
    run(ns
        .command(BINARY)
        .args(["apply", "-f"])
        .arg(ns.write("rollouts.yaml", &documents.join("---\n"))));
    ns
}

fn kubectl_completes_commands_flags_and_values() {
    let ns = crate::namespace();
    fs::create_dir(ns.dir().join("manifests")).unwrap();
    for name in ["promote", "rollback"] {
        assert!(complete(&ns, "").contains(&name.to_owned()));
    }
    assert_eq!(complete(&ns, "prom"), ["promote", ":4"]);
    assert_eq!(complete(&ns, "lint --sch"), ["--schema", ":4"]);
    assert_eq!(complete(&ns, "version -o "), ["json", "yaml", ":4"]);
    assert_eq!(complete(&ns, "version --output=j"), ["json", ":4"]);
    assert_eq!(complete(&ns, "lint -f mani"), ["manifests/", ":6"]);
}

fn kubectl_completes_names_from_the_cluster_on_the_line() {
    let (here, there) = (with_rollouts(&["api", "web"]), with_rollouts(&["cart"]));
    here.kubectl(&[
        "create",
        "deployment",
        "db",
        "--image=app:v1",
        "--replicas=0",
    ]);
    assert_eq!(complete(&here, "status "), ["api", "web", ":4"]);
    assert_eq!(complete(&here, "promote --full w"), ["web", ":4"]);
    assert_eq!(complete(&here, "start "), ["deploy/db", ":4"]);
    assert_eq!(complete(&here, "plan deployment/"), ["deployment/db", ":4"]);
    assert_eq!(
        complete(&here, &format!("status -n {}", there.name())),
        [there.name(), ":4"]
    );

    let (name, kubeconfig) = (there.name(), there.kubeconfig());
    let current = here.kubectl(&[
        "config",
        "view",
        "--minify",
        "-o=jsonpath=--cluster={.clusters[0].name} --user={.users[0].name}",
    ]);
    run(here
        .command("kubectl")
        .args(["config", "set-context", "there", "--namespace", name])
        .args(current.split(' ')));
    assert_eq!(complete(&here, "status --context th"), ["there", ":4"]);
    for flags in [
        &format!("-n {name}"),
        &format!("--namespace={name}"),
        "--context there",
        &format!("--kubeconfig {}", kubeconfig.display()),
    ] {
        assert_eq!(
            complete(&here, &format!("rollback {flags} ")),
            ["cart", ":4"],
            "{flags}"
        );
    }
}

fn completion_is_silent_when_the_cluster_is() {
    let ns = with_rollouts(&["web"]);
    let (refusing, hanging) = (
        ns.proxy(|_| Fault::Answer(403)),
        ns.proxy(|_| Fault::Delay(Duration::from_secs(3600))),
    );
    for kubeconfig in [
        refusing.kubeconfig(),
        hanging.kubeconfig(),
        Path::new("missing"),
    ] {
        let mut plugin = ns.command(BINARY);
        plugin
            .env("ROLLOUTS_COMPLETE", "kubectl")
            .env("KUBECONFIG", kubeconfig);
        let output = plugin
            .args([
                "--",
                "kubectl-rollouts",
                "status",
                "--request-timeout=1h",
                "",
            ])
            .output()
            .unwrap();
        assert_eq!(
            (output.status.code(), &output.stdout[..], &output.stderr[..]),
            (Some(0), &b":4\n"[..], &b""[..])
        );
    }
}

fn bash_completes_through_its_script() {
    let (here, there) = (crate::namespace(), with_rollouts(&["cart"]));
    let script = r#"
        source <(kubectl-rollouts completion bash)
        COMP_WORDS=(kubectl-rollouts status --namespace = "$0" c) COMP_CWORD=5 COMP_TYPE=9
        [[ $(complete -p kubectl-rollouts) =~ -F\ ([^ ]+) ]]
        "${BASH_REMATCH[1]}" kubectl-rollouts c "$0"
        echo "${COMPREPLY[@]}""#;
    assert_eq!(
        run(installed(&here, Path::new("bash")).args(["-c", script, there.name()])),
        "cart\n"
    );
}

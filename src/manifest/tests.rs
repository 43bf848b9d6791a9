use serde_json::json;

use super::{Input, classify::Classifier};

const WEB: &str = "\
apiVersion: kubectl-rollouts.io/v1
kind: Rollout
metadata:
  name: web
spec:
  workloadRef: {kind: Deployment, name: web}
  steps:
  - weight: 10%
    pause: 5m
  - replicas: 2
";

fn read(text: &str) -> Result<Input, String> {
    let mut classifier = Classifier::default();
    classifier.add("f", Ok(text.to_owned()));
    classifier.finish().map_err(|invalid| invalid.to_string())
}

fn web_json(name: &str) -> serde_json::Value {
    serde_saphyr::from_str(&WEB.replacen("web", name, 1)).unwrap()
}

#[test]
fn a_stream_keeps_its_rollouts_and_its_other_kinds() {
    let service = "apiVersion: v1\nkind: Service\nmetadata: {name: web}\n";
    let input = read(&format!(
        "---\n# Source: empty.yaml\n---\n{service}...\n---\n# Source: r.yaml\n{WEB}---\n"
    ))
    .unwrap();
    assert_eq!(
        (input.rollouts.len(), input.rollouts[0].origin.as_str()),
        (1, "f:10")
    );
    assert_eq!(
        input
            .others
            .iter()
            .map(|it| (it.title(), it.origin.as_str()))
            .collect::<Vec<_>>(),
        [("service/web".to_owned(), "f:4")]
    );
}

#[test]
fn json_streams_and_lists_give_every_item_with_its_line() {
    let list = json!({"apiVersion": "v1", "kind": "List", "items": [web_json("c")]});
    let typed = json!({
        "apiVersion": "apps/v1",
        "kind": "DeploymentList",
        "items": [{"metadata": {"name": "d"}}],
    });
    let input = read(&format!(
        "{}{}\n\n\t{list}\n{typed}\n",
        web_json("a"),
        web_json("b")
    ))
    .unwrap();
    let found: Vec<_> = input
        .rollouts
        .iter()
        .map(|it| format!("{} {}", it.name, it.origin))
        .collect();
    assert_eq!(found, ["a f:1", "b f:1", "c f:3"]);
    assert_eq!(input.others[0].title(), "deployment/d");
    assert_eq!(input.rollouts[0].spec, read(WEB).unwrap().rollouts[0].spec);
}

#[test]
fn json_that_is_not_also_yaml_is_read() {
    let odd = json!({"kind": "ConfigMap", "data": {"a": "\u{7f}\u{90}", "k".repeat(2000): "b"}});
    let input = read(&format!("{}\n{odd}", web_json("web"))).unwrap();
    assert_eq!(
        (&input.others[0].value, input.others[0].origin.as_str()),
        (&odd, "f:2")
    );
}

#[test]
fn anchors_merges_empty_fields_and_server_metadata_change_nothing() {
    let text = WEB
        .replace(
            "  name: web\n",
            "  name: &n web\n  namespace: ''\n  labels:\n  uid: 1\n  \
                                   annotations: {a: &s {weight: 5%, pause: 5m}}\n",
        )
        .replace("name: web}", "name: *n}\n  traffic:\n  paused:")
        .replace("pause: 5m\n", "<<: *s\n");
    assert_eq!(read(&format!("{text}status: {{phase: x}}\n")), read(WEB));
}

#[test]
fn other_kinds_are_read_as_kubectl_reads_them() {
    let data = "mode: 0644\na: 1\na: 2\n80: x\nflag: yes\nbig: 123456789012345678901234567890\n\
                inf: .inf\ntag: !Ref x\nbin: !!binary /w==\nday: 2020-01-01\nvalue: ~\neq: =\n";
    let input = read(&format!(
        "{WEB}---\nkind: Thing\n{data}{}",
        "# comment\n".repeat(200)
    ))
    .unwrap();
    let value = &input.others[0].value;
    assert_eq!(
        [&value["mode"], &value["a"], &value["80"], &value["flag"]],
        [&json!(420), &json!(2), &json!("x"), &json!(true)]
    );
}

#[test]
fn an_argo_rollout_is_another_kind_with_a_pointer_to_convert() {
    let text = "apiVersion: argoproj.io/v1alpha1\nkind: Rollout\nmetadata: {name: web}\nspec: \
                {workloadRef: {}}";
    assert!(read(text).unwrap_err().starts_with(
        "no Rollout found: the input has only rollout.argoproj.io/web (`kubectl rollouts convert`"
    ));
}

#[test]
fn a_mistake_gives_its_line_its_field_and_advice() {
    for (from, to, place, advice) in [
        (
            "weight",
            "wieght",
            "f:8: spec.steps[0].wieght: unknown field",
            "Did you mean `weight`?",
        ),
        (
            "weight",
            "setWeight",
            "f:8: spec.steps[0].setWeight:",
            "Argo's",
        ),
        (
            "weight",
            "traffic",
            "f:8: spec.steps[0].traffic:",
            "Kruise's",
        ),
        ("5m", "{}", "f:9: spec.steps[0].pause:", "`pause: manual`"),
        ("5m", "300", "f:9: spec.steps[0].pause:", "with a unit"),
        ("10%", "110%", "f:8: spec.steps[0].weight:", "0% to 100%"),
        (
            "replicas: 2",
            "replicas: 0",
            "f:10: spec.steps[1].replicas:",
            "at least 1",
        ),
        (
            "- replicas: 2",
            "- [2, 5%]",
            "f:10: spec.steps[1]:",
            "expected a map",
        ),
        (
            "- replicas: 2",
            "-",
            "f:10: spec.steps[1]:",
            "found nothing",
        ),
        (
            "workloadRef",
            "workload_ref",
            "f:6: spec.workload_ref:",
            "`workloadRef`?",
        ),
        (
            "  steps",
            "  settle: 5s\n  steps",
            "f:7: spec.settle:",
            "under `spec.traffic`",
        ),
        ("  steps", "steps", "f:7: steps:", "under `spec`"),
        (
            "  steps",
            "  onFailure: rollback\n  steps",
            "f:7: spec.onFailure:",
            "`Rollback`?",
        ),
        (
            "kind: Deployment, ",
            "",
            "f:6: spec.workloadRef.kind:",
            "is missing",
        ),
        (
            "- replicas",
            "  weight",
            "f:10: spec.steps[0].weight: is already set on line 8",
            "`- `",
        ),
        ("Rollout", "Rolout", "f:2: kind:", "`kind: Rollout`"),
        ("kind: Rollout", "Kind: Rollout", "f:2: Kind:", "`kind`?"),
        (
            ".io/v1",
            ".io/v2",
            "f:1: apiVersion:",
            "kubectl-rollouts.io/v1",
        ),
        (
            "kubectl-rollouts.io",
            "apps",
            "f:1: apiVersion:",
            "kubectl-rollouts.io/v1",
        ),
        (
            "kubectl-rollouts.io",
            "argoproj.io",
            "f:1: apiVersion:",
            "kubectl-rollouts.io/v1",
        ),
        (
            "name: web\n",
            "name: Web\n",
            "f:4: metadata.name:",
            "lower-case",
        ),
        (
            "name: web\n",
            &format!("name: {}\n", "w".repeat(64)),
            "f:4: metadata.name:",
            "63",
        ),
        (
            "web\n",
            "web\n  namespace: a.b\n",
            "f:5: metadata.namespace:",
            "valid namespace",
        ),
        (
            "web\n",
            "web\n  labels: {a.io/b: c d}\n",
            "f:5: metadata.labels.a.io/b:",
            "label value",
        ),
        (
            "web\n",
            "web\n  labels: {v: 1.5}\n",
            "f:5: metadata.labels.v:",
            "quotes",
        ),
        (
            "10%",
            "{{ .Values.weight }}",
            "f:8: invalid YAML",
            "helm template",
        ),
        ("kind: ", "kind:\u{a0}", "f:", "no-break space"),
        (
            "apiVersion",
            "```yaml\napiVersion",
            "f:1: invalid YAML",
            "Markdown",
        ),
        ("  name", "\tname", "f:4: invalid YAML", "spaces"),
    ] {
        let message = read(&WEB.replacen(from, to, 1)).unwrap_err();
        assert!(
            message.starts_with(place) && message.contains(advice),
            "{to}: {message}"
        );
        assert_eq!(
            message.lines().filter(|it| !it.starts_with(' ')).count(),
            1,
            "{to}: {message}"
        );
    }
}

#[test]
fn one_run_finds_every_mistake() {
    let text = WEB
        .replace("  - weight", "  - 5\n  - wait")
        .replace("replicas: 2", "replicas: two");
    let message = read(&format!("{text}---\n{}", WEB.replace("  name", "  nmae"))).unwrap_err();
    let places: Vec<_> = message
        .lines()
        .filter_map(|it| it.strip_prefix("f:"))
        .map(|it| it.split(": ").take(2).collect::<Vec<_>>().join(" "))
        .collect();
    assert_eq!(
        places,
        [
            "8 spec.steps[0]",
            "9 spec.steps[1].wait",
            "11 spec.steps[2].replicas",
            "16 metadata.nmae"
        ]
    );
}

#[test]
fn the_same_rollout_twice_is_a_mistake_but_not_in_two_namespaces() {
    assert!(
        read(&format!("{WEB}---\n{WEB}"))
            .unwrap_err()
            .starts_with("f:12: metadata.name: Rollout \"web\" is also at f:1")
    );
    let elsewhere = WEB.replacen("web\n", "web\n  namespace: shop\n", 1);
    assert_eq!(
        read(&format!("{WEB}---\n{elsewhere}"))
            .unwrap()
            .rollouts
            .len(),
        2
    );
}

#[test]
fn a_forgotten_separator_does_not_hide_a_rollout() {
    let message = read(&format!("{WEB}apiVersion: v1\nkind: Service\n")).unwrap_err();
    assert!(
        message.starts_with("f:11: apiVersion: is already set on line 1")
            && message.contains("`---`"),
        "{message}"
    );
}

#[test]
fn no_error_shows_a_secrets_value() {
    for value in [
        "\"hunter2",
        "*hunter2",
        "@hunter2",
        "!!int hunter2",
        "hunter2: x: y",
        "{[hunter2]: x}",
        "!hunter2!x y",
    ] {
        let message =
            read(&format!("kind: Secret\nstringData:\n  password: {value}\n")).unwrap_err();
        assert!(!message.contains("hunter"), "{message}");
    }
    for text in [
        "hunter2",
        "{\"kind\": \"Secret\", \"data\": \"hunter2",
        &format!("{WEB}kind: Secret\ndata: hunter2"),
    ] {
        assert!(!read(text).unwrap_err().contains("hunter"), "{text}");
    }
}

#[test]
fn errors_are_short_and_harmless_to_a_terminal() {
    let message =
        read(&WEB.replace("weight", &format!("\"\\e[2J{}\"", "é".repeat(900)))).unwrap_err();
    assert!(
        !message.contains('\u{1b}') && message.len() < 700,
        "{message}"
    );
}

#[test]
fn runaway_files_are_refused_at_a_stated_limit() {
    let laughs: String = (1..12)
        .map(|n| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9)))
        .collect();
    let merges: String = (1..40)
        .map(|n| format!("a{n}: &a{n} {{<<: [*a{0}, *a{0}]}}\n", n - 1))
        .collect();
    for (text, limit) in [
        ("[".repeat(100_000), "64 levels"),
        ("- ".repeat(100_000), "64 levels"),
        (
            format!("{}1{}", "{\"a\":".repeat(1000), "}".repeat(1000)),
            "64 levels",
        ),
        (format!("a0: &a0 x\n{laughs}"), "100000 values"),
        (format!("a0: &a0 {{x: 1}}\n{merges}"), "100000 values"),
        (
            format!("a: &a {}\nb: [{}]", "x".repeat(100_000), "*a,".repeat(1000)),
            "32 MiB",
        ),
        ("---\n".repeat(10_001), "limit of 10000"),
        ("{}".repeat(10_001), "limit of 10000"),
        (
            format!("{WEB}{}", "  - {}\n".repeat(10_000)),
            "limit of 10000",
        ),
    ] {
        let message = read(&text).unwrap_err();
        assert!(message.contains(limit), "{}: {message}", &text[..20]);
    }
}

//! kubectl's ways to name a cluster and a user.

use std::{
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    sync::mpsc,
    thread,
};

use ::sandbox::{App, Mock, Namespace, PATIENCE, Response, wait_for};
use serde_json::{Value, json};

use crate::{namespace, support::*};

tests![
    flags_override_the_kubeconfig,
    a_kubeconfig_list_is_merged,
    an_exec_plugin_gives_the_credentials,
    an_oidc_id_token_is_sent,
    requests_go_through_a_proxy,
    a_server_without_http2_is_understood,
    a_wrong_token_is_named_although_it_closes_the_connection,
    more_watches_than_a_connection_carries_hold_up_no_rollback,
];

const FOUND: &str = "No Rollouts found";

fn kubeconfig(ns: &Namespace, user: Option<&str>) -> Value {
    let path = user.map_or_else(
        || ns.kubeconfig().to_owned(),
        |user| ns.kubeconfig_for(user),
    );
    let view = ::sandbox::run(
        ns.command("kubectl")
            .env("KUBECONFIG", path)
            .args(["config", "view", "--raw", "--minify", "-o", "json"]),
    );
    serde_json::from_str(&view).unwrap()
}

fn list_with(ns: &Namespace, config: &Value) -> Ran {
    ns.run_with(&ns.write("config.json", &config.to_string()), "list")
}

fn flags_override_the_kubeconfig() {
    let ns = namespace();
    let config = kubeconfig(&ns, None);
    let (server, token) = (
        config["clusters"][0]["cluster"]["server"].as_str().unwrap(),
        config["users"][0]["user"]["token"].as_str().unwrap(),
    );
    let bare = |flags: &str| {
        ns.finish(
            ns.plugin(&format!("list -s {server} --token {token} {flags}"))
                .env_remove("KUBECONFIG"),
        )
    };
    bare("--insecure-skip-tls-verify -n elsewhere")
        .ok()
        .says("namespace \"elsewhere\"");
    bare("").exits(1).says("certificate");

    let [context, cluster, user] =
        ["contexts", "clusters", "users"].map(|it| config[it][0]["name"].as_str().unwrap());
    ns.run(&format!("--context {context} list --cluster {cluster} --user {user} --disable-compression --cache-dir x --request-timeout 30s")).ok().says(FOUND);
    ns.run("list --user nope").exits(1).says("no user \"nope\"");
    ns.run("list --tls-server-name wrong.test")
        .exits(1)
        .says("certificate");
    ns.run("list --certificate-authority nope.pem")
        .exits(1)
        .says("nope.pem");
    ns.run("list --client-certificate nope.crt --client-key nope.key")
        .exits(1)
        .says("cannot connect");
    ns.run("list --as nobody --as-uid 7")
        .exits(1)
        .says("User \"nobody\" cannot list");
    ns.run("list --as nobody --as-group system:masters")
        .ok()
        .says(FOUND);
    ns.run("list -n ../other")
        .exits(2)
        .says("invalid namespace");
}

fn a_kubeconfig_list_is_merged() {
    let ns = namespace();
    let mut config = kubeconfig(&ns, None);
    let users = ns.write(
        "users.json",
        &json!({"users": config["users"].take()}).to_string(),
    );
    let rest = ns.write("rest.json", &config.to_string());
    let list = std::env::join_paths([ns.dir().join("missing"), users, rest.clone()]).unwrap();
    ns.finish(ns.plugin("list").env("KUBECONFIG", &list))
        .ok()
        .says(ns.name());
    ns.finish(
        ns.plugin("list --kubeconfig")
            .arg(rest)
            .env("KUBECONFIG", &list),
    )
    .exits(1);
}

fn an_exec_plugin_gives_the_credentials() {
    let ns = namespace();
    let mut config = kubeconfig(&ns, None);
    let version = "client.authentication.k8s.io/v1";
    let credential = json!({"apiVersion": version, "kind": "ExecCredential", "status": {"token": config["users"][0]["user"]["token"]}});
    let mut with_script = |script: String| {
        config["users"][0]["user"] = json!({"exec": {"apiVersion": version, "command": "sh", "args": ["-c", script], "interactiveMode": "IfAvailable"}});
        list_with(&ns, &config)
    };
    with_script(format!("echo '{credential}'")).ok().says(FOUND);
    with_script("echo please log in >&2; exit 1".to_owned())
        .exits(1)
        .says("please log in");
}

/// Serves a bounded number of connections on loopback, and reports the head of each first request.
fn serve(
    answer: impl Fn(TcpStream) + Send + Sync + Copy + 'static,
) -> (String, mpsc::Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (heads, received) = mpsc::channel();
    let url = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for stream in listener.incoming().take(20).flatten() {
            let head: Vec<String> = BufReader::new(&stream)
                .lines()
                .map_while(Result::ok)
                .take_while(|it| !it.is_empty())
                .collect();
            heads.send(head.join("\n")).ok();
            thread::spawn(move || answer(stream));
        }
    });
    (url, received)
}

fn an_oidc_id_token_is_sent() {
    let ns = namespace();
    let (url, heads) = serve(|mut stream| {
        drop(stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n{}"))
    });
    // The claims are {"exp":9999999999}.
    let token = "e30.eyJleHAiOjk5OTk5OTk5OTl9.c2ln";
    let mut config = kubeconfig(&ns, None);
    config["clusters"][0]["cluster"] = json!({"server": url});
    config["users"][0]["user"] =
        json!({"auth-provider": {"name": "oidc", "config": {"id-token": token}}});
    list_with(&ns, &config).ok();
    assert!(
        heads
            .recv_timeout(PATIENCE)
            .unwrap()
            .contains(&format!("Bearer {token}"))
    );
}

fn requests_go_through_a_proxy() {
    let ns = namespace();
    let mut config = kubeconfig(&ns, None);
    let api_server = config["clusters"][0]["cluster"]["server"]
        .as_str()
        .unwrap()
        .trim_start_matches("https://");
    let address: std::net::SocketAddr = api_server.parse().unwrap();
    let (url, heads) = serve(move |mut client| {
        let server = TcpStream::connect(address).unwrap();
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
        thread::scope(|scope| {
            scope.spawn(|| {
                std::io::copy(&mut &client, &mut &server)
                    .and_then(|_| server.shutdown(std::net::Shutdown::Both))
            });
            std::io::copy(&mut &server, &mut &client).ok();
        });
    });
    // Only the proxy can find this name.
    config["clusters"][0]["cluster"]["server"] = json!("https://cluster.invalid");
    config["clusters"][0]["cluster"]["tls-server-name"] = json!("127.0.0.1");
    let path = ns.write("config.json", &config.to_string());
    ns.finish(
        ns.plugin("list")
            .env("KUBECONFIG", path)
            .env("HTTPS_PROXY", &url),
    )
    .ok()
    .says(FOUND);
    assert!(
        heads
            .recv_timeout(PATIENCE)
            .unwrap()
            .starts_with("CONNECT cluster.invalid:443")
    );

    config["clusters"][0]["cluster"]["proxy-url"] = json!(url);
    list_with(&ns, &config).ok().says(FOUND);
}

fn a_server_without_http2_is_understood() {
    let ns = namespace();
    let (mock, authority) = Mock::start_tls(ns.cluster());
    mock.answer("/", Response::Status(404));
    ns.write("ca.pem", &authority);
    ns.run(&format!(
        "list -s {} --certificate-authority ca.pem",
        mock.url("")
    ))
    .ok()
    .says(FOUND);
    assert_eq!(
        (mock.calls("/api/").len(), mock.calls("/apis/").len()),
        (1, 1)
    );
}

fn a_wrong_token_is_named_although_it_closes_the_connection() {
    let ns = namespace();
    for line in ["list", "status web", "rollback web", "watch", "doctor"] {
        ns.run(&format!("{line} --token wrong"))
            .exits(1)
            .says("log in again");
    }
}

fn more_watches_than_a_connection_carries_hold_up_no_rollback() {
    // Each has five watches while it is in flight, and the API server allows 100.
    let (ns, names) = (
        namespace(),
        Vec::from_iter((0..22).map(|it| format!("app-{it}"))),
    );
    let mut rollouts = Vec::new();
    for name in &names {
        ns.create(&App::manifests(name, "app:v1", 1)[0]);
        let spec = json!({"workloadRef": {"kind": "Deployment", "name": name}, "steps": [{"replicas": 1}]});
        rollouts.push(rollout(name, &spec).to_string());
    }
    ns.write("rollouts.yaml", &rollouts.join("\n---\n"));
    ns.run("apply -f rollouts.yaml").ok();
    let driver = ns.spawn("watch --drive");
    for (image, phase) in [("app:v2", "WaitingForApproval"), ("app:v1", "RolledBack")] {
        names
            .iter()
            .for_each(|name| App::existing(&ns, name).set_image(image));
        for name in &names {
            let line = format!("/{name}  {phase}");
            wait_for(&line, || {
                driver
                    .stdout()
                    .contains(&line)
                    .then_some(())
                    .ok_or_else(|| driver.stderr())
            });
        }
    }
}

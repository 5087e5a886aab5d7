//! Hookway accepts the kubeconfigs that kubectl accepts, and is the same user with them. The real kubectl is the judge.

mod cases;
mod proxies;

use hookway_e2e::{ApiServer, ApiServerOptions, Hookway, Kubectl, Lab, Process, objects, test};
use serde_json::{Value, json};

use crate::support::assert_has;

#[test]
fn every_kubeconfig_means_to_hookway_what_it_means_to_kubectl() {
    test(|lab| {
        let api = api_server_with_fixtures(lab);
        let _plain_http = [(8001, "/"), (8002, "/k8s/c-1/")].map(|(port, path)| kubectl_proxy(lab, &api, port, path));
        proxies::start(&api.host);

        let cases = [
            cases::client_certificates(lab),
            cases::tokens(),
            cases::plugins(lab),
            cases::servers(lab),
            cases::proxies(),
            cases::files(lab),
        ];
        let failures: Vec<_> = cases.iter().flatten().filter_map(|case| case.check(lab, &api).err()).collect();
        assert!(failures.is_empty(), "{} cases failed:\n\n{}", failures.len(), failures.join("\n\n"));
    });
}

#[test]
fn the_installers_carry_a_context_and_a_proxy_over_to_their_units() {
    test(|lab| {
        let api = api_server_with_fixtures(lab);
        proxies::start(&api.host);
        let hookway = format!("cd {}; {}", lab.path(""), Hookway::binary().display());
        let install = |command: &str, user: &str| {
            let cluster = json!({"server": "https://kubernetes.default.svc:1", "proxy-url": "socks5://127.0.0.1"});
            let files = json!({"client-certificate": format!("{user}.crt"), "client-key": format!("{user}.key")});
            let mut config = kubeconfig(&cluster, Some(&files));
            config["current-context"] = "elsewhere".into();
            lab.write(user, config.to_string());
            let root = lab.path("root");
            api.host.sh(&format!("{hookway} install {command} --kubeconfig {user} --context lab --root {root}"))
        };

        assert_has(&install("host --capture off", "admin"), "--context lab");
        let own = lab.path("root/etc/hookway/kubeconfig");
        assert_has(&Kubectl::new(&api.host, own.clone()).must("auth whoami"), "system:serviceaccount:");
        let gateway = Hookway::start(&api.host, &format!("--role proxy --kubeconfig {own}")).ready();

        install("agent", "kubelet");
        let drop_ins = api.host.sh(&format!("cat {}/*", lab.path("root/etc/systemd/system/hookway-agent.service.d")));
        let variables = drop_ins.lines().filter_map(|line| line.strip_prefix("Environment="));
        let worker = lab.worker(1);
        api.kubectl.apply(&objects::node(&worker));
        proxies::start(&worker);
        let mut command = Hookway::command(&worker, "--role agent");
        command.envs(variables.filter_map(|variable| variable.trim_matches('"').split_once('=')));
        let _agent = Hookway::spawn(&worker, &mut command);
        gateway.wait_for_agents(&["node-1"]);
    });
}

/// A kubeconfig, the way in which it is given, and the expected result.
struct Case {
    name: &'static str,
    verdict: Verdict,
    input: Input,
}

/// Who gets through to the API server. It holds the name of the user, or else a part of Hookway's error.
#[derive(Clone, Copy)]
enum Verdict {
    Both(&'static str),
    OnlyHookway(&'static str),
    OnlyKubectl(&'static str),
    Neither(&'static str),
}

struct Input {
    /// The fields that differ from the plain kubeconfig's cluster.
    cluster: Value,
    user: Option<Value>,
    /// The whole file, in place of one made from `cluster` and `user`.
    text: Option<Vec<u8>>,
    /// Assignments of variables, for the shell.
    env: String,
    flags: &'static str,
}

impl Case {
    /// Has both programs use a Secret. No case's user may do so, and the API server's refusal says who asked.
    fn check(&self, lab: &Lab, api: &ApiServer) -> Result<(), String> {
        let Input { cluster, user, text, env, flags } = &self.input;
        let generated = || kubeconfig(cluster, user.as_ref()).to_string().into_bytes();
        lab.write("case", text.clone().unwrap_or_else(generated));
        // The directory is not the kubeconfig's, so that a path which is resolved against it is not found.
        let run = |command: &str| {
            api.host.sh(&format!("cd {}; {env} {command} {flags} </dev/null 2>&1 || true", lab.path("home")))
        };
        let kubectl = run("kubectl create secret generic any");
        let hookway = run(&format!("{} certs status", Hookway::binary().display()));

        let is_user = |output: &str, name: &str| output.contains(&format!("User \"{name}\" cannot"));
        let is_anyone = |output: &str| output.contains("User \"");
        let is_refused = |reason: &str| !is_anyone(&hookway) && hookway.contains(reason);
        let is_expected = match self.verdict {
            Verdict::Both(name) => is_user(&kubectl, name) && is_user(&hookway, name),
            Verdict::OnlyHookway(name) => !is_anyone(&kubectl) && is_user(&hookway, name),
            Verdict::OnlyKubectl(reason) => is_anyone(&kubectl) && is_refused(reason),
            Verdict::Neither(reason) => !is_anyone(&kubectl) && is_refused(reason),
        };
        let shows_secret = ["bobs-token", "me:wrong"].iter().any(|secret| hookway.contains(secret));
        if is_expected && !shows_secret {
            return Ok(());
        }
        Err(format!("{}\n  kubectl: {}\n  hookway: {}", self.name, kubectl.trim(), hookway.trim()))
    }
}

impl Input {
    /// Sets more fields of the cluster.
    fn with(mut self, fields: Value) -> Self {
        extend(&mut self.cluster, &fields);
        self
    }

    fn env(self, assignments: &str) -> Self {
        Self { env: format!("{} {assignments}", self.env), ..self }
    }

    fn flags(self, flags: &'static str) -> Self {
        Self { flags, ..self }
    }

    fn expect(self, name: &'static str, verdict: Verdict) -> Case {
        Case { name, verdict, input: self }
    }
}

/// The plain kubeconfig, with these fields of its cluster changed.
fn cluster(fields: Value) -> Input {
    Input { cluster: fields, user: None, text: None, env: String::new(), flags: "--kubeconfig ../case" }
}

/// The plain kubeconfig, with another user.
fn user(user: Value) -> Input {
    Input { user: Some(user), ..cluster(json!({})) }
}

fn text(content: impl Into<Vec<u8>>) -> Input {
    Input { text: Some(content.into()), ..cluster(json!({})) }
}

fn kubeconfig(cluster_fields: &Value, user: Option<&Value>) -> Value {
    let mut cluster = json!({"server": format!("https://{API_IP}"), "certificate-authority": "ca.crt"});
    extend(&mut cluster, cluster_fields);
    let alice = json!({"client-certificate": "alice.crt", "client-key": "alice.key"});
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "lab",
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "lab", "user": user.unwrap_or(&alice)}],
    })
}

fn extend(object: &mut Value, fields: &Value) {
    object.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
}

/// Makes the files of `fixtures.sh`, and starts an API server that knows their tokens and serves their certificates.
fn api_server_with_fixtures(lab: &Lab) -> ApiServer {
    let host = lab.control_plane_host(1);
    assert_eq!(host.ip.to_string(), API_IP);
    let (certificate, key) = lab.pki.pems();
    lab.write("ca.crt", certificate);
    lab.write("ca.key", key);
    let leaf = lab.pki.issue("leaf", None, &["leaf.example"]);
    host.sh(&format!(
        "cd {}; sh {}; cp {} leaf.crt; echo {},erin,4 >>tokens.csv",
        lab.path(""),
        lab.write("fixtures.sh", include_str!("fixtures.sh")),
        leaf.certificate_file,
        cases::CURRENT_ID_TOKEN
    ));
    lab.api_server_with(&host, ApiServerOptions::default(), |command| {
        command.args([
            format!("--token-auth-file={}", lab.path("tokens.csv")),
            format!("--tls-sni-cert-key={},{}", lab.path("self-signed.crt"), lab.path("alice.key")),
            format!("--tls-sni-cert-key={},{}", leaf.certificate_file, leaf.key_file),
        ])
    })
}

/// Serves the API over plain HTTP under `path`, as the user `carol` unless a request has a token of its own.
fn kubectl_proxy(lab: &Lab, api: &ApiServer, port: u16, path: &str) -> Process {
    let config = lab.write("carol", kubeconfig(&json!({}), Some(&json!({"token": "carols-token"}))).to_string());
    let mut command = api.host.command("kubectl");
    command.args(["proxy", "--kubeconfig", &config, "--accept-hosts=.*", "--api-prefix", path]);
    let process = Process::spawn(&format!("kubectl-proxy-{port}"), command.arg(format!("--port={port}")));
    process.wait_for_log("Starting to serve");
    process
}

/// The address of the first control-plane host.
const API_IP: &str = "10.0.0.11";

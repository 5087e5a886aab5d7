//! Listing the names that users depend on, one to a line, for any version.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use hookway_e2e::{Hookway, Lab, eventually, exchange, objects, output};
use serde_json::{Value, json};

use super::setups::{ActiveCluster, gateway_flags};
use super::version::Version;

pub(super) type Names = BTreeSet<String>;

/// Every subcommand, and each flag of each, with the values that its help lists.
pub(super) fn flags(version: &Version) -> Names {
    flags_of(version, "hookway")
}

fn flags_of(version: &Version, command: &str) -> Names {
    let mut ask = Command::new(&version.binary);
    let help = output(ask.args(command.split(' ').skip(1)).arg("-h").env("COLUMNS", "1000")).unwrap();
    let mut names = Names::from([command.into()]);
    let subcommands = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    for name in subcommands.filter_map(|line| line.split_whitespace().next()).filter(|name| *name != "help") {
        names.extend(flags_of(version, &format!("{command} {name}")));
    }
    for line in help.lines().map(str::trim_start).filter(|line| line.starts_with(['-', '<'])) {
        let flags: Vec<_> = line.split([' ', ',']).filter(|word| !word.is_empty()).take_while(is_flag).collect();
        names.extend(flags.iter().map(|flag| format!("{command} {flag}")));
        if let Some((_, values)) = line.split_once("[possible values: ") {
            let owner = flags.last().map_or(command.into(), |flag| format!("{command} {flag}"));
            names.extend(values.split(']').next().unwrap().split(", ").map(|value| format!("{owner} {value}")));
        }
    }
    names
}

fn is_flag(word: &&str) -> bool {
    word.starts_with('-')
}

/// The keys that `--config` accepts, and the variables that are seen to be read, because a bad value is refused.
pub(super) fn settings(lab: &Lab, version: &Version) -> Names {
    let completions = || {
        let mut command = Command::new(&version.binary);
        command.args(["completions", "bash"]);
        command
    };
    let mut names = Names::new();
    let all_flags = flags(version);
    for flag in all_flags.iter().filter_map(|name| name.strip_prefix("hookway --")).filter(|flag| !flag.contains(' ')) {
        for key in BTreeSet::from([flag.into(), camel_case(flag)]) {
            if output(completions().args(["--config", &lab.write("config.yaml", format!("{key}:\n"))])).is_ok() {
                names.insert(format!("key {key}"));
            }
        }
        let variable = format!("HOOKWAY_{}", flag.to_uppercase().replace('-', "_"));
        if output(completions().env(&variable, "not valid")).is_err_and(|error| error.contains("not valid")) {
            names.insert(format!("variable {variable}"));
        }
    }
    names.retain(|name| !["help", "version"].iter().any(|flag| name.to_lowercase().ends_with(flag)));
    names
}

fn camel_case(flag: &str) -> String {
    let mut words = flag.split('-');
    let first = words.next().unwrap().to_owned();
    words.fold(first, |joined, word| joined + &word[..1].to_uppercase() + &word[1..])
}

/// The exit code of each kind of success and failure.
pub(super) fn exit_codes(lab: &Lab, version: &Version) -> Names {
    let host = lab.control_plane_host(0);
    let unreachable = objects::service("hook", &["10.96.0.50"]) + &crate::support::mutating(lab, "hook");
    let empty = lab.write("empty.yaml", "");
    let broken = lab.write("broken.yaml", unreachable);
    let denied = lab.write("denied.yaml", objects::pod("web", Some("unknown")));
    let cases = [
        ("an unknown flag", "--no-such-flag".into()),
        ("an unknown key", format!("--config {}", lab.write("config.yaml", "no-such-key: 1"))),
        ("a listener that cannot be bound", format!("--manifests {empty} --admin-listen 10.0.0.99:1")),
        ("status with nothing running", "status".into()),
        ("doctor with no error", format!("doctor --manifests {empty}")),
        ("doctor with a broken webhook", format!("doctor --manifests {broken}")),
        ("doctor with a missing file", "doctor --manifests /none".into()),
        ("inject with a denied pod", format!("inject --sidecar-dir {} -f {denied}", version.file("deploy/sidecars"))),
        ("certs status with no CA", format!("certs status --ca-dir {}", lab.path("none"))),
    ];
    let describe = |(case, flags): (&str, String)| {
        format!("{case}: {}", version.command(&host, &flags).output().unwrap().status.code().unwrap())
    };
    cases.into_iter().map(describe).collect()
}

/// Every value in the chart's schema, with its choices.
pub(super) fn chart_values(version: &Version) -> Names {
    let schema = fs::read(version.file("deploy/helm/hookway/values.schema.json")).unwrap();
    let mut names = Names::new();
    add_chart_values("", &serde_json::from_slice(&schema).unwrap(), &mut names);
    names
}

fn add_chart_values(path: &str, schema: &Value, names: &mut Names) {
    names.extend(schema["enum"].as_array().into_iter().flatten().map(|choice| format!("{path} = {choice}")));
    for (key, property) in schema["properties"].as_object().into_iter().flatten() {
        let path = format!("{path}.{key}");
        add_chart_values(&path, property, names);
        names.insert(path);
    }
}

/// Each metric's type, its series, their labels, and the values of those labels that have a fixed set.
pub(super) fn metrics(role: &str, hookway: &Hookway) -> Names {
    let mut names = Names::new();
    for line in hookway.get("/metrics").unwrap().body.lines() {
        if let Some(name_and_type) = line.strip_prefix("# TYPE ") {
            names.insert(format!("{role} {name_and_type}"));
        }
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let name = line.split(['{', ' ']).next().unwrap();
        names.insert(format!("{role} {name}"));
        let labels = line.split(['{', '}']).nth(1).unwrap_or_default();
        for (label, value) in labels.split(',').filter_map(|pair| pair.split_once('=')) {
            names.insert(if ["le", "version"].contains(&label) {
                format!("{role} {name}{{{label}}}")
            } else {
                format!("{role} {name}{{{label}={value}}}")
            });
        }
    }
    names
}

/// A Hookway in the place of tumblr's injector, which has answered one review. It has metrics of its own.
pub(super) fn active_tumblr(lab: &Lab, version: &Version, cluster: &ActiveCluster) -> Hookway {
    let host = lab.control_plane_host(1);
    let flags = format!(
        "--tls-port 9443 --lifecycle-port 15020 --tls-cert-file= --configmap-namespace hookway-system \
         --config-directory {} {}",
        version.file("deploy/sidecars"),
        gateway_flags(lab, &cluster.api.host),
    );
    let injector = version.start(&host, &flags).ready();
    let pod = json!({"metadata": {"annotations": {"injector.tumblr.com/request": "logger"}}, "spec": {
        "containers": [{"name": "app", "image": "app"}],
    }});
    let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": {
        "uid": "1",
        "kind": {"group": "", "version": "v1", "kind": "Pod"},
        "resource": {"group": "", "version": "v1", "resource": "pods"},
        "namespace": "demo",
        "operation": "CREATE",
        "object": pod,
    }});
    let reply =
        eventually("a review", || exchange(host.connect("127.0.0.1:9443")?, "POST /mutate", &review.to_string()));
    assert!(reply.body.contains("patch"), "{reply:?}");
    injector
}

/// The metrics of a gateway, an agent, and a stand-in for tumblr's injector.
pub(super) fn metrics_of_roles(cluster: &ActiveCluster, tumblr: &Hookway) -> Names {
    [("gateway", &cluster.gateway), ("agent", &cluster.agent), ("tumblr", tumblr)]
        .into_iter()
        .flat_map(|(role, hookway)| metrics(role, hookway))
        .collect()
}

/// The admin server's routes, with the status that each gives while all is well.
pub(super) fn routes(lab: &Lab, version: &Version) -> Names {
    let flags = format!("--role dns --manifests {}", lab.write("empty.yaml", ""));
    let hookway = version.start(&lab.control_plane_host(0), &flags).ready();
    let describe = |route| format!("GET {route}: {}", hookway.get(route).unwrap().status);
    ["/health", "/healthz", "/readyz", "/metrics", "/status"].map(describe).into()
}

/// The keys of all JSON output, and of the objects that hosts write for each other.
pub(super) fn json_keys(version: &Version, cluster: &ActiveCluster) -> Names {
    let host = &cluster.api.host;
    let as_admin = format!("--kubeconfig {}", cluster.api.kubectl.kubeconfig);
    let mut names = Names::new();
    add_keys("gateway /status ", &cluster.gateway.status(), &mut names);
    add_keys("agent /status ", &cluster.agent.status(), &mut names);
    add_keys("hookway status ", &version.json(host, "status"), &mut names);
    add_keys("hookway certs status ", &version.json(host, &format!("certs status {as_admin}")), &mut names);
    add_keys("hookway doctor ", &version.json(host, &format!("doctor {as_admin}")), &mut names);

    let kinds = "secrets,configmaps,leases,mutatingwebhookconfigurations";
    let found = cluster.api.kubectl.get(&format!("-n hookway-system {kinds}")).unwrap();
    for object in found["items"].as_array().unwrap() {
        let metadata = &object["metadata"];
        let name = format!("{}/{} ", object["kind"].as_str().unwrap(), metadata["name"].as_str().unwrap());
        for (part, value) in
            [("labels", &metadata["labels"]), ("annotations", &metadata["annotations"]), ("data", &object["data"])]
        {
            add_keys(&format!("{name}{part}"), value, &mut names);
        }
    }
    names
}

/// Adds the path of each key under `value`, and the type of each value that has one.
fn add_keys(path: &str, value: &Value, names: &mut Names) {
    let kind = match value {
        Value::Null => return,
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(items) => {
            for item in items {
                add_keys(&format!("{path}[]"), item, names);
            }
            "array"
        }
        Value::Object(entries) => {
            for (key, entry) in entries {
                let path = format!("{path}.{key}");
                add_keys(&path, entry, names);
                names.insert(path);
            }
            return;
        }
    };
    names.insert(format!("{path}: {kind}"));
}

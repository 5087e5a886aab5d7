//! What a bundle takes from the machine that it is made on.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use hookway_base::files::read_text;
use hookway_base::net::http::exchange;
use hookway_base::text::describe_io_error;
use hookway_base::{host, yaml};
use hookway_doctor::ApiServer;
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio::process::Command;
use tokio::time::timeout;

use super::Item;
use super::redact::Redactor;
use crate::commands::status::local::{self, HOST_CONFIG};
use crate::settings::Settings;

/// Collects the status, the settings, the rules and the logs. It tells `redactor` of each proxy's password.
pub(super) async fn collect(settings: &Settings, redactor: &mut Redactor) -> Vec<Item> {
    // This process need not be called hookway, and its own variables can show in the findings.
    for (name, value) in std::env::vars_os() {
        redactor.learn_variable(&name.to_string_lossy(), &value.to_string_lossy());
    }
    let mut items = statuses(settings).await;
    for name in ["hookway", "kube-apiserver"] {
        items.push(Item::json(&format!("host/settings/{name}-processes.json"), processes(name, redactor)));
    }
    let config = settings.config.as_deref().unwrap_or(Path::new(HOST_CONFIG));
    items.push(Item::json("host/settings/config.json", config_file(config)));
    let api_server = ApiServer::find(Path::new("/"));
    if let Some(path) = api_server.as_ref().and_then(|server| server.flag("egress-selector-config-file")) {
        items.push(Item::json("host/settings/egress-selector.json", config_file(Path::new(path))));
    }
    let resolv_conf = read_text(Path::new("/etc/resolv.conf")).map_err(|error| error.to_string());
    items.push(Item::text("host/settings/resolv.conf", resolv_conf));

    let nft = hookway_proxy::find_nft(&std::env::var_os("PATH").unwrap_or_default()).unwrap_or_else(|| "nft".into());
    items.push(Item::text("host/rules/nftables.txt", output(&nft, "--numeric list table inet hookway").await));
    for (name, program, arguments) in COMMANDS {
        items.push(Item::text(name, output(Path::new(program), arguments).await));
    }
    items
}

/// The status and the metrics of each Hookway that answers, or else why the first does not.
async fn statuses(settings: &Settings) -> Vec<Item> {
    let mut items = Vec::new();
    let mut first_error = None;
    for address in local::admin_addresses(settings) {
        match local::fetch(address).await {
            Ok(status) => items.extend([
                Item::json(&format!("host/status-{}.json", address.port()), Ok(status)),
                Item::text(&format!("host/metrics-{}.txt", address.port()), metrics(address).await),
            ]),
            Err(error) => first_error = first_error.or_else(|| Some(error.to_string())),
        }
    }
    if items.is_empty() {
        items.push(Item::text("host/status", Err(first_error.unwrap_or_else(|| "--admin-listen is off".into()))));
    }
    items
}

async fn metrics(address: SocketAddr) -> Result<String, String> {
    let get = async {
        let stream = TcpStream::connect(address).await.map_err(|error| describe_io_error(&error))?;
        let request = hyper::Request::get("/metrics").header(hyper::header::HOST, address.to_string());
        let response = exchange(stream, request.body(Default::default()).map_err(|error| error.to_string())?).await?;
        Ok(String::from_utf8_lossy(response.body()).into())
    };
    timeout(TIMEOUT, get).await.unwrap_or_else(|_| Err("it did not answer in time".into()))
}

/// The command line of each process called `name`, with those of its variables that are settings.
fn processes(name: &str, redactor: &mut Redactor) -> Result<Value, String> {
    let mut found = Vec::new();
    for process in host::processes_named(Path::new("/proc"), name) {
        let read = |file| {
            let bytes = fs::read(process.folder.join(file)).map_err(|error| describe_io_error(&error))?;
            Ok::<Vec<String>, String>(String::from_utf8_lossy(&bytes).split_terminator('\0').map(Into::into).collect())
        };
        let variables = match read("environ") {
            Ok(entries) => settings_among(&entries, redactor),
            Err(reason) => format!("not collected: {reason}").into(),
        };
        // As one line, so that a flag and its value are redacted together.
        let command = read("cmdline").unwrap_or_default().join(" ");
        found.push(json!({"uid": process.uid, "command": command, "variables": variables}));
    }
    if found.is_empty() { Err(format!("no {name} runs on this machine")) } else { Ok(found.into()) }
}

/// Picks Hookway's variables and the proxy's out of an environment, whose other variables can hold anything.
fn settings_among(environment: &[String], redactor: &mut Redactor) -> Value {
    let mut settings = Vec::new();
    for entry in environment {
        let Some((name, value)) = entry.split_once('=') else { continue };
        redactor.learn_variable(name, value);
        let is_proxy = ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"].contains(&name.to_uppercase().as_str());
        if is_proxy || name.starts_with("HOOKWAY_") {
            settings.push(entry.as_str());
        }
    }
    settings.into()
}

/// The values in a YAML file. Its comments are left out, and so is a parser's error, which can quote a line.
fn config_file(path: &Path) -> Result<Value, String> {
    let text = read_text(path).map_err(|error| error.to_string())?;
    yaml::parse(&text).map(Value::from).map_err(|_| format!("{} is not valid YAML", path.display()))
}

async fn output(program: &Path, arguments: &str) -> Result<String, String> {
    let mut command = Command::new(program);
    command.args(arguments.split(' ')).stdin(Stdio::null()).kill_on_drop(true);
    let program = program.display();
    let output = timeout(TIMEOUT, command.output()).await.map_err(|_| format!("{program} did not finish in time"))?;
    let output = output.map_err(|error| format!("cannot run {program}: {}", describe_io_error(&error)))?;
    if output.status.success() && !output.stdout.is_empty() {
        return Ok(String::from_utf8_lossy(&output.stdout).into());
    }
    let stderr = String::from_utf8_lossy(&output.stderr);
    Err(format!("{program} gave nothing ({})", stderr.lines().next().map_or(output.status.to_string(), Into::into)))
}

/// A file's name in the bundle, and the program and the arguments that print it.
const COMMANDS: [(&str, &str, &str); 7] = [
    ("host/uname.txt", "uname", "-a"),
    ("host/rules/ip-rules.txt", "ip", "-4 rule show"),
    ("host/rules/ip6-rules.txt", "ip", "-6 rule show"),
    ("host/rules/ip-routes.txt", "ip", "route show table all"),
    ("host/rules/ip-addresses.txt", "ip", "address show"),
    ("host/logs/hookway.log", "journalctl", "--unit=hookway --lines=2000 --output=short-iso --no-pager --quiet"),
    ("host/logs/agent.log", "journalctl", "--unit=hookway-agent --lines=2000 --output=short-iso --no-pager --quiet"),
];
const TIMEOUT: Duration = Duration::from_secs(10);

//! Running a kubeconfig's `exec` credential plugin. Its arguments and its output are secret, so no error quotes them.

use std::io::{self, IsTerminal};
use std::process::Stdio;
use std::time::{Duration, SystemTime};

use hookway_base::text::describe_io_error;
use hookway_base::yaml;
use k8s_openapi::jiff::Timestamp;
use kube::config::{ExecConfig, ExecInteractiveMode};
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::process::Command;

use super::key_material::KeyPair;

/// What a plugin has returned: a token, a client certificate or both.
pub(super) struct PluginOutput {
    pub(super) token: Option<String>,
    pub(super) key_pair: Option<KeyPair>,
    pub(super) expires: Option<SystemTime>,
}

/// Runs `plugin`. It shares this process's standard error, and its standard input too if that is a terminal.
pub(super) async fn run(plugin: &ExecConfig) -> Result<PluginOutput, String> {
    let program = plugin.command.as_deref().ok_or("the user's exec has no command")?;
    let stdout = match tokio::time::timeout(TIMEOUT, read_stdout(program, plugin)).await {
        Ok(result) => result,
        Err(_) => Err(format!("did not finish in {} minutes", TIMEOUT.as_secs() / 60)),
    };
    stdout.and_then(|stdout| parse(&stdout)).map_err(|problem| format!("the credential plugin {program} {problem}"))
}

async fn read_stdout(program: &str, plugin: &ExecConfig) -> Result<Vec<u8>, String> {
    let is_interactive = plugin.interactive_mode != Some(ExecInteractiveMode::Never) && io::stdin().is_terminal();
    let mut request =
        json!({"kind": "ExecCredential", "apiVersion": plugin.api_version, "spec": {"interactive": is_interactive}});
    if let Some(cluster) = &plugin.cluster {
        request["spec"]["cluster"] = json!(cluster);
    }
    let variables = plugin.env.iter().flatten().filter_map(|entry| Some((entry.get("name")?, entry.get("value")?)));
    let mut child = Command::new(program)
        .args(plugin.args.iter().flatten())
        .envs(variables)
        .env("KUBERNETES_EXEC_INFO", request.to_string())
        .stdin(if is_interactive { Stdio::inherit() } else { Stdio::null() })
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .map_err(|error| explain_failed_start(&error, plugin))?;

    let failed = |error| format!("failed: {}", describe_io_error(&error));
    let mut stdout = Vec::new();
    if let Some(pipe) = child.stdout.take() {
        pipe.take(MAX_OUTPUT_BYTES).read_to_end(&mut stdout).await.map_err(failed)?;
    }
    let status = child.wait().await.map_err(failed)?;
    if status.success() { Ok(stdout) } else { Err(format!("failed with {status}")) }
}

fn explain_failed_start(error: &io::Error, plugin: &ExecConfig) -> String {
    if error.kind() != io::ErrorKind::NotFound {
        return format!("cannot be run: {}", describe_io_error(error));
    }
    let hint = plugin.install_hint.as_deref().unwrap_or("install it, or give its full path, since sudo changes PATH");
    format!("was not found; {}", hint.split_whitespace().collect::<Vec<_>>().join(" "))
}

/// Reads an ExecCredential, which may be JSON or YAML.
fn parse(stdout: &[u8]) -> Result<PluginOutput, String> {
    let documents = yaml::parse_manifests(&String::from_utf8_lossy(stdout)).ok();
    let credential = documents.and_then(|parsed| parsed.as_written.into_iter().next()).unwrap_or_default();
    let field = |name: &str| credential["status"][name].as_str().filter(|text| !text.is_empty());
    let key_pair = match (field("clientCertificateData"), field("clientKeyData")) {
        (Some(chain), Some(key)) => Some(
            KeyPair::parse(chain.as_bytes(), key.as_bytes())
                .map_err(|problem| format!("printed an unusable certificate: {problem}"))?,
        ),
        _ => None,
    };
    if field("token").is_none() && key_pair.is_none() {
        return Err("printed no ExecCredential with a token, or with a certificate and its key".into());
    }
    let expires = field("expirationTimestamp").map(str::parse::<Timestamp>).transpose();
    let expires = expires.map_err(|_| "printed an expirationTimestamp that is not in the format of RFC 3339")?;
    Ok(PluginOutput { token: field("token").map(Into::into), key_pair, expires: expires.map(Into::into) })
}

/// Long enough for a person to sign in with a browser.
const TIMEOUT: Duration = Duration::from_mins(10);
const MAX_OUTPUT_BYTES: u64 = 1 << 20;

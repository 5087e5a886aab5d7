//! `hookway status`: printing the state of the Hookway on this machine, or of all those in a cluster.

pub(super) mod cluster;
pub(super) mod local;
mod replicas;
mod shield;
mod text;

use anyhow::{Context, Result, ensure};
use clap::Args;
use hookway_base::text::one_line;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::kubeconfig::connect_as_administrator;
use super::output::{OutputFormat, print};
use crate::settings::Settings;

/// The flags of `hookway status`.
#[derive(Debug, Args)]
pub(crate) struct StatusCommand {
    /// Show every gateway and agent of the cluster instead. This needs only a kubeconfig
    #[arg(long)]
    cluster: bool,
    /// The format of the report: text or json. Without --cluster, json is the admin server's /status as it is
    #[arg(short, long, value_name = "FORMAT", default_value = "text", hide_possible_values = true)]
    output: OutputFormat,
}

impl StatusCommand {
    pub(super) async fn run(&self, settings: &Settings) -> Result<()> {
        if !self.cluster {
            return print(&format_reply(local::fetch_first(settings).await?, self.output)?);
        }
        ensure!(settings.manifests.is_empty(), "--cluster reads a running cluster, so it cannot take --manifests");
        let connection = connect_as_administrator(settings).await?;
        let summary = cluster::read(&connection.client, &settings.namespace).await?;
        print(&match self.output {
            OutputFormat::Json => terminal_safe_json(&json!(summary)) + "\n",
            OutputFormat::Text => cluster::render(&summary, &settings.namespace),
        })
    }
}

fn format_reply(reply: Value, output: OutputFormat) -> Result<String> {
    match output {
        // The reply is not read into a `Status`, which would lose the keys of a later release.
        OutputFormat::Json => Ok(terminal_safe_json(&reply) + "\n"),
        OutputFormat::Text => {
            let status = serde_json::from_value(reply)
                .context("this version of hookway cannot read the status; see it with --output json")?;
            Ok(text::render(&status, Timestamp::now()))
        }
    }
}

/// `value` as JSON with every control character escaped. JSON itself only requires that of the first 32.
fn terminal_safe_json(value: &Value) -> String {
    let escape = |c: char| {
        let plain = c.to_string();
        if one_line(&plain) == plain { plain } else { format!("\\u{:04x}", u32::from(c)) }
    };
    value.to_string().chars().map(escape).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_escaped_in_both_forms() {
        let reply = json!({"proxy": {"nodesWithoutAgent": ["é\n\x1b[2J\u{9b}\u{202e}"]}});
        let text = format_reply(reply.clone(), OutputFormat::Text).unwrap();
        assert!(text.ends_with("none on é\\n\\u{1b}[2J\\u{9b}\\u{202e}\n"), "{text}");
        let json = terminal_safe_json(&reply);
        assert_eq!(one_line(&json), json);
        assert_eq!(serde_json::from_str::<Value>(&json).unwrap(), reply);
    }

    #[test]
    fn json_passes_on_the_keys_of_a_later_release() {
        let reply = json!({"roles": ["proxy"], "weather": "fine", "proxy": {"webhooks": [{"path": "a-new-path"}]}});
        assert_eq!(format_reply(reply.clone(), OutputFormat::Json).unwrap(), format!("{reply}\n"));
        assert!(format_reply(reply, OutputFormat::Text).is_ok());
    }
}

//! `hookway status`: fetching `/status` from a running Hookway, and printing it.

mod text;

use std::net::{Ipv4Addr, Ipv6Addr};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use hookway_base::net::http::get_json;
use hookway_base::text::one_line;
use k8s_openapi::jiff::Timestamp;
use serde_json::Value;

use super::output::{OutputFormat, print};
use crate::settings::Settings;

/// The flags of `hookway status`.
#[derive(Debug, Args)]
pub(crate) struct StatusCommand {
    /// The format of the report: text, or json for the admin server's /status as it is
    #[arg(short, long, value_name = "FORMAT", default_value = "text", hide_possible_values = true)]
    output: OutputFormat,
}

impl StatusCommand {
    pub(super) async fn run(&self, settings: &Settings) -> Result<()> {
        const REMEDY: &str = "start Hookway on this host, or give the --admin-listen or --config that it runs with";
        let Some(mut address) = settings.admin_listen.address() else {
            bail!("the status comes from the admin server, which is off; give its address with --admin-listen");
        };
        if address.ip().is_unspecified() {
            address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
        }
        let reply = get_json(address, "/status").await;
        let reply = reply.map_err(|problem| anyhow!("no status from {address}: {problem}; {REMEDY}"))?;
        ensure!(reply["roles"].is_array(), "what listens on {address} is not Hookway; {REMEDY}");
        print(&format_reply(reply, self.output)?)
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
    use serde_json::json;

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

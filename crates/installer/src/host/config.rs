//! The text of the host's configuration file: generating the first version, and editing an existing one.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Error, Result, anyhow, ensure};
use hookway_base::config::{DEFAULT_DNS, is_key_for};
use hookway_base::{files, yaml};
use serde_json::{Map, Value, json};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::options::{HostInstall, HostOptions};
use crate::api_endpoints::ApiEndpoints;
use crate::dns_upstream::without_copied_nameservers;
use crate::machine::Machine;
use crate::paths::{CONFIG, KUBECONFIG, SIDECAR_DIR};
use crate::registration::{self, RegistrationOwner};
use crate::resolver::{self, HostResolver};
use crate::systemd::HOST_UNIT;

/// The text that the configuration file should have. An existing file belongs to the operator, so only `--capture`
/// and `--role` change what they have set.
pub(super) async fn text_to_install(
    install: &HostInstall,
    options: &HostOptions,
    machine: &Machine,
    endpoints: &ApiEndpoints,
    resolver: &HostResolver,
    host_ip: Option<IpAddr>,
) -> Result<String> {
    if machine.locate(CONFIG).exists() {
        let mut text = without_copied_nameservers(machine, files::read_text(&machine.locate(CONFIG))?);
        for (key, value) in [("role", &options.roles), ("capture", &install.capture)] {
            if let Some(value) = value {
                text = with_setting(&text, key, value)?;
            }
        }
        return Ok(text);
    }

    let capture = match &install.capture {
        Some(capture) => capture,
        None if needs_capture(install, endpoints).await => "webhooks",
        None => {
            machine.say(
                "This host's API server reaches its Services already, so capture stays off. \
                 To turn it on, run this again with --capture webhooks.",
            );
            "off"
        }
    };
    let dns_listen = choose_dns_listen(machine, resolver, host_ip);
    let mut role = options.roles.as_deref();
    if role.is_none() && registration::owner(&endpoints.primary.client).await? == Some(RegistrationOwner::Other) {
        machine.say("The cluster has an injector already, so this host runs none.");
        role = Some("dns,proxy");
    }
    // Left to itself, Hookway guesses its address at each start. That could happen before the network is up, or pick a
    // virtual address that later moves to another host.
    let advertise = host_ip.filter(|ip| endpoints.addresses.iter().any(|server| server.ip() == *ip));
    let ca_dir = install.ca_dir.as_ref().map(std::path::absolute).transpose()?;

    let settings = [
        ("role", json!(role)),
        ("kubeconfig", json!(KUBECONFIG)),
        ("capture", json!(capture)),
        ("advertise", json!(advertise)),
        ("sidecar-dir", json!(SIDECAR_DIR)),
        ("namespace", json!(install.namespace)),
        ("cluster-domain", json!(install.domain.as_str())),
        ("ca-dir", json!(ca_dir)),
        ("dns-listen", json!(dns_listen)),
    ];
    let settings: Map<_, _> =
        settings.into_iter().filter(|(_, value)| !value.is_null()).map(|(key, value)| (key.into(), value)).collect();
    let text = yaml::to_text(&settings.into()).map_err(Error::msg)?;
    Ok(format!("# The keys are the flags of `hookway --help`.\n{text}"))
}

/// Whether the API server on this host cannot reach Services without capture.
async fn needs_capture(install: &HostInstall, endpoints: &ApiEndpoints) -> bool {
    if install.api_server.as_ref().is_some_and(|server| server.uses_our_socket) {
        return false;
    }
    if let Some(reaches_services) = install.reaches_services {
        return !reaches_services;
    }
    // No webhook shows whether ClusterIPs work on this host, so try that of the API server's own Service.
    let Some(cluster_ip) = endpoints.cluster_ip else { return true };
    let connected = timeout(CLUSTER_IP_TIMEOUT, TcpStream::connect((cluster_ip, 443))).await;
    !matches!(connected, Ok(Ok(_)))
}

/// The first value of `dns-listen`, or `None` if the default will do.
fn choose_dns_listen(machine: &Machine, resolver: &HostResolver, host_ip: Option<IpAddr>) -> Option<String> {
    if resolver.has_kubelet
        && let Some(address) = host_ip.and_then(resolver::dns_address_for_pods)
        && resolver.check_can_use(Some(address)).is_ok()
    {
        return Some(address.to_string());
    }
    // If the unit is installed, it may be Hookway itself that has the address.
    if !machine.journal.services.contains(HOST_UNIT.name) && resolver::is_in_use(DEFAULT_DNS) {
        machine.say(format_args!(
            "Another program has {DEFAULT_DNS}, so DNS stays off. To turn it on, set dns-listen in {CONFIG}."
        ));
        return Some("off".into());
    }
    None
}

/// Returns `config` with the key of `flag` set to `value`.
///
/// The edit works on lines, to keep the operator's comments. YAML has forms for which that goes wrong, so the result is
/// parsed and compared with what it should be.
fn with_setting(config: &str, flag: &str, value: &str) -> Result<String> {
    let mut expected = entries(config)?;
    let setting = format!("{flag}: {value}");
    let wanted = entries(&setting)?;
    if wanted.iter().all(|entry| expected.contains(entry)) {
        return Ok(config.into());
    }
    let sets_flag = |line: &str| {
        line.split_once(':').is_some_and(|(key, _)| is_key_for(key.trim_end().trim_matches(['"', '\'']), flag))
    };
    let lines = config.lines().filter(|line| !sets_flag(line)).chain([setting.as_str()]);
    let edited: String = lines.map(|line| format!("{line}\n")).collect();

    expected.retain(|(key, _)| !is_key_for(key, flag));
    expected.extend(wanted);
    ensure!(
        entries(&edited).is_ok_and(|found| found == expected),
        "{CONFIG} is in a form that --{flag} cannot edit; \
         set `{setting}` there yourself, and run this again without the flag"
    );
    Ok(edited)
}

/// The top-level keys of `config` and their values, in order.
fn entries(config: &str) -> Result<Vec<(String, Value)>> {
    let documents = yaml::parse(config).map_err(|problem| anyhow!("{CONFIG}: {problem}"))?;
    Ok(documents.iter().filter_map(Value::as_object).flat_map(Clone::clone).collect())
}

const CLUSTER_IP_TIMEOUT: Duration = Duration::from_secs(2);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn capture_is_replaced_however_it_is_spelled_and_nothing_else_changes() {
        for line in ["capture: off", "Capture: off", "\"capture\" : off # mine", ""] {
            let edited = with_setting(&format!("# note\n{line}\ncapture-uid: any"), "capture", "all").unwrap();
            assert_eq!(edited.replace("\n\n", "\n"), "# note\ncapture-uid: any\ncapture: all\n");
        }
        for config in ["namespace: a\ncapture:\n  webhooks\n", "{\"capture\": \"off\"}"] {
            assert!(
                with_setting(config, "capture", "all").unwrap_err().to_string().contains("cannot edit"),
                "{config}"
            );
        }
    }
}

//! The host's configuration file: writing the first, and reading what the operator has made of it.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use anyhow::{Error, Result, anyhow, bail, ensure};
use hookway_base::config::{DEFAULT_DNS, is_key_for, is_off};
use hookway_base::yaml;
use hookway_cluster::ClusterDomain;
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::{CONFIG, Host, KUBECONFIG, SIDECARS};
use crate::api_endpoints::ApiEndpoints;
use crate::machine::Machine;
use crate::resolver::{self, Resolver};
use crate::systemd::{HOST, is_hidden};
use crate::{DEFAULT_NAMESPACE, registration};

/// The settings in a configuration that bear on the install.
pub(super) struct Settings {
    pub(super) namespace: String,
    pub(super) domain: String,
    pub(super) dns: Option<SocketAddr>,
    pub(super) serves_dns: bool,
    pub(super) captures: bool,
    pub(super) ca_dir: Option<String>,
    pub(super) has_own_ca: bool,
}

impl Settings {
    pub(super) fn read(config: &str) -> Result<Self> {
        let entries = entries(config)?;
        let get = |flag: &str| {
            let (_, value) = entries.iter().find(|(key, _)| is_key_for(key, flag))?;
            (!value.is_null()).then(|| value.as_str().map_or_else(|| value.to_string(), String::from))
        };
        // The unit's working directory is the root.
        let ca_dir = get("ca-dir").map(|folder| Path::new("/").join(folder));
        if let Some(folder) = ca_dir.as_ref().filter(|folder| is_hidden(folder)) {
            bail!("Hookway's unit cannot see {}; move the CA to a folder such as /etc/hookway/ca", folder.display());
        }
        let has_dns_role = get("role")
            .is_none_or(|roles| roles.split(|c: char| !c.is_alphabetic()).any(|role| ["all", "dns"].contains(&role)));
        Ok(Self {
            namespace: get("namespace").unwrap_or(DEFAULT_NAMESPACE.into()),
            domain: get("cluster-domain").unwrap_or(ClusterDomain::default().to_string()),
            dns: get("dns-listen")
                .map_or(Some(DEFAULT_DNS), |listen| listen.replace("localhost", "127.0.0.1").parse().ok()),
            serves_dns: has_dns_role && get("dns-listen").is_none_or(|listen| !is_off(&listen)),
            ca_dir: ca_dir.map(|folder| folder.to_string_lossy().into()),
            captures: get("capture").is_some_and(|capture| !is_off(&capture)),
            has_own_ca: get("ca-dir").or(get("tls-cert-file")).is_some(),
        })
    }
}

impl Host {
    /// An existing configuration is the operator's, and changes only in what they ask for now.
    pub(super) async fn config(
        &self,
        machine: &Machine,
        endpoints: &ApiEndpoints,
        resolver: &Resolver,
        address: Option<IpAddr>,
    ) -> Result<String> {
        if machine.locate(CONFIG).exists() {
            let existing = yaml::read_text(&machine.locate(CONFIG))?;
            let Some(capture) = &self.capture else { return Ok(existing) };
            return with_capture(&existing, capture);
        }
        let capture = match &self.capture {
            Some(capture) => capture,
            None if self.needs_capture(endpoints).await => "webhooks",
            None => {
                machine.say("This host's API server reaches its Services already, so capture stays off. To turn it on, run this again with --capture webhooks.");
                "off"
            }
        };
        let dns = address.filter(|_| resolver.has_kubelet).and_then(resolver::address_for_pods);
        let mut dns = json!(dns.filter(|dns| resolver.may_ask(Some(*dns)).is_ok()));
        if dns.is_null() && !machine.journal.services.contains(HOST.name) && resolver::is_taken(DEFAULT_DNS) {
            machine.say(format_args!(
                "Another program has {DEFAULT_DNS}, so DNS stays off. To turn it on, set dns-listen in {CONFIG}."
            ));
            dns = "off".into();
        }
        let has_chart_injector = registration::is_foreign(&endpoints.own.client).await?;
        if has_chart_injector {
            machine.say("The cluster has an injector already, so this host runs none.");
        }
        let settings = [
            ("role", json!(has_chart_injector.then_some("dns,proxy"))),
            ("kubeconfig", json!(KUBECONFIG)),
            ("capture", json!(capture)),
            // A guess at each start could come before the network, or fall on a virtual address that later moves.
            ("advertise", json!(address.filter(|ip| endpoints.addresses.iter().any(|server| server.ip() == *ip)))),
            ("sidecar-dir", json!(SIDECARS)),
            ("namespace", json!(self.namespace)),
            ("cluster-domain", json!(self.domain.as_str())),
            ("ca-dir", json!(self.ca_dir.as_ref().map(std::path::absolute).transpose()?)),
            ("dns-listen", dns),
            ("dns-upstream", json!(Some(&resolver.nameservers).filter(|servers| !servers.is_empty()))),
        ];
        let settings =
            settings.into_iter().filter(|(_, value)| !value.is_null()).map(|(key, value)| (key.to_owned(), value));
        Ok(format!(
            "# The keys are the flags of `hookway --help`.\n{}",
            yaml::to_text(&Value::from_iter(settings)).map_err(Error::msg)?
        ))
    }

    /// With no webhook to go by, the API server's own Service shows whether ClusterIPs work here.
    async fn needs_capture(&self, endpoints: &ApiEndpoints) -> bool {
        match (self.reaches_services, endpoints.cluster_ip) {
            _ if self.api_server.as_ref().is_some_and(|server| server.uses_our_socket) => false,
            (Some(reaches), _) => !reaches,
            (None, Some(ip)) => {
                !matches!(timeout(Duration::from_secs(2), TcpStream::connect((ip, 443))).await, Ok(Ok(_)))
            }
            (None, None) => true,
        }
    }
}

/// Edits by lines, to keep the operator's comments. The result is read back, since YAML has forms that defeat that.
fn with_capture(config: &str, capture: &str) -> Result<String> {
    let is_capture = |key: &str| is_key_for(key, "capture");
    let sets_it =
        |line: &str| line.split_once(':').is_some_and(|(key, _)| is_capture(key.trim_end().trim_matches(['"', '\''])));
    let setting = format!("capture: {capture}");
    let lines = config.lines().filter(|line| !sets_it(line)).chain([setting.as_str()]);
    let edited = String::from_iter(lines.map(|line| format!("{line}\n")));

    let mut expected = entries(config)?;
    expected.retain(|(key, _)| !is_capture(key));
    expected.extend(entries(&setting)?);
    ensure!(
        entries(&edited).is_ok_and(|found| found == expected),
        "{CONFIG} is in a form that --capture cannot edit; set `{setting}` there yourself, and run this again without the flag"
    );
    Ok(edited)
}

fn entries(config: &str) -> Result<Vec<(String, Value)>> {
    let documents = yaml::documents::<Value>(config).map_err(|problem| anyhow!("{CONFIG}: {problem}"))?;
    Ok(documents.iter().filter_map(Value::as_object).flat_map(Clone::clone).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dns_is_served_only_in_its_role() {
        let serves = |config| Settings::read(config).unwrap().serves_dns;
        assert!(["capture: all", "role:", "role: dns,proxy", "role: [proxy, all]"].into_iter().all(serves));
        assert!(!["role: proxy,injector", "role: [proxy]", "dnsListen: off"].into_iter().any(serves));
    }

    #[test]
    fn the_dns_address_is_the_one_that_the_binary_binds() {
        let dns = |config| Settings::read(config).unwrap().dns.map(|dns| dns.to_string()).unwrap_or_default();
        assert_eq!(
            ["", "dns-listen: localhost:53", "dns-listen: off"].map(dns),
            ["127.0.0.153:53", "127.0.0.1:53", ""]
        );
    }

    #[test]
    fn a_ca_folder_must_be_one_that_the_unit_sees() {
        let folder = |config| Settings::read(config).map(|settings| settings.ca_dir).map_err(|error| error.to_string());
        assert_eq!([folder("ca-dir: /srv/ca"), folder("ca-dir:")], [Ok(Some("/srv/ca".into())), Ok(None)]);
        assert!(folder("ca-dir: /home/me/ca").unwrap_err().contains("cannot see /home/me/ca"));
    }

    #[test]
    fn capture_is_replaced_however_it_is_spelled_and_nothing_else_changes() {
        for line in ["capture: off", "Capture: off", "\"capture\" : off # mine", ""] {
            let edited = with_capture(&format!("# note\n{line}\ncapture-uid: any"), "all").unwrap();
            assert_eq!(edited.replace("\n\n", "\n"), "# note\ncapture-uid: any\ncapture: all\n");
        }
        for config in ["namespace: a\ncapture:\n  webhooks\n", "{\"capture\": \"off\"}"] {
            assert!(with_capture(config, "all").unwrap_err().to_string().contains("cannot edit"), "{config}");
        }
    }
}

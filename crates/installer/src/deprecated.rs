//! The exports of an earlier release that have been replaced.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use hookway_base::config::{DEFAULT_DNS, is_key_for, is_off};
use hookway_base::yaml;
use hookway_cluster::{ClusterDomain, well_known};
use serde_json::Value;

use crate::{
    AdminAddresses, AgentInstall, AgentOptions, HostInstall, HostOptions, HostSettings, Machine, ProcessCommand,
    SettingsParser,
};

#[deprecated(note = "moved to `hookway_cluster::well_known`")]
pub const DEFAULT_NAMESPACE: &str = well_known::DEFAULT_NAMESPACE;

#[deprecated(note = "renamed to `AgentInstall`")]
pub type Agent = AgentInstall;

#[deprecated(note = "renamed to `HostInstall`")]
pub type Host = HostInstall;

impl AgentInstall {
    #[deprecated(note = "use `run`, which reads the settings as Hookway itself does")]
    pub async fn install(self, machine: &mut Machine) -> Result<()> {
        self.run(machine, &ApproximateParser { admin_port: 15021 }, &AgentOptions::default()).await
    }
}

impl HostInstall {
    #[deprecated(note = "use `run`, which reads the settings as Hookway itself does")]
    pub async fn install(&self, machine: &mut Machine) -> Result<()> {
        self.run(machine, &ApproximateParser { admin_port: well_known::DEFAULT_ADMIN_PORT }, &HostOptions::default())
            .await
    }
}

/// The rough reading of the settings that `install` has always made, for callers that supply no parser. The binary does
/// not use it.
struct ApproximateParser {
    /// The admin port of the unit as it is shipped.
    admin_port: u16,
}

impl SettingsParser for ApproximateParser {
    fn admin_addresses(&self, _: &ProcessCommand) -> Result<AdminAddresses> {
        Ok(AdminAddresses { tcp: Some(([127, 0, 0, 1], self.admin_port).into()), socket: None })
    }

    fn parse_config(&self, path: &Path, text: &str) -> Result<HostSettings> {
        let documents = yaml::parse(text).map_err(|problem| anyhow!("{}: {problem}", path.display()))?;
        let get = |flag: &str| {
            let mut entries = documents.iter().filter_map(Value::as_object).flatten();
            match entries.find(|(key, _)| is_key_for(key, flag))?.1 {
                Value::Null => None,
                Value::String(text) => Some(text.clone()),
                other => Some(other.to_string()),
            }
        };
        let roles = get("role").unwrap_or("all".into());
        let runs = |wanted| roles.split(|c: char| !c.is_alphabetic()).any(|role| role == "all" || role == wanted);
        let dns_address = match get("dns-listen") {
            _ if !runs("dns") => None,
            Some(address) if is_off(&address) => None,
            // The only valid form that this cannot parse is `:PORT`, which stands for every address.
            Some(address) => address.replace("localhost", "127.0.0.1").parse().ok().or(Some(([0; 4], 53).into())),
            None => Some(DEFAULT_DNS),
        };
        Ok(HostSettings {
            namespace: get("namespace").unwrap_or(well_known::DEFAULT_NAMESPACE.into()),
            cluster_domain: get("cluster-domain").unwrap_or(ClusterDomain::default().to_string()),
            dns_address,
            captures: get("capture").is_some_and(|capture| !is_off(&capture)),
            ca_dir: get("ca-dir").map(PathBuf::from),
            has_own_ca: get("ca-dir").or(get("tls-cert-file")).is_some(),
            ca_file: get("tls-cert-file").and(get("ca-file")).map(PathBuf::from),
            runs_proxy: runs("proxy"),
            accepts_agents: runs("proxy"),
            registers_injector: runs("injector"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_that_listens_on_every_address_still_serves_dns() {
        let parser = ApproximateParser { admin_port: 0 };
        let dns_address = |config| parser.parse_config(Path::new("config.yaml"), config).unwrap().dns_address;
        assert!(dns_address("dns-listen: ':53'").unwrap().ip().is_unspecified());
        assert_eq!(dns_address("dns-listen: localhost:53"), "127.0.0.1:53".parse().ok());
        assert_eq!(dns_address("dns-listen: off"), None);
    }
}

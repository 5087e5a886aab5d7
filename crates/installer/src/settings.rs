//! The settings of a unit that the installer needs to know.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use hookway_base::config::{DEFAULT_DNS, is_key_for, is_off};
use hookway_base::yaml;
use hookway_cluster::ClusterDomain;
use hookway_cluster::well_known::DEFAULT_NAMESPACE;
use serde_json::Value;

use crate::paths::CONFIG;

/// The settings in the host's configuration file that affect an install.
pub(crate) struct HostSettings {
    /// The value of `namespace`.
    pub(crate) namespace: String,
    /// The value of `cluster-domain`.
    pub(crate) cluster_domain: String,
    /// The address on which the host serves DNS over UDP and TCP. It is `None` if the host does not.
    pub(crate) dns_address: Option<SocketAddr>,
    /// Whether `capture` is on.
    pub(crate) captures: bool,
    /// The value of `ca-dir`, which may be relative to the unit's working directory.
    pub(crate) ca_dir: Option<PathBuf>,
    /// Whether the operator supplies the CA or the certificates, so that no CA is kept in a Secret.
    pub(crate) has_own_ca: bool,
}

impl HostSettings {
    pub(crate) fn read(config: &str) -> Result<Self> {
        let documents = yaml::parse(config).map_err(|problem| anyhow!("{CONFIG}: {problem}"))?;
        let get = |flag: &str| {
            let mut entries = documents.iter().filter_map(Value::as_object).flatten();
            match entries.find(|(key, _)| is_key_for(key, flag))?.1 {
                Value::Null => None,
                Value::String(text) => Some(text.clone()),
                other => Some(other.to_string()),
            }
        };
        let roles = get("role").unwrap_or("all".into());
        let has_dns_role = roles.split(|c: char| !c.is_alphabetic()).any(|role| role == "all" || role == "dns");
        let dns_address = match get("dns-listen") {
            _ if !has_dns_role => None,
            Some(address) => address.replace("localhost", "127.0.0.1").parse().ok(),
            None => Some(DEFAULT_DNS),
        };
        Ok(Self {
            namespace: get("namespace").unwrap_or(DEFAULT_NAMESPACE.into()),
            cluster_domain: get("cluster-domain").unwrap_or(ClusterDomain::default().to_string()),
            dns_address,
            captures: get("capture").is_some_and(|capture| !is_off(&capture)),
            ca_dir: get("ca-dir").map(PathBuf::from),
            has_own_ca: get("ca-dir").or(get("tls-cert-file")).is_some(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dns_address(config: &str) -> Option<String> {
        HostSettings::read(config).unwrap().dns_address.map(|address| address.to_string())
    }

    #[test]
    fn dns_is_served_only_in_its_role() {
        for config in ["capture: all", "role:", "role: dns,proxy", "role: [proxy, all]"] {
            assert!(dns_address(config).is_some(), "{config}");
        }
        for config in ["role: proxy,injector", "role: [proxy]", "dnsListen: off"] {
            assert_eq!(dns_address(config), None, "{config}");
        }
    }

    #[test]
    fn the_dns_address_is_the_one_that_the_binary_binds() {
        assert_eq!(dns_address("").unwrap(), "127.0.0.153:53");
        assert_eq!(dns_address("dns-listen: localhost:53").unwrap(), "127.0.0.1:53");
        assert_eq!(dns_address("dns-listen: off"), None);
    }
}

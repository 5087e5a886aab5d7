//! Telling the installer what a unit's settings mean, by the parser that the unit itself uses.

use std::path::Path;

use anyhow::{Error, Result};
use hookway_base::config::DEFAULT_DNS;
use hookway_installer::{HostSettings, SettingsParser};

use super::flags::Settings;
use super::layers;
use super::values::Role;

/// Hookway's own parser of settings, in the form that the installer takes.
pub(crate) struct FlagParser;

impl SettingsParser for FlagParser {
    fn parse_config(&self, path: &Path, text: &str) -> Result<HostSettings> {
        // The other keys are left for the unit to check. Some can only be checked there: under `--root`, the users that
        // `capture-uid` names are not those of this host.
        let flags = ["role", "namespace", "cluster-domain", "dns-listen", "capture", "ca-dir", "tls-cert-file"];
        let settings: Settings = layers::parse_some_keys(path, text, &flags).map_err(Error::msg)?;
        let dns_address = match &settings.dns_listen {
            _ if !settings.runs(Role::Dns) => None,
            Some(dns_listen) => dns_listen.address(),
            None => Some(DEFAULT_DNS),
        };
        Ok(HostSettings {
            dns_address,
            captures: settings.capture_scope().is_some(),
            has_own_ca: settings.ca_dir.is_some() || settings.tls_cert_file.is_some(),
            cluster_domain: settings.cluster_domain.to_string(),
            namespace: settings.namespace,
            ca_dir: settings.ca_dir,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_config(text: &str) -> Result<HostSettings> {
        FlagParser.parse_config(Path::new("config.yaml"), text)
    }

    fn dns_address(config: &str) -> Option<String> {
        parse_config(config).unwrap().dns_address.map(|address| address.to_string())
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

    #[test]
    fn a_ca_dir_with_no_value_is_not_set() {
        assert_eq!(parse_config("ca-dir: /srv/ca").unwrap().ca_dir, Some("/srv/ca".into()));
        assert_eq!(parse_config("ca-dir:").unwrap().ca_dir, None);
    }

    #[test]
    fn only_the_keys_that_affect_an_install_are_checked() {
        assert!(parse_config("no-such-key: 1\ncapture-uid: no-such-user\ncapture: all").unwrap().captures);
        let error = parse_config("dns-listen: 53").unwrap_err().to_string();
        assert!(error.starts_with("config.yaml: invalid value '53'"), "{error}");
    }
}

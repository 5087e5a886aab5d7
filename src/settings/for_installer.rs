//! Telling the installer what a unit's settings mean, by the parser that the unit itself uses.

use std::path::Path;

use anyhow::{Error, Result};
use clap::CommandFactory;
use hookway_base::config::DEFAULT_DNS;
use hookway_installer::{AdminAddresses, HostSettings, ProcessCommand, SettingsParser};
use hookway_proxy::RouteMode;

use super::flags::Settings;
use super::layers::{self, MergedArguments};
use super::values::Role;

/// Hookway's own parser of settings, in the form that the installer takes.
pub(crate) struct FlagParser;

impl SettingsParser for FlagParser {
    fn parse_config(&self, path: &Path, text: &str) -> Result<HostSettings> {
        // The other keys are left for the unit to check. Some can only be checked there: under `--root`, the users that
        // `capture-uid` names are not those of this host.
        let flags = [
            "role",
            "namespace",
            "cluster-domain",
            "dns-listen",
            "capture",
            "ca-dir",
            "tls-cert-file",
            "ca-file",
            "route",
            "tunnel-listen",
            "injector-registration",
        ];
        let settings: Settings = layers::parse_some_keys(path, text, &flags).map_err(Error::msg)?;
        let dns_address = match &settings.dns_listen {
            _ if !settings.runs(Role::Dns) => None,
            Some(dns_listen) => dns_listen.address(),
            None => Some(DEFAULT_DNS),
        };
        let runs_proxy = settings.runs(Role::Proxy);
        let has_tunnel_listener = match &settings.tunnel_listen {
            Some(tunnel_listen) => tunnel_listen.address().is_some(),
            None => !matches!(settings.route(), RouteMode::Direct),
        };
        Ok(HostSettings {
            dns_address,
            runs_proxy,
            accepts_agents: runs_proxy && has_tunnel_listener,
            registers_injector: settings.runs(Role::Injector) && settings.injector_registration,
            captures: runs_proxy && settings.capture_scope().is_some(),
            has_own_ca: settings.ca_dir.is_some() || settings.tls_cert_file.is_some(),
            cluster_domain: settings.cluster_domain.to_string(),
            namespace: settings.namespace,
            ca_dir: settings.ca_dir,
            ca_file: settings.tls_cert_file.and(settings.ca_file),
        })
    }

    fn admin_addresses(&self, command: &ProcessCommand) -> Result<AdminAddresses> {
        let variable = |name: &str| command.environment.get(name).filter(|value| !value.is_empty()).cloned();
        let merged =
            MergedArguments::merge(&Settings::command(), command.arguments.clone(), &variable, &command.working_dir);
        let settings: Settings = merged.and_then(|merged| merged.parse()).map_err(Error::msg)?;
        Ok(AdminAddresses {
            tcp: settings.admin_listen.address(),
            socket: settings.admin_socket.map(|path| command.working_dir.join(path)),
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

    /// The admin addresses of `unit`, with `config` as its configuration file, and `variables` from a drop-in.
    fn admin_addresses(unit: &str, config: &str, variables: &[(&str, &str)]) -> AdminAddresses {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("config.yaml"), config).unwrap();
        let command_line = unit.lines().find_map(|line| line.strip_prefix("ExecStart=")).unwrap();
        let command = ProcessCommand {
            arguments: command_line.replace("/etc/hookway/", "").split(' ').map(Into::into).collect(),
            environment: variables.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect(),
            working_dir: dir.path().into(),
        };
        FlagParser.admin_addresses(&command).unwrap()
    }

    #[test]
    fn the_hosts_admin_server_follows_the_file_and_the_environment() {
        let unit = include_str!("../../deploy/hookway.service");
        let tcp = |config, variables| admin_addresses(unit, config, variables).tcp.map(|address| address.to_string());
        assert_eq!(tcp("", &[]).unwrap(), format!("127.0.0.1:{}", hookway_cluster::well_known::DEFAULT_ADMIN_PORT));
        assert_eq!(tcp("adminListen: 192.0.2.10:16000", &[]).unwrap(), "192.0.2.10:16000");
        assert_eq!(tcp("admin-listen: off", &[]), None);
        assert_eq!(tcp("admin-listen: off", &[("HOOKWAY_ADMIN_LISTEN", "0.0.0.0:1")]).unwrap(), "0.0.0.0:1");
    }

    #[test]
    fn the_agents_admin_server_follows_its_command_line_first() {
        let unit = include_str!("../../deploy/hookway-agent.service");
        let variables = [("HOOKWAY_ADMIN_LISTEN", "127.0.0.1:1"), ("HOOKWAY_ADMIN_SOCKET", "/run/admin.sock")];
        let expected = AdminAddresses { tcp: "127.0.0.1:15021".parse().ok(), socket: Some("/run/admin.sock".into()) };
        assert_eq!(admin_addresses(unit, "", &variables), expected);
        assert_eq!(admin_addresses(&unit.replace("15021", "16000"), "", &[]).tcp, "127.0.0.1:16000".parse().ok());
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

//! `hookway install host`.

mod bootstrap;
mod config;
mod instructions;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use hookway_base::host;
use hookway_base::text::shell_word;
use hookway_cluster::ClusterDomain;
use hookway_cluster::api::Connection;

use self::bootstrap::Bootstrap;
use self::config::Settings;
use crate::api_endpoints::ApiEndpoints;
use crate::journal::Undo;
use crate::machine::Machine;
use crate::rbac::RbacObjects;
use crate::resolver::{self, Resolver};
use crate::systemd::{HOST, check_readable};

pub struct Host {
    pub admin: Connection,
    /// The administrator's, if it was named.
    pub kubeconfig: Option<PathBuf>,
    pub namespace: String,
    pub domain: ClusterDomain,
    /// The operator's own CA, which is then never published in a Secret.
    pub ca_dir: Option<PathBuf>,
    /// The operator's choice of `capture`.
    pub capture: Option<String>,
    /// Whether the API server reaches the Services that it calls. `None` if none shows it.
    pub reaches_services: Option<bool>,
    pub api_server: Option<LocalApiServer>,
    /// Also write the API server's egress configuration.
    pub egress: bool,
    /// How long to wait for writes to work.
    pub wait: Duration,
    /// Where agents connect.
    pub tunnel_port: u16,
}

/// What is known of the API server on this host.
pub struct LocalApiServer {
    pub definition: Option<PathBuf>,
    pub is_static_pod: bool,
    pub uid: u32,
    /// The file that its `--egress-selector-config-file` names.
    pub egress_file: Option<PathBuf>,
    /// The same in its definition, which can differ until it restarts.
    pub next_egress_file: Option<PathBuf>,
    pub uses_our_socket: bool,
}

pub(crate) const CONFIG: &str = "/etc/hookway/config.yaml";
pub(crate) const KUBECONFIG: &str = "/etc/hookway/kubeconfig";
pub(crate) const EGRESS_FILE: &str = "/etc/hookway/egress-selector.yaml";
/// An uninstall turns this off on its way.
pub(crate) const REGISTRATION_VARIABLE: &str = "HOOKWAY_INJECTOR_REGISTRATION";

impl Host {
    pub async fn install(&self, machine: &mut Machine) -> Result<()> {
        ensure!(
            !self.egress || self.api_server.as_ref().is_none_or(|server| server.uid == 0),
            "the egress socket admits only root, and the API server runs as another user; leave out --egress, and capture will carry its calls"
        );
        RbacObjects { namespace: &self.namespace }.check_rights(&self.admin.client).await?;
        let (endpoints, resolver) = (ApiEndpoints::find(&self.admin).await?, Resolver::of(machine));
        endpoints.own.check_is_cluster_of(machine)?;
        let own_addresses = host::addresses()?;
        let advertised = endpoints.addresses.iter().map(SocketAddr::ip).find(|ip| own_addresses.contains(ip));
        let address = advertised.or_else(|| host::reachable_address(endpoints.addresses.first().copied(), true));
        let config = self.config(machine, &endpoints, &resolver, address).await?;
        let settings = Settings::read(&config)?;
        ensure!(
            !machine.is_live()
                || !settings.captures
                || ["/usr/sbin/nft", "/sbin/nft", "/usr/bin/nft"].iter().any(|path| Path::new(path).exists()),
            "capture needs the nft program; install the nftables package, or use --capture off"
        );

        if let Some(folder) = settings.ca_dir.as_ref().filter(|_| !machine.has_own_root()) {
            check_readable(Path::new(folder))?;
            let files = Path::new(folder).read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
            let mut pems = files.filter(|path| path.extension().is_some_and(|end| end == "crt" || end == "key"));
            pems.try_for_each(|path| check_readable(&path))?;
        }

        machine.journal.namespace = Some(settings.namespace.clone());
        let mut is_changed = HOST.install(machine)?;
        is_changed |= machine.write_editable(CONFIG, &config)?;
        machine.create_dir(SIDECARS, 0o755, Undo::RemoveIfEmpty)?;
        if let Some(folder) = &settings.ca_dir {
            machine.create_dir(folder, 0o700, Undo::RemoveIfEmpty)?;
        }
        is_changed |= HOST.set_writable(machine, settings.ca_dir.as_deref())?;
        is_changed |= HOST.set_variable(machine, REGISTRATION_VARIABLE, None)?;
        if self.egress && machine.is_edited(EGRESS_FILE) {
            machine.say(format_args!("keep {EGRESS_FILE}, which has been edited"));
        } else if self.egress {
            machine.write_over_edits(EGRESS_FILE, include_str!("../../../../deploy/egress-selector.yaml"))?;
        }
        if !settings.serves_dns || resolver.nameserver(settings.dns).is_err() {
            resolver::restore(machine).await?;
        }
        Bootstrap { host: self, machine, endpoints: &endpoints, settings: &settings, is_changed }
            .until_writes_work(address)
            .await?;

        HOST.report(machine).await;
        match resolver.may_ask(settings.dns) {
            _ if !settings.serves_dns => machine.say("The resolver is left alone, since this host serves no DNS."),
            Ok(dns) => {
                let is_changed = resolver.use_hookway(machine, dns, &settings.domain).await?;
                if is_changed && self.api_server.as_ref().is_some_and(|server| server.is_static_pod) {
                    machine.say(instructions::RESTART_STATIC_POD);
                }
            }
            Err(why) => machine.say(format_args!(
                "The resolver is left alone, since {why}. Only webhooks with a url of *.svc need it; see docs/reference/dns.md."
            )),
        }
        if self.egress {
            machine.say(instructions::egress(self.api_server.as_ref()));
        }
        machine.say(instructions::next_steps(&settings.namespace, &self.flags(&settings), settings.has_own_ca));
        Ok(())
    }

    /// What makes another host's install like this one.
    fn flags(&self, settings: &Settings) -> String {
        let kubeconfig = self.kubeconfig.as_ref().map(|path| path.to_string_lossy());
        let flags = [
            ("kubeconfig", kubeconfig.as_deref()),
            (
                "cluster-domain",
                Some(settings.domain.as_str()).filter(|domain| *domain != ClusterDomain::default().as_str()),
            ),
            ("ca-dir", settings.ca_dir.as_deref()),
            ("capture", self.capture.as_deref()),
        ];
        let flags = flags.into_iter().filter_map(|(flag, value)| Some(format!(" --{flag} {}", shell_word(value?))));
        String::from_iter(flags) + if self.egress { " --egress" } else { "" }
    }
}

const SIDECARS: &str = "/etc/hookway/sidecars";

//! `hookway install host`: setting Hookway up on a control-plane host.

mod bootstrap;
mod cluster_writes;
mod config;
mod instructions;
mod options;

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use hookway_base::host;

use self::bootstrap::Bootstrap;
pub use self::options::{HostInstall, HostOptions, LocalApiServer};
use crate::api_endpoints::ApiEndpoints;
use crate::binary::Binary;
use crate::journal::Undo;
use crate::kubeconfig::InstalledKubeconfig;
use crate::machine::Machine;
use crate::paths::{CONFIG, EGRESS_FILE, SIDECAR_DIR};
use crate::rbac::RbacObjects;
use crate::resolver::{self, HostResolver, ResolverConflict};
use crate::settings::{HostSettings, SettingsParser};
use crate::systemd::{HOST_UNIT, REGISTRATION_VARIABLE, SYSTEMD_PATH};
use crate::{readiness, registration, sandbox};

impl HostInstall {
    /// Installs or upgrades Hookway on `machine`, starts it, and prints what the operator has to do next.
    pub async fn run(&self, machine: &mut Machine, parser: &dyn SettingsParser, options: &HostOptions) -> Result<()> {
        // First look and check, so that a mistake is reported before anything has changed.
        ensure!(
            !self.egress || self.api_server.as_ref().is_none_or(|server| server.uid == 0),
            "the egress socket admits only root, and the API server runs as another user; \
             leave out --egress, and capture will proxy its calls"
        );
        RbacObjects { namespace: &self.namespace }.ensure_administrator(&self.admin.client).await?;
        let endpoints = ApiEndpoints::discover(&self.admin).await?;
        InstalledKubeconfig::read(machine).ensure_same_cluster(&endpoints.primary)?;
        let resolver = HostResolver::detect(machine);
        let host_ip = host_ip(&endpoints)?;
        let config = config::text_to_install(self, options, machine, &endpoints, &resolver, host_ip).await?;
        let settings = parser.parse_config(Path::new(CONFIG), &config)?;
        let ca_dir = visible_ca_dir(&settings)?;
        ensure!(!self.egress || settings.runs_proxy, "--egress needs the proxy role; add it with --role");
        if machine.is_live() && settings.captures {
            ensure!(
                find_nft(machine).is_some(),
                "capture needs the nft program; install the nftables package, or use --capture off"
            );
        }
        if let Some(ca_dir) = &ca_dir
            && !machine.has_alternate_root()
        {
            ensure_ca_readable(Path::new(ca_dir))?;
        }
        if self.api_server.is_none() && advertised_ip(&endpoints)?.is_none() {
            machine.say(instructions::NO_API_SERVER);
        }

        machine.journal.namespace = Some(settings.namespace.clone());
        let files_changed = self.write_files(machine, &config, ca_dir.as_deref())?;
        if resolver.check_address(settings.dns_address).is_err() {
            // An earlier install may have pointed the resolver at an address that no longer suits.
            resolver::restore(machine).await?;
        }
        let ca_dir = ca_dir.as_deref();
        let bootstrap =
            Bootstrap { install: self, machine, endpoints: &endpoints, settings: &settings, ca_dir, files_changed };
        bootstrap.run(host_ip).await?;
        if options.leaves_out("injector") {
            registration::withdraw(machine, &self.admin.client, &settings.namespace).await?;
        }
        readiness::report(&HOST_UNIT, machine, parser).await;
        self.configure_resolver(machine, &resolver, &settings).await?;

        if self.egress {
            machine.say(instructions::for_egress(self.api_server.as_ref()));
        }
        machine.say(instructions::for_other_hosts(self, options, &settings, ca_dir, Binary::running(machine)));
        Ok(())
    }

    /// Writes every file except the kubeconfig. Returns whether the unit needs a restart.
    fn write_files(&self, machine: &mut Machine, config: &str, ca_dir: Option<&str>) -> Result<bool> {
        let mut files_changed = HOST_UNIT.install(machine)?;
        files_changed |= machine.write_editable(CONFIG, config)?;
        machine.create_dir(SIDECAR_DIR, 0o755, Undo::RemoveIfEmpty)?;
        if let Some(ca_dir) = ca_dir {
            machine.create_dir(ca_dir, 0o700, Undo::RemoveIfEmpty)?;
        }
        files_changed |= HOST_UNIT.set_writable_dir(machine, ca_dir)?;
        files_changed |= HOST_UNIT.set_variable(machine, REGISTRATION_VARIABLE, None)?;
        if self.egress {
            if machine.is_edited(EGRESS_FILE) {
                machine.say(format_args!("keep {EGRESS_FILE}, which has been edited"));
            } else {
                machine.write_managed(EGRESS_FILE, include_str!("../../../../deploy/egress-selector.yaml"))?;
            }
        }
        Ok(files_changed)
    }

    /// Points the host's resolver at Hookway, or says why it does not.
    async fn configure_resolver(
        &self,
        machine: &mut Machine,
        resolver: &HostResolver,
        settings: &HostSettings,
    ) -> Result<()> {
        match resolver.check_can_use(settings.dns_address) {
            Ok(dns) => {
                let changed = resolver.use_hookway(machine, dns, &settings.cluster_domain).await?;
                if changed && self.api_server.as_ref().is_some_and(|server| server.is_static_pod) {
                    machine.say(instructions::RESTART_STATIC_POD);
                }
            }
            Err(conflict @ ResolverConflict::NoDns) => {
                machine.say(format_args!("The resolver is left alone, since {conflict}."));
            }
            Err(conflict) => machine.say(format_args!(
                "The resolver is left alone, since {conflict}. Only webhooks with a url of *.svc need it; \
                 see docs/reference/dns.md."
            )),
        }
        Ok(())
    }
}

/// The address by which other hosts reach this one. It is the one that this host's API server advertises, if any.
fn host_ip(endpoints: &ApiEndpoints) -> Result<Option<IpAddr>> {
    Ok(advertised_ip(endpoints)?.or_else(|| host::reachable_address(endpoints.addresses.first().copied(), true)))
}

/// The address of this host that an API server advertises, if one does.
fn advertised_ip(endpoints: &ApiEndpoints) -> Result<Option<IpAddr>> {
    let own_addresses = host::addresses()?;
    Ok(endpoints.addresses.iter().map(SocketAddr::ip).find(|ip| own_addresses.contains(ip)))
}

/// The absolute path of the configured `ca-dir`. Fails if the unit's sandbox hides that directory.
fn visible_ca_dir(settings: &HostSettings) -> Result<Option<String>> {
    let Some(ca_dir) = &settings.ca_dir else { return Ok(None) };
    // The unit's working directory is the root.
    let ca_dir = Path::new("/").join(ca_dir);
    if sandbox::is_hidden(&ca_dir) {
        bail!("Hookway's unit cannot see {}; move the CA to a directory such as /etc/hookway/ca", ca_dir.display());
    }
    Ok(Some(ca_dir.to_string_lossy().into()))
}

/// The `nft` that the unit would run. The unit has systemd's `PATH`, so that of the installer does not count.
fn find_nft(machine: &Machine) -> Option<PathBuf> {
    let search_path = std::env::join_paths(SYSTEMD_PATH.map(|dir| machine.locate(dir))).ok()?;
    hookway_proxy::find_nft(&search_path)
}

fn ensure_ca_readable(ca_dir: &Path) -> Result<()> {
    sandbox::ensure_readable(ca_dir)?;
    // The directory need not exist yet.
    let Ok(entries) = ca_dir.read_dir() else { return Ok(()) };
    for path in entries.flatten().map(|entry| entry.path()) {
        if path.extension().is_some_and(|extension| extension == "crt" || extension == "key") {
            sandbox::ensure_readable(&path)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_ca_dir(ca_dir: Option<&str>) -> HostSettings {
        HostSettings { ca_dir: ca_dir.map(Into::into), ..HostSettings::default() }
    }

    #[test]
    fn nft_is_found_anywhere_in_the_units_path() {
        for dir in ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"] {
            let root = tempfile::tempdir().unwrap();
            let mut machine = Machine::open(Some(root.path()), false).unwrap();
            let nft = Path::new(dir).join("nft");
            machine.write(&nft, "", 0o755).unwrap();
            assert_eq!(find_nft(&machine), Some(machine.locate(nft)));
        }
    }

    #[test]
    fn a_ca_directory_must_be_one_that_the_unit_sees() {
        assert_eq!(visible_ca_dir(&with_ca_dir(Some("/srv/ca"))).unwrap().unwrap(), "/srv/ca");
        assert_eq!(visible_ca_dir(&with_ca_dir(Some("srv/ca"))).unwrap().unwrap(), "/srv/ca");
        assert_eq!(visible_ca_dir(&with_ca_dir(None)).unwrap(), None);
        let error = visible_ca_dir(&with_ca_dir(Some("/home/me/ca"))).unwrap_err();
        assert!(error.to_string().contains("cannot see /home/me/ca"));
    }
}

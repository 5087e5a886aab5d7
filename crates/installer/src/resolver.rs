//! Pointing the host's resolver at Hookway for the cluster's names.
//!
//! This is done only where the host can fall back on another nameserver, so that a stopped Hookway cannot take the
//! host's DNS down.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, TcpListener, UdpSocket};
use std::path::Path;

use anyhow::Result;
use hookway_base::host;

use crate::journal::Undo;
use crate::machine::{Machine, file_mode};
use crate::resolv_conf::{with_hookway, without_hookway};
use crate::systemd::systemctl;

/// How a host resolves names, leaving out the lines that an earlier install added to resolv.conf.
pub(crate) struct HostResolver {
    kind: ResolverKind,
    /// The host's own nameservers, which go on answering for names outside the cluster.
    pub(crate) nameservers: Vec<IpAddr>,
    /// Whether the host has a kubelet. It hands the host's nameservers to pods, where loopback is not this host.
    pub(crate) has_kubelet: bool,
}

/// Why the host's resolver is not pointed at Hookway.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum ResolverConflict {
    #[error("this host serves no DNS")]
    NoDns,
    #[error("dns-listen is not one address on port 53")]
    UnusableAddress,
    #[error("the kubelet would hand a loopback nameserver to pods")]
    LoopbackWithKubelet,
    #[error("systemd-resolved has a DNS= setting of its own, which cannot be told apart from Hookway's")]
    GlobalServers,
    #[error("another program writes /etc/resolv.conf")]
    ManagedFile,
    #[error("/etc/resolv.conf has no nameserver to fall back on")]
    NoFallback,
    #[error("systemd-resolved has no uplink nameserver to fall back on")]
    NoUplink,
}

#[derive(PartialEq)]
enum ResolverKind {
    /// resolv.conf names the stub listener of systemd-resolved.
    SystemdResolved { has_global_servers: bool },
    /// resolv.conf is an ordinary file.
    PlainFile,
    /// resolv.conf is a link to a file that another program writes.
    ManagedFile,
}

impl HostResolver {
    /// Finds out from the host's files which resolver it has.
    pub(crate) fn detect(machine: &Machine) -> Self {
        let mut nameservers = read_nameservers(machine, RESOLV_CONF);
        let link = std::fs::read_link(machine.locate(RESOLV_CONF)).ok();
        let links_to_stub = link.as_ref().is_some_and(|target| target.ends_with("systemd/resolve/stub-resolv.conf"));
        let kind = if links_to_stub || nameservers.contains(&IpAddr::from([127, 0, 0, 53])) {
            nameservers = read_nameservers(machine, "/run/systemd/resolve/resolv.conf");
            ResolverKind::SystemdResolved { has_global_servers: has_global_servers(machine) }
        } else if link.is_some() {
            ResolverKind::ManagedFile
        } else {
            ResolverKind::PlainFile
        };
        let has_kubelet = KUBELET_FILES.iter().any(|path| machine.locate(path).exists());
        Self { kind, nameservers, has_kubelet }
    }

    /// Checks that Hookway's DNS address can be a nameserver of this host, whatever its kind of resolver.
    pub(crate) fn check_address(&self, dns: Option<SocketAddr>) -> Result<IpAddr, ResolverConflict> {
        let dns = dns.ok_or(ResolverConflict::NoDns)?;
        if dns.port() != 53 || dns.ip().is_unspecified() {
            return Err(ResolverConflict::UnusableAddress);
        }
        if self.has_kubelet && dns.ip().is_loopback() {
            return Err(ResolverConflict::LoopbackWithKubelet);
        }
        Ok(dns.ip())
    }

    /// Checks that this resolver can safely be pointed at Hookway's DNS address. Returns the nameserver to add.
    pub(crate) fn check_can_use(&self, dns: Option<SocketAddr>) -> Result<IpAddr, ResolverConflict> {
        let dns = self.check_address(dns)?;
        match self.kind {
            ResolverKind::SystemdResolved { has_global_servers: true } => Err(ResolverConflict::GlobalServers),
            ResolverKind::SystemdResolved { .. } if !self.has_nameserver_besides(dns) => {
                Err(ResolverConflict::NoUplink)
            }
            ResolverKind::ManagedFile => Err(ResolverConflict::ManagedFile),
            ResolverKind::PlainFile if self.nameservers.is_empty() => Err(ResolverConflict::NoFallback),
            _ => Ok(dns),
        }
    }

    /// Points the resolver at `dns`, which [`Self::check_can_use`] has returned. Returns whether anything changed.
    pub(crate) async fn use_hookway(&self, machine: &mut Machine, dns: IpAddr, domain: &str) -> Result<bool> {
        if self.kind == ResolverKind::PlainFile {
            edit_resolv_conf(machine, dns)
        } else {
            configure_resolved(machine, dns, domain).await
        }
    }

    fn has_nameserver_besides(&self, dns: IpAddr) -> bool {
        self.nameservers.iter().any(|server| *server != dns)
    }
}

/// Takes Hookway out of the host's resolver. Call it before Hookway stops, so that no lookup waits for it.
pub(crate) async fn restore(machine: &mut Machine) -> Result<()> {
    machine.restore(RESOLV_CONF)?;
    if machine.restore(RESOLVED_DROP_IN)?
        && let Err(error) = restart_resolved(machine).await
    {
        machine.say(format_args!("warning: {RESOLVED} asks Hookway until it is restarted: {error}"));
    }
    Ok(())
}

/// The address on which a host with a kubelet can serve DNS, which is port 53 of `host_ip` if that is free. Pods must
/// be able to reach it and the internet must not, so `host_ip` has to be a private address of this host.
pub(crate) fn dns_address_for_pods(host_ip: IpAddr) -> Option<SocketAddr> {
    let is_private = match host_ip {
        IpAddr::V4(ip) => ip.is_private(),
        IpAddr::V6(ip) => ip.is_unique_local(),
    };
    let is_local = host::addresses().is_ok_and(|addresses| addresses.contains(&host_ip));
    let address = SocketAddr::new(host_ip, 53);
    if is_private && is_local && !is_in_use(address) { Some(address) } else { None }
}

/// Whether some process listens on `address`, by UDP or by TCP.
pub(crate) fn is_in_use(address: SocketAddr) -> bool {
    let errors = [UdpSocket::bind(address).err(), TcpListener::bind(address).err()];
    errors.iter().flatten().any(|error| error.kind() == ErrorKind::AddrInUse)
}

fn edit_resolv_conf(machine: &mut Machine, dns: IpAddr) -> Result<bool> {
    let real_path = machine.locate(RESOLV_CONF);
    let content = with_hookway(&std::fs::read(&real_path)?, dns);
    let mode = file_mode(&real_path)?;
    match machine.write_with_undo(Path::new(RESOLV_CONF), &content, mode, Some(Undo::RemoveNameserver)) {
        Ok(changed) => Ok(changed),
        // Operators often make this file immutable, to stop DHCP from changing it. That must not fail the install.
        Err(error) => {
            machine.say(format_args!("warning: the resolver is left alone: {error}"));
            Ok(false)
        }
    }
}

async fn configure_resolved(machine: &mut Machine, dns: IpAddr, domain: &str) -> Result<bool> {
    let was_restart_due = machine.mark_restart_due(RESOLVED)?;
    let changed = machine.write(RESOLVED_DROP_IN, format!("[Resolve]\nDNS={dns}\nDomains=~svc ~{domain}\n"), 0o644)?;
    if changed || was_restart_due {
        restart_resolved(machine).await?;
    }
    machine.clear_restart_due(RESOLVED)?;
    // The FallbackDNS= servers look like those of an uplink until a DNS= setting turns them off, so check again.
    if machine.is_live() && !HostResolver::detect(machine).has_nameserver_besides(dns) {
        machine.say(format_args!(
            "warning: {}, so no name resolves while Hookway is stopped. Give a network link a nameserver.",
            ResolverConflict::NoUplink
        ));
    }
    Ok(changed)
}

async fn restart_resolved(machine: &Machine) -> Result<()> {
    if !machine.has_alternate_root() && machine.announce_step("restart systemd-resolved") {
        systemctl(&["try-restart", RESOLVED]).await?;
    }
    Ok(())
}

fn read_nameservers(machine: &Machine, path: &str) -> Vec<IpAddr> {
    let content = without_hookway(machine.read(path).unwrap_or_default().as_bytes());
    host::nameservers(&String::from_utf8_lossy(&content)).collect()
}

/// Whether any configuration file of systemd-resolved, other than Hookway's drop-in, has a `DNS=` setting.
fn has_global_servers(machine: &Machine) -> bool {
    let mut files = vec![machine.locate("/etc/systemd/resolved.conf")];
    for base in ["/etc", "/run", "/usr/lib"] {
        if let Ok(entries) = machine.locate(format!("{base}/systemd/resolved.conf.d")).read_dir() {
            files.extend(entries.flatten().map(|entry| entry.path()));
        }
    }
    files.retain(|path| *path != machine.locate(RESOLVED_DROP_IN));
    files.iter().filter_map(|path| std::fs::read_to_string(path).ok()).any(|text| {
        let mut settings = text.lines().filter_map(|line| line.split_once('='));
        settings.any(|(key, value)| key.trim() == "DNS" && !value.trim().is_empty())
    })
}

const RESOLVED: &str = "systemd-resolved";
const RESOLV_CONF: &str = "/etc/resolv.conf";
const RESOLVED_DROP_IN: &str = "/etc/systemd/resolved.conf.d/hookway.conf";
/// A host on which any of these exists is taken to have a kubelet.
const KUBELET_FILES: [&str; 3] = ["/var/lib/kubelet", "/etc/kubernetes/kubelet.conf", "/etc/kubernetes/manifests"];

#[cfg(test)]
mod tests {
    use super::ResolverKind::{ManagedFile, PlainFile, SystemdResolved};
    use super::*;

    const DEFAULT: &str = "127.0.0.153:53";

    fn resolver(kind: ResolverKind, nameservers: &[&str]) -> HostResolver {
        let nameservers = nameservers.iter().map(|server| server.parse().unwrap()).collect();
        HostResolver { kind, nameservers, has_kubelet: false }
    }

    fn can_use(resolver: &HostResolver, dns: &str) -> bool {
        resolver.check_can_use(dns.parse().ok()).is_ok()
    }

    #[test]
    fn a_resolver_is_left_alone_where_a_change_could_do_harm() {
        let plain = resolver(PlainFile, &["10.0.0.2"]);
        assert!(can_use(&plain, DEFAULT));
        assert!(!can_use(&plain, "127.0.0.153:1053"));
        assert!(!can_use(&plain, "off"));

        let with_kubelet = HostResolver { has_kubelet: true, ..plain };
        assert!(can_use(&with_kubelet, "10.0.0.10:53"));
        assert!(!can_use(&with_kubelet, DEFAULT));

        assert!(!can_use(&resolver(PlainFile, &[]), DEFAULT));
        assert!(!can_use(&resolver(ManagedFile, &["10.0.0.2"]), DEFAULT));

        let resolved = |servers| resolver(SystemdResolved { has_global_servers: false }, servers);
        assert!(can_use(&resolved(&["127.0.0.153", "10.0.0.2"]), DEFAULT));
        assert!(!can_use(&resolved(&["127.0.0.153"]), DEFAULT));
        assert!(!can_use(&resolved(&[]), DEFAULT));
        assert!(!can_use(&resolver(SystemdResolved { has_global_servers: true }, &["10.0.0.2"]), DEFAULT));
    }
}

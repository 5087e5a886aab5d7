//! Pointing the host's resolver at Hookway for the cluster's names.
//!
//! This is done only where the host can fall back on another nameserver, so that a stopped Hookway cannot take the
//! host's DNS down.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, TcpListener, UdpSocket};

use anyhow::Result;
use hookway_base::host;

use crate::journal::Undo;
use crate::machine::Machine;
use crate::resolv_conf::{with_hookway, without_hookway};
use crate::{distributions, resolved};

/// How a host resolves names, leaving out the lines that an earlier install added to resolv.conf.
pub(crate) struct HostResolver {
    kind: ResolverKind,
    /// The host's own nameservers, which go on answering for names outside the cluster. They are kept as written,
    /// because one such as `fe80::1%eth0` is no `IpAddr`.
    nameservers: Vec<String>,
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
        let kind = if links_to_stub || nameservers.iter().any(|server| server == "127.0.0.53") {
            nameservers = read_nameservers(machine, RESOLVED_UPLINKS);
            ResolverKind::SystemdResolved { has_global_servers: resolved::has_global_servers(machine) }
        } else if link.is_some() {
            ResolverKind::ManagedFile
        } else {
            ResolverKind::PlainFile
        };
        Self { kind, nameservers, has_kubelet: distributions::has_kubelet(machine) }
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
            ResolverKind::PlainFile if !self.has_nameserver_besides(dns) => Err(ResolverConflict::NoFallback),
            _ => Ok(dns),
        }
    }

    /// Points the resolver at `dns`, which [`Self::check_can_use`] has returned. Returns whether anything changed.
    pub(crate) async fn use_hookway(&self, machine: &mut Machine, dns: IpAddr, domain: &str) -> Result<bool> {
        if !self.check_nameserver_limit(machine, dns) {
            Ok(false)
        } else if self.kind == ResolverKind::PlainFile {
            edit_resolv_conf(machine, dns)
        } else {
            configure_resolved(machine, dns, domain).await
        }
    }

    /// Warns if adding `dns` pushes one of the host's nameservers past the limit. Returns whether to add it.
    fn check_nameserver_limit(&self, machine: &Machine, dns: IpAddr) -> bool {
        let Some(displaced) = self.nameservers_besides(dns).nth(MAX_NAMESERVERS - 1) else { return true };
        let file = if self.kind == ResolverKind::PlainFile { RESOLV_CONF } else { RESOLVED_UPLINKS };
        let cause = format!("only the first {MAX_NAMESERVERS} nameservers in {file} count");
        let remedy = format!("Give this host at most {} of its own", MAX_NAMESERVERS - 1);
        if !self.has_kubelet {
            // systemd-resolved has no limit, and Hookway forwards to every nameserver.
            if self.kind == ResolverKind::PlainFile {
                machine.say(format_args!("warning: {cause}, so {displaced} is not asked while Hookway is stopped."));
            }
            return true;
        }
        // Once an install has added Hookway, webhooks may depend on it.
        let is_added = host::nameservers(&machine.read(file).unwrap_or_default()).any(|server| server == dns);
        if is_added {
            machine.say(format_args!("warning: {cause}, so the kubelet keeps {displaced} from pods. {remedy}."));
        } else {
            machine.say(format_args!(
                "The resolver is left alone, since {cause}, and the kubelet would keep {displaced} from pods. \
                 Only webhooks with a url of *.svc need it. {remedy}, and run this again."
            ));
        }
        is_added
    }

    fn has_nameserver_besides(&self, dns: IpAddr) -> bool {
        self.nameservers_besides(dns).next().is_some()
    }

    fn nameservers_besides(&self, dns: IpAddr) -> impl Iterator<Item = &String> {
        self.nameservers.iter().filter(move |server| server.parse() != Ok(dns))
    }
}

/// Takes Hookway out of the host's resolver. Call it before Hookway stops, so that no lookup waits for it.
pub(crate) async fn restore(machine: &mut Machine) -> Result<()> {
    machine.restore(RESOLV_CONF)?;
    resolved::restore(machine).await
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
    let content = with_hookway(&std::fs::read(machine.locate(RESOLV_CONF))?, dns);
    match machine.edit(RESOLV_CONF, &content, Undo::RemoveNameserver) {
        Ok(changed) => Ok(changed),
        // Operators often make this file immutable, to stop DHCP from changing it. That must not fail the install.
        Err(error) => {
            machine.say(format_args!("warning: the resolver is left alone: {error}"));
            Ok(false)
        }
    }
}

async fn configure_resolved(machine: &mut Machine, dns: IpAddr, domain: &str) -> Result<bool> {
    let changed = resolved::use_hookway(machine, dns, domain).await?;
    // The FallbackDNS= servers look like those of an uplink until a DNS= setting turns them off, so check again.
    if machine.is_live() && !HostResolver::detect(machine).has_nameserver_besides(dns) {
        machine.say(format_args!(
            "warning: {}, so no name resolves while Hookway is stopped. Give a network link a nameserver.",
            ResolverConflict::NoUplink
        ));
    }
    Ok(changed)
}

/// The value of each `nameserver` line of a resolv.conf, except the one that an install added.
fn read_nameservers(machine: &Machine, path: &str) -> Vec<String> {
    let content = without_hookway(&std::fs::read(machine.locate(path)).unwrap_or_default());
    host::nameserver_words(&String::from_utf8_lossy(&content)).map(String::from).collect()
}

const RESOLV_CONF: &str = "/etc/resolv.conf";
/// The file in which systemd-resolved lists its nameservers. A kubelet hands it to pods in place of the stub's file.
const RESOLVED_UPLINKS: &str = "/run/systemd/resolve/resolv.conf";
/// How many of the nameservers in a resolv.conf are used by libc, by Go and by the kubelet.
const MAX_NAMESERVERS: usize = 3;

#[cfg(test)]
mod tests {
    use super::ResolverKind::{ManagedFile, PlainFile, SystemdResolved};
    use super::*;

    const DEFAULT: &str = "127.0.0.153:53";

    fn resolver(kind: ResolverKind, nameservers: &[&str]) -> HostResolver {
        let nameservers = nameservers.iter().map(ToString::to_string).collect();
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

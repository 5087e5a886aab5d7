//! Having the host ask Hookway for the cluster's names, in a way that cannot take DNS down.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, TcpListener, UdpSocket};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use hookway_base::host;

use crate::journal::Undo;
use crate::machine::Machine;
use crate::resolv_conf::{with_ours, without_ours};
use crate::systemd::systemctl;

/// How a host resolves names, leaving out what an earlier install added.
pub(crate) struct Resolver {
    kind: Kind,
    /// Where other names went, and still go.
    pub(crate) nameservers: Vec<String>,
    /// A kubelet hands these settings to pods, in which a loopback address is not this host.
    pub(crate) has_kubelet: bool,
}

#[derive(PartialEq)]
enum Kind {
    Resolved {
        has_global_servers: bool,
    },
    Plain,
    /// A link to a file that another program writes.
    Managed,
}

impl Resolver {
    pub(crate) fn of(machine: &Machine) -> Self {
        let listed = |path| {
            nameservers(&String::from_utf8_lossy(&without_ours(machine.read(path).unwrap_or_default().as_bytes())))
        };
        let (link, mut servers) = (std::fs::read_link(machine.locate(RESOLV_CONF)).ok(), listed(RESOLV_CONF));
        let kind = if servers.iter().any(|server| server == "127.0.0.53")
            || link.as_ref().is_some_and(|target| target.ends_with("systemd/resolve/stub-resolv.conf"))
        {
            servers = listed("/run/systemd/resolve/resolv.conf");
            Kind::Resolved { has_global_servers: has_global_servers(machine) }
        } else if link.is_some() {
            Kind::Managed
        } else {
            Kind::Plain
        };
        let has_kubelet = KUBELET_FILES.iter().any(|path| machine.locate(path).exists());
        Self { kind, nameservers: servers, has_kubelet }
    }

    /// `dns` as this host's nameserver. An error says why it cannot be one, whatever the kind of resolver.
    pub(crate) fn nameserver(&self, dns: Option<SocketAddr>) -> Result<IpAddr, &'static str> {
        match dns.filter(|dns| dns.port() == 53 && !dns.ip().is_unspecified()).map(|dns| dns.ip()) {
            None => Err("dns-listen is not one address on port 53"),
            Some(ip) if self.has_kubelet && ip.is_loopback() => {
                Err("the kubelet would hand a loopback nameserver to pods")
            }
            Some(ip) => Ok(ip),
        }
    }

    /// An error says why it is left alone.
    pub(crate) fn may_ask(&self, dns: Option<SocketAddr>) -> Result<IpAddr, &'static str> {
        let dns = self.nameserver(dns)?;
        Err(match self.kind {
            Kind::Resolved { has_global_servers: true } => {
                "systemd-resolved has a DNS= setting of its own, which cannot be told apart from Hookway's"
            }
            Kind::Managed => "another program writes /etc/resolv.conf",
            Kind::Plain if self.nameservers.is_empty() => "/etc/resolv.conf has no nameserver to fall back on",
            Kind::Resolved { .. } if !self.has_other_than(dns) => NO_UPLINK,
            _ => return Ok(dns),
        })
    }

    /// Returns whether it changed anything.
    pub(crate) async fn use_hookway(&self, machine: &mut Machine, dns: IpAddr, domain: &str) -> Result<bool> {
        if self.kind == Kind::Plain {
            let place = machine.locate(RESOLV_CONF);
            let content = with_ours(&std::fs::read(&place)?, dns);
            let mode = place.metadata()?.mode() & 0o7777;
            // Operators often make this file immutable, to keep DHCP from it.
            let written = machine.write_with(Path::new(RESOLV_CONF), &content, mode, Some(Undo::RemoveNameserver));
            return Ok(written
                .inspect_err(|error| machine.say(format_args!("warning: the resolver is left alone: {error}")))
                .unwrap_or(false));
        }
        let was_cut_short = machine.expect_restart(RESOLVED)?;
        let is_changed = machine.write(DROP_IN, format!("[Resolve]\nDNS={dns}\nDomains=~svc ~{domain}\n"), 0o644)?;
        if is_changed || was_cut_short {
            restart_resolved(machine).await?;
        }
        machine.note_current(RESOLVED)?;
        // Its fallback servers look like an uplink's until a DNS= setting turns them off.
        if machine.is_live() && !Self::of(machine).has_other_than(dns) {
            machine.say(format_args!(
                "warning: {NO_UPLINK}, so no name resolves while Hookway is stopped. Give a network link a nameserver."
            ));
        }
        Ok(is_changed)
    }

    fn has_other_than(&self, dns: IpAddr) -> bool {
        self.nameservers.iter().any(|server| *server != dns.to_string())
    }
}

/// Comes before Hookway stops, so that no look-up waits for it.
pub(crate) async fn restore(machine: &mut Machine) -> Result<()> {
    machine.restore(RESOLV_CONF, false)?;
    if machine.restore(DROP_IN, false)?
        && let Err(error) = restart_resolved(machine).await
    {
        machine.say(format_args!("warning: {RESOLVED} asks Hookway until it is restarted: {error}"));
    }
    Ok(())
}

/// The address to serve DNS at on a host with a kubelet: one that pods reach, and the internet does not.
pub(crate) fn address_for_pods(own: IpAddr) -> Option<SocketAddr> {
    let is_private = match own {
        IpAddr::V4(ip) => ip.is_private(),
        IpAddr::V6(ip) => ip.is_unique_local(),
    };
    (is_private && !is_taken((own, 53).into()) && host::addresses().is_ok_and(|all| all.contains(&own)))
        .then_some((own, 53).into())
}

pub(crate) fn is_taken(dns: SocketAddr) -> bool {
    [UdpSocket::bind(dns).err(), TcpListener::bind(dns).err()]
        .iter()
        .flatten()
        .any(|error| error.kind() == ErrorKind::AddrInUse)
}

fn nameservers(resolv_conf: &str) -> Vec<String> {
    host::nameservers(resolv_conf).map(|address| address.to_string()).collect()
}

fn has_global_servers(machine: &Machine) -> bool {
    let folders = ["/etc", "/run", "/usr/lib"].map(|base| machine.locate(format!("{base}/systemd/resolved.conf.d")));
    let drop_ins =
        folders.iter().filter_map(|folder| folder.read_dir().ok()).flatten().flatten().map(|entry| entry.path());
    let files =
        drop_ins.filter(|path| *path != machine.locate(DROP_IN)).chain([machine.locate("/etc/systemd/resolved.conf")]);
    let sets_one = |text: String| {
        text.lines()
            .filter_map(|line| line.split_once('='))
            .any(|(key, value)| key.trim() == "DNS" && !value.trim().is_empty())
    };
    files.filter_map(|path| std::fs::read_to_string(path).ok()).any(sets_one)
}

async fn restart_resolved(machine: &Machine) -> Result<()> {
    if !machine.has_own_root() && machine.announce_step("restart systemd-resolved") {
        systemctl(&["try-restart", RESOLVED]).await?;
    }
    Ok(())
}

const RESOLVED: &str = "systemd-resolved";
const NO_UPLINK: &str = "systemd-resolved has no uplink nameserver to fall back on";
const RESOLV_CONF: &str = "/etc/resolv.conf";
const DROP_IN: &str = "/etc/systemd/resolved.conf.d/hookway.conf";
const KUBELET_FILES: [&str; 3] = ["/var/lib/kubelet", "/etc/kubernetes/kubelet.conf", "/etc/kubernetes/manifests"];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_resolver_is_left_alone_where_wiring_could_do_harm() {
        let asks = |kind, nameservers: &[&str], has_kubelet, dns: &str| {
            let nameservers = nameservers.iter().map(ToString::to_string).collect();
            Resolver { kind, nameservers, has_kubelet }.may_ask(dns.parse().ok()).is_ok()
        };
        assert!(
            asks(Kind::Plain, &["10.0.0.2"], false, "127.0.0.153:53")
                && asks(Kind::Plain, &["10.0.0.2"], true, "10.0.0.10:53")
        );
        assert!(!asks(Kind::Plain, &["10.0.0.2"], true, "127.0.0.153:53"));
        assert!(
            !asks(Kind::Plain, &["10.0.0.2"], false, "127.0.0.153:1053")
                && !asks(Kind::Plain, &["10.0.0.2"], false, "off")
        );
        assert!(
            !asks(Kind::Plain, &[], false, "127.0.0.153:53")
                && !asks(Kind::Managed, &["10.0.0.2"], false, "127.0.0.153:53")
        );
        let resolved = |servers| asks(Kind::Resolved { has_global_servers: false }, servers, false, "127.0.0.153:53");
        assert!(resolved(&["127.0.0.153", "10.0.0.2"]) && !resolved(&["127.0.0.153"]) && !resolved(&[]));
        assert!(!asks(Kind::Resolved { has_global_servers: true }, &["10.0.0.2"], false, "127.0.0.153:53"));
    }
}

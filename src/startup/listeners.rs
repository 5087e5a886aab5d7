//! Binding every listener before anything else starts, so that a taken port stops the start with one clear line.

use std::fmt::Display;
use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Error, Result, anyhow, bail};
use hookway_base::config::DEFAULT_DNS;
use hookway_base::handover::StillRunning;
use hookway_base::sockets::{tcp, udp, unix};
use hookway_proxy::{EgressSocket, RouteMode};
use tokio::net::{TcpListener, UnixListener};
use tracing::{info, warn};

use crate::settings::{Address, Listen, Role, Settings, TUNNEL_PORT};

#[derive(Default)]
pub(crate) struct Listeners {
    pub(crate) admin: AdminListeners,
    pub(crate) dns: Option<hookway_dns::Sockets>,
    pub(crate) dns_tls: Option<TcpListener>,
    pub(crate) egress: Option<EgressSocket>,
    pub(crate) egress_listener: Option<TcpListener>,
    pub(crate) relay: Option<TcpListener>,
    pub(crate) tunnel: Option<TcpListener>,
    pub(crate) injector: Option<TcpListener>,
    pub(crate) bound: Bound,
}

/// Where the admin server listens.
#[derive(Default)]
pub(crate) struct AdminListeners {
    pub(crate) tcp: Option<TcpListener>,
    pub(crate) socket: Option<UnixListener>,
    /// An address that another process holds, to listen on once it is free. In a rollout with a surge, an agent starts
    /// beside the one that it replaces, on the same host network.
    pub(crate) awaited: Option<SocketAddr>,
}

/// Where each listener ended up.
#[derive(Default)]
pub(crate) struct Bound {
    pub(crate) tcp: Vec<(&'static str, SocketAddr)>,
    egress: Option<PathBuf>,
}

impl Listeners {
    pub(crate) fn bind(settings: &Settings) -> Result<Self> {
        let mut all = Self::default();
        all.admin = admin(settings, &mut all.bound)?;
        if settings.runs(Role::Dns) {
            all.dns_tls = all.bound.listen("dns-tls", &settings.dns_tls_listen)?;
            all.dns = dns(settings.dns_listen.as_ref())?;
            all.bound.tcp.extend(all.dns.as_ref().and_then(|dns| Some(("dns", dns.tcp.local_addr().ok()?))));
        }
        if settings.runs(Role::Injector) {
            all.injector = all.bound.listen("injector", &settings.injector_listen)?;
        }
        if settings.runs(Role::Proxy) {
            (all.egress, all.bound.egress) = egress(settings)?.unzip();
            all.egress_listener = all.bound.listen("egress", &settings.egress_listen)?;
            all.relay = all.bound.listen("relay", &settings.relay_listen)?;
            let tunnel = tunnel_address(settings)?;
            // With no gateway to accept them, agents would wait on a socket that systemd keeps open.
            if all.has_entrance(settings) {
                all.tunnel = all.bound.listen("tunnel", &tunnel)?;
            }
        }
        Ok(all)
    }

    /// Whether any connection can come in to the proxy.
    pub(crate) fn has_entrance(&self, settings: &Settings) -> bool {
        self.has_local_entrance(settings) || self.egress_listener.is_some() || self.relay.is_some()
    }

    /// Whether the proxy serves an API server on this host, by capture or the egress socket.
    pub(crate) fn has_local_entrance(&self, settings: &Settings) -> bool {
        let captures = settings.runs(Role::Proxy) && settings.capture_scope().is_some();
        captures || self.egress.is_some()
    }
}

impl Bound {
    pub(crate) fn all(&self) -> impl Iterator<Item = (&'static str, String)> {
        let tcp = self.tcp.iter().map(|(name, address)| (*name, address.to_string()));
        tcp.chain(self.egress.iter().map(|path| ("egressSocket", path.display().to_string())))
    }

    pub(crate) fn log(&self) {
        self.all().for_each(|(name, place)| info!("{name} is listening on {place}"));
    }

    fn listen(&mut self, name: &'static str, listen: &Listen<Address>) -> Result<Option<TcpListener>> {
        let Listen::At(Address(address)) = *listen else { return Ok(None) };
        self.bind(name, address).map(Some).map_err(|error| cannot_listen(&format!("--{name}-listen"), address, &error))
    }

    /// Listens at `address` and records where, which for port 0 is the port that the kernel chose.
    fn bind(&mut self, name: &'static str, address: SocketAddr) -> io::Result<TcpListener> {
        let listener = tcp(address)?;
        self.tcp.push((name, listener.local_addr()?));
        Ok(listener)
    }
}

fn admin(settings: &Settings, bound: &mut Bound) -> Result<AdminListeners> {
    let Some(path) = &settings.admin_socket else {
        return Ok(AdminListeners { tcp: bound.listen("admin", &settings.admin_listen)?, ..AdminListeners::default() });
    };
    let socket = unix(path).map_err(|error| anyhow!("cannot listen on --admin-socket {}: {error}", path.display()))?;
    let mut listeners = AdminListeners { socket: Some(socket), ..AdminListeners::default() };
    if let Listen::At(Address(address)) = settings.admin_listen {
        match bound.bind("admin", address) {
            Ok(listener) => listeners.tcp = Some(listener),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                bound.tcp.push(("admin", address));
                listeners.awaited = Some(address);
            }
            Err(error) => return Err(cannot_listen("--admin-listen", address, &error)),
        }
    }
    Ok(listeners)
}

fn tunnel_address(settings: &Settings) -> Result<Listen<Address>> {
    Ok(match (settings.route(), &settings.tunnel_listen) {
        (RouteMode::Tunnel, Some(Listen::Off)) => {
            bail!("--route tunnel needs agents; set --tunnel-listen to an address")
        }
        (_, Some(asked)) => asked.clone(),
        (RouteMode::Direct, None) => Listen::Off,
        (_, None) => Listen::At(Address::everywhere(TUNNEL_PORT)),
    })
}

fn dns(asked: Option<&Listen<Address>>) -> Result<Option<hookway_dns::Sockets>> {
    let bind = |address| {
        let tcp = tcp(address)?;
        Ok(hookway_dns::Sockets { udp: udp(tcp.local_addr()?)?, tcp })
    };
    let (address, result) = match asked {
        Some(Listen::Off) => return Ok(None),
        Some(Listen::At(Address(address))) => (*address, bind(*address)),
        None => match bind(DEFAULT_DNS) {
            Err(error) if is_unprivileged(&error) => {
                warn!("no privilege for {DEFAULT_DNS}, so DNS moves to {UNPRIVILEGED_DNS}");
                (UNPRIVILEGED_DNS, bind(UNPRIVILEGED_DNS))
            }
            result => (DEFAULT_DNS, result),
        },
    };
    result.map(Some).map_err(|error| cannot_listen("--dns-listen", address, &error))
}

fn egress(settings: &Settings) -> Result<Option<(EgressSocket, PathBuf)>> {
    let (path, result) = match &settings.egress_socket {
        Some(Listen::Off) => return Ok(None),
        Some(Listen::At(path)) => (path.clone(), EgressSocket::bind(path)),
        None => match EgressSocket::bind(Path::new(EGRESS)) {
            Err(error) if is_unprivileged(&error) => {
                let path = settings.state_dir().join("egress.sock");
                let result = EgressSocket::bind(&path);
                if result.as_ref().is_err_and(is_unprivileged) {
                    warn!("no privilege for {EGRESS} or {}, so the egress socket stays off", path.display());
                    return Ok(None);
                }
                warn!("no privilege for {EGRESS}, so the egress socket moves to {}", path.display());
                (path, result)
            }
            result => (EGRESS.into(), result),
        },
    };
    Ok(Some((result.map_err(|error| cannot_listen("--egress-socket", path.display(), &error))?, path)))
}

fn is_unprivileged(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem)
}

fn cannot_listen(flag: &str, place: impl Display, error: &io::Error) -> Error {
    let problem = match error.kind() {
        _ if error.get_ref().is_some_and(|cause| cause.is::<StillRunning>()) => format!("{error}; stop that first, or"),
        io::ErrorKind::AddrInUse => "it is in use; stop what holds it, or".into(),
        io::ErrorKind::PermissionDenied => "permission denied; run as root, or".into(),
        io::ErrorKind::AddrNotAvailable => "this host has no such address;".into(),
        _ => format!("{error};"),
    };
    anyhow!("cannot listen on {place}: {problem} set {flag} to somewhere else or to off")
}

const UNPRIVILEGED_DNS: SocketAddr = SocketAddr::new(DEFAULT_DNS.ip(), 1053);
const EGRESS: &str = "/run/hookway/egress.sock";

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[tokio::test]
    async fn the_tunnel_listens_only_beside_an_entrance() {
        let bound = |flags: &str| {
            let line = format!(
                "hookway --role proxy --admin-listen off --egress-socket off --tunnel-listen 127.0.0.1:0 {flags}"
            );
            let listeners = Listeners::bind(&Settings::parse_from(line.split_whitespace())).unwrap();
            Vec::from_iter(listeners.bound.all().map(|(name, _)| name))
        };
        assert!(bound("").is_empty());
        assert_eq!(bound("--capture webhooks"), ["tunnel"]);
        assert_eq!(bound("--relay-listen 127.0.0.1:0"), ["relay", "tunnel"]);
    }

    #[tokio::test]
    async fn beside_an_admin_socket_the_port_that_the_kernel_chose_is_reported() {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("admin.sock");
        let flags = ["hookway", "--admin-listen", "127.0.0.1:0", "--admin-socket", socket.to_str().unwrap()];
        let mut bound = Bound::default();
        let listeners = admin(&Settings::parse_from(flags), &mut bound).unwrap();
        assert_eq!(bound.tcp, [("admin", listeners.tcp.unwrap().local_addr().unwrap())]);
    }
}

//! Binding the listeners before any role starts, so that a port which is in use stops the start with one clear line.

use std::fmt::Display;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Error, Result, anyhow, bail};
use hookway_base::config::DEFAULT_DNS;
use hookway_base::net::handover::StillRunning;
use hookway_base::net::socket_store;
use hookway_cluster::well_known::{DEFAULT_EGRESS_SOCKET, DEFAULT_TUNNEL_PORT};
use hookway_proxy::{CaptureScope, EgressSocket, RouteMode};
use tokio::net::TcpListener;
use tracing::warn;

use crate::admin::AdminListeners;
use crate::settings::values::wildcard_address;
use crate::settings::{ListenAddress, OrOff, Role, Settings};

/// Every listener of the process, except that of capture.
pub(super) struct Listeners {
    pub(super) admin: AdminListeners,
    pub(super) roles: RoleListeners,
    pub(super) addresses: BoundAddresses,
}

/// The listeners of each role. A role is `None`, and does not run, if it was not chosen or all its listeners are off.
pub(super) struct RoleListeners {
    pub(super) dns: Option<DnsListeners>,
    pub(super) injector: Option<TcpListener>,
    pub(super) proxy: Option<ProxyListeners>,
}

/// The listeners of the DNS role. At least one is present.
pub(super) struct DnsListeners {
    pub(super) udp_and_tcp: Option<hookway_dns::Sockets>,
    pub(super) tls: Option<TcpListener>,
}

/// The listeners of the proxy role. At least one besides `tunnel` is on.
pub(super) struct ProxyListeners {
    /// What to capture, if capture is on. It binds its own listener later.
    pub(super) capture_scope: Option<CaptureScope>,
    pub(super) egress_socket: Option<EgressSocket>,
    pub(super) egress_tcp: Option<TcpListener>,
    /// The listener at `--relay-listen`.
    pub(super) sni: Option<TcpListener>,
    pub(super) tunnel: Option<TcpListener>,
}

/// The addresses that the listeners were bound to, which can differ from those that were asked for.
#[derive(Default)]
pub(super) struct BoundAddresses {
    /// Each TCP listener's name and address. The name is also that of its flag, `--NAME-listen`.
    pub(super) tcp: Vec<(&'static str, SocketAddr)>,
    pub(super) egress_socket: Option<PathBuf>,
}

impl Listeners {
    /// Binds the admin server's listeners and those of the chosen roles.
    pub(super) fn bind(settings: &Settings) -> Result<Self> {
        let mut addresses = BoundAddresses::default();
        let admin = addresses.bind_admin(settings)?;
        let mut roles = RoleListeners { dns: None, injector: None, proxy: None };
        if settings.runs(Role::Dns) {
            roles.dns = addresses.bind_dns(settings)?;
        }
        if settings.runs(Role::Injector) {
            roles.injector = addresses.bind_unless_off("injector", settings.injector_listen.address())?;
        }
        if settings.runs(Role::Proxy) {
            roles.proxy = addresses.bind_proxy(settings)?;
        }
        Ok(Self { admin, roles, addresses })
    }
}

impl ProxyListeners {
    /// Whether the proxy serves an API server on this host, by capture or by the egress socket.
    pub(super) fn serves_this_host(&self) -> bool {
        self.capture_scope.is_some() || self.egress_socket.is_some()
    }
}

impl BoundAddresses {
    /// Each listener's name with its address or path, as the log and `/status` give them.
    pub(super) fn by_name(&self) -> impl Iterator<Item = (String, String)> {
        let tcp = self.tcp.iter().map(|(name, address)| (name.to_string(), address.to_string()));
        tcp.chain(self.egress_socket.iter().map(|path| ("egressSocket".into(), path.display().to_string())))
    }

    fn bind_admin(&mut self, settings: &Settings) -> Result<AdminListeners> {
        let mut listeners = AdminListeners::default();
        if let Some(path) = &settings.admin_socket {
            let socket = socket_store::unix(path);
            listeners.unix =
                Some(socket.map_err(|error| anyhow!("cannot listen on --admin-socket {}: {error}", path.display()))?);
        }
        if let Some(address) = settings.admin_listen.address() {
            match self.bind_tcp("admin", address) {
                Ok(listener) => listeners.tcp = Some(listener),
                Err(error) if error.kind() == io::ErrorKind::AddrInUse && listeners.unix.is_some() => {
                    self.tcp.push(("admin", address));
                    listeners.busy_address = Some(address);
                }
                Err(error) => return Err(cannot_listen("--admin-listen", address, &error)),
            }
        }
        Ok(listeners)
    }

    fn bind_dns(&mut self, settings: &Settings) -> Result<Option<DnsListeners>> {
        let tls = self.bind_unless_off("dns-tls", settings.dns_tls_listen.address())?;
        let udp_and_tcp = match settings.dns_listen {
            None => Some(bind_default_dns()?),
            Some(OrOff::Off) => None,
            Some(OrOff::On(ListenAddress(address))) => {
                Some(bind_udp_and_tcp(address).map_err(|error| dns_error(address, &error))?)
            }
        };
        match &udp_and_tcp {
            Some(sockets) => self.tcp.push(("dns", sockets.tcp.local_addr()?)),
            None if tls.is_none() => return Ok(None),
            None => {}
        }
        Ok(Some(DnsListeners { udp_and_tcp, tls }))
    }

    fn bind_proxy(&mut self, settings: &Settings) -> Result<Option<ProxyListeners>> {
        let mut listeners = ProxyListeners {
            capture_scope: settings.capture_scope(),
            egress_socket: self.bind_egress_socket(settings)?,
            egress_tcp: self.bind_unless_off("egress", settings.egress_listen.address())?,
            sni: self.bind_unless_off("relay", settings.relay_listen.address())?,
            tunnel: None,
        };
        let tunnel_address = tunnel_address(settings)?;
        // With no inbound listener there is no gateway, and agents would wait on a socket that systemd keeps open.
        if !listeners.serves_this_host() && listeners.egress_tcp.is_none() && listeners.sni.is_none() {
            return Ok(None);
        }
        listeners.tunnel = self.bind_unless_off("tunnel", tunnel_address)?;
        Ok(Some(listeners))
    }

    /// Binds the egress socket, unless it is off. Without the privilege for its default path, the socket moves to the
    /// state directory, or else stays off.
    fn bind_egress_socket(&mut self, settings: &Settings) -> Result<Option<EgressSocket>> {
        let mut path = match &settings.egress_socket {
            Some(OrOff::Off) => return Ok(None),
            Some(OrOff::On(path)) => path.clone(),
            None => DEFAULT_EGRESS_SOCKET.into(),
        };
        let mut result = EgressSocket::bind(&path);
        if settings.egress_socket.is_none() && result.as_ref().is_err_and(lacks_privilege) {
            path = settings.state_dir().join("egress.sock");
            result = EgressSocket::bind(&path);
            if result.as_ref().is_err_and(lacks_privilege) {
                warn!("no privilege for {DEFAULT_EGRESS_SOCKET} or {}, so the egress socket stays off", path.display());
                return Ok(None);
            }
            warn!("no privilege for {DEFAULT_EGRESS_SOCKET}, so the egress socket moves to {}", path.display());
        }
        let socket = result.map_err(|error| cannot_listen("--egress-socket", path.display(), &error))?;
        self.egress_socket = Some(path);
        Ok(Some(socket))
    }

    fn bind_unless_off(&mut self, name: &'static str, address: Option<SocketAddr>) -> Result<Option<TcpListener>> {
        let Some(address) = address else { return Ok(None) };
        match self.bind_tcp(name, address) {
            Ok(listener) => Ok(Some(listener)),
            Err(error) => Err(cannot_listen(&format!("--{name}-listen"), address, &error)),
        }
    }

    /// Listens at `address` and records where, which for port 0 is the port that the kernel chose.
    fn bind_tcp(&mut self, name: &'static str, address: SocketAddr) -> io::Result<TcpListener> {
        let listener = socket_store::tcp(address)?;
        self.tcp.push((name, listener.local_addr()?));
        Ok(listener)
    }
}

/// The address of the tunnel listener, or `None` if it is off.
fn tunnel_address(settings: &Settings) -> Result<Option<SocketAddr>> {
    match (&settings.tunnel_listen, settings.route()) {
        (Some(OrOff::Off), RouteMode::Tunnel) => {
            bail!("--route tunnel needs agents; set --tunnel-listen to an address")
        }
        (Some(given), _) => Ok(given.address()),
        (None, RouteMode::Direct) => Ok(None),
        (None, _) => Ok(Some(wildcard_address(DEFAULT_TUNNEL_PORT))),
    }
}

/// Binds the default DNS address, or without the privilege for port 53, the same address with another port.
fn bind_default_dns() -> Result<hookway_dns::Sockets> {
    match bind_udp_and_tcp(DEFAULT_DNS) {
        Err(error) if lacks_privilege(&error) => {
            warn!("no privilege for {DEFAULT_DNS}, so DNS moves to {UNPRIVILEGED_DNS}");
            bind_udp_and_tcp(UNPRIVILEGED_DNS).map_err(|error| dns_error(UNPRIVILEGED_DNS, &error))
        }
        result => result.map_err(|error| dns_error(DEFAULT_DNS, &error)),
    }
}

/// TCP is bound first, so that for port 0 the UDP socket gets the same port.
fn bind_udp_and_tcp(address: SocketAddr) -> io::Result<hookway_dns::Sockets> {
    let tcp = socket_store::tcp(address)?;
    let udp = socket_store::udp(tcp.local_addr()?)?;
    Ok(hookway_dns::Sockets { udp, tcp })
}

fn lacks_privilege(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem)
}

fn dns_error(address: SocketAddr, error: &io::Error) -> Error {
    cannot_listen("--dns-listen", address, error)
}

/// The error for a listener that cannot be bound, with its remedies.
fn cannot_listen(flag: &str, address: impl Display, error: &io::Error) -> Error {
    let is_held_by_hookway = error.get_ref().is_some_and(|cause| cause.is::<StillRunning>());
    let problem = match error.kind() {
        _ if is_held_by_hookway => format!("{error}; stop that first, or"),
        io::ErrorKind::AddrInUse => "it is in use; stop what holds it, or".into(),
        io::ErrorKind::PermissionDenied => "permission denied; run as root, or".into(),
        io::ErrorKind::AddrNotAvailable => "this host has no such address;".into(),
        _ => format!("{error};"),
    };
    anyhow!("cannot listen on {address}: {problem} set {flag} to somewhere else or to off")
}

const UNPRIVILEGED_DNS: SocketAddr = SocketAddr::new(DEFAULT_DNS.ip(), 1053);

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    /// The names of the listeners that a proxy binds if it has these further flags.
    fn proxy_listeners(flags: &str) -> Vec<String> {
        let line =
            format!("hookway --role proxy --admin-listen off --egress-socket off --tunnel-listen 127.0.0.1:0 {flags}");
        let listeners = Listeners::bind(&Settings::parse_from(line.split_whitespace())).unwrap();
        listeners.addresses.by_name().map(|(name, _)| name).collect()
    }

    #[tokio::test]
    async fn the_tunnel_listens_only_beside_an_inbound_listener() {
        assert!(proxy_listeners("").is_empty());
        assert_eq!(proxy_listeners("--capture webhooks"), ["tunnel"]);
        assert_eq!(proxy_listeners("--relay-listen 127.0.0.1:0"), ["relay", "tunnel"]);
    }

    #[tokio::test]
    async fn beside_an_admin_socket_the_port_that_the_kernel_chose_is_reported() {
        let dir = tempfile::tempdir().unwrap();
        let socket = dir.path().join("admin.sock");
        let flags = ["hookway", "--admin-listen", "127.0.0.1:0", "--admin-socket", socket.to_str().unwrap()];
        let mut addresses = BoundAddresses::default();
        let listeners = addresses.bind_admin(&Settings::parse_from(flags)).unwrap();
        assert_eq!(addresses.tcp, [("admin", listeners.tcp.unwrap().local_addr().unwrap())]);
    }
}

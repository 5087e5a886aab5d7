//! The names and addresses by which other hosts reach this one.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};

use hookway_base::host;
use tokio::net::TcpListener;

use super::context::StartupContext;
use crate::settings::HostPort;

/// The name or address that other hosts should dial to reach the listener at `bound`.
///
/// It is the first that exists of `--advertise`, the listener's own address, the host's address that faces the API
/// server, and the host's first address.
pub(super) fn advertised_host(context: &StartupContext, bound: SocketAddr) -> HostPort {
    if let Some(advertise) = &context.settings.advertise {
        return advertise.address.clone();
    }
    if !bound.ip().is_unspecified() {
        return bound.ip().into();
    }
    let ip = host::reachable_address(context.api_server_address(), bound.is_ipv6());
    ip.unwrap_or(Ipv4Addr::LOCALHOST.into()).into()
}

/// The SANs for the certificate of `listener`: everything that a client might call this host by, and `extra`.
pub(super) fn subject_alt_names(
    context: &StartupContext,
    listener: &TcpListener,
    extra: &[String],
) -> io::Result<Vec<String>> {
    let mut names = vec![advertised_host(context, listener.local_addr()?).host, host::name(), "localhost".into()];
    names.extend(host::addresses()?.iter().map(ToString::to_string));
    names.extend_from_slice(extra);
    Ok(names)
}

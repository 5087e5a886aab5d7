//! What a client asks to reach, and the cluster object that this turns out to be.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU16;
use std::str::FromStr;

use hookway_cluster::Key;

/// The host and port that a client asks to reach.
///
/// It is normalized: a name is in lower case with no trailing dot, and an IPv4-mapped IPv6 address becomes IPv4.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Destination {
    pub(crate) host: Host,
    pub(crate) port: u16,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Host {
    Ip(IpAddr),
    Name(String),
}

impl From<SocketAddr> for Destination {
    fn from(address: SocketAddr) -> Self {
        Self { host: Host::Ip(address.ip().to_canonical()), port: address.port() }
    }
}

impl FromStr for Destination {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (host, port) = text.rsplit_once(':').ok_or(())?;
        let port = port.parse::<NonZeroU16>().map_err(drop)?.get();
        if let Ok(address) = text.parse::<SocketAddr>() {
            return Ok(address.into());
        }
        let name = host.strip_suffix('.').unwrap_or(host);
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
        if name.len() > MAX_NAME_BYTES || name.split('.').any(str::is_empty) || !name.bytes().all(is_allowed) {
            return Err(());
        }
        Ok(Self { host: Host::Name(name.to_ascii_lowercase()), port })
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Host::Ip(ip) => SocketAddr::new(*ip, self.port).fmt(f),
            Host::Name(name) => write!(f, "{name}:{}", self.port),
        }
    }
}

/// The cluster object that a [`Destination`] names. Refusals and the access log describe a connection by it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ResolvedDestination {
    /// A Service port, asked for by its ClusterIP or its name.
    Service(ServicePort),
    /// One endpoint of a Service, asked for by the endpoint's own address.
    Endpoint { service: Key, address: SocketAddr },
    /// The kubelet of this node.
    Kubelet(Key),
    /// Anything else, such as a pod that is in no Service.
    Other(Destination),
}

impl ResolvedDestination {
    /// The name under which its connections count against a limit: its Service, its node, or else its address.
    pub(crate) fn limit_group(&self) -> Key {
        match self {
            Self::Service(ServicePort { service, .. }) | Self::Endpoint { service, .. } => service.clone(),
            Self::Kubelet(node) => node.clone(),
            Self::Other(destination) => Key::new(&destination.to_string()),
        }
    }

    /// The Service that it belongs to, if any.
    pub(crate) fn service(&self) -> Option<ServiceRef<'_>> {
        match self {
            Self::Service(service_port) => Some(service_port.into()),
            Self::Endpoint { service, .. } => Some(ServiceRef { key: service, port: None }),
            Self::Kubelet(_) | Self::Other(_) => None,
        }
    }
}

impl fmt::Display for ResolvedDestination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Service(service_port) => service_port.fmt(f),
            Self::Endpoint { service, address } => write!(f, "the endpoint {address} of {service}"),
            Self::Kubelet(node) => write!(f, "the kubelet on {node}"),
            Self::Other(destination) => destination.fmt(f),
        }
    }
}

/// One port of a Service.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct ServicePort {
    pub(crate) service: Key,
    pub(crate) port: u16,
}

impl fmt::Display for ServicePort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.service, self.port)
    }
}

/// The Service that a connection was meant for.
#[derive(Clone, Copy)]
pub(crate) struct ServiceRef<'a> {
    pub(crate) key: &'a Key,
    /// The Service's port, if it is known. A client that asks for an endpoint's address names none.
    pub(crate) port: Option<u16>,
}

impl<'a> From<&'a ServicePort> for ServiceRef<'a> {
    fn from(service_port: &'a ServicePort) -> Self {
        Self { key: &service_port.service, port: Some(service_port.port) }
    }
}

/// The length of the longest DNS name.
const MAX_NAME_BYTES: usize = 253;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_destination_has_one_spelling() {
        for (text, normal) in [
            ("Hook.Demo.svc.:443", "hook.demo.svc:443"),
            ("[FD00:0::1]:443", "[fd00::1]:443"),
            ("[::ffff:127.0.0.1]:22", "127.0.0.1:22"),
        ] {
            assert_eq!(text.parse::<Destination>().unwrap().to_string(), normal);
        }
        let invalid =
            ["", "hook", ":443", "hook:0", "hook:65536", "fd00::1:443", "a/b:1", "user@hook:443", "..:4", "a..b:4"];
        for text in invalid {
            assert_eq!(text.parse::<Destination>(), Err(()), "{text}");
        }
    }
}

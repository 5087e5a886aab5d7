//! The types of value that flags take, and their parsers. Each parser's error says what was expected.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;

use clap::ValueEnum;
use hookway_base::config::is_off;
use hookway_cluster::is_label;
use ipnet::IpNet;
use k8s_openapi::jiff::SignedDuration;
use rustls::pki_types::DnsName;

/// A value of `--role`.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(crate) enum Role {
    All,
    Dns,
    Proxy,
    Injector,
    Agent,
}

/// The value of `--log-format`.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

/// The value of `--route`.
#[derive(Clone, Copy, Debug, ValueEnum)]
pub(super) enum RouteChoice {
    /// Use the agent on the endpoint's node, or else another agent, or else dial directly
    Auto,
    /// Use only agents, so that nothing leaves this host outside mutual TLS
    Tunnel,
    /// Always dial directly
    Direct,
}

/// The value of `--capture`.
#[derive(Clone, Copy, Debug, ValueEnum)]
pub(super) enum CaptureChoice {
    /// Capture nothing
    // YAML reads an unquoted `off` as false.
    #[value(alias = "false")]
    Off,
    /// Capture the Services that the API server calls or that are annotated hookway.dev/capture, and their endpoints
    Webhooks,
    /// Capture those, and every other ClusterIP too
    All,
}

/// A setting that is either a `T` or the word `off`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum OrOff<T> {
    Off,
    On(T),
}

impl<T> OrOff<T> {
    /// The value, or `None` if the setting is off.
    pub(crate) fn value(&self) -> Option<&T> {
        match self {
            Self::Off => None,
            Self::On(value) => Some(value),
        }
    }
}

impl OrOff<ListenAddress> {
    /// The address to listen on, or `None` if the listener is off.
    pub(crate) fn address(&self) -> Option<SocketAddr> {
        self.value().map(|ListenAddress(address)| *address)
    }
}

impl<T: FromStr> FromStr for OrOff<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        if is_off(text) { Ok(Self::Off) } else { text.parse().map(Self::On) }
    }
}

/// An address to listen on, written as `IP:PORT`, as `localhost:PORT`, or as `:PORT` for every address.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ListenAddress(pub(crate) SocketAddr);

impl FromStr for ListenAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let address = match text.split_once(':') {
            Some(("", port)) => port.parse().map(wildcard_address).ok(),
            Some(("localhost", port)) => port.parse().map(|port| (Ipv4Addr::LOCALHOST, port).into()).ok(),
            _ => text.parse().ok(),
        };
        address.map(Self).ok_or("expected IP:PORT (such as 127.0.0.1:53 or [::1]:53), or off")
    }
}

/// A DNS name or an IP address, with or without a port.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct HostPort {
    /// The name or the address. An IPv6 address has no brackets here.
    pub(crate) host: String,
    port: Option<u16>,
}

impl HostPort {
    /// Formats this as `host:port`, with `default_port` if it has no port of its own.
    pub(crate) fn with_default_port(&self, default_port: u16) -> String {
        let host = &self.host;
        let port = self.port.unwrap_or(default_port);
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
    }
}

impl From<IpAddr> for HostPort {
    fn from(ip: IpAddr) -> Self {
        Self { host: ip.to_string(), port: None }
    }
}

impl FromStr for HostPort {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected a name or an address, with or without a port, such as 10.0.0.10:15443";
        if let Ok(ip) = text.trim_matches(['[', ']']).parse::<IpAddr>() {
            return Ok(ip.into());
        }
        if let Ok(address) = text.parse::<SocketAddr>() {
            return Ok(Self { host: address.ip().to_string(), port: Some(address.port()) });
        }
        let (host, port) = match text.split_once(':') {
            Some((host, port)) => (host, Some(port.parse().map_err(|_| EXPECTED)?)),
            None => (text, None),
        };
        if !is_dns_name(&host.trim_end_matches('.').to_lowercase()) {
            return Err(EXPECTED);
        }
        Ok(Self { host: host.into(), port })
    }
}

/// Where an agent finds a gateway, which is written as `[SERVER-NAME@]HOST[:PORT]`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct GatewayAddress {
    /// The TLS server name by which an ingress at the address picks the gateway.
    server_name: Option<String>,
    pub(crate) address: HostPort,
}

impl GatewayAddress {
    /// Formats this as `[server-name@]host:port`, with `default_port` if it has no port of its own.
    pub(crate) fn with_default_port(&self, default_port: u16) -> String {
        let address = self.address.with_default_port(default_port);
        self.server_name.as_ref().map_or_else(|| address.clone(), |name| format!("{name}@{address}"))
    }
}

impl FromStr for GatewayAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let Some((name, address)) = text.split_once('@') else {
            return Ok(Self { server_name: None, address: text.parse()? });
        };
        let name = name.to_lowercase();
        if DnsName::try_from(name.as_str()).is_err() {
            return Err("expected a DNS name before the @, as in cp-0.prod.example.com@ingress.example.com:443");
        }
        Ok(Self { server_name: Some(name), address: address.parse()? })
    }
}

/// The value of `--own-pod`, which is written as `NAME/UID`.
#[derive(Clone, Debug)]
pub(crate) struct OwnPod {
    pub(crate) name: String,
    pub(crate) uid: String,
}

impl FromStr for OwnPod {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split_once('/') {
            Some((name, uid)) if is_dns_name(name) && is_label(uid) => Ok(Self { name: name.into(), uid: uid.into() }),
            _ => Err("expected the pod's NAME/UID"),
        }
    }
}

/// A value of `--capture-uid`. A user's name is looked up while it is parsed.
#[derive(Clone, Debug)]
pub(super) enum CaptureUid {
    Any,
    User(u32),
}

impl FromStr for CaptureUid {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == "any" {
            return Ok(Self::Any);
        }
        // To the kernel, the largest id means "no user".
        if let Ok(uid) = text.parse()
            && uid != u32::MAX
        {
            return Ok(Self::User(uid));
        }
        match nix::unistd::User::from_name(text) {
            Ok(Some(user)) => Ok(Self::User(user.uid.as_raw())),
            _ => Err("expected a user of this host, a user id, or any"),
        }
    }
}

/// The time between repeats of something that can also be off. Use it as `OrOff<Interval>`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Interval(pub(crate) Duration);

impl FromStr for Interval {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        interval(text).map(Self).map_err(|_| "expected a time of at least 1s, such as 30s, or off")
    }
}

/// The address that stands for every address of this host, in both families if the host has IPv6.
pub(crate) fn wildcard_address(port: u16) -> SocketAddr {
    let has_ipv6 = std::net::UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).is_ok();
    if has_ipv6 { (Ipv6Addr::UNSPECIFIED, port).into() } else { (Ipv4Addr::UNSPECIFIED, port).into() }
}

/// Parses a time with its unit, from zero up to a year.
pub(crate) fn duration(text: &str) -> Result<Duration, &'static str> {
    match text.parse::<SignedDuration>().map(Duration::try_from) {
        Ok(Ok(duration)) if duration <= Duration::from_hours(24 * 365) => Ok(duration),
        _ => Err("expected a time with its unit, such as 30s or 5m"),
    }
}

/// Parses an RFC 1123 label, such as the name of a namespace or of a Service.
pub(crate) fn dns_label(text: &str) -> Result<String, &'static str> {
    if is_label(text) { Ok(text.into()) } else { Err("expected up to 63 lower-case letters, digits and hyphens") }
}

/// Parses the time between repeats of something, which must not be zero.
pub(super) fn interval(text: &str) -> Result<Duration, &'static str> {
    let interval = duration(text)?;
    if interval >= Duration::from_secs(1) { Ok(interval) } else { Err("expected at least 1s") }
}

/// Parses the value of `--cert-lifetime`.
pub(super) fn cert_lifetime(text: &str) -> Result<Duration, &'static str> {
    let lifetime = duration(text)?;
    if lifetime >= Duration::from_secs(10) { Ok(lifetime) } else { Err("expected at least 10s") }
}

/// Parses a CIDR, or a single address.
pub(super) fn ip_range(text: &str) -> Result<IpNet, &'static str> {
    if let Ok(ip) = text.parse::<IpAddr>() {
        return Ok(ip.into());
    }
    text.parse().map_err(|_| "expected a range such as 10.0.0.0/8")
}

/// Parses the name of a namespace, or `*`.
pub(super) fn namespace_or_all(text: &str) -> Result<String, &'static str> {
    if text == "*" { Ok(text.into()) } else { dns_label(text) }
}

/// Parses the prefix of an annotation. It goes into the registration's CEL expressions, so it must be only a name.
pub(super) fn annotation_prefix(text: &str) -> Result<String, &'static str> {
    if is_dns_name(text) { Ok(text.into()) } else { Err("expected a DNS name in lower case") }
}

fn is_dns_name(text: &str) -> bool {
    text.split('.').all(is_label)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_may_come_with_or_without_its_port() {
        let dialled = |text: &str| text.parse::<HostPort>().map(|parsed| parsed.with_default_port(1)).ok();
        let cases = [("cp-0.test", "cp-0.test:1"), ("CP:2", "CP:2"), ("::1", "[::1]:1"), ("[::1]:2", "[::1]:2")];
        for (text, expected) in cases {
            assert_eq!(dialled(text).as_deref(), Some(expected));
        }
        assert_eq!(["", "https://cp-0", "cp-0:x", "a b"].map(dialled), [None, None, None, None]);
    }

    #[test]
    fn a_gateways_address_may_begin_with_a_server_name() {
        let dialled = |text: &str| text.parse::<GatewayAddress>().map(|parsed| parsed.with_default_port(1)).ok();
        assert_eq!(dialled("10.0.0.10").unwrap(), "10.0.0.10:1");
        assert_eq!(dialled("CP-0.prod@[fd00::1]:443").unwrap(), "cp-0.prod@[fd00::1]:443");
        for wrong in ["@ingress", "10.0.0.10@ingress", "a b@ingress", "name@", "a@b@c"] {
            assert_eq!(dialled(wrong), None, "{wrong}");
        }
    }
}

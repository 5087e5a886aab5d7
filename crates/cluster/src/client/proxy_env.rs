//! Proxy URLs, and the variables `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`, as Go interprets them.
//!
//! These rules decide how Hookway reaches the API server and an agent its gateways. They also tell the doctor how the
//! API server reaches a webhook.

use std::fmt;
use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::http::uri::Authority;
use ipnet::IpNet;
use percent_encoding::percent_decode_str;

/// The proxy that a variable names, and the hosts that bypass it.
#[derive(Clone, PartialEq)]
pub struct ProxyEnv {
    pub proxy: Proxy,
    /// The value of `NO_PROXY`, which is a comma-separated list.
    pub no_proxy: String,
}

/// An HTTP or SOCKS5 proxy. It is displayed as its URL, without the credentials.
#[derive(Clone, PartialEq)]
pub struct Proxy {
    /// The scheme, in lower case.
    pub scheme: String,
    /// A name or an IP address, without brackets.
    pub host: String,
    pub port: u16,
    /// The user name and the password.
    pub(super) credentials: Option<(String, String)>,
}

impl ProxyEnv {
    /// Reads the variable `name` and `NO_PROXY` through `lookup`. If one is unset or empty, its lower-case form counts.
    ///
    /// Returns `None` if there is no proxy. A value that is not a URL is ignored, as in Go.
    pub fn read(name: &str, lookup: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let non_empty = |name: &str| lookup(name).filter(|value| !value.is_empty());
        let variable = |name: &str| non_empty(name).or_else(|| non_empty(&name.to_lowercase()));
        Some(Self { proxy: Proxy::parse(&variable(name)?)?, no_proxy: variable("NO_PROXY").unwrap_or_default() })
    }

    /// Whether a request for `host` and `port` goes to the proxy. One for loopback never does.
    pub fn applies_to(&self, host: &str, port: u16) -> bool {
        let host = host.trim_matches(['[', ']']).to_lowercase();
        if host == "localhost" || parse_ip(&host).is_some_and(|ip| ip.is_loopback()) {
            return false;
        }
        !self.no_proxy.to_lowercase().split(',').any(|entry| exempts(entry.trim(), &host, port))
    }
}

impl Proxy {
    /// The value of the `Proxy-Authorization` header. It holds a password, so it must not be printed.
    pub fn authorization(&self) -> Option<String> {
        self.credentials.as_ref().map(|(user, password)| basic_authorization(user, password))
    }

    /// Parses a proxy's URL. The scheme is `http` if it is left out.
    pub(super) fn parse(url: &str) -> Option<Self> {
        let (scheme, rest) = url.split_once("://").unwrap_or(("http", url));
        let scheme = scheme.to_lowercase();
        let (credentials, address) = match rest.rsplit_once('@') {
            Some((user_info, address)) => (Some(decode_user_info(user_info)), address),
            None => (None, rest),
        };
        let address: Authority = address.split(['/', '?', '#']).next()?.parse().ok()?;
        let default_port = match scheme.as_str() {
            "https" => 443,
            "socks5" | "socks5h" => 1080,
            _ => 80,
        };
        let port = port_or(&address, default_port)?;
        Some(Self { scheme, host: address.host().trim_matches(['[', ']']).into(), port, credentials })
    }

    pub(super) fn is_socks(&self) -> bool {
        matches!(self.scheme.as_str(), "socks5" | "socks5h")
    }

    /// The host and the port, as a URL has them.
    pub fn authority(&self) -> String {
        let Self { host, port, .. } = self;
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
    }
}

impl fmt::Display for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.scheme, self.authority())
    }
}

/// The port of `authority`, or `default` if it has none. Returns `None` if there is no host, or the port is invalid.
pub(super) fn port_or(authority: &Authority, default: u16) -> Option<u16> {
    if authority.host().is_empty() {
        return None;
    }
    match authority.as_str().rsplit('@').next()?.strip_prefix(authority.host())? {
        "" | ":" => Some(default),
        _ => authority.port_u16(),
    }
}

/// The user name and the password in the part of a URL before the `@`.
pub(super) fn decode_user_info(user_info: &str) -> (String, String) {
    let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let (user, password) = user_info.split_once(':').unwrap_or((user_info, ""));
    (decode(user), decode(password))
}

/// The value of a header for HTTP basic authentication.
pub(super) fn basic_authorization(user: &str, password: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
}

/// Whether one entry of `NO_PROXY` matches. Go resolves no names for this, so a CIDR matches only a literal address.
fn exempts(entry: &str, host: &str, port: u16) -> bool {
    if entry == "*" {
        return true;
    }
    let host_ip = parse_ip(host);
    if let Ok(range) = entry.parse::<IpNet>() {
        return host_ip.is_some_and(|ip| range.contains(&ip));
    }
    let (pattern, required_port) = match entry.rsplit_once(':') {
        // The colons of a bare IPv6 address do not introduce a port.
        Some((pattern, port)) if parse_ip(entry).is_none() => (pattern.trim_matches(['[', ']']), port),
        _ => (entry, ""),
    };
    if pattern.is_empty() || !(required_port.is_empty() || required_port == port.to_string()) {
        return false;
    }
    if host_ip.is_some() {
        return host_ip == parse_ip(pattern);
    }
    match pattern.strip_prefix("*.").or(pattern.strip_prefix('.')) {
        Some(domain) => host.ends_with(&format!(".{domain}")),
        None => host == pattern || host.ends_with(&format!(".{pattern}")),
    }
}

fn parse_ip(text: &str) -> Option<IpAddr> {
    Some(text.parse::<IpAddr>().ok()?.to_canonical())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bypassing(no_proxy: &str) -> ProxyEnv {
        ProxyEnv { proxy: Proxy::parse("proxy:3128").unwrap(), no_proxy: no_proxy.into() }
    }

    #[test]
    fn a_name_is_exempt_by_itself_or_by_a_parent_domain() {
        for (no_proxy, is_proxied) in [
            (".svc.cluster.local,10.96.0.0/12", true),
            ("a.example, .SVC", false),
            ("svc,", false),
            ("*.demo.svc:443", false),
            (".svc:8443", true),
            (".svc:https", true),
            (".hook.demo.svc", true),
            ("*", false),
            ("*:443", true),
            ("", true),
        ] {
            assert_eq!(bypassing(no_proxy).applies_to("Hook.demo.svc", 443), is_proxied, "{no_proxy}");
        }
    }

    #[test]
    fn an_address_is_exempt_by_range_or_by_being_loopback() {
        let env = bypassing(".svc,10.96.0.0/12,fd00::1,[fd00::2]:443,.1.7");
        for host in ["10.96.0.50", "127.0.0.2", "[::1]", "::ffff:127.0.0.1", "fd00::1", "[fd00::2]"] {
            assert!(!env.applies_to(host, 443), "{host}");
        }
        assert!(env.applies_to("10.244.1.7", 443));
    }

    #[test]
    fn a_url_gets_its_default_scheme_and_port() {
        for (url, expected) in [
            ("proxy", Some("http://proxy:80")),
            ("HTTPS://proxy/", Some("https://proxy:443")),
            ("socks5://[fd00::1]", Some("socks5://[fd00::1]:1080")),
            ("http://proxy:port", None),
            ("http://", None),
        ] {
            assert_eq!(Proxy::parse(url).map(|proxy| proxy.to_string()).as_deref(), expected, "{url}");
        }
    }

    #[test]
    fn credentials_are_kept_out_of_the_url() {
        let proxy = Proxy::parse("http://bob:a%40b/c@proxy:3128/").unwrap();
        assert_eq!(proxy.to_string(), "http://proxy:3128");
        assert_eq!(proxy.authorization(), Some(format!("Basic {}", BASE64_STANDARD.encode("bob:a@b/c"))));
    }
}

//! Interpreting the API server's `HTTPS_PROXY` and `NO_PROXY` as Go does.

use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use ipnet::IpNet;

use super::settings::ApiServer;

/// The proxy that `HTTPS_PROXY` names, and the hosts that bypass it.
#[derive(Clone)]
pub(crate) struct ProxyEnv {
    pub(crate) scheme: String,
    pub(crate) host: String,
    pub(crate) port: u16,
    /// The value of `NO_PROXY`, which is a comma-separated list.
    pub(crate) no_proxy: String,
    /// The value of the `Proxy-Authorization` header. It holds a password, so it is never printed.
    pub(crate) authorization: Option<String>,
}

impl ProxyEnv {
    /// Reads the API server's variables. It returns `None` if `HTTPS_PROXY` is unset or is not a URL.
    pub(crate) fn read(server: &ApiServer) -> Option<Self> {
        let url = server.variable("HTTPS_PROXY")?;
        let (scheme, rest) = url.split_once("://").unwrap_or(("http", url));
        let (authorization, address) = match rest.rsplit_once('@') {
            Some((credentials, address)) => (Some(basic_authorization(credentials)), address),
            None => (None, rest),
        };
        let address: hyper::http::uri::Authority = address.split('/').next()?.parse().ok()?;
        Some(Self {
            scheme: scheme.to_lowercase(),
            host: address.host().trim_matches(['[', ']']).into(),
            port: address.port_u16().unwrap_or(if scheme == "https" { 443 } else { 80 }),
            no_proxy: server.variable("NO_PROXY").unwrap_or_default().into(),
            authorization,
        })
    }

    /// Whether a request for `host` and `port` goes to the proxy.
    pub(crate) fn applies_to(&self, host: &str, port: u16) -> bool {
        if host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback()) {
            return false;
        }
        let no_proxy = self.no_proxy.to_lowercase();
        let mut entries = no_proxy.split(',').map(str::trim).filter(|entry| !entry.is_empty());
        !entries.any(|entry| exempts(entry, host, port))
    }

    /// The proxy's URL, without its credentials.
    pub(crate) fn url(&self) -> String {
        format!("{}://{}:{}", self.scheme, self.host, self.port)
    }
}

fn basic_authorization(percent_encoded_credentials: &str) -> String {
    let credentials: Vec<u8> = percent_encoding::percent_decode_str(percent_encoded_credentials).collect();
    format!("Basic {}", BASE64_STANDARD.encode(credentials))
}

/// Whether one entry of `NO_PROXY` matches. Go resolves no names for this, so a CIDR matches only a literal address.
fn exempts(entry: &str, host: &str, port: u16) -> bool {
    let host_ip = host.parse::<IpAddr>().ok();
    if let Ok(range) = entry.parse::<IpNet>() {
        return host_ip.is_some_and(|ip| range.contains(&ip));
    }
    let (pattern, required_port) = match entry.rsplit_once(':') {
        // The colons of a bare IPv6 address do not introduce a port.
        Some((pattern, port)) if entry.parse::<IpAddr>().is_err() => (pattern, port.parse::<u16>().ok()),
        _ => (entry, None),
    };
    if required_port.is_some_and(|required| required != port) {
        return false;
    }
    if let Ok(exempt_ip) = pattern.trim_matches(['[', ']']).parse::<IpAddr>() {
        return host_ip == Some(exempt_ip);
    }
    match pattern.strip_prefix("*.").or(pattern.strip_prefix('.')) {
        Some(domain) => host.ends_with(&format!(".{domain}")),
        None => pattern == "*" || host == pattern || host.ends_with(&format!(".{pattern}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxy(url: &str, no_proxy: &str) -> ProxyEnv {
        ProxyEnv::read(&ApiServer::for_test("", &[("https_proxy", url), ("NO_PROXY", no_proxy)])).unwrap()
    }

    #[test]
    fn a_service_is_exempt_by_its_short_name_only() {
        for (no_proxy, is_proxied) in [
            (".svc.cluster.local,10.96.0.0/12", true),
            ("a.example, .SVC", false),
            ("svc", false),
            ("*.demo.svc:443", false),
            (".svc:8443", true),
            (".hook.demo.svc", true),
            ("*", false),
            ("", true),
        ] {
            assert_eq!(proxy("proxy:3128", no_proxy).applies_to("hook.demo.svc", 443), is_proxied, "{no_proxy}");
        }
    }

    #[test]
    fn an_address_is_exempt_by_range_or_by_being_loopback() {
        let proxy = proxy("proxy:3128", ".svc,10.96.0.0/12,fd00::1,[fd00::2]:443");
        let hosts = ["10.96.0.50", "127.0.0.1", "fd00::1", "fd00::2", "10.244.1.7"];
        assert_eq!(hosts.map(|host| proxy.applies_to(host, 443)), [false, false, false, false, true]);
    }

    #[test]
    fn credentials_are_kept_out_of_the_url() {
        let proxy = proxy("http://bob:a%40b/c@proxy:3128/", "");
        assert_eq!(proxy.url(), "http://proxy:3128");
        assert_eq!(proxy.authorization, Some(format!("Basic {}", BASE64_STANDARD.encode("bob:a@b/c"))));
    }
}

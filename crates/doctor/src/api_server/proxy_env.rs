//! `HTTPS_PROXY` and `NO_PROXY`, as Go reads them.

use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use ipnet::IpNet;

use super::ApiServer;

#[derive(Clone)]
pub(crate) struct ProxyEnv {
    pub(crate) scheme: String,
    pub(crate) host: String,
    pub(crate) port: u16,
    pub(crate) no_proxy: String,
    /// For `Proxy-Authorization`. It is never shown.
    pub(crate) authorization: Option<String>,
}

impl ProxyEnv {
    pub(crate) fn of(server: &ApiServer) -> Option<Self> {
        let url = server.variable("HTTPS_PROXY")?;
        let (scheme, rest) = url.split_once("://").unwrap_or(("http", url));
        let (credentials, address) =
            rest.rsplit_once('@').map_or((None, rest), |(user, address)| (Some(user), address));
        let address: hyper::http::uri::Authority = address.split('/').next()?.parse().ok()?;
        let basic = |text| {
            format!("Basic {}", BASE64_STANDARD.encode(Vec::from_iter(percent_encoding::percent_decode_str(text))))
        };
        Some(Self {
            scheme: scheme.to_lowercase(),
            host: address.host().trim_matches(['[', ']']).into(),
            port: address.port_u16().unwrap_or(if scheme == "https" { 443 } else { 80 }),
            no_proxy: server.variable("NO_PROXY").unwrap_or_default().into(),
            authorization: credentials.map(basic),
        })
    }

    /// Whether a request for `host` goes to the proxy. A range exempts only a host that is written as an address.
    pub(crate) fn takes(&self, host: &str, port: u16) -> bool {
        let ip = host.parse::<IpAddr>().ok();
        let exempts = |entry: &str| {
            if let Ok(range) = entry.parse::<IpNet>() {
                return ip.is_some_and(|ip| range.contains(&ip));
            }
            let with_port = entry.rsplit_once(':').filter(|_| entry.parse::<IpAddr>().is_err());
            let (pattern, only_port) = with_port.map_or((entry, None), |(pattern, port)| (pattern, port.parse().ok()));
            let matches = match (
                pattern.trim_matches(['[', ']']).parse::<IpAddr>(),
                pattern.strip_prefix("*.").or(pattern.strip_prefix('.')),
            ) {
                (Ok(exempt), _) => ip == Some(exempt),
                (_, Some(domain)) => host.ends_with(&format!(".{domain}")),
                (_, None) => pattern == "*" || host == pattern || host.ends_with(&format!(".{pattern}")),
            };
            matches && only_port.is_none_or(|only: u16| only == port)
        };
        let is_local = host == "localhost" || ip.is_some_and(|ip| ip.is_loopback());
        !is_local
            && !self.no_proxy.to_lowercase().split(',').map(str::trim).filter(|entry| !entry.is_empty()).any(exempts)
    }

    pub(crate) fn address(&self) -> String {
        format!("{}://{}:{}", self.scheme, self.host, self.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxy(url: &str, no_proxy: &str) -> ProxyEnv {
        ProxyEnv::of(&ApiServer::with("", &[("https_proxy", url), ("NO_PROXY", no_proxy)])).unwrap()
    }

    #[test]
    fn a_service_is_exempt_by_its_short_name_only() {
        for (no_proxy, taken) in [
            (".svc.cluster.local,10.96.0.0/12", true),
            ("a.example, .SVC", false),
            ("svc", false),
            ("*.demo.svc:443", false),
            (".svc:8443", true),
            (".hook.demo.svc", true),
            ("*", false),
            ("", true),
        ] {
            assert_eq!(proxy("proxy:3128", no_proxy).takes("hook.demo.svc", 443), taken, "{no_proxy}");
        }
    }

    #[test]
    fn an_address_is_exempt_by_range_or_by_being_loopback() {
        let proxy = proxy("proxy:3128", ".svc,10.96.0.0/12,fd00::1,[fd00::2]:443");
        let taken = ["10.96.0.50", "127.0.0.1", "fd00::1", "fd00::2", "10.244.1.7"].map(|host| proxy.takes(host, 443));
        assert_eq!(taken, [false, false, false, false, true]);
    }

    #[test]
    fn credentials_are_kept_apart_from_the_address() {
        let proxy = proxy("http://bob:a%40b/c@proxy:3128/", "");
        assert_eq!(proxy.address(), "http://proxy:3128");
        assert_eq!(proxy.authorization, Some(format!("Basic {}", BASE64_STANDARD.encode("bob:a@b/c"))));
    }
}

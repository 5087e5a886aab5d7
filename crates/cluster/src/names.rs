//! The DNS names of Services.

use std::fmt;
use std::str::FromStr;

use crate::model::Key;

/// The cluster's DNS domain, such as `cluster.local`, in lower case with no final dot.
#[derive(Clone, Debug, PartialEq)]
pub struct ClusterDomain(String);

impl ClusterDomain {
    /// The Service that `host` names, if `host` is `name.namespace.svc`, either alone or followed by this domain.
    ///
    /// `host` must be in lower case, with no final dot. Whether the Service exists is not checked.
    pub fn service_named(&self, host: &str) -> Option<Key> {
        let mut parts = host.splitn(4, '.');
        let name = parts.next()?;
        let namespace = parts.next()?;
        if parts.next()? != "svc" || parts.next().is_some_and(|domain| domain != self.0) {
            return None;
        }
        Some(Key::namespaced(namespace, name))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Default for ClusterDomain {
    fn default() -> Self {
        Self("cluster.local".into())
    }
}

impl FromStr for ClusterDomain {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let domain = normalize_host(text);
        if domain.len() > MAX_DOMAIN_LEN || !domain.split('.').all(is_label) {
            return Err("expected a DNS name such as cluster.local");
        }
        Ok(Self(domain))
    }
}

impl fmt::Display for ClusterDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Whether `text` is an RFC 1123 label in lower case, as the name of a namespace or a Service must be.
pub fn is_label(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    (1..=63).contains(&text.len()) && text.bytes().all(is_allowed) && !text.starts_with('-') && !text.ends_with('-')
}

/// Converts a host name to the form in which names are compared: lower case, with no final dot.
pub(crate) fn normalize_host(host: &str) -> String {
    host.strip_suffix('.').unwrap_or(host).to_ascii_lowercase()
}

/// The longest domain that leaves space for two full labels and `svc` within the 253 characters of a DNS name.
const MAX_DOMAIN_LEN: usize = 121;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_service_has_two_names() {
        let domain: ClusterDomain = "Corp.Example.".parse().unwrap();
        for host in ["hook.demo.svc", "hook.demo.svc.corp.example"] {
            assert_eq!(domain.service_named(host), Some(Key::namespaced("demo", "hook")));
        }
        for host in ["hook.demo", "demo.svc", "hook.demo.svc.cluster.local", "a.hook.demo.svc"] {
            assert_eq!(domain.service_named(host), None, "{host}");
        }
    }

    #[test]
    fn a_domain_is_a_dns_name() {
        for text in ["", "a..b", "cluster local", "-a"] {
            assert!(text.parse::<ClusterDomain>().is_err(), "{text}");
        }
    }
}

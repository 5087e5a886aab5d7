//! The DNS names of Services.

use std::fmt;
use std::str::FromStr;

use crate::model::Key;

/// The cluster's DNS domain, such as `cluster.local`, in lower case with no final dot.
#[derive(Clone, Debug, PartialEq)]
pub struct ClusterDomain(String);

impl ClusterDomain {
    /// The Service that `host` names, as `name.namespace.svc` with or without this domain. `host` is in lower case.
    pub fn service_named(&self, host: &str) -> Option<Key> {
        split_service_name(host).and_then(|(key, domain)| domain.is_none_or(|domain| domain == self.0).then_some(key))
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
        // Leaves room for two full labels and `svc` within the 253 characters of a name.
        if domain.len() > 121 || !domain.split('.').all(is_label) {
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

/// Splits `name.namespace.svc[.domain]` into the Service and the domain.
fn split_service_name(host: &str) -> Option<(Key, Option<&str>)> {
    let mut labels = host.splitn(4, '.');
    let (name, namespace) = (labels.next()?, labels.next()?);
    (labels.next()? == "svc").then(|| (Key::namespaced(namespace, name), labels.next()))
}

pub(crate) fn normalize_host(host: &str) -> String {
    host.strip_suffix('.').unwrap_or(host).to_ascii_lowercase()
}

/// Whether `text` is a name that Kubernetes allows for a namespace or a Service.
pub fn is_label(text: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    (1..=63).contains(&text.len()) && text.bytes().all(allowed) && !text.starts_with('-') && !text.ends_with('-')
}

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

//! Whether a server's certificate is for the name by which the server was called.

use std::net::IpAddr;

use rustls::pki_types::ServerName;
use x509_parser::prelude::GeneralName;

use crate::certificate::{Certificate, ip_address, name_text};
use crate::error::VerifyError;

/// Fails unless one of the leaf's alternative names matches `name`. The common name never counts.
pub(crate) fn check(leaf: &Certificate<'_>, name: &ServerName<'_>) -> Result<(), VerifyError> {
    let is_match = |candidate: &GeneralName<'_>| match (candidate, name) {
        (GeneralName::DNSName(pattern), ServerName::DnsName(host)) => matches(pattern, host.as_ref()),
        (GeneralName::IPAddress(bytes), ServerName::IpAddress(address)) => {
            ip_address(bytes).is_some_and(|own| own.to_canonical() == IpAddr::from(*address).to_canonical())
        }
        _ => false,
    };
    if leaf.alternative_names().iter().any(is_match) {
        return Ok(());
    }
    let valid_for = leaf.alternative_names().iter().filter_map(name_text).take(MAX_NAMES_SHOWN).collect();
    Err(VerifyError::WrongName { name: name.to_str().into(), valid_for })
}

/// Whether `host` is `pattern`, in which a whole first label of `*` stands for any one label.
fn matches(pattern: &str, host: &str) -> bool {
    let relative = host.strip_suffix('.').unwrap_or(host);
    match (pattern.strip_prefix("*."), relative.split_once('.')) {
        (Some(domain), Some((_, parent))) => domain.eq_ignore_ascii_case(parent),
        _ => pattern.eq_ignore_ascii_case(relative) || pattern.eq_ignore_ascii_case(host),
    }
}

const MAX_NAMES_SHOWN: usize = 16;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_stands_for_one_whole_first_label() {
        for (pattern, host, expected) in [
            ("API.test", "api.TEST.", true),
            ("*.test", "api.test", true),
            ("*.test", "a.api.test", false),
            ("*.test", "test", false),
            ("*", "test", false),
            ("a*.test", "api.test", false),
            ("api.*", "api.test", false),
            ("api.test.", "api.test", false),
        ] {
            assert_eq!(matches(pattern, host), expected, "{pattern} and {host}");
        }
    }
}

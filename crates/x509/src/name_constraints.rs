//! A CA's name constraints, which limit the alternative names of the certificates below it.

use std::mem::discriminant;
use std::net::IpAddr;

use x509_parser::prelude::{GeneralName, GeneralSubtree, ParsedExtension};

use crate::certificate::{Certificate, name_text};
use crate::error::VerifyError;

/// Fails unless the constraints of `ca` allow every alternative name of the certificates `below` it.
///
/// A name is limited only by constraints of its own kind. Subjects are not limited at all, because Go does not
/// implement constraints on directory names.
pub(crate) fn check(ca: &Certificate<'_>, below: &[&Certificate<'_>]) -> Result<(), VerifyError> {
    let constraints = ca.extension(|extension| match extension {
        ParsedExtension::NameConstraints(constraints) => Some(constraints),
        _ => None,
    });
    let Some(constraints) = constraints else { return Ok(()) };
    let permitted = constraints.permitted_subtrees.as_deref().unwrap_or_default();
    let excluded = constraints.excluded_subtrees.as_deref().unwrap_or_default();
    let names = below.iter().flat_map(|certificate| certificate.alternative_names());
    if names.clone().count().saturating_mul(permitted.len() + excluded.len()) > MAX_COMPARISONS {
        return Err(VerifyError::TooComplex);
    }
    for name in names {
        if let Some(text) = name_text(name)
            && !is_allowed(name, permitted, excluded)
        {
            return Err(VerifyError::NameNotAllowed { certificate: ca.in_chain(), name: text });
        }
    }
    Ok(())
}

/// Whether `base` is well formed as the base of a subtree.
pub(crate) fn is_valid_base(base: &GeneralName<'_>) -> bool {
    let is_valid_suffix = |text: &str| text.is_empty() || is_domain(text.strip_prefix('.').unwrap_or(text));
    match base {
        GeneralName::RFC822Name(address) if address.contains('@') => mailbox(address).is_some(),
        GeneralName::DNSName(text) | GeneralName::RFC822Name(text) => is_valid_suffix(text),
        GeneralName::URI(text) => is_valid_suffix(text) && text.parse::<IpAddr>().is_err(),
        GeneralName::IPAddress(bytes) => {
            let mask = &bytes[bytes.len() / 2..];
            let bits = mask.iter().flat_map(|byte| (0..8).rev().map(move |bit| (byte >> bit) & 1));
            [8, 32].contains(&bytes.len()) && bits.skip_while(|bit| *bit == 1).all(|bit| bit == 0)
        }
        GeneralName::Invalid(..) => false,
        _ => true,
    }
}

fn is_allowed(name: &GeneralName<'_>, permitted: &[GeneralSubtree<'_>], excluded: &[GeneralSubtree<'_>]) -> bool {
    // Under a CA with constraints of any kind, Go refuses a name that it cannot parse.
    match name {
        GeneralName::DNSName(text) if !is_domain(text) => return false,
        GeneralName::RFC822Name(address) if mailbox(address).is_none() => return false,
        _ => {}
    }
    let is_same_kind = |subtree: &&GeneralSubtree<'_>| discriminant(&subtree.base) == discriminant(name);
    let mut permitted = permitted.iter().filter(is_same_kind).peekable();
    let is_permitted =
        permitted.peek().is_none() || permitted.any(|subtree| is_within(name, &subtree.base) == Some(true));
    let is_clear_of = |base: &GeneralName<'_>| is_within(name, base) == Some(false) && !wildcard_covers(name, base);
    is_permitted && excluded.iter().filter(is_same_kind).all(|subtree| is_clear_of(&subtree.base))
}

/// Whether `name` is in the subtree at `base`. It is `None` if one of them is in a form that cannot be compared.
fn is_within(name: &GeneralName<'_>, base: &GeneralName<'_>) -> Option<bool> {
    match (name, base) {
        (GeneralName::DNSName(name), GeneralName::DNSName(base)) => is_in_domain(name, base),
        (GeneralName::URI(uri), GeneralName::URI(base)) => is_in_domain(uri_domain(uri)?, base),
        (GeneralName::RFC822Name(address), GeneralName::RFC822Name(base)) => {
            let (user, domain) = mailbox(address)?;
            match base.split_once('@') {
                Some((base_user, base_domain)) => Some(user == base_user && domain.eq_ignore_ascii_case(base_domain)),
                None => is_in_domain(domain, base),
            }
        }
        (GeneralName::IPAddress(address), GeneralName::IPAddress(base)) => {
            let (network, mask) = base.split_at(base.len() / 2);
            let mut bytes = address.iter().zip(network).zip(mask);
            Some(address.len() == network.len() && bytes.all(|((own, network), mask)| own & mask == network & mask))
        }
        _ => None,
    }
}

/// Whether `name` is `base` or is under it. A `base` with a leading dot has only the names under it.
fn is_in_domain(name: &str, base: &str) -> Option<bool> {
    if base.is_empty() {
        return Some(true);
    }
    let domain = base.strip_prefix('.').unwrap_or(base);
    if !is_domain(name) || !is_domain(domain) {
        return None;
    }
    let mut labels = name.rsplit('.');
    let has_suffix = domain.rsplit('.').all(|label| labels.next().is_some_and(|own| own.eq_ignore_ascii_case(label)));
    Some(has_suffix && (domain == base || labels.next().is_some()))
}

fn is_domain(text: &str) -> bool {
    text.split('.').all(|label| !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_graphic()))
}

/// The user and the domain of an email address, unless it is malformed or needs quoting.
fn mailbox(address: &str) -> Option<(&str, &str)> {
    let (user, domain) = address.split_once('@')?;
    let is_plain = is_domain(user) && !user.contains(['"', '\\', '(', ')', ',', ':', ';', '<', '>', '[', ']']);
    (is_plain && is_domain(domain)).then_some((user, domain))
}

/// Whether `name` is a wildcard that can stand for `base`, as `*.example.com` can for `secret.example.com`.
fn wildcard_covers(name: &GeneralName<'_>, base: &GeneralName<'_>) -> bool {
    let (GeneralName::DNSName(name), GeneralName::DNSName(base)) = (name, base) else { return false };
    let (Some((first, parent)), Some((base_first, base_parent))) = (name.split_once('.'), base.split_once('.')) else {
        return false;
    };
    first.starts_with('*') && !base_first.is_empty() && parent.eq_ignore_ascii_case(base_parent)
}

/// The host of a URI, if it is a plain domain name.
fn uri_domain(uri: &str) -> Option<&str> {
    let authority = uri.split_once(':')?.1.strip_prefix("//")?.split(['/', '?', '#']).next()?;
    let host = authority.rsplit('@').next()?.split(':').next()?;
    (!host.is_empty() && !host.contains(['[', '%']) && host.parse::<IpAddr>().is_err()).then_some(host)
}

/// Go's limit on the work that one CA's constraints may cause.
const MAX_COMPARISONS: usize = 250_000;

#[cfg(test)]
mod tests {
    use x509_parser::prelude::GeneralName::{DNSName, IPAddress, RFC822Name, URI};

    use super::*;

    /// Whether `name` is allowed if `base` is permitted, and whether it is allowed if `base` is excluded.
    fn verdicts(name: &GeneralName<'_>, base: GeneralName<'_>) -> [bool; 2] {
        let subtrees = [GeneralSubtree { base }];
        [is_allowed(name, &subtrees, &[]), is_allowed(name, &[], &subtrees)]
    }

    #[test]
    fn a_name_is_inside_or_outside_a_subtree_of_its_kind() {
        let ten = IPAddress(&[10, 0, 0, 0, 255, 0, 0, 0]);
        for (name, base, is_inside) in [
            (DNSName("a.Example.com"), DNSName("example.com"), true),
            (DNSName("example.com"), DNSName("example.com"), true),
            (DNSName("example.com"), DNSName(".example.com"), false),
            (DNSName("badexample.com"), DNSName("example.com"), false),
            (DNSName("anything"), DNSName(""), true),
            (URI("spiffe://user@cluster.local:1/node/a"), URI("cluster.local"), true),
            (URI("spiffe://other/@cluster.local"), URI("cluster.local"), false),
            (RFC822Name("a@example.com"), RFC822Name("example.com"), true),
            (RFC822Name("a@example.com"), RFC822Name("b@example.com"), false),
            (IPAddress(&[10, 1, 2, 3]), ten.clone(), true),
            (IPAddress(&[11, 1, 2, 3]), ten.clone(), false),
            (IPAddress(&[10; 16]), ten, false),
        ] {
            assert_eq!(verdicts(&name, base), [is_inside, !is_inside], "{name}");
        }
    }

    #[test]
    fn a_name_that_could_be_on_either_side_is_refused() {
        for (name, base) in [
            (DNSName("*.example.com"), DNSName("secret.example.com")),
            (DNSName("secret.example.com."), DNSName("example.com")),
            (URI("urn:example.com"), URI("example.com")),
            (URI("https://10.0.0.1/"), URI("example.com")),
        ] {
            assert_eq!(verdicts(&name, base), [false, false], "{name}");
        }
    }

    #[test]
    fn a_constraint_of_another_kind_does_not_apply() {
        assert_eq!(verdicts(&IPAddress(&[127, 0, 0, 1]), DNSName("example.com")), [true, true]);
    }
}

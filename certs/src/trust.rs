//! Which CAs are believed.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::path::Path;

use hookway_base::files::FileError;
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use serde::{Deserialize, Serialize};

use crate::x509::{self, Validity};

/// A CA's certificate. An intermediate is trusted by itself, so that its parent's other certificates are not.
#[derive(Clone, Debug, PartialEq)]
pub struct Root {
    /// Of its key, so that a CA whose certificate is renewed is still the same CA.
    pub fingerprint: String,
    pub validity: Validity,
    pub(crate) der: CertificateDer<'static>,
}

impl Root {
    pub fn pem(&self) -> String {
        x509::to_pem(&self.der)
    }

    /// Every certificate in a file. There is at least one.
    pub(crate) fn parse_all(name: &str, pem: &[u8]) -> Result<Vec<Self>, String> {
        let root = |der: CertificateDer<'static>| {
            let parsed = x509::parse(name, &der)?;
            Ok(Self { fingerprint: x509::fingerprint(parsed.public_key().raw), validity: Validity::of(&parsed), der })
        };
        x509::certificates(name, pem)?.into_iter().map(root).collect()
    }
}

/// The roots to believe, and those that a rotation has ended.
///
/// Naming the ended ones lets an agent merge what it hears in any order: from a file that is out of date, or from
/// gateways that are a step apart.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(into = "Written", try_from = "Written")]
pub struct TrustBundle {
    roots: Vec<Root>,
    /// Fingerprints, the latest last.
    retired: Vec<String>,
}

impl TrustBundle {
    /// Reads the roots in `pem`. An error starts with `name`, which says where the PEM came from.
    pub fn parse(name: &str, pem: &[u8]) -> Result<Self, String> {
        Ok(Self::new(Root::parse_all(name, pem)?, Vec::new()))
    }

    /// The file that `flag` names.
    pub fn from_file(flag: &str, path: &Path) -> Result<Self, String> {
        let pem = std::fs::read(path).map_err(|error| format!("{flag} {}", FileError::io(path, &error)))?;
        Self::parse(&format!("{flag} {}", path.display()), &pem)
    }

    pub fn pem(&self) -> String {
        self.roots.iter().map(Root::pem).collect()
    }

    pub fn fingerprints(&self) -> BTreeSet<String> {
        self.roots.iter().map(|root| root.fingerprint.clone()).collect()
    }

    /// The roots of both, less those that either has retired.
    pub fn merged(&self, other: &Self) -> Self {
        Self::new([&*self.roots, &other.roots].concat(), [&*self.retired, &other.retired].concat())
    }

    /// Whether the two are stages of one CA's history.
    pub fn is_related_to(&self, other: &Self) -> bool {
        let history =
            |trust: &Self| trust.fingerprints().into_iter().chain(trust.retired.clone()).collect::<BTreeSet<_>>();
        !history(self).is_disjoint(&history(other))
    }

    pub(crate) fn new(mut roots: Vec<Root>, mut retired: Vec<String>) -> Self {
        let mut seen = BTreeSet::new();
        retired.retain(|fingerprint| seen.insert(fingerprint.clone()));
        roots.retain(|root| seen.insert(root.fingerprint.clone()));
        // One order on every host, whichever root it signs with.
        roots.sort_by(|a, b| a.fingerprint.cmp(&b.fingerprint));
        retired.drain(..retired.len().saturating_sub(MAX_RETIRED));
        Self { roots, retired }
    }

    /// Of two with the same keys: whether one of these certificates ends later than the other's, and none sooner.
    pub(crate) fn renews(&self, other: &Self) -> bool {
        let ends = || self.roots.iter().zip(&other.roots).map(|(a, b)| a.validity.not_after.cmp(&b.validity.not_after));
        ends().any(Ordering::is_gt) && ends().all(Ordering::is_ge)
    }

    pub(crate) fn retired(&self) -> &[String] {
        &self.retired
    }

    pub(crate) fn store(&self) -> RootCertStore {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(self.roots.iter().map(|root| root.der.clone()));
        store
    }
}

#[derive(Deserialize, Serialize)]
struct Written {
    roots: String,
    retired: Vec<String>,
}

impl From<TrustBundle> for Written {
    fn from(trust: TrustBundle) -> Self {
        Self { roots: trust.pem(), retired: trust.retired }
    }
}

impl TryFrom<Written> for TrustBundle {
    type Error = String;

    fn try_from(Written { roots, retired }: Written) -> Result<Self, String> {
        Ok(Self::new(
            if roots.is_empty() { Vec::new() } else { Root::parse_all("the trust bundle", roots.as_bytes())? },
            retired,
        ))
    }
}

const MAX_RETIRED: usize = 100;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::authority::Authority;

    #[test]
    fn a_retired_root_stays_out_in_any_order() {
        let [old, new] = [(); 2].map(|()| Authority::for_test().root);
        let before = TrustBundle::new(vec![old.clone()], Vec::new());
        let both = TrustBundle::new(vec![old.clone(), new.clone()], Vec::new());
        let after = TrustBundle::new(vec![new.clone()], vec![old.fingerprint]);
        assert_eq!(after.merged(&both).merged(&before), after);
        assert_eq!(before.merged(&both).merged(&after), after);
        assert!(before.is_related_to(&after) && !before.is_related_to(&TrustBundle::new(vec![new], Vec::new())));
        assert_eq!(serde_json::from_value::<TrustBundle>(serde_json::to_value(&after).unwrap()).unwrap(), after);
    }
}

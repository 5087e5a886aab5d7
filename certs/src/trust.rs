//! Trust bundles: the root certificates that a peer's chain must lead to.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::path::Path;

use hookway_base::files::FileError;
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use serde::{Deserialize, Serialize};

use crate::crypto::fingerprint;
use crate::x509::{self, Validity};

/// A trust anchor: the certificate of a CA.
///
/// It can be an intermediate CA. That is then trusted by itself, so other certificates from its parent are not.
#[derive(Clone, Debug, PartialEq)]
pub struct Root {
    /// The fingerprint of the public key, so a CA whose certificate is renewed keeps its fingerprint.
    pub fingerprint: String,
    pub validity: Validity,
    pub(crate) der: CertificateDer<'static>,
}

impl Root {
    pub fn pem(&self) -> String {
        x509::to_pem(&self.der)
    }

    /// Parses every certificate in a PEM file. The result is never empty. An error starts with `name`.
    pub(crate) fn parse_all(name: &str, pem: &[u8]) -> Result<Vec<Self>, String> {
        let mut roots = Vec::new();
        for der in x509::certificates(name, pem)? {
            let parsed = x509::parse(name, &der)?;
            roots.push(Self {
                fingerprint: fingerprint(parsed.public_key().raw),
                validity: Validity::of(&parsed),
                der,
            });
        }
        Ok(roots)
    }
}

/// A set of trusted roots, with the fingerprints of the roots that rotations have retired.
///
/// Listing the retired roots lets an agent merge bundles in any order. A file that is out of date, or a gateway that is
/// one step behind in a rotation, cannot bring a retired root back.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(into = "SerializedBundle", try_from = "SerializedBundle")]
pub struct TrustBundle {
    /// The trusted roots, sorted by fingerprint. None of them is retired.
    roots: Vec<Root>,
    /// The fingerprints of the retired roots, oldest first.
    retired: Vec<String>,
}

impl TrustBundle {
    /// Reads the roots in `pem`. An error starts with `name`, which says where the PEM came from.
    pub fn parse(name: &str, pem: &[u8]) -> Result<Self, String> {
        Ok(Self::new(Root::parse_all(name, pem)?, Vec::new()))
    }

    /// Reads the roots in a PEM file. An error starts with `flag`, the setting that gave the path.
    pub fn from_file(flag: &str, path: &Path) -> Result<Self, String> {
        let pem = std::fs::read(path).map_err(|error| format!("{flag} {}", FileError::io(path, &error)))?;
        Self::parse(&format!("{flag} {}", path.display()), &pem)
    }

    /// The trusted roots as one PEM file.
    pub fn pem(&self) -> String {
        self.roots.iter().map(Root::pem).collect()
    }

    /// The fingerprints of the trusted roots.
    pub fn fingerprints(&self) -> BTreeSet<String> {
        self.roots.iter().map(|root| root.fingerprint.clone()).collect()
    }

    /// The union of two bundles, without any root that either has retired.
    pub fn merged(&self, other: &Self) -> Self {
        Self::new([&*self.roots, &other.roots].concat(), [&*self.retired, &other.retired].concat())
    }

    /// Whether the two bundles have a root in common, trusted or retired. If so, they come from the same CA, perhaps at
    /// different steps of its rotations.
    pub fn is_related_to(&self, other: &Self) -> bool {
        !self.trusted_and_retired().is_disjoint(&other.trusted_and_retired())
    }

    /// Creates a bundle. Retired roots are dropped, and so is each repeat of a root or of a retired fingerprint.
    pub(crate) fn new(mut roots: Vec<Root>, mut retired: Vec<String>) -> Self {
        let mut seen = BTreeSet::new();
        retired.retain(|fingerprint| seen.insert(fingerprint.clone()));
        roots.retain(|root| seen.insert(root.fingerprint.clone()));
        // Sorting gives every host the same PEM, whichever root it signs with.
        roots.sort_by(|a, b| a.fingerprint.cmp(&b.fingerprint));
        retired.drain(..retired.len().saturating_sub(MAX_RETIRED));
        Self { roots, retired }
    }

    /// Whether some root here expires later than its counterpart in `other`, and none expires sooner.
    ///
    /// Both bundles must have the same fingerprints.
    pub(crate) fn is_renewal_of(&self, other: &Self) -> bool {
        let counterparts = self.roots.iter().zip(&other.roots);
        let mut expiries = counterparts.map(|(ours, theirs)| ours.validity.not_after.cmp(&theirs.validity.not_after));
        expiries.clone().any(Ordering::is_gt) && expiries.all(Ordering::is_ge)
    }

    pub(crate) fn roots(&self) -> &[Root] {
        &self.roots
    }

    /// The fingerprints of the retired roots, oldest first.
    pub(crate) fn retired(&self) -> &[String] {
        &self.retired
    }

    /// The trusted roots in the form that rustls takes.
    pub(crate) fn to_root_store(&self) -> RootCertStore {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(self.roots.iter().map(|root| root.der.clone()));
        store
    }

    fn trusted_and_retired(&self) -> BTreeSet<&String> {
        self.roots.iter().map(|root| &root.fingerprint).chain(&self.retired).collect()
    }
}

/// A [`TrustBundle`] as it is sent through the tunnel and stored by agents.
#[derive(Deserialize, Serialize)]
struct SerializedBundle {
    /// The roots as PEM. It is empty if there are none.
    roots: String,
    retired: Vec<String>,
}

impl From<TrustBundle> for SerializedBundle {
    fn from(bundle: TrustBundle) -> Self {
        Self { roots: bundle.pem(), retired: bundle.retired }
    }
}

impl TryFrom<SerializedBundle> for TrustBundle {
    type Error = String;

    fn try_from(SerializedBundle { roots, retired }: SerializedBundle) -> Result<Self, String> {
        let roots = if roots.is_empty() { Vec::new() } else { Root::parse_all("the trust bundle", roots.as_bytes())? };
        Ok(Self::new(roots, retired))
    }
}

/// How many retired fingerprints a bundle remembers. The oldest are forgotten first.
const MAX_RETIRED: usize = 100;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::authority::Authority;

    #[test]
    fn a_retired_root_stays_out_in_any_order() {
        let [old, new] = [(); 2].map(|()| Authority::in_memory().unwrap().root);
        let before = TrustBundle::new(vec![old.clone()], Vec::new());
        let both = TrustBundle::new(vec![old.clone(), new.clone()], Vec::new());
        let after = TrustBundle::new(vec![new.clone()], vec![old.fingerprint]);
        assert_eq!(after.merged(&both).merged(&before), after);
        assert_eq!(before.merged(&both).merged(&after), after);
        assert!(before.is_related_to(&after));
        assert!(!before.is_related_to(&TrustBundle::new(vec![new], Vec::new())));
        assert_eq!(serde_json::from_value::<TrustBundle>(serde_json::to_value(&after).unwrap()).unwrap(), after);
    }
}

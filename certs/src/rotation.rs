//! Rotating the CA without a failed call.
//!
//! A rotation has three steps: trust the new root everywhere, then sign with it, then retire the old root. Each step
//! waits until every live host has reported, as a [`RotationProgress`], that it has completed the step before. Reports
//! only ever move forward, so hosts that keep the CA in their own directories can take the steps at different moments.

use std::collections::BTreeSet;
use std::time::SystemTime;

use hookway_cluster::membership::{LeaseAnnotations, Peer};

use crate::authority::Authority;
use crate::ca_files::{CURRENT, CaFiles, NEXT, PREVIOUS, RETIRED};
pub use crate::deprecated::in_rotation::*;

/// How far one role on one host has followed a rotation.
///
/// It covers the peers that depend on the role too: a gateway's agents, or the API servers that call an injector.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RotationProgress {
    /// The fingerprints of the roots that the role and all of its peers trust.
    pub trusts: BTreeSet<String>,
    /// The fingerprint of the root that signed all of their leaves. It is `None` if there is no single such root.
    pub signs: Option<String>,
}

impl RotationProgress {
    /// Encodes the progress as annotations for the role's Lease, where other hosts read it.
    pub fn to_annotations(&self) -> LeaseAnnotations {
        let trusts: Vec<&str> = self.trusts.iter().map(String::as_str).collect();
        LeaseAnnotations::from([
            (TRUSTS_ANNOTATION.into(), trusts.join(",")),
            (SIGNS_ANNOTATION.into(), self.signs.clone().unwrap_or_default()),
        ])
    }

    /// Decodes the progress that a host has reported on its Lease.
    pub fn from_peer(peer: &Peer) -> Self {
        let trusts = peer.annotation(TRUSTS_ANNOTATION).unwrap_or_default();
        Self {
            trusts: trusts.split_terminator(',').map(Into::into).collect(),
            signs: peer.annotation(SIGNS_ANNOTATION).filter(|root| !root.is_empty()).map(Into::into),
        }
    }

    /// Whether the role has completed the current step of `authority`'s rotation, so the next need not wait for it.
    pub fn is_up_to_date(&self, authority: &Authority) -> bool {
        match (&authority.previous, &authority.next) {
            (None, Some(next)) => self.trusts.contains(&next.fingerprint),
            _ => self.signs.as_ref() == Some(&authority.root.fingerprint),
        }
    }
}

/// The phase of a CA's rotation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    /// No rotation is in progress.
    Steady,
    /// Both roots are trusted, and the old one still signs.
    TrustingNew,
    /// Both roots are trusted, and the new one signs.
    SigningWithNew,
}

impl Phase {
    pub fn of(authority: &Authority) -> Self {
        match (&authority.previous, &authority.next) {
            (Some(_), _) => Self::SigningWithNew,
            (None, Some(_)) => Self::TrustingNew,
            (None, None) => Self::Steady,
        }
    }

    /// The name of the phase in the log, in `/status` and in `hookway certs status`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Steady => "steady",
            Self::TrustingNew => "trusting-new",
            Self::SigningWithNew => "signing-with-new",
        }
    }
}

/// Returns the CA's files after the next step of a rotation. For a steady CA, that step begins a rotation.
///
/// `authority` must have been loaded from `files`.
pub(crate) fn step(files: &CaFiles, authority: &Authority, now: SystemTime) -> Result<CaFiles, String> {
    let mut files = files.clone();
    if let Some(previous) = &authority.previous {
        // Retire the old root, unless the new one has the same key. That happens if the successor was a renewed
        // certificate, or if its files were copied here twice.
        files.remove(PREVIOUS);
        if previous.fingerprint != authority.root.fingerprint {
            files.entry(RETIRED.into()).or_default().extend(format!("\n{}", previous.fingerprint).bytes());
        }
    } else if authority.next.is_some() {
        // Start signing with the new root.
        files.insert(PREVIOUS.into(), authority.root.pem().into_bytes());
        for (next, current) in NEXT.both().into_iter().zip(CURRENT.both()) {
            let content = files.remove(next).unwrap_or_default();
            files.insert(current.into(), content);
        }
    } else {
        files.extend(Authority::generate(NEXT, now)?);
    }
    Ok(files)
}

const TRUSTS_ANNOTATION: &str = "hookway.dev/trusts";
const SIGNS_ANNOTATION: &str = "hookway.dev/signs";

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn three_steps_replace_even_an_expired_ca_and_each_waits_for_the_last() {
        let now = SystemTime::now();
        let mut files = Authority::generate(CURRENT, now - Duration::from_hours(11 * 365 * 24)).unwrap();
        let mut advance = || {
            files = step(&files, &Authority::open(&files).unwrap(), now).unwrap();
            Authority::open(&files).unwrap()
        };
        let trusting = advance();
        let old = trusting.root.fingerprint.clone();
        let new = trusting.next.clone().unwrap().fingerprint;
        let behind = RotationProgress { trusts: [old.clone()].into(), signs: Some(old.clone()) };
        let trusts_both = RotationProgress { trusts: trusting.trust().fingerprints(), ..behind.clone() };
        let done = RotationProgress { trusts: [new.clone()].into(), signs: Some(new.clone()) };
        let waited_for = |authority| [&behind, &trusts_both, &done].map(|progress| !progress.is_up_to_date(authority));
        assert_eq!(waited_for(&trusting), [true, false, false]);

        let signing = advance();
        assert_eq!(signing.root.fingerprint, new);
        assert_eq!(signing.trust(), trusting.trust());
        assert_eq!(waited_for(&signing), [true, true, false]);

        let steady = advance();
        assert_eq!(Phase::of(&steady), Phase::Steady);
        assert_eq!(steady.trust().fingerprints(), done.trusts);
        assert!(steady.is_own);
        assert_eq!(steady.trust().retired(), [old]);
        assert_eq!(steady.root.validity.ensure_current("it", now), Ok(()));
    }

    #[test]
    fn a_successor_that_is_put_back_never_retires_the_ca_in_use() {
        let now = SystemTime::now();
        let advance = |files: CaFiles, steps| {
            (0..steps).fold(files, |files, _| step(&files, &Authority::open(&files).unwrap(), now).unwrap())
        };
        let successor = Authority::generate(NEXT, now).unwrap();
        let with_successor = |files: CaFiles| files.into_iter().chain(successor.clone()).collect::<CaFiles>();
        let once = advance(with_successor(Authority::generate(CURRENT, now).unwrap()), 2);
        let twice = advance(with_successor(once.clone()), 2);
        assert_eq!(twice, once);

        let later = advance(twice, 3);
        let stale = Authority::open(&with_successor(later.clone())).unwrap();
        assert_eq!(Phase::of(&stale), Phase::Steady);
        assert_eq!(stale.trust(), Authority::open(&later).unwrap().trust());

        let mut rolled_back = later;
        rolled_back.extend(CURRENT.both().map(|name| (name.into(), once[name].clone())));
        assert!(Authority::open(&rolled_back).err().unwrap().contains("was retired by a rotation"));
    }
}

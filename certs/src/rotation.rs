//! Replacing the CA with no failed call: trust the new one everywhere, then sign with it, then drop the old.
//!
//! Each step waits for every live host to report the one before. Reports only ever move forward, so hosts that keep
//! the CA in their own folders can take the steps at different moments.

use std::collections::BTreeSet;
use std::time::SystemTime;

use hookway_cluster::presence::{Facts, Peer};

use crate::authority::{Authority, CURRENT, Files, NEXT, PREVIOUS, RETIRED};
pub use crate::deprecated::in_rotation::*;

/// How far one role on one host has come, counting those who depend on it: a gateway's agents, or the API servers
/// that call an injector.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RotationProgress {
    /// The roots that all of them believe.
    pub trusts: BTreeSet<String>,
    /// The root that signed all of their certificates, if one did.
    pub signs: Option<String>,
}

impl RotationProgress {
    /// As annotations on a Lease.
    pub fn to_annotations(&self) -> Facts {
        let trusts = Vec::from_iter(self.trusts.clone()).join(",");
        [(TRUSTS.into(), trusts), (SIGNS.into(), self.signs.clone().unwrap_or_default())].into()
    }

    pub fn from_peer(peer: &Peer) -> Self {
        Self {
            trusts: peer.fact(TRUSTS).unwrap_or_default().split_terminator(',').map(Into::into).collect(),
            signs: peer.fact(SIGNS).filter(|root| !root.is_empty()).map(Into::into),
        }
    }

    /// Whether a rotation of `authority` need not wait for this any longer.
    pub fn is_up_to_date(&self, authority: &Authority) -> bool {
        match (&authority.previous, &authority.next) {
            (None, Some(next)) => self.trusts.contains(&next.fingerprint),
            _ => self.signs.as_ref() == Some(&authority.root.fingerprint),
        }
    }
}

/// Where a CA stands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Steady,
    TrustingNew,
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

    pub fn name(self) -> &'static str {
        match self {
            Self::Steady => "steady",
            Self::TrustingNew => "trusting-new",
            Self::SigningWithNew => "signing-with-new",
        }
    }
}

/// The files after one more step. From a steady CA, that begins a rotation.
pub(crate) fn step(files: &Files, authority: &Authority, now: SystemTime) -> Result<Files, String> {
    let mut files = files.clone();
    if let Some(previous) = &authority.previous {
        files.remove(PREVIOUS);
        // A successor can have the same key: a renewed certificate, or files that were copied twice.
        if previous.fingerprint != authority.root.fingerprint {
            files.entry(RETIRED.into()).or_default().extend(format!("\n{}", previous.fingerprint).bytes());
        }
    } else if authority.next.is_some() {
        files.insert(PREVIOUS.into(), authority.root.pem().into_bytes());
        for (next, current) in NEXT.into_iter().zip(CURRENT) {
            let content = files.remove(next).unwrap_or_default();
            files.insert(current.into(), content);
        }
    } else {
        files.extend(Authority::generate(NEXT, now)?);
    }
    Ok(files)
}

const TRUSTS: &str = "hookway.dev/trusts";
const SIGNS: &str = "hookway.dev/signs";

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
        let (old, new) = (trusting.root.fingerprint.clone(), trusting.next.clone().unwrap().fingerprint);
        let behind = RotationProgress { trusts: [old.clone()].into(), signs: Some(old.clone()) };
        let told = RotationProgress { trusts: trusting.trust().fingerprints(), ..behind.clone() };
        let done = RotationProgress { trusts: [new.clone()].into(), signs: Some(new.clone()) };
        let waited_for = |authority| [&behind, &told, &done].map(|progress| !progress.is_up_to_date(authority));
        assert_eq!(waited_for(&trusting), [true, false, false]);

        let signing = advance();
        assert_eq!((&signing.root.fingerprint, signing.trust()), (&new, trusting.trust()));
        assert_eq!(waited_for(&signing), [true, true, false]);

        let steady = advance();
        assert_eq!((Phase::of(&steady), steady.trust().fingerprints()), (Phase::Steady, done.trusts.clone()));
        assert!(
            steady.is_own
                && steady.trust().retired() == [old]
                && steady.root.validity.ensure_current("it", now).is_ok()
        );
    }

    #[test]
    fn a_successor_that_is_put_back_never_ends_the_ca_in_use() {
        let now = SystemTime::now();
        let advance = |files: Files, steps| {
            (0..steps).fold(files, |files, _| step(&files, &Authority::open(&files).unwrap(), now).unwrap())
        };
        let successor = Authority::generate(NEXT, now).unwrap();
        let with_successor = |files: Files| Files::from_iter(files.into_iter().chain(successor.clone()));
        let once = advance(with_successor(Authority::generate(CURRENT, now).unwrap()), 2);
        let twice = advance(with_successor(once.clone()), 2);
        assert_eq!(twice, once);

        let later = advance(twice, 3);
        let stale = Authority::open(&with_successor(later.clone())).unwrap();
        assert_eq!((Phase::of(&stale), stale.trust()), (Phase::Steady, Authority::open(&later).unwrap().trust()));

        let rolled_back =
            Files::from_iter(later.into_iter().chain(CURRENT.map(|name| (name.into(), once[name].clone()))));
        assert!(Authority::open(&rolled_back).err().unwrap().contains("a rotation has ended"));
    }
}

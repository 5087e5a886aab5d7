//! Finding a path of signatures from a leaf to a root, and checking what the certificates on it allow.

use std::time::SystemTime;

use x509_parser::prelude::ParsedExtension;

use crate::certificate::{Certificate, Place};
use crate::error::VerifyError;
use crate::{key, name_constraints};

/// Which end of a TLS connection a leaf must be good for.
#[derive(Clone, Copy)]
pub(crate) enum Usage {
    Client,
    Server,
}

/// A depth-first search for a valid path.
///
/// Only signatures are verified on the way. The other rules are checked once a path has reached a root, so a stranger's
/// certificates cause little work, and an error is always about a chain that could have been trusted.
pub(crate) struct Search<'a> {
    /// The roots and the intermediates that a path may use.
    issuers: &'a [Certificate<'a>],
    usage: Usage,
    now: SystemTime,
    signatures_left: usize,
}

impl<'a> Search<'a> {
    pub(crate) fn new(issuers: &'a [Certificate<'a>], usage: Usage, now: SystemTime) -> Self {
        Self { issuers, usage, now, signatures_left: MAX_SIGNATURES }
    }

    /// Extends `path`, which starts with the leaf, to a valid one that ends at a root.
    pub(crate) fn extend(&mut self, path: &[&'a Certificate<'a>]) -> Result<Vec<&'a Certificate<'a>>, VerifyError> {
        let mut refusal = VerifyError::UnknownIssuer;
        let Some(child) = path.last() else { return Err(refusal) };
        for issuer in self.issuers {
            if !issuer.is_named_as_issuer_of(child) || path.iter().any(|used| used.is_same_entity(issuer)) {
                continue;
            }
            self.signatures_left = self.signatures_left.checked_sub(1).ok_or(VerifyError::TooComplex)?;
            let longer = [path, &[issuer]].concat();
            let mut follow = || match issuer.place {
                Place::Root => check(&longer, self.usage, self.now).map(|()| longer.clone()),
                Place::Intermediate | Place::Leaf => self.extend(&longer),
            };
            let result = match key::check_signature(child, issuer) {
                Ok(()) => follow(),
                // The path is refused either way. A reason for which Go would refuse it too is the more useful one.
                Err(weak @ VerifyError::WeakKey { .. }) => follow().and(Err(weak)),
                Err(error) => Err(error),
            };
            match result {
                Ok(valid) => return Ok(valid),
                Err(error) if refusal == VerifyError::UnknownIssuer => refusal = error,
                Err(_) => {}
            }
        }
        Err(refusal)
    }
}

/// Checks all but the signatures of a path from a leaf to a root. A leaf that is itself trusted is a path of one.
pub(crate) fn check(path: &[&Certificate<'_>], usage: Usage, now: SystemTime) -> Result<(), VerifyError> {
    // From the root down, so that no constraint is evaluated before its owner is known to be a CA.
    for (index, certificate) in path.iter().enumerate().rev() {
        certificate.check_critical_extensions()?;
        if index > 0 {
            check_may_sign(certificate, index - 1)?;
            name_constraints::check(certificate, &path[..index])?;
        }
        check_usage(certificate, usage)?;
    }
    path.iter().rev().try_for_each(|certificate| check_period(certificate, now))?;
    // Go ignores the policy constraints of the root.
    path.iter().rev().skip(1).try_for_each(|certificate| check_no_explicit_policy(certificate))
}

fn check_may_sign(issuer: &Certificate<'_>, cas_below: usize) -> Result<(), VerifyError> {
    let not_ca = |reason| Err(VerifyError::NotCa { certificate: issuer.in_chain(), reason });
    let constraints = issuer.basic_constraints();
    // A version 1 certificate cannot say whether it is a CA, so it is one only if it has been configured as a root.
    let is_v1_root = issuer.place == Place::Root && !issuer.is_v3();
    if !is_v1_root && !constraints.is_some_and(|constraints| constraints.ca) {
        return not_ca("it lacks CA:TRUE");
    }
    if issuer.key_usage().is_some_and(|usage| !usage.key_cert_sign()) {
        return not_ca("its key usage lacks keyCertSign");
    }
    match constraints.and_then(|constraints| constraints.path_len_constraint) {
        Some(limit) if cas_below > limit as usize => {
            Err(VerifyError::PathTooLong { certificate: issuer.in_chain(), limit })
        }
        _ => Ok(()),
    }
}

/// Checks the extended key usage, which on a CA limits every certificate below it. Go ignores a leaf's plain key usage.
fn check_usage(certificate: &Certificate<'_>, usage: Usage) -> Result<(), VerifyError> {
    let Some(allowed) = certificate.extended_key_usage().filter(|allowed| !allowed.any) else { return Ok(()) };
    let missing = match usage {
        Usage::Client if !allowed.client_auth => "clientAuth",
        Usage::Server if !allowed.server_auth => "serverAuth",
        Usage::Client | Usage::Server => return Ok(()),
    };
    Err(VerifyError::WrongUsage { certificate: certificate.in_chain(), usage: missing })
}

fn check_period(certificate: &Certificate<'_>, now: SystemTime) -> Result<(), VerifyError> {
    let validity = certificate.x509.validity();
    let not_before = validity.not_before.to_datetime().into();
    let not_after = validity.not_after.to_datetime().into();
    if (not_before..=not_after).contains(&now) {
        return Ok(());
    }
    Err(VerifyError::NotCurrent { certificate: certificate.in_chain(), not_before, not_after, now })
}

/// Kubernetes asks for no certificate policy, so policies matter only if a certificate demands that there is one.
fn check_no_explicit_policy(certificate: &Certificate<'_>) -> Result<(), VerifyError> {
    let demand = certificate.extension(|extension| match extension {
        ParsedExtension::PolicyConstraints(constraints) => constraints.require_explicit_policy,
        _ => None,
    });
    match demand {
        Some(_) => Err(VerifyError::ExplicitPolicy { certificate: certificate.in_chain() }),
        None => Ok(()),
    }
}

/// Go's limit on the signatures that one search may verify. It also bounds the length of a path.
const MAX_SIGNATURES: usize = 100;

//! The leaf certificates of this process's listeners, and whether their peers would accept them.

use std::time::{Duration, SystemTime};

use hookway_x509::{Verifier, VerifyError};
use rcgen::KeyPair;

use crate::authority::Authority;
use crate::identity::Identity;
use crate::store::KeyMaterial;
use crate::tls::{self, AgentVerifier};
use crate::x509::Validity;

/// The identity of each listener that this process has.
pub(crate) struct Leaves {
    pub(crate) injector: Option<Identity>,
    pub(crate) egress: Option<Identity>,
    pub(crate) dns: Option<Identity>,
    pub(crate) gateway: Option<Identity>,
}

impl Leaves {
    /// Verifies each leaf against the roots of `material`, by the rules of that listener's peers.
    ///
    /// An operator's own CA can have limits that rule a leaf out, such as name constraints. Validity periods are not
    /// checked here, because that verdict changes with time.
    pub(crate) fn verify(&self, material: &KeyMaterial, now: SystemTime) -> Result<(), String> {
        let verifier = Verifier::new(material.roots().into_iter().map(|root| root.der));
        for (identity, refusal) in [
            (&self.injector, "API servers would refuse the injector"),
            (&self.egress, "API servers would refuse the egress listener"),
            (&self.dns, "clients would refuse DNS over TLS"),
        ] {
            let Some([leaf, intermediates @ ..]) = identity.as_ref().map(Identity::chain) else { continue };
            match verifier.issuers_of_server(leaf, intermediates, now) {
                Ok(_) | Err(VerifyError::NotCurrent { .. }) => {}
                Err(problem) if problem.may_pass_in_go() => {}
                Err(problem) => return Err(format!("{refusal}, since {problem}")),
            }
        }
        let (Some(gateway), Some(authority)) = (&self.gateway, material.authority()) else { return Ok(()) };
        tls::verify_gateway_identity(gateway, &authority.trust())
            .map_err(|problem| format!("agents would refuse the gateway, since {problem}"))?;
        verify_sample_agent(authority, now)
            .map_err(|problem| format!("the gateway would refuse agents, since {problem}"))
    }
}

/// Issues and verifies an agent's certificate, so that a CA that rules them out is noticed before an agent enrols.
fn verify_sample_agent(authority: &Authority, now: SystemTime) -> Result<(), String> {
    let key = KeyPair::generate().map_err(|error| error.to_string())?;
    let validity = Validity::starting(now, Duration::from_secs(60));
    // The name does not matter, because rustls refuses every URI under a CA that has constraints on URIs.
    let certificate = authority.sign_agent(&key, "spiffe://cluster.local/node/sample", validity)?;
    AgentVerifier::new(&authority.trust())?.verify(&[certificate], now).map(drop)
}

//! The readiness checks that `/readyz` reports.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::{Arc, Mutex};

use tracing::{info, warn};

use crate::lock;

/// The readiness checks of a process, which is ready when all of them pass. Clones share the same checks.
#[derive(Clone, Default)]
pub struct Health(Arc<Mutex<BTreeMap<Arc<str>, CheckState>>>);

impl Health {
    /// Registers a check called `name`. Until its first result, it keeps the process unready with the reason "waiting
    /// for `waiting_for`".
    pub fn check(&self, name: &str, waiting_for: &str) -> Check {
        let name = Arc::<str>::from(name);
        lock(&self.0).insert(name.clone(), CheckState::Starting(format!("waiting for {waiting_for}")));
        Check { name, health: self.clone() }
    }

    /// Returns a line `name: reason` for each check that does not pass. The process is ready if there are none.
    pub fn missing(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for (name, state) in lock(&self.0).iter() {
            if let CheckState::Starting(reason) | CheckState::Failing(reason) = state {
                lines.push(format!("{name}: {reason}"));
            }
        }
        lines
    }
}

/// The handle through which a component reports the result of one readiness check.
///
/// Only changes are logged, so a retry loop may report every attempt.
#[derive(Clone)]
pub struct Check {
    name: Arc<str>,
    health: Health,
}

impl Check {
    /// Marks the check as passing, and logs the recovery if it was failing.
    pub fn pass(&self) {
        let previous = self.replace_state(CheckState::Passing);
        if let Some(CheckState::Failing(_)) = previous {
            info!("{}: working again", self.name);
        }
    }

    /// Marks the check as failing, and logs `reason` unless it was already failing for that reason.
    pub fn fail(&self, reason: impl Display) {
        let state = CheckState::Failing(reason.to_string());
        let previous = self.replace_state(state.clone());
        if previous != Some(state) {
            warn!("{}: {reason}", self.name);
        }
    }

    /// Marks the check as passing for `Ok`, and as failing for `Err`.
    pub fn report(&self, result: &Result<impl Sized, impl Display>) {
        match result {
            Ok(_) => self.pass(),
            Err(reason) => self.fail(reason),
        }
    }

    fn replace_state(&self, state: CheckState) -> Option<CheckState> {
        lock(&self.health.0).insert(self.name.clone(), state)
    }
}

#[derive(Clone, PartialEq)]
enum CheckState {
    /// There is no result yet. This differs from `Failing` in that the first pass is not logged as a recovery.
    Starting(String),
    Failing(String),
    Passing,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_check_that_does_not_pass_is_named() {
        let health = Health::default();
        let dns = health.check("dns", "Services");
        let capture = health.check("capture", "rules");
        capture.fail("nft is missing");
        assert_eq!(health.missing(), ["capture: nft is missing", "dns: waiting for Services"]);
        dns.pass();
        capture.pass();
        assert!(health.missing().is_empty());
    }
}

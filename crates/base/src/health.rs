use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::{Arc, Mutex};

use tracing::{info, warn};

use crate::lock;

/// Everything that must hold for the process to be ready.
#[derive(Clone, Default)]
pub struct Health(Arc<Mutex<BTreeMap<Arc<str>, State>>>);

impl Health {
    /// Adds a condition, which is unmet until [`Check::pass`].
    pub fn check(&self, name: &str, waiting_for: &str) -> Check {
        let name = Arc::<str>::from(name);
        lock(&self.0).insert(name.clone(), State::Starting(format!("waiting for {waiting_for}")));
        Check { name, health: self.clone() }
    }

    /// One `name: reason` for each unmet condition. Empty means ready.
    pub fn missing(&self) -> Vec<String> {
        let describe = |(name, state): (&Arc<str>, &State)| match state {
            State::Starting(reason) | State::Failing(reason) => Some(format!("{name}: {reason}")),
            State::Passing => None,
        };
        lock(&self.0).iter().filter_map(describe).collect()
    }
}

/// One condition of readiness. It logs changes only, so a retry loop may report every attempt.
#[derive(Clone)]
pub struct Check {
    name: Arc<str>,
    health: Health,
}

impl Check {
    pub fn pass(&self) {
        if let Some(State::Failing(_)) = self.set(State::Passing) {
            info!("{}: working again", self.name);
        }
    }

    pub fn fail(&self, reason: impl Display) {
        let state = State::Failing(reason.to_string());
        if self.set(state.clone()) != Some(state) {
            warn!("{}: {reason}", self.name);
        }
    }

    pub fn report(&self, result: &Result<impl Sized, impl Display>) {
        match result {
            Ok(_) => self.pass(),
            Err(reason) => self.fail(reason),
        }
    }

    fn set(&self, state: State) -> Option<State> {
        lock(&self.health.0).insert(self.name.clone(), state)
    }
}

#[derive(Clone, PartialEq)]
enum State {
    Starting(String),
    Failing(String),
    Passing,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_each_unmet_condition() {
        let health = Health::default();
        let (dns, capture) = (health.check("dns", "Services"), health.check("capture", "rules"));
        capture.fail("nft is missing");
        assert_eq!(health.missing(), ["capture: nft is missing", "dns: waiting for Services"]);
        dns.pass();
        capture.pass();
        assert!(health.missing().is_empty());
    }
}

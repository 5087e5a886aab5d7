//! An agent's certificate, the proof with which it enrols, and the roots by which it verifies gateways.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use arc_swap::ArcSwapOption;
use hookway_base::files::read_text;
use hookway_base::limits::LogThrottle;
use hookway_base::{lock, supervisor};
use hookway_certs::{Identity, TrustBundle};
use tokio::sync::watch;
use tokio::time::Instant;
use tracing::{info, warn};

use super::options::{AgentOptions, Proof};
use super::state::{PersistedState, TrustSource};

/// The credentials that an agent uses with all gateways. Changes to them are written to `agent.json`.
pub(super) struct AgentCredentials {
    proof: Proof,
    ca_file: Option<PathBuf>,
    /// The agent's own certificate and key. It is `None` until the agent has enrolled.
    identity: ArcSwapOption<Identity>,
    state: watch::Sender<PersistedState>,
    /// When this process last enrolled. The lock also makes concurrent enrolments install their results one at a time.
    enrolled_at: Mutex<Option<Instant>>,
    warning_throttle: LogThrottle,
}

/// The current value of a [`Proof`], which the agent presents when it enrols.
pub(super) enum BootstrapCredential {
    /// The kubelet's client certificate and key.
    Certificate(Identity),
    Token(String),
}

impl AgentCredentials {
    /// Reads the stored state and the files that `options` names, and starts the task that stores changes.
    pub(super) async fn load(options: &AgentOptions) -> Result<Self, String> {
        let state = PersistedState::load(&options.state_dir);
        let stored_identity = match &state.identity {
            Some((certificate, key)) => Identity::from_pem(certificate.as_bytes(), key.as_bytes()).ok(),
            None => None,
        };
        let credentials = Self {
            proof: options.proof.clone(),
            ca_file: options.ca_file.clone(),
            identity: ArcSwapOption::empty(),
            state: watch::Sender::new(state),
            enrolled_at: Mutex::default(),
            warning_throttle: LogThrottle::once_in(Duration::from_secs(60)),
        };
        let storing = PersistedState::store_changes(credentials.state.subscribe(), options.state_dir.clone());
        supervisor::spawn("the storing of agent.json", storing);
        credentials.read_files()?;
        if let Some(bootstrap) = credentials.read_bootstrap_credential().await?
            && let Some(identity) = stored_identity
            && is_for_this_node(&identity, &bootstrap, options.node_name.as_deref())
        {
            credentials.identity.store(Some(Arc::new(identity)));
        }
        Ok(credentials)
    }

    /// Returns the agent's own certificate and key, or `None` if it has not enrolled yet.
    pub(super) fn identity(&self) -> Option<Identity> {
        self.identity.load().as_deref().cloned()
    }

    /// Returns the roots by which gateways are verified.
    pub(super) fn trust_bundle(&self) -> TrustBundle {
        self.state.borrow().trust_bundle()
    }

    /// Replaces the roots last received from `source`.
    pub(super) fn update_trust(&self, source: TrustSource<'_>, roots: TrustBundle) {
        self.update_state(|state| state.update_trust(source, roots));
    }

    /// Returns the addresses of the gateways that were last stored, by this process or an earlier one.
    pub(super) fn stored_gateways(&self) -> BTreeSet<String> {
        self.state.borrow().gateways.clone()
    }

    /// Stores the addresses of the gateways, for a restart while the API server is down.
    pub(super) fn store_gateways(&self, addresses: &BTreeSet<String>) {
        self.update_state(|state| state.gateways.clone_from(addresses));
    }

    /// Whether to ask for a new certificate. `rejected` is a certificate that a gateway wants replaced.
    pub(super) fn needs_renewal(&self, rejected: Option<&Identity>) -> bool {
        let Some(identity) = self.identity() else { return true };
        let has_just_enrolled = lock(&self.enrolled_at).is_some_and(|at| at.elapsed() < MIN_ENROLMENT_INTERVAL);
        if has_just_enrolled || matches!(self.proof, Proof::Given { .. }) {
            return false;
        }
        rejected == Some(&identity) || identity.validity.is_due(SystemTime::now())
    }

    /// Reads the credential to enrol with. Returns `None` for an agent that is given its certificate.
    pub(super) async fn read_bootstrap_credential(&self) -> Result<Option<BootstrapCredential>, String> {
        match &self.proof {
            Proof::Given { .. } => Ok(None),
            Proof::Token(path) => {
                let token = read_text(path).map_err(|error| format!("--token-file {error}"))?;
                Ok(Some(BootstrapCredential::Token(token.trim().into())))
            }
            Proof::Kubelet(connection) => {
                let connection = connection.reopen().await.map_err(|error| error.to_string())?;
                let (certificate, key) = connection.client_certificate().ok_or(
                    "an agent must prove which node it is; give it the kubelet's --kubeconfig, which has a client \
                     certificate, or a --token-file",
                )?;
                let identity = Identity::from_pem(&certificate, &key)
                    .map_err(|problem| format!("the user in the kubeconfig cannot enrol: {problem}"))?;
                Ok(Some(BootstrapCredential::Certificate(identity)))
            }
        }
    }

    /// Starts to use a newly issued certificate and its key, both PEM, in place of `previous`. It does nothing if an
    /// enrolment at another gateway has already replaced `previous`.
    pub(super) fn install(&self, previous: Option<&Identity>, certificate: String, key: String) -> Result<(), String> {
        let identity = Identity::from_pem(certificate.as_bytes(), key.as_bytes())?;
        let mut enrolled_at = lock(&self.enrolled_at);
        if self.identity().as_ref() == previous {
            info!("enrolled; the certificate is valid {}", identity.validity);
            self.identity.store(Some(Arc::new(identity)));
            *enrolled_at = Some(Instant::now());
            self.update_state(|state| state.identity = Some((certificate, key)));
        }
        Ok(())
    }

    /// Reads `--ca-file` and a given certificate again. If a file is unusable, the credentials in use are kept.
    pub(super) fn reload_files(&self) {
        if let Err(problem) = self.read_files()
            && self.warning_throttle.allows(&problem)
        {
            warn!("{problem}; keeping what is in use");
        }
    }

    fn read_files(&self) -> Result<(), String> {
        if let Some(path) = &self.ca_file {
            self.update_trust(TrustSource::File, TrustBundle::from_file("--ca-file", path)?);
        }
        if let Proof::Given { certificate, key } = &self.proof {
            let identity = Identity::from_files(certificate, key)?;
            // A certificate that is outside its validity period is accepted at the start, but never replaces another.
            if self.identity.load().is_some() {
                identity.validity.ensure_current(certificate.display(), SystemTime::now())?;
            }
            self.identity.store(Some(Arc::new(identity)));
        }
        Ok(())
    }

    /// Edits the state, and has it written to disk if the edit changed anything.
    fn update_state(&self, edit: impl FnOnce(&mut PersistedState)) {
        self.state.send_if_modified(|state| {
            let before = state.clone();
            edit(state);
            *state != before
        });
    }
}

/// Returns the node that an agent's certificate names.
pub(super) fn node_of(identity: &Identity) -> Option<&str> {
    identity.subject.agent().map(|(_, node)| node)
}

/// Whether a stored certificate names the same node as the kubelet's certificate and `--node-name`, if the agent has
/// them. A state directory that was copied from another machine must not make this agent pose as that machine.
fn is_for_this_node(stored: &Identity, bootstrap: &BootstrapCredential, node_name: Option<&str>) -> bool {
    let node = node_of(stored);
    let matches_kubelet = match bootstrap {
        BootstrapCredential::Certificate(kubelet) => kubelet.subject.kubelet() == node,
        BootstrapCredential::Token(_) => true,
    };
    matches_kubelet && (node_name.is_none() || node_name == node)
}

/// The shortest time between two enrolments. On a host whose clock is far off, every new certificate is due for renewal
/// at once, and the agent would otherwise enrol in a tight loop.
const MIN_ENROLMENT_INTERVAL: Duration = Duration::from_secs(3);

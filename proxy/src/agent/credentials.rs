//! An agent's certificate, its proof of who it is, and the roots that it believes.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use arc_swap::ArcSwapOption;
use hookway_base::{Throttle, lock, supervisor};
use hookway_certs::{Pair, Trust};
use hookway_cluster::api::Connection;
use tokio::sync::watch;
use tokio::time::Instant;
use tracing::{info, warn};

use super::AgentOptions;
use super::state::{Memory, Teller};

/// How an agent shows which node it is. Each is read afresh when needed, since something else renews it.
#[derive(Clone)]
pub enum Proof {
    /// The client certificate in the kubelet's kubeconfig.
    Kubelet(Box<Connection>),
    /// A ServiceAccount token that is bound to the agent's pod.
    Token(PathBuf),
    /// No enrolment: the agent is given its certificate.
    Given { certificate: PathBuf, key: PathBuf },
}

/// What to enrol with.
pub(super) enum Evidence {
    Certificate(Pair),
    Token(String),
}

pub(super) struct Credentials {
    proof: Proof,
    ca_file: Option<PathBuf>,
    pair: ArcSwapOption<Pair>,
    memory: watch::Sender<Memory>,
    last_enrolled: Mutex<Option<Instant>>,
    complaints: Throttle,
}

impl Credentials {
    pub(super) async fn open(options: &AgentOptions) -> Result<Self, String> {
        let memory = Memory::load(&options.state_dir);
        let stored = memory
            .identity
            .as_ref()
            .and_then(|(certificate, key)| Pair::from_pem(certificate.as_bytes(), key.as_bytes()).ok());
        let credentials = Self {
            proof: options.proof.clone(),
            ca_file: options.ca_file.clone(),
            pair: ArcSwapOption::empty(),
            memory: watch::Sender::new(memory),
            last_enrolled: Mutex::default(),
            complaints: Throttle::once_in(Duration::from_secs(60)),
        };
        let storing = Memory::keep_stored(credentials.memory.subscribe(), options.state_dir.clone());
        supervisor::spawn("the storing of agent.json", storing);
        credentials.read_files()?;
        if let Some(evidence) = credentials.evidence().await? {
            // A state directory that was copied from another machine must not make this one pose as it.
            let kubelet = if let Evidence::Certificate(pair) = &evidence { Some(pair.subject.kubelet()) } else { None };
            let expected = [kubelet, options.node_name.as_deref().map(Some)];
            let is_ours =
                |pair: &Pair| expected.iter().flatten().all(|node| *node == pair.subject.agent().map(|(_, node)| node));
            credentials.pair.store(stored.filter(is_ours).map(Into::into));
        }
        Ok(credentials)
    }

    pub(super) fn pair(&self) -> Option<Pair> {
        self.pair.load().as_deref().cloned()
    }

    pub(super) fn trust(&self) -> Trust {
        self.memory.borrow().trust()
    }

    pub(super) fn stored_gateways(&self) -> BTreeSet<String> {
        self.memory.borrow().gateways.clone()
    }

    /// Whether to ask for a new certificate. `rejected` is one that a gateway wants replaced.
    pub(super) fn wants_renewal(&self, rejected: Option<&Pair>) -> bool {
        let Some(pair) = self.pair() else { return true };
        // On a host whose clock is far off, every new certificate is due at once.
        let is_fresh = lock(&self.last_enrolled).is_some_and(|at| at.elapsed() < SHORTEST_USE);
        !matches!(self.proof, Proof::Given { .. })
            && !is_fresh
            && (rejected == Some(&pair) || pair.validity.is_due(SystemTime::now()))
    }

    /// `None` for an agent that does not enrol.
    pub(super) async fn evidence(&self) -> Result<Option<Evidence>, String> {
        Ok(match &self.proof {
            Proof::Given { .. } => None,
            Proof::Token(path) => {
                let token = hookway_base::yaml::read_text(path).map_err(|error| format!("--token-file {error}"))?;
                Some(Evidence::Token(token.trim().into()))
            }
            Proof::Kubelet(connection) => {
                let identity = connection.reopen().await.map_err(|error| error.to_string())?.client_certificate();
                let (certificate, key) = identity.ok_or(
                    "an agent must prove which node it is; give it the kubelet's --kubeconfig, which has a client \
                     certificate, or a --token-file",
                )?;
                Some(Evidence::Certificate(Pair::from_pem(&certificate, &key)?))
            }
        })
    }

    /// Takes a newly issued certificate, unless another gateway has already replaced the `old` one.
    pub(super) fn install(&self, old: Option<&Pair>, certificate: String, key: String) -> Result<(), String> {
        let pair = Pair::from_pem(certificate.as_bytes(), key.as_bytes())?;
        let mut last_enrolled = lock(&self.last_enrolled);
        if self.pair().as_ref() == old {
            info!("enrolled; the certificate is valid {}", pair.validity);
            self.pair.store(Some(pair.into()));
            *last_enrolled = Some(Instant::now());
            self.remember(|memory| memory.identity = Some((certificate, key)));
        }
        Ok(())
    }

    /// Takes up changes to `--ca-file` and to a given certificate. A bad file keeps what is in use.
    pub(super) fn follow_files(&self) {
        if let Err(problem) = self.read_files() {
            self.complain(&format!("{problem}; keeping what is in use"));
        }
    }

    pub(super) fn remember(&self, edit: impl FnOnce(&mut Memory)) {
        self.memory.send_if_modified(|memory| {
            let before = memory.clone();
            edit(memory);
            *memory != before
        });
    }

    fn read_files(&self) -> Result<(), String> {
        if let Some(path) = &self.ca_file {
            let trust = Trust::from_file("--ca-file", path)?;
            self.remember(|memory| memory.learn(Teller::File, trust));
        }
        if let Proof::Given { certificate, key } = &self.proof {
            let pair = Pair::from_files(certificate, key)?;
            if self.pair.load().is_some() {
                pair.validity
                    .check(SystemTime::now())
                    .map_err(|problem| format!("{} {problem}", certificate.display()))?;
            }
            self.pair.store(Some(pair.into()));
        }
        Ok(())
    }

    fn complain(&self, problem: &str) {
        if self.complaints.allows(problem) {
            warn!("{problem}");
        }
    }
}

const SHORTEST_USE: Duration = Duration::from_secs(3);

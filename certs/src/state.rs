//! The TLS settings that the roles read, and the handle through which they get the latest.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use arc_swap::ArcSwapOption;
use hookway_base::lock;
use hookway_cluster::status::CertificateStatus;
use rustls::ServerConfig;
use rustls::pki_types::CertificateDer;
use tokio::sync::watch;

use crate::authority::Authority;
use crate::identity::Identity;
use crate::leaves::Leaves;
use crate::rotation::{Phase, RotationProgress};
use crate::store::KeyMaterial;
use crate::tls::{self, AgentVerifier, ClientVerifier, GATEWAY_NAME};
use crate::trust::{Root, TrustBundle};
use crate::x509::{self, Validity, rfc3339};

/// Which leaf certificates this process needs. A listener whose list of hosts is empty gets none.
#[derive(Clone, Default)]
pub struct CertOptions {
    /// The DNS names and IP addresses by which the injector is called.
    pub injector_hosts: Vec<String>,
    /// A CA file. If it is set, the injector requires a client certificate from it. It is read again at each renewal.
    pub injector_client_ca: Option<PathBuf>,
    /// The DNS names and IP addresses by which the egress listener is called.
    pub egress_hosts: Vec<String>,
    /// The DNS names and IP addresses by which DNS over TLS is called.
    pub dns_hosts: Vec<String>,
    /// Whether this process accepts tunnels, and so needs a gateway's certificate.
    pub gateway: bool,
    /// The lifetime of the leaves that this process issues, to itself and to agents.
    pub lifetime: Duration,
}

/// The trust bundle, and the TLS settings of each listener that [`CertOptions`] asked for.
///
/// It is immutable, and is replaced as a whole at each renewal or change of CA, so its parts always fit each other.
pub struct CertState {
    pub trust: TrustBundle,
    /// The root that signed this process's leaves. If the operator provides the leaf, this is the first of their roots.
    pub root: Root,
    /// The validity period that all of this process's leaves share.
    pub leaf_validity: Validity,
    /// The settings of the injector's HTTPS server.
    pub injector: Option<Arc<ServerConfig>>,
    /// The settings of the egress listener, which requires a client certificate from a trusted root.
    pub egress: Option<Arc<ServerConfig>>,
    /// The settings of the listener for DNS over TLS.
    pub dns: Option<Arc<ServerConfig>>,
    /// The settings of the tunnel listener. The handshake does not verify the client's chain, so the caller must pass
    /// the chain to [`Self::verify_agent`] or to a [`ClientVerifier`].
    pub gateway: Option<Arc<ServerConfig>>,
    /// The CA. It is `None` if the operator provides the leaf.
    pub(crate) authority: Option<Arc<Authority>>,
    /// Why peers would refuse one of this process's certificates, if they would. The process is then not ready.
    pub(crate) fault: Option<String>,
    leaf_lifetime: Duration,
    /// Accepts the agents of every trusted root.
    agent_verifier: AgentVerifier,
    /// During a rotation, accepts only the agents of the root that no longer signs.
    previous_root_verifier: Option<AgentVerifier>,
}

/// An agent whose certificate a gateway has verified.
#[derive(Debug, PartialEq)]
pub struct VerifiedAgent {
    pub node: String,
    /// Whether the certificate is from a root that is about to be retired, so that the agent needs a new one.
    pub is_outdated: bool,
    pub expires: SystemTime,
}

impl CertState {
    /// Verifies that `chain` is the certificate of an agent in `trust_domain`. An error says why it is refused.
    pub fn verify_agent(
        &self,
        chain: &[CertificateDer<'_>],
        trust_domain: &str,
        now: SystemTime,
    ) -> Result<VerifiedAgent, String> {
        let subject = self.agent_verifier.verify(chain, now)?;
        let Some((_, node)) = subject.agent().filter(|(domain, _)| *domain == trust_domain) else {
            return Err(format!("its certificate is not for spiffe://{trust_domain}/node/NAME"));
        };
        let is_outdated = self.previous_root_verifier.as_ref().is_some_and(|old| old.verify(chain, now).is_ok());
        Ok(VerifiedAgent { node: node.into(), is_outdated, expires: subject.expires })
    }

    /// Issues the certificate of the agent on `node`, as PEM, for the key in `csr`.
    ///
    /// The caller must already have authenticated the sender of the CSR as that node.
    pub fn issue_agent(&self, csr: &str, trust_domain: &str, node: &str) -> Result<String, String> {
        let authority = self.authority.as_ref().ok_or("this gateway has no CA key; give the agent --tls-cert-file")?;
        let validity = Validity::starting(SystemTime::now(), self.leaf_lifetime);
        let pem = authority.issue_agent(csr, &format!("spiffe://{trust_domain}/node/{node}"), validity)?;
        self.verify_agent(&x509::certificates("the new certificate", pem.as_bytes())?, trust_domain, SystemTime::now())
            .map_err(|problem| format!("this gateway's CA cannot issue an agent's certificate: {problem}"))?;
        Ok(pem)
    }

    /// The public facts about the CA and this process's leaf certificates, for `/status`.
    pub fn certificate_status(&self) -> CertificateStatus {
        CertificateStatus {
            ca: self.root.fingerprint.clone(),
            ca_expires: rfc3339(self.root.validity.not_after),
            leaf_expires: rfc3339(self.leaf_validity.not_after),
            trusts: self.trust.fingerprints().into_iter().collect(),
            rotation: self.authority.as_deref().map(|authority| Phase::of(authority).name().into()),
        }
    }

    /// Builds the settings that `options` asks for. With a CA, each listener is issued a new leaf and key.
    pub(crate) fn new(material: &KeyMaterial, options: &CertOptions, now: SystemTime) -> Result<Self, String> {
        let trust = material.trust();
        let leaf_validity = match material {
            KeyMaterial::Authority(_) => Validity::starting(now, options.lifetime),
            KeyMaterial::Provided { identity, .. } => identity.validity,
        };
        if options.gateway
            && let KeyMaterial::Provided { identity, .. } = material
        {
            tls::verify_gateway_identity(identity, &trust)
                .map_err(|problem| format!("agents would refuse it, since {problem}"))?;
        }

        let agent_verifier = AgentVerifier::new(&trust)?;
        let injector_clients = match &options.injector_client_ca {
            Some(path) => Some(ClientVerifier::from_file("--injector-client-ca", path)?),
            None => None,
        };
        let authority = material.authority();
        let previous_root_verifier = match authority.and_then(|authority| authority.previous.clone()) {
            Some(previous) => Some(AgentVerifier::new(&TrustBundle::new(vec![previous], Vec::new()))?),
            None => None,
        };

        let identity_for = |hosts: &[String]| match material {
            _ if hosts.is_empty() => Ok(None),
            KeyMaterial::Authority(authority) => authority.issue_server(hosts, leaf_validity).map(Some),
            KeyMaterial::Provided { identity, .. } => Ok(Some(identity.clone())),
        };
        let leaves = Leaves {
            injector: identity_for(&options.injector_hosts)?,
            egress: identity_for(&options.egress_hosts)?,
            dns: identity_for(&options.dns_hosts)?,
            gateway: if options.gateway { identity_for(&[GATEWAY_NAME.into()])? } else { None },
        };
        let fault = leaves.verify(material, now).err();

        let server_config = |identity: Option<Identity>, clients: Option<ClientVerifier>, alpn: &[&[u8]]| {
            identity.map(|identity| tls::server_config(&identity, clients, alpn)).transpose()
        };
        let injector = server_config(leaves.injector, injector_clients, &[b"h2", b"http/1.1"])?;
        let egress = server_config(leaves.egress, Some(ClientVerifier::trusting(&material.roots())), &[b"http/1.1"])?;
        let dns = server_config(leaves.dns, None, &[b"dot"])?;
        let gateway = leaves.gateway.as_ref().map(tls::gateway_config).transpose()?;

        Ok(Self {
            trust,
            root: material.root().clone(),
            leaf_validity,
            injector,
            egress,
            dns,
            gateway,
            authority: authority.cloned(),
            fault,
            leaf_lifetime: options.lifetime,
            agent_verifier,
            previous_root_verifier,
        })
    }
}

/// A handle on the latest [`CertState`], which [`Certs::start`] keeps up to date. Reading the state takes no lock.
#[derive(Clone, Default)]
pub struct Certs {
    state: Arc<ArcSwapOption<CertState>>,
    changed: watch::Sender<()>,
    /// The latest report of each role in this process.
    progress: Arc<Mutex<BTreeMap<&'static str, RotationProgress>>>,
}

impl Certs {
    /// The latest state, or `None` if no CA or certificate has been loaded yet.
    pub fn state(&self) -> Option<Arc<CertState>> {
        self.state.load_full()
    }

    /// Waits until there is a state, and returns it.
    pub async fn ready(&self) -> Arc<CertState> {
        let mut changes = self.changes();
        loop {
            if let Some(state) = self.state() {
                return state;
            }
            // This handle holds a sender, so the channel cannot close.
            let _ = changes.changed().await;
        }
    }

    /// Returns a receiver that is notified each time the state is replaced.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Records how far `role` in this process has followed a rotation. From then on, each step waits for that role.
    ///
    /// Other hosts read the same progress from the role's Lease.
    pub fn report(&self, role: &'static str, progress: RotationProgress) {
        lock(&self.progress).insert(role, progress);
    }

    /// The latest progress of each role that has reported any.
    pub(crate) fn reported_progress(&self) -> Vec<RotationProgress> {
        lock(&self.progress).values().cloned().collect()
    }

    /// Replaces the state, and notifies the receivers from [`Self::changes`].
    pub(crate) fn set_state(&self, state: CertState) {
        self.state.store(Some(Arc::new(state)));
        self.changed.send_replace(());
    }
}

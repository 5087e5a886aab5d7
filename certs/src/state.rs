//! What roles read.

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
use crate::rotation::{Phase, RotationProgress};
use crate::tls::{self, ClientVerifier, GATEWAY_NAME};
use crate::trust::{Root, TrustBundle};
use crate::x509::{Validity, rfc3339};

/// The certificates that this process needs.
#[derive(Clone, Default)]
pub struct CertOptions {
    /// The names and addresses that the injector is called by. Empty if it does not run.
    pub injector_hosts: Vec<String>,
    /// The CA whose clients alone may call the injector. It is read again with each renewal.
    pub injector_client_ca: Option<PathBuf>,
    /// The names and addresses of the egress listener.
    pub egress_hosts: Vec<String>,
    /// The same for DNS over TLS.
    pub dns_hosts: Vec<String>,
    pub gateway: bool,
    pub lifetime: Duration,
}

/// TrustBundle roots and ready-made TLS settings. It is replaced as a whole, so its parts always fit each other.
pub struct CertState {
    pub trust: TrustBundle,
    /// The root of this process's own certificates.
    pub root: Root,
    pub leaf_validity: Validity,
    pub injector: Option<Arc<ServerConfig>>,
    pub egress: Option<Arc<ServerConfig>>,
    pub dns: Option<Arc<ServerConfig>>,
    /// A client of this must be passed to [`Self::verify_agent`], or to another [`ClientVerifier`].
    pub gateway: Option<Arc<ServerConfig>>,
    /// `None` when the certificate comes from files.
    pub(crate) authority: Option<Arc<Authority>>,
    lifetime: Duration,
    clients: ClientVerifier,
    outgoing_clients: Option<ClientVerifier>,
}

/// Who a tunnel's certificate proves its client to be.
#[derive(Debug, PartialEq)]
pub struct VerifiedAgent {
    pub node: String,
    /// Its CA is being rotated out.
    pub is_outdated: bool,
    pub expires: SystemTime,
}

/// What certificates are made from.
pub(crate) enum Material {
    Authority(Arc<Authority>),
    Given { pair: Identity, roots: Vec<Root> },
}

impl Material {
    fn trust(&self) -> TrustBundle {
        match self {
            Self::Authority(authority) => authority.trust(),
            Self::Given { roots, .. } => TrustBundle::new(roots.clone(), Vec::new()),
        }
    }
}

impl CertState {
    /// An error is the reason to log.
    pub fn verify_agent(
        &self,
        chain: &[CertificateDer<'_>],
        trust_domain: &str,
        now: SystemTime,
    ) -> Result<VerifiedAgent, String> {
        let subject = self.clients.verify(chain, now)?;
        let Some((_, node)) = subject.agent().filter(|(domain, _)| *domain == trust_domain) else {
            return Err(format!("its certificate is not for spiffe://{trust_domain}/node/NAME"));
        };
        let is_outdated = self.outgoing_clients.as_ref().is_some_and(|check| check.verify(chain, now).is_ok());
        Ok(VerifiedAgent { node: node.into(), is_outdated, expires: subject.expires })
    }

    /// Certifies the key in `request` as `node`, which the caller has had proved to it. Returns PEM.
    pub fn issue_agent(&self, request: &str, trust_domain: &str, node: &str) -> Result<String, String> {
        let authority = self.authority.as_ref().ok_or("this gateway has no CA key; give the agent --tls-cert-file")?;
        let validity = Validity::starting(SystemTime::now(), self.lifetime);
        authority.issue_agent(request, &format!("spiffe://{trust_domain}/node/{node}"), validity)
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

    pub(crate) fn new(material: &Material, wanted: &CertOptions, now: SystemTime) -> Result<Self, String> {
        let (authority, root, leaf_validity) = match material {
            Material::Authority(authority) => {
                (Some(authority), &authority.root, Validity::starting(now, wanted.lifetime))
            }
            Material::Given { pair, roots } => (None, &roots[0], pair.validity),
        };
        let trust = material.trust();
        if let (Material::Given { pair, .. }, true) = (material, wanted.gateway) {
            tls::check_gateway(pair, &trust).map_err(|problem| format!("agents would refuse it, since {problem}"))?;
        }
        let clients = ClientVerifier::new(&trust)?;
        let config = |hosts: &[String], build: &dyn Fn(&Identity) -> Result<_, rustls::Error>| {
            let pair = match material {
                _ if hosts.is_empty() => return Ok::<_, String>(None),
                Material::Authority(authority) => &authority.issue_server(hosts, leaf_validity)?,
                Material::Given { pair, .. } => pair,
            };
            build(pair).map(Some).map_err(|error| error.to_string())
        };
        let callers = wanted
            .injector_client_ca
            .as_deref()
            .map(|path| ClientVerifier::new(&TrustBundle::from_file("--injector-client-ca", path)?));
        let callers = callers.transpose()?;
        let outgoing = authority.and_then(|authority| authority.previous.clone());
        Ok(Self {
            injector: config(&wanted.injector_hosts, &|pair| {
                tls::server(pair, callers.as_ref(), &[b"h2", b"http/1.1"])
            })?,
            egress: config(&wanted.egress_hosts, &|pair| tls::server(pair, Some(&clients), &[b"http/1.1"]))?,
            dns: config(&wanted.dns_hosts, &|pair| tls::server(pair, None, &[b"dot"]))?,
            gateway: config(wanted.gateway.then(|| GATEWAY_NAME.into()).as_slice(), &tls::gateway)?,
            outgoing_clients: outgoing
                .map(|root| ClientVerifier::new(&TrustBundle::new(vec![root], Vec::new())))
                .transpose()?,
            authority: authority.cloned(),
            root: root.clone(),
            lifetime: wanted.lifetime,
            trust,
            leaf_validity,
            clients,
        })
    }
}

/// A handle on the latest [`CertState`]. Reading it takes no lock.
#[derive(Clone, Default)]
pub struct Certs {
    state: Arc<ArcSwapOption<CertState>>,
    announce: watch::Sender<()>,
    progress: Arc<Mutex<BTreeMap<&'static str, RotationProgress>>>,
}

impl Certs {
    /// `None` until there is a CA.
    pub fn state(&self) -> Option<Arc<CertState>> {
        self.state.load_full()
    }

    /// The state, once there is one.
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

    /// Signals each new state.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.announce.subscribe()
    }

    /// Makes a rotation wait for `role` in this process. Other hosts learn the same from the role's Lease.
    pub fn report(&self, role: &'static str, progress: RotationProgress) {
        lock(&self.progress).insert(role, progress);
    }

    pub(crate) fn reported(&self) -> Vec<RotationProgress> {
        lock(&self.progress).values().cloned().collect()
    }

    pub(crate) fn publish(&self, state: CertState) {
        self.state.store(Some(Arc::new(state)));
        self.announce.send_replace(());
    }
}

//! Finding out which node an enrolling agent runs on, from the proof that it presents.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use hookway_certs::tls::ClientVerifier;
use hookway_cluster::well_known::{AUTHENTICATION_CONFIG_MAP, SYSTEM_NAMESPACE};
use hookway_cluster::{Reflector, WatchSpec};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Client;
use rustls::pki_types::CertificateDer;

use super::token::TokenVerifier;
use crate::tunnel::protocol::Enrolment;

/// Checks an enrolling agent's proof, which is its pod's ServiceAccount token or its kubelet's client certificate.
pub(super) struct Enroller {
    /// The CA that verifies a kubelet's client certificate. It is `None` when there is neither `--client-ca-file` nor
    /// an API server.
    kubelet_ca: Option<KubeletCa>,
    /// Verifies a pod's ServiceAccount token. It is `None` when there is no API server.
    tokens: Option<TokenVerifier>,
}

impl Enroller {
    /// Makes an enroller. It fails if `client_ca_file` cannot be read, so that the mistake shows at the start.
    pub(super) fn new(
        client: Option<&Client>,
        client_ca_file: Option<PathBuf>,
        namespace: &str,
        service_account: &str,
    ) -> Result<Self, String> {
        let kubelet_ca = match (client_ca_file, client) {
            (Some(path), _) => {
                read_client_ca_file(&path)?;
                Some(KubeletCa::File(path))
            }
            (None, Some(client)) => {
                let spec = WatchSpec::of::<ConfigMap>().in_namespace(SYSTEM_NAMESPACE).named(AUTHENTICATION_CONFIG_MAP);
                Some(KubeletCa::Published(Reflector::start(client, spec)))
            }
            (None, None) => None,
        };
        let tokens = client.map(|client| TokenVerifier::new(client, namespace, service_account));
        Ok(Self { kubelet_ca, tokens })
    }

    /// Returns the name of the node that the token or the TLS client `chain` proves. An error is the reason to refuse.
    pub(super) async fn identify(&self, enrolment: &Enrolment, chain: &[CertificateDer<'_>]) -> Result<String, String> {
        let node = match &enrolment.token {
            Some(token) => {
                let tokens = self.tokens.as_ref().ok_or("tokens cannot be checked without a cluster")?;
                tokens.node_of(token).await?
            }
            None => self.node_of_kubelet(chain).await?,
        };
        match &enrolment.node {
            Some(claimed) if *claimed != node => Err(format!("{node} claims to be {claimed:.253}")),
            _ => Ok(node),
        }
    }

    async fn node_of_kubelet(&self, chain: &[CertificateDer<'_>]) -> Result<String, String> {
        let subject = self.kubelet_verifier().await?.verify(chain, SystemTime::now())?;
        match subject.kubelet() {
            Some(node) => Ok(node.into()),
            None => Err(format!("its certificate is for {:?}, which is not a kubelet", subject.common_name)),
        }
    }

    /// Reads the kubelets' CA. That is done for each enrolment, so that a change of the CA needs no restart.
    async fn kubelet_verifier(&self) -> Result<ClientVerifier, String> {
        match &self.kubelet_ca {
            Some(KubeletCa::File(path)) => read_client_ca_file(path),
            Some(KubeletCa::Published(reflector)) => {
                let config_map =
                    reflector.clone().object().await.map_err(|error| format!("in {SYSTEM_NAMESPACE}, {error}"))?;
                let pem = config_map.and_then(|map| map.data?.remove("client-ca-file")).unwrap_or_default();
                ClientVerifier::parse(&format!("{SYSTEM_NAMESPACE}/{AUTHENTICATION_CONFIG_MAP}"), pem.as_bytes())
                    .map_err(|problem| format!("{problem}; give the gateway --client-ca-file"))
            }
            None => Err("this gateway needs --client-ca-file to check a kubelet".into()),
        }
    }
}

/// Where the CA of the kubelets' client certificates is read from.
enum KubeletCa {
    File(PathBuf),
    /// The ConfigMap in which the API server publishes its own `--client-ca-file`.
    Published(Reflector<ConfigMap>),
}

fn read_client_ca_file(path: &Path) -> Result<ClientVerifier, String> {
    ClientVerifier::from_file("--client-ca-file", path)
}

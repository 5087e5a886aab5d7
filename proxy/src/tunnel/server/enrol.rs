//! Which node an enrolling agent has proved itself to be.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use hookway_certs::Trust;
use hookway_certs::tls::ClientCheck;
use hookway_cluster::{Collection, Mirror};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Client;
use rustls::pki_types::CertificateDer;

use super::token::TokenVerifier;
use crate::tunnel::protocol::Enrolment;

pub(super) struct Enroller {
    kubelet_ca: Option<KubeletCa>,
    tokens: Option<TokenVerifier>,
}

enum KubeletCa {
    File(PathBuf),
    Published(Mirror<ConfigMap>),
}

impl Enroller {
    pub(super) fn new(
        client: Option<&Client>,
        client_ca_file: Option<PathBuf>,
        namespace: &str,
        service_account: &str,
    ) -> Result<Self, String> {
        client_ca_file.as_deref().map(read_roots).transpose()?;
        let published = Collection::of::<ConfigMap>().in_namespace("kube-system").named(AUTHENTICATION);
        Ok(Self {
            kubelet_ca: client_ca_file
                .map(KubeletCa::File)
                .or_else(|| Some(KubeletCa::Published(Mirror::start(client?, published)))),
            tokens: client.map(|client| TokenVerifier::new(client, namespace, service_account)),
        })
    }

    /// An error is the reason to refuse.
    pub(super) async fn identify(&self, enrolment: &Enrolment, chain: &[CertificateDer<'_>]) -> Result<String, String> {
        let node = match &enrolment.token {
            Some(token) => {
                self.tokens.as_ref().ok_or("tokens cannot be checked without a cluster")?.node_of(token).await?
            }
            None => {
                let subject = ClientCheck::new(&self.kubelet_roots().await?)?.verify(chain, SystemTime::now())?;
                let not_a_kubelet =
                    || format!("its certificate is for {:?}, which is not a kubelet", subject.common_name);
                subject.kubelet().ok_or_else(not_a_kubelet)?.into()
            }
        };
        match &enrolment.node {
            Some(claimed) if *claimed != node => Err(format!("{node} claims to be {claimed:.253}")),
            _ => Ok(node),
        }
    }

    /// Read for each enrolment, so that a change of the cluster's CA needs no restart.
    async fn kubelet_roots(&self) -> Result<Trust, String> {
        match self.kubelet_ca.as_ref().ok_or("this gateway needs --client-ca-file to check a kubelet")? {
            KubeletCa::File(path) => read_roots(path),
            KubeletCa::Published(mirror) => {
                let found = mirror.clone().object().await.map_err(|error| format!("in kube-system, {error}"))?;
                let pem = found.and_then(|map| map.data?.remove("client-ca-file")).unwrap_or_default();
                Trust::from_pem(pem.as_bytes()).map_err(|problem| {
                    format!("kube-system/{AUTHENTICATION} {problem}; give the gateway --client-ca-file")
                })
            }
        }
    }
}

fn read_roots(path: &Path) -> Result<Trust, String> {
    Trust::from_file("--client-ca-file", path)
}

const AUTHENTICATION: &str = "extension-apiserver-authentication";

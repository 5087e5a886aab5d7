//! Certificate authorities and certificates for tests.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, IsCa, KeyPair, SanType};
use rustls::client::WantsClientCert;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, ConfigBuilder, RootCertStore, ServerConfig};

use crate::lab;

/// A certificate authority whose certificates are written to the lab's directory.
pub struct Pki {
    issuer: CertifiedIssuer<'static, KeyPair>,
    /// The path of the CA's certificate.
    pub ca_file: String,
}

/// A certificate and its key, as files.
pub struct Identity {
    pub certificate_file: String,
    pub key_file: String,
}

impl Pki {
    /// Makes a self-signed root.
    pub fn new(name: &str) -> Self {
        Self::make(name, CertifiedIssuer::self_signed)
    }

    /// A CA that this one has signed.
    pub fn intermediate(&self, name: &str) -> Self {
        Self::make(name, |params, key| CertifiedIssuer::signed_by(params, key, &self.issuer))
    }

    /// The certificate and the key, as PEM.
    pub fn pems(&self) -> (String, String) {
        (self.issuer.pem(), self.issuer.key().serialize_pem())
    }

    /// The CA's certificate in the base64 form of a `caBundle` field.
    pub fn bundle(&self) -> String {
        BASE64_STANDARD.encode(self.issuer.pem())
    }

    /// A certificate for the user `name`, and for a server called any of `hosts`.
    pub fn issue(&self, name: &str, group: Option<&str>, hosts: &[&str]) -> Identity {
        self.sign(subject(name, group, hosts))
    }

    /// A certificate for the server `host`, valid between two days that are counted from today.
    pub fn issue_dated(&self, host: &str, [first, last]: [i32; 2]) -> Identity {
        let mut params = subject(host, None, &[host]);
        let day = |offset: i32| {
            let span = Duration::from_hours(24) * offset.unsigned_abs();
            if offset < 0 { SystemTime::now() - span } else { SystemTime::now() + span }
        };
        (params.not_before, params.not_after) = (day(first).into(), day(last).into());
        self.sign(params)
    }

    /// A certificate of the form that a gateway issues to the agent on `node`.
    pub fn issue_agent(&self, node: &str) -> Identity {
        let mut params = subject("agent", None, &[]);
        params.subject_alt_names.push(SanType::URI(format!("spiffe://cluster.local/node/{node}").try_into().unwrap()));
        self.sign(params)
    }

    /// A certificate that names both the kubelet and the agent on `node`, and that expired in 2020.
    pub fn issue_expired(&self, node: &str) -> Identity {
        let mut params = subject(&format!("system:node:{node}"), Some("system:nodes"), &[]);
        params.subject_alt_names.push(SanType::URI(format!("spiffe://cluster.local/node/{node}").try_into().unwrap()));
        params.not_after = rcgen::date_time_ymd(2020, 1, 1);
        self.sign(params)
    }

    /// TLS settings for a client that trusts the certificates in `ca_file`.
    pub fn client_trusting(ca_file: &str) -> Arc<ClientConfig> {
        Arc::new(trusting(ca_file).with_no_client_auth())
    }

    fn make(
        name: &str,
        sign: impl Fn(CertificateParams, KeyPair) -> Result<CertifiedIssuer<'static, KeyPair>, rcgen::Error>,
    ) -> Self {
        let mut params = subject(name, None, &[]);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = sign(params, KeyPair::generate().unwrap()).unwrap();
        Self { ca_file: lab::write(&format!("pki/{name}.crt"), issuer.pem()), issuer }
    }

    fn sign(&self, params: CertificateParams) -> Identity {
        let key = KeyPair::generate().unwrap();
        let certificate = params.signed_by(&key, &self.issuer).unwrap();
        let stem = format!("pki/{}", &crate::programs::sha256(certificate.der())[..12]);
        Identity {
            certificate_file: lab::write(&format!("{stem}.crt"), certificate.pem()),
            key_file: lab::write(&format!("{stem}.key"), key.serialize_pem()),
        }
    }
}

impl Identity {
    /// The flags that make Hookway serve this certificate.
    pub fn flags(&self) -> String {
        format!("--tls-cert-file {} --tls-key-file {}", self.certificate_file, self.key_file)
    }

    /// TLS settings for a client that presents this certificate, and trusts those in `ca_file`.
    pub(crate) fn client_config(&self, ca_file: &str) -> Arc<ClientConfig> {
        let chain = vec![CertificateDer::from_pem_file(&self.certificate_file).unwrap()];
        let key = PrivateKeyDer::from_pem_file(&self.key_file).unwrap();
        Arc::new(trusting(ca_file).with_client_auth_cert(chain, key).unwrap())
    }

    /// TLS settings for a server that presents this chain, whatever is wrong with it.
    pub fn server_config(&self) -> Arc<ServerConfig> {
        let chain = CertificateDer::pem_file_iter(&self.certificate_file).unwrap().map(Result::unwrap).collect();
        let key = provider().key_provider.load_private_key(PrivateKeyDer::from_pem_file(&self.key_file).unwrap());
        let resolver = SingleCertAndKey::from(CertifiedKey::new(chain, key.unwrap()));
        let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions().unwrap();
        Arc::new(builder.with_no_client_auth().with_cert_resolver(Arc::new(resolver)))
    }
}

fn trusting(ca_file: &str) -> ConfigBuilder<ClientConfig, WantsClientCert> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_file_iter(ca_file).unwrap().map(Result::unwrap));
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions().unwrap();
    builder.with_root_certificates(roots)
}

fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

fn subject(name: &str, group: Option<&str>, hosts: &[&str]) -> CertificateParams {
    let mut params = CertificateParams::new(hosts.iter().map(|host| (*host).to_owned()).collect::<Vec<_>>()).unwrap();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    if let Some(group) = group {
        params.distinguished_name.push(DnType::OrganizationName, group);
    }
    params
}

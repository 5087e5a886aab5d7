//! Choosing where certificates come from, and starting the tasks that keep them fresh.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Error, Result, bail};
use hookway_certs::{CaKind, CertOptions, CertStore, Certs, Coordination, TrustBundle};
use hookway_injector::InjectorService;
use tokio::net::TcpListener;

use super::advertise::subject_alt_names;
use super::context::StartupContext;
use crate::settings::Settings;

/// The listeners that get their certificates from the cluster's CA. The egress listener has a CA of its own.
pub(super) struct TlsListeners<'a> {
    pub(super) has_tunnel: bool,
    pub(super) dns_tls: Option<&'a TcpListener>,
    /// The address at which the API server on this host reaches the injector.
    pub(super) injector: Option<SocketAddr>,
}

/// Where the CA of this `kind` is kept: in `--ca-dir`, or else in a Secret, or with no cluster in the state directory.
pub(crate) fn ca_store(settings: &Settings, client: Option<&kube::Client>, kind: CaKind) -> CertStore {
    match (&settings.ca_dir, client) {
        (Some(dir), _) => CertStore::dir(dir, kind),
        (None, Some(client)) => CertStore::secret(client, &settings.namespace, &settings.state_dir(), kind),
        (None, None) => CertStore::dir(&settings.state_dir().join("ca"), kind),
    }
}

/// The paths of the certificate and the key that the operator has provided, if any.
pub(super) fn provided_identity(settings: &Settings) -> Result<Option<(&Path, &Path)>> {
    match (&settings.tls_cert_file, &settings.tls_key_file) {
        (Some(certificate), Some(key)) => Ok(Some((certificate, key))),
        (None, None) => Ok(None),
        _ => bail!("--tls-cert-file and --tls-key-file go together; give both"),
    }
}

/// The Service by which the injector is registered, if `--injector-service` names one.
pub(super) fn injector_service(settings: &Settings) -> Option<InjectorService> {
    Some(InjectorService {
        name: settings.injector_service.clone()?,
        namespace: settings.namespace.clone(),
        owner: settings.injector_owner.clone(),
    })
}

/// Starts to keep the certificates of `listeners`. Returns `None` if none of them needs one.
pub(super) fn start(context: &StartupContext, listeners: &TlsListeners) -> Result<Option<Certs>> {
    let settings = context.settings;
    // tumblr's injector serves plain HTTP unless it is given a certificate.
    let is_plain_http = settings.as_tumblr && settings.tls_cert_file.is_none();
    let injector_needs_tls = listeners.injector.is_some() && !is_plain_http;
    if !injector_needs_tls && !listeners.has_tunnel && listeners.dns_tls.is_none() {
        return Ok(None);
    }
    // The file is read here only so that a bad one stops the start.
    if let Some(path) = &settings.injector_client_ca {
        TrustBundle::from_file("--injector-client-ca", path).map_err(Error::msg)?;
    }

    // Agents and the API server are told which roots to trust, so for them a provided certificate needs its CA.
    let registers_injector = listeners.injector.is_some() && context.api.is_some() && settings.injector_registration;
    let publishes_roots = listeners.has_tunnel || registers_injector;
    let store = match (provided_identity(settings)?, &settings.ca_file) {
        (Some((certificate, key)), Some(roots)) => CertStore::provided(certificate, key, roots),
        (Some((certificate, key)), None) if !publishes_roots => CertStore::provided(certificate, key, certificate),
        (Some(_), None) => bail!("--tls-cert-file needs the CA that its clients should trust; give --ca-file"),
        (None, _) => ca_store(settings, context.client().as_ref(), CaKind::Cluster),
    };

    let mut options = CertOptions {
        injector_hosts: Vec::new(),
        injector_client_ca: settings.injector_client_ca.clone(),
        egress_hosts: Vec::new(),
        dns_hosts: Vec::new(),
        gateway: listeners.has_tunnel,
        lifetime: settings.cert_lifetime,
    };
    if let Some(address) = listeners.injector {
        options.injector_hosts = vec![address.ip().to_string(), "localhost".into()];
        options.injector_hosts.extend(injector_service(settings).map(|service| service.host()));
    }
    if let Some(listener) = listeners.dns_tls {
        options.dns_hosts = subject_alt_names(context, listener, &settings.dns_tls_name)?;
    }
    let coordination = match context.client() {
        Some(client) => Coordination::Cluster(client, settings.namespace.clone()),
        None => Coordination::ThisProcess,
    };
    let check = context.health.check("certificates", &store.to_string());
    Ok(Some(Certs::start(store, options, coordination, check).map_err(Error::msg)?))
}

/// Starts to keep the certificate of the egress listener, which is issued by the egress CA.
pub(super) fn start_for_egress(context: &StartupContext, listener: &TcpListener) -> Result<Certs> {
    let settings = context.settings;
    let egress_hosts = subject_alt_names(context, listener, &settings.egress_name)?;
    let store = ca_store(settings, context.client().as_ref(), CaKind::Egress);
    let options = CertOptions { egress_hosts, lifetime: settings.cert_lifetime, ..CertOptions::default() };
    let check = context.health.check("egress certificates", &store.to_string());
    Certs::start(store, options, Coordination::Fixed, check).map_err(Error::msg)
}

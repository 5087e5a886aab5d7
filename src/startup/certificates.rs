//! Choosing where certificates come from.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Error, Result, bail};
use hookway_certs::{Certs, Coordination, Purpose, Source, Trust, Wanted};

use crate::settings::Settings;
use crate::startup::context::Context;
use crate::startup::listeners::Listeners;

/// Where the CA for `purpose` is kept.
pub(crate) fn ca_source(settings: &Settings, client: Option<&kube::Client>, purpose: Purpose) -> Source {
    match (&settings.ca_dir, client) {
        (Some(folder), _) => Source::folder(folder, purpose),
        (None, Some(client)) => Source::secret(client, &settings.namespace, &settings.state_dir(), purpose),
        (None, None) => Source::folder(&settings.state_dir().join("ca"), purpose),
    }
}

/// The certificate and key that the operator gave, if any.
pub(super) fn given_pair(settings: &Settings) -> Result<Option<(&Path, &Path)>> {
    match (&settings.tls_cert_file, &settings.tls_key_file) {
        (Some(certificate), Some(key)) => Ok(Some((certificate, key))),
        (None, None) => Ok(None),
        _ => bail!("--tls-cert-file and --tls-key-file go together; give both"),
    }
}

impl Context<'_> {
    /// `None` if no listener needs a certificate from the cluster's CA.
    pub(super) fn start_certs(&self, injector: Option<SocketAddr>, listeners: &Listeners) -> Result<Option<Certs>> {
        let settings = self.settings;
        let gateway = listeners.tunnel.is_some();
        let dns_hosts = listeners.dns_tls.as_ref().map(|listener| self.own_names(listener, &settings.dns_tls_name));
        let dns_hosts = dns_hosts.transpose()?.unwrap_or_default();
        let is_plain_http = settings.as_tumblr && settings.tls_cert_file.is_none();
        if (injector.is_none() || is_plain_http) && !gateway && dns_hosts.is_empty() {
            return Ok(None);
        }
        if let Some(path) = &settings.injector_client_ca {
            Trust::from_file("--injector-client-ca", path).map_err(Error::msg)?;
        }
        let publishes_roots = gateway || (injector.is_some() && self.api.is_some() && settings.injector_registration);
        let source = match (given_pair(settings)?, &settings.ca_file) {
            (Some((certificate, key)), Some(roots)) => Source::given(certificate, key, roots),
            (Some((certificate, key)), None) if !publishes_roots => Source::given(certificate, key, certificate),
            (Some(_), None) => bail!("--tls-cert-file needs the CA that its clients should trust; give --ca-file"),
            (None, _) => ca_source(settings, self.client().as_ref(), Purpose::Cluster),
        };
        let mut injector_hosts =
            injector.map(|address| vec![address.ip().to_string(), "localhost".into()]).unwrap_or_default();
        injector_hosts.extend(injector.and(self.injector_service()).map(|service| service.host()));
        let wanted = Wanted {
            injector_hosts,
            injector_client_ca: settings.injector_client_ca.clone(),
            egress_hosts: Vec::new(),
            dns_hosts,
            gateway,
            lifetime: settings.cert_lifetime,
        };
        let everywhere = |client| Coordination::Cluster(client, settings.namespace.clone());
        let check = self.health.check("certificates", &source.to_string());
        Certs::start(source, wanted, self.client().map_or(Coordination::ThisProcess, everywhere), check)
            .map(Some)
            .map_err(Error::msg)
    }

    pub(super) fn start_egress_certs(&self, egress_hosts: Vec<String>) -> Result<Certs> {
        let source = ca_source(self.settings, self.client().as_ref(), Purpose::Egress);
        let wanted = Wanted { egress_hosts, lifetime: self.settings.cert_lifetime, ..Wanted::default() };
        let check = self.health.check("egress certificates", &source.to_string());
        Certs::start(source, wanted, Coordination::Fixed, check).map_err(Error::msg)
    }
}

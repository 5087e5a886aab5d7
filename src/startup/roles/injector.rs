use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Error, Result, ensure};
use hookway_certs::Certs;
use hookway_injector::{ConfigMapScope, Definitions, Injector, InjectorService, Registration, Teams};
use tokio::net::TcpListener;

use crate::startup::context::Context;

/// An injector whose settings have been checked, and which is not serving yet.
pub(in crate::startup) struct Prepared {
    listener: TcpListener,
    /// How the API server on this host reaches it.
    pub(in crate::startup) address: SocketAddr,
    pub(in crate::startup) definitions: Definitions,
}

impl Context<'_> {
    pub(in crate::startup) fn prepare_injector(&self, listener: TcpListener) -> Result<Prepared> {
        let settings = self.settings;
        let mut address = listener.local_addr()?;
        if let IpAddr::V4(Ipv4Addr::UNSPECIFIED) | IpAddr::V6(Ipv6Addr::UNSPECIFIED) = address.ip() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        ensure!(
            address.ip().is_loopback()
                || self.api.is_none()
                || !settings.injector_registration
                || settings.injector_service.is_some(),
            "the injector is registered by a loopback URL, which cannot reach {address}; \
             set --injector-listen to a loopback or wildcard address, give --injector-service, \
             or use --injector-registration off"
        );
        let definitions = Definitions::from_files(settings.sidecar_dir.as_deref(), settings.sidecar_values.as_deref());
        Ok(Prepared { listener, address, definitions: definitions.map_err(Error::msg)? })
    }

    pub(in crate::startup) fn start_injector(
        &self,
        Prepared { listener, address, definitions }: Prepared,
        certs: Option<Certs>,
    ) {
        let (settings, policy) = (self.settings, self.settings.injection_policy());
        if let Some(api) = &self.api {
            let own = if settings.as_tumblr { &api.config.default_namespace } else { &settings.namespace };
            let everywhere = settings.team_sidecars.iter().any(|team| team == "*");
            let scope = ConfigMapScope {
                namespace: settings.configmap_namespace.as_ref().unwrap_or(own).clone(),
                selector: settings.configmap_labels.clone(),
                teams: if everywhere { Teams::All } else { Teams::Only(settings.team_sidecars.clone()) },
            };
            definitions.watch_config_maps(&api.client, &scope, self.health);
        }
        // In tumblr's place, it may read ConfigMaps and nothing else.
        let client = self.client().filter(|_| !settings.as_tumblr);
        let injector = Injector {
            definitions: definitions.clone(),
            policy: policy.clone(),
            certs: certs.clone(),
            client,
            as_tumblr: settings.as_tumblr,
        };
        injector.start(listener, self.shutdown);
        if let Some((client, certs)) = self.client().zip(certs).filter(|_| settings.injector_registration) {
            Registration { client, namespace: settings.namespace.clone(), policy, certs, definitions, address }
                .start_behind(self.injector_service(), self.health, self.shutdown);
        }
    }

    pub(in crate::startup) fn injector_service(&self) -> Option<InjectorService> {
        let settings = self.settings;
        let (namespace, owner) = (settings.namespace.clone(), settings.injector_owner.clone());
        Some(InjectorService { name: settings.injector_service.clone()?, namespace, owner })
    }
}

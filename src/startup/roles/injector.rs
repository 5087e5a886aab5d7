//! Starting the injector role.
//!
//! This takes two steps. The first can fail, and comes early in the start. The second registers the webhook in the
//! cluster, and comes once nothing else can fail.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Error, Result, ensure};
use hookway_certs::Certs;
use hookway_injector::{Definitions, Injector, Registration};
use tokio::net::TcpListener;

use crate::startup::certificates::injector_service;
use crate::startup::context::StartupContext;

/// An injector whose settings have been checked and whose files have been read, but which is not serving yet.
pub(in crate::startup) struct PreparedInjector {
    listener: TcpListener,
    /// The address at which the API server on this host reaches the listener.
    pub(in crate::startup) local_address: SocketAddr,
    definitions: Definitions,
}

impl PreparedInjector {
    /// Checks that the registration could reach `listener`, and reads the sidecar definitions that are in files.
    pub(in crate::startup) fn new(context: &StartupContext, listener: TcpListener) -> Result<Self> {
        let settings = context.settings;
        let mut local_address = listener.local_addr()?;
        if local_address.ip().is_unspecified() {
            local_address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        let registers_by_url =
            context.api.is_some() && settings.injector_registration && settings.injector_service.is_none();
        ensure!(
            !registers_by_url || local_address.ip().is_loopback(),
            "the injector is registered by a loopback URL, which cannot reach {local_address}; \
             set --injector-listen to a loopback or wildcard address, give --injector-service, \
             or use --injector-registration off"
        );
        let definitions = Definitions::from_files(settings.sidecar_dir.as_deref(), settings.sidecar_values.as_deref());
        Ok(Self { listener, local_address, definitions: definitions.map_err(Error::msg)? })
    }

    /// Starts to serve reviews and to keep the registration. Returns the definitions, for the admin server.
    pub(in crate::startup) fn start(self, context: &StartupContext, certs: Option<Certs>) -> Definitions {
        let settings = context.settings;
        if let Some(api) = &context.api {
            self.definitions.watch_config_maps(&api.client, &settings.config_map_scope(api), context.health);
        }
        let injector = Injector {
            definitions: self.definitions.clone(),
            policy: settings.injection_policy(),
            certs: certs.clone(),
            // The ServiceAccount of tumblr's injector may read ConfigMaps and nothing else.
            client: if settings.as_tumblr { None } else { context.client() },
            as_tumblr: settings.as_tumblr,
        };
        injector.start(self.listener, context.shutdown);

        if settings.injector_registration
            && let Some(client) = context.client()
            && let Some(certs) = certs
        {
            let registration = Registration {
                client,
                namespace: settings.namespace.clone(),
                policy: settings.injection_policy(),
                certs,
                definitions: self.definitions.clone(),
                address: self.local_address,
            };
            registration.start_with_service(injector_service(settings), context.health, context.shutdown);
        }
        self.definitions
    }
}

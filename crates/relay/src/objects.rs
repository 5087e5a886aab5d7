//! The controller's view of users' Services, and of the calls that the API server makes to them.
//!
//! An *original port* is one that a Service's owner defined. A *relay port* is one that the controller has added to
//! stand in for an original port.

use std::collections::BTreeMap;

use hookway_cluster::callers::{CallSite, CallerObject, ObjectMetadata, relay_record_key};
use hookway_cluster::well_known::parse_relay_port_name;
use hookway_cluster::{Key, Kind};
use serde::Deserialize;

/// The number of each relay port of a Service, by the original port that it stands in for.
pub(crate) type RelayPorts = BTreeMap<u16, u16>;

/// A Service, read only as far as the controller uses it.
#[derive(Clone, Deserialize)]
pub(crate) struct PartialService {
    pub(crate) metadata: ObjectMetadata,
    pub(crate) spec: PartialServiceSpec,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct PartialServiceSpec {
    pub(crate) r#type: String,
    #[serde(rename = "clusterIP")]
    pub(crate) cluster_ip: String,
    pub(crate) selector: BTreeMap<String, String>,
    pub(crate) ports: Vec<PartialServicePort>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct PartialServicePort {
    /// The port's name. It is empty for an unnamed port, which Kubernetes allows only if it is the Service's only port.
    pub(crate) name: String,
    pub(crate) port: u16,
    pub(crate) protocol: String,
}

impl PartialService {
    /// The value of the annotation `hookway.dev/relay`. It is `None` unless that is `true` or `false`.
    pub(crate) fn relay_annotation(&self) -> Option<bool> {
        self.metadata.annotations.as_ref()?.relay.as_ref()?.parse().ok()
    }

    /// The ports that the controller has added, which it recognizes by their names.
    pub(crate) fn relay_ports(&self) -> RelayPorts {
        let ports = &self.spec.ports;
        let found: RelayPorts =
            ports.iter().filter_map(|port| Some((parse_relay_port_name(&port.name)?, port.port))).collect();
        // A relay port stands in for another. If there is no other, the names are a coincidence.
        if found.len() < ports.len() { found } else { RelayPorts::new() }
    }

    pub(crate) fn has_tcp_port(&self, number: u16) -> bool {
        self.spec.ports.iter().any(|port| port.port == number && port.protocol == "TCP")
    }
}

/// One place where a webhook configuration, a CRD or an APIService refers to a port of a Service.
#[derive(Clone, Copy)]
pub(crate) struct ServiceCall<'a> {
    /// The kind of `caller`.
    pub(crate) kind: Kind,
    pub(crate) caller: &'a CallerObject,
    pub(crate) site: &'a CallSite,
    pub(crate) service: &'a Key,
    /// The port that is called now, which may be a relay port.
    pub(crate) port: u16,
}

impl<'a> ServiceCall<'a> {
    /// Lists the Service references in `caller`. A call by URL is left out, because it cannot be relayed.
    pub(crate) fn all_in(kind: Kind, caller: &'a CallerObject) -> impl Iterator<Item = Self> {
        caller.call_sites.iter().filter_map(move |site| {
            Some(Self { kind, caller, site, service: site.destination.service()?, port: site.destination.port() })
        })
    }

    /// The JSON pointer to this call's port in the caller.
    pub(crate) fn port_pointer(&self) -> String {
        format!("{}/service/port", self.site.pointer())
    }

    /// The port that this call used before the controller repointed it, or its current port if that never happened.
    ///
    /// The caller's record annotation has the answer. If that has been lost, the name of the relay port in `service`
    /// gives it too.
    pub(crate) fn original_port(&self, service: Option<&PartialService>) -> u16 {
        if let Some(recorded) = self.caller.relay_record().get(&relay_record_key(self.service, self.port)) {
            return *recorded;
        }
        let relay_ports = service.map(PartialService::relay_ports).unwrap_or_default();
        let found = relay_ports.into_iter().find(|(_, relay_port)| *relay_port == self.port);
        found.map_or(self.port, |(original, _)| original)
    }

    /// Whether the caller's record annotation has an entry for any port of this call's Service.
    pub(crate) fn is_service_recorded(&self) -> bool {
        let key_prefix = format!("{}:", self.service);
        self.caller.relay_record().keys().any(|key| key.starts_with(&key_prefix))
    }
}

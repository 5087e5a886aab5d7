//! The fields of other people's objects that the controller reads, and what it records on them.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use hookway_cluster::admission::Admission;
use hookway_cluster::{Key, Kind, SERVICE_LABEL, relayed};
use k8s_openapi::api::admissionregistration::v1::WebhookClientConfig;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::ResourceExt;
use serde::Deserialize;

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Metadata {
    pub(crate) name: String,
    pub(crate) namespace: Option<String>,
    pub(crate) uid: String,
    pub(crate) resource_version: String,
    /// `None` if it has none at all.
    pub(crate) annotations: Option<Annotations>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
pub(crate) struct Annotations {
    #[serde(rename = "hookway.dev/relay")]
    relay: Option<String>,
    #[serde(rename = "hookway.dev/relayed")]
    pub(crate) record: Option<String>,
}

#[derive(Clone, Deserialize)]
pub(crate) struct PartialService {
    pub(crate) metadata: Metadata,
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
    pub(crate) name: String,
    pub(crate) port: u16,
    pub(crate) protocol: String,
}

impl PartialService {
    /// `None` if its annotation says neither.
    pub(crate) fn asks_for_relay(&self) -> Option<bool> {
        self.metadata.annotations.as_ref()?.relay.as_ref()?.parse().ok()
    }

    /// The number of each port that was added, by the port that it stands for.
    pub(crate) fn added_ports(&self) -> BTreeMap<u16, u16> {
        let added = self.spec.ports.iter().filter_map(|port| Some((relayed::original_port(&port.name)?, port.port)));
        // With no other port, they are its owner's, whatever their names.
        Some(BTreeMap::from_iter(added)).filter(|added| added.len() < self.spec.ports.len()).unwrap_or_default()
    }
}

/// A webhook configuration, a CRD or an APIService.
#[derive(Clone, Deserialize)]
pub(crate) struct Caller {
    pub(crate) metadata: Metadata,
    webhooks: Option<Vec<Admission>>,
    spec: Option<CallerSpec>,
}

#[derive(Clone, Deserialize)]
struct CallerSpec {
    conversion: Option<Conversion>,
    #[serde(default)]
    service: serde_json::Value,
}

#[derive(Clone, Deserialize)]
struct Conversion {
    webhook: Option<Admission>,
}

/// One place where a caller names a Service.
#[derive(Clone)]
pub(crate) struct ServiceCall<'a> {
    pub(crate) kind: Kind,
    pub(crate) caller: &'a Caller,
    pub(crate) admission: Option<Admission>,
    /// To its port.
    pub(crate) pointer: String,
    pub(crate) service: Key,
    pub(crate) port: u16,
}

impl Caller {
    pub(crate) fn references(&self, kind: Kind) -> Vec<ServiceCall<'_>> {
        let reference = |place: String, config: &WebhookClientConfig, admission| {
            let named = config.service.as_ref()?;
            let (service, port) =
                (Key::namespaced(&named.namespace, &named.name), named.port.unwrap_or(443).try_into().ok()?);
            Some(ServiceCall { kind, caller: self, admission, pointer: format!("{place}/service/port"), service, port })
        };
        let admissions = self.webhooks.iter().flatten().enumerate().filter_map(|(index, webhook)| {
            let mut admission = webhook.clone();
            admission.index = index;
            reference(format!("/webhooks/{index}/clientConfig"), &webhook.client_config, Some(admission))
        });
        let other = self.spec.as_ref().and_then(|spec| {
            match spec.conversion.as_ref().and_then(|conversion| conversion.webhook.as_ref()) {
                Some(webhook) => {
                    reference("/spec/conversion/webhook/clientConfig".into(), &webhook.client_config, None)
                }
                None => reference(
                    "/spec".into(),
                    &WebhookClientConfig {
                        service: Deserialize::deserialize(&spec.service).ok(),
                        ..Default::default()
                    },
                    None,
                ),
            }
        });
        admissions.chain(other).collect()
    }

    pub(crate) fn record(&self) -> BTreeMap<String, u16> {
        let text = self.metadata.annotations.as_ref().and_then(|annotations| annotations.record.as_deref());
        text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }
}

impl ServiceCall<'_> {
    /// The port that it had before it was switched. The Service knows too, in case the record has been lost.
    pub(crate) fn original(&self, service: Option<&PartialService>) -> u16 {
        let by_service =
            || service?.added_ports().into_iter().find(|(_, added)| *added == self.port).map(|(original, _)| original);
        self.caller
            .record()
            .get(&record_key(&self.service, self.port))
            .copied()
            .or_else(by_service)
            .unwrap_or(self.port)
    }
}

pub(crate) fn record_key(service: &Key, port: u16) -> String {
    format!("{service}:{port}")
}

/// An EndpointSlice of the controller's.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RelaySlice {
    pub(crate) name: String,
    /// The Service's port that it relays. `None` for a bridge.
    pub(crate) original: Option<u16>,
    pub(crate) relays: Vec<SocketAddr>,
}

impl RelaySlice {
    pub(crate) fn of(slice: &EndpointSlice) -> Option<(Key, Self)> {
        let service = Key::namespaced(&slice.namespace()?, slice.labels().get(SERVICE_LABEL)?);
        let port = slice.ports.iter().flatten().next();
        let number = port.and_then(|port| u16::try_from(port.port?).ok());
        let relays = slice
            .endpoints
            .iter()
            .filter_map(|endpoint| Some(SocketAddr::new(endpoint.addresses.first()?.parse::<IpAddr>().ok()?, number?)));
        let original = port.and_then(|port| relayed::original_port(port.name.as_ref()?));
        Some((service, Self { name: slice.name_any(), original, relays: relays.collect() }))
    }
}

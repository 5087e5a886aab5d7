//! Taking a step: the writes themselves, and an Event for each.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use hookway_cluster::api::{self, ApiError};
use hookway_cluster::relayed::{MANAGED_BY, PORT_PREFIX, RECORD, original_port};
use hookway_cluster::{Events, Key, Kind, SERVICE_LABEL};
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::{DeleteParams, DynamicObject, ListParams, Patch, PatchParams};
use kube::runtime::events::EventType;
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use tokio::time::sleep;
use tracing::{info, warn};

use crate::objects::{Metadata, PartialService, ServiceCall, record_key};

pub(crate) struct ObjectWriter {
    client: Client,
    events: Events,
}

/// One object's patch, and what to say of it.
pub(crate) struct ObjectPatch {
    kind: Kind,
    metadata: Metadata,
    operations: Vec<Value>,
    reason: &'static str,
    note: String,
}

/// How long a write gets to reach every API server, kube-proxy and relay, before the next relies on it.
pub(crate) const PROPAGATION_DELAY: Duration = Duration::from_secs(1);

impl ObjectPatch {
    /// Points one caller's references at new ports. Each comes with that port and its original.
    pub(crate) fn pointing(changes: &[(&ServiceCall<'_>, u16, u16)]) -> Option<Self> {
        let (first, port, original) = changes.first()?;
        let mut record = first.caller.record();
        record.extend(
            changes
                .iter()
                .filter(|(_, port, original)| port != original)
                .map(|(one, port, original)| (record_key(&one.service, *port), *original)),
        );
        let port_after = |one: &ServiceCall<'_>| {
            changes.iter().find(|(changed, ..)| changed.pointer == one.pointer).map_or(one.port, |(_, port, _)| *port)
        };
        let in_use = Vec::from_iter(
            first.caller.references(first.kind).iter().map(|one| record_key(&one.service, port_after(one))),
        );
        record.retain(|key, _| in_use.contains(key));

        let mut operations = Vec::from_iter(
            changes.iter().map(|(one, port, _)| json!({"op": "add", "path": one.pointer, "value": port})),
        );
        let (annotations, path) =
            (&first.caller.metadata.annotations, format!("/metadata/annotations/{}", RECORD.replace('/', "~1")));
        operations.extend(match annotations {
            Some(found) if record.is_empty() => found.record.as_ref().map(|_| json!({"op": "remove", "path": path})),
            None if record.is_empty() => None,
            Some(_) => Some(json!({"op": "add", "path": path, "value": json!(record).to_string()})),
            None => Some(
                json!({"op": "add", "path": "/metadata/annotations", "value": {RECORD: json!(record).to_string()}}),
            ),
        });
        let (reason, note) = if port == original {
            ("Restored", format!("it calls {} at port {original} again", first.service))
        } else {
            ("Relayed", format!("it calls {} through the relay, at port {port} in place of {original}", first.service))
        };
        Some(Self { kind: first.kind, metadata: first.caller.metadata.clone(), operations, reason, note })
    }
}

impl ObjectWriter {
    pub(crate) fn new(client: &Client) -> Self {
        Self { client: client.clone(), events: Events::start(client.clone()) }
    }

    /// It fails with a conflict if the object has changed since it was read.
    pub(crate) async fn change(&self, change: ObjectPatch) -> Result<(), ApiError> {
        let ObjectPatch { kind, metadata, operations, reason, note } = change;
        let patched = self.patch(kind, &metadata, &metadata.resource_version, operations).await?;
        self.tell(kind, &metadata, EventType::Normal, reason, &note);
        // A field that has no manager can be applied by anyone, so the owner's server-side apply meets no conflict.
        let Some(index) = patched.managed_fields().iter().position(|entry| entry.manager.as_deref() == Some(MANAGER))
        else {
            return Ok(());
        };
        let path = format!("/metadata/managedFields/{index}");
        let disown = vec![
            json!({"op": "test", "path": format!("{path}/manager"), "value": MANAGER}),
            json!({"op": "remove", "path": path}),
        ];
        self.patch(kind, &metadata, "", disown).await.map(drop)
    }

    /// Gives `service` just the added ports in `wanted`.
    pub(crate) async fn set_ports(
        &self,
        key: &Key,
        service: &PartialService,
        wanted: &BTreeMap<u16, u16>,
    ) -> Result<(), ApiError> {
        let ports = || service.spec.ports.iter().enumerate();
        let stale = ports().rev().filter(|(_, port)| {
            original_port(&port.name).is_some_and(|original| wanted.get(&original) != Some(&port.port))
        });
        let mut operations =
            Vec::from_iter(stale.map(|(index, _)| json!({"op": "remove", "path": format!("/spec/ports/{index}")})));
        for (original, port) in
            wanted.iter().filter(|(original, port)| service.added_ports().get(original) != Some(port))
        {
            let added = json!({"name": format!("{PORT_PREFIX}{original}"), "port": port, "protocol": "TCP", "targetPort": "hookway-relay"});
            operations.push(json!({"op": "add", "path": "/spec/ports/-", "value": added}));
        }
        // A Service's only port may have no name, but one of two must.
        let theirs = Vec::from_iter(ports().filter(|(_, port)| original_port(&port.name).is_none()));
        let renaming = match theirs.as_slice() {
            [(index, port)] if port.name.is_empty() && !wanted.is_empty() => Some((index, GIVEN_NAME)),
            [(index, port)] if port.name == GIVEN_NAME && wanted.is_empty() => Some((index, "")),
            _ => None,
        };
        if let Some((index, name)) = renaming {
            operations.insert(0, json!({"op": "add", "path": format!("/spec/ports/{index}/name"), "value": name}));
            self.bridge(key, service).await?;
        }
        let (reason, note) = if wanted.is_empty() {
            ("Restored", "it has only its own ports again".into())
        } else {
            (
                "Relayed",
                format!(
                    "it has a port for the relay: {}",
                    Vec::from_iter(wanted.iter().map(|(original, port)| format!("{port} for {original}"))).join(", ")
                ),
            )
        };
        self.change(ObjectPatch { kind: Kind::Service, metadata: service.metadata.clone(), operations, reason, note })
            .await?;
        if let Some((_, name)) = renaming {
            self.await_port_name(key, name).await?;
        }
        Ok(())
    }

    pub(crate) async fn set_slices(
        &self,
        key: &Key,
        service: Option<&PartialService>,
        put: &BTreeMap<u16, Vec<SocketAddr>>,
        delete: &[String],
    ) -> Result<(), ApiError> {
        for name in delete {
            api::delete(&self.slices(key), SLICES, name, &DeleteParams::default()).await?;
        }
        let Some(service) = service else { return Ok(()) };
        for (original, relays) in put {
            let port = format!("{PORT_PREFIX}{original}");
            self.put_slice(key, service, &port, slice_of_relays(&port, relays)).await?;
            let listed = Vec::from_iter(relays.iter().map(ToString::to_string)).join(", ");
            self.tell(
                Kind::Service,
                &service.metadata,
                EventType::Normal,
                "RelaysChanged",
                &format!("its port {original} is relayed by {listed}"),
            );
        }
        Ok(())
    }

    pub(crate) fn tell(&self, kind: Kind, metadata: &Metadata, type_: EventType, reason: &str, note: &str) {
        let name = Vec::from_iter(metadata.namespace.iter().chain([&metadata.name]).map(String::as_str)).join("/");
        match type_ {
            EventType::Normal => info!("{kind} {name}: {note}"),
            EventType::Warning => warn!("{kind} {name}: {note}"),
        }
        let object = ObjectReference {
            api_version: Some(kind.api_resource().api_version),
            kind: Some(kind.to_string()),
            namespace: metadata.namespace.clone(),
            name: Some(metadata.name.clone()),
            uid: Some(metadata.uid.clone()),
            ..ObjectReference::default()
        };
        self.events.record(object, type_, "Relay", reason, note);
    }

    /// Lists the Service's pods under both the old name and the new, so that its other clients lose them for no moment.
    /// The next plan finds these slices unwanted, and deletes them.
    async fn bridge(&self, key: &Key, service: &PartialService) -> Result<(), ApiError> {
        for (number, slice) in self.pod_slices(key).await?.into_iter().enumerate() {
            let Some(port) = slice.ports.into_iter().flatten().next() else { continue };
            let ports =
                ["", GIVEN_NAME].map(|name| json!({"name": name, "port": port.port, "protocol": port.protocol}));
            let content = json!({"addressType": slice.address_type, "endpoints": slice.endpoints, "ports": ports});
            self.put_slice(key, service, &format!("hookway-bridge-{number}"), content).await?;
        }
        sleep(PROPAGATION_DELAY).await;
        Ok(())
    }

    async fn await_port_name(&self, key: &Key, name: &str) -> Result<(), ApiError> {
        for _ in 0..50 {
            let slices = self.pod_slices(key).await?;
            if slices
                .iter()
                .flat_map(|slice| slice.ports.iter().flatten())
                .all(|port| port.name.as_deref().unwrap_or_default() == name)
            {
                break;
            }
            sleep(PROPAGATION_DELAY / 5).await;
        }
        Ok(())
    }

    async fn pod_slices(&self, key: &Key) -> Result<Vec<EndpointSlice>, ApiError> {
        let params =
            ListParams::default().labels(&format!("{SERVICE_LABEL}={},{}!={}", key.name(), MANAGED_BY.0, MANAGED_BY.1));
        Ok(api::call("list", SLICES, self.slices(key).list(&params)).await?.items)
    }

    async fn put_slice(
        &self,
        key: &Key,
        service: &PartialService,
        suffix: &str,
        mut slice: Value,
    ) -> Result<(), ApiError> {
        let name = format!("{}-{suffix}", key.name());
        let owner = json!({"apiVersion": "v1", "kind": "Service", "name": key.name(), "uid": service.metadata.uid});
        slice["metadata"] = json!({"name": name, "labels": {SERVICE_LABEL: key.name(), MANAGED_BY.0: MANAGED_BY.1}, "ownerReferences": [owner]});
        (slice["apiVersion"], slice["kind"]) = (json!("discovery.k8s.io/v1"), json!("EndpointSlice"));
        api::call(
            "patch",
            SLICES,
            self.slices(key).patch(&name, &PatchParams::apply(MANAGER).force(), &Patch::Apply(slice)),
        )
        .await
        .map(drop)
    }

    /// An empty `version` sets no condition.
    async fn patch(
        &self,
        kind: Kind,
        metadata: &Metadata,
        version: &str,
        mut operations: Vec<Value>,
    ) -> Result<DynamicObject, ApiError> {
        operations.extend(
            (!version.is_empty())
                .then(|| json!({"op": "replace", "path": "/metadata/resourceVersion", "value": version})),
        );
        let resource = kind.api_resource();
        let collection = <DynamicObject as kube::Resource>::url_path(&resource, metadata.namespace.as_deref());
        let request = hyper::Request::patch(format!("{collection}/{}?fieldManager={MANAGER}", metadata.name))
            .header("content-type", "application/json-patch+json");
        let send = async {
            self.client
                .request(request.body(json!(operations).to_string().into_bytes()).map_err(kube::Error::HttpError)?)
                .await
        };
        api::call("patch", &resource.plural, send).await
    }

    fn slices(&self, key: &Key) -> Api<EndpointSlice> {
        Api::namespaced(self.client.clone(), key.namespace())
    }
}

/// The fields of an EndpointSlice that lists `relays`, which share one family and one port.
pub(crate) fn slice_of_relays(port_name: &str, relays: &[SocketAddr]) -> Value {
    json!({
        "addressType": if relays.iter().all(SocketAddr::is_ipv4) { "IPv4" } else { "IPv6" },
        "ports": [{"name": port_name, "port": relays.first().map(SocketAddr::port), "protocol": "TCP"}],
        "endpoints": Vec::from_iter(relays.iter().map(|relay| json!({"addresses": [relay.ip()], "conditions": {"ready": true}}))),
    })
}

pub(crate) const MANAGER: &str = "hookway-relay";
const SLICES: &str = "endpointslices.discovery.k8s.io";
/// For a port that had none.
const GIVEN_NAME: &str = "tcp-hookway";

//! Making the writes of a step, and recording an Event for each.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use hookway_cluster::api::{self, ApiError};
use hookway_cluster::callers::ObjectMetadata;
use hookway_cluster::well_known::{RELAY_SLICE_MANAGER, SERVICE_NAME_LABEL, SLICE_MANAGED_BY_LABEL, relay_port_name};
use hookway_cluster::{Events, Key, Kind};
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::{DeleteParams, DynamicObject, ListParams, Patch, PatchParams};
use kube::runtime::events::EventType;
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::{Value, json};
use tokio::time::sleep;
use tracing::{info, warn};

use crate::objects::{PartialService, RelayPorts};
use crate::patch::{DEFAULT_PORT_NAME, ObjectPatch, PortRename};
use crate::plan::ReplicaAssignment;
use crate::slices::slice_of_replicas;

/// The time that a write is given to reach every API server, kube-proxy and replica, before the next relies on it.
pub(crate) const PROPAGATION_DELAY: Duration = Duration::from_secs(1);
/// The field manager of the relay's writes.
pub(crate) const FIELD_MANAGER: &str = "hookway-relay";

/// The client through which the controller changes the cluster.
pub(crate) struct ObjectWriter {
    client: Client,
    events: Events,
}

impl ObjectWriter {
    /// Creates a writer, and starts the task that sends its Events.
    pub(crate) fn new(client: &Client) -> Self {
        Self { client: client.clone(), events: Events::start(client.clone()) }
    }

    /// Applies `patches` concurrently. All are tried even if some fail, and the first error is returned.
    pub(crate) async fn apply_all(&self, patches: Vec<ObjectPatch>) -> Result<(), ApiError> {
        let writes = stream::iter(patches).map(|patch| self.apply(patch)).buffer_unordered(MAX_CONCURRENT_PATCHES);
        let results: Vec<_> = writes.collect().await;
        results.into_iter().collect()
    }

    /// Gives `service` exactly the relay ports in `desired`, and renames its own port if that requires it.
    pub(crate) async fn set_relay_ports(
        &self,
        key: &Key,
        service: &PartialService,
        desired: &RelayPorts,
    ) -> Result<(), ApiError> {
        let patch = ObjectPatch::set_relay_ports(service, desired);
        let Some(rename) = PortRename::needed(service, desired) else { return self.apply(patch).await };
        self.list_pods_under_both_port_names(key, service).await?;
        self.apply(patch).await?;
        self.wait_for_port_name(key, rename.new_name).await
    }

    /// Deletes the Service's EndpointSlices named in `delete`, and then writes one for each port in `apply`.
    pub(crate) async fn set_slices(
        &self,
        key: &Key,
        service: Option<&PartialService>,
        apply: &ReplicaAssignment,
        delete: &[String],
    ) -> Result<(), ApiError> {
        for name in delete {
            api::delete(&self.slices_api(key), SLICES_RESOURCE, name, &DeleteParams::default()).await?;
        }
        let Some(service) = service else { return Ok(()) };
        for (original_port, replicas) in apply {
            let port_name = relay_port_name(*original_port);
            self.apply_slice(key, service, &port_name, slice_of_replicas(&port_name, replicas)).await?;
            let addresses: Vec<_> = replicas.iter().map(ToString::to_string).collect();
            let note = format!("its port {original_port} is relayed by {}", addresses.join(", "));
            self.record_event(Kind::Service, &service.metadata, EventType::Normal, "RelaysChanged", &note);
        }
        Ok(())
    }

    /// Records an Event on an object, and logs its `note`.
    pub(crate) fn record_event(
        &self,
        kind: Kind,
        metadata: &ObjectMetadata,
        type_: EventType,
        reason: &str,
        note: &str,
    ) {
        let name = match &metadata.namespace {
            Some(namespace) => format!("{namespace}/{}", metadata.name),
            None => metadata.name.clone(),
        };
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

    /// Applies one patch. It fails with a conflict if the object has changed since the patch was built.
    async fn apply(&self, patch: ObjectPatch) -> Result<(), ApiError> {
        let ObjectPatch { kind, metadata, mut operations, event_reason, event_note } = patch;
        let version = &metadata.resource_version;
        if !version.is_empty() {
            operations.push(json!({"op": "replace", "path": "/metadata/resourceVersion", "value": version}));
        }
        let patched = self.send_json_patch(kind, &metadata, operations).await?;
        self.record_event(kind, &metadata, EventType::Normal, event_reason, &event_note);

        // Give up ownership of the patched fields. Anyone may apply a field that has no manager, so the next
        // server-side apply by the object's owner meets no conflict.
        let mut managers = patched.managed_fields().iter().map(|entry| entry.manager.as_deref());
        if let Some(index) = managers.position(|manager| manager == Some(FIELD_MANAGER)) {
            let path = format!("/metadata/managedFields/{index}");
            let operations = vec![
                json!({"op": "test", "path": format!("{path}/manager"), "value": FIELD_MANAGER}),
                json!({"op": "remove", "path": path}),
            ];
            self.send_json_patch(kind, &metadata, operations).await?;
        }
        Ok(())
    }

    async fn send_json_patch(
        &self,
        kind: Kind,
        metadata: &ObjectMetadata,
        operations: Vec<Value>,
    ) -> Result<DynamicObject, ApiError> {
        let resource = kind.api_resource();
        let collection = DynamicObject::url_path(&resource, metadata.namespace.as_deref());
        let request = hyper::Request::patch(format!("{collection}/{}?fieldManager={FIELD_MANAGER}", metadata.name))
            .header("content-type", "application/json-patch+json")
            .body(Value::from(operations).to_string().into_bytes());
        let send = async { self.client.request(request.map_err(kube::Error::HttpError)?).await };
        api::call("patch", &resource.plural, send).await
    }

    /// Writes temporary EndpointSlices that list the Service's pods under both the old and the new name of its port.
    ///
    /// A port is matched to its endpoints by name. Without these slices, the Service's other clients would have no
    /// endpoints between the rename and the update of its own slices. The next plan deletes the temporary ones.
    async fn list_pods_under_both_port_names(&self, key: &Key, service: &PartialService) -> Result<(), ApiError> {
        for (index, slice) in self.list_pod_slices(key).await?.into_iter().enumerate() {
            let Some(port) = slice.ports.into_iter().flatten().next() else { continue };
            let ports =
                ["", DEFAULT_PORT_NAME].map(|name| json!({"name": name, "port": port.port, "protocol": port.protocol}));
            let fields = json!({"addressType": slice.address_type, "endpoints": slice.endpoints, "ports": ports});
            self.apply_slice(key, service, &format!("hookway-bridge-{index}"), fields).await?;
        }
        sleep(PROPAGATION_DELAY).await;
        Ok(())
    }

    /// Waits until Kubernetes has put the port's new `name` into the Service's own slices, or for about ten seconds.
    async fn wait_for_port_name(&self, key: &Key, name: &str) -> Result<(), ApiError> {
        for _ in 0..MAX_RENAME_POLLS {
            let slices = self.list_pod_slices(key).await?;
            let mut ports = slices.iter().flat_map(|slice| slice.ports.iter().flatten());
            if ports.all(|port| port.name.as_deref().unwrap_or_default() == name) {
                break;
            }
            sleep(RENAME_POLL_INTERVAL).await;
        }
        Ok(())
    }

    /// Lists the Service's EndpointSlices other than the controller's.
    async fn list_pod_slices(&self, key: &Key) -> Result<Vec<EndpointSlice>, ApiError> {
        let selector = format!("{SERVICE_NAME_LABEL}={},{SLICE_MANAGED_BY_LABEL}!={RELAY_SLICE_MANAGER}", key.name());
        let params = ListParams::default().labels(&selector);
        Ok(api::call("list", SLICES_RESOURCE, self.slices_api(key).list(&params)).await?.items)
    }

    /// Applies the EndpointSlice `<service>-<suffix>` with the fields in `slice`. The Service is made its owner.
    async fn apply_slice(
        &self,
        key: &Key,
        service: &PartialService,
        suffix: &str,
        mut slice: Value,
    ) -> Result<(), ApiError> {
        let name = format!("{}-{suffix}", key.name());
        let owner = json!({"apiVersion": "v1", "kind": "Service", "name": key.name(), "uid": service.metadata.uid});
        let labels = json!({SERVICE_NAME_LABEL: key.name(), SLICE_MANAGED_BY_LABEL: RELAY_SLICE_MANAGER});
        slice["metadata"] = json!({"name": name, "labels": labels, "ownerReferences": [owner]});
        slice["apiVersion"] = json!("discovery.k8s.io/v1");
        slice["kind"] = json!("EndpointSlice");
        let params = PatchParams::apply(FIELD_MANAGER).force();
        api::call("patch", SLICES_RESOURCE, self.slices_api(key).patch(&name, &params, &Patch::Apply(slice))).await?;
        Ok(())
    }

    fn slices_api(&self, key: &Key) -> Api<EndpointSlice> {
        Api::namespaced(self.client.clone(), key.namespace())
    }
}

const SLICES_RESOURCE: &str = "endpointslices.discovery.k8s.io";
const MAX_CONCURRENT_PATCHES: usize = 8;
const RENAME_POLL_INTERVAL: Duration = Duration::from_millis(200);
const MAX_RENAME_POLLS: usize = 50;

//! Building the JSON patches that the controller applies to users' objects. Nothing here does I/O.

use std::collections::{BTreeMap, BTreeSet};

use hookway_cluster::Kind;
use hookway_cluster::callers::{ObjectMetadata, relay_record_key};
use hookway_cluster::well_known::{RELAY_RECORD_ANNOTATION, parse_relay_port_name, relay_port_name};
use serde_json::{Value, json};

use crate::objects::{PartialService, RelayPorts, ServiceCall};
use crate::plan::PortChange;

/// The name that the controller gives to a Service's port that had none.
pub(crate) const DEFAULT_PORT_NAME: &str = "tcp-hookway";

/// A JSON patch for one object, and the Event that reports it.
pub(crate) struct ObjectPatch {
    pub(crate) kind: Kind,
    /// The metadata of the version of the object that the patch was built for.
    pub(crate) metadata: ObjectMetadata,
    pub(crate) operations: Vec<Value>,
    pub(crate) event_reason: &'static str,
    pub(crate) event_note: String,
}

/// A new name for the only original port of a Service.
pub(crate) struct PortRename {
    /// The position of the port in `spec.ports`.
    index: usize,
    pub(crate) new_name: &'static str,
}

impl ObjectPatch {
    /// Builds one patch for each webhook configuration, CRD or APIService that `changes` affect.
    pub(crate) fn repoint_calls(changes: &[PortChange<'_>]) -> Vec<Self> {
        let mut by_caller = BTreeMap::<_, Vec<_>>::new();
        for change in changes {
            by_caller.entry((change.call.kind, &change.call.caller.metadata.name)).or_default().push(*change);
        }
        by_caller.values().map(|changes| Self::repoint_caller(changes)).collect()
    }

    /// Builds the patch that gives `service` exactly the relay ports in `desired`, and makes any [`PortRename`].
    pub(crate) fn set_relay_ports(service: &PartialService, desired: &RelayPorts) -> Self {
        let mut operations = Vec::new();
        if let Some(PortRename { index, new_name }) = PortRename::needed(service, desired) {
            operations.push(json!({"op": "add", "path": format!("/spec/ports/{index}/name"), "value": new_name}));
        }
        // Ports are removed from the end, so that each index still means the same port.
        for (index, port) in service.spec.ports.iter().enumerate().rev() {
            if parse_relay_port_name(&port.name).is_some_and(|original| desired.get(&original) != Some(&port.port)) {
                operations.push(json!({"op": "remove", "path": format!("/spec/ports/{index}")}));
            }
        }
        let existing = service.relay_ports();
        for (original, number) in desired {
            if existing.get(original) != Some(number) {
                let name = relay_port_name(*original);
                let port = json!({"name": name, "port": number, "protocol": "TCP", "targetPort": UNUSED_TARGET_PORT});
                operations.push(json!({"op": "add", "path": "/spec/ports/-", "value": port}));
            }
        }

        let (event_reason, event_note) = if desired.is_empty() {
            ("Restored", "it has only its own ports again".into())
        } else {
            let ports: Vec<_> = desired.iter().map(|(original, number)| format!("{number} for {original}")).collect();
            ("Relayed", format!("it has a port for the relay: {}", ports.join(", ")))
        };
        Self { kind: Kind::Service, metadata: service.metadata.clone(), operations, event_reason, event_note }
    }

    /// Builds the patch for `changes`, which are all in one caller. There must be at least one.
    fn repoint_caller(changes: &[PortChange<'_>]) -> Self {
        let PortChange { call, new_port, original_port } = changes[0];
        let ServiceCall { kind, caller, service, .. } = call;
        let mut operations = Vec::new();
        for change in changes {
            operations.push(json!({"op": "add", "path": change.call.port_pointer(), "value": change.new_port}));
        }
        operations.extend(record_operation(&caller.metadata, &record_after(changes)));

        let (event_reason, event_note) = if new_port == original_port {
            ("Restored", format!("it calls {service} at port {original_port} again"))
        } else {
            ("Relayed", format!("it calls {service} through the relay, at port {new_port} in place of {original_port}"))
        };
        Self { kind, metadata: caller.metadata.clone(), operations, event_reason, event_note }
    }
}

impl PortRename {
    /// Returns the rename that `service` needs in order to have the `desired` relay ports, if any.
    ///
    /// Kubernetes lets a port go unnamed only if it is the Service's only one. Such a port is named when the first
    /// relay port is added, and loses that name when the last is removed.
    pub(crate) fn needed(service: &PartialService, desired: &RelayPorts) -> Option<Self> {
        let ports = service.spec.ports.iter().enumerate();
        let originals: Vec<_> = ports.filter(|(_, port)| parse_relay_port_name(&port.name).is_none()).collect();
        match originals[..] {
            [(index, port)] if port.name.is_empty() && !desired.is_empty() => {
                Some(Self { index, new_name: DEFAULT_PORT_NAME })
            }
            [(index, port)] if port.name == DEFAULT_PORT_NAME && desired.is_empty() => {
                Some(Self { index, new_name: "" })
            }
            _ => None,
        }
    }
}

/// Returns the record of original ports that the caller should have once `changes` are made. It has entries only for
/// the ports that the caller will then call.
fn record_after(changes: &[PortChange<'_>]) -> BTreeMap<String, u16> {
    let ServiceCall { kind, caller, .. } = changes[0].call;
    let mut record = caller.relay_record();
    for change in changes {
        if change.new_port != change.original_port {
            record.insert(relay_record_key(change.call.service, change.new_port), change.original_port);
        }
    }
    let mut called = BTreeSet::new();
    for call in ServiceCall::all_in(kind, caller) {
        let change = changes.iter().find(|change| change.call.port_pointer() == call.port_pointer());
        called.insert(relay_record_key(call.service, change.map_or(call.port, |change| change.new_port)));
    }
    record.retain(|key, _| called.contains(key));
    record
}

/// Returns the operation that sets an object's record annotation to `record`, or removes it if `record` is empty.
fn record_operation(metadata: &ObjectMetadata, record: &BTreeMap<String, u16>) -> Option<Value> {
    let path = format!("/metadata/annotations/{}", RELAY_RECORD_ANNOTATION.replace('/', "~1"));
    if record.is_empty() {
        let has_record = metadata.annotations.as_ref().is_some_and(|annotations| annotations.relay_record.is_some());
        return if has_record { Some(json!({"op": "remove", "path": path})) } else { None };
    }
    let text = json!(record).to_string();
    Some(match metadata.annotations {
        Some(_) => json!({"op": "add", "path": path, "value": text}),
        None => json!({"op": "add", "path": "/metadata/annotations", "value": {RELAY_RECORD_ANNOTATION: text}}),
    })
}

/// The `targetPort` of a relay port. No pod has a port of this name, so Kubernetes lists no pods for a relay port.
const UNUSED_TARGET_PORT: &str = "hookway-relay";

#[cfg(test)]
mod tests {
    use hookway_cluster::callers::CallerObject;

    use super::*;

    /// The operations that change the port of a configuration's only webhook, whose original port is 443.
    fn repoint(annotations: Value, port: u16, new_port: u16) -> Vec<Value> {
        let webhook = json!({"clientConfig": {"service": {"namespace": "a", "name": "b", "port": port}}});
        let caller = json!({"metadata": {"annotations": annotations}, "webhooks": [webhook]});
        let caller: CallerObject = serde_json::from_value(caller).unwrap();
        let call = ServiceCall::all_in(Kind::MutatingWebhookConfiguration, &caller).next().unwrap();
        ObjectPatch::repoint_calls(&[PortChange { call, new_port, original_port: 443 }]).remove(0).operations
    }

    fn set_ports(ports: Value, desired: &[(u16, u16)]) -> Vec<Value> {
        let service = serde_json::from_value(json!({"metadata": {}, "spec": {"ports": ports}})).unwrap();
        ObjectPatch::set_relay_ports(&service, &desired.iter().copied().collect()).operations
    }

    #[test]
    fn repointing_a_call_records_its_original_port_and_restoring_removes_the_record() {
        let set_port = |port| json!({"op": "add", "path": "/webhooks/0/clientConfig/service/port", "value": port});
        let record = json!({"hookway.dev/relayed": r#"{"a/b:61443":443}"#});
        let path = "/metadata/annotations/hookway.dev~1relayed";
        assert_eq!(
            repoint(Value::Null, 443, 61443),
            [set_port(61443), json!({"op": "add", "path": "/metadata/annotations", "value": record})]
        );
        assert_eq!(
            repoint(json!({"other": "x"}), 443, 61443),
            [set_port(61443), json!({"op": "add", "path": path, "value": record["hookway.dev/relayed"]})]
        );
        assert_eq!(repoint(record, 61443, 443), [set_port(443), json!({"op": "remove", "path": path})]);
        assert_eq!(repoint(Value::Null, 61443, 443), [set_port(443)]);
    }

    #[test]
    fn an_unnamed_port_has_a_name_only_while_there_is_a_relay_port() {
        let set_name = |name| json!({"op": "add", "path": "/spec/ports/0/name", "value": name});
        let relay_port =
            json!({"name": "hookway-relay-443", "port": 61443, "protocol": "TCP", "targetPort": "hookway-relay"});
        assert_eq!(
            set_ports(json!([{"port": 443}]), &[(443, 61443)]),
            [set_name("tcp-hookway"), json!({"op": "add", "path": "/spec/ports/-", "value": relay_port})]
        );
        assert_eq!(
            set_ports(json!([{"name": "tcp-hookway", "port": 443}, relay_port]), &[]),
            [set_name(""), json!({"op": "remove", "path": "/spec/ports/1"})]
        );
    }
}

//! Planning the next step for one Service. Nothing here does I/O.
//!
//! Steps are ordered so that no call is ever pointed at a port that does not work. The controller takes one step, waits
//! for it to take effect, and then plans again from what it observes.

mod assignment;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

pub(crate) use self::assignment::ReplicaAssignment;
use self::assignment::{assign_replicas, choose_port_numbers};
use crate::objects::{PartialService, RelayPorts, ServiceCall};
use crate::slices::RelaySlice;

/// Everything that the plan for one Service depends on.
pub(crate) struct ServiceState<'a> {
    /// The Service, or `None` if it does not exist.
    pub(crate) service: Option<&'a PartialService>,
    /// Whether the Service should be relayed. If not, the plan restores it.
    pub(crate) is_selected: bool,
    pub(crate) calls: Vec<CheckedCall<'a>>,
    pub(crate) slices: &'a [RelaySlice],
    /// The sorted addresses of the ready replicas, or the reason why there are none.
    pub(crate) replicas: Result<&'a [SocketAddr], &'a str>,
}

/// A call to the Service, with the result of the deadlock check.
pub(crate) struct CheckedCall<'a> {
    pub(crate) call: ServiceCall<'a>,
    /// The explanation, if relaying this call could keep the relay from recovering after an outage.
    pub(crate) deadlock: Option<String>,
}

/// What to do next about one Service.
pub(crate) struct RelayPlan<'a> {
    /// The next change to make. It is `None` if the Service is as close to the desired state as it can get.
    pub(crate) step: Option<RelayStep<'a>>,
    /// The reasons why the Service cannot be relayed in full. Each becomes an Event.
    pub(crate) obstacles: Vec<String>,
}

/// One set of writes that do not depend on each other.
pub(crate) enum RelayStep<'a> {
    /// Change the port of some calls, either to a relay port or back to the original.
    Repoint(Vec<PortChange<'a>>),
    /// Give the Service exactly these relay ports.
    SetPorts(RelayPorts),
    /// Create or update the EndpointSlices of the ports in `apply`, and delete the slices named in `delete`.
    SetSlices { apply: ReplicaAssignment, delete: Vec<String> },
}

/// A new port for one call. The call is being restored if the two ports are equal.
#[derive(Clone, Copy)]
pub(crate) struct PortChange<'a> {
    pub(crate) call: ServiceCall<'a>,
    pub(crate) new_port: u16,
    pub(crate) original_port: u16,
}

/// Returns the first of these steps that has anything to do: restore the calls that must not be relayed, set the
/// Service's relay ports, set its EndpointSlices, and repoint the remaining calls.
pub(crate) fn plan<'a>(state: &ServiceState<'a>) -> RelayPlan<'a> {
    let mut obstacles = Vec::new();
    let mut service = if state.is_selected { state.service } else { None };
    if let Some(reason) = service.and_then(unsupported_reason) {
        obstacles.push(reason.into());
        service = None;
    }
    let PartitionedCalls { to_relay, to_restore } = partition_calls(state, service, &mut obstacles);

    let needed_ports: BTreeSet<u16> = to_relay.iter().map(|relayed| relayed.original_port).collect();
    let current: ReplicaAssignment =
        state.slices.iter().filter_map(|slice| Some((slice.original_port?, slice.replicas.clone()))).collect();
    let assigned = next_assignment(&needed_ports, &current, state.replicas, &mut obstacles);

    let current_ports = state.service.map(PartialService::relay_ports).unwrap_or_default();
    let mut called_ports = RelayPorts::new();
    for RelayedCall { call, original_port } in &to_relay {
        if call.port != *original_port {
            called_ports.insert(*original_port, call.port);
        }
    }
    let desired_ports = match service {
        Some(service) => {
            let originals = assigned.keys().chain(called_ports.keys()).copied().collect();
            choose_port_numbers(service, &originals, &current_ports, &called_ports)
        }
        None => RelayPorts::new(),
    };

    let step = if !to_restore.is_empty() {
        Some(RelayStep::Repoint(to_restore))
    } else if desired_ports != current_ports {
        Some(RelayStep::SetPorts(desired_ports))
    } else {
        slices_step(state.slices, &current, assigned).or_else(|| repoint_step(&to_relay, &current, &desired_ports))
    };
    RelayPlan { step, obstacles }
}

/// Says why a Service of this shape cannot be relayed, if it cannot.
fn unsupported_reason(service: &PartialService) -> Option<&'static str> {
    let spec = &service.spec;
    if spec.r#type != "ClusterIP" || spec.cluster_ip == "None" {
        return Some("only a ClusterIP Service that is not headless can be relayed");
    }
    // Adding a port means naming the existing one. Without a selector, nothing would rename it in the owner's slices.
    if spec.selector.is_empty() && spec.ports.iter().any(|port| port.name.is_empty()) {
        return Some("its port needs a name, in the Service and in its own EndpointSlices");
    }
    None
}

/// The calls to a Service that the plan has to act on.
#[derive(Default)]
struct PartitionedCalls<'a> {
    /// The calls that should go through the relay, including those that already do.
    to_relay: Vec<RelayedCall<'a>>,
    /// The calls that should not go through the relay, and have not been fully restored yet.
    to_restore: Vec<PortChange<'a>>,
}

struct RelayedCall<'a> {
    call: ServiceCall<'a>,
    original_port: u16,
}

/// Splits the calls into those to relay and those to restore. `relayed_service` is `None` if none is to be relayed.
fn partition_calls<'a>(
    state: &ServiceState<'a>,
    relayed_service: Option<&PartialService>,
    obstacles: &mut Vec<String>,
) -> PartitionedCalls<'a> {
    let mut calls = PartitionedCalls::default();
    for CheckedCall { call, deadlock } in &state.calls {
        let call = *call;
        let original_port = call.original_port(state.service);
        let is_repointed = call.port != original_port;
        let should_relay = match relayed_service {
            None => false,
            Some(service) if !service.has_tcp_port(original_port) => {
                obstacles.push(format!("it has no TCP port {original_port}"));
                false
            }
            Some(_) => {
                obstacles.extend(deadlock.clone());
                // A call that is already relayed stays so despite a risk of deadlock. Restoring it would break it now.
                deadlock.is_none() || is_repointed
            }
        };
        // If the owner has reset the port, the record annotation is still there to be removed.
        let has_stale_record = || relayed_service.is_none() && call.is_service_recorded();
        if should_relay {
            calls.to_relay.push(RelayedCall { call, original_port });
        } else if is_repointed || has_stale_record() {
            calls.to_restore.push(PortChange { call, new_port: original_port, original_port });
        }
    }
    calls
}

/// Assigns the ready `replicas` to the original `ports`, and reports it if there are too few.
fn next_assignment(
    ports: &BTreeSet<u16>,
    current: &ReplicaAssignment,
    replicas: Result<&[SocketAddr], &str>,
    obstacles: &mut Vec<String>,
) -> ReplicaAssignment {
    match replicas {
        Ok(replicas) => {
            let needed = ports.len();
            let ready = replicas.len();
            if ready < needed {
                obstacles.push(format!("its {needed} ports need {needed} relays, one for each, and there are {ready}"));
            }
            assign_replicas(ports, current, replicas)
        }
        // An outage of every replica undoes nothing.
        Err(reason) => {
            if !ports.is_empty() {
                obstacles.push(reason.into());
            }
            let mut kept = current.clone();
            kept.retain(|port, _| ports.contains(port));
            kept
        }
    }
}

/// The step that brings the EndpointSlices from the `current` assignment to the `desired` one, if they differ.
fn slices_step<'a>(
    slices: &[RelaySlice],
    current: &ReplicaAssignment,
    desired: ReplicaAssignment,
) -> Option<RelayStep<'a>> {
    let is_obsolete = |slice: &&RelaySlice| slice.original_port.is_none_or(|port| !desired.contains_key(&port));
    let delete: Vec<_> = slices.iter().filter(is_obsolete).map(|slice| slice.name.clone()).collect();
    let apply: BTreeMap<_, _> =
        desired.into_iter().filter(|(port, replicas)| current.get(port) != Some(replicas)).collect();
    if apply.is_empty() && delete.is_empty() { None } else { Some(RelayStep::SetSlices { apply, delete }) }
}

/// The step that points `calls` at their relay ports, for those ports that already have a replica.
fn repoint_step<'a>(
    calls: &[RelayedCall<'a>],
    current: &ReplicaAssignment,
    ports: &RelayPorts,
) -> Option<RelayStep<'a>> {
    let mut changes = Vec::new();
    for &RelayedCall { call, original_port } in calls {
        let has_replicas = current.get(&original_port).is_some_and(|replicas| !replicas.is_empty());
        if has_replicas
            && let Some(&new_port) = ports.get(&original_port)
            && new_port != call.port
        {
            changes.push(PortChange { call, new_port, original_port });
        }
    }
    if changes.is_empty() { None } else { Some(RelayStep::Repoint(changes)) }
}

#[cfg(test)]
mod tests;

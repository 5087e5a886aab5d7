//! Choosing the replicas and the port number for each relayed port of a Service.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use crate::objects::{PartialService, RelayPorts};

/// The sorted addresses of the replicas that serve each original port of a Service.
pub(crate) type ReplicaAssignment = BTreeMap<u16, Vec<SocketAddr>>;

/// The lowest number that a new relay port is given.
pub(super) const FIRST_RELAY_PORT: u16 = 61443;

/// Moves the `current` assignment one step towards an even split of the `ready` replicas among `ports`.
///
/// A ClientHello names the Service but not the port, so a replica can serve only one port of each Service. A replica
/// leaves one port in one step and joins another in a later step, so that no call is forwarded to the wrong port.
pub(super) fn assign_replicas(
    ports: &BTreeSet<u16>,
    current: &ReplicaAssignment,
    ready: &[SocketAddr],
) -> ReplicaAssignment {
    let current_for = |port: &u16| current.get(port).map_or(&[][..], Vec::as_slice);
    let mut assigned = ReplicaAssignment::new();
    for port in ports {
        assigned.insert(*port, ready.iter().copied().filter(|replica| current_for(port).contains(replica)).collect());
    }

    for replica in ready {
        let is_free = !current.values().any(|replicas| replicas.contains(replica));
        if is_free && let Some(smallest) = assigned.values_mut().min_by_key(|replicas| replicas.len()) {
            smallest.push(*replica);
        }
    }

    // If the split is uneven, free one replica now. The next step gives it to the port that has the fewest.
    let fewest = assigned.values().map(Vec::len).min().unwrap_or_default();
    if let Some(largest) = assigned.values_mut().max_by_key(|replicas| replicas.len())
        && largest.len() > fewest + 1
    {
        largest.pop();
    }

    for (port, replicas) in &mut assigned {
        replicas.sort();
        // A replica that is shutting down still serves for a while, which is better than having none.
        if replicas.is_empty() {
            replicas.extend(current_for(port));
        }
    }
    assigned.retain(|_, replicas| !replicas.is_empty());
    assigned
}

/// Chooses the number of the relay port for each of `originals`. One is left out if no number is free.
///
/// A port keeps the number that it has in the Service (`existing`). Failing that, it takes the number that calls still
/// use (`called`), which matters when the owner has applied the Service again and so removed the relay port.
pub(super) fn choose_port_numbers(
    service: &PartialService,
    originals: &BTreeSet<u16>,
    existing: &RelayPorts,
    called: &RelayPorts,
) -> RelayPorts {
    let mut used: BTreeSet<u16> = service.spec.ports.iter().map(|port| port.port).collect();
    let mut chosen = RelayPorts::new();
    for original in originals {
        let still_called = called.get(original).filter(|number| !used.contains(number));
        let known = existing.get(original).or(still_called).copied();
        let is_free = |number: &u16| !used.contains(number) && !called.values().any(|other| other == number);
        if let Some(number) = known.or_else(|| (FIRST_RELAY_PORT..=u16::MAX).find(is_free)) {
            used.insert(number);
            chosen.insert(*original, number);
        }
    }
    chosen
}

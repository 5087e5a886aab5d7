//! What a gateway can tell about its clients' pools of connections to one webhook.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use hookway_base::lock;

use super::replica::EndpointId;

/// The connections to one webhook's Service port, whether they are open or are still being made.
///
/// The API server can have several pools for one port. A gateway cannot tell them apart, and takes them for one.
#[derive(Default)]
pub(super) struct Pool {
    state: Mutex<State>,
}

/// One connection of a [`Pool`]. It counts until it is dropped.
pub(in crate::gateway) struct PoolEntry {
    pool: Arc<Pool>,
    /// It is `None` for the host of an ExternalName Service.
    endpoint: Option<EndpointId>,
    is_dialling: bool,
}

impl Pool {
    /// Counts a dial that tries `endpoint` first. It counts at once, or a burst of dials would all choose the same.
    pub(super) fn add(self: &Arc<Self>, endpoint: Option<EndpointId>) -> PoolEntry {
        lock(&self.state).dials += 1;
        let mut entry = PoolEntry { pool: self.clone(), endpoint: None, is_dialling: true };
        entry.set_endpoint(endpoint);
        entry
    }

    pub(super) fn connections_to(&self, endpoint: EndpointId) -> usize {
        lock(&self.state).endpoints.get(&endpoint).map_or(0, |endpoint| endpoint.connections)
    }

    /// Whether a client is waiting for a dial or for its TLS handshake.
    pub(super) fn is_dialling(&self) -> bool {
        lock(&self.state).dials > 0
    }

    /// Whether any connection has had a request that Go's client would not retry.
    pub(super) fn has_large_requests(&self) -> bool {
        lock(&self.state).has_large_requests
    }

    pub(super) fn note_large_request(&self) {
        lock(&self.state).has_large_requests = true;
    }

    /// Whether a connection has shown that `endpoint` sends the client no TLS session ticket.
    pub(super) fn sends_no_tickets(&self, endpoint: EndpointId) -> bool {
        lock(&self.state).endpoints.get(&endpoint).is_some_and(|endpoint| endpoint.sends_no_tickets)
    }

    pub(super) fn note_no_tickets(&self, endpoint: EndpointId) {
        if let Some(endpoint) = lock(&self.state).endpoints.get_mut(&endpoint) {
            endpoint.sends_no_tickets = true;
        }
    }
}

impl PoolEntry {
    /// Counts the connection for the endpoint that it has reached, which need not be the one that was tried first.
    pub(in crate::gateway) fn set_endpoint(&mut self, endpoint: Option<EndpointId>) {
        let endpoints = &mut lock(&self.pool.state).endpoints;
        if let Some(id) = endpoint {
            endpoints.entry(id).or_default().connections += 1;
        }
        if let Some(id) = std::mem::replace(&mut self.endpoint, endpoint)
            && let Some(previous) = endpoints.get_mut(&id)
        {
            previous.connections -= 1;
            if previous.connections == 0 {
                endpoints.remove(&id);
            }
        }
    }

    pub(super) fn endpoint(&self) -> Option<EndpointId> {
        self.endpoint
    }

    /// Notes that the client no longer waits for this connection.
    pub(super) fn end_dial(&mut self) {
        if std::mem::take(&mut self.is_dialling) {
            lock(&self.pool.state).dials -= 1;
        }
    }
}

impl Drop for PoolEntry {
    fn drop(&mut self) {
        self.end_dial();
        self.set_endpoint(None);
    }
}

#[derive(Default)]
struct State {
    /// Only the endpoints that have a connection.
    endpoints: HashMap<EndpointId, ConnectedEndpoint>,
    dials: usize,
    has_large_requests: bool,
}

#[derive(Default)]
struct ConnectedEndpoint {
    connections: usize,
    sends_no_tickets: bool,
}

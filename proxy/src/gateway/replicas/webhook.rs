//! The replicas of one webhook's Service port: the order in which to dial them, and the record of their calls.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use hookway_base::lock;
use hookway_cluster::Snapshot;
use hookway_cluster::callers::VerifiedCall;
use hookway_cluster::status::{PodStatus, ReplyStatus};
use tokio::sync::watch;
use tokio::time::Instant;

use super::call_timer::Call;
use super::check_history::CheckOutcome;
use super::ejection::{self, Change};
use super::moves::{MoveOptions, MovePlanner};
use super::outliers;
use super::pool::{Pool, PoolEntry};
use super::replica::{EndpointId, Replica, Standing};
use super::statistics::CallStatistics;
use super::timed_connection::TimedConnection;
use crate::gateway::refusal::Refusal;
use crate::gateway::route::RouteEndpoint;
use crate::io::destination::{ResolvedDestination, ServicePort};

/// The replicas of one Service port that serves an admission or conversion webhook.
pub(in crate::gateway) struct WebhookReplicas {
    pub(super) port: ServicePort,
    /// The replicas that are out of service, as of the latest review.
    pub(in crate::gateway) out_of_service: watch::Sender<HashMap<EndpointId, Standing>>,
    pub(super) pool: Arc<Pool>,
    state: Mutex<State>,
}

/// A check of one replica that has been started.
pub(super) struct StartedCheck {
    pub(super) endpoint: EndpointId,
    pub(super) began: Instant,
    pub(super) calls: Arc<[VerifiedCall]>,
}

/// What `/status` and the metrics show about one webhook.
pub(super) struct WebhookReport {
    /// It is `None` if the calls are not timed.
    pub(super) replies: Option<ReplyStatus>,
    pub(super) ejected: usize,
    pub(super) is_failing_fast: bool,
}

impl WebhookReplicas {
    /// Puts the shuffled `endpoints` in the order in which to dial them, and counts the dial for the first.
    pub(in crate::gateway) fn start_dial(&self, endpoints: &mut [RouteEndpoint]) -> PoolEntry {
        self.prefer_fewest(endpoints);
        self.steer(endpoints);
        self.pool.add(endpoints.first().and_then(id_of))
    }

    /// Sorts the replicas that answer their calls by their number of connections, within the places that they have.
    ///
    /// Any other keeps its place. A broken replica has the fewest connections, and would otherwise get every new one.
    fn prefer_fewest(&self, endpoints: &mut [RouteEndpoint]) {
        let state = lock(&self.state);
        let answering = |(place, endpoint): (usize, &RouteEndpoint)| {
            let replica = state.replica(id_of(endpoint)?)?;
            let is_in_service = replica.is_primary && replica.ejection.is_none();
            (is_in_service && replica.calls.is_answering() && replica.is_known_good())
                .then(|| (place, (self.pool.connections_to(replica.id), endpoint.clone())))
        };
        let (places, mut sorted): (Vec<_>, Vec<_>) = endpoints.iter().enumerate().filter_map(answering).unzip();
        sorted.sort_by_key(|(connections, _)| *connections);
        for (place, (_, endpoint)) in places.into_iter().zip(sorted) {
            endpoints[place] = endpoint;
        }
    }

    /// Moves the ejected replicas to the end of `endpoints`, which are in the order in which they will be dialled.
    ///
    /// They are never removed, so a dial still reaches one if no other answers. A replica on trial gets the connection
    /// only if chance has put it first, so that it never gets more than it would without a gateway.
    fn steer(&self, endpoints: &mut [RouteEndpoint]) {
        let mut state = lock(&self.state);
        if state.replicas.iter().all(|replica| replica.ejection.is_none()) {
            return;
        }
        let first = endpoints.first().and_then(id_of).and_then(|id| state.replica_mut(id));
        let is_trial = first.is_some_and(|replica| replica.admit_on_trial(Instant::now()));
        endpoints[usize::from(is_trial)..].sort_by_cached_key(|endpoint| {
            let replica = id_of(endpoint).and_then(|id| state.replica(id));
            replica.is_some_and(|replica| replica.ejection.is_some() || !replica.is_primary)
        });
    }

    /// Refuses a dial to `endpoints` if they, and all other replicas, are known to be dead.
    pub(in crate::gateway) fn refuse_if_dead(
        &self,
        resolved: &ResolvedDestination,
        endpoints: &[RouteEndpoint],
    ) -> Result<(), Refusal> {
        let now = Instant::now();
        let state = lock(&self.state);
        let are_known = || endpoints.iter().all(|endpoint| id_of(endpoint).and_then(|id| state.replica(id)).is_some());
        match state.replicas.first().and_then(|first| first.checks.dead(now)) {
            Some(failing) if state.is_dead(now) && are_known() => Err(Refusal::Unreachable {
                resolved: resolved.clone(),
                reason: format!(
                    "not dialled, because of hookway.dev/fail-fast: no endpoint answers its checks, and as to {}, {}",
                    state.replicas[0], failing.fault.detail
                ),
                failures: failing.dial_failures.clone(),
            }),
            _ => Ok(()),
        }
    }

    /// Asks for a check of each of `endpoints`, because a dial has failed there or has been overtaken.
    pub(in crate::gateway) fn suspect(&self, endpoints: impl Iterator<Item = EndpointId>) {
        for id in endpoints {
            if let Some(replica) = lock(&self.state).replica_mut(id) {
                replica.checks.request();
            }
        }
    }

    /// Starts to time the calls on a connection that its client opened at `opened_at`.
    ///
    /// It is `None` if the port also serves an aggregated API, whose streams cannot be told from calls.
    pub(in crate::gateway) fn time_calls(
        self: Arc<Self>,
        entry: PoolEntry,
        resolved: &ResolvedDestination,
        snapshot: &Snapshot,
        opened_at: Instant,
    ) -> Option<Arc<TimedConnection>> {
        if entry.endpoint().is_some_and(|id| lock(&self.state).replica(id).is_none()) {
            self.follow_endpoints(snapshot);
        }
        let mut state = lock(&self.state);
        if !state.is_timed {
            return None;
        }
        let is_steered = matches!(resolved, ResolvedDestination::Service(_));
        let connection = Arc::new(TimedConnection::new(self.clone(), entry, is_steered, opened_at));
        // The list is also cleaned here, so that it is bounded even if nothing sweeps it.
        if state.connections.len() == state.connections.capacity() {
            state.connections.retain(|connection| connection.strong_count() > 0);
        }
        state.connections.push(Arc::downgrade(&connection));
        Some(connection)
    }

    pub(super) fn new(port: ServicePort, snapshot: &Snapshot) -> Self {
        let state = State {
            is_called: true,
            is_timed: false,
            fails_fast: false,
            calls: Arc::default(),
            statistics: CallStatistics::new(Instant::now()),
            replicas: Vec::new(),
            connections: Vec::new(),
            planner: MovePlanner::default(),
        };
        let webhook =
            Self { port, out_of_service: watch::Sender::default(), pool: Arc::default(), state: Mutex::new(state) };
        webhook.follow_endpoints(snapshot);
        webhook
    }

    /// Takes the replicas and the Service's settings from `snapshot`. What is known about a replica that stays is kept.
    pub(super) fn follow_endpoints(&self, snapshot: &Snapshot) {
        let ServicePort { service: key, port } = &self.port;
        let service = snapshot.service(key.as_str());
        let primary = service.and_then(|service| service.cluster_ips().first());
        let mut usable = super::usable_endpoints(snapshot, &self.port);
        usable.truncate(MAX_REPLICAS);
        let is_ipv4 = primary.map_or_else(|| usable.iter().any(|id| id.address.is_ipv4()), |ip| ip.is_ipv4());
        let is_timed = !snapshot.serves_aggregated_api(key, *port);

        let now = Instant::now();
        let mut state = lock(&self.state);
        state.is_called = true;
        state.is_timed = is_timed;
        state.fails_fast = snapshot.asks_to_fail_fast(key);
        state.replicas.retain(|replica| usable.contains(&replica.id));
        for id in usable {
            if state.replica(id).is_none() {
                state.replicas.push(Replica::new(id, now));
            }
        }
        for replica in &mut state.replicas {
            replica.is_primary = replica.id.address.is_ipv4() == is_ipv4;
            if replica.pod_name.is_none() {
                replica.pod_name = snapshot.pod_name(key, replica.id.pod, replica.id.address.ip()).map(Into::into);
            }
        }
    }

    /// Sets the sorted `calls` by which a check verifies a replica. If they have changed, all are checked again.
    pub(super) fn follow_calls(&self, calls: Arc<[VerifiedCall]>) {
        let mut state = lock(&self.state);
        if state.calls != calls {
            state.calls = calls;
            state.request_checks();
        }
    }

    /// Notes that nothing calls the port any more. Its connections may be used again if something does.
    pub(super) fn retire(&self) {
        let mut state = lock(&self.state);
        state.is_called = false;
        state.replicas.clear();
    }

    pub(super) fn record(&self, endpoint: Option<EndpointId>, call: &Call) {
        let mut state = lock(&self.state);
        state.statistics.record(call);
        if let Some(replica) = endpoint.and_then(|id| state.replica_mut(id)) {
            replica.record(call);
        }
    }

    /// Ends the calls whose replies are complete, and notes those that are overdue.
    pub(super) fn sweep(&self, now: Instant) {
        let connections = self.open_connections();
        // A connection takes the lock to record a call, also when it is dropped.
        let mut waiting: Vec<_> = connections.into_iter().filter_map(|connection| connection.poll(now)).collect();

        let mut state = lock(&self.state);
        if !waiting.is_empty() {
            let overdue_after = outliers::overdue_after(&state.replicas);
            waiting.retain(|(_, began)| now - *began > overdue_after);
        }
        state.statistics.advance(now);
        for replica in &mut state.replicas {
            let overdue: Vec<_> = waiting.iter().filter(|(id, _)| *id == replica.id).map(|(_, began)| *began).collect();
            if !overdue.is_empty() {
                replica.checks.request();
            }
            replica.calls.advance(overdue, now);
            replica.statistics.advance(now);
        }
    }

    /// Ejects and restores replicas.
    pub(super) fn review(&self, has_checks: bool, now: Instant) -> Vec<Change> {
        let mut state = lock(&self.state);
        let has_checks = has_checks && !state.calls.is_empty();
        let changes = ejection::review(&mut state.replicas, has_checks, now);
        let standings = state.replicas.iter().filter_map(|replica| Some((replica.id, replica.standing()?))).collect();
        if *self.out_of_service.borrow() != standings {
            self.out_of_service.send_replace(standings);
        }
        changes
    }

    /// Tells each open connection whether to move to another replica.
    pub(super) fn move_connections(&self, options: MoveOptions, snapshot: &Snapshot, now: Instant) {
        let with_candidate = |connection: Arc<TimedConnection>| Some((connection.as_candidate(snapshot)?, connection));
        let (candidates, connections): (Vec<_>, Vec<_>) =
            self.open_connections().into_iter().filter_map(with_candidate).unzip();
        let moves = {
            let State { planner, replicas, .. } = &mut *lock(&self.state);
            planner.plan(options, replicas, &candidates, self.pool.has_large_requests(), now)
        };
        connections.iter().zip(moves).for_each(|(connection, planned)| connection.set_move(planned));
    }

    /// Lists the replicas whose check is due, each with the time since which it has been.
    ///
    /// There are none if no check could change anything, as with a single replica.
    pub(super) fn due_checks(&self, interval: Duration, ejects: bool, now: Instant) -> Vec<(Instant, EndpointId)> {
        let state = lock(&self.state);
        let may_eject = ejects && state.replicas.iter().filter(|replica| replica.is_primary).count() > 1;
        let is_checked = |replica: &&Replica| {
            state.fails_fast || ((may_eject || state.planner.needs_checks()) && replica.is_primary)
        };
        let due = |replica: &Replica| {
            Some((replica.checks.due_at(interval, state.fails_fast, now).filter(|at| *at <= now)?, replica.id))
        };
        if state.calls.is_empty() {
            Vec::new()
        } else {
            state.replicas.iter().filter(is_checked).filter_map(due).collect()
        }
    }

    pub(super) fn start_check(&self, endpoint: EndpointId, now: Instant) -> Option<StartedCheck> {
        let mut state = lock(&self.state);
        state.replica_mut(endpoint)?.checks.start(now);
        Some(StartedCheck { endpoint, began: now, calls: state.calls.clone() })
    }

    pub(super) fn finish_check(&self, check: &StartedCheck, outcome: CheckOutcome) {
        let mut state = lock(&self.state);
        // The siblings must then show whether the fault is theirs too.
        if state.replica_mut(check.endpoint).is_some_and(|replica| replica.checks.finish(check.began, outcome)) {
            state.request_checks();
        }
    }

    /// It is `None` if nothing calls the port any more.
    pub(super) fn report(&self, now: Instant) -> Option<WebhookReport> {
        let state = lock(&self.state);
        state.is_called.then(|| WebhookReport {
            replies: state.is_timed.then(|| state.statistics.status(now)),
            ejected: self.out_of_service.borrow().len(),
            is_failing_fast: state.fails_fast && state.is_dead(now),
        })
    }

    pub(super) fn pods(&self, now: Instant) -> Vec<PodStatus> {
        lock(&self.state).replicas.iter().map(|replica| replica.status(now)).collect()
    }

    fn open_connections(&self) -> Vec<Arc<TimedConnection>> {
        let mut state = lock(&self.state);
        state.connections.retain(|connection| connection.strong_count() > 0);
        state.connections.iter().filter_map(Weak::upgrade).collect()
    }
}

struct State {
    is_called: bool,
    is_timed: bool,
    fails_fast: bool,
    calls: Arc<[VerifiedCall]>,
    /// The figures of all calls to the port, including those to pods that have gone.
    statistics: CallStatistics,
    replicas: Vec<Replica>,
    connections: Vec<Weak<TimedConnection>>,
    planner: MovePlanner,
}

impl State {
    fn replica(&self, id: EndpointId) -> Option<&Replica> {
        self.replicas.iter().find(|replica| replica.id == id)
    }

    fn replica_mut(&mut self, id: EndpointId) -> Option<&mut Replica> {
        self.replicas.iter_mut().find(|replica| replica.id == id)
    }

    fn is_dead(&self, now: Instant) -> bool {
        !self.replicas.is_empty() && self.replicas.iter().all(|replica| replica.checks.dead(now).is_some())
    }

    fn request_checks(&mut self) {
        self.replicas.iter_mut().for_each(|replica| replica.checks.request());
    }
}

fn id_of(endpoint: &RouteEndpoint) -> Option<EndpointId> {
    Some(EndpointId { pod: endpoint.pod?, address: endpoint.address })
}

/// The most endpoints of one Service port that are followed. Any others are dialled as usual, and never ejected.
const MAX_REPLICAS: usize = 256;

#[cfg(test)]
mod tests;

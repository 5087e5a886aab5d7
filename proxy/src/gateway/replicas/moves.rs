//! Deciding which pooled connections to move to another replica. It does no I/O.
//!
//! TLS runs from the API server to the pod, so a connection is moved by ending it between two calls. The API server
//! then dials again. The old connection worked, so it is moved only if the new one is known to have somewhere to go.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use hookway_cluster::status::EjectionReason;
use tokio::time::Instant;

use super::replica::{EndpointId, Recovery, Replica, Standing};
use crate::io::copy::Urgency;

/// Which of the API server's pooled connections to a webhook a gateway moves.
#[derive(Clone, Copy, Debug)]
pub struct MoveOptions {
    /// Whether to move connections off pods that are terminating or ejected.
    pub drains: bool,
    /// Whether to move connections off healthy pods, to even them out after a scale-up.
    pub spreads: bool,
}

/// Why a connection is moved.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::gateway) enum MoveReason {
    Terminating,
    Ejected,
    /// Its pod has more connections than a sibling, after a scale-up.
    Spread,
}

/// The decision to move one connection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Move {
    pub(super) reason: MoveReason,
    pub(super) urgency: Urgency,
}

/// What the decision needs to know about one open connection.
#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub(super) endpoint: EndpointId,
    /// Whether the gateway chooses where its successor goes. It does not if the client asked for the endpoint.
    pub(super) is_steered: bool,
    /// It is `None` if no EndpointSlice lists the pod any more.
    pub(super) is_terminating: Option<bool>,
    /// What was decided the last time.
    pub(super) moving_for: Option<MoveReason>,
}

/// Decides the moves of one webhook's connections.
#[derive(Default)]
pub(super) struct MovePlanner {
    /// The replicas that were in service when all were last known to be good.
    known: HashSet<EndpointId>,
    scale_up: Option<ScaleUp>,
    needs_checks: bool,
}

impl MoveReason {
    pub(in crate::gateway) const ALL: [Self; 3] = [Self::Terminating, Self::Ejected, Self::Spread];

    /// The value of the metric's label `reason`.
    pub(in crate::gateway) fn as_str(self) -> &'static str {
        match self {
            Self::Terminating => "terminating",
            Self::Ejected => "ejected",
            Self::Spread => "spread",
        }
    }
}

impl MovePlanner {
    /// Returns the move, if any, for each of `connections`. A move that is not repeated is called off.
    pub(super) fn plan(
        &mut self,
        options: MoveOptions,
        replicas: &[Replica],
        connections: &[Candidate],
        has_large_requests: bool,
        now: Instant,
    ) -> Vec<Option<Move>> {
        let in_service: Vec<_> = replicas.iter().filter(|one| one.is_primary && one.ejection.is_none()).collect();
        let is_any_good = in_service.iter().any(|replica| replica.is_known_good());
        let are_all_good = is_any_good && in_service.iter().all(|replica| replica.is_known_good());
        self.needs_checks = options.spreads && in_service.len() > 1;

        let mut moves = vec![None; connections.len()];
        for (connection, planned) in connections.iter().zip(&mut moves).filter(|_| options.drains) {
            match replicas.iter().find(|replica| replica.id == connection.endpoint) {
                // A terminating pod is among the replicas only while no pod is ready.
                None if connection.is_leaving() => {
                    self.needs_checks = true;
                    // The pod will soon close the connection itself, and perhaps in the middle of a call.
                    *planned =
                        is_any_good.then_some(Move { reason: MoveReason::Terminating, urgency: Urgency::BetweenCalls });
                }
                Some(replica) if replica.standing() == Some(Standing::Ejected) => {
                    let urgency = urgency_off_ejected(replica, options, has_large_requests);
                    *planned = (are_all_good && connection.is_steered)
                        .then_some(Move { reason: MoveReason::Ejected, urgency });
                }
                _ => {}
            }
        }
        if options.spreads && are_all_good {
            let targets: Vec<_> = in_service.iter().map(|replica| replica.id).collect();
            for index in self.spread(&targets, connections, now) {
                moves[index] = Some(Move { reason: MoveReason::Spread, urgency: Urgency::BetweenCalls });
            }
        }
        moves
    }

    /// Whether the replicas must be checked even if none could be ejected, so that they become known to be good.
    pub(super) fn needs_checks(&self) -> bool {
        self.needs_checks
    }

    /// Chooses the indices of the connections whose moves leave no two of `targets` more than one connection apart.
    fn spread(&mut self, targets: &[EndpointId], connections: &[Candidate], now: Instant) -> Vec<usize> {
        if targets.iter().any(|id| !self.known.contains(id)) {
            self.scale_up = Some(ScaleUp { at: now, moves_left: MOVES_PER_CONNECTION * connections.len() });
        }
        self.known = targets.iter().copied().collect();
        let Some(scale_up) = self.scale_up.as_mut().filter(|scale_up| now - scale_up.at < SPREAD_PERIOD) else {
            return Vec::new();
        };

        let mut staying: HashMap<_, _> = targets.iter().map(|id| (*id, Vec::new())).collect();
        let mut moving = Vec::new();
        for (index, connection) in connections.iter().enumerate().filter(|(_, connection)| connection.is_steered) {
            match staying.get_mut(&connection.endpoint) {
                Some(_) if connection.moving_for == Some(MoveReason::Spread) => moving.push(index),
                Some(indices) => indices.push(index),
                None => {}
            }
        }
        // Each move is expected to end at the replica that has the fewest.
        let mut staying: Vec<_> = staying.into_values().collect();
        let mut arriving = vec![0; staying.len()];
        let mut unplaced = moving.len();
        let limit = moving.len() + scale_up.moves_left.min(MAX_NEW_MOVES);
        loop {
            let count = |target: &usize| staying[*target].len() + arriving[*target];
            let targets = 0..staying.len();
            let (Some(fewest), Some(most)) = (targets.clone().min_by_key(count), targets.max_by_key(count)) else {
                break;
            };
            if unplaced > 0 {
                unplaced -= 1;
            } else if moving.len() < limit
                && count(&most) > count(&fewest) + 1
                && let Some(index) = staying[most].pop()
            {
                moving.push(index);
                scale_up.moves_left -= 1;
            } else {
                break;
            }
            arriving[fewest] += 1;
        }
        moving
    }
}

impl Candidate {
    /// Whether its pod is terminating, or was when it was last listed.
    fn is_leaving(&self) -> bool {
        self.is_terminating.unwrap_or(self.moving_for == Some(MoveReason::Terminating))
    }
}

/// The latest time that a replica came into service.
struct ScaleUp {
    at: Instant,
    /// Bounds the spreading if the new connections keep going back to the old replicas.
    moves_left: usize,
}

/// How much risk to take in moving a connection off an ejected `replica`.
///
/// Unless the replica leaves its calls unanswered, the connection may well go on working, as it would on a plain route.
fn urgency_off_ejected(replica: &Replica, options: MoveOptions, has_large_requests: bool) -> Urgency {
    let hangs_on_calls = replica.ejection.as_ref().is_some_and(|ejection| {
        ejection.fault.reason == EjectionReason::Hung && ejection.recovery == Recovery::AwaitingTrial
    });
    if hangs_on_calls || options.spreads {
        Urgency::BetweenCalls
    } else if has_large_requests {
        // The next request on any connection of the pool can be a large one.
        Urgency::WhenUnused
    } else {
        Urgency::IfHarmless
    }
}

/// For how long after a scale-up connections are spread.
const SPREAD_PERIOD: Duration = Duration::from_secs(60);
const MOVES_PER_CONNECTION: usize = 2;
/// The most connections that one plan begins to spread, so that a new replica gets its load gradually.
const MAX_NEW_MOVES: usize = 8;

#[cfg(test)]
mod tests;

//! The gateway's part of the shield, which lets only a pod's own node connect to a Service that asks for that.
//!
//! `targets` finds the endpoints to guard, and `api_servers` finds the hosts that must all agree. If this host's API
//! server is shown to call through this gateway (`evidence`), each endpoint goes into the order for its node's agent,
//! which is [`crate::agent`]'s to carry out. `verdict` turns the agents' reports into a status, `events` announces it,
//! and `network_policy` writes the alternative for a node on which the rules do not work.
//!
//! Whatever is not known lifts the shield, because a call that does not come through the pod's own agent is dropped.

mod api_servers;
mod events;
mod evidence;
mod network_policy;
mod targets;
mod verdict;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use hookway_base::{host, lock};
use hookway_cluster::status::ShieldStatus;
use hookway_cluster::{Key, Snapshot};
use tokio::time::{Instant, sleep, timeout};

use self::events::ShieldEvents;
use self::evidence::{Evidence, FindApiServer};
use self::targets::{ShieldedService, Target};
use self::verdict::Finding;
use super::{Gateway, RouteMode};
use crate::tunnel::shield::{MAX_SHIELDED_ENDPOINTS, SHIELD_INTERVAL, ShieldOrder};

/// The task that gives the agents their orders, and keeps the shield's status.
pub(super) struct ShieldController {
    gateway: Arc<Gateway>,
    evidence: Evidence,
}

/// The order for the agent on each node.
type Orders = BTreeMap<Key, ShieldOrder>;

impl ShieldController {
    pub(super) fn new(gateway: Arc<Gateway>, find_api_server: FindApiServer) -> Self {
        Self { evidence: Evidence::new(gateway.clone(), find_api_server), gateway }
    }

    /// Runs until the drain. It then withdraws the orders, because the API server may go on to dial by itself.
    pub(super) async fn run(self) {
        tokio::select! {
            () = self.keep_ordering() => {}
            () = self.evidence.keep_gathering() => {}
            () = self.gateway.shutdown().draining() => {}
        }
        self.gateway.tunnels.send_shield_orders(Orders::new());
        lock(&self.gateway.shields).clear();
    }

    async fn keep_ordering(&self) {
        let Gateway { tunnels, options, shields, .. } = &*self.gateway;
        let mut changes = options.cluster.changes();
        let mut events = ShieldEvents::new(options.client.clone());
        let mut sent = (Orders::new(), Instant::now());
        loop {
            let snapshot = options.cluster.snapshot();
            let services = targets::shielded_services(&snapshot);
            let mut orders = Orders::new();
            let statuses: Vec<_> = services.iter().map(|service| self.order(service, &snapshot, &mut orders)).collect();
            if orders != sent.0 || sent.1.elapsed() >= SHIELD_INTERVAL {
                tunnels.send_shield_orders(orders.clone());
                sent = (orders, Instant::now());
            }
            events.announce(&statuses, &snapshot);
            *lock(shields) = statuses;
            let is_idle = services.is_empty();
            drop(services);
            drop(snapshot);

            sleep(MIN_PAUSE).await;
            if is_idle {
                let _ = changes.changed().await;
            } else {
                let _ = timeout(MAX_PAUSE, changes.changed()).await;
            }
        }
    }

    /// Adds to `orders` those endpoints of `service` that may be guarded, and returns the Service's status.
    fn order(&self, service: &ShieldedService<'_>, snapshot: &Snapshot, orders: &mut Orders) -> ShieldStatus {
        let api_servers = match self.check_conditions(service, snapshot) {
            Ok(api_servers) => api_servers,
            Err(obstacle) => return verdict::held_back(service, obstacle),
        };
        let mut find = |target: &Target| {
            let node = target.guarding_node(snapshot)?;
            let tunnels = self.gateway.tunnels.of_node(node);
            if tunnels.is_empty() {
                return Err("the gateway has no tunnel to that node".into());
            }
            if tunnels.iter().any(|tunnel| tunnel.is_full_for(target.address)) {
                return Err("its node's tunnel is full, so further calls need another path".into());
            }
            let order = orders.entry(node.clone()).or_insert_with(|| ShieldOrder {
                host: host::name(),
                api_servers: api_servers.clone(),
                endpoints: BTreeMap::new(),
            });
            if order.endpoints.len() >= MAX_SHIELDED_ENDPOINTS {
                return Err(format!("a node guards at most {MAX_SHIELDED_ENDPOINTS} endpoints"));
            }
            order.endpoints.insert(target.address, target.pod);
            let answers: Vec<_> = tunnels.iter().map(|tunnel| tunnel.shield_answer(target.address)).collect();
            Ok(verdict::of_endpoint(target, &answers, || self.evidence.outside_test(target, node)))
        };
        let findings: Vec<_> = service.targets.iter().map(|target| find(target).unwrap_or_else(Finding::Off)).collect();
        verdict::of_service(service, &findings)
    }

    /// Checks what must hold for the whole Service, and returns the hosts of the API servers.
    fn check_conditions(&self, service: &ShieldedService<'_>, snapshot: &Snapshot) -> Result<BTreeSet<String>, String> {
        service.check(snapshot)?;
        if self.gateway.options.route == RouteMode::Direct {
            return Err("this gateway has --route direct, so it uses no agent".into());
        }
        if self.gateway.cluster().age() > MAX_DATA_AGE {
            return Err("this gateway has lost touch with the API server, so it may be missing changes".into());
        }
        for key in &service.sharing {
            self.evidence.arrival(key).map_err(|why| service.about(key, &why))?;
        }
        api_servers::hosts(&*self.evidence.api_server_leases()?, snapshot, &host::name())
    }
}

/// The shortest and the longest time between two decisions. Reports and tunnels are not watched, but read each time.
const MIN_PAUSE: Duration = Duration::from_millis(50);
const MAX_PAUSE: Duration = Duration::from_millis(200);
/// How long the watches may be down. It allows for one that is being restarted.
const MAX_DATA_AGE: Duration = Duration::from_secs(5);

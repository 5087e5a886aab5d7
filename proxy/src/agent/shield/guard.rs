//! One round of the shield's upkeep: find the pods, install their rules, test them, and say what came of it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::join_all;
use hookway_base::text::printable_ascii;
use hookway_cluster::PodId;
use tokio::time::{Instant, timeout};
use tracing::info;

use super::agreement::Request;
use super::network::{LinkProblem, NodeNetwork, PodLink};
use super::rules::{self, Family};
use super::self_test::{self, TestFailure};
use super::table::{Table, TableError};
use crate::io::dial::Mark;
use crate::tunnel::shield::{EndpointReport, GuardState, MAX_REASON_BYTES, SHIELD_TIMEOUT, ShieldReport};

/// The shield's tables, and what is known of the endpoints that they are for.
pub(super) struct Guard {
    mark: Mark,
    endpoints: BTreeMap<SocketAddr, Endpoint>,
    /// The node's interfaces, and when they were read.
    network: Option<(NodeNetwork, Instant)>,
    inet: Option<Table>,
    bridge: Option<Table>,
}

struct Endpoint {
    pod: PodId,
    /// How the pod was first found. Any other veth with its address is taken to be another pod's.
    first_link: Option<PodLink>,
    /// Whether this node has got through since the rules were installed.
    admits_node: bool,
    /// The latest failure of the self-test, and its time.
    failure: Option<(Unguarded, Instant)>,
    was_guarded: bool,
}

/// Why an endpoint has no rules.
#[derive(Clone)]
struct Unguarded {
    state: GuardState,
    reason: String,
}

/// For each endpoint, the pod to guard or the reason not to.
type Plan = BTreeMap<SocketAddr, Result<PodLink, Unguarded>>;

impl Guard {
    pub(super) fn new(mark: Mark) -> Self {
        Self { mark, endpoints: BTreeMap::new(), network: None, inet: None, bridge: None }
    }

    /// Guards the agreed `requests`, and nothing else. For the `doubted`, it tests again that this node gets through.
    pub(super) async fn reconcile(
        &mut self,
        requests: BTreeMap<SocketAddr, Request>,
        doubted: &BTreeSet<SocketAddr>,
    ) -> ShieldReport {
        self.track(&requests, doubted);
        let mut plan = self.plan(&requests).await;
        self.install(&mut plan).await;
        self.test(&mut plan).await;
        // This removes the rules that have failed their test.
        self.install(&mut plan).await;
        self.report(plan)
    }

    fn track(&mut self, requests: &BTreeMap<SocketAddr, Request>, doubted: &BTreeSet<SocketAddr>) {
        self.endpoints.retain(|address, endpoint| {
            let is_requested = requests.get(address).is_some_and(|request| request.pod == endpoint.pod);
            if endpoint.was_guarded && !is_requested {
                info!("the shield no longer guards {address}: no gateway asks for it");
            }
            is_requested
        });
        for (address, Request { pod, .. }) in requests {
            let endpoint = self.endpoints.entry(*address).or_insert_with(|| {
                self.network = None;
                Endpoint { pod: *pod, first_link: None, admits_node: false, failure: None, was_guarded: false }
            });
            endpoint.admits_node &= endpoint.was_guarded && !doubted.contains(address);
            endpoint.failure.take_if(|(_, at)| at.elapsed() > RETRY_INTERVAL);
        }
    }

    async fn plan(&mut self, requests: &BTreeMap<SocketAddr, Request>) -> Plan {
        let is_any_agreed = requests.values().any(|request| request.missing_host.is_none());
        let prepared = if is_any_agreed { self.prepare().await } else { Ok(()) };
        let mut plan = Plan::new();
        for (address, endpoint) in &mut self.endpoints {
            let decision = match (&requests[address].missing_host, &prepared, &self.network) {
                (Some(host), ..) => Err(Unguarded::off(format!(
                    "the API server on {host} has no gateway that asks this node for it; that gateway may be absent, \
                     too old or without a tunnel, or it has an Event of its own"
                ))),
                (None, Err(reason), _) => Err(Unguarded::unsupported(reason)),
                (None, Ok(()), Some((network, _))) => endpoint.locate(*address, network),
                (None, Ok(()), None) => Err(Unguarded::off("the node's interfaces have not been read")),
            };
            plan.insert(*address, decision);
        }
        if !is_any_agreed {
            self.inet = None;
        }
        plan
    }

    /// Creates the inet table, which also shows that the agent has the privilege, and reads the node's interfaces.
    async fn prepare(&mut self) -> Result<(), String> {
        if self.inet.is_none() {
            self.inet = Some(Table::create(Family::Inet).await.map_err(|error| error.to_string())?);
        }
        self.network.take_if(|(_, read_at)| read_at.elapsed() > NETWORK_INTERVAL);
        if self.network.is_none() {
            let read = timeout(SHIELD_TIMEOUT, NodeNetwork::read()).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
            let network = read.map_err(|error| format!("the agent cannot list the node's interfaces: {error}"))?;
            self.network = Some((network, Instant::now()));
        }
        Ok(())
    }

    /// Makes the tables match `plan`. If the kernel refuses, the table is deleted and its endpoints are struck out.
    async fn install(&mut self, plan: &mut Plan) {
        for (family, table) in [(Family::Bridge, &mut self.bridge), (Family::Inet, &mut self.inet)] {
            let Err(error) = install_in(table, family, plan).await else { continue };
            *table = None;
            for decision in plan.values_mut() {
                if decision.as_ref().is_ok_and(|link| family == Family::Inet || link.bridge.is_some()) {
                    *decision = Err(Unguarded::unsupported(&error));
                }
            }
        }
    }

    /// Tests every endpoint that has rules, which also keeps those in force, and strikes out the ones that fail.
    async fn test(&mut self, plan: &mut Plan) {
        let mut tests = Vec::new();
        for ((address, endpoint), decision) in self.endpoints.iter_mut().zip(plan.values_mut()) {
            let Ok(link) = decision else { continue };
            let tables = self.inet.iter().chain(self.bridge.iter().filter(|_| link.bridge.is_some()));
            let priorities: Vec<_> = tables.map(|table| table.test_priority).collect();
            let mark = self.mark;
            tests.push(async move {
                match self_test::run(*address, &priorities, mark, !endpoint.admits_node).await {
                    Ok(()) => endpoint.admits_node = true,
                    Err(failure) => {
                        let unguarded = Unguarded::from(failure);
                        endpoint.failure = Some((unguarded.clone(), Instant::now()));
                        *decision = Err(unguarded);
                    }
                }
            });
        }
        join_all(tests).await;
    }

    fn report(&mut self, plan: Plan) -> ShieldReport {
        let mut report = ShieldReport::new();
        for ((address, endpoint), decision) in self.endpoints.iter_mut().zip(plan.into_values()) {
            let (state, reason) = match decision {
                Ok(_) => (GuardState::Guarded, String::new()),
                Err(Unguarded { state, reason }) => (state, printable_ascii(&reason, MAX_REASON_BYTES)),
            };
            let is_guarded = state == GuardState::Guarded;
            match (std::mem::replace(&mut endpoint.was_guarded, is_guarded), is_guarded) {
                (false, true) => info!("the shield guards {address}"),
                (true, false) => info!("the shield no longer guards {address}: {reason}"),
                _ => {}
            }
            report.insert(*address, EndpointReport { pod: endpoint.pod, state, reason });
        }
        report
    }
}

impl Endpoint {
    fn locate(&mut self, address: SocketAddr, network: &NodeNetwork) -> Result<PodLink, Unguarded> {
        if self.first_link.as_ref().is_some_and(|link| !link.exists()) {
            let reason = "the interface that its pod had is gone, so the address may now be another pod's".into();
            return Err(Unguarded { state: GuardState::Gone, reason });
        }
        let link = network.locate(address.ip()).map_err(Unguarded::unsupported)?;
        if self.first_link.get_or_insert_with(|| link.clone()).veth != link.veth {
            return Err(Unguarded::unsupported(LinkProblem::NotFound));
        }
        self.failure.as_ref().map_or(Ok(link), |(failure, _)| Err(failure.clone()))
    }
}

impl Unguarded {
    fn off(reason: impl ToString) -> Self {
        Self { state: GuardState::Off, reason: reason.to_string() }
    }

    fn unsupported(reason: impl ToString) -> Self {
        Self { state: GuardState::Unsupported, reason: reason.to_string() }
    }
}

impl From<TestFailure> for Unguarded {
    fn from(failure: TestFailure) -> Self {
        match failure {
            TestFailure::NotDropped => Self::unsupported(failure),
            // A NetworkPolicy is no remedy for these, and would close the paths that still work.
            TestFailure::Untestable(_) | TestFailure::NodeShutOut(_) => Self::off(failure),
        }
    }
}

/// Gives `table` the rules of its `family` for `plan`. It is created once it has any.
async fn install_in(table: &mut Option<Table>, family: Family, plan: &Plan) -> Result<(), TableError> {
    let pods = plan.iter().filter_map(|(address, decision)| Some((decision.as_ref().ok()?, address.port())));
    let drops: Vec<_> = pods.flat_map(|(link, port)| rules::drops(family, link, port)).collect();
    match table {
        // The inet table is kept for as long as any endpoint is agreed, so that it is not created in every round.
        Some(_) if drops.is_empty() && family == Family::Bridge => *table = None,
        Some(table) => table.set_drops(drops).await?,
        None if drops.is_empty() => {}
        None => table.insert(Table::create(family).await?).set_drops(drops).await?,
    }
    Ok(())
}

/// How often the node's interfaces are read again, to notice an eBPF program or a pod's new address.
const NETWORK_INTERVAL: Duration = Duration::from_secs(5);
/// How long an endpoint that has failed its test is left unguarded.
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

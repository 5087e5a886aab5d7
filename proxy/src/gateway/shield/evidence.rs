//! Gathering what the shield's decisions need from outside the snapshot. Nothing is gathered until a Service asks.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use hookway_base::lock;
use hookway_cluster::callers::{ApiServerDialling, VerifiedCall};
use hookway_cluster::status::DialFailure;
use hookway_cluster::well_known::{API_SERVER_LEASE_SELECTOR, SYSTEM_NAMESPACE};
use hookway_cluster::{Key, PodId, Readiness, Reflector, WatchSpec};
use k8s_openapi::api::coordination::v1::Lease;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};

use super::targets::{self, Target};
use super::verdict::OutsideTest;
use crate::gateway::Gateway;
use crate::gateway::health_check::test_arrival;
use crate::io::dial::{AgentDialError, FailureCause};
use crate::io::limiter::LimitKey;
use crate::tunnel::server::{StreamRequest, TrafficKind};
use crate::tunnel::shield::SHIELD_TIMEOUT;

/// Looks for the API server on this host. It may block.
pub(super) type FindApiServer = Arc<dyn Fn() -> Option<ApiServerDialling> + Send + Sync>;

/// The latest results of the shield's tests, and the API servers' Leases.
pub(super) struct Evidence {
    gateway: Arc<Gateway>,
    find_api_server: FindApiServer,
    /// For each Service, whether this host's API server sends all its calls to this gateway.
    arrivals: Mutex<BTreeMap<Key, Result<(), String>>>,
    /// The watch starts when it is first needed, because a gateway in a pod has no permission for it.
    leases: Mutex<Option<Reflector<Lease>>>,
    outside: Mutex<HashMap<(SocketAddr, PodId), OutsideRecord>>,
    has_new_outside_test: Notify,
}

/// An endpoint that its agent guards, and what came of dialling it from another node.
struct OutsideRecord {
    node: Key,
    is_ready: bool,
    result: OutsideTest,
    tested_at: Option<Instant>,
    /// When the result was last asked for. It is forgotten soon after the agent stops guarding.
    needed_at: Instant,
}

impl Evidence {
    pub(super) fn new(gateway: Arc<Gateway>, find_api_server: FindApiServer) -> Self {
        Self {
            gateway,
            find_api_server,
            arrivals: Mutex::default(),
            leases: Mutex::default(),
            outside: Mutex::default(),
            has_new_outside_test: Notify::new(),
        }
    }

    /// Repeats the tests for ever.
    pub(super) async fn keep_gathering(&self) {
        tokio::join!(self.keep_testing_arrivals(), self.keep_testing_from_outside());
    }

    /// Whether this host's API server sends its calls to `service` through this gateway, and if not, why.
    pub(super) fn arrival(&self, service: &Key) -> Result<(), String> {
        let untested = || Err("the way of the API server's calls is still being tested".into());
        lock(&self.arrivals).get(service).cloned().unwrap_or_else(untested)
    }

    pub(super) fn api_server_leases(&self) -> Result<Arc<BTreeMap<String, Lease>>, String> {
        let client = self.gateway.options.client.as_ref().ok_or("this gateway reads no cluster")?;
        let spec = || WatchSpec::of::<Lease>().in_namespace(SYSTEM_NAMESPACE).labelled(API_SERVER_LEASE_SELECTOR);
        let latest = lock(&self.leases).get_or_insert_with(|| Reflector::start(client, spec())).latest();
        latest.ok_or_else(|| "this gateway has not been able to list the API servers' Leases in kube-system".into())
    }

    /// The latest result of dialling `target`, which is on `node`, from another node. Asking for it starts the tests.
    pub(super) fn outside_test(&self, target: &Target, node: &Key) -> OutsideTest {
        let mut records = lock(&self.outside);
        let needed_at = Instant::now();
        let record = records.entry((target.address, target.pod)).or_insert_with(|| {
            self.has_new_outside_test.notify_one();
            OutsideRecord {
                node: node.clone(),
                is_ready: false,
                result: OutsideTest::Pending,
                tested_at: None,
                needed_at,
            }
        });
        record.is_ready = target.readiness == Readiness::Ready;
        record.needed_at = needed_at;
        record.result
    }

    async fn keep_testing_arrivals(&self) {
        let mut changes = self.gateway.cluster().changes();
        loop {
            let calls = self.calls_to_test();
            let is_idle = calls.is_empty();
            let find = self.find_api_server.clone();
            let api_server = if is_idle { None } else { spawn_blocking(move || find()).await.unwrap_or_default() };
            lock(&self.arrivals).retain(|service, _| calls.contains_key(service));
            let test = async |(service, calls): (&Key, &BTreeSet<VerifiedCall>)| {
                let result = self.test_arrivals(api_server.as_ref(), calls).await;
                lock(&self.arrivals).insert(service.clone(), result);
            };
            join_all(calls.iter().map(test)).await;
            sleep(TEST_INTERVAL).await;
            if is_idle {
                let _ = changes.changed().await;
            }
        }
    }

    /// The calls to each Service that the shield would affect, without those that differ only in their `caBundle`.
    fn calls_to_test(&self) -> BTreeMap<Key, BTreeSet<VerifiedCall>> {
        let snapshot = self.gateway.cluster().load();
        let services = targets::shielded_services(&snapshot);
        let affected: BTreeSet<_> = services.iter().flat_map(|service| service.sharing.iter().copied()).collect();
        let mut calls = BTreeMap::<_, BTreeSet<_>>::new();
        for call in snapshot.verified_calls().filter(|call| affected.contains(&call.service)) {
            calls.entry(call.service.clone()).or_default().insert(VerifiedCall { ca_bundle: None, ..call.clone() });
        }
        calls
    }

    async fn test_arrivals(
        &self,
        api_server: Option<&ApiServerDialling>,
        calls: &BTreeSet<VerifiedCall>,
    ) -> Result<(), String> {
        let api_server = api_server.ok_or(
            "no API server can be seen on this gateway's host; only gateways beside the API servers can tell how \
             their calls travel, and so apply the shield",
        )?;
        let tests = join_all(calls.iter().map(|call| test_arrival(&self.gateway, api_server, call)));
        let results = timeout(SHIELD_TIMEOUT, tests).await;
        results.map_err(|_| "a test of the way of the API server's calls got no answer")?.into_iter().collect()
    }

    async fn keep_testing_from_outside(&self) {
        loop {
            let mut due = Vec::new();
            lock(&self.outside).retain(|key, record| {
                let is_needed = record.needed_at.elapsed() < TEST_INTERVAL;
                let has_passed_lately = record.result == OutsideTest::Passed
                    && record.tested_at.is_some_and(|at| at.elapsed() < OUTSIDE_INTERVAL);
                if is_needed && !has_passed_lately {
                    due.push((*key, record.node.clone(), record.is_ready));
                }
                is_needed
            });
            let test = async |(key, node, is_ready): ((SocketAddr, PodId), Key, bool)| {
                let Some(result) = self.dial_from_outside(key.0, &node, is_ready).await else { return };
                if let Some(record) = lock(&self.outside).get_mut(&key) {
                    (record.result, record.tested_at) = (result, Some(Instant::now()));
                }
            };
            join_all(due.into_iter().map(test)).await;
            let is_idle = lock(&self.outside).is_empty();
            if is_idle {
                self.has_new_outside_test.notified().await;
            } else {
                let _ = timeout(TEST_INTERVAL, self.has_new_outside_test.notified()).await;
            }
        }
    }

    /// Has the agent on some node other than `node` dial `address`. That shows up a way past the rules which the
    /// endpoint's own agent cannot see. It returns `None` if nothing can be concluded.
    async fn dial_from_outside(&self, address: SocketAddr, node: &Key, is_ready: bool) -> Option<OutsideTest> {
        let Some(tunnel) = self.gateway.tunnels.pick_any_except(Some(node)) else { return Some(OutsideTest::Passed) };
        let request = StreamRequest {
            address,
            limit_key: LimitKey { group: Key::new("the shield's tests"), endpoint: Some(address) },
            traffic: TrafficKind::HealthCheck,
            early_bytes: None,
            permit_deadline: Instant::now(),
        };
        let error = match timeout(OUTSIDE_TIMEOUT, tunnel.open_stream(request, &self.gateway.options.budget)).await {
            Ok(Ok(_)) => return Some(OutsideTest::Connected),
            Ok(Err(error)) => error,
            Err(_) => return Some(OutsideTest::Passed),
        };
        match error.get_ref()?.downcast_ref::<AgentDialError>()?.cause {
            // The refusal may be that of the pod itself, if it is not listening yet.
            FailureCause::Dial(DialFailure::Refused) if !is_ready => None,
            FailureCause::Dial(_) => Some(OutsideTest::Passed),
            FailureCause::Limit(_) => None,
        }
    }
}

/// How often the way of the API server's calls is tested. It is less than an API server takes to start.
const TEST_INTERVAL: Duration = Duration::from_secs(1);
/// How often an endpoint that has passed is dialled from another node again, and how long that dial waits.
const OUTSIDE_INTERVAL: Duration = Duration::from_secs(5);
const OUTSIDE_TIMEOUT: Duration = Duration::from_millis(900);

//! The reconcile loop: it watches the cluster, plans the next step for each Service, and runs those steps.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, select_all};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use hookway_base::limits::LogThrottle;
use hookway_cluster::admission::Labels;
use hookway_cluster::api::ApiError;
use hookway_cluster::callers::CallerObject;
use hookway_cluster::well_known::{KUBERNETES_SERVICE, NAMESPACE_NAME_LABEL};
use hookway_cluster::{Key, Kind, Reflector, WatchSpec};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::core::PartialObjectMeta;
use kube::runtime::events::EventType;
use kube::{Client, ResourceExt};
use metrics::gauge;
use tokio::time::sleep;
use tracing::warn;

use crate::deadlock::{self, DeadlockContext};
use crate::members::{ready_replicas, watch_replicas};
use crate::objects::{PartialService, ServiceCall};
use crate::patch::ObjectPatch;
use crate::plan::{CheckedCall, RelayPlan, RelayStep, ServiceState, plan};
use crate::slices::{RelaySlice, watch_relay_slices};
use crate::work_queue::WorkQueue;
use crate::writer::{ObjectWriter, PROPAGATION_DELAY};

/// Which Services the controller relays. It restores all the others.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RelayScope {
    /// The Services that are annotated `hookway.dev/relay: "true"`.
    Annotated,
    /// Every Service that the API server calls, unless it is annotated `hookway.dev/relay: "false"`.
    All,
    /// No Service, which is how the relay is uninstalled.
    Nothing,
}

/// The controller's watches and state. Only the leader has one.
pub(crate) struct Controller {
    own_namespace: String,
    scope: RelayScope,
    services: Reflector<PartialService>,
    callers: Vec<(Kind, Reflector<CallerObject>)>,
    slices: Reflector<EndpointSlice>,
    namespaces: Reflector<PartialObjectMeta<Namespace>>,
    replica_leases: Reflector<Lease>,
    /// The obstacles of the last pass, each with its Service. An Event is recorded only when one first appears.
    reported_obstacles: BTreeSet<(Key, String)>,
}

impl Controller {
    /// Starts the watches. Nothing is written until [`Self::run`].
    pub(crate) fn start(client: &Client, own_namespace: &str, scope: RelayScope) -> Self {
        let all_of = |kind| WatchSpec::of_kind(kind, RELIST_INTERVAL);
        Self {
            own_namespace: own_namespace.into(),
            scope,
            services: Reflector::start(client, all_of(Kind::Service)),
            callers: Kind::CALLERS.into_iter().map(|kind| (kind, Reflector::start(client, all_of(kind)))).collect(),
            slices: watch_relay_slices(client),
            namespaces: Reflector::start(client, WatchSpec::of::<Namespace>()),
            replica_leases: watch_replicas(client, own_namespace),
            reported_obstacles: BTreeSet::new(),
        }
    }

    /// Reconciles for ever or, with [`RelayScope::Nothing`], until nothing is left to restore.
    ///
    /// The steps of different Services run concurrently, so a Service whose writes hang does not delay the others.
    pub(crate) async fn run(mut self, writer: &ObjectWriter) {
        let mut running = FuturesUnordered::new();
        let mut queue = WorkQueue::default();
        let log_throttle = LogThrottle::once_in(Duration::from_secs(30));
        loop {
            match self.plan_all(writer).await {
                Ok(steps) if steps.is_empty() && running.is_empty() && self.scope == RelayScope::Nothing => return,
                Ok(steps) => running.extend(queue.start(steps)),
                Err(error) => {
                    if log_throttle.allows(&error.throttle_key()) {
                        warn!("the relay's controller is waiting: {error}");
                    }
                }
            }
            let (key, result) = tokio::select! {
                Some(finished) = running.next() => finished,
                () = self.changed() => continue,
            };
            queue.done(&key);
            // A conflict only means that the step was planned from an object which has changed since.
            if let Err(error) = result
                && !error.is_conflict()
                && log_throttle.allows(&format!("{key} {}", error.throttle_key()))
            {
                warn!("the Service {key}: {error}; retrying");
            }
        }
    }

    /// Waits for a change to a watched object, or for the resync interval.
    async fn changed(&mut self) {
        let mut changes = vec![
            self.services.changed().boxed(),
            self.slices.changed().boxed(),
            self.replica_leases.changed().boxed(),
            sleep(RESYNC_INTERVAL).boxed(),
        ];
        changes.extend(self.callers.iter_mut().map(|(_, callers)| callers.changed().boxed()));
        select_all(changes).await;
        sleep(DEBOUNCE_DELAY).await;
    }

    /// Plans the next step of every Service that has one, reports new obstacles, and updates the metrics.
    ///
    /// A step does nothing until its future is polled. An error means that a watch has never synced.
    async fn plan_all<'a>(&mut self, writer: &'a ObjectWriter) -> Result<Vec<(Key, StepFuture<'a>)>, ApiError> {
        let services = self.services.objects().await?;
        let namespaces = self.namespaces.objects().await?;
        let replicas = ready_replicas(&*self.replica_leases.objects().await?);
        let mut callers = Vec::new();
        for (kind, reflector) in &mut self.callers {
            callers.push((*kind, reflector.objects().await?));
        }
        let related = group_by_service(&services, &callers, &*self.slices.objects().await?);

        let is_selected = |key: &Key| self.scope.selects(key, services.get(key.as_str()));
        let namespace_labels = |name: &str| match namespaces.get(name) {
            Some(namespace) => namespace.labels().clone(),
            None => Labels::from([(NAMESPACE_NAME_LABEL.into(), name.into())]),
        };
        let deadlock_context = DeadlockContext {
            own_namespace: &self.own_namespace,
            namespace_labels: &namespace_labels,
            relayed_namespaces: related.keys().filter(|key| is_selected(key)).map(Key::namespace).collect(),
        };

        let mut steps = Vec::new();
        let mut current_obstacles = BTreeSet::new();
        for (key, RelatedObjects { calls, slices }) in &related {
            let is_selected = is_selected(key);
            let check = |call: &_| if is_selected { deadlock::check(call, &deadlock_context) } else { None };
            let state = ServiceState {
                service: services.get(key.as_str()),
                is_selected,
                calls: calls.iter().map(|call| CheckedCall { call: *call, deadlock: check(call) }).collect(),
                slices,
                replicas: replicas.as_deref().map_err(String::as_str),
            };
            let RelayPlan { step, obstacles } = plan(&state);
            if let Some(PartialService { metadata, .. }) = state.service {
                for obstacle in obstacles {
                    let entry = (key.clone(), obstacle.clone());
                    if !self.reported_obstacles.contains(&entry) && !current_obstacles.contains(&entry) {
                        writer.record_event(Kind::Service, metadata, EventType::Warning, "NotRelayed", &obstacle);
                    }
                    current_obstacles.insert(entry);
                }
            }
            if let Some(step) = step {
                steps.push((key.clone(), step_future(writer, key.clone(), &state, step)));
            }
        }
        gauge!(SERVICES_METRIC).set(related.values().filter(|objects| !objects.slices.is_empty()).count() as f64);
        gauge!(OBSTACLES_METRIC).set(current_obstacles.len() as f64);
        self.reported_obstacles = current_obstacles;
        Ok(steps)
    }
}

impl Drop for Controller {
    /// Resets the gauges. Otherwise a former leader would report its last counts for ever, beside its successor's.
    fn drop(&mut self) {
        gauge!(SERVICES_METRIC).set(0);
        gauge!(OBSTACLES_METRIC).set(0);
    }
}

impl RelayScope {
    /// Whether the Service `key` should be relayed. `service` is `None` if it is called but does not exist.
    fn selects(self, key: &Key, service: Option<&PartialService>) -> bool {
        if self == Self::Nothing || key.as_str() == KUBERNETES_SERVICE {
            return false;
        }
        let Some(service) = service else { return self == Self::All };
        // A Service with no selector may lead to the control plane's own network, as the metrics API on EKS does.
        let by_default = self == Self::All && !service.spec.selector.is_empty();
        service.relay_annotation().unwrap_or(by_default)
    }
}

/// The writes of one step. It completes with the key of its Service and the result.
type StepFuture<'a> = BoxFuture<'a, (Key, Result<(), ApiError>)>;

/// The calls to one Service, and the controller's EndpointSlices for it.
#[derive(Default)]
struct RelatedObjects<'a> {
    calls: Vec<ServiceCall<'a>>,
    slices: Vec<RelaySlice>,
}

/// The objects of one kind that can call a Service, by name.
type CallersOfKind = (Kind, Arc<BTreeMap<String, CallerObject>>);

/// Finds every Service that needs a plan: those that are called, and those that still have a relay port or slice.
fn group_by_service<'a>(
    services: &BTreeMap<String, PartialService>,
    callers: &'a [CallersOfKind],
    slices: &BTreeMap<String, EndpointSlice>,
) -> BTreeMap<Key, RelatedObjects<'a>> {
    let mut related = BTreeMap::<Key, RelatedObjects<'_>>::new();
    for (kind, objects) in callers {
        for call in objects.values().flat_map(|caller| ServiceCall::all_in(*kind, caller)) {
            related.entry(call.service.clone()).or_default().calls.push(call);
        }
    }
    for (key, slice) in slices.values().filter_map(RelaySlice::read) {
        related.entry(key).or_default().slices.push(slice);
    }
    for (key, service) in services {
        if !service.relay_ports().is_empty() {
            related.entry(Key::new(key)).or_default();
        }
    }
    related
}

/// Returns a future that makes the writes of `step`, and then waits for them to take effect.
fn step_future<'a>(
    writer: &'a ObjectWriter,
    key: Key,
    state: &ServiceState<'_>,
    step: RelayStep<'_>,
) -> StepFuture<'a> {
    let service = state.service.cloned();
    let service_key = key.clone();
    let writes = match step {
        RelayStep::Repoint(changes) => writer.apply_all(ObjectPatch::repoint_calls(&changes)).boxed(),
        RelayStep::SetPorts(ports) => Box::pin(async move {
            let Some(service) = service else { return Ok(()) };
            writer.set_relay_ports(&service_key, &service, &ports).await
        }),
        RelayStep::SetSlices { apply, delete } => {
            Box::pin(async move { writer.set_slices(&service_key, service.as_ref(), &apply, &delete).await })
        }
    };
    Box::pin(async move {
        let result = writes.await;
        sleep(PROPAGATION_DELAY).await;
        (key, result)
    })
}

const SERVICES_METRIC: &str = "hookway_relay_services";
const OBSTACLES_METRIC: &str = "hookway_relay_obstacles";
const RELIST_INTERVAL: Duration = Duration::from_secs(600);
/// The longest time between two passes. A replica's Lease expires without any watch event.
const RESYNC_INTERVAL: Duration = Duration::from_secs(1);
/// The wait after a change, so that a burst of changes causes only one pass.
const DEBOUNCE_DELAY: Duration = Duration::from_millis(50);

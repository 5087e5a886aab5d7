//! Watching the cluster, and taking each Service through its plan.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::{BoxFuture, select_all};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use hookway_base::limits::LogThrottle;
use hookway_cluster::admission::{Labels, NAMESPACE_NAME};
use hookway_cluster::api::ApiError;
use hookway_cluster::relayed::MANAGED_BY;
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
use crate::objects::{Caller, PartialService, RelaySlice, ServiceCall};
use crate::plan::{RelayStep, ServiceState, plan};
use crate::replica;
use crate::work_queue::WorkQueue;
use crate::writer::{ObjectPatch, ObjectWriter, PROPAGATION_DELAY};

/// Which Services to relay.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RelayScope {
    Annotated,
    /// Every one that is called, unless it is annotated `false`.
    All,
    None,
}

pub(crate) struct Controller {
    namespace: String,
    choice: RelayScope,
    services: Reflector<PartialService>,
    callers: Vec<(Kind, Reflector<Caller>)>,
    slices: Reflector<EndpointSlice>,
    namespaces: Reflector<PartialObjectMeta<Namespace>>,
    relays: Reflector<Lease>,
    /// The obstacles that have been reported, and still stand.
    told: BTreeSet<(Key, String)>,
}

pub(crate) fn watch_own_slices(client: &Client) -> Reflector<EndpointSlice> {
    Reflector::start(client, WatchSpec::of::<EndpointSlice>().labelled(&format!("{}={}", MANAGED_BY.0, MANAGED_BY.1)))
}

/// A step that is under way.
type RunningStep<'a> = BoxFuture<'a, (Key, Result<(), ApiError>)>;

impl Controller {
    pub(crate) fn start(client: &Client, namespace: &str, choice: RelayScope) -> Self {
        let of = |kind| WatchSpec::of_kind(kind, RELIST_INTERVAL);
        Self {
            namespace: namespace.into(),
            choice,
            services: Reflector::start(client, of(Kind::Service)),
            callers: Kind::CALLERS.into_iter().map(|kind| (kind, Reflector::start(client, of(kind)))).collect(),
            slices: watch_own_slices(client),
            namespaces: Reflector::start(client, WatchSpec::of::<Namespace>()),
            relays: replica::watch_relays(client, namespace),
            told: BTreeSet::new(),
        }
    }

    /// Services go side by side, so that one whose writes hang holds up no other. With [`RelayScope::None`], this returns
    /// once nothing is left to undo.
    pub(crate) async fn run(mut self, writer: &ObjectWriter) {
        let (mut work, mut turns, complaints) =
            (FuturesUnordered::new(), WorkQueue::default(), LogThrottle::once_in(Duration::from_secs(30)));
        loop {
            match self.next_steps(writer).await {
                Ok(steps) if steps.is_empty() && work.is_empty() && self.choice == RelayScope::None => return,
                Ok(steps) => work.extend(turns.begin(steps)),
                Err(error) if complaints.allows(&error.to_string()) => {
                    warn!("the relay's controller is waiting: {error}")
                }
                Err(_) => {}
            }
            tokio::select! {
                Some((key, result)) = work.next() => {
                    turns.end(&key);
                    if let Some(error) = result.err().filter(|error| !error.is_conflict() && complaints.allows(&format!("{key} {error}"))) {
                        warn!("the Service {key}: {error}; retrying");
                    }
                }
                () = self.changed() => {}
            }
        }
    }

    /// Also completes now and then, since a Lease expires without an event.
    async fn changed(&mut self) {
        let mut changes = vec![
            self.services.changed().boxed(),
            self.slices.changed().boxed(),
            self.relays.changed().boxed(),
            sleep(PROPAGATION_DELAY).boxed(),
        ];
        changes.extend(self.callers.iter_mut().map(|(_, callers)| callers.changed().boxed()));
        select_all(changes).await;
        sleep(BATCH).await;
    }

    async fn next_steps<'a>(&mut self, writer: &'a ObjectWriter) -> Result<Vec<(Key, RunningStep<'a>)>, ApiError> {
        let (services, namespaces) = (self.services.objects().await?, self.namespaces.objects().await?);
        let relays = replica::proven(&*self.relays.objects().await?);
        let mut callers = Vec::new();
        for (kind, mirror) in &mut self.callers {
            callers.push((*kind, mirror.objects().await?));
        }
        let mut involved = BTreeMap::<Key, (Vec<ServiceCall<'_>>, Vec<RelaySlice>)>::new();
        for reference in callers.iter().flat_map(|(kind, all)| all.values().flat_map(|caller| caller.references(*kind)))
        {
            involved.entry(reference.service.clone()).or_default().0.push(reference);
        }
        for (key, slice) in self.slices.objects().await?.values().filter_map(RelaySlice::of) {
            involved.entry(key).or_default().1.push(slice);
        }
        for (key, _) in services.iter().filter(|(_, service)| !service.added_ports().is_empty()) {
            involved.entry(Key::global(key)).or_default();
        }

        let is_wanted = |key: &Key| match (self.choice, services.get(key.as_str())) {
            _ if key.as_str() == "default/kubernetes" => false,
            (RelayScope::None, _) => false,
            (choice, None) => choice == RelayScope::All,
            // With no selector it may lead to the control plane's own side, as EKS's metrics API does.
            (choice, Some(service)) => {
                service.asks_for_relay().unwrap_or(choice == RelayScope::All && !service.spec.selector.is_empty())
            }
        };
        let labels_of = |name: &str| {
            namespaces
                .get(name)
                .map_or_else(|| Labels::from([(NAMESPACE_NAME.into(), name.into())]), |found| found.labels().clone())
        };
        let relayed_namespaces =
            Vec::from_iter(BTreeSet::from_iter(involved.keys().filter(|key| is_wanted(key)).map(Key::namespace)));
        let own = DeadlockContext { namespace: &self.namespace, labels_of: &labels_of, relayed_namespaces };
        let (mut steps, mut standing) = (Vec::new(), BTreeSet::new());
        for (key, (references, slices)) in &involved {
            let (service, is_wanted) = (services.get(key.as_str()), is_wanted(key));
            let references = references
                .iter()
                .map(|one| (one.clone(), is_wanted.then(|| deadlock::objection(one, &own)).flatten()))
                .collect();
            let case = ServiceState {
                service,
                is_wanted,
                references,
                slices,
                relays: relays.as_deref().map_err(String::as_str),
            };
            let (step, obstacles) = plan(&case);
            for obstacle in obstacles {
                if let Some(service) = service.filter(|_| {
                    standing.insert((key.clone(), obstacle.clone()))
                        && !self.told.contains(&(key.clone(), obstacle.clone()))
                }) {
                    writer.tell(Kind::Service, &service.metadata, EventType::Warning, "NotRelayed", &obstacle);
                }
            }
            steps.extend(step.map(|step| (key.clone(), take(writer, key.clone(), &case, step))));
        }
        gauge!(SERVICES).set(involved.values().filter(|(_, slices)| !slices.is_empty()).count() as f64);
        gauge!(OBSTACLES).set(standing.len() as f64);
        self.told = standing;
        Ok(steps)
    }
}

/// Otherwise a relay that once led would report its last counts for good, beside its successor's.
impl Drop for Controller {
    fn drop(&mut self) {
        gauge!(SERVICES).set(0);
        gauge!(OBSTACLES).set(0);
    }
}

fn take<'a>(writer: &'a ObjectWriter, key: Key, case: &ServiceState<'_>, step: RelayStep) -> RunningStep<'a> {
    let service = case.service.cloned();
    let mut by_caller = BTreeMap::<_, Vec<_>>::new();
    if let RelayStep::Point(changes) = &step {
        for (index, port, original) in changes {
            let (reference, _) = &case.references[*index];
            by_caller
                .entry((reference.kind, &reference.caller.metadata.name))
                .or_default()
                .push((reference, *port, *original));
        }
    }
    let changes = Vec::from_iter(by_caller.values().filter_map(|changes| ObjectPatch::pointing(changes)));
    Box::pin(async move {
        let result = match (&step, &service) {
            (RelayStep::Point(_), _) => {
                futures_util::stream::iter(changes)
                    .map(|change| writer.change(change))
                    .buffer_unordered(8)
                    .fold(Ok(()), async |all, one| all.and(one))
                    .await
            }
            (RelayStep::SetPorts(ports), Some(service)) => writer.set_ports(&key, service, ports).await,
            (RelayStep::SetPorts(_), None) => Ok(()),
            (RelayStep::Slices { put, delete }, _) => writer.set_slices(&key, service.as_ref(), put, delete).await,
        };
        sleep(PROPAGATION_DELAY).await;
        (key, result)
    })
}

const SERVICES: &str = "hookway_relay_services";
const OBSTACLES: &str = "hookway_relay_obstacles";
const RELIST_INTERVAL: Duration = Duration::from_secs(600);
const BATCH: Duration = Duration::from_millis(50);

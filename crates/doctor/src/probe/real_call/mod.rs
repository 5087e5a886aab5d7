//! Having each API server call every webhook, by a dry run or a read. These calls give the verdict.
//!
//! `dry_run` chooses the write for each admission webhook, and `admission` works out from the replies and the `metrics`
//! how each webhook fared. `reads` tests conversion webhooks and aggregated APIs.

mod admission;
mod dry_run;
mod metrics;
mod reads;

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use futures_util::future::{BoxFuture, FutureExt, Shared, join_all};
use futures_util::stream::{FuturesUnordered, StreamExt};
use hookway_cluster::admission::Admission;
use hookway_cluster::api::Connection;
use hookway_cluster::callers::CallKind;
use kube::Client;
use tokio::time::{Instant, timeout_at};

use self::admission::{AdmissionEvidence, WriteReply};
use self::dry_run::DryRun;
use self::metrics::{Callee, Metrics};
use super::api_client::{ApiReply, ApiRequest, NoReply};
use super::result::{CallOutcome, History, RealCall, UnreachedApiServer};
use super::servers::{self, Server};
use super::{Deadlines, MAX_CONCURRENT_PROBES};
use crate::dial_plan::DialPlan;
use crate::finding::Code;
use crate::inventory::Inventory;
use crate::problem::Problem;
use crate::symptom::problem_from_message;
use crate::webhook::Webhook;

/// What the API servers' own calls showed.
#[derive(Default)]
pub(super) struct RealCalls {
    /// For each webhook in the inventory's order, the call of each API server that was asked.
    pub(super) by_webhook: Vec<Vec<RealCall>>,
    pub(super) unreached: Vec<UnreachedApiServer>,
}

/// Tests every webhook through every API server that can be reached. `plans` are in the inventory's order.
pub(super) async fn run(
    connection: &Connection,
    inventory: &Inventory,
    plans: &[DialPlan],
    deadlines: Deadlines,
) -> RealCalls {
    if plans.iter().all(|plan| plan.problem.is_some()) {
        return RealCalls::default();
    }
    let dry_runs = dry_run::choose_all(&connection.client, inventory, deadlines.preparation).shared();
    let tester = Tester { inventory, plans, deadlines, dry_runs };
    let (servers, mut unreached) = servers::find(connection, inventory);
    let results = join_all(servers.iter().map(|server| tester.test(server))).await;

    let mut tested = Vec::new();
    for (server, result) in servers.iter().zip(results) {
        match (result, server.address) {
            (Ok(test), address) => tested.push((address, test.calls)),
            (Err(reason), Some(address)) => unreached.push(UnreachedApiServer { address, reason }),
            (Err(_), None) => {}
        }
    }
    // The kubeconfig's own server stands in only for API servers that cannot be reached at their own addresses.
    if unreached.is_empty() && tested.iter().any(|(address, _)| address.is_some()) {
        tested.retain(|(address, _)| address.is_some());
    }
    RealCalls { by_webhook: by_webhook(tested.into_iter().map(|(_, calls)| calls), plans.len()), unreached }
}

struct Tester<'a, F: Future> {
    inventory: &'a Inventory,
    plans: &'a [DialPlan],
    deadlines: Deadlines,
    /// The dry run for each webhook, or why it has none. They are chosen while the first metrics are being read.
    dry_runs: Shared<F>,
}

struct ServerTest<'a> {
    calls: Vec<RealCall>,
    /// The writes that still wait for a webhook. They stay open until every API server's metrics have been read,
    /// because some versions count a call as failed when its client gives up.
    _unanswered: PendingWrites<'a>,
}

type PendingWrites<'a> = FuturesUnordered<BoxFuture<'a, (ApiRequest, Result<ApiReply, NoReply>)>>;

impl<F: Future<Output = Vec<Result<DryRun, String>>>> Tester<'_, F> {
    /// Tests every webhook through `server`. The error says why that cannot be reached.
    async fn test<'s>(&self, server: &'s Server) -> Result<ServerTest<'s>, String> {
        let client = &server.client;
        let Deadlines { preparation, calls, end } = self.deadlines;
        let control = ApiRequest::get(BUILT_IN_DISCOVERY_PATH.into());
        let (control, before, dry_runs) = tokio::join!(
            control.send_by(client, preparation),
            read_metrics(client, preparation),
            self.dry_runs.clone()
        );
        let may_discover = match control {
            Ok(reply) if reply.status == 401 && server.address.is_some() => {
                return Err("it does not accept the kubeconfig's credentials".into());
            }
            Ok(reply) => reply.is_success(),
            Err(error) if server.address.is_some() => return Err(error.describe()),
            Err(_) => false,
        };

        let started = Instant::now();
        let mut pending = self.start_writes(client, &dry_runs);
        let mut replies = HashMap::<_, Vec<_>>::new();
        let writes = timeout_at(calls, async {
            while let Some((request, reply)) = pending.next().await {
                replies.entry(request).or_default().push(WriteReply::from(reply));
            }
        });
        let reads = self.inventory.webhooks.iter().map(async |webhook| match &webhook.call.kind {
            CallKind::Admission(_) => None,
            CallKind::Conversion { resource, .. } => Some(reads::convert(client, resource, calls).await),
            CallKind::Aggregation { .. } => Some(reads::discover(client, webhook, may_discover, calls).await),
        });
        let (_, reads) = tokio::join!(writes, join_all(reads));
        let waited = started.elapsed();
        for (request, copies) in self.writes(&dry_runs) {
            replies.entry(request.clone()).or_default().resize_with(copies, || WriteReply::Pending(waited));
        }

        let change = match &before {
            Some(before) => read_metrics(client, end).await.and_then(|after| after.since(before)),
            None => None,
        };
        let evidence = AdmissionEvidence {
            inventory: self.inventory,
            dry_runs: &dry_runs,
            replies: &replies,
            change: change.as_ref(),
            is_one_process: server.address.is_some() || self.inventory.api_server_hosts().len() <= 1,
        };
        let calls = self.inventory.webhooks.iter().zip(reads).enumerate().map(|(index, (webhook, read))| RealCall {
            api_server: server.address,
            outcome: match read {
                Some(outcome) => reads::with_metrics(outcome, webhook, change.as_ref()),
                None => evidence.outcome(index),
            },
            history: before.as_ref().and_then(|before| self.history(webhook, before)).unwrap_or_default(),
        });
        Ok(ServerTest { calls: calls.collect(), _unanswered: pending })
    }

    /// The calls to `webhook` that `metrics` show, unless they cannot be told from those to a namesake.
    fn history(&self, webhook: &Webhook, metrics: &Metrics) -> Option<History> {
        let callee = Callee::of(webhook)?;
        let sharing = self.inventory.webhooks.iter().filter_map(Callee::of).filter(|other| *other == callee);
        let fails_closed = webhook.admission().is_none_or(Admission::fails_closed);
        (sharing.count() == 1).then(|| metrics.history(&callee, fails_closed, webhook.timeout()))
    }

    fn start_writes<'s>(&self, client: &'s Client, dry_runs: &[Result<DryRun, String>]) -> PendingWrites<'s> {
        let requests = self.writes(dry_runs).into_iter().flat_map(|(request, copies)| vec![request.clone(); copies]);
        let send = |request: ApiRequest| {
            let exchange = async move {
                let reply = request.send(client).await;
                (request, reply)
            };
            exchange.boxed()
        };
        requests.map(send).collect()
    }

    /// Each distinct write, with the number of times that it is sent at once.
    ///
    /// The API server reuses an idle connection, so only calls that overlap can reach a second pod.
    fn writes<'d>(&self, dry_runs: &'d [Result<DryRun, String>]) -> Vec<(&'d ApiRequest, usize)> {
        let needed = dry_runs.iter().zip(self.plans).filter(|(_, plan)| plan.problem.is_none());
        let needed = needed.filter_map(|(dry_run, plan)| Some((&dry_run.as_ref().ok()?.request, plan)));
        let mut writes: Vec<_> = needed.map(|(request, plan)| (request, plan.endpoints().len() > 1)).collect();
        writes.sort_by_key(|(_, has_replicas)| !has_replicas);
        let mut seen = HashSet::new();
        writes.retain(|(request, _)| seen.insert(*request));
        writes.truncate(MAX_CONCURRENT_PROBES);
        let with_replicas = writes.iter().filter(|(_, has_replicas)| *has_replicas).count();
        let overlap = (OVERLAPPING_WRITES / with_replicas.max(1)).clamp(2, MAX_OVERLAP);
        writes.into_iter().map(|(request, has_replicas)| (request, if has_replicas { overlap } else { 1 })).collect()
    }
}

/// Reads the API server's metrics. It returns `None` if the user may not, or if they do not come in time.
async fn read_metrics(client: &Client, deadline: Instant) -> Option<Metrics> {
    let request = ApiRequest { accept: "text/plain", ..ApiRequest::get("/metrics".into()) };
    let reply = request.send_by(client, deadline).await.ok().filter(ApiReply::is_success)?;
    Some(Metrics::parse(&String::from_utf8_lossy(&reply.body)))
}

/// Turns the calls of each API server into the calls of each webhook.
fn by_webhook(tested: impl Iterator<Item = Vec<RealCall>>, webhooks: usize) -> Vec<Vec<RealCall>> {
    let mut calls: Vec<Vec<RealCall>> = (0..webhooks).map(|_| Vec::new()).collect();
    for of_server in tested {
        for (of_webhook, call) in calls.iter_mut().zip(of_server) {
            of_webhook.push(call);
        }
    }
    calls
}

/// The outcome of a call about which the API server gave `message`.
///
/// `is_made_up` says whether the call was about a made-up object. A webhook that chokes on one may take real ones.
fn failed_with(message: &str, default_code: Code, is_made_up: bool) -> CallOutcome {
    let evidence = format!("the API server says: {message:.600}");
    // These are client-go's words for a status 500 and a status 400 from the webhook.
    if is_made_up && (message.contains("an error on the server (") || message.contains("server rejected our request")) {
        return CallOutcome::Failed(Problem::new(Code::BadReply, evidence).into_warning());
    }
    let problem = problem_from_message(message, default_code, evidence);
    // An EOF comes from a handler that panics, or from a pod that serves no TLS.
    if is_made_up && message.ends_with(": EOF") {
        CallOutcome::FailedUnclearly(problem)
    } else {
        CallOutcome::Failed(problem)
    }
}

/// The outcome of a call that took `took` by the doctor's own clock.
fn worked(detail: String, took: Option<Duration>) -> CallOutcome {
    CallOutcome::Worked { detail, took, is_timed_by_api_server: false }
}

/// A path that the API server serves itself, and that whoever may read an aggregated API's discovery may read too.
const BUILT_IN_DISCOVERY_PATH: &str = "/apis/coordination.k8s.io/v1";
/// How many times the write for a webhook with several pods is sent at once, at most.
const MAX_OVERLAP: usize = 10;
/// How many such writes all webhooks share. While one hangs, it holds one of the API server's places for requests.
const OVERLAPPING_WRITES: usize = 60;

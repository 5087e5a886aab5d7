//! Testing each webhook over the network.
//!
//! The verdict comes from `real_call`, which has each of the `servers` call the webhook. The doctor's own tests explain
//! it. `origin` decides whether the doctor can dial as the API server does. If it can, `connect` opens each connection
//! and `tls` tests it. `review` sends each pod a dry-run review, either on such a connection or through `pod_proxy`. Both
//! `review` and `real_call` use a write that `sample` makes up. `pace` decides whether a lack of answers means anything.

pub(crate) mod servers;

mod api_client;
mod connect;
mod origin;
mod pace;
mod pod_proxy;
mod real_call;
mod result;
mod review;
mod sample;
mod tls;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use hookway_cluster::api::Connection;
use tokio::time::{Instant, timeout_at};

use self::connect::Dialer;
pub(crate) use self::origin::ProbeOrigin;
pub(crate) use self::pace::TOO_BUSY;
use self::pod_proxy::PodProxy;
use self::real_call::RealCalls;
pub(crate) use self::result::{
    CallOutcome, CallResult, History, PodReview, ProbeError, ProbeResult, RealCall, ReviewOutcome, UnreachedApiServer,
};
use self::review::Exchange;
use crate::dial_plan::{Dial, DialPlan};
use crate::inventory::Inventory;
use crate::webhook::Webhook;

/// Counters that another task can read to show how far the probes have got.
#[derive(Default)]
pub struct ProbeProgress {
    /// How many probes have ended.
    pub done: AtomicUsize,
    /// How many probes there are. It is 0 while the cluster is still being read.
    pub total: AtomicUsize,
}

pub(crate) struct Prober<'a> {
    pub(crate) origin: &'a ProbeOrigin,
    pub(crate) inventory: &'a Inventory,
    /// The connection for tests through the API server. It is `None` if the objects come from files.
    pub(crate) connection: Option<&'a Connection>,
    /// Whether webhooks are sent a dry-run review even if the objects come from files.
    pub(crate) sends_reviews: bool,
    pub(crate) progress: &'a ProbeProgress,
    /// When the doctor began to read the cluster. The time that this took is taken from the tests.
    pub(crate) started: Instant,
}

pub(crate) struct ProbeResults {
    /// The result of each dial that was made from this host.
    pub(crate) dials: BTreeMap<Dial, ProbeResult>,
    /// The result of calling each webhook, in the inventory's order.
    pub(crate) calls: Vec<CallResult>,
    pub(crate) unreached_api_servers: Vec<UnreachedApiServer>,
    /// Whether the doctor or the API server was so busy that a lack of answers shows nothing.
    pub(crate) was_busy: bool,
}

/// When each phase of the tests ends, so that the doctor answers in ten seconds however many webhooks hang.
#[derive(Clone, Copy)]
struct Deadlines {
    /// For reaching the API servers, and for the reads that the calls depend on.
    preparation: Instant,
    calls: Instant,
    /// For reading the metrics again after the calls.
    end: Instant,
}

impl Deadlines {
    fn after(started: Instant) -> Self {
        let now = Instant::now();
        let calls = (started + TIME_UNTIL_CALLS_END).clamp(now + MIN_CALL_TIME, now + MAX_CALL_TIME);
        let end = (started + TIME_UNTIL_END).max(calls + MIN_METRICS_TIME);
        Self { preparation: now + PREPARATION_TIME, calls, end }
    }
}

impl Prober<'_> {
    /// Makes all dials and calls concurrently. `plans` has one plan for each webhook, in the inventory's order.
    pub(crate) async fn run(&self, plans: &[DialPlan]) -> ProbeResults {
        let deadlines = Deadlines::after(self.started);
        let dials: BTreeSet<_> =
            plans.iter().filter(|plan| self.origin.can_dial(plan)).flat_map(DialPlan::all_dials).collect();
        self.progress.total.store(dials.len() + plans.len() + 1, Ordering::Relaxed);

        let dialer = Dialer { user: self.origin.user, proxy_env: self.origin.dial_settings.proxy_env.as_ref() };
        let probe = async |dial| {
            let result = self.counted(timeout_at(deadlines.end, tls::probe(&dialer, dial))).await;
            let too_late = |_| ProbeError::Untestable("the doctor ran out of time".into()).into();
            (Dial::clone(dial), result.unwrap_or_else(too_late))
        };
        let tests = async {
            tokio::join!(
                stream::iter(dials).map(probe).buffer_unordered(MAX_CONCURRENT_PROBES).collect(),
                self.review_all(plans, &dialer, deadlines),
                self.counted(self.real_calls(plans, deadlines)),
            )
        };
        let client = self.connection.map(|connection| &connection.client);
        let ((mut dials, reviews, mut real_calls), was_busy) = pace::watch(client, tests).await;

        real_calls.by_webhook.resize_with(plans.len(), Vec::new);
        let is_one_stalled = !servers::stalled_hosts(self.inventory).is_empty();
        let calls = real_calls.by_webhook.into_iter().zip(reviews).map(|(calls, reviews)| {
            // Where no API server can be reached by itself, as in a managed cluster, the load balancer stands for all,
            // unless their Leases show that they differ.
            let counts_each = is_one_stalled || calls.iter().any(|call| call.api_server.is_some());
            let unasked = real_calls.unreached.iter().filter(|_| counts_each).map(|server| server.address);
            CallResult { real_calls: calls, unasked: unasked.collect(), reviews }
        });
        let mut calls: Vec<_> = calls.collect();
        if was_busy {
            calls
                .iter_mut()
                .zip(plans)
                .for_each(|(call, plan)| pace::discount_silence(call, plan.all_dials(), &mut dials));
        }
        ProbeResults { dials, calls, unreached_api_servers: real_calls.unreached, was_busy }
    }

    async fn real_calls(&self, plans: &[DialPlan], deadlines: Deadlines) -> RealCalls {
        match self.connection {
            Some(_) if self.origin.tries_other_settings => {
                let reason = "the running API server need not have the given settings, so it was not asked to call it";
                let untested = |_| {
                    let outcome = CallOutcome::Untested(reason.into());
                    vec![RealCall { api_server: None, outcome, history: History::default() }]
                };
                RealCalls { by_webhook: plans.iter().map(untested).collect(), unreached: Vec::new() }
            }
            Some(connection) => real_call::run(connection, self.inventory, plans, deadlines).await,
            None => RealCalls::default(),
        }
    }

    async fn review_all(&self, plans: &[DialPlan], dialer: &Dialer<'_>, deadlines: Deadlines) -> Vec<Vec<PodReview>> {
        let webhooks = || self.inventory.webhooks.iter().zip(plans);
        let remote = webhooks().filter(|(_, plan)| !self.origin.can_dial(plan));
        let proxy = match self.connection {
            Some(connection) => Some(PodProxy::find_pods(&connection.client, remote, deadlines.preparation).await),
            None => None,
        };
        let review =
            |(webhook, plan)| self.counted(self.review(webhook, plan, dialer, proxy.as_ref(), deadlines.calls));
        stream::iter(webhooks()).map(review).buffered(MAX_CONCURRENT_PROBES).collect().await
    }

    /// Sends a review to each of the webhook's pods.
    async fn review(
        &self,
        webhook: &Webhook,
        plan: &DialPlan,
        dialer: &Dialer<'_>,
        proxy: Option<&PodProxy<'_>>,
        deadline: Instant,
    ) -> Vec<PodReview> {
        let can_dial = self.origin.can_dial(plan);
        if can_dial && proxy.is_none() && !self.sends_reviews {
            return Vec::new();
        }
        let exchange = Exchange::for_webhook(webhook, self.inventory);
        let reviews = plan.endpoints().iter().map(async |endpoint| {
            // A host may reach a ClusterIP and yet no pod, so the ClusterIP is used where it leads to only one.
            let dial =
                if plan.behind_cluster_ip.len() == 1 { plan.dials.first().unwrap_or(endpoint) } else { endpoint };
            let outcome = match (&exchange, proxy) {
                (Ok(exchange), _) if can_dial => exchange.send(webhook, dial, dialer, deadline).await,
                (Err(reason), _) if can_dial => ReviewOutcome::NotSent(reason.clone()),
                (_, Some(proxy)) => proxy.send(webhook, &exchange, endpoint, deadline).await,
                (_, None) => ReviewOutcome::NotSent("there is no API server to test it through".into()),
            };
            PodReview { endpoint: endpoint.clone(), outcome }
        });
        join_all(reviews).await
    }

    async fn counted<T>(&self, probe: impl Future<Output = T>) -> T {
        let result = probe.await;
        self.progress.done.fetch_add(1, Ordering::Relaxed);
        result
    }
}

const MAX_CONCURRENT_PROBES: usize = 400;
const PREPARATION_TIME: Duration = Duration::from_secs(3);
const TIME_UNTIL_CALLS_END: Duration = Duration::from_millis(7500);
/// Long enough for a call with the common timeout of 5 s to fail, even if the cluster was slow to read.
const MIN_CALL_TIME: Duration = Duration::from_millis(5500);
const MAX_CALL_TIME: Duration = Duration::from_secs(7);
const TIME_UNTIL_END: Duration = Duration::from_millis(8800);
const MIN_METRICS_TIME: Duration = Duration::from_millis(500);

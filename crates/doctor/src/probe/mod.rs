//! Testing each webhook over the network.
//!
//! `origin` decides whether the doctor can dial as the API server does. If it can, `connect` opens each connection,
//! `tls` tests it, and with `--probe`, `review` sends a dry-run review. If it cannot, `remote` has the API server call
//! the webhook. Both `review` and `remote` use an object that `sample` makes up.

mod connect;
mod origin;
mod remote;
mod result;
mod review;
mod sample;
mod tls;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::{StreamExt, stream};
use kube::Client;

use self::connect::Dialer;
pub(crate) use self::origin::ProbeOrigin;
pub(crate) use self::result::{CallResult, ProbeError, ProbeResult};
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
    /// The client for tests through the API server. It is `None` if the objects come from files.
    pub(crate) client: Option<&'a Client>,
    /// Whether each webhook that is dialled from here is also sent a dry-run review.
    pub(crate) sends_reviews: bool,
    pub(crate) progress: &'a ProbeProgress,
}

pub(crate) struct ProbeResults {
    /// The result of each dial that was made from this host.
    pub(crate) dials: BTreeMap<Dial, ProbeResult>,
    /// The result of calling each webhook, in the inventory's order. It is `None` for one that was not called.
    pub(crate) calls: Vec<Option<CallResult>>,
}

impl Prober<'_> {
    /// Makes all dials and calls concurrently. `plans` has one plan for each webhook, in the inventory's order.
    pub(crate) async fn run(&self, plans: &[DialPlan]) -> ProbeResults {
        let dials: BTreeSet<_> =
            plans.iter().filter(|plan| self.origin.can_dial(plan)).flat_map(DialPlan::all_dials).collect();
        self.progress.total.store(dials.len() + plans.len(), Ordering::Relaxed);

        let dialer = Dialer { user: self.origin.user, proxy_env: self.origin.dial_settings.proxy_env.as_ref() };
        let dials = stream::iter(dials)
            .map(async |dial| (dial.clone(), self.counted(tls::probe(&dialer, dial)).await))
            .buffer_unordered(MAX_CONCURRENT_PROBES);
        let calls = stream::iter(self.inventory.webhooks.iter().zip(plans))
            .map(|(webhook, plan)| self.counted(self.call(webhook, plan, &dialer)))
            .buffered(MAX_CONCURRENT_PROBES);
        let (dials, calls) = tokio::join!(dials.collect(), calls.collect());
        ProbeResults { dials, calls }
    }

    async fn call(&self, webhook: &Webhook, plan: &DialPlan, dialer: &Dialer<'_>) -> Option<CallResult> {
        let first_dial = plan.dials.first()?;
        if !self.origin.can_dial(plan) {
            return Some(match self.client {
                Some(client) => remote::call_through_api_server(client, webhook, self.inventory).await,
                None => CallResult::Inconclusive("there is no API server to test it through".into()),
            });
        }
        if self.sends_reviews { review::send(webhook, first_dial, dialer, self.inventory).await } else { None }
    }

    async fn counted<T>(&self, probe: impl Future<Output = T>) -> T {
        let result = probe.await;
        self.progress.done.fetch_add(1, Ordering::Relaxed);
        result
    }
}

const MAX_CONCURRENT_PROBES: usize = 400;

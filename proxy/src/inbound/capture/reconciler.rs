//! Keeps the nftables table and the routes in step with the cluster and the host, and removes them at shutdown.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use hookway_base::net::handover;
use hookway_base::{Check, Health, Shutdown, host, supervisor};
use hookway_cluster::{Cluster, Kind};
use metrics::{counter, gauge};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;
use tracing::{debug, warn};

use super::error::CaptureError;
use super::monitor::{KernelMonitors, TableChanges};
use super::options::{CaptureOptions, CaptureUsers};
use super::plan::{CaptureHost, CapturePlan, SetDiff};
use super::self_test::{SelfTest, SelfTestPlan};
use super::table::{self, TableSpec};
use super::{conntrack, ownership, routes, users};

/// The controller of capture's rules. It installs the whole table once, and then adds and removes single elements.
/// After any failure or outside change, it installs the whole table again.
pub(super) struct CaptureReconciler {
    options: CaptureOptions,
    cluster: Cluster,
    monitors: KernelMonitors,
    /// The capture port of the stopping process whose table may be replaced. It is `None` after the first install.
    predecessor_port: Option<u16>,
    plan: CapturePlan,
    /// The captured addresses that have no route except Hookway's own.
    unrouted: BTreeSet<IpAddr>,
    /// The users whose connections are captured. `None` means every user.
    uids: Option<BTreeSet<u32>>,
    state: TableState,
    /// Whether the host's addresses or routes have changed since they were last scanned.
    has_network_changed: bool,
    /// The earliest time for the next scan. Scans are spaced out, because their cost grows with the destinations.
    next_network_scan: Instant,
    /// Tells the self-test what to test. It holds `None` until the first install.
    self_test_plan: watch::Sender<Option<SelfTestPlan>>,
    /// The destinations that have just been added, and whose conntrack entries have not been cleared yet.
    newly_captured: watch::Sender<BTreeSet<SocketAddr>>,
}

/// How the table in the kernel relates to the plan.
#[derive(Clone, Copy, PartialEq)]
enum TableState {
    /// This process has installed no table yet. If there is one, an earlier process left it.
    NotInstalled,
    /// The table matches the plan, so it can be updated element by element.
    Current,
    /// The table may differ from the plan, and must be replaced.
    Outdated,
}

impl CaptureReconciler {
    pub(super) fn new(
        options: CaptureOptions,
        has_ipv6: bool,
        cluster: Cluster,
        monitors: KernelMonitors,
        predecessor_port: Option<u16>,
    ) -> Self {
        let host = CaptureHost { api_server: options.api_server, has_ipv6, ..CaptureHost::default() };
        Self {
            plan: CapturePlan::new(options.scope, host),
            uids: options.users.initial_uids(),
            options,
            cluster,
            monitors,
            predecessor_port,
            unrouted: BTreeSet::new(),
            state: TableState::NotInstalled,
            has_network_changed: true,
            next_network_scan: Instant::now(),
            self_test_plan: watch::Sender::default(),
            newly_captured: watch::Sender::default(),
        }
    }

    /// Returns a channel that tells what the installed rules capture.
    pub(super) fn self_test_plans(&self) -> watch::Receiver<Option<SelfTestPlan>> {
        self.self_test_plan.subscribe()
    }

    /// Starts reconciling in the background, together with the self-test and the clearing of conntrack entries.
    ///
    /// The returned token is cancelled during the drain, once the rules are withdrawn and the listeners may stop.
    pub(super) fn start(mut self, self_test: Arc<SelfTest>, health: &Health, shutdown: &Shutdown) -> CancellationToken {
        let rules_check = health.check("capture", "the cluster to be read");
        let self_test_check = health.check("capture test", "a test connection to be captured");
        supervisor::spawn("the clearing of conntrack", conntrack::clear_unanswered_dials(self.newly_captured.clone()));
        supervisor::spawn("the test of capture", {
            let plans = self.self_test_plan.subscribe();
            let shutdown = shutdown.clone();
            async move {
                tokio::select! {
                    () = self_test.run(plans, self_test_check) => {}
                    () = shutdown.stopping() => {}
                }
            }
        });

        let withdrawn = CancellationToken::new();
        shutdown.spawn_with_cleanup({
            let withdrawn = withdrawn.clone();
            let shutdown = shutdown.clone();
            async move {
                tokio::select! {
                    () = self.run(&rules_check) => {}
                    () = shutdown.draining() => {}
                }
                if let Err(error) = self.withdraw().await {
                    warn!("cannot withdraw the capture rules: {error}");
                }
                withdrawn.cancel();
                // The table itself stays for now, because open connections need its NAT until they end.
                shutdown.aborted().await;
                handover::stop_offering();
                if !self.options.outlive_restart && !ownership::is_handed_over(self.options.port) {
                    ownership::remove_unless_in_use(Some(self.options.port)).await;
                }
            }
        });
        withdrawn
    }

    /// Reconciles after each change to the cluster, the table or the host's network, and at each resync. It never
    /// returns.
    async fn run(&mut self, check: &Check) {
        // Until the cluster has been read, the rules that an earlier process left are the best that there are.
        self.cluster.wait_for_sync(&Kind::ALL).await;
        let mut cluster_changes = self.cluster.changes();
        let mut next_resync = Instant::now();
        loop {
            if Instant::now() >= next_resync {
                next_resync = Instant::now() + RESYNC_INTERVAL;
                self.add_api_server_users().await;
            }
            let started = Instant::now();
            if ownership::is_handed_over(self.options.port) {
                // The table now belongs to the successor. If that fails to start, ours must be installed again.
                self.state = TableState::Outdated;
            } else {
                let result = self.reconcile().await;
                check.report(&result);
                if result.is_ok() {
                    // In a busy cluster, this pause gathers changes into fewer transactions.
                    sleep(started.elapsed().min(MAX_BATCHING_DELAY)).await;
                } else {
                    self.mark_outdated();
                }
            }
            // After a failure only the resync wakes the loop, so that a lasting error is not retried on every change.
            let is_current = self.state == TableState::Current;
            tokio::select! {
                () = sleep_until(next_resync) => {}
                _ = cluster_changes.changed(), if is_current => {}
                () = self.monitors.table.changed(), if is_current => {}
                () = self.monitors.network.changed(), if is_current => {}
                () = sleep_until(self.next_network_scan), if is_current && self.has_network_changed => {}
            }
        }
    }

    /// Adds the users that run an API server to those that are captured. A user is never removed, so that a restarted
    /// API server is captured from its first dial.
    async fn add_api_server_users(&mut self) {
        if self.options.users != CaptureUsers::RootAndApiServer {
            return;
        }
        let found = spawn_blocking(|| users::api_server_uids(Path::new("/proc"))).await.unwrap_or_default();
        for uid in found {
            let uids = self.uids.get_or_insert_default();
            if uids.len() < MAX_UIDS && uids.insert(uid) {
                self.mark_outdated();
            }
        }
    }

    /// Brings the table and the routes up to date, by a small update if possible and otherwise by a full install.
    async fn reconcile(&mut self) -> Result<(), CaptureError> {
        self.detect_drift(0).await;
        self.has_network_changed |= self.monitors.network.take_changes(&self.unrouted);
        if self.state == TableState::Current && self.has_network_changed && Instant::now() >= self.next_network_scan {
            self.scan_network().await?;
        }
        if self.state == TableState::Current {
            // An update fails if something else has just removed the table. The install below then restores it.
            if let Err(error) = self.apply_cluster_changes().await {
                debug!("cannot change the capture rules, so they are installed afresh: {error}");
                self.state = TableState::Outdated;
            }
        }
        for _ in 0..MAX_INSTALLS_IN_A_ROW {
            if self.state != TableState::Current {
                self.install().await?;
            }
        }
        gauge!("hookway_capture_targets").set(self.plan.destinations().len() as f64);
        Ok(())
    }

    /// Marks the table as outdated if something else has changed it. `own_transactions` is the number of transactions
    /// that this process has made since the monitor was last read.
    async fn detect_drift(&mut self, own_transactions: usize) {
        let changes = self.monitors.table.take_changes();
        if self.state != TableState::Current {
            return;
        }
        let has_drifted = match changes {
            TableChanges::Transactions(count) => count > own_transactions,
            TableChanges::Unknown => !table::list().await.is_some_and(|listing| self.spec().is_intact_in(&listing)),
        };
        // Adding zero registers the series, so that its first increase is seen.
        counter!("hookway_capture_repairs_total").increment(has_drifted.into());
        if has_drifted {
            warn!("something removed or changed the nftables table inet hookway; restoring it");
            self.state = TableState::Outdated;
        }
    }

    /// Makes a new plan, and replaces the table and the routes with it.
    async fn install(&mut self) -> Result<(), CaptureError> {
        ownership::check(self.options.port, self.predecessor_port).await?;
        self.plan = CapturePlan::new(self.options.scope, self.read_host()?);
        self.plan.update(self.cluster.snapshot());
        self.has_network_changed = false;
        self.unrouted = self.find_unrouted().await?;

        // Earlier changes to the table no longer matter, since it is about to be replaced.
        self.monitors.table.take_changes();
        self.spec().install(&self.options).await?;
        debug!(targets = self.plan.destinations().len(), "installed the capture rules");
        self.state = TableState::Current;
        self.predecessor_port = None;
        self.reconcile_routes(None).await?;
        self.publish(self.plan.destinations());
        self.detect_drift(1).await;
        Ok(())
    }

    /// Adds and removes the destinations that have changed in the cluster, together with their routes.
    async fn apply_cluster_changes(&mut self) -> Result<(), CaptureError> {
        let destinations = self.plan.update(self.cluster.snapshot());
        let mut unrouted = SetDiff::empty();
        for ip in destinations.removed.iter().map(SocketAddr::ip) {
            if !self.plan.has_destination_at(ip) && self.unrouted.remove(&ip) {
                unrouted.removed.push(ip);
            }
        }
        for ip in destinations.added.iter().map(SocketAddr::ip) {
            if routes::is_unrouted(ip, self.options.mark) && self.unrouted.insert(ip) {
                unrouted.added.push(ip);
            }
        }
        if !destinations.is_empty() {
            table::update(&destinations, &unrouted).await?;
            if !unrouted.is_empty() {
                self.reconcile_routes(Some(&unrouted)).await?;
            }
            self.detect_drift(1).await;
        }
        self.publish(&destinations.added);
        Ok(())
    }

    /// Reads the host's addresses again, and which destinations have a route. If either has changed, the table is
    /// outdated. Otherwise our routes are restored, in case something has removed them.
    async fn scan_network(&mut self) -> Result<(), CaptureError> {
        let started = Instant::now();
        self.has_network_changed = false;
        if self.read_host()? != *self.plan.host() || self.find_unrouted().await? != self.unrouted {
            self.state = TableState::Outdated;
        } else {
            self.reconcile_routes(None).await?;
        }
        self.next_network_scan = Instant::now() + started.elapsed() * NETWORK_SCAN_PAUSE_FACTOR;
        Ok(())
    }

    /// Passes the `added` destinations to the task that clears conntrack entries, and the plan to the self-test.
    fn publish<'a>(&self, added: impl IntoIterator<Item = &'a SocketAddr>) {
        self.newly_captured.send_if_modified(|destinations| {
            destinations.extend(added);
            !destinations.is_empty()
        });
        let plan = SelfTestPlan {
            destinations: self.plan.destinations_to_test(),
            called: self.plan.called_destinations(),
            uids: self.uids.clone(),
            is_own_user_captured: self.spec().captures_own_user(),
        };
        if self.self_test_plan.borrow().as_ref() != Some(&plan) {
            self.self_test_plan.send_replace(Some(plan));
        }
    }

    /// Stops capturing new connections, at once or after a grace period, unless a successor has taken the table.
    async fn withdraw(&self) -> Result<(), CaptureError> {
        if self.state == TableState::NotInstalled || ownership::is_handed_over(self.options.port) {
            return Ok(());
        }
        ownership::check(self.options.port, None).await?;
        let no_destinations = BTreeSet::new();
        let spec = if self.options.outlive_restart {
            // A stop cannot be told from a restart, so the destinations stay, and expire if no successor renews them.
            TableSpec { expires_after: Some(RESTART_GRACE_PERIOD), ..self.spec() }
        } else {
            TableSpec { destinations: &no_destinations, ..self.spec() }
        };
        spec.install(&self.options).await
    }

    fn mark_outdated(&mut self) {
        if self.state == TableState::Current {
            self.state = TableState::Outdated;
        }
    }

    fn spec(&self) -> TableSpec<'_> {
        TableSpec {
            destinations: self.plan.destinations(),
            unrouted: &self.unrouted,
            uids: self.uids.as_ref(),
            expires_after: None,
        }
    }

    fn read_host(&self) -> Result<CaptureHost, CaptureError> {
        let addresses = host::addresses().map_err(CaptureError::routes)?;
        Ok(CaptureHost { name: host::name(), addresses, ..*self.plan.host() })
    }

    async fn find_unrouted(&self) -> Result<BTreeSet<IpAddr>, CaptureError> {
        let mut addresses: BTreeSet<_> = self.plan.destinations().iter().map(SocketAddr::ip).collect();
        let mark = self.options.mark;
        let scan = spawn_blocking(move || {
            addresses.retain(|ip| routes::is_unrouted(*ip, mark));
            addresses
        });
        scan.await.map_err(|error| CaptureError::routes(std::io::Error::from(error)))
    }

    async fn reconcile_routes(&self, diff: Option<&SetDiff<IpAddr>>) -> Result<(), CaptureError> {
        routes::reconcile(&self.unrouted, diff, self.uids.as_ref(), self.options.mark.bits()).await
    }
}

/// How often the API server's user is looked for, and a failed install is retried.
const RESYNC_INTERVAL: Duration = Duration::from_secs(2);
/// The longest pause after a reconcile. Up to this limit, the pause is as long as the reconcile took.
const MAX_BATCHING_DELAY: Duration = Duration::from_millis(50);
/// The most installs in one reconcile. An outside change during the first is repaired at once, but a program that keeps
/// changing the table has to wait for the next resync.
const MAX_INSTALLS_IN_A_ROW: usize = 2;
/// The pause after a scan of the network, as a multiple of the time that the scan took.
const NETWORK_SCAN_PAUSE_FACTOR: u32 = 20;
/// How long the destinations stay captured after a stop that may be a restart.
const RESTART_GRACE_PERIOD: Duration = Duration::from_secs(30);
/// The most users that are captured with [`CaptureUsers::RootAndApiServer`].
const MAX_UIDS: usize = 16;

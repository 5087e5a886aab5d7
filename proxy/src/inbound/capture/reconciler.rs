//! Keeping the table and the routes in step with the cluster, and undoing them at the end.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use hookway_base::{Check, Health, Shutdown, handover, host, supervisor};
use hookway_cluster::{Cluster, Kind};
use metrics::{counter, gauge};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;
use tracing::{debug, warn};

use super::monitor::{NetworkMonitor, TableChanges, TableMonitor};
use super::nft::{self, Table};
use super::plan::{Change, Plan, ThisHost};
use super::self_test::{SelfTest, TestPlan};
use super::users::{self, CaptureUsers};
use super::{CaptureError, CaptureOptions, conntrack, ownership, routes};

pub(super) struct Rules {
    options: CaptureOptions,
    cluster: Cluster,
    monitors: Monitors,
    predecessor_port: Option<u16>,
    plan: Plan,
    /// The targets' addresses that have no route but ours.
    unrouted: BTreeSet<IpAddr>,
    uids: Option<BTreeSet<u32>>,
    state: State,
    /// Whether the host's addresses or routes have changed since they were last looked at.
    has_network_changed: bool,
    /// Looking at them takes longer the more targets there are, so it is not done again before this.
    next_network_scan: Instant,
    test_plan: watch::Sender<Option<TestPlan>>,
    newly_captured: watch::Sender<BTreeSet<SocketAddr>>,
}

pub(super) struct Monitors {
    table: TableMonitor,
    network: NetworkMonitor,
}

/// What is known of the table in the kernel.
#[derive(Clone, Copy, PartialEq)]
enum State {
    /// It is an earlier run's, if there is one.
    NotInstalled,
    /// It is as planned, so a change can be made to it.
    Current,
    /// It must be replaced.
    Outdated,
}

impl Monitors {
    pub(super) fn subscribe() -> Result<Self, CaptureError> {
        let failed = |error| CaptureError::Nft(format!("cannot follow changes to the table: {error}"));
        Ok(Self {
            table: TableMonitor::subscribe().map_err(failed)?,
            network: NetworkMonitor::subscribe().map_err(routes_failed)?,
        })
    }
}

impl Rules {
    pub(super) fn new(
        options: CaptureOptions,
        has_ipv6: bool,
        cluster: Cluster,
        monitors: Monitors,
        predecessor_port: Option<u16>,
    ) -> Self {
        let host = ThisHost { api_server: options.api_server, has_ipv6, ..ThisHost::default() };
        Self {
            plan: Plan::new(options.scope, host),
            uids: options.users.initial_uids(),
            options,
            cluster,
            monitors,
            predecessor_port,
            unrouted: BTreeSet::new(),
            state: State::NotInstalled,
            has_network_changed: true,
            next_network_scan: Instant::now(),
            test_plan: watch::Sender::default(),
            newly_captured: watch::Sender::default(),
        }
    }

    /// The token is cancelled once a drain has stopped new connections from being sent to this process.
    pub(super) fn start(mut self, self_test: Arc<SelfTest>, health: &Health, shutdown: &Shutdown) -> CancellationToken {
        let check = health.check("capture", "the cluster to be read");
        let test_check = health.check("capture test", "a test connection to be captured");
        supervisor::spawn("the clearing of conntrack", conntrack::follow(self.newly_captured.clone()));
        let test_plans = self.test_plan.subscribe();
        let signal = shutdown.clone();
        supervisor::spawn("the test of capture", async move {
            tokio::select! {
                () = self_test.run(test_plans, test_check) => {}
                () = signal.stopping() => {}
            }
        });

        let withdrawn = CancellationToken::new();
        let announce = withdrawn.clone();
        let signal = shutdown.clone();
        shutdown.spawn_with_cleanup(async move {
            tokio::select! {
                () = self.keep(&check) => {}
                () = signal.draining() => {}
            }
            if let Err(error) = self.withdraw().await {
                warn!("cannot withdraw the capture rules: {error}");
            }
            announce.cancel();
            // Open connections need the table's NAT until they end.
            signal.cut().await;
            handover::stop_offering();
            if !self.options.outlive_restart && !ownership::is_handed_over(self.options.port) {
                ownership::remove(Some(self.options.port)).await;
            }
        });
        withdrawn
    }

    async fn keep(&mut self, check: &Check) {
        // Until then, the rules of an earlier run are the best that there are.
        self.cluster.known(&Kind::ALL).await;
        let mut cluster_changes = self.cluster.changes();
        let mut next_audit = Instant::now();
        loop {
            if Instant::now() >= next_audit {
                next_audit = Instant::now() + AUDIT_INTERVAL;
                self.find_users().await;
            }
            let started = Instant::now();
            if ownership::is_handed_over(self.options.port) {
                // The table is the successor's. If that fails to start, it comes back.
                self.state = State::Outdated;
            } else {
                let result = self.reconcile().await;
                check.report(&result);
                if result.is_ok() {
                    // In a busy cluster, this gathers changes into fewer transactions.
                    sleep(started.elapsed().min(LONGEST_PAUSE)).await;
                } else if self.state == State::Current {
                    self.state = State::Outdated;
                }
            }
            let is_current = self.state == State::Current;
            tokio::select! {
                () = sleep_until(next_audit) => {}
                _ = cluster_changes.changed(), if is_current => {}
                () = self.monitors.table.changed(), if is_current => {}
                () = self.monitors.network.changed(), if is_current => {}
                () = sleep_until(self.next_network_scan), if is_current && self.has_network_changed => {}
            }
        }
    }

    /// A user stays once found, so that a restarted API server is captured from its first dial.
    async fn find_users(&mut self) {
        if self.options.users != CaptureUsers::RootAndApiServer {
            return;
        }
        let found = spawn_blocking(|| users::api_server_uids(Path::new("/proc"))).await.unwrap_or_default();
        let uids = self.uids.get_or_insert_default();
        for uid in found {
            if uids.len() < MAX_UIDS && uids.insert(uid) && self.state == State::Current {
                self.state = State::Outdated;
            }
        }
    }

    async fn reconcile(&mut self) -> Result<(), CaptureError> {
        self.notice_damage(0).await;
        self.has_network_changed |= self.monitors.network.take(&self.unrouted);
        if self.state == State::Current && self.has_network_changed && Instant::now() >= self.next_network_scan {
            self.follow_network().await?;
        }
        if self.state == State::Current {
            // A change fails if something else has just removed the table, which the install then mends.
            if let Err(error) = self.follow_cluster().await {
                debug!("cannot change the capture rules, so they are installed afresh: {error}");
                self.state = State::Outdated;
            }
        }
        for _ in 0..INSTALL_ATTEMPTS {
            if self.state != State::Current {
                self.install().await?;
            }
        }
        gauge!("hookway_capture_targets").set(self.plan.targets().len() as f64);
        Ok(())
    }

    /// Marks the table as outdated if it has had more transactions than the `expected` ones of our own.
    async fn notice_damage(&mut self, expected: usize) {
        let changes = self.monitors.table.take();
        if self.state != State::Current {
            return;
        }
        let is_damaged = match changes {
            TableChanges::Transactions(count) => count > expected,
            TableChanges::Unknown => !nft::list().await.is_some_and(|listing| self.table().is_whole_in(&listing)),
        };
        counter!("hookway_capture_repairs_total").increment(is_damaged.into());
        if is_damaged {
            warn!("something removed or changed the nftables table inet hookway; restoring it");
            self.state = State::Outdated;
        }
    }

    /// Replaces the table and the routes.
    async fn install(&mut self) -> Result<(), CaptureError> {
        ownership::check(self.options.port, self.predecessor_port).await?;
        self.plan = Plan::new(self.options.scope, self.this_host()?);
        self.plan.update(self.cluster.snapshot());
        self.has_network_changed = false;
        self.unrouted = self.find_unrouted().await?;

        self.monitors.table.take();
        self.table().install(&self.options).await?;
        debug!(targets = self.plan.targets().len(), "installed the capture rules");
        self.state = State::Current;
        self.predecessor_port = None;
        self.set_routes(None).await?;
        self.announce(self.plan.targets());
        self.notice_damage(1).await;
        Ok(())
    }

    /// Adds and removes the targets that have changed.
    async fn follow_cluster(&mut self) -> Result<(), CaptureError> {
        let targets = self.plan.update(self.cluster.snapshot());
        let mut unrouted = Change::none();
        for ip in targets.removed.iter().map(SocketAddr::ip).filter(|ip| !self.plan.has_target_at(*ip)) {
            unrouted.removed.extend(self.unrouted.take(&ip));
        }
        for ip in targets.added.iter().map(SocketAddr::ip) {
            if routes::is_unrouted(ip, self.options.mark) && self.unrouted.insert(ip) {
                unrouted.added.push(ip);
            }
        }
        if !targets.is_empty() {
            nft::update(&targets, &unrouted).await?;
            if !unrouted.is_empty() {
                self.set_routes(Some(&unrouted)).await?;
            }
            self.notice_damage(1).await;
        }
        self.announce(&targets.added);
        Ok(())
    }

    /// Looks again at the host's addresses, and at which targets have a route.
    async fn follow_network(&mut self) -> Result<(), CaptureError> {
        let started = Instant::now();
        self.has_network_changed = false;
        if self.this_host()? != *self.plan.host() || self.find_unrouted().await? != self.unrouted {
            self.state = State::Outdated;
        } else {
            self.set_routes(None).await?;
        }
        self.next_network_scan = Instant::now() + started.elapsed() * NETWORK_SCAN_PAUSE;
        Ok(())
    }

    /// Tells the self-test what there is to test, and has the dials that began before their rules captured.
    fn announce<'a>(&self, added: impl IntoIterator<Item = &'a SocketAddr>) {
        self.newly_captured.send_if_modified(|targets| {
            targets.extend(added);
            !targets.is_empty()
        });
        let plan = Some(TestPlan {
            targets: self.plan.targets_to_test(),
            called: self.plan.called_targets(),
            is_own_user_captured: self.table().captures_own_user(),
        });
        self.test_plan.send_if_modified(|current| std::mem::replace(current, plan) != *current);
    }

    async fn withdraw(&self) -> Result<(), CaptureError> {
        if self.state == State::NotInstalled || ownership::is_handed_over(self.options.port) {
            return Ok(());
        }
        ownership::check(self.options.port, None).await?;
        let no_targets = BTreeSet::new();
        let table = if self.options.outlive_restart {
            // A stop looks the same as a restart, so the targets expire if no successor renews them.
            Table { lifetime: Some(RESTART_GRACE), ..self.table() }
        } else {
            Table { targets: &no_targets, ..self.table() }
        };
        table.install(&self.options).await
    }

    fn table(&self) -> Table<'_> {
        Table { targets: self.plan.targets(), unrouted: &self.unrouted, uids: self.uids.as_ref(), lifetime: None }
    }

    fn this_host(&self) -> Result<ThisHost, CaptureError> {
        Ok(ThisHost { name: host::name(), addresses: host::addresses().map_err(routes_failed)?, ..*self.plan.host() })
    }

    async fn find_unrouted(&self) -> Result<BTreeSet<IpAddr>, CaptureError> {
        let mut addresses: BTreeSet<_> = self.plan.targets().iter().map(SocketAddr::ip).collect();
        let mark = self.options.mark;
        let scan = spawn_blocking(move || {
            addresses.retain(|ip| routes::is_unrouted(*ip, mark));
            addresses
        });
        scan.await.map_err(|error| routes_failed(error.into()))
    }

    async fn set_routes(&self, change: Option<&Change<IpAddr>>) -> Result<(), CaptureError> {
        routes::set(&self.unrouted, change, self.uids.as_ref(), self.options.mark.bits()).await
    }
}

fn routes_failed(error: io::Error) -> CaptureError {
    CaptureError::Routes(error.to_string())
}

/// How often the API server's user is looked for, and a failed install is tried again.
const AUDIT_INTERVAL: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);
/// Damage that lands during an install is mended at once, but a program that keeps at it waits for the next audit.
const INSTALL_ATTEMPTS: usize = 2;
/// The pause after a look at the routes, as a multiple of the time that it took.
const NETWORK_SCAN_PAUSE: u32 = 20;
const RESTART_GRACE: Duration = Duration::from_secs(30);
const MAX_UIDS: usize = 16;

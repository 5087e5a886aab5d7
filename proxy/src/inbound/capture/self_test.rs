//! Checks that capture works, by dialling the captured destinations and seeing that the connections arrive.
//!
//! Installed rules can be defeated without any error, most often by a `notrack` rule, because NAT applies only to
//! tracked connections. A test connection that is captured ends at the capture port, and never reaches a pod.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::{BoxFuture, join_all};
use hookway_base::text::describe_io_error;
use hookway_base::{Check, lock};
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{SockRef, Socket};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, timeout};

use crate::gateway::CapturedAddresses;

/// The `SO_PRIORITY` of test connections. The rules recognise them by it when this process's user is not captured.
pub(super) const PACKET_PRIORITY: u32 = 0x6877_0001;

/// What the self-test should dial, according to the rules that are installed now.
#[derive(Clone, PartialEq)]
pub(super) struct SelfTestPlan {
    pub(super) destinations: BTreeSet<SocketAddr>,
    /// The destinations that the API server calls. Any tenant can add others, so those fail the test only if
    /// conntrack does not track them.
    pub(super) called: BTreeSet<SocketAddr>,
    /// The users whose connections are captured. `None` means every user.
    pub(super) uids: Option<BTreeSet<u32>>,
    /// Whether this process's user is captured, and can therefore use Hookway's routes.
    pub(super) is_own_user_captured: bool,
}

/// The self-test. Its task dials the destinations, and the capture listener tells it which connections arrive.
#[derive(Default)]
pub(super) struct SelfTest {
    /// The test connections in flight, by their source port and their destination.
    in_flight: Mutex<HashMap<(u16, SocketAddr), oneshot::Sender<()>>>,
}

/// The self-test of single destinations, for the gateway's health checks.
pub(super) struct OnDemandTest {
    pub(super) self_test: Arc<SelfTest>,
    pub(super) plans: watch::Receiver<Option<SelfTestPlan>>,
}

/// Why a test connection was not captured.
#[derive(Debug, thiserror::Error)]
enum SelfTestFailure {
    #[error(
        "conntrack does not track it, so no NAT rule applies; remove the notrack rule that covers it, such as the one \
         that Cilium's installNoConntrackIptablesRules adds, or use the egress socket"
    )]
    Untracked,
    #[error("another rule took it or dropped it; look for one in `nft list ruleset` and `iptables-save`")]
    Diverted,
    #[error(
        "it was refused elsewhere; look for a notrack, NAT or reject rule in `nft list ruleset` and `iptables-save`"
    )]
    Refused,
    #[error("{}; look for a route or a firewall rule that rejects it", describe_io_error(.0))]
    Rejected(io::Error),
}

impl SelfTest {
    /// Tests each new destination at once, and a batch of the others at each interval. `check` fails for as long as a
    /// destination is not captured.
    pub(super) async fn run(&self, mut plans: watch::Receiver<Option<SelfTestPlan>>, check: Check) {
        let mut passed_at = HashMap::new();
        loop {
            let plan = plans.borrow_and_update().clone();
            let mut interval = TEST_INTERVAL;
            if let Some(plan) = plan {
                let is_removed = |destination| {
                    plans.borrow().as_ref().is_some_and(|latest| !latest.destinations.contains(&destination))
                };
                match self.test_due(&plan, &mut passed_at).await {
                    Ok(()) => check.pass(),
                    // A destination that was removed from the rules during its test was bound to fail.
                    Err((destination, _)) if is_removed(destination) => {}
                    Err((destination, failure)) => {
                        check.fail(format!("a test connection to {destination} was not captured: {failure}"));
                        interval = RETRY_INTERVAL;
                    }
                }
            }
            if let Ok(Err(_)) = timeout(interval, plans.changed()).await {
                return;
            }
        }
    }

    /// If `stream`, which the capture listener accepted, is a test connection, records its arrival and returns true.
    pub(super) fn note_arrival(&self, stream: &TcpStream, destination: SocketAddr) -> bool {
        let mut in_flight = lock(&self.in_flight);
        if in_flight.is_empty() {
            return false;
        }
        let Ok(peer) = stream.peer_addr() else { return false };
        // The kernel's address may have an IPv6 flow label or scope, which the key does not.
        let destination = SocketAddr::new(destination.ip(), destination.port());
        let Some(arrival) = in_flight.remove(&(peer.port(), destination)) else { return false };
        let _ = arrival.send(());
        true
    }

    /// Tests the destinations that have not passed yet, and the batch that passed longest ago. It stops at the first
    /// failure.
    async fn test_due(
        &self,
        plan: &SelfTestPlan,
        passed_at: &mut HashMap<SocketAddr, Instant>,
    ) -> Result<(), (SocketAddr, SelfTestFailure)> {
        passed_at.retain(|destination, _| plan.destinations.contains(destination));
        let mut due: Vec<_> = plan.destinations.iter().copied().collect();
        due.sort_by_key(|destination| passed_at.get(destination).copied());
        let untested = plan.destinations.len() - passed_at.len();
        due.truncate(untested + BATCH_SIZE);
        for batch in due.chunks(BATCH_SIZE) {
            let results = join_all(batch.iter().map(|destination| self.test(*destination, plan))).await;
            for (destination, result) in batch.iter().zip(results) {
                passed_at.remove(destination);
                result.map_err(|failure| (*destination, failure))?;
                passed_at.insert(*destination, Instant::now());
            }
        }
        Ok(())
    }

    /// Tests one destination. A failed dial is retried once, because the table may have been in the middle of a repair.
    async fn test(&self, destination: SocketAddr, plan: &SelfTestPlan) -> Result<(), SelfTestFailure> {
        if self.dial(destination, plan).await.is_ok() {
            return Ok(());
        }
        tokio::time::sleep(REDIAL_DELAY).await;
        match self.dial(destination, plan).await {
            // A tenant's address that the host cannot reach must not make the process unready.
            Err(failure) if !plan.called.contains(&destination) && !matches!(failure, SelfTestFailure::Untracked) => {
                Ok(())
            }
            result => result,
        }
    }

    /// Makes one test connection. It returns `Ok` if that was captured, and also if nothing can be concluded.
    async fn dial(&self, destination: SocketAddr, plan: &SelfTestPlan) -> Result<(), SelfTestFailure> {
        // Running out of file descriptors says nothing about capture.
        let Ok(TestSocket { socket, duplicate, port }) = TestSocket::new(destination) else { return Ok(()) };
        let (arrival, arrived) = oneshot::channel();
        lock(&self.in_flight).insert((port, destination), arrival);
        let dialling = async {
            let _stream = socket.connect(destination).await?;
            io::Result::Ok(arrived.await)
        };
        let result = timeout(DIAL_TIMEOUT, dialling).await;
        lock(&self.in_flight).remove(&(port, destination));
        // `SO_ORIGINAL_DST` fails if conntrack has no entry for the socket.
        let conntrack_entry =
            if destination.is_ipv4() { duplicate.original_dst_v4() } else { duplicate.original_dst_v6() };
        match result {
            Ok(Ok(_)) => Ok(()),
            // Hookway's own routes are only for the captured users, so such a destination cannot be tested.
            Ok(Err(error)) if error.kind() == io::ErrorKind::NetworkUnreachable && !plan.is_own_user_captured => Ok(()),
            Ok(Err(error)) if error.kind() == io::ErrorKind::ConnectionRefused => Err(SelfTestFailure::Refused),
            Ok(Err(error)) => Err(SelfTestFailure::Rejected(error)),
            Err(_) if conntrack_entry.is_err() => Err(SelfTestFailure::Untracked),
            Err(_) => Err(SelfTestFailure::Diverted),
        }
    }
}

impl CapturedAddresses for OnDemandTest {
    fn test(&self, address: SocketAddr, uid: Option<u32>) -> BoxFuture<'_, Result<(), String>> {
        Box::pin(async move {
            // The rules may be about to follow a change that the health check has already seen.
            let mut plans = self.plans.clone();
            let covers = |plan: &SelfTestPlan| plan.destinations.contains(&address);
            let _ = timeout(DIAL_TIMEOUT, plans.wait_for(|plan| plan.as_ref().is_some_and(covers))).await;
            let plan = plans.borrow().clone().filter(covers).ok_or("capture's rules do not cover that address")?;
            if let Some(uid) = uid
                && plan.uids.as_ref().is_some_and(|captured| !captured.contains(&uid))
            {
                return Err(format!("--capture-uid lacks its user, {uid}"));
            }
            self.self_test.test(address, &plan).await.map_err(|failure| format!("a test was not captured: {failure}"))
        })
    }
}

/// The socket of a test connection. It is bound before it connects, so that its source port is known in advance.
struct TestSocket {
    socket: TcpSocket,
    /// A second descriptor for the socket, through which conntrack can be asked after the connect has timed out.
    duplicate: Socket,
    port: u16,
}

impl TestSocket {
    fn new(destination: SocketAddr) -> io::Result<Self> {
        let (socket, any): (_, IpAddr) = match destination {
            SocketAddr::V4(_) => (TcpSocket::new_v4()?, Ipv4Addr::UNSPECIFIED.into()),
            SocketAddr::V6(_) => (TcpSocket::new_v6()?, Ipv6Addr::UNSPECIFIED.into()),
        };
        setsockopt(&socket, sockopt::Priority, &PACKET_PRIORITY.cast_signed())?;
        socket.set_zero_linger()?;
        socket.bind((any, 0).into())?;
        let duplicate = SockRef::from(&socket).try_clone()?;
        let port = socket.local_addr()?.port();
        Ok(Self { socket, duplicate, port })
    }
}

const TEST_INTERVAL: Duration = Duration::from_secs(5);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const REDIAL_DELAY: Duration = Duration::from_millis(250);
const DIAL_TIMEOUT: Duration = Duration::from_secs(2);
/// How many destinations are dialled at once, and how many that have passed before are dialled in each interval.
const BATCH_SIZE: usize = 16;

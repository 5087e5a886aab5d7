//! Proving that capture works, by dialling its targets and seeing the connections arrive.
//!
//! Rules that are installed can still be defeated in silence, most often by a `notrack` rule, since NAT applies only to
//! tracked connections. A test connection that is captured ends at the capture port, and never reaches a pod.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Mutex;
use std::time::Duration;

use futures_util::future::join_all;
use hookway_base::race::plain_words;
use hookway_base::{Check, lock};
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{SockRef, Socket};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, timeout};

/// The packet priority by which the rules know a test connection, when this process's user is not one that is captured.
pub(super) const PRIORITY: u32 = 0x6877_0001;

/// What to test, from the rules as they are installed.
#[derive(Clone, PartialEq)]
pub(super) struct TestPlan {
    pub(super) targets: BTreeSet<SocketAddr>,
    /// Those of them that the API server calls. Any tenant can choose the others.
    pub(super) called: BTreeSet<SocketAddr>,
    pub(super) is_own_user_captured: bool,
}

/// The test connections that are on their way, by their source port and their target.
#[derive(Default)]
pub(super) struct SelfTest(Mutex<HashMap<(u16, SocketAddr), oneshot::Sender<()>>>);

/// Why a test connection was not captured.
#[derive(Debug, thiserror::Error)]
enum Miss {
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
    #[error("{}; look for a route or a firewall rule that rejects it", plain_words(.0))]
    Rejected(io::Error),
}

impl SelfTest {
    /// Tests each new target at once, and a few of the others now and then. `check` fails while one is not captured.
    pub(super) async fn run(&self, mut plans: watch::Receiver<Option<TestPlan>>, check: Check) {
        let mut proved_at = HashMap::new();
        loop {
            let plan = plans.borrow_and_update().clone();
            let mut interval = INTERVAL;
            if let Some(plan) = plan {
                match self.test_due(&plan, &mut proved_at).await {
                    Ok(()) => check.pass(),
                    // The target was removed during its test.
                    Err((target, _)) if plans.borrow().as_ref().is_some_and(|now| !now.targets.contains(&target)) => {}
                    Err((target, miss)) => {
                        check.fail(format!("a test connection to {target} was not captured: {miss}"));
                        interval = RETRY_INTERVAL;
                    }
                }
            }
            if let Ok(Err(_)) = timeout(interval, plans.changed()).await {
                return;
            }
        }
    }

    /// Whether a connection that the capture port has accepted is a test, which then has passed.
    pub(super) fn claims(&self, stream: &TcpStream, original: SocketAddr) -> bool {
        let mut expected = lock(&self.0);
        if expected.is_empty() {
            return false;
        }
        let arrival = stream.peer_addr().ok().and_then(|peer| expected.remove(&(peer.port(), original)));
        arrival.map(|arrival| arrival.send(())).is_some()
    }

    async fn test_due(
        &self,
        plan: &TestPlan,
        proved_at: &mut HashMap<SocketAddr, Instant>,
    ) -> Result<(), (SocketAddr, Miss)> {
        proved_at.retain(|target, _| plan.targets.contains(target));
        let mut due: Vec<_> = plan.targets.iter().copied().collect();
        due.sort_by_key(|target| proved_at.get(target).copied());
        due.truncate(plan.targets.len() - proved_at.len() + BATCH);
        for batch in due.chunks(BATCH) {
            let results = join_all(batch.iter().map(|target| self.test(*target, plan))).await;
            for (target, result) in batch.iter().zip(results) {
                proved_at.remove(target);
                result.map_err(|miss| (*target, miss))?;
                proved_at.insert(*target, Instant::now());
            }
        }
        Ok(())
    }

    /// One miss proves nothing, since the table may have been in the middle of a repair.
    async fn test(&self, target: SocketAddr, plan: &TestPlan) -> Result<(), Miss> {
        if self.dial(target, plan).await.is_ok() {
            return Ok(());
        }
        tokio::time::sleep(SECOND_TRY).await;
        match self.dial(target, plan).await {
            // A tenant's address that the host cannot reach must not make the process unready.
            Err(miss) if !plan.called.contains(&target) && !matches!(miss, Miss::Untracked) => Ok(()),
            result => result,
        }
    }

    async fn dial(&self, target: SocketAddr, plan: &TestPlan) -> Result<(), Miss> {
        // A process that is out of descriptors learns nothing about capture.
        let Ok(TestSocket { socket, duplicate, port }) = TestSocket::new(target) else { return Ok(()) };
        let (arrival, arrived) = oneshot::channel();
        lock(&self.0).insert((port, target), arrival);
        let dialling = async {
            let _stream = socket.connect(target).await?;
            io::Result::Ok(arrived.await)
        };
        let result = timeout(TIMEOUT, dialling).await;
        lock(&self.0).remove(&(port, target));
        // This asks conntrack for the socket's entry.
        let entry = if target.is_ipv4() { duplicate.original_dst_v4() } else { duplicate.original_dst_v6() };
        match result {
            Ok(Ok(_)) => Ok(()),
            // Hookway's own routes are only for the captured users, so such a target cannot be tested.
            Ok(Err(error)) if error.kind() == io::ErrorKind::NetworkUnreachable && !plan.is_own_user_captured => Ok(()),
            Ok(Err(error)) if error.kind() != io::ErrorKind::ConnectionRefused => Err(Miss::Rejected(error)),
            Ok(Err(_)) => Err(Miss::Refused),
            Err(_) if entry.is_err() => Err(Miss::Untracked),
            Err(_) => Err(Miss::Diverted),
        }
    }
}

struct TestSocket {
    socket: TcpSocket,
    /// Outlasts a connect that is given up.
    duplicate: Socket,
    port: u16,
}

impl TestSocket {
    fn new(target: SocketAddr) -> io::Result<Self> {
        let (socket, any): (_, IpAddr) = match target {
            SocketAddr::V4(_) => (TcpSocket::new_v4()?, Ipv4Addr::UNSPECIFIED.into()),
            SocketAddr::V6(_) => (TcpSocket::new_v6()?, Ipv6Addr::UNSPECIFIED.into()),
        };
        setsockopt(&socket, sockopt::Priority, &PRIORITY.cast_signed())?;
        socket.set_zero_linger()?;
        socket.bind((any, 0).into())?;
        Ok(Self { duplicate: SockRef::from(&socket).try_clone()?, port: socket.local_addr()?.port(), socket })
    }
}

const INTERVAL: Duration = Duration::from_secs(5);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const SECOND_TRY: Duration = Duration::from_millis(250);
const TIMEOUT: Duration = Duration::from_secs(2);
/// How many targets are dialled at once, and how many that have passed before are dialled in each interval.
const BATCH: usize = 16;

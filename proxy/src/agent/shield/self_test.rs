//! Tests the rules for one endpoint with real connections.
//!
//! A test connection has a priority for which the rules treat it as a stranger's, so it must get no answer. It takes
//! the same route to the same pod as an ordinary connection from this node, which must get one.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::select_all;
use hookway_base::text::describe_io_error;
use nix::sys::socket::{setsockopt, sockopt};
use tokio::time::{sleep, timeout};

use crate::io::dial::{self, Mark};

/// Why the rules for an endpoint are not shown to work.
#[derive(Debug, thiserror::Error)]
pub(super) enum TestFailure {
    #[error("a test connection got past the rules")]
    NotDropped,
    #[error("a test connection could not be made: {}", describe_io_error(.0))]
    Untestable(io::Error),
    #[error("its own node cannot connect to it ({}), so other paths are left open", describe_io_error(.0))]
    NodeShutOut(io::Error),
}

/// Tests that a connection to `address` with each of `priorities`, of which there is at least one, is dropped.
///
/// With `with_own_dial` it also tests that this node gets through. That is not done every time, because a webhook logs
/// each connection that makes no TLS handshake.
pub(super) async fn run(
    address: SocketAddr,
    priorities: &[u32],
    mark: Mark,
    with_own_dial: bool,
) -> Result<(), TestFailure> {
    let tests = select_all(priorities.iter().map(|priority| Box::pin(reach(address, mark, *priority))));
    let passing = async {
        if with_own_dial {
            let reached = timeout(OWN_DIAL_TIMEOUT, reach(address, mark, 0)).await;
            reached.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(TestFailure::NodeShutOut)?;
        }
        sleep(SILENCE).await;
        Ok(())
    };
    tokio::select! {
        biased;
        (reached, ..) = tests => Err(reached.map_or_else(TestFailure::Untestable, |()| TestFailure::NotDropped)),
        result = passing => result,
    }
}

/// Completes when the pod answers a SYN. A refusal counts, because a pod that is starting does not listen yet.
async fn reach(address: SocketAddr, mark: Mark, priority: u32) -> io::Result<()> {
    let socket = dial::marked_socket(address, mark)?;
    setsockopt(&socket, sockopt::Priority, &priority.cast_signed())?;
    match socket.connect(address).await {
        Err(error) if error.kind() != io::ErrorKind::ConnectionRefused => Err(error),
        _ => Ok(()),
    }
}

/// How long a test connection must go unanswered. The pod is on this node, so it is the kernel that would answer.
const SILENCE: Duration = Duration::from_millis(100);
const OWN_DIAL_TIMEOUT: Duration = Duration::from_millis(500);

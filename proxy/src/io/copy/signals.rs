//! The requests to close a connection that both of its peers would keep open.

use std::future::pending;

use hookway_base::Shutdown;
use tokio::sync::watch;

/// How soon a connection should be closed. The variants are in rising order.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) enum Urgency {
    /// It may stay open.
    #[default]
    None,
    /// It should be closed, but only once its client seems to have stopped using it.
    WhenUnused,
    /// It should be closed, but only at no risk to a call, because without a proxy it would have stayed open.
    IfHarmless,
    /// It must be closed, but only when it is known to be between calls. For most protocols that is never known.
    BetweenCalls,
    /// It will soon be reset anyway, so any pause after a reply is a better moment to close it.
    AtNextPause,
}

/// A pooled connection to a webhook, which a gateway may close so that its client connects to another replica.
pub(crate) trait Movable: Sync {
    /// Tells how soon to close the connection. Unlike the other signals, it is also heeded when it falls.
    fn subscribe(&self) -> watch::Receiver<Urgency>;

    fn progress(&self) -> Progress;

    /// Whether a client is waiting for a new connection to the same webhook.
    fn is_client_dialling(&self) -> bool;
}

/// How far a connection has got, as its TLS records show. That matters during its first calls, which are otherwise
/// hard to tell from the handshake.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Progress {
    Unknown,
    /// The handshake is over, and there has been no request.
    Unused,
    /// What the upstream has last sent is the first reply, and not a session ticket.
    FirstCallAnswered,
    /// The second call has begun.
    LaterCalls,
}

/// Everything that can ask for one connection to be closed.
#[derive(Clone, Copy, Default)]
pub(crate) struct CloseSignals<'a> {
    /// The shutdown of this process.
    pub(crate) shutdown: Option<&'a Shutdown>,
    /// Rises when the agent of the connection's tunnel stops.
    pub(crate) tunnel: Option<&'a watch::Receiver<Urgency>>,
    /// Rises when the connection's pod leaves its Service.
    pub(crate) endpoint: Option<&'a watch::Receiver<Urgency>>,
    /// Asks for the connection to be moved to another replica of its webhook.
    pub(crate) movable: Option<&'a dyn Movable>,
    /// Whether the upstream serves a webhook.
    ///
    /// To any other upstream, HTTP/1.1 may be upgraded to a stream, as `kubectl exec` does. The pauses of such a stream
    /// are not between calls, so only [`Urgency::AtNextPause`] closes that connection.
    pub(crate) is_to_webhook: bool,
}

impl CloseSignals<'_> {
    /// Waits until any signal is more urgent than `current`, and returns its urgency. `moves` is the subscription to
    /// [`Self::movable`].
    ///
    /// When a move is changed or called off, this returns [`Urgency::None`], from which the caller rises again.
    pub(super) async fn wait_above(self, current: Urgency, moves: Option<&mut watch::Receiver<Urgency>>) -> Urgency {
        let current = if self.is_to_webhook { current } else { current.max(Urgency::BetweenCalls) };
        tokio::select! {
            biased;
            urgency = wait_for_shutdown(self.shutdown, current) => urgency,
            urgency = wait_for_channel(self.tunnel, current) => urgency,
            urgency = wait_for_channel(self.endpoint, current) => urgency,
            urgency = wait_for_move(moves, current) => urgency,
        }
    }
}

async fn wait_for_shutdown(shutdown: Option<&Shutdown>, current: Urgency) -> Urgency {
    let Some(shutdown) = shutdown else { return pending().await };
    match current {
        Urgency::None | Urgency::WhenUnused | Urgency::IfHarmless => {
            shutdown.draining().await;
            Urgency::BetweenCalls
        }
        Urgency::BetweenCalls => {
            shutdown.closing().await;
            Urgency::AtNextPause
        }
        Urgency::AtNextPause => pending().await,
    }
}

async fn wait_for_move(moves: Option<&mut watch::Receiver<Urgency>>, current: Urgency) -> Urgency {
    let Some(moves) = moves.filter(|_| current != Urgency::AtNextPause) else { return pending().await };
    let has_changed = moves.has_changed().unwrap_or(false);
    let asked = *moves.borrow_and_update();
    if asked > current {
        return asked;
    }
    if !has_changed && moves.changed().await.is_err() {
        return pending().await;
    }
    Urgency::None
}

async fn wait_for_channel(channel: Option<&watch::Receiver<Urgency>>, current: Urgency) -> Urgency {
    if let Some(mut channel) = channel.cloned()
        && let Ok(urgency) = channel.wait_for(|urgency| *urgency > current).await
    {
        return *urgency;
    }
    pending().await
}

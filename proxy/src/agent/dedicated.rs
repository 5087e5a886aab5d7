//! The agent's end of dedicated connections: it opens one when the gateway asks, and serves the requests on it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use h2::RecvStream;
use h2::server::SendResponse;
use hookway_cluster::status::DialFailure;
use hyper::{Request, Response};
use tokio::sync::{Semaphore, oneshot};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::context::AgentContext;
use super::dialer::DedicatedDialer;
use super::forward::{self, NotConnected, refuse};
use crate::io::copy::CloseSignals;
use crate::io::dial::{AgentDialError, FailureCause};
use crate::io::stream::DedicatedConnection;
use crate::tunnel::protocol::{ConnectReply, ConnectRequest, MAX_DEDICATED_CONNECTIONS, TOKEN_HEADER};

/// Opens the dedicated connections of one tunnel.
pub(super) struct DedicatedOpener {
    context: Arc<AgentContext>,
    dialer: DedicatedDialer,
    tunnel_ended: CancellationToken,
    slots: Semaphore,
}

impl DedicatedOpener {
    pub(super) fn new(
        context: Arc<AgentContext>,
        dialer: DedicatedDialer,
        tunnel_ended: CancellationToken,
    ) -> Arc<Self> {
        // The gateway keeps to the limit. The slack is for connections that it has closed and the agent has not yet.
        Arc::new(Self { context, dialer, tunnel_ended, slots: Semaphore::new(MAX_DEDICATED_CONNECTIONS * 2) })
    }

    /// Starts to open the connection that `request` asks for, and then to serve it.
    pub(super) fn start(self: &Arc<Self>, request: &Request<RecvStream>, respond: SendResponse<Bytes>) {
        let token = request.headers().get(TOKEN_HEADER).and_then(|token| token.to_str().ok()?.parse().ok());
        self.context.background.spawn(self.clone().open_and_serve(token, respond));
    }

    async fn open_and_serve(self: Arc<Self>, token: Option<u64>, mut respond: SendResponse<Bytes>) {
        let failure = |reason| AgentDialError { reason, cause: FailureCause::Dial(DialFailure::Other) };
        let (Some(token), Ok(_slot)) = (token, self.slots.try_acquire()) else {
            return refuse(respond, &failure("it asked for too many connections, or sent no token".into()));
        };
        let assignment = self.context.dedicated_threads.assign();
        let runtime = &assignment.thread.runtime;
        let transport = match self.dialer.open(token, runtime).await {
            Ok(transport) => transport,
            Err(error) => return refuse(respond, &failure(error.to_string())),
        };
        let _ = respond.send_response(Response::new(()), true);
        drop(respond);
        let connection = DedicatedConnection::new(transport, self.tunnel_ended.clone());
        let _ = runtime.spawn(serve(self.context.clone(), connection)).await;
    }
}

/// Serves one proxied connection after another, until the gateway closes `connection` or it breaks.
async fn serve(context: Arc<AgentContext>, connection: DedicatedConnection) {
    let connection = Arc::new(connection);
    while let Ok(Ok(request)) = timeout(IDLE_TIMEOUT, connection.recv_message()).await {
        let (sender, is_reusable) = oneshot::channel();
        let (context_of_task, connection) = (context.clone(), connection.clone());
        // A shutdown waits for this task, and not for an unused connection.
        context.options.shutdown.spawn_connection(async move {
            serve_request(&context_of_task, &connection, request).await;
            let _ = sender.send(connection.close(context_of_task.options.half_close_timeout).await);
        });
        if is_reusable.await != Ok(true) {
            return;
        }
    }
}

async fn serve_request(context: &AgentContext, connection: &DedicatedConnection, request: ConnectRequest) {
    let mut upstream = match forward::connect(context, request.address, false, connection.closed_by_peer()).await {
        Ok(upstream) => upstream,
        Err(NotConnected::Refused(error)) => {
            return drop(connection.send_message(&ConnectReply::refusing(&error)).await);
        }
        Err(NotConnected::Abandoned) => return,
    };
    if connection.send_message(&ConnectReply::default()).await.is_ok() {
        let mut client = connection.stream(upstream.budget_account(context));
        let copied = connection.keep_alive_during(upstream.copy(context, &mut client, CloseSignals::default())).await;
        upstream.finish(&copied);
    }
}

/// How long an unused connection is kept. The gateway closes it far sooner, unless the network has lost it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

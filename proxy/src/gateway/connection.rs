//! The life of one proxied connection. A listener calls [`Gateway::proxy`] or, if it must answer its client in between,
//! [`Gateway::connect`] and then [`Gateway::forward`].

use std::future::pending;
use std::sync::Arc;

use bytes::Bytes;
use hookway_cluster::status::PathKind;
use tokio::sync::SetOnce;
use tokio::time::Instant;
use tracing::debug;

use super::Gateway;
use super::dialer::{DialPurpose, UpstreamConnection, UpstreamStream};
use super::eviction::EndpointWatch;
use super::listener_kind::ListenerKind;
use super::refusal::Refusal;
use super::replicas::{EndpointId, TimedConnection};
use crate::io::access_log::{AccessRecord, ConnectionOutcome};
use crate::io::copy::{CloseSignals, Copier, CopyOutcome, FirstBytes, Movable, TrafficObserver};
use crate::io::data_path::MovableSocket;
use crate::io::destination::{Destination, ResolvedDestination};
use crate::io::limiter::FairPermit;
use crate::io::stream::{Stream, StreamReader};
use crate::tunnel::server::{AgentStream, Carrier};

/// An upstream connection that has been made for a client, with its accounting.
pub(crate) struct ProxiedConnection {
    upstream: UpstreamStream,
    resolved: ResolvedDestination,
    /// Tells when the pod leaves its Service or loses its address. It is `None` unless the upstream is an endpoint of a
    /// Service.
    endpoint: Option<EndpointWatch>,
    /// Times the calls and tells when to move to another replica, if the upstream is a webhook.
    timed: Option<Arc<TimedConnection>>,
    record: AccessRecord,
    _permit: FairPermit,
}

impl Gateway {
    /// Proxies `client` to `destination`, or drops it after a refusal. `first` is what the listener has read from it.
    pub(crate) async fn proxy(
        self: &Arc<Self>,
        listener: ListenerKind,
        destination: &Destination,
        mut client: impl Stream + MovableSocket,
        first: Option<Bytes>,
    ) {
        let first = SetOnce::new_with(first);
        let mut has_client_failed = false;
        // The client is read during the dial, so that its first bytes can follow the request to an agent.
        let reading = async {
            if !first.initialized() {
                match client.split().0.recv().await {
                    Ok(bytes) => bytes.into_iter().for_each(|bytes| drop(first.set(bytes))),
                    Err(_) => has_client_failed = true,
                }
            }
            pending().await
        };
        let connected = tokio::select! {
            biased;
            never = reading => never,
            connected = self.connect_with(listener, destination, &first) => connected,
        };
        if let (Ok(connection), false) = (connected, has_client_failed) {
            self.forward(client, first.into_inner(), connection).await;
        }
    }

    /// Makes the upstream connection for a client that asks for `destination`.
    ///
    /// A refusal has already been counted and reported when this returns, so the listener has only its client to tell.
    pub(crate) async fn connect(
        &self,
        listener: ListenerKind,
        destination: &Destination,
    ) -> Result<ProxiedConnection, Refusal> {
        self.connect_with(listener, destination, &SetOnce::new()).await
    }

    /// Copies bytes between `client` and the upstream, on the thread that has the upstream's socket.
    ///
    /// `first` is what the listener has already read from the client. If the connection moves to another thread, this
    /// returns at once.
    pub(crate) async fn forward(
        self: &Arc<Self>,
        mut client: impl Stream + MovableSocket,
        first: Option<Bytes>,
        mut connection: ProxiedConnection,
    ) {
        let (thread, assignment) = match &connection.upstream {
            UpstreamStream::Agent(stream) => (stream.thread().clone(), None),
            UpstreamStream::Direct(_) => {
                let assignment = self.connection_threads.assign();
                (assignment.thread.clone(), Some(assignment))
            }
        };
        if !thread.is_listening() {
            // A socket that cannot be moved, for lack of a descriptor, still works from where it is.
            let _ = client.move_to(&thread.runtime);
            if let UpstreamStream::Direct(stream) = &mut connection.upstream {
                let _ = stream.move_to(&thread.runtime);
            }
        }
        let gateway = self.clone();
        let copying = async move {
            gateway.copy(client, first, connection).await;
            drop(assignment);
        };
        if thread.is_listening() {
            copying.await;
        } else {
            let _entered = thread.runtime.enter();
            self.shutdown().spawn_connection(copying);
        }
    }

    async fn connect_with(
        &self,
        listener: ListenerKind,
        destination: &Destination,
        first: &SetOnce<Bytes>,
    ) -> Result<ProxiedConnection, Refusal> {
        let started = Instant::now();
        let mut record = self.metrics.connections.start_record(listener.as_str(), destination.clone());
        // The future is boxed so that an open connection does not keep the memory of its dial.
        let dialled = Box::pin(self.dialer.dial(DialPurpose::Client(listener), destination, first)).await;
        let UpstreamConnection { stream, info, resolved, pod, webhook, permit } = match dialled {
            Ok(upstream) => upstream,
            Err(refusal) => {
                record.resolved = refusal.resolved();
                record.outcome = ConnectionOutcome::Refused(refusal.code());
                self.report_refusal(listener, destination, &refusal);
                return Err(refusal);
            }
        };

        self.metrics.record_connection(listener, info.path, started.elapsed());
        if info.path == PathKind::Direct {
            self.direct_dials.record(&resolved);
        }
        self.webhooks.record_arrival(listener, resolved.service());
        if let Some(service) = resolved.service() {
            self.webhooks.record_connection(service, &info);
        }
        let endpoint = pod.map(|pod| self.endpoint_tracker.watch(pod, info.address.ip()));
        let id = pod.map(|pod| EndpointId { pod, address: info.address });
        let timed = webhook.and_then(|(webhook, mut pool_entry)| {
            pool_entry.set_endpoint(id);
            webhook.time_calls(pool_entry, &resolved, &self.cluster().load(), started)
        });
        record.resolved = Some(resolved.clone());
        record.set_upstream(info);
        // A listener drops the connection without forwarding it only if the client has left.
        record.outcome = ConnectionOutcome::Broken;
        Ok(ProxiedConnection { upstream: stream, resolved, endpoint, timed, record, _permit: permit })
    }

    async fn copy(&self, mut client: impl Stream, first: Option<Bytes>, mut connection: ProxiedConnection) {
        let first = match (first, &connection.upstream) {
            (Some(first), UpstreamStream::Agent(AgentStream { has_sent_first: true, .. })) => FirstBytes::Sent(first),
            (Some(first), _) => FirstBytes::Read(first),
            (None, _) => FirstBytes::Unread,
        };
        // Only a shutdown cancels this future, so this is the outcome unless the end of the function is reached.
        connection.record.outcome = ConnectionOutcome::Terminated;
        let endpoint = connection.endpoint.as_ref();
        let is_to_webhook =
            connection.resolved.service().is_some_and(|service| self.cluster().load().serves_webhook(service.key));
        let copier = |tunnel| Copier {
            traffic: &connection.record.traffic,
            half_close_timeout: self.options.half_close_timeout,
            close_signals: CloseSignals {
                shutdown: Some(self.shutdown()),
                tunnel,
                endpoint: endpoint.map(EndpointWatch::urgency),
                movable: connection.timed.as_deref().map(|timed| timed as &dyn Movable),
                is_to_webhook,
            },
            observer: connection.timed.as_deref().map(|timed| timed as &dyn TrafficObserver),
        };
        let copying = async {
            match &mut connection.upstream {
                UpstreamStream::Direct(stream) => copier(None).run(&mut client, first, stream).await,
                UpstreamStream::Agent(AgentStream { carrier, permit, .. }) => {
                    let copier = copier(Some(permit.urgency()));
                    match carrier {
                        Carrier::Shared(stream) => copier.run(&mut client, first, &mut **stream).await,
                        Carrier::Dedicated(pooled, account) => {
                            let connection = pooled.connection();
                            let mut stream = connection.stream(account.clone());
                            // The future is boxed so that the other kinds of connection do not reserve its memory.
                            Box::pin(connection.keep_alive_during(copier.run(&mut client, first, &mut stream))).await
                        }
                    }
                }
            }
        };
        let address_reused = async {
            match endpoint {
                Some(endpoint) => endpoint.address_reused().await,
                None => std::future::pending().await,
            }
        };

        let outcome = tokio::select! {
            copied = copying => match copied {
                Ok(CopyOutcome::Closed) => ConnectionOutcome::Closed,
                Ok(CopyOutcome::ClosedBetweenCalls) if endpoint.is_some_and(EndpointWatch::has_left_service) => {
                    ConnectionOutcome::Evicted
                }
                Ok(CopyOutcome::ClosedBetweenCalls) => {
                    match connection.timed.as_deref().and_then(TimedConnection::move_reason) {
                        Some(reason) => {
                            self.metrics.record_move(reason);
                            ConnectionOutcome::Moved
                        }
                        None => ConnectionOutcome::Terminated,
                    }
                }
                Err(error) => {
                    debug!("a connection to {} broke: {error}", connection.resolved);
                    ConnectionOutcome::Broken
                }
            },
            () = address_reused => ConnectionOutcome::Evicted,
        };
        if outcome == ConnectionOutcome::Evicted {
            self.metrics.evicted.increment(1);
            debug!("reset a connection to {}: its pod has gone", connection.resolved);
        }
        connection.record.outcome = outcome;
    }

    fn report_refusal(&self, listener: ListenerKind, destination: &Destination, refusal: &Refusal) {
        self.metrics.record_refusal(listener, refusal);
        self.refusals.record(listener, destination, refusal);
        let Some(service) = refusal.service() else { return };
        self.webhooks.record_arrival(listener, Some(service));
        self.webhooks.record_refusal(service, refusal);
        // The egress listeners give their client the reason. These two can only send RST, so they need an Event.
        if matches!(listener, ListenerKind::Capture | ListenerKind::Sni)
            && let Some(events) = &self.events
            && let Some(service) = self.cluster().load().service(service.key.as_str())
        {
            events.record_refusal(service, refusal);
        }
    }
}

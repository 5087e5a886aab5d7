//! The life of one proxied connection. A listener calls [`Gateway::connect`], and then [`Gateway::forward`].

use std::sync::Arc;

use bytes::Bytes;
use hookway_cluster::status::PathKind;
use tokio::time::Instant;
use tracing::debug;

use super::Gateway;
use super::dialer::{DialPurpose, UpstreamConnection, UpstreamStream};
use super::eviction::EndpointWatch;
use super::listener_kind::ListenerKind;
use super::refusal::Refusal;
use super::replicas::{EndpointId, TimedConnection};
use crate::io::access_log::{AccessRecord, ConnectionOutcome};
use crate::io::copy::{CloseSignals, Copier, CopyOutcome, Movable, TrafficObserver};
use crate::io::destination::{Destination, ResolvedDestination};
use crate::io::limiter::FairPermit;
use crate::io::stream::Stream;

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
    /// Makes the upstream connection for a client that asks for `destination`.
    ///
    /// A refusal has already been counted and reported when this returns, so the listener has only its client to tell.
    pub(crate) async fn connect(
        &self,
        listener: ListenerKind,
        destination: &Destination,
    ) -> Result<ProxiedConnection, Refusal> {
        let started = Instant::now();
        let mut record = self.metrics.connections.start_record(listener.as_str(), destination.clone());
        // The future is boxed so that an open connection does not keep the memory of its dial.
        let dialled = Box::pin(self.dialer.dial(DialPurpose::Client(listener), destination)).await;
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

    /// Copies bytes between `client` and the upstream until the connection ends.
    ///
    /// `first` is what the listener has already read from the client.
    pub(crate) async fn forward(
        &self,
        mut client: impl Stream,
        first: Option<Bytes>,
        mut connection: ProxiedConnection,
    ) {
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
                UpstreamStream::Tunnel { stream, permit } => {
                    copier(Some(permit.urgency())).run(&mut client, first, &mut **stream).await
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

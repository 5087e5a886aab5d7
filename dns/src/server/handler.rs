//! The handling of one query that all transports share: access control, answering, forwarding and metrics.

use std::net::IpAddr;
use std::sync::Arc;

use hickory_proto::op::{Message, ResponseCode};
use hookway_cluster::{Cluster, Snapshot};
use ipnet::IpNet;
use metrics::{Counter, counter};

use crate::answer::{Answer, Client, Pending, Responder, Transport};
use crate::forward::{ExchangeWaiter, ForwardLookup, Forwarder};
use crate::network::is_private;

/// A DNS server for one cluster. Any number of listeners can share it.
pub struct Server {
    pub responder: Responder,
    pub forwarder: Arc<Forwarder>,
    pub cluster: Cluster,
    /// The clients for which names outside the cluster are forwarded. If it is empty, they are loopback and the private
    /// ranges. Every client may ask for the cluster's own names.
    pub allowed: Vec<IpNet>,
}

/// Handles the queries of one transport, and counts its replies.
pub(super) struct QueryHandler {
    pub(super) server: Arc<Server>,
    transport: Transport,
    reply_counters: [(ResponseCode, Counter); CODE_LABELS.len()],
}

/// What a listener must do after [`QueryHandler::handle`].
pub(super) enum Handled {
    /// Send the reply that is now in the buffer.
    Reply,
    /// Pass the query to [`QueryHandler::finish`], which waits for an upstream.
    Forwarded(ForwardedQuery),
    /// Send nothing. Over TCP and TLS, close the connection.
    NoReply,
}

/// A query that waits for an upstream. Its parts are boxed, so that [`Handled`] stays small for all other queries.
pub(super) struct ForwardedQuery {
    pending: Box<Pending>,
    waiter: Box<ExchangeWaiter>,
}

impl QueryHandler {
    pub(super) fn new(server: &Arc<Server>, transport: Transport) -> Arc<Self> {
        let transport_label = match transport {
            Transport::Udp => "udp",
            Transport::Tcp => "tcp",
            Transport::Tls => "tls",
        };
        let reply_counters = CODE_LABELS.map(|(code, label)| {
            (code, counter!("hookway_dns_replies_total", "transport" => transport_label, "code" => label))
        });
        Arc::new(Self { server: server.clone(), transport, reply_counters })
    }

    /// Handles `query` as far as is possible without waiting. Any reply overwrites `reply`.
    pub(super) fn handle(&self, snapshot: &Snapshot, query: &[u8], client_ip: IpAddr, reply: &mut Vec<u8>) -> Handled {
        let Server { responder, forwarder, allowed, .. } = &*self.server;
        let is_allowed = if allowed.is_empty() {
            is_private(client_ip)
        } else {
            allowed.iter().any(|range| range.contains(&client_ip.to_canonical()))
        };
        let client = Client { transport: self.transport, may_recurse: is_allowed && forwarder.has_upstreams() };
        let mut answer = responder.answer(snapshot, query, client, reply);
        if matches!(&answer, Answer::Forward(pending) if !forwarder.has_upstream_for(&pending.question)) {
            // There are upstreams, but only for other zones, so answer as a server that does not forward.
            answer = responder.answer(snapshot, query, Client { may_recurse: false, ..client }, reply);
        }
        let code = match answer {
            Answer::Written(code) => Some(code),
            Answer::Silence => None,
            Answer::Forward(pending) => match forwarder.look_up(&pending.question) {
                ForwardLookup::Cached(message) => pending.finish(Some(message), reply),
                ForwardLookup::Failed => pending.finish(None, reply),
                ForwardLookup::InFlight(waiter) => {
                    return Handled::Forwarded(ForwardedQuery { pending, waiter: Box::new(waiter) });
                }
            },
        };
        let Some(code) = code else { return Handled::NoReply };
        self.count_reply(code);
        Handled::Reply
    }

    /// Waits for the upstream, and returns the reply to a forwarded query, or `None` if it cannot be encoded.
    pub(super) async fn finish(&self, query: ForwardedQuery) -> Option<Vec<u8>> {
        let upstream = query.waiter.answer().await;
        self.encode_reply(*query.pending, upstream)
    }

    /// Returns SERVFAIL for a forwarded query without waiting, for a client that already has too many outstanding.
    pub(super) fn fail(&self, query: ForwardedQuery) -> Option<Vec<u8>> {
        self.encode_reply(*query.pending, None)
    }

    fn encode_reply(&self, pending: Pending, upstream: Option<Message>) -> Option<Vec<u8>> {
        let mut reply = Vec::new();
        let code = pending.finish(upstream, &mut reply)?;
        self.count_reply(code);
        Some(reply)
    }

    fn count_reply(&self, code: ResponseCode) {
        if let Some((_, counter)) = self.reply_counters.iter().find(|(counted, _)| *counted == code) {
            counter.increment(1);
        }
    }
}

/// Every response code that the server sends, with its label in the metric.
const CODE_LABELS: [(ResponseCode, &str); 7] = [
    (ResponseCode::NoError, "NOERROR"),
    (ResponseCode::NXDomain, "NXDOMAIN"),
    (ResponseCode::ServFail, "SERVFAIL"),
    (ResponseCode::Refused, "REFUSED"),
    (ResponseCode::FormErr, "FORMERR"),
    (ResponseCode::NotImp, "NOTIMP"),
    (ResponseCode::BADVERS, "BADVERS"),
];

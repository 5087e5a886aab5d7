//! The handling of one query that all transports share: access control, answering, forwarding and metrics.

use std::net::IpAddr;
use std::sync::Arc;

use hickory_proto::op::{Header, Message, Query, ResponseCode};
use hickory_proto::serialize::binary::{BinDecodable, BinDecoder};
use hookway_cluster::{Cluster, Snapshot};
use ipnet::IpNet;
use metrics::{Counter, counter};
use tracing::{Level, enabled, info};

use crate::answer::{Answer, Client, Pending, Responder, Transport};
use crate::cluster_clients::ClusterClients;
use crate::fast_path::AddressQuery;
use crate::forward::{ExchangeWaiter, ForwardLookup, Forwarder};
use crate::network::is_private;

/// The `tracing` target of the query log. Its lines cost nothing unless the subscriber enables this target.
pub const QUERY_LOG: &str = "dns_query";

/// A DNS server for one cluster. Any number of listeners can share it.
pub struct Server {
    pub responder: Responder,
    pub forwarder: Arc<Forwarder>,
    pub cluster: Cluster,
    /// The clients for which names outside the cluster are forwarded. If it is empty, they are loopback, the private
    /// ranges and the cluster's own pods and nodes. Every client may ask for the cluster's own names.
    pub allowed: Vec<IpNet>,
}

/// Handles the queries of one transport, and counts its replies.
pub(super) struct QueryHandler {
    pub(super) server: Arc<Server>,
    transport: Transport,
    reply_counters: [Counter; CODE_LABELS.len()],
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
    client_ip: IpAddr,
}

impl QueryHandler {
    pub(super) fn new(server: &Arc<Server>, transport: Transport) -> Arc<Self> {
        let transport_label = match transport {
            Transport::Udp => "udp",
            Transport::Tcp => "tcp",
            Transport::Tls => "tls",
        };
        let reply_counters = CODE_LABELS
            .map(|(_, label)| counter!("hookway_dns_replies_total", "transport" => transport_label, "code" => label));
        Arc::new(Self { server: server.clone(), transport, reply_counters })
    }

    /// Handles `query` as far as is possible without waiting. Any reply overwrites `reply`.
    pub(super) fn handle(&self, snapshot: &Snapshot, query: &[u8], client_ip: IpAddr, reply: &mut Vec<u8>) -> Handled {
        let Server { responder, forwarder, .. } = &*self.server;
        let client_ip = client_ip.to_canonical();
        let is_allowed = self.is_allowed(snapshot, client_ip);
        let client = Client { transport: self.transport, may_recurse: is_allowed && forwarder.has_upstreams() };
        let from_cache = |query: &AddressQuery<'_>, reply: &mut Vec<u8>| forwarder.write_cached(query, reply);
        let mut answer = responder.answer_with_cache(snapshot, query, client, reply, from_cache);
        if !is_allowed
            && matches!(answer, Answer::Written(ResponseCode::Refused))
            && self.would_forward(snapshot, query)
        {
            // A client that gets no reply asks again, and by then it may be known as one of the cluster's.
            if self.cluster_clients().is_some_and(ClusterClients::start_reading) {
                return Handled::NoReply;
            }
            forwarder.note_refusal(client_ip);
        }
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
                    return Handled::Forwarded(ForwardedQuery { pending, waiter: Box::new(waiter), client_ip });
                }
            },
        };
        let Some(code) = code else { return Handled::NoReply };
        self.record_reply(code, reply, client_ip);
        Handled::Reply
    }

    /// Waits for the upstream, and returns the reply to a forwarded query, or `None` if it cannot be encoded.
    pub(super) async fn finish(&self, query: ForwardedQuery) -> Option<Vec<u8>> {
        let upstream = query.waiter.answer().await;
        self.encode_reply(*query.pending, upstream, query.client_ip)
    }

    /// Returns SERVFAIL for a forwarded query without waiting, for a client that already has too many outstanding.
    pub(super) fn fail(&self, query: ForwardedQuery) -> Option<Vec<u8>> {
        self.encode_reply(*query.pending, None, query.client_ip)
    }

    /// Whether names outside the cluster are forwarded for the client at `ip`.
    fn is_allowed(&self, snapshot: &Snapshot, ip: IpAddr) -> bool {
        if !self.server.allowed.is_empty() {
            return self.server.allowed.iter().any(|range| range.contains(&ip));
        }
        is_private(ip)
            || !snapshot.slices_listing(ip).is_empty()
            || self.cluster_clients().is_some_and(|clients| clients.contains(ip))
    }

    fn cluster_clients(&self) -> Option<&ClusterClients> {
        self.server.forwarder.cluster_clients.as_ref().filter(|_| self.server.allowed.is_empty())
    }

    /// Whether `query` would be forwarded for a client that is allowed.
    fn would_forward(&self, snapshot: &Snapshot, query: &[u8]) -> bool {
        let client = Client { transport: self.transport, may_recurse: true };
        let answer = self.server.responder.answer(snapshot, query, client, &mut Vec::new());
        matches!(answer, Answer::Forward(pending) if self.server.forwarder.has_upstream_for(&pending.question))
    }

    fn encode_reply(&self, pending: Pending, upstream: Option<Message>, client_ip: IpAddr) -> Option<Vec<u8>> {
        let mut reply = Vec::new();
        let code = pending.finish(upstream, &mut reply)?;
        self.record_reply(code, &reply, client_ip);
        Some(reply)
    }

    /// Counts a reply, and writes its line in the query log.
    fn record_reply(&self, code: ResponseCode, reply: &[u8], client_ip: IpAddr) {
        let Some(index) = CODE_LABELS.iter().position(|(counted, _)| *counted == code) else { return };
        self.reply_counters[index].increment(1);
        if enabled!(target: QUERY_LOG, Level::INFO) {
            let mut decoder = BinDecoder::new(reply);
            let answers = Header::read(&mut decoder).map_or(0, |header| header.counts.answers);
            let query = Query::read(&mut decoder).ok();
            info!(
                target: QUERY_LOG,
                client = %client_ip,
                name = query.as_ref().map(|query| query.name.to_ascii()),
                r#type = query.map(|query| query.query_type.to_string()),
                code = CODE_LABELS[index].1,
                answers,
                "DNS query"
            );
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

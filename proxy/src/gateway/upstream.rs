//! The connection that a dial makes to an endpoint.

use hookway_cluster::PodId;

use crate::io::access_log::UpstreamInfo;
use crate::io::destination::ResolvedDestination;
use crate::io::limiter::FairPermit;
use crate::io::stream::{TcpConnection, TunnelStream};
use crate::tunnel::server::StreamPermit;

/// A connection to an endpoint that has answered and has been sent nothing yet.
pub(super) struct UpstreamConnection {
    pub(super) stream: UpstreamStream,
    pub(super) info: UpstreamInfo,
    pub(super) resolved: ResolvedDestination,
    /// The pod that has the address, if the address is an endpoint of a Service.
    pub(super) pod: Option<PodId>,
    /// Counts the connection against the gateway's connection limit.
    pub(super) permit: FairPermit,
}

/// The byte stream of an [`UpstreamConnection`].
pub(super) enum UpstreamStream {
    /// A socket that the gateway connected itself.
    Direct(TcpConnection),
    /// A stream of a tunnel, whose agent has the socket.
    Tunnel { stream: Box<TunnelStream>, permit: StreamPermit },
}

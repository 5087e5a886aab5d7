//! The running parts of the process on which the admin server reports.

use std::sync::Arc;

use hookway_certs::Certs;
use hookway_cluster::Cluster;
use hookway_injector::Definitions;
use hookway_proxy::{Agent, Gateway};

use super::peers::Peers;

/// Handles to what has been started. A field is `None` if no role of this process uses it.
pub(crate) struct Components {
    pub(crate) cluster: Option<Cluster>,
    pub(crate) gateway: Option<Arc<Gateway>>,
    /// The certificates of the tunnel, the injector and DNS over TLS.
    pub(crate) certs: Option<Certs>,
    /// The certificates of the egress listener.
    pub(crate) egress_certs: Option<Certs>,
    /// The injector's sidecar definitions.
    pub(crate) definitions: Option<Definitions>,
    pub(crate) agent: Option<Arc<Agent>>,
    pub(crate) peers: Option<Peers>,
}

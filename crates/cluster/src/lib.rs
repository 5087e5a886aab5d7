//! Hookway's view of a cluster.
//!
//! Watches ([`Cluster::from_api`]) or files ([`Cluster::from_files`]) feed one [`Snapshot`], which is immutable and
//! replaced as a whole. This crate also owns the connection to the API server ([`api`]), and the small watches and
//! Leases by which hosts coordinate ([`Reflector`], [`membership`]). What several crates must read alike is here too: which
//! writes a webhook sees ([`admission`]), and the marks on Hookway's objects ([`well_known`]).

pub mod admission;
pub mod callers;
pub mod membership;
pub mod status;
pub mod well_known;

mod age;
mod client;
mod deprecated;
mod lenient;
mod model;
mod names;
mod snapshot;

pub use age::data_age;
pub use client::api;
pub use client::events::Events;
pub use client::reflector::Reflector;
pub use client::watch::WatchSpec;
pub use deprecated::*;
pub use model::{
    Call, Caller, Endpoint, Key, Kind, Node, PodId, Port, Protocol, Readiness, Service, ServiceType, Slice,
};
pub use names::{ClusterDomain, is_label};
pub use snapshot::Snapshot;
pub use snapshot::endpoints::{PortEndpoint, PortEndpoints};
pub use snapshot::from_api::WatchOptions;
pub use snapshot::from_files::{InvalidManifest, snapshot_from_text, snapshot_with_relays};
pub use snapshot::store::Cluster;

//! Hookway's view of a Kubernetes cluster, and its client for the API server.
//!
//! - A [`Snapshot`] holds the Services, EndpointSlices and Nodes at one moment, with the calls that the API server
//!   makes to those Services. It is immutable. A [`Cluster`] publishes a new one after each change, which it learns of
//!   from watches ([`Cluster::from_api`]) or from manifests ([`Cluster::from_files`]).
//! - [`api`] connects to the API server and makes single calls. A [`Reflector`] keeps a local copy of a few objects.
//! - [`membership`] has the Leases by which Hookway's processes find each other, and [`roster`] those that list the
//!   agents of each gateway.
//! - [`callers`], [`admission`], [`status`] and [`well_known`] define what several crates must agree on: what the API
//!   server calls, which writes a webhook sees, the `/status` document, and shared names, ports and paths.
//! - [`suspension`] tells which webhooks `hookway suspend` has made the API server skip.

pub mod admission;
pub mod callers;
pub mod membership;
pub mod roster;
pub mod status;
pub mod suspension;
pub mod well_known;

mod age;
mod client;
mod deprecated;
mod lenient;
mod model;
mod names;
mod snapshot;

pub use age::data_age;
pub use client::events::Events;
pub use client::reflector::Reflector;
pub use client::watch::WatchSpec;
pub use client::{api, proxy_env};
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

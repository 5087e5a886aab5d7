//! Hookway's DNS server. It is authoritative for the cluster's names, and forwards all others to upstream resolvers.
//!
//! [`Responder::answer`] turns a query and a snapshot of the cluster into a reply, or into a question for the
//! [`Forwarder`]. The UDP, TCP and TLS listeners of a [`Server`] only move bytes to and from those two. All transports
//! therefore give the same answers, and a query for a cluster name never waits behind a forwarded one.

#[cfg(any(test, fuzzing))]
pub mod fuzz;

mod answer;
mod cluster_clients;
mod deprecated;
mod fast_path;
mod forward;
mod local_names;
mod network;
mod question;
mod records;
mod server;

pub use answer::{Answer, Client, Pending, Responder, Transport};
pub use cluster_clients::ClusterClients;
pub use forward::{Forwarder, ForwarderOptions, TlsRoots, Upstream, Upstreams};
pub use local_names::{LocalNames, Rewrite};
pub use records::ZoneOptions;
pub use server::{QUERY_LOG, Server, Sockets};

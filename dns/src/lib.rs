//! DNS: the cluster's own names, and forwarding for all others.
//!
//! [`Responder::answer`] turns a query and a snapshot into a reply, or into a question for an upstream. The UDP, TCP
//! and TLS servers only move bytes to and from it, so they cannot disagree, and a cluster name never waits for another.

#[cfg(any(test, fuzzing))]
pub mod fuzz;

mod answer;
mod fast_path;
mod forward;
mod network;
mod records;
mod server;

pub use answer::{Answer, Client, Pending, Responder, Transport};
pub use forward::{Forwarder, Upstream, Upstreams};
pub use records::ZoneOptions;
pub use server::{Server, Sockets};

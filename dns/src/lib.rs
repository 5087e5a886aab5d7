//! DNS for Service names.
//!
//! [`Responder::answer`] turns a query and a snapshot into a reply. The UDP and TCP servers only move bytes to and
//! from it, so the two cannot disagree.

mod answer;
mod records;
mod server;

pub use answer::{Responder, Transport};
pub use server::{Sockets, start};

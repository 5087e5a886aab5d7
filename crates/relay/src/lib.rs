//! Pointing webhooks at the relay entrance, for control planes that can dial only node addresses.
//!
//! Each [`RelayReplica`] proves with a `canary` that the API server reaches it, and then announces itself in a Lease. One of
//! them is the `leader`, and runs the `controller`. For each Service, `plan` gives the next step towards this, and
//! `writer` takes it:
//!
//! 1. The Service gains a port whose target no pod has.
//! 2. An EndpointSlice of ours gives that port the relays' addresses.
//! 3. The webhooks, CRDs and APIServices that use the Service call that port.
//!
//! The API server then dials a node, and still asks for the Service's name. Undoing it, as [`restore`] does, goes
//! the other way.

mod canary;
mod controller;
mod deadlock;
mod deprecated;
mod leader;
mod objects;
mod plan;
mod replica;
mod uninstall;
mod work_queue;
mod writer;

pub use deprecated::*;
pub use replica::{RelayOptions, RelayReplica};
pub use uninstall::restore;

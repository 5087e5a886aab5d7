//! The relay's controller, which repoints webhooks at Hookway for control planes that can dial only node addresses.
//!
//! The relay runs as several replicas on the host network. Each [`RelayReplica`] proves with a `canary` that the API
//! server can reach it, and then publishes its address in a Lease (`members`). One replica is elected `leader` and runs
//! the `controller`. For each Service, `plan` gives the next step towards the following state, and `writer` takes it:
//!
//! 1. The Service gains a port whose `targetPort` no pod has.
//! 2. An EndpointSlice of the controller's lists the replicas' addresses for that port.
//! 3. The webhooks, CRDs and APIServices that use the Service call that port.
//!
//! The API server then dials a replica's node, and still sends the Service's name as the SNI. The SNI listener in
//! `hookway-proxy` reads that name and forwards the connection to a pod. [`restore`] undoes the steps in reverse order.

mod canary;
mod controller;
mod deadlock;
mod deprecated;
mod leader;
mod members;
mod objects;
mod patch;
mod plan;
mod replica;
mod slices;
mod uninstall;
mod work_queue;
mod writer;

pub use deprecated::*;
pub use replica::{RelayOptions, RelayReplica};
pub use uninstall::restore;

//! The service proxy, and the agent through which it reaches the pods on a node.
//!
//! A [`Gateway`] accepts the API server's connections, finds the endpoints of the destination that each one asks for,
//! and connects to one of them, either directly or through the tunnel that an [`Agent`] has dialled to its
//! [`TunnelListener`]. It copies the bytes untouched, so TLS runs from the API server to the webhook.
//!
//! | Module | Holds |
//! |---|---|
//! | `inbound` | The listeners that the API server connects to: capture, egress and SNI |
//! | `gateway` | Routing, dialling and health checks. Start here: its documentation follows one webhook call |
//! | `tunnel` | The protocol between a gateway and an agent, and the gateway's end of it |
//! | `agent` | The agent, which is the other end |
//! | `io` | What both ends use: streams, copying, dialling, limits and the access log |
//!
//! Outside tests, `inbound` uses `gateway`, `gateway` and `agent` use `tunnel`, and all of them use `io`.

#[cfg(any(test, fuzzing))]
pub mod fuzz;

mod agent;
mod deprecated;
mod gateway;
mod inbound;
mod io;
mod tunnel;

pub use agent::{Agent, AgentOptions, Proof, introduce_gateways};
pub use deprecated::*;
pub use gateway::{Gateway, GatewayOptions, MoveOptions, RouteMode, WebhookCheck, WebhookFigures};
pub use inbound::capture::{Capture, CaptureError, CaptureOptions, CaptureScope, CaptureUsers, find_nft};
pub use inbound::egress::{EgressSocket, serve_egress_listener};
pub use inbound::sni::{SniAssignments, SniListener};
pub use io::access_log::ACCESS_LOG;
pub use io::data_path::DataPath;
pub use io::deny_list::DenyList;
pub use io::dial::Mark;
pub use io::stream::TunnelBudget;
pub use tunnel::MAX_STREAMS;
pub use tunnel::server::TunnelListener;

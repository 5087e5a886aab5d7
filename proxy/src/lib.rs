//! The service proxy, and the agent that it reaches workers through.
//!
//! A connection comes in by an *entrance* ([`Capture`], [`EgressSocket`], [`serve_egress_listener`],
//! [`RelayEntrance`]), is matched to a *target* that the cluster vouches for (`route`), and leaves by a *path*
//! (`paths`): a tunnel that an [`Agent`] dialled to the [`TunnelListener`], or a direct dial. Its bytes are passed on
//! untouched (`carry`), so TLS runs from the API server to the webhook.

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
pub use gateway::attempts::RouteMode;
pub use gateway::health_check::WebhookCheck;
pub use gateway::{Gateway, GatewayOptions};
pub use inbound::capture::{Capture, CaptureError, CaptureOptions, CaptureScope, CaptureUsers};
pub use inbound::egress::{EgressSocket, serve_egress_listener};
pub use inbound::sni::RelayEntrance;
pub use io::access_log::ACCESS_LOG;
pub use io::deny_list::DenyList;
pub use io::dial::Mark;
pub use io::stream::TunnelBudget;
pub use tunnel::server::TunnelListener;
pub use tunnel::{ADDRESS_ANNOTATION, GATEWAY_ROLE, MAX_STREAMS};

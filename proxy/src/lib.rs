//! The service proxy, and the agent that it reaches workers through.
//!
//! A connection comes in by an *entrance* ([`Capture`], [`EgressSocket`], [`serve_egress_listener`],
//! [`RelayEntrance`]), is matched to a *target* that the cluster vouches for (`route`), and leaves by a *path*
//! (`paths`): a tunnel that an [`Agent`] dialled to the [`TunnelListener`], or a direct dial. Its bytes are passed on
//! untouched (`carry`), so TLS runs from the API server to the webhook.

#[cfg(any(test, fuzzing))]
pub mod fuzz;

mod access;
mod agent;
mod capture;
mod carry;
mod data_path;
mod destination;
mod dial;
mod egress;
mod gateway;
mod guard;
mod holds;
mod limiter;
mod paths;
mod pods;
mod refusal;
mod relay;
mod report;
mod route;
mod stream;
mod tunnel;
mod webhooks;

pub use access::ACCESS_LOG;
pub use agent::{Agent, AgentOptions, Proof, introduce_gateways};
pub use capture::{Capture, CaptureError, CaptureOptions, CaptureScope, CaptureUsers};
pub use dial::Mark;
pub use egress::{EgressSocket, serve_egress_listener};
pub use gateway::{Gateway, GatewayOptions};
pub use guard::Guard;
pub use paths::RouteMode;
pub use relay::RelayEntrance;
pub use stream::Budget;
pub use tunnel::{ADDRESS_FACT, MAX_STREAMS, ROLE as GATEWAY_ROLE, TunnelListener};
pub use webhooks::WebhookCheck;

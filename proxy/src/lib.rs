//! The service proxy.
//!
//! A connection comes in by an *entrance* ([`Capture`], [`EgressSocket`]), is matched to a *target* that the cluster
//! vouches for (`route`, a pure function of the snapshot), and leaves by a *path* (`dial`). Its bytes are passed on
//! untouched (`relay`), so TLS runs from the API server to the webhook.

mod capture;
mod destination;
mod dial;
mod egress;
mod gateway;
mod guard;
mod holds;
mod pods;
mod refusal;
mod relay;
mod report;
mod route;
mod stream;

pub use capture::{Capture, CaptureError, CaptureOptions, CaptureScope, CaptureUsers};
pub use dial::Mark;
pub use egress::EgressSocket;
pub use gateway::{Gateway, GatewayOptions};
pub use guard::Guard;

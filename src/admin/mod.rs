//! The admin server, which reports the process's health, readiness, metrics and status. It changes nothing.

mod components;
mod metrics;
mod peers;
mod server;
mod suspensions;

pub(crate) use self::components::Components;
pub(crate) use self::metrics::Metrics;
pub(crate) use self::peers::Peers;
pub(crate) use self::server::{AdminListeners, AdminServer};
pub(crate) use self::suspensions::Suspensions;

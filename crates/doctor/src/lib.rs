//! The doctor: why an API server cannot call its webhooks and aggregated APIs. It changes nothing.
//!
//! [`examine`] reads the cluster (`inventory`) and the local API server's settings (`api_server`), and works out the
//! dials that it would make (`plan`). It makes them all at once (`network`), or has the API server make them
//! (`remote`). The rest is pure: `walk` judges each webhook, `checks` the cluster as a whole, and [`Report`] words it.

mod advice;
mod api_server;
mod certificate;
mod checks;
mod deprecated;
mod diagnose;
mod dial_plan;
mod examination;
mod finding;
mod host;
mod instance;
mod inventory;
mod probe;
mod report;
mod source;
mod symptom;
mod webhook;

pub use api_server::ApiServer;
pub use deprecated::*;
pub use examination::{Options, ProbeProgress, examine};
pub use finding::{Code, Finding, Severity};
pub use report::Report;
pub use source::ObjectSource;

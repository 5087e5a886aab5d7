//! The doctor finds out why an API server cannot call its webhooks and aggregated APIs. It changes nothing.
//!
//! [`examine`] works in these steps:
//!
//! 1. `inventory` reads the cluster's objects, and `api_server` reads the settings of the API server on this host.
//! 2. `dial_plan` works out which addresses the API server would dial for each webhook.
//! 3. `probe` has each API server call the webhook, which gives the verdict. Where it can, it also makes those dials
//!    itself, which explains the verdict. All that was learnt is then collected in `observations`.
//! 4. `checks` looks for problems in the observations. **A new check goes there**; see `checks/mod.rs`.
//! 5. `advice` adds to each problem what it breaks and how to fix it, which makes it a finding.
//! 6. [`Report`] formats the findings as text or as JSON.
//!
//! `diagnose` runs steps 4 and 5 for one webhook. It does no I/O, so it can be tested without a cluster.

mod advice;
mod agent_examination;
mod api_server;
mod call_stage;
mod certificate;
mod checks;
mod deprecated;
mod diagnose;
mod dial_plan;
mod examination;
mod finding;
mod fixes;
mod host;
mod inventory;
mod kubelets;
mod names;
mod observations;
mod probe;
mod problem;
mod refusal;
mod report;
mod sidecars;
mod source;
mod symptom;
mod text;
mod webhook;

pub use agent_examination::examine_agent;
pub use api_server::ApiServer;
pub use deprecated::*;
pub use examination::{Options, examine, examine_named};
pub use finding::Severity;
pub use kubelets::{UnreachableKubelet, unreachable_kubelets};
pub use probe::ProbeProgress;
pub use report::{Report, TextStyle};
pub use sidecars::SidecarReport;
pub use source::ObjectSource;

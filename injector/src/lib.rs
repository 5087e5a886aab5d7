//! The sidecar injector.
//!
//! [`patch`] decides what a pod gains from a [`Catalog`] of definitions. Around it are the admission server, the
//! loading of definitions, and the webhook's registration with the API server.

mod catalog;
mod definition;
mod editor;
mod patch;
mod registration;
mod review;
mod server;

pub use catalog::{Catalog, Definitions};
pub use patch::{Outcome, patch};
pub use registration::Registration;
pub use server::Injector;

/// On a pod: the definitions that it asks for, separated by commas.
const INJECT_ANNOTATION: &str = "hookway.dev/inject";

/// Pods here are never injected, so that the cluster and Hookway can always start.
fn excluded_namespaces(own: &str) -> [&str; 4] {
    ["kube-node-lease", "kube-public", "kube-system", own]
}

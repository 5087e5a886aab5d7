//! The sidecar injector.
//!
//! [`decide`] works out what a pod gains from a [`Catalog`] of definitions. Around it are the admission server, the
//! loading of definitions from files and ConfigMaps, the webhook's registration, and the same decision made
//! [`offline`] for manifests.

#[cfg(any(test, fuzzing))]
pub mod fuzz;

pub mod offline;

mod admission;
mod catalog;
mod decision;
mod definition;
mod deprecated;
mod patch;
mod registration;
mod sources;

pub use admission::namespaces::default_in as namespace_default;
pub use admission::server::Injector;
pub use admission::tumblr_metrics::{TUMBLR_BUCKETS, TumblrMetrics};
pub use catalog::Catalog;
pub use decision::{Decision, Outcome, PodNamespace, Policy, Skip, decide, lacks_sidecar};
pub use deprecated::*;
pub use registration::{InjectorService, Registration};
pub use sources::{ConfigMapScope, Definitions, Teams};

/// On a pod, or as a namespace's default: the definitions to inject, separated by commas, or `false`.
const INJECT_ANNOTATION: &str = "hookway.dev/inject";
/// On a namespace, with the value `enabled`: its default applies.
const NAMESPACE_LABEL: &str = "hookway.dev/injection";

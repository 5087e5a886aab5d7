//! The sidecar injector: a mutating admission webhook that adds containers and settings to new pods.
//!
//! One review passes through these modules:
//!
//! 1. `admission` reads the AdmissionReview. Its server is the [`Injector`].
//! 2. `decision` looks up what the pod asks for in the [`Catalog`], and [`decide`]s whether to inject it.
//! 3. `definition` renders each requested definition, which may be a template, into a sidecar.
//! 4. `patch` adds the sidecars to the pod, and records the changes as a JSON patch.
//!
//! Beside that path, `sources` loads the [`Definitions`] from files and ConfigMaps, and [`Registration`] maintains the
//! MutatingWebhookConfiguration. [`offline`] makes the same decisions for manifests, without a cluster.
//! [`SidecarAudit`] compares running pods with the definitions.
//!
//! The injector is a drop-in replacement for tumblr's k8s-sidecar-injector. "tumblr" in this crate means that project.

#[cfg(any(test, fuzzing))]
pub mod fuzz;

pub mod offline;

mod admission;
mod audit;
mod catalog;
mod decision;
mod definition;
mod deprecated;
mod namespaces;
mod patch;
mod pod;
mod registration;
mod sources;

pub use admission::{Injector, TUMBLR_BUCKETS, TumblrMetrics};
pub use audit::{AuditedPod, SidecarAudit, SidecarState};
pub use catalog::Catalog;
pub use decision::{Decision, Outcome, PodNamespace, Policy, Skip, decide, lacks_sidecar};
pub use deprecated::*;
pub use namespaces::namespace_default;
pub use registration::{InjectorService, Registration};
pub use sources::{ConfigMapScope, Definitions, Teams};

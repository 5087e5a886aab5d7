//! The admission webhook: the HTTP server that API servers call, and the reading and answering of reviews.
//!
//! `server` accepts connections and routes requests. `handler` takes one review from its `body`, through `review` and
//! the decision, to the reply. `memory` bounds what all reviews may allocate together.

mod body;
mod definition_counters;
mod error;
mod handler;
mod memory;
pub(crate) mod partial_pod;
mod review;
mod server;
mod tumblr_metrics;

#[cfg(any(test, fuzzing))]
pub(crate) use self::review::AdmissionReview;
pub use self::server::Injector;
pub use self::tumblr_metrics::{TUMBLR_BUCKETS, TumblrMetrics};

/// The URL path for pods that ask for a sidecar by an annotation of their own.
pub(crate) const MUTATE_PATH: &str = "/mutate";
/// The URL path for pods that ask for nothing, in a namespace that is labelled for injection.
pub(crate) const MUTATE_DEFAULT_PATH: &str = "/mutate/default";
/// The URL path for pods that the `autoInject` of a definition selects.
pub(crate) const MUTATE_SELECTED_PATH: &str = "/mutate/selected";

//! The admission webhook: the HTTP server that API servers call, and what it needs to read and answer a review.

mod body;
mod memory;
pub(crate) mod namespaces;
pub(crate) mod partial_pod;
pub(crate) mod review;
pub(crate) mod server;
pub(crate) mod tumblr_metrics;

//! The cluster's certificate authority, and the [`CertState`] that every role reads its TLS settings from.
//!
//! The CA is a few named PEM files, kept in a Secret or a folder ([`Source`]). [`Certs::start`] follows them, issues
//! this process's certificates, and renews those by the wall clock. Their keys exist only in memory.

mod authority;
mod folder;
mod inspect;
mod keeper;
mod secret;
mod source;
mod state;

pub use inspect::{Validity, fingerprint};
pub use keeper::Wanted;
pub use source::Source;
pub use state::{CertState, Certs};

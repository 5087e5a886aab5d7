//! The cluster's certificate authority, and the [`CertState`] that every role reads its TLS settings from.
//!
//! The CA is a few named PEM files, kept in a Secret or a folder ([`CertStore`]). [`Certs::start`] follows them, issues
//! this process's certificates, renews those by the wall clock, and moves a [`rotation`] along. Agents hold no CA, only
//! a [`Identity`] that a gateway issued and the [`TrustBundle`] to check gateways with.

pub mod published;
pub mod rotation;
pub mod tls;

mod authority;
mod deprecated;
mod identity;
mod manager;
mod state;
mod store;
mod trust;
mod x509;

pub use authority::{Authority, throwaway_server};
pub use deprecated::*;
pub use identity::{Identity, KeyAndCsr, Subject};
pub use manager::Coordination;
pub use state::{CertOptions, CertState, Certs, VerifiedAgent};
pub use store::{CaKind, CertStore};
pub use tls::unverified::unverified_client;
pub use trust::{Root, TrustBundle};
pub use x509::{Validity, fingerprint, rfc3339};

//! Hookway's certificate authority (CA), and the TLS settings that every role reads.
//!
//! The CA is a few PEM files in a [`CertStore`], which is a Secret or a directory. [`Certs::start`] starts a task that
//! watches the store, issues and renews this process's leaf certificates, and advances any [`rotation`] of the CA. The
//! task publishes the result as a [`CertState`], which the roles read through the [`Certs`] handle.
//!
//! An agent has no CA. It has an [`Identity`] that a gateway issued to it, and a [`TrustBundle`] with which it verifies
//! gateways. Gateways keep that bundle up to date in a ConfigMap ([`published`]).

pub mod published;
pub mod rotation;
pub mod tls;

mod authority;
mod ca_files;
mod coordinator;
mod crypto;
mod deprecated;
mod identity;
mod leaves;
mod manager;
mod signer;
mod state;
mod store;
mod trust;
mod x509;

pub use authority::{Authority, throwaway_server};
pub use coordinator::Coordination;
pub use crypto::fingerprint;
pub use deprecated::*;
pub use identity::{Identity, KeyAndCsr, Subject};
pub use state::{CertOptions, CertState, Certs, VerifiedAgent};
pub use store::{CaKind, CertStore};
pub use tls::unverified::unverified_client;
pub use trust::{Root, TrustBundle};
pub use x509::{Validity, rfc3339};

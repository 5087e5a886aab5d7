//! The listeners by which the API server's connections reach a gateway.

pub(crate) mod capture;
pub(crate) mod egress;
pub(crate) mod sni;

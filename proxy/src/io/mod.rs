//! What a gateway and an agent both need in order to dial an address and to copy a connection's bytes.

pub(crate) mod access_log;
pub(crate) mod copy;
pub(crate) mod data_path;
pub(crate) mod deny_list;
pub(crate) mod destination;
pub(crate) mod dial;
pub(crate) mod limiter;
pub(crate) mod stream;

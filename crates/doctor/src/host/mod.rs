//! The network settings of the host that the doctor runs on. They explain why a lookup or a dial failed.

pub(crate) mod resolver;
pub(crate) mod routes;

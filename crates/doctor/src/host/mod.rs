//! The host that the doctor runs on: its network settings and its Hookway. They explain why a lookup or a dial failed.

pub(crate) mod local_hookway;
pub(crate) mod resolver;
pub(crate) mod routes;

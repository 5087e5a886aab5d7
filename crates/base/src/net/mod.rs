//! Listening, accepting and dialling.

pub mod accept;
pub mod handover;
pub mod happy_eyeballs;
pub mod http;
pub mod socket_store;

//! Listening, accepting and dialling.
//!
//! A listener is opened through [`socket_store`], which may get it from systemd or, by a [`handover`], from a process
//! that is stopping. [`accept`] runs its accept loop, and [`http`] serves or calls HTTP on one connection.
//! [`happy_eyeballs`] dials the first of several addresses to answer.

pub mod accept;
pub mod handover;
pub mod happy_eyeballs;
pub mod http;
pub mod socket_store;

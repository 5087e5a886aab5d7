//! Faults that no dial shows.

pub(crate) mod deadlock;
pub(crate) mod flags;
pub(crate) mod injection;
pub(crate) mod installation;

//! One module for each value of `--role`. Each turns the settings into the options of that role's crate, and starts it.

pub(super) mod agent;
pub(super) mod dns;
pub(super) mod injector;
pub(super) mod proxy;

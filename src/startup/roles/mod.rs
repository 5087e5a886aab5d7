//! Starting each `--role`.

mod agent;
mod dns;
mod injector;
mod proxy;

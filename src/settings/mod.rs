//! The operator's settings.
//!
//! `flags.rs` declares every setting as a flag. `layers.rs` turns environment variables and the configuration file into
//! those flags, and `tumblr.rs` does so for the command line of tumblr's injector. clap then parses them all.
//! `for_installer.rs` lends that parser to the installer.

mod flags;
mod for_installer;
pub(crate) mod layers;
pub(crate) mod repeated;
mod tumblr;
pub(crate) mod values;

pub(crate) use self::flags::Settings;
pub(crate) use self::for_installer::FlagParser;
pub(crate) use self::values::{GatewayAddress, HostPort, ListenAddress, LogFormat, OrOff, OwnPod, Role};

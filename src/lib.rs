//! The `hookway` binary. The work of each role is done by the other crates, and this one puts them together.
//!
//! - `settings` reads the flags, the environment and the configuration file.
//! - `startup` binds the listeners, starts the chosen roles, and drains them at a signal.
//! - `admin` serves health, readiness, metrics and status.
//! - `commands` has the subcommands, which run in place of `startup`.

mod admin;
mod commands;
mod data_path;
mod exit;
mod logging;
mod settings;
mod startup;

use std::process::ExitCode;

use clap::CommandFactory;
use hookway_base::net::socket_store;
use tokio::runtime::Runtime;

use crate::commands::Cli;

/// Runs the program, and returns its exit code. Only `src/main.rs` is meant to call this.
#[doc(hidden)]
pub fn main() -> ExitCode {
    // This changes the environment, so it must come before any thread starts.
    socket_store::inherit();
    let Cli { command, settings } = match Cli::load() {
        Ok(cli) => cli,
        Err(message) => {
            socket_store::release_all();
            return exit::fail(&message, exit::CANNOT_RUN);
        }
    };
    logging::init(&settings);
    for warning in settings::repeated::dropped_files(&Cli::command(), &Vec::from_iter(std::env::args_os())) {
        tracing::warn!("{warning}");
    }
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();

    let runtime = match Runtime::new() {
        Ok(runtime) => runtime,
        Err(error) => return exit::fail(&format!("cannot start threads: {error}"), exit::FAILED),
    };
    let code = match command {
        Some(command) => runtime.block_on(command.run(&settings)),
        None => exit::from_result(runtime.block_on(startup::run(&settings))),
    };
    logging::flush();
    // Dropping the runtime would wait for any name lookup that hangs, and other threads may still use its timers.
    std::mem::forget(runtime);
    code
}

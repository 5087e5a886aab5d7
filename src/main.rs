//! The `hookway` binary: settings, wiring and the admin server. The roles themselves are the other crates.

mod admin;
mod commands;
mod data_path;
mod logging;
mod settings;
mod startup;

use std::process::ExitCode;

use hookway_base::text::one_line;
use tokio::runtime::Runtime;

fn main() -> ExitCode {
    hookway_base::sockets::inherit();
    let settings = match settings::load() {
        Ok(settings) => settings,
        Err(message) => {
            hookway_base::sockets::release_all();
            return fail(&message, 2);
        }
    };
    logging::start(settings.log_format, settings.log_level, settings.access_log);
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();

    let runtime = match Runtime::new() {
        Ok(runtime) => runtime,
        Err(error) => return fail(&format!("cannot start threads: {error}"), 1),
    };
    let code = match &settings.command {
        Some(command) => runtime.block_on(command.run(&settings)),
        None => finish(runtime.block_on(startup::run(&settings))),
    };
    logging::flush();
    // A name look-up that hangs must not hold up the exit, and other threads may be using this runtime's timers.
    std::mem::forget(runtime);
    code
}

fn finish(result: anyhow::Result<()>) -> ExitCode {
    result.map_or_else(|error| fail(&format!("{error:#}"), 1), |()| ExitCode::SUCCESS)
}

fn fail(message: &str, code: u8) -> ExitCode {
    let _ = logging::output().write_all(format!("hookway: {}\n", one_line(message)).as_bytes());
    code.into()
}

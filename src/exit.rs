//! The process's exit codes, and the one line that it prints when it fails.

use std::process::ExitCode;

use hookway_base::text::one_line;

use crate::logging;

/// The exit code for a failure to start or to finish, and for a doctor that has found errors.
pub(crate) const FAILED: u8 = 1;
/// The exit code for a mistake in the settings, and for a doctor that could not examine the cluster.
pub(crate) const CANNOT_RUN: u8 = 2;

/// Turns a result into an exit code, and prints its error if it has one.
pub(crate) fn from_result(result: anyhow::Result<()>) -> ExitCode {
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => fail(&format!("{error:#}"), FAILED),
    }
}

/// Prints `message` as one line on standard error, after any queued log lines, and returns `code`.
pub(crate) fn fail(message: &str, code: u8) -> ExitCode {
    let _ = logging::writer().write_all(format!("hookway: {}\n", one_line(message)).as_bytes());
    code.into()
}

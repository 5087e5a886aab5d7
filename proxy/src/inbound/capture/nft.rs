//! Finds and runs the `nft` program.

use std::ffi::OsStr;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;
use std::{env, io};

use nix::sys::signal::Signal;
use nix::unistd::{AccessFlags, access};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::time::timeout;

use super::error::CaptureError;

/// Returns the `nft` program that capture runs in a process whose `PATH` is `search_path`, or `None` if there is none.
pub fn find_nft(search_path: &OsStr) -> Option<PathBuf> {
    let mut programs = env::split_paths(search_path).map(|dir| dir.join("nft")).chain([FALLBACK_PROGRAM.into()]);
    programs.find(|program| program.is_file() && access(program, AccessFlags::X_OK).is_ok())
}

/// Runs `nft` with `input` on its standard input, and returns its standard output.
pub(super) async fn run(arguments: &[&str], input: &str) -> Result<String, CaptureError> {
    let run_error = |error: io::Error| match error.kind() {
        io::ErrorKind::NotFound => CaptureError::NftMissing,
        _ => CaptureError::Nft(format!("it could not be run: {error}")),
    };
    let spawn = |program| {
        let mut command = Command::new(program);
        command.args(arguments).env("LC_ALL", "C").kill_on_drop(true).process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()
    };
    let mut child = spawn("nft").or_else(|_| spawn(FALLBACK_PROGRAM)).map_err(run_error)?;
    let stdin = child.stdin.take();
    let write_input = async move {
        if let Some(mut stdin) = stdin {
            // If nft stops reading, its own message says why.
            let _ = stdin.write_all(input.as_bytes()).await;
        }
    };
    let Ok(((), output)) = timeout(TIMEOUT, async { tokio::join!(write_input, child.wait_with_output()) }).await else {
        return Err(CaptureError::Nft("it did not finish in time".into()));
    };
    let output = output.map_err(run_error)?;
    if !output.status.success() {
        return Err(exit_error(output.status, &String::from_utf8_lossy(&output.stderr)));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

fn exit_error(status: ExitStatus, stderr: &str) -> CaptureError {
    let first_line = stderr.lines().next().unwrap_or("it gave no reason");
    let message = match status.signal().map(Signal::try_from) {
        Some(Ok(signal @ (Signal::SIGSEGV | Signal::SIGABRT | Signal::SIGBUS | Signal::SIGILL))) => format!(
            "it crashed with {signal}; an nft can crash on rules that a newer one wrote, so upgrade \
             the nftables package"
        ),
        Some(signal) => format!("it was killed by {}", signal.map_or("a signal", Signal::as_str)),
        // nft exits with the same status for every failure, so only its text shows that this one is EPERM.
        None if stderr.contains("Operation not permitted") => return CaptureError::Unprivileged,
        None => format!("{first_line}; capture needs nft 0.9.4 or later, and a kernel with nftables NAT"),
    };
    CaptureError::Nft(message)
}

/// The program to run if no `nft` on `PATH` can be started. An ordinary user's `PATH` often lacks the sbin directories.
const FALLBACK_PROGRAM: &str = "/usr/sbin/nft";
const TIMEOUT: Duration = Duration::from_secs(30);

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn the_first_executable_nft_in_the_search_path_is_found() {
        let root = tempfile::tempdir().unwrap();
        let dir_with_nft = |name: &str, mode: u32| {
            let dir = root.path().join(name);
            fs::create_dir(&dir).unwrap();
            fs::write(dir.join("nft"), "").unwrap();
            fs::set_permissions(dir.join("nft"), Permissions::from_mode(mode)).unwrap();
            dir
        };
        let not_executable = dir_with_nft("not-executable", 0o644);
        let local = dir_with_nft("local", 0o755);
        let later = dir_with_nft("later", 0o755);
        let search_path = env::join_paths([&root.path().join("missing"), &not_executable, &local, &later]).unwrap();
        assert_eq!(find_nft(&search_path), Some(local.join("nft")));
        assert!(find_nft(not_executable.as_os_str()).is_none_or(|found| found.as_os_str() == "/usr/sbin/nft"));
    }

    #[test]
    fn a_crash_of_nft_is_not_blamed_on_the_kernel() {
        let crash = exit_error(ExitStatus::from_raw(Signal::SIGSEGV as i32), "").to_string();
        assert!(crash.starts_with("nft failed: it crashed with SIGSEGV") && !crash.contains("kernel"), "{crash}");
        let kill = exit_error(ExitStatus::from_raw(Signal::SIGKILL as i32), "").to_string();
        assert_eq!(kill, "nft failed: it was killed by SIGKILL");
    }
}

//! Running either this tree's Hookway or a release's.

use std::path::PathBuf;
use std::process::Command;

use hookway_e2e::{Hookway, Host, faketime_library, output, repository_file, setting};
use serde_json::Value;

/// The time on the wall clock when fixtures are recorded. Their certificates have all expired since, so no later date
/// can change a result.
pub(super) const RECORDING_TIME: &str = "2015-01-01 00:00:00";
/// The time on the wall clock when fixtures are opened. Their certificates are then valid, and their Leases live.
pub(super) const OPENING_TIME: &str = "2015-01-01 00:01:00";

/// A binary, and the source that it was built from.
pub(super) struct Version {
    pub(super) binary: PathBuf,
    source: PathBuf,
    clock: Option<&'static str>,
}

impl Version {
    pub(super) fn current() -> Self {
        Self { binary: Hookway::binary(), source: repository_file("").into(), clock: None }
    }

    /// The release that `e2e/compat/release.sh` has built.
    pub(super) fn released() -> Self {
        let source = cache().join(release_name());
        Self { binary: source.join("hookway"), source, clock: None }
    }

    /// The same version, with a wall clock that starts at `time` in each process.
    pub(super) fn at(self, time: &'static str) -> Self {
        Self { clock: Some(time), ..self }
    }

    /// The path of a file in its source.
    pub(super) fn file(&self, name: &str) -> String {
        self.source.join(name).display().to_string()
    }

    pub(super) fn command(&self, host: &Host, flags: &str) -> Command {
        let mut command = Hookway::command_of(&self.binary, host, flags);
        if let Some(time) = self.clock {
            command.env("LD_PRELOAD", faketime_library()).env("FAKETIME", format!("@{time}"));
            command.env("FAKETIME_DONT_FAKE_MONOTONIC", "1").env("TZ", "UTC");
        }
        command
    }

    pub(super) fn start(&self, host: &Host, flags: &str) -> Hookway {
        Hookway::spawn(host, &mut self.command(host, flags))
    }

    /// Runs a subcommand that must succeed, and returns what it printed.
    #[track_caller]
    pub(super) fn run(&self, host: &Host, flags: &str) -> String {
        output(&mut self.command(host, flags)).unwrap_or_else(|error| panic!("hookway {flags}: {error}"))
    }

    /// Runs a subcommand for its JSON, whatever its exit code.
    #[track_caller]
    pub(super) fn json(&self, host: &Host, flags: &str) -> Value {
        let printed = self.command(host, &format!("{flags} -o json")).output().unwrap();
        serde_json::from_slice(&printed.stdout)
            .unwrap_or_else(|_| panic!("hookway {flags}: {}", String::from_utf8_lossy(&printed.stderr)))
    }
}

/// The directory that the scripts in `e2e/compat` fill.
pub(super) fn cache() -> PathBuf {
    setting("LAB_COMPAT_CACHE").expect("LAB_COMPAT_CACHE is not set; run `make compat` or `make fixtures`")
}

pub(super) fn release_name() -> String {
    setting("LAB_RELEASE").expect("LAB_RELEASE is not set; run `make compat` or `make fixtures`")
}

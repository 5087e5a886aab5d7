//! An API server's flags, environment variables, user and view of the file system.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// The settings with which a kube-apiserver runs.
#[derive(Debug, Default)]
pub struct ApiServer {
    /// Where these settings were read: a file's path, or `process` and a PID.
    pub origin: String,
    /// The systemd unit or static pod manifest in which an operator would change the flags.
    pub definition: Option<PathBuf>,
    pub uid: u32,
    pub(crate) gid: u32,
    /// Whether the doctor lacked the privilege to read the process's environment variables.
    pub(crate) is_environment_unreadable: bool,
    pub(super) arguments: Vec<String>,
    pub(super) variables: BTreeMap<String, String>,
    /// A path that is under none of these is the same for the API server and for this process.
    pub(super) mounts: Vec<Mount>,
}

/// A file or directory that the API server sees under a different path than this process does.
#[derive(Debug)]
pub(super) struct Mount {
    /// The path that the API server uses.
    pub(super) mount_path: PathBuf,
    /// The path that this process uses.
    pub(super) host_path: PathBuf,
}

impl ApiServer {
    /// The last value of the flag `--name`. It is `None` if the flag is absent or empty.
    pub fn flag(&self, name: &str) -> Option<&str> {
        self.flag_values(name).last().filter(|value| !value.is_empty())
    }

    /// Whether the API server runs in a pod, and so has its own files and its own `resolv.conf`.
    pub fn is_static_pod(&self) -> bool {
        self.definition.as_ref().is_some_and(|path| path.extension().is_none_or(|extension| extension != "service"))
    }

    /// Every item of a flag that takes a comma-separated list and may be repeated.
    pub(crate) fn list_flag(&self, name: &str) -> impl Iterator<Item = &str> {
        self.flag_values(name).flat_map(|value| value.split(',')).map(str::trim)
    }

    /// The value that `--feature-gates` gives the gate `name`, if it gives one.
    pub(crate) fn feature_gate(&self, name: &str) -> Option<bool> {
        let settings = self.list_flag("feature-gates").filter_map(|setting| setting.split_once('='));
        let (_, value) = settings.filter(|(gate, _)| gate.trim().trim_start_matches("kube:") == name).last()?;
        Some(matches!(value.trim().to_lowercase().as_str(), "true" | "t" | "1"))
    }

    /// Whether `--enable-aggregator-routing` is on, so that a Service's endpoints are dialled and not its ClusterIP.
    pub(crate) fn dials_endpoints(&self) -> bool {
        // A boolean flag never takes its value from the next argument.
        let last_value = self.arguments.iter().rev().find_map(|argument| {
            argument.replace('_', "-").strip_prefix("--enable-aggregator-routing").map(str::to_lowercase)
        });
        matches!(last_value.as_deref(), Some("" | "=true" | "=t" | "=1"))
    }

    /// The value of the environment variable `name`, or else of its lower-case spelling, which is Go's order.
    pub(crate) fn variable(&self, name: &str) -> Option<&str> {
        let non_empty = |name: &str| self.variables.get(name).map(String::as_str).filter(|value| !value.is_empty());
        non_empty(name).or_else(|| non_empty(&name.to_lowercase()))
    }

    /// Translates a path that the API server uses into the path at which this process finds the same file.
    pub(crate) fn host_path(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        let innermost_mount = self
            .mounts
            .iter()
            .filter_map(|mount| Some((mount, path.strip_prefix(&mount.mount_path).ok()?)))
            .min_by_key(|(_, rest)| rest.components().count());
        match innermost_mount {
            Some((mount, rest)) => mount.host_path.components().chain(rest.components()).collect(),
            None => path.into(),
        }
    }

    #[cfg(test)]
    pub(crate) fn for_test(arguments: &str, variables: &[(&str, &str)]) -> Self {
        Self {
            arguments: arguments.split_whitespace().map(Into::into).collect(),
            variables: variables.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect(),
            ..Self::default()
        }
    }

    /// Every value of `--name=value` or `--name value`. The API server accepts `_` for `-` in a flag's name.
    fn flag_values(&self, name: &str) -> impl Iterator<Item = &str> {
        self.arguments.iter().enumerate().filter_map(move |(index, argument)| {
            let (flag, value) = match argument.split_once('=') {
                Some(flag_and_value) => flag_and_value,
                None => (argument.as_str(), self.arguments.get(index + 1)?.as_str()),
            };
            if flag.strip_prefix("--")?.replace('_', "-") == name { Some(value) } else { None }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_are_read_in_each_spelling_that_the_api_server_accepts() {
        let server = ApiServer::for_test("--a=1 --a 2 --b_c=3 --list=x,y --list z --empty=", &[]);
        assert_eq!([server.flag("a"), server.flag("b-c"), server.flag("empty")], [Some("2"), Some("3"), None]);
        assert_eq!(server.list_flag("list").collect::<Vec<_>>(), ["x", "y", "z"]);
        for (arguments, expected) in [
            ("--enable-aggregator-routing --v=2", true),
            ("--enable-aggregator-routing=True", true),
            ("--enable-aggregator-routing=true --enable-aggregator-routing=false", false),
            ("", false),
        ] {
            assert_eq!(ApiServer::for_test(arguments, &[]).dials_endpoints(), expected, "{arguments}");
        }
    }
}

//! Finding the API server on this host, and reading the settings that decide how it dials.
//!
//! The settings come from its running process (`process`), its static pod manifest (`static_pod`) or its systemd unit
//! (`systemd_unit`). `egress` interprets those that send its calls through an egress proxy. `distributions` knows the
//! API servers that a distribution starts in a way of its own. `static_webhooks` reads the webhooks that it loads from
//! files, and `version` knows what differs between releases of Kubernetes.

pub(crate) mod distributions;
pub(crate) mod egress;
pub(crate) mod static_webhooks;
pub(crate) mod version;

mod dialling;
mod process;
mod settings;
mod static_pod;
mod systemd_unit;

use std::path::Path;

use hookway_base::files::{FileError, read_text};

use self::egress::EgressSelections;
pub use self::settings::ApiServer;
use self::settings::Mount;

impl ApiServer {
    /// Finds the API server that runs in this host's network namespace. If none runs, this reads the one that is
    /// defined in a usual location under the directory `root`.
    pub fn find(root: &Path) -> Option<Self> {
        let defined = USUAL_DEFINITIONS.iter().find_map(|path| Self::from_file(&root.join(path)).ok());
        if let Some(mut running) = process::find(&root.join("proc")) {
            running.definition = defined.and_then(|defined| defined.definition);
            return Some(running);
        }
        let mut defined = defined?;
        for Mount { host_path, .. } in &mut defined.mounts {
            *host_path = root.join(host_path.strip_prefix("/").unwrap_or(host_path));
        }
        defined.mounts.push(Mount { mount_path: "/".into(), host_path: root.into() });
        Some(defined)
    }

    /// Reads an API server's settings from its static pod manifest or its systemd unit.
    pub fn from_file(path: &Path) -> Result<Self, FileError> {
        let text = read_with_unix_line_ends(path)?;
        let is_unit = text.lines().any(|line| line.trim() == "[Service]");
        let parsed = if is_unit {
            systemd_unit::parse(&(text + &systemd_unit::read_drop_ins(path)))
        } else {
            static_pod::parse(&text)
        };
        let mut server = parsed.map_err(|problem| FileError::new(path, problem))?;
        server.origin = path.display().to_string();
        server.definition = Some(path.into());
        Ok(server)
    }

    /// Whether the API server's egress configuration sends its calls to Services through Hookway's Unix socket.
    pub fn uses_hookways_socket(&self) -> bool {
        EgressSelections::read(self).cluster.is_hookways_socket()
    }
}

/// Reads a file, and turns every line end into `\n`. Both systemd and YAML also end a line at a lone carriage return.
fn read_with_unix_line_ends(path: &Path) -> Result<String, FileError> {
    Ok(read_text(path)?.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Splits a command line into words as a shell does. If its quotes do not match, it is split at white space.
fn split_words(line: &str) -> Vec<String> {
    shlex::split(line).unwrap_or_else(|| line.split_whitespace().map(Into::into).collect())
}

/// Where kubeadm, RKE2, the hard way and Linux packages define the API server, relative to the root directory.
const USUAL_DEFINITIONS: [&str; 5] = [
    "etc/kubernetes/manifests/kube-apiserver.yaml",
    "var/lib/rancher/rke2/agent/pod-manifests/kube-apiserver.yaml",
    "etc/systemd/system/kube-apiserver.service",
    "usr/lib/systemd/system/kube-apiserver.service",
    "lib/systemd/system/kube-apiserver.service",
];

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_unit_is_read_with_its_drop_ins_and_environment_files() {
        let dir = tempfile::tempdir().unwrap();
        let path = |name: &str| dir.path().join(name);
        let unit = format!(
            "[Service]\r\nEnvironmentFile=-{}\r\n\
             ExecStart=/bin/kube-apiserver \\\r\n  # a comment\r\n  --a=${{A}} \\\r\n  $MORE\r\n\
             User=998\r\n",
            path("flags").display()
        );
        fs::write(path("api.service"), unit).unwrap();
        fs::write(path("flags"), "# flags\nMORE=\"--b=2 --c 3\"\n").unwrap();
        fs::create_dir(path("api.service.d")).unwrap();
        fs::write(path("api.service.d/proxy.conf"), "[Service]\nEnvironment=\"HTTPS_PROXY=http://p:1\" A=1\n").unwrap();

        let server = ApiServer::from_file(&path("api.service")).unwrap();
        assert_eq!(["a", "b", "c"].map(|name| server.flag(name)), [Some("1"), Some("2"), Some("3")]);
        assert_eq!(server.variable("HTTPS_PROXY"), Some("http://p:1"));
        assert_eq!(server.uid, 998);
    }

    #[test]
    fn a_packaged_unit_has_the_operators_drop_ins_and_values_of_several_lines() {
        let root = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(&path, text).unwrap();
            path
        };
        let flags = write("flags", "MORE=\"--a=1\n  --b=2\n\"\nOTHER=3\n");
        write("etc/systemd/system/api.service.d/own.conf", &format!("EnvironmentFile={}", flags.display()));
        let unit = write("usr/lib/systemd/system/api.service", "[Service]\nExecStart=kube-apiserver $MORE");

        let server = ApiServer::from_file(&unit).unwrap();
        assert_eq!([server.flag("a"), server.flag("b"), server.variable("OTHER")], ["1", "2", "3"].map(Some));
        assert!(systemd_unit::parse("ExecStart=k3s server --kube-apiserver-arg=v=2").is_err());
    }

    #[test]
    fn a_unit_whose_lines_end_in_carriage_returns_is_read() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "[Unit]\r[Service]\rExecStart=/bin/kube-apiserver \\\r  --a=1\rUser=998\r").unwrap();
        let server = ApiServer::from_file(file.path()).unwrap();
        assert_eq!(server.flag("a"), Some("1"));
        assert_eq!(server.uid, 998);
    }
}

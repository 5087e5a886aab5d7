//! The lab's network and its shared directory.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::host::Host;
use crate::pki::Pki;
use crate::process::{Process, output};

/// One test's private network, which hosts join, with the CA and the etcd that they share.
pub struct Lab {
    /// The cluster's own CA, which also signs the webhooks' certificates.
    pub pki: Pki,
    pub(crate) etcd: Mutex<Option<Process>>,
}

/// The directory that every host of the lab sees. It is in memory.
pub(crate) const LAB_DIR: &str = "/run/lab";
/// The directory that has one log file for each background process.
pub(crate) const LOGS: &str = "/run/lab/logs";

impl Lab {
    /// Makes the control-plane host `cp-N`, at 10.0.0.1N. Its default route leads nowhere, and it has no route to pods.
    pub fn control_plane_host(&self, number: u8) -> Host {
        Host::new(&format!("cp-{number}"), 10 + number)
    }

    /// Makes the worker `node-N`, at 10.0.0.2N, with no pods yet.
    pub fn bare_worker(&self, number: u8) -> Host {
        Host::new(&format!("node-{number}"), 20 + number)
    }

    /// Makes a worker for the light tier. It owns every address in its pod ranges, so a server there acts as a pod.
    pub fn worker(&self, number: u8) -> Host {
        let host = self.bare_worker(number);
        host.sh(&format!(
            "ip route add local 10.244.{number}.0/24 dev lo
             ip route add local fd00:244:{number}::/64 dev lo
             echo 1 > /proc/sys/net/ipv6/ip_nonlocal_bind"
        ));
        host
    }

    /// The path of `name` in the lab's shared directory.
    pub fn path(&self, name: &str) -> String {
        format!("{LAB_DIR}/{name}")
    }

    /// Writes a file in the lab's shared directory atomically, and returns its path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        write(name, content)
    }

    pub(crate) fn new() -> Self {
        let script = format!(
            "mount -t tmpfs -o mode=755 tmpfs /run
             mkdir -p {LOGS} /run/hookway
             ip link set lo up
             ip link add lab type bridge
             ip address add 10.0.0.1/24 dev lab
             ip address add fd00::1/64 dev lab nodad
             ip link set lab up
             echo 0 | tee /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv6/conf/all/forwarding"
        );
        output(Command::new("sh").args(["-ec", &script])).unwrap();
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
        Self { pki: Pki::new("cluster"), etcd: Mutex::default() }
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if std::thread::panicking() {
            print_logs();
        }
    }
}

/// The path of a file in this repository.
pub fn repository_file(name: &str) -> String {
    format!("{}/../{name}", env!("CARGO_MANIFEST_DIR"))
}

pub(crate) fn write(name: &str, content: impl AsRef<[u8]>) -> String {
    let path = Path::new(LAB_DIR).join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    let mut staged = tempfile::NamedTempFile::new_in(LAB_DIR).unwrap();
    std::io::Write::write_all(&mut staged, content.as_ref()).unwrap();
    staged.persist(&path).unwrap();
    path.display().to_string()
}

/// Prints the last lines of each background process's log, to explain a failure.
pub(crate) fn print_logs() {
    let mut logs: Vec<PathBuf> = fs::read_dir(LOGS).unwrap().map(|entry| entry.unwrap().path()).collect();
    logs.sort();
    for path in logs {
        let log = String::from_utf8_lossy(&fs::read(&path).unwrap()).into_owned();
        let shown =
            if ["hookway", "kubelet"].iter().any(|name| path.to_string_lossy().contains(name)) { 20 } else { 4 };
        for line in log.lines().skip(log.lines().count().saturating_sub(shown)) {
            eprintln!("[{}] {line:.300}", path.file_name().unwrap().display());
        }
    }
}

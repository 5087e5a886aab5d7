//! Real memory limits, from cgroup v1 or v2.

use std::fs;
use std::path::{Path, PathBuf};

use crate::process::Process;

/// A cgroup that limits how much a process may grow. The process leaves it on drop, and it is removed.
///
/// The kernel does not move a running process's charges, so its code and its idle memory do not count.
pub struct MemoryLimit {
    dir: PathBuf,
    /// The test's own cgroup, to which the process is moved back on drop.
    home: PathBuf,
    files: &'static Files,
}

/// The names that differ between the two versions.
struct Files {
    limit: &'static str,
    /// The file in which a zero keeps the process from swapping when it reaches the limit.
    swap: &'static str,
    peak: &'static str,
    events: &'static str,
}

const V1: Files = Files {
    limit: "memory.limit_in_bytes",
    swap: "memory.swappiness",
    peak: "memory.max_usage_in_bytes",
    events: "memory.oom_control",
};
const V2: Files = Files { limit: "memory.max", swap: "memory.swap.max", peak: "memory.peak", events: "memory.events" };

impl MemoryLimit {
    /// Moves `process` into a new cgroup, so that the kernel kills it if it grows by more than `mib`. This needs root.
    pub fn on(process: &Process, mib: usize) -> Self {
        let (home, files) = own_cgroup();
        // In v2, a cgroup that has processes cannot give its children a controller.
        let can_limit = |dir: &&Path| match fs::read_to_string(dir.join("cgroup.subtree_control")) {
            Ok(controllers) => controllers.split_whitespace().any(|name| name == "memory"),
            Err(_) => dir.join(V1.limit).exists(),
        };
        let parent = home.ancestors().find(can_limit).expect("no cgroup here has the memory controller");
        let dir = tempfile::Builder::new().prefix("hookway-test-").tempdir_in(parent);
        let dir = dir.expect("making a cgroup needs root").keep();
        let limit = Self { dir, home, files };
        fs::write(limit.dir.join(files.limit), (mib << 20).to_string()).unwrap();
        // A kernel without swap has no such file.
        if limit.dir.join(files.swap).exists() {
            fs::write(limit.dir.join(files.swap), "0").unwrap();
        }
        fs::write(limit.dir.join(PROCESSES), process.id().to_string()).unwrap();
        limit
    }

    /// Whether a limit covers what the kernel holds for TCP sockets, as it does in v2.
    pub fn counts_tcp_buffers() -> bool {
        own_cgroup().1.limit == V2.limit
    }

    /// Fails if the limit has killed the process.
    #[track_caller]
    pub fn assert_kept(&self) {
        let events = self.read(self.files.events);
        assert!(events.lines().any(|line| line == "oom_kill 0"), "the process ran out of memory: {events}");
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.dir.join(name)).unwrap_or_default()
    }
}

impl Drop for MemoryLimit {
    fn drop(&mut self) {
        // This explains a test that failed on a closed connection.
        let mib = |name| self.read(name).trim().parse::<usize>().unwrap_or(0) >> 20;
        println!("the process grew by {} MiB of the {} allowed", mib(self.files.peak), mib(self.files.limit));
        // A cgroup can be removed only when it is empty, and a process that is dying takes a moment to leave.
        crate::wait::eventually("the cgroup to be removed", || {
            for process in fs::read_to_string(self.dir.join(PROCESSES))?.lines() {
                let _ = fs::write(self.home.join(PROCESSES), process);
            }
            fs::remove_dir(&self.dir)
        });
    }
}

fn own_cgroup() -> (PathBuf, &'static Files) {
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap();
    let path_after = |marker| memberships.lines().find_map(|line| Some(line.split_once(marker)?.1));
    match path_after(":memory:/") {
        Some(path) => (Path::new("/sys/fs/cgroup/memory").join(path), &V1),
        None => (Path::new("/sys/fs/cgroup").join(path_after("0::/").expect("this machine has no cgroups")), &V2),
    }
}

const PROCESSES: &str = "cgroup.procs";

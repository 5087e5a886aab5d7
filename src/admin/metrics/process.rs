//! This process's use of the host, under the names that Prometheus's own clients give it.

use std::fs;

use metrics::gauge;
use nix::sys::resource::{Resource, UsageWho, getrlimit, getrusage};
use nix::sys::time::TimeValLike;
use tokio::runtime::Handle;

/// What cannot be read is left out.
pub(super) fn sample(data_path: &Handle) {
    let tasks = data_path.metrics().num_alive_tasks() + Handle::current().metrics().num_alive_tasks();
    let all = [
        ("process_resident_memory_bytes", resident_bytes()),
        ("process_open_fds", fs::read_dir("/proc/self/fd").ok().map(|open| open.count() as u64)),
        ("hookway_tasks", Some(tasks as u64)),
        ("process_max_fds", getrlimit(Resource::RLIMIT_NOFILE).ok().map(|(soft, _)| soft)),
    ];
    for (name, value) in all.into_iter().filter_map(|(name, value)| Some((name, value?))) {
        gauge!(name).set(value as f64);
    }
}

/// As text, since a recorder's counters hold only whole numbers.
pub(super) fn cpu_time() -> Option<String> {
    const NAME: &str = "process_cpu_seconds_total";
    let usage = getrusage(UsageWho::RUSAGE_SELF).ok()?;
    let seconds = (usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6;
    Some(format!("# HELP {NAME} User and system CPU time.\n# TYPE {NAME} counter\n{NAME} {seconds}\n"))
}

fn resident_bytes() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"))?;
    kib.trim().parse::<u64>().ok().map(|kib| kib << 10)
}

//! This process's use of the host, under the names that Prometheus's own clients give it.

use std::fs;

use hookway_proxy::DataPath;
use metrics::gauge;
use nix::sys::resource::{Resource, UsageWho, getrlimit, getrusage};
use nix::sys::time::TimeValLike;
use tokio::runtime::Handle;

/// Records the process's tasks, memory and file descriptors. A figure that cannot be read is left out.
pub(super) fn sample(data_path: &DataPath) {
    let tasks_of = |runtime: &Handle| runtime.metrics().num_alive_tasks();
    let tasks = data_path.runtimes().iter().map(tasks_of).sum::<usize>() + tasks_of(&Handle::current());
    gauge!("hookway_tasks").set(tasks as f64);
    if let Some(bytes) = resident_bytes() {
        gauge!("process_resident_memory_bytes").set(bytes as f64);
    }
    if let Ok(descriptors) = fs::read_dir("/proc/self/fd") {
        gauge!("process_open_fds").set(descriptors.count() as f64);
    }
    if let Ok((soft_limit, _)) = getrlimit(Resource::RLIMIT_NOFILE) {
        gauge!("process_max_fds").set(soft_limit as f64);
    }
}

/// The metric for CPU time, in Prometheus's text format. It bypasses the recorder, whose counters are whole numbers.
pub(super) fn render_cpu_time() -> Option<String> {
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

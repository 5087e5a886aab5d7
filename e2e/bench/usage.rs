//! What a process has used, as the kernel counts it.

use std::fs;

use hookway_e2e::Process;

/// The CPU time of the process's living threads, including their time in the kernel.
pub(crate) fn cpu_micros(process: &Process) -> f64 {
    cpu_micros_by_thread(process).iter().map(|(_, micros)| micros).sum()
}

/// The name and the CPU time of each living thread.
pub(crate) fn cpu_micros_by_thread(process: &Process) -> Vec<(String, f64)> {
    let read = |thread: fs::DirEntry| {
        let [name, stat] = ["comm", "schedstat"].map(|file| fs::read_to_string(thread.path().join(file)).ok());
        Some((name?.trim().into(), stat?.split(' ').next()?.parse::<f64>().ok()? / 1e3))
    };
    fs::read_dir(format!("/proc/{}/task", process.id())).unwrap().flatten().filter_map(read).collect()
}

/// The CPU time of the process and of the children that it has waited for, at a resolution of 10 ms.
pub(crate) fn cpu_seconds_with_children(process: &Process) -> f64 {
    let stat = fs::read_to_string(format!("/proc/{}/stat", process.id())).unwrap();
    let ticks = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(4);
    ticks.map(|field| field.parse::<f64>().unwrap() / 100.0).sum()
}

/// The resident memory, including the pages of the binary.
pub(crate) fn resident_mb(process: &Process) -> f64 {
    megabytes(process, "VmRSS:")
}

/// The resident memory without file-backed pages, which the kernel can reclaim and which processes share.
pub(crate) fn own_mb(process: &Process) -> f64 {
    megabytes(process, "RssAnon:")
}

pub(crate) fn peak_mb(process: &Process) -> f64 {
    megabytes(process, "VmHWM:")
}

fn megabytes(process: &Process, field: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{}/status", process.id())).unwrap();
    crate::run::number_after(&status, field) * 1024.0 / 1e6
}

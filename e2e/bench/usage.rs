//! What a process has used, as the kernel counts it.

use std::fs;

use hookway_e2e::Process;

/// The time that its living threads have spent on a CPU, in the kernel too.
pub(crate) fn cpu_micros(process: &Process) -> f64 {
    let threads = fs::read_dir(format!("/proc/{}/task", process.id())).unwrap();
    let stats = threads.filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("schedstat")).ok());
    stats.map(|stat| stat.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e3).sum()
}

/// The same with the children that it has waited for, at the resolution of the kernel's ticks of 10 ms.
pub(crate) fn cpu_seconds_with_children(process: &Process) -> f64 {
    let stat = fs::read_to_string(format!("/proc/{}/stat", process.id())).unwrap();
    let ticks = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(4);
    ticks.map(|field| field.parse::<f64>().unwrap() / 100.0).sum()
}

/// With the pages of its binary.
pub(crate) fn resident_mb(process: &Process) -> f64 {
    megabytes(process, "VmRSS:")
}

/// Without the pages of files, which the kernel can take back and which processes share.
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

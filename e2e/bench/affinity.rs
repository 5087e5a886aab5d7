//! Pins programs to chosen cores.

use std::fs;
use std::path::Path;

use hookway_e2e::Host;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

/// Gives each host a core of its own while `work` runs, as two machines would have.
///
/// Waking another core costs more than a proxy's own work on a small message. Without pinning, the results would depend
/// on where the scheduler happens to put each program.
pub(crate) fn pin_each_host<T>(hosts: [&Host; 2], work: impl FnOnce() -> T) -> T {
    let threads = hosts.map(|host| {
        let network = |thread: &Path| fs::read_link(thread.join("ns/net")).ok();
        let own = host.on(|| network(Path::new("/proc/thread-self")));
        let processes =
            fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        processes
            .flat_map(threads_of)
            .filter(|thread| network(Path::new(&format!("/proc/{thread}"))) == own)
            .collect::<Vec<_>>()
    });
    apart(&threads, work)
}

/// Keeps the process `server` on one core while `work`, and what it starts, runs on another.
pub(crate) fn beside<T>(server: u32, work: impl FnOnce() -> T) -> T {
    apart(&[vec![Pid::from_raw(0)], threads_of(server)], work)
}

/// Pins the two groups of threads to different cores while `work` runs.
fn apart<T>(groups: &[Vec<Pid>; 2], work: impl FnOnce() -> T) -> T {
    let all = sched_getaffinity(Pid::from_raw(0)).unwrap();
    let cores: Vec<_> = (0..CpuSet::count()).filter(|core| all.is_set(*core) == Ok(true)).collect();
    // A thread may have ended since it was listed.
    let confine = |threads: &[Pid], set: &CpuSet| {
        for thread in threads {
            let _ = sched_setaffinity(*thread, set);
        }
    };
    for (threads, core) in groups.iter().zip([cores[0], cores[cores.len() - 1]]) {
        let mut one = CpuSet::new();
        one.set(core).unwrap();
        confine(threads, &one);
    }
    let result = work();
    confine(&groups.concat(), &all);
    result
}

fn threads_of(process: u32) -> Vec<Pid> {
    let threads = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten();
    threads.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).map(Pid::from_raw).collect()
}

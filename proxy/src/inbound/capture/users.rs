//! Finds the users that run an API server on this host.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use hookway_base::host::{self, Process};

/// Returns the UIDs that run a kube-apiserver, according to the procfs at `proc`.
///
/// Anyone can give a program that name, in a login session or from cron. So a process counts only if it is outside any
/// login session, and it either belongs to a system user, or runs in a pod or in a unit named after the API server.
pub(super) fn api_server_uids(proc: &Path) -> BTreeSet<u32> {
    let is_daemon = |process: &Process| {
        let cgroup = fs::read_to_string(process.folder.join("cgroup")).unwrap_or_default();
        let is_in_pod_or_own_unit = cgroup.contains("kubepods") || cgroup.contains("apiserver");
        !cgroup.contains("/user.slice") && (is_in_pod_or_own_unit || process.uid < FIRST_REGULAR_UID)
    };
    host::processes_named(proc, "kube-apiserver").filter(is_daemon).map(|process| process.uid).collect()
}

/// The usual `UID_MIN` of login.defs. Lower UIDs belong to system users.
const FIRST_REGULAR_UID: u32 = 1000;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_daemon_of_that_name_counts() {
        let proc = tempfile::tempdir().unwrap();
        for (uid, name, cgroup) in [
            (998, "kube-apiserver", "system.slice/x.service"),
            (1000, "kube-apiserver", "user.slice/kube-apiserver.service"),
            (1001, "kube-apiserver", "system.slice/cron.service"),
            (1002, "kube-apiserver", "system.slice/kube-apiserver.service"),
            (5, "etcd", "system.slice/etcd.service"),
        ] {
            let process = proc.path().join(uid.to_string());
            fs::create_dir(&process).unwrap();
            fs::write(process.join("comm"), format!("{name}\n")).unwrap();
            fs::write(process.join("cgroup"), format!("0::/{cgroup}\n")).unwrap();
            fs::write(process.join("status"), format!("Name:\t{name}\nUid:\t{uid}\t{uid}\t{uid}\t{uid}\n")).unwrap();
        }
        assert_eq!(api_server_uids(proc.path()), [998, 1002].into());
    }
}

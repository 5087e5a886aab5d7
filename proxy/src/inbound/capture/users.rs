//! Whose connections are captured.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use hookway_base::host::{self, Process};

#[derive(Clone, Debug, PartialEq)]
pub enum CaptureUsers {
    /// Root, and whichever user the API server is found to run as.
    RootAndApiServer,
    Only(BTreeSet<u32>),
    Any,
}

impl CaptureUsers {
    /// `None` is everyone.
    pub(super) fn initial_uids(&self) -> Option<BTreeSet<u32>> {
        match self {
            Self::RootAndApiServer => Some([0].into()),
            Self::Only(uids) => Some(uids.clone()),
            Self::Any => None,
        }
    }
}

/// The users that run a kube-apiserver, as `proc` lists them.
///
/// Anyone can give a program that name, in a login session or from cron. So it must be a system user's, or be in a pod
/// or a unit for the API server.
pub(super) fn api_server_uids(proc: &Path) -> BTreeSet<u32> {
    let is_service = |process: &Process| {
        let cgroup = fs::read_to_string(process.folder.join("cgroup")).unwrap_or_default();
        let is_placed = ["kubepods", "apiserver"].iter().any(|word| cgroup.contains(word));
        !cgroup.contains("/user.slice") && (is_placed || process.uid < FIRST_PERSON)
    };
    host::processes_named(proc, "kube-apiserver").filter(is_service).map(|process| process.uid).collect()
}

const FIRST_PERSON: u32 = 1000;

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

//! Reading a running API server's settings from `/proc`.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use hookway_base::host;

use super::distributions::within_kubelite;
use super::settings::{ApiServer, Mount};

/// Finds the API server whose process shares this process's network namespace.
///
/// One in a container with its own network namespace, such as kind's, does not dial from this host, and is ignored.
pub(super) fn find(proc_dir: &Path) -> Option<ApiServer> {
    find_named(proc_dir, "kube-apiserver").or_else(|| within_kubelite(find_named(proc_dir, "kubelite")?))
}

fn find_named(proc_dir: &Path, name: &str) -> Option<ApiServer> {
    let own_namespace = network_namespace(&proc_dir.join("self"))?;
    let process = host::processes_named(proc_dir, name)
        .find(|process| network_namespace(&process.folder) == Some(own_namespace))?;
    let dir = &process.folder;

    let environment = read_nul_terminated(&dir.join("environ"));
    let variables = environment.iter().flatten().filter_map(|entry| entry.split_once('='));
    let root = dir.join("root");
    let mounts = if root.exists() { vec![Mount { mount_path: "/".into(), host_path: root }] } else { Vec::new() };
    Some(ApiServer {
        origin: format!("process {}", dir.file_name()?.display()),
        definition: None,
        uid: process.uid,
        gid: process.gid,
        is_environment_unreadable: environment.is_err(),
        arguments: read_nul_terminated(&dir.join("cmdline")).ok()?,
        variables: variables.map(|(name, value)| (name.into(), value.into())).collect(),
        mounts,
    })
}

/// Identifies a process's network namespace. `net/dev` has one inode for each namespace, and any user may stat it.
fn network_namespace(process_dir: &Path) -> Option<u64> {
    fs::metadata(process_dir.join("net/dev")).ok().map(|file| file.ino())
}

fn read_nul_terminated(path: &Path) -> io::Result<Vec<String>> {
    Ok(String::from_utf8_lossy(&fs::read(path)?).split_terminator('\0').map(String::from).collect())
}

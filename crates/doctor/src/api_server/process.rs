//! Reading a running API server from `/proc`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use hookway_base::host;

use super::ApiServer;

/// One in a container with a network of its own, such as kind's, does not dial from this host.
pub(super) fn find(proc: &Path) -> Option<ApiServer> {
    // Each network namespace has its own inode here, and anyone may look at it.
    let network = |process: &Path| fs::metadata(process.join("net/dev")).ok().map(|file| file.ino());
    let own = network(&proc.join("self"))?;
    let process =
        host::processes_named(proc, "kube-apiserver").find(|process| network(&process.folder) == Some(own))?;

    let words = |file: &str| {
        let bytes = fs::read(process.folder.join(file))?;
        Ok::<_, std::io::Error>(Vec::from_iter(
            String::from_utf8_lossy(&bytes).split_terminator('\0').map(String::from),
        ))
    };
    let (variables, root) = (words("environ"), process.folder.join("root"));
    let pair = |entry: &String| entry.split_once('=').map(|(name, value)| (name.into(), value.into()));
    Some(ApiServer {
        origin: format!("process {}", process.folder.file_name()?.display()),
        definition: None,
        uid: process.uid,
        gid: process.gid,
        hidden: variables.is_err().then(|| "its variables, such as HTTPS_PROXY".into()),
        arguments: words("cmdline").ok()?,
        variables: variables.iter().flatten().filter_map(pair).collect(),
        mounts: Vec::from_iter(root.exists().then(|| ("/".into(), root))),
    })
}

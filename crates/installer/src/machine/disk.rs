//! The file operations beneath [`Machine`](super::Machine). They take real paths, and record nothing.

use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::Path;
use std::{fs, io};

use anyhow::anyhow;
use hookway_base::files::{FileError, write_atomically};

/// Creates a directory with exactly `mode`, whatever the umask. systemd-resolved reads its drop-ins as another user.
pub(super) fn create_dir(path: &Path, mode: u32) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(mode).create(path)?;
    fs::set_permissions(path, fs::Permissions::from_mode(mode))
}

/// Replaces a file atomically. A file that is a mount point, as resolv.conf often is, can only be written in place.
pub(super) fn replace_file(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    match write_atomically(path, content, mode) {
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy => fs::write(path, content),
        result => result,
    }
}

/// The permission bits of a file.
pub(crate) fn file_mode(path: &Path) -> io::Result<u32> {
    Ok(path.metadata()?.mode() & 0o7777)
}

/// The error for a failed change to `path`, with a remedy if there is a usual one.
pub(super) fn change_error(path: &Path, error: &io::Error) -> anyhow::Error {
    let shown = path.display();
    match error.kind() {
        io::ErrorKind::PermissionDenied if error.raw_os_error() == Some(EPERM) => {
            anyhow!("cannot change {shown}: it is not permitted; see whether `lsattr` shows it as immutable")
        }
        io::ErrorKind::PermissionDenied => anyhow!("cannot change {shown}: permission denied; run this with sudo"),
        _ => FileError::io(path, error).into(),
    }
}

const EPERM: i32 = 1;

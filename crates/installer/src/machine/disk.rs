//! The file operations beneath [`Machine`](super::Machine). They take real paths, and record nothing.

use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, fchown};
use std::path::Path;
use std::{fs, io};

use anyhow::anyhow;
use hookway_base::files::{FileError, write_atomically, write_atomically_with};
use rustix::fs::{XattrFlags, fsetxattr, getxattr, listxattr};

/// Creates a directory with exactly `mode`, whatever the umask. systemd-resolved reads its drop-ins as another user.
pub(super) fn create_dir(path: &Path, mode: u32) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(mode).create(path)?;
    fs::set_permissions(path, fs::Permissions::from_mode(mode))
}

/// Replaces a file atomically. A file that is a mount point can only be written in place.
pub(super) fn replace_file(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    match write_atomically(path, content, mode) {
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy => fs::write(path, content),
        result => result,
    }
}

/// Replaces the content of a file, and keeps its mode, its owner and its extended attributes.
///
/// One of those attributes is the SELinux label. A new file gets the label of its directory, and with that label on
/// resolv.conf, NetworkManager may not write to it. The change is atomic, unless the file is a mount point or its
/// attributes cannot be copied.
pub(super) fn replace_content(path: &Path, content: &[u8]) -> io::Result<()> {
    use io::ErrorKind::{PermissionDenied, ResourceBusy, Unsupported};

    let metadata = path.metadata()?;
    let replaced = write_atomically_with(path, file_mode(path)?, |file| {
        file.write_all(content)?;
        fchown(&file, Some(metadata.uid()), Some(metadata.gid()))?;
        copy_extended_attributes(path, file)
    });
    match replaced {
        Err(error) if matches!(error.kind(), ResourceBusy | PermissionDenied | Unsupported) => fs::write(path, content),
        result => result,
    }
}

/// The permission bits of a file.
pub(super) fn file_mode(path: &Path) -> io::Result<u32> {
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

fn copy_extended_attributes(from: &Path, to: &fs::File) -> io::Result<()> {
    let mut names = vec![0_u8; MAX_ATTRIBUTE_BYTES];
    let mut value = vec![0_u8; MAX_ATTRIBUTE_BYTES];
    let length = listxattr(from, &mut names[..])?;
    for name in names[..length].split(|byte| *byte == 0) {
        // The kernel's integrity hashes describe the old content.
        if !matches!(name, b"" | b"security.ima" | b"security.evm") {
            let length = getxattr(from, name, &mut value[..])?;
            fsetxattr(to, name, &value[..length], XattrFlags::empty())?;
        }
    }
    Ok(())
}

/// Linux's limit on the value of an extended attribute, and on the list of a file's attribute names.
const MAX_ATTRIBUTE_BYTES: usize = 64 << 10;
const EPERM: i32 = 1;

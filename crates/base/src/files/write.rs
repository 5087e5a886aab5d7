//! Writing our own files safely.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

/// Replaces `path` so that a crash at any moment leaves the old content or the new, never a mixture.
pub fn write_atomically(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    write_atomically_with(path, mode, |file| file.write_all(content))
}

/// The same, for content that is too large to hold in memory.
pub fn write_atomically_with(
    path: &Path,
    mode: u32,
    write: impl FnOnce(&mut File) -> io::Result<()>,
) -> io::Result<()> {
    let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut file = temporary_file_in(folder)?;
    file.as_file().set_permissions(fs::Permissions::from_mode(mode))?;
    write(file.as_file_mut())?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    File::open(folder)?.sync_all()
}

/// Makes a folder, and any missing parent, that only its owner can enter.
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// First removes those that a killed writer left, which can be large or hold a key.
fn temporary_file_in(folder: &Path) -> io::Result<tempfile::NamedTempFile> {
    let is_abandoned = |entry: &fs::DirEntry| {
        let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
        entry.file_name().as_encoded_bytes().starts_with(TEMPORARY.as_bytes()) && age() > Some(LONGEST_WRITE)
    };
    fs::read_dir(folder)?.flatten().filter(is_abandoned).for_each(|entry| _ = fs::remove_file(entry.path()));
    tempfile::Builder::new().prefix(TEMPORARY).tempfile_in(folder)
}

const TEMPORARY: &str = ".hookway-new-";
const LONGEST_WRITE: Duration = Duration::from_secs(60);

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn an_atomic_write_sets_the_mode_and_leaves_one_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("key");
        fs::write(&path, "old").unwrap();
        let abandoned = File::create(folder.path().join(".hookway-new-killed")).unwrap();
        abandoned.set_modified(std::time::UNIX_EPOCH).unwrap();
        write_atomically(&path, b"new", 0o600).unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"new");
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o600);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}

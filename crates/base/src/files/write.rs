//! Writing Hookway's own files so that a crash cannot leave them half written.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

/// Creates or replaces the file at `path`. A crash at any moment leaves the old content or the new, never a mixture.
pub fn write_atomically(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    write_atomically_with(path, mode, |file| file.write_all(content))
}

/// Creates or replaces the file at `path` atomically, with whatever `write` writes.
///
/// Use this in place of [`write_atomically`] for content that is too large to keep in memory.
pub fn write_atomically_with(
    path: &Path,
    mode: u32,
    write: impl FnOnce(&mut File) -> io::Result<()>,
) -> io::Result<()> {
    let dir = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    remove_abandoned_files(dir)?;
    let mut file = tempfile::Builder::new().prefix(TEMPORARY_PREFIX).tempfile_in(dir)?;
    file.as_file().set_permissions(fs::Permissions::from_mode(mode))?;
    write(file.as_file_mut())?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    // The rename is durable only once the directory has been synced.
    File::open(dir)?.sync_all()
}

/// Creates a directory, and any missing parents, with mode 0700.
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Removes the temporary files of writers that were killed. Such a file can be large, or contain a private key.
fn remove_abandoned_files(dir: &Path) -> io::Result<()> {
    for entry in fs::read_dir(dir)?.flatten() {
        let is_temporary = entry.file_name().as_encoded_bytes().starts_with(TEMPORARY_PREFIX.as_bytes());
        let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
        if is_temporary && age().is_some_and(|age| age > ABANDONED_AFTER) {
            let _ = fs::remove_file(entry.path());
        }
    }
    Ok(())
}

const TEMPORARY_PREFIX: &str = ".hookway-new-";
/// A temporary file that was modified more recently than this may belong to a write that is still going on.
const ABANDONED_AFTER: Duration = Duration::from_secs(60);

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn an_atomic_write_sets_the_mode_and_leaves_one_file() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("key");
        fs::write(&path, "old").unwrap();
        let abandoned = File::create(dir.path().join(".hookway-new-killed")).unwrap();
        abandoned.set_modified(std::time::UNIX_EPOCH).unwrap();
        write_atomically(&path, b"new", 0o600).unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"new");
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o600);
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
    }
}

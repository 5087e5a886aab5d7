//! A CA's files in a directory, which are replaced together or not at all.
//!
//! A write first puts all the new files in one journal file, atomically. Whoever next opens the directory finishes a
//! write that a crash interrupted, so a key is never read together with the wrong certificate.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{io, thread};

use hookway_base::files::{create_private_dir, write_atomically};

use crate::ca_files::{CaFiles, OWN_FILES, TLS_SECRET};

/// A CA's directory, locked with `flock` so that no other Hookway reads or changes it. Dropping this unlocks it.
pub(super) struct LockedDir {
    path: PathBuf,
    /// The files of an interrupted write that still cannot be finished, for example because the disk is full.
    unfinished: Option<CaFiles>,
    _lock: File,
}

impl LockedDir {
    /// Creates the directory if it is absent, locks it, and finishes any interrupted write.
    ///
    /// This blocks for up to 5 seconds while another process has the lock.
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        create_private_dir(path)?;
        let mut dir = Self { path: path.into(), unfinished: None, _lock: acquire_lock(path)? };
        if let Some(journal) = dir.read_file(JOURNAL)? {
            let files = serde_json::from_slice(&journal)?;
            if dir.apply_journal(&files).is_err() {
                dir.unfinished = Some(files);
            }
        }
        Ok(dir)
    }

    /// Reads those of a CA's files that exist.
    pub(super) fn read(&self) -> io::Result<CaFiles> {
        if let Some(files) = &self.unfinished {
            return Ok(files.clone());
        }
        let mut files = CaFiles::new();
        for name in OWN_FILES.into_iter().chain(TLS_SECRET.both()) {
            if let Some(content) = self.read_file(name)? {
                files.insert(name.into(), content);
            }
        }
        Ok(files)
    }

    /// Writes `files`, and removes those of Hookway's own files that are not among them.
    pub(super) fn write(&self, files: &CaFiles) -> io::Result<()> {
        write_atomically(&self.path.join(JOURNAL), &serde_json::to_vec(files)?, 0o600)?;
        self.apply_journal(files)
    }

    /// Makes the directory match `files`, which are the journal's content, and then removes the journal.
    fn apply_journal(&self, files: &CaFiles) -> io::Result<()> {
        for name in OWN_FILES.into_iter().chain(TLS_SECRET.both()) {
            let path = self.path.join(name);
            let mode = if name.ends_with(".key") { 0o600 } else { 0o644 };
            match files.get(name) {
                Some(content) => write_atomically(&path, content, mode)?,
                None if OWN_FILES.contains(&name) && path.exists() => fs::remove_file(path)?,
                None => {}
            }
        }
        fs::remove_file(self.path.join(JOURNAL))
    }

    fn read_file(&self, name: &str) -> io::Result<Option<Vec<u8>>> {
        match fs::read(self.path.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            result => result.map(Some),
        }
    }
}

fn acquire_lock(path: &Path) -> io::Result<File> {
    let dir = File::open(path)?;
    let started = Instant::now();
    loop {
        match dir.try_lock() {
            Ok(()) => return Ok(dir),
            Err(TryLockError::WouldBlock) if started.elapsed() < LOCK_TIMEOUT => thread::sleep(LOCK_RETRY_INTERVAL),
            Err(TryLockError::WouldBlock) => return Err(io::Error::other("another process has it locked")),
            Err(TryLockError::Error(error)) => return Err(error),
        }
    }
}

const JOURNAL: &str = ".journal";
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(5);

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;
    use std::time::SystemTime;

    use super::*;
    use crate::authority::Authority;
    use crate::ca_files::CURRENT;

    #[test]
    fn an_interrupted_write_is_finished_by_the_next_reader() {
        let dir = tempfile::tempdir().unwrap();
        let [old, new] = [(); 2].map(|()| Authority::generate(CURRENT, SystemTime::now()).unwrap());
        LockedDir::open(dir.path()).unwrap().write(&old).unwrap();
        fs::write(dir.path().join(JOURNAL), serde_json::to_vec(&new).unwrap()).unwrap();
        fs::write(dir.path().join("ca.crt"), &new["ca.crt"]).unwrap();

        let in_the_way = dir.path().join("ca.key");
        fs::remove_file(&in_the_way).unwrap();
        fs::create_dir(&in_the_way).unwrap();
        assert!(LockedDir::open(dir.path()).unwrap().read().unwrap() == new, "it opens while nothing can be written");
        fs::remove_dir(in_the_way).unwrap();

        assert!(LockedDir::open(dir.path()).unwrap().read().unwrap() == new);
        assert!(!dir.path().join(JOURNAL).exists());
        assert_eq!(fs::metadata(dir.path().join("ca.key")).unwrap().mode() & 0o777, 0o600);
    }
}

//! The CA's files in a folder, replaced together or not at all.
//!
//! A write first puts all the new files in a journal, in one atomic step. Whoever next opens the folder finishes a
//! write that a crash interrupted, so a key is never seen beside the wrong certificate.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{io, thread};

use hookway_base::files::{create_private_dir, write_atomically};

use crate::authority::{Files, MANAGED, OWN_FILES};

/// A folder that no other process is changing.
pub(crate) struct LockedDir {
    path: PathBuf,
    /// The files of an interrupted write that could not be finished, as on a full disk.
    unfinished: Option<Files>,
    _lock: File,
}

impl LockedDir {
    /// Makes the folder if it is absent.
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        create_private_dir(path)?;
        let lock = File::open(path)?;
        let started = Instant::now();
        while let Err(error) = lock.try_lock() {
            match error {
                TryLockError::WouldBlock if started.elapsed() < LOCK_TIMEOUT => thread::sleep(Duration::from_millis(5)),
                TryLockError::WouldBlock => return Err(io::Error::other("another process has it locked")),
                TryLockError::Error(error) => return Err(error),
            }
        }
        let mut folder = Self { path: path.into(), unfinished: None, _lock: lock };
        if let Some(journal) = folder.read_file(JOURNAL)? {
            folder.unfinished = Some(serde_json::from_slice(&journal)?).filter(|files| folder.apply(files).is_err());
        }
        Ok(folder)
    }

    pub(crate) fn read(&self) -> io::Result<Files> {
        if let Some(files) = &self.unfinished {
            return Ok(files.clone());
        }
        let mut files = Files::new();
        for name in OWN_FILES.into_iter().chain(MANAGED) {
            files.extend(self.read_file(name)?.map(|content| (name.into(), content)));
        }
        Ok(files)
    }

    pub(crate) fn write(&self, files: &Files) -> io::Result<()> {
        write_atomically(&self.path.join(JOURNAL), &serde_json::to_vec(files)?, 0o600)?;
        self.apply(files)
    }

    fn apply(&self, files: &Files) -> io::Result<()> {
        for name in OWN_FILES.into_iter().chain(MANAGED.into_iter().filter(|name| files.contains_key(*name))) {
            let path = self.path.join(name);
            match files.get(name) {
                Some(content) => write_atomically(&path, content, if name.ends_with(".key") { 0o600 } else { 0o644 })?,
                None if path.exists() => fs::remove_file(path)?,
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

const JOURNAL: &str = ".journal";
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;
    use std::time::SystemTime;

    use super::*;
    use crate::authority::{Authority, CURRENT};

    #[test]
    fn a_write_cut_short_is_finished_by_the_next_reader() {
        let folder = tempfile::tempdir().unwrap();
        let [old, new] = [(); 2].map(|()| Authority::generate(CURRENT, SystemTime::now()).unwrap());
        LockedDir::open(folder.path()).unwrap().write(&old).unwrap();
        fs::write(folder.path().join(JOURNAL), serde_json::to_vec(&new).unwrap()).unwrap();
        fs::write(folder.path().join("ca.crt"), &new["ca.crt"]).unwrap();

        let in_the_way = folder.path().join("ca.key");
        fs::remove_file(&in_the_way).and_then(|()| fs::create_dir(&in_the_way)).unwrap();
        assert!(
            LockedDir::open(folder.path()).unwrap().read().unwrap() == new,
            "it opens while nothing can be written"
        );
        fs::remove_dir(in_the_way).unwrap();

        assert!(LockedDir::open(folder.path()).unwrap().read().unwrap() == new);
        assert!(!folder.path().join(JOURNAL).exists());
        assert_eq!(fs::metadata(folder.path().join("ca.key")).unwrap().mode() & 0o777, 0o600);
    }
}

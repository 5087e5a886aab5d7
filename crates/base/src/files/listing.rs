//! Finding users' files, and following their changes.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::FileError;

/// The YAML and JSON files under some paths, each with enough to tell that it has changed.
#[derive(Clone, Default, PartialEq)]
pub struct Listing(BTreeMap<PathBuf, Stamp>);

impl Listing {
    /// Lists `roots`. A file is taken whatever its name; folders are searched, leaving out hidden entries.
    pub fn of(roots: &[PathBuf]) -> Result<Self, FileError> {
        let mut listing = Self::default();
        for root in roots {
            listing.add(root, 0)?;
        }
        Ok(listing)
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.0.keys().map(PathBuf::as_path)
    }

    pub fn contains(&self, path: &Path) -> bool {
        self.0.contains_key(path)
    }

    /// Whether `path` is as it was in `earlier`.
    pub fn is_unchanged(&self, path: &Path, earlier: &Self) -> bool {
        self.0.get(path) == earlier.0.get(path)
    }

    fn add(&mut self, path: &Path, depth: usize) -> Result<(), FileError> {
        let metadata = match fs::metadata(path) {
            Ok(metadata) => metadata,
            // A dangling link, or a file that was removed after its folder was read.
            Err(error) if depth > 0 && error.kind() == io::ErrorKind::NotFound => return Ok(()),
            Err(error) => return Err(FileError::io(path, &error)),
        };
        if !metadata.is_dir() {
            if depth == 0 || (metadata.is_file() && is_yaml_or_json(path)) {
                // A pipe can be read only once, so it never counts as changed.
                let stamp = metadata.is_file().then(|| (metadata.ino(), metadata.ctime(), metadata.ctime_nsec()));
                self.0.insert(path.into(), stamp);
            }
            return Ok(());
        }
        if depth == MAX_DEPTH {
            return Err(FileError::new(path, "folders are nested too deeply; look for a link to a parent folder"));
        }
        for entry in fs::read_dir(path).map_err(|error| FileError::io(path, &error))? {
            let entry = entry.map_err(|error| FileError::io(path, &error))?;
            if !entry.file_name().as_encoded_bytes().starts_with(b".") {
                self.add(&entry.path(), depth + 1)?;
            }
        }
        Ok(())
    }
}

/// Calls `changed`, on a thread of its own, whenever the files under `roots` differ from `current`.
///
/// Polling sees the link swaps of mounted ConfigMaps and works on any file system. A change counts once two polls
/// agree, so that a file is not read halfway through being saved.
pub fn follow(
    roots: Vec<PathBuf>,
    current: Listing,
    mut changed: impl FnMut(Result<&Listing, &FileError>) + Send + 'static,
) {
    let polling = move || {
        let mut reported = Ok(current);
        let mut previous = reported.clone();
        loop {
            std::thread::sleep(POLL_INTERVAL);
            let now = Listing::of(&roots);
            // With no descriptor to spare, the files could not be read, and the change would be lost.
            if now == previous && now != reported && File::open("/dev/null").is_ok() {
                changed(now.as_ref());
                reported = now.clone();
            }
            previous = now;
        }
    };
    crate::supervisor::spawn_thread("files", polling).expect("the process can start a thread");
}

fn is_yaml_or_json(path: &Path) -> bool {
    path.extension().is_some_and(|found| ["yaml", "yml", "json"].iter().any(|known| found.eq_ignore_ascii_case(known)))
}

/// A file's inode and the time of its last change.
type Stamp = Option<(u64, i64, i64)>;

const MAX_DEPTH: usize = 16;
const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_folder_gives_its_visible_yaml_and_json() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name: &str| folder.path().join(name);
        for name in ["sub", "..data"] {
            fs::create_dir(at(name)).unwrap();
        }
        for name in ["a.yaml", "b.YML", "sub/c.json", "notes.txt", "a.yaml~", ".a.yaml", "..data/a.yaml"] {
            fs::write(at(name), "").unwrap();
        }
        symlink("gone", at("dangling.yaml")).unwrap();
        let listing = Listing::of(&[folder.path().into()]).unwrap();
        assert_eq!(listing.paths().collect::<Vec<_>>(), ["a.yaml", "b.YML", "sub/c.json"].map(at));

        symlink("..", at("sub/loop")).unwrap();
        assert!(Listing::of(&[folder.path().into()]).err().unwrap().problem.contains("link to a parent"));
    }
}

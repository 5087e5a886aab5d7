//! Listing the YAML and JSON files under some paths, and polling them for changes.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::error::FileError;

/// The YAML and JSON files under some paths, at one moment.
///
/// Two listings are equal if no file was added, removed or changed between them.
#[derive(Clone, Default, PartialEq)]
pub struct Listing(BTreeMap<PathBuf, Option<FileVersion>>);

impl Listing {
    /// Lists the files under `roots`.
    ///
    /// A root that is a file is listed whatever its name. A directory is searched recursively for `.yaml`, `.yml` and
    /// `.json` files, and hidden entries are skipped.
    pub fn of(roots: &[PathBuf]) -> Result<Self, FileError> {
        let mut listing = Self::default();
        for root in roots {
            listing.add(root, 0)?;
        }
        Ok(listing)
    }

    /// The paths of the files, in sorted order.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.0.keys().map(PathBuf::as_path)
    }

    pub fn contains(&self, path: &Path) -> bool {
        self.0.contains_key(path)
    }

    /// Whether the file at `path` is the same in this listing as in `earlier`.
    pub fn is_unchanged(&self, path: &Path, earlier: &Self) -> bool {
        self.0.get(path) == earlier.0.get(path)
    }

    fn add(&mut self, path: &Path, depth: usize) -> Result<(), FileError> {
        let is_root = depth == 0;
        let metadata = match fs::metadata(path) {
            Ok(metadata) => metadata,
            // This is a dangling link, or a file that was removed after its directory was read.
            Err(error) if !is_root && error.kind() == io::ErrorKind::NotFound => return Ok(()),
            Err(error) => return Err(FileError::io(path, &error)),
        };
        if !metadata.is_dir() {
            if is_root || (metadata.is_file() && is_yaml_or_json(path)) {
                self.0.insert(path.into(), FileVersion::of(&metadata));
            }
            return Ok(());
        }
        if depth == MAX_DEPTH {
            return Err(FileError::new(
                path,
                "directories are nested too deeply; look for a link to a parent directory",
            ));
        }
        for entry in fs::read_dir(path).map_err(|error| FileError::io(path, &error))? {
            let entry = entry.map_err(|error| FileError::io(path, &error))?;
            let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
            if !is_hidden {
                self.add(&entry.path(), depth + 1)?;
            }
        }
        Ok(())
    }
}

/// Starts a thread that polls the files under `roots`, and calls `changed` with the new listing after each change.
///
/// `current` is the listing that the caller has already loaded. Polling works on any file system, and sees the symlink
/// swap by which the kubelet updates a mounted ConfigMap. A change is reported only once two polls in a row agree, so
/// that a file is not read while it is still being saved.
pub fn follow(
    roots: Vec<PathBuf>,
    current: Listing,
    mut changed: impl FnMut(Result<&Listing, &FileError>) + Send + 'static,
) {
    let poll = move || {
        let mut reported = Ok(current);
        let mut previous = reported.clone();
        loop {
            std::thread::sleep(POLL_INTERVAL);
            let latest = Listing::of(&roots);
            // Without a free descriptor the callback could not read the files, and the change would be lost.
            if latest == previous && latest != reported && has_free_descriptor() {
                changed(latest.as_ref());
                reported = latest.clone();
            }
            previous = latest;
        }
    };
    crate::supervisor::spawn_thread("files", poll).expect("the process can start a thread");
}

/// The metadata that changes whenever a file is written or replaced.
#[derive(Clone, PartialEq)]
struct FileVersion {
    inode: u64,
    ctime: i64,
    ctime_nsec: i64,
}

impl FileVersion {
    /// Returns `None` for anything but a regular file. A pipe can be read only once, so it must never count as changed.
    fn of(metadata: &Metadata) -> Option<Self> {
        if !metadata.is_file() {
            return None;
        }
        Some(Self { inode: metadata.ino(), ctime: metadata.ctime(), ctime_nsec: metadata.ctime_nsec() })
    }
}

fn is_yaml_or_json(path: &Path) -> bool {
    let Some(extension) = path.extension() else { return false };
    ["yaml", "yml", "json"].iter().any(|known| extension.eq_ignore_ascii_case(known))
}

fn has_free_descriptor() -> bool {
    File::open("/dev/null").is_ok()
}

const MAX_DEPTH: usize = 16;
const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_directory_gives_its_visible_yaml_and_json() {
        let dir = tempfile::tempdir().unwrap();
        let at = |name: &str| dir.path().join(name);
        for name in ["sub", "..data"] {
            fs::create_dir(at(name)).unwrap();
        }
        for name in ["a.yaml", "b.YML", "sub/c.json", "notes.txt", "a.yaml~", ".a.yaml", "..data/a.yaml"] {
            fs::write(at(name), "").unwrap();
        }
        symlink("gone", at("dangling.yaml")).unwrap();
        let listing = Listing::of(&[dir.path().into()]).unwrap();
        assert_eq!(listing.paths().collect::<Vec<_>>(), ["a.yaml", "b.YML", "sub/c.json"].map(at));

        symlink("..", at("sub/loop")).unwrap();
        assert!(Listing::of(&[dir.path().into()]).err().unwrap().problem.contains("link to a parent"));
    }
}

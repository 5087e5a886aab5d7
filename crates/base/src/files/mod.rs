//! Finding users' files, following their changes, and writing our own safely.

mod listing;
mod read;
mod write;

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

pub use self::listing::{Listing, follow};
#[cfg(test)]
pub(crate) use self::read::decode;
pub use self::read::read_text;
pub use self::write::{create_private_dir, write_atomically, write_atomically_with};
pub use crate::deprecated::in_files::*;

/// What is wrong with a file, and what to do about it.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct FileError {
    pub path: PathBuf,
    pub problem: String,
}

impl FileError {
    pub fn new(path: &Path, problem: impl Display) -> Self {
        Self { path: path.into(), problem: problem.to_string() }
    }

    pub fn io(path: &Path, error: &io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::new(path, "no such file or folder; check the path"),
            io::ErrorKind::PermissionDenied => Self::new(path, "permission denied; check its owner and mode"),
            _ => Self::new(path, error),
        }
    }
}

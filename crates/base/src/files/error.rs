//! The error for a file that cannot be used.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

/// A problem with a file or directory. It is displayed as `PATH: PROBLEM`.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct FileError {
    pub path: PathBuf,
    /// What is wrong, and what to do about it if that is known.
    pub problem: String,
}

impl FileError {
    /// Creates an error with the caller's own description of the problem.
    pub fn new(path: &Path, problem: impl Display) -> Self {
        Self { path: path.into(), problem: problem.to_string() }
    }

    /// Creates an error from an I/O error, and adds a remedy to the common ones.
    pub fn io(path: &Path, error: &io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::new(path, "no such file or directory; check the path"),
            io::ErrorKind::PermissionDenied => Self::new(path, "permission denied; check its owner and mode"),
            _ => Self::new(path, error),
        }
    }
}

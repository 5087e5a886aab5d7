//! The text handling that static pod manifests and systemd units have in common.

use std::path::Path;

use hookway_base::files::{FileError, read_text};

/// Reads a file, and turns every line end into `\n`. Both systemd and YAML also end a line at a lone carriage return.
pub(super) fn read_with_unix_line_ends(path: &Path) -> Result<String, FileError> {
    Ok(read_text(path)?.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Splits a command line into words as a shell does. If its quotes do not match, it is split at white space.
pub(super) fn split_words(line: &str) -> Vec<String> {
    shlex::split(line).unwrap_or_else(|| line.split_whitespace().map(Into::into).collect())
}

//! What the systemd units can read.
//!
//! The units run as root, but in a sandbox and without `CAP_DAC_OVERRIDE`, so the installer can read files that they
//! cannot. These checks let an install fail with a remedy, where the unit would otherwise fail to start.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, bail};
use hookway_base::text::shell_word;

/// Whether the units' `ProtectHome` and `PrivateTmp` hide `path` from them.
pub(crate) fn is_hidden(path: &Path) -> bool {
    ["/root", "/home", "/run/user", "/tmp", "/var/tmp"].iter().any(|hidden| path.starts_with(hidden))
}

/// Fails if the permissions of `path`, or of a directory above it or above its target, shut the units out.
pub(crate) fn ensure_readable(path: &Path) -> Result<()> {
    let target = path.canonicalize().unwrap_or(path.into());
    for ancestor in path.ancestors().chain(target.ancestors()) {
        if ancestor.metadata().is_ok_and(|metadata| !permits_root(&metadata)) {
            let quoted = shell_word(&ancestor.to_string_lossy());
            bail!("Hookway's unit cannot read {quoted}, which another user owns; run: sudo chown root {quoted}");
        }
    }
    Ok(())
}

/// Whether the ordinary permission bits let root read the file, or search the directory.
fn permits_root(metadata: &Metadata) -> bool {
    let granted = if metadata.gid() == 0 { metadata.mode() >> 3 } else { metadata.mode() };
    let needed = if metadata.is_dir() { 0o1 } else { 0o4 };
    metadata.uid() == 0 || granted & needed != 0
}

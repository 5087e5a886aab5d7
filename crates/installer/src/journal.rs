//! The record of what an install changed, from which an uninstall works. Its paths are as the host sees them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hookway_base::files::FileError;
use hookway_certs::fingerprint;
use serde::{Deserialize, Serialize};

/// The content of `installed.json`. Other releases read it, so its keys must not change.
#[derive(Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Journal {
    version: u32,
    /// The names of the systemd units that are installed.
    pub(crate) services: BTreeSet<String>,
    /// The namespace of this host's objects in the cluster. It is `None` if only an agent is installed.
    pub(crate) namespace: Option<String>,
    /// How to undo the change to each path.
    pub(crate) undo: BTreeMap<PathBuf, Undo>,
    /// The fingerprint of what was last written to each file that the operator might edit.
    #[serde(default)]
    pub(crate) written: BTreeMap<PathBuf, String>,
    /// The units whose files may have changed since they last started.
    #[serde(default)]
    pub(crate) restart_due: BTreeSet<String>,
}

/// What an uninstall does with one path.
#[derive(Clone, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase", tag = "undo")]
pub(crate) enum Undo {
    /// Remove the file.
    Remove,
    /// Remove the file if its content still has this fingerprint. A purge removes it in any case.
    RemoveIfUnedited { fingerprint: String },
    /// Remove the directory if it is empty.
    RemoveIfEmpty,
    /// Remove a state directory, and what Hookway has kept in it.
    RemoveState,
    /// Put back the file that was there before. `content` is in base64.
    Restore { content: String, mode: u32 },
    /// Take Hookway's lines out of resolv.conf, and leave whatever else has changed since.
    RemoveNameserver,
}

impl Journal {
    /// Reads the journal at `path`. If there is no such file, the journal is empty.
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let bytes = match std::fs::read(path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                return Ok(Self { version: VERSION, ..Self::default() });
            }
            result => result.map_err(|error| FileError::io(path, &error))?,
        };
        let unreadable =
            || format!("{} is damaged, or from a later Hookway; use that one, or move the file away", path.display());
        let journal: Self = serde_json::from_slice(&bytes).with_context(unreadable)?;
        ensure!(journal.version == VERSION, unreadable());
        Ok(journal)
    }
}

impl Undo {
    /// Keeps the file until a purge. No content has an empty fingerprint, so the file always counts as edited.
    pub(crate) const KEEP_UNTIL_PURGE: Self = Self::RemoveIfUnedited { fingerprint: String::new() };

    /// Removes the file if it still holds `content`.
    pub(crate) fn remove_if_holding(content: &[u8]) -> Self {
        Self::RemoveIfUnedited { fingerprint: fingerprint(content) }
    }
}

const VERSION: u32 = 1;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_of_the_journal_opens() {
        let root = tempfile::tempdir().unwrap();
        let stored = r#"{"version": 1, "services": ["hookway"], "namespace": "own", "undo": {
            "/a": {"undo": "remove"},
            "/b": {"undo": "removeIfUnedited", "fingerprint": "0"},
            "/c": {"undo": "removeIfEmpty"},
            "/d": {"undo": "removeState"},
            "/e": {"undo": "restore", "content": "", "mode": 420},
            "/f": {"undo": "removeNameserver"}
        }}"#;
        std::fs::write(root.path().join("journal"), stored).unwrap();
        assert_eq!(Journal::read(&root.path().join("journal")).unwrap().undo.len(), 6);
    }
}

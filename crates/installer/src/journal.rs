//! The record of what an install changed. Paths in it are as the host sees them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hookway_base::files::FileError;
use serde::{Deserialize, Serialize};

pub(crate) const PATH: &str = "/etc/hookway/installed.json";

#[derive(Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Journal {
    version: u32,
    pub(crate) services: BTreeSet<String>,
    /// Where the host's objects in the cluster are, if it has any.
    pub(crate) namespace: Option<String>,
    pub(crate) undo: BTreeMap<PathBuf, Undo>,
    /// The fingerprint of what was last written to each file that the operator might edit.
    #[serde(default)]
    pub(crate) written: BTreeMap<PathBuf, String>,
    /// The services whose files may have changed since they last started.
    #[serde(default)]
    pub(crate) restart_due: BTreeSet<String>,
}

#[derive(Clone, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase", tag = "undo")]
pub(crate) enum Undo {
    Remove,
    /// Remove it unless the operator has made it their own.
    RemoveIfUnedited {
        fingerprint: String,
    },
    RemoveIfEmpty,
    /// Remove the folder and what Hookway has kept in it.
    RemoveState,
    /// `content` is in base64.
    Restore {
        content: String,
        mode: u32,
    },
    /// Take Hookway's lines out of resolv.conf, and leave whatever else has changed since.
    RemoveNameserver,
}

impl Journal {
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

const VERSION: u32 = 1;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_of_the_journal_opens() {
        let root = tempfile::tempdir().unwrap();
        let stored = r#"{"version": 1, "services": ["hookway"], "namespace": "own", "undo": {"/a": {"undo": "remove"},
            "/b": {"undo": "removeIfUnedited", "fingerprint": "0"}, "/c": {"undo": "removeIfEmpty"}, "/d": {"undo": "removeState"},
            "/e": {"undo": "restore", "content": "", "mode": 420}, "/f": {"undo": "removeNameserver"}}}"#;
        std::fs::write(root.path().join("journal"), stored).unwrap();
        assert_eq!(Journal::read(&root.path().join("journal")).unwrap().undo.len(), 6);
    }
}

//! Undoing the changes that the journal records.

use std::path::Path;
use std::{fs, io};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};

use super::Machine;
use super::disk::{change_error, replace_content, replace_file};
use crate::journal::Undo;
use crate::paths::JOURNAL;
use crate::resolv_conf;

impl Machine {
    /// Undoes the change to `path`, and keeps the operator's edits. Returns whether the journal had such a change.
    pub(crate) fn restore(&mut self, path: impl AsRef<Path>) -> Result<bool> {
        self.restore_path(path.as_ref(), false)
    }

    /// Undoes every change. Edited files and CAs are kept, unless `purge` is set.
    ///
    /// The journal is removed after the files, so that an interrupted uninstall can be repeated.
    pub(crate) fn restore_all(&mut self, purge: bool) -> Result<()> {
        // In reverse order, a directory comes after everything in it.
        let changes = self.journal.undo.clone().into_iter().rev();
        let (dirs, files): (Vec<_>, Vec<_>) = changes.partition(|(_, undo)| *undo == Undo::RemoveIfEmpty);
        for (path, _) in files {
            self.restore_path(&path, purge)?;
        }
        if self.is_dry_run {
            return Ok(());
        }
        if self.journal.undo.values().all(|undo| *undo == Undo::RemoveIfEmpty) {
            let _ = fs::remove_file(self.locate(JOURNAL));
        } else {
            // The journal stays only to tell a later purge what was kept.
            self.journal.services.clear();
            self.journal.restart_due.clear();
            self.journal.namespace = None;
            self.save_journal()?;
        }
        for (path, _) in dirs {
            remove_dir_if_empty(&self.locate(path));
        }
        Ok(())
    }

    fn restore_path(&mut self, path: &Path, purge: bool) -> Result<bool> {
        let Some(undo) = self.journal.undo.get(path).cloned() else { return Ok(false) };
        let real_path = self.locate(path);
        if !purge && matches!(undo, Undo::Remove | Undo::Restore { .. }) {
            self.back_up_if_edited(path)?;
        }
        let may_be_kept = !purge && matches!(undo, Undo::RemoveIfUnedited { .. } | Undo::RemoveState);
        let is_edited = || fs::read(&real_path).is_ok_and(|content| Undo::remove_if_holding(&content) != undo);
        let result = match &undo {
            Undo::RemoveIfUnedited { .. } if !purge && is_edited() => {
                self.say(format_args!("keep {}, which has been edited", path.display()));
                Ok(())
            }
            Undo::Remove | Undo::RemoveIfUnedited { .. } => {
                self.take_step("remove", path, || fs::remove_file(&real_path))
            }
            Undo::RemoveIfEmpty => {
                remove_dir_if_empty(&real_path);
                Ok(())
            }
            Undo::RemoveState => self.take_step("remove", path, || remove_state(&real_path, purge)),
            Undo::Restore { content, mode } => self.take_step("restore", path, || {
                let content = BASE64_STANDARD.decode(content).map_err(io::Error::other)?;
                replace_file(&real_path, &content, *mode)
            }),
            Undo::RemoveNameserver => self.take_step("restore", path, || remove_nameserver(&real_path)),
        };
        result.map_err(|error| change_error(&real_path, &error))?;

        self.journal.written.remove(path);
        // A path that was kept stays in the journal, for a later purge.
        if !(may_be_kept && real_path.exists()) {
            self.journal.undo.remove(path);
        }
        self.save_journal()?;
        Ok(true)
    }

    /// Announces `change`, and makes it unless this is a dry run. A path that is already gone is not an error.
    fn take_step(&self, verb: &str, path: &Path, change: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        if !self.announce_step(format_args!("{verb} {}", path.display())) {
            return Ok(());
        }
        match change() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }
}

/// Takes Hookway's lines out of resolv.conf. A file without them is not rewritten, because it may have become a link to
/// another program's file.
fn remove_nameserver(path: &Path) -> io::Result<()> {
    let content = fs::read(path)?;
    let restored = resolv_conf::without_hookway(&content);
    if restored == content {
        return Ok(());
    }
    replace_content(path, &restored)
}

/// Removes a state directory. Unless `purge` is set, a CA in it stays, because that CA is kept nowhere else. The
/// exception is `ca-copy`, which is only a copy of a Secret.
fn remove_state(dir: &Path, purge: bool) -> io::Result<()> {
    let holds_ca = dir.join("ca.key").exists();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let path = entry.path();
        if !entry.file_type()?.is_dir() {
            if purge || !holds_ca {
                fs::remove_file(path)?;
            }
        } else if purge || path.ends_with("ca-copy") {
            fs::remove_dir_all(path)?;
        } else {
            remove_state(&path, purge)?;
        }
    }
    remove_dir_if_empty(dir);
    Ok(())
}

fn remove_dir_if_empty(dir: &Path) {
    let _ = fs::remove_dir(dir);
}

#[cfg(test)]
mod tests {
    use hookway_base::files::write_atomically;

    use super::super::disk::file_mode;
    use super::*;

    #[test]
    fn a_replaced_file_comes_back_and_an_edited_one_stays() {
        let root = tempfile::tempdir().unwrap();
        let open = || Machine::open(Some(root.path()), false).unwrap();
        write_atomically(&root.path().join("theirs"), b"before", 0o640).unwrap();
        for content in ["first", "second"] {
            let mut machine = open();
            assert!(machine.write("/theirs", content, 0o600).unwrap());
            assert!(machine.write("/a/b/ours", content, 0o600).unwrap());
            assert!(machine.write_editable("/c/edited", content).unwrap());
            assert!(machine.write_editable("/d/unedited", content).unwrap());
            assert!(!machine.write("/theirs", content, 0o600).unwrap());
        }
        fs::write(root.path().join("c/edited"), "mine").unwrap();

        open().restore_all(false).unwrap();
        let mut left: Vec<_> = fs::read_dir(root.path()).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        left.sort();
        assert_eq!(left, ["c", "etc", "theirs"]);
        assert_eq!(open().read("/theirs").unwrap(), "before");
        assert_eq!(open().read("/c/edited").unwrap(), "mine");
        assert_eq!(file_mode(&root.path().join("theirs")).unwrap(), 0o640);
    }

    #[test]
    fn edits_and_a_ca_outlast_an_upgrade_and_an_uninstall_until_a_purge() {
        let root = tempfile::tempdir().unwrap();
        let open = || Machine::open(Some(root.path()), false).unwrap();
        let edit = |path: &str, content: &str| {
            fs::create_dir_all(open().locate(path).parent().unwrap()).unwrap();
            fs::write(open().locate(path), content).unwrap();
        };
        edit("/config", "before");
        open().write_editable("/config", "before, and capture").unwrap();
        open().create_dir("/state", 0o700, Undo::RemoveState).unwrap();
        open().write_managed("/upgraded", "1").unwrap();
        open().write_managed("/removed", "1").unwrap();
        for path in ["/config", "/upgraded", "/removed", "/state/ca.key", "/state/a/b/ca.key", "/state/cache/ca.crt"] {
            edit(path, "mine");
        }
        open().write_managed("/upgraded", "2").unwrap();
        assert_eq!(open().read("/upgraded").unwrap(), "2");

        let mut machine = open();
        machine.keep_if_edited("/config");
        machine.restore_all(false).unwrap();
        for path in ["/config", "/upgraded.edited", "/removed.edited", "/state/ca.key", "/state/a/b/ca.key"] {
            assert_eq!(open().read(path).as_deref(), Some("mine"), "{path}");
        }
        for path in ["/upgraded", "/removed", "/state/cache"] {
            assert!(!open().locate(path).exists(), "{path}");
        }
        open().restore_all(true).unwrap();
        assert_eq!(fs::read_dir(root.path()).unwrap().count(), 0);
    }
}

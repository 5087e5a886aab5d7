//! Undoing what the journal records.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};

use super::{Machine, failed, replace, unedited};
use crate::journal::{self, Undo};
use crate::resolv_conf;

impl Machine {
    /// Undoes the change to `path`, if there was one. Returns whether there was.
    pub(crate) fn restore(&mut self, path: impl AsRef<Path>, purge: bool) -> Result<bool> {
        let (path, place) = (path.as_ref(), self.locate(&path));
        let Some(undo) = self.journal.undo.get(path).cloned() else { return Ok(false) };
        if !purge && matches!(undo, Undo::Remove | Undo::Restore { .. }) {
            self.set_edits_aside(path)?;
        }
        let may_stay = !purge && matches!(undo, Undo::RemoveIfUnedited { .. } | Undo::RemoveState);
        let done = match undo {
            Undo::RemoveIfUnedited { .. }
                if !purge && fs::read(&place).is_ok_and(|content| unedited(&content) != undo) =>
            {
                self.say(format_args!("keep {}, which has been edited", path.display()));
                Ok(())
            }
            Undo::Remove | Undo::RemoveIfUnedited { .. } => self.undo("remove", path, || fs::remove_file(&place)),
            Undo::RemoveIfEmpty => fs::remove_dir(&place).or(Ok(())),
            Undo::RemoveState => self.undo("remove", path, || remove_state(&place, purge)),
            Undo::Restore { content, mode } => self.undo("restore", path, || {
                replace(&place, &BASE64_STANDARD.decode(content).map_err(io::Error::other)?, mode)
            }),
            Undo::RemoveNameserver => self.undo("restore", path, || remove_nameserver(&place)),
        };
        done.map_err(|error| failed(&place, &error))?;
        self.journal.written.remove(path);
        // What is kept stays on record, for a later purge.
        if !(may_stay && place.exists()) {
            self.journal.undo.remove(path);
        }
        self.save().map(|()| true)
    }

    /// Undoes everything. The journal goes after the files, so that an uninstall which is cut short can be repeated.
    pub(crate) fn restore_all(&mut self, purge: bool) -> Result<()> {
        let (folders, files): (Vec<_>, Vec<_>) =
            self.journal.undo.clone().into_iter().rev().partition(|(_, undo)| *undo == Undo::RemoveIfEmpty);
        files.into_iter().try_for_each(|(path, _)| self.restore(path, purge).map(drop))?;
        if self.is_dry_run {
            return Ok(());
        }
        if self.journal.undo.values().all(|undo| *undo == Undo::RemoveIfEmpty) {
            let _ = fs::remove_file(self.locate(journal::PATH));
        } else {
            (self.journal.services, self.journal.restart_due, self.journal.namespace) = Default::default();
            self.save()?;
        }
        folders.into_iter().for_each(|(path, _)| drop(fs::remove_dir(self.locate(path))));
        Ok(())
    }

    fn undo(&self, verb: &str, path: &Path, change: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        match self.announce_step(format_args!("{verb} {}", path.display())).then(change) {
            Some(Err(error)) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }
}

/// A file that has lost our lines is left as it is, since it may by now be a link to another program's.
fn remove_nameserver(resolv_conf: &Path) -> io::Result<()> {
    let content = fs::read(resolv_conf)?;
    let theirs = resolv_conf::without_ours(&content);
    if theirs == content { Ok(()) } else { replace(resolv_conf, &theirs, resolv_conf.metadata()?.mode() & 0o7777) }
}

/// A CA that is kept nowhere else stays, unless `purge`.
fn remove_state(folder: &Path, purge: bool) -> io::Result<()> {
    let is_ca = folder.join("ca.key").exists();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let path = entry.path();
        match entry.file_type()?.is_dir() {
            true if purge || path.ends_with("ca-copy") => fs::remove_dir_all(path)?,
            true => remove_state(&path, purge)?,
            false if purge || !is_ca => fs::remove_file(path)?,
            false => {}
        }
    }
    fs::remove_dir(folder).or(Ok(()))
}

#[cfg(test)]
mod tests {
    use hookway_base::files::write_atomically;

    use super::*;

    #[test]
    fn a_replaced_file_comes_back_and_an_edited_one_stays() {
        let root = tempfile::tempdir().unwrap();
        let open = || Machine::open(Some(root.path()), false).unwrap();
        write_atomically(&root.path().join("theirs"), b"before", 0o640).unwrap();
        for content in ["first", "second"] {
            let mut machine = open();
            assert!(
                machine.write("/theirs", content, 0o600).unwrap()
                    && machine.write("/a/b/ours", content, 0o600).unwrap()
            );
            assert!(
                machine.write_editable("/c/edited", content).unwrap()
                    && machine.write_editable("/d/unedited", content).unwrap()
            );
            assert!(!machine.write("/theirs", content, 0o600).unwrap());
        }
        fs::write(root.path().join("c/edited"), "mine").unwrap();

        open().restore_all(false).unwrap();
        let mut left = Vec::from_iter(fs::read_dir(root.path()).unwrap().map(|entry| entry.unwrap().file_name()));
        left.sort();
        assert_eq!(left, ["c", "etc", "theirs"]);
        assert_eq!(
            (open().read("/theirs").unwrap(), open().read("/c/edited").unwrap()),
            ("before".into(), "mine".into())
        );
        assert_eq!(root.path().join("theirs").metadata().unwrap().mode() & 0o777, 0o640);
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
        open().write_over_edits("/upgraded", "1").unwrap();
        open().write_over_edits("/removed", "1").unwrap();
        let mine = ["/config", "/upgraded", "/removed", "/state/ca.key", "/state/a/b/ca.key", "/state/cache/ca.crt"];
        mine.into_iter().for_each(|path| edit(path, "mine"));
        open().write_over_edits("/upgraded", "2").unwrap();
        assert_eq!(open().read("/upgraded").unwrap(), "2");

        let mut machine = open();
        machine.keep_if_edited("/config");
        machine.restore_all(false).unwrap();
        for path in ["/config", "/upgraded.edited", "/removed.edited", "/state/ca.key", "/state/a/b/ca.key"] {
            assert_eq!(open().read(path).as_deref(), Some("mine"), "{path}");
        }
        assert!(!["/upgraded", "/removed", "/state/cache"].iter().any(|path| open().locate(path).exists()));
        open().restore_all(true).unwrap();
        assert_eq!(fs::read_dir(root.path()).unwrap().count(), 0);
    }
}

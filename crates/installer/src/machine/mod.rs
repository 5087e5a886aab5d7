//! Changing a host's files in such a way that each change can be undone.

mod disk;
mod restore;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use hookway_base::files::write_atomically;
use hookway_base::text::one_line;
use hookway_certs::fingerprint;

use self::disk::{change_error, file_mode};
use crate::journal::{Journal, Undo};
use crate::paths::JOURNAL;

/// The host that is being changed. It prints each change, and records how to undo it before it makes it.
///
/// Its methods take paths as the host sees them, and put `--root` in front themselves.
pub struct Machine {
    /// The directory given as `--root`, under which no unit is started or stopped. `None` is the running system.
    root: Option<PathBuf>,
    /// Whether changes are only printed.
    pub(crate) is_dry_run: bool,
    pub(crate) journal: Journal,
}

impl Machine {
    /// Opens the running system, or the files under `root`, and reads the journal of any earlier install.
    pub fn open(root: Option<&Path>, is_dry_run: bool) -> Result<Self> {
        let root = root.filter(|root| *root != Path::new("/")).map(Path::to_owned);
        let journal = Journal::read(&join_root(root.as_deref(), Path::new(JOURNAL)))?;
        Ok(Self { root, is_dry_run, journal })
    }

    /// Whether changes take effect on the running system, which they do not under `--root` or `--dry-run`.
    pub fn is_live(&self) -> bool {
        self.root.is_none() && !self.is_dry_run
    }

    /// Whether neither of Hookway's units is installed.
    pub fn has_no_install(&self) -> bool {
        self.journal.services.is_empty()
    }

    /// The real path of the host's `path`, which is under `--root` if that was given.
    pub fn locate(&self, path: impl AsRef<Path>) -> PathBuf {
        join_root(self.root.as_deref(), path.as_ref())
    }

    /// Prints `text` for the operator, with every control character except the newline escaped.
    pub fn say(&self, text: impl fmt::Display) {
        for line in text.to_string().split('\n') {
            let _ = writeln!(io::stdout(), "{}", one_line(line));
        }
    }

    /// Whether `--root` names a directory other than `/`.
    pub(crate) fn has_alternate_root(&self) -> bool {
        self.root.is_some()
    }

    /// The text of a file, or `None` if it cannot be read.
    pub(crate) fn read(&self, path: impl AsRef<Path>) -> Option<String> {
        hookway_base::files::read_text(&self.locate(path)).ok()
    }

    /// Prints a step that is about to be taken. Returns whether to take it, which is false in a dry run.
    pub(crate) fn announce_step(&self, step: impl fmt::Display) -> bool {
        let prefix = if self.is_dry_run { "would " } else { "" };
        self.say(format_args!("{prefix}{step}"));
        !self.is_dry_run
    }

    /// Writes a file, and returns whether it changed. An uninstall removes it, or puts back the one that was there.
    pub(crate) fn write(&mut self, path: impl AsRef<Path>, content: impl AsRef<[u8]>, mode: u32) -> Result<bool> {
        let real_path = self.locate(&path);
        let undo = match (fs::read(&real_path), file_mode(&real_path)) {
            (Ok(content), Ok(mode)) => Undo::Restore { content: BASE64_STANDARD.encode(content), mode },
            _ => Undo::Remove,
        };
        self.write_with_undo(path.as_ref(), content.as_ref(), mode, Some(undo))
    }

    /// Writes a file that must have Hookway's content, such as a unit, and returns whether it changed. If the operator
    /// has edited the file, their version is first copied to `*.edited`.
    pub(crate) fn write_managed(&mut self, path: &str, content: &str) -> Result<bool> {
        if self.read(path).as_deref() != Some(content) {
            self.back_up_if_edited(Path::new(path))?;
        }
        let changed = self.write(path, content, 0o644)?;
        self.record_content(path, content)?;
        Ok(changed)
    }

    /// Writes a file that the operator may edit, and returns whether it changed. An uninstall keeps an edited one.
    pub(crate) fn write_editable(&mut self, path: &str, content: &str) -> Result<bool> {
        let is_absent_or_unedited = self.read(path).is_none_or(|current| {
            self.journal.undo.get(Path::new(path)) == Some(&Undo::remove_if_holding(current.as_bytes()))
        });
        if is_absent_or_unedited {
            let undo = Undo::remove_if_holding(content.as_bytes());
            self.journal.undo.insert(path.into(), undo.clone());
            return self.write_with_undo(Path::new(path), content.as_bytes(), 0o600, Some(undo));
        }
        self.keep_if_edited(path);
        let changed = self.write(path, content, 0o600)?;
        if changed {
            self.record_content(path, content)?;
        }
        Ok(changed)
    }

    /// Writes a file, and returns whether it changed. With no `undo`, an uninstall leaves the file alone.
    pub(crate) fn write_with_undo(
        &mut self,
        path: &Path,
        content: &[u8],
        mode: u32,
        undo: Option<Undo>,
    ) -> Result<bool> {
        self.write_by(path, content, undo, |real_path| disk::replace_file(real_path, content, mode))
    }

    /// Changes the content of one of the host's own files, and nothing else about it. Returns whether it changed.
    pub(crate) fn edit(&mut self, path: &str, content: &[u8], undo: Undo) -> Result<bool> {
        self.write_by(Path::new(path), content, Some(undo), |real_path| disk::replace_content(real_path, content))
    }

    /// Creates a symbolic link, unless `path` is one already.
    pub(crate) fn create_symlink(&mut self, path: &Path, target: &str) -> Result<()> {
        let real_path = self.locate(path);
        if !real_path.is_symlink() && self.announce_step(format_args!("link {} to {target}", path.display())) {
            self.prepare_change(path, Some(Undo::Remove))?;
            std::os::unix::fs::symlink(target, &real_path).map_err(|error| change_error(&real_path, &error))?;
        }
        Ok(())
    }

    /// Creates a directory, unless `path` exists.
    pub(crate) fn create_dir(&mut self, path: &str, mode: u32, undo: Undo) -> Result<()> {
        let real_path = self.locate(path);
        if !real_path.exists() && self.announce_step(format_args!("make {path}")) {
            self.prepare_change(Path::new(path), Some(undo))?;
            disk::create_dir(&real_path, mode).map_err(|error| change_error(&real_path, &error))?;
        }
        Ok(())
    }

    /// Whether a file differs from what the installer last wrote to it.
    pub(crate) fn is_edited(&self, path: impl AsRef<Path>) -> bool {
        let Some(written) = self.journal.written.get(path.as_ref()) else { return false };
        fs::read(self.locate(&path)).is_ok_and(|content| fingerprint(&content) != *written)
    }

    /// Makes an uninstall keep a file that has been edited. Restoring the file from before the install would lose the
    /// edits.
    pub(crate) fn keep_if_edited(&mut self, path: &str) {
        if self.is_edited(path) {
            self.journal.undo.insert(path.into(), Undo::KEEP_UNTIL_PURGE);
        }
    }

    /// Records that `unit` needs a restart. Call it before changing the unit's files, so that the next run restarts the
    /// unit if this one is interrupted. Returns whether a restart was due already.
    pub(crate) fn mark_restart_due(&mut self, unit: &str) -> Result<bool> {
        let was_due = !self.journal.restart_due.insert(unit.into());
        self.save_journal()?;
        Ok(was_due)
    }

    /// Records that `unit` is running with its current files.
    pub(crate) fn clear_restart_due(&mut self, unit: &str) -> Result<()> {
        if self.journal.restart_due.remove(unit) {
            self.save_journal()?;
        }
        Ok(())
    }

    /// Writes the journal to disk, except in a dry run.
    pub(crate) fn save_journal(&mut self) -> Result<()> {
        if self.is_dry_run {
            return Ok(());
        }
        self.create_parents(Path::new(JOURNAL))?;
        let real_path = self.locate(JOURNAL);
        let content = serde_json::to_vec_pretty(&self.journal)?;
        write_atomically(&real_path, &content, 0o600).map_err(|error| change_error(&real_path, &error))
    }

    /// Calls `write` with the real path, unless the file holds `content` already. Returns whether it did not.
    fn write_by(
        &mut self,
        path: &Path,
        content: &[u8],
        undo: Option<Undo>,
        write: impl FnOnce(&Path) -> io::Result<()>,
    ) -> Result<bool> {
        let real_path = self.locate(path);
        if fs::read(&real_path).is_ok_and(|existing| existing == content) {
            return Ok(false);
        }
        if self.announce_step(format_args!("write {}", path.display())) {
            self.prepare_change(path, undo)?;
            write(&real_path).map_err(|error| change_error(&real_path, &error))?;
        }
        Ok(true)
    }

    fn record_content(&mut self, path: &str, content: &str) -> Result<()> {
        self.journal.written.insert(path.into(), fingerprint(content.as_bytes()));
        self.save_journal()
    }

    fn back_up_if_edited(&mut self, path: &Path) -> Result<()> {
        let backup = path.with_added_extension("edited");
        if self.is_edited(path)
            && self.announce_step(format_args!("keep the edited {} as {}", path.display(), backup.display()))
        {
            self.prepare_change(&backup, Some(Undo::KEEP_UNTIL_PURGE))?;
            let real_backup = self.locate(&backup);
            fs::copy(self.locate(path), &real_backup).map_err(|error| change_error(&real_backup, &error))?;
        }
        Ok(())
    }

    /// Creates the directories above `path`, and saves `undo` in the journal. Only the first `undo` for a path is kept,
    /// because that is the one which leads back to how the host was before any install.
    fn prepare_change(&mut self, path: &Path, undo: Option<Undo>) -> Result<()> {
        self.create_parents(path)?;
        if let Some(undo) = undo {
            self.journal.undo.entry(path.into()).or_insert(undo);
        }
        self.save_journal()
    }

    fn create_parents(&mut self, path: &Path) -> Result<()> {
        let missing: Vec<_> = path.ancestors().skip(1).filter(|dir| !self.locate(dir).exists()).collect();
        for dir in missing.into_iter().rev() {
            let real_dir = self.locate(dir);
            disk::create_dir(&real_dir, 0o755).map_err(|error| change_error(&real_dir, &error))?;
            self.journal.undo.insert(dir.into(), Undo::RemoveIfEmpty);
        }
        Ok(())
    }
}

fn join_root(root: Option<&Path>, path: &Path) -> PathBuf {
    match root {
        Some(root) => root.join(path.strip_prefix("/").unwrap_or(path)),
        None => path.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_restart_that_never_came_is_remembered() {
        let root = tempfile::tempdir().unwrap();
        let open = || Machine::open(Some(root.path()), false).unwrap();
        assert!(!open().mark_restart_due("hookway").unwrap());
        assert!(open().mark_restart_due("hookway").unwrap());
        open().clear_restart_due("hookway").unwrap();
        assert!(!open().mark_restart_due("hookway").unwrap());
    }
}

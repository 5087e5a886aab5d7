//! The host's files, changed so that each change can be undone.

mod restore;

use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use anyhow::{Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use hookway_base::files::{FileError, write_atomically};
use hookway_base::text::one_line;
use hookway_certs::fingerprint;

use crate::journal::{self, Journal, Undo};

pub struct Machine {
    /// `None` is the running system. Under any other, no service is started or stopped.
    root: Option<PathBuf>,
    pub(crate) is_dry_run: bool,
    pub(crate) journal: Journal,
}

impl Machine {
    pub fn open(root: Option<&Path>, is_dry_run: bool) -> Result<Self> {
        let root = root.filter(|root| *root != Path::new("/")).map(Path::to_owned);
        Ok(Self { journal: Journal::read(&under(root.as_deref(), Path::new(journal::PATH)))?, root, is_dry_run })
    }

    /// Whether changes take effect now.
    pub fn is_live(&self) -> bool {
        self.root.is_none() && !self.is_dry_run
    }

    pub fn has_no_install(&self) -> bool {
        self.journal.services.is_empty()
    }

    pub(crate) fn has_own_root(&self) -> bool {
        self.root.is_some()
    }

    /// Where this process finds the host's `path`.
    pub fn locate(&self, path: impl AsRef<Path>) -> PathBuf {
        under(self.root.as_deref(), path.as_ref())
    }

    pub(crate) fn read(&self, path: impl AsRef<Path>) -> Option<String> {
        hookway_base::yaml::read_text(&self.locate(path)).ok()
    }

    pub fn say(&self, text: impl fmt::Display) {
        text.to_string().split('\n').for_each(|line| drop(writeln!(io::stdout(), "{}", one_line(line))));
    }

    /// Tells of a step. Returns whether to take it.
    pub(crate) fn announce_step(&self, what: impl fmt::Display) -> bool {
        self.say(format_args!("{}{what}", if self.is_dry_run { "would " } else { "" }));
        !self.is_dry_run
    }

    /// Returns whether the file changed. One that was there before the install is put back by an uninstall.
    pub(crate) fn write(&mut self, path: impl AsRef<Path>, content: impl AsRef<[u8]>, mode: u32) -> Result<bool> {
        let place = self.locate(&path);
        let former = fs::read(&place).and_then(|content| Ok((content, place.metadata()?.mode() & 0o7777)));
        let undo = former
            .map_or(Undo::Remove, |(content, mode)| Undo::Restore { content: BASE64_STANDARD.encode(content), mode });
        self.write_with(path.as_ref(), content.as_ref(), mode, Some(undo))
    }

    /// For a file that must be Hookway's. A version that the operator has edited is set aside first.
    pub(crate) fn write_over_edits(&mut self, path: &str, content: &str) -> Result<bool> {
        if self.read(path).is_none_or(|text| text != content) {
            self.set_edits_aside(Path::new(path))?;
        }
        let is_changed = self.write(path, content, 0o644)?;
        self.note_written(path, content).map(|()| is_changed)
    }

    /// For a file that the operator may edit, and that is then kept.
    pub(crate) fn write_editable(&mut self, path: &str, content: &str) -> Result<bool> {
        let is_ours = self
            .read(path)
            .is_none_or(|text| self.journal.undo.get(Path::new(path)) == Some(&unedited(text.as_bytes())));
        if !is_ours {
            self.keep_if_edited(path);
            let is_changed = self.write(path, content, 0o600)?;
            if is_changed {
                self.note_written(path, content)?;
            }
            return Ok(is_changed);
        }
        self.journal.undo.insert(path.into(), unedited(content.as_bytes()));
        self.write_with(Path::new(path), content.as_bytes(), 0o600, Some(unedited(content.as_bytes())))
    }

    pub(crate) fn is_edited(&self, path: impl AsRef<Path>) -> bool {
        let written = self.journal.written.get(path.as_ref());
        written.is_some_and(|written| fs::read(self.locate(&path)).is_ok_and(|now| fingerprint(&now) != *written))
    }

    /// Going back to the file from before the install would lose the edits since.
    pub(crate) fn keep_if_edited(&mut self, path: &str) {
        if self.is_edited(path) {
            self.journal.undo.insert(path.into(), UNTIL_PURGE);
        }
    }

    /// Comes before a change to a service's files. Returns whether an earlier change still awaits its restart.
    pub(crate) fn expect_restart(&mut self, service: &str) -> Result<bool> {
        let was_due = !self.journal.restart_due.insert(service.into());
        self.save().map(|()| was_due)
    }

    pub(crate) fn note_current(&mut self, service: &str) -> Result<()> {
        if self.journal.restart_due.remove(service) { self.save() } else { Ok(()) }
    }

    /// Only the first `undo` for a path counts, since that leads back to how the host was.
    pub(crate) fn write_with(&mut self, path: &Path, content: &[u8], mode: u32, undo: Option<Undo>) -> Result<bool> {
        let place = self.locate(path);
        if fs::read(&place).is_ok_and(|existing| existing == content) {
            return Ok(false);
        }
        if self.announce_step(format_args!("write {}", path.display())) {
            self.record(path, undo)?;
            replace(&place, content, mode).map_err(|error| failed(&place, &error))?;
        }
        Ok(true)
    }

    pub(crate) fn link(&mut self, path: &Path, target: &str) -> Result<()> {
        let place = self.locate(path);
        if !place.is_symlink() && self.announce_step(format_args!("link {} to {target}", path.display())) {
            self.record(path, Some(Undo::Remove))?;
            std::os::unix::fs::symlink(target, &place).map_err(|error| failed(&place, &error))?;
        }
        Ok(())
    }

    pub(crate) fn create_dir(&mut self, path: &str, mode: u32, undo: Undo) -> Result<()> {
        let place = self.locate(path);
        if !place.exists() && self.announce_step(format_args!("make {path}")) {
            self.record(Path::new(path), Some(undo))?;
            create_folder(&place, mode).map_err(|error| failed(&place, &error))?;
        }
        Ok(())
    }

    /// Stores the journal, making its folder if need be.
    pub(crate) fn save(&mut self) -> Result<()> {
        if self.is_dry_run {
            return Ok(());
        }
        self.make_parents(Path::new(journal::PATH))?;
        let place = self.locate(journal::PATH);
        write_atomically(&place, &serde_json::to_vec_pretty(&self.journal)?, 0o600)
            .map_err(|error| failed(&place, &error))
    }

    fn note_written(&mut self, path: &str, content: &str) -> Result<()> {
        self.journal.written.insert(path.into(), fingerprint(content.as_bytes()));
        self.save()
    }

    fn set_edits_aside(&mut self, path: &Path) -> Result<()> {
        let copy = path.with_added_extension("edited");
        if self.is_edited(path)
            && self.announce_step(format_args!("keep the edited {} as {}", path.display(), copy.display()))
        {
            self.record(&copy, Some(UNTIL_PURGE))?;
            let place = self.locate(&copy);
            fs::copy(self.locate(path), &place).map_err(|error| failed(&place, &error))?;
        }
        Ok(())
    }

    fn record(&mut self, path: &Path, undo: Option<Undo>) -> Result<()> {
        self.make_parents(path)?;
        if let Some(undo) = undo {
            self.journal.undo.entry(path.into()).or_insert(undo);
        }
        self.save()
    }

    fn make_parents(&mut self, path: &Path) -> Result<()> {
        let missing = Vec::from_iter(path.ancestors().skip(1).filter(|folder| !self.locate(folder).exists()));
        for folder in missing.into_iter().rev() {
            let place = self.locate(folder);
            create_folder(&place, 0o755).map_err(|error| failed(&place, &error))?;
            self.journal.undo.insert(folder.into(), Undo::RemoveIfEmpty);
        }
        Ok(())
    }
}

fn under(root: Option<&Path>, path: &Path) -> PathBuf {
    root.map_or(path.into(), |root| root.join(path.strip_prefix("/").unwrap_or(path)))
}

/// With that mode whatever the umask, since systemd-resolved reads its folder as another user.
fn create_folder(place: &Path, mode: u32) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(mode).create(place)?;
    fs::set_permissions(place, fs::Permissions::from_mode(mode))
}

fn unedited(content: &[u8]) -> Undo {
    Undo::RemoveIfUnedited { fingerprint: fingerprint(content) }
}

/// A file that is mounted by itself, as resolv.conf often is, can only be written in place.
fn replace(place: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    match write_atomically(place, content, mode) {
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy => fs::write(place, content),
        result => result,
    }
}

fn failed(place: &Path, error: &io::Error) -> anyhow::Error {
    match error.kind() {
        io::ErrorKind::PermissionDenied if error.raw_os_error() == Some(EPERM) => {
            anyhow!(
                "cannot change {}: it is not permitted; see whether `lsattr` shows it as immutable",
                place.display()
            )
        }
        io::ErrorKind::PermissionDenied => {
            anyhow!("cannot change {}: permission denied; run this with sudo", place.display())
        }
        _ => FileError::io(place, error).into(),
    }
}

const EPERM: i32 = 1;
/// No content has this fingerprint.
const UNTIL_PURGE: Undo = Undo::RemoveIfUnedited { fingerprint: String::new() };

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_restart_that_never_came_is_remembered() {
        let root = tempfile::tempdir().unwrap();
        let open = || Machine::open(Some(root.path()), false).unwrap();
        assert!(!open().expect_restart("hookway").unwrap());
        assert!(open().expect_restart("hookway").unwrap());
        open().note_current("hookway").unwrap();
        assert!(!open().expect_restart("hookway").unwrap());
    }
}

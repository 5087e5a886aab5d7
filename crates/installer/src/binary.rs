//! Which file the units run: the binary of the package, or a copy that the installer makes.
//!
//! The units always run the binary that installed them. A host therefore moves from a copy to the package, or back, by
//! running the other binary's `install`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::journal::Undo;
use crate::machine::Machine;

/// The binary that a unit runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Binary {
    /// The file of the .deb or .rpm. It belongs to the package manager, so the installer never changes or removes it.
    Packaged,
    /// The installer's own copy of a binary that was run from anywhere else.
    Copied,
}

impl Binary {
    /// The binary that this process installs on `machine`.
    pub(crate) fn running(machine: &Machine) -> Self {
        match (std::env::current_exe(), machine.locate(Self::Packaged.path()).canonicalize()) {
            (Ok(own), Ok(packaged)) if own == packaged => Self::Packaged,
            _ => Self::Copied,
        }
    }

    /// Where the binary is, as the host sees it.
    pub(crate) fn path(self) -> &'static str {
        match self {
            Self::Packaged => "/usr/bin/hookway",
            Self::Copied => "/usr/local/bin/hookway",
        }
    }

    /// What an operator types to run this binary on a machine that has just received it.
    pub(crate) fn command(self) -> &'static str {
        match self {
            Self::Packaged => "hookway",
            Self::Copied => "./hookway",
        }
    }

    /// The first words of the instruction to bring this binary to another machine. The machine's name follows them.
    pub(crate) fn how_to_bring(self) -> &'static str {
        match self {
            Self::Packaged => "install this package on",
            Self::Copied => "copy this binary to",
        }
    }

    /// Makes one of the units in `deploy/`, which name the copy, run this binary.
    pub(crate) fn in_unit(self, unit_text: &str) -> String {
        unit_text.replace(Self::Copied.path(), self.path())
    }

    /// Puts the binary in place, unless the package has. Returns whether anything changed.
    pub(crate) fn install(self, machine: &mut Machine) -> Result<bool> {
        if self == Self::Packaged {
            return Ok(false);
        }
        let packaged = Self::Packaged.path();
        if machine.locate(packaged).exists() {
            machine.say(format_args!(
                "warning: the unit will run a copy of this binary, which upgrades of the package do not change. \
                 To use the package, repeat this command with {packaged}."
            ));
        }
        let content = fs::read("/proc/self/exe").context("cannot read this program's own file")?;
        // If a binary is there already, an uninstall neither removes nor restores it. One that the operator put there
        // is theirs to remove, and an older version is of no use.
        let undo = if machine.locate(self.path()).exists() { None } else { Some(Undo::Remove) };
        machine.write_with_undo(Path::new(self.path()), &content, 0o755, undo)
    }

    /// Removes the installer's copy once a unit has moved to the package, because the copy comes first in `PATH` and
    /// would hide every upgrade. `other_unit` is the text of this machine's other unit, which may still need the copy.
    pub(crate) fn remove_unused_copy(self, machine: &mut Machine, other_unit: Option<&str>) -> Result<()> {
        let copy = Self::Copied.path();
        if self == Self::Copied || !machine.locate(copy).exists() {
            return Ok(());
        }
        if other_unit.is_some_and(|text| text.contains(copy)) {
            machine.say(format_args!(
                "keep {copy}, which Hookway's other unit runs; install that one again with {} too",
                self.path()
            ));
        } else if !machine.restore(copy)? {
            machine.say(format_args!(
                "warning: {copy}, which the installer did not put there, comes before the package's binary in PATH; \
                 run: sudo rm {copy}"
            ));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const COPY: &str = "/usr/local/bin/hookway";

    /// Whether the copy is still there after a unit has moved to the package.
    fn copy_stays(undo: Option<Undo>, other_unit: Option<&str>) -> bool {
        let root = tempfile::tempdir().unwrap();
        let mut machine = Machine::open(Some(root.path()), false).unwrap();
        machine.write_with_undo(Path::new(COPY), b"older", 0o755, undo).unwrap();
        Binary::Packaged.remove_unused_copy(&mut machine, other_unit).unwrap();
        machine.locate(COPY).exists()
    }

    #[test]
    fn the_copy_goes_with_the_last_unit_that_runs_it() {
        let unit = include_str!("../../../deploy/hookway-agent.service");
        assert!(copy_stays(Some(Undo::Remove), Some(unit)));
        assert!(!copy_stays(Some(Undo::Remove), Some(&Binary::Packaged.in_unit(unit))));
        assert!(!copy_stays(Some(Undo::Remove), None));
    }

    #[test]
    fn an_operators_own_copy_stays() {
        assert!(copy_stays(None, None));
    }
}

//! `hookway man`: the manual pages, made from the same definitions as `--help`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use hookway_base::files::FileError;

/// The arguments of `hookway man`.
#[derive(Debug, Args)]
pub(crate) struct ManCommand {
    /// The directory to write them to, such as /usr/local/share/man/man1
    dir: PathBuf,
}

impl ManCommand {
    /// Writes one page for `command`, and one for each of its subcommands.
    pub(super) fn run(&self, command: clap::Command) -> Result<()> {
        let written = std::fs::create_dir_all(&self.dir).and_then(|()| clap_mangen::generate_to(command, &self.dir));
        Ok(written.map_err(|error| FileError::io(&self.dir, &error))?)
    }
}

//! What the subcommands share for printing.

use std::io::Write;

use anyhow::Result;
use clap::ValueEnum;
use hookway_base::text::one_line;

/// The value of `--output` for a subcommand that prints a report.
#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub(crate) enum OutputFormat {
    #[default]
    Text,
    Json,
}

/// Writes `text` to standard output. Unlike `print!`, it does not panic on a closed pipe.
pub(super) fn print(text: &str) -> Result<()> {
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}

/// Writes `line` and a newline to standard output, with the control characters in `line` escaped.
pub(super) fn print_line(line: &str) -> Result<()> {
    print(&(one_line(line) + "\n"))
}

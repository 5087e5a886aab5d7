//! Noticing a flag that takes one value and is given several.
//!
//! The last value counts, as in kubectl, so that a wrapper's flags can be overridden. Someone who gives two files
//! usually expects both to be read, though.

use std::ffi::OsString;

use clap::{ArgAction, Command};

/// Returns a warning for each flag of `command` that takes one file or directory, and has different ones in `arguments`.
pub(crate) fn dropped_files(command: &Command, arguments: &[OsString]) -> Vec<String> {
    let words: Vec<_> = arguments.iter().map(|word| word.to_string_lossy()).collect();
    let mut warnings = Vec::new();
    for flag in command.get_arguments().filter(|flag| matches!(flag.get_action(), ArgAction::Set)) {
        let takes_file =
            flag.get_value_names().is_some_and(|names| names.iter().any(|name| name == "FILE" || name == "DIR"));
        let Some(name) = flag.get_long().filter(|_| takes_file) else { continue };
        let value_at = |index: usize| match words[index].strip_prefix("--")?.strip_prefix(name)? {
            "" => words.get(index + 1).map(|value| &**value),
            rest => rest.strip_prefix('='),
        };
        let values: Vec<_> = (0..words.len()).filter_map(value_at).collect();
        if let [earlier @ .., last] = &values[..]
            && let Some(dropped) = earlier.iter().find(|value| *value != last)
        {
            warnings.push(format!("--{name} takes one value, so {dropped:?} is ignored and {last:?} is used"));
        }
    }
    for subcommand in
        command.get_subcommands().filter(|subcommand| words.iter().any(|word| word == subcommand.get_name()))
    {
        warnings.extend(dropped_files(subcommand, arguments));
    }
    warnings
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::commands::Cli;

    #[test]
    fn only_a_file_that_is_really_dropped_gets_a_warning() {
        for (line, expected) in [
            ("--sidecar-values a inject --sidecar-values=b -f x", 1),
            ("doctor --bundle a --bundle b", 1),
            ("--sidecar-dir a --sidecar-dir a", 0),
            ("inject --filename a --filename b", 0),
            ("--manifests a --manifests b", 0),
        ] {
            let arguments: Vec<_> = line.split(' ').map(Into::into).collect();
            assert_eq!(dropped_files(&Cli::command(), &arguments).len(), expected, "{line}");
        }
    }
}

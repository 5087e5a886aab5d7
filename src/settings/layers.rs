//! Merging the command line, the environment and the configuration file, in that order of precedence.
//!
//! Variables and keys are turned into flags, so all three are parsed by the same code and cannot drift apart. Errors
//! are single lines for the operator, which name the variable or the file that a bad value came from.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command, Parser};
use hookway_base::config::is_key_for;
use hookway_base::{files, yaml};
use serde_json::Value;

use super::tumblr;

/// A command line to which the settings from the environment and the configuration file have been added as flags.
pub(crate) struct MergedArguments {
    arguments: Vec<OsString>,
    /// What the command line had before anything was added.
    typed: ArgMatches,
}

/// The values that the configuration file gives to each flag, by the flag's name. A key with no value gives none.
type FileSettings = BTreeMap<String, Vec<String>>;

impl MergedArguments {
    /// Merges this process's settings for the flags of `command`. For `--help` and `--version`, it prints and exits.
    pub(crate) fn of_this_process(command: &Command) -> Result<Self, String> {
        for (name, value) in std::env::vars_os() {
            if let Some(name) = name.to_str()
                && name.starts_with("HOOKWAY_")
                && value.to_str().is_none()
            {
                return Err(format!("{}: its value is not UTF-8; set it again", name.escape_debug()));
            }
        }
        let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        let arguments: Vec<_> = std::env::args_os().collect();
        let arguments = tumblr::translate(&arguments, &variable)?.unwrap_or(arguments);
        Self::merge(command, arguments, &variable, Path::new(""))
    }

    /// Parses the merged command line.
    pub(crate) fn parse<T: Parser>(&self) -> Result<T, String> {
        T::try_parse_from(&self.arguments).map_err(|error| describe(&error))
    }

    /// Whether the flag with the field name `id` was on the command line itself.
    pub(crate) fn was_typed(&self, id: &str) -> bool {
        self.typed.value_source(id) == Some(ValueSource::CommandLine)
    }

    /// Merges the settings of any process. A relative path to the configuration file starts from `working_dir`.
    pub(super) fn merge(
        command: &Command,
        arguments: Vec<OsString>,
        variable: &dyn Fn(&str) -> Option<String>,
        working_dir: &Path,
    ) -> Result<Self, String> {
        let typed = command.clone().try_get_matches_from(&arguments).map_err(|error| describe(&error))?;
        let config_path = typed.get_one::<PathBuf>("config").cloned();
        let config_path = config_path.or_else(|| variable("HOOKWAY_CONFIG").map(PathBuf::from));
        let mut file_settings = FileSettings::new();
        if let Some(path) = &config_path {
            let text = files::read_text(&working_dir.join(path)).map_err(|error| format!("--config {error}"))?;
            file_settings = settings_by_flag(command, path, parse_file(path, &text)?)?;
        }

        let mut merged = Self { arguments, typed };
        let mut added = Vec::new();
        for flag in command.get_arguments() {
            let Some(name) = flag.get_long() else { continue };
            if merged.was_typed(flag.get_id().as_str()) {
                continue;
            }
            let variable_name = format!("HOOKWAY_{}", name.to_uppercase().replace('-', "_"));
            if let Some(value) = variable(&variable_name) {
                added.push(checked_flag(command, name, &value, &variable_name)?);
            } else if let Some(path) = &config_path {
                for value in file_settings.remove(name).unwrap_or_default() {
                    added.push(checked_flag(command, name, &value, &path.display().to_string())?);
                }
            }
        }
        // The flags go straight after the program's name, because any subcommand has to come after them.
        let after_program = merged.arguments.len().min(1);
        merged.arguments.splice(after_program..after_program, added);
        Ok(merged)
    }
}

/// Parses only the keys for `flags` in `text`, which is the configuration file at `path`. Every other setting has its
/// default, whatever the file or the environment says.
pub(super) fn parse_some_keys<T: Parser>(path: &Path, text: &str, flags: &[&str]) -> Result<T, String> {
    let command = T::command();
    let mut entries = parse_file(path, text)?;
    entries.retain(|(key, _)| flags.iter().any(|flag| is_key_for(key, flag)));
    let mut arguments = vec![OsString::from("hookway")];
    for (name, values) in settings_by_flag(&command, path, entries)? {
        for value in values {
            arguments.push(checked_flag(&command, &name, &value, &path.display().to_string())?);
        }
    }
    T::try_parse_from(arguments).map_err(|error| describe(&error))
}

/// Returns `--name=value`, once it has been parsed by itself so that an error can name its `origin`.
fn checked_flag(command: &Command, name: &str, value: &str, origin: &str) -> Result<OsString, String> {
    let argument = format!("--{name}={value}");
    match command.clone().try_get_matches_from(["hookway", &argument]) {
        Ok(_) => Ok(argument.into()),
        Err(error) => Err(format!("{origin}: {}", describe(&error))),
    }
}

/// The keys and values in `text`, which is the configuration file at `path`.
fn parse_file(path: &Path, text: &str) -> Result<Vec<(String, Value)>, String> {
    let mut entries = Vec::new();
    for document in yaml::parse(text).map_err(|error| format!("{}: {error}", path.display()))? {
        let Value::Object(mapping) = document else {
            return Err(format!("{}: expected `key: value` lines, such as `capture: webhooks`", path.display()));
        };
        entries.extend(mapping);
    }
    Ok(entries)
}

/// Matches the `entries` of the file at `path` to the flags of `command`. Every key must name a flag of its own.
fn settings_by_flag(command: &Command, path: &Path, entries: Vec<(String, Value)>) -> Result<FileSettings, String> {
    let path = path.display();
    let flags: Vec<_> = command.get_arguments().filter_map(Arg::get_long).filter(|flag| *flag != "config").collect();
    let mut settings = FileSettings::new();
    for (key, value) in entries {
        let Some(flag) = flags.iter().find(|flag| is_key_for(&key, flag)) else {
            return Err(format!("{path}: unknown key {key:?}; the keys are the flags of `hookway --help`"));
        };
        let Some(values) = flag_values(value) else {
            return Err(format!("{path}: {key} must be a value or a list of values"));
        };
        if settings.insert(flag.to_string(), values).is_some() {
            return Err(format!("{path}: {flag} is set twice; remove one"));
        }
    }
    Ok(settings)
}

/// The text of each value in a YAML scalar or list. Returns `None` for a mapping, which no flag takes.
fn flag_values(value: Value) -> Option<Vec<String>> {
    match value {
        Value::Null => Some(Vec::new()),
        Value::String(text) => Some(vec![text]),
        Value::Bool(_) | Value::Number(_) => Some(vec![value.to_string()]),
        Value::Array(items) => Some(items.into_iter().map(flag_values).collect::<Option<Vec<_>>>()?.concat()),
        Value::Object(_) => None,
    }
}

/// Returns clap's message on one line, without its usage text.
///
/// clap also reports `--help` and `--version` as errors. For those, this prints the text and exits.
fn describe(error: &clap::Error) -> String {
    if matches!(error.kind(), ErrorKind::DisplayHelp | ErrorKind::DisplayVersion) {
        error.exit();
    }
    let rendered = error.render().to_string();
    let lines = rendered.lines().take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"));
    let lines: Vec<_> = lines.map(str::trim).filter(|line| !line.is_empty()).collect();
    let message = lines.join(" ").trim_start_matches("error: ").replace(" tip: ", "; ");
    format!("{message}; see `hookway --help`")
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;
    use hookway_proxy::CaptureUsers;

    use super::*;
    use crate::commands::Cli;
    use crate::settings::{LogFormat, OrOff, Settings};

    fn merge(flags: &str, variables: &[(&str, &str)], file: &str) -> Result<MergedArguments, String> {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("config.yaml");
        std::fs::write(&path, file).unwrap();
        let line = format!("hookway --config {} {flags}", path.display());
        let variable =
            |name: &str| variables.iter().find(|(set, _)| *set == name).map(|(_, value)| (*value).to_owned());
        let arguments = line.split_whitespace().map(Into::into).collect();
        MergedArguments::merge(&Settings::command(), arguments, &variable, dir.path())
    }

    fn settings(flags: &str, variables: &[(&str, &str)], file: &str) -> Result<Settings, String> {
        merge(flags, variables, file)?.parse()
    }

    #[test]
    fn a_flag_beats_a_variable_which_beats_the_file() {
        let variables = [("HOOKWAY_ROLE", "proxy"), ("HOOKWAY_NAMESPACE", "variable")];
        let file = "role: [injector]\nnamespace: file\nlog-format: json";
        let merged = settings("--role dns", &variables, file).unwrap();
        assert_eq!(merged.role_names(), ["dns"]);
        assert_eq!(merged.namespace, "variable");
        assert_eq!(merged.log_format, LogFormat::Json);
        assert_eq!(settings("", &[], "").unwrap().role_names(), ["dns", "proxy", "injector"]);
    }

    #[test]
    fn only_the_command_line_counts_as_typed() {
        assert!(merge("--namespace hookway-system", &[], "").unwrap().was_typed("namespace"));
        assert!(!merge("", &[], "").unwrap().was_typed("namespace"));
        assert!(!merge("", &[("HOOKWAY_NAMESPACE", "own")], "namespace: own").unwrap().was_typed("namespace"));
    }

    #[test]
    fn a_global_flag_after_the_subcommand_counts_as_typed() {
        let arguments = "hookway install agent --namespace hookway-system".split(' ').map(Into::into).collect();
        let merged = MergedArguments::merge(&Cli::command(), arguments, &|_| None, Path::new("")).unwrap();
        assert!(merged.was_typed("namespace"));
    }

    #[test]
    fn a_file_may_be_written_as_people_write_yaml() {
        let file = "\u{feff}dnsListen: off\r\ncapture: off\r\nmark: 0x80\r\ncapture_uid: [0, root]\r\nca-dir:\r\n";
        let merged = settings("", &[], file).unwrap();
        assert_eq!(merged.dns_listen, Some(OrOff::Off));
        assert_eq!(merged.capture_scope(), None);
        assert_eq!(merged.mark.to_string(), "0x80");
        assert_eq!(merged.capture_users(), CaptureUsers::Only([0].into()));
        assert_eq!(merged.ca_dir, None);
    }

    #[test]
    fn an_error_is_one_line_that_names_its_origin() {
        for (error, expected) in [
            (settings("--captur all", &[], ""), "a similar argument exists: '--capture'"),
            (settings("", &[("HOOKWAY_DNS_LISTEN", "53")], ""), "HOOKWAY_DNS_LISTEN: invalid value '53'"),
            (settings("", &[], "role: gateway"), "config.yaml: invalid value 'gateway' for '--role <ROLE>' [possible"),
            (settings("", &[], "dns: on"), "config.yaml: unknown key \"dns\""),
            (settings("", &[], "drain-timeout: 5"), "such as 30s"),
        ] {
            let error = error.unwrap_err();
            assert!(error.contains(expected) && !error.contains('\n'), "{error}");
        }
    }
}

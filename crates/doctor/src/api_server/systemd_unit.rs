//! Reading an API server's settings from its systemd unit.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use nix::unistd::User;

use super::settings::ApiServer;
use super::{read_with_unix_line_ends, split_words};

/// Reads the text of a unit, followed by that of its drop-ins. Any `EnvironmentFile` that it names is read too.
pub(super) fn parse(text: &str) -> Result<ApiServer, String> {
    // systemd drops comments before it joins continued lines, so a comment may stand in the middle of a command.
    let lines: Vec<_> = text.lines().map(str::trim).filter(|line| !line.starts_with(['#', ';'])).collect();
    let text = lines.join("\n").replace("\\\n", " ");

    let mut server = ApiServer::default();
    let mut command = "";
    let mut variables_from_files = Vec::new();
    for (key, value) in text.lines().filter_map(|line| line.split_once('=')) {
        let value = value.trim();
        match key.trim() {
            "ExecStart" => command = value,
            "Environment" => {
                server.variables.extend(split_words(value).iter().filter_map(|word| parse_assignment(word)));
            }
            "EnvironmentFile" => {
                // A leading `-` marks the file as optional.
                let file = read_with_unix_line_ends(Path::new(value.trim_start_matches('-'))).unwrap_or_default();
                variables_from_files.extend(parse_environment_file(&file));
            }
            "User" => (server.uid, server.gid) = uid_and_gid(value),
            _ => {}
        }
    }
    // k3s passes some flags on to its built-in API server, but sets many more that its unit does not show.
    if !command.contains("apiserver") || command.contains("kube-apiserver-arg") {
        return Err("its ExecStart does not run kube-apiserver; give the API server's own unit".into());
    }
    // Variables from files override those from `Environment`, whatever their order in the unit.
    server.variables.extend(variables_from_files);
    server.arguments = split_words(command).iter().flat_map(|word| expand(word, &server.variables)).collect();
    Ok(server)
}

/// Reads the drop-ins of the unit at `unit`, in the order of their file names, and returns their joined text.
///
/// A unit from a package also gets the drop-ins under `/run` and `/etc`, where `systemctl edit` writes them.
pub(super) fn read_drop_ins(unit: &Path) -> String {
    let own_dir = unit.with_added_extension("d");
    let mut dirs = vec![own_dir.clone()];
    if let Some((prefix, dir_name)) = own_dir.to_str().and_then(|dir| dir.split_once("/lib/systemd/system/")) {
        let root = prefix.trim_end_matches("/usr");
        dirs.extend(["run", "etc"].map(|base| PathBuf::from(format!("{root}/{base}/systemd/system/{dir_name}"))));
    }
    // A file in a later directory replaces one of the same name in an earlier directory.
    let mut paths_by_name = BTreeMap::new();
    for entries in dirs.iter().filter_map(|dir| fs::read_dir(dir).ok()) {
        for entry in entries.flatten() {
            paths_by_name.insert(entry.file_name(), entry.path());
        }
    }
    paths_by_name
        .values()
        .filter(|path| path.extension().is_some_and(|extension| extension == "conf"))
        .filter_map(|path| read_with_unix_line_ends(path).ok())
        .map(|text| format!("\n{text}"))
        .collect()
}

/// Resolves a user's name or number. An unknown name is taken for root.
fn uid_and_gid(user: &str) -> (u32, u32) {
    if let Ok(Some(user)) = User::from_name(user) {
        return (user.uid.as_raw(), user.gid.as_raw());
    }
    let id = user.parse().unwrap_or(0);
    (id, id)
}

/// Reads the variables of an `EnvironmentFile`, in which a quoted value can span several lines.
fn parse_environment_file(text: &str) -> Vec<(String, String)> {
    const QUOTES: [char; 2] = ['"', '\''];
    let has_open_quote = |value: &str| {
        QUOTES.into_iter().any(|quote| value.strip_prefix(quote).is_some_and(|rest| !rest.contains(quote)))
    };

    let text = text.replace("\\\n", " ");
    let mut lines = text.lines().map(str::trim);
    let mut variables = Vec::new();
    while let Some(line) = lines.next() {
        if line.starts_with('#') {
            continue;
        }
        let Some((name, mut value)) = parse_assignment(line) else { continue };
        while has_open_quote(&value)
            && let Some(next_line) = lines.next()
        {
            value = format!("{value} {next_line}");
        }
        variables.push((name, value.trim_matches(QUOTES).to_owned()));
    }
    variables
}

fn parse_assignment(text: &str) -> Option<(String, String)> {
    text.split_once('=').map(|(name, value)| (name.trim().into(), value.trim().into()))
}

/// Expands variables as systemd does: `$NAME` by itself becomes several words, and `${NAME}` stays within one.
fn expand(word: &str, variables: &BTreeMap<String, String>) -> Vec<String> {
    if let Some(name) = word.strip_prefix('$')
        && !name.starts_with('{')
    {
        return variables.get(name).map(|value| split_words(value)).unwrap_or_default();
    }
    let mut word = word.to_owned();
    for (name, value) in variables {
        word = word.replace(&format!("${{{name}}}"), value);
    }
    vec![word]
}

//! Reading an API server from its static pod's manifest, or from its systemd unit.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use hookway_base::files::FileError;
use hookway_base::yaml;
use nix::unistd::User;
use serde_json::Value;

use super::ApiServer;

pub(super) fn read(path: &Path) -> Result<ApiServer, FileError> {
    let text = read_lines(path)?;
    let read =
        if text.lines().any(|line| line.trim() == "[Service]") { unit(&(text + &drop_ins(path))) } else { pod(&text) };
    read.map_err(|problem| FileError::new(path, problem))
}

/// systemd ends a line at a lone carriage return too, and so does YAML.
fn read_lines(path: &Path) -> Result<String, FileError> {
    Ok(yaml::read_text(path)?.replace("\r\n", "\n").replace('\r', "\n"))
}

fn pod(text: &str) -> Result<ApiServer, String> {
    let documents = yaml::documents_as_typed(text)?;
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let word = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    let command = |container: &Value| {
        let words = Vec::from_iter(items(&container["command"]).iter().chain(&items(&container["args"])).map(word));
        // A whole command line in one word is a script for `sh -c`.
        let is_script = |word: &&String| word.contains("kube-apiserver ") && !word.starts_with('-');
        words.iter().find(is_script).map_or(words.clone(), |script| split(script))
    };
    let is_it = |container: &Value| {
        [word(&container["name"]), word(&container["image"])]
            .iter()
            .chain(command(container).first())
            .any(|word| word.contains("kube-apiserver"))
    };
    let specs = documents.iter().flat_map(|document| [&document["spec"], &document["spec"]["template"]["spec"]]);
    let mut found = specs.filter_map(|spec| Some((spec, items(&spec["containers"]).into_iter().find(is_it)?)));
    let (spec, container) =
        found.next().ok_or("it holds no kube-apiserver container; give a static pod's manifest or a systemd unit")?;

    let mount = |mount: &Value| {
        let volume = items(&spec["volumes"]).into_iter().find(|volume| volume["name"] == mount["name"])?;
        Some((mount["mountPath"].as_str()?.into(), volume["hostPath"]["path"].as_str()?.into()))
    };
    let id = |field: &str| {
        let id = [&container, spec].into_iter().find_map(|place| place["securityContext"][field].as_u64());
        id.and_then(|id| id.try_into().ok()).unwrap_or(0)
    };
    let variables = items(&container["env"]).into_iter().filter(|one| !one["value"].is_null());
    Ok(ApiServer {
        uid: id("runAsUser"),
        gid: id("runAsGroup"),
        arguments: command(&container),
        variables: variables.map(|one| (word(&one["name"]), word(&one["value"]))).collect(),
        mounts: items(&container["volumeMounts"]).iter().filter_map(mount).collect(),
        ..ApiServer::default()
    })
}

fn unit(text: &str) -> Result<ApiServer, String> {
    let lines = text.lines().map(str::trim).filter(|line| !line.starts_with(['#', ';']));
    let joined = Vec::from_iter(lines).join("\n").replace("\\\n", " ");
    let (mut server, mut command, mut from_files) = (ApiServer::default(), String::new(), BTreeMap::new());
    for (key, value) in joined.lines().filter_map(|line| line.split_once('=')) {
        match (key.trim(), value.trim()) {
            ("ExecStart", value) => command = value.into(),
            ("Environment", value) => server.variables.extend(split(value).iter().filter_map(|word| assignment(word))),
            ("EnvironmentFile", path) => {
                let text = read_lines(Path::new(path.trim_start_matches('-'))).unwrap_or_default();
                from_files.extend(variables_in(&text));
            }
            ("User", name) => {
                let user = User::from_name(name).ok().flatten().map(|user| (user.uid.as_raw(), user.gid.as_raw()));
                (server.uid, server.gid) = user.or(name.parse().ok().map(|id| (id, id))).unwrap_or_default();
            }
            _ => {}
        }
    }
    // k3s passes flags on to an API server of its own, and has many more that it does not show.
    if !command.contains("apiserver") || command.contains("kube-apiserver-arg") {
        return Err("its ExecStart does not run kube-apiserver; give the API server's own unit".into());
    }
    server.variables.extend(from_files);
    server.arguments = split(&command).iter().flat_map(|word| expand(word, &server.variables)).collect();
    Ok(server)
}

/// A quoted value in an `EnvironmentFile` can span lines.
fn variables_in(text: &str) -> Vec<(String, String)> {
    let text = text.replace("\\\n", " ");
    let (mut lines, mut variables) = (text.lines().map(str::trim), Vec::new());
    while let Some((name, mut value)) = lines.by_ref().filter(|line| !line.starts_with('#')).find_map(assignment) {
        let is_open =
            |value: &str| ['"', '\''].iter().any(|quote| value.starts_with(*quote) && !value[1..].contains(*quote));
        while is_open(&value)
            && let Some(more) = lines.next()
        {
            value = format!("{value} {more}");
        }
        variables.push((name, value.trim_matches(['"', '\'']).to_owned()));
    }
    variables
}

/// By their names. A package's unit also has those that `systemctl edit` puts under `/etc`.
fn drop_ins(unit: &Path) -> String {
    let own = unit.with_added_extension("d");
    let root = own.to_str().and_then(|own| own.split_once("/lib/systemd/system/"));
    let others = root.into_iter().flat_map(|(root, name)| {
        ["run", "etc"]
            .map(|base| PathBuf::from(format!("{}/{base}/systemd/system/{name}", root.trim_end_matches("/usr"))))
    });
    let entries =
        [own.clone()].into_iter().chain(others).filter_map(|folder| fs::read_dir(folder).ok()).flatten().flatten();
    let mut paths = BTreeMap::new();
    paths.extend(entries.map(|entry| (entry.file_name(), entry.path())));
    paths
        .values()
        .filter(|path| path.extension().is_some_and(|found| found == "conf"))
        .filter_map(|path| read_lines(path).ok())
        .map(|text| format!("\n{text}"))
        .collect()
}

fn assignment(text: &str) -> Option<(String, String)> {
    text.split_once('=').map(|(name, value)| (name.trim().into(), value.trim().into()))
}

/// As systemd does: `$NAME` by itself becomes several words, and `${NAME}` stays within one.
fn expand(word: &str, variables: &BTreeMap<String, String>) -> Vec<String> {
    match word.strip_prefix('$').filter(|name| !name.starts_with('{')) {
        Some(name) => variables.get(name).map(|value| split(value)).unwrap_or_default(),
        None => {
            vec![variables.iter().fold(word.into(), |word, (name, value)| word.replace(&format!("${{{name}}}"), value))]
        }
    }
}

fn split(line: &str) -> Vec<String> {
    shlex::split(line).unwrap_or_else(|| line.split_whitespace().map(Into::into).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_static_pod_gives_its_flags_variables_user_and_files() {
        let server = pod("spec:
  securityContext: {runAsUser: 998}
  containers:
  - {name: sidecar, command: [other, --a=wrong]}
  - name: kube-apiserver
    command: [kube-apiserver, --a=1]
    args: [--secure-port, 6443]
    env: [{name: no_proxy, value: .svc}, {name: TOKEN, valueFrom: {}}]
    volumeMounts: [{name: egress, mountPath: /etc/egress}, {name: file, mountPath: /etc/egress/one.yaml}]
  volumes: [{name: egress, hostPath: {path: /srv/egress}}, {name: file, hostPath: {path: /srv/one.yaml}}]")
        .unwrap();
        assert_eq!((server.flag("a"), server.flag("secure-port"), server.uid), (Some("1"), Some("6443"), 998));
        assert_eq!((server.variable("NO_PROXY"), server.variable("TOKEN")), (Some(".svc"), None));
        assert_eq!(server.file("/etc/egress/tls.crt").to_str(), Some("/srv/egress/tls.crt"));
        assert_eq!(server.file("/etc/egress/one.yaml").to_str(), Some("/srv/one.yaml"));
        assert!(pod("spec: {containers: [{name: etcd}]}").unwrap_err().contains("no kube-apiserver container"));
    }

    #[test]
    fn a_unit_is_read_with_its_drop_ins_and_variable_files() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        let unit = format!(
            "[Service]\r\nEnvironmentFile=-{}\r\nExecStart=/bin/kube-apiserver \\\r\n  # a comment\r\n  --a=${{A}} \\\r\n  $MORE\r\nUser=998\r\n",
            path("flags").display()
        );
        fs::write(path("api.service"), unit).unwrap();
        fs::write(path("flags"), "# flags\nMORE=\"--b=2 --c 3\"\n").unwrap();
        fs::create_dir(path("api.service.d")).unwrap();
        fs::write(path("api.service.d/proxy.conf"), "[Service]\nEnvironment=\"HTTPS_PROXY=http://p:1\" A=1\n").unwrap();
        let server = read(&path("api.service")).unwrap();
        assert_eq!(["a", "b", "c"].map(|name| server.flag(name)), [Some("1"), Some("2"), Some("3")]);
        assert_eq!((server.variable("HTTPS_PROXY"), server.uid), (Some("http://p:1"), 998));
    }

    #[test]
    fn a_packaged_unit_has_the_operators_drop_ins_and_values_of_several_lines() {
        let root = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(&path, text)).unwrap();
            path
        };
        let flags = write("flags", "MORE=\"--a=1\n  --b=2\n\"\nOTHER=3\n");
        write("etc/systemd/system/api.service.d/own.conf", &format!("EnvironmentFile={}", flags.display()));
        let server =
            read(&write("usr/lib/systemd/system/api.service", "[Service]\nExecStart=kube-apiserver $MORE")).unwrap();
        assert_eq!([server.flag("a"), server.flag("b"), server.variable("OTHER")], ["1", "2", "3"].map(Some));
        assert!(unit("ExecStart=k3s server --kube-apiserver-arg=v=2").is_err());
    }

    #[test]
    fn a_unit_whose_lines_end_in_carriage_returns_is_read() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "[Unit]\r[Service]\rExecStart=/bin/kube-apiserver \\\r  --a=1\rUser=998\r").unwrap();
        let server = read(file.path()).unwrap();
        assert_eq!((server.flag("a"), server.uid), (Some("1"), 998));
    }
}

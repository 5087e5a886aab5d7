//! Reading the admission webhooks that an API server loads from files, and that the API therefore does not list.
//!
//! The file in `--admission-control-config-file` can give each webhook plugin a `staticManifestsDir`.

use std::path::{Path, PathBuf};

use hookway_base::files::read_text;
use hookway_base::text::describe_io_error;
use hookway_base::yaml;
use hookway_cluster::Kind;
use hookway_cluster::callers::CallerObject;
use serde_json::Value;

use super::ApiServer;
use super::version::ServerVersion;
use crate::inventory::Inventory;
use crate::source::ObjectSource;
use crate::webhook::Webhook;

/// Adds the webhooks in the manifest files of `server`. It returns a note for the report if some may be missing.
pub(crate) fn add_to(inventory: &mut Inventory, server: Option<&ApiServer>) -> Option<String> {
    let may_have_any = inventory.server_version.as_ref().is_some_and(ServerVersion::has_static_webhooks);
    let reason = match server.map(read) {
        Some(Ok(webhooks)) => {
            inventory.webhooks.extend(webhooks);
            return None;
        }
        Some(Err(error)) => error,
        None => "only its own host can read them".into(),
    };
    may_have_any.then(|| format!("Any webhooks that the API server loads from files were left out: {reason}."))
}

/// Reads the webhooks in the API server's manifest files. An error names the file that could not be read.
fn read(server: &ApiServer) -> Result<Vec<Webhook>, String> {
    let Some(path) = server.flag("admission-control-config-file").map(Path::new) else { return Ok(Vec::new()) };
    let admission_config = read_document(&server.host_path(path))?;
    let mut webhooks = Vec::new();
    for plugin in admission_config["plugins"].as_array().into_iter().flatten() {
        let kind = match plugin["name"].as_str() {
            Some("MutatingAdmissionWebhook") => Kind::MutatingWebhookConfiguration,
            Some("ValidatingAdmissionWebhook") => Kind::ValidatingWebhookConfiguration,
            _ => continue,
        };
        let settings = match (&plugin["configuration"], plugin["path"].as_str()) {
            (Value::Null, Some(own_file)) if !own_file.is_empty() => {
                read_document(&server.host_path(path.parent().unwrap_or(path).join(own_file)))?
            }
            (embedded, _) => embedded.clone(),
        };
        let Some(directory) = settings["staticManifestsDir"].as_str().filter(|name| !name.is_empty()) else { continue };
        for name in manifest_names(&server.host_path(directory))? {
            webhooks.extend(read_manifest(server, &Path::new(directory).join(name), kind)?);
        }
    }
    Ok(webhooks)
}

fn read_document(path: &Path) -> Result<Value, String> {
    let text = read_text(path).map_err(|error| error.to_string())?;
    let documents = yaml::parse(&text).map_err(|error| format!("{}: {error}", path.display()))?;
    Ok(documents.into_iter().next().unwrap_or_default())
}

/// The names of the files that the API server reads in `directory`. It does not look into subdirectories.
fn manifest_names(directory: &Path) -> Result<Vec<PathBuf>, String> {
    let entries =
        directory.read_dir().map_err(|error| format!("{}: {}", directory.display(), describe_io_error(&error)))?;
    let is_manifest = |name: &PathBuf| {
        let extension = name.extension().unwrap_or_default().to_ascii_lowercase();
        matches!(extension.to_str(), Some("yaml" | "yml" | "json")) && !directory.join(name).is_dir()
    };
    let mut names: Vec<_> = entries.flatten().map(|entry| entry.file_name().into()).filter(is_manifest).collect();
    names.sort();
    Ok(names)
}

/// Reads one manifest. `path` is the path that the API server uses.
fn read_manifest(server: &ApiServer, path: &Path, kind: Kind) -> Result<Vec<Webhook>, String> {
    let objects = ObjectSource::read_objects(&server.host_path(path)).map_err(|error| error.to_string())?;
    let mut webhooks = Vec::new();
    for object in objects {
        let object: CallerObject =
            serde_json::from_str(&object.to_string()).map_err(|error| format!("{}: {error}", path.display()))?;
        let from_file = |webhook| Webhook { manifest_file: Some(path.into()), ..webhook };
        webhooks.extend(Webhook::all_in(kind, object).map(from_file));
    }
    Ok(webhooks)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use serde_json::json;

    use super::*;

    fn manifest(name: &str) -> Value {
        let webhook = json!({"name": "a.test", "clientConfig": {"url": "https://10.0.0.21/"}});
        json!({"metadata": {"name": format!("{name}.static.k8s.io")}, "webhooks": [webhook]})
    }

    /// Writes `files` and an admission configuration that names the directories `validating` and `mutating`.
    fn read_with(files: &[(&str, Value)]) -> Result<Vec<Webhook>, String> {
        let root = tempfile::tempdir().unwrap();
        let directory = |name: &str| json!({"staticManifestsDir": root.path().join(name)});
        let plugins = json!([
            {"name": "PodSecurity", "path": "absent.yaml"},
            {"name": "ValidatingAdmissionWebhook", "configuration": directory("validating")},
            {"name": "MutatingAdmissionWebhook", "path": "own.yaml"},
        ]);
        let settings = [("admission.yaml", json!({"plugins": plugins})), ("own.yaml", directory("mutating"))];
        for (name, content) in files.iter().chain(&settings) {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content.to_string()).unwrap();
        }
        let flag = format!("--admission-control-config-file={}/admission.yaml", root.path().display());
        read(&ApiServer::for_test(&flag, &[]))
    }

    #[test]
    fn the_files_that_the_api_server_loads_are_read_and_no_others() {
        let webhooks = read_with(&[
            ("validating/a.YAML", manifest("a")),
            ("validating/a.yaml.bak", manifest("backup")),
            ("validating/old.yaml/b.yaml", manifest("nested")),
            ("mutating/list.json", json!({"kind": "List", "items": [manifest("b")]})),
        ]);
        assert_eq!(
            webhooks.unwrap().iter().map(Webhook::subject).collect::<Vec<_>>(),
            ["ValidatingWebhookConfiguration/a.static.k8s.io", "MutatingWebhookConfiguration/b.static.k8s.io"]
        );
    }

    #[test]
    fn a_directory_that_cannot_be_read_is_named() {
        let error = read_with(&[("validating/a.yaml", manifest("a"))]).err().unwrap();
        assert!(error.contains("/mutating: "), "{error}");
    }
}

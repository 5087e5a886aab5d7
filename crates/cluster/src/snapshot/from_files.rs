//! Feeding the snapshot from files.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use hookway_base::files::{self, FileError, Listing};
use hookway_base::yaml;
use serde_json::Value;
use tracing::{info, warn};

use super::decode::Decoder;
use super::store::Cluster;
use crate::model::{Key, Kind, Object};
use crate::names::ClusterDomain;
use crate::snapshot::Snapshot;

impl Cluster {
    /// Reads the objects in files and folders, and follows changes to them.
    ///
    /// A bad file is an error now. Later it is logged, and its last good content stays.
    pub fn from_files(roots: &[PathBuf], domain: &ClusterDomain) -> Result<Self, FileError> {
        let listing = Listing::of(roots)?;
        let decoder = Decoder::new(domain);
        let mut manifests = Manifests { decoder, ..Manifests::default() };
        manifests.reread(&listing);
        if let Some(error) = manifests.errors.values().next() {
            return Err(error.clone());
        }
        let mut snapshot = Snapshot::default();
        manifests.fill(&mut snapshot);
        info!("read {} Services from {} files", snapshot.count(Kind::Service), manifests.files.len());

        let cluster = Self::new(snapshot);
        let follower = cluster.clone();
        files::follow(roots.to_vec(), listing, move |listing| {
            let errors = match listing {
                Ok(listing) => {
                    manifests.reread(listing);
                    follower.edit(|snapshot| manifests.fill(snapshot));
                    manifests.errors.values().collect()
                }
                Err(error) => vec![error],
            };
            for error in &errors {
                warn!("{error}; keeping its last good content");
            }
            if errors.is_empty() {
                follower.mark_fresh(Kind::Service);
            } else {
                follower.mark_stale(Kind::Service, SystemTime::now());
            }
        });
        Ok(cluster)
    }
}

/// Builds the snapshot of a cluster that holds just the objects in `text`, which is YAML or JSON.
///
/// The cluster's domain is taken to be `cluster.local`.
pub fn snapshot_from_text(text: &str) -> Result<Snapshot, String> {
    decode_snapshot(&Decoder::default(), text)
}

/// Builds a snapshot from `text` that shows what the API server dials.
///
/// Unlike [`snapshot_from_text`], it keeps the Service ports and the EndpointSlices that the relay's controller has
/// added. It is for diagnosis only, because routing by it would send a relayed call back to the relay.
pub fn snapshot_with_relays(text: &str) -> Result<Snapshot, InvalidManifest> {
    decode_snapshot(&Decoder::keeping_relays(), text).map_err(InvalidManifest)
}

/// Text that does not hold valid Kubernetes objects. The message names the document and the field.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InvalidManifest(String);

fn decode_snapshot(decoder: &Decoder, text: &str) -> Result<Snapshot, String> {
    let files = BTreeMap::from([(PathBuf::new(), parse(decoder, text)?)]);
    let mut snapshot = Snapshot::default();
    Manifests { files, ..Manifests::default() }.fill(&mut snapshot);
    Ok(snapshot)
}

#[derive(Default)]
struct Manifests {
    decoder: Decoder,
    listing: Listing,
    files: BTreeMap<PathBuf, Vec<Entry>>,
    errors: BTreeMap<PathBuf, FileError>,
}

type Entry = (Kind, Key, Option<Object>);

impl Manifests {
    fn reread(&mut self, listing: &Listing) {
        self.files.retain(|path, _| listing.contains(path));
        self.errors.retain(|path, _| listing.is_unchanged(path, &self.listing));
        for path in listing.paths().filter(|path| !listing.is_unchanged(path, &self.listing)) {
            match files::read_text(path)
                .and_then(|text| parse(&self.decoder, &text).map_err(|error| FileError::new(path, error)))
            {
                Ok(entries) => drop(self.files.insert(path.into(), entries)),
                Err(error) => drop(self.errors.insert(path.into(), error)),
            }
        }
        self.listing = listing.clone();
    }

    /// Makes `snapshot` hold these objects and no others. Returns whether it changed.
    fn fill(&self, snapshot: &mut Snapshot) -> bool {
        let mut latest = HashMap::<(Kind, &Key), (&Path, &Option<Object>)>::new();
        for (path, entries) in &self.files {
            for (kind, key, object) in entries {
                if let Some((earlier, _)) = latest.insert((*kind, key), (path, object)).filter(|old| old.1 != object) {
                    warn!("{kind} {key} is in {} and again in {}; using the later", earlier.display(), path.display());
                }
            }
        }
        let mut changed = false;
        for (&(kind, key), &(_, object)) in &latest {
            changed |= snapshot.set(kind, key.clone(), object.clone());
        }
        for kind in Kind::ALL {
            changed |= snapshot.complete(kind, |key| latest.contains_key(&(kind, key)));
        }
        changed
    }
}

fn parse(decoder: &Decoder, text: &str) -> Result<Vec<Entry>, String> {
    let mut entries = Vec::new();
    for (index, document) in yaml::parse(text)?.iter().enumerate() {
        collect(decoder, document, None, &mut entries)
            .map_err(|problem| format!("document {}: {problem}", index + 1))?;
    }
    Ok(entries)
}

/// `inherited` is the API version and kind that a typed list, such as a ServiceList, gives to its items.
fn collect(
    decoder: &Decoder,
    document: &Value,
    inherited: Option<(&str, &str)>,
    entries: &mut Vec<Entry>,
) -> Result<(), String> {
    if let Value::Array(items) = document {
        return items.iter().try_for_each(|item| collect(decoder, item, inherited, entries));
    }
    let Some((api_version, kind)) = document["apiVersion"].as_str().zip(document["kind"].as_str()).or(inherited) else {
        return Err("it is not a Kubernetes object; give it an apiVersion and a kind".into());
    };
    if let (Some(item_kind), items @ Value::Array(_)) = (kind.strip_suffix("List"), &document["items"]) {
        return collect(decoder, items, (!item_kind.is_empty()).then_some((api_version, item_kind)), entries);
    }
    let Some(kind) = known_kind(api_version, kind)? else { return Ok(()) };
    let text_at = |field: &str| match &document["metadata"][field] {
        Value::Null => Ok(None),
        Value::String(text) => Ok(Some(text.as_str()).filter(|text| !text.is_empty())),
        other => Err(format!("{kind}: metadata.{field} reads as {other}, not as text; put it in quotes")),
    };
    let key =
        kind.key(text_at("namespace")?, text_at("name")?.ok_or_else(|| format!("{kind}: give it a metadata.name"))?);
    let object =
        decoder.decode(kind, &key, &document.to_string()).map_err(|problem| format!("{kind} {key}: {problem}"))?;
    entries.push((kind, key, object));
    Ok(())
}

/// `None` for a kind that Hookway has no use for. A near miss is an error, or a typing slip would lose an object.
fn known_kind(api_version: &str, kind: &str) -> Result<Option<Kind>, String> {
    let group = api_version.rsplit_once('/').map_or("", |(group, _)| group);
    for known in Kind::ALL {
        let (known_group, name, _) = known.api_names();
        let expected = [known_group, "v1"].join("/").trim_start_matches('/').to_owned();
        if (api_version, kind) == (&expected, name) {
            return Ok(Some(known));
        }
        if kind.eq_ignore_ascii_case(name) && (group.is_empty() || group.eq_ignore_ascii_case(known_group)) {
            return Err(format!(
                "{api_version:?} {kind:?} is not served; write apiVersion: {expected} and kind: {name}"
            ));
        }
    }
    if !kind.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
        return Err(format!("{kind:?} is not a kind; check its spelling"));
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn service(name: &str) -> String {
        format!("{{apiVersion: v1, kind: Service, metadata: {{name: {name}}}, spec: {{clusterIP: None}}}}")
    }

    fn names(snapshot: &Snapshot) -> Vec<String> {
        let mut names: Vec<_> = snapshot.services().map(|service| service.key.name().to_owned()).collect();
        names.sort();
        names
    }

    #[test]
    fn lists_are_opened_and_other_kinds_passed_over() {
        let text = format!(
            "{{apiVersion: v1, kind: List, items: [{}]}}\n---\n\
             {{apiVersion: v1, kind: ServiceList, items: [{{metadata: {{name: b}}, spec: {{}}}}]}}\n---\n\
             {{apiVersion: serving.knative.dev/v1, kind: Service, metadata: {{name: c}}, spec: {{}}}}\n---\n\
             {{apiVersion: v1, kind: List, items: []}}",
            service("a")
        );
        assert_eq!(names(&snapshot_from_text(&text).unwrap()), ["a", "b"]);
    }

    #[test]
    fn a_name_that_looks_like_a_mark_of_the_relay_is_kept() {
        let snapshot = snapshot_with_relays(&service("my-hookway-relay-hook")).unwrap();
        assert_eq!(names(&snapshot), ["my-hookway-relay-hook"]);
    }

    #[test]
    fn the_ports_and_slices_of_the_relay_are_kept_only_on_request() {
        let text = "
apiVersion: v1
kind: Service
metadata: {name: hook}
spec: {ports: [{name: https, port: 443}, {name: hookway-relay-443, port: 61443}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: relays
  labels: {kubernetes.io/service-name: hook, endpointslice.kubernetes.io/managed-by: relay.hookway.dev}
";
        for (snapshot, ports, slices) in
            [(snapshot_from_text(text).unwrap(), 1, 0), (snapshot_with_relays(text).unwrap(), 2, 1)]
        {
            let service = snapshot.service("default/hook").unwrap();
            assert_eq!(service.ports.len(), ports);
            assert_eq!(service.original_port(61443), 443);
            assert_eq!(snapshot.slices_of("default/hook").len(), slices);
        }
    }

    #[test]
    fn errors_name_the_document_and_the_remedy() {
        let error = |text: &str| snapshot_from_text(&format!("{}\n---\n{text}", service("a"))).err().unwrap();
        for (right, wrong) in [("v1", "V1"), ("v1", "v1."), ("Service", "service")] {
            assert!(error(&service("b").replace(right, wrong)).ends_with("write apiVersion: v1 and kind: Service"));
        }
        assert_eq!(error("name: x"), "document 2: it is not a Kubernetes object; give it an apiVersion and a kind");
        assert_eq!(
            error(&service("404")),
            "document 2: Service: metadata.name reads as 404, not as text; put it in quotes"
        );
        assert_eq!(
            error(&service("b").replace("None", "10.96.0")),
            r#"document 2: Service default/b: spec.clusterIP: "10.96.0" is not an IP address"#
        );
    }

    #[test]
    fn a_broken_file_keeps_its_last_good_objects_and_blocks_no_other() {
        let folder = tempfile::tempdir().unwrap();
        let (mut manifests, mut snapshot) = (Manifests::default(), Snapshot::default());
        let mut reread = || {
            manifests.reread(&Listing::of(&[folder.path().into()]).unwrap());
            manifests.fill(&mut snapshot);
            (names(&snapshot), manifests.errors.len())
        };
        let save = |name: &str, text: &str| {
            files::write_atomically(&folder.path().join(name), text.as_bytes(), 0o600).unwrap();
        };
        save("a.yaml", &service("a"));
        assert_eq!(reread(), (vec!["a".into()], 0));
        save("a.yaml", "{broken");
        save("b.yaml", &service("b"));
        assert_eq!(reread(), (vec!["a".into(), "b".into()], 1));
        fs::remove_file(folder.path().join("a.yaml")).unwrap();
        assert_eq!(reread(), (vec!["b".into()], 0));

        let path = folder.path().join("b.yaml");
        fs::remove_file(&path).and_then(|()| fs::create_dir(&path)).unwrap();
        assert_eq!(reread(), (vec![], 0), "a folder of the same name keeps nothing of the file");
    }
}

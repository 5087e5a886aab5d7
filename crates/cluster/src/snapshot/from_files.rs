//! Building the snapshot from manifests, for running without a cluster.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use hookway_base::files::{self, FileError, Listing};
use hookway_base::yaml;
use serde_json::Value;
use tracing::{info, warn};

use super::Snapshot;
use super::decode::Decoder;
use super::store::Cluster;
use crate::model::{ApiNames, Key, Kind, Object};
use crate::names::ClusterDomain;

impl Cluster {
    /// Reads the manifests in the files and directories `roots`, and reloads them when they change.
    ///
    /// An invalid file is an error at the start. If a file becomes invalid later, the error is logged and the file's
    /// last valid objects stay. A webhook's URL names a Service only within `domain`.
    pub fn from_files(roots: &[PathBuf], domain: &ClusterDomain) -> Result<Self, FileError> {
        let listing = Listing::of(roots)?;
        let mut manifests = ManifestFiles { decoder: Decoder::new(domain), ..ManifestFiles::default() };
        manifests.reload(&listing);
        if let Some(error) = manifests.errors.values().next() {
            return Err(error.clone());
        }
        let mut snapshot = Snapshot::default();
        manifests.apply_to(&mut snapshot);
        info!("read {} Services from {} files", snapshot.count(Kind::Service), manifests.objects.len());

        let cluster = Self::new(snapshot);
        let writer = cluster.clone();
        files::follow(roots.to_vec(), listing, move |listing| {
            let errors = match listing {
                Ok(listing) => {
                    manifests.reload(listing);
                    writer.edit(|snapshot| manifests.apply_to(snapshot));
                    manifests.errors.values().collect()
                }
                Err(error) => vec![error],
            };
            for error in &errors {
                warn!("{error}; keeping its last good content");
            }
            // A file can hold any kind, so one kind stands for all of them in the age of the data.
            if errors.is_empty() {
                writer.mark_current(Kind::Service);
            } else {
                writer.mark_stale(Kind::Service, SystemTime::now());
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
    let objects = BTreeMap::from([(PathBuf::new(), parse_manifests(decoder, text)?)]);
    let mut snapshot = Snapshot::default();
    ManifestFiles { objects, ..ManifestFiles::default() }.apply_to(&mut snapshot);
    Ok(snapshot)
}

/// The contents of a set of manifest files, as of the last reload.
#[derive(Default)]
struct ManifestFiles {
    decoder: Decoder,
    listing: Listing,
    /// The objects in the last valid version of each file.
    objects: BTreeMap<PathBuf, Vec<ManifestObject>>,
    /// What is wrong with each file that is invalid now.
    errors: BTreeMap<PathBuf, FileError>,
}

struct ManifestObject {
    kind: Kind,
    key: Key,
    /// `None` if Hookway has no use for the object. It still replaces an earlier object with the same key.
    object: Option<Object>,
}

impl ManifestFiles {
    /// Reads the files that have changed since the last listing, and forgets those that have been removed.
    fn reload(&mut self, listing: &Listing) {
        self.objects.retain(|path, _| listing.contains(path));
        self.errors.retain(|path, _| listing.is_unchanged(path, &self.listing));
        for path in listing.paths().filter(|path| !listing.is_unchanged(path, &self.listing)) {
            let parsed = files::read_text(path).and_then(|text| {
                parse_manifests(&self.decoder, &text).map_err(|problem| FileError::new(path, problem))
            });
            match parsed {
                Ok(objects) => {
                    self.objects.insert(path.into(), objects);
                }
                Err(error) => {
                    self.errors.insert(path.into(), error);
                }
            }
        }
        self.listing = listing.clone();
    }

    /// Makes `snapshot` hold the objects of these files and no others. Returns whether the snapshot changed.
    fn apply_to(&self, snapshot: &mut Snapshot) -> bool {
        let mut latest = HashMap::<(Kind, &Key), (&Path, &Option<Object>)>::new();
        for (path, objects) in &self.objects {
            for ManifestObject { kind, key, object } in objects {
                let replaced = latest.insert((*kind, key), (path, object));
                if let Some((earlier_path, earlier_object)) = replaced
                    && earlier_object != object
                {
                    let earlier_path = earlier_path.display();
                    warn!("{kind} {key} is in {earlier_path} and again in {}; using the later", path.display());
                }
            }
        }
        let mut changed = false;
        for (&(kind, key), &(_, object)) in &latest {
            changed |= snapshot.set(kind, key.clone(), object.clone());
        }
        for kind in Kind::ALL {
            changed |= snapshot.finish_list(kind, |key| latest.contains_key(&(kind, key)));
        }
        changed
    }
}

fn parse_manifests(decoder: &Decoder, text: &str) -> Result<Vec<ManifestObject>, String> {
    let mut objects = Vec::new();
    for (index, document) in yaml::parse(text)?.iter().enumerate() {
        collect_objects(decoder, document, None, &mut objects)
            .map_err(|problem| format!("document {}: {problem}", index + 1))?;
    }
    Ok(objects)
}

/// Appends the objects in `document`, which is one object or a list of them, to `objects`.
///
/// `item_type` is the API version and kind that an enclosing typed list, such as a ServiceList, gives to its items.
fn collect_objects(
    decoder: &Decoder,
    document: &Value,
    item_type: Option<(&str, &str)>,
    objects: &mut Vec<ManifestObject>,
) -> Result<(), String> {
    if let Value::Array(items) = document {
        for item in items {
            collect_objects(decoder, item, item_type, objects)?;
        }
        return Ok(());
    }
    let own_type = document["apiVersion"].as_str().zip(document["kind"].as_str());
    let Some((api_version, kind)) = own_type.or(item_type) else {
        return Err("it is not a Kubernetes object; give it an apiVersion and a kind".into());
    };
    if let Some(item_kind) = kind.strip_suffix("List")
        && document["items"].is_array()
    {
        let item_type = if item_kind.is_empty() { None } else { Some((api_version, item_kind)) };
        return collect_objects(decoder, &document["items"], item_type, objects);
    }
    let Some(kind) = recognize_kind(api_version, kind)? else { return Ok(()) };
    let metadata_text = |field: &str| match &document["metadata"][field] {
        Value::Null => Ok(None),
        Value::String(text) if text.is_empty() => Ok(None),
        Value::String(text) => Ok(Some(text.as_str())),
        other => Err(format!("{kind}: metadata.{field} reads as {other}, not as text; put it in quotes")),
    };
    let namespace = metadata_text("namespace")?;
    let name = metadata_text("name")?.ok_or_else(|| format!("{kind}: give it a metadata.name"))?;
    let key = kind.key(namespace, name);
    let object =
        decoder.decode(kind, &key, &document.to_string()).map_err(|problem| format!("{kind} {key}: {problem}"))?;
    objects.push(ManifestObject { kind, key, object });
    Ok(())
}

/// The [`Kind`] with this API version and name, or `None` if it is one that Hookway has no use for.
///
/// A near miss, such as the wrong case or version, is an error, so that a typo cannot silently lose an object.
fn recognize_kind(api_version: &str, kind: &str) -> Result<Option<Kind>, String> {
    let group = api_version.rsplit_once('/').map_or("", |(group, _)| group);
    for known in Kind::ALL {
        let ApiNames { group: known_group, kind: known_name, .. } = known.api_names();
        let known_version = if known_group.is_empty() { "v1".into() } else { format!("{known_group}/v1") };
        if api_version == known_version && kind == known_name {
            return Ok(Some(known));
        }
        if kind.eq_ignore_ascii_case(known_name) && (group.is_empty() || group.eq_ignore_ascii_case(known_group)) {
            return Err(format!(
                "{api_version:?} {kind:?} is not served; write apiVersion: {known_version} and kind: {known_name}"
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
    fn lists_are_expanded_and_other_kinds_skipped() {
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
        let dir = tempfile::tempdir().unwrap();
        let mut manifests = ManifestFiles::default();
        let mut snapshot = Snapshot::default();
        let mut reload = || {
            manifests.reload(&Listing::of(&[dir.path().into()]).unwrap());
            manifests.apply_to(&mut snapshot);
            (names(&snapshot), manifests.errors.len())
        };
        let save = |name: &str, text: &str| {
            files::write_atomically(&dir.path().join(name), text.as_bytes(), 0o600).unwrap();
        };
        save("a.yaml", &service("a"));
        assert_eq!(reload(), (vec!["a".into()], 0));
        save("a.yaml", "{broken");
        save("b.yaml", &service("b"));
        assert_eq!(reload(), (vec!["a".into(), "b".into()], 1));
        fs::remove_file(dir.path().join("a.yaml")).unwrap();
        assert_eq!(reload(), (vec!["b".into()], 0));

        let path = dir.path().join("b.yaml");
        fs::remove_file(&path).and_then(|()| fs::create_dir(&path)).unwrap();
        assert_eq!(reload(), (vec![], 0), "a directory of the same name keeps nothing of the file");
    }
}

//! The items of `files`, which carry a sidecar's configuration to the pod.
//!
//! Each file becomes an annotation of the pod, and a downwardAPI volume shows the annotation as a file. No ConfigMap is
//! needed in the pod's namespace, so the injector needs no right to write there.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use super::syntax::is_dns_label;

/// A volume whose files are given in the definition.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a volume of files")]
pub(crate) struct FileVolume {
    pub(crate) name: String,
    /// The content of each file, by its path in the volume.
    data: Option<BTreeMap<String, String>>,
    default_mode: Option<i32>,
}

impl FileVolume {
    /// The key and the value of the annotation for each file.
    pub(crate) fn annotations(&self) -> impl Iterator<Item = (String, &str)> {
        self.files().map(|(key, _, content)| (key, content))
    }

    /// The volume as an item of a pod's `volumes`.
    pub(crate) fn to_volume(&self) -> Value {
        let item = |(key, path, _)| json!({"path": path, "fieldRef": {"apiVersion": "v1", "fieldPath": format!("metadata.annotations['{key}']")}});
        let mut source = json!({"items": self.files().map(item).collect::<Vec<_>>()});
        if let Some(mode) = self.default_mode {
            source["defaultMode"] = mode.into();
        }
        json!({"name": self.name, "downwardAPI": source})
    }

    /// Checks what the API server would otherwise reject in every pod.
    pub(super) fn validate(&self) -> Result<(), String> {
        if !is_dns_label(&self.name) {
            return Err(format!("{:?} cannot name a volume; use lower-case letters, digits and dashes", self.name));
        }
        let is_outside = |path: &str| path.starts_with("..") || path.split('/').any(|part| matches!(part, "" | ".."));
        if let Some((_, path, _)) = self.files().find(|(_, path, _)| is_outside(path)) {
            return Err(format!("{path:?} is not a path inside the volume; give the directory in a volumeMount"));
        }
        if self.files().map(|(_, _, content)| content.len()).sum::<usize>() > MAX_BYTES {
            return Err(format!("its files are over {} KiB; put them in a ConfigMap", MAX_BYTES >> 10));
        }
        Ok(())
    }

    /// The annotation's key, the path and the content of each file. Not every path is a valid key, so keys are numbered.
    fn files(&self) -> impl Iterator<Item = (String, &str, &str)> {
        let numbered = self.data.iter().flatten().enumerate();
        numbered.map(|(index, (path, content))| {
            (format!("{}.files.hookway.dev/{index}", self.name), path.as_str(), content.as_str())
        })
    }
}

/// Half of what Kubernetes allows for all the annotations of a pod.
const MAX_BYTES: usize = 128 << 10;

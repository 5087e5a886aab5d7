//! Objects as a list or a watch delivers them, before they are decoded.

use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

/// A `resourceVersion`, which is a point in the cluster's history.
///
/// For the built-in resources it is a number, and a larger one is later.
pub(super) type ResourceVersion = u64;

/// The JSON of an object, of which only the name, namespace and resource version have been decoded.
///
/// The store decodes the rest, so that one invalid object cannot stop a whole list or watch.
#[derive(Debug)]
pub(crate) struct RawObject {
    metadata: RawMetadata,
    json: Box<RawValue>,
}

impl RawObject {
    /// The object's name, which is empty if it has none, as with a bookmark.
    pub(crate) fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    /// The object's namespace, or `None` if it is cluster-scoped.
    pub(crate) fn namespace(&self) -> Option<&str> {
        self.metadata.namespace.as_deref()
    }

    /// The whole object, as the API server sent it.
    pub(crate) fn json(&self) -> &str {
        self.json.get()
    }

    /// The object's resource version, or `None` if that is missing or is not a number.
    pub(super) fn resource_version(&self) -> Option<ResourceVersion> {
        self.metadata.resource_version.as_ref()?.parse().ok()
    }
}

impl<'de> Deserialize<'de> for RawObject {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Default, Deserialize)]
        struct MetadataOnly {
            metadata: RawMetadata,
        }
        let json = Box::<RawValue>::deserialize(deserializer)?;
        let metadata = serde_json::from_str::<MetadataOnly>(json.get()).unwrap_or_default().metadata;
        Ok(Self { metadata, json })
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct RawMetadata {
    name: Option<String>,
    namespace: Option<String>,
    resource_version: Option<String>,
}

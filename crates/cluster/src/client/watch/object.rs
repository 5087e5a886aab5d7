//! Objects as lists and watches give them.

use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

/// A point in the cluster's history. For the built-in resources it is a number, and a larger one is later.
pub(super) type ResourceVersion = u64;

/// An object read only as far as its identity, so that a fault in the rest cannot stop a list or a watch.
#[derive(Debug)]
pub(crate) struct RawObject {
    metadata: Identity,
    json: Box<RawValue>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Identity {
    name: Option<String>,
    namespace: Option<String>,
    resource_version: Option<String>,
}

impl RawObject {
    pub(crate) fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub(crate) fn namespace(&self) -> Option<&str> {
        self.metadata.namespace.as_deref()
    }

    pub(crate) fn json(&self) -> &str {
        self.json.get()
    }

    pub(super) fn resource_version(&self) -> Option<ResourceVersion> {
        self.metadata.resource_version.as_ref()?.parse().ok()
    }
}

impl<'de> Deserialize<'de> for RawObject {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Default, Deserialize)]
        struct Identified {
            metadata: Identity,
        }
        let json = Box::<RawValue>::deserialize(deserializer)?;
        let metadata = serde_json::from_str::<Identified>(json.get()).unwrap_or_default().metadata;
        Ok(Self { metadata, json })
    }
}

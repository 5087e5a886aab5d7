//! The names of sidecar definitions.

use std::fmt;
use std::str::FromStr;

/// A definition's `name` or `name:version`, in lower case.
///
/// A name without a version has the version `latest`, which is an ordinary tag and does not mean the newest. It is
/// stored without that version, so that both spellings compare equal.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct DefinitionName(String);

impl DefinitionName {
    /// The name as it is displayed, without the version `latest`.
    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }

    /// The name with its version even if that is `latest`, which is how tumblr's metrics have it.
    pub(crate) fn with_version(&self) -> String {
        if self.0.contains(':') { self.0.clone() } else { format!("{}:latest", self.0) }
    }
}

impl FromStr for DefinitionName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_lowercase();
        let (name, version) = lower.split_once(':').unwrap_or((&lower, ""));
        if name.is_empty() || version.contains(':') || lower.contains(',') {
            return Err(format!("{text:?} is not a definition's name; write NAME or NAME:VERSION"));
        }
        Ok(Self(if matches!(version, "" | "latest") { name.into() } else { lower }))
    }
}

impl fmt::Display for DefinitionName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

//! Reading and merging kubeconfigs, and choosing a context in them, by the rules of client-go's `clientcmd`.
//!
//! Only the chosen context is examined, so a fault in another one does no harm.

mod entries;
mod fields;

use std::path::{Path, PathBuf};

use hookway_base::files::{self, FileError};
use hookway_base::yaml::{self, ParsedManifests};
use kube::Config;

pub(super) use self::entries::set_server;
use self::fields::Field;

/// A list of kubeconfigs. The first one that has a name, or a `current-context`, decides it.
pub(super) struct Kubeconfigs(Vec<File>);

struct File {
    dir: PathBuf,
    content: ParsedManifests,
}

impl Kubeconfigs {
    pub(super) fn read(paths: &[PathBuf]) -> Result<Self, FileError> {
        paths.iter().map(|path| File::read(path)).collect::<Result<_, _>>().map(Self)
    }

    /// Whether no file has a cluster.
    pub(super) fn is_empty(&self) -> bool {
        self.entries("clusters").is_ok_and(|clusters| clusters.is_empty())
    }

    /// The configuration of `context`, or else of the current context.
    pub(super) fn config(&self, context: Option<&str>) -> Result<Config, String> {
        let name = match context {
            Some(name) => name.to_owned(),
            None => self.current_context()?,
        };
        let Some(context) = self.find("contexts", "context", &name)? else {
            return Err(self.explain_missing_context(&name)?);
        };
        let cluster_name = context.get("cluster").text_or_empty()?;
        let cluster = (self.find("clusters", "cluster", &cluster_name)?)
            .ok_or_else(|| format!("it has no cluster {cluster_name:?}, which the context {name:?} names"))?;
        let user = self.find("users", "user", &context.get("user").text_or_empty()?)?;
        let mut config = entries::config(cluster, user)?;
        if let Some(namespace) = context.get("namespace").text()? {
            config.default_namespace = namespace;
        }
        Ok(config)
    }

    fn current_context(&self) -> Result<String, String> {
        let first = self.documents().find_map(|document| document.get("current-context").text().transpose());
        Ok(first.transpose()?.unwrap_or_default())
    }

    fn explain_missing_context(&self, name: &str) -> Result<String, String> {
        let names: Vec<_> = self.entries("contexts")?.into_iter().map(|(name, _)| name).collect();
        Ok(match (name, names.as_slice()) {
            (_, []) => "it has no contexts".into(),
            ("", _) => format!("it has no current-context, so --context must be one of {names:?}"),
            _ => format!("it has no context {name:?}, so --context must be one of {names:?}"),
        })
    }

    /// The field `key` of the first entry in `list` that is called `name`.
    fn find(&self, list: &'static str, key: &'static str, name: &str) -> Result<Option<Field<'_>>, String> {
        match self.entries(list)?.into_iter().find(|(own, _)| own == name) {
            Some((_, entry)) => entry.get(key).mapping(),
            None => Ok(None),
        }
    }

    /// The entries of `list` in every file, each with its name.
    fn entries(&self, list: &'static str) -> Result<Vec<(String, Field<'_>)>, String> {
        let mut entries = Vec::new();
        for document in self.documents() {
            for entry in document.get(list).items()? {
                entries.push((entry.get("name").text_or_empty()?, entry));
            }
        }
        Ok(entries)
    }

    fn documents(&self) -> impl Iterator<Item = Field<'_>> {
        self.0.iter().flat_map(|File { dir, content }| {
            let readings = content.documents.iter().zip(&content.as_written);
            readings.map(|(resolved, as_written)| Field::document(resolved, as_written, dir))
        })
    }
}

impl File {
    fn read(path: &Path) -> Result<Self, FileError> {
        let content = yaml::parse_manifests(&files::read_text(path)?).map_err(|error| FileError::new(path, error))?;
        if content.documents.first().is_some_and(|document| !document.is_object()) {
            return Err(FileError::new(path, "it is not a kubeconfig"));
        }
        let mut dir = std::path::absolute(path).map_err(|error| FileError::io(path, &error))?;
        dir.pop();
        Ok(Self { dir, content })
    }
}

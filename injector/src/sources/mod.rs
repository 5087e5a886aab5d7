//! Loading the catalog from a directory, a values file and ConfigMaps, and reloading it when they change.

mod config_maps;
mod directory;
mod state;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use hookway_base::files::{self, FileError, Listing};
use hookway_base::{Health, lock, yaml};
use hookway_cluster::status::InjectorStatus;
use kube::Client;
use minijinja::value::Serde;
use serde_json::{Map, Value};
use tokio::sync::watch;
use tracing::warn;

pub use self::config_maps::{ConfigMapScope, Teams};
use self::directory::DefinitionDir;
use self::state::DefinitionsState;
use crate::catalog::{Catalog, CatalogEntry};

/// A cloneable handle on the latest [`Catalog`].
///
/// If a definition breaks, its last good version stays in use, and the other definitions are not affected.
#[derive(Clone, Default)]
pub struct Definitions(Arc<DefinitionsState>);

impl Definitions {
    /// Reads the definitions in `dir` and the `values` file, and reloads them whenever they change.
    ///
    /// It fails if the directory is missing or the values are invalid. A broken definition is only a problem in the
    /// catalog.
    pub fn from_files(dir: Option<&Path>, values: Option<&Path>) -> Result<Self, String> {
        let definitions = Self::default();
        match values {
            Some(path) => definitions.watch_values(path)?,
            None => lock(&definitions.0.contents).values = no_values(),
        }
        if let Some(path) = dir {
            definitions.watch_dir(path)?;
        }
        Ok(definitions)
    }

    /// Starts to watch the ConfigMaps in `scope` for more definitions. Each watch adds a readiness check to `health`.
    pub fn watch_config_maps(&self, client: &Client, scope: &ConfigMapScope, health: &Health) {
        config_maps::start_watches(&self.0, client, scope, health);
    }

    /// The current catalog.
    pub fn catalog(&self) -> Arc<Catalog> {
        self.0.catalog.load_full()
    }

    /// The fingerprint of the current catalog. It is `None` until every source has been read.
    pub fn fingerprint(&self) -> Option<String> {
        if self.has_synced() { Some(self.catalog().fingerprint()) } else { None }
    }

    /// Describes the loaded definitions for `/status`.
    pub fn status(&self) -> InjectorStatus {
        let fingerprint = self.fingerprint();
        let catalog = self.catalog();
        InjectorStatus { definitions: catalog.names(), problems: catalog.problems().to_vec(), fingerprint }
    }

    /// Returns a receiver that is notified of each new catalog.
    pub(crate) fn changes(&self) -> watch::Receiver<()> {
        self.0.changes.subscribe()
    }

    /// Waits until the first list of every ConfigMap watch has either succeeded or failed.
    pub(crate) async fn wait_for_first_attempt(&self) {
        let _ = self.0.pending_watches.subscribe().wait_for(|pending| *pending == 0).await;
    }

    /// Whether every ConfigMap watch has synced. Until then, a definition that is not in the catalog may still exist.
    pub(crate) fn has_synced(&self) -> bool {
        lock(&self.0.contents).config_maps.iter().all(Option::is_some)
    }

    fn watch_values(&self, path: &Path) -> Result<(), String> {
        // The listing is taken before the file is read, so that a change in between is noticed.
        let listing = list_files(path, "--sidecar-values")?;
        lock(&self.0.contents).values = read_values(path)?;
        let state = self.0.clone();
        let path = path.to_path_buf();
        files::follow(vec![path.clone()], listing, move |_| match read_values(&path) {
            Ok(values) => state.update(|contents| contents.values = values),
            Err(problem) => warn!("{problem}; keeping the values in use"),
        });
        Ok(())
    }

    fn watch_dir(&self, path: &Path) -> Result<(), String> {
        let listing = list_files(path, "--sidecar-dir")?;
        let state = self.0.clone();
        let mut dir = DefinitionDir::new(path);
        let mut reload = move |listing: Result<&Listing, &FileError>| match listing {
            Ok(listing) => state.update(|contents| contents.files = dir.read(listing)),
            Err(error) => warn!("{error}; keeping the definitions in use"),
        };
        reload(Ok(&listing));
        files::follow(vec![path.into()], listing, reload);
        Ok(())
    }
}

impl Catalog {
    /// Reads the definitions in `dir` and the `values` file once, without watching them.
    pub fn read(dir: &Path, values: Option<&Path>) -> Result<Self, String> {
        Ok(Self::new(&read_dir(dir)?, &[], read_optional_values(values)?))
    }

    /// Reads the definitions in each of `paths`, as if they were all in one directory.
    pub fn read_all(paths: &[PathBuf], values: Option<&Path>) -> Result<Self, String> {
        let entries = paths.iter().map(|path| read_dir(path)).collect::<Result<Vec<_>, _>>()?;
        Ok(Self::new(&entries.concat(), &[], read_optional_values(values)?))
    }

    /// Like [`Self::read`], but also lists the cluster's ConfigMaps in `scope` once.
    pub async fn read_with_config_maps(
        dir: Option<&Path>,
        values: Option<&Path>,
        client: &Client,
        scope: &ConfigMapScope,
    ) -> Result<Self, String> {
        let files = dir.map(read_dir).transpose()?.unwrap_or_default();
        let config_maps = config_maps::list_once(client, scope).await.map_err(|error| error.to_string())?;
        Ok(Self::new(&files, &config_maps, read_optional_values(values)?))
    }
}

fn read_dir(dir: &Path) -> Result<Vec<CatalogEntry>, String> {
    Ok(DefinitionDir::new(dir).read(&list_files(dir, "--sidecar-dir")?))
}

fn read_optional_values(path: Option<&Path>) -> Result<minijinja::Value, String> {
    path.map_or_else(|| Ok(no_values()), read_values)
}

/// Lists the files at `path`. An error starts with the `flag` that gave the path.
fn list_files(path: &Path, flag: &str) -> Result<Listing, String> {
    Listing::of(&[path.into()]).map_err(|error| format!("{flag} {error}"))
}

/// Reads the values file. If it has several documents, a later one overrides the top-level keys of an earlier one.
fn read_values(path: &Path) -> Result<minijinja::Value, String> {
    let text = files::read_text(path).map_err(|error| format!("--sidecar-values {error}"))?;
    let invalid = |problem: &str| format!("--sidecar-values {}: {problem}", path.display());
    let mut values = Map::new();
    for document in yaml::parse(&text).map_err(|error| invalid(&error.to_string()))? {
        let Value::Object(fields) = document else { return Err(invalid("expected `key: value` lines")) };
        values.extend(fields);
    }
    Ok(Serde(values).into())
}

fn no_values() -> minijinja::Value {
    Serde(Map::new()).into()
}

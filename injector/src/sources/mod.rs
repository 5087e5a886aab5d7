//! Keeping the catalog in step with a folder, a values file and ConfigMaps.

mod config_maps;
mod directory;

use std::path::Path;
use std::sync::{Arc, Mutex};

use arc_swap::ArcSwap;
use hookway_base::files::{self, FileError, Listing};
use hookway_base::{lock, yaml};
use hookway_cluster::status::InjectorStatus;
use minijinja::value::Serde;
use serde_json::Value;
use tokio::sync::watch;
use tracing::{info, warn};

pub use self::config_maps::{ConfigMapScope, Teams};
use self::directory::DefinitionDir;
use crate::catalog::{Catalog, CatalogEntry};

/// A handle on the latest [`Catalog`]. A broken definition keeps its last good version, and blocks no other.
#[derive(Clone, Default)]
pub struct Definitions(Arc<DefinitionsState>);

#[derive(Default)]
struct DefinitionsState {
    catalog: ArcSwap<Catalog>,
    sources: Mutex<Sources>,
    /// How many watches have yet to answer for the first time.
    unread: watch::Sender<usize>,
}

#[derive(Default)]
struct Sources {
    files: Vec<CatalogEntry>,
    /// For each watch, once it has had an answer.
    config_maps: Vec<Option<Vec<CatalogEntry>>>,
    values: minijinja::Value,
}

impl Catalog {
    /// Reads files once.
    pub fn read(folder: &Path, values: Option<&Path>) -> Result<Self, String> {
        let files = DefinitionDir::new(folder).read(&list(folder, "--sidecar-dir")?);
        Ok(Self::new(&files, &[], read_values(values)?))
    }
}

impl Definitions {
    /// Reads the files and follows changes to them. An error is a missing folder, or bad values.
    pub fn from_files(folder: Option<&Path>, values: Option<&Path>) -> Result<Self, String> {
        let definitions = Self::default();
        let listing = values.map(|path| list(path, "--sidecar-values")).transpose()?;
        lock(&definitions.0.sources).values = read_values(values)?;
        if let Some((path, listing)) = values.map(Path::to_path_buf).zip(listing) {
            let follower = definitions.clone();
            files::follow(vec![path.clone()], listing, move |_| match read_values(Some(&path)) {
                Ok(values) => follower.update(|sources| sources.values = values),
                Err(problem) => warn!("{problem}; keeping the values in use"),
            });
        }
        if let Some(path) = folder {
            let (listing, mut folder, follower) =
                (list(path, "--sidecar-dir")?, DefinitionDir::new(path), definitions.clone());
            let mut reload = move |listing: Result<&Listing, &FileError>| match listing {
                Ok(listing) => follower.update(|sources| sources.files = folder.read(listing)),
                Err(error) => warn!("{error}; keeping the definitions in use"),
            };
            reload(Ok(&listing));
            files::follow(vec![path.into()], listing, reload);
        }
        Ok(definitions)
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        self.0.catalog.load_full()
    }

    /// The catalog's fingerprint, once every source has been read.
    pub fn fingerprint(&self) -> Option<String> {
        self.is_complete().then(|| self.catalog().fingerprint())
    }

    /// Describes the loaded definitions for `/status`.
    pub fn status(&self) -> InjectorStatus {
        let fingerprint = self.fingerprint();
        let catalog = self.catalog();
        InjectorStatus { definitions: catalog.names(), problems: catalog.problems().to_vec(), fingerprint }
    }

    /// Completes when the API server has been asked for the ConfigMaps once, whether or not it gave them.
    pub(crate) async fn first_read(&self) {
        let _ = self.0.unread.subscribe().wait_for(|unread| *unread == 0).await;
    }

    /// Until this holds, a definition that is not in the catalog may still exist.
    pub(crate) fn is_complete(&self) -> bool {
        lock(&self.0.sources).config_maps.iter().all(Option::is_some)
    }

    fn update(&self, edit: impl FnOnce(&mut Sources)) {
        let mut sources = lock(&self.0.sources);
        edit(&mut sources);
        let (old, new) = (
            self.catalog(),
            Catalog::new(
                &sources.files,
                &Vec::from_iter(sources.config_maps.iter().flatten().flatten().cloned()),
                sources.values.clone(),
            ),
        );
        let new = Arc::new(new);
        self.0.catalog.store(new.clone());
        new.problems()
            .iter()
            .filter(|problem| !old.problems().contains(problem))
            .for_each(|problem| warn!("{problem}"));
        if new.names() != old.names() {
            info!("sidecar definitions: [{}]", new.names().join(", "));
        }
    }
}

fn list(path: &Path, flag: &str) -> Result<Listing, String> {
    Listing::of(&[path.into()]).map_err(|error| format!("{flag} {error}"))
}

fn read_values(path: Option<&Path>) -> Result<minijinja::Value, String> {
    let Some(path) = path else { return Ok(Serde(serde_json::Map::new()).into()) };
    let text = yaml::read_text(path).map_err(|error| format!("--sidecar-values {error}"))?;
    let mut values = serde_json::Map::new();
    let fault = |problem: &str| format!("--sidecar-values {}: {problem}", path.display());
    for document in yaml::parse(&text).map_err(|error| fault(&error.to_string()))? {
        let Value::Object(more) = document else { return Err(fault("expected `key: value` lines")) };
        values.extend(more);
    }
    Ok(Serde(values).into())
}

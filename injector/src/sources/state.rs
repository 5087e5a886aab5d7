//! The state that the sources of definitions write, and from which the catalog is rebuilt.

use std::sync::{Arc, Mutex};

use arc_swap::ArcSwap;
use hookway_base::lock;
use tokio::sync::watch;
use tracing::{info, warn};

use crate::catalog::{Catalog, CatalogEntry};

/// What all clones of a [`Definitions`](super::Definitions) and the tasks that feed it share.
#[derive(Default)]
pub(super) struct DefinitionsState {
    /// The latest catalog, which reviews read without taking a lock.
    pub(super) catalog: ArcSwap<Catalog>,
    pub(super) contents: Mutex<SourceContents>,
    /// The number of ConfigMap watches whose first list has neither succeeded nor failed yet.
    pub(super) pending_watches: watch::Sender<usize>,
    /// Signals each new catalog.
    pub(super) changes: watch::Sender<()>,
}

/// The latest content of each source.
#[derive(Default)]
pub(super) struct SourceContents {
    pub(super) files: Vec<CatalogEntry>,
    /// The entries of each ConfigMap watch. They are `None` until that watch has synced.
    pub(super) config_maps: Vec<Option<Vec<CatalogEntry>>>,
    pub(super) values: minijinja::Value,
}

impl DefinitionsState {
    /// Changes the content of a source, publishes a new catalog, and logs what is different in it.
    pub(super) fn update(&self, change: impl FnOnce(&mut SourceContents)) {
        let mut contents = lock(&self.contents);
        change(&mut contents);
        let config_maps: Vec<_> = contents.config_maps.iter().flatten().flatten().cloned().collect();
        let new = Arc::new(Catalog::new(&contents.files, &config_maps, contents.values.clone()));
        let old = self.catalog.swap(new.clone());
        self.changes.send_replace(());

        for problem in new.problems() {
            if !old.problems().contains(problem) {
                warn!("{problem}");
            }
        }
        if new.names() != old.names() {
            info!("sidecar definitions: [{}]", new.names().join(", "));
        }
    }
}

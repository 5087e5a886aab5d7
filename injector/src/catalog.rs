//! The definitions that pods can ask for, and keeping them in step with a folder.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arc_swap::ArcSwap;
use hookway_base::files::{self, FileError, Listing};
use hookway_base::yaml;
use tracing::{info, warn};

use crate::definition::{Definition, Name};

/// Sidecar definitions by name.
#[derive(Default)]
pub struct Catalog(BTreeMap<Name, Definition>);

impl Catalog {
    pub fn names(&self) -> Vec<String> {
        self.0.keys().map(ToString::to_string).collect()
    }

    pub(crate) fn get(&self, name: &Name) -> Option<&Definition> {
        self.0.get(name)
    }

    #[cfg(test)]
    pub(crate) fn from_text(text: &str) -> Self {
        Self(Definition::parse_all(text).unwrap().into_iter().map(|found| (found.name.clone(), found)).collect())
    }
}

/// A handle on the latest [`Catalog`].
#[derive(Clone, Default)]
pub struct Definitions(Arc<ArcSwap<Catalog>>);

impl Definitions {
    /// Reads the definitions in `folder`, and follows changes to them.
    ///
    /// A bad file is an error now. Later it is logged, and its last good content stays.
    pub fn from_folder(folder: &Path) -> Result<Self, FileError> {
        let roots = vec![folder.to_path_buf()];
        let listing = Listing::of(&roots)?;
        let mut loader = Loader { root: folder.into(), files: BTreeMap::new() };
        let (catalog, errors) = loader.load(&listing);
        if let Some(error) = errors.into_iter().next() {
            return Err(error);
        }
        let definitions = Self::default();
        definitions.publish(catalog);

        let follower = definitions.clone();
        files::follow(roots, listing, move |listing| match listing {
            Ok(listing) => {
                let (catalog, errors) = loader.load(listing);
                errors.iter().for_each(|error| warn!("{error}; keeping its last good content"));
                follower.publish(catalog);
            }
            Err(error) => warn!("{error}; keeping the definitions in use"),
        });
        Ok(definitions)
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        self.0.load_full()
    }

    fn publish(&self, catalog: Catalog) {
        info!("sidecar definitions: [{}]", catalog.names().join(", "));
        self.0.store(Arc::new(catalog));
    }
}

struct Loader {
    root: PathBuf,
    files: BTreeMap<PathBuf, Vec<Definition>>,
}

impl Loader {
    /// Reads every file, since a change to one can alter those that inherit from it.
    fn load(&mut self, listing: &Listing) -> (Catalog, Vec<FileError>) {
        let mut errors = Vec::new();
        let mut last_good = std::mem::take(&mut self.files);
        for path in listing.paths() {
            let definitions = self.read(path).unwrap_or_else(|error| {
                errors.push(error);
                last_good.remove(path).unwrap_or_default()
            });
            self.files.insert(path.into(), definitions);
        }

        let (mut catalog, mut origins) = (Catalog::default(), BTreeMap::<&Name, &Path>::new());
        for (path, definition) in self.files.iter().flat_map(|(path, all)| all.iter().map(move |one| (path, one))) {
            if let Some(first) = origins.get(&definition.name) {
                let problem = format!("{} is already defined in {}; rename one", definition.name, first.display());
                errors.push(FileError::new(path, problem));
                continue;
            }
            origins.insert(&definition.name, path);
            catalog.0.insert(definition.name.clone(), definition.clone());
        }
        (catalog, errors)
    }

    fn read(&self, path: &Path) -> Result<Vec<Definition>, FileError> {
        parse_file(path)?.into_iter().map(|definition| self.resolve(definition, path)).collect()
    }

    fn resolve(&self, mut definition: Definition, path: &Path) -> Result<Definition, FileError> {
        let real = |path: &Path| path.canonicalize().map_err(|error| FileError::io(path, &error));
        let mut file = path.to_path_buf();
        for _ in 0..MAX_INHERITANCE {
            let Some(parent) = &definition.inherits else { return Ok(definition) };
            let fault = |problem: &dyn std::fmt::Display| FileError::new(path, format!("inherits {parent}: {problem}"));
            file.set_file_name("");
            file.push(parent);
            if !real(&file).map_err(|error| fault(&error))?.starts_with(real(&self.root)?) {
                return Err(fault(&format!("it is outside {}; move it in", self.root.display())));
            }
            let [parent] = <[_; 1]>::try_from(parse_file(&file).map_err(|error| fault(&error))?)
                .map_err(|_| fault(&"it must hold exactly one definition"))?;
            definition = definition.inheriting(parent);
        }
        Err(FileError::new(path, "`inherits` goes round in a circle; remove one link"))
    }
}

fn parse_file(path: &Path) -> Result<Vec<Definition>, FileError> {
    Definition::parse_all(&yaml::read_text(path)?).map_err(|problem| FileError::new(path, problem))
}

const MAX_INHERITANCE: usize = 32;

#[cfg(test)]
mod tests {
    use std::fs;

    use serde_json::json;

    use super::*;

    struct Folder(tempfile::TempDir, Loader);

    impl Folder {
        fn new() -> Self {
            let temporary = tempfile::tempdir().unwrap();
            let root = temporary.path().join("sidecars");
            fs::create_dir(&root).unwrap();
            Self(temporary, Loader { root, files: BTreeMap::new() })
        }

        fn save(&mut self, name: &str, text: &str) -> (Catalog, Vec<String>) {
            fs::write(self.0.path().join("sidecars").join(name), text).unwrap();
            let (catalog, errors) = self.1.load(&Listing::of(std::slice::from_ref(&self.1.root)).unwrap());
            (catalog, errors.into_iter().map(|error| error.problem).collect())
        }
    }

    #[test]
    fn a_child_replaces_items_in_place_and_adds_the_rest() {
        let mut folder = Folder::new();
        folder.save("base.yaml", "{name: base, env: [{name: A, value: a}, {name: B, value: b}], hostPID: true}");
        let (catalog, errors) =
            folder.save("child.yml", "{name: child, inherits: base.yaml, env: [{name: C}, {name: A}]}");
        let child = catalog.get(&"child".parse().unwrap()).unwrap();
        assert_eq!(child.env, [json!({"name": "A"}), json!({"name": "B", "value": "b"}), json!({"name": "C"})]);
        assert!(child.host_pid && errors.is_empty());
    }

    #[test]
    fn a_broken_file_keeps_its_last_good_definition() {
        let mut folder = Folder::new();
        folder.save("a.yaml", "name: a");
        folder.save("../outside.yaml", "name: outside");
        for (text, expected) in [
            ("name: [", "line 1"),
            ("{name: a, inherits: a.yaml}", "circle"),
            ("{name: a, inherits: ../outside.yaml}", "it is outside"),
            ("name: a\n---\nname: A:latest", "already defined"),
        ] {
            let (catalog, errors) = folder.save("a.yaml", text);
            assert_eq!(catalog.names(), ["a"]);
            assert!(errors[0].contains(expected), "{errors:?}");
        }
    }
}

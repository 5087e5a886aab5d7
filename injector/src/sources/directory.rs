//! Loading definitions from the files in a directory, and resolving `inherits` between them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use hookway_base::files::{self, FileError, Listing};

use super::config_maps;
use crate::catalog::CatalogEntry;
use crate::definition::Definition;

/// The directory that `--sidecar-dir` names. It may also be a single file.
pub(super) struct DefinitionDir {
    root: PathBuf,
    /// The result of the last read, from which a file that breaks keeps its last good definitions.
    entries: BTreeMap<PathBuf, CatalogEntry>,
}

impl DefinitionDir {
    pub(super) fn new(root: &Path) -> Self {
        Self { root: root.into(), entries: BTreeMap::new() }
    }

    /// Returns an entry for each file of `listing` that is directly in the directory. Subdirectories hold only parents.
    ///
    /// Every file is read again each time, because a change to one file also changes those that inherit from it.
    pub(super) fn read(&mut self, listing: &Listing) -> Vec<CatalogEntry> {
        let mut previous = std::mem::take(&mut self.entries);
        for path in listing.paths().filter(|path| *path == self.root || path.parent() == Some(&self.root)) {
            let entry = match previous.remove(path) {
                Some(entry) => entry,
                None => CatalogEntry { origin: path.display().to_string(), ..CatalogEntry::default() },
            };
            let loaded = parse_file(path)
                .and_then(|parsed| parsed.into_iter().map(|child| self.resolve_parents(child, path)).collect());
            self.entries.insert(path.into(), entry.updated(loaded));
        }
        self.entries.values().cloned().collect()
    }

    /// Merges the whole chain of parents into a `definition` that was read from `path`.
    fn resolve_parents(&self, mut definition: Definition, path: &Path) -> Result<Definition, String> {
        let canonicalize = |path: &Path| path.canonicalize().map_err(|error| FileError::io(path, &error).problem);
        let mut file = path.to_path_buf();
        for _ in 0..MAX_INHERITANCE_DEPTH {
            let Some(inherits) = &definition.inherits else { return Ok(definition) };
            let in_parent = |problem: String| format!("inherits {inherits}: {problem}");
            file.set_file_name(inherits);
            if !canonicalize(&file).map_err(in_parent)?.starts_with(canonicalize(&self.root)?) {
                return Err(in_parent(format!("it is outside {}; move it in", self.root.display())));
            }
            let mut parents = parse_file(&file).map_err(in_parent)?;
            if parents.len() != 1 {
                return Err(in_parent("it must hold exactly one definition".into()));
            }
            definition = definition.with_parent(parents.remove(0));
        }
        Err("`inherits` goes round in a circle; remove one link".into())
    }
}

/// Parses a file of definitions, or the manifest of ConfigMaps that hold them.
fn parse_file(path: &Path) -> Result<Vec<Definition>, String> {
    let text = files::read_text(path).map_err(|error| error.problem)?;
    config_maps::parse_manifest(&text).unwrap_or_else(|| Definition::parse_all(&text))
}

/// A chain of parents that is this long is taken to be a cycle.
const MAX_INHERITANCE_DEPTH: usize = 32;

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::catalog::Catalog;
    use crate::definition::TemplateContext;

    /// Returns a function that writes one file into a temporary directory, and then loads the catalog again.
    fn saver() -> impl FnMut(&str, &str) -> Catalog {
        let temporary = tempfile::tempdir().unwrap();
        let mut dir = DefinitionDir::new(&temporary.path().join("sidecars"));
        std::fs::create_dir_all(dir.root.join("parents")).unwrap();
        move |name, text| {
            std::fs::write(temporary.path().join("sidecars").join(name), text).unwrap();
            let listing = Listing::of(std::slice::from_ref(&dir.root)).unwrap();
            Catalog::new(&dir.read(&listing), &[], minijinja::Value::UNDEFINED)
        }
    }

    #[test]
    fn a_child_replaces_items_in_place_and_adds_the_rest() {
        let mut save = saver();
        save("parents/root.yaml", "{name: root, hostPID: true, hostAliases: [{ip: 10.0.0.1}], serviceAccountName: s}");
        save("parents/base.yaml", "{name: base, inherits: root.yaml, env: [{name: A, value: a}, {name: B, value: b}]}");
        let child =
            "{name: child, inherits: parents/base.yaml, env: [{name: C}, {name: A}], hostAliases: [{ip: 10.0.0.1}],
                      hostNetwork: true, serviceAccountName: ''}";
        let catalog = save("child.yml", child);
        assert_eq!((catalog.names(), catalog.problems()), (vec!["child".into()], &[][..]));

        let definition = catalog.visible_in("").next().unwrap();
        let namespace = crate::PodNamespace { namespace: "", default: None }.into();
        let child = definition.render(&TemplateContext::new(&json!({}), namespace, &catalog.values)).unwrap();
        assert_eq!(child.env, [json!({"name": "A"}), json!({"name": "B", "value": "b"}), json!({"name": "C"})]);
        assert_eq!((child.host_pid, child.host_network, child.host_aliases.len()), (true, false, 2));
        assert_eq!(child.service_account_name.as_deref(), Some("s"));
    }

    #[test]
    fn the_labelled_config_maps_of_a_manifest_hold_definitions() {
        let manifest = "{kind: ConfigMap, metadata: {labels: {hookway.dev/sidecar: 'true'}}, data: {x: 'name: a'}}\n---\n\
                        {kind: ConfigMap, data: {y: 'not a definition'}}\n---\n{kind: Service}";
        let catalog = saver()("chart.yaml", manifest);
        assert_eq!((catalog.names(), catalog.problems()), (vec!["a".into()], &[][..]));
    }

    #[test]
    fn a_broken_file_keeps_its_last_good_definition_and_blocks_no_other() {
        let mut save = saver();
        save("a.yaml", "name: a");
        save("b.yaml", "name: b");
        save("../outside.yaml", "name: outside");
        for (text, expected) in [
            ("name: [", "line 1"),
            ("{name: a, inherits: a.yaml}", "circle"),
            ("{name: a, inherits: ../outside.yaml}", "it is outside"),
            ("name: a\n---\nname: A:latest", "already defined"),
        ] {
            let catalog = save("a.yaml", text);
            assert_eq!(catalog.names(), ["a", "b"]);
            assert!(catalog.problems()[0].contains("a.yaml: ") && catalog.problems()[0].contains(expected), "{text}");
        }
    }
}

//! Definitions in files, and `inherits` between them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use hookway_base::files::{FileError, Listing};
use hookway_base::yaml;

use crate::catalog::CatalogEntry;
use crate::definition::Definition;

pub(super) struct DefinitionDir {
    root: PathBuf,
    entries: BTreeMap<PathBuf, CatalogEntry>,
}

impl DefinitionDir {
    pub(super) fn new(root: &Path) -> Self {
        Self { root: root.into(), entries: BTreeMap::new() }
    }

    /// Reads every file, since a change to one can alter those that inherit from it. Subfolders hold only parents.
    pub(super) fn read(&mut self, listing: &Listing) -> Vec<CatalogEntry> {
        let mut before = std::mem::take(&mut self.entries);
        for path in listing.paths().filter(|path| *path == self.root || path.parent() == Some(&self.root)) {
            let entry = before
                .remove(path)
                .unwrap_or_else(|| CatalogEntry { origin: path.display().to_string(), ..CatalogEntry::default() });
            let read = parse_file(path).and_then(|all| all.into_iter().map(|one| self.resolve(one, path)).collect());
            self.entries.insert(path.into(), entry.updated(read));
        }
        self.entries.values().cloned().collect()
    }

    fn resolve(&self, mut definition: Definition, path: &Path) -> Result<Definition, String> {
        let real = |path: &Path| path.canonicalize().map_err(|error| FileError::io(path, &error).problem);
        let mut file = path.to_path_buf();
        for _ in 0..MAX_INHERITANCE {
            let Some(parent) = &definition.inherits else { return Ok(definition) };
            let fault = |problem: String| format!("inherits {parent}: {problem}");
            file.set_file_name(parent);
            if !real(&file).map_err(fault)?.starts_with(real(&self.root)?) {
                return Err(fault(format!("it is outside {}; move it in", self.root.display())));
            }
            let [parent] = <[_; 1]>::try_from(parse_file(&file).map_err(fault)?)
                .map_err(|_| fault("it must hold exactly one definition".into()))?;
            definition = definition.inheriting(parent);
        }
        Err("`inherits` goes round in a circle; remove one link".into())
    }
}

fn parse_file(path: &Path) -> Result<Vec<Definition>, String> {
    Definition::parse_all(&yaml::read_text(path).map_err(|error| error.problem)?)
}

const MAX_INHERITANCE: usize = 32;

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::catalog::Catalog;
    use crate::definition::TemplateContext;

    fn saver() -> impl FnMut(&str, &str) -> Catalog {
        let temporary = tempfile::tempdir().unwrap();
        let mut folder = DefinitionDir::new(&temporary.path().join("sidecars"));
        std::fs::create_dir_all(folder.root.join("parents")).unwrap();
        move |name, text| {
            std::fs::write(temporary.path().join("sidecars").join(name), text).unwrap();
            let listing = Listing::of(std::slice::from_ref(&folder.root)).unwrap();
            Catalog::new(&folder.read(&listing), &[], minijinja::Value::UNDEFINED)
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
        let child = definition.render(&TemplateContext::new(&json!({}), "", &catalog.values)).unwrap();
        assert_eq!(child.env, [json!({"name": "A"}), json!({"name": "B", "value": "b"}), json!({"name": "C"})]);
        assert_eq!((child.host_pid, child.host_network, child.host_aliases.len()), (true, false, 2));
        assert_eq!(child.service_account_name.as_deref(), Some("s"));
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

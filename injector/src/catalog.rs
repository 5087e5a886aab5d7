//! The set of sidecar definitions that pods can ask for.
//!
//! The operator's definitions come from files and from ConfigMaps in Hookway's namespace, and pods in every namespace
//! can use them. A team is another namespace that may define sidecars in ConfigMaps, for its own pods only.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::json;

use crate::definition::{Definition, DefinitionName, fingerprint_json};

/// An immutable set of sidecar definitions, together with the problems of those that could not be loaded.
#[derive(Default)]
pub struct Catalog {
    /// The operator's definitions.
    shared: DefinitionMap,
    /// Each team's definitions, by its namespace.
    teams: BTreeMap<String, DefinitionMap>,
    /// The content of `--sidecar-values`, which templates see as `values`.
    pub(crate) values: minijinja::Value,
    problems: Vec<String>,
}

impl Catalog {
    /// Lists the names of the operator's definitions, and then those of each team as `namespace/name`.
    pub fn names(&self) -> Vec<String> {
        let mut names: Vec<_> = self.shared.keys().map(ToString::to_string).collect();
        for (team, definitions) in &self.teams {
            names.extend(definitions.keys().map(|name| format!("{team}/{name}")));
        }
        names
    }

    /// Returns a hash of the definitions and the values, by which hosts can tell that they inject the same sidecars.
    ///
    /// It does not depend on which files or ConfigMaps the definitions are in, or on how those are formatted.
    pub fn fingerprint(&self) -> String {
        let definitions: Vec<_> = self.all().map(|definition| &definition.fingerprint).collect();
        // The values matter only if there is a template to use them.
        let has_templates = self.all().any(Definition::is_template);
        let values = if has_templates { serde_json::to_value(&self.values).ok() } else { None };
        fingerprint_json(json!([self.names(), definitions, values]))
    }

    /// Describes each definition that is broken or duplicated, with the file or ConfigMap that it is in.
    pub fn problems(&self) -> &[String] {
        &self.problems
    }

    /// Builds a catalog from the entries of all sources.
    ///
    /// A definition in a ConfigMap overrides one of the same name in a file. If two files, or two ConfigMaps, define
    /// the same name, the first wins and the second is a problem. A team cannot override the operator.
    pub(crate) fn new(files: &[CatalogEntry], config_maps: &[CatalogEntry], values: minijinja::Value) -> Self {
        let mut catalog = Self { values, ..Self::default() };
        catalog.add_entries(files);
        catalog.add_entries(config_maps);
        for (team, definitions) in &mut catalog.teams {
            for (name, _) in definitions.extract_if(.., |name, _| catalog.shared.contains_key(name)) {
                let problem = format!("the namespace {team} defines {name}, which is the operator's; rename it");
                catalog.problems.push(problem);
            }
        }
        catalog
    }

    /// The definitions that pods in `namespace` can ask for.
    pub(crate) fn visible_in(&self, namespace: &str) -> impl Iterator<Item = &Definition> {
        self.shared.values().chain(self.teams.get(namespace).into_iter().flat_map(DefinitionMap::values))
    }

    /// Looks up a definition for a pod in `namespace`.
    pub(crate) fn get(&self, name: &DefinitionName, namespace: &str) -> Option<&Definition> {
        self.shared.get(name).or_else(|| self.teams.get(namespace)?.get(name))
    }

    /// Builds a catalog of the definitions in `text`, which must be valid.
    #[cfg(test)]
    pub(crate) fn from_text(text: &str) -> Self {
        let entry =
            CatalogEntry { definitions: Definition::parse_all(text).unwrap().into(), ..CatalogEntry::default() };
        Self::new(&[entry], &[], minijinja::Value::UNDEFINED)
    }

    fn all(&self) -> impl Iterator<Item = &Definition> {
        self.shared.values().chain(self.teams.values().flat_map(DefinitionMap::values))
    }

    /// Adds the entries of one kind of source. They override the definitions that are already in the catalog.
    fn add_entries(&mut self, entries: &[CatalogEntry]) {
        let mut first_origins = BTreeMap::new();
        for CatalogEntry { origin, team, definitions, problem } in entries {
            if let Some(problem) = problem {
                self.problems.push(format!("{origin}: {problem}"));
            }
            for definition in definitions.iter() {
                let name = &definition.name;
                if let Some(first) = first_origins.get(&(team, name)) {
                    self.problems.push(format!("{origin}: {name} is already defined in {first}; rename one"));
                    continue;
                }
                first_origins.insert((team, name), origin);
                let map = match team {
                    Some(team) => self.teams.entry(team.clone()).or_default(),
                    None => &mut self.shared,
                };
                map.insert(name.clone(), definition.clone());
            }
        }
    }
}

/// The definitions from one file, or from one key of a ConfigMap.
#[derive(Clone, Default)]
pub(crate) struct CatalogEntry {
    /// Names the file or the ConfigMap in messages.
    pub(crate) origin: String,
    /// The only namespace whose pods may use these definitions. It is `None` for the operator's.
    pub(crate) team: Option<String>,
    /// The definitions from the last version of the text that was valid.
    pub(crate) definitions: Arc<[Definition]>,
    /// What is wrong with the current version of the text.
    pub(crate) problem: Option<String>,
}

impl CatalogEntry {
    /// Applies the result of parsing a new version of the text. After an error, the old definitions stay in use.
    pub(crate) fn updated(self, parsed: Result<Vec<Definition>, String>) -> Self {
        match parsed {
            Ok(definitions) => Self { definitions: definitions.into(), problem: None, ..self },
            Err(problem) if self.definitions.is_empty() => Self { problem: Some(problem), ..self },
            Err(problem) => Self { problem: Some(format!("{problem}; keeping its last good version")), ..self },
        }
    }
}

type DefinitionMap = BTreeMap<DefinitionName, Definition>;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fingerprint_follows_meaning_and_not_layout() {
        let fingerprint = |text: &str| Catalog::from_text(text).fingerprint();
        let first = fingerprint("{name: a, env: [{name: A, value: b}]}\n---\nname: z");
        assert_eq!(first, fingerprint("name: z\n---\n# A comment.\nenv:\n- {value: b, name: A}\nname: A:latest"));
        assert_ne!(first, fingerprint("{name: a, env: [{name: A, value: c}]}\n---\nname: z"));
        assert_ne!(first, fingerprint("{name: a, env: [{name: A, value: b}]}\n---\nname: x"));

        let with_values = |tag: u8| {
            let values = minijinja::value::Serde(json!({"tag": tag})).into();
            Catalog { values, ..Catalog::from_text("{name: a, template: true}") }.fingerprint()
        };
        assert_ne!(with_values(1), with_values(2));
    }

    #[test]
    fn a_config_map_overrides_a_file_and_a_team_overrides_nothing() {
        // `mark` is written as an unknown key, by which the test tells which entry a definition came from.
        let entry = |team: Option<&str>, name: &str, mark: &str| {
            let entry = CatalogEntry { origin: mark.into(), team: team.map(Into::into), ..CatalogEntry::default() };
            entry.updated(Definition::parse_all(&format!("{{name: {name}, {mark}: 1}}")))
        };
        let maps = [
            entry(None, "a", "map"),
            entry(None, "a", "twin"),
            entry(Some("t"), "a", "team"),
            entry(Some("t"), "b", "team"),
        ];
        let catalog = Catalog::new(&[entry(None, "a", "file")], &maps, minijinja::Value::UNDEFINED);
        let found = |name: &str, namespace| {
            catalog.get(&name.parse().unwrap(), namespace).map(|definition| definition.unknown_keys[0].as_str())
        };
        assert_eq!([found("a", "t"), found("b", "t"), found("b", "other")], [Some("map"), Some("team"), None]);
        assert_eq!((catalog.names(), catalog.problems().len()), (vec!["a".into(), "t/b".into()], 2));
    }
}

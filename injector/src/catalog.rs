//! The definitions that pods can ask for.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::json;

use crate::definition::{Definition, DefinitionName, fingerprint_of};

/// Sidecar definitions by name, and what was wrong with those that could not be read.
#[derive(Default)]
pub struct Catalog {
    /// The operator's, which every namespace sees.
    shared: DefinitionMap,
    /// Each team's, by its namespace.
    teams: BTreeMap<String, DefinitionMap>,
    pub(crate) values: minijinja::Value,
    problems: Vec<String>,
}

type DefinitionMap = BTreeMap<DefinitionName, Definition>;

/// What one file, or one key of a ConfigMap, holds.
#[derive(Clone, Default)]
pub(crate) struct CatalogEntry {
    pub(crate) origin: String,
    /// The only namespace that may use it.
    pub(crate) team: Option<String>,
    /// From its last good version.
    pub(crate) definitions: Arc<[Definition]>,
    pub(crate) problem: Option<String>,
}

impl CatalogEntry {
    /// The next version of this entry.
    pub(crate) fn updated(self, read: Result<Vec<Definition>, String>) -> Self {
        match read {
            Ok(definitions) => Self { definitions: definitions.into(), problem: None, ..self },
            Err(problem) if self.definitions.is_empty() => Self { problem: Some(problem), ..self },
            Err(problem) => Self { problem: Some(format!("{problem}; keeping its last good version")), ..self },
        }
    }
}

impl Catalog {
    /// The operator's definitions, and then each team's as `namespace/name`.
    pub fn names(&self) -> Vec<String> {
        let of_teams =
            self.teams.iter().flat_map(|(team, shelf)| shelf.keys().map(move |name| format!("{team}/{name}")));
        self.shared.keys().map(ToString::to_string).chain(of_teams).collect()
    }

    /// The same on hosts whose definitions and values say the same, wherever those are kept.
    pub fn fingerprint(&self) -> String {
        let all = self.shared.values().chain(self.teams.values().flat_map(DefinitionMap::values));
        let definitions = Vec::from_iter(all.map(|definition| &definition.fingerprint));
        // Values matter only to templates.
        let has_templates =
            self.teams.values().chain([&self.shared]).flat_map(DefinitionMap::values).any(Definition::is_template);
        let values = has_templates.then(|| serde_json::to_value(&self.values).ok());
        fingerprint_of(json!([self.names(), definitions, values]))
    }

    /// Each with its file or ConfigMap.
    pub fn problems(&self) -> &[String] {
        &self.problems
    }

    /// A ConfigMap beats a file of the same name. Between two of a kind, the first wins and the second is a problem.
    pub(crate) fn new(files: &[CatalogEntry], config_maps: &[CatalogEntry], values: minijinja::Value) -> Self {
        let mut catalog = Self { values, ..Self::default() };
        for entries in [files, config_maps] {
            let mut origins = BTreeMap::new();
            for CatalogEntry { origin, team, definitions, problem } in entries {
                catalog.problems.extend(problem.iter().map(|problem| format!("{origin}: {problem}")));
                for definition in definitions.iter() {
                    if let Some(first) = origins.get(&(team, &definition.name)) {
                        catalog
                            .problems
                            .push(format!("{origin}: {} is already defined in {first}; rename one", definition.name));
                        continue;
                    }
                    origins.insert((team, &definition.name), origin);
                    let shelf = team.clone().map_or(&mut catalog.shared, |team| catalog.teams.entry(team).or_default());
                    shelf.insert(definition.name.clone(), definition.clone());
                }
            }
        }
        for (team, shelf) in &mut catalog.teams {
            for (name, _) in shelf.extract_if(.., |name, _| catalog.shared.contains_key(name)) {
                catalog
                    .problems
                    .push(format!("the namespace {team} defines {name}, which is the operator's; rename it"));
            }
        }
        catalog
    }

    /// What pods in `namespace` can ask for.
    pub(crate) fn visible_in(&self, namespace: &str) -> impl Iterator<Item = &Definition> {
        self.shared.values().chain(self.teams.get(namespace).into_iter().flat_map(DefinitionMap::values))
    }

    pub(crate) fn get(&self, name: &DefinitionName, namespace: &str) -> Option<&Definition> {
        self.shared.get(name).or_else(|| self.teams.get(namespace)?.get(name))
    }

    #[cfg(test)]
    pub(crate) fn from_text(text: &str) -> Self {
        let entry =
            CatalogEntry { definitions: Definition::parse_all(text).unwrap().into(), ..CatalogEntry::default() };
        Self::new(&[entry], &[], minijinja::Value::UNDEFINED)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fingerprint_follows_meaning_and_not_layout() {
        let of = |text: &str| Catalog::from_text(text).fingerprint();
        let first = of("{name: a, env: [{name: A, value: b}]}\n---\nname: z");
        assert_eq!(first, of("name: z\n---\n# A comment.\nenv:\n- {value: b, name: A}\nname: A:latest"));
        assert_ne!(first, of("{name: a, env: [{name: A, value: c}]}\n---\nname: z"));
        assert_ne!(first, of("{name: a, env: [{name: A, value: b}]}\n---\nname: x"));

        let with_values = |tag: u8| {
            let values = minijinja::value::Serde(json!({"tag": tag})).into();
            Catalog { values, ..Catalog::from_text("{name: a, template: true}") }.fingerprint()
        };
        assert_ne!(with_values(1), with_values(2));
    }

    #[test]
    fn a_config_map_beats_a_file_and_a_team_beats_nobody() {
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
            catalog.get(&name.parse().unwrap(), namespace).map(|one| one.unknown_keys[0].as_str())
        };
        assert_eq!([found("a", "t"), found("b", "t"), found("b", "other")], [Some("map"), Some("team"), None]);
        assert_eq!((catalog.names(), catalog.problems().len()), (vec!["a".into(), "t/b".into()], 2));
    }
}

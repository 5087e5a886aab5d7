//! The set of sidecar definitions that pods can ask for.
//!
//! The operator's definitions come from files and from ConfigMaps in Hookway's namespace, and pods in every namespace
//! can use them. A team is another namespace that may define sidecars in ConfigMaps, for its own pods only.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::definition::{AutoInject, Definition, DefinitionName, fingerprint_json};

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
        let mut content = vec![json!(self.names()), json!(definitions), json!(values)];
        // Left out if there are none, so that a host agrees with one whose version has no selectors.
        if self.automatic().next().is_some() {
            content.push(self.all().map(|definition| json!(definition.auto_inject)).collect());
        }
        fingerprint_json(content.into())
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
        catalog.limit_selectors();
        catalog
    }

    /// Describes each definition by its name, revision and selectors, as JSON for the injector's Lease.
    pub(crate) fn summary(&self) -> String {
        let describe = |(team, definition): (Option<&str>, &Definition)| DefinitionSummary {
            name: definition.name.to_string(),
            team: team.map(Into::into),
            revision: definition.revision.clone(),
            auto_inject: definition.auto_inject.clone(),
            host_network: definition.allows_host_network(),
        };
        serde_json::to_string(&self.with_teams().map(describe).collect::<Vec<_>>()).unwrap_or_default()
    }

    /// Reads a [`Self::summary`]. The result tells which pods get which revision, but cannot inject them.
    pub(crate) fn from_summary(summary: &str) -> Option<Self> {
        let mut catalog = Self::default();
        for described in serde_json::from_str::<Vec<DefinitionSummary>>(summary).ok()? {
            let DefinitionSummary { name, team, revision, auto_inject, host_network } = described;
            let definition = Definition::described(name.parse().ok()?, revision, auto_inject, host_network);
            catalog.map_of(team).insert(definition.name.clone(), definition);
        }
        Some(catalog)
    }

    /// The selectors of each definition that has `autoInject`, with the team that it is confined to.
    pub(crate) fn automatic(&self) -> impl Iterator<Item = (Option<&str>, &AutoInject)> {
        self.with_teams().filter_map(|(team, definition)| Some((team, definition.auto_inject.as_ref()?)))
    }

    /// The definitions that pods in `namespace` can ask for.
    pub(crate) fn visible_in(&self, namespace: &str) -> impl Iterator<Item = &Definition> + use<'_> {
        self.shared.values().chain(self.teams.get(namespace).into_iter().flat_map(DefinitionMap::values))
    }

    /// Looks up a definition for a pod in `namespace`.
    pub(crate) fn get(&self, name: &DefinitionName, namespace: &str) -> Option<&Definition> {
        self.shared.get(name).or_else(|| self.teams.get(namespace)?.get(name))
    }

    /// Like [`Self::get`], for a name as someone has written it.
    pub(crate) fn find(&self, name: &str, namespace: &str) -> Option<&Definition> {
        self.get(&name.parse().ok()?, namespace)
    }

    /// Builds a catalog of the definitions in `text`, which must be valid.
    #[cfg(test)]
    pub(crate) fn from_text(text: &str) -> Self {
        let entry =
            CatalogEntry { definitions: Definition::parse_all(text).unwrap().into(), ..CatalogEntry::default() };
        Self::new(&[entry], &[], minijinja::Value::UNDEFINED)
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Definition> {
        self.shared.values().chain(self.teams.values().flat_map(DefinitionMap::values))
    }

    fn with_teams(&self) -> impl Iterator<Item = (Option<&str>, &Definition)> {
        let teams = self.teams.iter().flat_map(|(team, map)| map.values().map(|one| (Some(team.as_str()), one)));
        self.shared.values().map(|definition| (None, definition)).chain(teams)
    }

    fn map_of(&mut self, team: Option<String>) -> &mut DefinitionMap {
        match team {
            Some(team) => self.teams.entry(team).or_default(),
            None => &mut self.shared,
        }
    }

    /// Turns off the `autoInject` of the definitions that would make the registration too large, the teams' first.
    fn limit_selectors(&mut self) {
        let mut total = 0;
        let teams = self.teams.iter_mut().map(|(team, map)| (format!("{team}/"), map, MAX_SELECTORS_OF_TEAM));
        for (prefix, map, limit) in [(String::new(), &mut self.shared, MAX_SELECTORS)].into_iter().chain(teams) {
            for (index, definition) in map.values_mut().filter(|one| one.auto_inject.is_some()).enumerate() {
                if index < limit && total < MAX_SELECTORS {
                    total += 1;
                    continue;
                }
                definition.auto_inject = None;
                self.problems.push(format!(
                    "the autoInject of {prefix}{} is ignored, because only {MAX_SELECTORS} definitions can have one, \
                     and {MAX_SELECTORS_OF_TEAM} of one team; have the pods ask for it by name",
                    definition.name
                ));
            }
        }
    }

    /// Adds the entries of one kind of source. They override the definitions that are already in the catalog.
    fn add_entries(&mut self, entries: &[CatalogEntry]) {
        let values_fingerprint = fingerprint_json(serde_json::to_value(&self.values).unwrap_or_default());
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
                self.map_of(team.clone()).insert(name.clone(), definition.clone().with_values(&values_fingerprint));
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

/// One definition in a [`Catalog::summary`].
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct DefinitionSummary {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    team: Option<String>,
    revision: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    auto_inject: Option<AutoInject>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    host_network: bool,
}

type DefinitionMap = BTreeMap<DefinitionName, Definition>;

/// Each definition that has `autoInject` adds a webhook to the registration.
const MAX_SELECTORS: usize = 64;
const MAX_SELECTORS_OF_TEAM: usize = 8;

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
    fn a_revision_follows_the_values_only_if_the_template_uses_them() {
        let revision = |text: &str, tag: u8| {
            let entry = CatalogEntry::default().updated(Definition::parse_all(text));
            let catalog = Catalog::new(&[entry], &[], minijinja::value::Serde(json!({"tag": tag})).into());
            catalog.all().next().unwrap().revision.clone()
        };
        let template = |variable: &str| format!("{{name: a, template: true, labels: {{a: '{{{{ {variable} }}}}'}}}}");
        assert_ne!(revision(&template("values.tag"), 1), revision(&template("values.tag"), 2));
        assert_eq!(revision(&template("namespace"), 1), revision(&template("namespace"), 2));
    }

    #[test]
    fn a_wider_selector_changes_the_fingerprint_but_makes_no_pod_stale() {
        let [narrow, wide] = ["{matchLabels: {a: b}}", "{}"]
            .map(|selector| Catalog::from_text(&format!("{{name: a, autoInject: {{podSelector: {selector}}}}}")));
        assert_ne!(narrow.fingerprint(), wide.fingerprint());
        assert_eq!(narrow.all().next().unwrap().revision, wide.all().next().unwrap().revision);
    }

    #[test]
    fn a_team_cannot_fill_the_registration() {
        let text: String =
            (0..9).map(|n| format!("---\n{{name: d{n}, autoInject: {{podSelector: {{}}}}}}\n")).collect();
        let entry = CatalogEntry { team: Some("t".into()), ..CatalogEntry::default() };
        let catalog = Catalog::new(&[], &[entry.updated(Definition::parse_all(&text))], minijinja::Value::UNDEFINED);
        assert_eq!(catalog.automatic().count(), MAX_SELECTORS_OF_TEAM);
        assert!(catalog.problems()[0].starts_with("the autoInject of t/d8 is ignored"));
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

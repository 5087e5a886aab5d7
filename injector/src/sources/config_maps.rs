//! Definitions in ConfigMaps: each value of each one that has the label.

use std::collections::BTreeMap;

use hookway_base::{Check, Health, lock, supervisor};
use hookway_cluster::{Reflector, WatchSpec};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Client, ResourceExt};

use super::Definitions;
use crate::catalog::CatalogEntry;
use crate::definition::Definition;

pub struct ConfigMapScope {
    /// Where the operator's are.
    pub namespace: String,
    /// A label selector. Empty is every ConfigMap.
    pub selector: String,
    pub teams: Teams,
}

/// The namespaces that may define sidecars for their own pods.
pub enum Teams {
    Only(Vec<String>),
    All,
}

impl Definitions {
    pub fn watch_config_maps(&self, client: &Client, scope: &ConfigMapScope, health: &Health) {
        let all = WatchSpec::of::<ConfigMap>().labelled(&scope.selector);
        let watches: BTreeMap<_, _> = match &scope.teams {
            Teams::All => [("every namespace", all)].into(),
            Teams::Only(teams) => teams
                .iter()
                .chain([&scope.namespace])
                .map(|name| (name.as_str(), all.clone().in_namespace(name)))
                .collect(),
        };
        lock(&self.0.sources).config_maps.resize(watches.len(), None);
        self.0.unread.send_replace(watches.len());
        for (index, (place, collection)) in watches.into_iter().enumerate() {
            let check = health.check(&format!("sidecar ConfigMaps in {place}"), "the first list from the API server");
            let team = (matches!(scope.teams, Teams::Only(_)) && place != scope.namespace).then(|| place.to_owned());
            let start = if team.is_some() { Reflector::start_revocable } else { Reflector::start };
            let mirror = start(client, collection);
            let following = self.clone().follow(index, mirror, team, scope.namespace.clone(), check);
            supervisor::spawn_forever("the watch of sidecar ConfigMaps", following);
        }
    }

    async fn follow(
        self,
        index: usize,
        mut mirror: Reflector<ConfigMap>,
        team: Option<String>,
        operators: String,
        check: Check,
    ) {
        let (mut known, mut is_first) = (ConfigMapCache::new(), true);
        loop {
            let maps = mirror.objects().await;
            if let Ok(maps) = &maps {
                known = read(maps.values(), known, &operators);
                self.update(|sources| {
                    sources.config_maps[index] = Some(known.values().map(|(_, entry)| entry.clone()).collect())
                });
            }
            match (&maps, &team) {
                // A team's Role goes with its namespace, and that must not stop everyone else's pods.
                (Err(error), Some(name)) if error.is_forbidden() => {
                    let origin = format!("the ConfigMaps in {name}");
                    let entry = CatalogEntry { origin, team: team.clone(), ..CatalogEntry::default() }
                        .updated(Err(error.to_string()));
                    self.update(|sources| sources.config_maps[index] = Some(vec![entry]));
                    check.pass();
                }
                _ => check.report(&maps),
            }
            if std::mem::take(&mut is_first) {
                self.0.unread.send_modify(|unread| *unread -= 1);
            }
            mirror.changed().await;
        }
    }
}

/// By origin: the text that was last read, and what came of it.
type ConfigMapCache = BTreeMap<String, (String, CatalogEntry)>;

fn read<'a>(maps: impl Iterator<Item = &'a ConfigMap>, mut before: ConfigMapCache, operators: &str) -> ConfigMapCache {
    let mut known = ConfigMapCache::new();
    for (map, (key, text)) in maps.flat_map(|map| map.data.iter().flatten().map(move |value| (map, value))) {
        let namespace = map.namespace().unwrap_or_default();
        let origin = format!("the ConfigMap {namespace}/{}, key {key}", map.name_any());
        let entry = match before.remove(&origin) {
            Some((same, entry)) if same == *text => entry,
            Some((_, entry)) => entry.updated(parse(text)),
            None => CatalogEntry {
                origin: origin.clone(),
                team: (namespace != operators).then_some(namespace),
                ..CatalogEntry::default()
            }
            .updated(parse(text)),
        };
        known.insert(origin, (text.clone(), entry));
    }
    known
}

/// tumblr's injector ignores `inherits` here, and pods that move over must not change. The log says so.
fn parse(text: &str) -> Result<Vec<Definition>, String> {
    let definitions = Definition::parse_all(text.trim_start_matches('\u{feff}'))?;
    for definition in definitions.iter().filter(|definition| definition.inherits.is_some()) {
        tracing::warn!("{}: `inherits` works only between files, and is ignored in a ConfigMap", definition.name);
    }
    Ok(definitions)
}

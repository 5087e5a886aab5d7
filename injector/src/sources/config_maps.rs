//! Loading definitions from ConfigMaps. Every value in the `data` of a selected ConfigMap holds definitions.

use std::collections::BTreeMap;
use std::sync::Arc;

use hookway_base::{Check, Health, lock, supervisor};
use hookway_cluster::{Reflector, WatchSpec};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Client, ResourceExt};
use tracing::warn;

use super::state::DefinitionsState;
use crate::catalog::CatalogEntry;
use crate::definition::Definition;

/// Which ConfigMaps hold sidecar definitions.
pub struct ConfigMapScope {
    /// The namespace of the operator's ConfigMaps, whose definitions pods in every namespace can use.
    pub namespace: String,
    /// A label selector. An empty one selects every ConfigMap.
    pub selector: String,
    pub teams: Teams,
}

/// The namespaces that may define sidecars for their own pods.
pub enum Teams {
    /// Only these namespaces. Each gets a watch of its own, so a Role in each is enough.
    Only(Vec<String>),
    /// Every namespace, through one cluster-wide watch.
    All,
}

/// Starts the watches that `scope` needs, each of which writes its definitions to `state`.
pub(super) fn start_watches(state: &Arc<DefinitionsState>, client: &Client, scope: &ConfigMapScope, health: &Health) {
    let selected = WatchSpec::of::<ConfigMap>().labelled(&scope.selector);
    // Each watch is keyed by how its readiness check names it, which also removes a namespace that is listed twice.
    let mut specs = BTreeMap::new();
    match &scope.teams {
        Teams::All => {
            specs.insert("every namespace", selected);
        }
        Teams::Only(teams) => {
            for namespace in teams.iter().chain([&scope.namespace]) {
                specs.insert(namespace, selected.clone().in_namespace(namespace));
            }
        }
    }
    lock(&state.contents).config_maps.resize(specs.len(), None);
    state.pending_watches.send_replace(specs.len());

    for (index, (namespace, spec)) in specs.into_iter().enumerate() {
        let is_team = matches!(scope.teams, Teams::Only(_)) && namespace != scope.namespace;
        let watch = ConfigMapWatch {
            state: state.clone(),
            index,
            check: health.check(&format!("sidecar ConfigMaps in {namespace}"), "the first list from the API server"),
            team: if is_team { Some(namespace.into()) } else { None },
            operator_namespace: scope.namespace.clone(),
            cache: BTreeMap::new(),
        };
        // A team loses its definitions when Hookway loses the permission to read them.
        let reflector = if is_team { Reflector::start_revocable(client, spec) } else { Reflector::start(client, spec) };
        supervisor::spawn_forever("the watch of sidecar ConfigMaps", watch.run(reflector));
    }
}

/// The task that loads the ConfigMaps of one namespace, or of all namespaces.
struct ConfigMapWatch {
    state: Arc<DefinitionsState>,
    /// The position of this watch's entries in `SourceContents::config_maps`.
    index: usize,
    check: Check,
    /// The namespace of this watch, if it is for a single team.
    team: Option<String>,
    operator_namespace: String,
    /// Each ConfigMap value by its origin, so that only the values which have changed are parsed again.
    cache: BTreeMap<String, ParsedValue>,
}

/// The text of one value in a ConfigMap, and the result of parsing it.
struct ParsedValue {
    text: String,
    entry: CatalogEntry,
}

impl ConfigMapWatch {
    async fn run(mut self, mut reflector: Reflector<ConfigMap>) {
        self.load(&mut reflector).await;
        self.state.pending_watches.send_modify(|pending| *pending -= 1);
        loop {
            reflector.changed().await;
            self.load(&mut reflector).await;
        }
    }

    /// Publishes the definitions in the reflector's current ConfigMaps, and updates the readiness check.
    async fn load(&mut self, reflector: &mut Reflector<ConfigMap>) {
        let listed = reflector.objects().await;
        match (&listed, &self.team) {
            (Ok(config_maps), _) => {
                self.refresh_cache(config_maps);
                self.publish(self.cache.values().map(|parsed| parsed.entry.clone()).collect());
                self.check.report(&listed);
            }
            // A team's Role is deleted along with its namespace, and that must not block everyone else's pods.
            (Err(error), Some(team)) if error.is_forbidden() => {
                self.publish(vec![CatalogEntry {
                    origin: format!("the ConfigMaps in {team}"),
                    team: Some(team.clone()),
                    problem: Some(error.to_string()),
                    ..CatalogEntry::default()
                }]);
                self.check.pass();
            }
            (Err(_), _) => self.check.report(&listed),
        }
    }

    fn refresh_cache(&mut self, config_maps: &BTreeMap<String, ConfigMap>) {
        let mut previous = std::mem::take(&mut self.cache);
        for config_map in config_maps.values() {
            let namespace = config_map.namespace().unwrap_or_default();
            let team = if namespace == self.operator_namespace { None } else { Some(namespace.clone()) };
            for (key, text) in config_map.data.iter().flatten() {
                let origin = format!("the ConfigMap {namespace}/{}, key {key}", config_map.name_any());
                let entry = match previous.remove(&origin) {
                    Some(cached) if cached.text == *text => cached.entry,
                    Some(cached) => cached.entry.updated(parse(text)),
                    None => {
                        let empty =
                            CatalogEntry { origin: origin.clone(), team: team.clone(), ..CatalogEntry::default() };
                        empty.updated(parse(text))
                    }
                };
                self.cache.insert(origin, ParsedValue { text: text.clone(), entry });
            }
        }
    }

    fn publish(&self, entries: Vec<CatalogEntry>) {
        self.state.update(|contents| contents.config_maps[self.index] = Some(entries));
    }
}

/// Parses one value of a ConfigMap, which starts with a BOM if it was made from a file that did.
fn parse(text: &str) -> Result<Vec<Definition>, String> {
    let definitions = Definition::parse_all(text.trim_start_matches('\u{feff}'))?;
    // tumblr's injector ignores `inherits` in a ConfigMap. Honouring it would change the pods of its users.
    for definition in definitions.iter().filter(|definition| definition.inherits.is_some()) {
        warn!("{}: `inherits` works only between files, and is ignored in a ConfigMap", definition.name);
    }
    Ok(definitions)
}

//! Loading definitions from ConfigMaps. Every value in the `data` of a selected ConfigMap holds definitions.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hookway_base::{Check, Health, lock, supervisor, yaml};
use hookway_cluster::api::{self, ApiError};
use hookway_cluster::{Events, Reflector, WatchSpec};
use k8s_openapi::api::core::v1::{ConfigMap, ObjectReference};
use kube::api::ListParams;
use kube::runtime::events::EventType;
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::Value;
use tracing::warn;

use super::state::DefinitionsState;
use crate::catalog::CatalogEntry;
use crate::definition::Definition;
use crate::pod::items;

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

/// Lists the ConfigMaps in `scope`, and returns an entry for each of their values.
pub(super) async fn list_once(client: &Client, scope: &ConfigMapScope) -> Result<Vec<CatalogEntry>, ApiError> {
    let apis: Vec<Api<ConfigMap>> = match &scope.teams {
        Teams::All => vec![Api::all(client.clone())],
        Teams::Only(teams) => {
            let namespaces: BTreeSet<_> = teams.iter().chain([&scope.namespace]).collect();
            namespaces.into_iter().map(|namespace| Api::namespaced(client.clone(), namespace)).collect()
        }
    };
    let mut entries = Vec::new();
    for config_maps in apis {
        let params = ListParams::default().labels(&scope.selector);
        for config_map in api::call("list", "configmaps", config_maps.list(&params)).await? {
            for (key, text) in config_map.data.iter().flatten() {
                entries.push(empty_entry(&config_map, key, &scope.namespace).updated(parse(text)));
            }
        }
    }
    Ok(entries)
}

/// Parses the ConfigMaps in the text of a manifest. It returns `None` if the text has no ConfigMap.
///
/// If any of them has the default label for definitions, those that lack it are left out, as a chart has others too.
pub(super) fn parse_manifest(text: &str) -> Option<Result<Vec<Definition>, String>> {
    let documents = yaml::parse_manifests(text).ok()?.documents;
    let objects = documents.iter().flat_map(|document| items(&document["items"]).iter().chain([document]));
    // A definition has a `name`, and other keys in it are ignored, even `kind`.
    let mut config_maps: Vec<_> = objects.filter(|one| one["kind"] == "ConfigMap" && one["name"].is_null()).collect();
    let is_labelled = |config_map: &&Value| !config_map["metadata"]["labels"]["hookway.dev/sidecar"].is_null();
    if config_maps.iter().any(is_labelled) {
        config_maps.retain(is_labelled);
    }
    let parse_value = |(key, text): (&String, &Value)| {
        let text = text.as_str().ok_or_else(|| format!("the value of {key} is not a string; write `{key}: |`"))?;
        parse(text).map_err(|problem| format!("in the value of {key}: {problem}"))
    };
    let values = config_maps.iter().flat_map(|config_map| config_map["data"].as_object().into_iter().flatten());
    let parsed: Result<Vec<_>, _> = values.map(parse_value).collect();
    (!config_maps.is_empty()).then(|| parsed.map(|lists| lists.concat()))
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

    let events = Arc::new(Events::start(client.clone()));
    for (index, (namespace, spec)) in specs.into_iter().enumerate() {
        let is_team = matches!(scope.teams, Teams::Only(_)) && namespace != scope.namespace;
        let watch = ConfigMapWatch {
            state: state.clone(),
            index,
            check: health.check(&format!("sidecar ConfigMaps in {namespace}"), "the first list from the API server"),
            team: if is_team { Some(namespace.into()) } else { None },
            operator_namespace: scope.namespace.clone(),
            cache: BTreeMap::new(),
            events: events.clone(),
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
    events: Arc<Events>,
}

/// The text of one value in a ConfigMap, and the result of parsing it.
struct ParsedValue {
    text: String,
    entry: CatalogEntry,
    config_map: ObjectReference,
    /// The problems that there have been Events for, since the text last changed.
    reported: Vec<String>,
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
                self.report_problems();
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
            for (key, text) in config_map.data.iter().flatten() {
                let empty = empty_entry(config_map, key, &self.operator_namespace);
                let origin = empty.origin.clone();
                let (entry, reported) = match previous.remove(&origin) {
                    Some(cached) if cached.text == *text => (cached.entry, cached.reported),
                    Some(cached) => (cached.entry.updated(parse(text)), Vec::new()),
                    None => (empty.updated(parse(text)), Vec::new()),
                };
                let config_map = config_map.object_ref(&());
                self.cache.insert(origin, ParsedValue { text: text.clone(), entry, config_map, reported });
            }
        }
    }

    /// Records an Event on each ConfigMap that has a new problem. A team cannot read Hookway's log.
    fn report_problems(&mut self) {
        let catalog = self.state.catalog.load();
        for problem in catalog.problems() {
            if let Some((origin, _)) = problem.split_once(": ")
                && let Some(value) = self.cache.get_mut(origin)
                && !value.reported.contains(problem)
            {
                self.events.record(value.config_map.clone(), EventType::Warning, "Load", "InvalidSidecar", problem);
                value.reported.push(problem.clone());
            }
        }
    }

    fn publish(&self, entries: Vec<CatalogEntry>) {
        self.state.update(|contents| contents.config_maps[self.index] = Some(entries));
    }
}

/// The entry for one key of a ConfigMap, before its value has been parsed.
fn empty_entry(config_map: &ConfigMap, key: &str, operator_namespace: &str) -> CatalogEntry {
    let namespace = config_map.namespace().unwrap_or_default();
    CatalogEntry {
        origin: format!("the ConfigMap {namespace}/{}, key {key}", config_map.name_any()),
        team: (namespace != operator_namespace).then_some(namespace),
        ..CatalogEntry::default()
    }
}

/// Parses one value of a ConfigMap, which starts with a BOM if it was made from a file that did.
fn parse(text: &str) -> Result<Vec<Definition>, String> {
    let mut definitions = Definition::parse_all(text.trim_start_matches('\u{feff}'))?;
    // tumblr's injector ignores `inherits` in a ConfigMap. Honouring it would change the pods of its users.
    for definition in definitions.iter_mut().filter(|definition| definition.inherits.is_some()) {
        definition.inherits = None;
        definition.unknown_keys.push("inherits".into());
        warn!("{}: `inherits` works only between files, and is ignored in a ConfigMap", definition.name);
    }
    Ok(definitions)
}

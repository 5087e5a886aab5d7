//! Injecting sidecars into manifests, and checking definitions, without a cluster. `hookway inject` uses this.

mod lint;
mod objects;
mod pod_security;
mod undo;

use std::collections::BTreeMap;

use hookway_base::yaml::{self, ParsedManifests};
use hookway_cluster::well_known::INJECT_ANNOTATION;
use k8s_openapi::api::core::v1::PodTemplateSpec;
use serde_json::Value;

pub use self::lint::{lint, lint_for_level};
use self::objects::{PodLocation, find_pods, flatten_lists, is_pod};
pub use self::pod_security::PodSecurityLevel;
pub(crate) use self::undo::UNDO_ANNOTATION;
use crate::catalog::Catalog;
use crate::decision::{
    Decision, InjectionRecord, NamespaceDetails, Outcome, Policy, asks_for_namespace_default, decide_in,
};
use crate::definition::{Definition, DefinitionName, coerce};
use crate::namespaces::{INJECTION_LABEL, namespace_default};
use crate::pod;

/// The result of injecting the pods in one text.
pub struct Injected {
    /// Every document of the input with its pods injected. Keys keep their order.
    pub documents: Vec<Value>,
    /// The decision on each pod or pod template, with the object that has it, such as `Deployment demo/web`.
    pub decisions: Vec<(String, Decision)>,
}

/// Injects the pods and pod templates in `text`, which is YAML or JSON.
///
/// `destination` is the namespace of the objects that name none. Namespace objects in `text` supply the defaults.
pub fn inject(text: &str, destination: Option<&str>, catalog: &Catalog, policy: &Policy) -> Result<Injected, String> {
    let mut injector = ManifestInjector::new(destination, catalog, policy);
    let manifests = injector.read(text)?;
    injector.inject(manifests, &mut Vec::new())
}

/// Injects several texts of manifests, which share their Namespace objects. Read them all, and then inject each.
pub struct ManifestInjector<'a> {
    destination: Option<&'a str>,
    catalog: &'a Catalog,
    policy: &'a Policy,
    /// The Namespace objects, by name.
    namespaces: BTreeMap<String, Value>,
    updates: bool,
}

/// The documents of one text.
pub struct Manifests(ParsedManifests);

impl<'a> ManifestInjector<'a> {
    /// `destination` is the namespace of the objects that name none.
    pub fn new(destination: Option<&'a str>, catalog: &'a Catalog, policy: &'a Policy) -> Self {
        Self { destination, catalog, policy, namespaces: BTreeMap::new(), updates: false }
    }

    /// Sets whether the sidecars that a pod already has are replaced by today's.
    pub fn updating(self, updates: bool) -> Self {
        Self { updates, ..self }
    }

    /// Notes a Namespace object, for its default and its labels. It replaces any earlier one of the same name.
    pub fn add_namespace(&mut self, namespace: Value) {
        if let Some(name) = namespace["metadata"]["name"].as_str() {
            self.namespaces.insert(name.into(), namespace);
        }
    }

    /// Parses `text`, which is YAML or JSON, and notes the Namespace objects in it.
    pub fn read(&mut self, text: &str) -> Result<Manifests, String> {
        let mut parsed = yaml::parse_manifests(text)?;
        let is_object = |document: &Value| document["kind"].is_string() || document.is_array();
        if let Some(index) = parsed.documents.iter().position(|document| !is_object(document)) {
            return Err(format!("document {} is not a Kubernetes object; give it an apiVersion and a kind", index + 1));
        }
        for (kind, object) in parsed.as_written.iter_mut().flat_map(|document| flatten_lists(document, "")) {
            if kind == "Namespace" {
                self.add_namespace(object.clone());
            }
        }
        Ok(Manifests(parsed))
    }

    /// Injects the pods in `manifests`. `warnings` receives those that are not about the decision on one pod.
    pub fn inject(&self, manifests: Manifests, warnings: &mut Vec<String>) -> Result<Injected, String> {
        // Output is taken from `documents`. A pod is read from `as_written`, where an unquoted `yes` or `0644` is still
        // a string and can be given the type of its field.
        let ParsedManifests { mut documents, mut as_written } = manifests.0;
        let outputs = documents.iter_mut().flat_map(|document| flatten_lists(document, ""));
        let inputs = as_written.iter_mut().flat_map(|document| flatten_lists(document, ""));
        let mut decisions = Vec::new();
        for ((kind, output), (_, input)) in outputs.zip(inputs) {
            let metadata = |field: &str| input["metadata"][field].as_str().map(str::to_owned);
            let namespace = metadata("namespace").or(self.destination.map(Into::into));
            let name = metadata("name").or_else(|| metadata("generateName")).unwrap_or_default();
            let object = format!("{kind} {}/{name}", namespace.as_deref().unwrap_or("default"));
            warnings.extend(misplaced_request(input, &kind).map(|problem| format!("{object}: {problem}")));

            for PodLocation { pointer, is_in_usual_place } in find_pods(input, &kind) {
                let (Some(pod), Some(output)) = (input.pointer(&pointer), output.pointer_mut(&pointer)) else {
                    continue;
                };
                let owner = if is_in_usual_place { object.clone() } else { format!("{object} at {pointer}") };
                let own_namespace = pod["metadata"]["namespace"].as_str().filter(|_| pod["kind"] == "Pod");
                let result = self.inject_pod(pod.clone(), own_namespace.or(namespace.as_deref()));
                // What only looks like a pod, such as a pattern in a policy, must not get a namespace's default.
                if !is_in_usual_place && !self.has_request(pod) && !matches!(result, Ok((_, None))) {
                    warnings.push(format!(
                        "{owner}: this may be a pod template, and is left for the cluster to inject; to inject it \
                         here, give it the annotation {INJECT_ANNOTATION}"
                    ));
                    continue;
                }
                let (decision, changed) = result.map_err(|problem| format!("{owner}: in its pod, {problem}"))?;
                if let Some(changed) = changed.or_else(|| is_in_usual_place.then(|| coerced(pod)).flatten()) {
                    *output = changed;
                }
                decisions.push((owner, decision));
            }
        }
        Ok(Injected { documents, decisions })
    }

    /// Decides on one pod, and returns the decision with the pod if that has changed.
    ///
    /// An invalid pod that gets no sidecar is no error. It passes through, for the API server to judge.
    fn inject_pod(&self, mut pod: Value, known_namespace: Option<&str>) -> Result<(Decision, Option<Value>), String> {
        let name = known_namespace.unwrap_or("default");
        let type_check = coerce::<PodTemplateSpec>(&mut pod, None).map(drop);
        let record = InjectionRecord::read(&pod, self.policy);
        let is_update = self.updates && record.names().next().is_some();
        let mut warnings = if is_update { undo::undo(&mut pod)? } else { Vec::new() };

        let namespace = self.namespaces.get(name);
        let default = match namespace {
            Some(namespace) => namespace_default(namespace),
            None if is_update => self.assumed_default(&pod, &record, name),
            None => None,
        };
        let metadata = namespace.map_or(&Value::Null, |namespace| &namespace["metadata"]);
        let decide = |name| {
            let namespace = NamespaceDetails { name, default: default.as_deref(), metadata };
            decide_in(&pod, namespace, self.catalog, self.policy)
        };
        let mut decision = decide(name);
        if is_update || !matches!(decision.outcome, Outcome::Skipped(_)) {
            type_check?;
        }
        if namespace.is_none() && self.catalog.visible_in(name).any(Definition::reads_namespace) {
            warnings.push(format!(
                "some definitions depend on the labels of the namespace {name}; add it to the input, or give --from-cluster"
            ));
        }
        let mut changed = is_update.then(|| pod.clone());
        if let Outcome::Injected { pod: injected, .. } = &decision.outcome {
            // If the namespace is only a guess, find out whether the result depends on it.
            let is_same_elsewhere =
                || matches!(decide("another").outcome, Outcome::Injected { pod, .. } if pod == *injected);
            if known_namespace.is_none() && !is_same_elsewhere() {
                warnings.push("its sidecar is made for the namespace default; for another, give -n".into());
            }
            undo::record(&pod, changed.insert(injected.clone()));
        }
        if let Some(changed) = &changed {
            let kept = InjectionRecord::read(changed, self.policy);
            let removed = record.names().filter(|name| is_update && kept.names().all(|other| other != *name));
            warnings.extend(removed.map(|name| format!("it does not get {name} any more, so that is removed")));
        }
        decision.warnings.extend(warnings);
        Ok((decision, changed))
    }

    /// The default that an injected pod's namespace must have had, for an update that is not given the Namespace.
    fn assumed_default(&self, pod: &Value, record: &InjectionRecord, namespace: &str) -> Option<String> {
        let own_list = pod::annotation(pod, INJECT_ANNOTATION).unwrap_or("true");
        let is_from_default = |name: &&str| {
            self.catalog.find(name, namespace).is_some_and(|definition| definition.auto_inject.is_none())
                && own_list.split(',').all(|own| own.trim().parse().ok() != name.parse::<DefinitionName>().ok())
        };
        let names: Vec<_> = record.definitions.iter().map(String::as_str).filter(is_from_default).collect();
        let takes_default = !self.has_request(pod) || asks_for_namespace_default(pod);
        (takes_default && !names.is_empty()).then(|| names.join(","))
    }

    fn has_request(&self, pod: &Value) -> bool {
        [INJECT_ANNOTATION, &self.policy.tumblr_request_annotation()]
            .iter()
            .any(|key| pod::annotation(pod, key).is_some())
    }
}

/// Returns the pod with each scalar in the type of its field, if it is valid.
fn coerced(pod: &Value) -> Option<Value> {
    let mut pod = pod.clone();
    coerce::<PodTemplateSpec>(&mut pod, None).is_ok().then_some(pod)
}

/// Describes a request for sidecars that has no effect where it is, as when the object's `kind` is mistyped.
fn misplaced_request(object: &Value, kind: &str) -> Option<String> {
    let has_request = pod::annotation(object, INJECT_ANNOTATION).is_some();
    if kind == "Pod" {
        (has_request && !is_pod(object)).then(|| "it asks for a sidecar, but has no list at spec.containers".into())
    } else if is_pod(object) && (has_request || object["apiVersion"] == "v1") {
        Some(format!("it looks like a pod, and is not injected because its kind is {kind:?} and not \"Pod\""))
    } else if kind != "Namespace" && (has_request || !object["metadata"]["labels"][INJECTION_LABEL].is_null()) {
        Some(format!(
            "{INJECT_ANNOTATION} works on a Pod, a pod template or a Namespace, and has no effect on a {kind:?}"
        ))
    } else {
        None
    }
}

#[cfg(test)]
mod tests;

//! Comparing the sidecars of an existing pod with those that it would get today. Nothing here does I/O.

use std::collections::BTreeMap;

use hookway_cluster::membership::Peer;
use serde::Serialize;
use serde_json::Value;

use crate::catalog::Catalog;
use crate::decision::{
    ChosenBy, InjectionRecord, NamespaceDetails, Policy, can_be_selected, requested_names, selected_by_labels,
};
use crate::definition::DefinitionName;
use crate::namespaces::namespace_default;
use crate::offline::UNDO_ANNOTATION;
use crate::pod;

/// The annotation on an injector's Lease that has the summary of its catalog.
pub(crate) const SUMMARY_ANNOTATION: &str = "hookway.dev/revisions";

/// What it takes to judge the pods of one cluster.
pub struct SidecarAudit {
    catalog: Option<Catalog>,
    policy: Policy,
    /// The default and the `metadata` of each namespace, by its name.
    namespaces: BTreeMap<String, (Option<String>, Value)>,
}

/// The sidecars that one pod has or should have.
#[non_exhaustive]
pub struct AuditedPod {
    /// The name of each definition, and its state.
    pub sidecars: Vec<(String, SidecarState)>,
    /// A definition that the pod or its namespace names and that does not exist. A new pod would be denied for it.
    pub undefined: Option<String>,
    /// Whether `hookway inject` wrote the sidecars into the pod's manifest, so that a new pod would get the same ones.
    pub is_from_manifest: bool,
}

/// How one sidecar of a pod compares with its definition.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum SidecarState {
    Current,
    /// The definition has changed since the pod was created.
    Stale,
    /// The pod should have the sidecar, and does not.
    Missing,
    /// The definition does not exist any more.
    Deleted,
    /// The pod has no record of the revision, or the definitions are not known.
    Unknown,
}

impl SidecarAudit {
    /// `namespaces` are the cluster's Namespace objects. Without a `catalog`, only what is asked for by name is judged.
    pub fn new(catalog: Option<Catalog>, namespaces: impl IntoIterator<Item = Value>, policy: Policy) -> Self {
        let entry = |namespace: Value| {
            let name = namespace["metadata"]["name"].as_str()?.to_owned();
            let metadata = serde_json::json!({"labels": namespace["metadata"]["labels"]});
            Some((name, (namespace_default(&namespace), metadata)))
        };
        Self { catalog, policy, namespaces: namespaces.into_iter().filter_map(entry).collect() }
    }

    /// Reads from an injector's Lease what an audit needs of its definitions. The result cannot inject pods.
    pub fn catalog_of(injector: &Peer) -> Option<Catalog> {
        Catalog::from_summary(injector.annotation(SUMMARY_ANNOTATION)?)
    }

    /// Judges one pod. Only its metadata and `spec.hostNetwork` are read.
    pub fn examine(&self, pod: &Value) -> AuditedPod {
        let name = pod["metadata"]["namespace"].as_str().unwrap_or("default");
        let (default, metadata) = match self.namespaces.get(name) {
            Some((default, metadata)) => (default.as_deref(), metadata),
            None => (None, &Value::Null),
        };
        let namespace = NamespaceDetails { name, default, metadata };
        let empty = Catalog::default();
        let catalog = self.catalog.as_ref().unwrap_or(&empty);
        let record = InjectionRecord::read(pod, &self.policy);

        let state_of = |name: &str| match (catalog.find(name, namespace.name), record.revision(name)) {
            (None, _) if self.catalog.is_some() => SidecarState::Deleted,
            (Some(definition), Some(revision)) if definition.revision == revision => SidecarState::Current,
            (Some(_), Some(_)) => SidecarState::Stale,
            _ => SidecarState::Unknown,
        };
        let mut sidecars: Vec<_> = record.names().map(|name| (name.to_owned(), state_of(name))).collect();

        let mut wanted = requested_names(pod, namespace, catalog, &self.policy).unwrap_or_default();
        if can_be_selected(pod, namespace, &self.policy) {
            let selected = selected_by_labels(&pod::labels(&pod["metadata"]), namespace, catalog);
            wanted.extend(selected.iter().map(|definition| (definition.name.as_str(), ChosenBy::Selector)));
        }
        let mut undefined = None;
        for (name, chosen_by) in wanted {
            let name = name.parse::<DefinitionName>().map_or_else(|_| name.to_owned(), |name| name.to_string());
            let definition = catalog.find(&name, namespace.name);
            let is_tumblr = chosen_by == ChosenBy::TumblrAnnotation;
            if definition.is_none() && self.catalog.is_some() && !is_tumblr {
                undefined = Some(name.clone());
            }
            let is_withheld = pod["spec"]["hostNetwork"] == true
                && !is_tumblr
                && definition.is_some_and(|definition| !definition.allows_host_network());
            if !is_withheld && sidecars.iter().all(|(known, _)| *known != name) {
                sidecars.push((name, SidecarState::Missing));
            }
        }
        AuditedPod { sidecars, undefined, is_from_manifest: pod::annotation(pod, UNDO_ANNOTATION).is_some() }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::SidecarState::{Current, Deleted, Missing, Stale, Unknown};
    use super::*;
    use crate::{Outcome, PodNamespace, decide};

    fn pod(metadata: Value) -> Value {
        json!({"metadata": metadata, "spec": {"containers": [{"name": "app"}]}})
    }

    fn injected(pod: &Value, definitions: &str) -> Value {
        let namespace = PodNamespace { namespace: "default", default: None };
        match decide(pod, namespace, &Catalog::from_text(definitions), &Policy::new(None, "t")).outcome {
            Outcome::Injected { pod, .. } => pod,
            other => panic!("{other:?}"),
        }
    }

    /// Judges the pod by the summary of the definitions, as a Lease would have it.
    fn audit(pod: &Value, definitions: &str) -> AuditedPod {
        let catalog = Catalog::from_summary(&Catalog::from_text(definitions).summary());
        let namespace = json!({"metadata": {"name": "default", "labels": {"tier": "web"}}});
        SidecarAudit::new(catalog, [namespace], Policy::new(None, "t")).examine(pod)
    }

    fn states(pod: &Value, definitions: &str) -> Vec<SidecarState> {
        audit(pod, definitions).sidecars.into_iter().map(|(_, state)| state).collect()
    }

    #[test]
    fn a_sidecar_is_judged_by_its_recorded_revision_with_either_annotation() {
        for key in ["hookway.dev/inject", "t/request"] {
            let asking = pod(json!({"annotations": {key: "A:latest"}}));
            let running = injected(&asking, "name: a");
            assert_eq!(states(&asking, "name: a"), [Missing]);
            assert_eq!(states(&running, "name: a # Only a comment is new."), [Current]);
            assert_eq!(states(&running, "{name: a, hostPID: true}"), [Stale]);
            assert_eq!(states(&running, "name: b"), [Deleted]);
        }
    }

    #[test]
    fn a_pod_with_no_recorded_revision_is_not_called_current() {
        let old = pod(json!({"annotations": {"hookway.dev/inject": "a", "hookway.dev/injected": "a"}}));
        assert_eq!(states(&old, "name: a"), [Unknown]);
    }

    #[test]
    fn a_selected_pod_without_the_sidecar_is_missing_it_unless_it_would_not_get_it() {
        let definition = "{name: a, autoInject: {namespaceSelector: {matchLabels: {tier: web}}}}";
        assert_eq!(states(&pod(json!({})), definition), [Missing]);
        assert_eq!(states(&pod(json!({"namespace": "other"})), definition), []);
        assert_eq!(states(&pod(json!({"annotations": {"hookway.dev/inject": "false"}})), definition), []);
        assert_eq!(states(&json!({"spec": {"hostNetwork": true}}), definition), []);
    }

    #[test]
    fn a_definition_that_is_named_and_gone_is_reported_as_blocking_new_pods() {
        let running = injected(&pod(json!({"annotations": {"hookway.dev/inject": "a"}})), "name: a");
        assert_eq!(audit(&running, "name: b").undefined.as_deref(), Some("a"));
    }
}

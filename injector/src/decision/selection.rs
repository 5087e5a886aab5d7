//! Finding out from a pod's annotations and its namespace's default which definitions it asks for.

use hookway_cluster::well_known::INJECT_ANNOTATION;
use serde_json::Value;

use super::outcome::Skip;
use super::policy::{PodNamespace, Policy};
use crate::catalog::Catalog;
use crate::definition::Definition;
use crate::pod::{self, MIRROR_POD_ANNOTATION};

/// What a pod's annotations and namespace call for, before any definition has been rendered.
pub(super) enum SidecarSelection<'a> {
    /// The pod asks for definitions, and all of them exist.
    Inject(RequestedSidecars<'a>),
    /// The pod is admitted unchanged.
    Skip(Skip),
    /// The pod asks for a definition that does not exist, and is denied with this message.
    Deny(String),
}

/// The definitions that a pod asks for.
pub(super) struct RequestedSidecars<'a> {
    /// In the pod's order, without repeats. There is at least one.
    pub(super) definitions: Vec<&'a Definition>,
    pub(super) dialect: Dialect,
}

/// Whose annotations a pod uses. A pod that uses tumblr's is treated as tumblr's injector would treat it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Dialect {
    Hookway,
    Tumblr,
}

/// Whether the pod has `hookway.dev/inject: "true"`, by which it asks for its namespace's default.
pub(crate) fn asks_for_namespace_default(pod: &Value) -> bool {
    non_blank_annotation(pod, INJECT_ANNOTATION).is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

/// Looks up the definitions that `pod` asks for. Only the pod's annotations are read.
pub(super) fn select<'a>(
    pod: &Value,
    namespace: PodNamespace<'_>,
    catalog: &'a Catalog,
    policy: &Policy,
) -> SidecarSelection<'a> {
    let Some((names, dialect)) = requested_names(pod, namespace, policy) else {
        return SidecarSelection::Skip(Skip::NotAsked);
    };
    if dialect == Dialect::Hookway && names.eq_ignore_ascii_case("false") {
        return SidecarSelection::Skip(Skip::OptedOut);
    }
    if policy.excluded_namespaces.iter().any(|excluded| excluded == namespace.namespace) {
        return SidecarSelection::Skip(Skip::ExcludedNamespace);
    }
    if non_blank_annotation(pod, MIRROR_POD_ANNOTATION).is_some() {
        return SidecarSelection::Skip(Skip::StaticPod);
    }
    if names.is_empty() {
        return SidecarSelection::Skip(Skip::NoDefault);
    }

    let find = |name: &str| catalog.get(&name.parse().ok()?, namespace.namespace);
    if dialect == Dialect::Tumblr {
        let status = non_blank_annotation(pod, &policy.tumblr_status_annotation());
        if status.is_some_and(|status| status.eq_ignore_ascii_case("injected")) {
            return SidecarSelection::Skip(Skip::AlreadyInjected);
        }
        return match find(names) {
            Some(definition) => SidecarSelection::Inject(RequestedSidecars { definitions: vec![definition], dialect }),
            None => SidecarSelection::Skip(Skip::Missing(names.into())),
        };
    }

    let mut definitions: Vec<&Definition> = Vec::new();
    for name in names.split(',').map(str::trim).filter(|name| !name.is_empty()) {
        let Some(definition) = find(name) else {
            return SidecarSelection::Deny(unknown_definition_message(name, catalog, namespace.namespace));
        };
        if !definitions.iter().any(|earlier| earlier.name == definition.name) {
            definitions.push(definition);
        }
    }
    if definitions.is_empty() {
        return SidecarSelection::Deny(unknown_definition_message(names, catalog, namespace.namespace));
    }
    SidecarSelection::Inject(RequestedSidecars { definitions, dialect })
}

/// Returns the text of the pod's request. Hookway's annotation takes precedence over tumblr's, and either of them over
/// the namespace's default.
fn requested_names<'a>(pod: &'a Value, namespace: PodNamespace<'a>, policy: &Policy) -> Option<(&'a str, Dialect)> {
    if let Some(names) = non_blank_annotation(pod, INJECT_ANNOTATION) {
        return match namespace.default {
            Some(default) if names.eq_ignore_ascii_case("true") => Some((default.trim(), Dialect::Hookway)),
            _ => Some((names, Dialect::Hookway)),
        };
    }
    if let Some(name) = non_blank_annotation(pod, &policy.tumblr_request_annotation()) {
        return Some((name, Dialect::Tumblr));
    }
    Some((namespace.default?.trim(), Dialect::Hookway))
}

fn non_blank_annotation<'a>(pod: &'a Value, key: &str) -> Option<&'a str> {
    pod::annotation(pod, key).map(str::trim).filter(|value| !value.is_empty())
}

fn unknown_definition_message(name: &str, catalog: &Catalog, namespace: &str) -> String {
    let known: Vec<_> = catalog.visible_in(namespace).map(|definition| definition.name.to_string()).collect();
    let known = if known.is_empty() { "there are none".into() } else { format!("there are: {}", known.join(", ")) };
    let broken = if catalog.problems().is_empty() { "" } else { " (some could not be read; see Hookway's log)" };
    format!("{INJECT_ANNOTATION} asks for {name:?}, which is not a sidecar definition; {known}{broken}")
}

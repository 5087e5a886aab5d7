//! Finding out which definitions a pod gets, from its annotations, its namespace's default and the definitions' selectors.

use hookway_cluster::admission::Labels;
use hookway_cluster::well_known::INJECT_ANNOTATION;
use serde_json::Value;

use super::outcome::Skip;
use super::policy::{NamespaceDetails, Policy};
use crate::catalog::Catalog;
use crate::definition::Definition;
use crate::pod::{self, MIRROR_POD_ANNOTATION};

/// What a pod's metadata and namespace call for, before any definition has been rendered.
pub(super) enum SidecarSelection<'a> {
    /// The pod gets these definitions, in this order and without repeats. There is at least one.
    Inject {
        definitions: Vec<(&'a Definition, ChosenBy)>,
        /// Why the pod gets nothing but what selectors give it, if that is so.
        skip_of_request: Option<Skip>,
    },
    /// The pod is admitted unchanged.
    Skip(Skip),
    /// The pod asks for a definition that does not exist, and is denied with this message.
    Deny(String),
}

/// Why a pod gets a definition.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ChosenBy {
    /// The pod's `hookway.dev/inject` names it.
    Pod,
    /// tumblr's annotation names it. The pod is then treated as tumblr's injector would treat it.
    TumblrAnnotation,
    /// It is in the namespace's default.
    Namespace,
    /// Its own `autoInject` selects the pod.
    Selector,
}

/// Whether the pod's `hookway.dev/inject` has `true`, by which it asks for its namespace's default.
pub(crate) fn asks_for_namespace_default(pod: &Value) -> bool {
    non_blank_annotation(pod, INJECT_ANNOTATION).is_some_and(|list| split(list).any(is_true))
}

/// Looks up the definitions that `pod` gets. Only the pod's annotations and labels are read.
pub(super) fn select<'a>(
    pod: &Value,
    namespace: NamespaceDetails<'_>,
    catalog: &'a Catalog,
    policy: &Policy,
) -> SidecarSelection<'a> {
    let mut definitions = Vec::new();
    let mut skip_of_request = None;
    let names = requested_names(pod, namespace, catalog, policy).unwrap_or_else(|skip| {
        skip_of_request = Some(skip);
        Vec::new()
    });
    for (name, chosen_by) in names {
        match (catalog.find(name, namespace.name), chosen_by) {
            (_, ChosenBy::TumblrAnnotation) if tumblr_injected_name(pod, policy).is_some() => {
                skip_of_request = Some(Skip::AlreadyInjected);
            }
            (Some(definition), _) => add_once(&mut definitions, definition, chosen_by),
            (None, ChosenBy::TumblrAnnotation) => skip_of_request = Some(Skip::Missing(name.into())),
            (None, _) => return SidecarSelection::Deny(unknown_definition_message(name, catalog, namespace.name)),
        }
    }
    if has_selectors(catalog, namespace) && can_be_selected(pod, namespace, policy) {
        for definition in selected_by_labels(&pod::labels(&pod["metadata"]), namespace, catalog) {
            add_once(&mut definitions, definition, ChosenBy::Selector);
        }
    }
    match skip_of_request {
        Some(skip) if definitions.is_empty() => SidecarSelection::Skip(skip),
        _ => SidecarSelection::Inject { definitions, skip_of_request },
    }
}

/// Returns the names of the definitions that the pod or its namespace asks for, of which there is at least one.
///
/// Hookway's annotation takes precedence over tumblr's, and either of them over the namespace's default.
pub(crate) fn requested_names<'a>(
    pod: &'a Value,
    namespace: NamespaceDetails<'a>,
    catalog: &Catalog,
    policy: &Policy,
) -> Result<Vec<(&'a str, ChosenBy)>, Skip> {
    let (list, chosen_by) = request(pod, namespace, policy).ok_or(Skip::NotAsked)?;
    if let Some(skip) = exemption(pod, namespace, policy) {
        return Err(skip);
    }
    if list.is_empty() {
        return Err(Skip::NoDefault);
    }
    if chosen_by == ChosenBy::TumblrAnnotation {
        return Ok(vec![(list, chosen_by)]);
    }
    let mut names = Vec::new();
    for name in split(list) {
        let stands_for_default = chosen_by == ChosenBy::Pod
            && is_true(name)
            && (namespace.default.is_some() || catalog.find(name, namespace.name).is_none());
        if stands_for_default {
            names.extend(default_names(namespace).map(|name| (name, ChosenBy::Namespace)));
        } else {
            names.push((name, chosen_by));
        }
    }
    if names.is_empty() {
        // No definition has this name, so the pod is denied with a list of those that there are.
        names.push((list, chosen_by));
    }
    Ok(names)
}

/// Whether selectors may give the pod a sidecar.
pub(crate) fn can_be_selected(pod: &Value, namespace: NamespaceDetails<'_>, policy: &Policy) -> bool {
    exemption(pod, namespace, policy).is_none()
}

/// Whether any definition that the pods of `namespace` can get has an `autoInject`.
pub(super) fn has_selectors(catalog: &Catalog, namespace: NamespaceDetails<'_>) -> bool {
    catalog.visible_in(namespace.name).any(|definition| definition.auto_inject.is_some())
}

/// The definitions whose `autoInject` selects a pod with `labels`. A team's selects only pods in its own namespace.
pub(crate) fn selected_by_labels<'a>(
    labels: &Labels,
    namespace: NamespaceDetails<'_>,
    catalog: &'a Catalog,
) -> Vec<&'a Definition> {
    let namespace_labels = namespace.labels();
    let is_selecting = |definition: &&Definition| {
        definition.auto_inject.as_ref().is_some_and(|selectors| selectors.selects(labels, &namespace_labels))
    };
    catalog.visible_in(namespace.name).filter(is_selecting).collect()
}

/// The names in the namespace's default.
pub(super) fn default_names(namespace: NamespaceDetails<'_>) -> impl Iterator<Item = &str> {
    split(namespace.default.filter(|list| !is_false(list.trim())).unwrap_or_default())
}

/// The definition that the pod has been given by tumblr's annotation, if it has.
pub(crate) fn tumblr_injected_name<'a>(pod: &'a Value, policy: &Policy) -> Option<&'a str> {
    let status = non_blank_annotation(pod, &policy.tumblr_status_annotation())?;
    let name = non_blank_annotation(pod, &policy.tumblr_request_annotation())?;
    status.eq_ignore_ascii_case("injected").then_some(name)
}

/// The reason why the pod gets no sidecar at all, whatever asks for one.
fn exemption(pod: &Value, namespace: NamespaceDetails<'_>, policy: &Policy) -> Option<Skip> {
    let request = request(pod, namespace, policy);
    if request.is_some_and(|(list, chosen_by)| chosen_by != ChosenBy::TumblrAnnotation && is_false(list)) {
        Some(Skip::OptedOut)
    } else if policy.excluded_namespaces.iter().any(|excluded| excluded == namespace.name) {
        Some(Skip::ExcludedNamespace)
    } else {
        non_blank_annotation(pod, MIRROR_POD_ANNOTATION).map(|_| Skip::StaticPod)
    }
}

/// Returns the text of the annotation that decides what the pod asks for.
fn request<'a>(pod: &'a Value, namespace: NamespaceDetails<'a>, policy: &Policy) -> Option<(&'a str, ChosenBy)> {
    let default = namespace.default.map(|list| (list.trim(), ChosenBy::Namespace));
    match non_blank_annotation(pod, INJECT_ANNOTATION) {
        Some(list) if is_true(list) && default.is_some() => default,
        Some(list) => Some((list, ChosenBy::Pod)),
        None => {
            let name = non_blank_annotation(pod, &policy.tumblr_request_annotation());
            name.map(|name| (name, ChosenBy::TumblrAnnotation)).or(default)
        }
    }
}

fn add_once<'a>(definitions: &mut Vec<(&'a Definition, ChosenBy)>, definition: &'a Definition, chosen_by: ChosenBy) {
    if definitions.iter().all(|(earlier, _)| earlier.name != definition.name) {
        definitions.push((definition, chosen_by));
    }
}

fn split(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|name| !name.is_empty())
}

fn is_true(text: &str) -> bool {
    text.eq_ignore_ascii_case("true")
}

fn is_false(text: &str) -> bool {
    text.eq_ignore_ascii_case("false")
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

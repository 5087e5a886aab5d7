//! The annotations in which a pod's injections are recorded.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::policy::Policy;
use super::selection::{ChosenBy, tumblr_injected_name};
use crate::definition::DefinitionName;
use crate::patch::{ANNOTATIONS_POINTER, NamedSidecar, PatchEditor};
use crate::pod;

/// The annotation that lists the definitions which a pod has been given.
pub(crate) const INJECTED_ANNOTATION: &str = "hookway.dev/injected";
/// The annotation that lists the containers which were added. It tells them from the pod's own of the same name.
pub(crate) const INJECTED_CONTAINERS_ANNOTATION: &str = "hookway.dev/injected-containers";
/// The annotation that gives each definition's revision, as `name=revision`.
pub(crate) const INJECTED_REVISIONS_ANNOTATION: &str = "hookway.dev/injected-revisions";

/// What injections have added to a pod.
#[derive(Default)]
pub(crate) struct InjectionRecord {
    pub(crate) definitions: Vec<String>,
    pub(crate) containers: Vec<String>,
    /// The definition that the pod has by tumblr's annotation. It is in neither of the lists.
    tumblr_definition: Option<String>,
    revisions: BTreeMap<String, String>,
}

impl InjectionRecord {
    /// Reads the annotations of a pod, of which only the metadata is needed.
    pub(crate) fn read(pod: &Value, policy: &Policy) -> Self {
        let list = |key| pod::annotation(pod, key).unwrap_or_default().split_terminator(',');
        let revisions = list(INJECTED_REVISIONS_ANNOTATION).filter_map(|entry| entry.rsplit_once('='));
        let tumblr_name = tumblr_injected_name(pod, policy).and_then(|name| name.parse::<DefinitionName>().ok());
        Self {
            definitions: list(INJECTED_ANNOTATION).map(Into::into).collect(),
            containers: list(INJECTED_CONTAINERS_ANNOTATION).map(Into::into).collect(),
            tumblr_definition: tumblr_name.map(|name| name.to_string()),
            revisions: revisions.map(|(name, revision)| (name.into(), revision.into())).collect(),
        }
    }

    /// Like [`Self::read`], but disregards a record that lists a container which the pod lacks. A manifest that was
    /// copied from a running pod can have the annotations without the containers.
    pub(super) fn read_if_intact(pod: &Value, policy: &Policy) -> Self {
        let mut record = Self::read(pod, policy);
        let is_intact = pod::annotation(pod, INJECTED_CONTAINERS_ANNOTATION).is_some()
            && record.containers.iter().all(|name| pod::has_container(pod, &json!(name)));
        if !is_intact {
            record.definitions.clear();
            record.containers.clear();
        }
        let names: Vec<_> = record.names().map(str::to_owned).collect();
        record.revisions.retain(|name, _| names.contains(name));
        record
    }

    /// The name of every definition that the pod has been given.
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.definitions.iter().chain(&self.tumblr_definition).map(String::as_str)
    }

    pub(crate) fn has(&self, name: &DefinitionName) -> bool {
        self.names().any(|injected| injected == name.as_str())
    }

    pub(crate) fn revision(&self, name: &str) -> Option<&str> {
        self.revisions.get(name).map(String::as_str)
    }

    /// Adds a sidecar. Its revision is left out if the pod already had some of its containers, from who knows when.
    pub(super) fn add(&mut self, added: &NamedSidecar<'_>, chosen_by: ChosenBy, adopted_containers: Vec<String>) {
        let name = added.definition.name.to_string();
        if adopted_containers.is_empty() {
            self.revisions.insert(name.clone(), added.definition.revision.clone());
        }
        if chosen_by == ChosenBy::TumblrAnnotation {
            self.tumblr_definition = Some(name);
            return;
        }
        self.definitions.push(name);
        self.containers.extend(adopted_containers);
        self.containers.extend(added.sidecar.container_names());
    }

    /// Sets the pod's annotations to this record.
    pub(super) fn write(&self, editor: &mut PatchEditor, policy: &Policy) {
        if self.tumblr_definition.is_some() && tumblr_injected_name(editor.get(""), policy).is_none() {
            editor.set(ANNOTATIONS_POINTER, &policy.tumblr_status_annotation(), json!("injected"));
        }
        if !self.definitions.is_empty() {
            editor.set(ANNOTATIONS_POINTER, INJECTED_CONTAINERS_ANNOTATION, self.containers.join(",").into());
            editor.set(ANNOTATIONS_POINTER, INJECTED_ANNOTATION, self.definitions.join(",").into());
        }
        let revisions: Vec<_> = self.revisions.iter().map(|(name, revision)| [name, "=", revision].concat()).collect();
        editor.set(ANNOTATIONS_POINTER, INJECTED_REVISIONS_ANNOTATION, revisions.join(",").into());
    }
}

//! Rendering the definitions that a pod gets, and building the patch that adds them.

use std::borrow::Cow;
use std::sync::Arc;

use hookway_cluster::well_known::INJECT_ANNOTATION;
use serde_json::Value;

use super::outcome::{Outcome, Skip};
use super::policy::{NamespaceDetails, Policy};
use super::record::InjectionRecord;
use super::selection::{ChosenBy, default_names, has_selectors, selected_by_labels};
use crate::catalog::Catalog;
use crate::definition::{Definition, DefinitionName, TemplateContext};
use crate::patch::{self, NamedSidecar, PatchEditor, PatchText};
use crate::pod;

/// The injection of one pod.
pub(super) struct Injection<'a> {
    pub(super) namespace: NamespaceDetails<'a>,
    pub(super) catalog: &'a Catalog,
    pub(super) policy: &'a Policy,
    pub(super) warnings: &'a mut Vec<String>,
}

impl<'a> Injection<'a> {
    /// Adds those of `definitions` that the pod does not have yet. An error is the reason to deny the pod.
    pub(super) fn run(
        mut self,
        pod: Cow<'_, Value>,
        mut definitions: Vec<(&'a Definition, ChosenBy)>,
    ) -> Result<Outcome<PatchText>, String> {
        let mut record = InjectionRecord::read_if_intact(&pod, self.policy);
        if definitions.iter().all(|(definition, _)| record.has(&definition.name)) {
            return Ok(Outcome::Skipped(Skip::AlreadyInjected));
        }
        let rendered = self.render(&pod, &mut definitions, &record)?;
        if rendered.is_empty() {
            return Ok(Outcome::Skipped(Skip::HostNetwork));
        }
        self.warn_of_displaced_default(&definitions);

        let earlier_containers = record.containers.clone();
        let mut sidecars = Vec::new();
        for (mut added, chosen_by) in rendered {
            let adopted = match chosen_by {
                ChosenBy::Namespace | ChosenBy::Selector => {
                    self.adopt_containers(&pod, &earlier_containers, &mut added)
                }
                ChosenBy::Pod | ChosenBy::TumblrAnnotation => Vec::new(),
            };
            record.add(&added, chosen_by, adopted);
            sidecars.push(added);
        }
        let mut injected = record.containers.clone();
        injected.extend(sidecars.iter().flat_map(|added| added.sidecar.container_names()));

        let mut editor = PatchEditor::new(pod.into_owned());
        patch::add_sidecars(&mut editor, &sidecars, &injected, self.warnings)?;
        patch::keep_default_container(&mut editor, &injected);
        record.write(&mut editor, self.policy);
        let (pod, operations) = editor.finish();
        let names = sidecars.iter().map(|added| added.definition.name.with_version()).collect();
        Ok(Outcome::Injected { names, operations, pod })
    }

    /// Renders the definitions that are not in `record`.
    ///
    /// A sidecar's labels can make the pod match another definition's selector. That one is appended to `definitions`
    /// and rendered too, because a second pass would otherwise add it.
    fn render(
        &mut self,
        pod: &Value,
        definitions: &mut Vec<(&'a Definition, ChosenBy)>,
        record: &InjectionRecord,
    ) -> Result<Vec<(NamedSidecar<'a>, ChosenBy)>, String> {
        let context = TemplateContext::new(pod, self.namespace, &self.catalog.values);
        let mut rendered = Vec::new();
        let mut done = 0;
        while done < definitions.len() {
            for &(definition, chosen_by) in definitions[done..].iter().filter(|(one, _)| !record.has(&one.name)) {
                let failure = |problem| format!("the sidecar definition {} failed: {problem}", definition.name);
                let sidecar = definition.render(&context).map_err(failure)?;
                rendered.push((NamedSidecar { definition, sidecar }, chosen_by));
            }
            done = definitions.len();
            self.remove_unsafe_on_host_network(pod, &mut rendered);

            if has_selectors(self.catalog, self.namespace) {
                let mut labels = pod::labels(&pod["metadata"]);
                for (key, value) in rendered.iter().flat_map(|(added, _)| &added.sidecar.labels) {
                    labels.entry(key.clone()).or_insert_with(|| value.as_str().unwrap_or_default().into());
                }
                let mut selected = selected_by_labels(&labels, self.namespace, self.catalog);
                selected.retain(|new| definitions.iter().all(|(earlier, _)| earlier.name != new.name));
                definitions.extend(selected.into_iter().map(|definition| (definition, ChosenBy::Selector)));
            }
        }
        Ok(rendered)
    }

    /// Removes the sidecars that do not allow the host network, if the pod uses it or another sidecar turns it on.
    ///
    /// Whatever such a sidecar does to its pod's network, such as redirecting traffic, it would do to the node's.
    /// tumblr's injector has no such check, so a sidecar that its annotation asks for is exempt.
    fn remove_unsafe_on_host_network(&mut self, pod: &Value, rendered: &mut Vec<(NamedSidecar<'_>, ChosenBy)>) {
        if pod["spec"]["hostNetwork"] != true && !rendered.iter().any(|(added, _)| added.sidecar.host_network) {
            return;
        }
        let is_unsafe = |(added, chosen_by): &mut (NamedSidecar<'_>, ChosenBy)| {
            *chosen_by != ChosenBy::TumblrAnnotation && !added.sidecar.allows_host_network()
        };
        for (added, _) in rendered.extract_if(.., is_unsafe) {
            let name = &added.definition.name;
            self.warnings
                .push(format!("{name} was not injected: the pod uses hostNetwork, and {name} lacks allowHostNetwork"));
        }
    }

    /// Removes from `added` the containers that the pod already has, and returns their names.
    ///
    /// `kubectl debug --copy-to` copies a pod with its sidecars, but without the annotations that record them.
    fn adopt_containers(&mut self, pod: &Value, earlier: &[String], added: &mut NamedSidecar<'_>) -> Vec<String> {
        let is_present = |name: &String| !earlier.contains(name) && pod::has_container(pod, &name.as_str().into());
        let adopted: Vec<_> = added.sidecar.container_names().filter(is_present).collect();
        if !adopted.is_empty() {
            let is_new = |container: &Value| adopted.iter().all(|name| container["name"] != **name);
            let sidecar = Arc::make_mut(&mut added.sidecar);
            sidecar.containers.retain(is_new);
            sidecar.init_containers.retain(is_new);
            self.warnings.push(format!(
                "the pod already has the containers {adopted:?}, which are taken to be those of {}; if they are not, \
                 rename them",
                added.definition.name
            ));
        }
        adopted
    }

    /// Warns if the pod's own list leaves out some of its namespace's default.
    fn warn_of_displaced_default(&mut self, definitions: &[(&Definition, ChosenBy)]) {
        if definitions.iter().all(|(_, chosen_by)| *chosen_by != ChosenBy::Pod) {
            return;
        }
        let is_chosen = |name: DefinitionName| definitions.iter().any(|(definition, _)| definition.name == name);
        let displaced: Vec<_> =
            default_names(self.namespace).filter(|name| !name.parse().is_ok_and(is_chosen)).collect();
        if !displaced.is_empty() {
            self.warnings.push(format!(
                "the pod's own {INJECT_ANNOTATION} displaces its namespace's default, {}; to get both, add true to the list",
                displaced.join(",")
            ));
        }
    }
}

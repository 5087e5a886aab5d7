//! Applying a sidecar's `appContainers` to the pod's own containers.

use serde_json::{Value, json};

use super::{NamedSidecar, PatchEditor};
use crate::admission::partial_pod::name_of;
use crate::definition::{AppEdit, Merge, Position, VariableEdit};
use crate::pod::{includes, items};

/// Applies each edit to those containers that it is for. `app` has the JSON pointers to the pod's own containers.
pub(super) fn apply(
    pod: &mut PatchEditor,
    added: &NamedSidecar<'_>,
    app: &[String],
    warnings: &mut Vec<String>,
) -> Result<(), String> {
    let definition = &added.definition.name;
    for edit in &added.sidecar.app_containers {
        let is_target = |pointer: &&String| edit.applies_to(name_of(pod.get(pointer)).unwrap_or_default());
        let targets: Vec<_> = app.iter().filter(is_target).collect();
        if let Some(names) = &edit.names
            && !names.is_empty()
            && targets.is_empty()
        {
            warnings.push(format!("{definition} edits the containers {names:?}, and the pod has none of them"));
        }
        for pointer in targets {
            ContainerEditor { pod, pointer, added, warnings }.apply(edit);
            if pod.patch_len() > MAX_PATCH_BYTES {
                return Err(format!("with the appContainers of {definition}, the pod would be too large"));
            }
        }
    }
    Ok(())
}

/// The warning for a variable that is not set because `container` has another value for it.
pub(super) fn dropped_variable_warning(added: &NamedSidecar<'_>, container: &Value, variable: &str) -> String {
    format!(
        "the container {} keeps its own {variable}, so the value from {} is dropped; to combine them, give the \
         variable a `merge` under appContainers",
        container["name"], added.definition.name
    )
}

/// Edits one container for one sidecar.
struct ContainerEditor<'a> {
    pod: &'a mut PatchEditor,
    pointer: &'a str,
    added: &'a NamedSidecar<'a>,
    warnings: &'a mut Vec<String>,
}

impl ContainerEditor<'_> {
    fn apply(&mut self, edit: &AppEdit) {
        let mut prepended = 0;
        for variable in &edit.env {
            self.set_variable(variable, &mut prepended);
        }
        // A later source overrides an earlier one, so the container's own stay last.
        for source in edit.env_from.iter().rev() {
            if !items(&self.container()["envFrom"]).iter().any(|own| includes(own, source)) {
                self.pod.insert(&self.list("envFrom"), Some(0), source, Value::clone);
            }
        }
        for mount in &edit.volume_mounts {
            self.add_mount(mount);
        }
    }

    /// `prepended` counts the variables that this edit has placed first, so that they keep their order.
    fn set_variable(&mut self, variable: &VariableEdit, prepended: &mut usize) {
        let VariableEdit { name, merge, position, .. } = variable;
        let env = self.list("env");
        let wanted = variable.to_env_var();
        // Of two variables with one name, the kubelet uses the later.
        let Some(index) = self.pod.items(&env).iter().rposition(|own| own["name"] == **name) else {
            if matches!(merge, Some(Merge::Append | Merge::Prepend)) && !items(&self.container()["envFrom"]).is_empty()
            {
                self.warn(&format!("may get {name} from its envFrom, which this value would hide; put it under `env`"));
            }
            let index = (*position == Some(Position::First)).then_some(*prepended);
            *prepended += usize::from(index.is_some());
            return self.pod.insert(&env, index, &wanted, Value::clone);
        };
        let own = self.pod.items(&env)[index].clone();
        match merge {
            _ if includes(&own, &wanted) && own["valueFrom"].is_null() == wanted["valueFrom"].is_null() => {}
            None => self.warnings.push(dropped_variable_warning(self.added, self.container(), name)),
            Some(Merge::Keep) => {}
            Some(Merge::Replace) => self.pod.replace(&env, index, wanted),
            Some(Merge::Append | Merge::Prepend) if own["valueFrom"].is_null() => {
                let value = variable.joined_with(own["value"].as_str().unwrap_or_default());
                self.pod.set(&format!("{env}/{index}"), "value", value.into());
            }
            Some(Merge::Append | Merge::Prepend) => self.join_with_reference(variable, index, own),
        }
    }

    /// Joins `variable` with the value at `index`, which only the kubelet can look up.
    ///
    /// The reference moves to a variable of another name, which the kubelet then expands in the joined value.
    fn join_with_reference(&mut self, variable: &VariableEdit, index: usize, mut own: Value) {
        let name = &variable.name;
        // If the reference had no value, the kubelet would pass the unexpanded `$(…)` to the app.
        if own["valueFrom"].as_object().into_iter().flatten().any(|(_, source)| source["optional"] == true) {
            return self.warn(&format!("keeps its own {name}, because it is an optional reference; make it required"));
        }
        let env = self.list("env");
        let renamed = format!("HOOKWAY_ORIGINAL_{name}");
        let joined = json!({"name": name, "value": variable.joined_with(&format!("$({renamed})"))});
        own["name"] = renamed.into();
        self.pod.replace(&env, index, joined);
        self.pod.insert(&env, Some(index), &own, Value::clone);
    }

    fn add_mount(&mut self, mount: &Value) {
        let path = &mount["mountPath"];
        match items(&self.container()["volumeMounts"]).iter().find(|own| own["mountPath"] == *path) {
            None => self.pod.push(&self.list("volumeMounts"), mount),
            Some(own) if own["name"] == mount["name"] => {}
            Some(_) => self.warn(&format!("keeps its own mount at {path}, and does not get {}", mount["name"])),
        }
    }

    fn warn(&mut self, problem: &str) {
        let definition = &self.added.definition.name;
        self.warnings.push(format!("{definition}: the container {} {problem}", self.container()["name"]));
    }

    fn container(&self) -> &Value {
        self.pod.get(self.pointer)
    }

    fn list(&self, field: &str) -> String {
        format!("{}/{field}", self.pointer)
    }
}

/// A pod that is larger than this does not fit in etcd with its default settings.
const MAX_PATCH_BYTES: usize = 1536 << 10;

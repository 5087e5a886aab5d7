//! Recording in a manifest what injection has changed, so that `hookway inject --update` can take it back.
//!
//! People edit a manifest between two injections. A change is therefore found by the names of list items and not by
//! their positions, and whatever has been added beside it stays.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::decision::{INJECTED_ANNOTATION, INJECTED_CONTAINERS_ANNOTATION, INJECTED_REVISIONS_ANNOTATION};
use crate::pod::{self, items};

/// The annotation that holds the list of [`Change`]s, as JSON.
pub(crate) const UNDO_ANNOTATION: &str = "hookway.dev/injected-changes";

/// Adds to the annotation of `after` how it differs from `before`.
pub(super) fn record(before: &Value, after: &mut Value) {
    let mut changes = read(before).unwrap_or_default();
    compare(&mut Vec::new(), before, after, &mut changes);
    after["metadata"]["annotations"][UNDO_ANNOTATION] = serde_json::to_string(&changes).unwrap_or_default().into();
}

/// Takes back every injection, and returns a warning for whatever could not be taken back.
pub(super) fn undo(pod: &mut Value) -> Result<Vec<String>, String> {
    let changes = read(pod)?;
    let mut warnings = Vec::new();
    remove_annotation(pod, UNDO_ANNOTATION);
    for change in changes.iter().rev() {
        if !revert(pod, &change.path, change) {
            let path = serde_json::to_string(&change.path).unwrap_or_default();
            warnings.push(format!("{path} has been edited since it was injected, and is left as it is"));
        }
    }
    if let Some(names) = pod::annotation(pod, INJECTED_ANNOTATION) {
        warnings.push(format!(
            "there is no record of what {names} added besides containers, so its old variables and volumes stay"
        ));
        remove_recorded_containers(pod);
    }
    Ok(warnings)
}

/// One value that injection has added, replaced or removed.
#[derive(Deserialize, Serialize)]
struct Change {
    path: Vec<PathStep>,
    /// The value before the injection. It is null for one that was added.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    was: Value,
    /// The value that replaced `was`.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    is: Value,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(untagged)]
enum PathStep {
    Key(String),
    /// The item of a list that has this [`identity`].
    Item([Value; 1]),
}

fn read(pod: &Value) -> Result<Vec<Change>, String> {
    let Some(text) = pod::annotation(pod, UNDO_ANNOTATION) else { return Ok(Vec::new()) };
    serde_json::from_str(text).map_err(|error| format!("{UNDO_ANNOTATION} is damaged: {error}; remove the annotation"))
}

/// What tells an item from the others in its list.
fn identity(item: &Value) -> &Value {
    [&item["mountPath"], &item["name"]].into_iter().find(|field| field.is_string()).unwrap_or(item)
}

fn position(list: &[Value], wanted: &Value) -> Option<usize> {
    list.iter().rposition(|item| identity(item) == wanted)
}

/// Appends the differences to `changes`. An absent list or mapping counts as empty, so its entries are listed singly.
fn compare(path: &mut Vec<PathStep>, before: &Value, after: &Value, changes: &mut Vec<Change>) {
    if before == after {
        return;
    }
    let is_whole_item = matches!(path.last(), Some(PathStep::Item(_))) && (before.is_null() || after.is_null());
    let mut descend = |step, before: &Value, after: &Value| {
        path.push(step);
        compare(path, before, after, changes);
        path.pop();
    };
    match (before, after) {
        (Value::Null | Value::Object(_), Value::Object(fields)) if !is_whole_item && !fields.is_empty() => {
            let removed = before.as_object().into_iter().flatten().filter(|(key, _)| !fields.contains_key(*key));
            for (key, _) in fields.iter().chain(removed) {
                descend(PathStep::Key(key.clone()), &before[key], &after[key]);
            }
        }
        (Value::Null | Value::Array(_), Value::Array(new)) if !is_whole_item => {
            let old = items(before);
            let removed = old.iter().filter(|item| position(new, identity(item)).is_none());
            for wanted in new.iter().chain(removed).map(identity) {
                let [before, after] =
                    [old, new].map(|list| position(list, wanted).map_or(&Value::Null, |at| &list[at]));
                descend(PathStep::Item([wanted.clone()]), before, after);
            }
        }
        _ => {
            let is = if before.is_null() { Value::Null } else { after.clone() };
            changes.push(Change { path: path.clone(), was: before.clone(), is });
        }
    }
}

/// Reverts `change`, whose remaining `path` starts at `value`, and removes the lists and mappings that this empties.
///
/// It returns false, and changes nothing, if putting the old value back would lose a later edit.
fn revert(value: &mut Value, path: &[PathStep], change: &Change) -> bool {
    let Some((step, rest)) = path.split_first() else {
        let is_unedited = change.was.is_null() || *value == change.is || *value == change.was;
        if is_unedited {
            value.clone_from(&change.was);
        }
        return is_unedited;
    };
    let is_reverted;
    match (step, &mut *value) {
        (PathStep::Key(key), Value::Object(fields)) => {
            let child = fields.entry(key).or_insert(Value::Null);
            is_reverted = revert(child, rest, change);
            if child.is_null() {
                fields.shift_remove(key);
            }
        }
        (PathStep::Item([wanted]), Value::Array(list)) => {
            let index = position(list, wanted).unwrap_or_else(|| {
                list.push(Value::Null);
                list.len() - 1
            });
            is_reverted = revert(&mut list[index], rest, change);
            if list[index].is_null() {
                list.remove(index);
            }
        }
        // Someone has removed what held the value.
        _ => return true,
    }
    if value.as_object().is_some_and(serde_json::Map::is_empty) || value.as_array().is_some_and(Vec::is_empty) {
        *value = Value::Null;
    }
    is_reverted
}

/// Removes the containers that the pod's annotations list as injected, and those annotations.
fn remove_recorded_containers(pod: &mut Value) {
    let names = pod::annotation(pod, INJECTED_CONTAINERS_ANNOTATION).unwrap_or_default().to_owned();
    for pointer in ["/spec/initContainers", "/spec/containers"] {
        if let Some(Value::Array(containers)) = pod.pointer_mut(pointer) {
            containers.retain(|container| names.split(',').all(|name| container["name"] != name));
        }
    }
    for key in [INJECTED_ANNOTATION, INJECTED_CONTAINERS_ANNOTATION, INJECTED_REVISIONS_ANNOTATION] {
        remove_annotation(pod, key);
    }
}

fn remove_annotation(pod: &mut Value, key: &str) {
    if let Some(Value::Object(annotations)) = pod.pointer_mut("/metadata/annotations") {
        annotations.shift_remove(key);
    }
}

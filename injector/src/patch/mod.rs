//! Adding rendered sidecars to a pod.
//!
//! The server passes in a partial pod, unless [`needs_whole_pod`] is true. Any other field of the pod that this module
//! reads must be listed in `partial_pod`, or it will always look unset.

mod app_edits;
mod editor;
mod placement;
mod pod_fields;

use std::sync::Arc;

use serde_json::{Value, json};

pub(crate) use self::editor::{PatchEditor, PatchText};
use self::placement::{ContainerList, PlacedContainer, place_containers};
use crate::admission::partial_pod::{name_of, partial_container};
use crate::definition::{Definition, Position, Sidecar};
use crate::pod::{has_container, includes, items, service_account};

/// The JSON pointer to a pod's annotations.
pub(crate) const ANNOTATIONS_POINTER: &str = "/metadata/annotations";

/// A rendered sidecar, and the definition that it came from.
pub(crate) struct NamedSidecar<'a> {
    pub(crate) definition: &'a Definition,
    pub(crate) sidecar: Arc<Sidecar>,
}

/// Whether adding `sidecar` reads more than a partial pod has.
///
/// A partial pod has only the names of its variables and volumes. If one of the sidecar's has the same name, their
/// contents decide whether there is a warning.
pub(crate) fn needs_whole_pod(pod: &Value, sidecar: &Sidecar) -> bool {
    let shares_name =
        |own: &Value, added: &[Value]| added.iter().any(|new| items(own).iter().any(|old| has_same_name(new, old)));
    let spec = &pod["spec"];
    let mut containers = items(&spec["initContainers"]).iter().chain(items(&spec["containers"]));
    !(sidecar.app_containers.is_empty() && sidecar.pod.is_empty() && sidecar.files.is_empty())
        || shares_name(&spec["volumes"], &sidecar.volumes)
        || containers.any(|container| shares_name(&container["env"], &sidecar.env))
}

/// Adds `sidecars` to the pod, in their order. An error is the reason to deny the pod.
///
/// `injected` names the containers that are sidecars. All the others are the app's.
pub(crate) fn add_sidecars(
    pod: &mut PatchEditor,
    sidecars: &[NamedSidecar<'_>],
    injected: &[String],
    warnings: &mut Vec<String>,
) -> Result<(), String> {
    let containers = pod.items(ContainerList::Main.pointer());
    let init_containers = pod.items(ContainerList::Init.pointer());
    if containers.is_empty() || !containers.iter().chain(init_containers).all(Value::is_object) {
        return Err("the pod has no valid spec.containers".into());
    }
    check_size(containers.len() + init_containers.len(), sidecars)?;

    for added in sidecars {
        set_service_account(pod, &added.sidecar);
    }
    add_containers(pod, sidecars, warnings)?;
    // This follows all of the containers, so that each sidecar's variables and mounts reach the other sidecars too.
    let mut app = container_pointers(pod);
    app.retain(|pointer| injected.iter().all(|name| pod.get(pointer)["name"] != **name));
    for added in sidecars {
        warn_of_dropped_variables(pod, added, &app, warnings);
        add_volumes(pod, added, warnings)?;
        add_pod_settings(pod, &added.sidecar);
        pod_fields::apply(pod, added, warnings);
    }
    // This comes last, so that a variable can be appended to one that another sidecar has set.
    for added in sidecars {
        app_edits::apply(pod, added, &app, warnings)?;
    }
    Ok(())
}

/// Makes the app kubectl's default container if a sidecar now comes first, unless the pod names a default itself.
pub(crate) fn keep_default_container(pod: &mut PatchEditor, injected: &[String]) {
    let mut names = pod.items(ContainerList::Main.pointer()).iter().map(|container| &container["name"]).enumerate();
    let Some((index, app)) = names.find(|(_, name)| injected.iter().all(|sidecar| **name != **sidecar)) else { return };
    if index > 0 && app.is_string() && pod.get(ANNOTATIONS_POINTER)[DEFAULT_CONTAINER_ANNOTATION].is_null() {
        pod.set(ANNOTATIONS_POINTER, DEFAULT_CONTAINER_ANNOTATION, app.clone());
    }
}

/// Warns of each variable in the sidecar's `env` that a container in `app` already has with another value.
fn warn_of_dropped_variables(pod: &PatchEditor, added: &NamedSidecar<'_>, app: &[String], warnings: &mut Vec<String>) {
    for variable in &added.sidecar.env {
        let differs = |own: &Value| has_same_name(variable, own) && !includes(own, variable);
        let mut containers = app.iter().map(|pointer| pod.get(pointer));
        if let Some(container) = containers.find(|container| items(&container["env"]).iter().any(differs)) {
            warnings.push(app_edits::dropped_variable_warning(added, container, name_of(variable).unwrap_or_default()));
        }
    }
}

/// Adds the sidecar's `volumes` and `files`. The pod keeps its own volume of the same name, with a warning if it differs.
fn add_volumes(pod: &mut PatchEditor, added: &NamedSidecar<'_>, warnings: &mut Vec<String>) -> Result<(), String> {
    let NamedSidecar { definition, sidecar } = added;
    let file_volumes: Vec<_> = sidecar.files.iter().map(|files| files.to_volume()).collect();
    for volumes in [&sidecar.volumes, &file_volumes] {
        for volume in volumes {
            if pod.items("/spec/volumes").iter().any(|own| has_same_name(volume, own) && !includes(own, volume)) {
                warnings.push(format!(
                    "the pod has a volume {} already, so {} mounts that and not its own; rename either",
                    volume["name"], definition.name
                ));
            }
        }
        add_missing_items(pod, "/spec/volumes", volumes, has_same_name);
    }
    if sidecar.files.is_empty() {
        return Ok(());
    }
    for (key, content) in sidecar.files.iter().flat_map(|files| files.annotations()) {
        pod.set(ANNOTATIONS_POINTER, &key, content.into());
    }
    let annotations = pod.get(ANNOTATIONS_POINTER).as_object().into_iter().flatten();
    if annotations.map(|(key, value)| key.len() + value.as_str().map_or(0, str::len)).sum::<usize>()
        > MAX_ANNOTATION_BYTES
    {
        return Err(format!(
            "with the files of {}, the pod's annotations would be over {} KiB; put large files in a ConfigMap",
            definition.name,
            MAX_ANNOTATION_BYTES >> 10
        ));
    }
    Ok(())
}

/// Rejects a patch that would be too large. Variables and mounts go to every container, so a small definition can call
/// for a huge patch.
fn check_size(own_containers: usize, sidecars: &[NamedSidecar<'_>]) -> Result<(), String> {
    let mut containers = own_containers;
    let mut bytes_per_container = 0;
    for NamedSidecar { sidecar, .. } in sidecars {
        containers += sidecar.all_containers().count();
        for item in sidecar.env.iter().chain(&sidecar.volume_mounts) {
            bytes_per_container += item.to_string().len();
        }
    }
    if containers > MAX_CONTAINERS || containers * bytes_per_container > MAX_ENV_AND_MOUNT_BYTES {
        return Err(format!(
            "with its sidecars the pod would be too large: {containers} containers, each with {bytes_per_container} \
             more bytes"
        ));
    }
    Ok(())
}

/// Sets the sidecar's ServiceAccount on a pod that has the default one.
fn set_service_account(pod: &mut PatchEditor, sidecar: &Sidecar) {
    let Some(account) = &sidecar.service_account_name else { return };
    if account == "default" || service_account(pod.get("/spec")) != "default" {
        return;
    }
    pod.set("/spec", "serviceAccountName", json!(account));
    // The old account's token is already mounted. Once those mounts are gone, the API server mounts the new account's.
    for container in container_pointers(pod) {
        pod.remove_where(&format!("{container}/volumeMounts"), is_token_mount);
    }
}

fn add_containers(
    pod: &mut PatchEditor,
    sidecars: &[NamedSidecar<'_>],
    warnings: &mut Vec<String>,
) -> Result<(), String> {
    let native_override = match pod.get(ANNOTATIONS_POINTER)[NATIVE_ANNOTATION].as_str() {
        None => None,
        Some("true") => Some(true),
        Some("false") => Some(false),
        Some(_) => return Err(format!("{NATIVE_ANNOTATION} must be \"true\" or \"false\"")),
    };
    // Containers that go first are inserted after those that went first before them, so that they keep their order.
    let mut prepended_to_init = 0;
    let mut prepended_to_main = 0;
    for NamedSidecar { definition, sidecar } in sidecars {
        let definition = &definition.name;
        for PlacedContainer { mut container, list, position } in place_containers(sidecar, native_override) {
            let name = &container["name"];
            if has_container(pod.get(""), name) {
                return Err(format!(
                    "the sidecar definition {definition} adds a container named {name}, and the pod already has one; \
                     rename either"
                ));
            }
            if list == ContainerList::Main && runs_to_completion(pod) {
                warnings.push(format!(
                    "the sidecar {name} may keep this pod from finishing; set {NATIVE_ANNOTATION}: \"true\""
                ));
            }
            if sidecar.mount_token == Some(true) {
                copy_token_mount(pod, container.to_mut());
            }
            let prepended = match list {
                ContainerList::Init => &mut prepended_to_init,
                ContainerList::Main => &mut prepended_to_main,
            };
            match position {
                Position::First => {
                    pod.insert(list.pointer(), Some(*prepended), &container, partial_container);
                    *prepended += 1;
                }
                Position::Last => pod.insert(list.pointer(), None, &container, partial_container),
            }
        }
    }
    Ok(())
}

/// Whether the pod is meant to finish, as a Job's pod is.
fn runs_to_completion(pod: &PatchEditor) -> bool {
    matches!(pod.get("/spec/restartPolicy").as_str(), Some("Never" | "OnFailure"))
}

/// Gives `container` the mount by which the pod's own containers get the ServiceAccount token, if they have one.
fn copy_token_mount(pod: &PatchEditor, container: &mut Value) {
    let own_mounts = items(&container["volumeMounts"]);
    if own_mounts.iter().any(is_token_mount) {
        return;
    }
    let mut pod_mounts =
        pod.items(ContainerList::Main.pointer()).iter().flat_map(|other| items(&other["volumeMounts"]));
    if let Some(token_mount) = pod_mounts.find(|mount| is_token_mount(mount)) {
        container["volumeMounts"] = own_mounts.iter().chain([token_mount]).cloned().collect();
    }
}

fn is_token_mount(mount: &Value) -> bool {
    mount["mountPath"] == "/var/run/secrets/kubernetes.io/serviceaccount"
}

/// Adds the sidecar's variables, mounts, metadata and network settings. The pod's own values take precedence.
fn add_pod_settings(pod: &mut PatchEditor, sidecar: &Sidecar) {
    for container in container_pointers(pod) {
        add_missing_items(pod, &format!("{container}/env"), &sidecar.env, has_same_name);
        add_missing_items(pod, &format!("{container}/volumeMounts"), &sidecar.volume_mounts, mounts_conflict);
    }
    add_missing_items(pod, "/spec/imagePullSecrets", &sidecar.image_pull_secrets, has_same_name);
    for alias in &sidecar.host_aliases {
        pod.push("/spec/hostAliases", alias);
    }
    for (pointer, entries) in [("/metadata/labels", &sidecar.labels), (ANNOTATIONS_POINTER, &sidecar.annotations)] {
        for (key, value) in entries {
            if pod.get(pointer)[key].is_null() {
                pod.set(pointer, key, value.clone());
            }
        }
    }
    add_dns_settings(pod, sidecar);
    if sidecar.host_network {
        pod.set("/spec", "hostNetwork", json!(true));
    }
    if sidecar.host_pid {
        pod.set("/spec", "hostPID", json!(true));
    }
}

/// Merges the sidecar's `dnsConfig` into the pod's, and sets its `dnsPolicy` unless the pod has chosen one.
fn add_dns_settings(pod: &mut PatchEditor, sidecar: &Sidecar) {
    for (field, list) in sidecar.dns_config.as_ref().and_then(Value::as_object).into_iter().flatten() {
        if !matches!(field.as_str(), "nameservers" | "searches" | "options") {
            continue;
        }
        let pointer = format!("/spec/dnsConfig/{field}");
        for item in items(list) {
            // Nameservers and search domains are strings. Options are objects, which are compared by name.
            let is_same = |own: &Value| own == item || (item.is_object() && own["name"] == item["name"]);
            if !pod.items(&pointer).iter().any(is_same) {
                pod.push(&pointer, item);
            }
        }
    }
    // The API server has already filled in the default, so ClusterFirst is the only policy that may not be a choice.
    if let Some(policy) = &sidecar.dns_policy
        && pod.get("/spec/dnsPolicy").as_str().is_none_or(|own| own == "ClusterFirst")
    {
        pod.set("/spec", "dnsPolicy", json!(policy));
    }
}

/// Appends to the list at `pointer` each of `additions` that does not conflict with an item already there.
///
/// The additions are not compared with each other, because a definition may mount one volume at two paths.
fn add_missing_items(pod: &mut PatchEditor, pointer: &str, additions: &[Value], conflicts: fn(&Value, &Value) -> bool) {
    if additions.is_empty() {
        return;
    }
    let existing = pod.items(pointer);
    let missing: Vec<_> = additions.iter().filter(|new| !existing.iter().any(|old| conflicts(new, old))).collect();
    for item in missing {
        pod.push(pointer, item);
    }
}

fn has_same_name(new: &Value, old: &Value) -> bool {
    name_of(new) == name_of(old)
}

/// Mounts also conflict by their path, because the API server rejects a container with two mounts at one path.
fn mounts_conflict(new: &Value, old: &Value) -> bool {
    has_same_name(new, old) || (new["mountPath"].is_string() && new["mountPath"] == old["mountPath"])
}

/// The JSON pointer to each init container and container of the pod.
fn container_pointers(pod: &PatchEditor) -> Vec<String> {
    let pointers_in = |list: &'static str| (0..pod.items(list).len()).map(move |index| format!("{list}/{index}"));
    pointers_in(ContainerList::Init.pointer()).chain(pointers_in(ContainerList::Main.pointer())).collect()
}

/// The annotation by which a pod says whether its sidecars are native, whatever their definitions say.
const NATIVE_ANNOTATION: &str = "hookway.dev/native";
const DEFAULT_CONTAINER_ANNOTATION: &str = "kubectl.kubernetes.io/default-container";
/// Kubernetes' limit on the keys and values of an object's annotations.
const MAX_ANNOTATION_BYTES: usize = 256 << 10;
const MAX_CONTAINERS: usize = 500;
/// The limit on what `env` and `volumeMounts` add, over all containers.
const MAX_ENV_AND_MOUNT_BYTES: usize = 1 << 20;

#[cfg(test)]
mod properties;
#[cfg(test)]
mod tests;

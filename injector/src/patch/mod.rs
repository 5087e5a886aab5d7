//! Adding sidecars to a pod. The server passes only its `outline`, so a field that is read here must be listed there.

pub(crate) mod editor;

use std::borrow::Cow;
use std::sync::Arc;

use serde_json::{Value, json};

use crate::admission::partial_pod::{self, name_of};
use crate::definition::{DefinitionName, Position, Sidecar};
use crate::patch::editor::PatchEditor;

pub(crate) const ANNOTATIONS: &str = "/metadata/annotations";

/// An error is the reason to deny the pod.
pub(crate) fn apply(
    pod: &mut PatchEditor,
    sidecars: &[(&DefinitionName, Arc<Sidecar>)],
    warnings: &mut Vec<String>,
) -> Result<(), String> {
    let (main, init) = (pod.items(CONTAINERS), pod.items(INIT_CONTAINERS));
    if main.is_empty() || !main.iter().chain(init).all(Value::is_object) {
        return Err("the pod has no valid spec.containers".into());
    }
    check_size(main.len() + init.len(), sidecars)?;
    let wants_native = match pod.get(ANNOTATIONS)[NATIVE_ANNOTATION].as_str() {
        None => None,
        Some(text) => Some(text.parse().map_err(|_| format!("{NATIVE_ANNOTATION} must be \"true\" or \"false\""))?),
    };
    sidecars.iter().for_each(|(_, sidecar)| use_service_account(pod, sidecar));

    // How many have been put first in each list, so that several definitions keep their order.
    let mut fronts = [0, 0];
    for (name, sidecar) in sidecars {
        for Placed { mut container, is_init, first } in place(sidecar, wants_native) {
            if has_container(pod.get(""), &container["name"]) {
                return Err(format!(
                    "the sidecar definition {name} adds a container named {}, and the pod already has one; rename either",
                    container["name"]
                ));
            }
            if sidecar.mount_token == Some(true) {
                share_token(pod, container.to_mut());
            }
            if !is_init && matches!(pod.get("/spec/restartPolicy").as_str(), Some("Never" | "OnFailure")) {
                let sidecar = &container["name"];
                warnings.push(format!(
                    "the sidecar {sidecar} may keep this pod from finishing; set {NATIVE_ANNOTATION}: \"true\""
                ));
            }
            let (list, front) = if is_init { (INIT_CONTAINERS, &mut fronts[0]) } else { (CONTAINERS, &mut fronts[1]) };
            pod.insert(list, first.then_some(*front), &container, partial_pod::of_container);
            *front += usize::from(first);
        }
    }
    // After all containers, so that each definition's variables and mounts reach the others' containers too.
    sidecars.iter().for_each(|(_, sidecar)| add_the_rest(pod, sidecar));
    Ok(())
}

/// Variables and mounts go to every container, so a small definition can ask for a vast patch.
fn check_size(mut containers: usize, sidecars: &[(&DefinitionName, Arc<Sidecar>)]) -> Result<(), String> {
    let mut bytes_for_each = 0;
    for (_, sidecar) in sidecars {
        containers += sidecar.all_containers().count();
        bytes_for_each +=
            sidecar.env.iter().chain(&sidecar.volume_mounts).map(|item| item.to_string().len()).sum::<usize>();
    }
    if containers > MAX_CONTAINERS || containers * bytes_for_each > MAX_SPREAD_BYTES {
        return Err(format!(
            "with its sidecars the pod would be too large: {containers} containers, each with {bytes_for_each} more bytes"
        ));
    }
    Ok(())
}

struct Placed<'a> {
    container: Cow<'a, Value>,
    is_init: bool,
    first: bool,
}

/// Where each container goes. A native sidecar starts before the pod's own init containers, which may need it.
fn place<'a>(sidecar: &'a Sidecar, wants_native: Option<bool>) -> Vec<Placed<'a>> {
    let is_native = |container: &Value, listed_as_init: bool| match listed_as_init {
        true => container["restartPolicy"] == "Always" && wants_native != Some(false),
        false => wants_native.or(sidecar.native) == Some(true),
    };
    let listed =
        sidecar.init_containers.iter().map(|one| (one, true)).chain(sidecar.containers.iter().map(|one| (one, false)));
    let has_native = listed.clone().any(|(container, as_init)| is_native(container, as_init));
    let place = |(container, listed_as_init): (&'a Value, bool)| {
        let (mut container, native) = (Cow::Borrowed(container), is_native(container, listed_as_init));
        let is_init = native || (listed_as_init && container["restartPolicy"] != "Always");
        if native {
            container.to_mut()["restartPolicy"] = json!("Always");
        } else if listed_as_init && !is_init {
            container.to_mut().as_object_mut().map(|fields| fields.shift_remove("restartPolicy"));
        }
        let by_default = if is_init { has_native } else { sidecar.prepend_containers };
        Placed {
            container,
            is_init,
            first: sidecar.position.map_or(by_default, |position| position == Position::First),
        }
    };
    listed.clone().map(place).collect()
}

fn add_the_rest(pod: &mut PatchEditor, sidecar: &Sidecar) {
    for container in container_paths(pod) {
        add_by_name(pod, &format!("{container}/env"), &sidecar.env);
        add_by_name(pod, &format!("{container}/volumeMounts"), &sidecar.volume_mounts);
    }
    add_by_name(pod, "/spec/volumes", &sidecar.volumes);
    add_by_name(pod, "/spec/imagePullSecrets", &sidecar.image_pull_secrets);
    sidecar.host_aliases.iter().for_each(|alias| pod.push("/spec/hostAliases", alias));
    for (path, entries) in [("/metadata/labels", &sidecar.labels), (ANNOTATIONS, &sidecar.annotations)] {
        for (key, value) in entries {
            if pod.get(path)[key].is_null() {
                pod.set(path, key, value.clone());
            }
        }
    }
    for (list, items) in sidecar.dns_config.iter().filter_map(Value::as_object).flatten() {
        let path = format!("/spec/dnsConfig/{list}");
        for item in items
            .as_array()
            .into_iter()
            .flatten()
            .filter(|_| ["nameservers", "searches", "options"].contains(&list.as_str()))
        {
            if !pod.items(&path).iter().any(|own| own == item || (item.is_object() && own["name"] == item["name"])) {
                pod.push(&path, item);
            }
        }
    }
    // The API server has already filled in the default, so that is the only policy that the pod may not have chosen.
    if let Some(policy) = sidecar
        .dns_policy
        .as_ref()
        .filter(|_| pod.get("/spec/dnsPolicy").as_str().is_none_or(|own| own == "ClusterFirst"))
    {
        pod.set("/spec", "dnsPolicy", json!(policy));
    }
    for (field, _) in
        [("hostNetwork", sidecar.host_network), ("hostPID", sidecar.host_pid)].iter().filter(|(_, wanted)| *wanted)
    {
        pod.set("/spec", field, json!(true));
    }
}

/// The old account's token is already mounted. With the mounts gone, the API server mounts the new account's.
fn use_service_account(pod: &mut PatchEditor, sidecar: &Sidecar) {
    let has_none = || partial_pod::service_account(pod.get("/spec")) == "default";
    let Some(account) = sidecar.service_account_name.as_ref().filter(|_| has_none()) else {
        return;
    };
    if account != "default" {
        pod.set("/spec", "serviceAccountName", json!(account));
        container_paths(pod).iter().for_each(|path| pod.remove_where(&format!("{path}/volumeMounts"), is_token));
    }
}

/// Gives `container` the mount that the pod's own containers have the token by, if they have one.
fn share_token(pod: &PatchEditor, container: &mut Value) {
    let mounts = |container: &Value| container["volumeMounts"].as_array().cloned().unwrap_or_default();
    let mut own = mounts(container);
    if let Some(token) =
        pod.items(CONTAINERS).iter().flat_map(mounts).find(is_token).filter(|_| !own.iter().any(is_token))
    {
        own.push(token);
        container["volumeMounts"] = own.into();
    }
}

fn is_token(mount: &Value) -> bool {
    mount["mountPath"] == "/var/run/secrets/kubernetes.io/serviceaccount"
}

fn add_by_name(pod: &mut PatchEditor, list: &str, items: &[Value]) {
    if items.is_empty() {
        return;
    }
    // Only what was there before counts: a definition may mount one volume at two paths.
    // The API server would refuse a pod with two mounts at one path.
    let clashes = |new: &Value, old: &Value| {
        name_of(new) == name_of(old)
            || (list.ends_with("/volumeMounts") && new["mountPath"].is_string() && new["mountPath"] == old["mountPath"])
    };
    let own = pod.items(list);
    let new = Vec::from_iter(items.iter().filter(|item| !own.iter().any(|old| clashes(item, old))));
    new.into_iter().for_each(|item| pod.push(list, item));
}

pub(crate) fn has_container(pod: &Value, name: &Value) -> bool {
    let lists = ["initContainers", "containers"].into_iter().filter_map(|list| pod["spec"][list].as_array());
    lists.flatten().any(|container| container["name"] == *name)
}

fn container_paths(pod: &PatchEditor) -> Vec<String> {
    let paths = |list: &'static str| (0..pod.items(list).len()).map(move |index| format!("{list}/{index}"));
    paths(INIT_CONTAINERS).chain(paths(CONTAINERS)).collect()
}

/// On a pod: whether its sidecars are native, whatever their definitions say.
const NATIVE_ANNOTATION: &str = "hookway.dev/native";
const MAX_CONTAINERS: usize = 500;
const MAX_SPREAD_BYTES: usize = 1 << 20;
const CONTAINERS: &str = "/spec/containers";
const INIT_CONTAINERS: &str = "/spec/initContainers";

#[cfg(test)]
mod tests;

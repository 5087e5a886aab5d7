//! What is wrong with definitions, including what the restricted Pod Security level would reject.

use serde_json::{Value, json};

use crate::catalog::Catalog;
use crate::definition::{Sidecar, TemplateContext};

/// One line for each finding. A template is checked as it comes out for a pod that sets nothing.
pub fn lint(catalog: &Catalog) -> Vec<String> {
    let pod = json!({"metadata": {"name": "app"}, "spec": {"containers": [{"name": "app", "image": "app"}]}});
    let mut findings = catalog.problems().to_vec();
    for definition in catalog.visible_in("") {
        let unknown =
            definition.unknown_keys.iter().map(|key| format!("the key {key:?} means nothing, and is ignored"));
        let rendered = definition.render(&TemplateContext::new(&pod, "default", &catalog.values));
        let faults = rendered.map_or_else(|problem| vec![problem], |sidecar| faults(&sidecar));
        findings.extend(unknown.chain(faults).map(|fault| format!("{}: {fault}", definition.name)));
    }
    findings
}

fn faults(sidecar: &Sidecar) -> Vec<String> {
    let mut faults = Vec::new();
    for container in sidecar.all_containers() {
        let name = &container["name"];
        faults.extend(container["image"].is_null().then(|| format!("the container {name} has no image")));
        faults.extend(
            restricted_needs(container)
                .map(|need| format!("for the restricted level, the container {name} needs {need}")),
        );
    }
    for volume in &sidecar.volumes {
        let kinds = volume.as_object().into_iter().flatten().map(|(key, _)| key.as_str());
        let forbidden = kinds.filter(|kind| *kind != "name" && !RESTRICTED_VOLUMES.contains(kind));
        faults.extend(
            forbidden.map(|kind| format!("for the restricted level, the volume {} cannot be {kind}", volume["name"])),
        );
    }
    let shared = [("hostNetwork", sidecar.host_network), ("hostPID", sidecar.host_pid)]
        .into_iter()
        .filter(|(_, is_set)| *is_set);
    faults.extend(shared.map(|(field, _)| format!("for the restricted level, {field} cannot be true")));
    faults
}

/// The pod could set some of these for all its containers, but a definition cannot count on that.
fn restricted_needs(container: &Value) -> impl Iterator<Item = &'static str> {
    let context = &container["securityContext"];
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let is_confined = |profile: &Value| profile["type"] == "RuntimeDefault" || profile["type"] == "Localhost";
    let se_linux = &context["seLinuxOptions"];
    let handlers = ["/livenessProbe", "/readinessProbe", "/startupProbe", "/lifecycle/postStart", "/lifecycle/preStop"];
    let names_host = |handler: &Value| {
        ["httpGet", "tcpSocket"].iter().any(|kind| handler[kind]["host"].as_str().is_some_and(|host| !host.is_empty()))
    };
    [
        (context["allowPrivilegeEscalation"] == false, "securityContext.allowPrivilegeEscalation: false"),
        (context["runAsNonRoot"] == true, "securityContext.runAsNonRoot: true"),
        (items(&context["capabilities"]["drop"]).contains(&json!("ALL")), "securityContext.capabilities.drop: [ALL]"),
        (is_confined(&context["seccompProfile"]), "securityContext.seccompProfile.type: RuntimeDefault"),
        (context["privileged"] != true, "to drop securityContext.privileged"),
        (context["runAsUser"] != 0, "a securityContext.runAsUser other than 0"),
        (
            items(&context["capabilities"]["add"]).iter().all(|added| added == "NET_BIND_SERVICE"),
            "to add no capability but NET_BIND_SERVICE",
        ),
        (context["procMount"] != "Unmasked", "to drop securityContext.procMount"),
        (context["appArmorProfile"]["type"] != "Unconfined", "to drop securityContext.appArmorProfile"),
        (context["windowsOptions"]["hostProcess"] != true, "to drop securityContext.windowsOptions.hostProcess"),
        (
            se_linux["user"].is_null()
                && se_linux["role"].is_null()
                && se_linux["type"].as_str().is_none_or(|found| SELINUX_TYPES.contains(&found)),
            "securityContext.seLinuxOptions with no user or role, and a container type",
        ),
        (
            items(&container["ports"]).iter().all(|port| port["hostPort"].as_u64().unwrap_or(0) == 0),
            "to drop its hostPort",
        ),
        (!handlers.iter().filter_map(|path| container.pointer(path)).any(names_host), "probes and hooks with no host"),
    ]
    .into_iter()
    .filter_map(|(is_met, need)| (!is_met).then_some(need))
}

const RESTRICTED_VOLUMES: [&str; 9] = [
    "configMap",
    "csi",
    "downwardAPI",
    "emptyDir",
    "ephemeral",
    "image",
    "persistentVolumeClaim",
    "projected",
    "secret",
];
const SELINUX_TYPES: [&str; 5] = ["", "container_t", "container_init_t", "container_kvm_t", "container_engine_t"];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_missing_field_is_named() {
        let findings = lint(&Catalog::from_text(
            "{name: a, contianers: [], containers: [{name: c}], volumes: [{name: v, hostPath: {}}]}",
        ));
        let expected = [
            "contianers",
            "no image",
            "allowPrivilegeEscalation",
            "runAsNonRoot",
            "drop: [ALL]",
            "seccompProfile",
            "hostPath",
        ];
        assert_eq!(findings.len(), expected.len(), "{findings:?}");
        assert!(
            findings.iter().zip(expected).all(|(finding, word)| finding.starts_with("a: ") && finding.contains(word))
        );
    }
}

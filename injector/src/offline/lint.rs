//! Checking definitions for mistakes, and for anything that the restricted Pod Security level would reject.

use serde_json::{Value, json};

use crate::catalog::Catalog;
use crate::definition::{Sidecar, TemplateContext};
use crate::pod::items;

/// Returns one line for each problem in the operator's definitions.
///
/// A template is checked as it renders for a minimal pod, which has no labels, annotations or ports.
pub fn lint(catalog: &Catalog) -> Vec<String> {
    let pod = json!({"metadata": {"name": "app"}, "spec": {"containers": [{"name": "app", "image": "app"}]}});
    let mut findings = catalog.problems().to_vec();
    for definition in catalog.visible_in("") {
        let name = &definition.name;
        for key in &definition.unknown_keys {
            findings.push(format!("{name}: the key {key:?} means nothing, and is ignored"));
        }
        let problems = match definition.render(&TemplateContext::new(&pod, "default", &catalog.values)) {
            Ok(sidecar) => check_sidecar(&sidecar),
            Err(problem) => vec![problem],
        };
        findings.extend(problems.iter().map(|problem| format!("{name}: {problem}")));
    }
    findings
}

fn check_sidecar(sidecar: &Sidecar) -> Vec<String> {
    let mut problems = Vec::new();
    for container in sidecar.all_containers() {
        let name = &container["name"];
        if container["image"].is_null() {
            problems.push(format!("the container {name} has no image"));
        }
        for requirement in unmet_restricted_requirements(container) {
            problems.push(format!("for the restricted level, the container {name} needs {requirement}"));
        }
    }
    for volume in &sidecar.volumes {
        // Besides `name`, a volume's only key is its type.
        for (key, _) in volume.as_object().into_iter().flatten() {
            if key != "name" && !RESTRICTED_VOLUME_TYPES.contains(&key.as_str()) {
                problems.push(format!("for the restricted level, the volume {} cannot be {key}", volume["name"]));
            }
        }
    }
    if sidecar.host_network {
        problems.push("for the restricted level, hostNetwork cannot be true".into());
    }
    if sidecar.host_pid {
        problems.push("for the restricted level, hostPID cannot be true".into());
    }
    problems
}

/// Lists what `container` lacks for the restricted level, each as a phrase that can follow "needs".
///
/// A pod could set some of these for all its containers, but a definition cannot count on that.
fn unmet_restricted_requirements(container: &Value) -> Vec<&'static str> {
    let context = &container["securityContext"];
    let capabilities = &context["capabilities"];
    let seccomp_type = context["seccompProfile"]["type"].as_str();
    let se_linux = &context["seLinuxOptions"];
    let has_allowed_se_linux = se_linux["user"].is_null()
        && se_linux["role"].is_null()
        && se_linux["type"].as_str().is_none_or(|found| RESTRICTED_SELINUX_TYPES.contains(&found));
    let has_host_port = items(&container["ports"]).iter().any(|port| port["hostPort"].as_u64().unwrap_or(0) != 0);

    let mut unmet = Vec::new();
    let mut require = |is_met: bool, requirement| {
        if !is_met {
            unmet.push(requirement);
        }
    };
    require(context["allowPrivilegeEscalation"] == false, "securityContext.allowPrivilegeEscalation: false");
    require(context["runAsNonRoot"] == true, "securityContext.runAsNonRoot: true");
    require(items(&capabilities["drop"]).contains(&json!("ALL")), "securityContext.capabilities.drop: [ALL]");
    require(
        matches!(seccomp_type, Some("RuntimeDefault" | "Localhost")),
        "securityContext.seccompProfile.type: RuntimeDefault",
    );
    require(context["privileged"] != true, "to drop securityContext.privileged");
    require(context["runAsUser"] != 0, "a securityContext.runAsUser other than 0");
    require(
        items(&capabilities["add"]).iter().all(|added| added == "NET_BIND_SERVICE"),
        "to add no capability but NET_BIND_SERVICE",
    );
    require(context["procMount"] != "Unmasked", "to drop securityContext.procMount");
    require(context["appArmorProfile"]["type"] != "Unconfined", "to drop securityContext.appArmorProfile");
    require(context["windowsOptions"]["hostProcess"] != true, "to drop securityContext.windowsOptions.hostProcess");
    require(has_allowed_se_linux, "securityContext.seLinuxOptions with no user or role, and a container type");
    require(!has_host_port, "to drop its hostPort");
    require(!has_handler_with_host(container), "probes and hooks with no host");
    unmet
}

/// Whether one of the container's probes or lifecycle hooks names a host to connect to.
fn has_handler_with_host(container: &Value) -> bool {
    let pointers = ["/livenessProbe", "/readinessProbe", "/startupProbe", "/lifecycle/postStart", "/lifecycle/preStop"];
    let names_host = |action: &Value| action["host"].as_str().is_some_and(|host| !host.is_empty());
    let mut handlers = pointers.iter().filter_map(|pointer| container.pointer(pointer));
    handlers.any(|handler| names_host(&handler["httpGet"]) || names_host(&handler["tcpSocket"]))
}

const RESTRICTED_VOLUME_TYPES: [&str; 9] = [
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
const RESTRICTED_SELINUX_TYPES: [&str; 5] =
    ["", "container_t", "container_init_t", "container_kvm_t", "container_engine_t"];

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

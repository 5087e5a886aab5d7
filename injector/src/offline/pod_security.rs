//! Checking a sidecar against a level of Kubernetes' Pod Security Standards.

use serde_json::{Value, json};

use crate::definition::Sidecar;
use crate::pod::items;

/// A level of the Pod Security Standards. Each one requires all that the one before it does.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum PodSecurityLevel {
    Privileged,
    Baseline,
    Restricted,
}

/// Returns one line for each thing in `sidecar` that `level` forbids.
pub(super) fn violations(sidecar: &Sidecar, level: PodSecurityLevel) -> Vec<String> {
    let level_name = match level {
        PodSecurityLevel::Privileged => return Vec::new(),
        PodSecurityLevel::Baseline => "baseline",
        PodSecurityLevel::Restricted => "restricted",
    };
    let is_restricted = level == PodSecurityLevel::Restricted;
    let mut problems = Vec::new();
    for container in sidecar.all_containers() {
        for requirement in unmet_by_container(container, is_restricted) {
            problems.push(format!("the container {} needs {requirement}", container["name"]));
        }
    }
    if let Some(context) = sidecar.pod.get("securityContext") {
        problems.extend(
            unmet_by_pod(context, is_restricted).iter().map(|requirement| format!("`pod` needs {requirement}")),
        );
    }
    for volume in &sidecar.volumes {
        // Besides `name`, a volume's only key is its type.
        for kind in volume.as_object().into_iter().flat_map(|fields| fields.keys()).filter(|key| *key != "name") {
            if kind == "hostPath" || (is_restricted && !RESTRICTED_VOLUME_TYPES.contains(&kind.as_str())) {
                problems.push(format!("the volume {} cannot be {kind}", volume["name"]));
            }
        }
    }
    for (key, is_set) in [("hostNetwork", sidecar.host_network), ("hostPID", sidecar.host_pid)] {
        problems.extend(is_set.then(|| format!("{key} cannot be true")));
    }
    problems.iter().map(|problem| format!("for the {level_name} level, {problem}")).collect()
}

/// Lists what `container` lacks, each as a phrase that can follow "needs".
///
/// A pod could set some of these for all its containers, but a definition cannot count on that.
fn unmet_by_container(container: &Value, is_restricted: bool) -> Vec<&'static str> {
    let context = &container["securityContext"];
    let capabilities = &context["capabilities"];
    let adds_only =
        |allowed: &[&str]| items(&capabilities["add"]).iter().all(|added| allowed.iter().any(|one| added == one));
    let has_seccomp = matches!(context["seccompProfile"]["type"].as_str(), Some("RuntimeDefault" | "Localhost"));
    let has_host_port = items(&container["ports"]).iter().any(|port| port["hostPort"].as_u64().unwrap_or(0) != 0);

    let mut requirements = if is_restricted {
        vec![
            (context["allowPrivilegeEscalation"] == false, "securityContext.allowPrivilegeEscalation: false"),
            (context["runAsNonRoot"] == true, "securityContext.runAsNonRoot: true"),
            (items(&capabilities["drop"]).contains(&json!("ALL")), "securityContext.capabilities.drop: [ALL]"),
            (has_seccomp, "securityContext.seccompProfile.type: RuntimeDefault"),
            (adds_only(&["NET_BIND_SERVICE"]), "to add no capability but NET_BIND_SERVICE"),
        ]
    } else {
        vec![seccomp_requirement(context), (adds_only(&BASELINE_CAPABILITIES), "to add only default capabilities")]
    };
    requirements.extend([
        (context["privileged"] != true, "to drop securityContext.privileged"),
        (context["procMount"] != "Unmasked", "to drop securityContext.procMount"),
        (!has_host_port, "to drop its hostPort"),
        (!has_handler_with_host(container), "probes and hooks with no host"),
    ]);
    unmet(requirements, context, is_restricted)
}

fn unmet_by_pod(context: &Value, is_restricted: bool) -> Vec<&'static str> {
    let is_safe = |sysctl: &Value| SAFE_SYSCTLS.iter().any(|name| sysctl["name"] == *name);
    let requirements = vec![
        seccomp_requirement(context),
        (!is_restricted || context["runAsNonRoot"] != false, "securityContext.runAsNonRoot: true"),
        (items(&context["sysctls"]).iter().all(is_safe), "only safe securityContext.sysctls"),
    ];
    unmet(requirements, context, is_restricted)
}

/// Returns those that are not met, of `requirements` and of the ones for the `context` of a pod and a container alike.
fn unmet(mut requirements: Vec<(bool, &'static str)>, context: &Value, is_restricted: bool) -> Vec<&'static str> {
    let se_linux = &context["seLinuxOptions"];
    let has_allowed_se_linux = se_linux["user"].is_null()
        && se_linux["role"].is_null()
        && se_linux["type"].as_str().is_none_or(|found| SELINUX_TYPES.contains(&found));
    requirements.extend([
        (!is_restricted || context["runAsUser"] != 0, "a securityContext.runAsUser other than 0"),
        (context["appArmorProfile"]["type"] != "Unconfined", "to drop securityContext.appArmorProfile"),
        (context["windowsOptions"]["hostProcess"] != true, "to drop securityContext.windowsOptions.hostProcess"),
        (has_allowed_se_linux, "securityContext.seLinuxOptions with no user or role, and a container type"),
    ]);
    requirements.into_iter().filter(|(is_met, _)| !is_met).map(|(_, requirement)| requirement).collect()
}

fn seccomp_requirement(context: &Value) -> (bool, &'static str) {
    (context["seccompProfile"]["type"] != "Unconfined", "to drop securityContext.seccompProfile")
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
const SELINUX_TYPES: [&str; 5] = ["", "container_t", "container_init_t", "container_kvm_t", "container_engine_t"];
const BASELINE_CAPABILITIES: [&str; 13] = [
    "AUDIT_WRITE",
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "FSETID",
    "KILL",
    "MKNOD",
    "NET_BIND_SERVICE",
    "SETFCAP",
    "SETGID",
    "SETPCAP",
    "SETUID",
    "SYS_CHROOT",
];
const SAFE_SYSCTLS: [&str; 12] = [
    "kernel.shm_rmid_forced",
    "net.ipv4.ip_local_port_range",
    "net.ipv4.ip_local_reserved_ports",
    "net.ipv4.ip_unprivileged_port_start",
    "net.ipv4.ping_group_range",
    "net.ipv4.tcp_fin_timeout",
    "net.ipv4.tcp_keepalive_intvl",
    "net.ipv4.tcp_keepalive_probes",
    "net.ipv4.tcp_keepalive_time",
    "net.ipv4.tcp_rmem",
    "net.ipv4.tcp_syncookies",
    "net.ipv4.tcp_wmem",
];

//! Reading an API server's settings from its static pod manifest.

use hookway_base::yaml;
use serde_json::Value;

use super::settings::{ApiServer, Mount};
use super::split_words;

/// Reads the first kube-apiserver container in `text`, which holds Pods or objects with a pod template.
pub(super) fn parse(text: &str) -> Result<ApiServer, String> {
    for document in &yaml::parse_as_written(text)? {
        for pod_spec in [&document["spec"], &document["spec"]["template"]["spec"]] {
            if let Some(container) = items(&pod_spec["containers"]).iter().find(|container| is_api_server(container)) {
                return Ok(read_container(container, pod_spec));
            }
        }
    }
    Err("it holds no kube-apiserver container; give a static pod's manifest or a systemd unit".into())
}

fn is_api_server(container: &Value) -> bool {
    let names = [scalar_text(&container["name"]), scalar_text(&container["image"])];
    names.iter().chain(command_line(container).first()).any(|name| name.contains("kube-apiserver"))
}

fn read_container(container: &Value, pod_spec: &Value) -> ApiServer {
    // The container's security context overrides the pod's, and the default is root.
    let id = |field: &str| {
        let id = container["securityContext"][field].as_u64().or(pod_spec["securityContext"][field].as_u64());
        id.and_then(|id| id.try_into().ok()).unwrap_or(0)
    };
    let host_path_mount = |mount: &Value| {
        let volume = items(&pod_spec["volumes"]).iter().find(|volume| volume["name"] == mount["name"])?;
        Some(Mount {
            mount_path: mount["mountPath"].as_str()?.into(),
            host_path: volume["hostPath"]["path"].as_str()?.into(),
        })
    };
    let variables = items(&container["env"])
        .iter()
        .filter(|variable| !variable["value"].is_null())
        .map(|variable| (scalar_text(&variable["name"]), scalar_text(&variable["value"])));
    ApiServer {
        uid: id("runAsUser"),
        gid: id("runAsGroup"),
        arguments: command_line(container),
        variables: variables.collect(),
        mounts: items(&container["volumeMounts"]).iter().filter_map(host_path_mount).collect(),
        ..ApiServer::default()
    }
}

fn command_line(container: &Value) -> Vec<String> {
    let words: Vec<_> = items(&container["command"]).iter().chain(items(&container["args"])).map(scalar_text).collect();
    // A whole command line in one word is a script for `sh -c`.
    match words.iter().find(|word| word.contains("kube-apiserver ") && !word.starts_with('-')) {
        Some(script) => split_words(script),
        None => words,
    }
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map(Vec::as_slice).unwrap_or_default()
}

/// A scalar as text. A manifest may leave a number such as a port unquoted.
fn scalar_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    const POD: &str = "spec:
  securityContext: {runAsUser: 998}
  containers:
  - {name: sidecar, command: [other, --a=wrong]}
  - name: kube-apiserver
    command: [kube-apiserver, --a=1]
    args: [--secure-port, 6443]
    env: [{name: no_proxy, value: .svc}, {name: TOKEN, valueFrom: {}}]
    volumeMounts: [{name: egress, mountPath: /etc/egress}, {name: file, mountPath: /etc/egress/one.yaml}]
  volumes: [{name: egress, hostPath: {path: /srv/egress}}, {name: file, hostPath: {path: /srv/one.yaml}}]";

    #[test]
    fn a_static_pod_gives_its_flags_variables_user_and_files() {
        let server = parse(POD).unwrap();
        assert_eq!(server.flag("a"), Some("1"));
        assert_eq!(server.flag("secure-port"), Some("6443"));
        assert_eq!(server.uid, 998);
        assert_eq!(server.variable("NO_PROXY"), Some(".svc"));
        assert_eq!(server.variable("TOKEN"), None);
        assert_eq!(server.host_path("/etc/egress/tls.crt").to_str(), Some("/srv/egress/tls.crt"));
        assert_eq!(server.host_path("/etc/egress/one.yaml").to_str(), Some("/srv/one.yaml"));
        assert!(parse("spec: {containers: [{name: etcd}]}").unwrap_err().contains("no kube-apiserver container"));
    }
}

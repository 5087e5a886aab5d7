//! Manifests for tests. Every object is in the namespace `demo`. Each manifest starts a new YAML document, so they can
//! be concatenated.

use std::net::IpAddr;

use serde_json::{Value, json};

use crate::pki::Pki;

/// A Namespace, with the default ServiceAccount that a controller manager would have made.
pub fn namespace(name: &str) -> String {
    document(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}))
        + &document(
            &json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default", "namespace": name}}),
        )
}

/// A Service on port 443. With two addresses it is dual-stack.
pub fn service(name: &str, cluster_ips: &[&str]) -> String {
    let families: Vec<_> = cluster_ips.iter().map(|ip| family(ip)).collect();
    document(&json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata(name), "spec": {
        "clusterIP": cluster_ips[0],
        "clusterIPs": cluster_ips,
        "ipFamilies": families,
        "ipFamilyPolicy": if cluster_ips.len() > 1 { "RequireDualStack" } else { "SingleStack" },
        "ports": [{"name": "https", "port": 443, "targetPort": 9443}],
    }}))
}

/// An ExternalName Service that points to `host`.
pub fn external_name(name: &str, host: &str) -> String {
    let spec = json!({"type": "ExternalName", "externalName": host});
    document(&json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata(name), "spec": spec}))
}

/// A ready endpoint, on the worker whose pod range holds `ip`.
pub fn endpoint(ip: &str) -> Value {
    let node = match ip.parse().unwrap() {
        IpAddr::V4(ip) => ip.octets()[2].into(),
        IpAddr::V6(ip) => ip.segments()[2],
    };
    let pod = json!({"kind": "Pod", "namespace": "demo", "name": "pod", "uid": format!("pod-at-{ip}")});
    json!({"addresses": [ip], "conditions": {"ready": true}, "nodeName": format!("node-{node}"), "targetRef": pod})
}

/// An endpoint with the given conditions.
pub fn endpoint_with(ip: &str, conditions: Value) -> Value {
    let mut endpoint = endpoint(ip);
    endpoint["conditions"] = conditions;
    endpoint
}

/// The EndpointSlice of `service`, on port 9443. Its address family is that of its first endpoint.
pub fn slice(service: &str, endpoints: &[Value]) -> String {
    let family = endpoints.first().map_or("IPv4", |first| family(first["addresses"][0].as_str().unwrap()));
    let mut metadata = metadata(&format!("{service}-{}", family.to_lowercase()));
    metadata["labels"] = json!({"kubernetes.io/service-name": service});
    document(&json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": metadata,
        "addressType": family,
        "ports": [{"name": "https", "port": 9443}],
        "endpoints": endpoints,
    }))
}

/// Adds an Endpoints object for each EndpointSlice, if the lab's Kubernetes is older than 1.34. Such an API server
/// reads Endpoints, and the light tier has no controller to make them.
pub(crate) fn with_endpoints_if_needed(manifest: &str) -> String {
    let version = std::env::var("LAB_KUBERNETES").unwrap_or_default();
    if version.split('.').nth(1).and_then(|minor| minor.parse::<u8>().ok()).is_none_or(|minor| minor >= 34) {
        return manifest.into();
    }
    let mut by_service = std::collections::BTreeMap::new();
    let objects = manifest.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    for slice in objects.filter(|object| object["kind"] == "EndpointSlice") {
        let ready =
            slice["endpoints"].as_array().into_iter().flatten().filter(|one| one["conditions"]["ready"] != false);
        let addresses: Vec<_> = ready.map(|one| json!({"ip": one["addresses"][0]})).collect();
        let mut subsets = Vec::new();
        if !addresses.is_empty() {
            subsets.push(json!({"addresses": addresses, "ports": slice["ports"]}));
        }
        let service = &slice["metadata"]["labels"]["kubernetes.io/service-name"];
        let metadata = json!({"name": service, "namespace": slice["metadata"]["namespace"]});
        let endpoints = json!({"apiVersion": "v1", "kind": "Endpoints", "metadata": metadata, "subsets": subsets});
        by_service.entry(metadata.to_string()).or_insert(document(&endpoints));
    }
    format!("{manifest}\n{}", by_service.into_values().collect::<String>())
}

/// A Service with one ready endpoint.
pub fn service_with_pod(name: &str, cluster_ip: &str, pod_ip: &str) -> String {
    service(name, &[cluster_ip]) + &slice(name, &[endpoint(pod_ip)])
}

/// The Node of a worker, as its kubelet would register it.
pub fn node(worker: &crate::Host) -> String {
    let status = json!({
        "addresses": [{"type": "InternalIP", "address": worker.ip}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": 10250}},
    });
    document(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": worker.name}, "status": status}))
}

/// A `clientConfig` for `path` on a Service.
pub fn by_service(pki: &Pki, name: &str, path: &str) -> Value {
    json!({"service": {"namespace": "demo", "name": name, "path": path}, "caBundle": pki.bundle()})
}

/// A fail-closed webhook on creating `resource` in `demo`. `kind` is `Validating` or `Mutating`.
pub fn admission_webhook(kind: &str, resource: &str, client_config: &Value) -> String {
    document(&json!({
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": format!("{kind}WebhookConfiguration"),
        "metadata": {"name": resource},
        "webhooks": [{
            "name": format!("{}.lab.test", kind.to_lowercase()),
            "clientConfig": client_config,
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": [resource]}],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "demo"}},
            "sideEffects": "None",
            "timeoutSeconds": 3,
            "admissionReviewVersions": ["v1"],
        }],
    }))
}

/// A fail-closed validating webhook on every write of `resources`, such as `*/*`, in the whole cluster.
pub fn webhook_on_everything(resources: &str, client_config: &Value) -> String {
    let mut configuration: Value =
        serde_json::from_str(&admission_webhook("Validating", "all", client_config)[4..]).unwrap();
    let webhook = &mut configuration["webhooks"][0];
    webhook["rules"] =
        json!([{"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["*"], "resources": [resources]}]);
    webhook["namespaceSelector"] = json!({});
    document(&configuration)
}

/// The CRD `widgets.lab.test`, stored as v1 and served as v2 too.
pub fn converted_crd(client_config: &Value) -> String {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let version = |name| json!({"name": name, "served": true, "storage": name == "v1", "schema": schema});
    document(&json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "widgets.lab.test"},
        "spec": {
            "group": "lab.test",
            "scope": "Cluster",
            "names": {"plural": "widgets", "kind": "Widget"},
            "versions": [version("v1"), version("v2")],
            "conversion": {
                "strategy": "Webhook",
                "webhook": {"clientConfig": client_config, "conversionReviewVersions": ["v1"]},
            },
        },
    }))
}

/// The APIService `v1.metrics.lab.test`.
pub fn api_service(pki: &Pki, service: &str) -> String {
    document(&json!({
        "apiVersion": "apiregistration.k8s.io/v1",
        "kind": "APIService",
        "metadata": {"name": "v1.metrics.lab.test"},
        "spec": {
            "group": "metrics.lab.test",
            "version": "v1",
            "groupPriorityMinimum": 100,
            "versionPriority": 100,
            "service": {"namespace": "demo", "name": service},
            "caBundle": pki.bundle(),
        },
    }))
}

/// A pod with one container, `app`, that asks for `sidecars` if there are any.
pub fn pod(name: &str, sidecars: Option<&str>) -> String {
    let mut metadata = metadata(name);
    if let Some(sidecars) = sidecars {
        metadata["annotations"] = json!({"hookway.dev/inject": sidecars});
    }
    let spec = json!({"containers": [{"name": "app", "image": "app"}]});
    document(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}))
}

/// `object` as one YAML document.
pub fn document(object: &Value) -> String {
    format!("---\n{object}\n")
}

fn metadata(name: &str) -> Value {
    json!({"name": name, "namespace": "demo"})
}

fn family(ip: &str) -> &'static str {
    if ip.contains(':') { "IPv6" } else { "IPv4" }
}

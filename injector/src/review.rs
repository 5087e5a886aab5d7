//! AdmissionReview: from the API server's request to our reply.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::{Value, json};
use tracing::info;

use crate::catalog::Catalog;
use crate::patch::{Outcome, patch};

pub(crate) struct Reply {
    pub(crate) body: Value,
    /// For the metric.
    pub(crate) result: &'static str,
}

/// An error is a body that is no review, and so has no reply.
pub(crate) fn review(body: &[u8], catalog: &Catalog, own_namespace: &str) -> Result<Reply, serde_json::Error> {
    let Review { api_version, request } = serde_json::from_slice(body)?;
    let Request { uid, operation, resource, sub_resource, namespace, object } = request;
    let namespace = namespace.unwrap_or_default();
    let creates_pod = operation == "CREATE"
        && resource["resource"] == "pods"
        && resource["group"].as_str().is_none_or(str::is_empty)
        && sub_resource.is_none_or(|name| name.is_empty());
    let outcome = if creates_pod && !crate::excluded_namespaces(own_namespace).contains(&namespace.as_str()) {
        patch(object, catalog)
    } else {
        Outcome::Unchanged
    };

    let (result, response) = match outcome {
        Outcome::Unchanged => ("unchanged", json!({"uid": uid, "allowed": true})),
        Outcome::Patched(operations) => {
            let patch = BASE64_STANDARD.encode(Value::from(operations).to_string());
            ("injected", json!({"uid": uid, "allowed": true, "patchType": "JSONPatch", "patch": patch}))
        }
        Outcome::Denied(message) => {
            info!(namespace, "denied a pod: {message}");
            ("denied", json!({"uid": uid, "allowed": false, "status": {"code": 400, "message": message}}))
        }
    };
    // A reply by the rules of v1, in the version that was asked, also satisfies v1beta1.
    let api_version = api_version.as_deref().unwrap_or("admission.k8s.io/v1");
    Ok(Reply { result, body: json!({"apiVersion": api_version, "kind": "AdmissionReview", "response": response}) })
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Review {
    api_version: Option<String>,
    request: Request,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request {
    uid: String,
    operation: String,
    resource: Value,
    sub_resource: Option<String>,
    namespace: Option<String>,
    #[serde(default)]
    object: Value,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reply(change: (&str, Value)) -> Reply {
        let mut body = json!({"apiVersion": "admission.k8s.io/v1beta1", "request": {
            "uid": "u1",
            "operation": "CREATE",
            "resource": {"group": "", "version": "v1", "resource": "pods"},
            "namespace": "demo",
            "object": {"metadata": {"annotations": {"hookway.dev/inject": "a"}}, "spec": {"containers": [{}]}},
        }});
        body["request"][change.0] = change.1;
        review(body.to_string().as_bytes(), &Catalog::from_text("name: a"), "own").unwrap()
    }

    #[test]
    fn a_reply_echoes_the_version_and_the_uid() {
        let Reply { body, result } = reply(("dryRun", json!(true)));
        assert_eq!((result, &body["apiVersion"]), ("injected", &json!("admission.k8s.io/v1beta1")));
        assert_eq!((&body["response"]["uid"], &body["response"]["patchType"]), (&json!("u1"), &json!("JSONPatch")));
    }

    #[test]
    fn only_a_pod_being_created_outside_the_system_is_changed() {
        for change in [
            ("operation", json!("UPDATE")),
            ("subResource", json!("binding")),
            ("resource", json!({"group": "apps", "resource": "deployments"})),
            ("namespace", json!("kube-system")),
            ("namespace", json!("own")),
            ("object", json!(null)),
        ] {
            assert_eq!(reply(change.clone()).body["response"], json!({"uid": "u1", "allowed": true}), "{change:?}");
        }
    }
}

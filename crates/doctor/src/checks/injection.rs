//! Pods that asked for a sidecar and have none.

use std::collections::BTreeMap;

use hookway_base::text::shell_word;
use hookway_cluster::api::ApiError;
use hookway_injector::{Policy, lacks_sidecar, namespace_default};
use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::finding::{Code, Finding, Severity};
use crate::source::{ListQuery, ObjectSource};

/// Adds findings page by page, so that those found so far count if time runs out.
pub(crate) async fn audit(
    source: &ObjectSource,
    namespaces: &[Namespace],
    policy: &Policy,
    findings: &mut Vec<Finding>,
) -> Result<(), ApiError> {
    let defaults = BTreeMap::from_iter(
        namespaces.iter().filter_map(|one| Some((one.name_any(), namespace_default(&json!(one))?))),
    );
    let running = ListQuery::of::<Pod>().metadata_only().with_fields("status.phase!=Succeeded,status.phase!=Failed");
    let check = |pod: &Value| {
        let (name, namespace) =
            (pod["metadata"]["name"].as_str()?, pod["metadata"]["namespace"].as_str().unwrap_or("default"));
        let place = hookway_injector::Place { namespace, default: defaults.get(namespace).map(String::as_str) };
        let asked = lacks_sidecar(pod, place, policy).filter(|_| pod["metadata"]["deletionTimestamp"].is_null())?;
        let again = if pod["metadata"]["ownerReferences"].is_null() {
            "Delete it, and create it again"
        } else {
            "Have it made again"
        };
        Some(Finding {
            code: Code::InjectionMissed,
            severity: Severity::Warning,
            subject: format!("Pod/{namespace}/{name}"),
            evidence: format!("it asks for the sidecar {asked:.100}, and was not injected"),
            breaks: "It runs without that sidecar for as long as it lives".into(),
            fix: vec![
                format!(
                    "# It was created while the injector was not being called, or was skipped with a warning. {again}:"
                ),
                format!("kubectl -n {} delete pod {}", shell_word(namespace), shell_word(name)),
            ],
        })
    };
    source
        .pages(running, |pods: Vec<Value>| {
            findings.extend(pods.iter().filter_map(check).take(MAX_PODS - findings.len()))
        })
        .await
}

pub(crate) const MAX_PODS: usize = 100;

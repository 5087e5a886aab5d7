//! AdmissionReview, in `v1` and `v1beta1`.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::admission::partial_pod::PartialPod;
use crate::decision::{Decision, Outcome};
use crate::patch::editor::PatchText;

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct AdmissionReview<Pod: Default = Value> {
    api_version: Option<String>,
    request: AdmissionRequest<Pod>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AdmissionRequest<Pod: Default> {
    uid: String,
    operation: Option<String>,
    resource: Option<GroupResource>,
    sub_resource: Option<String>,
    namespace: Option<String>,
    object: Pod,
}

#[derive(Deserialize)]
struct GroupResource {
    group: Option<String>,
    resource: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ReviewReply<'a> {
    api_version: &'a str,
    kind: &'a str,
    response: AdmissionResponse<'a>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct AdmissionResponse<'a> {
    allowed: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    patch_type: Option<&'a str>,
    uid: &'a str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    warnings: Vec<String>,
}

impl AdmissionReview {
    pub(crate) fn parse(body: &[u8]) -> Result<Self, String> {
        serde_json::from_slice(body).map_err(|error| match error.to_string() {
            deep if deep.starts_with("recursion limit") => "a review may be nested 128 levels deep".into(),
            other => format!("this is not an AdmissionReview: {other}"),
        })
    }

    /// The same, with only the pod's [`PartialPod`].
    pub(crate) fn parse_partial(body: &[u8]) -> Result<Self, String> {
        // Checking all of the text at once is quicker than checking each string.
        let outlined =
            str::from_utf8(body).ok().and_then(|text| serde_json::from_str::<AdmissionReview<PartialPod>>(text).ok());
        let Some(AdmissionReview { api_version, request }) = outlined else { return Self::parse(body) };
        let AdmissionRequest { uid, operation, resource, sub_resource, namespace, object: PartialPod(object) } =
            request;
        Ok(Self {
            api_version,
            request: AdmissionRequest { uid, operation, resource, sub_resource, namespace, object },
        })
    }

    /// Takes out the pod, which a reply does not need.
    pub(crate) fn take_new_pod(&mut self) -> Option<(Value, String)> {
        let namespace = self.new_pod()?.1.to_owned();
        Some((self.request.object.take(), namespace))
    }

    /// The pod and its namespace, if one is being created. An existing pod's containers cannot be changed.
    pub(crate) fn new_pod(&self) -> Option<(&Value, &str)> {
        let AdmissionRequest { operation, resource, sub_resource, namespace, object, .. } = &self.request;
        let is = |found: Option<&str>, wanted| found.is_none_or(|found| found == wanted);
        let creates_pod = is(operation.as_deref(), "CREATE")
            && resource.as_ref().is_none_or(|of| is(of.resource.as_deref(), "pods") && is(of.group.as_deref(), ""))
            && is(sub_resource.as_deref(), "");
        let namespace = namespace.as_deref().or_else(|| object["metadata"]["namespace"].as_str()).unwrap_or_default();
        (creates_pod && object.is_object()).then_some((object, namespace))
    }

    /// A reply by the rules of `v1`, in the version that was asked, satisfies both.
    pub(crate) fn reply(&self, Decision { outcome, warnings }: &Decision<PatchText>) -> Vec<u8> {
        // The API server drops a warning that holds a control character.
        let warnings =
            warnings.iter().map(|text| format!("hookway: {:.240}", hookway_base::text::one_line(text))).collect();
        let plain =
            AdmissionResponse { allowed: true, uid: &self.request.uid, warnings, ..AdmissionResponse::default() };
        let (response, patch) = match outcome {
            Outcome::Skipped(_) => (plain, None),
            Outcome::Denied(message) => (
                AdmissionResponse { allowed: false, status: Some(json!({"code": 400, "message": message})), ..plain },
                None,
            ),
            Outcome::Injected { operations, .. } => {
                (AdmissionResponse { patch_type: Some("JSONPatch"), ..plain }, Some(operations))
            }
        };
        let api_version = self.api_version.as_deref().unwrap_or("admission.k8s.io/v1");
        let text =
            serde_json::to_string(&ReviewReply { api_version, kind: "AdmissionReview", response }).unwrap_or_default();
        // Base64 needs no escapes, and looking for them would take longer than all the rest of a reply.
        match patch.zip(text.strip_suffix("}}")) {
            Some((patch, open)) => [open, r#","patch":""#, &BASE64_STANDARD.encode(patch), r#""}}"#].concat().into(),
            None => text.into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::decision::Skip;

    fn review(version: &str, change: (&str, Value)) -> AdmissionReview {
        let mut request =
            json!({"uid": "u1", "operation": "CREATE", "resource": {"group": "", "resource": "pods"}, "object": {}});
        request[change.0] = change.1;
        AdmissionReview::parse(json!({"apiVersion": version, "request": request}).to_string().as_bytes()).unwrap()
    }

    #[test]
    fn every_reply_echoes_the_version_the_kind_and_the_uid() {
        for version in ["admission.k8s.io/v1", "admission.k8s.io/v1beta1"] {
            let injected = Outcome::Injected { names: Vec::new(), operations: Vec::new(), pod: Value::Null };
            for outcome in [injected, Outcome::Skipped(Skip::NotAsked), Outcome::Denied("no".into())] {
                let reply = review(version, ("dryRun", json!(true))).reply(&Decision { outcome, warnings: Vec::new() });
                let reply: Value = serde_json::from_slice(&reply).unwrap();
                assert_eq!(
                    [&reply["apiVersion"], &reply["kind"], &reply["response"]["uid"]],
                    [version, "AdmissionReview", "u1"]
                );
                assert_eq!(reply["response"]["patch"].is_null(), reply["response"]["patchType"].is_null());
            }
        }
    }

    #[test]
    fn only_a_pod_being_created_is_looked_at() {
        assert_eq!(review("", ("namespace", json!("demo"))).new_pod().unwrap().1, "demo");
        for change in [
            ("operation", json!("UPDATE")),
            ("operation", json!("DELETE")),
            ("subResource", json!("binding")),
            ("resource", json!({"group": "apps", "resource": "deployments"})),
            ("object", json!(null)),
        ] {
            assert!(review("", change.clone()).new_pod().is_none(), "{change:?}");
        }
    }
}

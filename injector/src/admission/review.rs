//! The AdmissionReview request and its reply, in the API versions `v1` and `v1beta1`.

use base64::prelude::{BASE64_STANDARD, Engine};
use hookway_base::text::one_line;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::partial_pod::PartialPod;
use crate::decision::{Decision, Outcome};
use crate::patch::PatchText;

/// The fields of an incoming AdmissionReview that the injector uses. `Object` is how the reviewed object is parsed.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct AdmissionReview<Object: Default = Value> {
    api_version: Option<String>,
    request: AdmissionRequest<Object>,
}

impl AdmissionReview {
    /// Parses a review with its whole object. An error is a message for the client.
    pub(crate) fn parse(body: &[u8]) -> Result<Self, String> {
        serde_json::from_slice(body).map_err(|error| {
            let message = error.to_string();
            // serde_json does not expose the code of this error, so only its text identifies it.
            if message.starts_with("recursion limit") {
                "a review may be nested 128 levels deep".into()
            } else {
                format!("this is not an AdmissionReview: {message}")
            }
        })
    }

    /// Parses a review, but keeps only the [`PartialPod`] of its object. Its errors are those of [`Self::parse`].
    pub(crate) fn parse_partial(body: &[u8]) -> Result<Self, String> {
        // Validating all of the UTF-8 at once is faster than letting the parser validate each string.
        let text = str::from_utf8(body).ok();
        let parsed = text.and_then(|text| serde_json::from_str::<AdmissionReview<PartialPod>>(text).ok());
        let Some(AdmissionReview { api_version, request }) = parsed else { return Self::parse(body) };
        let AdmissionRequest { uid, operation, resource, sub_resource, namespace, object: PartialPod(object) } =
            request;
        Ok(Self {
            api_version,
            request: AdmissionRequest { uid, operation, resource, sub_resource, namespace, object },
        })
    }

    /// Returns the pod and its namespace, if the review is about the creation of a pod.
    ///
    /// Other operations are of no interest, because the containers of an existing pod cannot be changed.
    pub(crate) fn new_pod(&self) -> Option<(&Value, &str)> {
        let AdmissionRequest { operation, resource, sub_resource, namespace, object, .. } = &self.request;
        let is_absent_or = |field: &Option<String>, expected| field.as_deref().is_none_or(|found| found == expected);
        let is_pods = |named: &GroupResource| is_absent_or(&named.resource, "pods") && is_absent_or(&named.group, "");
        let creates_pod = is_absent_or(operation, "CREATE")
            && resource.as_ref().is_none_or(is_pods)
            && is_absent_or(sub_resource, "");
        if !creates_pod || !object.is_object() {
            return None;
        }
        let namespace = namespace.as_deref().or_else(|| object["metadata"]["namespace"].as_str());
        Some((object, namespace.unwrap_or_default()))
    }

    /// Like [`Self::new_pod`], but moves the pod out of the review. The reply does not need it.
    pub(crate) fn take_new_pod(&mut self) -> Option<(Value, String)> {
        let (_, namespace) = self.new_pod()?;
        let namespace = namespace.to_owned();
        Some((self.request.object.take(), namespace))
    }

    /// Serializes the reply to this review, in the API version of the request.
    ///
    /// The reply always follows the rules of `v1`, which satisfy `v1beta1` too.
    pub(crate) fn reply(&self, decision: &Decision<PatchText>) -> Vec<u8> {
        // The API server drops a warning that contains a control character.
        let warnings = decision.warnings.iter().map(|text| format!("hookway: {:.240}", one_line(text))).collect();
        let mut response =
            AdmissionResponse { allowed: true, status: None, patch_type: None, uid: &self.request.uid, warnings };
        let mut patch = None;
        match &decision.outcome {
            Outcome::Skipped(_) => {}
            Outcome::Denied(message) => {
                response.allowed = false;
                response.status = Some(json!({"code": 400, "message": message}));
            }
            Outcome::Injected { operations, .. } => {
                response.patch_type = Some("JSONPatch");
                patch = Some(operations);
            }
        }
        let api_version = self.api_version.as_deref().unwrap_or("admission.k8s.io/v1");
        let reply = ReviewReply { api_version, kind: "AdmissionReview", response };
        let text = serde_json::to_string(&reply).unwrap_or_default();

        // The patch is spliced into the text as the last field of `response`. Base64 needs no escapes, and serde_json
        // would spend longer looking for them than on all the rest of the reply.
        if let Some(patch) = patch
            && let Some(unclosed) = text.strip_suffix("}}")
        {
            return [unclosed, r#","patch":""#, &BASE64_STANDARD.encode(patch), r#""}}"#].concat().into();
        }
        text.into()
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AdmissionRequest<Object: Default> {
    uid: String,
    operation: Option<String>,
    resource: Option<GroupResource>,
    sub_resource: Option<String>,
    namespace: Option<String>,
    object: Object,
}

#[derive(Deserialize)]
struct GroupResource {
    group: Option<String>,
    resource: Option<String>,
}

/// An outgoing AdmissionReview. `response` must stay the last field, because the patch is appended to it as text.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ReviewReply<'a> {
    api_version: &'a str,
    kind: &'a str,
    response: AdmissionResponse<'a>,
}

#[derive(Serialize)]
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::decision::Skip;

    /// A review of a new pod, with one field of the request replaced.
    fn review(version: &str, (field, value): (&str, Value)) -> AdmissionReview {
        let mut request =
            json!({"uid": "u1", "operation": "CREATE", "resource": {"group": "", "resource": "pods"}, "object": {}});
        request[field] = value;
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

//! Verifying a pod's ServiceAccount token without writing to the API server.
//!
//! A TokenReview is a write that passes through admission, so a webhook that needs the tunnel could block it. Instead,
//! the signature is checked against the cluster's JWKS, and the token's pod is read.

use std::sync::Arc;
use std::time::Duration;

use hookway_cluster::api;
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::jwk::JwkSet;
use jsonwebtoken::{Algorithm, DecodingKey, Validation};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::Client;
use kube::api::{GetParams, Request};
use serde::Deserialize;
use tokio::sync::Mutex;
use tokio::time::Instant;

/// Verifies the tokens of one ServiceAccount.
pub(super) struct TokenVerifier {
    client: Client,
    namespace: String,
    service_account: String,
    /// Failures are cached too, so that unauthenticated peers cannot make the gateway flood the API server.
    cached_keys: Mutex<Option<CachedKeys>>,
}

impl TokenVerifier {
    pub(super) fn new(client: &Client, namespace: &str, service_account: &str) -> Self {
        Self {
            client: client.clone(),
            namespace: namespace.into(),
            service_account: service_account.into(),
            cached_keys: Mutex::default(),
        }
    }

    /// Verifies `token`, and returns the node of the pod that it is bound to. An error never quotes the token.
    pub(super) async fn node_of(&self, token: &str) -> Result<String, String> {
        let keys = self.keys().await?;
        let claims = verify(token, &keys)?;
        let expected = format!("system:serviceaccount:{}:{}", self.namespace, self.service_account);
        if claims.sub != expected {
            return Err(format!("its token is for {}, not {expected}", claims.sub));
        }
        let bound = claims.kubernetes.and_then(|claims| claims.pod).ok_or("its token is not bound to a pod")?;
        match self.get_pod(&bound.name).await? {
            Some(pod) if pod.metadata.uid.as_ref() == Some(&bound.uid) && !pod.has_ended() => {
                pod.spec.node_name.ok_or_else(|| format!("the pod {} is on no node", bound.name))
            }
            _ => Err(format!("its token is for the pod {}, which is gone", bound.name)),
        }
    }

    async fn get_pod(&self, name: &str) -> Result<Option<AgentPod>, String> {
        let pods = Request::new(format!("/api/v1/namespaces/{}/pods", self.namespace));
        let request = pods.get(name, &GetParams::default()).map_err(|error| error.to_string())?;
        match api::call("get", "pods", self.client.request(request)).await {
            Ok(pod) => Ok(Some(pod)),
            Err(error) if error.is_not_found() => Ok(None),
            Err(error) => Err(error.to_string()),
        }
    }

    async fn keys(&self) -> Result<Arc<JwkSet>, String> {
        let mut cached = self.cached_keys.lock().await;
        if let Some(cached) = &*cached
            && cached.fetched_at.elapsed() < KEYS_TTL
        {
            return cached.keys.clone();
        }
        let request = hyper::Request::get(JWKS_PATH).body(Vec::new()).map_err(|error| error.to_string())?;
        let fetched = api::call("get", JWKS_PATH, self.client.request(request)).await;
        let keys = fetched.map(Arc::new).map_err(|error| error.to_string());
        *cached = Some(CachedKeys { fetched_at: Instant::now(), keys: keys.clone() });
        keys
    }
}

struct CachedKeys {
    fetched_at: Instant,
    keys: Result<Arc<JwkSet>, String>,
}

#[derive(Deserialize)]
struct Claims {
    sub: String,
    #[serde(rename = "kubernetes.io")]
    kubernetes: Option<KubernetesClaims>,
}

#[derive(Deserialize)]
struct KubernetesClaims {
    pod: Option<PodClaim>,
}

#[derive(Deserialize)]
struct PodClaim {
    name: String,
    uid: String,
}

/// The fields of an agent's Pod that an enrolment reads.
#[derive(Default, Deserialize)]
#[serde(default)]
struct AgentPod {
    metadata: AgentPodMetadata,
    spec: AgentPodSpec,
    status: AgentPodStatus,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct AgentPodMetadata {
    uid: Option<String>,
    deletion_timestamp: Option<Time>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct AgentPodSpec {
    node_name: Option<String>,
}

#[derive(Default, Deserialize)]
struct AgentPodStatus {
    phase: Option<String>,
}

impl AgentPod {
    /// Whether the pod has finished, or was due to be gone a minute ago. Kubernetes then refuses its tokens too.
    fn has_ended(&self) -> bool {
        let deletion = self.metadata.deletion_timestamp.as_ref();
        let is_overdue = deletion.is_some_and(|Time(at)| Timestamp::now().as_second() - at.as_second() > 60);
        is_overdue || matches!(self.status.phase.as_deref(), Some("Succeeded" | "Failed"))
    }
}

/// Checks a token's signature, audience and times.
fn verify(token: &str, keys: &JwkSet) -> Result<Claims, String> {
    let header = jsonwebtoken::decode_header(token).map_err(|_| "its token is malformed")?;
    // The token names its own algorithm, so only those that Kubernetes signs with are accepted.
    if !matches!(header.alg, Algorithm::RS256 | Algorithm::ES256 | Algorithm::ES384) {
        return Err(NOT_SIGNED_BY_CLUSTER.into());
    }
    let jwk = header.kid.and_then(|id| keys.find(&id)).ok_or(NOT_SIGNED_BY_CLUSTER)?;
    let key = DecodingKey::from_jwk(jwk).map_err(|_| NOT_SIGNED_BY_CLUSTER)?;

    let mut validation = Validation::new(header.alg);
    validation.set_audience(&[AUDIENCE]);
    validation.set_required_spec_claims(&["exp", "aud"]);
    validation.validate_nbf = true;
    validation.leeway = CLOCK_SKEW_SECONDS;
    let decoded = jsonwebtoken::decode(token, &key, &validation).map_err(|error| match error.kind() {
        ErrorKind::InvalidAudience | ErrorKind::MissingRequiredClaim(_) => {
            format!("its token is not for the audience {AUDIENCE}")
        }
        ErrorKind::ExpiredSignature => "its token has expired".into(),
        ErrorKind::ImmatureSignature => "its token is not valid yet; check the clocks".into(),
        _ => NOT_SIGNED_BY_CLUSTER.into(),
    })?;
    Ok(decoded.claims)
}

const AUDIENCE: &str = "hookway";
const NOT_SIGNED_BY_CLUSTER: &str = "its token was not signed by this cluster";
const JWKS_PATH: &str = "/openid/v1/jwks";
const KEYS_TTL: Duration = Duration::from_secs(2);
const CLOCK_SKEW_SECONDS: u64 = 300;

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_that_is_stuck_in_terminating_has_ended() {
        let deleted = |at| AgentPod::deserialize(json!({"metadata": {"deletionTimestamp": at}})).unwrap();
        let times = [None, Some("2999-01-01T00:00:00Z"), Some("2001-01-01T00:00:00Z")];
        assert_eq!(times.map(|at| deleted(at).has_ended()), [false, false, true]);
    }

    #[test]
    fn a_pods_node_uid_and_phase_are_read() {
        let pod = json!({
            "metadata": {"name": "agent", "uid": "1234"},
            "spec": {"nodeName": "node-1", "containers": [{"name": "agent"}]},
            "status": {"phase": "Failed"},
        });
        let pod = AgentPod::deserialize(pod).unwrap();
        assert_eq!(pod.metadata.uid.as_deref(), Some("1234"));
        assert_eq!(pod.spec.node_name.as_deref(), Some("node-1"));
        assert!(pod.has_ended());
    }
}

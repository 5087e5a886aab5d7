//! Checking a pod's ServiceAccount token with reads alone.
//!
//! A TokenReview is a write that passes through admission, so the webhook that awaits the tunnel could block it.

use std::sync::Arc;
use std::time::Duration;

use hookway_cluster::api;
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::jwk::JwkSet;
use jsonwebtoken::{Algorithm, DecodingKey, Validation};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use kube::{Api, Client};
use serde::Deserialize;
use tokio::sync::Mutex;
use tokio::time::Instant;

pub(super) struct TokenVerifier {
    client: Client,
    namespace: String,
    service_account: String,
    /// Kept briefly, failures too, so that strangers cannot make us flood the API server.
    keys: Mutex<Option<(Instant, Keys)>>,
}

type Keys = Result<Arc<JwkSet>, String>;

#[derive(Deserialize)]
struct Claims {
    sub: String,
    #[serde(rename = "kubernetes.io")]
    bound_to: Option<BoundTo>,
}

#[derive(Deserialize)]
struct BoundTo {
    pod: Option<BoundPod>,
}

#[derive(Deserialize)]
struct BoundPod {
    name: String,
    uid: String,
}

impl TokenVerifier {
    pub(super) fn new(client: &Client, namespace: &str, service_account: &str) -> Self {
        let (namespace, service_account) = (namespace.into(), service_account.into());
        Self { client: client.clone(), namespace, service_account, keys: Mutex::default() }
    }

    /// The node of the pod that `token` is bound to. An error never quotes the token.
    pub(super) async fn node_of(&self, token: &str) -> Result<String, String> {
        let claims = verify(token, &*self.keys().await?)?;
        let expected = format!("system:serviceaccount:{}:{}", self.namespace, self.service_account);
        if claims.sub != expected {
            return Err(format!("its token is for {}, not {expected}", claims.sub));
        }
        let bound = claims.bound_to.and_then(|bound| bound.pod).ok_or("its token is not bound to a pod")?;
        let pods = Api::<Pod>::namespaced(self.client.clone(), &self.namespace);
        let pod = api::call("get", "pods", pods.get_opt(&bound.name)).await.map_err(|error| error.to_string())?;
        let pod = pod.filter(|pod| pod.metadata.uid.as_ref() == Some(&bound.uid) && !has_ended(pod));
        let pod = pod.ok_or_else(|| format!("its token is for the pod {}, which is gone", bound.name))?;
        pod.spec.and_then(|spec| spec.node_name).ok_or_else(|| format!("the pod {} is on no node", bound.name))
    }

    async fn keys(&self) -> Keys {
        let mut cached = self.keys.lock().await;
        if let Some((_, keys)) = cached.as_ref().filter(|(fetched, _)| fetched.elapsed() < KEYS_LIFETIME) {
            return keys.clone();
        }
        let request = hyper::Request::get(KEYS_PATH).body(Vec::new()).map_err(|error| error.to_string())?;
        let keys = api::call("get", KEYS_PATH, self.client.request(request)).await.map(Arc::new);
        cached.insert((Instant::now(), keys.map_err(|error| error.to_string()))).1.clone()
    }
}

/// Kubernetes too refuses a token a minute after its pod was due to be gone.
fn has_ended(pod: &Pod) -> bool {
    let deleted = pod.metadata.deletion_timestamp.as_ref();
    deleted.is_some_and(|at| Timestamp::now().as_second() - at.0.as_second() > 60)
        || matches!(pod.status.as_ref().and_then(|status| status.phase.as_deref()), Some("Succeeded" | "Failed"))
}

fn verify(token: &str, keys: &JwkSet) -> Result<Claims, String> {
    let header = jsonwebtoken::decode_header(token).map_err(|_| "its token is malformed")?;
    // The token names its own algorithm, so only those that Kubernetes signs with are accepted.
    let key = header.kid.filter(|_| matches!(header.alg, Algorithm::RS256 | Algorithm::ES256 | Algorithm::ES384));
    let key = key.and_then(|id| DecodingKey::from_jwk(keys.find(&id)?).ok()).ok_or(FOREIGN)?;
    let mut validation = Validation::new(header.alg);
    validation.set_audience(&[AUDIENCE]);
    validation.set_required_spec_claims(&["exp", "aud"]);
    (validation.validate_nbf, validation.leeway) = (true, CLOCK_SKEW_SECONDS);
    jsonwebtoken::decode(token, &key, &validation).map(|data| data.claims).map_err(|error| match error.kind() {
        ErrorKind::InvalidAudience | ErrorKind::MissingRequiredClaim(_) => {
            format!("its token is not for the audience {AUDIENCE}")
        }
        ErrorKind::ExpiredSignature => "its token has expired".into(),
        ErrorKind::ImmatureSignature => "its token is not valid yet; check the clocks".into(),
        _ => FOREIGN.into(),
    })
}

const AUDIENCE: &str = "hookway";
const FOREIGN: &str = "its token was not signed by this cluster";
const KEYS_PATH: &str = "/openid/v1/jwks";
const KEYS_LIFETIME: Duration = Duration::from_secs(2);
const CLOCK_SKEW_SECONDS: u64 = 300;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_that_is_stuck_in_terminating_has_ended() {
        let deleted = |at| serde_json::from_value(serde_json::json!({"metadata": {"deletionTimestamp": at}})).unwrap();
        let times = [None, Some("2999-01-01T00:00:00Z"), Some("2001-01-01T00:00:00Z")];
        assert_eq!(times.map(|at| has_ended(&deleted(at))), [false, false, true]);
    }
}

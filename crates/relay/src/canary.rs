//! The canary: a temporary webhook by which a replica proves that the API server can reach it.
//!
//! The flags and the network of a managed API server cannot be inspected, so the only way to know is to make it call.
//! The canary's webhook is called by the same path as a relayed one. It matches only one dry-run ConfigMap, and denies
//! it with a random token. If the token comes back in the API server's error, the whole path works.

use std::future::{pending, ready};
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::join_all;
use hookway_base::net::accept::LimitedListener;
use hookway_base::net::http::{self, Request, Response};
use hookway_base::supervisor;
use hookway_cluster::api::{self, ApiError};
use hookway_cluster::well_known::{
    MANAGED_BY_LABEL, MANAGER, NAMESPACE_NAME_LABEL, RELAY_ANNOTATION, SERVICE_NAME_LABEL,
};
use hookway_cluster::{Key, Kind};
use http_body_util::{BodyExt, Limited};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{DeleteParams, DynamicObject, ObjectMeta, Patch, PatchParams, PostParams};
use kube::{Api, Client};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::TlsAcceptor;

use crate::slices::slice_of_replicas;
use crate::writer::FIELD_MANAGER;

/// The canary of one replica. Its server runs for as long as the process does.
pub(crate) struct Canary {
    /// The canary's Service. Its name is derived from the replica's address, so each replica has its own.
    pub(crate) service: Key,
    /// The loopback address of the canary's server, to which the SNI listener forwards connections for `service`.
    pub(crate) local_address: SocketAddr,
    replica_address: SocketAddr,
    ca_bundle: String,
    /// A random string in the canary's denials, which tells them from those of any other webhook.
    token: String,
}

impl Canary {
    /// Starts the canary's server, with a throwaway certificate. Nothing is created in the cluster yet.
    pub(crate) async fn start(namespace: &str, replica_address: SocketAddr) -> Result<Self, String> {
        let name = format!("hookway-canary-{}", hookway_certs::fingerprint(replica_address.to_string().as_bytes()));
        let service = Key::namespaced(namespace, &name);
        let (ca_bundle, tls_config) = hookway_certs::throwaway_server(&service.service_dns_name())?;
        let listener = TcpListener::bind("127.0.0.1:0")
            .await
            .map_err(|error| format!("cannot listen for the relay's canary: {error}"))?;
        let local_address = listener.local_addr().map_err(|error| error.to_string())?;
        let token = format!("{:016x}", fastrand::u64(..));
        supervisor::spawn_forever("the relay's canary", serve(listener, tls_config.into(), token.clone()));
        Ok(Self { service, local_address, replica_address, ca_bundle, token })
    }

    /// Creates the canary's objects, and has the API server call it. An error says why the call did not arrive.
    pub(crate) async fn probe(&self, client: &Client) -> Result<(), String> {
        let params = PatchParams::apply(FIELD_MANAGER).force();
        for CanaryObject { kind, name, manifest } in self.objects() {
            let objects = self.api(client, kind);
            api::call("patch", &kind.api_resource().plural, objects.patch(&name, &params, &Patch::Apply(manifest)))
                .await
                .map_err(|error| format!("its canary cannot be made: {error}"))?;
        }
        // The API server takes a moment to see new objects, so a failure counts only at the deadline.
        let deadline = Instant::now() + CANARY_TIMEOUT;
        loop {
            let rejection = self.trigger(client).await.err().map(|error| error.to_string());
            if rejection.as_ref().is_some_and(|message| message.contains(&self.token)) {
                return Ok(());
            }
            if Instant::now() >= deadline {
                return Err(self.explain_failure(rejection.as_deref()));
            }
            sleep(RETRY_INTERVAL).await;
        }
    }

    /// Tries to delete the canary's objects.
    ///
    /// Failures are ignored. What is left matches only the canary's own dry run, and the next probe replaces it.
    pub(crate) async fn delete_objects(&self, client: &Client) {
        let delete = async |CanaryObject { kind, name, .. }| {
            let _ = timeout(DELETE_TIMEOUT, self.api(client, kind).delete(&name, &DeleteParams::default())).await;
        };
        join_all(self.objects().map(delete)).await;
    }

    /// Makes the one request that the canary's webhook matches: a dry run that creates a labelled ConfigMap.
    async fn trigger(&self, client: &Client) -> Result<ConfigMap, ApiError> {
        let metadata = ObjectMeta {
            name: Some(self.service.name().into()),
            labels: Some([(CANARY_LABEL.into(), self.service.name().into())].into()),
            ..ObjectMeta::default()
        };
        let config_map = ConfigMap { metadata, ..ConfigMap::default() };
        let config_maps = Api::namespaced(client.clone(), self.service.namespace());
        let params = PostParams { dry_run: true, field_manager: None };
        api::call_expecting_refusal("create", "configmaps", config_maps.create(&params, &config_map)).await
    }

    /// Explains a failed probe. `rejection` is the API server's error, or `None` if it admitted the dry run.
    fn explain_failure(&self, rejection: Option<&str>) -> String {
        let Some(rejection) = rejection else { return "the API server does not call mutating webhooks".into() };
        // The API server reports every failed call as an internal error, so only its message tells the causes apart.
        if rejection.contains("no endpoints available") || rejection.contains(": endpoints \"") {
            return "the API server takes no notice of EndpointSlices, as before Kubernetes 1.34, which the relay needs"
                .into();
        }
        format!(
            "the API server cannot call its canary at {}. Admit that port in the firewall and in --relay-allow; if it \
             is, this API server dials ClusterIPs, and the relay cannot help it ({rejection})",
            self.replica_address
        )
    }

    /// The Service, the EndpointSlice and the webhook configuration that make the API server call this replica.
    fn objects(&self) -> [CanaryObject; 3] {
        let name = self.service.name();
        let namespace = self.service.namespace();
        let webhook = json!({
            "name": "canary.hookway.dev",
            "clientConfig": {
                "service": {"namespace": namespace, "name": name},
                "caBundle": ByteString(self.ca_bundle.clone().into()),
            },
            "rules": [
                {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["configmaps"]},
            ],
            "namespaceSelector": {"matchLabels": {NAMESPACE_NAME_LABEL: namespace}},
            "objectSelector": {"matchLabels": {CANARY_LABEL: name}},
            "sideEffects": "None",
            "timeoutSeconds": 3,
            "admissionReviewVersions": ["v1"],
        });
        [
            self.object(Kind::Service, name, json!({"spec": {"ports": [{"name": "https", "port": 443}]}})),
            self.object(Kind::EndpointSlice, name, slice_of_replicas("https", &[self.replica_address])),
            // Mutating webhooks are called in the order of their configurations' names. With the prefix, the canary
            // denies the request before a broken webhook can fail it.
            self.object(Kind::MutatingWebhookConfiguration, &format!("0-{name}"), json!({"webhooks": [webhook]})),
        ]
    }

    /// Completes `manifest` with its kind and its metadata.
    fn object(&self, kind: Kind, name: &str, mut manifest: Value) -> CanaryObject {
        let service = self.service.name();
        let labels = json!({CANARY_LABEL: service, SERVICE_NAME_LABEL: service, MANAGED_BY_LABEL: MANAGER});
        // The controller must leave the canary's Service alone, even when it relays all Services.
        let annotations = json!({RELAY_ANNOTATION: "false"});
        manifest["metadata"] = json!({"name": name, "labels": labels, "annotations": annotations});
        manifest["apiVersion"] = json!(kind.api_resource().api_version);
        manifest["kind"] = json!(kind.to_string());
        CanaryObject { kind, name: name.into(), manifest }
    }

    fn api(&self, client: &Client, kind: Kind) -> Api<DynamicObject> {
        match kind {
            Kind::MutatingWebhookConfiguration => Api::all_with(client.clone(), &kind.api_resource()),
            _ => Api::namespaced_with(client.clone(), self.service.namespace(), &kind.api_resource()),
        }
    }
}

struct CanaryObject {
    kind: Kind,
    name: String,
    manifest: Value,
}

/// Runs the canary's webhook server. It never returns.
async fn serve(listener: TcpListener, acceptor: TlsAcceptor, token: String) {
    let spawn_connection = move |stream, permit| {
        let acceptor = acceptor.clone();
        let token = token.clone();
        tokio::spawn(timeout(CANARY_TIMEOUT, async move {
            if let Ok(stream) = acceptor.accept(stream).await {
                // The connection drains from the start, so it is closed after its first request.
                http::serve(stream, CANARY_TIMEOUT, ready(()), |request| deny(request, token.clone())).await;
            }
            drop(permit);
        }));
    };
    LimitedListener::new("canary", listener, MAX_CONNECTIONS).serve(pending(), spawn_connection).await;
}

/// Answers any review with a denial that contains `token`.
async fn deny(request: Request, token: String) -> Response {
    let body = Limited::new(request.into_body(), MAX_REVIEW_BYTES).collect().await;
    let review: Value = body.ok().and_then(|body| serde_json::from_slice(&body.to_bytes()).ok()).unwrap_or_default();
    let message = format!("the canary {token} was reached");
    let response = json!({"uid": review["request"]["uid"], "allowed": false, "status": {"message": message}});
    http::json(&json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}))
}

/// The label on the canary's objects, and on the ConfigMap that its webhook selects.
const CANARY_LABEL: &str = "hookway.dev/canary";
/// The limit on one probe's retries, and on the life of a connection to the canary's server.
const CANARY_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_INTERVAL: Duration = Duration::from_millis(200);
const DELETE_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_CONNECTIONS: usize = 16;
const MAX_REVIEW_BYTES: usize = 64 << 10;

//! A webhook of our own, by which a relay proves that the API server can reach it. A managed one's flags cannot be
//! read.

use std::future::{pending, ready};
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::join_all;
use hookway_base::net::accept::LimitedListener;
use hookway_base::net::http::{self, Request, Response};
use hookway_cluster::admission::NAMESPACE_NAME;
use hookway_cluster::api::{self, ApiError};
use hookway_cluster::{Key, Kind, SERVICE_LABEL};
use http_body_util::BodyExt;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{DeleteParams, DynamicObject, ObjectMeta, Patch, PatchParams, PostParams};
use kube::{Api, Client};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::TlsAcceptor;

use crate::writer::{MANAGER, PROPAGATION_DELAY, slice_of_relays};

pub(crate) struct Canary {
    pub(crate) service: Key,
    pub(crate) address: SocketAddr,
    ca_bundle: String,
    /// In its denials, so that they can be told from anyone else's.
    token: String,
}

impl Canary {
    /// Listens on loopback, where the relay entrance sends connections for its Service.
    pub(crate) async fn start(namespace: &str, relay: SocketAddr) -> Result<Self, String> {
        let service = Key::namespaced(
            namespace,
            &format!("hookway-canary-{}", hookway_certs::fingerprint(relay.to_string().as_bytes())),
        );
        let (ca_bundle, config) = hookway_certs::throwaway_server(&format!("{}.{namespace}.svc", service.name()))?;
        let listener = TcpListener::bind("127.0.0.1:0")
            .await
            .map_err(|error| format!("cannot listen for the relay's canary: {error}"))?;
        let (address, token) =
            (listener.local_addr().map_err(|error| error.to_string())?, format!("{:016x}", fastrand::u64(..)));
        let canary = Self { service, address, ca_bundle, token: token.clone() };
        hookway_base::supervisor::spawn_forever(
            "the relay's canary",
            LimitedListener::new("canary", listener, MAX_CONNECTIONS).serve(pending(), move |stream, slot| {
                let (acceptor, token) = (TlsAcceptor::from(config.clone()), token.clone());
                tokio::spawn(timeout(CANARY_TIMEOUT, async move {
                    if let Ok(stream) = acceptor.accept(stream).await {
                        http::serve(stream, CANARY_TIMEOUT, ready(()), |request| deny(request, token.clone())).await;
                    }
                    drop(slot);
                }));
            }),
        );
        Ok(canary)
    }

    /// Has the API server call the canary at `relay`, just as it would call a relayed webhook. An error says why not.
    pub(crate) async fn prove(&self, client: &Client, relay: SocketAddr) -> Result<(), String> {
        for (kind, name, object) in self.objects(relay) {
            let (api, params) = (self.api(client, kind), PatchParams::apply(MANAGER).force());
            api::call("patch", &kind.api_resource().plural, api.patch(&name, &params, &Patch::Apply(object)))
                .await
                .map_err(|error| format!("its canary cannot be made: {error}"))?;
        }
        let deadline = Instant::now() + CANARY_TIMEOUT;
        loop {
            let refusal = self.trigger(client).await.err().map(|error| error.to_string());
            match refusal {
                Some(refusal) if refusal.contains(&self.token) => return Ok(()),
                _ if Instant::now() < deadline => sleep(PROPAGATION_DELAY / 5).await,
                Some(refusal) if refusal.contains("no endpoints available") || refusal.contains(": endpoints \"") => {
                    return Err("the API server takes no notice of EndpointSlices, as before Kubernetes 1.34, which \
                                the relay needs"
                        .into());
                }
                Some(refusal) => {
                    return Err(format!(
                        "the API server cannot call its canary at {relay}. Admit that port in the firewall and in \
                         --relay-allow; if it is, this API server dials ClusterIPs, and the relay cannot help it \
                         ({refusal})"
                    ));
                }
                None => return Err("the API server does not call mutating webhooks".into()),
            }
        }
    }

    /// What is left behind matches nothing but the canary's own dry run, and is replaced by the next attempt.
    pub(crate) async fn clean_up(&self, client: &Client, relay: SocketAddr) {
        let delete = async |(kind, name, _): (Kind, String, Value)| {
            drop(timeout(PROPAGATION_DELAY * 2, self.api(client, kind).delete(&name, &DeleteParams::default())).await)
        };
        join_all(self.objects(relay).map(delete)).await;
    }

    async fn trigger(&self, client: &Client) -> Result<ConfigMap, ApiError> {
        let metadata = ObjectMeta {
            name: Some(self.service.name().into()),
            labels: Some([(LABEL.into(), self.service.name().into())].into()),
            ..ObjectMeta::default()
        };
        let (maps, params) = (
            Api::namespaced(client.clone(), self.service.namespace()),
            PostParams { dry_run: true, field_manager: None },
        );
        api::call("create", "configmaps", maps.create(&params, &ConfigMap { metadata, ..ConfigMap::default() })).await
    }

    fn objects(&self, relay: SocketAddr) -> [(Kind, String, Value); 3] {
        let (name, namespace) = (self.service.name(), self.service.namespace());
        let webhook = json!({
            "name": "canary.hookway.dev",
            "clientConfig": {
                "service": {"namespace": namespace, "name": name},
                "caBundle": ByteString(self.ca_bundle.clone().into()),
            },
            "rules": [
                {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["configmaps"]},
            ],
            "namespaceSelector": {"matchLabels": {NAMESPACE_NAME: namespace}},
            "objectSelector": {"matchLabels": {LABEL: name}},
            "sideEffects": "None",
            "timeoutSeconds": 3,
            "admissionReviewVersions": ["v1"],
        });
        // Mutating webhooks are called in the order of their names, so its denial comes before any broken one's turn.
        let objects = [
            (Kind::Service, name.to_owned(), json!({"spec": {"ports": [{"name": "https", "port": 443}]}})),
            (Kind::EndpointSlice, name.to_owned(), slice_of_relays("https", &[relay])),
            (Kind::MutatingWebhookConfiguration, format!("0-{name}"), json!({"webhooks": [webhook]})),
        ];
        objects.map(|(kind, own_name, mut object)| {
            let labels = json!({LABEL: name, SERVICE_LABEL: name, "app.kubernetes.io/managed-by": "hookway"});
            let annotations = json!({hookway_cluster::relayed::ANNOTATION: "false"});
            object["metadata"] = json!({"name": own_name, "labels": labels, "annotations": annotations});
            (object["apiVersion"], object["kind"]) = (json!(kind.api_resource().api_version), json!(kind.to_string()));
            (kind, own_name, object)
        })
    }

    fn api(&self, client: &Client, kind: Kind) -> Api<DynamicObject> {
        match kind {
            Kind::MutatingWebhookConfiguration => Api::all_with(client.clone(), &kind.api_resource()),
            _ => Api::namespaced_with(client.clone(), self.service.namespace(), &kind.api_resource()),
        }
    }
}

async fn deny(request: Request, token: String) -> Response {
    let body = http_body_util::Limited::new(request.into_body(), MAX_REVIEW_BYTES).collect().await;
    let review: Value = body.ok().and_then(|body| serde_json::from_slice(&body.to_bytes()).ok()).unwrap_or_default();
    let message = format!("the canary {token} was reached");
    let response = json!({"uid": review["request"]["uid"], "allowed": false, "status": {"message": message}});
    http::json(&json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}))
}

const LABEL: &str = "hookway.dev/canary";
const CANARY_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_CONNECTIONS: usize = 16;
const MAX_REVIEW_BYTES: usize = 64 << 10;

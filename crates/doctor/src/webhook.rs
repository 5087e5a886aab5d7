//! The three kinds of thing that an API server calls, as one type.

use hookway_cluster::Key;
use hookway_cluster::admission::Admission;
use hookway_cluster::registration::OWNER_ANNOTATION;
use k8s_openapi::api::admissionregistration::v1::WebhookClientConfig;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;
use serde_json::Value;

pub(crate) struct Webhook {
    /// The kind and the name of the object that refers to it.
    pub(crate) kind: &'static str,
    pub(crate) object: String,
    pub(crate) target: Target,
    /// The request's path.
    pub(crate) path: String,
    /// `None` if the certificate is not checked.
    pub(crate) ca_bundle: Option<Vec<u8>>,
    /// Something is known to renew its certificate, so a short life is no cause for alarm.
    pub(crate) is_renewed: bool,
    pub(crate) purpose: WebhookType,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Target {
    Service { key: Key, port: u16 },
    Url { host: String, port: u16 },
}

pub(crate) enum WebhookType {
    Admission(Box<Admission>),
    Conversion(CrdSpec),
    /// With what the API servers last said of it, if they find it unavailable.
    Aggregation {
        complaint: Option<String>,
    },
}

impl Webhook {
    pub(crate) fn subject(&self) -> String {
        format!("{}/{}", self.kind, self.object)
    }

    pub(crate) fn admission(&self) -> Option<&Admission> {
        if let WebhookType::Admission(admission) = &self.purpose { Some(admission) } else { None }
    }

    pub(crate) fn service(&self) -> Option<&Key> {
        if let Target::Service { key, .. } = &self.target { Some(key) } else { None }
    }

    /// What its certificate must be for.
    pub(crate) fn server_name(&self) -> String {
        match &self.target {
            Target::Service { key, .. } => format!("{}.{}.svc", key.name(), key.namespace()),
            Target::Url { host, .. } => host.clone(),
        }
    }

    pub(crate) fn port(&self) -> u16 {
        let (Target::Service { port, .. } | Target::Url { port, .. }) = self.target;
        port
    }

    /// As the API server's errors name it.
    pub(crate) fn title(&self) -> String {
        match &self.purpose {
            WebhookType::Admission(admission) => format!("webhook \"{}\"", admission.name),
            WebhookType::Conversion(_) => "conversion webhook".into(),
            WebhookType::Aggregation { .. } => "aggregated API".into(),
        }
    }

    /// Where its `service` and `caBundle` are in its object, as a JSON pointer.
    pub(crate) fn pointer(&self) -> String {
        match &self.purpose {
            WebhookType::Admission(admission) => format!("/webhooks/{}/clientConfig", admission.index),
            WebhookType::Conversion(_) => "/spec/conversion/webhook/clientConfig".into(),
            WebhookType::Aggregation { .. } => "/spec".into(),
        }
    }

    fn new(
        kind: &'static str,
        metadata: &ObjectMeta,
        config: WebhookClientConfig,
        purpose: WebhookType,
    ) -> Option<Self> {
        let (target, path) = match (config.service, config.url) {
            (Some(service), _) => {
                let (key, port) = (Key::namespaced(&service.namespace, &service.name), service.port.unwrap_or(443));
                (Target::Service { key, port: port.try_into().ok()? }, service.path.unwrap_or_default())
            }
            (None, url) => {
                let url: hyper::Uri = url?.parse().ok()?;
                let host = url.host()?.trim_matches(['[', ']']).to_lowercase();
                (Target::Url { host, port: url.port_u16().unwrap_or(443) }, url.path().into())
            }
        };
        let mut annotations = metadata.annotations.iter().flatten().map(|(key, _)| key);
        Some(Self {
            kind,
            object: metadata.name.clone()?,
            target,
            path: if path.is_empty() { "/".into() } else { path },
            ca_bundle: Some(config.ca_bundle.unwrap_or_default().0),
            is_renewed: annotations.any(|key| RENEWERS.iter().any(|prefix| key.starts_with(prefix))),
            purpose,
        })
    }
}

#[derive(Deserialize)]
pub(crate) struct Configuration {
    metadata: ObjectMeta,
    webhooks: Option<Vec<Admission>>,
}

impl Configuration {
    pub(crate) fn webhooks(self, kind: &'static str) -> impl Iterator<Item = Webhook> {
        self.webhooks.into_iter().flatten().enumerate().filter_map(move |(index, mut admission)| {
            admission.index = index;
            let config = admission.client_config.clone();
            Webhook::new(kind, &self.metadata, config, WebhookType::Admission(Box::new(admission)))
        })
    }
}

/// A CustomResourceDefinition without its schemas, which can be large.
#[derive(Deserialize)]
pub(crate) struct Crd {
    metadata: ObjectMeta,
    pub(crate) spec: CrdSpec,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct CrdSpec {
    pub(crate) group: String,
    pub(crate) scope: String,
    pub(crate) names: CrdNames,
    pub(crate) versions: Vec<CrdVersion>,
    pub(crate) conversion: Value,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct CrdNames {
    pub(crate) kind: String,
    pub(crate) plural: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct CrdVersion {
    pub(crate) name: String,
    pub(crate) served: bool,
    pub(crate) storage: bool,
}

impl Crd {
    pub(crate) fn webhook(&self) -> Option<Webhook> {
        let config = WebhookClientConfig::deserialize(&self.spec.conversion["webhook"]["clientConfig"]).ok()?;
        Webhook::new("CustomResourceDefinition", &self.metadata, config, WebhookType::Conversion(self.spec.clone()))
    }
}

#[derive(Deserialize)]
pub(crate) struct ApiService {
    metadata: ObjectMeta,
    spec: Value,
    #[serde(default)]
    status: Value,
}

impl ApiService {
    /// `None` for an API that the API server serves by itself.
    pub(crate) fn webhook(&self) -> Option<Webhook> {
        let conditions = self.status["conditions"].as_array().into_iter().flatten();
        let mut failing = conditions.filter(|one| one["type"] == "Available" && one["status"] == "False");
        let complaint = failing.next().map(|one| one["message"].as_str().unwrap_or_default().into());
        let config = WebhookClientConfig::deserialize(&self.spec).ok()?;
        let mut webhook = Webhook::new("APIService", &self.metadata, config, WebhookType::Aggregation { complaint })?;
        webhook.ca_bundle.take_if(|_| self.spec["insecureSkipTLSVerify"] == true);
        Some(webhook)
    }
}

/// Annotations by which cert-manager, and Hookway itself, mark what they keep certificates for.
const RENEWERS: [&str; 2] = ["cert-manager.io/inject-", OWNER_ANNOTATION];

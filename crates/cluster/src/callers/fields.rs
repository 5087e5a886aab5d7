//! The JSON shapes of webhook configurations, CRDs and APIServices, and their conversion to call sites.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::call_site::{CallDestination, CallKind, CallSite, CustomResource, CustomResourceVersion};
use super::metadata::ObjectMetadata;
use super::verification::{VerifiedCall, intern_bundle};
use crate::admission::Admission;
use crate::lenient::lenient;
use crate::model::{Call, Key};
use crate::names::ClusterDomain;

lenient! {
    /// The fields of all four kinds together. Those that an object's kind does not have take their defaults.
    pub(super) struct CallerFields {
        pub(super) metadata: ObjectMetadata,
        pub(super) webhooks: Vec<Admission>,
        pub(super) spec: CallerSpec,
        pub(super) status: CallerStatus,
    }

    /// The `spec` of a CRD (the first five fields) or of an APIService (the rest).
    pub(super) struct CallerSpec {
        group: String,
        scope: String,
        names: Option<ResourceNames>,
        versions: Vec<CustomResourceVersion>,
        conversion: Conversion,
        service: Option<ServiceReference>,
        ca_bundle: String,
        #[serde(rename = "insecureSkipTLSVerify")]
        insecure_skip_tls_verify: bool,
    }

    /// The part of a webhook's `clientConfig`, or of an APIService's `spec`, that says where the call goes and how
    /// the server is verified. The last two fields take any value, so that a mistake in them cannot lose the call.
    pub(crate) struct DestinationFields {
        service: Option<ServiceReference>,
        url: Option<String>,
        ca_bundle: Value,
        #[serde(rename = "insecureSkipTLSVerify")]
        insecure_skip_tls_verify: Value,
    }

    struct ConversionWebhook {
        client_config: ClientConfig,
        conversion_review_versions: Option<Vec<String>>,
    }

    /// The `status` of an APIService.
    pub(super) struct CallerStatus {
        conditions: Vec<StatusCondition>,
    }

    struct StatusCondition {
        r#type: String,
        status: String,
        message: String,
    }

    struct ResourceNames {
        kind: String,
        plural: String,
    }

    struct Conversion {
        webhook: Option<ConversionWebhook>,
    }

    struct ClientConfig {
        service: Option<ServiceReference>,
        url: Option<String>,
        /// The bundle stays in base64 here, so that a placeholder in a manifest does not make the object unreadable.
        ca_bundle: String,
    }

    struct ServiceReference {
        namespace: String,
        name: String,
        port: Option<u16>,
        path: String,
    }
}

/// The call site of the webhook at `index` in a configuration. It is `None` if the webhook has no valid destination.
pub(super) fn admission_site(index: usize, mut admission: Admission) -> Option<CallSite> {
    admission.index = index;
    let config = &admission.client_config;
    let service = match &config.service {
        Some(service) => Some(ServiceReference {
            namespace: service.namespace.clone(),
            name: service.name.clone(),
            port: service.port.map(u16::try_from).transpose().ok()?,
            path: service.path.clone().unwrap_or_default(),
        }),
        None => None,
    };
    let (destination, path) = locate(service.as_ref(), config.url.as_deref())?;
    let ca_bundle = Some(config.ca_bundle.clone().unwrap_or_default().0);
    Some(CallSite { kind: CallKind::Admission(Box::new(admission)), destination, path, ca_bundle })
}

impl CallerSpec {
    /// The resource that this defines, if it is the `spec` of a CRD.
    pub(super) fn custom_resource(&self) -> Option<CustomResource> {
        let names = self.names.as_ref()?;
        Some(CustomResource {
            group: self.group.clone(),
            scope: self.scope.clone(),
            kind: names.kind.clone(),
            plural: names.plural.clone(),
            versions: self.versions.clone(),
        })
    }

    /// The call site of a CRD that has a conversion webhook.
    pub(super) fn conversion_site(&self) -> Option<CallSite> {
        let webhook = self.conversion.webhook.as_ref()?;
        let config = &webhook.client_config;
        let (destination, path) = locate(config.service.as_ref(), config.url.as_deref())?;
        let kind = CallKind::Conversion {
            resource: self.custom_resource().unwrap_or_default(),
            review_versions: webhook.conversion_review_versions.clone(),
        };
        Some(CallSite { kind, destination, path, ca_bundle: Some(decode_bundle(&config.ca_bundle)) })
    }

    /// The call site of an APIService. It is `None` for an API that the API server serves by itself.
    pub(super) fn aggregation_site(&self, status: &CallerStatus) -> Option<CallSite> {
        let (destination, path) = locate(self.service.as_ref(), None)?;
        let unavailable =
            status.conditions.iter().find(|condition| condition.r#type == "Available" && condition.status == "False");
        let unavailable_message = unavailable.map(|condition| condition.message.clone());
        let ca_bundle = if self.insecure_skip_tls_verify { None } else { Some(decode_bundle(&self.ca_bundle)) };
        Some(CallSite { kind: CallKind::Aggregation { unavailable_message }, destination, path, ca_bundle })
    }
}

impl DestinationFields {
    /// The call that these fields configure. It is `None` unless that goes to a Service in the cluster's `domain`.
    pub(crate) fn call(&self, domain: &ClusterDomain, is_aggregated: bool) -> Option<VerifiedCall> {
        let (destination, _) = locate(self.service.as_ref(), self.url.as_deref())?;
        let Call { service, port } = destination.service_call(domain)?;
        let url_host = destination.service().is_none().then(|| destination.server_name().into());
        let ca_bundle = (self.insecure_skip_tls_verify != true)
            .then(|| intern_bundle(&decode_bundle(self.ca_bundle.as_str().unwrap_or_default())));
        Some(VerifiedCall { service, port, url_host, ca_bundle, is_aggregated })
    }
}

/// The destination and the request path that a Service reference gives or, if there is none, that a URL gives.
fn locate(service: Option<&ServiceReference>, url: Option<&str>) -> Option<(CallDestination, String)> {
    let path_or_root = |path: &str| String::from(if path.is_empty() { "/" } else { path });
    if let Some(service) = service {
        let key = Key::namespaced(&service.namespace, &service.name);
        let port = service.port.unwrap_or(HTTPS_PORT);
        return Some((CallDestination::Service { key, port }, path_or_root(&service.path)));
    }
    let url: hyper::Uri = url?.parse().ok()?;
    let host = url.host()?.trim_matches(['[', ']']).to_ascii_lowercase();
    let port = url.port_u16().unwrap_or(HTTPS_PORT);
    Some((CallDestination::Url { host, port }, path_or_root(url.path())))
}

fn decode_bundle(base64: &str) -> Vec<u8> {
    BASE64_STANDARD.decode(base64).unwrap_or_default()
}

const HTTPS_PORT: u16 = 443;

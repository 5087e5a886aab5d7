//! One thing that the API server calls, together with the object that configures it.

use std::path::PathBuf;
use std::time::Duration;

use hookway_cluster::admission::Admission;
use hookway_cluster::callers::{CallKind, CallSite, CallerObject};
use hookway_cluster::suspension::Suspension;
use hookway_cluster::well_known::{INJECTOR_REGISTRATION, KUBERNETES_SERVICE};
use hookway_cluster::{Key, Kind};

/// An admission webhook, a conversion webhook or an aggregated API. The doctor calls all three "webhooks".
pub(crate) struct Webhook {
    /// The kind of the object that configures the webhook.
    pub(crate) object_kind: Kind,
    pub(crate) object_name: String,
    /// Whether that object's annotations show that cert-manager or Hookway renews the webhook's certificate.
    pub(crate) is_auto_renewed: bool,
    /// What `hookway suspend` has done to the webhook, if anything.
    pub(crate) suspension: Option<Suspension>,
    /// Where and how the API server calls the webhook.
    pub(crate) call: CallSite,
    /// The file from which the API server loads the object, if the object is not in the API.
    pub(crate) manifest_file: Option<PathBuf>,
}

impl Webhook {
    /// Lists the webhooks that `object` configures.
    pub(crate) fn all_in(object_kind: Kind, object: CallerObject) -> impl Iterator<Item = Self> {
        let suspensions = object.suspensions(object_kind);
        let object_name = object.metadata.name;
        let is_auto_renewed = object.metadata.annotations.is_some_and(|known| known.has_certificate_renewer);
        object.call_sites.into_iter().map(move |call| {
            let name = call.admission().map(|admission| &admission.name);
            let suspension = suspensions.iter().find(|suspension| Some(&suspension.webhook) == name).cloned();
            let object_name = object_name.clone();
            let mut webhook = Self { object_kind, object_name, is_auto_renewed, suspension, call, manifest_file: None };
            if webhook.uses_loopback_credentials() {
                webhook.call.ca_bundle = None;
            }
            webhook
        })
    }

    /// The object that configures the webhook, as `Kind/name`.
    pub(crate) fn subject(&self) -> String {
        format!("{}/{}", self.object_kind, self.object_name)
    }

    /// The words by which the API server's errors refer to the webhook, such as `webhook "policy.example.com"`.
    pub(crate) fn title(&self) -> String {
        match &self.call.kind {
            CallKind::Admission(admission) => format!("webhook \"{}\"", admission.name),
            CallKind::Conversion { .. } => "conversion webhook".into(),
            CallKind::Aggregation { .. } => "aggregated API".into(),
        }
    }

    /// The webhook's rules and policies, if it is an admission webhook.
    pub(crate) fn admission(&self) -> Option<&Admission> {
        self.call.admission()
    }

    pub(crate) fn is_mutating(&self) -> bool {
        self.object_kind == Kind::MutatingWebhookConfiguration
    }

    /// Whether the object asks cert-manager's cainjector to fill in its `caBundle`.
    pub(crate) fn has_injected_ca(&self) -> bool {
        self.is_auto_renewed && self.object_name != INJECTOR_REGISTRATION
    }

    pub(crate) fn is_aggregated_api(&self) -> bool {
        matches!(self.call.kind, CallKind::Aggregation { .. })
    }

    /// Whether the webhook is behind port 443 of `default/kubernetes`, for which the API server dials itself.
    pub(crate) fn is_on_loopback(&self) -> bool {
        self.service().is_some_and(|key| key.as_str() == KUBERNETES_SERVICE) && self.port() == 443
    }

    /// Whether the API server calls the webhook with its own client for loopback, which needs no `caBundle`.
    fn uses_loopback_credentials(&self) -> bool {
        !self.is_aggregated_api() && self.server_name() == "kubernetes.default.svc" && self.port() == 443
    }

    /// The Service that is called. It is `None` for a webhook that is configured by URL.
    pub(crate) fn service(&self) -> Option<&Key> {
        self.call.destination.service()
    }

    /// The name that the API server sends as SNI, and expects among the certificate's SANs.
    pub(crate) fn server_name(&self) -> String {
        self.call.destination.server_name()
    }

    /// The port of the Service or of the URL.
    pub(crate) fn port(&self) -> u16 {
        self.call.destination.port()
    }

    /// How long the API server waits for a reply.
    pub(crate) fn timeout(&self) -> Duration {
        match &self.call.kind {
            CallKind::Admission(admission) => admission.timeout(),
            CallKind::Conversion { .. } => Duration::from_secs(30),
            // This is the limit on any request to the API server.
            CallKind::Aggregation { .. } => Duration::from_mins(1),
        }
    }

    /// The path of an aggregated API's discovery document. An APIService is named `version.group`.
    pub(crate) fn discovery_path(&self) -> String {
        let (version, group) = self.object_name.split_once('.').unwrap_or_default();
        format!("/apis/{group}/{version}")
    }

    /// The review versions that the webhook lists, in its order of preference. It is `None` if it has no such list.
    pub(crate) fn listed_review_versions(&self) -> Option<&[String]> {
        match &self.call.kind {
            CallKind::Admission(admission) => admission.admission_review_versions.as_deref(),
            CallKind::Conversion { review_versions, .. } => review_versions.as_deref(),
            CallKind::Aggregation { .. } => None,
        }
    }

    /// The version in which the API server sends reviews: the first listed one that it knows, if it knows any.
    pub(crate) fn review_version(&self) -> Option<&str> {
        let Some(listed) = self.listed_review_versions() else { return Some("v1") };
        listed.iter().map(String::as_str).find(|version| ["v1", "v1beta1"].contains(version))
    }
}

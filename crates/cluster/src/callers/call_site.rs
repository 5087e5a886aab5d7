//! One call that the API server makes, whichever kind of object configures it.

use serde::Deserialize;

use crate::admission::Admission;
use crate::model::{Call, Key};
use crate::names::{ClusterDomain, normalize_host};

/// One place in a [`CallerObject`](super::CallerObject) that tells the API server to call something.
#[derive(Clone)]
pub struct CallSite {
    pub kind: CallKind,
    pub destination: CallDestination,
    /// The path of the request, which is `/` if the object gives none.
    pub path: String,
    /// The PEM roots by which the API server verifies the server. They are empty if the object has no valid
    /// `caBundle`, and `None` for an APIService with `insecureSkipTLSVerify`.
    pub ca_bundle: Option<Vec<u8>>,
}

/// What the API server makes a call for.
#[derive(Clone)]
pub enum CallKind {
    /// A mutating or validating admission webhook.
    Admission(Box<Admission>),
    /// The conversion webhook of a CRD.
    Conversion {
        resource: CustomResource,
        /// The versions of ConversionReview that the webhook accepts.
        review_versions: Option<Vec<String>>,
    },
    /// The extension API server behind an APIService.
    Aggregation {
        /// The message of the APIService's `Available` condition, if that condition is false.
        unavailable_message: Option<String>,
    },
}

/// Where the API server sends a call.
#[derive(Clone, Debug, PartialEq)]
pub enum CallDestination {
    /// A port of a Service, given by a Service reference.
    Service { key: Key, port: u16 },
    /// The host and port of a URL. The host is in lower case, and an IPv6 address has no brackets.
    Url { host: String, port: u16 },
}

/// The resource that a CRD defines, without the schemas, which can be large.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CustomResource {
    pub group: String,
    /// `Namespaced` or `Cluster`.
    pub scope: String,
    pub kind: String,
    pub plural: String,
    pub versions: Vec<CustomResourceVersion>,
}

/// One API version of a [`CustomResource`].
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct CustomResourceVersion {
    pub name: String,
    /// Whether clients can use this version.
    pub served: bool,
    /// Whether etcd holds objects in this version. Reading any other version takes a conversion.
    pub storage: bool,
}

impl CallSite {
    /// The webhook's settings, if this is an admission webhook.
    pub fn admission(&self) -> Option<&Admission> {
        match &self.kind {
            CallKind::Admission(admission) => Some(admission),
            CallKind::Conversion { .. } | CallKind::Aggregation { .. } => None,
        }
    }

    /// The JSON pointer to the mapping that holds this call's `service` and `caBundle`, for use in a JSON patch.
    pub fn pointer(&self) -> String {
        match &self.kind {
            CallKind::Admission(admission) => format!("/webhooks/{}/clientConfig", admission.index),
            CallKind::Conversion { .. } => "/spec/conversion/webhook/clientConfig".into(),
            CallKind::Aggregation { .. } => "/spec".into(),
        }
    }
}

impl CallDestination {
    /// The Service, if it is given by a Service reference. A URL gives `None`, even if its host names a Service.
    pub fn service(&self) -> Option<&Key> {
        match self {
            Self::Service { key, .. } => Some(key),
            Self::Url { .. } => None,
        }
    }

    /// The port of the Service or of the URL, which is 443 if the object gives none.
    pub fn port(&self) -> u16 {
        match self {
            Self::Service { port, .. } | Self::Url { port, .. } => *port,
        }
    }

    /// The name that the API server expects the server's certificate to have as a SAN.
    pub fn server_name(&self) -> String {
        match self {
            Self::Service { key, .. } => key.service_dns_name(),
            Self::Url { host, .. } => host.clone(),
        }
    }

    /// The Service port that the call reaches, either by a Service reference or by a URL with the Service's DNS name.
    ///
    /// A host such as `name.namespace.svc.other.example` is outside the cluster's `domain`, and so gives `None`.
    pub fn service_call(&self, domain: &ClusterDomain) -> Option<Call> {
        let service = match self {
            Self::Service { key, .. } => key.clone(),
            Self::Url { host, .. } => domain.service_named(&normalize_host(host))?,
        };
        Some(Call { service, port: self.port() })
    }
}

//! Checking the API server's flags and environment variables.

use std::net::IpAddr;

use hookway_cluster::Kind;
use hookway_cluster::well_known::KUBERNETES_SERVICE;
use ipnet::IpAdd;

use crate::dial_plan::ServiceDialling;
use crate::finding::{Code, Finding, Severity};
use crate::fixes;
use crate::observations::Observations;
use crate::problem::Problem;
use crate::webhook::Webhook;

/// The flags by which the API server tells an aggregated API who is calling, each with its usual value.
pub(crate) const REQUIRED_FRONT_PROXY_FLAGS: [(&str, &str); 4] = [
    ("requestheader-client-ca-file", "/var/lib/kubernetes/front-proxy-ca.crt"),
    ("proxy-client-cert-file", "/var/lib/kubernetes/front-proxy-client.crt"),
    ("proxy-client-key-file", "/var/lib/kubernetes/front-proxy-client.key"),
    ("requestheader-username-headers", "X-Remote-User"),
];
/// The front-proxy flags that the advice suggests too, but whose absence is no problem.
pub(crate) const OPTIONAL_FRONT_PROXY_FLAGS: [(&str, &str); 3] = [
    ("requestheader-group-headers", "X-Remote-Group"),
    ("requestheader-extra-headers-prefix", "X-Remote-Extra-"),
    ("requestheader-allowed-names", "front-proxy-client"),
];

/// Reports an admission webhook that is never called, because the admission plugin for its kind is off.
pub(super) fn check_admission_plugin(webhook: &Webhook, observations: &Observations<'_>) -> Option<Problem> {
    let server = observations.api_server?;
    let plugin = match webhook.object_kind {
        Kind::MutatingWebhookConfiguration => "MutatingAdmissionWebhook",
        Kind::ValidatingWebhookConfiguration => "ValidatingAdmissionWebhook",
        _ => return None,
    };
    let lists_plugin = |flag| server.list_flag(flag).any(|name| name == plugin);
    let cause = if lists_plugin("disable-admission-plugins") {
        "--disable-admission-plugins has"
    } else if server.flag("admission-control").is_some() && !lists_plugin("admission-control") {
        "--admission-control lacks"
    } else {
        return None;
    };
    Some(Problem::new(Code::AdmissionPluginOff, format!("{cause} {plugin}, so it is never called")))
}

/// Reports an aggregated API whose API server lacks a required front-proxy flag.
pub(super) fn check_front_proxy(webhook: &Webhook, observations: &Observations<'_>) -> Option<Problem> {
    if !webhook.is_aggregated_api() {
        return None;
    }
    let required = REQUIRED_FRONT_PROXY_FLAGS.iter().map(|(name, _)| *name);
    let missing: Vec<_> = match observations.api_server {
        Some(server) => required.filter(|name| server.flag(name).is_none()).collect(),
        None => {
            // The API server publishes its `requestheader` flags in a ConfigMap, but not its `proxy-client` flags.
            let published = observations.inventory.authentication_config.as_ref()?;
            required.filter(|name| name.starts_with("requestheader") && !published.contains_key(*name)).collect()
        }
    };
    if missing.is_empty() {
        return None;
    }
    let evidence = format!("the API server lacks --{}, so it cannot say who is calling", missing.join(", --"));
    Some(Problem::new(Code::AggregationFlags, evidence))
}

/// Warns that calls to Services would go to `HTTPS_PROXY`, in a cluster that has no webhook yet to show it.
pub(super) fn check_proxy_env(observations: &Observations<'_>) -> Option<Finding> {
    let env = observations.dial_settings.proxy_env.as_ref()?;
    let calls_a_service = observations.inventory.webhooks.iter().any(|webhook| webhook.service().is_some());
    if calls_a_service {
        return None;
    }
    let (host, lacking) = if observations.dial_settings.resolves_services_before_proxy {
        // A ClusterIP is the only address that is known before there is a webhook.
        if observations.dial_settings.service_dialling != ServiceDialling::ClusterIp {
            return None;
        }
        let service = observations.inventory.snapshot.service(KUBERNETES_SERVICE)?;
        let first = *service.cluster_ips().first()?;
        // The first ClusterIP is often exempted by itself, so the one after it stands for the rest.
        let second = match first {
            IpAddr::V4(ip) => IpAddr::V4(ip.saturating_add(1)),
            IpAddr::V6(ip) => IpAddr::V6(ip.saturating_add(1)),
        };
        (second.to_string(), "the Service CIDR")
    } else {
        ("name.namespace.svc".into(), ".svc")
    };
    if !env.applies_to(&host, 443) {
        return None;
    }
    Some(Finding {
        code: Code::ProxyEnv,
        severity: Severity::Warning,
        subject: "kube-apiserver".into(),
        evidence: format!("HTTPS_PROXY is {}, and NO_PROXY ({:?}) lacks {lacking}", env.proxy, env.no_proxy),
        breaks: "Calls to the first webhook that is installed will go to the proxy".into(),
        fix: fixes::extend_no_proxy(observations, &[]),
    })
}

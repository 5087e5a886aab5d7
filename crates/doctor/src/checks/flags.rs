//! Settings that the API server lacks.

use crate::advice;
use crate::diagnose::{Observations, Problem};
use crate::finding::{Code, Finding, Severity};
use crate::webhook::{Webhook, WebhookType};

/// The flags that let an aggregated API know who is calling, with their usual values. The last three are optional.
pub(crate) const FRONT_PROXY: [(&str, &str); 7] = [
    ("requestheader-client-ca-file", "/var/lib/kubernetes/front-proxy-ca.crt"),
    ("proxy-client-cert-file", "/var/lib/kubernetes/front-proxy-client.crt"),
    ("proxy-client-key-file", "/var/lib/kubernetes/front-proxy-client.key"),
    ("requestheader-username-headers", "X-Remote-User"),
    ("requestheader-group-headers", "X-Remote-Group"),
    ("requestheader-extra-headers-prefix", "X-Remote-Extra-"),
    ("requestheader-allowed-names", "front-proxy-client"),
];

pub(crate) fn plugin_off(webhook: &Webhook, observations: &Observations<'_>) -> Option<Problem> {
    let (server, plugin) =
        (observations.server?, webhook.kind.strip_suffix("WebhookConfiguration")?.to_owned() + "AdmissionWebhook");
    let names = |flag| server.list(flag).any(|name| name == plugin);
    let cause = if names("disable-admission-plugins") {
        "--disable-admission-plugins has"
    } else {
        server.flag("admission-control").filter(|_| !names("admission-control")).map(|_| "--admission-control lacks")?
    };
    Some(Problem::new(Code::AdmissionPluginOff, format!("{cause} {plugin}, so it is never called")))
}

pub(crate) fn front_proxy(webhook: &Webhook, observations: &Observations<'_>) -> Option<Problem> {
    let WebhookType::Aggregation { .. } = webhook.purpose else { return None };
    let required = FRONT_PROXY[..4].iter().map(|(flag, _)| *flag);
    let missing: Vec<_> = match observations.server {
        Some(server) => required.filter(|flag| server.flag(flag).is_none()).collect(),
        None => {
            let published = observations.inventory.authentication.as_ref()?.data.as_ref()?;
            required.filter(|flag| flag.starts_with("requestheader") && !published.contains_key(*flag)).collect()
        }
    };
    let evidence = format!("the API server lacks --{}, so it cannot say who is calling", missing.join(", --"));
    (!missing.is_empty()).then(|| Problem::new(Code::AggregationFlags, evidence))
}

/// For a cluster with no webhook yet that would show it.
pub(crate) fn proxy_env(observations: &Observations<'_>) -> Option<Finding> {
    let proxy = observations.routing.proxy.as_ref().filter(|proxy| proxy.takes("name.namespace.svc", 443))?;
    observations.inventory.webhooks.iter().all(|webhook| webhook.service().is_none()).then(|| Finding {
        code: Code::ProxyEnv,
        severity: Severity::Warning,
        subject: "kube-apiserver".into(),
        evidence: format!("HTTPS_PROXY is {}, and NO_PROXY ({:?}) lacks .svc", proxy.address(), proxy.no_proxy),
        breaks: "Calls to the first webhook that is installed will go to the proxy".into(),
        fix: advice::no_proxy_fix(observations, &[]),
    })
}

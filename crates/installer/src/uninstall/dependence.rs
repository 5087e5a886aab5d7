//! What the cluster still uses a machine's Hookway for, and would therefore lose by an uninstall.

use hookway_cluster::api::{self, ApiError};
use hookway_cluster::status::Status;
use k8s_openapi::api::admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration};
use kube::api::ListParams;
use kube::{Client, ResourceExt};

use super::Uninstall;
use crate::machine::Machine;
use crate::objects;
use crate::readiness::{self, UnitState};
use crate::settings::SettingsParser;
use crate::systemd::{AGENT_UNIT, HOST_UNIT};

impl Uninstall {
    /// Says what would stop working without this machine's Hookway, in one sentence each. It changes nothing.
    pub async fn what_would_break(&self, machine: &Machine, parser: &dyn SettingsParser) -> Vec<String> {
        let mut losses = Vec::new();
        let services = &machine.journal.services;
        if services.contains(HOST_UNIT.name) && self.api_server.as_ref().is_some_and(|server| server.uses_our_socket) {
            losses.push(
                "The API server uses Hookway's egress socket, so all its calls to webhooks, aggregated APIs and \
                 kubelets fail until you remove its --egress-selector-config-file and restart it."
                    .into(),
            );
        }
        for unit in [HOST_UNIT, AGENT_UNIT] {
            if machine.has_alternate_root() || !services.contains(unit.name) {
                continue;
            }
            match readiness::state(&unit, parser).await {
                UnitState::Answered(status) => {
                    losses.extend(losses_in(&status));
                    losses.extend(self.loss_of_names(&status).await);
                }
                UnitState::NotRunning => {}
                UnitState::AdminServerOff | UnitState::NoAnswer(..) | UnitState::Unknown(_) => losses.push(format!(
                    "Any call that goes through {} fails. Its status cannot be read, so which ones do is unknown.",
                    unit.name
                )),
            }
        }
        losses
    }

    /// The loss of the webhooks whose `url` the API server resolves through this host's DNS server.
    async fn loss_of_names(&self, status: &Status) -> Option<String> {
        // A resolver can be pointed at no other port.
        status.dns_address().filter(|address| address.port() == 53)?;
        let admin = self.admin.as_ref()?.as_ref().ok()?;
        let names = configurations_with_service_urls(&admin.client).await.ok().filter(|names| !names.is_empty())?;
        Some(format!(
            "The webhooks of {} have a url of *.svc, which this host no longer resolves unless another nameserver \
             does.",
            names.join(", ")
        ))
    }
}

/// The losses that a running unit's own status shows.
fn losses_in(status: &Status) -> Vec<String> {
    let mut losses = Vec::new();
    let may_capture = status.captures != Some(false);
    if let Some(proxy) = status.proxy.as_ref().filter(|proxy| may_capture && !proxy.webhooks.is_empty()) {
        let services: Vec<_> = proxy.webhooks.iter().map(|hook| format!("{}:{}", hook.service, hook.port)).collect();
        losses.push(format!(
            "The API server calls {} through Hookway. Unless this host has a route of its own, those calls fail, and \
             so do the writes that need them.",
            services.join(", ")
        ));
    }
    if let Some(injector) = status.injector.as_ref().filter(|injector| !injector.definitions.is_empty()) {
        let sidecars = injector.definitions.join(", ");
        losses.push(format!("Pods that this host's API server admits no longer get the sidecars {sidecars}."));
    }
    let gateways = readiness::connected_gateways(status);
    if !gateways.is_empty() {
        losses.push(format!(
            "This node has a tunnel to {}. Unless another agent or a route reaches this node's pods and kubelet, the \
             API server's calls to them fail.",
            gateways.join(", ")
        ));
    }
    losses
}

/// The names of the webhook configurations that have a `url` whose host is the name of a Service.
async fn configurations_with_service_urls(client: &Client) -> Result<Vec<String>, ApiError> {
    let mut names = Vec::new();
    for configurations in [
        objects::api::<MutatingWebhookConfiguration>(client, None),
        objects::api::<ValidatingWebhookConfiguration>(client, None),
    ] {
        for found in api::call("list", "webhook configurations", configurations.list(&ListParams::default())).await? {
            let webhooks = found.data["webhooks"].as_array().into_iter().flatten();
            if webhooks.filter_map(|webhook| webhook["clientConfig"]["url"].as_str()).any(names_a_service) {
                names.push(found.name_any());
            }
        }
    }
    Ok(names)
}

/// Whether the host of `url` is `NAME.NAMESPACE.svc`, with or without a cluster domain.
fn names_a_service(url: &str) -> bool {
    url.parse::<hyper::Uri>().is_ok_and(|url| url.host().and_then(|host| host.split('.').nth(2)) == Some("svc"))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn losses(status: Value) -> Vec<String> {
        losses_in(&serde_json::from_value(status).unwrap())
    }

    #[test]
    fn a_gateway_is_needed_only_for_webhooks_that_it_captures() {
        let webhooks = json!([{"service": "demo/hook", "port": 443}]);
        assert!(losses(json!({"captures": true, "proxy": {"webhooks": webhooks}}))[0].contains("demo/hook:443"));
        assert!(losses(json!({"captures": false, "proxy": {"webhooks": webhooks}})).is_empty());
        assert!(losses(json!({"captures": true, "proxy": {}})).is_empty());
    }

    #[test]
    fn an_injector_is_needed_only_if_it_has_definitions() {
        assert!(losses(json!({"injector": {"definitions": ["logger"]}}))[0].contains("logger"));
        assert!(losses(json!({"injector": {}})).is_empty());
    }

    #[test]
    fn an_agent_without_a_tunnel_is_not_needed() {
        assert!(losses(json!({"agent": {"gateways": [{"address": "a:1", "connected": false}]}})).is_empty());
    }

    #[test]
    fn only_the_host_of_a_url_can_name_a_service() {
        assert!(names_a_service("https://hook.demo.svc:8443/validate"));
        assert!(names_a_service("https://hook.demo.svc.cluster.local"));
        assert!(!names_a_service("https://example.test/a.b.svc"));
    }
}

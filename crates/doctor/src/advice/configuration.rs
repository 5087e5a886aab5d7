//! The fixes that change a webhook's configuration, or the API server's flags.

use hookway_cluster::callers::CallKind;
use serde_json::json;

use super::Advisor;
use crate::checks::deadlock::namespaces_to_exempt;
use crate::checks::flags::{OPTIONAL_FRONT_PROXY_FLAGS, REQUIRED_FRONT_PROXY_FLAGS};
use crate::fixes::api_server_definition;

impl Advisor<'_> {
    pub(super) fn fix_missing_service(&self) -> Vec<String> {
        let mut fix =
            vec!["# Install what should serve it. If that was removed for good, remove what it left behind:".into()];
        match &self.webhook.call.kind {
            // The object's other webhooks may work, so only this one is removed. It is found by its name, because
            // each removal changes the indexes of those after it.
            CallKind::Admission(admission) => {
                let patch = json!({"webhooks": [{"name": admission.name, "$patch": "delete"}]});
                fix.push(self.kubectl.patch("strategic", &patch));
            }
            CallKind::Conversion { .. } => {
                let patch = json!({"spec": {"conversion": {"strategy": "None", "webhook": null}}});
                fix.push("# Only if its versions have the same fields:".into());
                fix.push(format!("#   {}", self.kubectl.patch("merge", &patch)));
            }
            CallKind::Aggregation { .. } => fix.push(format!("kubectl delete {}", self.kubectl.object())),
        }
        fix
    }

    pub(super) fn fix_missing_port(&self) -> Vec<String> {
        vec![
            "# Add the port to the Service, or call one that it has:".into(),
            self.kubectl.patch_client_config(json!({"service": {"port": self.likeliest_port().unwrap_or(443)}})),
        ]
    }

    pub(super) fn fix_review_version(&self) -> Vec<String> {
        let field = match self.webhook.call.kind {
            CallKind::Conversion { .. } => "conversionReviewVersions",
            CallKind::Admission(_) | CallKind::Aggregation { .. } => "admissionReviewVersions",
        };
        vec![
            "# Upgrade the webhook. Until then, send it the older version:".into(),
            self.kubectl.patch_webhook(json!({field: ["v1beta1"]})),
        ]
    }

    /// Narrows the webhook's namespace selector, so that it leaves out the pods that the webhook depends on.
    pub(super) fn fix_deadlock(&self) -> Vec<String> {
        let Some(admission) = self.webhook.admission() else { return Vec::new() };
        let selector = admission.exempting(namespaces_to_exempt(self.webhook, self.observations.inventory));
        vec![
            "# Exempt those namespaces, here and in the chart that this came from:".into(),
            self.kubectl.patch_webhook(json!({"namespaceSelector": selector})),
        ]
    }

    pub(super) fn fix_front_proxy(&self) -> Vec<String> {
        let mut fix = vec![format!(
            "# Make a CA and a client certificate for the front proxy (see docs/guides/hard-way.md), and add to {}:",
            api_server_definition(self.observations)
        )];
        let flags = REQUIRED_FRONT_PROXY_FLAGS.iter().chain(&OPTIONAL_FRONT_PROXY_FLAGS);
        fix.extend(flags.map(|(name, value)| format!("#   --{name}={value}")));
        fix
    }

    /// Guesses which port of the Service the webhook was meant to call.
    ///
    /// The usual mistake is to call the pods' port, so a Service port that leads to it comes first, and then port 443.
    fn likeliest_port(&self) -> Option<u16> {
        let key = self.webhook.service()?.as_str();
        let snapshot = &self.observations.inventory.snapshot;
        let leads_to_called_port = |name: &str| {
            let mut pod_ports = snapshot.slices_of(key).iter().flat_map(|slice| slice.tcp_ports());
            pod_ports.any(|port| *port.name == *name && port.number == self.webhook.port())
        };
        let service_ports = snapshot.service(key)?.tcp_ports();
        service_ports.min_by_key(|port| (!leads_to_called_port(&port.name), port.number != 443)).map(|port| port.number)
    }
}

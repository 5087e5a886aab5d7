//! Building the kubectl commands that fixes suggest.
//!
//! Operators paste these into a shell, so any text that the API server has not validated as a name is quoted.

use hookway_base::text::shell_word;
use hookway_cluster::well_known::SERVICE_NAME_LABEL;
use serde_json::{Value, json};

use crate::inventory::Workload;
use crate::webhook::Webhook;

/// Builds commands about one webhook. Where there is nothing to run a command on, it gives a comment instead.
pub(super) struct KubectlCommands<'a> {
    pub(super) webhook: &'a Webhook,
    /// The pods behind the webhook's Service, if they are known.
    pub(super) workload: Option<&'a Workload>,
}

impl KubectlCommands<'_> {
    /// The object that configures the webhook, as kubectl's `kind/name` argument.
    pub(super) fn object(&self) -> String {
        shell_word(&format!("{}/{}", self.webhook.object_kind.to_string().to_lowercase(), self.webhook.object_name))
    }

    /// Runs `verb`, such as `describe`, on the webhook's Service.
    pub(super) fn on_service(&self, verb: &str) -> String {
        match self.webhook.service() {
            Some(key) => {
                format!("kubectl -n {} {verb} service {}", shell_word(key.namespace()), shell_word(key.name()))
            }
            None => format!("# It is at {}.", self.webhook.server_name()),
        }
    }

    /// Runs `command`, such as `logs`, with the selector of the webhook's pods. With no selector, it lists the slices.
    pub(super) fn on_pods(&self, command: &str) -> String {
        let Some(key) = self.webhook.service() else {
            return format!("# It is served outside Kubernetes' view, at {}.", self.webhook.server_name());
        };
        match self.workload {
            Some(workload) if !workload.selector.is_empty() => {
                format!("kubectl -n {} {command} -l {}", key.namespace(), shell_word(&workload.selector_text()))
            }
            _ => format!("kubectl -n {} get endpointslices -l {SERVICE_NAME_LABEL}={}", key.namespace(), key.name()),
        }
    }

    pub(super) fn restart(&self) -> String {
        match self.workload {
            Some(workload) if !workload.controllers.is_empty() => {
                let names: Vec<_> = workload.controllers.iter().map(|name| shell_word(&name.to_string())).collect();
                format!("kubectl -n {} rollout restart {}", shell_word(&workload.namespace), names.join(" "))
            }
            // What creates the pods could not be read, or is of an unknown kind.
            Some(workload) if !workload.selector.is_empty() => {
                self.on_pods("rollout restart deployments,statefulsets,daemonsets")
            }
            _ => self.on_pods("get pods"),
        }
    }

    /// Sets fields of the mapping that holds the webhook's `service` and `caBundle`.
    pub(super) fn patch_client_config(&self, fields: Value) -> String {
        if self.webhook.is_aggregated_api() {
            self.patch_webhook(fields)
        } else {
            self.patch_webhook(json!({"clientConfig": fields}))
        }
    }

    /// Sets fields of the webhook's entry in `webhooks`, of a CRD's `conversion.webhook`, or of an APIService's `spec`.
    pub(super) fn patch_webhook(&self, mut fields: Value) -> String {
        if let Some(admission) = self.webhook.admission() {
            // The webhook is found by its name and not by its index, because another fix may have moved it.
            fields["name"] = admission.name.clone().into();
            self.patch("strategic", &json!({"webhooks": [fields]}))
        } else if self.webhook.is_aggregated_api() {
            self.patch("merge", &json!({"spec": fields}))
        } else {
            self.patch("merge", &json!({"spec": {"conversion": {"webhook": fields}}}))
        }
    }

    /// Patches the object that configures the webhook. `patch_type` is the value of kubectl's `--type`.
    pub(super) fn patch(&self, patch_type: &str, patch: &Value) -> String {
        format!("kubectl patch {} --type {patch_type} -p {}", self.object(), shell_word(&patch.to_string()))
    }
}

#[cfg(test)]
mod tests {
    use hookway_cluster::Kind;

    use super::*;

    #[test]
    fn each_kind_of_object_is_patched_where_it_keeps_its_client_config() {
        let config = json!({"service": {"namespace": "demo", "name": "hook"}});
        for (kind, mut object, expected) in [
            (
                Kind::MutatingWebhookConfiguration,
                json!({"webhooks": [{"name": "w", "clientConfig": config}]}),
                r#"--type strategic -p '{"webhooks":[{"clientConfig":{"caBundle":"x"},"name":"w"}]}'"#,
            ),
            (
                Kind::CustomResourceDefinition,
                json!({"spec": {"conversion": {"webhook": {"clientConfig": config}}}}),
                r#"--type merge -p '{"spec":{"conversion":{"webhook":{"clientConfig":{"caBundle":"x"}}}}}'"#,
            ),
            (Kind::ApiService, json!({"spec": config}), r#"--type merge -p '{"spec":{"caBundle":"x"}}'"#),
        ] {
            object["metadata"] = json!({"name": "a"});
            let webhook = Webhook::all_in(kind, serde_json::from_value(object).unwrap()).next().unwrap();
            let kubectl = KubectlCommands { webhook: &webhook, workload: None };
            let command = kubectl.patch_client_config(json!({"caBundle": "x"}));
            assert_eq!(command, format!("kubectl patch {}/a {expected}", kind.to_string().to_lowercase()));
        }
    }
}

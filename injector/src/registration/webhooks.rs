//! Building the injector's webhooks, and reading them back from a stored configuration.

use hookway_certs::fingerprint;
use hookway_cluster::Key;
use hookway_cluster::membership::LeaseAnnotations;
use hookway_cluster::suspension::suspending_condition;
use hookway_cluster::well_known::{INJECT_ANNOTATION, NAMESPACE_NAME_LABEL};
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::{
    MatchCondition, MutatingWebhook, MutatingWebhookConfiguration, RuleWithOperations, ServiceReference,
    WebhookClientConfig,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};

use super::selectors::WebhookSelectors;
use super::service::InjectorService;
use crate::admission::{MUTATE_DEFAULT_PATH, MUTATE_PATH, MUTATE_SELECTED_PATH};
use crate::decision::Policy;
use crate::namespaces::{INJECTION_ENABLED, INJECTION_LABEL};
use crate::pod::MIRROR_POD_ANNOTATION;

/// The annotation on an injector's Lease that gives the URL which it would register.
pub(super) const URL_ANNOTATION: &str = "hookway.dev/url";

/// The injector in this process, as API servers would call it.
#[derive(Clone)]
pub(super) struct LocalInjector {
    /// The name of this host or pod.
    pub(super) host: String,
    /// The authority of the injector's URL: a loopback address with its port, or the DNS name of `service`.
    pub(super) authority: String,
    /// The Service in front of the injector, if it runs in a pod.
    pub(super) service: Option<InjectorService>,
    /// The trust bundle, as PEM. It has two roots during a rotation.
    pub(super) ca_bundle: String,
    /// The root in `ca_bundle` that issued the injector's certificate, as PEM.
    pub(super) root: String,
    pub(super) policy: Policy,
    /// The selectors of the definitions that have `autoInject`. It is `None` until every source has been read.
    pub(super) selectors: Option<WebhookSelectors>,
}

/// What the API server does with a pod when it cannot call the injector.
#[derive(Clone, Copy)]
pub(super) enum FailurePolicy {
    Fail,
    Ignore,
}

impl LocalInjector {
    /// The URL of the first webhook. For a Service, it is the URL that the API server derives from the reference.
    pub(super) fn url(&self) -> String {
        format!("https://{}{MUTATE_PATH}", self.authority)
    }

    /// The annotations by which this injector's Lease tells the others what it would register.
    pub(super) fn lease_annotations(&self) -> LeaseAnnotations {
        summarize(&self.annotated_pods_webhook(FailurePolicy::Ignore))
    }

    /// Whether API servers can call this injector with `registered`: it has this URL, and trusts this root.
    pub(super) fn is_callable_by(&self, registered: &MutatingWebhookConfiguration) -> bool {
        first_webhook(registered).is_none_or(|webhook| url_of(&webhook.client_config) == self.url())
            && String::from_utf8_lossy(ca_bundle(registered)).contains(&self.root)
    }

    /// Builds the two webhooks that are always registered.
    ///
    /// They match only pods that ask for a sidecar or whose namespace does, so failing closed blocks no other pod.
    pub(super) fn webhooks(&self, failure_policy: FailurePolicy) -> Vec<MutatingWebhook> {
        vec![self.annotated_pods_webhook(failure_policy), self.namespace_default_webhook(failure_policy)]
    }

    /// Builds a webhook for each pair of selectors, which matches the pods that those select.
    pub(super) fn selecting_webhooks(&self, failure_policy: FailurePolicy) -> Vec<MutatingWebhook> {
        let inject = cel_annotation(INJECT_ANNOTATION);
        let mirror = cel_annotation(MIRROR_POD_ANNOTATION);
        let condition = MatchCondition {
            name: "has-not-opted-out".into(),
            expression: format!("{inject}.lowerAscii() != 'false' && {mirror} == ''"),
        };
        let mut webhooks = Vec::new();
        for (name, pods, namespaces) in self.selectors.iter().flat_map(WebhookSelectors::iter) {
            let mut webhook = self.webhook(name, MUTATE_SELECTED_PATH, condition.clone(), failure_policy);
            webhook.object_selector = Some(pods.clone());
            let selector = webhook.namespace_selector.get_or_insert_default();
            selector.match_labels.clone_from(&namespaces.match_labels);
            let requirements = namespaces.match_expressions.iter().flatten().cloned();
            selector.match_expressions.get_or_insert_default().extend(requirements);
            webhooks.push(webhook);
        }
        webhooks
    }

    /// The webhook for pods that ask for a sidecar by Hookway's annotation or by tumblr's.
    fn annotated_pods_webhook(&self, failure_policy: FailurePolicy) -> MutatingWebhook {
        let inject = cel_annotation(INJECT_ANNOTATION);
        let tumblr_request = cel_annotation(&self.policy.tumblr_request_annotation());
        let condition = MatchCondition {
            name: "asks-for-a-sidecar".into(),
            expression: format!("{inject}.lowerAscii() != 'false' && {inject} + {tumblr_request} != ''"),
        };
        self.webhook("inject.hookway.dev", MUTATE_PATH, condition, failure_policy)
    }

    /// The webhook for pods with neither annotation, other than mirror pods, in namespaces labelled for injection.
    fn namespace_default_webhook(&self, failure_policy: FailurePolicy) -> MutatingWebhook {
        let inject = cel_annotation(INJECT_ANNOTATION);
        let tumblr_request = cel_annotation(&self.policy.tumblr_request_annotation());
        let mirror = cel_annotation(MIRROR_POD_ANNOTATION);
        let condition = MatchCondition {
            name: "leaves-it-to-its-namespace".into(),
            expression: format!("{inject} + {tumblr_request} + {mirror} == ''"),
        };
        let mut webhook = self.webhook("default.inject.hookway.dev", MUTATE_DEFAULT_PATH, condition, failure_policy);
        let labels = [(INJECTION_LABEL.into(), INJECTION_ENABLED.into())];
        webhook.namespace_selector.get_or_insert_default().match_labels = Some(labels.into());
        webhook
    }

    /// Builds a webhook with every default spelled out, so that it compares equal to what the API server stores.
    fn webhook(
        &self,
        name: &str,
        path: &str,
        condition: MatchCondition,
        failure_policy: FailurePolicy,
    ) -> MutatingWebhook {
        let only = |text: &str| Some(vec![text.to_owned()]);
        let not_excluded = LabelSelectorRequirement {
            key: NAMESPACE_NAME_LABEL.into(),
            operator: "NotIn".into(),
            values: Some(self.policy.excluded_namespaces.clone()),
        };
        let failure_policy = match failure_policy {
            FailurePolicy::Fail => "Fail",
            FailurePolicy::Ignore => "Ignore",
        };
        MutatingWebhook {
            name: name.into(),
            client_config: self.client_config(path),
            rules: Some(vec![RuleWithOperations {
                api_groups: only(""),
                api_versions: only("v1"),
                operations: only("CREATE"),
                resources: only("pods"),
                scope: Some("Namespaced".into()),
            }]),
            namespace_selector: Some(LabelSelector { match_expressions: Some(vec![not_excluded]), match_labels: None }),
            object_selector: Some(LabelSelector::default()),
            match_conditions: Some(vec![condition]),
            match_policy: Some("Equivalent".into()),
            failure_policy: Some(failure_policy.into()),
            reinvocation_policy: Some("IfNeeded".into()),
            side_effects: "None".into(),
            timeout_seconds: Some(5),
            admission_review_versions: vec!["v1".into()],
        }
    }

    fn client_config(&self, path: &str) -> WebhookClientConfig {
        let ca_bundle = Some(ByteString(self.ca_bundle.clone().into_bytes()));
        let Some(service) = &self.service else {
            return WebhookClientConfig {
                url: Some(format!("https://{}{path}", self.authority)),
                service: None,
                ca_bundle,
            };
        };
        let reference = ServiceReference {
            name: service.name.clone(),
            namespace: service.namespace.clone(),
            path: Some(path.into()),
            port: Some(443),
        };
        WebhookClientConfig { url: None, service: Some(reference), ca_bundle }
    }
}

/// The first webhook of a configuration. All of the injector's webhooks have the same server, CA and failure policy.
pub(super) fn first_webhook(configuration: &MutatingWebhookConfiguration) -> Option<&MutatingWebhook> {
    configuration.webhooks.as_ref()?.first()
}

/// Returns `stored`, one of the webhooks for selectors, with the server, the CA and the failure policy of `first`.
pub(super) fn served_like(first: &MutatingWebhook, stored: &MutatingWebhook) -> MutatingWebhook {
    let mut client_config = first.client_config.clone();
    client_config.url = client_config.url.map(|url| url.replace(MUTATE_PATH, MUTATE_SELECTED_PATH));
    if let Some(service) = &mut client_config.service {
        service.path = Some(MUTATE_SELECTED_PATH.into());
        service.port = stored.client_config.service.as_ref().and_then(|stored| stored.port).or(service.port);
    }
    MutatingWebhook { client_config, failure_policy: first.failure_policy.clone(), ..stored.clone() }
}

/// The `failurePolicy` of a configuration, or an empty string if it has none.
pub(super) fn failure_policy(configuration: &MutatingWebhookConfiguration) -> &str {
    configuration.webhooks.iter().flatten().find_map(|webhook| webhook.failure_policy.as_deref()).unwrap_or_default()
}

/// The PEM roots by which API servers verify the injector.
pub(super) fn ca_bundle(configuration: &MutatingWebhookConfiguration) -> &[u8] {
    first_webhook(configuration).map_or(&[], |webhook| ca_bundle_of(&webhook.client_config))
}

/// Reduces a webhook to its URL and the hashes of its CA bundle and selectors, as annotations for a Lease.
///
/// By comparing this with the Leases, an injector can tell which of its peers a stored configuration suits.
pub(super) fn summarize(webhook: &MutatingWebhook) -> LeaseAnnotations {
    let mut selector = webhook.namespace_selector.clone();
    if let Some(LabelSelector { match_expressions: Some(requirements), .. }) = &mut selector {
        requirements.retain(|requirement| !is_added_by_aks(requirement));
    }
    let mut conditions = webhook.match_conditions.clone();
    if let Some(conditions) = &mut conditions {
        conditions.retain(|condition| *condition != suspending_condition());
    }
    let selection = serde_json::to_vec(&(&selector, &conditions)).unwrap_or_default();
    LeaseAnnotations::from([
        (URL_ANNOTATION.into(), url_of(&webhook.client_config)),
        (CA_BUNDLE_ANNOTATION.into(), fingerprint(ca_bundle_of(&webhook.client_config))),
        (SELECTION_ANNOTATION.into(), fingerprint(&selection)),
    ])
}

/// Whether this is one of the requirements that AKS adds to every webhook's namespace selector. It adds them again
/// whenever they are removed.
pub(super) fn is_added_by_aks(requirement: &LabelSelectorRequirement) -> bool {
    matches!(requirement.key.as_str(), "control-plane" | "kubernetes.azure.com/managedby")
}

/// The URL that a webhook is called at. A Service's port is left out, so that a change of port by the relay is not
/// mistaken for another injector's registration.
fn url_of(config: &WebhookClientConfig) -> String {
    let Some(service) = &config.service else { return config.url.clone().unwrap_or_default() };
    let host = Key::namespaced(&service.namespace, &service.name).service_dns_name();
    format!("https://{host}{}", service.path.as_deref().unwrap_or_default())
}

fn ca_bundle_of(config: &WebhookClientConfig) -> &[u8] {
    config.ca_bundle.as_ref().map_or(&[], |bundle| &bundle.0)
}

/// A CEL expression for the value of the pod's annotation `key`, or for an empty string if the pod lacks it.
fn cel_annotation(key: &str) -> String {
    let annotations = "object.metadata.annotations";
    format!("(has({annotations}) && '{key}' in {annotations} ? {annotations}['{key}'] : '')")
}

const SELECTION_ANNOTATION: &str = "hookway.dev/selection";
const CA_BUNDLE_ANNOTATION: &str = "hookway.dev/ca-bundle";

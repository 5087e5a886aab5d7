//! The settings of an admission webhook, and the API server's rules for which writes it is called on.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::admissionregistration::v1::{MatchCondition, RuleWithOperations, WebhookClientConfig};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};
use kube::core::{Selector, SelectorExt};
use serde::Deserialize;

pub use crate::deprecated::in_admission::*;
use crate::well_known::NAMESPACE_NAME_LABEL;

/// The labels of an object.
pub type Labels = BTreeMap<String, String>;

/// One webhook of a MutatingWebhookConfiguration or a ValidatingWebhookConfiguration.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Admission {
    pub name: String,
    pub client_config: WebhookClientConfig,
    pub rules: Option<Vec<RuleWithOperations>>,
    pub object_selector: Option<LabelSelector>,
    pub match_conditions: Option<Vec<MatchCondition>>,
    pub admission_review_versions: Option<Vec<String>>,
    /// The webhook's position in its configuration. [`CallerObject`](crate::callers::CallerObject) fills it in.
    #[serde(skip)]
    pub index: usize,
    namespace_selector: Option<LabelSelector>,
    failure_policy: Option<String>,
    side_effects: Option<String>,
    timeout_seconds: Option<u64>,
}

/// A write to the API server, described as far as a webhook's rules and selectors look at it.
pub struct Write<'a> {
    /// `CREATE`, `UPDATE` or `DELETE`.
    pub operation: &'a str,
    /// The API group, which is empty for the core group.
    pub group: &'a str,
    pub version: &'a str,
    /// The resource with any subresource, such as `pods` or `pods/status`.
    pub resource: &'a str,
    /// The labels of the object's namespace, or `None` if the object is cluster-scoped.
    pub namespace_labels: Option<&'a Labels>,
    /// The labels of the object itself.
    pub labels: &'a Labels,
}

impl Admission {
    /// Whether the API server rejects a write when the call to the webhook fails. This is the default.
    pub fn fails_closed(&self) -> bool {
        self.failure_policy.as_deref() != Some("Ignore")
    }

    /// Whether the API server calls the webhook for a dry run. It does not if the webhook may have side effects.
    pub fn allows_dry_run(&self) -> bool {
        !matches!(self.side_effects.as_deref(), Some("Some" | "Unknown"))
    }

    /// How long the API server waits for the webhook's response.
    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS))
    }

    /// Whether the webhook has `matchConditions`.
    ///
    /// Hookway does not evaluate their CEL, so such a webhook may be skipped for a write that it [`Self::matches`].
    pub fn has_conditions(&self) -> bool {
        self.match_conditions.as_ref().is_some_and(|conditions| !conditions.is_empty())
    }

    /// Whether the webhook's `namespaceSelector` selects a namespace with these labels.
    pub fn selects_namespace(&self, labels: &Labels) -> bool {
        selects(self.namespace_selector.as_ref(), labels)
    }

    /// The namespaces that the webhook's `namespaceSelector` asks for by name.
    pub fn named_namespaces(&self) -> impl Iterator<Item = &str> {
        self.namespace_selector.iter().flat_map(|selector| {
            let label = selector.match_labels.iter().filter_map(|labels| labels.get(NAMESPACE_NAME_LABEL));
            let requirements = selector.match_expressions.iter().flatten();
            let listing = requirements.filter(|one| one.key == NAMESPACE_NAME_LABEL && one.operator == "In");
            label.chain(listing.flat_map(|one| one.values.iter().flatten())).map(String::as_str)
        })
    }

    /// Whether one of the webhook's rules, and both of its selectors, match `write`.
    pub fn matches(&self, write: &Write<'_>) -> bool {
        self.rules.iter().flatten().any(|rule| rule_matches(rule, write))
            && selects(self.object_selector.as_ref(), write.labels)
            && write.namespace_labels.is_none_or(|labels| self.selects_namespace(labels))
    }

    /// The webhook's `namespaceSelector`, narrowed so that it does not select `namespaces`.
    pub fn exempting(&self, namespaces: impl IntoIterator<Item = String>) -> LabelSelector {
        let mut selector = self.namespace_selector.clone().unwrap_or_default();
        selector.match_expressions.get_or_insert_default().push(LabelSelectorRequirement {
            key: NAMESPACE_NAME_LABEL.into(),
            operator: "NotIn".into(),
            values: Some(namespaces.into_iter().collect()),
        });
        selector
    }
}

/// Whether `selector` selects an object with `labels`. A missing selector selects all, and an invalid one nothing.
pub fn selects(selector: Option<&LabelSelector>, labels: &Labels) -> bool {
    selector.is_none_or(|selector| Selector::try_from(selector.clone()).is_ok_and(|selector| selector.matches(labels)))
}

fn rule_matches(rule: &RuleWithOperations, write: &Write<'_>) -> bool {
    let any_matches = |patterns: &Option<Vec<String>>, value: &str| {
        patterns.iter().flatten().any(|pattern| wildcard_matches(pattern, value))
    };
    let scope = if write.namespace_labels.is_some() { "Namespaced" } else { "Cluster" };
    any_matches(&rule.operations, write.operation)
        && any_matches(&rule.api_groups, write.group)
        && any_matches(&rule.api_versions, write.version)
        && rule.resources.iter().flatten().any(|pattern| resource_matches(pattern, write.resource))
        && rule.scope.as_ref().is_none_or(|pattern| wildcard_matches(pattern, scope))
}

/// Matches the resource and the subresource separately, so `*` does not match `pods/status` but `*/*` does.
fn resource_matches(pattern: &str, resource: &str) -> bool {
    let (resource_pattern, subresource_pattern) = pattern.split_once('/').unwrap_or((pattern, ""));
    let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
    wildcard_matches(resource_pattern, resource) && wildcard_matches(subresource_pattern, subresource)
}

fn wildcard_matches(pattern: &str, value: &str) -> bool {
    pattern == "*" || pattern == value
}

const DEFAULT_TIMEOUT_SECONDS: u64 = 10;

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_subresource_needs_a_wildcard_of_its_own() {
        let sees = |pattern: &str, resource| {
            let rule = json!({"operations": ["*"], "apiGroups": ["*"], "apiVersions": ["*"], "resources": [pattern]});
            let admission: Admission = serde_json::from_value(json!({"rules": [rule]})).unwrap();
            admission.matches(&Write {
                operation: "CREATE",
                group: "",
                version: "v1",
                resource,
                namespace_labels: None,
                labels: &Labels::new(),
            })
        };
        assert_eq!(
            ["*", "*/*", "pods", "pods/*", "*/status"].map(|pattern| sees(pattern, "pods")),
            [true, true, true, true, false]
        );
        assert_eq!(
            ["*", "*/*", "pods", "pods/*", "*/status"].map(|pattern| sees(pattern, "pods/status")),
            [false, true, false, true, true]
        );
    }
}

//! Which writes an admission webhook sees.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::admissionregistration::v1::{MatchCondition, RuleWithOperations, WebhookClientConfig};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};
use kube::core::{Selector, SelectorExt};
use serde::Deserialize;

pub use crate::deprecated::in_admission::*;
use crate::well_known::NAMESPACE_NAME_LABEL;

pub type Labels = BTreeMap<String, String>;

/// One webhook of a mutating or a validating configuration.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Admission {
    pub name: String,
    pub client_config: WebhookClientConfig,
    pub rules: Option<Vec<RuleWithOperations>>,
    pub object_selector: Option<LabelSelector>,
    pub match_conditions: Option<Vec<MatchCondition>>,
    pub admission_review_versions: Option<Vec<String>>,
    /// Its place in its configuration.
    #[serde(skip)]
    pub index: usize,
    namespace_selector: Option<LabelSelector>,
    failure_policy: Option<String>,
    side_effects: Option<String>,
    timeout_seconds: Option<u64>,
}

pub struct Write<'a> {
    /// `CREATE`, `UPDATE` or `DELETE`.
    pub operation: &'a str,
    pub group: &'a str,
    pub version: &'a str,
    /// Such as `pods` or `pods/status`.
    pub resource: &'a str,
    /// `None` for an object that has no namespace.
    pub namespace_labels: Option<&'a Labels>,
    pub labels: &'a Labels,
}

impl Admission {
    pub fn fails_closed(&self) -> bool {
        self.failure_policy.as_deref() != Some("Ignore")
    }

    pub fn allows_dry_run(&self) -> bool {
        !matches!(self.side_effects.as_deref(), Some("Some" | "Unknown"))
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout_seconds.unwrap_or(10))
    }

    /// Whether CEL has the last word on what it sees. Hookway does not evaluate that.
    pub fn has_conditions(&self) -> bool {
        self.match_conditions.as_ref().is_some_and(|conditions| !conditions.is_empty())
    }

    pub fn selects_namespace(&self, labels: &Labels) -> bool {
        selects(self.namespace_selector.as_ref(), labels)
    }

    /// Whether its rules and selectors match.
    pub fn matches(&self, write: &Write<'_>) -> bool {
        let has =
            |list: &Option<Vec<String>>, wanted: &str| list.iter().flatten().any(|item| item == wanted || item == "*");
        let split = |resource| str::split_once(resource, '/').unwrap_or((resource, ""));
        let is_resource = |pattern| {
            let (pattern, wanted) = (split(pattern), split(write.resource));
            ["*", wanted.0].contains(&pattern.0) && ["*", wanted.1].contains(&pattern.1)
        };
        let scope = if write.namespace_labels.is_some() { "Namespaced" } else { "Cluster" };
        let by_rule = self.rules.iter().flatten().any(|rule| {
            has(&rule.operations, write.operation)
                && has(&rule.api_groups, write.group)
                && has(&rule.api_versions, write.version)
                && rule.resources.iter().flatten().map(String::as_str).any(is_resource)
                && rule.scope.as_ref().is_none_or(|wanted| wanted == "*" || wanted == scope)
        });
        by_rule
            && selects(self.object_selector.as_ref(), write.labels)
            && write.namespace_labels.is_none_or(|labels| self.selects_namespace(labels))
    }

    /// Its namespace selector, narrowed so as to leave out `namespaces`.
    pub fn exempting(&self, namespaces: impl IntoIterator<Item = String>) -> LabelSelector {
        let mut selector = self.namespace_selector.clone().unwrap_or_default();
        let values = Some(namespaces.into_iter().collect());
        selector.match_expressions.get_or_insert_default().push(LabelSelectorRequirement {
            key: NAMESPACE_NAME_LABEL.into(),
            operator: "NotIn".into(),
            values,
        });
        selector
    }
}

/// No selector selects everything.
pub fn selects(selector: Option<&LabelSelector>, labels: &Labels) -> bool {
    selector.is_none_or(|selector| Selector::try_from(selector.clone()).is_ok_and(|selector| selector.matches(labels)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_takes_no_subresource_unless_it_has_a_second() {
        let sees = |pattern: &str, resource| {
            let rule = serde_json::json!({"operations": ["*"], "apiGroups": ["*"], "apiVersions": ["*"], "resources": [pattern]});
            let admission: Admission = serde_json::from_value(serde_json::json!({"rules": [rule]})).unwrap();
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

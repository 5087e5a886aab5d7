//! The key `autoInject`, by which a definition chooses its pods by their labels.

use std::collections::BTreeMap;

use hookway_cluster::admission::{Labels, selects};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};
use serde::{Deserialize, Serialize};

use super::syntax::{is_label_key, is_label_value};

/// The selectors that a pod and its namespace must both match. An absent one matches everything.
///
/// Unknown keys are errors here. A selector whose only key was ignored would match every pod in the cluster.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a podSelector and a namespaceSelector")]
pub(crate) struct AutoInject {
    #[serde(skip_serializing_if = "Option::is_none")]
    pod_selector: Option<StrictSelector>,
    #[serde(skip_serializing_if = "Option::is_none")]
    namespace_selector: Option<StrictSelector>,
}

impl AutoInject {
    pub(crate) fn pod_selector(&self) -> Option<LabelSelector> {
        self.pod_selector.as_ref().map(StrictSelector::to_kubernetes)
    }

    pub(crate) fn namespace_selector(&self) -> Option<LabelSelector> {
        self.namespace_selector.as_ref().map(StrictSelector::to_kubernetes)
    }

    pub(crate) fn has_namespace_selector(&self) -> bool {
        self.namespace_selector.is_some()
    }

    pub(crate) fn selects(&self, pod: &Labels, namespace: &Labels) -> bool {
        selects(self.pod_selector().as_ref(), pod) && selects(self.namespace_selector().as_ref(), namespace)
    }

    /// Checks all that the API server checks. One invalid selector would make it reject the whole registration.
    pub(super) fn validate(&self) -> Result<(), String> {
        if self.pod_selector.is_none() && self.namespace_selector.is_none() {
            return Err("it has no selector; to choose every pod, write `podSelector: {}`".into());
        }
        self.pod_selector.iter().chain(&self.namespace_selector).try_for_each(StrictSelector::validate)
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a label selector")]
struct StrictSelector {
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    match_labels: Labels,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    match_expressions: Vec<StrictRequirement>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "a key, an operator and values")]
struct StrictRequirement {
    key: String,
    operator: String,
    #[serde(default)]
    values: Vec<String>,
}

impl StrictSelector {
    /// Leaves out what is empty, as the API server does when it stores a selector.
    fn to_kubernetes(&self) -> LabelSelector {
        let requirement = |StrictRequirement { key, operator, values }| LabelSelectorRequirement {
            key,
            operator,
            values: Some(values).filter(|values| !values.is_empty()),
        };
        let requirements: Vec<_> = self.match_expressions.iter().cloned().map(requirement).collect();
        LabelSelector {
            match_labels: Some(self.match_labels.clone()).filter(|labels| !labels.is_empty()),
            match_expressions: Some(requirements).filter(|requirements| !requirements.is_empty()),
        }
    }

    fn validate(&self) -> Result<(), String> {
        for (key, value) in &self.match_labels {
            validate_label(key, std::slice::from_ref(value))?;
        }
        for StrictRequirement { key, operator, values } in &self.match_expressions {
            validate_label(key, values)?;
            match (operator.as_str(), values.is_empty()) {
                ("In" | "NotIn", false) | ("Exists" | "DoesNotExist", true) => {}
                _ => return Err(format!("for {key}, use In or NotIn with values, or Exists or DoesNotExist without")),
            }
        }
        let values: usize = self.match_expressions.iter().map(|requirement| requirement.values.len().max(1)).sum();
        if self.match_labels.len() + values > MAX_TERMS {
            return Err(format!("a selector has over {MAX_TERMS} labels and values; give the pods a common label"));
        }
        Ok(())
    }
}

fn validate_label(key: &str, values: &[String]) -> Result<(), String> {
    let invalid = if is_label_key(key) {
        values.iter().map(String::as_str).find(|value| !is_label_value(value))
    } else {
        Some(key)
    };
    match invalid {
        Some(text) => Err(format!("{text:?} is not valid in a label; use up to 63 letters, digits, `-`, `_` and `.`")),
        None => Ok(()),
    }
}

/// The limit on the size of one selector, which keeps the registration within what the API server stores.
const MAX_TERMS: usize = 20;

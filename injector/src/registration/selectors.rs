//! The label selectors that the registration needs for the definitions that have `autoInject`.

use std::collections::BTreeMap;

use hookway_certs::fingerprint;
use hookway_cluster::well_known::NAMESPACE_NAME_LABEL;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};

use crate::catalog::Catalog;

/// The annotation on an injector's Lease that has the fingerprint of its selectors.
pub(super) const SELECTORS_ANNOTATION: &str = "hookway.dev/selectors";

/// The pod selector and the namespace selector of each webhook, by the webhook's name.
///
/// The name is made from a hash of the selectors, so definitions that select the same pods share one webhook.
#[derive(Clone)]
pub(super) struct WebhookSelectors(BTreeMap<String, (LabelSelector, LabelSelector)>);

impl WebhookSelectors {
    pub(super) fn of(catalog: &Catalog) -> Self {
        let mut webhooks = BTreeMap::new();
        for (team, auto_inject) in catalog.automatic() {
            let mut namespaces = auto_inject.namespace_selector().unwrap_or_default();
            if let Some(team) = team {
                namespaces.match_expressions.get_or_insert_default().push(LabelSelectorRequirement {
                    key: NAMESPACE_NAME_LABEL.into(),
                    operator: "In".into(),
                    values: Some(vec![team.into()]),
                });
            }
            let selectors = (auto_inject.pod_selector().unwrap_or_default(), namespaces);
            let hash = fingerprint(&serde_json::to_vec(&selectors).unwrap_or_default());
            webhooks.insert(hash + NAME_SUFFIX, selectors);
        }
        Self(webhooks)
    }

    /// The name, the pod selector and the namespace selector of each webhook.
    pub(super) fn iter(&self) -> impl Iterator<Item = (&str, &LabelSelector, &LabelSelector)> {
        self.0.iter().map(|(name, (pods, namespaces))| (name.as_str(), pods, namespaces))
    }

    pub(super) fn fingerprint(&self) -> String {
        fingerprint(self.0.keys().map(String::as_str).collect::<String>().as_bytes())
    }

    /// The annotation by which a Lease tells the other injectors of these selectors.
    pub(super) fn annotation(&self) -> (String, String) {
        (SELECTORS_ANNOTATION.into(), self.fingerprint())
    }
}

pub(super) fn is_selecting_webhook(name: &str) -> bool {
    name.ends_with(NAME_SUFFIX)
}

const NAME_SUFFIX: &str = ".selected.inject.hookway.dev";

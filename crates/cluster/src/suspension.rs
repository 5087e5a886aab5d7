//! Telling which admission webhooks `hookway suspend` has suspended, who did it, and when.
//!
//! A suspension has two parts. A match condition that is always false makes the API server skip the webhook, and alone
//! decides whether the webhook is suspended. An annotation on the configuration holds the [`SuspensionRecord`].
//!
//! A match condition is used because Kubernetes merges that list by name, so the owner's next `kubectl apply` or
//! `helm upgrade` neither removes it nor conflicts with it. Rules and selectors are replaced whole.

use std::fmt;

use k8s_openapi::api::admissionregistration::v1::MatchCondition;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::admission::Admission;
use crate::callers::CallerObject;
use crate::model::Kind;

/// An admission webhook that is suspended, or whose suspension something other than `hookway resume` has undone.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Suspension {
    /// The webhook's configuration, as `Kind/name`.
    pub configuration: String,
    /// The webhook's name.
    pub webhook: String,
    /// The Kubernetes user who suspended it. This and the next two fields are `None` if the record lacks them.
    pub by: Option<String>,
    /// The local account and the machine on which the command ran, as `account@host`.
    pub from: Option<String>,
    /// When it was suspended, in RFC 3339.
    pub at: Option<String>,
    /// Whether the match condition is gone although the record remains, so that the webhook is called again.
    pub undone: bool,
}

/// The value of the annotation [`SUSPENSION_ANNOTATION`]: one entry for each suspended webhook, by its name.
///
/// The entries stay JSON, so that rewriting the record keeps any key that a later release has added.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SuspensionRecord(pub Map<String, Value>);

impl SuspensionRecord {
    /// Reads the annotation's value. Returns `None` if it is damaged.
    pub fn parse(text: &str) -> Option<Self> {
        serde_json::from_str(text).ok().map(Self)
    }

    /// The suspension of `webhook`, or `None` if it is neither suspended nor in this record.
    pub fn suspension_of(&self, configuration: &str, webhook: &str, is_suspended: bool) -> Option<Suspension> {
        let entry = self.0.get(webhook);
        let text = |key: &str| entry?.get(key)?.as_str().map(|text| text.chars().take(MAX_TEXT_CHARS).collect());
        (is_suspended || entry.is_some()).then(|| Suspension {
            configuration: configuration.into(),
            webhook: webhook.into(),
            by: text("by"),
            from: text("from"),
            at: text("at"),
            undone: !is_suspended,
        })
    }
}

impl Suspension {
    /// Says who suspended the webhook and when, as in `by alice (from root@cp-0) at 2026-01-02T03:04:05Z`.
    pub fn attribution(&self) -> String {
        let mut text = format!("by {}", self.by.as_deref().unwrap_or("an unknown user"));
        if let Some(from) = &self.from {
            text += &format!(" (from {from})");
        }
        format!("{text} at {}", self.at.as_deref().unwrap_or("an unknown time"))
    }
}

/// One line for `hookway status`, which prints faults in capitals.
impl fmt::Display for Suspension {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = if self.undone { "CALLED AGAIN, although it was suspended" } else { "NOT ENFORCED, suspended" };
        write!(f, "{}/{}: {state} {}", self.configuration, self.webhook, self.attribution())
    }
}

impl Admission {
    /// Whether `hookway suspend` has made the API server skip this webhook. [`Self::matches`] takes no account of this.
    pub fn is_suspended(&self) -> bool {
        self.match_conditions.iter().flatten().any(|condition| *condition == suspending_condition())
    }
}

impl CallerObject {
    /// The suspensions of this object's webhooks. `kind` is the object's kind.
    pub fn suspensions(&self, kind: Kind) -> Vec<Suspension> {
        let annotation = self.metadata.annotations.as_ref().and_then(|known| known.suspension_record.as_deref());
        let record = annotation.and_then(SuspensionRecord::parse).unwrap_or_default();
        let configuration = format!("{kind}/{}", self.metadata.name);
        let webhooks = self.call_sites.iter().filter_map(|site| site.admission());
        webhooks.filter_map(|hook| record.suspension_of(&configuration, &hook.name, hook.is_suspended())).collect()
    }
}

/// The match condition that suspends a webhook. It is stored in clusters, so it may not change.
pub fn suspending_condition() -> MatchCondition {
    MatchCondition { name: "hookway.dev/suspended".into(), expression: "false".into() }
}

/// The annotation on a webhook configuration that holds its [`SuspensionRecord`].
pub const SUSPENSION_ANNOTATION: &str = "hookway.dev/suspended";

/// How much of a text in the record is passed on. Anyone who may edit the configuration can write the record.
const MAX_TEXT_CHARS: usize = 256;

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The lines for a configuration with this annotation, whose webhook `w` has a condition with this expression.
    fn lines(annotation: Option<&str>, expression: &str) -> Vec<String> {
        let object: CallerObject = serde_json::from_value(json!({
            "metadata": {"name": "c", "annotations": {"hookway.dev/suspended": annotation}},
            "webhooks": [{
                "name": "w",
                "clientConfig": {"url": "https://hook.test"},
                "matchConditions": [{"name": "hookway.dev/suspended", "expression": expression}],
            }],
        }))
        .unwrap();
        object.suspensions(Kind::MutatingWebhookConfiguration).iter().map(ToString::to_string).collect()
    }

    const RECORD: &str = r#"{"w": {"by": "alice", "from": "root@cp-0", "at": "T", "later": 1}, "deleted": {}}"#;

    #[test]
    fn the_record_says_who_suspended_a_webhook_and_when() {
        assert_eq!(
            lines(Some(RECORD), "false"),
            ["MutatingWebhookConfiguration/c/w: NOT ENFORCED, suspended by alice (from root@cp-0) at T"]
        );
    }

    #[test]
    fn a_webhook_is_suspended_even_if_its_record_is_missing_or_damaged() {
        for annotation in [None, Some(""), Some("{\"w\": "), Some("[]"), Some(r#"{"w": 7}"#)] {
            let [line] = lines(annotation, "false").try_into().unwrap();
            assert!(line.ends_with("NOT ENFORCED, suspended by an unknown user at an unknown time"), "{line}");
        }
    }

    #[test]
    fn a_record_without_its_condition_is_an_undone_suspension() {
        assert!(lines(Some(RECORD), "true")[0].contains("CALLED AGAIN"));
        assert!(lines(None, "true").is_empty());
    }
}

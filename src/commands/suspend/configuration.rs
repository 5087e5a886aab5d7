//! A webhook configuration, and the patches that suspend and resume its webhooks. Nothing here does I/O.

use hookway_cluster::Kind;
use hookway_cluster::suspension::{SUSPENSION_ANNOTATION, Suspension, SuspensionRecord, suspending_condition};
use serde_json::{Value, json};

/// A MutatingWebhookConfiguration or a ValidatingWebhookConfiguration.
///
/// It stays JSON, so that a patch keeps the fields of Kubernetes versions that are newer than this program.
#[derive(Clone, Debug)]
pub(super) struct Configuration {
    pub(super) kind: Kind,
    pub(super) object: Value,
}

/// Who is suspending a webhook, and when. The fields are those of [`Suspension`].
pub(super) struct Author {
    pub(super) by: Option<String>,
    pub(super) from: String,
    pub(super) at: String,
}

impl Configuration {
    pub(super) fn name(&self) -> &str {
        name_of(&self.object["metadata"])
    }

    /// The configuration as `Kind/name`.
    pub(super) fn subject(&self) -> String {
        format!("{}/{}", self.kind, self.name())
    }

    pub(super) fn webhooks(&self) -> &[Value] {
        items(&self.object["webhooks"])
    }

    /// The suspension of one of [`Self::webhooks`], if it has one, even one that was undone.
    pub(super) fn suspension_of(&self, webhook: &Value) -> Option<Suspension> {
        self.record().suspension_of(&self.subject(), name_of(webhook), is_suspended(webhook))
    }

    /// The text of the record, if it cannot be read. The next patch replaces it.
    pub(super) fn damaged_record(&self) -> Option<&str> {
        self.record_text().filter(|text| SuspensionRecord::parse(text).is_none())
    }

    /// Names the programs that have written the webhooks themselves, as opposed to adding a `caBundle` or a condition.
    ///
    /// The API server does not record who removes a field, so these are the best guess at who undoes a suspension.
    pub(super) fn describe_owner(&self) -> String {
        let wrote_a_webhook = |entry: &&Value| {
            let webhooks = entry["fieldsV1"]["f:webhooks"].as_object().into_iter().flatten();
            webhooks.into_iter().any(|(_, fields)| fields.get("f:sideEffects").is_some())
        };
        let entries = items(&self.object["metadata"]["managedFields"]).iter().filter(wrote_a_webhook);
        let managers: Vec<_> = entries.filter_map(|entry| entry["manager"].as_str()).collect();
        let names = if managers.is_empty() { String::new() } else { format!(" ({})", managers.join(" or ")) };
        format!("the configuration's owner{names}")
    }

    /// The patch that suspends the webhooks that `is_chosen` picks by name, or `None` if there is nothing to change.
    ///
    /// A webhook that is suspended already keeps its entry in the record.
    pub(super) fn suspending(&self, is_chosen: impl Fn(&str) -> bool, author: &Author) -> Option<Value> {
        let mut webhooks = self.webhooks().to_vec();
        let mut record = self.record();
        for webhook in webhooks.iter_mut().filter(|webhook| is_chosen(name_of(webhook)) && !is_suspended(webhook)) {
            let mut conditions = own_conditions(webhook);
            let entry = json!({"by": author.by, "from": author.from, "at": author.at, "matchConditions": conditions});
            record.0.insert(name_of(webhook).into(), entry);
            conditions.truncate(MAX_CONDITIONS - 1);
            conditions.push(json!(suspending_condition()));
            webhook["matchConditions"] = conditions.into();
        }
        if webhooks == self.webhooks() { None } else { self.patch(webhooks, record) }
    }

    /// The patch that resumes the webhooks that `is_chosen` picks by name, or `None` if there is nothing to change.
    ///
    /// It takes the suspension out, and does not write the original back, so it keeps what others have changed since.
    pub(super) fn resuming(&self, is_chosen: impl Fn(&str) -> bool) -> Option<Value> {
        let mut webhooks = self.webhooks().to_vec();
        let mut record = self.record();
        for webhook in webhooks.iter_mut().filter(|webhook| is_chosen(name_of(webhook))) {
            let entry = record.0.shift_remove(name_of(webhook)).unwrap_or_default();
            let mut conditions = own_conditions(webhook);
            if conditions.len() == items(&webhook["matchConditions"]).len() {
                continue;
            }
            // In a list that was full, the suspension took the place of the last condition.
            if let Some(displaced) = items(&entry["matchConditions"]).get(MAX_CONDITIONS - 1)
                && !conditions.iter().any(|condition| name_of(condition) == name_of(displaced))
            {
                conditions.push(displaced.clone());
            }
            webhook["matchConditions"] = conditions.into();
        }
        self.patch(webhooks, record)
    }

    /// The patch that adds the name of `user` to the entries that `author` wrote without one.
    pub(super) fn naming_user(&self, author: &Author, user: &str) -> Option<Value> {
        let mut record = self.record();
        for entry in record.0.values_mut() {
            if entry["by"].is_null() && entry["from"] == author.from && entry["at"] == author.at {
                entry["by"] = user.into();
            }
        }
        if record == self.record() { None } else { self.patch(self.webhooks().to_vec(), record) }
    }

    /// A JSON merge patch that stores `webhooks` and `record`, or `None` if they are stored already.
    ///
    /// It names the resource version, so the API server refuses it if anyone has changed the object since it was read.
    fn patch(&self, webhooks: Vec<Value>, mut record: SuspensionRecord) -> Option<Value> {
        record.0.retain(|name, _| webhooks.iter().any(|webhook| name_of(webhook) == name));
        if webhooks == self.webhooks() && record == self.record() && self.damaged_record().is_none() {
            return None;
        }
        let annotation = (!record.0.is_empty()).then(|| Value::Object(record.0).to_string());
        let version = &self.object["metadata"]["resourceVersion"];
        let metadata = json!({"resourceVersion": version, "annotations": {SUSPENSION_ANNOTATION: annotation}});
        Some(json!({"metadata": metadata, "webhooks": webhooks}))
    }

    fn record(&self) -> SuspensionRecord {
        self.record_text().and_then(SuspensionRecord::parse).unwrap_or_default()
    }

    fn record_text(&self) -> Option<&str> {
        self.object["metadata"]["annotations"][SUSPENSION_ANNOTATION].as_str()
    }
}

/// Whether the API server skips `webhook` because it is suspended.
pub(super) fn is_suspended(webhook: &Value) -> bool {
    items(&webhook["matchConditions"]).contains(&json!(suspending_condition()))
}

/// The `name` of a webhook, of a match condition or of an object's metadata.
pub(super) fn name_of(value: &Value) -> &str {
    value["name"].as_str().unwrap_or_default()
}

/// The items of a list. The API server leaves out a list that is empty.
pub(super) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// The webhook's match conditions, without the suspension's, even if someone has changed that one's expression.
fn own_conditions(webhook: &Value) -> Vec<Value> {
    let suspending = suspending_condition().name;
    items(&webhook["matchConditions"]).iter().filter(|condition| name_of(condition) != suspending).cloned().collect()
}

/// The most match conditions that the API server allows on one webhook.
const MAX_CONDITIONS: usize = 64;

#[cfg(test)]
mod tests {
    use super::*;

    fn configuration(webhooks: Value) -> Configuration {
        let object = json!({"metadata": {"name": "c", "resourceVersion": "7"}, "webhooks": webhooks});
        Configuration { kind: Kind::ValidatingWebhookConfiguration, object }
    }

    fn author(by: Option<&str>) -> Author {
        Author { by: by.map(Into::into), from: "root@cp-0".into(), at: "T".into() }
    }

    /// The configuration after `patch`. A patch has every field that these tests look at.
    fn after(patch: Option<Value>) -> Configuration {
        Configuration { kind: Kind::ValidatingWebhookConfiguration, object: patch.unwrap() }
    }

    fn conditions(names: impl IntoIterator<Item = usize>) -> Value {
        names.into_iter().map(|name| json!({"name": name.to_string(), "expression": "true"})).collect()
    }

    #[test]
    fn the_stored_form_of_a_suspension_is_as_documented() {
        let original = configuration(json!([{"name": "w", "matchConditions": conditions([1]), "newField": 1}]));
        let record =
            r#"{"w":{"by":"alice","from":"root@cp-0","at":"T","matchConditions":[{"name":"1","expression":"true"}]}}"#;
        let suspending = json!({"name": "hookway.dev/suspended", "expression": "false"});
        assert_eq!(
            original.suspending(|_| true, &author(Some("alice"))).unwrap(),
            json!({
                "metadata": {"resourceVersion": "7", "annotations": {"hookway.dev/suspended": record}},
                "webhooks": [{"name": "w", "matchConditions": [conditions([1])[0], suspending], "newField": 1}],
            })
        );
    }

    #[test]
    fn resuming_restores_a_list_of_any_length() {
        for length in [0, 1, 63, 64] {
            let original = configuration(json!([{"name": "w", "matchConditions": conditions(0..length)}]));
            let suspended = after(original.suspending(|_| true, &author(None)));
            assert!(is_suspended(&suspended.webhooks()[0]));
            assert!(items(&suspended.webhooks()[0]["matchConditions"]).len() <= MAX_CONDITIONS);
            let resumed = after(suspended.resuming(|_| true));
            assert_eq!(resumed.webhooks(), original.webhooks());
            assert_eq!(resumed.record_text(), None);
        }
    }

    #[test]
    fn resuming_keeps_what_others_added_and_removed() {
        let original = configuration(json!([{"name": "w", "matchConditions": conditions([1])}]));
        let mut suspended = after(original.suspending(|_| true, &author(None)));
        suspended.object["webhooks"][0]["matchConditions"][0] = conditions([2])[0].clone();
        assert_eq!(after(suspended.resuming(|_| true)).webhooks()[0]["matchConditions"], conditions([2]));
    }

    #[test]
    fn each_webhook_keeps_the_entry_of_whoever_suspended_it_first() {
        let original = configuration(json!([{"name": "a"}, {"name": "b"}]));
        let first = after(original.suspending(|name| name == "a", &author(Some("alice"))));
        let second = after(first.suspending(|_| true, &author(Some("bob"))));
        assert_eq!(second.suspending(|_| true, &author(Some("carol"))), None);
        let user = |found: &Configuration, index: usize| found.suspension_of(&found.webhooks()[index])?.by;
        assert_eq!([user(&second, 0), user(&second, 1)], [Some("alice".into()), Some("bob".into())]);
        let resumed = after(second.resuming(|name| name == "a"));
        assert_eq!([user(&resumed, 0), user(&resumed, 1)], [None, Some("bob".into())]);
    }

    #[test]
    fn resuming_what_is_not_suspended_writes_nothing() {
        assert_eq!(configuration(json!([{"name": "w"}])).resuming(|_| true), None);
    }

    #[test]
    fn a_damaged_record_does_not_prevent_resuming() {
        for text in ["{", r#"{"w": 7}"#, r#"{"w": {"matchConditions": "x"}, "deleted": {}}"#] {
            let mut damaged = configuration(json!([{"name": "w", "matchConditions": [suspending_condition()]}]));
            damaged.object["metadata"]["annotations"] = json!({SUSPENSION_ANNOTATION: text});
            assert_eq!(damaged.naming_user(&author(None), "alice"), None);
            let resumed = after(damaged.resuming(|_| true));
            assert!(!is_suspended(&resumed.webhooks()[0]) && resumed.record_text().is_none(), "{text}");
        }
    }
}

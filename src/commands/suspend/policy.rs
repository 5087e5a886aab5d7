//! Saying which policy a webhook enforces, as far as its configuration shows that.

use hookway_cluster::Kind;
use serde_json::Value;

use super::configuration::{items, name_of};

/// The lines that say what is lost while `webhook`, of a configuration of this `kind`, is suspended.
pub(super) fn describe_loss(kind: Kind, webhook: &Value) -> Vec<String> {
    let rules = items(&webhook["rules"]);
    if rules.is_empty() {
        return vec!["It has no rules, so it was not being called.".into()];
    }
    let action = if kind == Kind::MutatingWebhookConfiguration { "change or refuse" } else { "refuse" };
    let mut lines = vec![format!("Its policy is not enforced while it is suspended. It cannot {action}:")];
    lines.extend(rules.iter().map(|rule| format!("  {}", describe_rule(rule))));
    for (field, what) in [("namespaceSelector", "in namespaces"), ("objectSelector", "for objects")] {
        let requirements = describe_selector(&webhook[field]);
        if !requirements.is_empty() {
            lines.push(format!("  {what} with the labels {}", requirements.join(", ")));
        }
    }
    let conditions: Vec<_> = items(&webhook["matchConditions"]).iter().map(name_of).collect();
    if !conditions.is_empty() {
        lines.push(format!("  where these matchConditions hold: {}", conditions.join(", ")));
    }
    lines
}

/// Describes a rule as in `CREATE, UPDATE of pods, deployments.apps`.
fn describe_rule(rule: &Value) -> String {
    let operations = texts(&rule["operations"]);
    let operations = if operations.contains(&"*") { "any write".into() } else { operations.join(", ") };
    let mut resources = Vec::new();
    for group in texts(&rule["apiGroups"]) {
        resources.extend(texts(&rule["resources"]).into_iter().map(|resource| describe_resource(group, resource)));
    }
    format!("{operations} of {}", resources.join(", "))
}

fn describe_resource(group: &str, resource: &str) -> String {
    let everything = match resource {
        "*" => Some("every resource"),
        "*/*" => Some("every resource and subresource"),
        _ => None,
    };
    match (everything, group) {
        (Some(everything), "*") => everything.into(),
        (Some(everything), "") => format!("{everything} in the core group"),
        (Some(everything), _) => format!("{everything} in {group}"),
        (None, "*") => format!("{resource} in any group"),
        (None, "") => resource.into(),
        (None, _) => format!("{resource}.{group}"),
    }
}

/// The requirements of a label selector, each as kubectl's `-l` takes it.
fn describe_selector(selector: &Value) -> Vec<String> {
    let labels = selector["matchLabels"].as_object().into_iter().flatten();
    let labels = labels.map(|(key, value)| format!("{key}={}", value.as_str().unwrap_or_default()));
    let expressions = items(&selector["matchExpressions"]).iter().map(|expression| {
        let key = expression["key"].as_str().unwrap_or_default();
        match expression["operator"].as_str().unwrap_or_default() {
            "Exists" => key.into(),
            "DoesNotExist" => format!("!{key}"),
            operator => format!("{key} {} ({})", operator.to_lowercase(), texts(&expression["values"]).join(",")),
        }
    });
    labels.chain(expressions).collect()
}

fn texts(list: &Value) -> Vec<&str> {
    items(list).iter().filter_map(Value::as_str).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_loss_names_the_operations_the_resources_and_the_selectors() {
        let webhook = json!({
            "rules": [
                {"operations": ["CREATE", "UPDATE"], "apiGroups": [""], "resources": ["pods", "pods/exec"]},
                {"operations": ["*"], "apiGroups": ["apps"], "resources": ["*"]},
            ],
            "namespaceSelector": {"matchExpressions": [{"key": "tier", "operator": "NotIn", "values": ["a", "b"]}]},
            "objectSelector": {},
        });
        assert_eq!(
            describe_loss(Kind::MutatingWebhookConfiguration, &webhook),
            [
                "Its policy is not enforced while it is suspended. It cannot change or refuse:",
                "  CREATE, UPDATE of pods, pods/exec",
                "  any write of every resource in apps",
                "  in namespaces with the labels tier notin (a,b)",
            ]
        );
    }
}

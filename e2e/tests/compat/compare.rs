//! Finds what a release had and this tree has lost. Additions are not differences.

use serde_json::{Value, json};

/// Each place at which `current` lacks or contradicts `released`.
pub(super) fn losses(released: &Value, current: &Value) -> Vec<String> {
    losses_at("", released, current)
}

#[track_caller]
pub(super) fn assert_nothing_lost(released: &Value, current: &Value) {
    let lost = losses(released, current);
    assert!(lost.is_empty(), "this differs from the release:\n{}", lost.join("\n"));
}

fn losses_at(path: &str, released: &Value, current: &Value) -> Vec<String> {
    match (released, current) {
        (Value::Object(released), Value::Object(current)) => released
            .iter()
            .flat_map(|(key, value)| match current.get(key) {
                Some(now) => losses_at(&format!("{path}.{key}"), value, now),
                None => vec![format!("{path}.{key} is gone")],
            })
            .collect(),
        (Value::Array(released), Value::Array(current)) if released.len() == current.len() => (0..released.len())
            .flat_map(|index| losses_at(&format!("{path}[{index}]"), &released[index], &current[index]))
            .collect(),
        _ if released == current => Vec::new(),
        _ => vec![format!("{path} was {released}, and is {current}")],
    }
}

#[test]
fn a_new_key_is_no_loss() {
    assert!(losses(&json!({"a": [{"b": 1}]}), &json!({"a": [{"b": 1, "c": 2}], "d": 3})).is_empty());
}

#[test]
fn each_lost_key_item_and_value_is_named() {
    let released = json!({"key": null, "items": [1, 2], "nested": [{"value": 1}]});
    let current = json!({"items": [1], "nested": [{"value": "1"}]});
    let mut lost = losses(&released, &current);
    lost.sort();
    assert_eq!(lost, [".items was [1,2], and is [1]", ".key is gone", r#".nested[0].value was 1, and is "1""#]);
}

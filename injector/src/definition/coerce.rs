//! Giving loosely typed scalars the types that Kubernetes wants.
//!
//! A patch that the API server cannot decode fails the pod even under `Ignore`, so types are settled here.

use hookway_base::yaml;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_path_to_error::Segment;

/// Changes `value` until it reads as a `T`: a number becomes text where text is wanted, and text such as `0644` or
/// `yes` becomes what it spells. No field is added or dropped. An error gives the path of what cannot be made to fit.
pub(crate) fn conform<T: DeserializeOwned>(value: &mut Value) -> Result<(), String> {
    let mut last_changed = None;
    for _ in 0..MAX_CHANGES {
        let Err(error) = serde_path_to_error::deserialize::<_, T>(&*value) else { return Ok(()) };
        let (path, problem) = (error.path().to_string(), error.inner().to_string());
        let at = error.path().iter().try_fold(&mut *value, |value, segment| match segment {
            Segment::Seq { index } => value.get_mut(*index),
            Segment::Map { key } => value.get_mut(key),
            Segment::Enum { .. } | Segment::Unknown => None,
        });
        match at.filter(|_| last_changed.as_ref() != Some(&path)).and_then(|at| Some((other_type(at)?, at))) {
            Some((changed, at)) => *at = changed,
            None if problem.contains("expected a string") => {
                return Err(format!("{path}: {problem}; put text in quotes"));
            }
            None => return Err(format!("{path}: {problem}")),
        }
        last_changed = Some(path);
    }
    Err(format!("over {MAX_CHANGES} values have the wrong type; put numbers that are meant as text in quotes"))
}

/// A fraction is left out: `1.10` has already lost its last digit.
fn other_type(value: &Value) -> Option<Value> {
    match value {
        Value::Bool(flag) => Some(flag.to_string().into()),
        Value::Number(number) if !number.is_f64() => Some(number.to_string().into()),
        Value::String(text)
            if text.len() < 24 && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') =>
        {
            yaml::documents::<Value>(text).ok()?.pop().filter(|spelled| spelled.is_number() || spelled.is_boolean())
        }
        _ => None,
    }
}

const MAX_CHANGES: usize = 200;

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::PodSpec;
    use serde_json::json;

    use super::*;

    #[test]
    fn scalars_take_the_type_of_their_field() {
        let spec = |argument, mode, flag| json!({"containers": [{"args": [argument, "yes"], "tty": flag, "new": "1"}], "volumes": [{"secret": {"defaultMode": mode}}]});
        let mut loose = spec(json!(8080), json!("0644"), json!("yes"));
        conform::<PodSpec>(&mut loose).unwrap();
        assert_eq!(loose, spec(json!("8080"), json!(420), json!(true)));

        let error = |mut spec| conform::<PodSpec>(&mut spec).unwrap_err();
        assert!(error(spec(json!(1.10), json!(1), json!(true))).ends_with("put text in quotes"));
        assert!(error(spec(json!("a"), json!("{a: 1}"), json!(true))).starts_with("volumes[0].secret.defaultMode: "));
    }
}

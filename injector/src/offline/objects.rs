//! Finding the objects in a file of manifests, and the pods in an object.

use serde_json::Value;

/// A pod or a pod template inside an object.
pub(super) struct PodLocation {
    /// The JSON pointer from the object to the pod.
    pub(super) pointer: String,
    /// Whether the pod is where Kubernetes' own kinds have theirs.
    pub(super) is_in_usual_place: bool,
}

/// Returns each object in `document` with its kind, looking inside arrays and lists.
///
/// An item of a typed list such as a PodList has no kind of its own, and takes `implied_kind` from the list.
pub(super) fn flatten_lists<'a>(document: &'a mut Value, implied_kind: &str) -> Vec<(String, &'a mut Value)> {
    let kind = document["kind"].as_str().unwrap_or(implied_kind).to_owned();
    if let Some(item_kind) = kind.strip_suffix("List")
        && document["items"].is_array()
    {
        return flatten_lists(&mut document["items"], item_kind);
    }
    match document {
        Value::Array(items) => items.iter_mut().flat_map(|item| flatten_lists(item, &kind)).collect(),
        object => vec![(kind, object)],
    }
}

/// Finds the pods in an object of any kind by their shape, so that custom resources work too.
pub(super) fn find_pods(object: &Value, kind: &str) -> Vec<PodLocation> {
    let mut pointers = Vec::new();
    if kind == "Pod" {
        pointers.extend(is_pod(object).then(String::new));
    } else {
        search(object, "", &mut pointers);
    }
    let locate = |pointer: String| PodLocation { is_in_usual_place: USUAL_PLACES.contains(&&*pointer), pointer };
    pointers.into_iter().map(locate).collect()
}

pub(super) fn is_pod(value: &Value) -> bool {
    value["spec"]["containers"].is_array()
}

/// Appends the pointer to each pod below `value`, which is at `pointer`.
fn search(value: &Value, pointer: &str, found: &mut Vec<String>) {
    let fields =
        value.as_object().into_iter().flatten().map(|(key, child)| (key.replace('~', "~0").replace('/', "~1"), child));
    let items = value.as_array().into_iter().flatten().enumerate().map(|(index, child)| (index.to_string(), child));
    for (token, child) in fields.chain(items) {
        let pointer = format!("{pointer}/{token}");
        if is_pod(child) {
            found.push(pointer);
        } else {
            search(child, &pointer, found);
        }
    }
}

const USUAL_PLACES: [&str; 4] = ["", "/spec/template", "/spec/jobTemplate/spec/template", "/template"];

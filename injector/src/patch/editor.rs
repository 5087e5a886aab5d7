//! Changing a JSON document while recording the change as an RFC 6902 patch.

use serde::Serialize;
use serde_json::Value;

/// Each operation is made against the document as the earlier ones left it, so the patch always applies.
pub(crate) struct PatchEditor {
    document: Value,
    /// The text of the operations so far, without its closing bracket.
    patch: PatchText,
}

/// An RFC 6902 patch as JSON, which is how a reply needs it.
pub(crate) type PatchText = Vec<u8>;

impl PatchEditor {
    pub(crate) fn new(document: Value) -> Self {
        let mut patch = Vec::with_capacity(1000);
        patch.push(b'[');
        Self { document, patch }
    }

    /// The value at a JSON pointer that needs no escapes. Null if there is none.
    pub(crate) fn get(&self, path: &str) -> &Value {
        path.split('/').skip(1).fold(&self.document, |value, step| match value {
            Value::Array(items) => step.parse().ok().and_then(|index: usize| items.get(index)).unwrap_or(&Value::Null),
            value => &value[step],
        })
    }

    pub(crate) fn items(&self, path: &str) -> &[Value] {
        self.get(path).as_array().map_or(&[], Vec::as_slice)
    }

    /// Sets `key` in the object at `parent`, making that object if it is absent or null.
    pub(crate) fn set(&mut self, parent: &str, key: &str, value: Value) {
        match find(&mut self.document, parent) {
            Some(Value::Object(fields)) if fields.get(key) == Some(&value) => {}
            Some(Value::Object(fields)) => {
                let step = key.replace('~', "~0").replace('/', "~1");
                record(&mut self.patch, parent, &step, Some(&value));
                fields.insert(key.into(), value);
            }
            _ => self.create(parent, Value::from_iter([(key, value)])),
        }
    }

    /// Adds to the end of the list at `path`, making that list if it is absent or null.
    pub(crate) fn push(&mut self, path: &str, value: &Value) {
        self.insert(path, None, value, Value::clone);
    }

    /// The same, before `index` if there is one. The document needs only the part of `value` that will be read again.
    pub(crate) fn insert(&mut self, path: &str, index: Option<usize>, value: &Value, part: fn(&Value) -> Value) {
        let Some(Value::Array(items)) = find(&mut self.document, path) else {
            return self.create(path, vec![value.clone()].into());
        };
        let index = index.filter(|index| *index < items.len());
        record(&mut self.patch, path, index.map(|index| index.to_string()).as_deref().unwrap_or("-"), Some(value));
        items.insert(index.unwrap_or(items.len()), part(value));
    }

    /// Removes the items of the list at `path` that are `unwanted`.
    pub(crate) fn remove_where(&mut self, path: &str, unwanted: impl Fn(&Value) -> bool) {
        let Some(Value::Array(items)) = find(&mut self.document, path) else { return };
        for index in (0..items.len()).rev() {
            if unwanted(&items[index]) {
                record(&mut self.patch, path, &index.to_string(), None);
                items.remove(index);
            }
        }
    }

    /// The document, and the patch that makes it.
    pub(crate) fn finish(mut self) -> (Value, PatchText) {
        self.patch.push(b']');
        (self.document, self.patch)
    }

    fn create(&mut self, path: &str, value: Value) {
        if let Some((parent, key)) = path.rsplit_once('/') {
            self.set(parent, key, value);
        }
    }
}

/// `Value::pointer_mut` makes two strings for each step, to undo escapes.
fn find<'a>(document: &'a mut Value, path: &str) -> Option<&'a mut Value> {
    path.split('/').skip(1).try_fold(document, |value, step| match value {
        Value::Array(items) => items.get_mut(step.parse::<usize>().ok()?),
        value => value.get_mut(step),
    })
}

/// Adds `value` at `step` under `parent`. With none, removes what is there.
fn record(patch: &mut PatchText, parent: &str, step: &str, value: Option<&Value>) {
    #[derive(Serialize)]
    struct Operation<'a> {
        op: &'a str,
        path: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        value: Option<&'a Value>,
    }
    if patch.len() > 1 {
        patch.push(b',');
    }
    let op = if value.is_some() { "add" } else { "remove" };
    // Neither a Vec nor a Value can make this fail.
    let _ = serde_json::to_writer(patch, &Operation { op, path: [parent, "/", step].concat(), value });
}

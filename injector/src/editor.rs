//! Changing a JSON document while recording the change as an RFC 6902 patch.

use serde_json::{Value, json};

/// Each operation is made against the document as the earlier ones left it, so the patch always applies.
pub(crate) struct Editor {
    document: Value,
    operations: Vec<Value>,
}

impl Editor {
    pub(crate) fn new(document: Value) -> Self {
        Self { document, operations: Vec::new() }
    }

    /// The value at a JSON pointer. Null if there is none.
    pub(crate) fn get(&self, path: &str) -> &Value {
        self.document.pointer(path).unwrap_or(&Value::Null)
    }

    pub(crate) fn items(&self, path: &str) -> &[Value] {
        self.get(path).as_array().map_or(&[], Vec::as_slice)
    }

    /// Sets `key` in the object at `parent`, making that object if it is absent or null.
    pub(crate) fn set(&mut self, parent: &str, key: &str, value: Value) {
        match self.document.pointer_mut(parent) {
            Some(Value::Object(fields)) if fields.get(key) == Some(&value) => {}
            Some(Value::Object(fields)) => {
                let path = format!("{parent}/{}", key.replace('~', "~0").replace('/', "~1"));
                self.operations.push(json!({"op": "add", "path": path, "value": value}));
                fields.insert(key.into(), value);
            }
            _ => self.create(parent, json!({key: value})),
        }
    }

    /// Adds to the list at `path`, before `index` or else at its end, making that list if it is absent or null.
    pub(crate) fn insert(&mut self, path: &str, index: Option<usize>, value: Value) {
        let Some(Value::Array(items)) = self.document.pointer_mut(path) else {
            return self.create(path, json!([value]));
        };
        let index = index.filter(|index| *index < items.len());
        let place = index.map_or("-".into(), |index| index.to_string());
        self.operations.push(json!({"op": "add", "path": format!("{path}/{place}"), "value": value}));
        items.insert(index.unwrap_or(items.len()), value);
    }

    /// Removes the items of the list at `path` that are `unwanted`.
    pub(crate) fn remove_where(&mut self, path: &str, unwanted: impl Fn(&Value) -> bool) {
        let Some(Value::Array(items)) = self.document.pointer_mut(path) else { return };
        for index in (0..items.len()).rev() {
            if unwanted(&items[index]) {
                self.operations.push(json!({"op": "remove", "path": format!("{path}/{index}")}));
                items.remove(index);
            }
        }
    }

    /// The document, and the patch that makes it.
    pub(crate) fn finish(self) -> (Value, Vec<Value>) {
        (self.document, self.operations)
    }

    fn create(&mut self, path: &str, value: Value) {
        if let Some((parent, key)) = path.rsplit_once('/') {
            self.set(parent, key, value);
        }
    }
}

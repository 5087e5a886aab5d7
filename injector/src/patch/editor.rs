//! Editing a JSON document while recording the edits as an RFC 6902 patch.
//!
//! Every `pointer` here is a JSON pointer (RFC 6901) that needs no escapes.

use serde::Serialize;
use serde_json::Value;

use crate::pod;

/// An RFC 6902 patch as JSON text. A reply needs it in that form, so no `Value` is built for the operations.
pub(crate) type PatchText = Vec<u8>;

/// A JSON document together with the patch that describes the edits made to it.
///
/// Each operation is made against the document as the earlier ones left it, so the patch always applies.
pub(crate) struct PatchEditor {
    document: Value,
    /// The operations so far, without the closing bracket.
    patch: PatchText,
}

impl PatchEditor {
    pub(crate) fn new(document: Value) -> Self {
        let mut patch = Vec::with_capacity(1000);
        patch.push(b'[');
        Self { document, patch }
    }

    /// Sets `key` in the object at `parent`. If that object is absent or null, it is created.
    pub(crate) fn set(&mut self, parent: &str, key: &str, value: Value) {
        let Some(Value::Object(fields)) = find_mut(&mut self.document, parent) else {
            return self.create(parent, [(key, value)].into_iter().collect());
        };
        if fields.get(key) != Some(&value) {
            let escaped_key = key.replace('~', "~0").replace('/', "~1");
            PatchOperation::add(parent, &escaped_key, &value).append_to(&mut self.patch);
            fields.insert(key.into(), value);
        }
    }

    /// Returns the edited document and the complete patch.
    pub(crate) fn finish(mut self) -> (Value, PatchText) {
        self.patch.push(b']');
        (self.document, self.patch)
    }

    /// The value at `pointer`, or null if there is none.
    pub(crate) fn get(&self, pointer: &str) -> &Value {
        pointer.split('/').skip(1).fold(&self.document, |value, token| match value {
            Value::Array(items) => token.parse().ok().and_then(|index: usize| items.get(index)).unwrap_or(&Value::Null),
            value => &value[token],
        })
    }

    /// The items of the list at `pointer`. There are none if it is not a list.
    pub(super) fn items(&self, pointer: &str) -> &[Value] {
        pod::items(self.get(pointer))
    }

    /// Appends `value` to the list at `pointer`. If that list is absent or null, it is created.
    pub(super) fn push(&mut self, pointer: &str, value: &Value) {
        self.insert(pointer, None, value, Value::clone);
    }

    /// Inserts `value` before `index` in the list at `pointer`, or at the end if there is no such index. If the list is
    /// absent or null, it is created.
    ///
    /// The patch gets all of `value`. The document gets the result of `copy`, which may leave out whatever will not be
    /// read again.
    pub(super) fn insert(&mut self, pointer: &str, index: Option<usize>, value: &Value, copy: fn(&Value) -> Value) {
        let Some(Value::Array(items)) = find_mut(&mut self.document, pointer) else {
            return self.create(pointer, vec![value.clone()].into());
        };
        match index {
            Some(index) if index < items.len() => {
                PatchOperation::add(pointer, &index.to_string(), value).append_to(&mut self.patch);
                items.insert(index, copy(value));
            }
            _ => {
                PatchOperation::add(pointer, "-", value).append_to(&mut self.patch);
                items.push(copy(value));
            }
        }
    }

    /// Replaces the item at `index` in the list at `pointer`.
    pub(super) fn replace(&mut self, pointer: &str, index: usize, value: Value) {
        if let Some(item) = find_mut(&mut self.document, pointer).and_then(|list| list.get_mut(index))
            && *item != value
        {
            let operation =
                PatchOperation { op: "replace", ..PatchOperation::add(pointer, &index.to_string(), &value) };
            operation.append_to(&mut self.patch);
            *item = value;
        }
    }

    /// The size of the patch so far, in bytes.
    pub(super) fn patch_len(&self) -> usize {
        self.patch.len()
    }

    /// Removes the items that match `predicate` from the list at `pointer`.
    pub(super) fn remove_where(&mut self, pointer: &str, predicate: impl Fn(&Value) -> bool) {
        let Some(Value::Array(items)) = find_mut(&mut self.document, pointer) else { return };
        for index in (0..items.len()).rev() {
            if predicate(&items[index]) {
                PatchOperation::remove(pointer, &index.to_string()).append_to(&mut self.patch);
                items.remove(index);
            }
        }
    }

    /// Sets the value at `pointer`, and creates any of its parents that are missing.
    fn create(&mut self, pointer: &str, value: Value) {
        if let Some((parent, key)) = pointer.rsplit_once('/') {
            self.set(parent, key, value);
        }
    }
}

#[derive(Serialize)]
struct PatchOperation<'a> {
    op: &'static str,
    path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<&'a Value>,
}

impl<'a> PatchOperation<'a> {
    fn add(parent: &str, token: &str, value: &'a Value) -> Self {
        Self { op: "add", path: [parent, "/", token].concat(), value: Some(value) }
    }

    fn remove(parent: &str, token: &str) -> Self {
        Self { op: "remove", path: [parent, "/", token].concat(), value: None }
    }

    fn append_to(&self, patch: &mut PatchText) {
        if patch != b"[" {
            patch.push(b',');
        }
        // Serializing a `Value` into a `Vec` cannot fail.
        let _ = serde_json::to_writer(patch, self);
    }
}

/// Like `Value::pointer_mut`, but without the two strings that it allocates for each token in order to undo escapes.
fn find_mut<'a>(document: &'a mut Value, pointer: &str) -> Option<&'a mut Value> {
    pointer.split('/').skip(1).try_fold(document, |value, token| match value {
        Value::Array(items) => items.get_mut(token.parse::<usize>().ok()?),
        value => value.get_mut(token),
    })
}

//! Reading the fields of a kubeconfig as Go does: a null or an empty string is the same as no field at all.
//!
//! An error names the field, and never quotes its value, which may be a secret.

use std::path::{Component, Path, PathBuf};

use serde_json::Value;

/// A value in a kubeconfig, which may be absent.
#[derive(Clone, Copy)]
pub(super) struct Field<'a> {
    name: &'a str,
    /// The value with an unquoted `yes` taken for a boolean.
    resolved: &'a Value,
    /// The value with an unquoted `yes` left as text.
    as_written: &'a Value,
    /// The absolute path of the kubeconfig's directory.
    dir: &'a Path,
}

impl<'a> Field<'a> {
    pub(super) fn document(resolved: &'a Value, as_written: &'a Value, dir: &'a Path) -> Self {
        Self { name: "the document", resolved, as_written, dir }
    }

    pub(super) fn get(self, name: &'a str) -> Self {
        Self { name, resolved: &self.resolved[name], as_written: &self.as_written[name], ..self }
    }

    pub(super) fn value(self) -> &'a Value {
        self.resolved
    }

    pub(super) fn text(self) -> Result<Option<String>, String> {
        match self.as_written {
            Value::Null => Ok(None),
            Value::String(text) => Ok(Some(text.clone()).filter(|text| !text.is_empty())),
            Value::Bool(_) | Value::Number(_) => Ok(Some(self.as_written.to_string())),
            Value::Array(_) | Value::Object(_) => Err(self.must_be("a string")),
        }
    }

    pub(super) fn text_or_empty(self) -> Result<String, String> {
        Ok(self.text()?.unwrap_or_default())
    }

    pub(super) fn flag(self) -> Result<bool, String> {
        match self.resolved {
            Value::Null => Ok(false),
            Value::Bool(flag) => Ok(*flag),
            _ => Err(self.must_be("true or false, without quotes")),
        }
    }

    /// A file's path. A relative one starts at the kubeconfig's directory.
    pub(super) fn path(self) -> Result<Option<String>, String> {
        Ok(self.text()?.map(|path| resolve(self.dir, Path::new(&path)).to_string_lossy().into_owned()))
    }

    pub(super) fn items(self) -> Result<Vec<Self>, String> {
        let count = match self.resolved {
            Value::Null => 0,
            Value::Array(items) => items.len(),
            _ => return Err(self.must_be("a list")),
        };
        let item = |index| Self { resolved: &self.resolved[index], as_written: &self.as_written[index], ..self };
        Ok((0..count).map(item).collect())
    }

    pub(super) fn texts(self) -> Result<Vec<String>, String> {
        self.items()?.into_iter().map(Self::text_or_empty).collect()
    }

    /// This field if it is a mapping, or `None` if it is absent.
    pub(super) fn mapping(self) -> Result<Option<Self>, String> {
        match self.resolved {
            Value::Null => Ok(None),
            Value::Object(_) => Ok(Some(self)),
            _ => Err(self.must_be("a mapping")),
        }
    }

    /// Reads each value of a mapping with `read`, and collects the results by key.
    pub(super) fn entries<T, C>(self, read: impl Fn(Self) -> Result<T, String>) -> Result<C, String>
    where
        C: FromIterator<(String, T)>,
    {
        self.mapping()?;
        let keys = self.as_written.as_object().into_iter().flat_map(|mapping| mapping.keys());
        keys.map(|key| Ok((key.clone(), read(self.get(key))?))).collect()
    }

    fn must_be(self, kind: &str) -> String {
        format!("{} must be {kind}", self.name)
    }
}

/// Joins `path` to `dir`. Go removes each `..` without following symbolic links, so that reading is tried first.
fn resolve(dir: &Path, path: &Path) -> PathBuf {
    let joined = dir.join(path);
    let mut cleaned = PathBuf::new();
    for component in joined.components() {
        if component == Component::ParentDir {
            cleaned.pop();
        } else {
            cleaned.push(component);
        }
    }
    if path.is_relative() && cleaned.exists() { cleaned } else { joined }
}

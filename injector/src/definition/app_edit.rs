//! The items of `appContainers`, which change a pod's own containers.

use k8s_openapi::api::core::v1::{EnvFromSource, EnvVarSource, VolumeMount};
use serde::Deserialize;
use serde_json::{Map, Value};

/// What to add to some of a pod's own containers.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct AppEdit {
    pub(crate) names: Option<Vec<String>>,
    except: Vec<String>,
    pub(crate) env: Vec<VariableEdit>,
    pub(crate) env_from: Vec<Value>,
    pub(crate) volume_mounts: Vec<Value>,
}

/// An environment variable, and what to do if the container already has it.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct VariableEdit {
    pub(crate) name: String,
    pub(crate) value: Option<String>,
    value_from: Option<Value>,
    /// With `None`, the container keeps its value as with [`Merge::Keep`], but there is a warning.
    pub(crate) merge: Option<Merge>,
    separator: Option<String>,
    pub(crate) position: Option<super::Position>,
}

/// How a variable's value is combined with the one that the container already has.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Merge {
    Keep,
    Replace,
    Append,
    Prepend,
}

impl AppEdit {
    /// Whether the edit is for the container called `name`.
    pub(crate) fn applies_to(&self, name: &str) -> bool {
        let is_in = |list: &Vec<String>| list.iter().any(|listed| listed == name);
        self.names.as_ref().is_none_or(is_in) && !is_in(&self.except)
    }

    /// Checks the rules that the types of the fields do not express.
    pub(super) fn validate(&self) -> Result<(), String> {
        if self.names.is_some() && !self.except.is_empty() {
            return Err("it has both `names` and `except`; remove one".into());
        }
        for VariableEdit { name, value, value_from, merge, .. } in &self.env {
            if value_from.is_some() && value.is_some() {
                return Err(format!("{name} has both `value` and `valueFrom`; remove one"));
            }
            if value_from.is_some() && matches!(merge, Some(Merge::Append | Merge::Prepend)) {
                return Err(format!(
                    "{name} cannot append or prepend a `valueFrom`; put that in another variable with \
                     `position: first`, and refer to it as $(NAME)"
                ));
            }
        }
        Ok(())
    }
}

impl VariableEdit {
    /// The variable as an item of a container's `env`.
    pub(crate) fn to_env_var(&self) -> Value {
        let mut variable = Map::from_iter([("name".to_owned(), self.name.clone().into())]);
        variable.extend(self.value.clone().map(|value| ("value".to_owned(), value.into())));
        variable.extend(self.value_from.clone().map(|source| ("valueFrom".to_owned(), source)));
        variable.into()
    }

    /// Appends or prepends this variable's value to `own`, unless `own` already has it.
    pub(crate) fn joined_with(&self, own: &str) -> String {
        let added = self.value.as_deref().unwrap_or_default();
        let separator = self.separator.as_deref().unwrap_or(" ");
        let delimited = |text: &str| [separator, text, separator].concat();
        if added.is_empty() || delimited(own).contains(&delimited(added)) {
            own.into()
        } else if own.is_empty() {
            added.into()
        } else if self.merge == Some(Merge::Prepend) {
            [added, separator, own].concat()
        } else {
            [own, separator, added].concat()
        }
    }
}

/// The Kubernetes types of the fields of an [`AppEdit`].
#[derive(Deserialize)]
#[expect(dead_code, reason = "only the types of the fields are used")]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "an edit of the app's containers")]
pub(super) struct AppEditSchema {
    names: Option<Vec<String>>,
    except: Option<Vec<String>>,
    env: Option<Vec<VariableEditSchema>>,
    env_from: Option<Vec<EnvFromSource>>,
    volume_mounts: Option<Vec<VolumeMount>>,
}

#[derive(Deserialize)]
#[expect(dead_code, reason = "only the types of the fields are used")]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "an environment variable")]
struct VariableEditSchema {
    name: String,
    value: Option<String>,
    value_from: Option<EnvVarSource>,
    merge: Option<Merge>,
    separator: Option<String>,
    position: Option<super::Position>,
}

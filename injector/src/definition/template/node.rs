//! The compiled form of a template's document.

use serde_json::{Map, Value};

use super::engine::CompiledExpression;

/// One value of a template's document.
pub(super) enum TemplateNode {
    /// A scalar with no expression in it.
    Literal(Value),
    /// A string that is one `{{ … }}` and nothing else. It may yield a number or a boolean.
    Expression(CompiledExpression),
    /// Any other string with expressions or statements in it. It always yields a string.
    Text(String),
    List(Vec<Self>),
    Map(Vec<(String, Self)>),
    /// A mapping with a `$if` key. It yields `body` or nothing.
    If {
        condition: CompiledExpression,
        body: Box<Self>,
    },
    /// A list item with a `$for` key. It yields `body` once for each of `items`.
    For {
        variable: String,
        items: CompiledExpression,
        body: Box<Self>,
    },
}

impl TemplateNode {
    /// Returns this value with every `$if` and `$for` taken once and every expression left out, or `None` if the value
    /// is itself an expression.
    pub(super) fn skeleton(&self) -> Option<Value> {
        match self {
            Self::Literal(value) => Some(value.clone()),
            Self::Expression(_) | Self::Text(_) => None,
            Self::If { body, .. } | Self::For { body, .. } => body.skeleton(),
            Self::List(items) => Some(items.iter().filter_map(Self::skeleton).collect()),
            Self::Map(fields) => {
                let mut skeleton = Map::new();
                for (key, node) in fields {
                    let value = match node.skeleton() {
                        Some(value) => value,
                        // An item without a name is an error, so a computed name gets a placeholder.
                        None if key == "name" => "x".into(),
                        None => continue,
                    };
                    skeleton.insert(key.clone(), value);
                }
                Some(skeleton.into())
            }
        }
    }
}

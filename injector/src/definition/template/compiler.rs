//! Compiling the document of a template.

use hookway_base::yaml::PathSegment;
use minijinja::Environment;
use serde_json::{Map, Value};

use super::engine::{CompiledExpression, ENVIRONMENT, check_length, engine_error};
use super::node::TemplateNode;

/// Turns a parsed document into a tree of [`TemplateNode`]s.
pub(super) struct TemplateCompiler<'a> {
    /// Receives the compiled form of each [`TemplateNode::Text`].
    pub(super) texts: Environment<'static>,
    /// The path of the value that is being compiled. After an error, it leads to the faulty value.
    pub(super) path: Vec<PathSegment<'a>>,
}

impl<'a> TemplateCompiler<'a> {
    pub(super) fn new() -> Self {
        Self { texts: ENVIRONMENT.clone(), path: Vec::new() }
    }

    /// Compiles `value` and everything in it. This must run on a deep stack.
    pub(super) fn compile(&mut self, value: &'a Value) -> Result<TemplateNode, String> {
        match value {
            Value::String(text) => self.compile_text(text),
            Value::Object(fields) => self.compile_map(fields),
            Value::Array(items) => {
                let mut nodes = Vec::new();
                for (index, item) in items.iter().enumerate() {
                    nodes.push(self.within(PathSegment::Index(index), |compiler| compiler.compile(item))?);
                }
                Ok(TemplateNode::List(nodes))
            }
            literal => Ok(TemplateNode::Literal(literal.clone())),
        }
    }

    /// Compiles a mapping, and wraps it in the nodes for its `$if` and `$for`.
    fn compile_map(&mut self, fields: &'a Map<String, Value>) -> Result<TemplateNode, String> {
        let is_list_item = matches!(self.path.last(), Some(PathSegment::Index(_)));
        let replacement = fields.get("$value");
        let ordinary_fields = fields.iter().filter(|(key, _)| !matches!(key.as_str(), "$if" | "$for" | "$value"));
        for (key, _) in ordinary_fields.clone() {
            if key.starts_with('$') || key.contains("{{") || replacement.is_some() {
                self.path.push(PathSegment::Key(key));
                return Err(format!(
                    "the key {key:?} cannot be here: keys are never filled in, and `$value` stands alone with `$if` \
                     and `$for`"
                ));
            }
        }

        let mut node = match replacement {
            Some(value) => self.within(PathSegment::Key("$value"), |compiler| compiler.compile(value))?,
            None => {
                let mut nodes = Vec::new();
                for (key, value) in ordinary_fields {
                    nodes.push((key.clone(), self.within(PathSegment::Key(key), |compiler| compiler.compile(value))?));
                }
                TemplateNode::Map(nodes)
            }
        };
        if let Some(condition) = fields.get("$if") {
            node = self.within(PathSegment::Key("$if"), |_| compile_if(condition, node))?;
        }
        if let Some(clause) = fields.get("$for") {
            node = self.within(PathSegment::Key("$for"), |_| compile_for(clause, node, is_list_item))?;
        }
        Ok(node)
    }

    fn compile_text(&mut self, text: &str) -> Result<TemplateNode, String> {
        if !text.contains("{{") && !text.contains("{%") {
            return Ok(TemplateNode::Literal(text.into()));
        }
        // If this fails, the text is compiled as a whole below, which reports any error.
        if let Some(expression) = sole_expression(text).and_then(|source| CompiledExpression::compile(source).ok()) {
            return Ok(TemplateNode::Expression(expression));
        }
        check_length(text)?;
        self.texts.add_template_owned(text.to_owned(), text.to_owned()).map_err(|error| engine_error(text, &error))?;
        Ok(TemplateNode::Text(text.into()))
    }

    /// Runs `compile` with `segment` added to the path. An error leaves the segment there.
    fn within(
        &mut self,
        segment: PathSegment<'a>,
        compile: impl FnOnce(&mut Self) -> Result<TemplateNode, String>,
    ) -> Result<TemplateNode, String> {
        self.path.push(segment);
        let node = compile(self)?;
        self.path.pop();
        Ok(node)
    }
}

fn compile_if(condition: &Value, body: TemplateNode) -> Result<TemplateNode, String> {
    let source = condition.as_str().map_or_else(|| condition.to_string(), Into::into);
    let condition = CompiledExpression::compile(sole_expression(&source).unwrap_or(&source))?;
    Ok(TemplateNode::If { condition, body: body.into() })
}

fn compile_for(clause: &Value, body: TemplateNode, is_list_item: bool) -> Result<TemplateNode, String> {
    let is_identifier = |name: &str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    match clause.as_str().and_then(|text| text.split_once(" in ")) {
        Some((variable, source)) if is_list_item && is_identifier(variable) => Ok(TemplateNode::For {
            variable: variable.into(),
            items: CompiledExpression::compile(source)?,
            body: body.into(),
        }),
        _ => Err("`$for: NAME in EXPRESSION` repeats an item of a list".into()),
    }
}

/// Returns what is between the braces, if `text` is one `{{ … }}` without whitespace control and nothing else.
fn sole_expression(text: &str) -> Option<&str> {
    text.strip_prefix("{{")?.strip_suffix("}}").filter(|inner| !inner.contains("{{") && !inner.starts_with(['-', '+']))
}

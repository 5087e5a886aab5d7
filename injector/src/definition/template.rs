//! Filling in a definition for one pod.
//!
//! Expressions are evaluated inside the values of YAML that has already been parsed, and each gives one scalar. So
//! nothing that a pod says can add a key or an item, however it is quoted.

use std::cell::{Cell, OnceCell};
use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use hookway_base::yaml::PathSegment;
use minijinja::value::{Serde, ValueKind};
use minijinja::{AutoEscape, Environment, Expression, UndefinedBehavior};
use serde_json::{Map, Value};

use super::source::{DocumentSource, with_line};

pub(super) struct Template {
    root: TemplateNode,
    /// Holds each [`TemplateNode::Text`], compiled, under its own source.
    texts: Environment<'static>,
}

enum TemplateNode {
    Literal(Value),
    /// A value that is one `{{ … }}` and nothing else, and so may be a number.
    Expression(CompiledExpression),
    Text(String),
    List(Vec<Self>),
    Map(Vec<(String, Self)>),
    If(CompiledExpression, Box<Self>),
    For(String, CompiledExpression, Box<Self>),
}

struct CompiledExpression {
    source: String,
    compiled: Expression<'static, 'static>,
}

/// What a pod's templates can see, and what they may spend.
pub(crate) struct TemplateContext<'a> {
    pod: &'a Value,
    namespace: &'a str,
    values: &'a minijinja::Value,
    /// Made on first use, since most definitions are no templates.
    variables: OnceCell<(Variables, Instant)>,
    spent: Cell<usize>,
}

type Variables = BTreeMap<String, minijinja::Value>;

impl Template {
    pub(super) fn compile(document: &Value, source: Option<DocumentSource<'_>>) -> Result<Self, String> {
        let mut compiler = TemplateCompiler { texts: ENVIRONMENT.clone(), path: Vec::new() };
        match with_deep_stack(|| compiler.compile(document))? {
            Ok(root) => Ok(Self { root, texts: compiler.texts }),
            Err(problem) => Err(with_line(problem, source, &compiler.path)),
        }
    }

    /// The document with every condition met and every expression left out: what can be checked without a pod.
    pub(super) fn skeleton(&self) -> Value {
        self.root.skeleton().unwrap_or_default()
    }

    pub(super) fn render(&self, context: &TemplateContext<'_>) -> Result<Value, String> {
        Ok(self.fill(&self.root, &context.variables().0, context)?.pop().unwrap_or_default())
    }

    /// No value for a condition that fails, and several for a repeat.
    fn fill(
        &self,
        node: &TemplateNode,
        scope: &Variables,
        context: &TemplateContext<'_>,
    ) -> Result<Vec<Value>, String> {
        context.spend(NODE_COST)?;
        let value = match node {
            TemplateNode::Literal(value) => value.clone(),
            TemplateNode::Expression(code) => {
                scalar(&code.eval(scope)?).map_err(|problem| fault(&code.source, problem))?
            }
            TemplateNode::Text(source) => {
                let text = self.texts.get_template(source).and_then(|text| text.render(scope.clone()));
                text.map_err(|error| fault(source, &describe(&error)))?.into()
            }
            TemplateNode::List(items) => {
                items.iter().map(|item| self.fill(item, scope, context)).collect::<Result<Vec<_>, _>>()?.concat().into()
            }
            TemplateNode::Map(fields) => {
                let mut filled = Map::new();
                for (key, node) in fields {
                    filled.extend(self.fill(node, scope, context)?.pop().map(|value| (key.clone(), value)));
                }
                filled.into()
            }
            TemplateNode::If(code, node) if code.eval(scope)?.is_true() => return self.fill(node, scope, context),
            TemplateNode::If(..) => return Ok(Vec::new()),
            TemplateNode::For(name, code, node) => {
                let (mut scope, mut values) = (scope.clone(), Vec::new());
                for item in code.eval(&scope)?.try_iter().map_err(|error| fault(&code.source, &describe(&error)))? {
                    scope.insert(name.clone(), item);
                    values.extend(self.fill(node, &scope, context)?);
                }
                return Ok(values);
            }
        };
        context.spend(value.as_str().map_or(0, str::len))?;
        Ok(vec![value])
    }
}

/// MiniJinja recurses once for each term of an expression, and an overflow would end the process.
pub(crate) fn with_deep_stack<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T, String> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(DEEP_STACK).spawn_scoped(scope, work);
        thread.map_err(|error| error.to_string())?.join().map_err(|_| "the template engine failed".into())
    })
}

impl TemplateNode {
    fn skeleton(&self) -> Option<Value> {
        match self {
            Self::Literal(value) => Some(value.clone()),
            Self::Expression(_) | Self::Text(_) => None,
            Self::If(_, node) | Self::For(_, _, node) => node.skeleton(),
            Self::List(items) => Some(items.iter().filter_map(Self::skeleton).collect()),
            Self::Map(fields) => {
                let field = |(key, node): &(String, Self)| {
                    Some((key.clone(), node.skeleton().or_else(|| (key == "name").then(|| "x".into()))?))
                };
                Some(fields.iter().filter_map(field).collect::<Map<_, _>>().into())
            }
        }
    }
}

impl<'a> TemplateContext<'a> {
    pub(crate) fn new(pod: &'a Value, namespace: &'a str, values: &'a minijinja::Value) -> Self {
        Self { pod, namespace, values, variables: OnceCell::new(), spent: Cell::new(0) }
    }

    fn variables(&self) -> &(Variables, Instant) {
        self.variables.get_or_init(|| {
            let (metadata, spec) = (&self.pod["metadata"], &self.pod["spec"]);
            let map = |value: &Value| Serde(value.as_object().cloned().unwrap_or_default()).into();
            let containers = spec["containers"].as_array().into_iter().flatten();
            let ports: Vec<_> =
                containers.flat_map(|container| container["ports"].as_array().into_iter().flatten()).collect();
            let variables = [
                ("pod", Serde(self.pod).into()),
                ("annotations", map(&metadata["annotations"])),
                ("labels", map(&metadata["labels"])),
                ("ports", Serde(ports).into()),
                ("namespace", self.namespace.into()),
                ("serviceAccountName", crate::admission::partial_pod::service_account(spec).into()),
                ("values", self.values.clone()),
            ];
            (variables.map(|(name, value)| (name.to_owned(), value)).into(), Instant::now())
        })
    }

    /// Fuel bounds each expression. This bounds all of them together.
    fn spend(&self, bytes: usize) -> Result<(), String> {
        self.spent.set(self.spent.get() + bytes);
        if self.spent.get() > MAX_BYTES || self.variables().1.elapsed() > MAX_TIME {
            return Err(format!(
                "the template needs over {} KiB or {MAX_TIME:?}; make it repeat less",
                MAX_BYTES >> 10
            ));
        }
        Ok(())
    }
}

impl CompiledExpression {
    fn compile(source: &str) -> Result<Self, String> {
        check_length(source)?;
        let compiled = ENVIRONMENT
            .compile_expression_owned(source.to_owned())
            .map_err(|error| fault(source, &describe(&error)))?;
        Ok(Self { source: source.trim().into(), compiled })
    }

    fn eval(&self, scope: &Variables) -> Result<minijinja::Value, String> {
        self.compiled.eval(scope.clone()).map_err(|error| fault(&self.source, &describe(&error)))
    }
}

/// Turns a parsed document into a tree of [`TemplateNode`]s.
struct TemplateCompiler<'a> {
    texts: Environment<'static>,
    /// The path of the value that is being compiled. After an error, it leads to the faulty value.
    path: Vec<PathSegment<'a>>,
}

impl<'a> TemplateCompiler<'a> {
    fn compile(&mut self, value: &'a Value) -> Result<TemplateNode, String> {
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
        if let Some(code) = sole_expression(text).and_then(|source| CompiledExpression::compile(source).ok()) {
            return Ok(TemplateNode::Expression(code));
        }
        check_length(text)?;
        self.texts
            .add_template_owned(text.to_owned(), text.to_owned())
            .map_err(|error| fault(text, &describe(&error)))?;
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
    Ok(TemplateNode::If(CompiledExpression::compile(sole_expression(&source).unwrap_or(&source))?, body.into()))
}

fn compile_for(clause: &Value, body: TemplateNode, is_list_item: bool) -> Result<TemplateNode, String> {
    let is_identifier = |name: &str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    match clause.as_str().and_then(|text| text.split_once(" in ")) {
        Some((variable, source)) if is_list_item && is_identifier(variable) => {
            Ok(TemplateNode::For(variable.into(), CompiledExpression::compile(source)?, body.into()))
        }
        _ => Err("`$for: NAME in EXPRESSION` repeats an item of a list".into()),
    }
}

fn check_length(source: &str) -> Result<(), String> {
    let too_long =
        || fault(source, &format!("the value is over {} KiB; split it, or move it to the values", MAX_SOURCE >> 10));
    if source.len() > MAX_SOURCE { Err(too_long()) } else { Ok(()) }
}

fn sole_expression(text: &str) -> Option<&str> {
    text.strip_prefix("{{")?.strip_suffix("}}").filter(|inner| !inner.contains("{{") && !inner.starts_with(['-', '+']))
}

fn scalar(value: &minijinja::Value) -> Result<Value, &'static str> {
    match value.kind() {
        ValueKind::Undefined | ValueKind::None => Err("it has no value; give it one with `| default(…)`"),
        ValueKind::Bool => Ok(value.is_true().into()),
        ValueKind::Number | ValueKind::String => {
            Ok(value.as_i64().filter(|_| value.is_integer()).map_or_else(|| value.to_string().into(), Into::into))
        }
        _ => Err("it is a list or a mapping; use `$for`, `| join` or `| tojson`"),
    }
}

fn describe(error: &minijinja::Error) -> String {
    match (error.kind(), error.detail()) {
        (minijinja::ErrorKind::OutOfFuel, _) => "it does too much work; make it loop less".into(),
        (kind, Some(detail)) => format!("{kind}: {detail}"),
        (kind, None) => kind.to_string(),
    }
}

fn fault(source: &str, problem: &str) -> String {
    format!("in `{source:.80}`, {problem}")
}

static ENVIRONMENT: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::SemiStrict);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(FUEL));
    // A YAML block keeps its last newline, and so must its template.
    let syntax = minijinja::syntax::SyntaxConfig::builder().keep_trailing_newline(true).build();
    environment.set_syntax(syntax.unwrap_or_default());
    environment
});

/// About as many instructions, or 3 MB of data.
const FUEL: u64 = 50_000;
const MAX_SOURCE: usize = 8 << 10;
/// Ample for the longest chain that fits in [`MAX_SOURCE`]. Only the part that is used takes memory.
const DEEP_STACK: usize = 128 << 20;
const MAX_BYTES: usize = 1 << 20;
const NODE_COST: usize = 64;
const MAX_TIME: Duration = Duration::from_secs(1);

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn render(template: &str, note: &str) -> Result<Value, String> {
        let pod = json!({
            "metadata": {"annotations": {"note": note}, "labels": {"app": "web"}},
            "spec": {"containers": [{"ports": [{"containerPort": 80}]}, {}, {"ports": [{"containerPort": 443}]}]},
        });
        let document = hookway_base::yaml::parse(template).unwrap().remove(0);
        Template::compile(&document, None)?.render(&TemplateContext::new(
            &pod,
            "demo",
            &Serde(json!({"tag": "1.2"})).into(),
        ))
    }

    #[test]
    fn values_are_filled_in_and_items_kept_or_repeated() {
        let template = r#"
            image: "{{ annotations['image'] | default('proxy:' ~ values.tag) }}"
            first: "{{ ports[0].containerPort }}"
            ports: "{{ ports | map(attribute='containerPort') | join(',') }}"
            labels: "{{ labels | tojson }}"
            secret: "key-{{ serviceAccountName }}.{{ namespace }}\n"
            absent: {$if: annotations.debug, a: 1}
            args:
            - {$if: "annotations.note == 'x'", $value: --verbose}
            - {$for: port in ports, $if: port.containerPort > 100, $value: "--port={{ port.containerPort }}"}"#;
        let mut filled = render(template, "x").unwrap();
        assert_eq!(
            serde_json::from_str::<Value>(filled["labels"].take().as_str().unwrap()).unwrap(),
            json!({"app": "web"})
        );
        let expected = json!({
            "image": "proxy:1.2",
            "first": 80,
            "ports": "80,443",
            "labels": null,
            "secret": "key-default.demo\n",
            "args": ["--verbose", "--port=443"],
        });
        assert_eq!(filled, expected);
    }

    #[test]
    fn a_pods_text_stays_one_string() {
        let hostile = "x\"\n  privileged: true\n- {{ values.tag }} {a: [1]}";
        let filled = render("{whole: '{{ annotations.note }}', part: 'a={{ annotations.note }}'}", hostile);
        assert_eq!(filled.unwrap(), json!({"whole": hostile, "part": format!("a={hostile}")}));
        assert!(render("a: '{{ annotations }}'", "").unwrap_err().contains("it is a list or a mapping"));
    }

    #[test]
    fn no_chain_of_terms_overflows_the_stack() {
        for term in ["+1", "|d", ".a", "[0]"] {
            let chain = |length: usize| json!({"a": format!("{{{{ labels{} }}}}", term.repeat(length / term.len()))});
            assert!(Template::compile(&chain(MAX_SOURCE - 20), None).is_ok());
            assert!(Template::compile(&chain(200_000), None).err().unwrap().contains("over 8 KiB"));
        }
    }

    #[test]
    fn mistakes_and_endless_work_are_refused_with_the_cause() {
        for (template, expected) in [
            ("a: '{{ annotations.missing }}'", "in `annotations.missing`, it has no value"),
            ("a: 'x{{ annotations.missing }}'", "undefined value"),
            ("a: '{{ 1 + }}'", "syntax error"),
            ("a: {$for: x in ports}", "repeats an item of a list"),
            ("a: {$iff: true}", "the key \"$iff\" cannot be here"),
            ("a: '{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}'", "too much work"),
            ("a: \"{{ 'x' * 99999999 }}\"", "too much work"),
            ("a: [{$for: a in range(9999), $value: [{$for: b in range(9999), $if: false}]}]", "make it repeat less"),
        ] {
            let error = render(template, "").unwrap_err();
            assert!(error.contains(expected), "{template}: {error}");
        }
    }
}

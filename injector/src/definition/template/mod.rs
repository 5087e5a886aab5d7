//! Definitions with `template: true`, whose values contain MiniJinja expressions.
//!
//! The YAML is parsed first. Expressions are then evaluated inside its values, and each yields one scalar. Nothing in a
//! pod can therefore add a key or a list item to a sidecar, whatever quotes or newlines it contains.

mod compiler;
mod context;
mod engine;
mod filters;
mod node;

use minijinja::Environment;
use serde_json::{Map, Value};

use self::compiler::TemplateCompiler;
pub(crate) use self::context::TemplateContext;
pub(crate) use self::engine::with_deep_stack;
use self::engine::{Variables, engine_error};
use self::node::TemplateNode;
use super::source::{DocumentSource, with_line};

/// The compiled document of a template.
pub(super) struct Template {
    root: TemplateNode,
    /// The compiled form of each [`TemplateNode::Text`], with the text itself as its name.
    texts: Environment<'static>,
}

impl Template {
    /// Compiles every expression in `document`. If there is a `source`, an error gives the line of the faulty value.
    pub(super) fn compile(document: &Value, source: Option<DocumentSource<'_>>) -> Result<Self, String> {
        let mut compiler = TemplateCompiler::new();
        match with_deep_stack(|| compiler.compile(document))? {
            Ok(root) => Ok(Self { root, texts: compiler.texts }),
            Err(problem) => Err(with_line(problem, source, &compiler.path)),
        }
    }

    /// Returns the part of the document that can be checked without a pod: every `$if` and `$for` is taken once, and
    /// every expression is left out.
    pub(super) fn skeleton(&self) -> Value {
        self.root.skeleton().unwrap_or_default()
    }

    /// Evaluates every expression for the pod in `context`, and returns the resulting document.
    pub(super) fn render(&self, context: &TemplateContext<'_>) -> Result<Value, String> {
        Ok(self.render_node(&self.root, context.variables(), context)?.pop().unwrap_or_default())
    }

    /// Returns the values that `node` yields. Most nodes yield one, a false `$if` yields none, and a `$for` any number.
    fn render_node(
        &self,
        node: &TemplateNode,
        variables: &Variables,
        context: &TemplateContext<'_>,
    ) -> Result<Vec<Value>, String> {
        context.charge(BYTES_PER_NODE)?;
        let value = match node {
            TemplateNode::Literal(value) => value.clone(),
            TemplateNode::Expression(expression) => expression.eval_scalar(variables)?,
            TemplateNode::Text(source) => {
                let rendered = self.texts.get_template(source).and_then(|text| text.render(variables.clone()));
                rendered.map_err(|error| engine_error(source, &error))?.into()
            }
            TemplateNode::List(items) => {
                let mut rendered = Vec::new();
                for item in items {
                    rendered.extend(self.render_node(item, variables, context)?);
                }
                rendered.into()
            }
            TemplateNode::Map(fields) => {
                let mut rendered = Map::new();
                for (key, field) in fields {
                    if let Some(value) = self.render_node(field, variables, context)?.pop() {
                        rendered.insert(key.clone(), value);
                    }
                }
                rendered.into()
            }
            TemplateNode::If { condition, body } => {
                let is_met = condition.eval(variables)?.is_true();
                return if is_met { self.render_node(body, variables, context) } else { Ok(Vec::new()) };
            }
            TemplateNode::For { variable, items, body } => {
                let mut loop_variables = variables.clone();
                let mut rendered = Vec::new();
                for item in items.eval_items(variables)? {
                    loop_variables.insert(variable.clone(), item);
                    rendered.extend(self.render_node(body, &loop_variables, context)?);
                }
                return Ok(rendered);
            }
        };
        context.charge(value.as_str().map_or(0, str::len))?;
        Ok(vec![value])
    }
}

/// What each rendered node is charged besides its text, so that a loop which yields nothing still reaches the limit.
const BYTES_PER_NODE: usize = 64;

#[cfg(test)]
mod tests {
    use minijinja::value::Serde;
    use serde_json::json;

    use super::engine::MAX_SOURCE_BYTES;
    use super::*;
    use crate::PodNamespace;

    fn render(template: &str, note: &str) -> Result<Value, String> {
        let pod = json!({
            "metadata": {"annotations": {"note": note}, "labels": {"app": "web"}},
            "spec": {"containers": [{"ports": [{"containerPort": 80}]}, {}, {"ports": [{"containerPort": 443}]}]},
        });
        let document = hookway_base::yaml::parse(template).unwrap().remove(0);
        Template::compile(&document, None)?.render(&TemplateContext::new(
            &pod,
            PodNamespace { namespace: "demo", default: None }.into(),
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
    fn the_added_filters_parse_encode_and_replace() {
        for (expression, note, expected) in [
            ("(annotations.note | fromjson).log.level", r#"{"log": {"level": "warn"}}"#, "warn"),
            ("annotations.note | b64encode", "user:pass", "dXNlcjpwYXNz"),
            ("annotations.note | regex_replace('-([a-z]+)', '.$1')", "web-eu-prod 1", "web.eu.prod 1"),
        ] {
            assert_eq!(render(&format!("a: \"{{{{ {expression} }}}}\""), note).unwrap()["a"], expected);
        }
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
            assert!(Template::compile(&chain(MAX_SOURCE_BYTES - 20), None).is_ok());
            assert!(Template::compile(&chain(200_000), None).err().unwrap().contains("over 8 KiB"));
        }
    }

    #[test]
    fn mistakes_and_endless_work_are_refused_with_the_cause() {
        for (template, expected) in [
            ("a: '{{ annotations.missing }}'", "in `annotations.missing`, it has no value"),
            ("a: 'x{{ annotations.missing }}'", "undefined value"),
            ("a: '{{ 1 + }}'", "syntax error"),
            ("a: \"{{ '{' | fromjson }}\"", "the text is not JSON"),
            ("a: \"{{ 'x' | regex_replace('(', '') }}\"", "bad pattern"),
            ("a: \"{{ ('x' * 99999) | regex_replace('', 'y' * 99999) }}\"", "too much work"),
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

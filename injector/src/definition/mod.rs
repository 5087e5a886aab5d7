//! One sidecar definition: tumblr's format, with more keys and optional templates.

pub(crate) mod coerce;
mod sidecar;
mod source;
mod template;

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use hookway_base::yaml::{self, SourceMap};
use hookway_certs::fingerprint;
use serde::Deserialize;
use serde_json::{Value, json};

use self::coerce::coerce;
pub(crate) use self::sidecar::{Position, Sidecar};
use self::source::DocumentSource;
use self::template::Template;
pub(crate) use self::template::{TemplateContext, with_deep_stack};

#[derive(Clone)]
pub(crate) struct Definition {
    pub(crate) name: DefinitionName,
    /// The file that it builds on, relative to its own.
    pub(crate) inherits: Option<String>,
    /// Keys that mean nothing. They are ignored, as tumblr's injector ignores them.
    pub(crate) unknown_keys: Vec<String>,
    /// Of what it and its ancestors say, whatever their layout, comments and order of keys.
    pub(crate) fingerprint: String,
    /// Its ancestors first. Each is a template or not by its own choice.
    layers: Vec<Layer>,
}

#[derive(Clone)]
enum Layer {
    Plain(Arc<Sidecar>),
    Template(Arc<Template>),
}

#[derive(Deserialize)]
#[serde(expecting = "a sidecar definition")]
struct DefinitionHeader {
    name: Option<String>,
    inherits: Option<String>,
    template: Option<bool>,
}

impl Definition {
    /// Reads each document of `text`.
    pub(crate) fn parse_all(text: &str) -> Result<Vec<Self>, String> {
        let source_map = SourceMap::new(text);
        let source_of = |index| DocumentSource { map: &source_map, index };
        let mut documents = yaml::parse(text)?;
        let mut headers = Vec::new();
        for (index, document) in documents.iter_mut().enumerate() {
            headers.push(coerce::<DefinitionHeader>(document, Some(source_of(index)))?);
        }
        // A template is coerced after each rendering, when its source is gone, so `yes` and `0644` must survive the
        // parse. The other definitions in a template's file are read by the same rules.
        let has_template = headers.iter().any(|header| header.template == Some(true));
        if has_template {
            documents = yaml::parse_as_written(text)?;
        }
        let mut definitions = Vec::new();
        for (index, (header, document)) in headers.into_iter().zip(documents).enumerate() {
            let is_plain_beside_template = has_template && header.template != Some(true);
            let source = if is_plain_beside_template { None } else { Some(source_of(index)) };
            definitions.push(Self::new(header, document, source)?);
        }
        Ok(definitions)
    }

    pub(crate) fn inheriting(self, parent: Self) -> Self {
        let fingerprint = fingerprint((parent.fingerprint + &self.fingerprint).as_bytes());
        Self { inherits: parent.inherits, fingerprint, layers: [parent.layers, self.layers].concat(), ..self }
    }

    pub(crate) fn is_template(&self) -> bool {
        self.layers.iter().any(|layer| matches!(layer, Layer::Template(_)))
    }

    /// What one pod gains.
    pub(crate) fn render(&self, context: &TemplateContext<'_>) -> Result<Arc<Sidecar>, String> {
        let mut layers = self.layers.iter().map(|layer| match layer {
            Layer::Plain(sidecar) => Ok(sidecar.clone()),
            Layer::Template(template) => Sidecar::from_document(template.render(context)?, None).map(Arc::new),
        });
        let first = layers.next().unwrap_or_else(|| Ok(Arc::default()))?;
        layers.try_fold(first, |parent, child| {
            Ok(Arc::new(Arc::unwrap_or_clone(child?).over(Arc::unwrap_or_clone(parent))))
        })
    }

    fn new(header: DefinitionHeader, mut document: Value, source: Option<DocumentSource<'_>>) -> Result<Self, String> {
        let name: DefinitionName = header.name.ok_or("it has no `name`; add one, such as `name: logger`")?.parse()?;
        let mut unknown_keys = Vec::new();
        if let Some(fields) = document.as_object_mut() {
            unknown_keys.extend(
                fields.keys().filter(|key| !sidecar::is_key(key) && !HEADER_KEYS.contains(&key.as_str())).cloned(),
            );
            fields.retain(|key, _| sidecar::is_key(key));
        }
        let fingerprint = fingerprint_of(json!([header.template == Some(true), document]));
        let layer = match header.template {
            Some(true) => Template::compile(&document, source).and_then(|template| {
                Sidecar::from_document(template.skeleton(), None).map(|_| Layer::Template(template.into()))
            }),
            _ => Sidecar::from_document(document, source).map(|sidecar| Layer::Plain(sidecar.into())),
        };
        let layers = vec![layer.map_err(|problem| format!("{name}: {problem}"))?];
        Ok(Self { name, inherits: header.inherits.filter(|path| !path.is_empty()), unknown_keys, fingerprint, layers })
    }
}

/// The same for values that differ only in the order of their keys.
pub(crate) fn fingerprint_of(mut value: Value) -> String {
    value.sort_all_objects();
    fingerprint(value.to_string().as_bytes())
}

/// `name[:version]` in lower case. No version is the same as `latest`, which is a tag like any other.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct DefinitionName(String);

impl DefinitionName {
    /// With its version spelled out, as tumblr's metric has it.
    pub(crate) fn in_full(&self) -> String {
        if self.0.contains(':') { self.0.clone() } else { format!("{}:latest", self.0) }
    }
}

impl FromStr for DefinitionName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_lowercase();
        let (name, version) = lower.split_once(':').unwrap_or((&lower, ""));
        if name.is_empty() || version.contains(':') || lower.contains(',') {
            return Err(format!("{text:?} is not a definition's name; write NAME or NAME:VERSION"));
        }
        Ok(Self(if matches!(version, "" | "latest") { name.into() } else { lower }))
    }
}

impl fmt::Display for DefinitionName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

const HEADER_KEYS: [&str; 3] = ["name", "inherits", "template"];

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Definition, String> {
        Definition::parse_all(text).map(|mut all| all.remove(0))
    }

    fn render(definition: &Definition) -> Arc<Sidecar> {
        definition.render(&TemplateContext::new(&json!({}), "demo", &minijinja::Value::UNDEFINED)).unwrap()
    }

    #[test]
    fn unquoted_values_become_what_kubernetes_wants_in_templates_too() {
        let text = "name: Logger:V1\ncontainers:\n- name: log\n  args: [8080, yes, 0644]\n  tty: yes\n  futureField: 7\n  \
                    readinessProbe: {tcpSocket: {port: 80}}\nvolumes:\n- {name: v, secret: {defaultMode: 0644}}\n";
        let container = json!({
            "name": "log",
            "args": ["8080", "yes", "0644"],
            "tty": true,
            "futureField": 7,
            "readinessProbe": {"tcpSocket": {"port": 80}},
        });
        for text in [text.into(), format!("{text}template: true")] {
            let definition = parse(&text).unwrap();
            assert_eq!(definition.name.to_string(), "logger:v1");
            assert_eq!(render(&definition).containers, std::slice::from_ref(&container));
            assert_eq!(render(&definition).volumes, [json!({"name": "v", "secret": {"defaultMode": 420}})]);
        }
        assert_eq!(render(&parse("name: a\nenv: [{name: V, value: 1.10}]").unwrap()).env[0]["value"], "1.10");
        assert_eq!(
            render(&parse(r#"{"name": "a", "env": [{"name": "V", "value": 1}]}"#).unwrap()).env[0]["value"],
            "1"
        );
    }

    #[test]
    fn faults_are_named() {
        let error = |text| parse(text).err().unwrap();
        assert!(error("name: a\ncontainers:\n- name: log\n  args: {a: b}\n").contains("line 4"));
        assert_eq!(error("name: a\nvolumes: [{emptyDir: {}}]"), "a: volumes[0] has no `name`; add one");
        assert!(error("name: a\ntemplate: true\ndnsPolicy: '{{ 1 + }}'").ends_with("at line 3"));
        assert!(
            error("{name: a, template: true, containers: [{name: '{{ namespace }}', args: {a: b}}]}")
                .contains("containers[0].args")
        );
        assert!(error("containers: []").contains("no `name`"));
        assert!(error("name: a:b:c").contains("NAME:VERSION"));
    }

    #[test]
    fn no_version_means_latest() {
        for text in ["a:", "A:Latest", " a "] {
            assert_eq!(text.parse::<DefinitionName>().unwrap().in_full(), "a:latest");
        }
    }

    #[test]
    fn braces_stay_literal_in_a_definition_that_is_no_template_even_under_one() {
        let parent = parse("{name: old, env: [{name: A, value: '{{ namespace }}'}]}").unwrap();
        let child = parse("{name: new, template: true, env: [{name: B, value: '{{ namespace }}'}]}").unwrap();
        let env = render(&child.inheriting(parent)).env.clone();
        assert_eq!((&env[0]["value"], &env[1]["value"]), (&json!("{{ namespace }}"), &json!("demo")));
    }
}

//! Parsing a sidecar definition, and rendering it for one pod.
//!
//! The format is that of tumblr's injector, with more keys and optional templates. A [`Definition`] is what a file or
//! a ConfigMap holds. A [`Sidecar`] is what one pod gets from it, once templates and inheritance have been resolved.

mod app_edit;
mod auto_inject;
mod coerce;
mod files;
mod name;
mod sidecar;
mod source;
mod syntax;
mod template;

use std::sync::Arc;

use hookway_base::yaml::{self, SourceMap};
use hookway_certs::fingerprint;
use serde::Deserialize;
use serde_json::{Value, json};

pub(crate) use self::app_edit::{AppEdit, Merge, VariableEdit};
pub(crate) use self::auto_inject::AutoInject;
pub(crate) use self::coerce::coerce;
pub(crate) use self::name::DefinitionName;
use self::sidecar::SIDECAR_KEYS;
pub(crate) use self::sidecar::{Position, Sidecar};
use self::source::DocumentSource;
use self::template::Template;
pub(crate) use self::template::{TemplateContext, with_deep_stack};

/// A parsed and validated sidecar definition.
#[derive(Clone)]
pub(crate) struct Definition {
    pub(crate) name: DefinitionName,
    /// The file of the next parent that has not been merged in yet, relative to the file that names it.
    pub(crate) inherits: Option<String>,
    /// The top-level keys that are not part of the format. They are ignored, as tumblr's injector ignores them.
    pub(crate) unknown_keys: Vec<String>,
    /// A hash of the content of this definition and its parents. Formatting, comments and key order do not affect it.
    pub(crate) fingerprint: String,
    /// What pods record of this version of the definition. It also covers the values, if a template mentions them.
    pub(crate) revision: String,
    /// The selectors of the pods that get this definition without asking for it. A child does not inherit them.
    pub(crate) auto_inject: Option<AutoInject>,
    /// Whether a template mentions the labels or the annotations of the pod's namespace.
    mentions_namespace: bool,
    mentions_values: bool,
    /// One layer for each parent, starting with the most distant, and then one for the definition itself.
    layers: Vec<DefinitionLayer>,
}

impl Definition {
    /// Parses each YAML or JSON document in `text` as one definition.
    pub(crate) fn parse_all(text: &str) -> Result<Vec<Self>, String> {
        let mut documents = yaml::parse(text)?;
        let source_map = SourceMap::new(text);
        let source_of = |index| DocumentSource { map: &source_map, index };
        let mut headers = Vec::new();
        for (index, document) in documents.iter_mut().enumerate() {
            headers.push(coerce::<DefinitionHeader>(document, Some(source_of(index)))?);
        }

        // A template is coerced after each rendering, when its source is gone, so `yes` and `0644` must survive the
        // parse as strings. The other definitions in a template's file are read by the same rules.
        let has_template = headers.iter().any(DefinitionHeader::is_template);
        if has_template {
            documents = yaml::parse_as_written(text)?;
        }
        let mut definitions = Vec::new();
        for (index, (header, document)) in headers.into_iter().zip(documents).enumerate() {
            let is_plain_beside_template = has_template && !header.is_template();
            let source = if is_plain_beside_template { None } else { Some(source_of(index)) };
            definitions.push(Self::new(header, document, source)?);
        }
        Ok(definitions)
    }

    /// A definition that adds nothing, but selects the same pods as the one that an injector has described so.
    pub(crate) fn described(
        name: DefinitionName,
        revision: String,
        auto_inject: Option<AutoInject>,
        allows_host_network: bool,
    ) -> Self {
        let sidecar = Sidecar { allow_host_network: Some(allows_host_network), ..Sidecar::default() };
        Self {
            name,
            inherits: None,
            unknown_keys: Vec::new(),
            fingerprint: String::new(),
            revision,
            auto_inject,
            mentions_namespace: false,
            mentions_values: false,
            layers: vec![DefinitionLayer::Plain(sidecar.into())],
        }
    }

    /// Merges in the `parent` that [`Self::inherits`] names. The result inherits from the parent's own parent.
    pub(crate) fn with_parent(self, parent: Self) -> Self {
        let fingerprint = fingerprint((parent.fingerprint + &self.fingerprint).as_bytes());
        let layers = [parent.layers, self.layers].concat();
        Self {
            inherits: parent.inherits,
            revision: fingerprint.clone(),
            fingerprint,
            mentions_namespace: self.mentions_namespace || parent.mentions_namespace,
            mentions_values: self.mentions_values || parent.mentions_values,
            layers,
            ..self
        }
    }

    /// Makes the revision depend on the values that templates see, if this definition may use them.
    pub(crate) fn with_values(mut self, values_fingerprint: &str) -> Self {
        if self.mentions_values {
            self.revision = fingerprint([&self.fingerprint, values_fingerprint].concat().as_bytes());
        }
        self
    }

    /// Whether choosing or rendering this definition takes the labels or the annotations of the pod's namespace.
    pub(crate) fn reads_namespace(&self) -> bool {
        self.mentions_namespace || self.auto_inject.as_ref().is_some_and(AutoInject::has_namespace_selector)
    }

    /// The content of this definition and its parents, leaving out the templates.
    pub(crate) fn plain_layers(&self) -> impl Iterator<Item = &Sidecar> {
        self.layers.iter().filter_map(|layer| match layer {
            DefinitionLayer::Plain(sidecar) => Some(&**sidecar),
            DefinitionLayer::Template(_) => None,
        })
    }

    /// Whether pods on the host network get this definition, as far as that can be told without a pod.
    pub(crate) fn allows_host_network(&self) -> bool {
        self.layers.iter().any(|layer| match layer {
            DefinitionLayer::Plain(sidecar) => sidecar.allows_host_network(),
            DefinitionLayer::Template(template) => {
                Sidecar::from_document(template.skeleton(), None).is_ok_and(|sidecar| sidecar.allows_host_network())
            }
        })
    }

    /// Whether this definition or one of its parents is a template.
    pub(crate) fn is_template(&self) -> bool {
        self.layers.iter().any(|layer| matches!(layer, DefinitionLayer::Template(_)))
    }

    /// Returns what the pod in `context` gets. A definition with no template and no parent is not copied.
    pub(crate) fn render(&self, context: &TemplateContext<'_>) -> Result<Arc<Sidecar>, String> {
        let mut merged = None;
        for layer in &self.layers {
            let child = match layer {
                DefinitionLayer::Plain(sidecar) => sidecar.clone(),
                DefinitionLayer::Template(template) => {
                    Arc::new(Sidecar::from_document(template.render(context)?, None)?)
                }
            };
            merged = Some(match merged {
                Some(parent) => Arc::new(Arc::unwrap_or_clone(child).merged_over(Arc::unwrap_or_clone(parent))),
                None => child,
            });
        }
        Ok(merged.unwrap_or_default())
    }

    fn new(header: DefinitionHeader, mut document: Value, source: Option<DocumentSource<'_>>) -> Result<Self, String> {
        let is_template = header.is_template();
        let name: DefinitionName = header.name.ok_or("it has no `name`; add one, such as `name: logger`")?.parse()?;
        let inherits = header.inherits.filter(|path| !path.is_empty());

        let mut unknown_keys = Vec::new();
        if let Some(fields) = document.as_object_mut() {
            let is_known = |key: &str| SIDECAR_KEYS.contains(&key) || HEADER_KEYS.contains(&key);
            unknown_keys = fields.keys().filter(|key| !is_known(key)).cloned().collect();
            fields.retain(|key, _| SIDECAR_KEYS.contains(&key.as_str()));
        }
        let fingerprint = fingerprint_json(json!([is_template, document]));
        let template_text = if is_template { document.to_string() } else { String::new() };
        if let Some(auto_inject) = &header.auto_inject {
            auto_inject.validate().map_err(|problem| format!("{name}: autoInject: {problem}"))?;
        }
        let layer = if is_template {
            DefinitionLayer::template(&document, source)
        } else {
            Sidecar::from_document(document, source).map(|sidecar| DefinitionLayer::Plain(sidecar.into()))
        };
        let layers = vec![layer.map_err(|problem| format!("{name}: {problem}"))?];
        Ok(Self {
            name,
            inherits,
            unknown_keys,
            revision: fingerprint.clone(),
            fingerprint,
            auto_inject: header.auto_inject,
            mentions_namespace: template_text.contains("namespaceLabels")
                || template_text.contains("namespaceAnnotations"),
            mentions_values: template_text.contains("values"),
            layers,
        })
    }
}

/// Hashes a JSON value. The order of the keys in its objects does not affect the hash.
pub(crate) fn fingerprint_json(mut value: Value) -> String {
    value.sort_all_objects();
    fingerprint(value.to_string().as_bytes())
}

/// The content of one document in a chain of inheritance. Each document says for itself whether it is a template.
#[derive(Clone)]
enum DefinitionLayer {
    Plain(Arc<Sidecar>),
    Template(Arc<Template>),
}

impl DefinitionLayer {
    /// Compiles a template, and checks its types as far as that is possible without a pod.
    fn template(document: &Value, source: Option<DocumentSource<'_>>) -> Result<Self, String> {
        let template = Template::compile(document, source)?;
        // The skeleton leaves out list items, so its paths would lead to the wrong lines of the source.
        Sidecar::from_document(template.skeleton(), None)?;
        Ok(Self::Template(template.into()))
    }
}

/// The keys of a document that describe the definition itself, and add nothing to a pod.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a sidecar definition")]
struct DefinitionHeader {
    name: Option<String>,
    inherits: Option<String>,
    template: Option<bool>,
    auto_inject: Option<AutoInject>,
}

impl DefinitionHeader {
    fn is_template(&self) -> bool {
        self.template == Some(true)
    }
}

const HEADER_KEYS: [&str; 4] = ["name", "inherits", "template", "autoInject"];

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn parse(text: &str) -> Result<Definition, String> {
        Definition::parse_all(text).map(|mut all| all.remove(0))
    }

    fn render(definition: &Definition) -> Arc<Sidecar> {
        let namespace = crate::PodNamespace { namespace: "demo", default: None }.into();
        definition.render(&TemplateContext::new(&json!({}), namespace, &minijinja::Value::UNDEFINED)).unwrap()
    }

    #[test]
    fn unquoted_values_become_what_kubernetes_wants_in_templates_too() {
        let text = "name: Logger:V1\ncontainers:\n- name: log\n  args: [8080, yes, 0644]\n  tty: yes\n  \
                    futureField: 7\n  readinessProbe: {tcpSocket: {port: 80}}\n\
                    volumes:\n- {name: v, secret: {defaultMode: 0644}}\n";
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
    fn a_position_may_be_written_as_a_mapping() {
        for text in ["name: a\nposition: {first}", "name: a\nposition: {first}\ntemplate: true"] {
            assert_eq!(render(&parse(text).unwrap()).position, Some(Position::First));
        }
    }

    #[test]
    fn an_error_says_what_is_wrong_and_where() {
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
    fn a_template_error_has_the_line_of_its_own_expression() {
        // The faulty expression also appears in a comment and in an earlier document.
        let text = "name: a # {{ 1 + }}\n---\nname: b\ntemplate: true\nenv:\n- name: A\n  value: '{{ 1 + }}'\n";
        let error = parse(text).err().unwrap();
        assert!(error.starts_with("b: in `{{ 1 + }}`") && error.ends_with("at line 7"), "{error}");
    }

    #[test]
    fn a_mistake_in_a_selector_an_edit_or_a_file_is_an_error() {
        for (keys, expected) in [
            ("autoInject: {}", "it has no selector"),
            ("autoInject: {podSelector: {runtime: java}}", "unknown field `runtime`, expected `matchLabels` or"),
            ("autoInject: {podSelector: {matchLabels: {a: 'b c'}}}", r#""b c" is not valid in a label"#),
            ("autoInject: {podSelector: {matchLabels: {A/b: c}}}", r#""A/b" is not valid in a label"#),
            ("autoInject: {namespaceSelector: {matchExpressions: [{key: a, operator: In}]}}", "with values"),
            ("appContainers: [{name: app}]", "unknown field `name`"),
            ("appContainers: [{names: [a], except: [b]}]", "both `names` and `except`"),
            ("appContainers: [{env: [{name: A, merge: add}]}]", "unknown variant `add`"),
            ("appContainers: [{env: [{name: A, merge: append, valueFrom: {}}]}]", "cannot append or prepend"),
            ("pod: {hostIPC: true}", "unknown field `hostIPC`"),
            ("files: [{name: Conf}]", "cannot name a volume"),
            ("files: [{name: conf, data: {/etc/a: b}}]", "not a path inside the volume"),
            (&format!("files: [{{name: conf, data: {{a: {}}}}}]", "x".repeat(129 << 10)), "over 128 KiB"),
        ] {
            let error = Definition::parse_all(&format!("name: a\n{keys}")).err().unwrap();
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn the_schema_for_editors_has_every_key() {
        let schema: Value = serde_json::from_str(include_str!("../../../deploy/sidecar.schema.json")).unwrap();
        let described: BTreeSet<_> = schema["properties"].as_object().unwrap().keys().map(String::as_str).collect();
        assert_eq!(described, HEADER_KEYS.iter().chain(SIDECAR_KEYS).copied().collect());
    }

    #[test]
    fn no_version_means_latest() {
        for text in ["a:", "A:Latest", " a "] {
            assert_eq!(text.parse::<DefinitionName>().unwrap().with_version(), "a:latest");
        }
    }

    #[test]
    fn braces_stay_literal_in_the_plain_parent_of_a_template() {
        let parent = parse("{name: old, env: [{name: A, value: '{{ namespace }}'}]}").unwrap();
        let child = parse("{name: new, template: true, env: [{name: B, value: '{{ namespace }}'}]}").unwrap();
        let env = render(&child.with_parent(parent)).env.clone();
        assert_eq!((&env[0]["value"], &env[1]["value"]), (&json!("{{ namespace }}"), &json!("demo")));
    }
}

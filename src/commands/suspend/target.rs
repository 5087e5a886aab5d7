//! Finding the webhooks that a name on the command line stands for. Nothing here does I/O.

use hookway_cluster::Kind;
use serde_json::Value;

use super::configuration::{Configuration, name_of};

/// A name as it was typed: `NAME` or `CONFIGURATION/WEBHOOK`, with or without `KIND/` in front.
pub(super) struct TypedName<'a> {
    /// The kind that was given, which can be any of [`Kind::CALLERS`].
    pub(super) kind: Option<Kind>,
    /// What follows the kind.
    pub(super) path: &'a str,
}

/// A whole configuration, or one of its webhooks.
#[derive(Clone, Debug)]
pub(super) struct Target {
    pub(super) configuration: Configuration,
    /// The webhook's name, or `None` for all of them.
    pub(super) webhook: Option<String>,
}

impl<'a> TypedName<'a> {
    /// Splits off the kind, which may be spelt as the doctor prints it or as kubectl takes it.
    pub(super) fn parse(text: &'a str) -> Self {
        let qualified = text.split_once('/').and_then(|(prefix, path)| Some((parse_kind(prefix)?, path)));
        match qualified {
            Some((kind, path)) => Self { kind: Some(kind), path },
            None => Self { kind: None, path: text },
        }
    }

    /// Everything in `configurations` that this name can stand for. More than one result means that it is ambiguous.
    pub(super) fn candidates(&self, configurations: &[Configuration]) -> Vec<Target> {
        let mut candidates = Vec::new();
        for configuration in configurations.iter().filter(|found| self.kind.is_none_or(|kind| kind == found.kind)) {
            let target = |webhook: Option<&str>| Target {
                configuration: configuration.clone(),
                webhook: webhook.map(Into::into),
            };
            let mut names = configuration.webhooks().iter().map(name_of);
            if self.path == configuration.name() {
                candidates.push(target(None));
                // `Kind/name` always means the configuration, and a configuration's only webhook is the same thing.
                if self.kind.is_some() || configuration.webhooks().len() == 1 {
                    continue;
                }
            }
            let wanted = match self.path.split_once('/') {
                Some((name, webhook)) if name == configuration.name() => webhook,
                _ => self.path,
            };
            candidates.extend(names.find(|name| *name == wanted).map(|name| target(Some(name))));
        }
        if self.kind.is_some() && candidates.iter().any(|target| target.webhook.is_none()) {
            candidates.retain(|target| target.webhook.is_none());
        }
        candidates
    }
}

impl Target {
    /// The name that stands for this and for nothing else: `Kind/name` or `Kind/name/webhook`.
    pub(super) fn full_name(&self) -> String {
        match &self.webhook {
            Some(webhook) => format!("{}/{webhook}", self.configuration.subject()),
            None => self.configuration.subject(),
        }
    }

    /// Whether this stands for the webhook of that name.
    pub(super) fn includes(&self, name: &str) -> bool {
        self.webhook.as_deref().is_none_or(|webhook| webhook == name)
    }

    pub(super) fn webhooks(&self) -> impl Iterator<Item = &Value> {
        self.configuration.webhooks().iter().filter(|webhook| self.includes(name_of(webhook)))
    }

    /// Whether any of the webhooks is suspended, or has a suspension that was undone.
    pub(super) fn has_suspension(&self) -> bool {
        self.webhooks().any(|webhook| self.configuration.suspension_of(webhook).is_some())
    }

    /// The words that name one of the webhooks in a message, as the doctor's do.
    pub(super) fn title(&self, webhook: &Value) -> String {
        format!("{}, webhook \"{}\"", self.configuration.subject(), name_of(webhook))
    }
}

fn parse_kind(text: &str) -> Option<Kind> {
    let text = text.to_ascii_lowercase();
    if matches!(text.as_str(), "crd" | "crds") {
        return Some(Kind::CustomResourceDefinition);
    }
    Kind::CALLERS.into_iter().find(|kind| {
        let resource = kind.api_resource();
        let name = text.strip_suffix(&format!(".{}", resource.group)).unwrap_or(&text);
        name == resource.plural || name.eq_ignore_ascii_case(&resource.kind)
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The full names of the candidates for `text`, with each kind shortened to its first letter.
    fn candidates(text: &str) -> Vec<String> {
        let configuration = |kind, name: &str, webhooks: &[&str]| {
            let webhooks: Vec<_> = webhooks.iter().map(|name| json!({"name": name})).collect();
            Configuration { kind, object: json!({"metadata": {"name": name}, "webhooks": webhooks}) }
        };
        let configurations = [
            configuration(Kind::MutatingWebhookConfiguration, "both", &["w.both"]),
            configuration(Kind::ValidatingWebhookConfiguration, "both", &["w.both", "only.here"]),
            configuration(Kind::ValidatingWebhookConfiguration, "same", &["same"]),
            configuration(Kind::ValidatingWebhookConfiguration, "part", &["part", "rest"]),
            configuration(Kind::ValidatingWebhookConfiguration, "rest", &[]),
        ];
        let shorten = |target: &Target| {
            target.full_name().replace("utatingWebhookConfiguration", "").replace("alidatingWebhookConfiguration", "")
        };
        TypedName::parse(text).candidates(&configurations).iter().map(shorten).collect()
    }

    #[test]
    fn a_name_can_be_that_of_a_webhook_or_of_a_configuration() {
        assert_eq!(candidates("only.here"), ["V/both/only.here"]);
        assert_eq!(candidates("both/only.here"), ["V/both/only.here"]);
        assert_eq!(candidates("same"), ["V/same"]);
        for unknown in ["", "/", "bot", "same/only.here", "MutatingWebhookConfiguration/same", "both/w.both/x"] {
            assert!(candidates(unknown).is_empty(), "{unknown}");
        }
    }

    #[test]
    fn a_name_that_stands_for_several_things_gives_them_all() {
        assert_eq!(candidates("both"), ["M/both", "V/both"]);
        assert_eq!(candidates("w.both"), ["M/both/w.both", "V/both/w.both"]);
        assert_eq!(candidates("part"), ["V/part", "V/part/part"]);
        assert_eq!(candidates("rest"), ["V/part/rest", "V/rest"]);
    }

    #[test]
    fn a_full_name_is_never_ambiguous() {
        for path in ["both", "both/w.both", "part", "part/part", "part/rest", "rest"] {
            assert_eq!(candidates(&format!("ValidatingWebhookConfiguration/{path}")), [format!("V/{path}")]);
        }
    }

    #[test]
    fn a_kind_can_be_spelt_as_for_kubectl() {
        for kind in ["mutatingwebhookconfigurations", "mutatingwebhookconfiguration.admissionregistration.k8s.io"] {
            assert_eq!(candidates(&format!("{kind}/both")), ["M/both"]);
        }
    }
}

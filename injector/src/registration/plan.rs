//! What the registration should be, given every host's view. All hosts reach the same answer, so none fight.

use hookway_cluster::membership::{LeaseAnnotations, Peer};
use hookway_cluster::registration::{BY_CHART, BY_HOST, NAME, OWNER_ANNOTATION};
use hookway_cluster::{api, relayed};
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::{
    MatchCondition, MutatingWebhook, MutatingWebhookConfiguration, RuleWithOperations, ServiceReference,
    WebhookClientConfig,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};
use kube::ResourceExt;

use super::service::InjectorService;
use crate::admission::server::DEFAULT_PATH;
use crate::decision::Policy;
use crate::{INJECT_ANNOTATION, NAMESPACE_LABEL};

/// How this host's injector can be called.
#[derive(Clone)]
pub(super) struct LocalInjector {
    pub(super) host: String,
    pub(super) url: String,
    /// In a pod: what `url` stands for.
    pub(super) service: Option<InjectorService>,
    pub(super) ca_bundle: String,
    /// The one root in the bundle that the injector's certificate is from, as PEM.
    pub(super) root: String,
    pub(super) policy: Policy,
}

pub(super) struct ObservedState {
    pub(super) registered: Option<MutatingWebhookConfiguration>,
    pub(super) injectors: Vec<Peer>,
    /// The host of each API server, where it is known.
    pub(super) api_server_hosts: Vec<Option<String>>,
    /// Whether a call would reach an injector. A Service may have no ready endpoint yet.
    pub(super) is_served: bool,
}

#[derive(Debug, PartialEq)]
pub(super) enum RegistrationAction {
    Keep,
    Create(MutatingWebhookConfiguration),
    Replace(MutatingWebhookConfiguration),
}

/// An error is a registration that is someone else's, and says what to do.
pub(super) fn next_step(offer: &LocalInjector, world: &ObservedState) -> Result<RegistrationAction, String> {
    let others = || world.injectors.iter().filter(|peer| peer.host != offer.host);
    let has_injector = |host: &Option<String>| {
        host.as_ref().is_some_and(|host| {
            host.eq_ignore_ascii_case(&offer.host)
                || others().any(|peer| host.eq_ignore_ascii_case(&peer.host) && announces(peer, &offer.facts()))
        })
    };
    let everywhere = offer.service.is_some()
        || (!world.api_server_hosts.is_empty() && world.api_server_hosts.iter().all(has_injector));
    let (installer, place) = if offer.service.is_some() { (BY_CHART, "in a pod") } else { (BY_HOST, "on a host") };

    let Some(registered) = &world.registered else {
        if !world.is_served {
            return Ok(RegistrationAction::Keep);
        }
        let mut metadata = api::own_metadata(NAME);
        metadata.annotations = Some([(OWNER_ANNOTATION.into(), installer.into())].into());
        return Ok(RegistrationAction::Create(MutatingWebhookConfiguration {
            metadata,
            webhooks: offer.webhooks(everywhere),
        }));
    };
    if registered.annotations().get(OWNER_ANNOTATION).is_none_or(|owner| owner != installer) {
        return Err(format!(
            "the MutatingWebhookConfiguration {NAME} was not made by Hookway {place}; \
             delete it, or run with --injector-registration off"
        ));
    }
    let current = registered.webhooks.iter().flatten().next().map(facts);
    if let Some(current) = current.filter(|current| *current != offer.facts())
        && let Some(peer) = others().find(|peer| announces(peer, &current))
    {
        // Hosts take up a rotation's steps, and new settings, at different times. The last to do so writes.
        if offer.is_served_by(registered) {
            return Ok(RegistrationAction::Keep);
        }
        let (what, remedy) = if peer.annotation(URL_FACT) == Some(&offer.url) {
            ("CA", "give every host the same CA")
        } else if offer.service.is_some() {
            ("Service", "install Hookway's injector only once in a cluster")
        } else {
            ("address", "give every host the same --injector-listen")
        };
        return Err(format!("{} has registered another {what}, which this host leaves alone; {remedy}", peer.host));
    }
    // Once pods can rely on their sidecars, a host that goes down must not take that away.
    let mut webhooks = offer.webhooks(everywhere || policy(registered) == "Fail");
    if registered.annotations().keys().any(|key| key.starts_with("cert-manager.io/inject-")) {
        let theirs = Some(ByteString(ca_bundle(registered).into())).filter(|bundle| !bundle.0.is_empty());
        webhooks.iter_mut().flatten().for_each(|webhook| webhook.client_config.ca_bundle.clone_from(&theirs));
    }
    // The relay's controller may have pointed it at another port of the same Service.
    for (ours, found) in webhooks.iter_mut().flatten().zip(registered.webhooks.iter().flatten()) {
        if let Some((ours, found)) = ours.client_config.service.as_mut().zip(found.client_config.service.as_ref()) {
            ours.port = found.port.filter(|_| registered.annotations().contains_key(relayed::RECORD)).or(ours.port);
        }
    }
    for (ours, found) in webhooks.iter_mut().flatten().zip(registered.webhooks.iter().flatten()) {
        let added = found.namespace_selector.iter().flat_map(|selector| &selector.match_expressions).flatten();
        let selector = ours.namespace_selector.get_or_insert_default();
        selector.match_expressions.get_or_insert_default().extend(added.filter(|one| is_from_aks(one)).cloned());
    }
    if registered.webhooks == webhooks && offer.service.iter().all(|service| service.is_owner_of(registered)) {
        return Ok(RegistrationAction::Keep);
    }
    Ok(RegistrationAction::Replace(MutatingWebhookConfiguration { metadata: registered.metadata.clone(), webhooks }))
}

pub(super) fn policy(configuration: &MutatingWebhookConfiguration) -> &str {
    configuration.webhooks.iter().flatten().find_map(|webhook| webhook.failure_policy.as_deref()).unwrap_or_default()
}

/// The roots that API servers check the injector against.
pub(super) fn ca_bundle(configuration: &MutatingWebhookConfiguration) -> &[u8] {
    let webhook = configuration.webhooks.iter().flatten().next();
    webhook.and_then(|webhook| webhook.client_config.ca_bundle.as_ref()).map_or(&[], |bundle| &bundle.0)
}

impl LocalInjector {
    /// What this host's Lease tells the others.
    pub(super) fn facts(&self) -> LeaseAnnotations {
        self.webhooks(false).iter().flatten().take(1).flat_map(facts).collect()
    }

    fn is_served_by(&self, registered: &MutatingWebhookConfiguration) -> bool {
        registered.webhooks.iter().flatten().take(1).all(|webhook| url(&webhook.client_config) == self.url)
            && String::from_utf8_lossy(ca_bundle(registered)).contains(&self.root)
    }

    fn client_config(&self, path: &str) -> WebhookClientConfig {
        let ca_bundle = Some(ByteString(self.ca_bundle.clone().into_bytes()));
        let service = self.service.as_ref().map(|service| ServiceReference {
            name: service.name.clone(),
            namespace: service.namespace.clone(),
            path: Some(path.into()),
            port: Some(443),
        });
        WebhookClientConfig { url: service.is_none().then(|| self.url.replace("/mutate", path)), ca_bundle, service }
    }

    /// Only pods that ask, or whose namespace does, are sent here. So failing closed blocks no other.
    fn webhooks(&self, fail_closed: bool) -> Option<Vec<MutatingWebhook>> {
        let value = |key: &str| {
            format!(
                "(has(object.metadata.annotations) && '{key}' in object.metadata.annotations ? object.metadata.annotations['{key}'] : '')"
            )
        };
        let (ours, tumblrs) = (value(INJECT_ANNOTATION), value(&self.policy.tumblr_request()));
        let asks = format!("{ours}.lowerAscii() != 'false' && {ours} + {tumblrs} != ''");
        let by_pod = self.webhook("inject.hookway.dev", ("asks-for-a-sidecar", asks), fail_closed);

        let is_silent = format!("{ours} + {tumblrs} + {} == ''", value("kubernetes.io/config.mirror"));
        let mut by_namespace =
            self.webhook("default.inject.hookway.dev", ("leaves-it-to-its-namespace", is_silent), fail_closed);
        by_namespace.client_config = self.client_config(DEFAULT_PATH);
        by_namespace.namespace_selector.get_or_insert_default().match_labels =
            Some([(NAMESPACE_LABEL.into(), "enabled".into())].into());
        Some(vec![by_pod, by_namespace])
    }

    /// Spells out every default, so that it equals what the API server stores.
    fn webhook(&self, name: &str, (condition, expression): (&str, String), fail_closed: bool) -> MutatingWebhook {
        let only = |text: &str| Some(vec![text.to_owned()]);
        let outside_the_system = LabelSelectorRequirement {
            key: hookway_cluster::admission::NAMESPACE_NAME.into(),
            operator: "NotIn".into(),
            values: Some(self.policy.excluded_namespaces.clone()),
        };
        MutatingWebhook {
            name: name.into(),
            client_config: self.client_config("/mutate"),
            rules: Some(vec![RuleWithOperations {
                api_groups: only(""),
                api_versions: only("v1"),
                operations: only("CREATE"),
                resources: only("pods"),
                scope: Some("Namespaced".into()),
            }]),
            namespace_selector: Some(LabelSelector {
                match_expressions: Some(vec![outside_the_system]),
                match_labels: None,
            }),
            object_selector: Some(LabelSelector::default()),
            match_conditions: Some(vec![MatchCondition { name: condition.into(), expression }]),
            match_policy: Some("Equivalent".into()),
            failure_policy: Some(if fail_closed { "Fail" } else { "Ignore" }.into()),
            reinvocation_policy: Some("IfNeeded".into()),
            side_effects: "None".into(),
            timeout_seconds: Some(5),
            admission_review_versions: vec!["v1".into()],
        }
    }
}

fn announces(peer: &Peer, facts: &LeaseAnnotations) -> bool {
    facts.iter().all(|(name, value)| peer.annotation(name) == Some(value))
}

/// A Service's port is left out, so that a change to it is not taken for another injector.
fn url(config: &WebhookClientConfig) -> String {
    match &config.service {
        Some(to) => format!("https://{}.{}.svc{}", to.name, to.namespace, to.path.as_deref().unwrap_or_default()),
        None => config.url.clone().unwrap_or_default(),
    }
}

fn facts(webhook: &MutatingWebhook) -> LeaseAnnotations {
    let config = &webhook.client_config;
    let mut selector = webhook.namespace_selector.clone();
    let expressions = selector.iter_mut().flat_map(|selector| &mut selector.match_expressions);
    expressions.for_each(|expressions| expressions.retain(|one| !is_from_aks(one)));
    let selection = serde_json::to_vec(&(&selector, &webhook.match_conditions)).unwrap_or_default();
    let bundle = hookway_certs::fingerprint(config.ca_bundle.as_ref().map_or(&[], |bundle| &bundle.0));
    [
        (URL_FACT.into(), url(config)),
        (BUNDLE_FACT.into(), bundle),
        (SELECTION_FACT.into(), hookway_certs::fingerprint(&selection)),
    ]
    .into()
}

/// AKS adds these to every webhook, and again whenever they are removed.
fn is_from_aks(expression: &LabelSelectorRequirement) -> bool {
    ["control-plane", "kubernetes.azure.com/managedby"].contains(&expression.key.as_str())
}

const URL_FACT: &str = "hookway.dev/url";
const SELECTION_FACT: &str = "hookway.dev/selection";
const BUNDLE_FACT: &str = "hookway.dev/ca-bundle";

#[cfg(test)]
mod tests {
    use super::*;

    fn offer(host: &str, ca: &str) -> LocalInjector {
        LocalInjector {
            host: host.into(),
            url: "https://127.0.0.1:9443/mutate".into(),
            service: None,
            ca_bundle: ca.into(),
            root: ca.into(),
            policy: Policy::new(Some("h"), "t"),
        }
    }

    fn world(registered: Option<&MutatingWebhookConfiguration>, injectors: &[&LocalInjector]) -> ObservedState {
        let peer = |offer: &&LocalInjector| Peer {
            host: offer.host.clone(),
            facts: offer.facts(),
            age: std::time::Duration::ZERO,
        };
        ObservedState {
            registered: registered.cloned(),
            injectors: injectors.iter().map(peer).collect(),
            api_server_hosts: vec![Some("a".into()), Some("B".into())],
            is_served: true,
        }
    }

    fn written(offer: &LocalInjector, world: &ObservedState) -> MutatingWebhookConfiguration {
        match next_step(offer, world).unwrap() {
            RegistrationAction::Create(configuration) | RegistrationAction::Replace(configuration) => configuration,
            RegistrationAction::Keep => panic!("nothing was written"),
        }
    }

    #[test]
    fn it_fails_closed_once_every_api_server_has_an_injector_and_stays_so() {
        let (a, b) = (offer("a", "ca"), offer("b", "ca"));
        let first = written(&a, &world(None, &[&a]));
        assert_eq!(policy(&first), "Ignore");
        assert_eq!(next_step(&a, &world(Some(&first), &[&a, &offer("b", "other")])), Ok(RegistrationAction::Keep));

        let second = written(&b, &world(Some(&first), &[&a]));
        assert_eq!(policy(&second), "Fail");
        assert_eq!(next_step(&a, &world(Some(&second), &[&a])), Ok(RegistrationAction::Keep));
    }

    #[test]
    fn what_aks_adds_is_left_alone() {
        let (a, b) = (offer("a", "ca"), offer("b", "ca"));
        let mut registered = written(&a, &world(None, &[&a, &b]));
        for webhook in registered.webhooks.iter_mut().flatten() {
            let added =
                LabelSelectorRequirement { key: "control-plane".into(), operator: "DoesNotExist".into(), values: None };
            webhook.namespace_selector.as_mut().unwrap().match_expressions.as_mut().unwrap().push(added);
        }
        assert_eq!(next_step(&a, &world(Some(&registered), &[&a, &b])), Ok(RegistrationAction::Keep));
        assert_eq!(facts(&registered.webhooks.unwrap()[0]), a.facts());
    }

    #[test]
    fn a_host_with_other_definitions_still_counts_as_an_injector() {
        let mut world = world(None, &[&offer("b", "ca")]);
        world.injectors[0].facts.insert(hookway_cluster::well_known::DEFINITIONS_ANNOTATION.into(), "other".into());
        assert_eq!(policy(&written(&offer("a", "ca"), &world)), "Fail");
    }

    #[test]
    fn unknown_api_servers_keep_it_open() {
        let unknown = ObservedState { api_server_hosts: Vec::new(), ..world(None, &[]) };
        assert_eq!(policy(&written(&offer("a", "ca"), &unknown)), "Ignore");
    }

    #[test]
    fn another_live_hosts_ca_is_left_alone() {
        let (a, b) = (offer("a", "ca"), offer("b", "other"));
        let registered = written(&a, &world(None, &[]));
        assert!(
            next_step(&b, &world(Some(&registered), &[&a])).unwrap_err().starts_with("a has registered another CA")
        );
        assert_eq!(written(&b, &world(Some(&registered), &[])).webhooks, b.webhooks(false));
    }

    #[test]
    fn a_bundle_that_cert_manager_owns_is_left_alone() {
        let mut registered = written(&offer("a", "theirs"), &world(None, &[]));
        assert_ne!(next_step(&offer("a", "ours"), &world(Some(&registered), &[])), Ok(RegistrationAction::Keep));
        registered.annotations_mut().insert("cert-manager.io/inject-ca-from".into(), "ns/certificate".into());
        assert_eq!(next_step(&offer("a", "ours"), &world(Some(&registered), &[])), Ok(RegistrationAction::Keep));
    }

    fn in_pod(owner: Option<&str>) -> LocalInjector {
        let service = InjectorService { name: "s".into(), namespace: "h".into(), owner: owner.map(Into::into) };
        LocalInjector { url: "https://s.h.svc/mutate".into(), service: Some(service), ..offer("pod", "ca") }
    }

    #[test]
    fn a_service_is_registered_once_it_serves_and_fails_closed() {
        let pod = in_pod(None);
        assert_eq!(
            next_step(&pod, &ObservedState { is_served: false, ..world(None, &[]) }),
            Ok(RegistrationAction::Keep)
        );
        let registered = written(&pod, &world(None, &[]));
        assert_eq!(policy(&registered), "Fail");
        assert!(pod.is_served_by(&registered));
        assert_eq!(next_step(&pod, &world(Some(&registered), &[])), Ok(RegistrationAction::Keep));
        assert_ne!(next_step(&in_pod(Some("owner")), &world(Some(&registered), &[])), Ok(RegistrationAction::Keep));
    }

    #[test]
    fn hosts_and_pods_leave_each_others_alone() {
        let (host, pod) = (offer("a", "ca"), in_pod(None));
        for (first, second) in [(&host, &pod), (&pod, &host)] {
            let registered = written(first, &world(None, &[]));
            assert!(next_step(second, &world(Some(&registered), &[])).unwrap_err().contains("not made by Hookway"));
        }
    }

    #[test]
    fn a_registration_from_elsewhere_is_not_taken_over() {
        let foreign = MutatingWebhookConfiguration::default();
        assert!(next_step(&offer("a", "ca"), &world(Some(&foreign), &[])).unwrap_err().contains("not made by Hookway"));
    }
}

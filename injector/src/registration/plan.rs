//! Deciding what the MutatingWebhookConfiguration should be. Nothing here does I/O.
//!
//! Every injector reconciles the same object, and there is no leader. They all see each other's Leases and apply the
//! same rules, so they agree on the result and do not overwrite each other in a loop.

use hookway_cluster::api;
use hookway_cluster::membership::{LeaseAnnotations, Peer};
use hookway_cluster::suspension::suspending_condition;
use hookway_cluster::well_known::{
    CERT_MANAGER_INJECT_PREFIX, INJECTOR_REGISTRATION, INSTALLED_BY_ANNOTATION, INSTALLED_BY_CHART, INSTALLED_BY_HOST,
    RELAY_RECORD_ANNOTATION,
};
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::{MutatingWebhook, MutatingWebhookConfiguration};
use kube::ResourceExt;

use super::selectors::{SELECTORS_ANNOTATION, is_selecting_webhook};
use super::webhooks::{
    FailurePolicy, LocalInjector, URL_ANNOTATION, ca_bundle, failure_policy, first_webhook, is_added_by_aks,
    served_like, summarize,
};

/// What the watches currently show of the cluster.
pub(super) struct ObservedState {
    /// The stored configuration, if it exists.
    pub(super) registered: Option<MutatingWebhookConfiguration>,
    /// The injectors whose Leases are live. This one may be among them.
    pub(super) injectors: Vec<Peer>,
    /// The host of each API server, or `None` for one whose Lease does not name it.
    pub(super) api_server_hosts: Vec<Option<String>>,
    /// Whether the configuration may be created. It is false while the injector's Service has no ready endpoint.
    pub(super) may_create: bool,
}

/// The write to make, if any.
#[derive(Debug, PartialEq)]
pub(super) enum RegistrationAction {
    Keep,
    Create(MutatingWebhookConfiguration),
    Replace(MutatingWebhookConfiguration),
}

/// Decides what `local` should write. An error means that the configuration belongs to someone else, and gives the
/// remedy.
pub(super) fn plan(local: &LocalInjector, observed: &ObservedState) -> Result<RegistrationAction, String> {
    let installed_by = if local.service.is_some() { INSTALLED_BY_CHART } else { INSTALLED_BY_HOST };
    let Some(registered) = &observed.registered else {
        if !observed.may_create {
            return Ok(RegistrationAction::Keep);
        }
        let mut metadata = api::own_metadata(INJECTOR_REGISTRATION);
        metadata.annotations = Some([(INSTALLED_BY_ANNOTATION.into(), installed_by.into())].into());
        let failure_policy = choose_failure_policy(local, observed);
        let webhooks = Some([local.webhooks(failure_policy), local.selecting_webhooks(failure_policy)].concat());
        return Ok(RegistrationAction::Create(MutatingWebhookConfiguration { metadata, webhooks }));
    };

    if registered.annotations().get(INSTALLED_BY_ANNOTATION).is_none_or(|found| found != installed_by) {
        let location = if local.service.is_some() { "in a pod" } else { "on a host" };
        return Err(format!(
            "the MutatingWebhookConfiguration {INJECTOR_REGISTRATION} was not made by Hookway {location}; \
             delete it, or run with --injector-registration off"
        ));
    }
    if let Some(peer) = differing_registrant(local, registered, observed) {
        // Hosts take up new settings, and the steps of a CA rotation, at different times. As long as the stored
        // configuration works for this host too, it stays. The last host to change then writes the new one.
        if local.is_callable_by(registered) {
            return Ok(RegistrationAction::Keep);
        }
        return Err(conflict_message(local, peer));
    }

    let failure_policy = choose_failure_policy(local, observed);
    let mut webhooks = local.webhooks(failure_policy);
    let selectors_agree = local.selectors.is_some() && peer_with_other_selectors(local, observed).is_none();
    if selectors_agree {
        webhooks.extend(local.selecting_webhooks(failure_policy));
    }
    keep_changes_by_other_controllers(&mut webhooks, registered);
    if !selectors_agree {
        // Hosts read a new definition at different times, and the last of them to do so writes its webhook.
        let stored = registered.webhooks.iter().flatten().filter(|webhook| is_selecting_webhook(&webhook.name));
        let kept: Vec<_> = stored.map(|stored| served_like(&webhooks[0], stored)).collect();
        webhooks.extend(kept);
    }
    let is_owner_set = local.service.as_ref().is_none_or(|service| service.is_owner_set(registered));
    if registered.webhooks.as_ref() == Some(&webhooks) && is_owner_set {
        return Ok(RegistrationAction::Keep);
    }
    let metadata = registered.metadata.clone();
    Ok(RegistrationAction::Replace(MutatingWebhookConfiguration { metadata, webhooks: Some(webhooks) }))
}

/// Finds a live peer whose definitions have other selectors than those of `local`, or whose version has none.
fn peer_with_other_selectors<'a>(local: &LocalInjector, observed: &'a ObservedState) -> Option<&'a Peer> {
    let own = local.selectors.as_ref()?.fingerprint();
    other_injectors(local, observed).find(|peer| peer.annotation(SELECTORS_ANNOTATION) != Some(&own))
}

/// Chooses `Fail` once every API server can reach an injector, and `Ignore` until then.
fn choose_failure_policy(local: &LocalInjector, observed: &ObservedState) -> FailurePolicy {
    // Once pods can rely on getting their sidecars, a host that goes down must not take that guarantee away.
    let already_fails_closed = observed.registered.as_ref().is_some_and(|stored| failure_policy(stored) == "Fail");
    if already_fails_closed || local.service.is_some() || has_injector_beside_every_api_server(local, observed) {
        FailurePolicy::Fail
    } else {
        FailurePolicy::Ignore
    }
}

/// Whether the host of every API server runs an injector with the same URL, CA and selectors as `local`.
fn has_injector_beside_every_api_server(local: &LocalInjector, observed: &ObservedState) -> bool {
    let summary = local.lease_annotations();
    let has_injector = |host: &str| {
        host.eq_ignore_ascii_case(&local.host)
            || other_injectors(local, observed)
                .any(|peer| host.eq_ignore_ascii_case(&peer.host) && announces(peer, &summary))
    };
    let hosts = &observed.api_server_hosts;
    !hosts.is_empty() && hosts.iter().all(|host| host.as_deref().is_some_and(has_injector))
}

/// Finds a live peer whose settings are those of `registered`, if they differ from the settings of `local`.
fn differing_registrant<'a>(
    local: &LocalInjector,
    registered: &MutatingWebhookConfiguration,
    observed: &'a ObservedState,
) -> Option<&'a Peer> {
    let summary = summarize(first_webhook(registered)?);
    if summary == local.lease_annotations() {
        return None;
    }
    other_injectors(local, observed).find(|peer| announces(peer, &summary))
}

fn other_injectors<'a>(local: &LocalInjector, observed: &'a ObservedState) -> impl Iterator<Item = &'a Peer> {
    observed.injectors.iter().filter(|peer| peer.host != local.host)
}

/// Whether the Lease of `peer` has all the annotations in `summary`.
fn announces(peer: &Peer, summary: &LeaseAnnotations) -> bool {
    summary.iter().all(|(key, value)| peer.annotation(key) == Some(value))
}

fn conflict_message(local: &LocalInjector, peer: &Peer) -> String {
    let (difference, remedy) = if peer.annotation(URL_ANNOTATION) == Some(&local.url()) {
        ("CA", "give every host the same CA")
    } else if local.service.is_some() {
        ("Service", "install Hookway's injector only once in a cluster")
    } else {
        ("address", "give every host the same --injector-listen")
    };
    format!("{} has registered another {difference}, which this host leaves alone; {remedy}", peer.host)
}

/// Copies into `desired` the fields that cert-manager, the relay, AKS and `hookway suspend` have set in `registered`.
/// Otherwise the injector would undo their writes, and the controllers among them would undo its own, for ever.
fn keep_changes_by_other_controllers(desired: &mut [MutatingWebhook], registered: &MutatingWebhookConfiguration) {
    if registered.annotations().keys().any(|key| key.starts_with(CERT_MANAGER_INJECT_PREFIX)) {
        let bundle = ca_bundle(registered);
        for webhook in desired.iter_mut() {
            webhook.client_config.ca_bundle = if bundle.is_empty() { None } else { Some(ByteString(bundle.into())) };
        }
    }
    let is_relayed = registered.annotations().contains_key(RELAY_RECORD_ANNOTATION);
    for webhook in desired {
        let Some(stored) = registered.webhooks.iter().flatten().find(|stored| stored.name == webhook.name) else {
            continue;
        };
        // The relay's controller points the webhook at another port of the same Service.
        if is_relayed
            && let Some(service) = &mut webhook.client_config.service
            && let Some(port) = stored.client_config.service.as_ref().and_then(|stored| stored.port)
        {
            service.port = Some(port);
        }
        if stored.match_conditions.iter().flatten().any(|condition| *condition == suspending_condition()) {
            webhook.match_conditions.get_or_insert_default().push(suspending_condition());
        }
        let stored_requirements = stored.namespace_selector.iter().flat_map(|selector| &selector.match_expressions);
        let requirements = webhook.namespace_selector.get_or_insert_default().match_expressions.get_or_insert_default();
        for added in stored_requirements.flatten().filter(|requirement| is_added_by_aks(requirement)) {
            // A definition's own selector may have the same key.
            if !requirements.contains(added) {
                requirements.push(added.clone());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelectorRequirement;

    use super::*;
    use crate::registration::selectors::WebhookSelectors;
    use crate::{Catalog, InjectorService, Policy};

    fn injector(host: &str, ca: &str) -> LocalInjector {
        LocalInjector {
            host: host.into(),
            authority: "127.0.0.1:9443".into(),
            service: None,
            ca_bundle: ca.into(),
            root: ca.into(),
            policy: Policy::new(Some("h"), "t"),
            selectors: Some(WebhookSelectors::of(&Catalog::default())),
        }
    }

    /// A cluster with API servers on the hosts `a` and `B`.
    fn observed(registered: Option<&MutatingWebhookConfiguration>, injectors: &[&LocalInjector]) -> ObservedState {
        let peer = |local: &&LocalInjector| Peer {
            host: local.host.clone(),
            facts: local
                .lease_annotations()
                .into_iter()
                .chain(local.selectors.iter().map(WebhookSelectors::annotation))
                .collect(),
            age: std::time::Duration::ZERO,
        };
        ObservedState {
            registered: registered.cloned(),
            injectors: injectors.iter().map(peer).collect(),
            api_server_hosts: vec![Some("a".into()), Some("B".into())],
            may_create: true,
        }
    }

    fn written(local: &LocalInjector, state: &ObservedState) -> MutatingWebhookConfiguration {
        match plan(local, state).unwrap() {
            RegistrationAction::Create(configuration) | RegistrationAction::Replace(configuration) => configuration,
            RegistrationAction::Keep => panic!("nothing was written"),
        }
    }

    #[test]
    fn it_fails_closed_once_every_api_server_has_an_injector_and_stays_so() {
        let a = injector("a", "ca");
        let b = injector("b", "ca");
        let first = written(&a, &observed(None, &[&a]));
        assert_eq!(failure_policy(&first), "Ignore");
        assert_eq!(plan(&a, &observed(Some(&first), &[&a, &injector("b", "other")])), Ok(RegistrationAction::Keep));

        let second = written(&b, &observed(Some(&first), &[&a]));
        assert_eq!(failure_policy(&second), "Fail");
        assert_eq!(plan(&a, &observed(Some(&second), &[&a])), Ok(RegistrationAction::Keep));
    }

    fn selecting(host: &str, ca: &str) -> LocalInjector {
        let catalog = Catalog::from_text("{name: a, autoInject: {podSelector: {matchLabels: {a: b}}}}");
        LocalInjector { selectors: Some(WebhookSelectors::of(&catalog)), ..injector(host, ca) }
    }

    #[test]
    fn a_selector_is_registered_once_every_injector_has_it() {
        let [old_a, old_b] = ["a", "b"].map(|host| injector(host, "ca"));
        let [new_a, new_b] = ["a", "b"].map(|host| selecting(host, "ca"));
        let without = written(&old_a, &observed(None, &[&old_b]));
        assert_eq!(plan(&new_a, &observed(Some(&without), &[&old_b])), Ok(RegistrationAction::Keep));

        let with = written(&new_b, &observed(Some(&without), &[&new_a]));
        assert_eq!(with.webhooks.as_ref().unwrap().len(), 3);
        assert_eq!(plan(&new_a, &observed(Some(&with), &[&new_b])), Ok(RegistrationAction::Keep));
        assert_eq!(plan(&old_a, &observed(Some(&with), &[&new_b])), Ok(RegistrationAction::Keep));
        assert_eq!(written(&old_b, &observed(Some(&with), &[&old_a])).webhooks, without.webhooks);
    }

    #[test]
    fn an_injector_that_has_not_read_its_definitions_keeps_the_selectors_and_renews_their_ca() {
        let registered = written(&selecting("a", "old"), &observed(None, &[]));
        let starting = LocalInjector { selectors: None, ..injector("a", "new") };
        let expected = written(&selecting("a", "new"), &observed(None, &[]));
        assert_eq!(written(&starting, &observed(Some(&registered), &[])).webhooks, expected.webhooks);
    }

    #[test]
    fn what_aks_adds_is_left_alone() {
        let a = injector("a", "ca");
        let b = injector("b", "ca");
        let mut registered = written(&a, &observed(None, &[&a, &b]));
        for webhook in registered.webhooks.iter_mut().flatten() {
            let added =
                LabelSelectorRequirement { key: "control-plane".into(), operator: "DoesNotExist".into(), values: None };
            webhook.namespace_selector.as_mut().unwrap().match_expressions.as_mut().unwrap().push(added);
        }
        assert_eq!(plan(&a, &observed(Some(&registered), &[&a, &b])), Ok(RegistrationAction::Keep));
        assert_eq!(summarize(&registered.webhooks.unwrap()[0]), a.lease_annotations());
    }

    #[test]
    fn a_suspension_is_left_alone_even_when_the_registration_is_rewritten() {
        let a = injector("a", "ca");
        let mut registered = written(&a, &observed(None, &[&a]));
        let conditions = registered.webhooks.as_mut().unwrap()[0].match_conditions.as_mut().unwrap();
        conditions.push(suspending_condition());
        let suspended = Some(conditions.clone());
        assert_eq!(plan(&a, &observed(Some(&registered), &[&a])), Ok(RegistrationAction::Keep));
        assert_eq!(summarize(first_webhook(&registered).unwrap()), a.lease_annotations());

        let rewritten = written(&injector("a", "new"), &observed(Some(&registered), &[]));
        assert_eq!(first_webhook(&rewritten).unwrap().match_conditions, suspended);
    }

    #[test]
    fn a_host_with_other_definitions_still_counts_as_an_injector() {
        let mut state = observed(None, &[&injector("b", "ca")]);
        state.injectors[0].facts.insert(hookway_cluster::well_known::DEFINITIONS_ANNOTATION.into(), "other".into());
        assert_eq!(failure_policy(&written(&injector("a", "ca"), &state)), "Fail");
    }

    #[test]
    fn it_fails_open_while_the_api_servers_are_unknown() {
        let unknown = ObservedState { api_server_hosts: Vec::new(), ..observed(None, &[]) };
        assert_eq!(failure_policy(&written(&injector("a", "ca"), &unknown)), "Ignore");
    }

    #[test]
    fn another_live_hosts_ca_is_left_alone() {
        let a = injector("a", "ca");
        let b = injector("b", "other");
        let registered = written(&a, &observed(None, &[]));
        assert!(plan(&b, &observed(Some(&registered), &[&a])).unwrap_err().starts_with("a has registered another CA"));
        assert_eq!(written(&b, &observed(Some(&registered), &[])).webhooks, Some(b.webhooks(FailurePolicy::Ignore)));
    }

    #[test]
    fn a_bundle_that_cert_manager_owns_is_left_alone() {
        let mut registered = written(&injector("a", "theirs"), &observed(None, &[]));
        assert_ne!(plan(&injector("a", "ours"), &observed(Some(&registered), &[])), Ok(RegistrationAction::Keep));
        registered.annotations_mut().insert("cert-manager.io/inject-ca-from".into(), "ns/certificate".into());
        assert_eq!(plan(&injector("a", "ours"), &observed(Some(&registered), &[])), Ok(RegistrationAction::Keep));
    }

    fn in_pod(owner: Option<&str>) -> LocalInjector {
        let service = InjectorService { name: "s".into(), namespace: "h".into(), owner: owner.map(Into::into) };
        LocalInjector { authority: "s.h.svc".into(), service: Some(service), ..injector("pod", "ca") }
    }

    #[test]
    fn a_service_is_registered_once_it_serves_and_fails_closed() {
        let pod = in_pod(None);
        assert_eq!(
            plan(&pod, &ObservedState { may_create: false, ..observed(None, &[]) }),
            Ok(RegistrationAction::Keep)
        );
        let registered = written(&pod, &observed(None, &[]));
        assert_eq!(failure_policy(&registered), "Fail");
        assert!(pod.is_callable_by(&registered));
        assert_eq!(plan(&pod, &observed(Some(&registered), &[])), Ok(RegistrationAction::Keep));
        assert_ne!(plan(&in_pod(Some("owner")), &observed(Some(&registered), &[])), Ok(RegistrationAction::Keep));
    }

    #[test]
    fn hosts_and_pods_leave_each_others_registration_alone() {
        let host = injector("a", "ca");
        let pod = in_pod(None);
        for (first, second) in [(&host, &pod), (&pod, &host)] {
            let registered = written(first, &observed(None, &[]));
            assert!(plan(second, &observed(Some(&registered), &[])).unwrap_err().contains("not made by Hookway"));
        }
    }

    #[test]
    fn a_registration_from_elsewhere_is_not_taken_over() {
        let foreign = MutatingWebhookConfiguration::default();
        assert!(
            plan(&injector("a", "ca"), &observed(Some(&foreign), &[])).unwrap_err().contains("not made by Hookway")
        );
    }
}

//! The ConfigMap in which gateways publish the trust bundle for agents.

use std::collections::{BTreeMap, BTreeSet};

use hookway_cluster::api::{self, ApiError};
use hookway_cluster::{Reflector, WatchSpec};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::PostParams;
use kube::{Api, Client};

pub use crate::deprecated::in_published::*;
use crate::trust::{Root, TrustBundle};

/// The name of the ConfigMap, which is in Hookway's namespace.
pub const NAME: &str = "hookway-roots";

/// Starts watching the ConfigMap.
pub fn watch(client: &Client, namespace: &str) -> Reflector<ConfigMap> {
    Reflector::start(client, WatchSpec::of::<ConfigMap>().in_namespace(namespace).named(NAME))
}

/// Reads the trust bundle in the ConfigMap. Returns `None` if its roots are missing or cannot be parsed.
pub fn read(config_map: &ConfigMap) -> Option<TrustBundle> {
    let data = config_map.data.as_ref()?;
    let roots = Root::parse_all(ROOTS_KEY, data.get(ROOTS_KEY)?.as_bytes()).ok()?;
    let retired = data.get(RETIRED_KEY).map(String::as_str).unwrap_or_default();
    Some(TrustBundle::new(roots, retired.split_whitespace().map(String::from).collect()))
}

/// Creates the ConfigMap, or updates `existing`. A conflict with another host's write is not an error.
pub async fn write(
    client: &Client,
    namespace: &str,
    trust: &TrustBundle,
    existing: Option<ConfigMap>,
) -> Result<(), ApiError> {
    let data = BTreeMap::from([
        (ROOTS_KEY.into(), trust.pem()),
        (RETIRED_KEY.into(), trust.retired().join("\n")),
        ("version".into(), "1".into()),
    ]);
    let metadata = existing.as_ref().map_or_else(|| api::own_metadata(NAME), |existing| existing.metadata.clone());
    let desired = ConfigMap { metadata, data: Some(data), ..ConfigMap::default() };
    let config_maps = Api::namespaced(client.clone(), namespace);
    let params = PostParams::default();
    let result = match existing {
        Some(_) => api::call("update", RESOURCE, config_maps.replace(NAME, &params, &desired)).await,
        None => api::create_in(client, namespace, RESOURCE, || config_maps.create(&params, &desired)).await,
    };
    match result {
        Err(error) if !error.is_conflict() => Err(error),
        _ => Ok(()),
    }
}

/// What a gateway knows when it decides whether to publish its trust bundle.
pub struct PublishContext<'a> {
    /// This gateway's current bundle.
    pub ours: &'a TrustBundle,
    /// The published bundle when this gateway last found no need to replace it. The gateway's store may have been given
    /// another CA since then.
    pub agreed: Option<&'a TrustBundle>,
    /// The fingerprints of the roots that the other live gateways trust.
    pub live: &'a BTreeSet<String>,
}

impl PublishContext<'_> {
    /// Decides whether this gateway should overwrite the `published` bundle with its own.
    ///
    /// It is an error if the published CA is unrelated to ours, or has retired ours. Agents may be relying on that CA,
    /// so the operator has to settle which one is right.
    pub fn should_replace(&self, published: Option<&TrustBundle>) -> Result<bool, String> {
        let Some(published) = published else { return Ok(true) };
        let ours = self.ours.fingerprints();
        let theirs = published.fingerprints();
        let not_retired = self.ours.merged(published).fingerprints();

        // Within the rotations of one CA, the published bundle may only move forward.
        if self.ours.is_related_to(published) && !ours.is_disjoint(&not_retired) {
            let trusts_retired_root = !ours.is_subset(&not_retired);
            let lacks_live_root = not_retired.difference(&ours).any(|root| self.live.contains(root));
            if trusts_retired_root || lacks_live_root {
                return Ok(false);
            }
            return Ok(ours != theirs || self.ours.is_renewal_of(published));
        }

        // If the operator has replaced the CA outright, the last gateway to change over publishes the new one.
        let used_published_ca = self.agreed.is_some_and(|agreed| agreed.fingerprints() == theirs);
        if used_published_ca && theirs.is_disjoint(self.live) {
            return Ok(true);
        }
        Err(format!(
            "this host's CA is not the one published in the ConfigMap {NAME}, which it leaves alone; \
             give every host the same CA, or delete the ConfigMap to publish this one"
        ))
    }
}

const RESOURCE: &str = "configmaps";
const ROOTS_KEY: &str = "ca.crt";
const RETIRED_KEY: &str = "retired";

#[cfg(test)]
mod tests {
    use super::*;
    use crate::authority::Authority;

    fn decide(
        ours: &TrustBundle,
        published: &TrustBundle,
        agreed: Option<&TrustBundle>,
        other_host: Option<&TrustBundle>,
    ) -> Option<bool> {
        let live = other_host.map(TrustBundle::fingerprints).unwrap_or_default();
        PublishContext { ours, agreed, live: &live }.should_replace(Some(published)).ok()
    }

    #[test]
    fn a_rotation_only_moves_the_published_bundle_forward() {
        let [old, new] = [(); 2].map(|()| Authority::in_memory().unwrap().root);
        let before = TrustBundle::new(vec![old.clone()], Vec::new());
        let both = TrustBundle::new(vec![old.clone(), new.clone()], Vec::new());
        let after = TrustBundle::new(vec![new], vec![old.fingerprint]);
        let against = |published| [&before, &both, &after].map(|ours| decide(ours, published, None, Some(published)));
        assert_eq!(against(&before), [Some(false), Some(true), Some(true)]);
        assert_eq!(against(&both), [Some(false), Some(false), Some(true)]);
        assert_eq!(against(&after), [None, Some(false), Some(false)], "a host on a retired CA says so");
        assert_eq!(decide(&before, &both, None, None), Some(true), "no gateway has the extra root");
    }

    #[test]
    fn a_renewed_certificate_for_the_same_key_replaces_the_old_and_never_the_other_way() {
        let root = Authority::in_memory().unwrap().root;
        let mut renewed = root.clone();
        renewed.validity.not_after += std::time::Duration::from_secs(1);
        let [old, new] = [root, renewed].map(|root| TrustBundle::new(vec![root], Vec::new()));
        assert_eq!([decide(&new, &old, None, Some(&old)), decide(&old, &new, None, None)], [Some(true), Some(false)]);
    }

    #[test]
    fn another_ca_is_published_only_when_the_last_gateway_changes_over() {
        let [first, second] = [(); 2].map(|()| Authority::in_memory().unwrap().trust());
        assert_eq!(decide(&second, &first, None, None), None);
        assert_eq!(decide(&second, &first, Some(&first), Some(&first)), None);
        assert_eq!(decide(&second, &first, Some(&first), Some(&second)), Some(true));
    }
}

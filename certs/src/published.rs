//! The ConfigMap from which agents learn the roots.

use std::collections::BTreeSet;

use hookway_cluster::api::{self, ApiError};
use hookway_cluster::{Collection, Mirror};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::PostParams;
use kube::{Api, Client};

pub use crate::deprecated::in_published::*;
use crate::trust::{Root, TrustBundle};

pub const NAME: &str = "hookway-roots";

pub fn watch(client: &Client, namespace: &str) -> Mirror<ConfigMap> {
    Mirror::start(client, Collection::of::<ConfigMap>().in_namespace(namespace).named(NAME))
}

/// `None` if it holds no root.
pub fn read(config_map: &ConfigMap) -> Option<TrustBundle> {
    let data = config_map.data.as_ref()?;
    let retired = data.get(RETIRED).into_iter().flat_map(|list| list.split_whitespace()).map(Into::into).collect();
    Some(TrustBundle::new(Root::parse_all(ROOTS, data.get(ROOTS)?.as_bytes()).ok()?, retired))
}

/// What a gateway knows when it decides whether to publish its roots.
pub struct PublishContext<'a> {
    pub ours: &'a TrustBundle,
    /// What this process last agreed with the ConfigMap on. Its source may since have been given another CA.
    pub agreed: Option<&'a TrustBundle>,
    /// The roots that other live gateways trust.
    pub live: &'a BTreeSet<String>,
}

impl PublishContext<'_> {
    /// An error is a published CA that ours does not follow from, and that agents may be relying on.
    pub fn should_replace(&self, published: Option<&TrustBundle>) -> Result<bool, String> {
        let Some(published) = published else { return Ok(true) };
        let (ours, theirs) = (self.ours.fingerprints(), published.fingerprints());
        let merged = self.ours.merged(published).fingerprints();
        if self.ours.is_related_to(published) && !ours.is_disjoint(&merged) {
            let is_behind = !ours.is_subset(&merged) || merged.difference(&ours).any(|root| self.live.contains(root));
            return Ok(!is_behind && (ours != theirs || self.ours.renews(published)));
        }
        if self.agreed.is_some_and(|agreed| agreed.fingerprints() == theirs) && theirs.is_disjoint(self.live) {
            return Ok(true);
        }
        Err(format!(
            "this host's CA is not the one published in the ConfigMap {NAME}, which it leaves alone; \
             give every host the same CA, or delete the ConfigMap to publish this one"
        ))
    }
}

/// Creates the ConfigMap, or replaces `existing`. Losing a race to another host is no error.
pub async fn write(
    client: &Client,
    namespace: &str,
    trust: &TrustBundle,
    existing: Option<ConfigMap>,
) -> Result<(), ApiError> {
    let data = [(ROOTS, trust.pem()), (RETIRED, trust.retired().join("\n")), ("version", "1".into())];
    let metadata = existing.as_ref().map_or_else(|| api::own_metadata(NAME), |existing| existing.metadata.clone());
    let wanted =
        ConfigMap { metadata, data: Some(data.map(|(key, value)| (key.into(), value)).into()), ..Default::default() };
    let (maps, params) = (Api::namespaced(client.clone(), namespace), PostParams::default());
    let written = match existing {
        Some(_) => api::call("update", "configmaps", maps.replace(NAME, &params, &wanted)).await,
        None => api::create_in(client, namespace, "configmaps", || maps.create(&params, &wanted)).await,
    };
    written.map(drop).or_else(|error| if error.is_conflict() { Ok(()) } else { Err(error) })
}

const ROOTS: &str = "ca.crt";
const RETIRED: &str = "retired";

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
    fn a_rotation_only_moves_it_forward() {
        let [old, new] = [(); 2].map(|()| Authority::for_test().root);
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
        let root = Authority::for_test().root;
        let mut renewed = root.clone();
        renewed.validity.not_after += std::time::Duration::from_secs(1);
        let [old, new] = [root, renewed].map(|root| TrustBundle::new(vec![root], Vec::new()));
        assert_eq!([decide(&new, &old, None, Some(&old)), decide(&old, &new, None, None)], [Some(true), Some(false)]);
    }

    #[test]
    fn another_ca_replaces_it_only_when_its_last_user_changes_over() {
        let [first, second] = [(); 2].map(|()| Authority::for_test().trust());
        assert_eq!(decide(&second, &first, None, None), None);
        assert_eq!(decide(&second, &first, Some(&first), Some(&first)), None);
        assert_eq!(decide(&second, &first, Some(&first), Some(&second)), Some(true));
    }
}

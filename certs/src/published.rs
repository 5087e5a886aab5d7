//! The ConfigMap from which agents learn the roots.

use std::collections::BTreeSet;

use hookway_cluster::api::{self, ApiError};
use hookway_cluster::{Collection, Mirror};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::PostParams;
use kube::{Api, Client};

use crate::trust::{Root, Trust};

pub const NAME: &str = "hookway-roots";

pub fn watch(client: &Client, namespace: &str) -> Mirror<ConfigMap> {
    Mirror::start(client, Collection::of::<ConfigMap>().in_namespace(namespace).named(NAME))
}

/// `None` if it holds no root.
pub fn read(config_map: &ConfigMap) -> Option<Trust> {
    let data = config_map.data.as_ref()?;
    let retired = data.get(RETIRED).into_iter().flat_map(|list| list.split_whitespace()).map(Into::into).collect();
    Some(Trust::new(Root::parse_all(data.get(ROOTS)?.as_bytes()).ok()?, retired))
}

/// Whether `ours` should replace what is `published`. `live` are the roots that other live gateways trust.
///
/// An error is a CA that has nothing to do with ours, and which agents may be relying on.
pub fn should_write(ours: &Trust, published: Option<&Trust>, live: &BTreeSet<String>) -> Result<bool, String> {
    let Some(published) = published else { return Ok(true) };
    if !ours.is_related_to(published) {
        return Err(format!(
            "this host's CA is not the one published in the ConfigMap {NAME}, which it leaves alone; \
             give every host the same CA, or delete the ConfigMap to publish this one"
        ));
    }
    let (our_roots, merged) = (ours.fingerprints(), ours.merged(published).fingerprints());
    let is_behind = !our_roots.is_subset(&merged) || merged.difference(&our_roots).any(|root| live.contains(root));
    Ok(!is_behind && our_roots != published.fingerprints())
}

/// Creates the ConfigMap, or replaces `existing`. Losing a race to another host is no error.
pub async fn write(
    client: &Client,
    namespace: &str,
    trust: &Trust,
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

    #[test]
    fn it_only_moves_forward_and_never_to_a_strangers_ca() {
        let [old, new, stranger] = [(); 3].map(|()| Authority::for_test().root);
        let stages = [
            Trust::new(vec![old.clone()], Vec::new()),
            Trust::new(vec![old.clone(), new.clone()], Vec::new()),
            Trust::new(vec![new], vec![old.fingerprint]),
        ];
        for (our_stage, ours) in stages.iter().enumerate() {
            for (stage, published) in stages.iter().enumerate() {
                assert_eq!(should_write(ours, Some(published), &published.fingerprints()), Ok(our_stage > stage));
            }
            assert!(should_write(&Trust::new(vec![stranger.clone()], Vec::new()), Some(ours), &[].into()).is_err());
        }
        assert_eq!(should_write(&stages[0], Some(&stages[1]), &[].into()), Ok(true), "no gateway has the extra root");
    }
}

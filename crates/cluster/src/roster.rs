//! The list of its agents that each gateway publishes, so that they can be seen with only a kubeconfig.
//!
//! The list is on a Lease of its own. It cannot be on the gateway's membership Lease, which is rewritten every ten
//! seconds and which every agent watches. An object's annotations are limited to 256 KiB and a node's name can have 253
//! bytes, so the list holds a hash of each name, and a reader looks up the Nodes that it knows.

use std::collections::BTreeMap;
use std::hash::Hasher;

use hookway_base::text::printable_ascii;
use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use crate::api;
use crate::membership::{self, Peer};
use crate::well_known::{GATEWAY_ROLE, VERSION_ANNOTATION};

/// The agents that have a tunnel to one gateway.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Roster(BTreeMap<u64, AgentFacts>);

/// What a gateway knows of one agent.
#[derive(Clone, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AgentFacts {
    /// It is `None` for an agent of the first release, which does not tell.
    pub version: Option<String>,
    /// Whether the agent lacks one of the gateway's roots, or has yet to get a certificate from the one that signs.
    pub behind_rotation: bool,
}

/// What one gateway has published.
pub struct GatewayReport {
    /// The gateway's membership Lease.
    pub peer: Peer,
    /// Its agents. It is `None` if the gateway publishes none, or if it says that what it published is out of date.
    pub roster: Option<Roster>,
}

impl Roster {
    /// Lists `agents` by their nodes' names. It is `None` if there are more than a Lease can hold.
    pub fn of<'a>(agents: impl IntoIterator<Item = (&'a str, AgentFacts)>) -> Option<Self> {
        let by_hash: BTreeMap<_, _> = agents.into_iter().map(|(node, facts)| (hash(node), facts)).collect();
        (by_hash.len() <= MAX_AGENTS).then_some(Self(by_hash))
    }

    /// The agent on `node`, if it has a tunnel to the gateway.
    pub fn agent_on(&self, node: &str) -> Option<&AgentFacts> {
        self.0.get(&hash(node))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The name of the Lease that lists the agents of the gateway on `host`.
    pub fn lease_name(host: &str) -> String {
        membership::object_name("agents-of", host)
    }

    /// The Lease that holds this list. It is owned by `membership`, the gateway's own Lease, and so is deleted with it.
    pub fn to_lease(&self, membership: &Lease) -> Lease {
        let mut nodes_by_facts = BTreeMap::<AgentFacts, String>::new();
        for (node, facts) in &self.0 {
            let version = facts.version.as_ref().map(|version| printable_ascii(version, MAX_VERSION_BYTES));
            let mut facts = AgentFacts { version, ..*facts };
            // Agents say their own versions, so they must not be able to make the list too large to write.
            if nodes_by_facts.len() >= MAX_GROUPS && !nodes_by_facts.contains_key(&facts) {
                facts.version = None;
            }
            nodes_by_facts.entry(facts).or_default().push_str(&format!("{node:x} "));
        }
        let groups: Vec<_> = nodes_by_facts.into_iter().map(|(facts, nodes)| Group { facts, nodes }).collect();
        let mut metadata = api::own_metadata(&Self::lease_name(&Peer::of(membership).host));
        metadata.annotations = Some([(AGENTS_ANNOTATION.into(), serde_json::json!(groups).to_string())].into());
        metadata.owner_references = kube::Resource::owner_ref(membership, &()).map(|owner| vec![owner]);
        Lease { metadata, spec: None }
    }

    fn from_lease(lease: &Lease) -> Option<Self> {
        let groups: Vec<Group> = serde_json::from_str(lease.annotations().get(AGENTS_ANNOTATION)?).ok()?;
        let mut by_hash = BTreeMap::new();
        for Group { facts, nodes } in groups {
            for node in nodes.split_whitespace() {
                by_hash.insert(u64::from_str_radix(node, 16).ok()?, facts.clone());
            }
        }
        Some(Self(by_hash))
    }
}

impl GatewayReport {
    /// Finds the gateways in `leases`, which must be all the Leases of Hookway's namespace.
    pub fn all_in(leases: &[Lease]) -> Vec<Self> {
        let read = |membership| {
            let peer = Peer::of(membership);
            // After a downgrade, the list that the later release left is no longer kept up to date.
            let is_current =
                peer.annotation(VERSION_ANNOTATION).is_some() && peer.annotation(PROBLEM_ANNOTATION).is_none();
            let name = Roster::lease_name(&peer.host);
            let lease = leases.iter().find(|lease| is_current && lease.name_any() == name);
            Self { roster: lease.and_then(Roster::from_lease), peer }
        };
        leases.iter().filter(|lease| membership::role_of(lease) == Some(GATEWAY_ROLE)).map(read).collect()
    }
}

/// The annotation on a gateway's membership Lease that says why its list of agents is not up to date.
pub const PROBLEM_ANNOTATION: &str = "hookway.dev/agents-problem";
/// The annotation on a gateway's membership Lease that gives the phase of the CA's rotation, if Hookway manages the CA.
pub const ROTATION_ANNOTATION: &str = "hookway.dev/rotation";

/// The agents that have the same facts, as the annotation stores them.
#[derive(Deserialize, Serialize)]
struct Group {
    #[serde(flatten)]
    facts: AgentFacts,
    /// The hashes of their nodes' names, in hexadecimal and separated by spaces.
    nodes: String,
}

/// The hash is 64-bit FNV-1a, because every release must compute the same value.
fn hash(node: &str) -> u64 {
    let mut hasher = fnv::FnvHasher::default();
    hasher.write(node.as_bytes());
    hasher.finish()
}

const AGENTS_ANNOTATION: &str = "hookway.dev/agents";
const MAX_AGENTS: usize = 14_000;
const MAX_GROUPS: usize = 64;
const MAX_VERSION_BYTES: usize = 40;

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn gateway(annotations: Value) -> Lease {
        let labels = json!({"hookway.dev/role": "gateway"});
        let metadata = json!({"name": "gateway-a", "uid": "1", "labels": labels, "annotations": annotations});
        serde_json::from_value(json!({"metadata": metadata, "spec": {"holderIdentity": "a"}})).unwrap()
    }

    fn read_back(roster: &Roster, annotations: Value) -> Option<Roster> {
        let membership = gateway(annotations);
        GatewayReport::all_in(&[roster.to_lease(&membership), membership]).remove(0).roster
    }

    fn long_names(count: usize) -> Vec<String> {
        (0..count).map(|number| format!("{number:n>253}")).collect()
    }

    #[test]
    fn five_thousand_agents_are_read_back_by_their_nodes_names() {
        let names = long_names(5001);
        let facts = |index: usize| AgentFacts {
            version: (!index.is_multiple_of(3)).then(|| format!("1.{}", index % 3)),
            behind_rotation: index.is_multiple_of(7),
        };
        let roster = Roster::of((0..5000).map(|index| (names[index].as_str(), facts(index)))).unwrap();
        let read = read_back(&roster, json!({VERSION_ANNOTATION: "1"})).unwrap();
        assert!((0..5000).all(|index| read.agent_on(&names[index]) == Some(&facts(index))));
        assert_eq!(read.agent_on(&names[5000]), None);
    }

    #[test]
    fn the_largest_list_fits_the_limit_on_annotations_whatever_versions_the_agents_claim() {
        let names = long_names(MAX_AGENTS + 1);
        let claims = |count| {
            names[..count].iter().enumerate().map(|(index, name)| {
                let version = Some(format!("{index}{}", "\"".repeat(100)));
                (name.as_str(), AgentFacts { version, behind_rotation: index.is_multiple_of(2) })
            })
        };
        let lease = Roster::of(claims(MAX_AGENTS)).unwrap().to_lease(&gateway(json!({})));
        let size: usize = lease.annotations().iter().map(|(key, value)| key.len() + value.len()).sum();
        assert!(size < 256 << 10, "{size}");
        assert_eq!(Roster::of(claims(MAX_AGENTS + 1)), None);
    }

    #[test]
    fn a_list_is_not_believed_after_a_downgrade_or_while_the_gateway_cannot_write_it() {
        let roster = Roster::of([("node-1", AgentFacts::default())]).unwrap();
        assert_eq!(read_back(&roster, json!({})), None);
        assert_eq!(read_back(&roster, json!({VERSION_ANNOTATION: "1", PROBLEM_ANNOTATION: "refused"})), None);
    }

    #[test]
    fn the_hash_is_the_published_one_of_fnv_1a() {
        assert_eq!(hash("foobar"), 0x8594_4171_f739_67e8);
    }
}

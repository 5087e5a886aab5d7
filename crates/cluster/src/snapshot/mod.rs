//! The snapshot of the cluster, and the sources that keep it current.
//!
//! A source (`from_api` or `from_files`) passes each object's JSON through `decode`, and applies the result to a
//! working copy of the [`Snapshot`]. The `store` publishes clones of that copy, which readers load without a lock.

mod decode;
mod disk_cache;
pub(crate) mod endpoints;
pub(crate) mod from_api;
pub(crate) mod from_files;
mod index;
pub(crate) mod store;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use self::index::{Edit, Index};
use crate::callers::VerifiedCall;
use crate::model::{
    Call, Caller, Key, Kind, Node, Object, PodId, PodNames, Service, ServiceType, Slice, StoredCaller, StoredService,
    StoredSlice,
};

/// The state of the cluster at one moment, indexed for the lookups that DNS and the proxy make.
///
/// Its maps are persistent data structures, so a clone is cheap and a change copies only the parts that it touches.
#[derive(Clone, Default)]
pub struct Snapshot {
    /// Every object by its key, in one map for each [`Kind`]. The fields after `synced` are derived from these.
    objects: [imbl::HashMap<Key, Object>; Kind::ALL.len()],
    /// Whether each [`Kind`] has been listed in full.
    synced: [bool; Kind::ALL.len()],
    services_by_ip: Index<IpAddr, Service>,
    services_by_external_name: Index<Box<str>, Service>,
    service_counts_by_namespace: imbl::HashMap<Box<str>, usize>,
    services_asking_for_capture: Index<Key, Service>,
    /// The selector of each Service that asks for the shield.
    selectors_to_shield: imbl::HashMap<Key, Arc<BTreeMap<String, String>>>,
    slices_by_service: Index<Key, Slice>,
    slices_by_ip: Index<IpAddr, Slice>,
    pod_names_by_service: Index<Key, PodNames>,
    nodes_by_ip: Index<IpAddr, Node>,
    nodes_by_host_name: Index<Box<str>, Node>,
    callers_by_service: Index<Key, Caller>,
}

impl Snapshot {
    /// Whether these kinds have been listed in full. Until then, an object that is missing may still exist.
    pub fn has_synced(&self, kinds: &[Kind]) -> bool {
        kinds.iter().all(|kind| self.synced[*kind as usize])
    }

    /// The number of objects of `kind`. Those that Hookway has no use for, such as most CRDs, are not counted.
    pub fn count(&self, kind: Kind) -> usize {
        self.objects[kind as usize].len()
    }

    /// The Service with the key `namespace/name`.
    pub fn service(&self, key: &str) -> Option<&Arc<Service>> {
        self.objects[Kind::Service as usize].get(key).and_then(as_service)
    }

    /// Whether `service` is annotated `hookway.dev/fail-fast: "true"`.
    pub fn asks_to_fail_fast(&self, service: &Key) -> bool {
        let object = self.objects[Kind::Service as usize].get(service);
        matches!(object, Some(Object::Service(stored)) if stored.asks_to_fail_fast)
    }

    /// Every Service, in no particular order.
    pub fn services(&self) -> impl Iterator<Item = &Arc<Service>> {
        self.objects[Kind::Service as usize].values().filter_map(as_service)
    }

    /// The Service with this ClusterIP. While an address passes between two Services, it is the one written last.
    pub fn service_at(&self, cluster_ip: IpAddr) -> Option<&Arc<Service>> {
        self.services_by_ip.get(&cluster_ip).last()
    }

    /// The ClusterIPs whose Service may differ from the one in `earlier`.
    ///
    /// The cost is in proportion to the number of changes between the two snapshots, not to the cluster's size.
    pub fn cluster_ips_changed_since(&self, earlier: &Self) -> Vec<IpAddr> {
        self.services_by_ip.keys_changed_since(&earlier.services_by_ip)
    }

    /// The ExternalName Services that point at `host`.
    pub fn services_pointing_at(&self, host: &str) -> &[Arc<Service>] {
        self.services_by_external_name.get(host)
    }

    pub fn has_services_in(&self, namespace: &str) -> bool {
        self.service_counts_by_namespace.contains_key(namespace)
    }

    /// The Services that the API server calls or that ask to be captured. One that does both appears twice.
    pub fn webhook_services(&self) -> impl Iterator<Item = &Arc<Service>> {
        let keys = self.callers_by_service.keys().chain(self.services_asking_for_capture.keys());
        keys.filter_map(|key| self.service(key.as_str()))
    }

    /// The Services that are annotated `hookway.dev/shield: "true"`, each with its selector, in no particular order.
    ///
    /// Those that have so far only been read from the disk cache are left out.
    pub fn services_asking_for_shield(&self) -> impl Iterator<Item = (&Arc<Service>, &BTreeMap<String, String>)> {
        self.selectors_to_shield.iter().filter_map(|(key, selector)| Some((self.service(key.as_str())?, &**selector)))
    }

    /// Every call that the API server makes, whether or not its Service exists. There can be duplicates.
    pub fn calls(&self) -> impl Iterator<Item = &Call> {
        self.callers_by_service.keys().flat_map(|service| self.calls_to(service))
    }

    /// Every call with its `caBundle`, except those that have so far only been read from the disk cache.
    pub fn verified_calls(&self) -> impl Iterator<Item = &VerifiedCall> {
        Kind::CALLERS.into_iter().flat_map(|kind| self.objects(kind)).flat_map(|(_, object)| match object {
            Object::Caller(stored) => &*stored.verified,
            _ => &[],
        })
    }

    /// The calls that the API server makes to `service`.
    pub fn calls_to<'a>(&'a self, service: &'a Key) -> impl Iterator<Item = &'a Call> {
        let calls = self.callers_by_service.get(service).iter().flat_map(|caller| &caller.calls);
        calls.filter(move |call| call.service == *service)
    }

    /// Whether `service` serves an admission or conversion webhook. Serving only an APIService does not count.
    pub fn serves_webhook(&self, service: &Key) -> bool {
        let is_api_service = |caller: &Arc<Caller>| {
            let mut api_services = self.objects[Kind::ApiService as usize].values();
            api_services.any(|object| matches!(object, Object::Caller(api) if Arc::ptr_eq(&api.caller, caller)))
        };
        !self.callers_by_service.get(service).iter().all(is_api_service)
    }

    /// Whether an APIService calls this `port` of `service`.
    pub fn serves_aggregated_api(&self, service: &Key, port: u16) -> bool {
        self.objects(Kind::ApiService)
            .filter_map(|(name, _)| self.api_service_call(name.as_str()))
            .any(|call| call.service == *service && call.port == port)
    }

    /// The Service port that serves the APIService `name`.
    pub fn api_service_call(&self, name: &str) -> Option<&Call> {
        match self.objects[Kind::ApiService as usize].get(name) {
            Some(Object::Caller(stored)) => stored.caller.calls.first(),
            _ => None,
        }
    }

    /// The EndpointSlices of the Service with the key `namespace/name`.
    pub fn slices_of(&self, service: &str) -> &[Arc<Slice>] {
        self.slices_by_service.get(service)
    }

    /// The EndpointSlices, of any Service, that have an endpoint at `ip`.
    pub fn slices_listing(&self, ip: IpAddr) -> &[Arc<Slice>] {
        self.slices_by_ip.get(&ip)
    }

    /// The name of `pod`, which `service` lists at `ip`. It is not known for a slice from the disk cache.
    pub fn pod_name(&self, service: &Key, pod: PodId, ip: IpAddr) -> Option<&str> {
        self.pod_names_by_service.get(service).iter().find_map(|names| names.get(pod, ip))
    }

    pub fn node(&self, name: &str) -> Option<&Arc<Node>> {
        match self.objects[Kind::Node as usize].get(name) {
            Some(Object::Node(node)) => Some(node),
            _ => None,
        }
    }

    /// The name of every Node, in no particular order.
    pub fn node_names(&self) -> impl Iterator<Item = &Key> {
        self.objects[Kind::Node as usize].keys()
    }

    /// The Nodes that claim `ip`. Each kubelet reports its own addresses, so there can be several.
    pub fn nodes_at(&self, ip: IpAddr) -> &[Arc<Node>] {
        self.nodes_by_ip.get(&ip)
    }

    /// The Nodes that have `host`, which is in lower case, among their addresses.
    pub fn nodes_with_host_name(&self, host: &str) -> &[Arc<Node>] {
        self.nodes_by_host_name.get(host)
    }

    fn objects(&self, kind: Kind) -> impl Iterator<Item = (&Key, &Object)> {
        self.objects[kind as usize].iter()
    }

    /// Adds or replaces the object at `key`, or removes it if `object` is `None`. Returns whether anything changed.
    fn set(&mut self, kind: Kind, key: Key, object: Option<Object>) -> bool {
        let objects = &mut self.objects[kind as usize];
        if objects.get(&key) == object.as_ref() {
            return false;
        }
        let old = match &object {
            Some(object) => objects.insert(key, object.clone()),
            None => objects.remove(&key),
        };
        if let Some(old) = old {
            self.update_indexes(Edit::Remove, &old);
        }
        if let Some(new) = object {
            self.update_indexes(Edit::Add, &new);
        }
        true
    }

    /// Marks `kind` as synced, and removes the objects for which `keep` is false. Returns whether anything changed.
    fn finish_list(&mut self, kind: Kind, keep: impl Fn(&Key) -> bool) -> bool {
        let deleted: Vec<Key> = self.objects(kind).map(|(key, _)| key).filter(|key| !keep(key)).cloned().collect();
        let changed = !self.synced[kind as usize] || !deleted.is_empty();
        self.synced[kind as usize] = true;
        for key in deleted {
            self.set(kind, key, None);
        }
        changed
    }

    fn update_indexes(&mut self, edit: Edit, object: &Object) {
        match object {
            Object::Service(StoredService { service, shield, .. }) => {
                self.update_service_indexes(edit, service);
                match (edit, shield) {
                    (Edit::Add, Some(selector)) => {
                        _ = self.selectors_to_shield.insert(service.key.clone(), selector.clone())
                    }
                    (Edit::Remove, Some(_)) => _ = self.selectors_to_shield.remove(&service.key),
                    (_, None) => {}
                }
            }
            Object::Slice(StoredSlice { slice, pod_names }) => {
                if let Some(pod_names) = pod_names {
                    self.pod_names_by_service.edit(edit, slice.service.clone(), pod_names);
                }
                self.slices_by_service.edit(edit, slice.service.clone(), slice);
                for endpoint in &slice.endpoints {
                    self.slices_by_ip.edit(edit, endpoint.ip, slice);
                }
            }
            Object::Node(node) => {
                for ip in &node.ips {
                    self.nodes_by_ip.edit(edit, *ip, node);
                }
                for host in &node.host_names {
                    self.nodes_by_host_name.edit(edit, host.clone(), node);
                }
            }
            Object::Caller(StoredCaller { caller, .. }) => {
                for call in &caller.calls {
                    self.callers_by_service.edit(edit, call.service.clone(), caller);
                }
            }
        }
    }

    fn update_service_indexes(&mut self, edit: Edit, service: &Arc<Service>) {
        for ip in service.cluster_ips() {
            self.services_by_ip.edit(edit, *ip, service);
        }
        if let ServiceType::ExternalName(host) = &service.service_type {
            self.services_by_external_name.edit(edit, host.clone(), service);
        }
        if service.asks_for_capture {
            self.services_asking_for_capture.edit(edit, service.key.clone(), service);
        }
        let namespace = service.key.namespace();
        let count = self.service_counts_by_namespace.entry(namespace.into()).or_default();
        match edit {
            Edit::Add => *count += 1,
            Edit::Remove if *count > 1 => *count -= 1,
            Edit::Remove => {
                self.service_counts_by_namespace.remove(namespace);
            }
        }
    }
}

fn as_service(object: &Object) -> Option<&Arc<Service>> {
    match object {
        Object::Service(stored) => Some(&stored.service),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::model::StoredService;

    fn ip(last: u8) -> IpAddr {
        [10, 96, 0, last].into()
    }

    fn key(id: u8) -> Key {
        Key::namespaced(&format!("ns{}", id % 3), &format!("s{id}"))
    }

    fn service(id: u8, address: u8) -> Object {
        let service_type = ServiceType::ClusterIp([ip(address)].into());
        let service = Arc::new(Service {
            key: key(id),
            uid: None,
            service_type,
            asks_for_relay: false,
            relay_ports: [].into(),
            ports: [].into(),
            asks_for_capture: address == 0,
        });
        Object::Service(StoredService { service, asks_to_fail_fast: false, shield: None })
    }

    #[test]
    fn a_published_snapshot_is_not_changed_by_later_edits() {
        let mut working = Snapshot::default();
        working.set(Kind::Service, key(1), Some(service(1, 1)));
        let published = working.clone();
        assert!(!working.set(Kind::Service, key(1), Some(service(1, 1))), "the same object is no change");
        assert!(working.finish_list(Kind::Service, |_| false));
        assert!(working.service_at(ip(1)).is_none() && working.has_synced(&[Kind::Service]));
        assert!(published.service_at(ip(1)).is_some() && !published.has_synced(&[Kind::Service]));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn indexes_follow_any_order_of_changes(
            changes in prop::collection::vec((0..6u8, prop::option::of(0..4u8)), 0..40),
        ) {
            let mut snapshot = Snapshot::default();
            let mut expected = BTreeMap::new();
            for (id, address) in changes {
                snapshot.set(Kind::Service, key(id), address.map(|address| service(id, address)));
                expected.insert(id, address);
            }
            let services_at = |address| expected.values().filter(|latest| **latest == Some(address)).count();
            for address in 0..4 {
                prop_assert_eq!(snapshot.services_by_ip.get(&ip(address)).len(), services_at(address));
            }
            prop_assert_eq!(snapshot.webhook_services().count(), services_at(0));
            for namespace in 0..3 {
                let occupied = expected.iter().any(|(id, address)| id % 3 == namespace && address.is_some());
                prop_assert_eq!(snapshot.has_services_in(&format!("ns{namespace}")), occupied);
            }
        }
    }
}

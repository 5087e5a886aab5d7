//! Tests that run a simulated Service through all the steps of its plan.

use hookway_cluster::Kind;
use hookway_cluster::callers::CallerObject;
use serde_json::{Value, json};

use super::assignment::FIRST_RELAY_PORT;
use super::*;

#[test]
fn nothing_changes_without_a_replica_and_everything_is_undone() {
    let mut cluster = SimulatedCluster::new(&[443, 443]);
    let before = SimulatedCluster::new(&[]).service;
    assert_eq!((cluster.settle(true, &[]), &cluster.service), (vec!["no relay".into()], &before));
    cluster.settle(true, &[1, 2]);
    assert_eq!((cluster.called.clone(), cluster.replica_counts()), (vec![61443, 61443], vec![2]));
    cluster.settle(true, &[]);
    assert_eq!(cluster.replica_counts(), [2], "an outage of every relay undoes nothing");
    cluster.settle(false, &[]);
    assert_eq!((cluster.called, cluster.service, cluster.slices.len()), (vec![443, 443], before, 0));
}

#[test]
fn a_second_port_takes_replicas_from_the_first() {
    let mut cluster = SimulatedCluster::new(&[443]);
    cluster.settle(true, &[1, 2, 3, 4]);
    cluster.called.push(8443);
    cluster.originals.push(8443);
    cluster.settle(true, &[1, 2, 3, 4]);
    assert_eq!((cluster.called.clone(), cluster.replica_counts()), (vec![61443, 61444], vec![2, 2]));
    cluster.settle(true, &[5, 6]);
    assert_eq!(cluster.replica_counts(), [1, 1]);

    let mut short = SimulatedCluster::new(&[443, 8443]);
    assert_eq!(short.settle(true, &[1]), ["its 2 ports need 2 relays, one for each, and there are 1"]);
    assert_eq!(short.called, [61443, 8443]);
}

#[test]
fn a_port_that_only_looks_like_a_relay_port_is_left_alone() {
    let mut cluster = SimulatedCluster::new(&[]);
    cluster.service["spec"]["ports"] = json!([{"name": "hookway-relay-1", "port": 80}]);
    let before = cluster.service.clone();
    cluster.settle(false, &[1]);
    assert_eq!(cluster.service, before);
}

#[test]
fn a_service_with_no_free_number_gets_no_port() {
    let ports: Vec<_> = (FIRST_RELAY_PORT..=u16::MAX).map(|port| json!({"port": port})).collect();
    let service = serde_json::from_value(json!({"metadata": {}, "spec": {"ports": ports}})).unwrap();
    assert!(choose_port_numbers(&service, &[443].into(), &BTreeMap::new(), &BTreeMap::new()).is_empty());
}

#[test]
fn only_cluster_ip_services_are_relayed() {
    for (field, value) in [("type", "NodePort"), ("clusterIP", "None")] {
        let mut cluster = SimulatedCluster::new(&[443]);
        cluster.service["spec"][field] = value.into();
        assert_eq!((cluster.settle(true, &[1]).len(), cluster.called), (1, vec![443]));
    }
}

/// A Service with the ports 443 and 8443, and a configuration with webhooks that call it.
struct SimulatedCluster {
    service: Value,
    /// The port that each webhook calls now.
    called: Vec<u16>,
    /// The port that each webhook called at first.
    originals: Vec<u16>,
    slices: ReplicaAssignment,
}

impl SimulatedCluster {
    fn new(called: &[u16]) -> Self {
        let ports = [443, 8443].map(|port| json!({"name": format!("p{port}"), "port": port, "protocol": "TCP"}));
        let service = json!({"metadata": {}, "spec": {"type": "ClusterIP", "clusterIP": "10.96.0.50", "ports": ports}});
        Self { service, called: called.into(), originals: called.into(), slices: BTreeMap::new() }
    }

    /// Takes steps until there are none, and returns the obstacles. `replicas` are the last bytes of their addresses.
    ///
    /// Before each step, it asserts that every repointed call has a port and a replica to go to.
    fn settle(&mut self, is_selected: bool, replicas: &[u8]) -> Vec<String> {
        let replicas: Vec<_> = replicas.iter().map(|last| SocketAddr::from(([10, 0, 0, *last], 15444))).collect();
        for _ in 0..12 {
            let service: PartialService = serde_json::from_value(self.service.clone()).unwrap();
            for (port, original) in self.called.iter().zip(&self.originals) {
                if port != original {
                    assert!(service.relay_ports()[original] == *port && !self.slices[original].is_empty());
                }
            }
            let caller = self.caller();
            let calls = ServiceCall::all_in(Kind::MutatingWebhookConfiguration, &caller);
            let slices = self.relay_slices();
            let state = ServiceState {
                service: Some(&service),
                is_selected,
                calls: calls.map(|call| CheckedCall { call, deadlock: None }).collect(),
                slices: &slices,
                replicas: if replicas.is_empty() { Err("no relay") } else { Ok(&replicas) },
            };
            match plan(&state) {
                RelayPlan { step: Some(step), .. } => self.apply(step),
                RelayPlan { step: None, obstacles } => return obstacles,
            }
        }
        panic!("it does not settle")
    }

    fn caller(&self) -> CallerObject {
        let webhook = |port| json!({"clientConfig": {"service": {"namespace": "a", "name": "b", "port": port}}});
        let webhooks: Value = self.called.iter().map(webhook).collect();
        serde_json::from_value(json!({"metadata": {}, "webhooks": webhooks})).unwrap()
    }

    fn relay_slices(&self) -> Vec<RelaySlice> {
        let slice =
            |(port, replicas): (u16, _)| RelaySlice { name: port.to_string(), original_port: Some(port), replicas };
        self.slices.clone().into_iter().map(slice).collect()
    }

    fn apply(&mut self, step: RelayStep<'_>) {
        match step {
            RelayStep::Repoint(changes) => {
                for change in changes {
                    self.called[change.call.site.admission().unwrap().index] = change.new_port;
                }
            }
            RelayStep::SetPorts(relay_ports) => {
                let ports = self.service["spec"]["ports"].as_array_mut().unwrap();
                ports.truncate(2);
                for (original, port) in relay_ports {
                    ports.push(json!({"name": format!("hookway-relay-{original}"), "port": port}));
                }
            }
            RelayStep::SetSlices { apply, delete } => {
                for (port, replicas) in &apply {
                    for replica in replicas {
                        assert!(
                            self.slices.iter().all(|(other, listed)| other == port || !listed.contains(replica)),
                            "{replica} changes its port in one step"
                        );
                    }
                }
                self.slices.retain(|port, _| !delete.contains(&port.to_string()));
                self.slices.extend(apply);
            }
        }
    }

    /// The number of replicas that serve each port.
    fn replica_counts(&self) -> Vec<usize> {
        self.slices.values().map(Vec::len).collect()
    }
}

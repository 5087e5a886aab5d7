//! The next step for one Service. No step leaves a reference pointing at a port that does not work.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use crate::objects::{PartialService, RelaySlice, ServiceCall, record_key};

/// Everything that bears on one Service.
pub(crate) struct ServiceState<'a> {
    pub(crate) service: Option<&'a PartialService>,
    pub(crate) is_wanted: bool,
    /// Each with why it must not be relayed, if it must not.
    pub(crate) references: Vec<(ServiceCall<'a>, Option<String>)>,
    pub(crate) slices: &'a [RelaySlice],
    /// Those that have proved themselves, in order. An error says why there is none.
    pub(crate) relays: Result<&'a [SocketAddr], &'a str>,
}

#[derive(Debug, PartialEq)]
pub(crate) enum RelayStep {
    /// By their place in [`ServiceState::references`]: the port to call, and the original.
    Point(Vec<(usize, u16, u16)>),
    /// The added ports that the Service should have, by the port that each stands for.
    SetPorts(BTreeMap<u16, u16>),
    Slices {
        put: BTreeMap<u16, Vec<SocketAddr>>,
        delete: Vec<String>,
    },
}

/// The step to take, if any, and what keeps the Service from being relayed as was asked.
pub(crate) fn plan(case: &ServiceState<'_>) -> (Option<RelayStep>, Vec<String>) {
    let mut obstacles = Vec::new();
    let service = case
        .service
        .filter(|_| case.is_wanted)
        .filter(|service| unfit(service).map(|why| obstacles.push(why.into())).is_none());
    let originals = Vec::from_iter(case.references.iter().map(|(reference, _)| reference.original(case.service)));
    let is_switched = |index: usize| case.references[index].0.port != originals[index];

    // One that works stays, even if it has come to gate Hookway: taking it off the relay would break it at once.
    let mut relayable = BTreeSet::new();
    for (index, (_, objection)) in case.references.iter().enumerate().filter(|_| service.is_some()) {
        let has_port = service.is_some_and(|service| {
            service.spec.ports.iter().any(|port| port.port == originals[index] && port.protocol == "TCP")
        });
        obstacles.extend(if has_port {
            objection.clone()
        } else {
            Some(format!("it has no TCP port {}", originals[index]))
        });
        relayable.extend((has_port && (objection.is_none() || is_switched(index))).then_some(index));
    }
    let wanted = BTreeSet::from_iter(relayable.iter().map(|index| originals[*index]));
    let current =
        BTreeMap::from_iter(case.slices.iter().filter_map(|slice| Some((slice.original?, slice.relays.clone()))));
    let assigned = match case.relays {
        Ok(relays) => assign(&wanted, &current, relays),
        Err(_) => current.clone().into_iter().filter(|(port, _)| wanted.contains(port)).collect(),
    };
    match case.relays {
        Err(why) if !wanted.is_empty() => obstacles.push(why.into()),
        Ok(relays) if relays.len() < wanted.len() => obstacles.push(format!(
            "its {0} ports need {0} relays, one for each, and there are {1}",
            wanted.len(),
            relays.len()
        )),
        _ => {}
    }

    let has_stale_record = |reference: &ServiceCall<'_>| {
        reference
            .caller
            .record()
            .keys()
            .any(|key| key.starts_with(record_key(&reference.service, 0).trim_end_matches('0')))
    };
    let to_restore = (0..originals.len()).filter(|index| {
        !relayable.contains(index)
            && (is_switched(*index) || (service.is_none() && has_stale_record(&case.references[*index].0)))
    });
    let to_restore = Vec::from_iter(to_restore.map(|index| (index, originals[index], originals[index])));
    let added = case.service.map(PartialService::added_ports).unwrap_or_default();
    let in_use = BTreeMap::from_iter(
        relayable
            .iter()
            .filter(|index| is_switched(**index))
            .map(|index| (originals[*index], case.references[*index].0.port)),
    );
    let ports = service
        .map(|service| number(service, assigned.keys().chain(in_use.keys()), &added, &in_use))
        .unwrap_or_default();
    let put =
        BTreeMap::from_iter(assigned.clone().into_iter().filter(|(port, relays)| current.get(port) != Some(relays)));
    let unwanted = case.slices.iter().filter(|slice| slice.original.is_none_or(|port| !assigned.contains_key(&port)));
    let delete = Vec::from_iter(unwanted.map(|slice| slice.name.clone()));
    let served =
        relayable.iter().filter(|index| current.get(&originals[**index]).is_some_and(|relays| !relays.is_empty()));
    let to_switch = served.filter_map(|index| Some((*index, *ports.get(&originals[*index])?, originals[*index])));
    let to_switch = Vec::from_iter(to_switch.filter(|(index, port, _)| case.references[*index].0.port != *port));

    let step = if !to_restore.is_empty() {
        Some(RelayStep::Point(to_restore))
    } else if ports != added {
        Some(RelayStep::SetPorts(ports))
    } else if !put.is_empty() || !delete.is_empty() {
        Some(RelayStep::Slices { put, delete })
    } else {
        (!to_switch.is_empty()).then_some(RelayStep::Point(to_switch))
    };
    (step, obstacles)
}

fn unfit(service: &PartialService) -> Option<&'static str> {
    let spec = &service.spec;
    if spec.r#type != "ClusterIP" || spec.cluster_ip == "None" {
        return Some("only a ClusterIP Service that is not headless can be relayed");
    }
    (spec.selector.is_empty() && spec.ports.iter().any(|port| port.name.is_empty()))
        .then_some("its port needs a name, in the Service and in its own EndpointSlices")
}

/// Shares the relays among a Service's ports. A ClientHello does not say which port is meant, so the address must.
///
/// A relay leaves one port in one step, and joins another in a later one, so no call is sent to the wrong port.
fn assign(
    wanted: &BTreeSet<u16>,
    current: &BTreeMap<u16, Vec<SocketAddr>>,
    relays: &[SocketAddr],
) -> BTreeMap<u16, Vec<SocketAddr>> {
    let kept = |port: &u16| {
        Vec::from_iter(
            relays.iter().copied().filter(|relay| current.get(port).is_some_and(|listed| listed.contains(relay))),
        )
    };
    let mut assigned = BTreeMap::from_iter(wanted.iter().map(|port| (*port, kept(port))));
    for relay in relays.iter().filter(|relay| !current.values().any(|listed| listed.contains(relay))) {
        assigned.values_mut().min_by_key(|listed| listed.len()).into_iter().for_each(|fewest| fewest.push(*relay));
    }
    let fewest = assigned.values().map(Vec::len).min().unwrap_or_default();
    assigned.values_mut().max_by_key(|listed| listed.len()).filter(|most| most.len() > fewest + 1).map(Vec::pop);
    for (port, listed) in &mut assigned {
        listed.sort();
        // A relay that is stopping still serves for a while, which is better than none.
        if listed.is_empty() {
            listed.extend(current.get(port).into_iter().flatten());
        }
    }
    assigned.retain(|_, listed| !listed.is_empty());
    assigned
}

/// Keeps each number that the Service or a reference already has, and finds free ones for the rest.
fn number<'a>(
    service: &PartialService,
    originals: impl Iterator<Item = &'a u16>,
    added: &BTreeMap<u16, u16>,
    in_use: &BTreeMap<u16, u16>,
) -> BTreeMap<u16, u16> {
    let mut taken = BTreeSet::from_iter(service.spec.ports.iter().map(|port| port.port));
    let mut numbers = BTreeMap::new();
    for original in BTreeSet::from_iter(originals) {
        let known = added.get(original).or(in_use.get(original).filter(|port| !taken.contains(port))).copied();
        let free =
            || (FIRST_PORT..=u16::MAX).find(|port| !taken.contains(port) && !in_use.values().any(|used| used == port));
        numbers.extend(known.or_else(free).inspect(|port| _ = taken.insert(*port)).map(|port| (*original, port)));
    }
    numbers
}

const FIRST_PORT: u16 = 61443;

#[cfg(test)]
mod tests {
    use hookway_cluster::Kind;
    use serde_json::{Value, json};

    use super::*;
    use crate::objects::Caller;

    /// A Service on ports 443 and 8443, with a webhook on each of `called`.
    struct World {
        service: Value,
        called: Vec<u16>,
        originals: Vec<u16>,
        slices: BTreeMap<u16, Vec<SocketAddr>>,
    }

    impl World {
        fn new(called: &[u16]) -> Self {
            let ports = [443, 8443].map(|port| json!({"name": format!("p{port}"), "port": port, "protocol": "TCP"}));
            let service =
                json!({"metadata": {}, "spec": {"type": "ClusterIP", "clusterIP": "10.96.0.50", "ports": ports}});
            Self { service, called: called.into(), originals: called.into(), slices: BTreeMap::new() }
        }

        /// Takes every step, and checks after each that no call would go astray. Returns the obstacles.
        fn settle(&mut self, is_wanted: bool, relays: &[u8]) -> Vec<String> {
            let relays = Vec::from_iter(relays.iter().map(|last| SocketAddr::from(([10, 0, 0, *last], 15444))));
            for _ in 0..12 {
                let service: PartialService = serde_json::from_value(self.service.clone()).unwrap();
                let webhooks =
                    Vec::from_iter(self.called.iter().map(
                        |port| json!({"clientConfig": {"service": {"namespace": "a", "name": "b", "port": port}}}),
                    ));
                let caller: Caller = serde_json::from_value(json!({"metadata": {}, "webhooks": webhooks})).unwrap();
                let slices = Vec::from_iter(self.slices.iter().map(|(port, relays)| RelaySlice {
                    name: port.to_string(),
                    original: Some(*port),
                    relays: relays.clone(),
                }));
                let references = caller
                    .references(Kind::MutatingWebhookConfiguration)
                    .into_iter()
                    .map(|reference| (reference, None))
                    .collect();
                let relays = if relays.is_empty() { Err("no relay") } else { Ok(relays.as_slice()) };
                for (port, original) in
                    self.called.iter().zip(&self.originals).filter(|(port, original)| port != original)
                {
                    assert!(service.added_ports()[original] == *port && !self.slices[original].is_empty());
                }
                match plan(&ServiceState { service: Some(&service), is_wanted, references, slices: &slices, relays }) {
                    (None, obstacles) => return obstacles,
                    (Some(step), _) => self.take(step),
                }
            }
            panic!("it does not settle")
        }

        fn take(&mut self, step: RelayStep) {
            match step {
                RelayStep::Point(changes) => changes.into_iter().for_each(|(index, port, _)| self.called[index] = port),
                RelayStep::SetPorts(added) => {
                    let ports = self.service["spec"]["ports"].as_array_mut().unwrap();
                    ports.truncate(2);
                    ports.extend(
                        added
                            .iter()
                            .map(|(original, port)| json!({"name": format!("hookway-relay-{original}"), "port": port})),
                    );
                }
                RelayStep::Slices { put, delete } => {
                    for (port, relay) in
                        put.iter().flat_map(|(port, relays)| relays.iter().map(move |relay| (port, relay)))
                    {
                        assert!(
                            self.slices.iter().all(|(other, listed)| other == port || !listed.contains(relay)),
                            "{relay} changes its port in one step"
                        );
                    }
                    self.slices.retain(|port, _| !delete.contains(&port.to_string()));
                    self.slices.extend(put);
                }
            }
        }

        fn shares(&self) -> Vec<usize> {
            self.slices.values().map(Vec::len).collect()
        }
    }

    #[test]
    fn nothing_changes_without_a_relay_and_everything_is_undone() {
        let (mut world, before) = (World::new(&[443, 443]), World::new(&[]).service);
        assert_eq!((world.settle(true, &[]), &world.service), (vec!["no relay".into()], &before));
        world.settle(true, &[1, 2]);
        assert_eq!((world.called.clone(), world.shares()), (vec![61443, 61443], vec![2]));
        world.settle(true, &[]);
        assert_eq!(world.shares(), [2], "an outage of every relay undoes nothing");
        world.settle(false, &[]);
        assert_eq!((world.called, world.service, world.slices.len()), (vec![443, 443], before, 0));
    }

    #[test]
    fn a_second_port_takes_relays_from_the_first() {
        let mut world = World::new(&[443]);
        world.settle(true, &[1, 2, 3, 4]);
        world.called.push(8443);
        world.originals.push(8443);
        world.settle(true, &[1, 2, 3, 4]);
        assert_eq!((world.called.clone(), world.shares()), (vec![61443, 61444], vec![2, 2]));
        world.settle(true, &[5, 6]);
        assert_eq!(world.shares(), [1, 1]);

        let mut short = World::new(&[443, 8443]);
        assert_eq!(short.settle(true, &[1]), ["its 2 ports need 2 relays, one for each, and there are 1"]);
        assert_eq!(short.called, [61443, 8443]);
    }

    #[test]
    fn a_port_that_only_looks_like_ours_is_left_alone() {
        let mut world = World::new(&[]);
        world.service["spec"]["ports"] = json!([{"name": "hookway-relay-1", "port": 80}]);
        let before = world.service.clone();
        world.settle(false, &[1]);
        assert_eq!(world.service, before);
    }

    #[test]
    fn a_service_with_no_free_number_gets_no_port() {
        let ports = Vec::from_iter((FIRST_PORT..=u16::MAX).map(|port| json!({"port": port})));
        let service = serde_json::from_value(json!({"metadata": {}, "spec": {"ports": ports}})).unwrap();
        assert!(number(&service, [443].iter(), &BTreeMap::new(), &BTreeMap::new()).is_empty());
    }

    #[test]
    fn only_cluster_ip_services_are_taken() {
        for (field, value) in [("type", "NodePort"), ("clusterIP", "None")] {
            let mut world = World::new(&[443]);
            world.service["spec"][field] = value.into();
            assert_eq!((world.settle(true, &[1]).len(), world.called), (1, vec![443]));
        }
    }
}

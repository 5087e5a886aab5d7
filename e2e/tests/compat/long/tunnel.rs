//! A gateway of one version with an agent of the other, as during an upgrade.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::thread;

use hookway_e2e::Inbound::EgressSocket;
use hookway_e2e::{ApiServer, Hookway, Host, Lab, eventually, holds, objects, under_load};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::compat::setups::{self, agent_flags, gateway_flags};
use crate::compat::version::Version;
use crate::support::{
    SERVICE, ask, assert_has, beside, call, closed_worker, mutating, payload, serve, serve_name, start_webhook,
    wait_for_mutation,
};

/// Makes a module of tests for one pair of versions, with a test for each function that is listed here.
macro_rules! pair {
    ($module:ident, gateway: $gateway:ident, agent: $agent:ident) => {
        pair!($module, $gateway, $agent:
            an_agent_enrols_by_its_kubelets_certificate_and_carries_a_webhook_call,
            an_agent_enrols_by_its_pods_token,
            a_long_stream_arrives_whole_and_is_half_closed,
            a_failed_dial_is_reported_with_its_cause,
            a_ca_rotation_fails_no_call,
            replacing_the_agent_fails_no_call,
            a_gateway_that_restarts_finishes_its_call_and_gets_its_agent_back,
            a_service_that_asks_for_the_shield_is_left_open_and_not_called_shielded,
        );
    };
    ($module:ident, $gateway:ident, $agent:ident: $($check:ident,)+) => {
        mod $module {
            use super::{MixedVersions, Version};
            $(
                #[test]
                #[ignore = "run by `make compat`"]
                fn $check() {
                    hookway_e2e::test(|lab| {
                        super::$check(&MixedVersions::new(lab, Version::$gateway(), Version::$agent()))
                    });
                }
            )+
        }
    };
}

pair!(old_gateway, gateway: released, agent: current);
pair!(old_agent, gateway: current, agent: released);

/// A cluster whose pods only the tunnel reaches, and the version that each end of it runs.
struct MixedVersions<'a> {
    lab: &'a Lab,
    api: ApiServer,
    worker: Host,
    gateway_version: Version,
    agent_version: Version,
}

impl<'a> MixedVersions<'a> {
    /// Sets up the cluster. `demo/hook` has one endpoint, 10.244.1.7, whose server the test supplies.
    fn new(lab: &'a Lab, gateway_version: Version, agent_version: Version) -> Self {
        let api = setups::api_server(lab);
        let worker = closed_worker(lab, 1);
        let world = objects::node(&worker) + &objects::service_with_pod("hook", "10.96.0.50", "10.244.1.7");
        api.kubectl.run_on("create", &world).unwrap();
        Self { lab, api, worker, gateway_version, agent_version }
    }

    fn start_gateway(&self) -> Hookway {
        let flags = format!("--role proxy --capture webhooks {}", gateway_flags(self.lab, &self.api.host));
        self.gateway_version.start(&self.api.host, &flags).ready()
    }

    fn start_agent(&self, flags: &str) -> Hookway {
        self.agent_version.start(&self.worker, &format!("{} {flags}", agent_flags(self.lab, &self.api.host))).ready()
    }

    /// A gateway and its agent, with the tunnel between them up.
    fn connect(&self) -> (Hookway, Hookway) {
        let gateway = self.start_gateway();
        let agent = self.start_agent("");
        gateway.wait_for_agents(&["node-1"]);
        (gateway, agent)
    }
}

fn an_agent_enrols_by_its_kubelets_certificate_and_carries_a_webhook_call(mixed: &MixedVersions) {
    start_webhook(mixed.lab, &mixed.worker, "hook", "10.244.1.7:9443");
    mixed.api.kubectl.apply(&mutating(mixed.lab, "hook"));
    let _tunnel = mixed.connect();
    wait_for_mutation(&mixed.api, "hook");
}

fn an_agent_enrols_by_its_pods_token(mixed: &MixedVersions) {
    let kubectl = &mixed.api.kubectl;
    serve_name(&mixed.worker, "10.244.1.7:9443", "pod");
    kubectl.apply(&objects::document(&json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "agent", "namespace": "hookway-system"},
        "spec": {
            "nodeName": "node-1",
            "serviceAccountName": "hookway-agent",
            "containers": [{"name": "agent", "image": "agent"}],
        },
    })));
    let token = kubectl.must(
        "-n hookway-system create token hookway-agent --audience hookway \
         --bound-object-kind Pod --bound-object-name agent",
    );
    // This user is no kubelet, so only the token can prove which node the agent is.
    let flags = format!(
        "--role agent --token-file {} {}",
        mixed.lab.write("token", token),
        gateway_flags(mixed.lab, &mixed.api.host)
    );
    let gateway = mixed.start_gateway();
    let _agent = mixed.agent_version.start(&mixed.worker, &flags).ready();
    gateway.wait_for_agents(&["node-1"]);
    call(&gateway, SERVICE).unwrap();
}

fn a_long_stream_arrives_whole_and_is_half_closed(mixed: &MixedVersions) {
    serve(&mixed.worker, "10.244.1.7:9443", |stream| {
        io::copy(&mut &stream, &mut &stream)?;
        (&stream).write_all(b"after the end")
    });
    let (gateway, _agent) = mixed.connect();
    let stream = gateway.dial(EgressSocket, SERVICE).unwrap();
    let sent = payload(8 << 20);
    let mut received = Vec::new();
    thread::scope(|scope| {
        scope.spawn(|| (&stream).write_all(&sent).and_then(|()| stream.shutdown(Shutdown::Write)).unwrap());
        (&stream).read_to_end(&mut received).unwrap();
    });
    assert!(received == [&sent[..], b"after the end"].concat(), "{} bytes came back", received.len());
}

fn a_failed_dial_is_reported_with_its_cause(mixed: &MixedVersions) {
    let (gateway, _agent) = mixed.connect();
    assert_has(&gateway.dial(EgressSocket, SERVICE).unwrap_err(), "refused");
}

fn a_ca_rotation_fails_no_call(mixed: &MixedVersions) {
    serve_name(&mixed.worker, "10.244.1.7:9443", "pod");
    let (gateway, agent) = mixed.connect();
    let old_ca = gateway.status()["certificates"]["ca"].clone();
    let rotate = format!("certs rotate --kubeconfig {}", mixed.api.kubectl.kubeconfig);
    under_load(
        || call(&gateway, SERVICE),
        || {
            mixed.agent_version.run(&mixed.api.host, &rotate);
            eventually("the agent to trust only the new CA", || {
                let ca = gateway.status()["certificates"]["ca"].clone();
                holds(agent.status()["agent"]["trusts"].clone(), |trusts| ca != old_ca && *trusts == json!([ca]))
            });
        },
    );
}

fn replacing_the_agent_fails_no_call(mixed: &MixedVersions) {
    serve_name(&mixed.worker, "10.244.1.7:9443", "pod");
    let (gateway, mut agent) = mixed.connect();
    let _successor = under_load(
        || call(&gateway, SERVICE),
        || {
            let successor = mixed.start_agent(&beside(mixed.lab, 1));
            agent.stop();
            successor
        },
    );
}

fn a_gateway_that_restarts_finishes_its_call_and_gets_its_agent_back(mixed: &MixedVersions) {
    serve_name(&mixed.worker, "10.244.1.7:9443", "pod");
    let (mut gateway, _agent) = mixed.connect();
    let open = gateway.dial(EgressSocket, SERVICE).unwrap();
    gateway.signal(Signal::SIGTERM);
    assert_eq!(ask(&open).unwrap(), "pod");
    drop(open);
    assert!(gateway.wait().success());

    let successor = mixed.start_gateway();
    successor.wait_for_agents(&["node-1"]);
    call(&successor, SERVICE).unwrap();
}

fn a_service_that_asks_for_the_shield_is_left_open_and_not_called_shielded(mixed: &MixedVersions) {
    start_webhook(mixed.lab, &mixed.worker, "hook", "10.244.1.7:9443");
    mixed.api.kubectl.apply(&mutating(mixed.lab, "hook"));
    mixed.api.kubectl.must("-n demo annotate service hook hookway.dev/shield=true");
    let (gateway, _agent) = mixed.connect();
    if gateway.status()["proxy"]["shields"].is_array() {
        crate::shield::wait_for_problem(&gateway, "the agent is too old to shield");
    }
    wait_for_mutation(&mixed.api, "hook");
    assert_eq!(mixed.worker.sh("nft list tables"), "table inet firewall");
}

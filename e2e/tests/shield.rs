//! The shield, on pods that are network namespaces. `soak::shield` has its faults, and real pods.

use std::net::{SocketAddr, TcpStream};
use std::time::Duration;
use std::{io, thread};

use hookway_e2e::{
    ApiServer, ApiServerOptions, Hookway, Host, Lab, eventually, guide_block, holds, objects, test, under_load,
};
use serde_json::Value;

use crate::support::{serve_name, start_webhook};

#[test]
fn only_a_pods_own_node_gets_in_for_as_long_as_the_service_asks_and_the_agent_lives() {
    test(|lab| {
        let mut world = World::start(lab);
        let [neighbour, remote] = &world.strangers;
        // The Service lists neither of these addresses.
        let (global, link_local) = ("[fd00:244:1::7]:9443", format!("[fe80::7%{}]:9443", eth0_index(neighbour)));
        world.hooks[0].sh("ip address add fd00:244:1::7/64 dev eth0; ip address add fe80::7/64 dev eth0");
        world.hooks[0].sh("ip route add default via fd00:244:1::1");
        neighbour.sh("ip address add fd00:244:1::8/64 dev eth0");
        serve_name(&world.hooks[0], "0.0.0.0:8080", "metrics");
        let mut ways = vec![(neighbour, global), (neighbour, &link_local), (&world.workers[1], global)];
        ways.extend([neighbour, remote].into_iter().flat_map(|stranger| HOOKS.map(|hook| (stranger, hook))));
        ways.extend([(&world.workers[0], HOOKS[1]), (&world.workers[1], HOOKS[0])]);
        let open =
            || ways.iter().filter(|(from, to)| gets_in(from, to)).map(|(from, to)| format!("{} {to}", from.name));
        eventually("every way to be open", || holds(open().collect::<Vec<_>>(), |open| open.len() == ways.len()));

        under_load(|| call(&world.api), || world.shield());
        assert_eq!(open().collect::<Vec<_>>(), [""; 0]);
        for (worker, hook) in world.workers.iter().zip(HOOKS) {
            worker.connect(hook).unwrap();
        }
        for stranger in &world.strangers {
            stranger.connect("10.244.1.7:8080").unwrap();
        }
        wait_for_event(&world.api, "Shielded", "host-network process");
        eventually("the status", || holds(world.follow("Check it"), |text| text.contains("demo/hook: shielded")));
        eventually("the metric", || holds(world.gateway.metric("hookway_shielded", &["demo/hook"]), |on| *on == 1.0));

        // Calls to the pod on node-1 now need the other agent, which the rules would drop.
        world.agents[0].kill();
        wait_for_problem(&world.gateway, "10.244.1.7:9443 on node-1: the gateway has no tunnel");
        assert_eq!(world.workers[0].sh("nft list tables"), "");
        assert!(gets_in(remote, HOOKS[0]) && !gets_in(remote, HOOKS[1]));
        call(&world.api).unwrap();

        world.follow("Turn it off");
        eventually("the rules to go", || holds(world.workers[1].sh("nft list tables"), String::is_empty));
        assert!(gets_in(remote, HOOKS[1]));
        wait_for_event(&world.api, "ShieldLifted", "no longer asks");
    });
}

/// The endpoints of `demo/hook`, on node-1 and on node-2.
pub(crate) const HOOKS: [&str; 2] = ["10.244.1.7:9443", "10.244.2.7:9443"];

/// Two workers with agents. node-1 has its pods on a bridge that skips the IP hooks, and node-2 routes to each pod.
pub(crate) struct World {
    pub(crate) api: ApiServer,
    pub(crate) gateway: Hookway,
    pub(crate) workers: [Host; 2],
    pub(crate) agents: [Hookway; 2],
    /// The webhook's pod on each worker.
    pub(crate) hooks: [Host; 2],
    /// Another pod on each worker.
    pub(crate) strangers: [Host; 2],
}

impl World {
    pub(crate) fn start(lab: &Lab) -> Self {
        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        let workers = [1, 2].map(|number| lab.bare_worker(number));
        for (worker, other) in [(&workers[0], &workers[1]), (&workers[1], &workers[0])] {
            worker.sh("echo 1 | tee /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv6/conf/all/forwarding");
            worker.route_to_pods_of(other);
            api.kubectl.run_on("create", &objects::node(worker)).unwrap();
        }
        workers[0].sh("ip link add cni0 address 02:00:00:00:00:01 up type bridge
            ip address add 10.244.1.1/24 dev cni0
            ip address add fd00:244:1::1/64 dev cni0 nodad
            for file in /proc/sys/net/bridge/bridge-nf-call-*; do [ ! -e $file ] || echo 0 > $file; done");
        let pods = |name: &str, last: u8| {
            let add = |index: usize, bridge| {
                let number = index + 1;
                workers[index].add_pod(&format!("{name}-{number}"), &format!("10.244.{number}.{last}"), bridge)
            };
            [add(0, Some("cni0")), add(1, None)]
        };
        let (hooks, strangers) = (pods("hook", 7), pods("stranger", 8));
        for hook in &hooks {
            start_webhook(lab, hook, "hook", "[::]:9443");
        }
        let slice = objects::slice("hook", &["10.244.1.7", "10.244.2.7"].map(objects::endpoint));
        api.kubectl.apply(&(service_with_selector() + &slice + &webhook(lab)));
        let gateway = lab.hookway(&api.host, GATEWAY_FLAGS).ready();
        let agents = workers.each_ref().map(|worker| lab.agent(worker, &api, ""));
        gateway.wait_for_agents(&["node-1", "node-2"]);
        eventually("a call", || call(&api));
        Self { api, gateway, workers, agents, hooks, strangers }
    }

    /// Annotates the Service, and waits until it is shielded.
    pub(crate) fn shield(&self) {
        self.follow("Turn it on");
        wait_until_shielded(&self.gateway);
    }

    pub(crate) fn follow(&self, heading: &str) -> String {
        follow(&self.api, heading)
    }
}

pub(crate) const GATEWAY_FLAGS: &str = "--role proxy --capture webhooks";

/// Runs the first commands under a heading of the guide, on the API server's host.
pub(crate) fn follow(api: &ApiServer, heading: &str) -> String {
    let programs = Hookway::binary().with_file_name("");
    let setup = format!("export KUBECONFIG={} PATH={}:$PATH", api.kubectl.kubeconfig, programs.display());
    api.host.sh(&format!("{setup}\n{}", guide_block("docs/guides/shield.md", heading, 0)))
}

pub(crate) fn service_with_selector() -> String {
    objects::service("hook", &["10.96.0.50"]).replace(r#""spec":{"#, r#""spec":{"selector":{"app":"hook"},"#)
}

/// A fail-closed webhook with the default timeout. It closes each connection, so that every call needs a new one.
pub(crate) fn webhook(lab: &Lab) -> String {
    let closing = objects::by_service(&lab.pki, "hook", "/validate/closing");
    objects::admission_webhook("Validating", "configmaps", &closing).replace(r#""timeoutSeconds":3,"#, "")
}

/// Has the API server call [`webhook`]. The pause leaves the other processes some CPU time when it is done in a loop.
pub(crate) fn call(api: &ApiServer) -> Result<(), String> {
    thread::sleep(Duration::from_millis(150));
    match api.kubectl.run("-n demo create configmap forbidden --dry-run=server") {
        Err(error) if error.contains("hook says no") => Ok(()),
        other => Err(format!("{other:?}")),
    }
}

/// Whether `from` can connect to `address`.
pub(crate) fn gets_in(from: &Host, address: &str) -> bool {
    from.on(|| connects(address.parse().unwrap()))
}

/// Whether this thread can connect to `address`. The shield drops a SYN, so any failure but a timeout is unexpected.
pub(crate) fn connects(address: SocketAddr) -> bool {
    match TcpStream::connect_timeout(&address, Duration::from_millis(300)) {
        Ok(_) => true,
        Err(error) if error.kind() == io::ErrorKind::TimedOut => false,
        Err(error) => panic!("connecting to {address}: {error}"),
    }
}

/// The shield's entry for `demo/hook` in `/status`.
pub(crate) fn status(gateway: &Hookway) -> Value {
    gateway.status()["proxy"]["shields"][0].take()
}

#[track_caller]
pub(crate) fn wait_until_shielded(gateway: &Hookway) {
    eventually("the shield", || holds(status(gateway), |status| status["shielded"] == true));
}

/// Waits until the Service is reported as not shielded because of `problem`, and returns its status.
#[track_caller]
pub(crate) fn wait_for_problem(gateway: &Hookway, problem: &str) -> Value {
    let says_so = |status: &Value| status["shielded"] == false && status["problems"].to_string().contains(problem);
    eventually(problem, || holds(status(gateway), says_so))
}

#[track_caller]
pub(crate) fn wait_for_event(api: &ApiServer, reason: &str, text: &str) {
    let notes = format!("-n demo get events --field-selector reason={reason} -o jsonpath={{.items[*].message}}");
    eventually(reason, || holds(api.kubectl.must(&notes), |notes| notes.contains(text)));
}

fn eth0_index(pod: &Host) -> u32 {
    pod.on(|| nix::net::if_::if_nametoindex("eth0")).unwrap()
}

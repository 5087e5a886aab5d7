//! Agents that reach their gateways through a real tinyproxy, or through an HAProxy that routes by SNI.

use std::fs;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use hookway_e2e::Inbound::EgressSocket;
use hookway_e2e::{ApiServerOptions, Hookway, Host, Lab, Process, eventually, objects, test};

use crate::support::{SERVICE, Tunnel, ask, assert_has, call, closed_worker, serve_name};

#[test]
fn an_agent_that_can_only_use_a_proxy_keeps_idle_connections_through_its_timeout() {
    test(|lab| {
        let network = ProxiedNetwork::start(lab, 15443);
        network.forbid_direct_dials();
        let _agent = network.agent(&[("https_proxy", PROXY)]).ready();
        assert_idle_connection_outlasts_the_timeout(&network.gateway);
    });
}

#[test]
fn an_agent_uses_an_https_proxy_that_the_system_trusts() {
    test(|lab| {
        let network = ProxiedNetwork::start(lab, 15443);
        network.forbid_direct_dials();
        let identity = lab.pki.issue("proxy", None, &["10.0.0.29"]);
        let pem = [identity.certificate_file, identity.key_file].map(|path| fs::read_to_string(path).unwrap());
        let listener =
            format!("bind :443 ssl crt {}\n server proxy 10.0.0.29:3128", lab.write("proxy.pem", pem.concat()));
        let _tls = haproxy(lab, &network.middle, &listener);
        let proxy = ("HTTPS_PROXY", "https://agent:s3cret.x@10.0.0.29");

        network.agent(&[proxy]).wait_until_unready("through the proxy https://10.0.0.29:443, which HTTPS_PROXY names");
        let _agent = network.agent(&[proxy, ("SSL_CERT_FILE", &lab.pki.ca_file)]).ready();
        call(&network.gateway, SERVICE).unwrap();
        assert_eq!(network.gateway.metric("hookway_tunnel_dedicated_fallbacks_total", &[]), 0.0);
    });
}

#[test]
fn an_agent_that_can_dial_directly_is_not_stopped_by_a_proxy_that_refuses_it() {
    test(|lab| {
        let network = ProxiedNetwork::start(lab, 443);
        let _agent = network.agent(&[("HTTPS_PROXY", PROXY)]).ready();
        call(&network.gateway, SERVICE).unwrap();
        assert_has(network.gateway.status()["proxy"]["agents"][0]["address"].as_str().unwrap(), "10.0.0.21:");
    });
}

#[test]
fn an_agent_that_gets_through_by_no_route_names_each_but_not_the_password() {
    test(|lab| {
        let network = ProxiedNetwork::start(lab, 15443);
        network.forbid_direct_dials();
        let agent = network.agent(&[("HTTPS_PROXY", "http://agent:mistaken@10.0.0.29:3128")]);
        let reason = agent.wait_until_unready("directly: no answer in 3 s; through the proxy http://10.0.0.29:3128");
        assert!(!(reason + &agent.log() + &agent.status().to_string()).contains("mistaken"));
    });
}

#[test]
fn no_proxy_keeps_an_agent_from_the_proxy() {
    test(|lab| {
        let network = ProxiedNetwork::start(lab, 15443);
        network.forbid_direct_dials();
        let agent = network.agent(&[("HTTPS_PROXY", PROXY), ("NO_PROXY", "example.test,10.0.0.0/24")]);
        agent.wait_until_unready("(10.0.0.10:15443: no answer in 3 s)");
    });
}

#[test]
fn an_ingress_tells_two_gateways_apart_by_their_server_names() {
    test(|lab| {
        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        let worker = closed_worker(lab, 1);
        serve_name(&worker, "10.244.1.7:9443", "pod");
        api.kubectl.apply(&(objects::node(&worker) + &objects::service_with_pod("hook", "10.96.0.50", "10.244.1.7")));
        let middle = lab.bare_worker(9);
        let _ingress = haproxy(
            lab,
            &middle,
            "bind :443
             tcp-request inspect-delay 5s
             tcp-request content accept if { req.ssl_hello_type 1 }
             tcp-request content reject
             use-server cp-0 if { req.ssl_sni cp-0.prod.test }
             use-server cp-1 if { req.ssl_sni cp-1.prod.test }
             server cp-0 10.0.0.10:15443 weight 0
             server cp-1 10.0.0.11:15443 weight 0",
        );
        let kubeconfig = lab.kubeconfig(&api.host, "hookway", None);
        let gateways = [api.host.clone(), lab.control_plane_host(1)].map(|host| {
            let advertise = format!("--advertise {}.prod.test@10.0.0.29:443", host.name);
            Hookway::start(&host, &format!("--role proxy --kubeconfig {kubeconfig} {advertise}")).ready()
        });

        let _agent = lab.agent(&worker, &api, "").ready();
        for gateway in &gateways {
            gateway.wait_for_agents(&["node-1"]);
            assert_has(gateway.status()["proxy"]["agents"][0]["address"].as_str().unwrap(), "10.0.0.29:");
            call(gateway, SERVICE).unwrap();
        }
        // This is all that an agent of the first release reads.
        let lease = api.kubectl.get("-n hookway-system lease gateway-cp-0").unwrap();
        assert_eq!(lease["metadata"]["annotations"]["hookway.dev/address"], "10.0.0.29:443");
        assert_idle_connection_outlasts_the_timeout(&gateways[1]);
    });
}

/// The password is `s3cret.x`, with its dot escaped.
const PROXY: &str = "http://agent:s3cret%2Ex@10.0.0.29:3128";
const IDLE_TIMEOUT_SECONDS: u64 = 30;

/// A gateway, a worker with no agent yet, and a tinyproxy that asks for a password.
struct ProxiedNetwork<'a> {
    lab: &'a Lab,
    gateway: Hookway,
    worker: Host,
    middle: Host,
    _proxy: Process,
}

impl<'a> ProxiedNetwork<'a> {
    /// The proxy connects only to `allowed_port`.
    fn start(lab: &'a Lab, allowed_port: u16) -> Self {
        let Tunnel { gateway, mut agent, worker } = Tunnel::start(lab, "", "");
        agent.kill();
        gateway.wait_for_agents(&[]);
        // The next agent must then enrol by its own route too.
        fs::remove_dir_all(format!("{}/state", worker.dir())).unwrap();
        serve_name(&worker, "10.244.1.7:9443", "pod");
        let middle = lab.bare_worker(9);
        let config = format!(
            "Port 3128\nTimeout {IDLE_TIMEOUT_SECONDS}\nConnectPort {allowed_port}\nBasicAuth agent s3cret.x\n"
        );
        let _proxy = Process::spawn(
            "tinyproxy",
            middle.command("tinyproxy").args(["-d", "-c", &lab.write("tinyproxy.conf", config)]),
        );
        eventually("the proxy", || worker.connect("10.0.0.29:3128"));
        Self { lab, gateway, worker, middle, _proxy }
    }

    fn forbid_direct_dials(&self) {
        self.gateway.host.drop_incoming("ip saddr 10.0.0.21");
    }

    fn agent(&self, variables: &[(&str, &str)]) -> Hookway {
        let flags = Tunnel::agent_flags(self.lab, &self.gateway.host, "node-1");
        let mut command: Command = Hookway::command(&self.worker, &flags);
        Hookway::spawn(&self.worker, command.envs(variables.iter().copied()))
    }
}

fn haproxy(lab: &Lab, host: &Host, listener: &str) -> Process {
    let timeouts = ["connect", "client", "server"].map(|name| format!(" timeout {name} {IDLE_TIMEOUT_SECONDS}s\n"));
    let config =
        format!("global\n maxconn 100\ndefaults\n mode tcp\n{}listen ingress\n {listener}\n", timeouts.concat());
    let process =
        Process::spawn("haproxy", host.command("haproxy").args(["-db", "-f", &lab.write("haproxy.cfg", config)]));
    eventually("HAProxy", || host.connect("127.0.0.1:443"));
    process
}

/// Leaves the tunnel, and a dedicated connection that is in use, without traffic for longer than the timeout.
fn assert_idle_connection_outlasts_the_timeout(gateway: &Hookway) {
    let tunnel = || gateway.status()["proxy"]["agents"][0]["address"].clone();
    let before = tunnel();
    let open = gateway.dial(EgressSocket, SERVICE).unwrap();
    ask(&open).unwrap();
    sleep(Duration::from_secs(IDLE_TIMEOUT_SECONDS + 3));
    ask(&open).unwrap();
    call(gateway, SERVICE).unwrap();
    assert_eq!((tunnel(), gateway.metric("hookway_tunnel_dedicated_fallbacks_total", &[])), (before, 0.0));
}

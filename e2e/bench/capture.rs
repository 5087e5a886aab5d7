//! Measures `--capture all` with very many Services: its cost when idle, and how soon a new Service is captured.

use std::cell::Cell;
use std::net::TcpStream;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use hookway_e2e::{ApiServerOptions, Host, Lab, eventually, exchange};
use serde_json::{Value, json};

use crate::api::{Api, cluster_ip, service};
use crate::client::micros;
use crate::row::Target::AtMost;
use crate::row::{Row, Target};
use crate::run::Run;
use crate::usage::cpu_seconds_with_children;

pub(crate) fn measure(lab: &Lab, run: &Run) {
    let host = lab.control_plane_host(0);
    let server = lab.api_server(&host, ApiServerOptions::default());
    let api = Api::new(&server);
    store_services();
    let last = format!("-n demo service svc-{}", SERVICES - 1);
    eventually("the API server to show them", || server.kubectl.get(&last));
    // A dial that is not captured then fails at once, and can be repeated.
    host.sh("nft 'table ip lab { chain out { type filter hook output priority 0; \
             ip daddr 10.96.0.0/16 tcp dport 443 reject with tcp reset; }; }'");
    let flags = format!("--role proxy --route direct --capture all --kubeconfig {}", server.kubectl.kubeconfig);
    let hookway = run.hookway(&host, &flags).ready();

    // By then the first snapshot has been stored.
    sleep(IDLE_TIME / 4);
    let before = cpu_seconds_with_children(&hookway);
    sleep(IDLE_TIME);
    let percent = (cpu_seconds_with_children(&hookway) - before) / IDLE_TIME.as_secs_f64() * 100.0;
    run.record(Row::new(format!("Capture of {SERVICES} Services, idle"), "% of a core", &[percent], AtMost(1.0)));

    let next = Cell::new(SERVICES);
    let rounds = run.rounds(&[()], |()| time_to_capture(&api, &host, next.replace(next.get() + 1))).remove(0);
    let captured: Vec<_> = rounds.iter().map(|times| times.captured).collect();
    let written: Vec<_> = rounds.iter().map(|times| times.written).collect();
    let delays: Vec<_> = rounds.iter().map(|times| times.captured - times.written).collect();
    let row = Row::new("One more Service, from sending its write until it is captured", "ms", &captured, Target::None);
    run.record(row.beside("the write itself", &written));
    run.record(Row::new("The same, from the write's answer", "ms", &delays, AtMost(100.0)));
}

/// Puts the Services straight into etcd. Through the API server, so many would take many minutes.
fn store_services() {
    let etcd = TcpStream::connect("10.0.0.1:2379").unwrap();
    // A transaction holds 128 operations.
    for first in (0..SERVICES).step_by(50) {
        let puts: Vec<_> = (first..first + 50).flat_map(stored_service).collect();
        let reply = exchange(&etcd, "POST /v3/kv/txn", &json!({"success": puts}).to_string()).unwrap();
        assert_eq!(reply.status, 200, "{}", reply.body);
    }
}

/// The Service, and the IPAddress that the API server would otherwise make for it.
fn stored_service(number: u32) -> [Value; 2] {
    let name = format!("svc-{number}");
    let ip = cluster_ip(number);
    let mut service = service(number);
    service["apiVersion"] = json!("v1");
    service["kind"] = json!("Service");
    service["metadata"]["namespace"] = json!("demo");
    service["spec"]["clusterIPs"] = json!([ip]);
    let labels = json!({
        "ipaddress.kubernetes.io/ip-family": "IPv4",
        "ipaddress.kubernetes.io/managed-by": "ipallocator.k8s.io",
    });
    let address = json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "IPAddress",
        "metadata": {"name": ip, "labels": labels},
        "spec": {"parentRef": {"group": "", "resource": "services", "namespace": "demo", "name": name}},
    });
    let put = |key: String, object: Value| {
        let [key, value] = [key, object.to_string()].map(|text| BASE64_STANDARD.encode(text));
        json!({"requestPut": {"key": key, "value": value}})
    };
    [put(format!("/registry/services/specs/demo/{name}"), service), put(format!("/registry/ipaddresses/{ip}"), address)]
}

/// The times of one new Service, in milliseconds since its write was sent.
struct Times {
    /// Until the API server answered it.
    written: f64,
    /// Until a connection to the new ClusterIP was accepted.
    captured: f64,
}

fn time_to_capture(api: &Api, host: &Host, number: u32) -> Times {
    sleep(Duration::from_millis(500));
    let address = format!("{}:443", cluster_ip(number));
    let start = Instant::now();
    scope(|threads| {
        let writing = threads.spawn(|| {
            api.send("POST", "/api/v1/namespaces/demo/services", &service(number)).unwrap();
            micros(start) / 1e3
        });
        // The Service has no endpoints, so a captured connection is reset at once.
        while host.connect(&address).is_err_and(|error| error.kind() != std::io::ErrorKind::ConnectionReset) {
            assert!(start.elapsed().as_secs() < 30, "the Service was never captured");
            sleep(Duration::from_millis(1));
        }
        Times { captured: micros(start) / 1e3, written: writing.join().unwrap() }
    })
}

const SERVICES: u32 = 50_000;
const IDLE_TIME: Duration = Duration::from_secs(20);

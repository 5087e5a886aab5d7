//! Measures a cluster at Kubernetes' size limits: memory, the time for a change to show, and DNS.

use std::io::{Read, Write};
use std::net::UdpSocket;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use hookway_e2e::{ApiServer, ApiServerOptions, Host, Lab, dns, eventually, holds, objects, repository_file};
use serde_json::Value;

use crate::api::Api;
use crate::client::micros;
use crate::idle::all_roles;
use crate::row::Target::AtMost;
use crate::row::{Row, median};
use crate::run::Run;
use crate::usage::{peak_mb, resident_mb};
use crate::{pod, proxy};

pub(crate) fn measure(lab: &Lab, run: &Run) {
    let (host, worker) = proxy::hosts(lab);
    let large = lab.api_server(&host, ApiServerOptions::default());
    Api::new(&large).populate(0..SERVICES);
    if run.wants("memory") {
        memory(lab, run, &large);
    }
    let hookway = run.hookway(&host, &all_roles(lab, &host)).ready();
    if run.wants("change") {
        change(lab, run, &large, &worker);
    }
    if run.wants("dns") {
        crate::dns::compare(lab, run, &host, SERVICES, [&hookway, &crate::dns::coredns(lab, &large, SERVICES)]);
    }
}

/// Compares memory with CoreDNS. Hookway goes through two relists and stores its snapshot, while CoreDNS only lists
/// once.
fn memory(lab: &Lab, run: &Run, server: &ApiServer) {
    let host = &server.host;
    let mut rounds = Vec::new();
    let pages_listed = || {
        let metrics = server.kubectl.must("get --raw /metrics");
        let is_counted = |line: &&str| {
            ["apiserver_request_total{", "\"endpointslices\"", "\"LIST\""].iter().all(|part| line.contains(part))
        };
        metrics
            .lines()
            .filter(is_counted)
            .map(|line| line.rsplit(' ').next().unwrap().parse::<u32>().unwrap())
            .sum::<u32>()
    };
    for _ in 0..3 {
        let _ = std::fs::remove_file(format!("{}/state/snapshot.json", host.dir()));
        let coredns = crate::dns::coredns(lab, server, SERVICES);
        let before = pages_listed();
        let hookway = run.hookway(host, &format!("{} --relist-interval 2s", all_roles(lab, host))).ready();
        eventually("the stored snapshot", || std::fs::metadata(format!("{}/state/snapshot.json", host.dir())));
        let settled = resident_mb(&hookway);
        let listed_once = pages_listed();
        eventually("two relists", || {
            sleep(Duration::from_secs(1));
            holds(pages_listed() - listed_once, |pages| *pages >= (listed_once - before) * 2)
        });
        rounds.push([settled.max(resident_mb(&hookway)), resident_mb(&coredns), peak_mb(&hookway), peak_mb(&coredns)]);
    }
    let column = |index: usize| rounds.iter().map(|round| round[index]).collect::<Vec<_>>();
    for (work, index) in [("Memory, 10000 Services and 150000 endpoints", 0), ("Memory, the same, at its peak", 2)] {
        run.record(Row::new(work, "MB", &column(index), AtMost(0.4)).beside("CoreDNS", &column(index + 1)));
    }
}

fn change(lab: &Lab, run: &Run, large: &ApiServer, worker: &Host) {
    let host = lab.control_plane_host(1);
    host.route_to_pods_of(worker);
    let small = lab.api_server_with(&host, ApiServerOptions::default(), |command| command.arg("--etcd-prefix=/small"));
    small.kubectl.apply(&objects::namespace("demo"));
    small.kubectl.must(&format!("apply -f {}", repository_file("deploy/rbac.yaml")));
    Api::new(&small).populate(0..SERVICES / 10);
    let _hookway = run.hookway(&host, &all_roles(lab, &host)).ready();
    let _pod = pod::start(worker);
    let clusters = [large, &small].map(|server| {
        server.kubectl.apply(&objects::service_with_pod("hook", "10.96.0.50", "10.244.1.7"));
        (Api::new(server), &server.host)
    });
    let times = run.rounds(&clusters, |(api, host)| {
        median(&(10..19).map(|last| move_endpoint(api, host, &format!("10.244.1.{last}"))).collect::<Vec<_>>())
    });
    let row = Row::new("One endpoint change, until DNS and routes show it", "µs", &times[0], AtMost(1.5));
    run.record(row.beside("a tenth the size", &times[1]));
}

/// Moves the Service's endpoint to `ip`. Returns the time from sending the write until DNS has the endpoint and a
/// connection has reached it.
fn move_endpoint(api: &Api, host: &Host, ip: &str) -> f64 {
    let slice: Value = serde_json::from_str(&objects::slice("hook", &[objects::endpoint(ip)])[4..]).unwrap();
    let query = dns::query(&format!("{}.hook.demo.svc.", ip.replace('.', "-")), "A");
    let socket = host.on(|| UdpSocket::bind("127.0.0.1:0")).unwrap();
    let mut reply = [0; 512];
    socket.set_read_timeout(Some(Duration::from_secs(5))).unwrap();
    sleep(Duration::from_millis(20));
    let start = Instant::now();
    scope(|threads| {
        threads.spawn(|| {
            api.send("PUT", "/apis/discovery.k8s.io/v1/namespaces/demo/endpointslices/hook-ipv4", &slice).unwrap()
        });
        loop {
            let length = socket.send_to(&query, dns::SERVER).and_then(|_| socket.recv(&mut reply)).unwrap();
            if !dns::Message::from_vec(&reply[..length]).unwrap().answers.is_empty() {
                break;
            }
            assert!(start.elapsed().as_secs() < 10, "the change never showed");
            sleep(Duration::from_micros(100));
        }
        let mut stream = proxy::egress(host, proxy::SERVICE).try_open().unwrap();
        let length = stream.write_all(&[pod::WHERE]).and_then(|()| stream.read(&mut reply)).unwrap();
        assert_eq!(String::from_utf8_lossy(&reply[..length]), format!("{ip}:9443"));
        micros(start)
    })
}

const SERVICES: u32 = 10_000;

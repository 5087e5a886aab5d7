//! Measures CPU time per DNS query, beside Knot, Unbound and CoreDNS.

use std::fmt::Write;

use hookway_e2e::{ApiServer, ApiServerOptions, Host, Lab, Process, dns, eventually, holds};

use crate::api::{self, Api};
use crate::row::Row;
use crate::row::Target::{self, AtMost};
use crate::run::{Run, load_beside, number_after, spawn};
use crate::usage::cpu_micros;

pub(crate) fn small(lab: &Lab, run: &Run) {
    let server = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
    Api::new(&server).populate(0..200);
    let hookway = run.hookway(&server.host, &crate::idle::all_roles(lab, &server.host)).ready();
    compare(lab, run, &server.host, 200, [&hookway, &coredns(lab, &server, 200)]);
}

pub(crate) fn compare(lab: &Lab, run: &Run, host: &Host, services: u32, [hookway, coredns]: [&Process; 2]) {
    let knot = knot(lab, host, services);
    let servers = [(hookway, dns::SERVER), (&knot, KNOT), (coredns, COREDNS)];
    // A miss is what a pod's search path makes of a full name.
    for (kind, suffix, code) in [("hits", "", "NOERROR"), ("misses", ".cluster.local.demo.svc", "NXDOMAIN")] {
        let queries = lab.write("queries", queries(services, suffix));
        let costs = run.rounds(&servers, |(server, address)| cpu_per_query(host, server, address, &queries, code));
        for (peer, theirs, bound) in [("Knot", &costs[1], 1.0), ("CoreDNS", &costs[2], 0.35)] {
            let work = format!("DNS, CPU per query, {services} Services, {kind}");
            run.record(Row::new(work, "µs", &costs[0], AtMost(bound)).beside(peer, theirs));
        }
    }
}

/// Measures names outside the cluster that are already in each server's cache.
pub(crate) fn cached(lab: &Lab, run: &Run) {
    let host = lab.control_plane_host(0);
    dns::Upstream::start(&host, UPSTREAM);
    let flags = format!("--role dns --manifests {} --dns-upstream {UPSTREAM}", lab.write("none.yaml", ""));
    let hookway = run.hookway(&host, &flags).ready();
    let config = format!(
        "server:\n interface: {}\n username: \"\"\n chroot: \"\"\n pidfile: \"\"\n use-syslog: no\n num-threads: 1\n \
         module-config: iterator\n do-not-query-localhost: no\nforward-zone:\n name: .\n forward-addr: {UPSTREAM}\n",
        UNBOUND.replace(':', "@")
    );
    let unbound = spawn(&host, "unbound", &format!("-d -c {}", lab.write("unbound.conf", config)));
    let corefile = format!(".:5353 {{\n forward . {UPSTREAM}\n cache\n}}\n");
    let coredns = spawn(&host, "coredns", &format!("-conf {}", lab.write("Corefile", corefile)));

    let mut random = fastrand::Rng::with_seed(1);
    let queries: String = (0..QUERIES).map(|_| format!("n{}.site.example A\n", random.u32(..1000))).collect();
    let queries = lab.write("queries", queries);
    let servers: [(&Process, _); 3] = [(&hookway, dns::SERVER), (&unbound, UNBOUND), (&coredns, COREDNS)];
    for (_, address) in servers {
        eventually(address, || dns::ask(&host, address, &dns::query("n0.site.example.", "A")));
    }
    // The round that warms up fills the caches.
    let costs = run.rounds(&servers, |(server, address)| cpu_per_query(&host, server, address, &queries, "NOERROR"));
    for (peer, theirs, target) in [("Unbound", &costs[1], AtMost(1.0)), ("CoreDNS", &costs[2], Target::None)] {
        run.record(Row::new("DNS, CPU per query, 1000 cached names", "µs", &costs[0], target).beside(peer, theirs));
    }
}

/// Sends the `queries` in a file to the `server` at `address`. Each reply must have `code`.
fn cpu_per_query(host: &Host, server: &Process, address: &str, queries: &str, code: &str) -> f64 {
    let (ip, port) = address.split_once(':').unwrap();
    let before = cpu_micros(server);
    let command = ["dnsperf", "-s", ip, "-p", port, "-d", queries, "-n", "1", "-c", "4", "-q", "64", "-t", "1"];
    let report = load_beside(server, host, &command);
    let answered = number_after(&report, "Queries completed:");
    assert!(answered == number_after(&report, code) && answered > f64::from(QUERIES) * 0.99, "{report}");
    (cpu_micros(server) - before) / answered
}

/// Starts CoreDNS, with a cache that can hold every name that is asked for.
pub(crate) fn coredns(lab: &Lab, server: &ApiServer, services: u32) -> Process {
    let corefile = format!(
        ".:5353 {{\n kubernetes cluster.local in-addr.arpa ip6.arpa {{\n kubeconfig {} lab\n ttl 30\n }}\n \
         cache 30 {{\n success 32768\n denial 32768\n }}\n}}\n",
        server.kubectl.kubeconfig
    );
    let process = spawn(&server.host, "coredns", &format!("-conf {}", lab.write("Corefile", corefile)));
    wait_for_records(&server.host, COREDNS, services);
    process
}

/// Asks `server` for the A record of a name in the cluster domain.
pub(crate) fn look_up(host: &Host, server: &str, name: &str) -> String {
    dns::summary(dns::ask(host, server, &dns::query(&format!("{name}.cluster.local."), "A")))
}

fn knot(lab: &Lab, host: &Host, services: u32) -> Process {
    let mut zone = "$TTL 5\n@ SOA ns.dns hostmaster 1 7200 1800 86400 5\n@ NS ns.dns\nns.dns A 127.0.0.1\n".to_owned();
    for number in 0..services {
        let name = api::name(number);
        writeln!(zone, "{name} A {}\n_https._tcp.{name} SRV 0 100 443 {name}", api::cluster_ip(number)).unwrap();
        for (_, ip) in api::pods(number) {
            writeln!(zone, "{}.{name} A {ip}", ip.replace('.', "-")).unwrap();
        }
    }
    let zone = lab.write("knot/zone", zone);
    let dir = lab.path("knot");
    let listen = KNOT.replace(':', "@");
    let config = format!(
        "server:\n  rundir: {dir}\n  listen: {listen}\n  udp-workers: 1\n  tcp-workers: 1\n  background-workers: 1\n\
         database:\n  storage: {dir}\nzone:\n  - domain: cluster.local\n    file: {zone}\n"
    );
    let process = spawn(host, "knotd", &format!("-c {}", lab.write("knot/knot.conf", config)));
    wait_for_records(host, KNOT, services);
    process
}

fn wait_for_records(host: &Host, server: &str, services: u32) {
    let (_, last) = api::pods(services - 1).last().unwrap();
    let name = format!("{}.{}", last.replace('.', "-"), api::name(services - 1));
    eventually("the last record", || holds(look_up(host, server, &name), |answer| answer.ends_with(&last)));
}

/// A query file for dnsperf, of random names with each letter in a random case.
fn queries(services: u32, suffix: &str) -> String {
    let mut random = fastrand::Rng::with_seed(1);
    let query = |_| {
        let name = format!("{}{suffix}.cluster.local", api::name(random.u32(..services)));
        name.chars().map(|letter| if random.bool() { letter.to_ascii_uppercase() } else { letter }).collect::<String>()
            + " A\n"
    };
    (0..QUERIES).map(query).collect()
}

const KNOT: &str = "127.0.0.1:5354";
const UNBOUND: &str = "127.0.0.1:5355";
const UPSTREAM: &str = "127.0.0.9";
const COREDNS: &str = "127.0.0.1:5353";
const QUERIES: u32 = 20_000;

//! Hookway and CoreDNS answer the same questions, from one API server.

use hookway_e2e::dns::{self, Upstream};
use hookway_e2e::{ApiServerOptions, Host, Process, eventually, holds, objects, test};
use serde_json::json;

/// The questions that both servers must answer alike. A name without a final dot is under the cluster domain.
const AGREED: &[(&str, &str)] = &[
    ("hook.demo.svc", "A AAAA SRV TXT MX HTTPS CNAME"),
    ("HOOK.Demo.SVC", "A"),
    ("v4.demo.svc", "A AAAA"),
    ("_https._tcp.hook.demo.svc", "SRV"),
    ("_https._udp.hook.demo.svc", "SRV"),
    ("_other._tcp.hook.demo.svc", "SRV"),
    ("10-244-1-7.hook.demo.svc", "A AAAA"),
    ("headless.demo.svc", "A AAAA SRV TXT"),
    ("_https._tcp.headless.demo.svc", "SRV"),
    ("web-0.headless.demo.svc", "A AAAA"),
    ("10-244-1-9.headless.demo.svc", "A"),
    ("fd00-244-1--9.headless.demo.svc", "AAAA"),
    ("10-244-1-8.headless.demo.svc", "A"),
    ("unready.headless.demo.svc", "A"),
    ("empty.demo.svc", "A"),
    ("away.demo.svc", "A CNAME"),
    ("alias.demo.svc", "A AAAA"),
    ("gone.demo.svc", "A AAAA SRV"),
    ("hook.nowhere.svc", "A"),
    ("hook.demo.svc.demo.svc", "A"),
    ("demo.svc", "A"),
    ("nowhere.svc", "A"),
    ("svc", "A"),
    ("other", "A"),
    ("10-244-1-77.demo.pod", "A AAAA"),
    ("fd00-244-1--77.demo.pod", "AAAA"),
    ("dns-version", "TXT"),
    ("cluster.local.", "SOA A"),
    ("50.0.96.10.in-addr.arpa.", "PTR"),
    ("0.5.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.6.9.0.0.0.0.d.f.ip6.arpa.", "PTR"),
    ("7.1.244.10.in-addr.arpa.", "PTR"),
    ("8.1.244.10.in-addr.arpa.", "PTR"),
    ("10.1.244.10.in-addr.arpa.", "PTR"),
    ("1.2.0.192.in-addr.arpa.", "PTR"),
    ("www.lab.test.", "A AAAA"),
    ("missing.lab.test.", "A"),
];

/// The questions that Hookway answers differently on purpose, each with its answer. docs/reference/dns.md gives the
/// reasons.
const DIFFERENT: &[(&str, &str, &str)] = &[
    ("hook.demo.svc.", "A", "NoError 10.96.0.50"),
    ("_tcp.hook.demo.svc", "A", "NoError"),
    ("_https._tcp.hook.demo.svc", "A", "NoError"),
    ("dns-version", "A", "NoError"),
    ("gone.demo.svc", "TXT", "NXDomain"),
    ("cluster.local.", "NS", "NoError ns.dns.cluster.local."),
    ("kube-public.svc", "A", "NXDomain"),
    ("*.demo.svc", "A", "NXDomain"),
];

#[test]
fn hookway_answers_as_coredns_does() {
    test(|lab| {
        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        let host = &api.host;
        let upstream = Upstream::start(&lab.worker(1), "10.0.0.21");
        let named = |ip, hostname, ready| {
            let mut endpoint = objects::endpoint_with(ip, json!({"ready": ready}));
            endpoint["hostname"] = json!(hostname);
            endpoint
        };
        let manifests = [
            objects::service("hook", &["10.96.0.50", "fd00:96::50"]),
            objects::slice("hook", &[objects::endpoint("10.244.1.7")]),
            objects::service("v4", &["10.96.0.51"]),
            objects::service("headless", &["None"]),
            objects::slice(
                "headless",
                &[
                    named("10.244.1.8", "web-0", true),
                    objects::endpoint("10.244.1.9"),
                    named("10.244.1.10", "unready", false),
                ],
            ),
            objects::slice("headless", &[objects::endpoint("fd00:244:1::9")]),
            objects::service("empty", &["None"]),
            objects::external_name("away", "www.lab.test"),
            objects::external_name("alias", "hook.demo.svc.cluster.local"),
        ];
        api.kubectl.apply(&manifests.concat());

        let corefile = format!(
            ".:5353 {{\n kubernetes cluster.local in-addr.arpa ip6.arpa {{\n kubeconfig {} lab\n pods insecure\n \
             fallthrough in-addr.arpa ip6.arpa\n }}\n forward . 10.0.0.21\n}}\n",
            api.kubectl.kubeconfig
        );
        let _coredns =
            Process::spawn("coredns", host.command("coredns").args(["-conf", &lab.write("Corefile", corefile)]));
        let _hookway = lab.hookway(host, "--role dns --dns-pod-records on --dns-upstream 10.0.0.21").ready();
        let ours = |name: &str, wanted: &str| answer(host, dns::SERVER, name, wanted);
        let theirs = |name: &str, wanted: &str| answer(host, "127.0.0.1:5353", name, wanted);
        eventually("CoreDNS", || {
            holds(theirs("web-0.headless.demo.svc", "A"), |answer| answer.starts_with("NoError 10"))
        });

        let questions = AGREED.iter().flat_map(|(name, types)| types.split(' ').map(move |wanted| (*name, wanted)));
        let compare = |(name, wanted)| (format!("{name} {wanted}"), ours(name, wanted), theirs(name, wanted));
        let disagreements: Vec<_> = questions.clone().map(compare).filter(|(_, ours, theirs)| ours != theirs).collect();
        assert!(disagreements.is_empty(), "{disagreements:#?}");
        for (name, wanted, expected) in DIFFERENT {
            let summary = |answer: String| answer.split(" (").next().unwrap().to_owned();
            assert_eq!(summary(ours(name, wanted)), *expected, "{name}");
            assert_ne!(summary(theirs(name, wanted)), *expected, "{name} is no longer a difference");
        }

        let asked_upstream = upstream.queries_for(".svc.").len();
        for (name, wanted) in questions.filter(|(name, _)| name.ends_with("demo.svc") && !name.starts_with("alias")) {
            assert_eq!(
                ours(&format!("{name}."), wanted),
                ours(name, wanted).replace(".svc.cluster.local.", ".svc."),
                "{name}"
            );
        }
        assert_eq!(upstream.queries_for(".svc.").len(), asked_upstream, "a cluster name went upstream");
    });
}

/// Describes a reply: its code, its records, and whether a negative answer has the SOA that lets it be cached.
fn answer(host: &Host, server: &str, name: &str, wanted: &str) -> String {
    let full = if name.ends_with('.') { name.into() } else { format!("{name}.cluster.local.") };
    let reply = dns::ask(host, server, &dns::query(&full, wanted));
    let has_soa =
        reply.as_ref().is_ok_and(|reply| reply.authorities.iter().any(|record| record.record_type().is_soa()));
    dns::summary(reply) + if has_soa { " (SOA)" } else { "" }
}

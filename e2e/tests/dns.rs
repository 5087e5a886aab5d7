//! DNS as a host's resolver: forwarding, the transports, and real clients.

use std::collections::BTreeSet;
use std::io::Write;
use std::net::{Shutdown, UdpSocket};
use std::thread;
use std::time::Instant;

use hookway_e2e::dns::{self, Upstream};
use hookway_e2e::{Hookway, Host, Lab, Pki, eventually, holds, objects, output, test, under_load};
use rustls::{ClientConnection, StreamOwned};

use crate::support::{assert_has, hosts, payload, start_webhook};

const HOOK: &str = "NoError 10.96.0.50";

#[test]
fn other_names_are_forwarded_by_zone_with_failover_and_over_tcp_when_large() {
    test(|lab| {
        let (host, worker) = hosts(lab);
        let [first, second, corporate] =
            ["10.244.1.1", "10.244.1.2", "10.244.1.3"].map(|ip| Upstream::start(&worker, ip));
        let _hookway = start(lab, &host, "--dns-upstream 10.244.1.1,10.244.1.2 --dns-upstream corp.test=10.244.1.3");
        let address_of = |name: &str| dns::over_udp(&host, name, "A");
        assert_eq!(address_of("www.corp.test."), "NoError 10.244.1.3");
        assert_eq!(
            (address_of("missing.test."), address_of("broken.corp.test.")),
            ("NXDomain".into(), "ServFail".into())
        );
        assert_eq!((first.queries_for("corp").len(), corporate.queries_for("missing").len()), (0, 0));

        for number in 0..20 {
            assert_has(&address_of(&format!("n{number}.many.test.")), "NoError 10.244.1.");
        }
        let (ports, ids): (BTreeSet<_>, BTreeSet<_>) =
            [&first, &second].iter().flat_map(|one| one.queries_for("many")).unzip();
        assert!([ports, ids].iter().all(|seen| seen.len() > 15 && seen.last().unwrap() - seen.first().unwrap() > 5000));

        assert!(dns::ask(&host, dns::SERVER, &dns::query("big.test.", "A")).unwrap().metadata.truncation);
        assert_eq!(dns::over_tcp(&host, &[("big.test.", "A")])[0].matches("192.0.2.").count(), 200);

        for name in ["hook.demo.svc.", "gone.demo.svc.", "hook.demo.svc.demo.svc.cluster.local.", "x.cluster.local."] {
            address_of(name);
        }
        assert_eq!((first.queries_for("svc.").len(), first.queries_for("local.").len()), (0, 0));

        worker.drop_incoming("ip daddr 10.244.1.1");
        assert_eq!(address_of("later.test."), "NoError 10.244.1.2");
    });
}

#[test]
fn answers_are_cached_for_their_ttl_and_served_stale_while_upstreams_are_down() {
    test(|lab| {
        let (host, worker) = hosts(lab);
        let upstream = Upstream::start(&worker, "10.0.0.21");
        host.use_nameserver("10.0.0.21");
        let hookway = start(lab, &host, "");
        let ttl_of = |name: &str| dns::ask(&host, dns::SERVER, &dns::query(name, "A")).unwrap().answers[0].ttl;
        assert_eq!(ttl_of("www.test."), 60);
        eventually("the TTL to count down", || holds(ttl_of("WWW.test."), |ttl| *ttl < 60));
        assert_eq!(upstream.queries_for("www").len(), 1);
        eventually("an expired answer to be fetched again", || {
            holds((ttl_of("brief.test."), upstream.queries_for("brief").len()), |(_, asked)| *asked > 1)
        });

        worker.drop_incoming("meta l4proto { tcp, udp } th dport 53");
        eventually("a stale answer", || holds(ttl_of("brief.test."), |ttl| *ttl > 1));
        eventually("its count", || {
            holds(hookway.metric("hookway_dns_forwards_total", &["stale"]), |count| *count > 0.0)
        });
        assert_eq!(dns::over_udp(&host, "unknown.test.", "A"), "ServFail");
        assert!(!hookway.log().contains("back to Hookway"), "a silent upstream is no loop");

        worker.stop_dropping();
        Upstream::start(&worker, "10.244.1.1");
        host.use_nameserver("10.244.1.1");
        eventually("the new resolv.conf", || {
            holds(dns::over_udp(&host, "brief.test.", "A"), |answer| answer == "NoError 10.244.1.1")
        });
    });
}

#[test]
fn a_loop_is_found_and_ended() {
    test(|lab| {
        let host = lab.control_plane_host(0);
        host.use_nameserver("127.0.0.153");
        let mut hookway = start(lab, &host, "");
        hookway.wait_for_log("not forwarding to 127.0.0.153:53, which is Hookway itself");
        assert_eq!(dns::over_udp(&host, "www.test.", "A"), "Refused");
        hookway.stop();

        let stub = host.on(|| UdpSocket::bind("127.0.0.53:53")).unwrap();
        let relaying = host.clone();
        let (asked, questions) = std::sync::mpsc::channel();
        thread::spawn(move || {
            let mut query = [0; 512];
            while let Ok((length, client)) = stub.recv_from(&mut query) {
                asked.send(String::from_utf8_lossy(&query[..length]).into_owned()).unwrap();
                let _ = dns::ask(&relaying, dns::SERVER, &query[..length])
                    .map(|reply| stub.send_to(&reply.to_vec().unwrap(), client));
            }
        });
        hookway = start(lab, &host, "--dns-upstream 127.0.0.53");
        hookway.wait_for_log("not forwarding to 127.0.0.53:53, which forwards back to Hookway");
        assert_eq!(
            [dns::over_udp(&host, "www.test.", "A"), dns::over_udp(&host, "hook.demo.svc.", "A")],
            ["ServFail", HOOK]
        );
        assert!(hookway.metric("hookway_dns_replies_total", &[]) < 10.0);
        hookway.stop();

        // Beside an upstream that works, the loop is probed again before it is forgotten.
        Upstream::start(&lab.worker(1), "10.0.0.21");
        hookway = start(lab, &host, "--dns-upstream 127.0.0.53,10.0.0.21");
        hookway.wait_for_log("which forwards back to Hookway");
        questions.try_iter().for_each(drop);
        let mut names = (0..).map(|number| format!("n{number}.test."));
        let next_question = eventually("a question", || {
            assert_eq!(dns::over_udp(&host, &names.next().unwrap(), "A"), "NoError 10.0.0.21");
            questions.try_recv()
        });
        assert_has(&next_question, "hookway-loop-");
    });
}

#[test]
fn on_a_wildcard_it_replies_from_the_address_asked_and_recurses_only_for_the_allowed() {
    test(|lab| {
        let (host, worker) = hosts(lab);
        Upstream::start(&worker, "10.0.0.21");
        host.sh("ip address add 10.0.0.99/24 dev eth0; ip address add fd00::99/64 dev eth0 nodad preferred_lft 0");
        host.sh("ip address add 192.0.2.10/24 dev eth0");
        worker.sh("ip address add 192.0.2.21/24 dev eth0");
        let ask = |server: &str, name: &str| dns::summary(dns::ask(&worker, server, &dns::query(name, "A")));
        let found = "NoError 10.0.0.21";
        for (flags, servers, from_private, from_public) in [
            ("--dns-listen 0.0.0.0:53", &["10.0.0.99:53"][..], found, "Refused"),
            ("--dns-listen [::]:53 --dns-allow 192.0.2.0/24", &["10.0.0.99:53", "[fd00::99]:53"], "Refused", found),
        ] {
            let _hookway = start(lab, &host, &format!("--dns-upstream 10.0.0.21 {flags}"));
            for (server, expected) in
                servers.iter().map(|server| (*server, from_private)).chain([("192.0.2.10:53", from_public)])
            {
                assert_eq!(
                    [ask(server, "hook.demo.svc."), ask(server, "www.test.")],
                    [HOOK, expected],
                    "{flags} at {server}"
                );
            }
        }
    });
}

#[test]
fn junk_slow_clients_and_a_silent_upstream_delay_no_cluster_name() {
    test(|lab| {
        let (host, worker) = hosts(lab);
        worker.drop_incoming("udp dport 53");
        let hookway = start(lab, &host, "--dns-upstream 10.0.0.21");

        // The cluster's name overtakes one that was asked first, and a half-close loses neither reply.
        let stream = host.connect(dns::SERVER).unwrap();
        let replies = dns::pipelined(&stream, &[("www.test.", "A"), ("hook.demo.svc.", "A")]);
        stream.shutdown(Shutdown::Write).unwrap();
        assert_eq!(replies.into_iter().collect::<Vec<_>>(), [HOOK, "ServFail"]);

        // Waiting behind the upstream would take 5 s, and behind a slow client 10.
        let is_prompt = || {
            let start = Instant::now();
            let answers = [
                dns::over_udp(&host, "hook.demo.svc.", "A"),
                dns::over_tcp(&host, &[("hook.demo.svc.", "A")]).remove(0),
            ];
            holds((answers, start.elapsed()), |(answers, took)| *answers == [HOOK; 2] && took.as_secs() < 2)
                .map(drop)
                .map_err(|seen| format!("{seen:?}"))
        };
        under_load(is_prompt, || {
            let slow: Vec<_> = (0..600)
                .map(|_| {
                    host.connect(dns::SERVER).and_then(|mut stream| stream.write_all(&[0, 40, 1]).map(|()| stream))
                })
                .collect();
            let socket = host.on(|| UdpSocket::bind("127.0.0.1:0")).unwrap();
            let junk = payload(9000);
            for number in 0..3000 {
                socket.send_to(&junk[number..number + number % 90], dns::SERVER).unwrap();
                socket.send_to(&dns::query(&format!("n{number}.test."), "A"), dns::SERVER).unwrap();
                // Paced by the server, so that the kernel's queue does not overflow and lose the query that is watched.
                if number % 20 == 0 {
                    dns::over_udp(&host, "hook.demo.svc.", "A");
                }
            }
            drop(slow);
        });
        assert!(hookway.metric("hookway_dns_forwards_total", &["overloaded"]) > 0.0, "the bound was never reached");
    });
}

#[test]
fn dns_over_tls_follows_a_rotation_of_the_ca() {
    test(|lab| {
        let host = lab.control_plane_host(0);
        let ca_dir = format!("--ca-dir {}", lab.path("ca"));
        let hookway =
            start(lab, &host, &format!("--dns-tls-listen 127.0.0.1:853 --dns-tls-name dns.lab.test {ca_dir}"));
        let ask = |roots: &str| {
            let tls = ClientConnection::new(Pki::client_trusting(roots), "dns.lab.test".try_into().unwrap()).unwrap();
            let mut stream = StreamOwned::new(tls, host.connect("127.0.0.1:853").unwrap());
            stream.conn.complete_io(&mut stream.sock).map_err(|error| error.to_string())?;
            holds(dns::pipelined(stream, &[("hook.demo.svc.", "A"); 2]).collect::<Vec<_>>().join(","), |both| {
                *both == [HOOK; 2].join(",")
            })
            .map(drop)
        };
        let read = |name: &str| std::fs::read(lab.path(name)).unwrap();
        let old = lab.write("old.crt", read("ca/ca.crt"));
        ask(&old).unwrap();

        output(&mut Hookway::command(&host, &format!("certs rotate --wait 0s {ca_dir}"))).unwrap();
        let both = lab.write("both.crt", [read("ca/next.crt"), read("old.crt")].concat());
        let is_done = || holds(hookway.status()["certificates"].to_string(), |_| ask(&old).is_err());
        under_load(|| ask(&both), || eventually("the new certificate", is_done));
        ask(&lab.path("ca/ca.crt")).unwrap();
    });
}

#[test]
fn glibc_musl_go_and_curl_work_with_it_as_the_hosts_only_resolver() {
    const LOOKUP: &str = r#"#include <netdb.h>
        #include <stdio.h>
        int main(int count, char **names) {
            struct addrinfo *found, hints = {.ai_socktype = SOCK_STREAM};
            char text[64];
            if (count != 2 || getaddrinfo(names[1], NULL, &hints, &found)) return 1;
            return getnameinfo(found->ai_addr, found->ai_addrlen, text, sizeof text, NULL, 0, NI_NUMERICHOST)
                || puts(text) < 0;
        }"#;
    test(|lab| {
        let (host, worker) = hosts(lab);
        Upstream::start(&worker, "10.0.0.21");
        start_webhook(lab, &worker, "hook", "10.244.1.7:9443");
        host.use_nameserver(
            "'127.0.0.153\nsearch demo.svc.cluster.local svc.cluster.local cluster.local\noptions ndots:5'",
        );
        let page = format!("--cacert {} https://hook.demo.svc/apis/metrics.lab.test/v1/readings/now", lab.pki.ca_file);
        assert_has(&host.try_sh(&format!("curl -sS {page}")).unwrap_err(), "Could not resolve host");

        let _hookway = start(lab, &host, "--role proxy --capture all --dns-upstream 10.0.0.21");
        assert_eq!(host.sh(&format!("curl -sS {page}")), r#"{"servedBy":"hook"}"#);
        for compiler in ["cc", "musl-gcc"] {
            let program = lab.path(compiler);
            host.sh(&format!("{compiler} -Wall -Wextra -Werror -o {program} {}", lab.write("lookup.c", LOOKUP)));
            for name in ["hook", "hook.demo", "hook.demo.svc", "hook.demo.svc.", "hook.demo.svc.cluster.local"] {
                assert_eq!(host.sh(&format!("{program} {name}")), "10.96.0.50", "{compiler} {name}");
            }
            assert_eq!(host.sh(&format!("{program} www.lab.test")), "10.0.0.21");
            host.try_sh(&format!("{program} missing.demo.svc.")).unwrap_err();
        }
        let by_go = format!(
            "GODEBUG=netdns=go kubectl --server https://hook.demo.svc --certificate-authority {} --token none \
             get --raw /apis/metrics.lab.test/v1/readings/now",
            lab.pki.ca_file
        );
        assert_eq!(host.sh(&by_go), r#"{"servedBy":"hook"}"#);
    });
}

fn start(lab: &Lab, host: &Host, flags: &str) -> Hookway {
    let world = lab.write("world.yaml", objects::service_with_pod("hook", "10.96.0.50", "10.244.1.7"));
    Hookway::start(host, &format!("--role dns --manifests {world} {flags}")).ready()
}

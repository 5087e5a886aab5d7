//! Upstreams with odd habits. Whatever glibc or CoreDNS gets from one, Hookway must get too.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{TcpListener, UdpSocket};
use std::process::Command;
use std::thread;
use std::time::Duration;

use hookway_e2e::{Hookway, Host, Lab, Process, dns, eventually, holds, output, test};

/// Each habit of the mock upstream, and whether a client should get its answer.
const HABITS: [(&str, bool); 23] = [
    ("plain", true),
    ("formerr-to-edns", true),
    ("bare-formerr-to-edns", true),
    ("notimp-to-edns", true),
    ("servfail-to-edns", true),
    ("refused-to-edns", true),
    ("silent-to-edns", true),
    ("formerr-to-ad", true),
    ("slow", true),
    ("upper-case", true),
    ("no-ra", true),
    ("trailing-junk", true),
    ("answer-count-too-high", true),
    ("additional-count-too-high", true),
    ("broken-additional", true),
    ("two-opts", true),
    ("oversized", true),
    ("cut-in-a-record", true),
    ("forgeries-first", true),
    ("wrong-id", false),
    ("wrong-question", false),
    ("no-question", false),
    ("wrong-port", false),
];
const ANSWER: &str = "192.0.2.10";
/// The address in every reply that must not be believed.
const FORGED: [u8; 4] = [192, 0, 2, 66];

#[test]
fn every_habit_that_glibc_or_coredns_tolerates_is_tolerated_and_no_forgery_is_believed() {
    test(|lab| {
        let clients = [0, 1, 2].map(|number| lab.control_plane_host(number));
        let [direct, with_coredns, with_hookway] = &clients;
        let worker = lab.worker(1);
        // An upstream's habit can change how it is asked next, so each habit has an address and a zone of its own.
        let mut corefile = String::new();
        let mut flags = String::new();
        for (number, (habit, _)) in (100..).zip(HABITS) {
            worker.sh(&format!("ip address add 10.0.0.{number}/24 dev eth0"));
            start_upstream(&worker, &format!("10.0.0.{number}:53"));
            corefile += &format!("{habit}.test {{\n bind 127.0.0.153\n forward . 10.0.0.{number}\n}}\n");
            flags += &format!(" --dns-upstream {habit}.test=10.0.0.{number}");
        }
        let _coredns = Process::spawn(
            "coredns",
            with_coredns.command("coredns").args(["-conf", &lab.write("Corefile", corefile)]),
        );
        let _hookway = start(lab, with_hookway, &format!("--dns-upstream off {flags}"));
        eventually("CoreDNS", || with_coredns.connect(dns::SERVER));
        direct.use_nameserver("10.0.0.100");
        with_coredns.use_nameserver("127.0.0.153");
        with_hookway.use_nameserver("127.0.0.153");

        let look_up = |host: &Host, habit: &str| {
            let found =
                host.try_sh(&format!("RES_OPTIONS=attempts:1 getent ahostsv4 {habit}.test.")).unwrap_or_default();
            found.split_whitespace().next().unwrap_or_default().to_owned()
        };
        thread::scope(|threads| {
            for (habit, is_answered) in HABITS {
                let lookups = clients.each_ref().map(|host| threads.spawn(move || look_up(host, habit)));
                threads.spawn(move || {
                    let [glibc, coredns, hookway] = lookups.map(|lookup| lookup.join().unwrap());
                    println!("{habit}: glibc {glibc:?}, CoreDNS {coredns:?}, Hookway {hookway:?}");
                    assert_eq!(glibc == ANSWER || coredns == ANSWER, is_answered, "the oracles on {habit}");
                    assert_eq!(hookway, if is_answered { ANSWER } else { "" }, "{habit}");
                });
            }
        });
    });
}

#[test]
fn an_upstream_that_has_only_tcp_is_used() {
    test(|lab| {
        let (host, worker) = (lab.control_plane_host(0), lab.worker(1));
        start_upstream(&worker, "10.0.0.21:53");
        worker.drop_incoming("udp dport 53");
        let _hookway = start(lab, &host, "--dns-upstream 10.0.0.21");
        assert_eq!(dns::over_udp(&host, "plain.test.", "A"), format!("NoError {ANSWER}"));
    });
}

#[test]
fn a_link_local_nameserver_in_resolv_conf_is_used_as_glibc_uses_it() {
    test(|lab| {
        let (host, worker) = (lab.control_plane_host(0), lab.worker(1));
        host.sh("ip address add fe80::10/64 dev eth0 nodad");
        worker.sh("ip address add fe80::53/64 dev eth0 nodad");
        start_upstream(&worker, "[::]:53");
        host.use_nameserver("fe80::53%eth0");
        eventually("glibc", || host.try_sh("getent ahostsv4 plain.test."));
        let _hookway = start(lab, &host, "");
        assert_eq!(dns::over_udp(&host, "plain.test.", "A"), format!("NoError {ANSWER}"));
    });
}

#[test]
fn the_addresses_of_a_cached_answer_take_turns() {
    test(|lab| {
        let (host, worker) = (lab.control_plane_host(0), lab.worker(1));
        start_upstream(&worker, "10.0.0.21:53");
        let hookway = start(lab, &host, "--dns-upstream 10.0.0.21");
        let first =
            |_| dns::ask(&host, dns::SERVER, &dns::query("three.test.", "A")).unwrap().answers[0].data.to_string();
        assert_eq!((0..60).map(first).collect::<BTreeSet<_>>().len(), 3);
        assert_eq!(hookway.metric("hookway_dns_forwards_total", &["cached"]), 59.0);
    });
}

#[test]
fn an_upstream_over_tls_is_used_only_if_its_certificate_is_right() {
    test(|lab| {
        let host = lab.control_plane_host(0);
        let identity = lab.pki.issue("resolver", None, &["dns.lab.test"]);
        let (certificate, key) = (&identity.certificate_file, &identity.key_file);
        let corefile =
            format!("tls://.:853 {{\n tls {certificate} {key}\n hosts {{\n {ANSWER} a.test b.test c.test\n }}\n}}\n");
        let corefile = lab.write("Corefile", corefile);
        let start_coredns = || {
            let coredns = Process::spawn("coredns", host.command("coredns").args(["-conf", &corefile]));
            eventually("CoreDNS", || host.connect("127.0.0.1:853"));
            coredns
        };
        let coredns = start_coredns();
        let start_with = |name: &str, roots: &str| {
            start(lab, &host, &format!("--dns-upstream tls://{name}@127.0.0.1 --dns-upstream-ca {roots}"))
        };

        let mut hookway = start_with("dns.lab.test", &lab.pki.ca_file);
        let found = format!("NoError {ANSWER}");
        assert_eq!(["a.test.", "b.test."].map(|name| dns::over_udp(&host, name, "A")), [&*found; 2]);
        drop(coredns);
        let _coredns = start_coredns();
        assert_eq!(dns::over_udp(&host, "c.test.", "A"), found, "the connection that was kept is dead");
        hookway.stop();

        let stranger = lab.path("stranger.crt");
        let request = "req -x509 -newkey ed25519 -nodes -keyout /dev/null -subj /CN=stranger -out";
        output(Command::new("openssl").args(request.split(' ')).arg(&stranger)).unwrap();
        for (name, roots) in [("other.lab.test", &lab.pki.ca_file), ("dns.lab.test", &stranger)] {
            let mut hookway = start_with(name, roots);
            assert_eq!(dns::over_udp(&host, "a.test.", "A"), "ServFail");
            eventually("the cause", || holds(hookway.log(), |log| log.contains("invalid peer certificate")));
            hookway.stop();
        }
    });
}

fn start(lab: &Lab, host: &Host, flags: &str) -> Hookway {
    Hookway::start(host, &format!("--role dns --manifests {} {flags}", lab.write("none.yaml", ""))).ready()
}

/// Starts a nameserver whose habit is the first label of the name that it is asked for. Over TCP it has none.
fn start_upstream(host: &Host, address: &str) {
    let (socket, other_port) = host.on(|| (UdpSocket::bind(address).unwrap(), UdpSocket::bind("0.0.0.0:0").unwrap()));
    let listener = host.on(|| TcpListener::bind(address)).unwrap();
    thread::spawn(move || {
        let mut bytes = [0; 4096];
        while let Ok((length, client)) = socket.recv_from(&mut bytes) {
            let query = ReceivedQuery::new(&bytes[..length]);
            let sender = if query.habit == "wrong-port" { &other_port } else { &socket }.try_clone().unwrap();
            thread::spawn(move || query.replies().iter().try_for_each(|reply| sender.send_to(reply, client).map(drop)));
        }
    });
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let mut length = [0; 2];
            let _ = stream.read_exact(&mut length).and_then(|()| {
                let mut bytes = vec![0; u16::from_be_bytes(length).into()];
                stream.read_exact(&mut bytes)?;
                let query = ReceivedQuery::new(&bytes);
                let is_forger = HABITS.contains(&(&query.habit, false));
                let reply = if is_forger { Vec::new() } else { query.reply(0, &[[192, 0, 2, 10]]) };
                stream.write_all(&[&(reply.len() as u16).to_be_bytes(), &reply[..]].concat())
            });
        }
    });
}

/// A query as bytes. The replies are built by hand, because no library writes such wrong ones.
struct ReceivedQuery {
    header_and_question: Vec<u8>,
    habit: String,
}

impl ReceivedQuery {
    fn new(bytes: &[u8]) -> Self {
        let name_end = 12 + bytes[12..].iter().position(|byte| *byte == 0).unwrap();
        let habit = String::from_utf8_lossy(&bytes[13..][..bytes[12].into()]).into();
        Self { header_and_question: bytes[..name_end + 5].into(), habit }
    }

    fn reply(&self, code: u8, addresses: &[[u8; 4]]) -> Vec<u8> {
        let mut reply = self.header_and_question.clone();
        reply[2..12].copy_from_slice(&[0x81, 0x80 | code, 0, 1, 0, addresses.len() as u8, 0, 0, 0, 0]);
        for address in addresses {
            reply.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4].iter().chain(address));
        }
        reply
    }

    fn replies(&self) -> Vec<Vec<u8>> {
        const OPT: [u8; 11] = [0, 0, 41, 2, 0, 0, 0, 0, 0, 0, 0];
        let (has_edns, has_ad) = (self.header_and_question[11] > 0, self.header_and_question[3] & 0x20 != 0);
        let edited = |mut reply: Vec<u8>, edit: fn(&mut Vec<u8>)| {
            edit(&mut reply);
            reply
        };
        let good = |edit| edited(self.reply(0, &[[192, 0, 2, 10]]), edit);
        let wrong_id = edited(self.reply(0, &[FORGED]), |reply| reply[0] ^= 1);
        let wrong_question = edited(self.reply(0, &[FORGED]), |reply| reply[13] = b'x');
        vec![match self.habit.as_str() {
            "formerr-to-edns" if has_edns => self.reply(1, &[]),
            "bare-formerr-to-edns" if has_edns => edited(self.reply(1, &[])[..12].into(), |reply| reply[5] = 0),
            "servfail-to-edns" if has_edns => self.reply(2, &[]),
            "notimp-to-edns" if has_edns => self.reply(4, &[]),
            "refused-to-edns" if has_edns => self.reply(5, &[]),
            "silent-to-edns" if has_edns => return Vec::new(),
            "formerr-to-ad" if has_ad => self.reply(1, &[]),
            // The delay is the habit.
            "slow" => good(|_| thread::sleep(Duration::from_millis(3300))),
            "upper-case" => good(|reply| reply[13..20].make_ascii_uppercase()),
            "no-ra" => good(|reply| reply[3] = 0),
            "trailing-junk" => good(|reply| reply.extend([0xff; 9])),
            "answer-count-too-high" => good(|reply| reply[7] = 2),
            "additional-count-too-high" => good(|reply| reply[11] = 1),
            "broken-additional" => edited([good(|_| {}), vec![0xc0, 0xff, 0, 1]].concat(), |reply| reply[11] = 1),
            "two-opts" => edited([&good(|_| {})[..], &OPT, &OPT].concat(), |reply| reply[11] = 2),
            "oversized" => self.reply(0, &[[192, 0, 2, 10]; 100]),
            "cut-in-a-record" => good(|reply| {
                reply[2] |= 2;
                reply.truncate(reply.len() - 3);
            }),
            "three" => self.reply(0, &[[192, 0, 2, 1], [192, 0, 2, 2], [192, 0, 2, 3]]),
            "forgeries-first" => return vec![wrong_id, wrong_question, vec![0; 30], good(|_| {})],
            "wrong-id" => wrong_id,
            "wrong-question" => wrong_question,
            "wrong-port" => self.reply(0, &[FORGED]),
            "no-question" => {
                let record = [&self.header_and_question[12..], &[0, 0, 0, 60, 0, 4], &FORGED].concat();
                edited([&good(|_| {})[..12], &record].concat(), |reply| reply[5] = 0)
            }
            _ => good(|_| {}),
        }]
    }
}

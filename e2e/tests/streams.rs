//! What happens to a connection, through either listener and by each path: where it goes, and how it ends.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use hookway_e2e::{Hookway, Host, Inbound, Lab, eventually, holds, objects};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use socket2::SockRef;

use crate::support::{
    INBOUNDS, SERVICE, Tunnel, ask, assert_has, assert_reset, hosts, payload, proxy, reach, serve, serve_name,
};

/// Makes each function a test of each [`Path`].
macro_rules! on_each_path {
    ($($name:ident),* $(,)?) => {
        mod direct {
            $(#[test] fn $name() { hookway_e2e::test(|lab| super::$name(lab, super::Path::Direct)); })*
        }
        mod tunnelled {
            $(#[test] fn $name() { hookway_e2e::test(|lab| super::$name(lab, super::Path::Tunnel)); })*
        }
        mod dedicated {
            $(#[test] fn $name() { hookway_e2e::test(|lab| super::$name(lab, super::Path::Dedicated)); })*
        }
    };
}

on_each_path!(
    connections_spread_and_pass_over_endpoints_that_refuse_or_are_silent,
    a_connection_outlives_its_pods_readiness_but_not_its_pod,
    an_address_that_passes_to_another_pod_takes_no_old_traffic,
    a_half_closed_connection_carries_a_late_reply_either_way,
    a_thousand_silent_half_closed_connections_are_freed,
    a_clean_end_and_a_reset_each_arrive_as_they_were,
    a_server_that_speaks_first_is_heard,
    a_stop_with_no_successor_serves_until_its_deadline_and_cuts_the_rest,
);

enum Path {
    Direct,
    /// A stream of the tunnel, which a webhook gets.
    Tunnel,
    /// A dedicated connection, which any other Service gets.
    Dedicated,
}

fn connections_spread_and_pass_over_endpoints_that_refuse_or_are_silent(lab: &Lab, path: Path) {
    let (hookway, worker, _agent) = set_up(lab, path, "");
    serve_name(&worker, "10.244.1.7:9443", "seven");
    serve_name(&worker, "10.244.1.8:9443", "eight");
    worker.drop_incoming("ip daddr 10.244.1.10");
    set_endpoints(lab, &["10.244.1.7", "10.244.1.8", "10.244.1.9", "10.244.1.10"].map(objects::endpoint));
    eventually("the change", || holds(reach(&hookway, Inbound::Capture, SERVICE).unwrap(), |name| name == "eight"));
    for inbound in INBOUNDS {
        let answered: BTreeSet<_> = (0..100).map(|_| reach(&hookway, inbound, SERVICE).unwrap()).collect();
        assert_eq!(answered.into_iter().collect::<Vec<_>>(), ["eight", "seven"]);
    }
}

fn a_connection_outlives_its_pods_readiness_but_not_its_pod(lab: &Lab, path: Path) {
    let (hookway, worker, _agent) = set_up(lab, path, "");
    serve_name(&worker, "10.244.1.7:9443", "old");
    serve_name(&worker, "10.244.1.8:9443", "new");
    let pooled = INBOUNDS.map(|inbound| hookway.dial(inbound, SERVICE).unwrap());
    for stream in &pooled {
        assert_eq!(ask(stream).unwrap(), "old");
    }

    let stopping = objects::endpoint_with("10.244.1.7", json!({"ready": false, "serving": false, "terminating": true}));
    set_endpoints(lab, &[stopping, objects::endpoint("10.244.1.8")]);
    eventually("the change", || holds(reach(&hookway, Inbound::Capture, SERVICE).unwrap(), |name| name == "new"));
    // Nothing should happen, so there is no condition to wait for. This covers three sweeps.
    thread::sleep(Duration::from_millis(1600));
    for stream in &pooled {
        assert_eq!(ask(stream).unwrap(), "old");
    }

    worker.drop_incoming("ip daddr 10.244.1.7");
    set_endpoints(lab, &[objects::endpoint("10.244.1.8")]);
    for (stream, inbound) in pooled.iter().zip(INBOUNDS) {
        stream.set_read_timeout(Some(Duration::from_secs(5))).unwrap();
        assert_reset(stream);
        assert_eq!(reach(&hookway, inbound, SERVICE).unwrap(), "new");
    }
}

fn an_address_that_passes_to_another_pod_takes_no_old_traffic(lab: &Lab, path: Path) {
    let (hookway, worker, _agent) = set_up(lab, path, "");
    serve_name(&worker, "10.244.1.7:9443", "pod");
    let old = hookway.dial(Inbound::EgressSocket, SERVICE).unwrap();
    ask(&old).unwrap();

    let successor = objects::service_with_pod("other", "10.96.0.51", "10.244.1.7").replace("pod-at", "another-pod-at");
    let lingering = objects::endpoint_with("10.244.1.7", json!({"ready": false, "serving": true, "terminating": true}));
    let first = objects::service("hook", &["10.96.0.50"]) + &objects::slice("hook", &[lingering]);
    lab.write("world.yaml", first + &successor);
    assert_reset(&old);
    assert_has(&reach(&hookway, Inbound::EgressSocket, SERVICE).unwrap_err(), "has no ready endpoint");
    assert_eq!(reach(&hookway, Inbound::EgressSocket, "10.96.0.51:443").unwrap(), "pod");
}

/// Checks that data still passes in the open direction of a half-closed connection after conntrack has forgotten it.
///
/// Conntrack normally forgets such a flow after 60 s of silence. The test lowers that to 15 s, and is silent for 25 s.
fn a_half_closed_connection_carries_a_late_reply_either_way(lab: &Lab, path: Path) {
    const SILENCE: Duration = Duration::from_secs(25);
    const LENGTH: usize = 20 << 20;
    let (hookway, worker, _agent) = set_up(lab, path, "");
    hookway.host.sh("cd /proc/sys/net/netfilter
         echo 15 | tee nf_conntrack_tcp_timeout_close_wait nf_conntrack_tcp_timeout_fin_wait");
    let (uploads, uploaded) = mpsc::channel();
    serve(&worker, "10.244.1.7:9443", move |mut stream| {
        let mut first_to_close = [0];
        let mut received = Vec::new();
        stream.read_exact(&mut first_to_close)?;
        if first_to_close == *b"s" {
            stream.shutdown(Shutdown::Write)?;
            let _ = uploads.send(stream.read_to_end(&mut received).is_ok() && received == payload(LENGTH));
            return Ok(());
        }
        stream.read_to_end(&mut received)?;
        thread::sleep(SILENCE);
        stream.write_all(&payload(LENGTH))
    });
    thread::scope(|scope| {
        for inbound in INBOUNDS {
            let [mut download, mut upload] = [(); 2].map(|()| hookway.dial(inbound, SERVICE).unwrap());
            scope.spawn(move || {
                download.write_all(b"c").and_then(|()| download.shutdown(Shutdown::Write)).unwrap();
                let mut received = Vec::new();
                download.read_to_end(&mut received).unwrap();
                assert!(received == payload(LENGTH));
            });
            scope.spawn(move || {
                assert_eq!(upload.write_all(b"s").and_then(|()| upload.read(&mut [0])).unwrap(), 0);
                thread::sleep(SILENCE);
                upload.write_all(&payload(LENGTH)).unwrap();
            });
        }
    });
    assert_eq!(uploaded.iter().take(2).collect::<Vec<_>>(), [true, true]);
}

fn a_thousand_silent_half_closed_connections_are_freed(lab: &Lab, path: Path) {
    let (hookway, worker, _agent) = set_up(lab, path, "--half-close-timeout 3s");
    let listener = worker.listen("10.244.1.7:9443");
    let baseline = hookway.open_descriptors();
    let dial = |n: usize| (hookway.dial(INBOUNDS[n % 2], SERVICE).unwrap(), listener.accept().unwrap());
    let open: Vec<_> = (0..1000).map(dial).collect();
    eventually("all to be open", || {
        holds(hookway.metric("hookway_proxy_open_connections", &[]), |count| *count == 1000.0)
    });
    for (client, _) in &open {
        client.shutdown(Shutdown::Write).unwrap();
    }
    eventually("all to be freed", || holds(hookway.open_descriptors(), |count| *count <= baseline));
    for (client, _) in &open {
        assert_reset(client);
    }
}

fn a_clean_end_and_a_reset_each_arrive_as_they_were(lab: &Lab, path: Path) {
    let (mut hookway, worker, _agent) = set_up(lab, path, "");
    let listener = worker.listen("10.244.1.7:9443");
    let connect = |inbound| {
        let mut client = hookway.dial(inbound, SERVICE).unwrap();
        let (mut backend, _) = listener.accept().unwrap();
        client.write_all(b"?").and_then(|()| backend.read_exact(&mut [0])).unwrap();
        (client, backend)
    };
    for inbound in INBOUNDS {
        let (mut client, mut backend) = connect(inbound);
        let mut received = Vec::new();
        thread::spawn(move || backend.write_all(&payload(1 << 20)).unwrap());
        client.read_to_end(&mut received).unwrap();
        assert!(received == payload(1 << 20));

        let (client, mut backend) = connect(inbound);
        backend.write_all(b"part of a reply").unwrap();
        SockRef::from(&backend).set_linger(Some(Duration::ZERO)).unwrap();
        drop(backend);
        assert_reset(&client);

        // Closing with a reply unread is how a client of either kind of socket resets.
        let (client, mut backend) = connect(inbound);
        backend.write_all(b"unread").unwrap();
        client.peek(&mut [std::mem::MaybeUninit::uninit()]).unwrap();
        drop(client);
        assert_reset(&backend.into());
    }

    let cut_by_a_crash = INBOUNDS.map(connect);
    hookway.kill();
    for (client, backend) in cut_by_a_crash {
        assert_reset(&client);
        assert_reset(&backend.into());
    }
}

fn a_server_that_speaks_first_is_heard(lab: &Lab, path: Path) {
    let (hookway, worker, _agent) = set_up(lab, path, "");
    serve(&worker, "10.244.1.7:9443", |mut stream| stream.write_all(b"banner"));
    for inbound in INBOUNDS {
        // On a busy machine any one attempt can be late. A proxy that waits for the client is late every time.
        eventually("a banner within 100 ms", || {
            let start = Instant::now();
            let mut banner = String::new();
            hookway.dial(inbound, SERVICE).unwrap().read_to_string(&mut banner).unwrap();
            assert_eq!(banner, "banner");
            holds(start.elapsed(), |took| took.as_millis() < 100)
        });
    }
}

fn a_stop_with_no_successor_serves_until_its_deadline_and_cuts_the_rest(lab: &Lab, path: Path) {
    let (mut hookway, worker, _agent) = set_up(lab, path, "--drain-timeout 4s");
    serve_name(&worker, "10.244.1.7:9443", "pod");
    let open = INBOUNDS.map(|inbound| hookway.dial(inbound, SERVICE).unwrap());
    for stream in &open {
        assert_eq!(ask(stream).unwrap(), "pod");
    }

    hookway.signal(Signal::SIGTERM);
    hookway.wait_until_unready("draining");
    for inbound in INBOUNDS {
        assert_eq!(reach(&hookway, inbound, SERVICE).unwrap(), "pod");
    }
    for stream in &open {
        assert_eq!(ask(stream).unwrap(), "pod");
    }

    for stream in &open {
        assert_reset(stream);
    }
    assert!(hookway.wait().success());
    assert_has(&hookway.log(), "connections_cut=2");
    assert!(hookway.egress_socket().is_err());
    assert_eq!(hookway.host.sh("nft list ruleset"), "");
}

/// Starts a proxy for `demo/hook`, whose pod at 10.244.1.7 the test supplies.
fn set_up(lab: &Lab, path: Path, flags: &str) -> (Hookway, Host, Option<Hookway>) {
    let Tunnel { gateway, agent, worker } = match path {
        Path::Direct => {
            let (host, worker) = hosts(lab);
            return (
                proxy(lab, &host, &objects::service_with_pod("hook", "10.96.0.50", "10.244.1.7"), flags),
                worker,
                None,
            );
        }
        Path::Tunnel => Tunnel::start(lab, &format!("--webhook-check-interval off {flags}"), "").share(lab),
        Path::Dedicated => Tunnel::start(lab, flags, ""),
    };
    (gateway, worker, Some(agent))
}

fn set_endpoints(lab: &Lab, endpoints: &[Value]) {
    lab.write("world.yaml", objects::service("hook", &["10.96.0.50"]) + &objects::slice("hook", endpoints));
}

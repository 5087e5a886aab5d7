//! No connection through an agent can hold up another, whether it is a stream of the tunnel or a dedicated connection.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use hookway_e2e::Inbound::EgressSocket;
use hookway_e2e::{Hookway, Lab, eventually, holds, objects, test, under_load};
use socket2::{SockRef, Socket};

use crate::support::{SERVICE, Tunnel, assert_has, assert_reset, call, payload, serve};

/// How many single bytes the pod has written. Each test is a process of its own.
static TRICKLED: AtomicUsize = AtomicUsize::new(0);

/// Makes each function a test of each [`Carrier`].
macro_rules! on_both_carriers {
    ($($name:ident),* $(,)?) => {
        mod shared {
            $(#[test] fn $name() { hookway_e2e::test(|lab| super::$name(lab, super::Carrier::Shared)); })*
        }
        mod dedicated {
            $(#[test] fn $name() { hookway_e2e::test(|lab| super::$name(lab, super::Carrier::Dedicated)); })*
        }
    };
}

on_both_carriers!(
    sixty_four_stalled_readers_delay_no_call_and_hold_bounded_memory,
    past_the_budget_the_longest_stalled_stream_is_reset,
    the_last_free_stream_still_flows_and_resets_leak_no_credit,
    a_burst_past_the_stream_limit_is_served_or_refused_by_the_deadline,
    an_upload_on_a_link_too_slow_for_probes_to_pass_it_is_not_taken_for_silence,
);

#[derive(PartialEq)]
enum Carrier {
    Shared,
    Dedicated,
}

fn sixty_four_stalled_readers_delay_no_call_and_hold_bounded_memory(lab: &Lab, carrier: Carrier) {
    let Tunnel { gateway, agent, .. } = &start(lab, carrier, "", "");
    let before = [gateway, agent].map(|process| process.resident_mib());
    let since = gateway.status()["proxy"]["agents"][0]["since"].clone();
    let mut stalled: Vec<_> = (0..63).map(|_| request(gateway, b'f')).collect();
    let mut trickled = request(gateway, b't');
    wait_for_stalls(gateway, 63);
    eventually("the single bytes", || holds(TRICKLED.load(Ordering::Relaxed), |count| *count > 50_000));

    // On a busy machine any one call can be late. Behind a stalled stream, all would be.
    let quick = (0..100).filter(|_| timed(|| call(gateway, SERVICE).unwrap()) < Duration::from_millis(200)).count();
    assert!(quick >= 90, "{quick} of 100 calls were quick");
    for (process, before) in [gateway, agent].into_iter().zip(before) {
        assert!(process.resident_mib() < before + 64, "from {before} MiB to {}", process.resident_mib());
    }
    assert_eq!(gateway.status()["proxy"]["agents"][0]["since"], since, "the tunnel is the same one");

    let mut resumed = vec![0; 2 << 20];
    stalled[0].read_exact(&mut resumed).unwrap();
    assert!(resumed == payload(2 << 20));
    trickled.read_exact(&mut resumed[..50_000]).unwrap();
    assert!(resumed[..50_000] == payload(50_000));
}

fn past_the_budget_the_longest_stalled_stream_is_reset(lab: &Lab, carrier: Carrier) {
    let Tunnel { gateway, .. } = &start(lab, carrier, "--tunnel-buffer 1", "");
    let oldest = request(gateway, b'f');
    wait_for_stalls(gateway, 1);
    let _others: Vec<_> = (0..8).map(|_| request(gateway, b'f')).collect();
    eventually("a reset", || holds(gateway.metric("hookway_tunnel_stalled_resets_total", &[]), |count| *count > 0.0));
    assert_reset(&oldest);
    assert!(gateway.metric("hookway_tunnel_stalled_bytes", &[]) <= f64::from(1 << 20));
    call(gateway, SERVICE).unwrap();
}

fn the_last_free_stream_still_flows_and_resets_leak_no_credit(lab: &Lab, carrier: Carrier) {
    // One endpoint gets three quarters of these, which is 100.
    let Tunnel { gateway, .. } = &start(lab, carrier, "", "--tunnel-streams 133");
    let stalled: Vec<_> = (0..99).map(|_| request(gateway, b'f')).collect();
    wait_for_stalls(gateway, 99);
    download(gateway);
    drop(stalled);

    // Each is reset with most of its reply unread.
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..2500).for_each(|_| request(gateway, b'c').read_exact(&mut [0]).unwrap()));
        }
    });
    download(gateway);
    assert!(!gateway.log().contains("a tunnel ended"));
}

fn a_burst_past_the_stream_limit_is_served_or_refused_by_the_deadline(lab: &Lab, carrier: Carrier) {
    let Tunnel { gateway, .. } = &start(lab, carrier, "", "--tunnel-streams 100");
    let (held, refused): (Vec<_>, Vec<_>) = burst(gateway, SERVICE).into_iter().map(verdict).partition(Result::is_ok);
    assert_eq!((held.len(), gateway.agents().len()), (75, 1));
    for refusal in refused {
        assert_has(&refusal.unwrap_err(), "it holds 75 of the 100 streams");
    }
    drop(held);
    eventually("a free stream", || call(gateway, SERVICE));
}

#[test]
fn dials_that_hang_delay_no_call_and_leak_nothing_when_the_agent_dies() {
    test(|lab| {
        let Tunnel { gateway, mut agent, worker } = start(lab, Carrier::Dedicated, "", "--tunnel-streams 100");
        worker.drop_incoming("ip daddr 10.244.1.8");
        let silent = objects::service_with_pod("silent", "10.96.0.51", "10.244.1.8");
        lab.write("world.yaml", objects::service_with_pod("hook", "10.96.0.50", "10.244.1.7") + &silent);
        eventually("the change", || holds(gateway.status(), |status| status["cluster"]["services"] == 2));
        let baselines = [gateway.open_descriptors(), agent.open_descriptors()];

        let hang = || burst(&gateway, "10.96.0.51:443");
        let is_quick = || holds(timed(|| call(&gateway, SERVICE).unwrap()), |took| took.as_secs() < 2);
        under_load(
            || is_quick().map(drop).map_err(|took| format!("a call took {took:?}")),
            || assert!(hang().into_iter().map(verdict).all(|outcome| outcome.is_err())),
        );
        eventually("the agent's descriptors", || holds(agent.open_descriptors(), |count| *count <= baselines[1]));

        let pending = hang();
        agent.kill();
        assert!(pending.into_iter().map(verdict).all(|outcome| outcome.is_err()));
        eventually("the gateway's descriptors", || holds(gateway.open_descriptors(), |count| *count <= baselines[0]));
    });
}

fn an_upload_on_a_link_too_slow_for_probes_to_pass_it_is_not_taken_for_silence(lab: &Lab, carrier: Carrier) {
    let Tunnel { gateway, .. } = &start(lab, carrier, "", "");
    let mut upload = request(gateway, b'u');
    // A whole frame then takes ten seconds.
    gateway.host.sh("tc qdisc add dev eth0 root tbf rate 200kbit burst 16kb limit 4mb");
    upload.set_read_timeout(Some(Duration::from_secs(90))).unwrap();
    SockRef::from(&upload).set_send_buffer_size(1 << 20).unwrap();
    upload.write_all(&payload(UPLOAD)).unwrap();
    upload.read_exact(&mut [0]).unwrap();
}

const UPLOAD: usize = 600 << 10;

/// Starts a tunnel and a pod. The first byte that a client sends tells the pod what to send back.
fn start(lab: &Lab, carrier: Carrier, gateway_flags: &str, agent_flags: &str) -> Tunnel {
    let tunnel = Tunnel::start(lab, &format!("--webhook-check-interval off {gateway_flags}"), agent_flags);
    let tunnel = if carrier == Carrier::Shared { tunnel.share(lab) } else { tunnel };
    // Small kernel buffers, so that a stall reaches Hookway soon and costs the machine little.
    tunnel.worker.sh("echo 4096 65536 262144 | tee /proc/sys/net/ipv4/tcp_rmem /proc/sys/net/ipv4/tcp_wmem");
    let content: &[u8] = payload(10 << 20).leak();
    serve(&tunnel.worker, "10.244.1.7:9443", move |mut stream| {
        let mut wanted = [0];
        stream.read_exact(&mut wanted)?;
        match wanted[0] {
            b'f' => (0..100).try_for_each(|_| stream.write_all(content)),
            b'd' => stream.write_all(content),
            b'u' => stream.read_exact(&mut vec![0; UPLOAD]).and_then(|()| stream.write_all(b"!")),
            b'c' => stream.write_all(&content[..256 << 10]),
            b't' => content[..1 << 20].chunks(1).try_for_each(|byte| {
                SockRef::from(&stream).set_tcp_nodelay(true)?;
                TRICKLED.fetch_add(1, Ordering::Relaxed);
                thread::sleep(Duration::from_micros(20));
                stream.write_all(byte)
            }),
            _ => stream.write_all(b"pod\n"),
        }
    });
    tunnel
}

fn request(gateway: &Hookway, wanted: u8) -> Socket {
    let mut stream = gateway.dial(EgressSocket, SERVICE).unwrap();
    stream.write_all(&[wanted]).unwrap();
    stream
}

fn download(gateway: &Hookway) {
    let mut stream = request(gateway, b'd');
    let mut received = Vec::new();
    stream.shutdown(Shutdown::Write).and_then(|()| stream.read_to_end(&mut received)).unwrap();
    assert!(received == payload(10 << 20));
}

/// Waits until `streams` streams have stalled, which is when each has buffered at least half of its window of 512 KiB.
fn wait_for_stalls(gateway: &Hookway, streams: u32) {
    let least = f64::from(streams * (256 << 10));
    eventually("the streams to stall", || {
        holds(gateway.metric("hookway_tunnel_stalled_bytes", &[]), |held| *held >= least)
    });
}

/// Asks for a thousand connections at once.
fn burst(gateway: &Hookway, target: &str) -> Vec<Socket> {
    let ask = |_| {
        let mut stream = gateway.egress_socket()?;
        stream.set_read_timeout(Some(Duration::from_secs(10)))?;
        write!(stream, "CONNECT {target} HTTP/1.1\r\n\r\n").map(|()| stream.into())
    };
    (0..1000).map(ask).collect::<io::Result<_>>().unwrap()
}

fn verdict(mut stream: Socket) -> Result<Socket, String> {
    let mut reply = [0; 1024];
    let length = stream.read(&mut reply).unwrap();
    if reply.starts_with(b"HTTP/1.1 200") { Ok(stream) } else { Err(String::from_utf8_lossy(&reply[..length]).into()) }
}

fn timed(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

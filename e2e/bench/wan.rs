//! Measures the tunnel on a link with a round trip of 100 ms, under CUBIC, which most distributions use.

use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::Ordering::Relaxed;
use std::thread::sleep;
use std::time::{Duration, Instant};

use hookway_e2e::{Host, Lab, eventually, holds, output};

use crate::client::{Dialer, micros, round_trip};
use crate::row::Target::{self, AtLeast, AtMost};
use crate::row::{Row, median};
use crate::run::Run;
use crate::{pod, proxy};

pub(crate) fn measure(lab: &Lab, run: &Run) {
    let (host, worker) = proxy::hosts(lab);
    let _link = LongLink::insert(&host, &worker);
    let _pod = pod::start(&worker);
    let _tunnel = proxy::gateway_and_agent(lab, run, &host, &worker, &proxy::manifests(lab, &worker));
    let [calls, transfers, plain] = [proxy::WEBHOOK, proxy::SERVICE, pod::ADDRESS].map(|to| Dialer::Tcp(to.into()));
    host.on(|| {
        eventually("a connection to the pod", || calls.call());
        if run.wants("connect") {
            let times = run.rounds(&[&calls, &plain], |dialer| median(&dialer.new_calls()) / 1e3);
            let row = Row::new("At 100 ms, a call on a new connection", "ms", &times[0], Target::None);
            run.record(row.beside("plain TCP", &times[1]));
        }
        if run.wants("bulk") {
            let rates = run.rounds(&[&transfers, &plain], |dialer| steady_rate(dialer));
            run.record(
                Row::new("At 100 ms, one download", "MB/s", &rates[0], AtLeast(0.8)).beside("plain TCP", &rates[1]),
            );
        }
        if run.wants("beside-bulk") {
            host.drop_incoming("iifname eth0 numgen random mod 100 < 1");
            let times = run.rounds(&[2, 0], |count| transfers.beside_bulk(*count, |_| call_time(&calls)));
            let row = Row::new("At 100 ms and 1% loss, a call beside two downloads", "ms", &times[0], AtMost(1.5));
            run.record(row.beside("itself unloaded", &times[1]));
        }
    });
}

/// The download rate in megabytes a second, once slow start is over.
fn steady_rate(dialer: &Dialer) -> f64 {
    dialer.beside_bulk(1, |received| {
        sleep(Duration::from_secs(2));
        let (before, start) = (received.load(Relaxed), Instant::now());
        sleep(Duration::from_secs(2));
        (received.load(Relaxed) - before) as f64 / micros(start)
    })
}

/// The median time of calls on a pooled connection, in milliseconds. None may take as long as a webhook's usual timeout.
fn call_time(dialer: &Dialer) -> f64 {
    let stream = dialer.call().unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(5))).unwrap();
    let time = |_| {
        let start = Instant::now();
        round_trip(&stream).expect("a call failed");
        micros(start) / 1e3
    };
    median(&(0..21).map(time).collect::<Vec<_>>())
}

/// VDE's wirefilter, which delays each frame between a worker and the rest of the lab. Not every kernel has netem.
struct LongLink([Child; 2]);

impl LongLink {
    fn insert(host: &Host, worker: &Host) -> Self {
        let script = format!(
            "ip link add far up type bridge; ip link set {} master far
             ip tuntap add far-tap mode tap; ip link set far-tap master far up
             ip tuntap add near-tap mode tap; ip link set near-tap master lab up",
            worker.name
        );
        output(Command::new("sh").args(["-ec", &script])).unwrap();
        for (from, to) in [(host, worker), (worker, host)] {
            from.sh(&format!("ip route add {} dev eth0 congctl cubic", to.ip));
        }
        // Both programs exit when their standard input ends.
        let start = |program: &str, arguments: &str| {
            Command::new(program)
                .args(arguments.split(' '))
                .stdin(Stdio::piped())
                .stdout(Stdio::null())
                .spawn()
                .unwrap()
        };
        let hub = start("vde_switch", "--hub --tap far-tap --sock /run/vde");
        eventually("the hub", || holds(Path::new("/run/vde/ctl"), |socket| socket.exists()));
        Self([hub, start("wirefilter", "-v /run/vde:tap://near-tap -d 50")])
    }
}

impl Drop for LongLink {
    fn drop(&mut self) {
        for program in &mut self.0 {
            let _ = program.kill().and_then(|()| program.wait());
        }
    }
}

//! Measures what timing a webhook's calls adds to a round trip through the tunnel.

use std::io::{Read, Write};
use std::net::TcpStream;

use hookway_e2e::{Lab, Pki, eventually, holds, objects};
use rustls::ClientConnection;

use crate::affinity::pin_each_host;
use crate::client::times;
use crate::row::Target::AtMost;
use crate::row::{Row, median};
use crate::run::Run;
use crate::{pod, proxy};

pub(crate) fn measure(lab: &Lab, run: &Run) {
    let (host, worker) = proxy::hosts(lab);
    let _pod = pod::start(&worker);
    // Both Services lead to the same server, and only the first is a webhook.
    let manifests = objects::service_with_pod("hook", "10.96.0.50", "10.244.1.8")
        + &objects::admission_webhook("Validating", "configmaps", &objects::by_service(&lab.pki, "hook", "/"))
        + &objects::service_with_pod("other", "10.96.0.51", "10.244.1.9")
        + &objects::node(&worker);
    let [gateway, _agent] = proxy::gateway_and_agent(lab, run, &host, &worker, &manifests);
    let rounds = host.on(|| {
        let streams = [proxy::SERVICE, "10.96.0.51:443"].map(|address| eventually("the pod", || open(lab, address)));
        let mut request = [0; 1024];
        request[..RECORD_HEADER.len()].copy_from_slice(&RECORD_HEADER);
        // The cost is far less than the machine's drift, so the two take turns at every round trip.
        let time = |stream: &TcpStream| times(1, || echo(stream, &request).unwrap())[0];
        let round = |(): &()| (0..ROUND_TRIPS).map(|_| streams.each_ref().map(time)).collect::<Vec<_>>();
        pin_each_host([&host, &worker], || run.rounds(&[()], round).concat())
    });
    let timed = || gateway.metric("hookway_webhook_calls_total", &["answered"]) as usize;
    eventually("every call to be timed", || holds(timed(), |timed| *timed == (rounds.len() + 1) * ROUND_TRIPS));
    let [with, without] = [0, 1].map(|side| {
        rounds.iter().map(|pairs| median(&pairs.iter().map(|pair| pair[side]).collect::<Vec<_>>())).collect::<Vec<_>>()
    });
    let row = Row::new("Tunnel, 1 KiB round trip of a timed call", "µs", &with, AtMost(1.03));
    run.record(row.beside("not timed", &without));
}

/// Opens a connection that looks to the gateway like one to a webhook, although the pod only echoes.
fn open(lab: &Lab, address: &str) -> std::io::Result<TcpStream> {
    let mut config = (*Pki::client_trusting(&lab.pki.ca_file)).clone();
    config.alpn_protocols = vec![b"http/1.1".into()];
    let mut hello = Vec::new();
    ClientConnection::new(config.into(), "hook.demo.svc".try_into().unwrap()).unwrap().write_tls(&mut hello)?;
    let stream = TcpStream::connect(address)?;
    stream.set_nodelay(true)?;
    echo(&stream, &hello).map(|()| stream)
}

fn echo(mut stream: &TcpStream, message: &[u8]) -> std::io::Result<()> {
    stream.write_all(message)?;
    stream.read_exact(&mut vec![0; message.len()])
}

/// The header of a TLS record of application data that takes 1 KiB in all.
const RECORD_HEADER: [u8; 5] = [23, 3, 3, 3, 251];
const ROUND_TRIPS: usize = 1000;

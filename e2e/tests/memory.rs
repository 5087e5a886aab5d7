//! Each memory bound of docs/reference/limits.md, under a cgroup limit that is worked out from that page.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use hookway_e2e::Inbound::{Capture, EgressSocket};
use hookway_e2e::{Hookway, Host, Lab, MemoryLimit, Pki, Reply, dns, eventually, exchange, holds, objects, test};
use rustls::{ClientConnection, StreamOwned};
use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};

use crate::support::{SERVICE, Tunnel, assert_has, call, hosts, proxy, reach, serve};

/// The idle memory in MiB. This and the following bounds are those that the page states.
const IDLE: usize = 32;
const REVIEWS: usize = 128;
const DENSEST_REVIEW: usize = 192;
const DNS_CACHE: usize = 8;
const DNS_ZONE: usize = 16;
/// The MiB allowed for threads, the allocator, and the kernel's own records of the process.
const SPARE: usize = 8;
/// What the kernel holds for a client of the egress socket that has stalled.
const UNIX_SOCKET_KIB: usize = 256;

#[test]
#[ignore = "a cgroup needs root"]
fn a_burst_of_large_reviews_waits_for_room_and_gives_it_back() {
    test(|lab| {
        let injector = Injector::start(lab);
        let idle = injector.process.resident_mib();
        let limit = MemoryLimit::on(&injector.process, REVIEWS + connections(64, 256) + SPARE);
        let variables = vec![json!({"name": "E", "value": "v".repeat(100_000)}); 28];
        let body = review("demo", "plain", &json!({"env": variables}));
        let statuses = at_once(64, |_| injector.post(&body).map(|reply| reply.status).ok());
        limit.assert_kept();
        // A slow machine can run out of time, but there is never a lack of room.
        assert!(statuses.contains(&Some(200)) && !statuses.contains(&Some(503)), "{statuses:?}");
        injector.assert_serving();
        eventually("the memory", || holds(injector.process.resident_mib(), |now| *now < idle + 32));
    });
}

#[test]
#[ignore = "a cgroup needs root"]
fn dense_reviews_take_turns_at_the_templates() {
    test(|lab| {
        let injector = Injector::start(lab);
        let limit = MemoryLimit::on(&injector.process, REVIEWS + connections(12, 256) + SPARE);
        let variables = json!({"env": vec![json!({"name": "E", "value": "v"}); 25_000]});
        let replies = at_once(12, |team| injector.post(&review(&format!("team-{team}"), "template", &variables)));
        limit.assert_kept();
        assert!(replies.iter().flatten().any(|reply| reply.body.contains("JSONPatch")), "{replies:?}");
        injector.assert_serving();
    });
}

#[test]
#[ignore = "a cgroup needs root"]
fn the_densest_reviews_are_parsed_one_at_a_time() {
    test(|lab| {
        let injector = Injector::start(lab);
        let limit = MemoryLimit::on(&injector.process, REVIEWS + DENSEST_REVIEW + SPARE);
        let nested = (0..99).fold(json!(0), |inner, _| json!({"a": inner}));
        let filler = json!({"filler": vec![nested; 2490]});
        let replies = at_once(4, |team| injector.post(&review(&format!("team-{team}"), "template", &filler)));
        limit.assert_kept();
        assert!(replies.iter().flatten().any(|reply| reply.body.contains("JSONPatch")), "{replies:?}");
        injector.assert_serving();
    });
}

#[test]
#[ignore = "a cgroup needs root"]
fn templates_that_would_fill_the_memory_are_denied() {
    test(|lab| {
        let injector = Injector::start(lab);
        let limit = MemoryLimit::on(&injector.process, REVIEWS + connections(64, 256) + SPARE);
        let replies = at_once(64, |team| injector.post(&review(&format!("team-{team}"), "greedy", &json!({}))));
        limit.assert_kept();
        for reply in replies {
            assert_has(&reply.unwrap().body, "the template needs over 1024 KiB");
        }
        injector.assert_serving();
    });
}

#[test]
#[ignore = "a cgroup needs root"]
fn the_injector_at_its_connection_limit_goes_on_serving() {
    test(|lab| {
        let injector = Injector::start(lab);
        let limit = MemoryLimit::on(&injector.process, REVIEWS + connections(1024, 256) + SPARE);
        let head = "POST /mutate HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: 8000000\r\n";
        let unfinished = format!("{head}Padding: {}\r\n\r\n{}", "p".repeat(60_000), " ".repeat(60_000));
        let send = |_| {
            let mut stream = injector.connect().unwrap();
            // One that has given way to newer ones is closed.
            let _ = stream.write_all(unfinished.as_bytes());
            stream
        };
        let _open: Vec<_> = (0..1100).map(send).collect();
        injector.assert_serving();
        limit.assert_kept();
    });
}

#[test]
#[ignore = "a cgroup needs root"]
fn a_gateway_holds_its_tunnel_buffer_for_stalled_clients() {
    test(|lab| {
        let Tunnel { gateway, worker, .. } = &Tunnel::start(lab, "--tunnel-buffer 32", "");
        start_pod(&gateway.host, worker);
        let limit = MemoryLimit::on(gateway, tunnel_buffer(32) + connections(300, 32 + UNIX_SOCKET_KIB) + SPARE);
        let _stalled: Vec<_> = (0..300).map(|_| request(gateway.dial(EgressSocket, SERVICE), FLOOD)).collect();
        wait_for_resets(gateway, 150.0);
        call(gateway, SERVICE).unwrap();
        limit.assert_kept();
    });
}

#[test]
#[ignore = "a cgroup needs root"]
fn an_agent_holds_its_tunnel_buffer_for_stalled_pods() {
    test(|lab| {
        let Tunnel { gateway, agent, worker } = &Tunnel::start(lab, "", "--tunnel-buffer 32");
        start_pod(&gateway.host, worker);
        let limit = MemoryLimit::on(agent, tunnel_buffer(32) + connections(300, 32) + SPARE);
        for _ in 0..300 {
            let stream = request(gateway.dial(EgressSocket, SERVICE), STALL);
            thread::spawn(move || flood(stream));
        }
        wait_for_resets(agent, 150.0);
        call(gateway, SERVICE).unwrap();
        limit.assert_kept();
    });
}

#[test]
#[ignore = "a cgroup needs root"]
fn a_direct_connection_that_stalls_both_ways_holds_two_buffers_or_pipes() {
    test(|lab| {
        let (host, worker) = hosts(lab);
        start_pod(&host, &worker);
        // Enough for a read to fill the largest buffer.
        host.sh("echo 4096 524288 524288 > /proc/sys/net/ipv4/tcp_rmem");
        let gateway = proxy(lab, &host, &objects::service_with_pod("hook", "10.96.0.50", "10.244.1.7"), "");
        let sockets = if MemoryLimit::counts_tcp_buffers() { 2 * (512 + 64) } else { 0 };
        let limit = MemoryLimit::on(&gateway, connections(200, 2 * 256 + 32 + sockets) + 16 + SPARE);
        let streams: Vec<_> = (0..200).map(|_| request(gateway.dial(Capture, SERVICE), FLOOD)).collect();
        // First in bulk, since a buffer grows with its connection's rate.
        for mut stream in &streams {
            stream.read_exact(&mut vec![0; 2 << 20]).unwrap();
            stream.set_write_timeout(Some(Duration::from_secs(1))).unwrap();
        }
        let endings = at_once(streams.len(), |index| flood(&streams[index]).unwrap_err().kind());
        limit.assert_kept();
        assert!(endings.iter().all(|kind| *kind == io::ErrorKind::WouldBlock), "{endings:?}");
        assert_eq!(reach(&gateway, Capture, SERVICE).unwrap(), "pod");
    });
}

#[test]
#[ignore = "a cgroup needs root"]
fn idle_connections_take_little_each() {
    test(|lab| {
        let (host, worker) = hosts(lab);
        let listener = worker.listen("10.244.1.7:9443");
        let gateway = proxy(lab, &host, &objects::service_with_pod("hook", "10.96.0.50", "10.244.1.7"), "");
        let limit = MemoryLimit::on(&gateway, connections(4000, 32) + SPARE);
        let connect = |_| (gateway.dial(EgressSocket, SERVICE).unwrap(), listener.accept().unwrap().0);
        let mut open: Vec<_> = (0..4000).map(connect).collect();
        limit.assert_kept();
        let (client, pod) = &mut open[0];
        client.write_all(b"?").unwrap();
        pod.read_exact(&mut [0]).unwrap();
    });
}

#[test]
#[ignore = "a cgroup needs root"]
fn the_dns_cache_stays_within_its_size() {
    test(|lab| {
        let (hookway, _) = forwarder(lab);
        let limit = MemoryLimit::on(&hookway, DNS_CACHE + SPARE);
        let mut stream = hookway.host.connect(dns::SERVER).unwrap();
        // 32 MiB of answers.
        for number in 0..8192 {
            assert!(ask_over_tcp(&mut stream, &format!("n{number}.test.")).unwrap() > 3900);
        }
        limit.assert_kept();
    });
}

#[test]
#[ignore = "a cgroup needs root"]
fn clients_that_wait_for_a_silent_upstream_are_bounded() {
    test(|lab| {
        let (hookway, is_silent) = forwarder(lab);
        let mut stream = hookway.host.connect(dns::SERVER).unwrap();
        ask_over_tcp(&mut stream, "stale.test.").unwrap();
        is_silent.store(true, Ordering::Relaxed);
        let forwards = |result| hookway.metric("hookway_dns_forwards_total", &[result]);
        eventually("the answer to go stale", || {
            ask_over_tcp(&mut stream, "stale.test.").unwrap();
            holds(forwards("stale"), |count| *count > 0.0)
        });

        let limit = MemoryLimit::on(&hookway, DNS_ZONE + SPARE);
        let socket = hookway.host.on(|| UdpSocket::bind("127.0.0.1:0")).unwrap();
        // Each batch ends with a name of the cluster's, whose answer shows that the batch has been taken.
        for batch in 0..100 {
            for number in 0..60 {
                let name = if number % 4 == 0 { format!("n{batch}-{number}.test.") } else { "stale.test.".into() };
                socket.send_to(&dns::query(&name, "A"), dns::SERVER).unwrap();
            }
            assert_eq!(dns::over_udp(&hookway.host, "hook.demo.svc.", "A"), "NoError 10.96.0.50");
        }
        limit.assert_kept();
        assert!(forwards("overloaded") + forwards("failed") > 0.0);
    });
}

#[test]
#[ignore = "a cgroup needs root"]
fn dns_over_tcp_at_its_connection_limit_goes_on_serving() {
    test(|lab| {
        let (hookway, _) = forwarder(lab);
        let limit = MemoryLimit::on(&hookway, connections(4096, 128) + SPARE);
        let server: SocketAddr = dns::SERVER.parse().unwrap();
        let unfinished = [0xff; 65_000];
        let send = |number: u16| {
            let mut socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
            socket.bind(&SocketAddr::from((Ipv4Addr::new(127, 1, 0, (number / 250) as u8 + 1), 0)).into()).unwrap();
            socket.connect(&server.into()).unwrap();
            socket.write_all(&unfinished).unwrap();
            socket
        };
        let _open: Vec<_> = hookway.host.on(|| (0..4200).map(send).collect());
        assert_eq!(dns::over_tcp(&hookway.host, &[("hook.demo.svc.", "A")]), ["NoError 10.96.0.50"]);
        limit.assert_kept();
    });
}

#[test]
#[ignore = "a cgroup needs root"]
fn the_admin_server_at_its_connection_limit_goes_on_serving() {
    test(|lab| {
        let (hookway, _) = forwarder(lab);
        let limit = MemoryLimit::on(&hookway, connections(256, 128) + SPARE);
        let unfinished = format!("GET /status HTTP/1.1\r\nPadding: {}", "p".repeat(63_000));
        let send = |_| {
            let mut stream = hookway.host.connect("127.0.0.1:15020").unwrap();
            stream.write_all(unfinished.as_bytes()).unwrap();
            stream
        };
        let _open: Vec<_> = (0..1000).map(send).collect();
        assert_eq!(hookway.get("/healthz").unwrap().status, 200);
        limit.assert_kept();
    });
}

#[test]
fn the_charts_requests_cover_every_shared_bound() {
    let values = std::fs::read_to_string(hookway_e2e::repository_file("deploy/helm/hookway/values.yaml")).unwrap();
    let request = |workload: &str| {
        let (_, section) = values.split_once(&format!("\n{workload}:\n")).unwrap();
        let (_, rest) = section.split_once("memory: ").unwrap();
        rest.split_once("Mi").unwrap().0.parse::<usize>().unwrap()
    };
    assert!(request("server") >= IDLE + REVIEWS + DNS_CACHE + DNS_ZONE + tunnel_buffer(64));
    assert!(request("agent") >= IDLE + tunnel_buffer(64));
}

/// The MiB that a `--tunnel-buffer` of `mib` may take.
fn tunnel_buffer(mib: usize) -> usize {
    mib * 3 / 2
}

/// The MiB that `count` connections may take, at `kib` each.
fn connections(count: usize, kib: usize) -> usize {
    (count * kib).div_ceil(1024)
}

fn at_once<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let work = &work;
    thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || work(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Makes the host's TCP buffers small. cgroup v2 counts them too, and they are not Hookway's to bound.
fn shrink_socket_buffers(host: &Host) {
    host.sh("echo 4096 65536 65536 | tee /proc/sys/net/ipv4/tcp_rmem /proc/sys/net/ipv4/tcp_wmem");
}

/// An injector with the definitions `plain`, `template` and `greedy`.
struct Injector {
    process: Hookway,
    tls: Arc<rustls::ClientConfig>,
}

impl Injector {
    fn start(lab: &Lab) -> Self {
        let endless = json!([{"$for": "n in range(1000)", "$value": "{{ 'x' * 1000000 }}"}]);
        for (name, arguments) in [("plain", json!([])), ("template", json!(["{{ namespace }}"])), ("greedy", endless)] {
            let container = json!({"name": name, "image": name, "args": arguments});
            let definition = json!({"name": name, "template": name != "plain", "containers": [container]});
            lab.write(&format!("sidecars/{name}.json"), definition.to_string());
        }
        let flags = format!(
            "--role injector --manifests {} --sidecar-dir {} --ca-dir {}",
            lab.write("world.yaml", ""),
            lab.path("sidecars"),
            lab.path("ca")
        );
        let process = Hookway::start(&lab.control_plane_host(0), &flags).ready();
        Self { process, tls: Pki::client_trusting(&lab.path("ca/ca.crt")) }
    }

    fn connect(&self) -> io::Result<StreamOwned<ClientConnection, TcpStream>> {
        let tls = ClientConnection::new(self.tls.clone(), "localhost".try_into().unwrap()).unwrap();
        let stream = self.process.host.connect("127.0.0.1:9443")?;
        stream.set_nodelay(true)?;
        Ok(StreamOwned::new(tls, stream))
    }

    fn post(&self, review: &str) -> io::Result<Reply> {
        exchange(self.connect()?, "POST /mutate", review)
    }

    #[track_caller]
    fn assert_serving(&self) {
        assert_has(&self.post(&review("demo", "plain", &json!({}))).unwrap().body, "JSONPatch");
    }
}

/// A review of a pod that asks for `sidecar`, and whose container also has `fields`.
fn review(namespace: &str, sidecar: &str, fields: &Value) -> String {
    let mut container = fields.clone();
    container["name"] = json!("app");
    let metadata = json!({"annotations": {"hookway.dev/inject": sidecar}});
    let mut review = json!({"request": {"uid": "u", "namespace": namespace, "object": {"metadata": metadata}}});
    review["request"]["object"]["spec"]["containers"] = Value::Array(vec![container]);
    review.to_string()
}

/// The first byte that asks the pod to send without end, and to read nothing.
const FLOOD: u8 = b'f';
/// The first byte that asks the pod to do nothing at all.
const STALL: u8 = b's';

fn start_pod(host: &Host, worker: &Host) {
    shrink_socket_buffers(host);
    shrink_socket_buffers(worker);
    serve(worker, "10.244.1.7:9443", |mut stream| {
        let mut wanted = [0];
        stream.read_exact(&mut wanted)?;
        match wanted[0] {
            FLOOD => flood(stream),
            STALL => loop {
                thread::park();
            },
            _ => stream.write_all(b"pod\n"),
        }
    });
}

fn request(dialled: Result<Socket, String>, wanted: u8) -> Socket {
    let mut stream = dialled.unwrap();
    stream.write_all(&[wanted]).unwrap();
    stream
}

/// Writes until that fails.
fn flood(mut stream: impl Write) -> io::Result<()> {
    static ZEROS: [u8; 1 << 20] = [0; 1 << 20];
    loop {
        stream.write_all(&ZEROS)?;
    }
}

fn wait_for_resets(hookway: &Hookway, least: f64) {
    let resets = || hookway.metric("hookway_tunnel_stalled_resets_total", &[]);
    eventually("stalled streams to be reset", || holds(resets(), |count| *count >= least));
}

/// A DNS server whose upstream gives answers of 4 KB, until the flag is set. Only `stale.test` expires soon.
fn forwarder(lab: &Lab) -> (Hookway, Arc<AtomicBool>) {
    let host = lab.control_plane_host(0);
    let is_silent = Arc::new(AtomicBool::new(false));
    let socket = host.on(|| UdpSocket::bind("127.0.0.1:53")).unwrap();
    let silence = is_silent.clone();
    thread::spawn(move || {
        let mut query = [0; 512];
        while let Ok((length, client)) = socket.recv_from(&mut query) {
            if !silence.load(Ordering::Relaxed) {
                let mut truncated = answer(&query[..length], 0, &[]);
                truncated[2] |= 0x02;
                let _ = socket.send_to(&truncated, client);
            }
        }
    });
    let silence = is_silent.clone();
    serve(&host, "127.0.0.1:53", move |mut stream| {
        let query = read_framed(&mut stream)?;
        if silence.load(Ordering::Relaxed) {
            return read_framed(&mut stream).map(drop);
        }
        // Many small records are the dearest when parsed, and a few large ones are the quickest.
        let reply = if query[12..].starts_with(b"\x05stale") {
            answer(&query, 1, &(0..250).map(|last| (A, vec![192, 0, 2, last])).collect::<Vec<_>>())
        } else {
            answer(&query, 3600, &[(A, vec![192, 0, 2, 1]), (NULL, vec![0; 4000])])
        };
        write_framed(&mut stream, &reply)
    });
    let world = lab.write("world.yaml", objects::service("hook", &["10.96.0.50"]));
    (Hookway::start(&host, &format!("--role dns --dns-upstream 127.0.0.1 --manifests {world}")).ready(), is_silent)
}

const A: u16 = 1;
const NULL: u16 = 10;

/// The reply to `query` that has `records`, each a type and its data.
fn answer(query: &[u8], ttl: u32, records: &[(u16, Vec<u8>)]) -> Vec<u8> {
    let name_end = 12 + query[12..].iter().position(|byte| *byte == 0).unwrap();
    let mut reply = query[..name_end + 5].to_vec();
    reply[2..12].copy_from_slice(&[0x81, 0x80, 0, 1, 0, records.len().try_into().unwrap(), 0, 0, 0, 0]);
    for (record_type, data) in records {
        // The question's name, and the class IN.
        reply.extend([0xc00c, *record_type, 1].into_iter().flat_map(u16::to_be_bytes));
        reply.extend(ttl.to_be_bytes());
        reply.extend(u16::try_from(data.len()).unwrap().to_be_bytes());
        reply.extend(data);
    }
    reply
}

/// Sends one query over TCP, and returns the length of the reply.
fn ask_over_tcp(stream: &mut TcpStream, name: &str) -> io::Result<usize> {
    write_framed(stream, &dns::query(name, "A"))?;
    Ok(read_framed(stream)?.len())
}

fn write_framed(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    stream.write_all(&[&u16::try_from(message.len()).unwrap().to_be_bytes(), message].concat())
}

fn read_framed(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut length = [0; 2];
    stream.read_exact(&mut length)?;
    let mut message = vec![0; u16::from_be_bytes(length).into()];
    stream.read_exact(&mut message).map(|()| message)
}

//! A replica of a validating webhook, whose behaviour a test can change while it runs.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Stdio;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread;
use std::time::{Duration, Instant};

use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};

use crate::host::Host;
use crate::http::{message, read_message};
use crate::objects;
use crate::pki::{Identity, Pki};
use crate::wait::eventually;

/// A pod that allows every review. It serves port 9443 on background threads until the lab ends.
#[derive(Clone)]
pub struct Replica {
    pub ip: String,
    shared: Arc<Shared>,
}

/// How a [`Replica`] treats its clients.
#[derive(Clone, Copy, Debug, Default)]
pub struct Behaviour {
    /// How long each reply takes.
    pub delay: Duration,
    /// Whether a connection is kept after its reply. If not, each call is a new connection.
    pub keeps_alive: bool,
    pub fault: Option<ReplicaFault>,
}

/// A way in which a [`Replica`] fails its calls although it accepts connections.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReplicaFault {
    /// It completes the TLS handshake and reads the request, but never replies.
    Hangs,
    /// It does not answer the TLS handshake, like a process that has been stopped.
    Freezes,
    /// Its certificate is from a CA that nobody trusts.
    WrongCertificate,
}

impl Replica {
    /// Starts a replica at `ip` on `worker`, with a certificate from `pki` for the name `host`.
    pub fn start(worker: &Host, ip: &str, pki: &Pki, host: &str, behaviour: Behaviour) -> Self {
        let replica = Self::new(ip, behaviour);
        let listener = worker.listen(&format!("{ip}:9443"));
        replica.shared.listener.set(listener.try_clone().unwrap()).unwrap();
        let configs = [pki, &Pki::new("untrusted")].map(|pki| pki.issue(host, None, &[host]).server_config());
        let shared = replica.shared.clone();
        thread::spawn(move || {
            for stream in listener.incoming().map_while(Result::ok).map(Arc::new) {
                let mut connections = shared.connections.lock().unwrap();
                connections.retain(|connection| connection.strong_count() > 0);
                connections.push(Arc::downgrade(&stream));
                let (shared, configs) = (shared.clone(), configs.clone());
                thread::spawn(move || shared.serve(&stream, configs));
            }
        });
        replica
    }

    /// Starts a replica whose TLS is OpenSSL's, which sends so many session `tickets` after each handshake.
    ///
    /// It serves one connection at a time, and its only fault is [`ReplicaFault::Hangs`].
    pub fn start_with_openssl(worker: &Host, ip: &str, identity: &Identity, tickets: u8, behaviour: Behaviour) -> Self {
        let replica = Self::new(ip, behaviour);
        let address = format!("{ip}:9443");
        let mut command = worker.command("openssl");
        command.args(["s_server", "-quiet", "-accept", &address, "-num_tickets", &tickets.to_string()]);
        command.args(["-cert", &identity.certificate_file, "-key", &identity.key_file]);
        let mut server = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let shared = replica.shared.clone();
        thread::spawn(move || {
            let (mut requests, mut replies) = (server.stdout.take().unwrap(), server.stdin.take().unwrap());
            while shared.reply_to(&mut requests).and_then(|reply| replies.write_all(reply.as_bytes())).is_ok() {}
            server.wait()
        });
        eventually("openssl to listen", || worker.connect(&address));
        replica
    }

    /// Changes the behaviour, for the next handshakes and requests.
    pub fn set(&self, behaviour: Behaviour) {
        *self.shared.behaviour.lock().unwrap() = behaviour;
    }

    /// Closes its listener and its connections at once, as the exit of its process would.
    pub fn exit(&self) {
        self.close(Shutdown::Both);
    }

    /// Stops gracefully, as Go's server does. It closes its idle connections, and each other one after its reply.
    pub fn shut_down(&self) {
        self.shared.behaviour.lock().unwrap().keeps_alive = false;
        self.close(Shutdown::Read);
    }

    /// How long ago it read its last request, or else was started.
    pub fn idle_time(&self) -> Duration {
        self.shared.last_call_at.lock().unwrap().elapsed()
    }

    /// How many requests it has read.
    pub fn calls(&self) -> usize {
        self.shared.calls.load(Ordering::Relaxed)
    }

    /// The name of its pod.
    pub fn name(&self) -> String {
        format!("hook-{}", self.ip.replace('.', "-"))
    }

    /// Its entry in an EndpointSlice, as a ready endpoint.
    pub fn endpoint(&self) -> Value {
        let mut endpoint = objects::endpoint(&self.ip);
        endpoint["targetRef"]["name"] = json!(self.name());
        endpoint
    }

    /// Its entry in an EndpointSlice once its pod has been deleted, while it still serves.
    pub fn terminating(&self) -> Value {
        let mut endpoint = self.endpoint();
        endpoint["conditions"] = json!({"ready": false, "serving": true, "terminating": true});
        endpoint
    }

    fn new(ip: &str, behaviour: Behaviour) -> Self {
        let shared = Shared {
            behaviour: Mutex::new(behaviour),
            calls: AtomicUsize::new(0),
            last_call_at: Mutex::new(Instant::now()),
            listener: OnceLock::new(),
            connections: Mutex::default(),
        };
        Self { ip: ip.into(), shared: Arc::new(shared) }
    }

    fn close(&self, how: Shutdown) {
        let listener = self.shared.listener.get().expect("a replica with OpenSSL cannot be stopped");
        socket2::SockRef::from(listener).shutdown(Shutdown::Both).unwrap();
        for connection in self.shared.connections.lock().unwrap().iter().filter_map(Weak::upgrade) {
            // This fails only if the client has already reset the connection.
            let _ = connection.shutdown(how);
        }
    }
}

struct Shared {
    behaviour: Mutex<Behaviour>,
    calls: AtomicUsize,
    last_call_at: Mutex<Instant>,
    listener: OnceLock<TcpListener>,
    connections: Mutex<Vec<Weak<TcpStream>>>,
}

impl Shared {
    fn behaviour(&self) -> Behaviour {
        *self.behaviour.lock().unwrap()
    }

    fn serve(&self, mut stream: &TcpStream, [trusted, untrusted]: [Arc<ServerConfig>; 2]) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let config = match self.behaviour().fault {
            Some(ReplicaFault::Freezes) => return io::copy(&mut stream, &mut io::sink()).map(drop),
            Some(ReplicaFault::WrongCertificate) => untrusted,
            Some(ReplicaFault::Hangs) | None => trusted,
        };
        let mut stream = StreamOwned::new(ServerConnection::new(config).map_err(io::Error::other)?, stream);
        loop {
            let reply = self.reply_to(&mut stream)?;
            stream.write_all(reply.as_bytes())?;
        }
    }

    /// Reads a request, and returns the reply once it is due. That is empty if the replica hangs.
    fn reply_to(&self, requests: &mut impl Read) -> io::Result<String> {
        let (_, body) = read_message(requests)?;
        self.calls.fetch_add(1, Ordering::Relaxed);
        *self.last_call_at.lock().unwrap() = Instant::now();
        let Behaviour { delay, fault, .. } = self.behaviour();
        if matches!(fault, Some(ReplicaFault::Hangs | ReplicaFault::Freezes)) {
            return Ok(String::new());
        }
        thread::sleep(delay);
        let review: Value = serde_json::from_str(&body).unwrap_or_default();
        let response = json!({"uid": review["request"]["uid"], "allowed": true});
        let answer = json!({"apiVersion": review["apiVersion"], "kind": review["kind"], "response": response});
        let keeps_alive = self.behaviour().keeps_alive;
        let status = if keeps_alive { "HTTP/1.1 200 OK" } else { "HTTP/1.1 200 OK\r\nConnection: close" };
        Ok(message(status, &answer.to_string()))
    }
}

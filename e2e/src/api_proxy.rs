//! A proxy in front of the API server that injects the faults of an overloaded one.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use rustls::{ClientConfig, ClientConnection, StreamOwned};
use serde_json::{Value, json};

use crate::host::Host;
use crate::http::message;
use crate::lab::Lab;

/// A plain HTTP/1.1 server on a host's loopback that passes every request to that host's API server, as one user.
///
/// It adds no fault until it is told to. It outlives a restart of the API server, and runs until the lab ends.
#[derive(Clone)]
pub struct ApiProxy {
    /// The path of a kubeconfig that leads here.
    pub kubeconfig: String,
    api_server: SocketAddr,
    tls: Arc<ClientConfig>,
    state: Arc<Mutex<State>>,
}

/// What an [`ApiProxy`] has done with the requests for one resource.
#[derive(Clone, Copy, Debug, Default)]
pub struct Requests {
    /// Pages of lists that it let through, counted before their delay.
    pub pages: usize,
    /// How many of those pages were the first of a list.
    pub first_pages: usize,
    pub refused_pages: usize,
    pub watches: usize,
    pub refused_watches: usize,
}

#[derive(Default)]
struct State {
    refused_pages: Sampler,
    refused_watches: Sampler,
    page_delay: Duration,
    page_size: Option<u32>,
    requests: HashMap<String, Requests>,
    /// The clients' ends of the open watches, by their ports.
    watches: HashMap<u16, TcpStream>,
}

/// Picks a fraction of the requests for each resource. The picks are evenly spaced, so that a run can be repeated.
#[derive(Default)]
struct Sampler {
    fraction: f64,
    credit: HashMap<String, f64>,
}

impl Sampler {
    fn of(fraction: f64) -> Self {
        Self { fraction, ..Self::default() }
    }

    fn picks(&mut self, resource: &str) -> bool {
        let credit = self.credit.entry(resource.into()).or_default();
        *credit += self.fraction;
        let is_picked = *credit >= 1.0;
        *credit = credit.fract();
        is_picked
    }
}

impl ApiProxy {
    /// Starts a proxy for the API server on `host`. The user `hookway` has the permissions of `deploy/rbac.yaml`.
    pub fn start(lab: &Lab, host: &Host, user: &str, group: Option<&str>) -> Self {
        let listener = host.listen("127.0.0.1:0");
        let address = listener.local_addr().unwrap();
        let identity = lab.pki.issue(user, group, &[]);
        let direct = std::fs::read(lab.kubeconfig_of(host, &identity)).unwrap();
        let mut config: Value = serde_json::from_slice(&direct).unwrap();
        config["clusters"][0]["cluster"]["server"] = json!(format!("http://{address}"));
        let api_proxy = Self {
            kubeconfig: lab
                .write(&format!("api-proxy-{}-{}.kubeconfig", host.name, address.port()), config.to_string()),
            api_server: SocketAddr::new(host.ip.into(), 443),
            tls: identity.client_config(&lab.pki.ca_file),
            state: Arc::default(),
        };
        let serving = api_proxy.clone();
        // A thread that starts on the host's network stays there, and so do those that it starts.
        host.on(|| {
            thread::spawn(move || {
                for client in listener.incoming().flatten() {
                    let api_proxy = serving.clone();
                    thread::spawn(move || api_proxy.serve(&client));
                }
            })
        });
        api_proxy
    }

    /// Answers this fraction of list pages, from 0 to 1, with 429 and `Retry-After: 1`.
    pub fn refuse_pages(&self, fraction: f64) {
        self.state().refused_pages = Sampler::of(fraction);
    }

    /// Answers this fraction of the requests that open a watch with 429.
    pub fn refuse_watches(&self, fraction: f64) {
        self.state().refused_watches = Sampler::of(fraction);
    }

    /// Delays each page after the API server has answered, so that its data is stale by `delay` when it arrives.
    pub fn delay_pages(&self, delay: Duration) {
        self.state().page_delay = delay;
    }

    /// Asks for pages of `size` objects, so that a few objects make a long list. `None` keeps the client's size.
    pub fn shrink_pages(&self, size: Option<u32>) {
        self.state().page_size = size;
    }

    /// Closes every open watch in the middle of its response.
    pub fn cut_watches(&self) {
        for client in self.state().watches.values() {
            let _ = client.shutdown(Shutdown::Both);
        }
    }

    /// The counts so far for `resource`, such as `services`.
    pub fn requests(&self, resource: &str) -> Requests {
        self.state().requests.get(resource).copied().unwrap_or_default()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Serves one request, and then closes the connection.
    fn serve(&self, mut client: &TcpStream) -> io::Result<()> {
        let mut request = Request::read(client)?;
        let Some(delay) = self.admit(&mut request) else {
            let status = json!({"kind": "Status", "status": "Failure", "code": 429, "message": "Too many requests"});
            let start = "HTTP/1.1 429 Too Many Requests\r\nRetry-After: 1\r\nConnection: close";
            return client.write_all(message(start, &status.to_string()).as_bytes());
        };
        let port = client.peer_addr()?.port();
        if request.is_watch() {
            self.state().watches.insert(port, client.try_clone()?);
        }
        let result = self.forward(&request, delay, client);
        self.state().watches.remove(&port);
        result
    }

    /// Counts `request` and adjusts it. Returns how long to hold its response, or `None` to refuse it.
    fn admit(&self, request: &mut Request) -> Option<Duration> {
        let state = &mut *self.state();
        let resource = request.path.rsplit('/').next().unwrap_or_default().to_owned();
        let counts = state.requests.entry(resource.clone()).or_default();
        if request.is_watch() {
            if state.refused_watches.picks(&resource) {
                counts.refused_watches += 1;
                return None;
            }
            counts.watches += 1;
        } else if request.has("limit") {
            if state.refused_pages.picks(&resource) {
                counts.refused_pages += 1;
                return None;
            }
            counts.pages += 1;
            counts.first_pages += usize::from(!request.has("continue"));
            if let Some(size) = state.page_size {
                request.query.retain(|pair| !pair.starts_with("limit="));
                request.query.push(format!("limit={size}"));
            }
            return Some(state.page_delay);
        }
        Some(Duration::ZERO)
    }

    fn forward(&self, request: &Request, mut delay: Duration, mut client: &TcpStream) -> io::Result<()> {
        let tls = ClientConnection::new(self.tls.clone(), self.api_server.ip().into()).map_err(io::Error::other)?;
        let mut server = StreamOwned::new(tls, TcpStream::connect(self.api_server)?);
        server.sock.set_nodelay(true)?;
        client.set_nodelay(true)?;
        server.write_all(&request.to_bytes())?;
        server.sock.set_read_timeout(Some(Duration::from_secs(1)))?;
        client.set_read_timeout(Some(Duration::from_millis(1)))?;
        let mut buffer = [0; 16 << 10];
        loop {
            match server.read(&mut buffer) {
                Ok(0) => return Ok(()),
                Ok(length) => {
                    thread::sleep(std::mem::take(&mut delay));
                    client.write_all(&buffer[..length])?;
                }
                // A quiet watch must end when its client leaves.
                Err(error) if error.kind() == ErrorKind::WouldBlock => match client.peek(&mut [0]) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                    ended => return ended.map(drop),
                },
                Err(error) => return Err(error),
            }
        }
    }
}

struct Request {
    method: String,
    path: String,
    query: Vec<String>,
    headers: String,
    body: Vec<u8>,
}

impl Request {
    fn read(client: &TcpStream) -> io::Result<Self> {
        let mut reader = BufReader::new(client);
        let mut lines = reader.by_ref().lines();
        let first_line = lines.next().ok_or(ErrorKind::UnexpectedEof)??;
        let [method, target, _] = first_line.split(' ').collect::<Vec<_>>()[..] else {
            return Err(ErrorKind::InvalidData.into());
        };
        let mut headers = String::new();
        let mut length = 0;
        for line in lines {
            let line = line?;
            let Some((name, value)) = line.split_once(':') else { break };
            if name.eq_ignore_ascii_case("content-length") {
                length = value.trim().parse().map_err(io::Error::other)?;
            }
            if !name.eq_ignore_ascii_case("connection") {
                headers += &format!("{line}\r\n");
            }
        }
        let mut body = vec![0; length];
        reader.read_exact(&mut body)?;
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let query = query.split('&').map(Into::into).collect();
        Ok(Self { method: method.into(), path: path.into(), query, headers, body })
    }

    fn has(&self, parameter: &str) -> bool {
        self.query.iter().any(|pair| pair.split('=').next() == Some(parameter))
    }

    fn is_watch(&self) -> bool {
        self.has("watch")
    }

    fn to_bytes(&self) -> Vec<u8> {
        let Self { method, path, query, headers, body } = self;
        let head = format!("{method} {path}?{} HTTP/1.1\r\n{headers}Connection: close\r\n\r\n", query.join("&"));
        [head.as_bytes(), body].concat()
    }
}

//! Opening a connection as the API server would: through the same proxies, and as the same user.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use hookway_base::lock;
use hookway_base::net::happy_eyeballs::race;
use hookway_base::text::{describe_io_error, printable_ascii};
use hookway_certs::Identity;
use hookway_cluster::proxy_env::ProxyEnv;
use nix::unistd::{Gid, Uid, setfsgid, setfsuid};
use rustls::pki_types::ServerName;
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpSocket, UnixStream, lookup_host};
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsConnector;

use super::result::ProbeError;
use crate::api_server::egress::EgressTransport;
use crate::certificate::{self, VerifyOptions};
use crate::dial_plan::Dial;
use crate::problem::Problem;
use crate::text::authority;

/// Opens connections on the API server's behalf.
pub(super) struct Dialer<'a> {
    /// The user and group to create sockets as, if they are not this process's own. Using them needs root.
    pub(super) user: Option<UserIds>,
    pub(super) proxy_env: Option<&'a ProxyEnv>,
}

#[derive(Clone, Copy)]
pub(super) struct UserIds {
    pub(super) uid: u32,
    pub(super) gid: u32,
}

/// A connection over TCP, TLS or a Unix socket.
pub(super) type BoxedStream = Box<dyn ByteStream>;

pub(super) trait ByteStream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> ByteStream for T {}

impl Dialer<'_> {
    /// Connects to the destination of `dial`, through `HTTPS_PROXY` and the egress proxy where those apply.
    pub(super) async fn connect(&self, dial: &Dial) -> Result<BoxedStream, ProbeError> {
        let proxy = match self.proxy_env {
            Some(env) if dial.uses_proxy_env => &env.proxy,
            _ => return self.connect_by_egress(&dial.egress, &dial.host, dial.port).await,
        };
        if proxy.scheme != "http" {
            return Err(ProbeError::Untestable(format!("it goes through a {} proxy", proxy.scheme)));
        }
        match self.connect_by_egress(&dial.egress, &proxy.host, proxy.port).await {
            Ok(stream) => send_connect(stream, &dial.authority(), proxy.authorization().as_deref()).await,
            Err(error) if dial.egress == EgressTransport::Direct => {
                Err(ProbeError::ProxyUnavailable(error.to_string()))
            }
            Err(error) => Err(error),
        }
    }

    async fn connect_by_egress(
        &self,
        egress: &EgressTransport,
        host: &str,
        port: u16,
    ) -> Result<BoxedStream, ProbeError> {
        let to_proxy = match egress {
            EgressTransport::Direct => return self.connect_tcp(host, port).await,
            EgressTransport::Unsupported(reason) => return Err(ProbeError::Untestable(reason.clone())),
            EgressTransport::Socket { path, .. } => self.connect_unix(path).map_err(|error| describe_io_error(&error)),
            EgressTransport::Listener { host, port, server_name, ca, certificate, key } => {
                let identity = Identity::from_files(certificate, key).map_err(ProbeError::Untestable)?;
                self.connect_mutual_tls(host, *port, server_name, ca, &identity).await
            }
        };
        send_connect(to_proxy.map_err(ProbeError::ProxyUnavailable)?, &authority(host, port), None).await
    }

    async fn connect_tcp(&self, host: &str, port: u16) -> Result<BoxedStream, ProbeError> {
        let addresses = resolve(host, port).await?;
        // The attempt that fails last gives the error. If none fails in time, the error is the timeout.
        let last_error = Mutex::new(ProbeError::Timeout(CONNECT_TIMEOUT));
        let attempt = async |index: usize| {
            let address = addresses[index];
            let new_socket = if address.is_ipv4() { TcpSocket::new_v4 } else { TcpSocket::new_v6 };
            let result = self.as_api_server_user(new_socket)?.connect(address).await;
            if let Err(error) = &result {
                *lock(&last_error) = match error.kind() {
                    io::ErrorKind::ConnectionRefused => ProbeError::Refused,
                    // The connection was made, and a gateway reset it before the doctor had looked.
                    io::ErrorKind::ConnectionReset => ProbeError::Closed,
                    _ => ProbeError::NoRoute(describe_io_error(error)),
                };
            }
            result
        };
        match race(&addresses, Instant::now() + CONNECT_TIMEOUT, attempt).await {
            Ok((_, stream)) => Ok(Box::new(stream)),
            Err(_) => Err(lock(&last_error).clone()),
        }
    }

    fn connect_unix(&self, path: &Path) -> io::Result<BoxedStream> {
        let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        self.as_api_server_user(|| socket.connect(&SockAddr::unix(path)?))?;
        Ok(Box::new(UnixStream::from_std(socket.into())?))
    }

    /// Connects to an egress proxy with the API server's client certificate, and verifies the proxy by Go's rules.
    async fn connect_mutual_tls(
        &self,
        host: &str,
        port: u16,
        server_name: &str,
        ca_file: &Path,
        identity: &Identity,
    ) -> Result<BoxedStream, String> {
        let stream = self.connect_tcp(host, port).await.map_err(|error| error.to_string())?;
        let config = hookway_certs::unverified_client(Some(identity)).map_err(|error| error.to_string())?;
        let name = ServerName::try_from(server_name.to_owned()).map_err(|error| error.to_string())?;
        let stream =
            TlsConnector::from(config).connect(name, stream).await.map_err(|error| describe_io_error(&error))?;

        let roots = certificate::parse_bundle(&std::fs::read(ca_file).unwrap_or_default());
        if !roots.is_empty() {
            let (_, session) = stream.get_ref();
            let options =
                VerifyOptions { name: server_name, roots: &roots, now: SystemTime::now(), is_auto_renewed: true };
            let problems = certificate::verify(session.peer_certificates().unwrap_or_default(), &options);
            if let Some(problem) = problems.into_iter().find(Problem::is_error) {
                return Err(problem.evidence);
            }
        }
        Ok(Box::new(stream))
    }

    /// Runs `work` with the API server's fsuid and fsgid.
    ///
    /// Those are the ids that nftables, routing rules and file modes look at, and they belong to this thread alone.
    fn as_api_server_user<T>(&self, work: impl FnOnce() -> T) -> T {
        let Some(UserIds { uid, gid }) = self.user else { return work() };
        let previous_gid = setfsgid(Gid::from_raw(gid));
        let previous_uid = setfsuid(Uid::from_raw(uid));
        let result = work();
        setfsuid(previous_uid);
        setfsgid(previous_gid);
        result
    }
}

async fn resolve(host: &str, port: u16) -> Result<Vec<SocketAddr>, ProbeError> {
    if let Ok(ip) = host.parse::<IpAddr>() {
        return Ok(vec![SocketAddr::new(ip, port)]);
    }
    match timeout(LOOKUP_TIMEOUT, lookup_host((host, port))).await {
        Ok(Ok(addresses)) => Ok(addresses.collect()),
        Ok(Err(_)) => Err(ProbeError::Lookup(format!("this host's resolver does not know {host}"))),
        Err(_) => Err(ProbeError::Lookup(format!("this host's resolver did not answer for {host}"))),
    }
}

/// Asks the proxy at the other end of `stream` to connect it to `destination`, with an HTTP CONNECT.
async fn send_connect(
    mut stream: BoxedStream,
    destination: &str,
    authorization: Option<&str>,
) -> Result<BoxedStream, ProbeError> {
    // The destination comes from the cluster's objects, and must not be able to add lines to the request.
    let destination = printable_ascii(destination, MAX_DESTINATION_BYTES).replace(' ', "%20");
    let authorization = authorization.map(|value| format!("Proxy-Authorization: {value}\r\n")).unwrap_or_default();
    let request = format!("CONNECT {destination} HTTP/1.1\r\nHost: {destination}\r\n{authorization}\r\n");
    let head = exchange_heads(&mut stream, &request).await;
    let head = head.map_err(|error| ProbeError::ProxyUnavailable(describe_io_error(&error)))?;
    match head.lines().next().and_then(|status_line| status_line.split_once(' ')) {
        Some((_version, status)) if status.starts_with("200") => Ok(stream),
        Some((_version, status)) => Err(ProbeError::ProxyRefused(status.into())),
        None => Err(ProbeError::ProxyRefused("no HTTP reply".into())),
    }
}

/// Sends `request`, and reads the head of the reply. It reads a byte at a time, so as to leave what follows unread.
async fn exchange_heads(stream: &mut BoxedStream, request: &str) -> io::Result<String> {
    stream.write_all(request.as_bytes()).await?;
    stream.flush().await?;
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") && head.len() < MAX_HEAD_BYTES {
        head.push(stream.read_u8().await?);
    }
    Ok(String::from_utf8_lossy(&head).into_owned())
}

/// Long enough for the kernel to send a third SYN.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_DESTINATION_BYTES: usize = 300;
const MAX_HEAD_BYTES: usize = 16 << 10;

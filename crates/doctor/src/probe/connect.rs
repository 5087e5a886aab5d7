//! Opening a connection by the API server's own way, and as its user.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::{Duration, SystemTime};

use hookway_base::race::{plain_words, race};
use hookway_certs::Pair;
use nix::unistd::{Gid, Uid, setfsgid, setfsuid};
use rustls::pki_types::ServerName;
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpSocket, UnixStream, lookup_host};
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsConnector;

use super::ProbeError;
use crate::api_server::egress::EgressTransport;
use crate::api_server::proxy_env::ProxyEnv;
use crate::certificate::{self, VerifyOptions};
use crate::dial_plan::{Dial, authority};
use crate::finding::Code;

pub(crate) struct Dialer<'a> {
    /// The API server's user and group, if they are not this process's and it may act as them.
    pub(crate) user: Option<(u32, u32)>,
    pub(crate) proxy: Option<&'a ProxyEnv>,
}

pub(crate) type Stream = Box<dyn Io>;

pub(crate) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

impl Dialer<'_> {
    pub(super) async fn connect(&self, dial: &Dial) -> Result<Stream, ProbeError> {
        let Some(proxy) = self.proxy.filter(|_| dial.by_proxy_env) else {
            return self.leave(&dial.egress, &dial.host, dial.port).await;
        };
        if proxy.scheme != "http" {
            return Err(ProbeError::Untestable(format!("it goes by a {} proxy", proxy.scheme)));
        }
        let stream = self.leave(&dial.egress, &proxy.host, proxy.port).await.map_err(|fault| match dial.egress {
            EgressTransport::Direct => ProbeError::EgressDown(fault.to_string()),
            _ => fault,
        })?;
        ask_to_connect(stream, &dial.authority(), proxy.authorization.as_deref()).await
    }

    async fn leave(&self, egress: &EgressTransport, host: &str, port: u16) -> Result<Stream, ProbeError> {
        let to_proxy = match egress {
            EgressTransport::Direct => return self.tcp(host, port).await,
            EgressTransport::Unknown(why) => return Err(ProbeError::Untestable(why.clone())),
            EgressTransport::Socket { path, .. } => self.unix(path).map_err(|error| plain_words(&error)),
            EgressTransport::Listener { host, port, ca, certificate, key } => {
                let pair = Pair::from_files(certificate, key).map_err(ProbeError::Untestable)?;
                self.mutual_tls(host, *port, ca, &pair).await
            }
        };
        ask_to_connect(to_proxy.map_err(ProbeError::EgressDown)?, &authority(host, port), None).await
    }

    async fn tcp(&self, host: &str, port: u16) -> Result<Stream, ProbeError> {
        let addresses = match host.parse::<IpAddr>() {
            Ok(ip) => vec![SocketAddr::new(ip, port)],
            Err(_) => match timeout(LOOKUP_LIMIT, lookup_host((host, port))).await {
                Ok(Ok(found)) => found.collect(),
                Ok(Err(_)) => return Err(ProbeError::Lookup(format!("this host's resolver does not know {host}"))),
                Err(_) => return Err(ProbeError::Lookup(format!("this host's resolver did not answer for {host}"))),
            },
        };
        let fault = std::sync::Mutex::new(ProbeError::Timeout(CONNECT_LIMIT));
        let attempt = async |index: usize| {
            let address = addresses[index];
            let socket = self.as_its_user(|| if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() });
            socket?.connect(address).await.inspect_err(|error| {
                let is_refused = error.kind() == io::ErrorKind::ConnectionRefused;
                *hookway_base::lock(&fault) =
                    if is_refused { ProbeError::Refused } else { ProbeError::NoRoute(plain_words(error)) };
            })
        };
        match race(&addresses, Instant::now() + CONNECT_LIMIT, attempt).await {
            Ok((_, stream)) => Ok(Box::new(stream)),
            Err(_) => Err(hookway_base::lock(&fault).clone()),
        }
    }

    fn unix(&self, path: &Path) -> io::Result<Stream> {
        let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        self.as_its_user(|| socket.connect(&SockAddr::unix(path)?))?;
        Ok(Box::new(UnixStream::from_std(socket.into())?))
    }

    async fn mutual_tls(&self, host: &str, port: u16, ca: &Path, pair: &Pair) -> Result<Stream, String> {
        let stream = self.tcp(host, port).await.map_err(|fault| fault.to_string())?;
        let config = hookway_certs::unverified_client(Some(pair)).map_err(|error| error.to_string())?;
        let name = ServerName::try_from(host.to_owned()).map_err(|error| error.to_string())?;
        let stream = TlsConnector::from(config).connect(name, stream).await.map_err(|error| plain_words(&error))?;
        let roots = certificate::roots(&std::fs::read(ca).unwrap_or_default());
        let expected = VerifyOptions { name: host, roots: &roots, now: SystemTime::now(), is_renewed: true };
        let faults = certificate::faults(stream.get_ref().1.peer_certificates().unwrap_or_default(), &expected);
        match faults.into_iter().find(|(code, _)| *code != Code::TlsExpiring && !roots.is_empty()) {
            Some((_, evidence)) => Err(evidence),
            None => Ok(Box::new(stream)),
        }
    }

    /// nftables, routing rules and file modes all go by the file-system ids, which belong to one thread.
    fn as_its_user<T>(&self, work: impl FnOnce() -> T) -> T {
        let Some((uid, gid)) = self.user else { return work() };
        let former = (setfsgid(Gid::from_raw(gid)), setfsuid(Uid::from_raw(uid)));
        let result = work();
        let _ = (setfsuid(former.1), setfsgid(former.0));
        result
    }
}

/// Reads a byte at a time, so as to take nothing that follows the reply.
async fn ask_to_connect(mut stream: Stream, target: &str, authorization: Option<&str>) -> Result<Stream, ProbeError> {
    let authorization = authorization.map(|value| format!("Proxy-Authorization: {value}\r\n")).unwrap_or_default();
    let target = hookway_base::text::printable_ascii(target, 300).replace(' ', "%20");
    let exchange = async {
        stream
            .write_all(format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{authorization}\r\n").as_bytes())
            .await?;
        stream.flush().await?;
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") && head.len() < MAX_HEAD {
            head.push(stream.read_u8().await?);
        }
        Ok::<_, io::Error>(head)
    };
    let head = exchange.await.map_err(|error| ProbeError::EgressDown(plain_words(&error)))?;
    match String::from_utf8_lossy(&head).lines().next().and_then(|line| line.split_once(' ')) {
        Some((_, status)) if status.starts_with("200") => Ok(stream),
        other => Err(ProbeError::ProxyRefused(other.map_or("no HTTP reply", |(_, status)| status).into())),
    }
}

/// Long enough for a third SYN.
const CONNECT_LIMIT: Duration = Duration::from_secs(4);
const LOOKUP_LIMIT: Duration = Duration::from_secs(3);
const MAX_HEAD: usize = 16 << 10;

//! Upstreams over TLS (RFC 7858).

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hickory_proto::op::Message;
use hookway_base::{files, lock};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use super::exchange;
use crate::question::Question;

/// The root certificates by which upstreams over TLS are verified.
#[derive(Clone)]
pub struct TlsRoots(TlsConnector);

impl TlsRoots {
    /// Reads the PEM certificates in `file`, or else the system's. It fails if there are none.
    pub fn load(file: Option<&Path>) -> Result<Self, String> {
        let certificates = match file {
            Some(path) => {
                let text = files::read_text(path).map_err(|error| error.to_string())?;
                let parsed: Result<_, _> = CertificateDer::pem_slice_iter(text.as_bytes()).collect();
                parsed.map_err(|error| format!("{}: {error}", path.display()))?
            }
            None => rustls_native_certs::load_native_certs().certs,
        };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates);
        if roots.is_empty() {
            let place = file.map_or_else(|| "this system".into(), |path| path.display().to_string());
            return Err(format!("{place} has no root certificate to verify the upstreams by; give their CA in PEM"));
        }
        let builder = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into());
        let builder = builder.with_safe_default_protocol_versions().map_err(|error| error.to_string())?;
        Ok(Self(Arc::new(builder.with_root_certificates(roots).with_no_client_auth()).into()))
    }
}

/// An upstream that is asked over TLS, and never in any other way. A connection carries one query at a time.
pub(super) struct TlsUpstream {
    address: SocketAddr,
    name: ServerName<'static>,
    roots: Option<TlsRoots>,
    /// The connections that are not in use, with the time of their last reply. The newest is last.
    idle: Mutex<Vec<(TlsStream<TcpStream>, Instant)>>,
    connections_in_use: Semaphore,
}

impl TlsUpstream {
    pub(super) fn new(address: SocketAddr, name: ServerName<'static>, roots: Option<TlsRoots>) -> Self {
        Self { address, name, roots, idle: Mutex::default(), connections_in_use: Semaphore::new(MAX_CONNECTIONS) }
    }

    pub(super) async fn query(&self, question: &Question) -> io::Result<Message> {
        let _permit = self.connections_in_use.acquire().await;
        let request = exchange::request(question, true);
        // The server may have closed an idle connection, or a NAT may have forgotten it.
        if let Some(stream) = self.take_idle()
            && let Ok(Ok(reply)) = timeout(REUSE_TIMEOUT, self.query_on(stream, &request)).await
        {
            return Ok(reply);
        }
        let TlsRoots(connector) =
            self.roots.as_ref().ok_or_else(|| io::Error::other("there is no root certificate"))?;
        let socket = TcpStream::connect(self.address).await?;
        socket.set_nodelay(true)?;
        self.query_on(connector.connect(self.name.clone(), socket).await?, &request).await
    }

    fn take_idle(&self) -> Option<TlsStream<TcpStream>> {
        let mut idle = lock(&self.idle);
        idle.retain(|(_, since)| since.elapsed() < IDLE_TIMEOUT);
        idle.pop().map(|(stream, _)| stream)
    }

    async fn query_on(&self, mut stream: TlsStream<TcpStream>, request: &Message) -> io::Result<Message> {
        let reply = exchange::over_stream(&mut stream, request).await?;
        let mut idle = lock(&self.idle);
        if idle.len() < MAX_CONNECTIONS {
            idle.push((stream, Instant::now()));
        }
        Ok(reply)
    }
}

const MAX_CONNECTIONS: usize = 64;
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const REUSE_TIMEOUT: Duration = Duration::from_secs(2);

//! The accept loop of every TCP and Unix listener, with a limit on open connections.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::time::Duration;

use socket2::{SockRef, Socket};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

use super::socket_store;

/// A listening stream socket, either TCP or Unix.
pub trait Listener: Send + Sync + 'static {
    /// An accepted connection.
    type Stream: AsFd + Send + 'static;

    /// Accepts the next connection.
    fn next(&self) -> impl Future<Output = io::Result<Self::Stream>> + Send;

    /// The local address, if this is a TCP listener.
    fn tcp_address(&self) -> Option<SocketAddr> {
        None
    }
}

/// Counts one connection against the limit of its [`LimitedListener`]. Keep it for as long as the connection is open.
pub struct ConnectionPermit {
    _permit: OwnedSemaphorePermit,
    /// A duplicate of the connection's descriptor, through which the listener can evict the connection.
    _socket: Option<Arc<Socket>>,
}

/// A listener that allows at most `limit` open connections.
///
/// A few slow clients could use up a small limit. So a full TCP listener with a limit of up to 4,096 evicts a
/// connection to admit a new one: the oldest from the client address that has the most. Eviction needs a second
/// descriptor for each connection, so a listener with a larger limit closes the new connection instead.
pub struct LimitedListener<L> {
    name: &'static str,
    listener: L,
    limit: usize,
    permits: Arc<Semaphore>,
    /// The connections that can be evicted, oldest first. Closed ones are removed lazily.
    evictable: Vec<EvictableConnection>,
    last_warning: Option<Instant>,
}

impl<L: Listener> LimitedListener<L> {
    /// Wraps `listener`. `name` identifies it in the log.
    pub fn new(name: &'static str, listener: L, limit: usize) -> Self {
        let permits = Arc::new(Semaphore::new(limit));
        Self { name, listener, limit, permits, evictable: Vec::new(), last_warning: None }
    }

    /// Accepts the next connection that fits under the limit.
    ///
    /// Errors are retried, because each concerns only one peer or comes from a temporary lack of descriptors.
    pub async fn accept(&mut self) -> (L::Stream, ConnectionPermit) {
        loop {
            match self.listener.next().await {
                Ok(stream) => {
                    if let Some(permit) = self.acquire_permit().await {
                        let socket = self.make_evictable(&stream);
                        return (stream, ConnectionPermit { _permit: permit, _socket: socket });
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    self.warn_throttled(format!("cannot accept a connection: {error}"));
                    sleep(ACCEPT_RETRY_INTERVAL).await;
                }
            }
        }
    }

    /// Passes each connection to `handle` until `stop` completes, and then closes the listener.
    pub async fn serve(mut self, stop: impl Future<Output = ()>, mut handle: impl FnMut(L::Stream, ConnectionPermit)) {
        tokio::pin!(stop);
        loop {
            tokio::select! {
                // Empty the kernel's accept queue before stopping. Closing the listener would reset what is in it.
                biased;
                (stream, permit) = self.accept() => handle(stream, permit),
                () = &mut stop => break,
            }
        }
        if let Some(address) = self.listener.tcp_address() {
            socket_store::stopped_accepting(address);
        }
    }

    /// Takes a free permit, or else evicts a connection and waits briefly for its permit.
    async fn acquire_permit(&mut self) -> Option<OwnedSemaphorePermit> {
        if let Ok(permit) = self.permits.clone().try_acquire_owned() {
            return Some(permit);
        }
        self.warn_throttled(format!("closing connections: {} are open, which is the limit", self.limit));
        let evicted = self.remove_oldest_of_busiest_client()?;
        // The task that serves the connection sees EOF, ends, and so releases its permit.
        let _ = evicted.socket.upgrade()?.shutdown(std::net::Shutdown::Both);
        timeout(EVICTION_TIMEOUT, self.permits.clone().acquire_owned()).await.ok()?.ok()
    }

    fn remove_oldest_of_busiest_client(&mut self) -> Option<EvictableConnection> {
        self.evictable.retain(EvictableConnection::is_open);
        let mut counts = HashMap::<IpAddr, usize>::new();
        for connection in &self.evictable {
            *counts.entry(connection.client).or_default() += 1;
        }
        let highest_count = *counts.values().max()?;
        let oldest = self.evictable.iter().position(|connection| counts[&connection.client] == highest_count)?;
        Some(self.evictable.remove(oldest))
    }

    /// Records `stream` for eviction, if this listener evicts. Returns the duplicate descriptor, for the permit to own.
    fn make_evictable(&mut self, stream: &L::Stream) -> Option<Arc<Socket>> {
        if self.limit > MAX_LIMIT_WITH_EVICTION {
            return None;
        }
        let socket = Arc::new(SockRef::from(stream).try_clone().ok()?);
        if self.evictable.len() >= self.limit * 2 {
            self.evictable.retain(EvictableConnection::is_open);
        }
        let client = socket.peer_addr().ok()?.as_socket()?.ip();
        self.evictable.push(EvictableConnection { client, socket: Arc::downgrade(&socket) });
        Some(socket)
    }

    fn warn_throttled(&mut self, message: String) {
        if self.last_warning.is_none_or(|at| at.elapsed() > WARNING_INTERVAL) {
            self.last_warning = Some(Instant::now());
            warn!("{}: {message}", self.name);
        }
    }
}

impl Listener for TcpListener {
    type Stream = TcpStream;

    async fn next(&self) -> io::Result<TcpStream> {
        let (stream, _) = self.accept().await?;
        // This fails only if the peer has gone, which the first read reports.
        let _ = stream.set_nodelay(true);
        Ok(stream)
    }

    fn tcp_address(&self) -> Option<SocketAddr> {
        self.local_addr().ok()
    }
}

impl Listener for UnixListener {
    type Stream = UnixStream;

    async fn next(&self) -> io::Result<UnixStream> {
        let (stream, _) = self.accept().await?;
        Ok(stream)
    }
}

struct EvictableConnection {
    client: IpAddr,
    /// The duplicate descriptor that the connection's [`ConnectionPermit`] owns.
    socket: Weak<Socket>,
}

impl EvictableConnection {
    fn is_open(&self) -> bool {
        self.socket.strong_count() > 0
    }
}

const MAX_LIMIT_WITH_EVICTION: usize = 4096;
/// How long a new connection waits for the permit of the one that was evicted for it.
const EVICTION_TIMEOUT: Duration = Duration::from_millis(100);
const ACCEPT_RETRY_INTERVAL: Duration = Duration::from_millis(50);
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn connections_past_the_limit_are_closed_until_a_permit_is_free() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let mut limited = LimitedListener::new("test", listener, 1);
        let _first = TcpStream::connect(address).await.unwrap();
        let held = limited.accept().await;

        let accepting = tokio::spawn(async move { limited.accept().await.0.peer_addr().unwrap() });
        let mut second = TcpStream::connect(address).await.unwrap();
        assert_eq!(second.read(&mut [0]).await.unwrap(), 0);

        drop(held);
        let third = TcpStream::connect(address).await.unwrap();
        assert_eq!(accepting.await.unwrap(), third.local_addr().unwrap());
    }

    #[tokio::test]
    async fn the_oldest_connection_of_the_busiest_client_is_evicted() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(LimitedListener::new("test", listener, 3).serve(std::future::pending(), |mut stream, permit| {
            tokio::spawn(async move {
                let _ = stream.write_u8(1).await;
                let _ = stream.read_u8().await;
                drop(permit);
            });
        }));
        let mut clients = Vec::new();
        for last_octet in [2, 3, 3, 2] {
            let socket = tokio::net::TcpSocket::new_v4().unwrap();
            socket.bind(([127, 0, 0, last_octet], 0).into()).unwrap();
            let mut client = socket.connect(address).await.unwrap();
            assert_eq!(client.read_u8().await.unwrap(), 1);
            clients.push(client);
        }
        assert_eq!(clients[1].read(&mut [0]).await.unwrap(), 0);
        assert!([0, 2, 3].iter().all(|open| clients[*open].try_read(&mut [0]).is_err()));
    }
}

//! The accept loop behind every stream listener.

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

/// A source of connections.
pub trait Listener: Send + Sync + 'static {
    type Stream: AsFd + Send + 'static;

    fn next(&self) -> impl Future<Output = io::Result<Self::Stream>> + Send;

    /// Where it listens, if that is a TCP address.
    fn tcp_address(&self) -> Option<SocketAddr> {
        None
    }
}

/// A connection's place under its listener's limit. Dropping it frees the place.
pub struct ConnectionPermit {
    _place: OwnedSemaphorePermit,
    _socket: Option<Arc<Socket>>,
}

/// A listener that holds at most `limit` connections.
///
/// A few slow clients could fill a small one, so there the source with the most gives up its oldest for a newcomer.
/// That takes a second descriptor for each connection, so a large one closes the newcomer instead.
pub struct LimitedListener<L> {
    name: &'static str,
    listener: L,
    limit: usize,
    slots: Arc<Semaphore>,
    /// The oldest first.
    open: Vec<(IpAddr, Weak<Socket>)>,
    last_warning: Option<Instant>,
}

impl<L: Listener> LimitedListener<L> {
    pub fn new(name: &'static str, listener: L, limit: usize) -> Self {
        Self { name, listener, limit, slots: Arc::new(Semaphore::new(limit)), open: Vec::new(), last_warning: None }
    }

    /// The next connection. Errors are outlasted, since they come from one peer or from a passing lack of descriptors.
    pub async fn accept(&mut self) -> (L::Stream, ConnectionPermit) {
        loop {
            match self.listener.next().await {
                Ok(stream) => match self.find_place().await {
                    Some(place) => {
                        let socket = self.remember(&stream);
                        return (stream, ConnectionPermit { _place: place, _socket: socket });
                    }
                    None => continue,
                },
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    self.warn(format!("cannot accept a connection: {error}"));
                    sleep(Duration::from_millis(50)).await;
                }
            }
        }
    }

    /// Hands each connection to `handle` until `stop` completes, and then closes the listener.
    pub async fn serve(mut self, stop: impl Future<Output = ()>, mut handle: impl FnMut(L::Stream, ConnectionPermit)) {
        tokio::pin!(stop);
        loop {
            tokio::select! {
                // Connections that the kernel has already accepted are served, not reset.
                biased;
                (stream, slot) = self.accept() => handle(stream, slot),
                () = &mut stop => break,
            }
        }
        if let Some(address) = self.listener.tcp_address() {
            super::socket_store::stopped_accepting(address);
        }
    }

    async fn find_place(&mut self) -> Option<OwnedSemaphorePermit> {
        if let Ok(place) = self.slots.clone().try_acquire_owned() {
            return Some(place);
        }
        self.warn(format!("closing connections: {} are open, which is the limit", self.limit));
        self.open.retain(|(_, socket)| socket.strong_count() > 0);
        let mut counts = HashMap::<IpAddr, usize>::new();
        self.open.iter().for_each(|(source, _)| *counts.entry(*source).or_default() += 1);
        let most = counts.values().max()?;
        let (_, oldest) = self.open.remove(self.open.iter().position(|(source, _)| counts[source] == *most)?);
        let _ = oldest.upgrade()?.shutdown(std::net::Shutdown::Both);
        timeout(EVICTION_TIMEOUT, self.slots.clone().acquire_owned()).await.ok()?.ok()
    }

    fn remember(&mut self, stream: &L::Stream) -> Option<Arc<Socket>> {
        let socket = (self.limit <= SMALL).then(|| SockRef::from(stream).try_clone().ok()).flatten().map(Arc::new)?;
        if self.open.len() >= self.limit * 2 {
            self.open.retain(|(_, socket)| socket.strong_count() > 0);
        }
        self.open.push((socket.peer_addr().ok()?.as_socket()?.ip(), Arc::downgrade(&socket)));
        Some(socket)
    }

    fn warn(&mut self, message: String) {
        if self.last_warning.is_none_or(|at| at.elapsed() > Duration::from_secs(10)) {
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
        Ok(self.accept().await?.0)
    }
}

const SMALL: usize = 4096;
const EVICTION_TIMEOUT: Duration = Duration::from_millis(100);

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn connections_past_the_limit_are_closed_until_a_place_is_free() {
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
    async fn the_source_with_the_most_gives_up_its_oldest() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(LimitedListener::new("test", listener, 3).serve(std::future::pending(), |mut stream, slot| {
            tokio::spawn(async move { (stream.write_u8(1).await, stream.read_u8().await, drop(slot)) });
        }));
        let mut clients = Vec::new();
        for last in [2, 3, 3, 2] {
            let socket = tokio::net::TcpSocket::new_v4().unwrap();
            socket.bind(([127, 0, 0, last], 0).into()).unwrap();
            let mut client = socket.connect(address).await.unwrap();
            assert_eq!(client.read_u8().await.unwrap(), 1);
            clients.push(client);
        }
        assert_eq!(clients[1].read(&mut [0]).await.unwrap(), 0);
        assert!([0, 2, 3].iter().all(|open| clients[*open].try_read(&mut [0]).is_err()));
    }
}

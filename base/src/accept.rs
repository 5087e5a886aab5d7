//! The accept loop behind every stream listener.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep};
use tracing::warn;

/// A source of connections.
pub trait Listener: Send + Sync + 'static {
    type Stream: Send + 'static;

    fn next(&self) -> impl Future<Output = io::Result<Self::Stream>> + Send;
}

/// A connection's place under its listener's limit. Dropping it frees the place.
pub type Slot = OwnedSemaphorePermit;

/// A listener that holds at most `limit` connections, and closes further ones at once.
pub struct Limited<L> {
    name: &'static str,
    listener: L,
    limit: usize,
    slots: Arc<Semaphore>,
    last_warning: Option<Instant>,
}

impl<L: Listener> Limited<L> {
    pub fn new(name: &'static str, listener: L, limit: usize) -> Self {
        Self { name, listener, limit, slots: Arc::new(Semaphore::new(limit)), last_warning: None }
    }

    /// The next connection. Errors are outlasted, since they come from one peer or from a passing lack of descriptors.
    pub async fn accept(&mut self) -> (L::Stream, Slot) {
        loop {
            match self.listener.next().await {
                Ok(stream) => match self.slots.clone().try_acquire_owned() {
                    Ok(slot) => return (stream, slot),
                    Err(_) => {
                        self.warn(format!("closing new connections: {} are open, which is the limit", self.limit))
                    }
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
    pub async fn serve(mut self, stop: impl Future<Output = ()>, mut handle: impl FnMut(L::Stream, Slot)) {
        tokio::pin!(stop);
        loop {
            tokio::select! {
                // Connections that the kernel has already accepted are served, not reset.
                biased;
                (stream, slot) = self.accept() => handle(stream, slot),
                () = &mut stop => return,
            }
        }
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
}

impl Listener for UnixListener {
    type Stream = UnixStream;

    async fn next(&self) -> io::Result<UnixStream> {
        Ok(self.accept().await?.0)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;

    use super::*;

    #[tokio::test]
    async fn connections_past_the_limit_are_closed_until_a_place_is_free() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let mut limited = Limited::new("test", listener, 1);
        let _first = TcpStream::connect(address).await.unwrap();
        let held = limited.accept().await;

        let accepting = tokio::spawn(async move { limited.accept().await.0.peer_addr().unwrap() });
        let mut second = TcpStream::connect(address).await.unwrap();
        assert_eq!(second.read(&mut [0]).await.unwrap(), 0);

        drop(held);
        let third = TcpStream::connect(address).await.unwrap();
        assert_eq!(accepting.await.unwrap(), third.local_addr().unwrap());
    }
}

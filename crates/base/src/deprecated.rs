//! The names that earlier releases exported. Each forwards to its replacement, and Hookway itself uses none of them.

#![allow(deprecated)]

use std::hash::Hash;

use crate::Shutdown;
use crate::limits::{self, LogThrottle, MemoryBudget, PerKeyLimiter, Permit, Reservation};

#[deprecated(note = "renamed to `limits::Backoff`")]
pub type Backoff = limits::Backoff;

#[deprecated(note = "renamed to `limits::LogThrottle`")]
pub type Throttle = LogThrottle;

#[deprecated(note = "renamed to `limits::MemoryBudget`")]
pub type Ledger = MemoryBudget;

#[deprecated(note = "renamed to `limits::Reservation`")]
pub type Share = Reservation;

#[deprecated(note = "renamed to `limits::PerKeyLimiter`")]
pub type Seats<K> = PerKeyLimiter<K>;

#[deprecated(note = "renamed to `limits::Permit`")]
pub type Seat<'a, K> = Permit<'a, K>;

impl MemoryBudget {
    #[deprecated(note = "renamed to `new`")]
    pub fn of_bytes(limit: usize) -> Self {
        Self::new(limit)
    }

    #[deprecated(note = "renamed to `reserve`")]
    pub fn open(&self) -> Reservation {
        self.reserve()
    }
}

impl Reservation {
    #[deprecated(note = "renamed to `resize`")]
    pub fn holds(&self, bytes: usize) -> u64 {
        self.resize(bytes)
    }

    #[deprecated(note = "renamed to `evicted`")]
    pub async fn lost(&self) {
        self.evicted().await
    }
}

impl<K: Clone + Eq + Hash> PerKeyLimiter<K> {
    #[deprecated(note = "renamed to `new`")]
    pub fn per_key(limit: usize) -> Self {
        Self::new(limit)
    }

    #[deprecated(note = "renamed to `acquire`")]
    pub fn take(&self, key: K) -> Permit<'_, K> {
        self.acquire(key)
    }
}

impl<K: Eq + Hash> Permit<'_, K> {
    #[deprecated(note = "renamed to `evicted`")]
    pub async fn lost(&self) {
        self.evicted().await
    }
}

impl Shutdown {
    #[deprecated(note = "renamed to `spawn_connection`")]
    pub fn spawn_until_cut(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.spawn_connection(work);
    }

    #[deprecated(note = "renamed to `aborted`")]
    pub async fn cut(&self) {
        self.aborted().await
    }
}

#[deprecated(note = "renamed to `net::accept`")]
pub mod accept {
    pub use crate::net::accept::Listener;

    #[deprecated(note = "renamed to `net::accept::LimitedListener`")]
    pub type Limited<L> = crate::net::accept::LimitedListener<L>;

    #[deprecated(note = "renamed to `net::accept::ConnectionPermit`")]
    pub type Slot = crate::net::accept::ConnectionPermit;
}

#[deprecated(note = "renamed to `net::http`")]
pub mod http {
    use std::net::SocketAddr;
    use std::time::Duration;

    use bytes::Bytes;
    use hyper::StatusCode;
    use serde_json::Value;
    use tokio::io::{AsyncRead, AsyncWrite};

    use crate::net::http;

    pub type Request = http::Request;
    pub type Response = http::Response;

    pub async fn exchange(
        stream: impl AsyncRead + AsyncWrite + Unpin,
        request: hyper::Request<Bytes>,
    ) -> Result<hyper::Response<Bytes>, String> {
        http::exchange(stream, request).await
    }

    pub async fn get_json(address: SocketAddr, path: &str) -> Result<Value, String> {
        http::get_json(address, path).await
    }

    pub async fn serve<F>(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        idle: Duration,
        stop: impl Future<Output = ()>,
        handle: impl Fn(Request) -> F,
    ) where
        F: Future<Output = Response> + Send + 'static,
    {
        http::serve_generic(stream, idle, stop, handle).await
    }

    pub fn text(status: StatusCode, body: impl Into<String>) -> Response {
        http::text(status, body)
    }

    pub fn json(body: &Value) -> Response {
        http::json(body)
    }

    pub fn respond(status: StatusCode, content_type: &'static str, body: Vec<u8>) -> Response {
        http::respond(status, content_type, body)
    }
}

#[deprecated(note = "renamed to `net::happy_eyeballs`")]
pub mod race {
    use std::{fmt, io};

    use tokio::time::Instant;

    pub async fn race<P: fmt::Display, T, F: Future<Output = io::Result<T>>>(
        peers: &[P],
        deadline: Instant,
        attempt: impl Fn(usize) -> F,
    ) -> Result<(usize, T), String> {
        crate::net::happy_eyeballs::race(peers, deadline, attempt).await.map_err(|error| error.to_string())
    }

    #[deprecated(note = "renamed to `text::describe_io_error`")]
    pub fn plain_words(error: &io::Error) -> String {
        crate::text::describe_io_error(error)
    }
}

#[deprecated(note = "renamed to `net::socket_store`")]
pub mod sockets {
    use std::io;
    use std::net::SocketAddr;

    use socket2::{SockAddr, Socket, Type};
    use tokio::net::{TcpListener, UdpSocket};

    use crate::net::socket_store;

    pub const BACKLOG: i32 = socket_store::BACKLOG;

    pub fn inherit() {
        socket_store::inherit();
    }

    #[deprecated(note = "renamed to `net::socket_store::is_available`")]
    pub fn are_kept() -> bool {
        socket_store::is_available()
    }

    #[deprecated(note = "renamed to `net::socket_store::has_inherited_sockets`")]
    pub fn were_inherited() -> bool {
        socket_store::has_inherited_sockets()
    }

    pub fn tcp(address: SocketAddr) -> io::Result<TcpListener> {
        socket_store::tcp(address)
    }

    pub fn udp(address: SocketAddr) -> io::Result<UdpSocket> {
        socket_store::udp(address)
    }

    pub fn obtain(address: &SockAddr, kind: Type, open: impl Fn() -> io::Result<Socket>) -> io::Result<Socket> {
        socket_store::obtain(address, kind, open)
    }

    pub fn release_unused() {
        socket_store::release_unused();
    }

    pub fn release_all() {
        socket_store::release_all();
    }

    pub fn bind(address: SocketAddr, kind: Type) -> io::Result<Socket> {
        socket_store::bind(address, kind)
    }
}

/// A second, multi-threaded runtime, for a program whose main runtime has one thread.
#[deprecated(note = "use a multi-threaded runtime and `tokio::spawn`")]
pub mod pool {
    use std::io;
    use std::sync::OnceLock;

    use tokio::net::TcpStream;
    use tokio::runtime::{Builder, Handle, Runtime};

    /// Starts a thread for each core. They last as long as the process.
    pub fn start() -> io::Result<()> {
        let runtime = Builder::new_multi_thread().thread_name("pool").enable_all().build()?;
        POOL.set(runtime).map_err(|spare| {
            spare.shutdown_background();
            io::ErrorKind::AlreadyExists.into()
        })
    }

    /// The pool's handle, or that of the current runtime if the pool has not been started.
    pub fn handle() -> Handle {
        POOL.get().map_or_else(Handle::current, |pool| pool.handle().clone())
    }

    /// Registers a connection with the pool's reactor, so that its traffic does not wake the main thread.
    pub fn adopt(stream: TcpStream) -> io::Result<TcpStream> {
        let stream = stream.into_std()?;
        let _entered = POOL.get().map(Runtime::enter);
        TcpStream::from_std(stream)
    }

    static POOL: OnceLock<Runtime> = OnceLock::new();
}

/// Re-exported by [`crate::files`].
pub(crate) mod in_files {
    #[deprecated(note = "renamed to `create_private_dir`")]
    pub fn create_private_folder(path: &std::path::Path) -> std::io::Result<()> {
        crate::files::create_private_dir(path)
    }
}

/// Re-exported by [`crate::yaml`].
pub(crate) mod in_yaml {
    use std::path::Path;

    use serde::de::DeserializeOwned;
    use serde_json::Value;
    use serde_saphyr::DuplicateKeyPolicy;

    use crate::files::FileError;
    use crate::yaml::{self, AmbiguousScalars};

    #[deprecated(note = "renamed to `files::read_text`")]
    pub fn read_text(path: &Path) -> Result<String, FileError> {
        crate::files::read_text(path)
    }

    /// This cannot forward to [`yaml::parse`], because it reads an unquoted `8080` into a `String` field of `T`.
    #[deprecated(note = "use `parse`, which does not compile the YAML parser again for each type")]
    pub fn documents<T: DeserializeOwned>(text: &str) -> Result<Vec<T>, String> {
        if text.trim_start().starts_with('{')
            && let Ok(documents) = serde_json::Deserializer::from_str(text).into_iter().collect()
        {
            return Ok(documents);
        }
        let options = yaml::parser_options(text, AmbiguousScalars::Resolve, DuplicateKeyPolicy::Error);
        serde_saphyr::from_multiple_with_options(text, options)
            .map_err(|error| error.render_with_formatter(&serde_saphyr::UserMessageFormatter))
    }

    #[deprecated(note = "renamed to `parse_as_written`")]
    pub fn documents_as_typed(text: &str) -> Result<Vec<Value>, String> {
        Ok(yaml::parse_as_written(text)?)
    }

    #[deprecated(note = "renamed to `parse_manifests`")]
    pub fn manifests(text: &str) -> Result<[Vec<Value>; 2], String> {
        let parsed = yaml::parse_manifests(text)?;
        Ok([parsed.documents, parsed.as_written])
    }
}

//! A second, multi-threaded runtime, for a program whose main runtime has one thread.
//!
//! Hookway's main runtime is multi-threaded, so it has no use for this.

use std::io;
use std::sync::OnceLock;

use tokio::net::TcpStream;
use tokio::runtime::{Builder, Handle, Runtime};

/// Starts a thread for each core. They last as long as the process.
#[deprecated(note = "use a multi-threaded runtime and `tokio::spawn`")]
pub fn start() -> io::Result<()> {
    let runtime = Builder::new_multi_thread().thread_name("pool").enable_all().build()?;
    POOL.set(runtime).map_err(|spare| {
        spare.shutdown_background();
        io::ErrorKind::AlreadyExists.into()
    })
}

/// What is spawned through this, or while it is entered, runs in the pool.
#[deprecated(note = "use a multi-threaded runtime and `tokio::spawn`")]
pub fn handle() -> Handle {
    POOL.get().map_or_else(Handle::current, |pool| pool.handle().clone())
}

/// Has the pool watch a connection that it will serve, so that its traffic does not wake the main thread.
#[deprecated(note = "use a multi-threaded runtime and `tokio::spawn`")]
pub fn adopt(stream: TcpStream) -> io::Result<TcpStream> {
    let stream = stream.into_std()?;
    let _entered = POOL.get().map(Runtime::enter);
    TcpStream::from_std(stream)
}

static POOL: OnceLock<Runtime> = OnceLock::new();

//! Moving sockets to the data path, which is the runtime that proxies connections.
//!
//! A Tokio socket is registered with the runtime on which it was made, whichever task uses it. A socket that stayed on
//! the default runtime would wait for that runtime's threads at every read.

use std::io;

use hookway_base::net::accept::Listener;
use socket2::SockRef;
use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio::runtime::Handle;

/// A listener that can be registered with another runtime.
pub(crate) trait MovableListener: Listener + Sized {
    fn move_to_current_runtime(self) -> io::Result<Self>;
}

impl MovableListener for TcpListener {
    fn move_to_current_runtime(self) -> io::Result<Self> {
        Self::from_std(self.into_std()?)
    }
}

impl MovableListener for UnixListener {
    fn move_to_current_runtime(self) -> io::Result<Self> {
        Self::from_std(self.into_std()?)
    }
}

/// Registers `stream` with `runtime`. It works in place, because the caller's TLS stream cannot be taken apart.
pub(crate) fn move_stream(stream: &mut TcpStream, runtime: &Handle) -> io::Result<()> {
    let duplicate = SockRef::from(&*stream).try_clone()?;
    let _entered = runtime.enter();
    *stream = TcpStream::from_std(duplicate.into())?;
    Ok(())
}

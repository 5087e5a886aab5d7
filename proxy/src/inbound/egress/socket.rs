//! The egress listener on a Unix socket, for an API server on the same host.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use hookway_base::Shutdown;
use hookway_base::net::{handover, socket_store};
use socket2::SockAddr;
use tokio::net::UnixListener;

use super::connection;
use crate::gateway::{Gateway, ListenerKind};
use crate::io::stream::UnixConnection;

/// The Unix socket for the API server's `cluster` egress selection. The file's mode is its only access control.
pub struct EgressSocket {
    listener: UnixListener,
    path: PathBuf,
}

impl EgressSocket {
    /// Binds the socket at `path`. It replaces a socket file that a crash left behind, but no other kind of file.
    pub fn bind(path: &Path) -> io::Result<Self> {
        Ok(Self { listener: socket_store::unix(path)?, path: path.into() })
    }

    /// Starts passing the socket's connections to `gateway`, until the drain.
    pub fn start(self, gateway: &Arc<Gateway>) {
        let shutdown = gateway.shutdown().clone();
        let stop = async move { shutdown.draining().await };
        gateway.serve_listener("egress socket", self.listener, stop, async |gateway, stream| {
            connection::serve(&gateway, ListenerKind::EgressSocket, UnixConnection::new(stream)).await;
        });
        gateway.shutdown().spawn_with_cleanup(remove_at_exit(self.path, gateway.shutdown().clone()));
    }
}

/// Removes the socket's file at the very end of the shutdown. Until then, clients can queue on the socket for a
/// successor that may still come.
async fn remove_at_exit(path: PathBuf, shutdown: Shutdown) {
    shutdown.aborted().await;
    handover::stop_offering();
    // A successor needs the file as well as the socket, whether it gets the socket from us or from systemd.
    let is_handed_over = SockAddr::unix(&path).is_ok_and(|address| socket_store::is_handed_over(&address));
    if !is_handed_over && !socket_store::is_available() {
        let _ = fs::remove_file(&path);
    }
}

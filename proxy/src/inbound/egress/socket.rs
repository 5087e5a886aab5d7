use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use hookway_base::{handover, sockets};
use socket2::SockAddr;
use tokio::net::UnixListener;

use crate::gateway::{Gateway, ListenerKind};
use crate::io::stream::UnixConnection;

/// The Unix socket for the API server's `cluster` egress selection. Its mode is all that guards it.
pub struct EgressSocket {
    listener: UnixListener,
    path: PathBuf,
}

impl EgressSocket {
    /// Takes the place of a socket that a crash left behind, but of nothing else.
    pub fn bind(path: &Path) -> io::Result<Self> {
        Ok(Self { listener: sockets::unix(path)?, path: path.into() })
    }

    /// Serves until the drain.
    pub fn start(self, gateway: &Arc<Gateway>) {
        let shutdown = gateway.shutdown().clone();
        let stop = async move { shutdown.draining().await };
        gateway.serve_listener("egress socket", self.listener, stop, async |gateway, stream| {
            super::serve(&gateway, ListenerKind::EgressSocket, UnixConnection::new(stream)).await;
        });
        // Until the very end, clients queue on the socket for a successor that may still come.
        let shutdown = gateway.shutdown().clone();
        gateway.shutdown().spawn_with_cleanup(async move {
            shutdown.cut().await;
            handover::stop_offering();
            // A successor needs the file as well as the socket.
            let is_handed_over = SockAddr::unix(&self.path).is_ok_and(|address| sockets::is_handed_over(&address));
            if !is_handed_over && !sockets::are_kept() {
                let _ = fs::remove_file(&self.path);
            }
        });
    }
}

//! Old names of released items, kept so that code which uses them still compiles.

use std::io;
use std::sync::Arc;

use hookway_base::Shutdown;

use crate::{Server, Sockets};

impl Server {
    #[deprecated(note = "use `serve_udp_and_tcp`")]
    pub fn serve(self: &Arc<Self>, sockets: Sockets) -> io::Result<()> {
        self.serve_udp_and_tcp(sockets, &Shutdown::default())
    }

    #[deprecated(note = "renamed to `serve_udp_and_tcp`")]
    pub fn serve_until_cut(self: &Arc<Self>, sockets: Sockets, shutdown: &Shutdown) -> io::Result<()> {
        self.serve_udp_and_tcp(sockets, shutdown)
    }
}

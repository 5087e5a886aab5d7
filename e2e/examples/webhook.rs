//! The lab's webhook as a program, for real pods: `webhook NAME CERTIFICATE KEY`, on port 9443.

use std::net::TcpListener;

use hookway_e2e::{Identity, Webhook};
use nix::sys::signal::{SigSet, Signal};

fn main() -> std::io::Result<()> {
    let [_, name, certificate_file, key_file] = std::env::args()
        .collect::<Vec<_>>()
        .try_into()
        .map_err(|_| std::io::Error::other("expected NAME CERTIFICATE KEY"))?;
    let stop = SigSet::from(Signal::SIGTERM);
    stop.thread_block()?;
    Webhook::start(&name, TcpListener::bind("0.0.0.0:9443")?, &Identity { certificate_file, key_file });
    stop.wait()?;
    // Its callers go on dialling until they have heard that it is stopping.
    Webhook::drain();
    std::thread::sleep(std::time::Duration::from_secs(3));
    Ok(())
}

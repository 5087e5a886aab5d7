//! The lab's webhook as a program, for real pods: `webhook NAME CERTIFICATE KEY`, on port 9443.

use std::net::TcpListener;

use hookway_e2e::{Identity, Webhook};

fn main() -> std::io::Result<()> {
    let [_, name, certificate_file, key_file] = Vec::from_iter(std::env::args())
        .try_into()
        .map_err(|_| std::io::Error::other("expected NAME CERTIFICATE KEY"))?;
    Webhook::start(&name, TcpListener::bind("0.0.0.0:9443")?, &Identity { certificate_file, key_file });
    loop {
        std::thread::park();
    }
}

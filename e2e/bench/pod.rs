//! The server behind every proxy. A client's first byte says what it wants.

use std::io::{self, Read, Write};
use std::process::ExitCode;
use std::sync::{Arc, LazyLock};

use hookway_base::net::accept::LimitedListener;
use hookway_e2e::{Host, Process, eventually, holds};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

pub(crate) const ADDRESS: &str = "10.244.1.7:9443";
/// Asks the pod to send the request back.
pub(crate) const ECHO: u8 = b'e';
/// Asks the pod to send bytes without end.
pub(crate) const FLOOD: u8 = b'f';
/// Asks the pod for the address at which it was dialled.
pub(crate) const WHERE: u8 = b'w';

/// Asks the pod whether it is still sending any flood. The answer is one byte.
const FLOODING: u8 = b'?';

/// Starts the pod, which listens on every address of `worker`.
pub(crate) fn start(worker: &Host) -> Process {
    let pod = crate::run::helper(worker, "pod");
    eventually("the pod", || worker.connect(ADDRESS));
    pod
}

/// Waits until the pod sends no flood. A proxy may go on reading one after its client has left, which would slow the
/// next measurement.
pub(crate) fn wait_for_floods_to_end() {
    let mut stream = std::net::TcpStream::connect(ADDRESS).unwrap();
    eventually("the floods to end", || {
        let mut answer = [FLOODING];
        stream.write_all(&answer).and_then(|()| stream.read_exact(&mut answer)).unwrap();
        holds(answer, |answer| *answer == [0])
    });
}

pub(crate) async fn serve() -> ExitCode {
    let listener = LimitedListener::new("pod", TcpListener::bind("0.0.0.0:9443").await.unwrap(), 20_000);
    listener
        .serve(std::future::pending(), |stream, permit| drop(tokio::spawn(async { (answer(stream).await, permit) })))
        .await;
    ExitCode::SUCCESS
}

async fn answer(mut stream: TcpStream) -> io::Result<()> {
    static BLOCK: LazyLock<Arc<[u8]>> = LazyLock::new(|| vec![FLOOD; 256 << 10].into());
    let mut request = [0; 2048];
    loop {
        let length = stream.read(&mut request).await?;
        match request[..length] {
            [] => return Ok(()),
            [FLOOD] => {
                let block = BLOCK.clone();
                loop {
                    stream.write_all(&block).await?;
                    tokio::task::yield_now().await;
                }
            }
            [FLOODING] => stream.write_u8((Arc::strong_count(&BLOCK) > 1).into()).await?,
            [WHERE] => stream.write_all(stream.local_addr()?.to_string().as_bytes()).await?,
            _ => stream.write_all(&request[..length]).await?,
        }
    }
}

use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::header::HOST;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::text::{describe_io_error, root_cause};

/// Sends one HTTP/1.1 request on `stream`, and reads its whole reply. The caller sets the deadline.
pub async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    request: hyper::Request<Bytes>,
) -> Result<hyper::Response<Bytes>, String> {
    let failed = |error: hyper::Error| root_cause(&error);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(failed)?;
    let replied = async move {
        let (head, body) = sender.send_request(request.map(Full::new)).await.map_err(failed)?.into_parts();
        let body = Limited::new(body, MAX_REPLY_BYTES).collect().await.map_err(|error| root_cause(&*error))?;
        Ok(hyper::Response::from_parts(head, body.to_bytes()))
    };
    tokio::pin!(replied);
    tokio::select! {
        reply = &mut replied => reply,
        _ = connection => replied.await,
    }
}

/// The JSON at `path` on a plain HTTP server, such as a running Hookway's admin server.
pub async fn get_json(address: SocketAddr, path: &str) -> Result<serde_json::Value, String> {
    let getting = async {
        let stream = TcpStream::connect(address).await.map_err(|error| describe_io_error(&error))?;
        let request = hyper::Request::get(path).header(HOST, address.to_string()).body(Bytes::new());
        let reply = exchange(stream, request.map_err(|error| error.to_string())?).await?;
        if !reply.status().is_success() {
            return Err(format!("it answered {}", reply.status()));
        }
        serde_json::from_slice(reply.body()).map_err(|_| "its answer is not JSON".into())
    };
    timeout(GET_TIMEOUT, getting).await.unwrap_or_else(|_| Err("it did not answer in time".into()))
}

const MAX_REPLY_BYTES: usize = 16 << 20;
const GET_TIMEOUT: Duration = Duration::from_secs(3);

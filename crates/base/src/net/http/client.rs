//! Making a single HTTP/1.1 request.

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

/// Sends one HTTP/1.1 request on `stream`, and reads the whole response, whose body may be up to 16 MiB.
///
/// There is no timeout, so the caller must apply one.
pub async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    request: hyper::Request<Bytes>,
) -> Result<hyper::Response<Bytes>, String> {
    let failed = |error: hyper::Error| root_cause(&error);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(failed)?;
    let read_response = async move {
        let response = sender.send_request(request.map(Full::new)).await.map_err(failed)?;
        let (head, body) = response.into_parts();
        let body = Limited::new(body, MAX_RESPONSE_BYTES).collect().await.map_err(|error| root_cause(&*error))?;
        Ok(hyper::Response::from_parts(head, body.to_bytes()))
    };
    tokio::pin!(read_response);
    // Polling `connection` does the I/O. If it ends first, the response or the error is already waiting.
    tokio::select! {
        response = &mut read_response => response,
        _ = connection => read_response.await,
    }
}

/// Fetches `path` from a plain HTTP server, such as Hookway's admin server, and parses it as JSON.
///
/// It gives up after 3 seconds. An error calls the server "it", so the caller must say which server was meant.
pub async fn get_json(address: SocketAddr, path: &str) -> Result<serde_json::Value, String> {
    let get = async {
        let stream = TcpStream::connect(address).await.map_err(|error| describe_io_error(&error))?;
        let request = hyper::Request::get(path).header(HOST, address.to_string()).body(Bytes::new());
        let request = request.map_err(|error| error.to_string())?;
        let response = exchange(stream, request).await?;
        if !response.status().is_success() {
            return Err(format!("it answered {}", response.status()));
        }
        serde_json::from_slice(response.body()).map_err(|_| "its answer is not JSON".into())
    };
    timeout(GET_TIMEOUT, get).await.unwrap_or_else(|_| Err("it did not answer in time".into()))
}

const MAX_RESPONSE_BYTES: usize = 16 << 20;
const GET_TIMEOUT: Duration = Duration::from_secs(3);

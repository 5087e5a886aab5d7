use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http_body_util::Full;
use hyper::StatusCode;
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tracing::debug;

use crate::lock;

pub type Request = hyper::Request<Incoming>;
pub type Response = hyper::Response<Full<Bytes>>;

/// Serves HTTP/1.1 or HTTP/2 on `stream`. After `idle` without a request, or once `stop` completes, requests in
/// flight are finished and the connection is closed.
pub async fn serve<F>(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    idle: Duration,
    stop: impl Future<Output = ()>,
    handle: impl Fn(Request) -> F,
) where
    F: Future<Output = Response> + Send + 'static,
{
    let (last_request, is_used) = (Mutex::new(Instant::now()), CancellationToken::new());
    let service = service_fn(|request| {
        *lock(&last_request) = Instant::now();
        is_used.cancel();
        let response = handle(request);
        async move { Ok::<_, Infallible>(response.await) }
    });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(None).max_buf_size(MAX_HEAD_BYTES);
    builder.http2().timer(TokioTimer::new()).max_concurrent_streams(MAX_STREAMS);
    // With a window for every stream at once, those that are not being read cannot hold up the rest.
    builder
        .http2()
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(STREAM_WINDOW * MAX_STREAMS);
    let connection = builder.serve_connection(TokioIo::new(stream), service);
    tokio::pin!(connection);

    // The timer is moved only when it fires, not for every request.
    let deadline = || *lock(&last_request) + idle;
    let quiet = async {
        while Instant::now() < deadline() {
            sleep_until(deadline()).await;
        }
    };
    let ending = async {
        tokio::select! {
            () = quiet => {}
            // A client that has only just connected would not retry its first request.
            _ = stop.then(|()| timeout(FIRST_REQUEST, is_used.cancelled())) => {}
        }
    };
    let result = tokio::select! {
        biased;
        result = &mut connection => result,
        () = ending => {
            connection.as_mut().graceful_shutdown();
            timeout(FINISH_TIMEOUT, connection).await.unwrap_or(Ok(()))
        }
    };
    if let Err(error) = result {
        debug!("an HTTP connection failed: {error}");
    }
}

pub fn text(status: StatusCode, body: impl Into<String>) -> Response {
    respond(status, "text/plain; charset=utf-8", body.into().into_bytes())
}

pub fn json(body: &serde_json::Value) -> Response {
    respond(StatusCode::OK, "application/json", serde_json::to_vec(body).unwrap_or_default())
}

pub fn respond(status: StatusCode, content_type: &'static str, body: Vec<u8>) -> Response {
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

/// The most bytes that HTTP/2 takes in for a request whose body is not being read.
pub const STREAM_WINDOW: u32 = 64 * 1024;
const MAX_HEAD_BYTES: usize = 64 * 1024;
const FIRST_REQUEST: Duration = Duration::from_millis(500);
const MAX_STREAMS: u32 = 250;
/// The longest that an API server waits for a webhook.
const FINISH_TIMEOUT: Duration = Duration::from_secs(30);

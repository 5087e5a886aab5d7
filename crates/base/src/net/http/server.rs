//! Serving HTTP on one connection, with an idle timeout and a graceful shutdown.

use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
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

/// A request whose body has not been read yet.
pub type Request = hyper::Request<Incoming>;
/// A response whose whole body is in memory.
pub type Response = hyper::Response<Full<Bytes>>;

/// Serves HTTP/1.1 or HTTP/2 on `stream`, and passes each request to `handle`.
///
/// After `idle_timeout` without a new request, or once `stop` completes, it finishes the requests in flight and closes
/// the connection.
pub async fn serve<F>(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    idle_timeout: Duration,
    stop: impl Future<Output = ()> + Send,
    handle: impl Fn(Request) -> F + Send + Sync,
) where
    F: Future<Output = Response> + Send + 'static,
{
    serve_boxed(Box::new(stream), idle_timeout, stop.boxed(), &|request| handle(request).boxed()).await;
}

/// Does the work of [`serve`] for any types. Every set of types compiles another copy of hyper's server and of h2.
pub(crate) async fn serve_generic<F>(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    idle_timeout: Duration,
    stop: impl Future<Output = ()>,
    handle: impl Fn(Request) -> F,
) where
    F: Future<Output = Response> + Send + 'static,
{
    let last_request = Mutex::new(Instant::now());
    let first_request = CancellationToken::new();
    let service = service_fn(|request| {
        *lock(&last_request) = Instant::now();
        first_request.cancel();
        let response = handle(request);
        async move { Ok::<_, Infallible>(response.await) }
    });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(None).max_buf_size(MAX_HEAD_BYTES);
    builder.http2().timer(TokioTimer::new()).max_concurrent_streams(MAX_STREAMS);
    // The connection's window covers every stream's window, so streams that are not being read cannot block the rest.
    builder
        .http2()
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(STREAM_WINDOW * MAX_STREAMS);
    let connection = builder.serve_connection(TokioIo::new(stream), service);
    tokio::pin!(connection);

    // The timer is set again only when it fires, which is cheaper than resetting it for every request.
    let deadline = || *lock(&last_request) + idle_timeout;
    let idle = async {
        while Instant::now() < deadline() {
            sleep_until(deadline()).await;
        }
    };
    let should_close = async {
        tokio::select! {
            () = idle => {}
            // A client does not retry the first request on a new connection, so give that request time to arrive.
            _ = stop.then(|()| timeout(FIRST_REQUEST_TIMEOUT, first_request.cancelled())) => {}
        }
    };
    let result = tokio::select! {
        biased;
        result = &mut connection => result,
        () = should_close => {
            connection.as_mut().graceful_shutdown();
            timeout(GRACEFUL_SHUTDOWN_TIMEOUT, connection).await.unwrap_or(Ok(()))
        }
    };
    if let Err(error) = result {
        debug!("an HTTP connection failed: {error}");
    }
}

/// Builds a plain text response.
pub fn text(status: StatusCode, body: impl Into<String>) -> Response {
    respond(status, "text/plain; charset=utf-8", body.into().into_bytes())
}

/// Builds a JSON response with status 200.
pub fn json(body: &serde_json::Value) -> Response {
    respond(StatusCode::OK, "application/json", serde_json::to_vec(body).unwrap_or_default())
}

/// Builds a response of any content type.
pub fn respond(status: StatusCode, content_type: &'static str, body: Vec<u8>) -> Response {
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

/// The one copy of [`serve_generic`] that all callers share. Returning a boxed future has it compiled in this crate.
fn serve_boxed<'a>(
    stream: Box<dyn AsyncStream>,
    idle_timeout: Duration,
    stop: BoxFuture<'a, ()>,
    handle: &'a (dyn Fn(Request) -> BoxFuture<'static, Response> + Sync),
) -> BoxFuture<'a, ()> {
    serve_generic(stream, idle_timeout, stop, handle).boxed()
}

trait AsyncStream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send> AsyncStream for S {}

/// The HTTP/2 flow-control window of each stream. At most this many bytes are buffered for a body that is not read.
pub const STREAM_WINDOW: u32 = 64 * 1024;

const MAX_HEAD_BYTES: usize = 64 * 1024;
const MAX_STREAMS: u32 = 250;
/// How long a stopping server waits for the first request on a connection that has not had one.
const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_millis(500);
/// How long requests in flight may take to finish. An API server never waits longer than this for a webhook.
const GRACEFUL_SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(30);

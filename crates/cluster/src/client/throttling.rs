//! Waiting out an API server that is shedding load, for commands that have no retry loop of their own.

use std::cell::Cell;
use std::time::Duration;

use hyper::header::RETRY_AFTER;
use hyper::{Request, Response, StatusCode};
use kube::Client;
use kube::client::Body;
use tokio::time::{Instant, sleep, timeout_at};

/// Wraps `client` so that it repeats a request which the server has told it to send later, as kubectl does.
pub(super) fn retrying(client: Client) -> Client {
    let namespace = client.default_namespace().to_owned();
    Client::new(tower::service_fn(move |request| send(client.clone(), request)), namespace)
}

/// Awaits `call` for at most `limit`, not counting the time for which the server has told it to wait.
pub(super) async fn timeout<T>(limit: Duration, call: impl Future<Output = T>) -> Option<T> {
    let deadline = Instant::now() + limit;
    let waiting = async {
        let mut call = std::pin::pin!(call);
        loop {
            let waited = TIME_WAITED.with(Cell::get);
            match timeout_at(deadline + waited, &mut call).await {
                Ok(output) => return Some(output),
                Err(_) if TIME_WAITED.with(Cell::get) == waited => return None,
                Err(_) => {}
            }
        }
    };
    TIME_WAITED.scope(Cell::default(), waiting).await
}

async fn send(client: Client, request: Request<Body>) -> kube::Result<Response<Body>> {
    let (head, body) = request.into_parts();
    let body = body.collect_bytes().await?;
    let mut retries = 0;
    let mut waited = Duration::ZERO;
    loop {
        let response = client.send(Request::from_parts(head.clone(), body.clone().into())).await?;
        let Some(delay) = retry_delay(&response).filter(|delay| retries < MAX_RETRIES && *delay <= MAX_WAIT - waited)
        else {
            return Ok(response);
        };
        drop(response);
        retries += 1;
        waited += delay;
        // This fails only outside `timeout`, where there is no deadline to move.
        let _ = TIME_WAITED.try_with(|total| total.set(total.get() + delay));
        sleep(delay).await;
    }
}

/// How long to wait before repeating the request, or `None` if `response` is final.
fn retry_delay<B>(response: &Response<B>) -> Option<Duration> {
    let seconds = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
    match response.status() {
        StatusCode::TOO_MANY_REQUESTS => Some(Duration::from_secs(seconds.unwrap_or(1))),
        status if status.is_server_error() => seconds.map(Duration::from_secs),
        _ => None,
    }
}

tokio::task_local! {
    /// The waits that the server has asked for within the current [`timeout`].
    static TIME_WAITED: Cell<Duration>;
}

const MAX_RETRIES: u32 = 10;
/// The longest that one request waits in all.
const MAX_WAIT: Duration = Duration::from_mins(2);

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends a request to a server that refuses it `refusals` times. Returns the last status and the seconds taken.
    async fn outcome(refusals: u32, status: u16, retry_after: &'static str) -> (Option<u16>, u64) {
        let mut requests = 0;
        let serve = move |request: Request<Body>| {
            requests += 1;
            let response = Response::builder().status(if requests > refusals { 200 } else { status });
            async move {
                assert_eq!(request.into_body().collect_bytes().await.unwrap(), "body");
                response.header(RETRY_AFTER, retry_after).body(Body::empty())
            }
        };
        let client = retrying(Client::new(tower::service_fn(serve), "default"));
        let start = Instant::now();
        let response = timeout(Duration::from_secs(15), client.send(Request::new(Vec::from("body").into()))).await;
        (response.map(|response| response.unwrap().status().as_u16()), start.elapsed().as_secs())
    }

    #[tokio::test(start_paused = true)]
    async fn a_request_waits_as_long_as_it_is_told_to_even_past_its_timeout() {
        assert_eq!(outcome(2, 429, "32").await, (Some(200), 64));
        assert_eq!(outcome(2, 429, "").await, (Some(200), 2));
        assert_eq!(outcome(1, 503, "3").await, (Some(200), 3));
    }

    #[tokio::test(start_paused = true)]
    async fn the_retries_and_the_wait_are_bounded() {
        assert_eq!(outcome(99, 429, "1").await, (Some(429), 10));
        assert_eq!(outcome(99, 429, "50").await, (Some(429), 100));
        assert_eq!(outcome(99, 429, "18446744073709551615").await, (Some(429), 0));
    }

    #[tokio::test(start_paused = true)]
    async fn other_errors_are_final() {
        assert_eq!(outcome(1, 500, "").await, (Some(500), 0));
        assert_eq!(outcome(1, 403, "1").await, (Some(403), 0));
    }

    #[tokio::test(start_paused = true)]
    async fn a_call_that_was_not_told_to_wait_times_out() {
        assert_eq!(timeout(Duration::from_secs(15), sleep(Duration::from_secs(16))).await, None);
    }
}

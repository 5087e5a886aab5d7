//! Tests of how the server divides its memory among reviews.

use std::net::SocketAddr;

use futures_util::future::join_all;
use http_body_util::Full;
use hyper::body::Bytes;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

const REVIEW: &str = r#"{"request": {"uid": "u"}}"#;

#[tokio::test]
async fn the_oldest_unfinished_review_is_evicted_for_new_ones() {
    let address = start().await;
    let oldest = post(address, 2, "{").await;
    let mut unfinished = Vec::new();
    for _ in 0..400 {
        unfinished.push(post(address, 8 << 20, &" ".repeat(63 << 10)).await);
    }
    assert_eq!(status(oldest).await, 503);
    assert_eq!(status(post_whole(address, REVIEW).await).await, 200);
}

#[tokio::test]
async fn announcing_a_size_reserves_no_memory() {
    let address = start().await;
    let mut announced = Vec::new();
    for _ in 0..100 {
        announced.push(post(address, 8 << 20, "{").await);
    }
    assert_eq!(status(post_whole(address, &padded(1 << 20)).await).await, 200);
}

#[tokio::test]
async fn a_large_review_that_stalls_is_refused_when_another_waits() {
    let address = start().await;
    let mut stalled = Vec::new();
    for _ in 0..4 {
        stalled.push(post(address, 7 << 20, &" ".repeat(100 << 10)).await);
    }
    assert_eq!(status(post_whole(address, &padded(4 << 20)).await).await, 200);
    let (first_refused, ..) = futures_util::future::select_all(stalled.into_iter().map(status).map(Box::pin)).await;
    assert_eq!(first_refused, 503);
}

#[tokio::test]
async fn large_reviews_that_wait_do_not_hold_up_the_others_on_their_connection() {
    let stream = TokioIo::new(TcpStream::connect(start().await).await.unwrap());
    stream.inner().set_nodelay(true).unwrap();
    let (sender, connection) = hyper::client::conn::http2::handshake(TokioExecutor::new(), stream).await.unwrap();
    tokio::spawn(connection);
    let review = Bytes::from(padded(256 << 10));
    let send = |_| {
        // Without a Content-Length, each reserves memory for the largest body allowed, so only three fit.
        let body = http_body_util::BodyExt::map_frame(Full::new(review.clone()), |frame| frame);
        let request = hyper::Request::post("http://injector/mutate").header("Content-Type", "application/json");
        sender.clone().send_request(request.body(body).unwrap())
    };
    for response in join_all((0..40).map(send)).await {
        assert_eq!(response.unwrap().status(), 200);
    }
}

#[tokio::test]
async fn the_number_of_values_in_a_review_is_limited() {
    let address = start().await;
    let dense = |items| format!(r#"{{"request": {{"object": {{"spec": {{"volumes": [{}0]}}}}}}}}"#, "0,".repeat(items));
    assert_eq!(status(post_whole(address, &dense(240_000)).await).await, 200);
    assert_eq!(status(post_whole(address, &dense(250_000)).await).await, 413);
}

#[tokio::test]
async fn the_memory_for_unread_replies_is_limited() {
    let address = start().await;
    let echoed = format!(r#"{{"request": {{"uid": "{}"}}}}"#, "u".repeat(7 << 20));
    let mut unread = Vec::new();
    let mut statuses = Vec::new();
    for _ in 0..3 {
        let mut stream = post_whole(address, &echoed).await;
        statuses.push(status(&mut stream).await);
        unread.push(stream);
    }
    assert_eq!(statuses, [200, 200, 503]);
}

async fn start() -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    socket2::SockRef::from(&listener).set_tcp_nodelay(true).unwrap();
    let address = listener.local_addr().unwrap();
    let policy = Policy::new(None, "t");
    Injector { definitions: Definitions::default(), policy, certs: None, client: None, as_tumblr: false }
        .start(listener, &Shutdown::default());
    address
}

fn padded(length: usize) -> String {
    REVIEW.to_owned() + &" ".repeat(length)
}

async fn post_whole(address: SocketAddr, review: &str) -> TcpStream {
    post(address, review.len(), review).await
}

/// Announces `length` bytes, and sends only `sent`.
async fn post(address: SocketAddr, length: usize, sent: &str) -> TcpStream {
    let mut stream = TcpStream::connect(address).await.unwrap();
    let head = format!("POST /mutate HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: {length}");
    // The write fails if the server refuses the review and closes the connection before all of it is sent.
    let _ = stream.write_all(format!("{head}\r\n\r\n{sent}").as_bytes()).await;
    stream
}

async fn status(mut stream: impl AsyncReadExt + Unpin) -> u16 {
    let mut line = [0; 12];
    stream.read_exact(&mut line).await.unwrap();
    String::from_utf8_lossy(&line[9..]).parse().unwrap()
}

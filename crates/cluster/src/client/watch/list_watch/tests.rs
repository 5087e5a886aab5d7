//! Tests of `list_and_watch` on a paused clock, against a fake API server whose responses each test scripts.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use futures_util::stream;
use http_body_util::StreamBody;
use hyper::body::{Bytes, Frame};
use hyper::{Request, Response, Version};
use k8s_openapi::api::core::v1::Node;
use kube::client::Body;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};

use super::*;

#[tokio::test(start_paused = true)]
async fn a_page_that_fails_is_asked_for_again() {
    let mut server = FakeServer::start();
    server.list().await.page(5, &["a"], "next");
    server.list().await.refuse(503, None, json!({}));
    drop(server.list().await);
    assert!(server.list().await.query.contains("continue=next"));
}

#[tokio::test(start_paused = true)]
async fn a_retry_waits_as_long_as_it_was_told_to_within_a_bound() {
    let in_details = json!({"details": {"retryAfterSeconds": 4}});
    for (header, status, seconds) in [(Some(7), json!({}), 7), (None, in_details, 4), (Some(9999), json!({}), 30)] {
        let mut server = FakeServer::start();
        server.list().await.refuse(429, header, status.clone());
        let refused_at = Instant::now();
        server.list().await.page(5, &[], "");
        assert_eq!(refused_at.elapsed().as_secs(), seconds);

        server.watch().await.refuse(429, header, status);
        let refused_at = Instant::now();
        server.watch().await;
        assert_eq!(refused_at.elapsed().as_secs(), seconds);
    }
}

#[tokio::test(start_paused = true)]
async fn a_list_whose_token_has_expired_starts_over_and_drops_what_has_gone() {
    let mut server = FakeServer::start();
    server.list().await.page(5, &["gone"], "next");
    server.list().await.refuse(410, None, json!({}));
    let again = server.list().await;
    assert!(!again.query.contains("continue"));
    again.page(9, &["kept"], "");
    assert_eq!(server.names().await, ["kept"]);
}

#[tokio::test(start_paused = true)]
async fn changes_are_followed_from_the_first_page() {
    let mut server = FakeServer::start();
    server.list().await.page(5, &["a"], "next");
    let watch = server.watch().await.accept(Version::HTTP_2);
    watch.event("DELETED", "a", 6);
    watch.event("ADDED", "b", 7);
    assert_eq!(server.names().await, ["b"]);
}

#[tokio::test(start_paused = true)]
async fn a_broken_watch_resumes_from_its_last_bookmark() {
    let (mut server, watch) = FakeServer::synced(Version::HTTP_2).await;
    watch.event("BOOKMARK", "", 8);
    watch.error(500);
    assert!(server.watch().await.query.contains("resourceVersion=8"));
}

#[tokio::test(start_paused = true)]
async fn a_watch_that_is_accepted_and_then_expires_never_counts_as_current() {
    let (mut server, watch) = FakeServer::synced(Version::HTTP_2).await;
    watch.error(500);
    let resumed = server.watch().await.accept(Version::HTTP_2);
    sleep(Duration::from_millis(100)).await;
    assert!(server.age().await.is_some());
    resumed.error(410);
    let list = server.list().await;
    assert!(server.age().await.is_some());
    list.page(9, &[], "");
    assert_eq!(server.age().await, None);
}

#[tokio::test(start_paused = true)]
async fn a_restore_of_etcd_is_found_by_the_list_that_follows_a_break() {
    let (mut server, watch) = FakeServer::synced(Version::HTTP_2).await;
    let broken_at = Instant::now();
    watch.error(500);
    let _waiting_for_the_future = server.watch().await.accept(Version::HTTP_2);
    server.list().await.page(2, &["restored"], "");
    let watch = server.watch().await.accept(Version::HTTP_2);
    watch.event("ADDED", "since", 3);
    assert_eq!(server.names().await, ["restored", "since"]);
    assert!(broken_at.elapsed() < Duration::from_secs(2));
}

#[tokio::test(start_paused = true)]
async fn an_event_that_cannot_be_decoded_is_skipped_by_a_new_list() {
    let (mut server, watch) = FakeServer::synced(Version::HTTP_2).await;
    watch.send("not JSON\n");
    server.list().await.page(9, &[], "");
    assert!(server.watch().await.query.contains("resourceVersion=9"));
}

#[tokio::test(start_paused = true)]
async fn watches_are_long_only_where_pings_show_that_they_are_alive() {
    for (version, expected) in [(Version::HTTP_2, 300..=600), (Version::HTTP_11, 25..=30)] {
        let (mut server, watch) = FakeServer::synced(version).await;
        sleep(Duration::from_secs(25)).await;
        drop(watch);
        let query = server.watch().await.query;
        let seconds = query.split('&').find_map(|pair| pair.strip_prefix("timeoutSeconds=")).unwrap();
        assert!(expected.contains(&seconds.parse::<u32>().unwrap()), "{query}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_silent_watch_without_pings_is_as_old_as_its_silence() {
    let (mut server, _silent) = FakeServer::synced(Version::HTTP_11).await;
    let _reopening = server.watch().await;
    assert_eq!(server.age().await.unwrap().as_secs(), 35);
}

#[tokio::test(start_paused = true)]
async fn the_data_ages_while_a_watch_is_slow_to_open() {
    let mut server = FakeServer::start();
    server.list().await.page(5, &[], "");
    let _unanswered = server.watch().await;
    sleep(Duration::from_secs(3)).await;
    assert_eq!(server.age().await.unwrap().as_secs(), 3);
}

#[tokio::test(start_paused = true)]
async fn watches_that_are_closed_at_once_are_not_reopened_in_a_spin() {
    let (mut server, watch) = FakeServer::synced(Version::HTTP_2).await;
    drop(watch);
    let started = Instant::now();
    for _ in 0..10 {
        server.watch().await.accept(Version::HTTP_2);
    }
    assert!(started.elapsed() > Duration::from_secs(10));
}

struct FakeServer {
    lists: mpsc::UnboundedReceiver<PendingRequest>,
    watches: mpsc::UnboundedReceiver<PendingRequest>,
    store: Arc<Mutex<FakeStore>>,
}

/// A request that waits for its response. Dropping it drops the connection.
struct PendingRequest {
    query: String,
    respond: oneshot::Sender<Response<mpsc::UnboundedReceiver<String>>>,
}

/// The body of a response, which ends when this is dropped.
struct ResponseBody(mpsc::UnboundedSender<String>);

#[derive(Default)]
struct FakeStore {
    names: BTreeSet<Key>,
    stale_since: Option<Instant>,
}

impl FakeServer {
    /// Starts a list and watch of Nodes, whose requests come to this server.
    fn start() -> Self {
        let (to_lists, lists) = mpsc::unbounded_channel();
        let (to_watches, watches) = mpsc::unbounded_channel();
        let serve = move |request: Request<Body>| {
            let query = request.uri().query().unwrap().to_owned();
            let queue = if query.contains("watch=true") { &to_watches } else { &to_lists };
            let (respond, response) = oneshot::channel();
            let _ = queue.send(PendingRequest { query, respond });
            async move {
                let frames = |mut texts: mpsc::UnboundedReceiver<String>| {
                    let texts = stream::poll_fn(move |context| texts.poll_recv(context));
                    StreamBody::new(texts.map(|text| Ok::<_, Infallible>(Frame::data(Bytes::from(text)))))
                };
                response.await.map(|response| response.map(frames))
            }
        };
        let client = Client::new(tower::service_fn(serve), "default");
        let store = Arc::<Mutex<FakeStore>>::default();
        tokio::spawn(list_and_watch(WatchSpec::of::<Node>(), client, Box::new(store.clone())));
        Self { lists, watches, store }
    }

    /// Starts as [`Self::start`] does, then lists `a` at version 5 and accepts the watch over this HTTP `version`.
    async fn synced(version: Version) -> (Self, ResponseBody) {
        let mut server = Self::start();
        server.list().await.page(5, &["a"], "");
        let watch = server.watch().await.accept(version);
        (server, watch)
    }

    async fn list(&mut self) -> PendingRequest {
        timeout(Duration::from_secs(60), self.lists.recv()).await.expect("a list").unwrap()
    }

    async fn watch(&mut self) -> PendingRequest {
        timeout(Duration::from_secs(60), self.watches.recv()).await.expect("a watch").unwrap()
    }

    async fn names(&self) -> Vec<String> {
        settle().await;
        self.store.lock().unwrap().names.iter().map(Key::to_string).collect()
    }

    async fn age(&self) -> Option<Duration> {
        settle().await;
        self.store.lock().unwrap().stale_since.map(|since| since.elapsed())
    }
}

/// Waits until every task is idle, which is when a paused clock moves.
async fn settle() {
    sleep(Duration::from_millis(1)).await;
}

impl PendingRequest {
    fn page(self, version: u64, names: &[&str], token: &str) {
        let items: Vec<_> = names.iter().map(|name| json!({"metadata": {"name": name}})).collect();
        let list = json!({"metadata": {"resourceVersion": version.to_string(), "continue": token}, "items": items});
        self.accept(Version::HTTP_11).send(&list.to_string());
    }

    fn refuse(self, code: u16, retry_after: Option<u32>, status: Value) {
        let mut head = Response::builder().status(code);
        if let Some(seconds) = retry_after {
            head = head.header("Retry-After", seconds);
        }
        self.answer(head).send(&status.to_string());
    }

    fn accept(self, version: Version) -> ResponseBody {
        self.answer(Response::builder().version(version))
    }

    fn answer(self, head: hyper::http::response::Builder) -> ResponseBody {
        let (sender, body) = mpsc::unbounded_channel();
        self.respond.send(head.body(body).unwrap()).unwrap();
        ResponseBody(sender)
    }
}

impl ResponseBody {
    fn event(&self, r#type: &str, name: &str, version: u64) {
        let object = json!({"metadata": {"name": name, "resourceVersion": version.to_string()}});
        self.send(&format!("{}\n", json!({"type": r#type, "object": object})));
    }

    fn error(&self, code: u16) {
        self.send(&format!("{}\n", json!({"type": "ERROR", "object": {"kind": "Status", "code": code}})));
    }

    /// Sends `text` in two frames, as a network may.
    fn send(&self, text: &str) {
        let (first, second) = text.split_at(text.len() / 2);
        self.0.send(first.into()).unwrap();
        self.0.send(second.into()).unwrap();
    }
}

impl Store for Arc<Mutex<FakeStore>> {
    fn key(&self, object: &RawObject) -> Key {
        Key::global(object.name())
    }

    fn apply(&mut self, key: Key, _: &RawObject) {
        self.lock().unwrap().names.insert(key);
    }

    fn delete(&mut self, key: Key) {
        self.lock().unwrap().names.remove(&key);
    }

    fn finish_list(&mut self, keep: &dyn Fn(&Key) -> bool) {
        self.lock().unwrap().names.retain(keep);
    }

    fn mark_current(&mut self) {
        self.lock().unwrap().stale_since = None;
    }

    fn mark_stale(&mut self, age: Duration) {
        self.lock().unwrap().stale_since.get_or_insert(Instant::now() - age);
    }

    fn report_error(&mut self, _: ApiError) {}
}

//! A watch that is resumed from its last resource version each time that its request ends.

use std::ops::RangeInclusive;
use std::pin::pin;
use std::time::Duration;

use futures_util::stream::{self, BoxStream, StreamExt};
use hookway_base::limits::Backoff;
use hookway_base::text::root_cause;
use http_body_util::BodyExt;
use hyper::Version;
use kube::Client;
use kube::api::WatchParams;
use kube::client::Body;
use serde::Deserialize;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout};

use super::object::{RawObject, ResourceVersion};
use super::request::{self, MAX_BACKOFF, RequestFailure};
use super::spec::WatchSpec;
use crate::client::error::{ApiError, ApiErrorKind};
use crate::client::transport;

/// A change to the watched objects, or to the state of the watch itself.
pub(super) enum WatchEvent {
    /// An object was added or modified.
    Apply(ResourceVersion, RawObject),
    Delete(ResourceVersion, RawObject),
    /// There are no further changes up to this version.
    Bookmark(ResourceVersion),
    /// The watch has stopped working, and last worked at `since`. There is no `error` if it is only slow to open.
    Interrupted {
        since: Instant,
        error: Option<ApiError>,
    },
    /// Changes are being received again after an interruption, and none was skipped.
    Resumed,
    /// The watch cannot go on, because the changes after `since` have expired or one of them cannot be decoded.
    /// This is the last event.
    Lost {
        since: Instant,
        error: ApiError,
    },
}

/// Watches the objects of `spec` for the changes after `version`. Dropping the stream ends the watch.
pub(super) fn events(spec: WatchSpec, client: Client, version: ResourceVersion) -> BoxStream<'static, WatchEvent> {
    let (sender, mut receiver) = mpsc::channel(1);
    let watcher = Watcher {
        resource: spec.rbac_name(),
        spec,
        client,
        events: sender,
        version,
        alive_at: Instant::now(),
        is_http2: false,
        is_interrupted: false,
    };
    // The watcher is not spawned. It is a part of the stream that yields nothing, so it runs as the stream is polled.
    let running = stream::once(watcher.run()).filter_map(async |()| None);
    stream::select(running, stream::poll_fn(move |context| receiver.poll_recv(context))).boxed()
}

struct Watcher {
    spec: WatchSpec,
    /// The resource's name, for errors.
    resource: String,
    client: Client,
    events: mpsc::Sender<WatchEvent>,
    /// The version from which the next request resumes.
    version: ResourceVersion,
    /// When the watch was last known to work.
    alive_at: Instant,
    /// Whether the last request went over HTTP/2, where PINGs detect a dead connection however long the watch is.
    is_http2: bool,
    /// Whether [`WatchEvent::Interrupted`] has been sent, and [`WatchEvent::Resumed`] has not yet followed.
    is_interrupted: bool,
}

/// One line of a watch's response.
#[derive(Deserialize)]
struct EventLine {
    r#type: EventType,
    object: RawObject,
}

#[derive(Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum EventType {
    Added,
    Modified,
    Deleted,
    Bookmark,
    Error,
}

impl Watcher {
    /// Makes one watch request after another, until the watch is lost.
    async fn run(mut self) {
        let mut backoff = Backoff::up_to(MAX_BACKOFF);
        loop {
            let started = Instant::now();
            let result = self.watch_once().await;
            if !self.is_interrupted && started.elapsed() > MAX_BACKOFF * 2 {
                backoff.reset();
            }
            match result {
                Ok(()) if started.elapsed() < GRACE_PERIOD => backoff.wait().await,
                Ok(()) => {}
                Err(failure) if matches!(failure.error.kind(), ApiErrorKind::Expired | ApiErrorKind::Unreadable) => {
                    self.emit(WatchEvent::Lost { since: self.alive_at, error: failure.error }).await;
                    return;
                }
                Err(failure) => {
                    self.is_interrupted = true;
                    let error = Some(failure.error.clone());
                    self.emit(WatchEvent::Interrupted { since: self.alive_at, error }).await;
                    failure.wait(&mut backoff).await;
                }
            }
        }
    }

    /// Makes one watch request, and reads its events. Returns `Ok` when the API server ends the response normally.
    async fn watch_once(&mut self) -> Result<(), RequestFailure> {
        let is_long = self.is_http2 && !self.spec.has_short_watches;
        let timeout_seconds = fastrand::u32(if is_long { LONG_WATCH_SECONDS } else { SHORT_WATCH_SECONDS });
        let body = self.open(timeout_seconds).await?;
        let opened_at = Instant::now();
        let opened_version = self.version;
        // Even if a long watch was requested, the response may have come over HTTP/1.1, which has no PINGs.
        let idle_seconds = if self.is_http2 { timeout_seconds } else { *SHORT_WATCH_SECONDS.end() };
        self.read_events(body, Duration::from_secs(idle_seconds.into()) + IDLE_MARGIN).await?;
        if self.version == opened_version && opened_at.elapsed() < GRACE_PERIOD {
            return Err(self.unanswered("the watch was closed at once"));
        }
        self.mark_alive().await;
        Ok(())
    }

    /// Sends the request and waits for the response's headers. If they are slow, the watch counts as interrupted.
    async fn open(&mut self, timeout_seconds: u32) -> Result<Body, RequestFailure> {
        let params = WatchParams {
            label_selector: self.spec.label_selector.clone(),
            field_selector: self.spec.field_selector.clone(),
            timeout: Some(timeout_seconds),
            ..WatchParams::default()
        };
        let request = self.spec.requests().watch(&params, &self.version.to_string()).map(transport::mark_as_watch);
        let mut sending = pin!(timeout(OPEN_TIMEOUT, request::send(&self.client, "watch", &self.resource, request)));
        let sent = match timeout(GRACE_PERIOD, &mut sending).await {
            Ok(sent) => sent,
            Err(_) => {
                self.is_interrupted = true;
                self.emit(WatchEvent::Interrupted { since: self.alive_at, error: None }).await;
                sending.await
            }
        };
        let response = sent.map_err(|_| self.unanswered("timed out"))??;
        self.is_http2 = response.version() == Version::HTTP_2;
        Ok(response.into_body())
    }

    /// Reads events, one from each line, until the response ends or is silent for `idle_timeout`.
    async fn read_events(&mut self, mut body: Body, idle_timeout: Duration) -> Result<(), RequestFailure> {
        let mut line = Vec::new();
        loop {
            // The API server also accepts a watch that it cannot resume, and says so in the first event. An
            // interruption is therefore over only after a good event, or after a grace period with no error.
            let read_timeout = if self.is_interrupted { GRACE_PERIOD } else { idle_timeout };
            let data = match timeout(read_timeout, body.frame()).await {
                Ok(Some(Ok(frame))) => frame.into_data().unwrap_or_default(),
                Ok(None) => return Ok(()),
                Ok(Some(Err(error))) => {
                    self.count_pings_as_alive();
                    return Err(self.unanswered(&root_cause(&error)));
                }
                Err(_) if self.is_interrupted => {
                    self.mark_alive().await;
                    continue;
                }
                Err(_) => return Err(self.unanswered("the watch went silent")),
            };
            for piece in data.split_inclusive(|byte| *byte == b'\n') {
                line.extend_from_slice(piece);
                if line.len() > MAX_EVENT_BYTES {
                    return Err(self.unreadable("an event is larger than 32 MiB"));
                }
                if line.ends_with(b"\n") {
                    self.handle_line(&std::mem::take(&mut line)).await?;
                }
            }
        }
    }

    async fn handle_line(&mut self, line: &[u8]) -> Result<(), RequestFailure> {
        let EventLine { r#type, object } =
            serde_json::from_slice(line).map_err(|error| self.unreadable(&error.to_string()))?;
        if let EventType::Error = r#type {
            self.count_pings_as_alive();
            let status = serde_json::from_str(object.json()).unwrap_or_default();
            return Err(RequestFailure::from_status("watch", &self.resource, status));
        }
        self.version = object.resource_version().ok_or_else(|| self.unreadable("an event has no resource version"))?;
        let event = match r#type {
            EventType::Added | EventType::Modified => WatchEvent::Apply(self.version, object),
            EventType::Deleted => WatchEvent::Delete(self.version, object),
            _ => WatchEvent::Bookmark(self.version),
        };
        self.emit(event).await;
        self.mark_alive().await;
        Ok(())
    }

    /// Records that the watch works now, which ends any interruption.
    async fn mark_alive(&mut self) {
        self.alive_at = Instant::now();
        if self.is_interrupted {
            self.is_interrupted = false;
            self.emit(WatchEvent::Resumed).await;
        }
    }

    /// Advances `alive_at` for a watch that has just failed. Even if it had no events for minutes, it was alive for as
    /// long as its PINGs were answered, and its data is no older than that.
    fn count_pings_as_alive(&mut self) {
        if self.is_http2
            && !self.is_interrupted
            && let Some(answered_at) = Instant::now().checked_sub(transport::MAX_DETECTION_DELAY)
        {
            self.alive_at = self.alive_at.max(answered_at);
        }
    }

    async fn emit(&self, event: WatchEvent) {
        // This cannot fail: the receiver is in the same stream as this watcher, so both are dropped together.
        let _ = self.events.send(event).await;
    }

    fn unanswered(&self, reason: &str) -> RequestFailure {
        ApiError::unanswered("watch", &self.resource, reason).into()
    }

    fn unreadable(&self, problem: &str) -> RequestFailure {
        ApiError::unreadable(&self.resource, problem).into()
    }
}

/// The range of `timeoutSeconds` for a watch over HTTP/2. It is the one that client-go uses.
const LONG_WATCH_SECONDS: RangeInclusive<u32> = 300..=600;
/// The range of `timeoutSeconds` without PINGs, where only the end of a quiet watch shows that it was alive.
const SHORT_WATCH_SECONDS: RangeInclusive<u32> = 25..=30;
/// How long a watch may stay silent beyond the time at which the API server should have ended it.
const IDLE_MARGIN: Duration = Duration::from_secs(5);
const OPEN_TIMEOUT: Duration = Duration::from_secs(15);
/// A healthy watch opens within this time, and then stays open for longer than this time.
const GRACE_PERIOD: Duration = Duration::from_secs(1);
const MAX_EVENT_BYTES: usize = 32 << 20;

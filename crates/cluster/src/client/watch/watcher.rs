//! One watch, resumed from its last resource version each time that it ends.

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
use super::request::{self, Failure};
use super::{LONGEST_BACKOFF, WatchSpec};
use crate::api::{ApiError, ApiErrorKind};
use crate::client::transport;

pub(super) enum Event {
    Apply(ResourceVersion, RawObject),
    Delete(ResourceVersion, RawObject),
    Bookmark(ResourceVersion),
    /// Changes have not been followed since then. There is no error if a watch is only slow to open.
    Interrupted(Instant, Option<ApiError>),
    /// Changes are being followed again, and none was skipped.
    Resumed,
    /// The changes since then have expired, or one of them cannot be read. This is the last event.
    Lost(Instant, ApiError),
}

/// What happens to `collection` after `version`.
pub(super) fn events(spec: WatchSpec, client: Client, version: ResourceVersion) -> BoxStream<'static, Event> {
    let (sender, mut receiver) = mpsc::channel(1);
    let watcher = Watcher {
        resource: spec.rbac_name(),
        spec,
        client,
        events: sender,
        version,
        heard_at: Instant::now(),
        is_pinged: false,
        is_interrupted: false,
    };
    // The watcher runs only as the stream is polled, and ends with it.
    let running = stream::once(watcher.run()).filter_map(async |()| None);
    stream::select(running, stream::poll_fn(move |context| receiver.poll_recv(context))).boxed()
}

struct Watcher {
    spec: WatchSpec,
    resource: String,
    client: Client,
    events: mpsc::Sender<Event>,
    version: ResourceVersion,
    /// When the watch was last known to work.
    heard_at: Instant,
    /// Whether the last watch was over HTTP/2, whose pings find a dead one however long it is.
    is_pinged: bool,
    is_interrupted: bool,
}

#[derive(Deserialize)]
struct WatchEvent {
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
    async fn run(mut self) {
        let mut backoff = Backoff::up_to(LONGEST_BACKOFF);
        loop {
            let started = Instant::now();
            let result = self.watch().await;
            if !self.is_interrupted && started.elapsed() > LONGEST_BACKOFF * 2 {
                backoff.reset();
            }
            match result {
                Ok(()) if started.elapsed() < GRACE => backoff.wait().await,
                Ok(()) => {}
                Err(failure)
                    if failure.error.kind() == ApiErrorKind::Expired
                        || failure.error.kind() == ApiErrorKind::Unreadable =>
                {
                    return self.emit(Event::Lost(self.heard_at, failure.error)).await;
                }
                Err(failure) => {
                    self.is_interrupted = true;
                    self.emit(Event::Interrupted(self.heard_at, Some(failure.error.clone()))).await;
                    failure.wait(&mut backoff).await;
                }
            }
        }
    }

    /// Makes one request. Returns `Ok` when the API server ends it.
    async fn watch(&mut self) -> Result<(), Failure> {
        let is_long = self.is_pinged && !self.spec.has_short_watches;
        let seconds = fastrand::u32(if is_long { LONG_WATCH_SECONDS } else { SHORT_WATCH_SECONDS });
        let body = self.open(seconds).await?;
        let opened_at = Instant::now();
        let version = self.version;
        let longest_silence = if self.is_pinged { seconds } else { *SHORT_WATCH_SECONDS.end() };
        self.read(body, Duration::from_secs(longest_silence.into()) + SILENCE_MARGIN).await?;
        if self.version == version && opened_at.elapsed() < GRACE {
            return Err(self.unanswered("the watch was closed at once"));
        }
        self.heard().await;
        Ok(())
    }

    async fn open(&mut self, seconds: u32) -> Result<Body, Failure> {
        let params = WatchParams {
            label_selector: self.spec.label_selector.clone(),
            field_selector: self.spec.field_selector.clone(),
            timeout: Some(seconds),
            ..WatchParams::default()
        };
        let request = self.spec.requests().watch(&params, &self.version.to_string()).map(transport::as_watch);
        let mut sending = pin!(timeout(OPEN_TIMEOUT, request::send(&self.client, "watch", &self.resource, request)));
        let sent = match timeout(GRACE, &mut sending).await {
            Ok(sent) => sent,
            Err(_) => {
                self.is_interrupted = true;
                self.emit(Event::Interrupted(self.heard_at, None)).await;
                sending.await
            }
        };
        let response = sent.map_err(|_| ApiError::timed_out("watch", &self.resource))??;
        self.is_pinged = response.version() == Version::HTTP_2;
        Ok(response.into_body())
    }

    /// Reads events, one on each line, until the response ends.
    async fn read(&mut self, mut body: Body, longest_silence: Duration) -> Result<(), Failure> {
        let mut line = Vec::new();
        loop {
            // A watch that cannot be resumed is accepted too, and says so in its first event.
            let patience = if self.is_interrupted { GRACE } else { longest_silence };
            let data = match timeout(patience, body.frame()).await {
                Ok(Some(Ok(frame))) => frame.into_data().unwrap_or_default(),
                Ok(None) => return Ok(()),
                Ok(Some(Err(error))) => {
                    self.credit_pings();
                    return Err(self.unanswered(&root_cause(&error)));
                }
                Err(_) if self.is_interrupted => {
                    self.heard().await;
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
                    self.take(&std::mem::take(&mut line)).await?;
                }
            }
        }
    }

    async fn take(&mut self, line: &[u8]) -> Result<(), Failure> {
        let WatchEvent { r#type, object } =
            serde_json::from_slice(line).map_err(|error| self.unreadable(&error.to_string()))?;
        let version = object.resource_version().ok_or_else(|| self.unreadable("an event has no resource version"));
        let (version, event) = match r#type {
            EventType::Added | EventType::Modified => version.map(|at| (at, Event::Apply(at, object)))?,
            EventType::Deleted => version.map(|at| (at, Event::Delete(at, object)))?,
            EventType::Bookmark => version.map(|at| (at, Event::Bookmark(at)))?,
            EventType::Error => {
                self.credit_pings();
                let status = serde_json::from_str(object.json()).unwrap_or_default();
                return Err(Failure::of_status("watch", &self.resource, status));
            }
        };
        self.version = version;
        self.emit(event).await;
        self.heard().await;
        Ok(())
    }

    async fn heard(&mut self) {
        self.heard_at = Instant::now();
        if std::mem::take(&mut self.is_interrupted) {
            self.emit(Event::Resumed).await;
        }
    }

    /// Notes that a quiet watch, which has just failed, was alive for as long as its pings were answered.
    fn credit_pings(&mut self) {
        if self.is_pinged
            && !self.is_interrupted
            && let Some(answered_at) = Instant::now().checked_sub(transport::LONGEST_UNNOTICED)
        {
            self.heard_at = self.heard_at.max(answered_at);
        }
    }

    async fn emit(&self, event: Event) {
        // The receiver is in the same stream as this watcher, and so cannot go first.
        let _ = self.events.send(event).await;
    }

    fn unanswered(&self, why: &str) -> Failure {
        ApiError::unanswered(ApiErrorKind::Unreachable, "watch", &self.resource, why).into()
    }

    fn unreadable(&self, problem: &str) -> Failure {
        ApiError::unreadable(&self.resource, problem).into()
    }
}

/// As in client-go.
const LONG_WATCH_SECONDS: RangeInclusive<u32> = 300..=600;
/// Without pings, only the end of a quiet watch shows that it was alive.
const SHORT_WATCH_SECONDS: RangeInclusive<u32> = 25..=30;
const SILENCE_MARGIN: Duration = Duration::from_secs(5);
const OPEN_TIMEOUT: Duration = Duration::from_secs(15);
/// A watch that works opens within this, and stays open for longer.
const GRACE: Duration = Duration::from_secs(1);
const MAX_EVENT_BYTES: usize = 32 << 20;

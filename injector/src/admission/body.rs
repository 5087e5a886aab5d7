//! Reading a review's bytes, within bounds.

use std::time::Duration;

use hookway_base::net::http::{Request, STREAM_WINDOW};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Bytes, Incoming};
use hyper::header::CONTENT_TYPE;
use hyper::{StatusCode, Version};
use memmap2::MmapMut;
use tokio::time::{Instant, timeout_at};

use super::memory::{MemoryPermit, RequestReservation, ReviewMemory};

pub(crate) type HttpError = (StatusCode, String);

/// The JSON of a review.
pub(crate) struct ReviewBody {
    storage: BodyStorage,
    /// No fewer than the values in it.
    values: usize,
}

enum BodyStorage {
    Small(Vec<u8>),
    /// In a mapping of its own, which goes back to the kernel on drop. malloc would keep it, and in pieces.
    Large {
        mapping: MmapMut,
        length: usize,
        _room: MemoryPermit,
    },
}

impl ReviewBody {
    /// A small review counts only as it arrives, so a client cannot take up room by announcing a size. The rest of a
    /// large one is left unread until there is room for all of it.
    pub(crate) async fn read(
        request: Request,
        room: &ReviewMemory,
        arrival: &RequestReservation,
    ) -> Result<Self, HttpError> {
        let largest = check_head(&request)?;
        // What its connection takes in for it while it is not being read.
        let unread = if request.version() == Version::HTTP_2 { STREAM_WINDOW as usize } else { 0 };
        let mut frames = BodyFrames { incoming: request.into_body(), values: 0 };
        let mut start = Vec::new();
        loop {
            arrival.holds(BYTES_PER_REQUEST + start.capacity());
            let Some(data) = frames.next().await? else {
                return Ok(Self { storage: BodyStorage::Small(start), values: frames.values });
            };
            if start.len() + data.len() > LARGEST_SMALL_BODY {
                start.reserve_exact(data.len());
                start.extend_from_slice(&data);
                break;
            }
            start.extend_from_slice(&data);
        }
        arrival.holds(BYTES_PER_REQUEST + unread + start.capacity());
        let permit = room.for_large_body(arrival, largest).await;
        let mut mapping = MmapMut::map_anon(largest)
            .map_err(|error| (StatusCode::SERVICE_UNAVAILABLE, format!("no memory for the review: {error}")))?;
        let length = read_rest(start.into(), &mut frames, &mut mapping, room).await?;
        Ok(Self { storage: BodyStorage::Large { mapping, length, _room: permit }, values: frames.values })
    }

    pub(crate) fn json(&self) -> &[u8] {
        match &self.storage {
            BodyStorage::Small(bytes) => bytes,
            BodyStorage::Large { mapping, length, .. } => &mapping[..*length],
        }
    }

    /// The most that one parsed copy can take. A string with escapes is built in a buffer of its own first.
    pub(crate) fn parsed_size(&self) -> usize {
        self.json().len() * 2 + self.values * BYTES_PER_VALUE
    }
}

/// Returns the most bytes that the body can have.
fn check_head(request: &Request) -> Result<usize, HttpError> {
    let largest = match request.body().size_hint().upper() {
        Some(0) => return Err((StatusCode::BAD_REQUEST, "the request has no body".into())),
        Some(size) => usize::try_from(size).ok().filter(|size| *size <= MAX_BYTES).ok_or_else(too_large)?,
        None => MAX_BYTES,
    };
    let content_type = request.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
    if content_type.is_none_or(|found| !found.trim().eq_ignore_ascii_case("application/json")) {
        return Err((StatusCode::UNSUPPORTED_MEDIA_TYPE, "a review's Content-Type is application/json".into()));
    }
    Ok(largest)
}

/// Fills `buffer` with `start` and all that follows, and returns the length. A client that stalls may not keep others
/// waiting.
async fn read_rest(
    start: Bytes,
    frames: &mut BodyFrames,
    buffer: &mut [u8],
    room: &ReviewMemory,
) -> Result<usize, HttpError> {
    let mut data = start;
    let mut length = 0;
    let mut due = ReadDeadline::after(0);
    loop {
        buffer.get_mut(length..length + data.len()).ok_or_else(too_large)?.copy_from_slice(&data);
        length += data.len();
        if length >= due.length {
            due = ReadDeadline::after(length);
        }
        data = match timeout_at(due.at, frames.next()).await {
            Ok(next) => match next? {
                Some(data) => data,
                None => return Ok(length),
            },
            Err(_) if room.is_full_of_large_bodies() => return Err((StatusCode::SERVICE_UNAVAILABLE, STALLED.into())),
            Err(_) => {
                due = ReadDeadline::after(length);
                Bytes::new()
            }
        };
    }
}

/// How much of a large body must have arrived, and by when.
struct ReadDeadline {
    length: usize,
    at: Instant,
}

impl ReadDeadline {
    fn after(length: usize) -> Self {
        Self { length: length + LEAST_BYTES_PER_SECOND, at: Instant::now() + Duration::from_secs(1) }
    }
}

struct BodyFrames {
    incoming: Incoming,
    values: usize,
}

impl BodyFrames {
    /// The next bytes, or `None` at the end. Cancelling it loses nothing.
    async fn next(&mut self) -> Result<Option<Bytes>, HttpError> {
        let Some(frame) = self.incoming.frame().await else { return Ok(None) };
        let frame = frame.map_err(|error| (StatusCode::BAD_REQUEST, format!("cannot read the review: {error}")))?;
        let data = frame.into_data().unwrap_or_default();
        self.values += most_values_in(&data);
        if self.values > MAX_VALUES {
            return Err((StatusCode::PAYLOAD_TOO_LARGE, format!("a review may have {MAX_VALUES} commas and brackets")));
        }
        Ok(Some(data))
    }
}

fn too_large() -> HttpError {
    (StatusCode::PAYLOAD_TOO_LARGE, format!("a review may be {} MiB", MAX_BYTES >> 20))
}

/// Two bytes of JSON can take a hundred times that once parsed. Sums that fit a byte let the compiler vectorise this.
fn most_values_in(json: &[u8]) -> usize {
    let in_chunk = |chunk: &[u8]| chunk.iter().map(|byte| u8::from(matches!(byte, b',' | b'[' | b'{'))).sum::<u8>();
    json.chunks(128).map(|chunk| usize::from(in_chunk(chunk))).sum()
}

/// The API server takes objects of up to 3 MiB, and a review can hold two.
const MAX_BYTES: usize = 8 << 20;
const LARGEST_SMALL_BODY: usize = 64 << 10;
/// A real pod has one in every twenty bytes or so, and etcd stores 1.5 MiB.
const MAX_VALUES: usize = 250_000;
/// For the dearest value, which is an object with one key.
const BYTES_PER_VALUE: usize = 512;
/// For its task and its head.
const BYTES_PER_REQUEST: usize = 24 << 10;
const LEAST_BYTES_PER_SECOND: usize = 256 << 10;
const STALLED: &str = "the review was arriving too slowly while others waited for its room; try again";

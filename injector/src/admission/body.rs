//! Reading the body of a review within the limits on its size and on memory.

use std::time::Duration;

use hookway_base::net::http::{Request, STREAM_WINDOW};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Bytes, Incoming};
use hyper::header::CONTENT_TYPE;
use hyper::{StatusCode, Version};
use memmap2::MmapMut;
use tokio::time::{Instant, timeout_at};

use super::error::HttpError;
use super::memory::{MemoryPermit, RequestReservation, ReviewMemory};

/// The JSON text of a review, read to its end.
pub(super) struct ReviewBody {
    storage: BodyStorage,
    /// An upper bound on the number of JSON values in the text.
    max_values: usize,
}

impl ReviewBody {
    /// Reads the body of `request`.
    ///
    /// A small body is charged to `reservation` only as it arrives, so a client cannot use up the budget by merely
    /// announcing a size. Once a body turns out to be large, the rest is left unread until there is memory for all of
    /// it.
    pub(super) async fn read(
        request: Request,
        memory: &ReviewMemory,
        reservation: &RequestReservation,
    ) -> Result<Self, HttpError> {
        let max_length = max_body_length(&request)?;
        check_content_type(&request)?;
        // An HTTP/2 connection buffers up to one flow control window for a stream that is not being read.
        let buffered_by_connection = if request.version() == Version::HTTP_2 { STREAM_WINDOW as usize } else { 0 };
        let mut frames = BodyFrames { incoming: request.into_body(), max_values: 0 };

        let mut received = Vec::new();
        loop {
            reservation.resize(BYTES_PER_REQUEST + received.capacity());
            let Some(data) = frames.next().await? else {
                return Ok(Self { storage: BodyStorage::Small(received), max_values: frames.max_values });
            };
            if received.len() + data.len() > LARGEST_SMALL_BODY {
                received.reserve_exact(data.len());
                received.extend_from_slice(&data);
                break;
            }
            received.extend_from_slice(&data);
        }

        reservation.resize(BYTES_PER_REQUEST + buffered_by_connection + received.capacity());
        let permit = memory.acquire_for_large_body(reservation, max_length).await;
        let mut mapping = MmapMut::map_anon(max_length).map_err(|error| {
            HttpError::new(StatusCode::SERVICE_UNAVAILABLE, format!("no memory for the review: {error}"))
        })?;
        let length = read_large_body(received.into(), &mut frames, &mut mapping, memory).await?;
        Ok(Self { storage: BodyStorage::Large { mapping, length, _permit: permit }, max_values: frames.max_values })
    }

    pub(super) fn json(&self) -> &[u8] {
        match &self.storage {
            BodyStorage::Small(bytes) => bytes,
            BodyStorage::Large { mapping, length, .. } => &mapping[..*length],
        }
    }

    /// An upper bound on the memory that one parsed copy of the review takes.
    ///
    /// The text counts twice, because the parser builds a string with escapes in a scratch buffer first.
    pub(super) fn parsed_size(&self) -> usize {
        self.json().len() * 2 + self.max_values * BYTES_PER_VALUE
    }
}

enum BodyStorage {
    Small(Vec<u8>),
    /// An anonymous mapping returns to the kernel when it is dropped. malloc would keep the memory, and fragment it.
    Large {
        mapping: MmapMut,
        length: usize,
        _permit: MemoryPermit,
    },
}

/// Returns the length that the request announces, or the largest allowed if it announces none.
fn max_body_length(request: &Request) -> Result<usize, HttpError> {
    match request.body().size_hint().upper() {
        Some(0) => Err(HttpError::new(StatusCode::BAD_REQUEST, "the request has no body")),
        Some(length) if length > MAX_BODY_BYTES as u64 => Err(too_large()),
        Some(length) => Ok(length as usize),
        None => Ok(MAX_BODY_BYTES),
    }
}

fn check_content_type(request: &Request) -> Result<(), HttpError> {
    let media_type = request.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
    if media_type.is_none_or(|found| !found.trim().eq_ignore_ascii_case("application/json")) {
        return Err(HttpError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "a review's Content-Type is application/json"));
    }
    Ok(())
}

/// Fills `buffer` with the bytes `received` so far and the rest of the body, and returns the total length.
///
/// A client that sends too slowly is refused, but only if other reviews are waiting for the memory that it has.
async fn read_large_body(
    received: Bytes,
    frames: &mut BodyFrames,
    buffer: &mut [u8],
    memory: &ReviewMemory,
) -> Result<usize, HttpError> {
    let mut data = received;
    let mut length = 0;
    let mut deadline = ReadDeadline::after(0);
    loop {
        buffer.get_mut(length..length + data.len()).ok_or_else(too_large)?.copy_from_slice(&data);
        length += data.len();
        if length >= deadline.length {
            deadline = ReadDeadline::after(length);
        }
        data = match timeout_at(deadline.at, frames.next()).await {
            Ok(next) => match next? {
                Some(data) => data,
                None => return Ok(length),
            },
            Err(_) if memory.is_full_of_large_bodies() => {
                return Err(HttpError::new(StatusCode::SERVICE_UNAVAILABLE, STALLED_MESSAGE));
            }
            Err(_) => {
                deadline = ReadDeadline::after(length);
                Bytes::new()
            }
        };
    }
}

/// The time by which a large body must have reached a given length.
struct ReadDeadline {
    length: usize,
    at: Instant,
}

impl ReadDeadline {
    /// The next deadline for a body of which `length` bytes have arrived.
    fn after(length: usize) -> Self {
        Self { length: length + MIN_BYTES_PER_SECOND, at: Instant::now() + Duration::from_secs(1) }
    }
}

/// The data frames of a body, with a running bound on the number of JSON values in them.
struct BodyFrames {
    incoming: Incoming,
    max_values: usize,
}

impl BodyFrames {
    /// Returns the next bytes, or `None` at the end of the body. This is cancel safe.
    async fn next(&mut self) -> Result<Option<Bytes>, HttpError> {
        let Some(frame) = self.incoming.frame().await else { return Ok(None) };
        let frame = frame
            .map_err(|error| HttpError::new(StatusCode::BAD_REQUEST, format!("cannot read the review: {error}")))?;
        let data = frame.into_data().unwrap_or_default();
        self.max_values += max_values_in(&data);
        if self.max_values > MAX_VALUES {
            let message = format!("a review may have {MAX_VALUES} commas and brackets");
            return Err(HttpError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        Ok(Some(data))
    }
}

fn too_large() -> HttpError {
    HttpError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("a review may be {} MiB", MAX_BODY_BYTES >> 20))
}

/// Counts the commas and opening brackets in `json`, which bound the number of values in it.
///
/// The length alone is no bound on memory, because two bytes of JSON can take a hundred times that once parsed.
fn max_values_in(json: &[u8]) -> usize {
    // memchr counts a single byte with SIMD, whether or not the compiler would vectorize a plain loop.
    b",[{".iter().map(|byte| memchr::memchr_iter(*byte, json).count()).sum()
}

/// The API server accepts objects of up to 3 MiB, and a review can hold two of them.
const MAX_BODY_BYTES: usize = 8 << 20;
const LARGEST_SMALL_BODY: usize = 64 << 10;
/// A real pod has about one value in every twenty bytes, and etcd stores objects of up to 1.5 MiB.
const MAX_VALUES: usize = 250_000;
/// The memory that the most expensive kind of value takes, which is an object with one key.
const BYTES_PER_VALUE: usize = 512;
/// The memory that a request's task and headers take.
const BYTES_PER_REQUEST: usize = 24 << 10;
const MIN_BYTES_PER_SECOND: usize = 256 << 10;
const STALLED_MESSAGE: &str = "the review was arriving too slowly while others were waiting for memory; try again";

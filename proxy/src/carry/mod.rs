//! Passing bytes both ways, and with them how each half ended.

mod calls;
mod ending;

use std::io;
use std::pin::pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{Either, select};
use hookway_base::lock;
use tokio::net::TcpStream;
use tokio::task::yield_now;
use tokio::time::{sleep, timeout};

use self::calls::CallTracker;
pub(crate) use self::calls::Urgency;
#[cfg(test)]
pub(crate) use self::calls::client_hello;
pub(crate) use self::ending::EndRequests;
use crate::access::{Meter, Traffic};
use crate::stream::{Pipe, Sink, Source, Stream};

/// How one connection is carried.
pub(crate) struct Relay<'a> {
    pub(crate) traffic: &'a Traffic,
    /// A half-closed connection is ended once nothing has moved for this long.
    pub(crate) half_close_timeout: Duration,
    pub(crate) end_requests: EndRequests<'a>,
}

/// How a connection ended, if it did not break.
#[derive(Debug, PartialEq)]
pub(crate) enum Outcome {
    /// Both peers closed it.
    Closed,
    /// One of the [`EndRequests`] asked for its end.
    EndedBetweenCalls,
}

impl Relay<'_> {
    /// Runs until both halves have ended. After an error, dropping the streams resets whichever was cut short.
    ///
    /// `first` is what has already been read from the client.
    pub(crate) async fn run(
        &self,
        client: &mut impl Stream,
        first: Option<Bytes>,
        backend: &mut impl Stream,
    ) -> io::Result<Outcome> {
        let ((mut from_client, to_client), (mut from_backend, to_backend)) = (client.split(), backend.split());
        let calls = Mutex::default();
        let up = Half::new(Sender::Client, self, &calls);
        let down = Half::new(Sender::Backend, self, &calls);
        let result = {
            let upward = pin!(forward_requests(&mut from_client, first, to_backend, &up));
            let downward = pin!(forward_replies(&mut from_backend, to_client, &down, self.end_requests));
            match select(upward, downward).await {
                Either::Left((first, rest)) => {
                    let limit = if up.calls().is_https() { DEPARTED_CLIENT_TIMEOUT } else { self.half_close_timeout };
                    wind_down(first?, rest, &down, limit.min(self.half_close_timeout)).await
                }
                Either::Right((first, rest)) => wind_down(first?, rest, &up, self.half_close_timeout).await,
            }
        };
        // A peer that was sent everything may still be writing. Closing on unread data would reset it, and lose the rest.
        match (up.finished.load(Relaxed), down.finished.load(Relaxed)) {
            _ if matches!(result, Ok(Outcome::EndedBetweenCalls)) => {}
            (false, true) => discard(from_client).await,
            (true, false) => discard(from_backend).await,
            _ => {}
        }
        result
    }
}

/// One direction of a connection.
struct Half<'a> {
    sender: Sender,
    traffic: &'a Traffic,
    calls: &'a Mutex<CallTracker>,
    /// How long a stalled reader is waited for once the sender has left.
    patience: Duration,
    finished: AtomicBool,
    /// A socket reports its failure once. If a write was told, the reader sees what looks like a clean end.
    source_was_reset: AtomicBool,
}

#[derive(Clone, Copy)]
enum Sender {
    Client,
    Backend,
}

impl<'a> Half<'a> {
    fn new(sender: Sender, relay: &Relay<'a>, calls: &'a Mutex<CallTracker>) -> Self {
        Self {
            sender,
            traffic: relay.traffic,
            calls,
            patience: relay.half_close_timeout,
            finished: false.into(),
            source_was_reset: false.into(),
        }
    }

    fn meter(&self) -> &Meter {
        match self.sender {
            Sender::Client => &self.traffic.sent,
            Sender::Backend => &self.traffic.received,
        }
    }

    fn calls(&self) -> MutexGuard<'_, CallTracker> {
        lock(self.calls)
    }

    /// Records that bytes have been read. `data` is empty for bytes that were spliced.
    fn note(&self, data: &[u8]) {
        match self.sender {
            Sender::Client => self.calls().client_sent(data),
            Sender::Backend => self.calls().backend_sent(),
        }
    }
}

/// Why copying stopped, if its source did not fail.
enum Copied {
    SourceEnded,
    SinkFailed(io::Error),
    Interrupted(Urgency),
    EndedBetweenCalls,
}

/// A half that has stopped without its source failing.
struct Stopped<'a, S> {
    source: &'a mut S,
    /// An error is the sink's.
    result: io::Result<Outcome>,
}

async fn forward_requests<'a, S: Source>(
    source: &'a mut S,
    first: Option<Bytes>,
    mut sink: impl Sink,
    half: &Half<'_>,
) -> io::Result<Stopped<'a, S>> {
    let first = match first {
        Some(first) => Some(first),
        None => source.recv().await?,
    };
    let Some(first) = first else { return conclude(Copied::SourceEnded, source, sink, half).await };
    half.note(&first);
    if half.calls().is_https() {
        source.stay_resettable();
    }
    half.meter().add(first.len());
    let copied = match deliver(source, sink.send(first), half.patience).await? {
        Ok(()) => copy(source, &mut sink, half, std::future::pending()).await?,
        Err(error) => Copied::SinkFailed(error),
    };
    conclude(copied, source, sink, half).await
}

async fn forward_replies<'a, S: Source>(
    source: &'a mut S,
    mut sink: impl Sink,
    half: &Half<'_>,
    end_requests: EndRequests<'_>,
) -> io::Result<Stopped<'a, S>> {
    let mut urgency = Urgency::None;
    loop {
        let interrupt = end_requests.above(urgency);
        let copied = if half.calls().can_end(urgency) {
            // Boxed, so that a connection does not carry this memory all its life.
            Box::pin(ending::copy_until_pause(source, &mut sink, half, urgency, interrupt)).await?
        } else {
            copy(source, &mut sink, half, Box::pin(interrupt)).await?
        };
        match copied {
            Copied::Interrupted(asked) => urgency = asked,
            copied => return conclude(copied, source, sink, half).await,
        }
    }
}

/// Copies until the source ends or the sink fails. `interrupt` is heeded only where no byte would be lost.
async fn copy(
    source: &mut impl Source,
    sink: &mut impl Sink,
    half: &Half<'_>,
    mut interrupt: impl Future<Output = Urgency> + Unpin,
) -> io::Result<Copied> {
    let mut length = 0;
    let mut turn = 0;
    loop {
        let splice_to = sink.socket().filter(|_| length >= BULK);
        let chunk = tokio::select! {
            biased;
            chunk = read(source, splice_to) => chunk?,
            urgency = &mut interrupt => return Ok(Copied::Interrupted(urgency)),
        };
        let sent = match chunk {
            None => return Ok(Copied::SourceEnded),
            Some(Chunk::Spliced(pipe)) => {
                length = pipe.len();
                half.note(&[]);
                let Some(to) = splice_to else { unreachable!("bytes are spliced only towards a socket") };
                deliver(source, pipe.drain(to), half.patience).await?
            }
            Some(Chunk::Copied(data)) => {
                length = data.len();
                half.note(&data);
                deliver(source, sink.send(data), half.patience).await?
            }
        };
        if let Err(error) = sent {
            return Ok(Copied::SinkFailed(error));
        }
        half.meter().add(length);
        turn += length;
        if turn >= TURN {
            turn = 0;
            yield_now().await;
        }
    }
}

enum Chunk {
    Spliced(Pipe),
    Copied(Bytes),
}

/// The next bytes, in a pipe if they are on their way to `splice_to` and can be spliced. Cancelling it loses nothing.
async fn read(source: &mut impl Source, splice_to: Option<&TcpStream>) -> io::Result<Option<Chunk>> {
    if let (Some(from), Some(_)) = (source.socket(), splice_to)
        && let Some(pipe) = Pipe::fill(from).await?
    {
        return Ok(Some(Chunk::Spliced(pipe)));
    }
    Ok(source.recv().await?.map(Chunk::Copied))
}

/// Passes the source's end on to the sink.
async fn conclude<'a, S: Source>(
    copied: Copied,
    source: &'a mut S,
    mut sink: impl Sink,
    half: &Half<'_>,
) -> io::Result<Stopped<'a, S>> {
    let result = match copied {
        Copied::SinkFailed(error) => Err(error),
        Copied::EndedBetweenCalls => Ok(Outcome::EndedBetweenCalls),
        _ if half.source_was_reset.load(Relaxed) => return Err(io::ErrorKind::ConnectionReset.into()),
        Copied::SourceEnded | Copied::Interrupted(_) => {
            let finished = sink.finish().await;
            half.finished.store(finished.is_ok(), Relaxed);
            finished.map(|()| Outcome::Closed)
        }
    };
    Ok(Stopped { source, result })
}

/// The outer error is the source's.
async fn deliver<T>(
    source: &mut impl Source,
    sending: impl Future<Output = io::Result<T>>,
    patience: Duration,
) -> io::Result<io::Result<T>> {
    tokio::select! {
        biased;
        sent = sending => Ok(sent),
        error = source.absorb(patience) => Err(error),
    }
}

/// Lets the `rest` run on: even a peer that takes no more may have last words, such as an HTTP error.
async fn wind_down<'a, S: Source + 'a>(
    first: Stopped<'_, impl Source>,
    rest: impl Future<Output = io::Result<Stopped<'a, S>>>,
    rest_half: &Half<'_>,
    half_close_timeout: Duration,
) -> io::Result<Outcome> {
    if matches!(first.result, Ok(Outcome::EndedBetweenCalls)) {
        return first.result;
    }
    // A broken pipe follows the peer's own clean close. Anything else, a time-out too, cut it short.
    let is_reset = |error: &io::Error| !matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::NotConnected);
    rest_half.source_was_reset.store(first.result.as_ref().is_err_and(is_reset), Relaxed);
    let last = tokio::select! {
        biased;
        last = rest => last?.result,
        () = first.source.gone() => Err(io::ErrorKind::ConnectionReset.into()),
        () = idle(rest_half, half_close_timeout) => Err(io::Error::new(io::ErrorKind::TimedOut, "half-closed and idle")),
    };
    first.result.and(last)
}

/// Completes once `half` has been still for `limit`, or up to a quarter longer.
async fn idle(half: &Half<'_>, limit: Duration) {
    let mut still_quarters = 0;
    while still_quarters < 4 {
        let before = half.meter().bytes();
        sleep(limit / 4).await;
        still_quarters = if half.meter().bytes() == before { still_quarters + 1 } else { 0 };
    }
}

async fn discard(mut source: impl Source) {
    let reading = async {
        let mut discarded = 0;
        while let Ok(Some(data)) = source.recv().await {
            discarded += data.len();
            if discarded > MOST_DISCARDED {
                return std::future::pending().await;
            }
            yield_now().await;
        }
    };
    let _ = timeout(LINGER, reading).await;
}

/// How long a silent backend is waited for after an HTTPS client's FIN. A webhook that has hung never closes its half.
const DEPARTED_CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
/// After this much in one read, the next bytes are spliced. Fewer are quicker to copy.
const BULK: usize = 16 << 10;
/// After this much, other connections have their turn. Tokio's own budget counts reads, and so allows megabytes.
const TURN: usize = 256 << 10;
/// A download that its client has left would otherwise cost a core for all of the linger.
const MOST_DISCARDED: usize = 8 << 20;
const LINGER: Duration = Duration::from_millis(500);

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::{TcpListener, UnixStream};
    use tokio::task::JoinHandle;
    use tokio::time::Instant;

    use super::*;
    use crate::stream::{Tcp, Unix};

    const LIMIT: Duration = Duration::from_secs(300);

    fn start(mut client: impl Stream + 'static, mut backend: impl Stream + 'static) -> JoinHandle<io::Result<Outcome>> {
        tokio::spawn(async move { relay(&mut client, &mut backend, &Traffic::default()).await })
    }

    async fn relay(client: &mut impl Stream, backend: &mut impl Stream, traffic: &Traffic) -> io::Result<Outcome> {
        let relay = Relay { traffic, half_close_timeout: LIMIT, end_requests: EndRequests::default() };
        relay.run(client, None, backend).await
    }

    async fn tcp_pair() -> (Tcp, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let peer = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        (Tcp::new(listener.accept().await.unwrap().0).unwrap(), peer)
    }

    #[tokio::test(start_paused = true)]
    async fn the_half_close_limit_starts_again_with_each_byte() {
        let ((near, mut client), (far, mut backend)) = (UnixStream::pair().unwrap(), UnixStream::pair().unwrap());
        let relaying = start(Unix::new(near), Unix::new(far));
        client.shutdown().await.unwrap();
        for _ in 0..5 {
            sleep(LIMIT - Duration::from_secs(80)).await;
            backend.write_all(b"x").await.unwrap();
            assert_eq!(client.read_u8().await.unwrap(), b'x');
        }
        let last_byte = Instant::now();
        assert_eq!(relaying.await.unwrap().unwrap_err().kind(), io::ErrorKind::TimedOut);
        assert!(last_byte.elapsed() <= LIMIT * 5 / 4 + LINGER);
    }

    /// Writes of every size take a connection in and out of splicing, and there are more connections than pipes.
    #[tokio::test]
    async fn spliced_and_copied_bytes_arrive_in_order_and_are_counted() {
        let transfer = |seed| async move {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut sent = vec![0; random.usize(..3 << 20)];
            random.fill(&mut sent);
            let ((mut near, mut client), (mut far, mut backend)) = (tcp_pair().await, tcp_pair().await);
            let (traffic, mut received) = (Traffic::default(), Vec::new());
            let sending = async {
                let mut rest = &sent[..];
                while !rest.is_empty() {
                    let most = 1 << random.usize(..20);
                    client.write_all(rest.split_off(..random.usize(1..=most.min(rest.len()))).unwrap()).await.unwrap();
                    tokio::task::yield_now().await;
                }
                client.shutdown().await.unwrap();
            };
            let receiving = async {
                sleep(Duration::from_millis(seed % 2 * 200)).await;
                backend.read_to_end(&mut received).await.unwrap();
                backend.shutdown().await.unwrap();
            };
            tokio::join!(relay(&mut near, &mut far, &traffic), sending, receiving).0.unwrap();
            assert!(received == sent && traffic.sent.bytes() == sent.len() as u64, "seed {seed}");
        };
        futures_util::future::join_all((0..40).map(transfer)).await;
    }

    #[tokio::test(start_paused = true)]
    async fn little_is_read_of_a_flood_that_nobody_wants() {
        struct Flood<'a>(&'a mut usize);
        impl Source for Flood<'_> {
            async fn recv(&mut self) -> io::Result<Option<bytes::Bytes>> {
                *self.0 += BULK;
                Ok((*self.0 < 1 << 30).then(|| vec![0; BULK].into()))
            }
            async fn absorb(&mut self, _: Duration) -> io::Error {
                std::future::pending().await
            }
            async fn gone(&mut self) {}
        }
        let (mut read, start) = (0, Instant::now());
        discard(Flood(&mut read)).await;
        assert_eq!((read, start.elapsed()), (MOST_DISCARDED + BULK, LINGER));
    }

    #[tokio::test]
    async fn a_clients_reset_is_passed_on_to_a_backend_that_has_stopped_reading() {
        let ((near, mut client), (far, _backend)) = (tcp_pair().await, tcp_pair().await);
        let relaying = start(near, far);
        while timeout(Duration::from_millis(200), client.write_all(&[0; 1 << 16])).await.is_ok() {}
        client.set_zero_linger().unwrap();
        drop(client);
        assert!(timeout(Duration::from_secs(60), relaying).await.unwrap().unwrap().is_err());
    }

    #[tokio::test(start_paused = true)]
    async fn a_stalled_upload_is_kept_while_its_client_stays_and_ended_once_it_has_left() {
        let ((near, mut client), (far, _backend)) = (UnixStream::pair().unwrap(), UnixStream::pair().unwrap());
        let mut relaying = start(Unix::new(near), Unix::new(far));
        while timeout(Duration::from_secs(5), client.write_all(&[0; 1 << 16])).await.is_ok() {}
        timeout(LIMIT * 3, &mut relaying).await.unwrap_err();
        drop(client);
        assert_eq!(timeout(LIMIT * 2, relaying).await.unwrap().unwrap().unwrap_err().kind(), io::ErrorKind::TimedOut);
    }

    /// The backend has a thread, so that its reset can arrive in the middle of a splice.
    #[tokio::test]
    async fn a_reset_that_interrupts_a_splice_is_still_a_reset() {
        for round in 0..200 {
            let ((near, client), (far, backend)) = (tcp_pair().await, tcp_pair().await);
            let relaying = start(near, far);
            let [mut client, mut backend] = [client, backend].map(|peer| peer.into_std().unwrap());
            [&client, &backend].iter().for_each(|peer| peer.set_nonblocking(false).unwrap());
            std::thread::spawn(move || (0..64).try_for_each(|_| io::Write::write_all(&mut client, &vec![0; 1 << 20])));
            std::thread::spawn(move || {
                io::Read::read_exact(&mut backend, &mut vec![0; (1 << 20) + round * 9001]).unwrap();
                socket2::SockRef::from(&backend).set_linger(Some(Duration::ZERO)).unwrap();
            });
            assert_eq!(relaying.await.unwrap().unwrap_err().kind(), io::ErrorKind::ConnectionReset, "round {round}");
        }
    }

    #[tokio::test]
    async fn a_reset_is_never_a_clean_end_even_while_the_client_is_writing() {
        for _ in 0..50 {
            let ((near, client), (far, mut backend)) = (tcp_pair().await, tcp_pair().await);
            start(near, far);
            let (mut reading, mut writing) = client.into_split();
            let uploading = tokio::spawn(async move {
                let error = tokio::io::copy(&mut tokio::io::repeat(0), &mut writing).await.unwrap_err();
                error.kind() == io::ErrorKind::ConnectionReset
            });
            backend.read_exact(&mut [0; 9000]).await.unwrap();
            backend.write_all(b"too large").await.unwrap();
            backend.set_zero_linger().unwrap();
            drop(backend);

            let mut last_words = Vec::new();
            let read_saw_reset = reading.read_to_end(&mut last_words).await.is_err();
            assert!(read_saw_reset || uploading.await.unwrap());
            assert_eq!(last_words, b"too large");
        }
    }
}

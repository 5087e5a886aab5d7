//! Copying between real sockets: order, half-closes and resets.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::*;
use crate::io::stream::{TcpConnection, UnixConnection};

const HALF_CLOSE_TIMEOUT: Duration = Duration::from_secs(300);
const CHUNK_BYTES: usize = 16 << 10;

fn start(
    mut client: impl Stream + 'static,
    mut upstream: impl Stream + 'static,
) -> JoinHandle<io::Result<CopyOutcome>> {
    tokio::spawn(async move { copy(&mut client, &mut upstream, &Traffic::default()).await })
}

async fn copy(client: &mut impl Stream, upstream: &mut impl Stream, traffic: &Traffic) -> io::Result<CopyOutcome> {
    let copier = Copier {
        traffic,
        half_close_timeout: HALF_CLOSE_TIMEOUT,
        close_signals: CloseSignals::default(),
        observer: None,
    };
    copier.run(client, FirstBytes::Unread, upstream).await
}

async fn tcp_pair() -> (TcpConnection, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let peer = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    let (ours, _) = listener.accept().await.unwrap();
    (TcpConnection::new(ours).unwrap(), peer)
}

#[tokio::test(start_paused = true)]
async fn the_half_close_timeout_starts_again_with_each_byte() {
    let (client_side, mut client) = UnixStream::pair().unwrap();
    let (upstream_side, mut upstream) = UnixStream::pair().unwrap();
    let copying = start(UnixConnection::new(client_side), UnixConnection::new(upstream_side));
    client.shutdown().await.unwrap();
    for _ in 0..5 {
        sleep(HALF_CLOSE_TIMEOUT - Duration::from_secs(80)).await;
        upstream.write_all(b"x").await.unwrap();
        assert_eq!(client.read_u8().await.unwrap(), b'x');
    }
    let last_byte = Instant::now();
    assert_eq!(copying.await.unwrap().unwrap_err().kind(), io::ErrorKind::TimedOut);
    assert!(last_byte.elapsed() <= HALF_CLOSE_TIMEOUT * 5 / 4 + LINGER_TIMEOUT);
}

/// Writes of every size take a connection in and out of splicing, and there are more connections than pipes.
#[tokio::test]
async fn spliced_and_copied_bytes_arrive_in_order_and_are_counted() {
    let transfer = |seed| async move {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut sent = vec![0; random.usize(..3 << 20)];
        random.fill(&mut sent);
        let (mut client_side, mut client) = tcp_pair().await;
        let (mut upstream_side, mut upstream) = tcp_pair().await;
        let traffic = Traffic::default();
        let mut received = Vec::new();
        let sending = async {
            let mut rest = &sent[..];
            while !rest.is_empty() {
                let max_length = 1 << random.usize(..20);
                let length = random.usize(1..=max_length.min(rest.len()));
                client.write_all(rest.split_off(..length).unwrap()).await.unwrap();
                tokio::task::yield_now().await;
            }
            client.shutdown().await.unwrap();
        };
        let receiving = async {
            sleep(Duration::from_millis(seed % 2 * 200)).await;
            upstream.read_to_end(&mut received).await.unwrap();
            upstream.shutdown().await.unwrap();
        };
        let (copied, (), ()) = tokio::join!(copy(&mut client_side, &mut upstream_side, &traffic), sending, receiving);
        copied.unwrap();
        assert!(received == sent, "seed {seed}");
        assert_eq!(traffic.sent.bytes(), sent.len() as u64, "seed {seed}");
    };
    futures_util::future::join_all((0..40).map(transfer)).await;
}

#[tokio::test(start_paused = true)]
async fn little_is_read_of_a_flood_that_nobody_wants() {
    struct Flood<'a> {
        bytes_read: &'a mut usize,
    }
    impl StreamReader for Flood<'_> {
        async fn recv(&mut self) -> io::Result<Option<bytes::Bytes>> {
            *self.bytes_read += CHUNK_BYTES;
            Ok(if *self.bytes_read < 1 << 30 { Some(vec![0; CHUNK_BYTES].into()) } else { None })
        }
        async fn monitor_while_blocked(&mut self, _: Duration) -> io::Error {
            std::future::pending().await
        }
        async fn disconnected(&mut self) {}
    }
    let start = Instant::now();
    let mut bytes_read = 0;
    discard(Flood { bytes_read: &mut bytes_read }).await;
    assert_eq!(bytes_read, MAX_DISCARDED_BYTES + CHUNK_BYTES);
    assert_eq!(start.elapsed(), LINGER_TIMEOUT);
}

#[tokio::test]
async fn a_clients_reset_is_passed_on_to_an_upstream_that_has_stopped_reading() {
    let (client_side, mut client) = tcp_pair().await;
    let (upstream_side, _upstream) = tcp_pair().await;
    let copying = start(client_side, upstream_side);
    while timeout(Duration::from_millis(200), client.write_all(&[0; 1 << 16])).await.is_ok() {}
    client.set_zero_linger().unwrap();
    drop(client);
    assert!(timeout(Duration::from_secs(60), copying).await.unwrap().unwrap().is_err());
}

#[tokio::test(start_paused = true)]
async fn a_stalled_upload_is_kept_while_its_client_stays_and_ended_once_it_has_left() {
    let (client_side, mut client) = UnixStream::pair().unwrap();
    let (upstream_side, _upstream) = UnixStream::pair().unwrap();
    let mut copying = start(UnixConnection::new(client_side), UnixConnection::new(upstream_side));
    while timeout(Duration::from_secs(5), client.write_all(&[0; 1 << 16])).await.is_ok() {}
    timeout(HALF_CLOSE_TIMEOUT * 3, &mut copying).await.unwrap_err();
    drop(client);
    assert_eq!(
        timeout(HALF_CLOSE_TIMEOUT * 2, copying).await.unwrap().unwrap().unwrap_err().kind(),
        io::ErrorKind::TimedOut
    );
}

/// The upstream has a thread, so that its reset can arrive in the middle of a splice.
#[tokio::test]
async fn a_reset_that_interrupts_a_splice_is_still_a_reset() {
    for round in 0..200 {
        let (client_side, client) = tcp_pair().await;
        let (upstream_side, upstream) = tcp_pair().await;
        let copying = start(client_side, upstream_side);
        let mut client = client.into_std().unwrap();
        let mut upstream = upstream.into_std().unwrap();
        client.set_nonblocking(false).unwrap();
        upstream.set_nonblocking(false).unwrap();
        std::thread::spawn(move || (0..64).try_for_each(|_| io::Write::write_all(&mut client, &vec![0; 1 << 20])));
        std::thread::spawn(move || {
            io::Read::read_exact(&mut upstream, &mut vec![0; (1 << 20) + round * 9001]).unwrap();
            socket2::SockRef::from(&upstream).set_linger(Some(Duration::ZERO)).unwrap();
        });
        assert_eq!(copying.await.unwrap().unwrap_err().kind(), io::ErrorKind::ConnectionReset, "round {round}");
    }
}

#[tokio::test]
async fn a_reset_never_becomes_a_fin_even_while_the_client_is_writing() {
    for _ in 0..50 {
        let (client_side, client) = tcp_pair().await;
        let (upstream_side, mut upstream) = tcp_pair().await;
        start(client_side, upstream_side);
        let (mut reading, mut writing) = client.into_split();
        let uploading = tokio::spawn(async move {
            let error = tokio::io::copy(&mut tokio::io::repeat(0), &mut writing).await.unwrap_err();
            error.kind() == io::ErrorKind::ConnectionReset
        });
        upstream.read_exact(&mut [0; 9000]).await.unwrap();
        upstream.write_all(b"too large").await.unwrap();
        upstream.set_zero_linger().unwrap();
        drop(upstream);

        let mut explanation = Vec::new();
        let read_saw_reset = reading.read_to_end(&mut explanation).await.is_err();
        assert!(read_saw_reset || uploading.await.unwrap());
        assert_eq!(explanation, b"too large");
    }
}

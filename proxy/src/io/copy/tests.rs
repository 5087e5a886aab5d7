//! Copying between real sockets: order, half-closes and resets.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, UnixStream};
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::*;
use crate::io::stream::{TcpConnection, UnixConnection};

const LIMIT: Duration = Duration::from_secs(300);

fn start(mut client: impl Stream + 'static, mut backend: impl Stream + 'static) -> JoinHandle<io::Result<CopyOutcome>> {
    tokio::spawn(async move { relay(&mut client, &mut backend, &Traffic::default()).await })
}

async fn relay(client: &mut impl Stream, backend: &mut impl Stream, traffic: &Traffic) -> io::Result<CopyOutcome> {
    let relay = Copier { traffic, half_close_timeout: LIMIT, close_signals: CloseSignals::default() };
    relay.run(client, None, backend).await
}

async fn tcp_pair() -> (TcpConnection, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let peer = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    (TcpConnection::new(listener.accept().await.unwrap().0).unwrap(), peer)
}

#[tokio::test(start_paused = true)]
async fn the_half_close_limit_starts_again_with_each_byte() {
    let ((near, mut client), (far, mut backend)) = (UnixStream::pair().unwrap(), UnixStream::pair().unwrap());
    let relaying = start(UnixConnection::new(near), UnixConnection::new(far));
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
    impl StreamReader for Flood<'_> {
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
    let mut relaying = start(UnixConnection::new(near), UnixConnection::new(far));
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

//! Both ends of a dedicated connection, in memory and on a paused clock.

use tokio::io::{AsyncReadExt, BufReader};
use tokio::time::Instant;

use super::*;
use crate::io::stream::TunnelBudget;

const LONG: Duration = Duration::from_secs(300);

/// Two ends that have exchanged their messages, with room for 64 KiB between them.
async fn pair() -> [DedicatedConnection; 2] {
    let ends = <[_; 2]>::from(tokio::io::duplex(64 << 10));
    let ends = ends.map(|end| DedicatedConnection::new(BufReader::new(end), CancellationToken::new()));
    exchange_messages(&ends).await;
    ends
}

async fn exchange_messages([gateway, agent]: &[DedicatedConnection; 2]) {
    for (from, to) in [(gateway, agent), (agent, gateway)] {
        from.send_message(&"hello").await.unwrap();
        assert_eq!(to.recv_message::<String>().await.unwrap(), "hello");
    }
}

fn stream(connection: &DedicatedConnection) -> impl Stream {
    connection.stream(TunnelBudget::of_bytes(1 << 20).account("pod"))
}

/// Returns what arrives, and whether it ended with a half-close.
async fn read_all(connection: &DedicatedConnection) -> (Vec<u8>, bool) {
    let mut stream = stream(connection);
    let (mut reader, _) = stream.split();
    let mut all = Vec::new();
    loop {
        match reader.recv().await {
            Ok(Some(data)) => all.extend_from_slice(&data),
            end => return (all, end.is_ok()),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_reader_gets_all_of_a_transfer_whose_sender_has_closed() {
    let [gateway, agent] = pair().await;
    let sending = async {
        agent.send_data(vec![7; 40_000].into()).await.unwrap();
        (&agent).finish().await.unwrap();
        agent.close(LONG).await
    };
    let reading = async {
        sleep(LONG / 2).await;
        (read_all(&gateway).await, gateway.close(LONG).await)
    };
    assert_eq!(tokio::join!(sending, reading), (true, ((vec![7; 40_000], true), true)));
}

#[tokio::test(start_paused = true)]
async fn a_close_without_a_half_close_is_a_reset_that_follows_the_data() {
    let [gateway, agent] = pair().await;
    agent.send_data("an alert".into()).await.unwrap();
    assert_eq!(tokio::join!(agent.close(LONG), read_all(&gateway)).1, (b"an alert".to_vec(), false));
}

#[tokio::test(start_paused = true)]
async fn a_transport_that_ends_is_not_taken_for_a_half_close() {
    let [gateway, agent] = pair().await;
    drop(agent);
    assert_eq!(read_all(&gateway).await, (Vec::new(), false));
    assert!(!gateway.is_usable() && !gateway.close(LONG).await);
}

#[tokio::test(start_paused = true)]
async fn no_byte_of_an_interrupted_transfer_reaches_the_next_connection() {
    let ends = pair().await;
    let [gateway, agent] = &ends;
    timeout(Duration::from_secs(1), agent.send_data(vec![1; 600_000].into())).await.unwrap_err();
    assert_eq!(tokio::join!(gateway.close(LONG), agent.close(LONG)), (true, true));

    assert!(gateway.is_usable());
    exchange_messages(&ends).await;
    agent.send_data("next".into()).await.unwrap();
    (&mut &*agent).finish().await.unwrap();
    assert_eq!(read_all(gateway).await, (b"next".to_vec(), true));
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_never_stops_sending_is_given_up() {
    let [gateway, agent] = pair().await;
    let flooding = async { while agent.send_data(vec![1; 50_000].into()).await.is_ok() {} };
    tokio::select! {
        () = flooding => panic!("the transport ended"),
        is_reusable = gateway.close(LONG) => assert!(!is_reusable),
    }
}

#[tokio::test(start_paused = true)]
async fn a_stalled_reader_learns_within_seconds_that_its_peer_has_gone() {
    let [gateway, agent] = pair().await;
    drop(agent);
    let started = Instant::now();
    gateway.keep_alive_during(std::future::pending::<io::Result<()>>()).await.unwrap_err();
    assert!(started.elapsed() <= Duration::from_secs(3));
}

#[tokio::test(start_paused = true)]
async fn an_idle_connection_sends_keep_alives_until_its_tunnel_ends() {
    let (ours, mut theirs) = tokio::io::duplex(1024);
    let tunnel_ended = CancellationToken::new();
    let connection = DedicatedConnection::new(BufReader::new(ours), tunnel_ended.clone());
    let watching = async {
        for _ in 0..30 {
            timeout(KEEP_ALIVE_INTERVAL * 2, theirs.read_u32()).await.unwrap().unwrap();
        }
        tunnel_ended.cancel();
    };
    tokio::join!(connection.keep_alive_during(std::future::pending::<io::Result<()>>()), watching).0.unwrap_err();
}

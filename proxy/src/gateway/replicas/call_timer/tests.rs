use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::Outcome::{Abandoned, Answered, Dropped, Rejected};
use super::*;
use crate::io::copy::Side::{Client, Upstream};

/// A connection on which a test sends records at chosen times, which are milliseconds since it was opened.
struct Connection {
    timer: CallTimer,
    /// The outcome of each call that has ended, and its milliseconds.
    calls: Vec<(Outcome, u128)>,
}

impl Connection {
    fn after_hello() -> Self {
        let mut connection = Self { timer: CallTimer::new(Instant::now()), calls: Vec::new() };
        connection.records(0, Client, &[(HANDSHAKE, 1500)]);
        connection
    }

    fn after_certificate() -> Self {
        let mut connection = Self::after_hello();
        connection.records(1, Upstream, &[(HANDSHAKE, 122), (CHANGE_CIPHER_SPEC, 1)]).data(1, Upstream, &[32, 900, 53]);
        connection
    }

    fn tls13() -> Self {
        let mut connection = Self::after_certificate();
        connection.records(2, Client, &[(CHANGE_CIPHER_SPEC, 1), (APPLICATION_DATA, 53)]);
        connection
    }

    fn tls12() -> Self {
        let mut connection = Self::after_hello();
        connection.records(1, Upstream, &[(HANDSHAKE, 90), (HANDSHAKE, 900)]);
        connection.records(2, Client, &[(HANDSHAKE, 37), (CHANGE_CIPHER_SPEC, 1), (HANDSHAKE, 40)]);
        connection.records(3, Upstream, &[(HANDSHAKE, 200), (CHANGE_CIPHER_SPEC, 1), (HANDSHAKE, 40)]);
        connection
    }

    fn records(&mut self, at: u64, sender: Side, records: &[(u8, u16)]) -> &mut Self {
        let encode = |&(content_type, length): &(u8, u16)| {
            [&[content_type, 3, 3][..], &length.to_be_bytes(), &vec![0; length.into()]].concat()
        };
        let bytes: Vec<_> = records.iter().flat_map(encode).collect();
        self.step(at, |timer, now| timer.sent(sender, &bytes, now))
    }

    fn data(&mut self, at: u64, sender: Side, lengths: &[u16]) -> &mut Self {
        self.records(at, sender, &lengths.iter().map(|length| (APPLICATION_DATA, *length)).collect::<Vec<_>>())
    }

    /// Sends `close_notify`, and closes.
    fn close(&mut self, at: u64, side: Side) -> &mut Self {
        self.data(at, side, &[19]).step(at, |timer, now| timer.closed(side, now))
    }

    fn poll(&mut self, at: u64) -> &mut Self {
        self.step(at, CallTimer::poll)
    }

    fn step(&mut self, at: u64, step: impl FnOnce(&mut CallTimer, Instant) -> Option<Call>) -> &mut Self {
        let now = self.timer.opened_at + Duration::from_millis(at);
        self.calls.extend(step(&mut self.timer, now).map(|call| (call.outcome, call.duration.as_millis())));
        self
    }
}

#[test]
fn each_call_lasts_from_the_start_of_its_request_to_the_end_of_its_reply() {
    for mut connection in [Connection::tls13(), Connection::tls12()] {
        connection.data(10, Client, &[1200]).data(11, Client, &[700]).data(30, Upstream, &[300]);
        connection.data(100, Client, &[1900]).data(105, Upstream, &[120]).data(150, Upstream, &[180]).poll(1150);
        assert_eq!(connection.calls, [(Answered, 20), (Answered, 50)]);
    }
}

#[test]
fn a_request_that_arrives_with_the_end_of_the_handshake_is_timed() {
    let mut connection = Connection::after_certificate();
    connection.data(2, Client, &[800, 96, 69, 1200]).data(9, Upstream, &[300]).close(9, Upstream);
    assert_eq!(connection.calls, [(Answered, 7)]);
}

#[test]
fn a_connection_that_is_never_used_has_no_call() {
    assert_eq!(Connection::tls13().data(3, Upstream, &[250, 250]).poll(40_000).close(90_000, Client).calls, []);
    let mut connection = Connection::tls12();
    connection.records(900, Client, &[(ALERT, 26)]).step(900, |timer, now| timer.closed(Client, now));
    assert_eq!(connection.calls, []);
}

#[test]
fn session_tickets_do_not_end_the_first_call() {
    for tickets in [&[250, 250][..], &[1100]] {
        let mut connection = Connection::tls13();
        connection.data(2, Client, &[1200]).data(3, Upstream, tickets).poll(2000);
        connection.data(2502, Upstream, &[300]).poll(4000);
        assert_eq!(connection.calls, [(Answered, 2500)]);
    }
}

#[test]
fn a_call_that_gets_only_session_tickets_is_abandoned() {
    for tickets in [&[][..], &[250, 250], &[1100]] {
        let mut connection = Connection::tls13();
        connection.data(2, Client, &[1200]);
        for ticket in tickets {
            connection.data(3, Upstream, &[*ticket]);
        }
        assert_eq!(connection.poll(5000).close(9997, Client).calls, [(Abandoned, 9995)]);
    }
}

#[test]
fn tickets_in_the_middle_of_a_request_do_not_divide_it() {
    for tickets in [&[250, 250][..], &[1100]] {
        let mut connection = Connection::tls13();
        connection.data(2, Client, &[1200]).data(3, Upstream, tickets).data(4, Client, &[2400]);
        assert_eq!(connection.data(12, Upstream, &[300]).close(12, Client).calls, [(Answered, 10)]);
    }
}

#[test]
fn a_first_reply_of_one_record_counts_once_it_cannot_be_a_ticket() {
    let replied = || {
        let mut connection = Connection::tls13();
        connection.data(2, Client, &[1200]).data(7, Upstream, &[300]);
        connection
    };
    assert_eq!(replied().poll(29_000).calls, []);
    assert_eq!(replied().poll(32_000).calls, [(Answered, 5)]);
    assert_eq!(replied().close(8, Client).calls, [(Answered, 5)]);
    assert_eq!(replied().close(4500, Client).calls, [(Answered, 5)]);
    assert_eq!(replied().close(5000, Upstream).calls, [(Answered, 5)]);
}

#[test]
fn a_reply_that_comes_after_the_client_has_left_does_not_count() {
    let mut connection = Connection::tls12();
    connection.data(10, Client, &[1200]).close(1000, Client).data(1500, Upstream, &[300]).close(1500, Upstream);
    assert_eq!(connection.calls, [(Abandoned, 990)]);
}

#[test]
fn the_upstreams_close_notify_is_no_reply() {
    assert_eq!(Connection::tls13().data(10, Client, &[1200]).close(15, Upstream).calls, [(Dropped, 5)]);
}

#[test]
fn a_handshake_that_fails_is_a_call_that_failed() {
    let mut hung = Connection::after_hello();
    assert_eq!(hung.step(10_000, |timer, now| timer.closed(Client, now)).calls, [(Abandoned, 10_000)]);
    assert_eq!(Connection::after_certificate().close(4, Client).calls, [(Rejected, 4)]);
}

#[test]
fn spliced_bytes_are_timed_like_others() {
    let mut connection = Connection::tls13();
    connection.data(10, Client, &[16_000]).step(11, |timer, now| timer.sent(Client, &[], now));
    connection.data(20, Upstream, &[16_000]).step(25, |timer, now| timer.sent(Upstream, &[], now));
    assert_eq!(connection.poll(2000).calls, [(Answered, 15)]);
}

#[test]
fn a_stream_is_left_out() {
    let mut connection = Connection::tls12();
    connection.data(10, Client, &[300]);
    for at in (500..60_000).step_by(500) {
        connection.data(at, Upstream, &[300]).poll(at + 250);
    }
    assert_eq!(connection.data(60_000, Client, &[300]).close(70_000, Client).calls, []);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn whatever_is_sent_there_are_no_more_calls_than_turns_of_the_client(
        reads in prop::collection::vec((any::<bool>(), prop::collection::vec(0..24u8, 0..200)), 0..30),
    ) {
        let mut connection = Connection::after_certificate();
        for (at, (is_client, bytes)) in (10..).zip(&reads) {
            connection.step(at, |timer, now| timer.sent(if *is_client { Client } else { Upstream }, bytes, now));
        }
        let turns = reads.chunk_by(|a, b| a.0 == b.0).filter(|turn| turn[0].0).count();
        prop_assert!(connection.step(50, |timer, now| timer.closed(Client, now)).calls.len() <= turns);
    }
}

const CHANGE_CIPHER_SPEC: u8 = 20;
const HANDSHAKE: u8 = 22;

#[test]
fn a_first_reply_of_one_record_counts_only_if_the_pod_is_known_to_send_no_tickets() {
    let mut connection = Connection::tls13();
    assert_eq!(connection.timer.progress(true), Progress::Unused);
    assert_eq!(connection.data(2, Client, &[1200]).timer.progress(true), Progress::Unknown);
    assert_eq!(connection.data(9, Upstream, &[300]).timer.progress(false), Progress::Unknown);
    assert_eq!(connection.timer.progress(true), Progress::FirstCallAnswered);
    assert!(connection.data(100, Client, &[1200]).timer.has_shown_no_tickets());
    assert_eq!(connection.timer.progress(false), Progress::LaterCalls);
}

#[test]
fn tickets_are_not_taken_for_progress_wherever_they_fall_in_a_large_first_request() {
    for tickets in [&[250, 250][..], &[1100]] {
        for (first_at, last_at) in [(0, 0), (0, 1), (0, 2), (1, 1), (1, 2), (2, 2)] {
            let mut connection = Connection::tls13();
            for step in 0..3 {
                let due = tickets.iter().zip([first_at, last_at]).filter(|(_, at)| *at == step);
                for (ticket, _) in due {
                    connection.data(3 + step, Upstream, &[*ticket]);
                }
                if step < 2 {
                    connection.data(3 + step, Client, &[4096]);
                }
            }
            assert_eq!(connection.poll(900).timer.progress(false), Progress::Unknown);
            assert!(!connection.timer.has_shown_no_tickets());
        }
    }
}

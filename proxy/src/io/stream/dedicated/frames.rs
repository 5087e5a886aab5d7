//! The frames of a dedicated connection. It does no I/O.
//!
//! A frame is one byte for its type, three for the length of its payload, and the payload. TLS alone would not do,
//! because it cannot tell a reset from a half-close and then be used again, and has no keep-alive for a proxy to see.

use std::io;

use bytes::{Bytes, BytesMut};

/// The most bytes in one frame.
pub(super) const MAX_PAYLOAD_BYTES: usize = 256 << 10;
const MAX_MESSAGE_BYTES: usize = 4 << 10;

/// The type of a frame. The numbers are part of the protocol.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum FrameType {
    /// Bytes of the proxied connection.
    Data = 0,
    /// The sender's first frame for a proxied connection: the request, or the reply to it.
    Message = 1,
    /// A half-close.
    Finish = 2,
    /// The sender's last frame for a proxied connection. Without an earlier [`Self::Finish`], it is a reset.
    Close = 3,
    /// Keeps a proxy or a load balancer from closing an idle connection. It is ignored.
    KeepAlive = 4,
}

impl FrameType {
    /// The header of a frame with `length` bytes of payload, which must be at most [`MAX_PAYLOAD_BYTES`].
    pub(super) fn header(self, length: usize) -> [u8; 4] {
        ((self as u32) << 24 | length as u32).to_be_bytes()
    }
}

/// What the peer has sent for the current proxied connection, and has not been taken yet.
#[derive(Default)]
pub(super) struct FrameDecoder {
    pub(super) data: BytesMut,
    pub(super) message: Option<Bytes>,
    pub(super) is_finished: bool,
    pub(super) is_closed: bool,
    position: Position,
    has_begun_message: bool,
}

enum Position {
    Header { bytes: [u8; 4], length: usize },
    Data { remaining: usize },
    Message { received: BytesMut, remaining: usize },
}

impl Default for Position {
    fn default() -> Self {
        Self::Header { bytes: [0; 4], length: 0 }
    }
}

impl FrameDecoder {
    /// Decodes `input`, and returns how much it has used. What follows a close is left for the next decoder.
    pub(super) fn feed(&mut self, input: &[u8]) -> io::Result<usize> {
        let mut rest = input;
        while !rest.is_empty() && !self.is_closed {
            let mut take = |most: usize| rest.split_off(..most.min(rest.len())).unwrap_or_default();
            match &mut self.position {
                Position::Header { bytes, length } => {
                    let part = take(bytes.len() - *length);
                    bytes[*length..][..part.len()].copy_from_slice(part);
                    *length += part.len();
                    if *length == bytes.len() {
                        let header = *bytes;
                        self.position = self.begin_frame(header)?;
                    }
                }
                Position::Data { remaining } => {
                    self.data.reserve(*remaining);
                    let part = take(*remaining);
                    self.data.extend_from_slice(part);
                    *remaining -= part.len();
                    if *remaining == 0 {
                        self.position = Position::default();
                    }
                }
                Position::Message { received, remaining } => {
                    let part = take(*remaining);
                    received.extend_from_slice(part);
                    *remaining -= part.len();
                    if *remaining == 0 {
                        self.message = Some(received.split().freeze());
                        self.position = Position::default();
                    }
                }
            }
        }
        Ok(input.len() - rest.len())
    }

    /// Whether enough data has been gathered for one write. A frame that fits is not split.
    pub(super) fn is_full(&self) -> bool {
        let is_between_frames = matches!(self.position, Position::Header { .. });
        self.data.len() >= if is_between_frames { MAX_PAYLOAD_BYTES / 2 } else { MAX_PAYLOAD_BYTES }
    }

    fn begin_frame(&mut self, header: [u8; 4]) -> io::Result<Position> {
        let remaining = (u32::from_be_bytes(header) & 0x00ff_ffff) as usize;
        let is = |frame_type: FrameType| header[0] == frame_type as u8;
        match remaining {
            1..=MAX_PAYLOAD_BYTES if is(FrameType::Data) && self.has_begun_message && !self.is_finished => {
                return Ok(Position::Data { remaining });
            }
            1..=MAX_MESSAGE_BYTES if is(FrameType::Message) && !self.has_begun_message => {
                self.has_begun_message = true;
                return Ok(Position::Message { received: BytesMut::new(), remaining });
            }
            0 if is(FrameType::Finish) => self.is_finished = true,
            0 if is(FrameType::Close) => self.is_closed = true,
            0 if is(FrameType::KeepAlive) => {}
            _ => return Err(io::ErrorKind::InvalidData.into()),
        }
        Ok(Position::default())
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::FrameType::{Close, Data, Finish, KeepAlive, Message};
    use super::*;

    fn encode(frames: &[(FrameType, &[u8])]) -> Vec<u8> {
        frames
            .iter()
            .flat_map(|(frame_type, payload)| [&frame_type.header(payload.len())[..], payload].concat())
            .collect()
    }

    #[test]
    fn the_header_is_the_type_and_then_the_length() {
        assert_eq!([Data, Message, Finish, Close, KeepAlive].map(|one| one.header(0)[0]), [0, 1, 2, 3, 4]);
        assert_eq!(Data.header(0x01_0203), [0, 1, 2, 3]);
    }

    #[test]
    fn the_next_connections_request_is_left_after_a_close() {
        let first = encode(&[(Message, b"one"), (Close, b"")]);
        let both = [first.clone(), encode(&[(Message, b"two")])].concat();
        assert_eq!(FrameDecoder::default().feed(&both).unwrap(), first.len());
    }

    #[test]
    fn frames_that_are_out_of_order_or_too_long_are_refused() {
        for input in [
            encode(&[(Data, b"before the message")]),
            encode(&[(Message, b"one"), (Message, b"two")]),
            encode(&[(Message, b"one"), (Finish, b""), (Data, b"late")]),
            Message.header(MAX_MESSAGE_BYTES + 1).into(),
            [encode(&[(Message, b"one")]), Data.header(MAX_PAYLOAD_BYTES + 1).into()].concat(),
            vec![9, 0, 0, 0],
        ] {
            FrameDecoder::default().feed(&input).unwrap_err();
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_data_is_the_same_however_the_bytes_are_divided(parts in vec(vec(any::<u8>(), 1..40), 0..8), size in 1..50_usize) {
            let mut frames = vec![(Message, &b"request"[..])];
            frames.extend(parts.iter().flat_map(|part| [(Data, &part[..]), (KeepAlive, &[][..])]));
            frames.push((Finish, b""));
            let mut decoder = FrameDecoder::default();
            for chunk in encode(&frames).chunks(size) {
                prop_assert_eq!(decoder.feed(chunk).unwrap(), chunk.len());
            }
            prop_assert_eq!(&decoder.data[..], parts.concat());
            prop_assert_eq!(decoder.message.unwrap(), "request");
            prop_assert!(decoder.is_finished);
        }

        #[test]
        fn no_input_causes_a_panic(input in vec(prop_oneof![Just(0), 0..6_u8], 0..64)) {
            let _ = FrameDecoder::default().feed(&input);
        }
    }
}

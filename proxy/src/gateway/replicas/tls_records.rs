//! Finding the headers of TLS records in one direction of a connection. They are the part that is not encrypted.

/// Follows the records of one direction, however its bytes are divided into reads.
#[derive(Default)]
pub(super) struct RecordReader {
    header: [u8; HEADER_BYTES],
    /// How much of the next header has arrived.
    header_bytes: usize,
    /// How much of the current record's body has not arrived yet.
    body_bytes_left: usize,
}

/// The header of one TLS record.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Record {
    pub(super) content_type: u8,
    /// The length of the body, with the overhead of its encryption.
    pub(super) length: usize,
}

/// The content type of an alert that is sent before encryption begins, and of every alert in TLS 1.2.
pub(super) const ALERT: u8 = 21;
/// The content type of HTTP's bytes. In TLS 1.3, every encrypted record has it.
pub(super) const APPLICATION_DATA: u8 = 23;

impl RecordReader {
    /// Consumes `data` up to the end of the next header, and returns that header. It consumes all if there is none.
    pub(super) fn next(&mut self, data: &mut &[u8]) -> Option<Record> {
        let skipped = self.body_bytes_left.min(data.len());
        self.body_bytes_left -= skipped;
        *data = &data[skipped..];
        while self.header_bytes < HEADER_BYTES {
            self.header[self.header_bytes] = *data.split_off_first()?;
            self.header_bytes += 1;
        }
        let [content_type, _, _, high, low] = self.header;
        self.header_bytes = 0;
        self.body_bytes_left = u16::from_be_bytes([high, low]).into();
        Some(Record { content_type, length: self.body_bytes_left })
    }
}

const HEADER_BYTES: usize = 5;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_same_records_are_found_however_the_bytes_are_divided() {
        let bytes = [&[22, 3, 3, 1, 0][..], &[23; 256], &[23, 3, 3, 0, 0], &[21, 3, 3, 0, 2, 1, 0]].concat();
        for size in 1..=bytes.len() {
            let mut reader = RecordReader::default();
            let mut found = Vec::new();
            for mut read in bytes.chunks(size) {
                while let Some(record) = reader.next(&mut read) {
                    found.push((record.content_type, record.length));
                }
            }
            assert_eq!(found, [(22, 256), (23, 0), (21, 2)], "reads of {size} bytes");
        }
    }
}

//! Reading YAML and JSON as people save them, by the rules that kubectl follows.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

use crate::files::FileError;

/// The text of a file in UTF-8, or in UTF-16 with a byte order mark, as PowerShell writes it.
pub fn read_text(path: &Path) -> Result<String, FileError> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| FileError::io(path, &error))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(FileError::new(path, format!("is larger than {} MiB; split it", MAX_FILE_BYTES >> 20)));
    }
    decode(&bytes).map_err(|problem| FileError::new(path, problem))
}

/// Every document in `text` that is not empty. An error names the line.
pub fn documents<T: DeserializeOwned>(text: &str) -> Result<Vec<T>, String> {
    parse(text, false, DuplicateKeyPolicy::Error)
}

/// The same, but with `yes` and `0644` left as they were typed, for a caller that settles types later.
pub fn documents_as_typed(text: &str) -> Result<Vec<Value>, String> {
    parse(text, true, DuplicateKeyPolicy::Error)
}

/// Both of those readings of other people's manifests. Charts often repeat a label, and kubectl takes the last.
pub fn manifests(text: &str) -> Result<[Vec<Value>; 2], String> {
    Ok([parse(text, false, DuplicateKeyPolicy::LastWins)?, parse(text, true, DuplicateKeyPolicy::LastWins)?])
}

/// One document, which kubectl reads back as the same value.
pub fn to_text(value: &Value) -> Result<String, String> {
    let options = serde_saphyr::ser_options! { prefer_block_scalars: !has_leading_tab(value) };
    serde_saphyr::to_string_with_options(value, options).map_err(|error| error.to_string())
}

/// kubectl cannot read a block of text that begins with one.
fn has_leading_tab(value: &Value) -> bool {
    match value {
        Value::String(text) => text.trim_start_matches(['\n', ' ']).starts_with('\t'),
        Value::Array(items) => items.iter().any(has_leading_tab),
        Value::Object(fields) => fields.values().any(has_leading_tab),
        _ => false,
    }
}

fn parse<T: DeserializeOwned>(
    text: &str,
    as_typed: bool,
    duplicate_keys: DuplicateKeyPolicy,
) -> Result<Vec<T>, String> {
    // JSON allows what YAML does not: tabs for indentation, and one object straight after another.
    if text.trim_start().starts_with('{')
        && let Ok(documents) = serde_json::Deserializer::from_str(text).into_iter().collect()
    {
        return Ok(documents);
    }
    // The file's size bounds what it spells out. The parser's own limits still bound what aliases multiply.
    let spelled_out = text.len() + 100_000;
    let options = serde_saphyr::options! {
        legacy_octal_numbers: true,
        strict_booleans: as_typed,
        leading_zero_numbers_as_strings: as_typed,
        duplicate_keys: duplicate_keys,
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_documents: spelled_out,
            max_events: spelled_out * 2,
            max_nodes: spelled_out,
            max_total_scalar_bytes: spelled_out * 8,
        },
    };
    serde_saphyr::from_multiple_with_options(text, options)
        .map_err(|error| error.render_with_formatter(&serde_saphyr::UserMessageFormatter))
}

fn decode(bytes: &[u8]) -> Result<String, String> {
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    let bad = text.find(|c| c == '\0' || (malformed && c == char::REPLACEMENT_CHARACTER));
    match bad {
        Some(at) => Err(format!("line {} is not UTF-8 text; save the file as UTF-8", text[..at].split('\n').count())),
        // Files joined with `cat` have a mark at the start of each part.
        None => Ok(text.trim_start_matches('\u{feff}').replace("\n\u{feff}", "\n")),
    }
}

const MAX_FILE_BYTES: u64 = 256 << 20;

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(bytes: &[u8]) -> Result<Vec<Value>, String> {
        documents(&decode(bytes)?)
    }

    #[test]
    fn files_as_people_save_them_read_like_clean_ones() {
        let utf16: Vec<u8> = "\u{feff}a: 420\r\nb: true\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        let saved: [&[u8]; 6] = [
            b"\xef\xbb\xbfa: 420\r\nb: true",
            b"# note\n---\n---\na: 0644 # mode\nb: yes\n---\n",
            b"<<: &base {a: 420}\nb: true\n...\n",
            b"{\n\t\"a\": 420,\n\t\"b\": true\n}\n",
            b"---\n\xef\xbb\xbfa: 420\nb: true\n",
            &utf16,
        ];
        for bytes in saved {
            assert_eq!(read(bytes), Ok(vec![json!({"a": 420, "b": true})]), "{}", bytes.escape_ascii());
        }
    }

    #[test]
    fn text_that_looks_like_something_else_survives_being_written() {
        let texts =
            ["yes", "n", "Off", "0644", "1e3", "1_000", "12:30", "~", "", " a", "a: b", "#", "a\n b\n\n", "\x1b\u{85}"];
        let value = json!({"texts": texts, "on": {}, "long": "word  ".repeat(40), "list": [[], null, 1.5]});
        assert_eq!(read(to_text(&value).unwrap().as_bytes()), Ok(vec![value]));
    }

    #[test]
    fn errors_name_the_line() {
        assert!(read(b"a: 1\nb: caf\xe9\n").unwrap_err().starts_with("line 2 is not UTF-8"));
        let error = read(b"a: 1\nb: 2\na: 3\n").unwrap_err();
        assert!(error.contains("line 3") && !error.contains('\n'), "{error}");
    }

    #[test]
    fn an_alias_bomb_is_refused() {
        let levels = (1..30).map(|n| format!("a{n}: &a{n} [*a{m}, *a{m}, *a{m}]\n", m = n - 1));
        let bomb = format!("a0: &a0 [x]\n{}", levels.collect::<String>());
        assert!(read(bomb.as_bytes()).is_err());
    }
}

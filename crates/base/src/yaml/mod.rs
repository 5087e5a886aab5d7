//! Reading and writing YAML and JSON by the rules that kubectl follows.
//!
//! Every function here parses into a [`Value`], and none is generic. The YAML deserializer is very large, and the
//! compiler would emit another copy of it for each target type. Deserialize your own type from the `Value`, and use a
//! [`SourceMap`] if an error needs a line number.

mod source_map;

use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

pub use self::source_map::{PathSegment, SourceMap};
pub use crate::deprecated::in_yaml::*;

/// Parses every document in `text`, leaving out the empty ones. A repeated key in YAML is an error.
///
/// As in kubectl, an unquoted `yes` is a boolean and `0644` is an octal number.
pub fn parse(text: &str) -> Result<Vec<Value>, YamlError> {
    parse_with(text, AmbiguousScalars::Resolve, DuplicateKeyPolicy::Error)
}

/// Parses like [`parse`], but leaves an unquoted `yes` or `0644` as a string.
///
/// This is for a caller that decides later, from the field, which type was meant.
pub fn parse_as_written(text: &str) -> Result<Vec<Value>, YamlError> {
    parse_with(text, AmbiguousScalars::KeepAsStrings, DuplicateKeyPolicy::Error)
}

/// Parses Kubernetes manifests that another tool may have generated.
///
/// If a key is repeated, the last value wins. Helm charts often repeat a label, and kubectl accepts that.
pub fn parse_manifests(text: &str) -> Result<ParsedManifests, YamlError> {
    Ok(ParsedManifests {
        documents: parse_with(text, AmbiguousScalars::Resolve, DuplicateKeyPolicy::LastWins)?,
        as_written: parse_with(text, AmbiguousScalars::KeepAsStrings, DuplicateKeyPolicy::LastWins)?,
    })
}

/// Writes one YAML document, which kubectl reads back as the same value.
pub fn to_text(value: &Value) -> Result<String, String> {
    // kubectl cannot read a block scalar that begins with a tab.
    let options = serde_saphyr::ser_options! { prefer_block_scalars: !has_string_with_leading_tab(value) };
    serde_saphyr::to_string_with_options(value, options).map_err(|error| error.to_string())
}

/// Two readings of the same manifests, with the documents in the same order.
#[derive(Debug)]
pub struct ParsedManifests {
    /// The documents as kubectl reads them.
    pub documents: Vec<Value>,
    /// The documents with each unquoted `yes` or `0644` left as a string.
    pub as_written: Vec<Value>,
}

/// Text that is neither valid YAML nor valid JSON. The message is one line, and gives the line number of the fault.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct YamlError(String);

impl From<YamlError> for String {
    fn from(error: YamlError) -> Self {
        error.0
    }
}

/// How to read unquoted scalars such as `yes` and `0644`, which YAML 1.1 takes for booleans and octal numbers.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum AmbiguousScalars {
    Resolve,
    KeepAsStrings,
}

/// The parser's options for `text`.
pub(crate) fn parser_options(
    text: &str,
    scalars: AmbiguousScalars,
    duplicate_keys: DuplicateKeyPolicy,
) -> serde_saphyr::Options {
    // These limits grow with the text, so a large file is accepted. The parser's default limits on aliases still
    // apply, so a small file cannot expand into a huge value.
    let size_limit = text.len() + 100_000;
    let keep_as_strings = scalars == AmbiguousScalars::KeepAsStrings;
    serde_saphyr::options! {
        legacy_octal_numbers: true,
        strict_booleans: keep_as_strings,
        leading_zero_numbers_as_strings: keep_as_strings,
        duplicate_keys: duplicate_keys,
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_documents: size_limit,
            max_events: size_limit * 2,
            max_nodes: size_limit,
            max_total_scalar_bytes: size_limit * 8,
        },
    }
}

// Inlining this into another crate would instantiate the deserializer there again.
#[inline(never)]
fn parse_with(
    text: &str,
    scalars: AmbiguousScalars,
    duplicate_keys: DuplicateKeyPolicy,
) -> Result<Vec<Value>, YamlError> {
    // JSON allows what YAML does not: tabs for indentation, and one object straight after another.
    if text.trim_start().starts_with('{')
        && let Ok(documents) = serde_json::Deserializer::from_str(text).into_iter().collect()
    {
        return Ok(documents);
    }
    serde_saphyr::from_multiple_with_options(text, parser_options(text, scalars, duplicate_keys))
        .map_err(|error| YamlError(error.render_with_formatter(&serde_saphyr::UserMessageFormatter)))
}

fn has_string_with_leading_tab(value: &Value) -> bool {
    match value {
        Value::String(text) => text.trim_start_matches(['\n', ' ']).starts_with('\t'),
        Value::Array(items) => items.iter().any(has_string_with_leading_tab),
        Value::Object(fields) => fields.values().any(has_string_with_leading_tab),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(bytes: &[u8]) -> Result<Vec<Value>, String> {
        Ok(parse(&crate::files::decode(bytes)?)?)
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

//! Escaping untrusted text for logs, headers, terminals and shells, and turning errors into text.

use std::error::Error;
use std::io;

/// Escapes control characters, Unicode line separators and bidirectional overrides in `text`.
///
/// The result cannot forge a log line, send commands to a terminal, or reorder the text around it.
pub fn one_line(text: &str) -> String {
    escape(text, |c| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'))
}

/// Escapes `text` to printable ASCII, which is safe in any HTTP header or status line.
///
/// A result of more than `limit` bytes is truncated, and ends in `...`.
pub fn printable_ascii(text: &str, limit: usize) -> String {
    let mut escaped = escape(text, |c| !matches!(c, ' '..='~'));
    if escaped.len() > limit {
        escaped.truncate(limit.saturating_sub(3));
        escaped.push_str("...");
    }
    escaped
}

/// Quotes `text` so that a POSIX shell reads it as one word. Text that needs no quotes is returned as it is.
pub fn shell_word(text: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./:=,@".contains(c);
    if !text.is_empty() && text.chars().all(is_plain) {
        text.into()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

/// Formats an error and its causes as `error: cause: cause`. A cause that the message already quotes is left out.
pub fn with_causes(error: &dyn Error) -> String {
    let mut message = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| (*cause).source()).map(ToString::to_string) {
        if !message.contains(&cause) {
            message = format!("{message}: {cause}");
        }
    }
    message
}

/// The message of the innermost cause of an error, which is usually the most specific.
pub fn root_cause(error: &dyn Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

/// Formats an I/O error for use inside a sentence. An OS error is put in lower case, and loses its `(os error N)`.
pub fn describe_io_error(error: &io::Error) -> String {
    if error.raw_os_error().is_none() {
        return error.to_string();
    }
    let message = error.to_string();
    message.split(" (os error").next().unwrap_or_default().to_lowercase()
}

fn escape(text: &str, needs_escape: impl Fn(char) -> bool) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if needs_escape(c) {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_become_escapes() {
        assert_eq!(one_line("é\r\n\x1b[2J\u{202e}"), r"é\r\n\u{1b}[2J\u{202e}");
    }

    #[test]
    fn ascii_is_truncated_to_its_limit() {
        assert_eq!(printable_ascii("é\n", 20), r"\u{e9}\n");
        assert_eq!(printable_ascii("abcdefghij", 8), "abcde...");
    }
}

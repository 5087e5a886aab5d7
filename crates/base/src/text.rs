//! Keeping other people's text from becoming structure in a log line, a status line or a terminal.

use std::error::Error;
use std::io;

/// `text` on one line, with control characters and those that reorder text written as escapes.
pub fn one_line(text: &str) -> String {
    escape(text, |c| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'))
}

/// `text` as at most `limit` bytes of printable ASCII, which any header or status line can hold.
pub fn printable_ascii(text: &str, limit: usize) -> String {
    let mut escaped = escape(text, |c| !matches!(c, ' '..='~'));
    if escaped.len() > limit {
        escaped.truncate(limit.saturating_sub(3));
        escaped.push_str("...");
    }
    escaped
}

/// `text` as one word for a shell, quoted only if it must be.
pub fn shell_word(text: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./:=,@".contains(c);
    if !text.is_empty() && text.chars().all(is_plain) {
        text.into()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

/// An error with its causes, leaving out those that an outer message already quotes.
pub fn with_causes(error: &dyn Error) -> String {
    let mut message = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| (*cause).source()).map(ToString::to_string) {
        if !message.contains(&cause) {
            message = format!("{message}: {cause}");
        }
    }
    message
}

/// The innermost cause of an error, which is the one that names what happened.
pub fn root_cause(error: &dyn Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

/// An error without its `(os error N)`.
pub fn describe_io_error(error: &io::Error) -> String {
    if error.raw_os_error().is_none() {
        return error.to_string();
    }
    error.to_string().split(" (os error").next().unwrap_or_default().to_lowercase()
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
    fn ascii_is_cut_to_its_limit() {
        assert_eq!(printable_ascii("é\n", 20), r"\u{e9}\n");
        assert_eq!(printable_ascii("abcdefghij", 8), "abcde...");
    }
}

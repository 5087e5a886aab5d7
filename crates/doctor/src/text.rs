//! Helpers for the text that the doctor prints.

use hookway_base::text::one_line;

/// Escapes the control characters in `text`, and hides the credentials of any URL in it.
///
/// All output passes through here, because much of it quotes objects that other people wrote.
pub(crate) fn sanitize(text: &str) -> String {
    let without_credentials = |word: &str| match (word.split_once("://"), word.rsplit_once('@')) {
        (Some((scheme, _)), Some((before_host, host))) if before_host.len() > scheme.len() => {
            format!("{scheme}://***@{host}")
        }
        _ => word.into(),
    };
    one_line(text).split(' ').map(without_credentials).collect::<Vec<_>>().join(" ")
}

/// Joins the first few of `items` with `separator`, and says how many more there are.
pub(crate) fn short_list(items: impl IntoIterator<Item = impl ToString>, separator: &str) -> String {
    let mut items = items.into_iter();
    let shown: Vec<_> = items.by_ref().take(MAX_LISTED).map(|item| item.to_string()).collect();
    let shown = shown.join(separator);
    match items.count() {
        0 => shown,
        more => format!("{shown}{separator}and {more} more"),
    }
}

/// Formats `host:port`, with brackets around an IPv6 address.
pub(crate) fn authority(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

const MAX_LISTED: usize = 4;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_holds_no_password_and_no_control_character() {
        assert_eq!(sanitize("via http://bob:p@ss@proxy:3128 now"), "via http://***@proxy:3128 now");
        let harmless = "mail bob@example.com at https://example.com";
        assert_eq!(sanitize(harmless), harmless);
        assert_eq!(sanitize("a\x1b[2J\nb"), "a\\u{1b}[2J\\nb");
    }

    #[test]
    fn long_lists_are_shortened() {
        assert_eq!(short_list(1..=4, ", "), "1, 2, 3, 4");
        assert_eq!(short_list(1..=9, ", "), "1, 2, 3, 4, and 5 more");
    }
}

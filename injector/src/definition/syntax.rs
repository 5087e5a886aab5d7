//! Kubernetes' rules for names and labels.

/// Whether `text` can name a volume or a namespace.
pub(super) fn is_dns_label(text: &str) -> bool {
    text.len() <= 63 && is_word(text, "-") && !text.contains(|letter: char| letter.is_ascii_uppercase())
}

/// Whether `text` is a label's key, such as `app` or `example.com/team`.
pub(super) fn is_label_key(text: &str) -> bool {
    let (prefix, name) = text.split_once('/').unwrap_or(("none", text));
    prefix.len() <= 253 && prefix.split('.').all(is_dns_label) && !name.is_empty() && is_label_value(name)
}

pub(super) fn is_label_value(text: &str) -> bool {
    text.is_empty() || (text.len() <= 63 && is_word(text, "-_."))
}

/// Whether `text` has only letters, digits and `punctuation`, and begins and ends with a letter or a digit.
fn is_word(text: &str, punctuation: &str) -> bool {
    let is_alphanumeric = |letter: char| letter.is_ascii_alphanumeric();
    text.starts_with(is_alphanumeric)
        && text.ends_with(is_alphanumeric)
        && text.chars().all(|letter| is_alphanumeric(letter) || punctuation.contains(letter))
}

//! Removing keys, tokens and passwords from what goes into a bundle.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex_lite::Regex;
use secrecy::ExposeSecret;
use serde_json::Value;

/// Removes whatever has the form of a secret, and the secrets that it has been told of in any form of text.
#[derive(Default)]
pub(super) struct Redactor {
    known: BTreeSet<String>,
}

impl Redactor {
    /// Learns the credentials in a kubeconfig.
    pub(super) fn learn_kubeconfig(&mut self, config: &kube::Config) {
        let user = &config.auth_info;
        for secret in [&user.token, &user.password, &user.client_key_data].into_iter().flatten() {
            self.learn(secret.expose_secret());
        }
        if let Some(token) = user.token_file.as_ref().and_then(|path| std::fs::read_to_string(path).ok()) {
            self.learn(token.trim());
        }
        if let Some(url) = &config.proxy_url {
            self.learn_proxy(&url.to_string());
        }
    }

    /// Learns the secret in an environment variable, if it names a proxy or is one of Hookway's that holds a secret.
    pub(super) fn learn_variable(&mut self, name: &str, value: &str) {
        if name.to_uppercase().ends_with("_PROXY") {
            self.learn_proxy(value);
        } else if name.starts_with("HOOKWAY_") && SECRET_KEY.is_match(name) {
            self.learn(value);
        }
    }

    /// Learns the password in a proxy's URL, which need not have a scheme.
    fn learn_proxy(&mut self, url: &str) {
        let without_scheme = url.split_once("://").map_or(url, |(_, rest)| rest);
        if let Some((user_info, _)) = without_scheme.rsplit_once('@') {
            let password = user_info.split_once(':').map_or(user_info, |(_, password)| password);
            self.learn(password);
            self.learn(&percent_encoding::percent_decode_str(password).decode_utf8_lossy());
        }
    }

    pub(super) fn text(&self, text: &str) -> String {
        let mut text = text.to_owned();
        // The known secrets go first, because a pattern may remove only a part of one. The longest may contain others.
        let mut known: Vec<_> = self.known.iter().collect();
        known.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        for secret in known {
            text = text.replace(secret, REDACTED);
        }
        for pattern in &*PATTERNS {
            text = pattern.replace_all(&text, format!("${{before}}{REDACTED}${{after}}")).into_owned();
        }
        text
    }

    /// Redacts each string by itself, so that the result is still JSON.
    pub(super) fn json(&self, value: Value) -> Value {
        match value {
            Value::String(text) => self.text(&text).into(),
            Value::Array(items) => items.into_iter().map(|item| self.json(item)).collect(),
            Value::Object(fields) => {
                let redact = |(key, value): (String, Value)| {
                    let is_secret = value.is_string() && SECRET_KEY.is_match(&key);
                    (key, if is_secret { REDACTED.into() } else { self.json(value) })
                };
                fields.into_iter().map(redact).collect()
            }
            other => other,
        }
    }

    fn learn(&mut self, secret: &str) {
        if secret.len() >= MIN_KNOWN_BYTES {
            self.known.insert(secret.into());
        }
    }
}

/// Each pattern matches a secret. Its groups `before` and `after`, if it has them, are the parts to keep.
static PATTERNS: LazyLock<[Regex; 9]> = LazyLock::new(|| {
    [
        // A private key as PEM, which a log may have cut at either end, and anything that is PEM in base64.
        r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(-----END [A-Z ]*PRIVATE KEY-----|\z)",
        r"(?m)(^.*[A-Za-z0-9+/]{64}\r?\n)*.*-----END [A-Z ]*PRIVATE KEY-----",
        r"LS0tLS1CRUdJTi[A-Za-z0-9+/=]*",
        // The user and the password in a URL, and in a proxy's address that has no scheme.
        r"(?P<before>://)([^\s/:]*:\S*|[^\s/]*)(?P<after>@)",
        r#"(?i)(?P<before>proxy(-url)?\\?["']?(=|: ?)\\?["']?)[^\s:/]*:[^\s/]\S*(?P<after>@)"#,
        // A JWT, such as a ServiceAccount's token, and a bootstrap token.
        r"eyJ[\w-]{8,}\.[\w-]+\.[\w-]*|\b[a-z0-9]{6}\.[a-z0-9]{16}\b",
        r"(?i)(?P<before>\b(bearer|authorization\W{1,4}basic) )[\w.~+/=-]{8,}",
        // The value of a flag or a key whose name says that it is a secret.
        r#"(?i)(?P<before>(token|passw(or)?d|key-data)\\?["']?(=|: ?))(\\?"[^"\n]*"|'[^'\n]*'|[^\s"']+)"#,
        r"(?i)(?P<before>--[\w-]*(token|password) )[^\s-]\S*",
    ]
    .map(compile)
});

static SECRET_KEY: LazyLock<Regex> = LazyLock::new(|| compile(r"(?i)(token|passw(or)?d|key-data)$"));

fn compile(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the patterns are valid")
}

const REDACTED: &str = "[redacted]";
/// A shorter secret is removed only where a pattern finds it. Removing it from ordinary words would give it away.
const MIN_KNOWN_BYTES: usize = 6;

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn secrets_are_found_by_their_form() {
        let line = "SECRET".repeat(11);
        for text in [
            "-----BEGIN EC PRIVATE KEY-----\nSECRET\n-----END EC PRIVATE KEY-----",
            r#"{"key": "-----BEGIN PRIVATE KEY-----\nSECRET\n-----END PRIVATE KEY-----\n"}"#,
            "-----BEGIN RSA PRIVATE KEY-----\nSECRET",
            &format!("{line}\nhost unit[1]: {line}\nhost unit[1]: -----END PRIVATE KEY-----"),
            "data LS0tLS1CRUdJTiBSECRET==",
            "dialling http://user:SECRET@proxy:3128 failed",
            "socks5://user:a@SECRET/b@proxy",
            "https://SECRET@example.com/",
            "https_proxy=user:SECRET@proxy:3128",
            "eyJhbGciOiJSUzI1NiJ9.SECRET.SECRET",
            "Authorization: Bearer SECRETSECRET",
            "Proxy-Authorization: Basic SECRETSECRET",
            "--token=SECRET --password SECRET",
            r#"{"token":"a SECRET"} password: 'a SECRET' {\"token\":\"SECRET\"}"#,
        ] {
            let redacted = Redactor::default().text(text);
            assert!(!redacted.contains("SECRET"), "{redacted}");
        }
    }

    #[test]
    fn what_only_names_a_secret_is_kept() {
        let text =
            "--token-file=/run/token --tls-key-file /etc/tls.key https://10.0.0.1:443/a NO_PROXY=.svc,10.0.0.0/8";
        assert_eq!(Redactor::default().text(text), text);
    }

    #[test]
    fn a_proxys_password_is_also_removed_where_it_stands_alone() {
        let mut redactor = Redactor::default();
        redactor.learn_proxy("user:two%20words@proxy:3128");
        assert_eq!(redactor.text("two words, two%20words"), "[redacted], [redacted]");
    }

    #[test]
    fn json_keeps_its_structure() {
        let redacted = Redactor::default().json(json!({"a": ["http://u:p@h", 1], "token": "t"}));
        assert_eq!(redacted, json!({"a": ["http://[redacted]@h", 1], "token": "[redacted]"}));
    }
}

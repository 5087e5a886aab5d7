//! What the doctor reports.

use hookway_base::text::one_line;
use serde_json::{Value, json};

#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub code: Code,
    pub severity: Severity,
    /// `Kind/name`. For a webhook, the object that refers to it.
    pub subject: String,
    pub evidence: String,
    pub breaks: String,
    /// Lines for a shell: commands, and comments that start with `#`.
    pub fix: Vec<String>,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Severity {
    Error,
    Warning,
    Info,
}

/// Scripts match on the names, so none ever changes its meaning.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Code {
    ServiceMissing,
    PortMissing,
    NoEndpoints,
    NoneReady,
    ServiceType,
    NoRoute,
    ConnectTimeout,
    ConnectRefused,
    MtuBlackHole,
    OutsideNodeNetwork,
    ProxyEnv,
    HostDns,
    CaBundleEmpty,
    TlsHandshake,
    TlsUnknownCa,
    TlsWrongName,
    TlsExpired,
    TlsNotYetValid,
    TlsExpiring,
    ReviewVersion,
    BadReply,
    ApiUnavailable,
    SelfDeadlock,
    AggregationFlags,
    AdmissionPluginOff,
    RbacMissing,
    GatewayMissing,
    AgentMissing,
    InjectionMissed,
}

impl Code {
    pub fn name(self) -> String {
        json!(self).as_str().unwrap_or_default().into()
    }

    /// Whether packets get nowhere, as opposed to being answered with a refusal.
    pub fn is_unreachable(self) -> bool {
        matches!(self, Self::NoRoute | Self::ConnectTimeout | Self::OutsideNodeNetwork)
    }
}

impl Severity {
    pub fn name(self) -> &'static str {
        match self {
            Self::Error => "error",
            Self::Warning => "warning",
            Self::Info => "info",
        }
    }
}

impl Finding {
    /// `title` tells apart the webhooks of one object.
    pub(crate) fn json(&self, title: Option<&str>) -> Value {
        json!({
            "code": self.code,
            "severity": self.severity.name(),
            "subject": safe(&self.subject),
            "message": safe(&format!("{}{}. {}.", title.map(|title| format!("{title}: ")).unwrap_or_default(), self.evidence, self.breaks)),
            "fix": Vec::from_iter(self.fix.iter().map(|line| safe(line))).join("\n"),
        })
    }
}

/// `text` with its control characters escaped, and without the credentials of any URL. All output goes through here.
pub(crate) fn safe(text: &str) -> String {
    let without_credentials = |word: &str| match word.split_once("://").zip(word.rsplit_once('@')) {
        Some(((scheme, _), (before, host))) if before.len() > scheme.len() => format!("{scheme}://***@{host}"),
        _ => word.into(),
    };
    Vec::from_iter(one_line(text).split(' ').map(without_credentials)).join(" ")
}

/// The first few of `items`, and how many more there are.
pub(crate) fn some_of(items: impl IntoIterator<Item = impl ToString>, separator: &str) -> String {
    let mut items = items.into_iter();
    let shown = Vec::from_iter(items.by_ref().take(SHOWN).map(|item| item.to_string())).join(separator);
    match items.count() {
        0 => shown,
        more => format!("{shown}{separator}and {more} more"),
    }
}

const SHOWN: usize = 4;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_holds_no_password_and_no_control_character() {
        assert_eq!(safe("via http://bob:p@ss@proxy:3128 now"), "via http://***@proxy:3128 now");
        assert_eq!(safe("mail bob@example.com at https://example.com"), "mail bob@example.com at https://example.com");
        assert_eq!(safe("a\x1b[2J\nb"), "a\\u{1b}[2J\\nb");
    }

    #[test]
    fn long_lists_are_cut() {
        assert_eq!(some_of(1..=4, ", "), "1, 2, 3, 4");
        assert_eq!(some_of(1..=9, ", "), "1, 2, 3, 4, and 5 more");
    }
}

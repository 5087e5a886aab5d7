//! What the first release exported and has since changed. Nothing in the workspace uses it.

#![allow(deprecated)]

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{Report, Severity, finding};

#[deprecated(note = "renamed to `ProbeProgress`")]
pub type Progress = crate::probe::ProbeProgress;

#[deprecated(note = "renamed to `ObjectSource`")]
pub type Source = crate::source::ObjectSource;

/// A finding whose code the first release had.
#[deprecated(note = "use `Report::json`, which also has the findings with newer codes")]
#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub code: Code,
    pub severity: Severity,
    pub subject: String,
    pub evidence: String,
    pub breaks: String,
    pub fix: Vec<String>,
}

/// The codes that the first release had. Callers may match on them exhaustively, so none can be added here.
#[deprecated(note = "use the codes in `Report::json`")]
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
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

    pub fn is_unreachable(self) -> bool {
        matches!(self, Self::NoRoute | Self::ConnectTimeout | Self::OutsideNodeNetwork)
    }
}

impl Report {
    #[deprecated(note = "use `json`, which also has the findings with newer codes")]
    pub fn findings(&self) -> impl Iterator<Item = &Finding> {
        self.released_findings.0.get_or_init(|| self.all_findings().filter_map(released).collect()).iter()
    }
}

/// Owns the findings that [`Report::findings`] lends out.
#[derive(Default)]
pub(crate) struct ReleasedFindings(std::sync::OnceLock<Vec<Finding>>);

fn released(finding: &finding::Finding) -> Option<Finding> {
    Some(Finding {
        code: Code::deserialize(json!(finding.code)).ok()?,
        severity: finding.severity,
        subject: finding.subject.clone(),
        evidence: finding.evidence.clone(),
        breaks: finding.breaks.clone(),
        fix: finding.fix.clone(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_finding_with_a_released_code_is_still_listed() {
        let finding = finding::Finding {
            code: finding::Code::NoRoute,
            severity: Severity::Error,
            subject: "Host/a".into(),
            evidence: String::new(),
            breaks: String::new(),
            fix: Vec::new(),
        };
        let report = Report { cluster_findings: vec![finding], ..Report::default() };
        let listed: Vec<_> = report.findings().map(|finding| (finding.code, &*finding.subject)).collect();
        assert_eq!(listed, [(Code::NoRoute, "Host/a")]);
    }
}

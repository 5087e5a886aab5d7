//! A problem, which is what a check of one webhook returns.

use std::net::IpAddr;

use hookway_cluster::status::RefusalCode;

use crate::finding::{Code, Severity};
use crate::text::short_list;

/// Something that is wrong with a webhook. It becomes a `Finding` once `advice` has added the consequence and the fix.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Problem {
    pub(crate) code: Code,
    pub(crate) severity: Severity,
    /// What the doctor observed, as a clause without a full stop.
    pub(crate) evidence: String,
    /// Why a proxy refused the call, if one did and the reason is known. The fix then depends on this too.
    pub(crate) proxy_cause: Option<ProxyCause>,
    /// The API server whose call failed, if another API server's call worked. The cause is then on its host.
    pub(crate) only_from: Option<IpAddr>,
}

/// The reason that a proxy gave for refusing a call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ProxyCause {
    /// A Hookway gateway refused it.
    Hookway(RefusalCode),
    /// Konnectivity's server has no agent connected.
    NoKonnectivityAgent,
}

impl Problem {
    /// Makes a problem with the usual severity of its code, which is an error unless a certificate is only expiring.
    pub(crate) fn new(code: Code, evidence: String) -> Self {
        let severity = if code == Code::TlsExpiring { Severity::Warning } else { Severity::Error };
        Self { code, severity, evidence, proxy_cause: None, only_from: None }
    }

    /// Lowers the severity to a warning, for a problem that may not make real calls fail.
    pub(crate) fn into_warning(self) -> Self {
        Self { severity: Severity::Warning, ..self }
    }

    /// Whether the problem is known to make calls fail.
    pub(crate) fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }
}

/// Merges the problems that share a code, and puts the most serious first.
///
/// A merged problem lists the evidence of its most serious members only.
pub(crate) fn merge_by_code(mut problems: Vec<Problem>) -> Vec<Problem> {
    problems.sort_by_key(|problem| problem.severity);
    let mut groups: Vec<Vec<Problem>> = Vec::new();
    for problem in problems {
        match groups.iter_mut().find(|group| group[0].code == problem.code) {
            Some(group) if group[0].severity == problem.severity && !group.contains(&problem) => group.push(problem),
            Some(_) => {}
            None => groups.push(vec![problem]),
        }
    }
    let merge = |group: &Vec<Problem>| Problem {
        evidence: short_list(group.iter().map(|problem| &problem.evidence), "; "),
        proxy_cause: group.iter().find_map(|problem| problem.proxy_cause),
        ..group[0]
    };
    groups.iter().map(merge).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_merged_problem_lists_its_most_serious_evidence_once() {
        let refused = |evidence: &str| Problem::new(Code::ConnectRefused, evidence.into());
        let expiring = Problem::new(Code::TlsExpiring, "soon".into());
        let problems = vec![expiring.clone(), refused("c").into_warning(), refused("a"), refused("b"), refused("a")];
        assert_eq!(merge_by_code(problems), [refused("a; b"), expiring]);
    }
}

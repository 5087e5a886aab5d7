//! Checking that a webhook accepts a review version that the API server can send.

use crate::finding::Code;
use crate::problem::Problem;
use crate::webhook::Webhook;

/// Reports a webhook that lists neither `v1` nor `v1beta1`.
pub(super) fn check(webhook: &Webhook) -> Option<Problem> {
    if webhook.review_version().is_some() {
        return None;
    }
    let listed = webhook.listed_review_versions()?;
    let evidence = format!("it takes reviews in {listed:?}, and the API server knows only v1 and v1beta1");
    Some(Problem::new(Code::ReviewVersion, evidence))
}

//! The commands that suspend and resume a webhook, as lines of a fix.

use hookway_base::text::shell_word;

use crate::webhook::Webhook;

/// The fix for a webhook that is suspended.
pub(super) fn fix_suspended(webhook: &Webhook) -> Vec<String> {
    vec!["# Once it is repaired, enforce its policy again:".into(), command("resume", webhook)]
}

/// The fix for a webhook whose suspension was undone.
pub(super) fn fix_undone(webhook: &Webhook) -> Vec<String> {
    vec![
        "# If it is still broken, stop its owner and suspend it again. Otherwise, remove the record:".into(),
        command("resume", webhook),
    ]
}

/// Runs `subcommand`, which is `suspend` or `resume`, on this admission webhook and on no other.
pub(super) fn command(subcommand: &str, webhook: &Webhook) -> String {
    let name = webhook.admission().map_or("", |admission| &admission.name);
    format!("hookway {subcommand} {}", shell_word(&format!("{}/{name}", webhook.subject())))
}

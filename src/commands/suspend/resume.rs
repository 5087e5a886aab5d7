//! `hookway resume`: ending a suspension, and testing the webhook afterwards.

use std::time::Duration;

use anyhow::Result;
use clap::Args;
use hookway_cluster::api::Connection;
use hookway_cluster::suspension::Suspension;
use hookway_doctor::ObjectSource;
use serde_json::Value;
use tokio::time::sleep;

use super::api::ConfigurationApi;
use super::configuration::items;
use super::target::Target;
use super::{DRY_RUN_NOTE, Selection, command_line, say, warn, warn_of_damaged_record};
use crate::commands::doctor::DoctorCommand;
use crate::settings::Settings;

/// The flags of `hookway resume`.
#[derive(Debug, Args)]
pub(crate) struct ResumeCommand {
    #[command(flatten)]
    selection: Selection,
}

impl ResumeCommand {
    pub(crate) async fn run(&self, settings: &Settings) -> Result<()> {
        let (connection, api) = self.selection.connect(settings).await?;
        let mut resumed = Vec::new();
        for mut target in api.find(&self.selection.names, Target::has_suspension).await? {
            resumed.extend(resume(&api, &mut target).await?);
        }
        if api.is_dry_run {
            say(DRY_RUN_NOTE);
        } else if !resumed.is_empty() {
            test_webhooks(&resumed, connection, settings).await;
        }
        Ok(())
    }
}

/// Resumes the webhooks of `target`, says so for each, and returns the suspensions that it ended.
async fn resume(api: &ConfigurationApi, target: &mut Target) -> Result<Vec<Suspension>> {
    api.patch(target, |target| target.configuration.resuming(|name| target.includes(name))).await?;
    warn_of_damaged_record(&target.configuration);
    if !target.has_suspension() {
        // Kyverno replaces the annotations too, so an undone suspension need not have left its record.
        say(&format!("{} is not suspended.", target.full_name()));
        say(&format!("  If it was, it has been resumed, or rewritten by {}.", target.configuration.describe_owner()));
    }
    let mut ended = Vec::new();
    for webhook in target.webhooks() {
        let Some(suspension) = target.configuration.suspension_of(webhook) else { continue };
        let title = target.title(webhook);
        let attribution = suspension.attribution();
        say(&match (suspension.undone, api.is_dry_run) {
            (false, false) => format!("Resumed {title}, which was suspended {attribution}."),
            (false, true) => format!("Would resume {title}, which was suspended {attribution}."),
            (true, _) => format!("{title} was suspended {attribution}, but something else has already undone that."),
        });
        ended.push(suspension);
    }
    Ok(ended)
}

/// Runs the doctor, and says of each webhook whether it works. The API server can call it only now that it is resumed.
async fn test_webhooks(resumed: &[Suspension], connection: Connection, settings: &Settings) {
    sleep(PROPAGATION_DELAY).await;
    let report = match DoctorCommand::default().examine(settings, ObjectSource::Cluster(Box::new(connection))).await {
        Ok(report) if report.failure.is_none() => report.json(),
        Ok(report) => return warn(&format!("it could not be tested: {}", report.failure.unwrap_or_default())),
        Err(error) => return warn(&format!("it could not be tested: {error}")),
    };
    for Suspension { configuration, webhook, .. } in resumed {
        let title = format!("webhook \"{webhook}\"");
        let entry = items(&report["webhooks"])
            .iter()
            .find(|entry| entry["subject"] == *configuration && entry["name"] == *webhook)
            .unwrap_or(&Value::Null);
        let detail = entry["detail"].as_str().unwrap_or("the doctor did not find it");
        match entry["verdict"].as_str() {
            Some("ok") => say(&format!("The API server's call to {title} works.")),
            Some("failed") => {
                warn(&format!("{title} is still broken: {detail}"));
                let suspend = command_line("suspend", [format!("{configuration}/{webhook}")], settings);
                warn(&format!("`hookway doctor` has the fix. Until then: {suspend}"));
            }
            _ => warn(&format!("{title} could not be tested, and may still be broken: {detail}")),
        }
    }
}

/// The time that the patch is given to reach every API server.
const PROPAGATION_DELAY: Duration = Duration::from_secs(1);

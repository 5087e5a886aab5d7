//! `hookway suspend` and `hookway resume`: making the API server skip an admission webhook, and call it again.
//!
//! `hookway_cluster::suspension` describes what is stored. Here, `target` interprets names, `configuration` builds the
//! patches and `api` sends them. Nothing else in Hookway suspends a webhook.

mod api;
mod configuration;
mod policy;
mod resume;
mod target;

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use hookway_base::host;
use hookway_base::text::{one_line, shell_word};
use hookway_cluster::api::Connection;
use k8s_openapi::jiff::Timestamp;
use nix::unistd::{Uid, User};
use tokio::time::{Instant, sleep};

use self::api::ConfigurationApi;
pub(super) use self::api::list_suspensions;
use self::configuration::{Author, Configuration, is_suspended, name_of};
pub(crate) use self::resume::ResumeCommand;
use self::target::Target;
use super::kubeconfig::connect_as_administrator;
use super::output::print_line;
use crate::settings::{Settings, values};

/// The flags of `hookway suspend`.
#[derive(Debug, Args)]
pub(crate) struct SuspendCommand {
    #[command(flatten)]
    selection: Selection,
    /// How long to watch afterwards for a controller that undoes the suspension
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = values::duration)]
    watch_for: Duration,
}

/// The flags that both commands have.
#[derive(Debug, Args)]
struct Selection {
    /// The name of a webhook or of a configuration. If it is ambiguous, give KIND/CONFIGURATION or
    /// KIND/CONFIGURATION/WEBHOOK
    #[arg(value_name = "NAME", required = true)]
    names: Vec<String>,
    /// Say what would happen, and have the API server validate the change, but store nothing
    #[arg(long)]
    dry_run: bool,
}

impl SuspendCommand {
    pub(super) async fn run(&self, settings: &Settings) -> Result<()> {
        let (_, api) = self.selection.connect(settings).await?;
        let (targets, by) = tokio::join!(api.find(&self.selection.names, |_| true), api.user_name(FIRST_USER_TIMEOUT));
        let mut targets = targets?;
        let author = Author { by, from: local_account(), at: Timestamp::now().strftime("%FT%TZ").to_string() };

        let mut has_changed = false;
        for target in &mut targets {
            has_changed |= suspend(&api, target, &author).await?;
        }
        if api.is_dry_run {
            say(DRY_RUN_NOTE);
            return Ok(());
        }
        let resume = command_line("resume", targets.iter().map(Target::full_name), settings);
        if !has_changed {
            say(&format!("Nothing was changed. To resume: {resume}"));
            return Ok(());
        }

        let watched = self.watch_for_undoing(&api, &targets).await;
        if author.by.is_none() {
            record_user(&api, &mut targets, &author).await;
        }
        watched?;
        say("Nothing will check later what is written meanwhile. After the repair, run:");
        say(&format!("  {resume}"));
        Ok(())
    }

    /// Fails if a webhook of `targets` is no longer suspended within `--watch-for`.
    async fn watch_for_undoing(&self, api: &ConfigurationApi, targets: &[Target]) -> Result<()> {
        let deadline = Instant::now() + self.watch_for;
        while Instant::now() < deadline {
            sleep(POLL_INTERVAL).await;
            for target in targets {
                let current = api.reread(&target.configuration).await;
                let current = current.context("the suspension is stored, but whether it lasts could not be checked")?;
                if let Some(current) = current {
                    ensure_still_suspended(target, &current)?;
                }
            }
        }
        Ok(())
    }
}

impl Selection {
    async fn connect(&self, settings: &Settings) -> Result<(Connection, ConfigurationApi)> {
        ensure!(settings.manifests.is_empty(), "this command changes a cluster, not files; leave out --manifests");
        let connection = connect_as_administrator(settings).await?;
        let api = ConfigurationApi { client: connection.client.clone(), is_dry_run: self.dry_run };
        Ok((connection, api))
    }
}

/// Suspends the webhooks of `target`, says what that means for each, and returns whether it changed anything.
async fn suspend(api: &ConfigurationApi, target: &mut Target, author: &Author) -> Result<bool> {
    let plan = |target: &Target| target.configuration.suspending(|name| target.includes(name), author);
    let patched = api.patch(target, plan).await?;
    let configuration = &target.configuration;
    if let Some(patched) = &patched {
        let mut chosen = patched.webhooks().iter().filter(|webhook| target.includes(name_of(webhook)));
        ensure!(
            chosen.all(is_suspended),
            "the API server dropped the match condition, so {} is not suspended; that needs Kubernetes 1.28 or later",
            target.full_name()
        );
        warn_of_damaged_record(configuration);
    }
    if target.webhooks().next().is_none() {
        say(&format!("{} has no webhook to suspend.", target.full_name()));
    }
    for webhook in target.webhooks() {
        let title = target.title(webhook);
        match configuration.suspension_of(webhook).filter(|suspension| !suspension.undone) {
            Some(earlier) => say(&format!("{title} was already suspended {}.", earlier.attribution())),
            None => {
                say(&format!("{} {title}.", if api.is_dry_run { "Would suspend" } else { "Suspended" }));
                for line in policy::describe_loss(configuration.kind, webhook) {
                    say(&format!("  {line}"));
                }
            }
        }
    }
    Ok(patched.is_some())
}

fn ensure_still_suspended(target: &Target, current: &Configuration) -> Result<()> {
    let was_suspended = |name: &str| target.webhooks().any(|webhook| name_of(webhook) == name);
    let mut webhooks = current.webhooks().iter();
    let Some(undone) = webhooks.find(|webhook| was_suspended(name_of(webhook)) && !is_suspended(webhook)) else {
        return Ok(());
    };
    bail!(
        "the suspension of {} was undone, probably by {}, so the webhook is called again; stop that controller, for \
         example by scaling it to zero, and suspend the webhook again",
        target.title(undone),
        current.describe_owner()
    )
}

/// Adds the user's name to the record, now that the webhook that kept the API server from giving it may be suspended.
async fn record_user(api: &ConfigurationApi, targets: &mut [Target], author: &Author) {
    // The API server takes a moment to act on the patch, and `--watch-for` may have left it none.
    sleep(POLL_INTERVAL).await;
    let Some(user) = api.user_name(SECOND_USER_TIMEOUT).await else {
        return warn(&format!("the API server did not say who you are, so the record names only {}", author.from));
    };
    for target in targets {
        let recorded = async {
            let Some(current) = api.reread(&target.configuration).await? else { return Ok(None) };
            target.configuration = current;
            api.patch(target, |target| target.configuration.naming_user(author, &user)).await
        };
        if let Err(error) = recorded.await {
            warn(&format!("the record names only {}, and not {user}: {error}", author.from));
        }
    }
}

/// The person's account and this machine, as `account@host`. Under sudo, it is the account that ran sudo.
fn local_account() -> String {
    let uid = Uid::current();
    let own_name = || User::from_uid(uid).ok().flatten().map_or_else(|| uid.to_string(), |user| user.name);
    format!("{}@{}", std::env::var("SUDO_USER").unwrap_or_else(|_| own_name()), host::name())
}

/// The command that runs `subcommand` on `names`, in the same cluster as this one.
fn command_line(subcommand: &str, names: impl IntoIterator<Item = String>, settings: &Settings) -> String {
    let mut words = vec!["hookway".into(), subcommand.to_owned()];
    words.extend(names);
    if let Some(path) = &settings.kubeconfig {
        words.extend(["--kubeconfig".into(), path.display().to_string()]);
    }
    if let Some(context) = &settings.context {
        words.extend(["--context".into(), context.clone()]);
    }
    words.iter().map(|word| shell_word(word)).collect::<Vec<_>>().join(" ")
}

/// Quotes a record that could not be read, because the patch replaces it.
fn warn_of_damaged_record(configuration: &Configuration) {
    if let Some(text) = configuration.damaged_record() {
        warn(&format!("the record of suspensions on {} is damaged, and is dropped: {text}", configuration.subject()));
    }
}

/// Prints a line. A closed pipe is ignored, so that it cannot stop the command between two patches.
fn say(line: &str) {
    let _ = print_line(line);
}

fn warn(message: &str) {
    let _ = crate::logging::writer().write_all(format!("warning: {}\n", one_line(message)).as_bytes());
}

const DRY_RUN_NOTE: &str = "This was a dry run, and nothing was changed.";
/// How long the suspension waits for the user's name. It is short because the broken webhook may be what delays it.
const FIRST_USER_TIMEOUT: Duration = Duration::from_millis(500);
const SECOND_USER_TIMEOUT: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(250);

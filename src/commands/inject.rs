//! `hookway inject`: injecting sidecars into manifests without a cluster, and checking their definitions.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use clap::{Args, ValueEnum};
use hookway_base::text::one_line;
use hookway_base::{files, yaml};
use hookway_injector::offline::{self, Injected};
use hookway_injector::{Catalog, Outcome};
use serde_json::Value;

use super::output::{print, print_line};
use crate::settings::{Settings, values};

/// The flags of `hookway inject`.
#[derive(Debug, Args)]
pub(crate) struct InjectCommand {
    /// The file of manifests, in YAML or JSON, or - for standard input
    #[arg(short, long, value_name = "FILE", required_unless_present = "check")]
    filename: Option<PathBuf>,
    /// The namespace to assume for objects that do not name one [default: default]
    #[arg(short = 'n', long, value_name = "NAME", value_parser = values::dns_label, conflicts_with = "check")]
    pod_namespace: Option<String>,
    /// Print why each pod is or is not injected, instead of the manifests
    #[arg(long)]
    explain: bool,
    /// Only check the definitions, which includes checking them against the restricted Pod Security level
    #[arg(long, conflicts_with_all = ["filename", "explain"])]
    check: bool,
    /// The format in which to print the manifests [default: that of the input]
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<ManifestFormat>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum ManifestFormat {
    Yaml,
    Json,
}

impl InjectCommand {
    pub(super) fn run(&self, settings: &Settings) -> Result<()> {
        let dir =
            settings.sidecar_dir.as_deref().context("give --sidecar-dir, the directory of sidecar definitions")?;
        let catalog = Catalog::read(dir, settings.sidecar_values.as_deref()).map_err(Error::msg)?;
        match &self.filename {
            Some(file) if file == Path::new("-") => self.inject(Path::new("/dev/stdin"), &catalog, settings),
            Some(file) => self.inject(file, &catalog, settings),
            None => check_definitions(&catalog, dir),
        }
    }

    fn inject(&self, path: &Path, catalog: &Catalog, settings: &Settings) -> Result<()> {
        for problem in catalog.problems() {
            warn(problem);
        }
        let text = files::read_text(path)?;
        let injected = offline::inject(&text, self.pod_namespace.as_deref(), catalog, &settings.injection_policy());
        let Injected { documents, decisions } = injected.map_err(|problem| anyhow!("{}: {problem}", path.display()))?;
        ensure!(!documents.is_empty(), "{}: it holds no manifest", path.display());

        let mut denials = Vec::new();
        for (object, decision) in &decisions {
            for warning in &decision.warnings {
                warn(&format!("{object}: {warning}"));
            }
            let explanation = match &decision.outcome {
                Outcome::Injected { names, .. } => format!("injected with {}", names.join(", ")),
                Outcome::Skipped(reason) => format!("not injected, because {reason}"),
                Outcome::Denied(reason) => {
                    denials.push(format!("{object}: {reason}"));
                    format!("denied: {reason}")
                }
            };
            if self.explain {
                print_line(&format!("{object}: {explanation}"))?;
            }
        }
        // If any pod is denied, no manifest is printed, so that a pipe to kubectl applies none of them.
        ensure!(denials.is_empty(), "{}", denials.join("; "));
        if self.explain {
            return Ok(());
        }
        let is_json = text.trim_start().starts_with(['{', '[']);
        let input_format = if is_json { ManifestFormat::Json } else { ManifestFormat::Yaml };
        print_manifests(&documents, self.output.unwrap_or(input_format))
    }
}

/// Prints what is wrong with the definitions that were read from `dir`, and fails if anything is.
fn check_definitions(catalog: &Catalog, dir: &Path) -> Result<()> {
    let findings = offline::lint(catalog);
    for finding in &findings {
        print_line(finding)?;
    }
    if !findings.is_empty() {
        bail!("findings in {}: {}", dir.display(), findings.len());
    }
    let names = catalog.names();
    ensure!(!names.is_empty(), "{} holds no definition; its files end in .yaml, .yml or .json", dir.display());
    print_line(&format!("No findings in: {}", names.join(", ")))
}

fn print_manifests(documents: &[Value], format: ManifestFormat) -> Result<()> {
    for document in documents {
        match format {
            ManifestFormat::Json => print(&format!("{document:#}\n"))?,
            ManifestFormat::Yaml => print(&format!("---\n{}", yaml::to_text(document).map_err(Error::msg)?))?,
        }
    }
    Ok(())
}

fn warn(text: &str) {
    let _ = writeln!(std::io::stderr(), "warning: {}", one_line(text));
}

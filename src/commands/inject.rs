//! `hookway inject`: injecting sidecars into manifests, and checking their definitions.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use clap::{Args, ValueEnum};
use hookway_base::files::{self, Listing};
use hookway_base::text::one_line;
use hookway_base::yaml;
use hookway_cluster::api;
use hookway_injector::offline::{self, Injected, ManifestInjector, PodSecurityLevel};
use hookway_injector::{Catalog, Decision, Outcome};
use k8s_openapi::api::core::v1::Namespace;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use super::kubeconfig::connect;
use super::output::{print, print_line};
use crate::settings::{Settings, values};

/// The flags of `hookway inject`.
#[derive(Debug, Args)]
pub(crate) struct InjectCommand {
    /// A file or a directory of manifests, in YAML or JSON, or - for standard input. It can be repeated. With --check,
    /// it holds definitions, or ConfigMaps of them
    #[arg(short, long, value_name = "FILE", required_unless_present = "check")]
    filename: Vec<PathBuf>,
    /// Also read the subdirectories of each directory of manifests
    #[arg(short = 'R', long, conflicts_with = "check")]
    recursive: bool,
    /// The namespace to assume for objects that do not name one [default: default]
    #[arg(short = 'n', long, value_name = "NAME", value_parser = values::dns_label, conflicts_with = "check")]
    pod_namespace: Option<String>,
    /// Replace the sidecars that the manifests already have with today's
    #[arg(long, conflicts_with = "check")]
    update: bool,
    /// Also take definitions from the cluster's ConfigMaps, and defaults and labels from its namespaces
    #[arg(long)]
    from_cluster: bool,
    /// Print why each pod is or is not injected, instead of the manifests
    #[arg(long)]
    explain: bool,
    /// Only check the definitions, which includes checking them against a Pod Security level
    #[arg(long, conflicts_with = "explain")]
    check: bool,
    /// The Pod Security level for --check [default: restricted]
    #[arg(long, value_name = "LEVEL", requires = "check")]
    pod_security: Option<LevelChoice>,
    /// The format in which to print the manifests [default: that of the input]
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<ManifestFormat>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum ManifestFormat {
    Yaml,
    Json,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum LevelChoice {
    Privileged,
    Baseline,
    Restricted,
}

impl InjectCommand {
    pub(super) async fn run(&self, settings: &Settings) -> Result<()> {
        let (dir, values) = (settings.sidecar_dir.as_deref(), settings.sidecar_values.as_deref());
        let mut client = None;
        let catalog = if self.check && !self.filename.is_empty() {
            ensure!(!self.from_cluster, "--check takes either -f or --from-cluster");
            Catalog::read_all(&self.given_paths(), values)
        } else if self.from_cluster {
            let connection = connect(settings).await?;
            let scope = settings.config_map_scope(&connection);
            Catalog::read_with_config_maps(dir, values, client.insert(connection.client), &scope).await
        } else {
            let remedy = "give --sidecar-dir, the directory of sidecar definitions, or --from-cluster";
            Catalog::read(dir.context(remedy)?, values)
        };
        let catalog = catalog.map_err(Error::msg)?;
        if self.check {
            return self.check_definitions(&catalog);
        }

        catalog.problems().iter().for_each(|problem| warn(problem));
        let policy = settings.injection_policy();
        let mut injector =
            ManifestInjector::new(self.pod_namespace.as_deref(), &catalog, &policy).updating(self.update);
        if let Some(client) = client {
            add_namespaces(&mut injector, client).await?;
        }
        self.inject(injector)
    }

    fn inject(&self, mut injector: ManifestInjector<'_>) -> Result<()> {
        let in_file = |path: &Path, problem| anyhow!("{}: {problem}", path.display());
        let mut inputs = Vec::new();
        let mut input_format = ManifestFormat::Json;
        for path in self.manifest_files()? {
            let text = files::read_text(&path)?;
            if !text.trim_start().starts_with(['{', '[']) {
                input_format = ManifestFormat::Yaml;
            }
            inputs.push((injector.read(&text).map_err(|problem| in_file(&path, problem))?, path));
        }

        let mut all_documents = Vec::new();
        let mut denials = Vec::new();
        for (manifests, path) in inputs {
            let mut warnings = Vec::new();
            let injected = injector.inject(manifests, &mut warnings);
            let Injected { documents, decisions } = injected.map_err(|problem| in_file(&path, problem))?;
            warnings.iter().for_each(|warning| warn(warning));
            for (object, decision) in &decisions {
                self.report(object, decision)?;
                if let Outcome::Denied(reason) = &decision.outcome {
                    denials.push(format!("{object}: {reason}"));
                }
            }
            all_documents.extend(documents);
        }
        // If any pod is denied, no manifest is printed, so that a pipe to kubectl applies none of them.
        ensure!(denials.is_empty(), "{}", denials.join("; "));
        // This is no error, because a chart can have all of its templates switched off.
        if all_documents.is_empty() {
            warn("the input holds no manifest");
            // Helm rejects a post-renderer that prints nothing, so this prints one empty document.
            if !self.explain && !matches!(self.output, Some(ManifestFormat::Json)) {
                print("---\n")?;
            }
        }
        if self.explain { Ok(()) } else { print_manifests(&all_documents, self.output.unwrap_or(input_format)) }
    }

    /// Prints the warnings of one decision and, with `--explain`, its outcome.
    fn report(&self, object: &str, decision: &Decision) -> Result<()> {
        for warning in &decision.warnings {
            warn(&format!("{object}: {warning}"));
        }
        let explanation = match &decision.outcome {
            Outcome::Injected { names, .. } => format!("injected with {}", names.join(", ")),
            Outcome::Skipped(reason) => format!("not injected, because {reason}"),
            Outcome::Denied(reason) => format!("denied: {reason}"),
        };
        if self.explain { print_line(&format!("{object}: {explanation}")) } else { Ok(()) }
    }

    /// Prints what is wrong with the definitions, and fails if anything is.
    fn check_definitions(&self, catalog: &Catalog) -> Result<()> {
        let level = match self.pod_security {
            Some(LevelChoice::Privileged) => PodSecurityLevel::Privileged,
            Some(LevelChoice::Baseline) => PodSecurityLevel::Baseline,
            Some(LevelChoice::Restricted) | None => PodSecurityLevel::Restricted,
        };
        let findings = offline::lint_for_level(catalog, level);
        for finding in &findings {
            print_line(finding)?;
        }
        if !findings.is_empty() {
            bail!("findings in the definitions: {}", findings.len());
        }
        let names = catalog.names();
        ensure!(!names.is_empty(), "there is no definition; those in a directory end in .yaml, .yml or .json");
        print_line(&format!("No findings in: {}", names.join(", ")))
    }

    /// The values of `-f`. As in kubectl, one value can be a list with commas.
    fn given_paths(&self) -> Vec<PathBuf> {
        let split = |path: &PathBuf| match path.to_str() {
            Some(list) if !path.exists() => list.split(',').map(PathBuf::from).collect(),
            _ => vec![path.clone()],
        };
        let or_stdin = |path: PathBuf| if path == Path::new("-") { "/dev/stdin".into() } else { path };
        self.filename.iter().flat_map(split).map(or_stdin).collect()
    }

    /// The files that `-f` names, in its order. Those of a directory are sorted by name.
    fn manifest_files(&self) -> Result<Vec<PathBuf>> {
        let mut found = Vec::new();
        for root in self.given_paths() {
            let listing = Listing::of(std::slice::from_ref(&root))?;
            let is_wanted = |path: &&Path| self.recursive || *path == root || path.parent() == Some(&root);
            let before = found.len();
            found.extend(listing.paths().filter(is_wanted).map(PathBuf::from));
            ensure!(
                found.len() > before,
                "{} has no .yaml, .yml or .json file; -R reads subdirectories",
                root.display()
            );
        }
        Ok(found)
    }
}

async fn add_namespaces(injector: &mut ManifestInjector<'_>, client: Client) -> Result<()> {
    let namespaces = Api::<Namespace>::all(client);
    for namespace in api::call("list", "namespaces", namespaces.list_metadata(&ListParams::default())).await? {
        let (labels, annotations) = (namespace.labels(), namespace.annotations());
        injector.add_namespace(
            json!({"metadata": {"name": namespace.name_any(), "labels": labels, "annotations": annotations}}),
        );
    }
    Ok(())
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

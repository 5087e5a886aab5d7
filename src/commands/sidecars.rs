//! `hookway sidecars`: listing the pods whose sidecars are current, stale, missing or of a deleted definition.

use anyhow::{Error, Result, ensure};
use clap::Args;
use hookway_doctor::{ObjectSource, SidecarReport};
use hookway_injector::Catalog;

use super::kubeconfig::connect_as_administrator;
use super::output::{OutputFormat, print};
use crate::settings::{Settings, values};

/// The flags of `hookway sidecars`.
#[derive(Debug, Args)]
pub(crate) struct SidecarsCommand {
    /// List only the pods in this namespace [default: every namespace]
    #[arg(short = 'n', long, value_name = "NAME", value_parser = values::dns_label)]
    pod_namespace: Option<String>,
    /// Exit with 1 unless every sidecar is current
    #[arg(long)]
    strict: bool,
    /// The format of the report
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: OutputFormat,
}

impl SidecarsCommand {
    pub(super) async fn run(&self, settings: &Settings) -> Result<()> {
        let connection = connect_as_administrator(settings).await?;
        let (client, scope) = (connection.client.clone(), settings.config_map_scope(&connection));
        let source = ObjectSource::Cluster(Box::new(connection));
        let (dir, values) = (settings.sidecar_dir.as_deref(), settings.sidecar_values.as_deref());

        let (running, mut note) = match dir {
            Some(_) => (None, None),
            None => SidecarReport::running_definitions(&source, &settings.namespace).await?,
        };
        if dir.is_none() && running.is_none() {
            note = Some(format!(
                "No injector has published its definitions in {}, so pods were compared with the ConfigMaps alone. \
                 If it also has files, give --sidecar-dir and --sidecar-values.",
                settings.namespace
            ));
        }
        let catalog = match running {
            Some(catalog) => catalog,
            None => Catalog::read_with_config_maps(dir, values, &client, &scope).await.map_err(Error::msg)?,
        };
        let notes = note.into_iter().chain(catalog.problems().iter().cloned()).collect();
        let pod_namespace = self.pod_namespace.as_deref();
        let report = SidecarReport::read(&source, catalog, settings.injection_policy(), pod_namespace, notes).await?;
        match self.output {
            OutputFormat::Text => print(&report.text())?,
            OutputFormat::Json => print(&format!("{:#}\n", report.json()))?,
        }
        ensure!(!self.strict || report.is_all_current(), "some sidecars are not current");
        Ok(())
    }
}

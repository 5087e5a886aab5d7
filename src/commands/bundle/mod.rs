//! `hookway doctor --bundle`: one archive with all that a bug report needs.
//!
//! `host` and `cluster` collect the files. They never copy a file or an object whose purpose is to hold a secret. All
//! that they do collect passes through `redact`, since a secret can also be in a flag, a URL or a line of a log.

mod cluster;
mod host;
mod redact;

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;
use hookway_base::files::{FileError, write_atomically};
use hookway_base::text::one_line;
use hookway_doctor::{Report, TextStyle};
use k8s_openapi::jiff::Timestamp;
use serde_json::Value;

use self::redact::Redactor;
use super::kubeconfig::connect_as_administrator;
use crate::settings::Settings;

/// One file of the archive, or the reason why it could not be collected.
struct Item {
    name: String,
    content: Result<Content, String>,
}

enum Content {
    Text(String),
    Json(Value),
}

/// Collects the bundle, and writes it to `path`. `report` is the doctor's, or the reason why there is none.
pub(super) async fn write(path: &Path, settings: &Settings, report: Result<&Report, String>) -> Result<()> {
    // The archive is renamed into place, which would replace a device or a link such as /dev/stdout.
    let is_special = path.symlink_metadata().is_ok_and(|existing| !existing.is_file());
    ensure!(!is_special, "--bundle {}: it is not a regular file; give a name such as hookway.tar.gz", path.display());
    let mut redactor = Redactor::default();
    let connection = if settings.manifests.is_empty() {
        connect_as_administrator(settings).await.map_err(|error| error.to_string())
    } else {
        Err("--manifests was given".into())
    };
    let from_cluster = async {
        match &connection {
            Ok(connection) => cluster::collect(&connection.client, &settings.namespace).await,
            Err(reason) => vec![Item::text("cluster/", Err(reason.clone()))],
        }
    };
    let (from_host, from_cluster) = tokio::join!(host::collect(settings, &mut redactor), from_cluster);
    if let Ok(connection) = &connection {
        redactor.learn_kubeconfig(&connection.config);
    }
    let mut items = vec![
        Item::text("findings.txt", report.clone().map(full_text)),
        Item::json("findings.json", report.map(Report::json)),
    ];
    items.extend(from_host.into_iter().chain(from_cluster));

    let missing = items.iter().filter(|item| item.content.is_err()).count();
    items.insert(0, Item::text(INDEX, Ok(index(&items))));
    pack(items, &redactor)
        .and_then(|archive| write_atomically(path, &archive, 0o600))
        .map_err(|error| anyhow!("--bundle {}", FileError::io(path, &error)))?;
    let path = one_line(&path.display().to_string());
    let _ = writeln!(
        io::stderr(),
        "Wrote {path}. Its {INDEX} lists what could not be collected ({missing} items).\nKeys, tokens and passwords \
         are left out. It does name your hosts, addresses and webhooks, so read it before you publish it."
    );
    Ok(())
}

/// The report with nothing folded. It is not wrapped either, because a line break could hide a secret from `redact`.
fn full_text(report: &Report) -> String {
    let mut style = TextStyle::default();
    style.is_verbose = true;
    style.columns = usize::MAX;
    report.styled_text(&style)
}

impl Item {
    fn text(name: &str, text: Result<String, String>) -> Self {
        Self { name: name.into(), content: text.map(Content::Text) }
    }

    fn json(name: &str, value: Result<Value, String>) -> Self {
        Self { name: name.into(), content: value.map(Content::Json) }
    }
}

fn index(items: &[Item]) -> String {
    let version = env!("CARGO_PKG_VERSION");
    let host = hookway_base::host::name();
    let mut collected = format!("hookway {version} on {host}, at {:.0}\n\nCollected:\n", Timestamp::now());
    let mut missing = String::from("\nNot collected:\n");
    for Item { name, content } in items {
        match content {
            Ok(_) => collected += &format!("  {name}\n"),
            Err(reason) => missing += &format!("  {name}: {}\n", one_line(reason)),
        }
    }
    collected + &missing
}

/// Redacts the items that were collected, and packs them as a gzipped tar file.
fn pack(items: Vec<Item>, redactor: &Redactor) -> io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    for Item { name, content } in items {
        let text = match content {
            Ok(Content::Text(text)) => redactor.text(&text),
            Ok(Content::Json(value)) => format!("{:#}\n", redactor.json(value)),
            Err(_) => continue,
        };
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o600);
        header.set_mtime(Timestamp::now().as_second().unsigned_abs());
        archive.append_data(&mut header, format!("hookway-bundle/{name}"), text.as_bytes())?;
    }
    archive.into_inner()?.finish()
}

const INDEX: &str = "contents.txt";

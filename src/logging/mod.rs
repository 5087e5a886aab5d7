//! Logs on standard error, one line for each event.

use hookway_base::text::one_line;
use hookway_proxy::ACCESS_LOG;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::field::MakeExt;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt;
use tracing_subscriber::prelude::*;

use crate::settings::LogFormat;

pub(crate) fn start(format: LogFormat, level: LevelFilter, access_log: bool) {
    // We report libraries' failures ourselves, once and with a remedy. Their own lines are for tracing a bug.
    let libraries = if level == LevelFilter::TRACE { LevelFilter::DEBUG } else { LevelFilter::OFF };
    let access = if access_log { LevelFilter::INFO } else { LevelFilter::OFF };
    let targets = Targets::new().with_default(libraries).with_target("hookway", level).with_target(ACCESS_LOG, access);
    let registry = tracing_subscriber::registry().with(targets);
    let layer = fmt::layer().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    match format {
        LogFormat::Json => registry.with(layer.json().flatten_event(true)).init(),
        LogFormat::Text => {
            // Escaping here covers every message, whoever wrote the text in it.
            let fields =
                fmt::format::debug_fn(|writer, field, value| match (field.name(), one_line(&format!("{value:?}"))) {
                    ("message", text) => writer.write_str(&text),
                    (name, text) => write!(writer, "{name}={text}"),
                });
            registry.with(layer.fmt_fields(fields.delimited(" "))).init();
        }
    }
}

//! Logs on standard error, one line for each event.

mod queue;

use std::io::{self, Write};
use std::sync::OnceLock;
use std::time::Duration;

use hookway_base::text::one_line;
use hookway_proxy::ACCESS_LOG;
use tracing::error;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::field::MakeExt;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt;
use tracing_subscriber::prelude::*;

use self::queue::Queue;
use crate::settings::LogFormat;

/// Sends all later lines through a bounded queue, so that a server goes on while nothing reads its log.
pub(crate) fn start_queue() -> io::Result<()> {
    let queue = Queue::start(io::stderr())?;
    QUEUE.get_or_init(|| queue);
    // The default hook would write to standard error itself.
    std::panic::set_hook(Box::new(|panic| error!("{panic}")));
    Ok(())
}

/// Where log lines go.
pub(crate) fn output() -> Box<dyn Write> {
    match QUEUE.get() {
        Some(queue) => Box::new(queue.clone()),
        None => Box::new(io::stderr()),
    }
}

pub(crate) fn dropped_lines() -> u64 {
    QUEUE.get().map_or(0, Queue::dropped_lines)
}

/// Gives queued lines a moment to be written before the process exits.
pub(crate) fn flush() {
    if let Some(queue) = QUEUE.get() {
        queue.wait_until_written(FLUSH_TIMEOUT);
    }
}

pub(crate) fn start(format: LogFormat, level: LevelFilter, access_log: bool) {
    // We report libraries' failures ourselves, once and with a remedy. Their own lines are for tracing a bug.
    let libraries = if level == LevelFilter::TRACE { LevelFilter::DEBUG } else { LevelFilter::OFF };
    let access = if access_log { LevelFilter::INFO } else { LevelFilter::OFF };
    let targets = Targets::new().with_default(libraries).with_target("hookway", level).with_target(ACCESS_LOG, access);
    let registry = tracing_subscriber::registry().with(targets);
    let layer = fmt::layer().with_writer(output).with_target(false).log_internal_errors(false);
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

const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

static QUEUE: OnceLock<Queue> = OnceLock::new();

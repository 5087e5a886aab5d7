//! Logging to standard error, with one line for each event.

mod queue;

use std::io::{self, Write};
use std::sync::OnceLock;
use std::time::Duration;

use hookway_base::text::one_line;
use hookway_dns::QUERY_LOG;
use hookway_proxy::ACCESS_LOG;
use tracing::error;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::field::MakeExt;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt;
use tracing_subscriber::prelude::*;

use self::queue::LogQueue;
use crate::settings::{LogFormat, Settings};

/// Installs the global `tracing` subscriber. Lines go straight to standard error until [`start_queue`] is called.
pub(crate) fn init(settings: &Settings) {
    let (format, level) = (settings.log_format, settings.log_level);
    // Hookway reports the failures of its libraries itself, once and with a remedy. Their own lines are only of use
    // for tracing a bug.
    let library_level = if level == LevelFilter::TRACE { LevelFilter::DEBUG } else { LevelFilter::OFF };
    let if_on = |is_on: bool| if is_on { LevelFilter::INFO } else { LevelFilter::OFF };
    let targets = Targets::new()
        .with_default(library_level)
        .with_target("hookway", level)
        .with_target(ACCESS_LOG, if_on(settings.access_log))
        .with_target(QUERY_LOG, if_on(settings.dns_query_log));
    let registry = tracing_subscriber::registry().with(targets);
    let layer = fmt::layer().with_writer(writer).with_target(false).log_internal_errors(false);
    match format {
        LogFormat::Json => registry.with(layer.json().flatten_event(true)).init(),
        LogFormat::Text => {
            // Escaping control characters here covers every message, whoever wrote the text in it.
            let fields = fmt::format::debug_fn(|writer, field, value| {
                let text = one_line(&format!("{value:?}"));
                match field.name() {
                    "message" => writer.write_str(&text),
                    name => write!(writer, "{name}={text}"),
                }
            });
            registry.with(layer.fmt_fields(fields.delimited(" "))).init();
        }
    }
}

/// Sends all later lines through a bounded queue, so that a server keeps working while nothing reads its log.
pub(crate) fn start_queue() -> io::Result<()> {
    let queue = LogQueue::start(io::stderr())?;
    QUEUE.get_or_init(|| queue);
    // The default hook would write to standard error directly, and so could block.
    std::panic::set_hook(Box::new(|panic| error!("{panic}")));
    Ok(())
}

/// The writer for log lines, which is the queue once that has started, and standard error before.
pub(crate) fn writer() -> Box<dyn Write> {
    match QUEUE.get() {
        Some(queue) => Box::new(queue.clone()),
        None => Box::new(io::stderr()),
    }
}

/// How many lines have been dropped because the queue was full.
pub(crate) fn dropped_lines() -> u64 {
    QUEUE.get().map_or(0, LogQueue::dropped_lines)
}

/// Gives queued lines a moment to be written before the process exits.
pub(crate) fn flush() {
    if let Some(queue) = QUEUE.get() {
        queue.wait_until_written(FLUSH_TIMEOUT);
    }
}

const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

static QUEUE: OnceLock<LogQueue> = OnceLock::new();

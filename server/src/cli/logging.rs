//! The log of a command that keeps running.

use std::io::{self, IsTerminal};
use std::sync::Arc;

use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use super::log_queue::{Flush, LogQueue};

#[derive(clap::Args)]
pub(crate) struct Logging {
    /// How to write the log, which goes to standard error
    #[arg(long, env = "FUSEBOARD_LOG_FORMAT", value_name = "FORMAT")]
    #[arg(value_enum, default_value_t, ignore_case = true)]
    log_format: LogFormat,
    /// The least important lines to log: off, error, warn, info, debug or trace
    #[arg(long, env = "FUSEBOARD_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    log_level: LevelFilter,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum LogFormat {
    #[default]
    Text,
    Json,
}

impl Logging {
    pub(crate) fn start(&self) -> anyhow::Result<Flush> {
        let level = self.log_level;
        // At `debug` the libraries would bury our own lines under every HTTP/2 frame.
        let filter = Targets::new()
            .with_target("fuseboard", level)
            .with_default(level.min(LevelFilter::WARN));
        let queue = LogQueue::start()?;
        // It would report its own errors on standard error, which may block.
        let lines = tracing_subscriber::fmt::layer()
            .with_writer(Arc::clone(&queue))
            .log_internal_errors(false);
        let lines = match self.log_format {
            LogFormat::Json => lines.json().flatten_event(true).boxed(),
            LogFormat::Text if io::stderr().is_terminal() => lines.with_target(false).boxed(),
            LogFormat::Text => lines.with_target(false).with_ansi(false).boxed(),
        };
        tracing_subscriber::registry().with(lines).with(filter).init();
        Ok(Flush(queue))
    }
}

//! The log on standard error, for the command and the Python package. A Rust program sets up its own.

use std::io;

use tracing::level_filters::LevelFilter;

use crate::{
    error::{Result, error},
    files::text_variable,
};

/// The least severe level that is shown.
pub fn level() -> Result<LevelFilter> {
    let Some(asked) = text_variable("SDPA_TUNE_LOG") else { return Ok(LevelFilter::WARN) };
    asked.parse().map_err(|_| {
        error!(Invalid, "SDPA_TUNE_LOG is `{asked}`; use off, error, warn, info, debug or trace")
    })
}

/// Shows what `SDPA_TUNE_LOG` asks for, unless the process has a log already. `with_source` starts each line
/// with our module, for a program in which others write too.
pub fn start_logging(with_source: bool) {
    let asked = level();
    let level = asked.clone().unwrap_or(LevelFilter::WARN);
    let log =
        tracing_subscriber::fmt().with_max_level(level).with_writer(io::stderr).with_target(with_source);
    let started = if level > LevelFilter::WARN {
        log.with_timer(tracing_subscriber::fmt::time::uptime()).try_init()
    } else {
        log.without_time().try_init()
    };
    if let (Ok(()), Err(cause)) = (started, asked) {
        tracing::warn!("{cause}");
    }
}

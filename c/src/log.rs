//! Hands the log to the host's callback, or else writes its warnings to standard error.

use std::{
    ffi::{CString, c_char, c_void},
    io::{self, Write},
    sync::{Once, PoisonError, RwLock},
};

use tracing::Metadata;
use tracing_subscriber::fmt::MakeWriter;

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Error = 1,
    /// Such as a fallback to a lesser kernel.
    Warning = 2,
    /// Such as a kernel that is compiled.
    Info = 3,
}

/// `message` is valid during the call. It may come on any thread, and must not call this library or throw.
pub type LogCallback = Option<unsafe extern "C" fn(level: Level, message: *const c_char, user: *mut c_void)>;

/// With the address of its user's data.
static CALLBACK: RwLock<(LogCallback, usize)> = RwLock::new((None, 0));

/// Sends the whole process's log to `callback`. Once this returns, the one before is not running, and is never
/// called again. With null, as at the start, warnings go to standard error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sdpa_tune_set_log_callback(callback: LogCallback, user: *mut c_void) {
    *CALLBACK.write().unwrap_or_else(PoisonError::into_inner) = (callback, user.expose_provenance());
}

pub(crate) fn start() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let log = tracing_subscriber::fmt().without_time().with_level(false).with_target(false);
        // It fails only in a Rust program that has a log of its own, which then gets ours.
        let _ = log.with_max_level(tracing::Level::INFO).with_writer(Line(Level::Info)).try_init();
    });
}

/// The subscriber writes each line at once.
struct Line(Level);

impl MakeWriter<'_> for Line {
    type Writer = Self;

    fn make_writer(&self) -> Self {
        Self(self.0)
    }

    fn make_writer_for(&self, event: &Metadata<'_>) -> Self {
        Self(match *event.level() {
            tracing::Level::ERROR => Level::Error,
            tracing::Level::WARN => Level::Warning,
            _ => Level::Info,
        })
    }
}

impl Write for Line {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let message = String::from_utf8_lossy(line);
        let for_c = CString::new(message.trim().replace('\0', " ")).unwrap_or_default();
        match *CALLBACK.read().unwrap_or_else(PoisonError::into_inner) {
            // SAFETY: the promise of whoever set it.
            (Some(callback), user) => unsafe {
                callback(self.0, for_c.as_ptr(), std::ptr::with_exposed_provenance_mut(user))
            },
            _ if self.0 <= Level::Warning => writeln!(io::stderr(), "sdpa-tune: {}", message.trim())?,
            _ => {}
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

//! The one error type.

/// Shorthand for results of this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. The message names the offending value, the limit and the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The class of an [`Error`], for callers that react to some of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The arguments contradict each other or describe no attention problem.
    Invalid,
    /// A valid problem that no kernel serves on this GPU.
    Unsupported,
    /// The GPU has too little free memory.
    OutOfMemory,
    /// The driver, a GPU or NVRTC is missing or of an unusable version.
    Unavailable,
    /// NVRTC rejected a kernel.
    Compile,
    /// A driver call failed.
    Driver,
    /// A database, suite or bundle could not be read or written.
    File,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// The same error, after what it arose on.
    pub(crate) fn about(&self, subject: impl std::fmt::Display) -> Self {
        Self::new(self.kind, format!("{subject}: {self}"))
    }

    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

/// `error!(Invalid, "head_dim is {dim}")`
macro_rules! error {
    ($kind:ident, $($message:tt)*) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, format!($($message)*))
    };
}

/// `ensure!(dim <= 256, Unsupported, "head_dim is {dim}")` returns the error unless the condition holds.
macro_rules! ensure {
    ($holds:expr, $kind:ident, $($message:tt)*) => {
        let holds: bool = $holds;
        if !holds {
            return Err($crate::error::error!($kind, $($message)*));
        }
    };
}

pub(crate) use {ensure, error};

/// The end of an error about an unknown name: the near one, or else all of them.
pub(crate) fn suggestion(unknown: &str, known: &[&str]) -> String {
    let distance = |name: &str| strsim::damerau_levenshtein(&unknown.to_lowercase(), name);
    match known.iter().min_by_key(|name| distance(name)) {
        Some(near) if distance(near) <= 1 + near.len() / 4 => format!("did you mean `{near}`?"),
        _ => format!("expected one of: {}", known.join(", ")),
    }
}

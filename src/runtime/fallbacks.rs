//! Counts and logs the plans that lack the kernels they should have.

use std::sync::{
    Mutex,
    atomic::{AtomicU64, Ordering},
};

use foldhash::HashSet;

use crate::{db::Origin, error::Error, kernels::Config, kind::Kind, problem::Problem, threads::lock};

#[derive(Default)]
pub struct Fallbacks {
    count: AtomicU64,
    warned_of: Mutex<HashSet<Kind>>,
}

impl Fallbacks {
    pub fn count(&self) -> u64 {
        self.count.load(Ordering::Relaxed)
    }

    pub fn add(&self, origin: &Origin) {
        if origin.is_fallback() {
            self.count.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Only a kind's first is a warning, as a server may have one on every step.
    pub fn log(&self, problem: &Problem, config: &Config, miss: &Error) {
        let message = format!("falling back to `{config}`, which may be much slower: {miss}");
        match lock(&self.warned_of).insert(Kind::of(problem)) {
            true => tracing::warn!("{message}"),
            false => tracing::info!("{message}"),
        }
    }
}

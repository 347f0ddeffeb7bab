//! Shows how far tuning has come: the shapes under way, each winner, and the time left.

use std::{
    collections::BTreeMap,
    sync::Mutex,
    time::{Duration, Instant},
};

use indicatif::ProgressBar;

use super::{output, tuned::Tuned};
use crate::{threads::lock, workload::Workload};

pub struct Progress {
    bar: ProgressBar,
    start: Instant,
    /// That of the budget.
    end: Option<Instant>,
    /// By their jobs' indices.
    under_way: Mutex<BTreeMap<usize, String>>,
}

impl Progress {
    pub fn new(shapes: usize, end: Option<Instant>) -> Self {
        Self { bar: output::progress(shapes), start: Instant::now(), end, under_way: Mutex::default() }
    }

    pub fn begin(&self, job: usize, workload: &Workload) {
        self.change(|under_way| drop(under_way.insert(job, workload.to_string())));
    }

    /// The line goes to a log too, where no bar is drawn. `warn` may write more.
    pub fn end(&self, job: usize, tuned: &Tuned, warn: impl FnOnce()) {
        self.bar.inc(1);
        let (done, all) = (self.bar.position(), self.bar.length().unwrap_or(0));
        let left = self.time_left().map(|words| format!(" ({words})")).unwrap_or_default();
        self.bar.suspend(|| {
            warn();
            output::note(format_args!("{done}/{all} {}{left}", tuned.headline()));
        });
        self.change(|under_way| drop(under_way.remove(&job)));
    }

    fn change(&self, change: impl FnOnce(&mut BTreeMap<usize, String>)) {
        let mut under_way = lock(&self.under_way);
        change(&mut under_way);
        let words: Vec<_> = self.time_left().into_iter().chain(under_way.values().cloned()).collect();
        self.bar.set_message(words.join("; "));
    }

    fn time_left(&self) -> Option<String> {
        let (done, all) = (self.bar.position(), self.bar.length()?);
        let at_this_pace = (1..all)
            .contains(&done)
            .then(|| self.start.elapsed().mul_f64((all - done) as f64 / done as f64))?;
        let left = self
            .end
            .map_or(at_this_pace, |end| at_this_pace.min(end.saturating_duration_since(Instant::now())));
        Some(format!("about {} left", humantime::format_duration(Duration::from_secs(left.as_secs().max(1)))))
    }
}

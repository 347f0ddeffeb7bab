//! The jobs that no GPU has taken.

use std::{
    collections::VecDeque,
    sync::{Condvar, Mutex, PoisonError},
};

use crate::threads::lock;

pub struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    waiting: VecDeque<usize>,
    /// The GPUs that hold jobs, which come back if one is lost.
    busy: usize,
}

/// One GPU's place at the queue. It counts as busy until it waits or leaves.
pub struct Taker<'a>(&'a Queue);

impl Queue {
    pub fn new(waiting: impl Iterator<Item = usize>) -> Self {
        Self { state: Mutex::new(State { waiting: waiting.collect(), busy: 0 }), changed: Condvar::new() }
    }

    pub fn taker(&self) -> Taker<'_> {
        lock(&self.state).busy += 1;
        Taker(self)
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.state).waiting.is_empty()
    }
}

impl Taker<'_> {
    pub fn take(&self) -> Option<usize> {
        lock(&self.0.state).waiting.pop_front()
    }

    /// For a GPU that holds no job. `None` once no other does either.
    pub fn wait(&self) -> Option<usize> {
        let mut state = lock(&self.0.state);
        state.busy -= 1;
        let waited = self.0.changed.wait_while(state, |it| it.waiting.is_empty() && it.busy > 0);
        let mut state = waited.unwrap_or_else(PoisonError::into_inner);
        state.busy += 1;
        state.waiting.pop_front()
    }

    /// They are the next to be taken, the last of them first.
    pub fn leave_with(self, unfinished: impl Iterator<Item = usize>) {
        unfinished.for_each(|index| lock(&self.0.state).waiting.push_front(index));
    }
}

impl Drop for Taker<'_> {
    fn drop(&mut self) {
        lock(&self.0.state).busy -= 1;
        self.0.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::{iter, thread, time::Duration};

    use super::*;

    #[test]
    fn an_idle_gpu_waits_for_the_jobs_of_one_that_is_lost() {
        let queue = Queue::new(2..3);
        let (idle, lost) = (queue.taker(), queue.taker());
        let taken = thread::scope(|scope| {
            let taken = scope.spawn(move || iter::from_fn(|| idle.wait()).collect::<Vec<_>>());
            while !queue.is_empty() {
                thread::sleep(Duration::from_millis(10));
            }
            thread::sleep(Duration::from_millis(50));
            lost.leave_with([1, 0].into_iter());
            taken.join().unwrap()
        });
        assert_eq!(taken, [2, 0, 1]);
    }
}

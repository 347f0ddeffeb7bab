//! Warns when something else uses a GPU that is being timed.

use std::{
    process::{Command, Stdio},
    sync::mpsc::{self, Receiver, RecvTimeoutError, Sender},
    thread,
    time::Duration,
};

use super::worker::Worker;

const INTERVAL: Duration = Duration::from_secs(15);
/// Well above what a worker's own context takes.
const IDLE_BYTES: u64 = 2 << 30;

/// Watches until it is dropped.
pub struct Watch {
    _stop: Sender<()>,
    /// Closes after the first look.
    first_look: Receiver<()>,
}

impl Watch {
    pub fn start(workers: &[Worker]) -> Self {
        let mut quiet = Vec::new();
        for worker in workers {
            let (ordinal, facts) = (worker.ordinal(), worker.facts());
            // This shows also where a container hides other processes.
            match facts.total_bytes.saturating_sub(facts.free_bytes) {
                used @ IDLE_BYTES.. => warn(ordinal, &format!("{} MiB of its memory are taken", used >> 20)),
                _ => quiet.push((ordinal, facts.uuid.clone())),
            }
        }
        let ((stop, stopped), (looked, first_look)) = (mpsc::channel(), mpsc::channel());
        // Not joined, as `nvidia-smi` can hang.
        thread::spawn(move || {
            let mut is_worth_another = look(&mut quiet);
            drop::<Sender<()>>(looked);
            while is_worth_another && stopped.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                is_worth_another = look(&mut quiet);
            }
        });
        Self { _stop: stop, first_look }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let _ = self.first_look.recv_timeout(Duration::from_millis(500));
    }
}

/// Warns of the GPUs with a process besides our worker, and forgets them. Says whether to look again.
fn look(quiet: &mut Vec<(usize, String)>) -> bool {
    let mut command = Command::new("nvidia-smi");
    command.args(["--query-compute-apps=gpu_uuid", "--format=csv,noheader"]).stdin(Stdio::null());
    let Ok(output) = command.output() else { return false };
    let listing = String::from_utf8_lossy(&output.stdout);
    quiet.retain(|(ordinal, uuid)| {
        // Counted and not named, as process ids mean nothing across containers.
        let processes = listing.lines().filter(|line| line.trim() == uuid).count();
        if processes > 1 {
            warn(*ordinal, &format!("nvidia-smi lists {processes} processes on it"));
        }
        processes <= 1
    });
    !quiet.is_empty()
}

fn warn(ordinal: usize, sign: &str) {
    tracing::warn!(
        "something else is using GPU {ordinal}, as {sign}, so times may be wrong; \
         choose idle GPUs with CUDA_VISIBLE_DEVICES"
    );
}

//! Compiles kernels into a cache before any call needs them, on threads that all runtimes of a process share.
//!
//! These never call the driver, so they disturb no stream and no graph capture.

use std::{
    process,
    sync::{
        Arc, Condvar, Mutex, MutexGuard,
        atomic::{AtomicU32, Ordering},
    },
    thread,
};

use super::{Cache, exit};
use crate::{
    cuda::Compiler,
    error::{Result, error},
    files::text_variable,
    plan::Launch,
    threads::{cores, lock},
};

const VARIABLE: &str = "SDPA_TUNE_COMPILE_THREADS";
/// Each compile takes a few hundred megabytes.
const MOST_THREADS: usize = 16;
/// Not the lowest priority, as a call or the program's exit may have to wait for such a thread.
const NICENESS: i32 = 10;
/// That of a main thread, which NVRTC is used to.
pub const STACK_BYTES: usize = 8 << 20;
/// How torchrun, Open MPI and Slurm tell the number of ranks on a machine.
const RANK_COUNTS: [&str; 3] = ["LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"];

struct Job {
    /// In its kind's list. Kinds take turns, so that each gets its commonest kernels soon.
    place: usize,
    launch: Launch,
    cache: Arc<Cache>,
    compiler: &'static Compiler,
}

struct Queue {
    /// The next is the last.
    jobs: Vec<Job>,
    threads: usize,
    /// The cache of each job under way.
    busy: Vec<Arc<Cache>>,
    is_closed: bool,
}

static QUEUE: Mutex<Queue> =
    Mutex::new(Queue { jobs: Vec::new(), threads: 0, busy: Vec::new(), is_closed: false });
static JOB_ENDED: Condvar = Condvar::new();
/// The process that has the threads. A forked child has none of them, and may have got the queue locked.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// What the environment asks for, or else this rank's share of the cores that no rank needs.
pub fn usual_threads(reads_environment: bool) -> Result<usize> {
    let variable = |name: &str| reads_environment.then(|| text_variable(name))?;
    let own = cores();
    // SAFETY: it only reads.
    let all = usize::try_from(unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }).unwrap_or(own);
    threads_for([own, all], variable)
}

/// A rank that is bound to cores has fewer of its `own` than the machine has in `all`.
fn threads_for([own, all]: [usize; 2], variable: impl Fn(&str) -> Option<String>) -> Result<usize> {
    if let Some(asked) = variable(VARIABLE) {
        let refusal = |_| error!(Invalid, "{VARIABLE} is `{asked}`; give a whole number, or 0 for none");
        return asked.parse().map_err(refusal);
    }
    let ranks = RANK_COUNTS.iter().find_map(|name| variable(name)?.parse().ok()).unwrap_or(1_usize).max(1);
    Ok(all.saturating_sub(ranks).div_ceil(ranks).min(own - 1).min(MOST_THREADS))
}

/// Returns at once. Each kind's kernels are compiled in their order, with up to `threads` of the process at work.
pub fn start(cache: &Arc<Cache>, compiler: &'static Compiler, kinds: Vec<Vec<Launch>>, threads: usize) {
    // Only the first to ask becomes the owner.
    let _ = OWNER.compare_exchange(0, process::id(), Ordering::SeqCst, Ordering::SeqCst);
    exit::guard_main_thread();
    let Some(mut queue) = queue().filter(|it| !it.is_closed && threads > 0) else { return };
    let job = |(place, launch)| Job { place, launch, cache: cache.clone(), compiler };
    queue.jobs.extend(kinds.into_iter().flat_map(|launches| launches.into_iter().enumerate()).map(job));
    queue.jobs.sort_by_key(|job| std::cmp::Reverse(job.place));
    while queue.threads < threads.min(queue.busy.len() + queue.jobs.len()) {
        // Without it, calls compile their own kernels.
        if compiling_thread().spawn(work).is_err() {
            break;
        }
        queue.threads += 1;
    }
}

pub fn compiling_thread() -> thread::Builder {
    thread::Builder::new().name("sdpa-tune-nvrtc".to_owned()).stack_size(STACK_BYTES)
}

/// Drops the cache's jobs, and waits for those under way.
pub fn stop(cache: &Arc<Cache>) {
    let Some(mut queue) = queue() else { return };
    queue.jobs.retain(|job| !Arc::ptr_eq(&job.cache, cache));
    drop(JOB_ENDED.wait_while(queue, |queue| queue.busy.iter().any(|it| Arc::ptr_eq(it, cache))));
}

fn queue() -> Option<MutexGuard<'static, Queue>> {
    (OWNER.load(Ordering::SeqCst) == process::id()).then(|| lock(&QUEUE))
}

fn work() {
    // On Linux this is the thread's alone.
    let _ = rustix::process::nice(NICENESS);
    while let Some((job, _busy)) = next_job() {
        if let Err(cause) = job.cache.add(job.compiler, &job.launch) {
            // A call that needs the kernel gets the error.
            tracing::debug!("cannot compile {} ahead: {cause}", job.launch.kernel.name);
        }
    }
}

fn next_job() -> Option<(Job, Busy)> {
    let mut queue = queue()?;
    let Some(job) = queue.jobs.pop() else {
        queue.threads -= 1;
        return None;
    };
    queue.busy.push(job.cache.clone());
    let busy = Busy(job.cache.clone());
    Some((job, busy))
}

/// Ends a job even if it panics, or the exit would hang.
struct Busy(Arc<Cache>);

impl Drop for Busy {
    fn drop(&mut self) {
        if let Some(mut queue) = queue()
            && let Some(place) = queue.busy.iter().position(|it| Arc::ptr_eq(it, &self.0))
        {
            queue.busy.swap_remove(place);
            JOB_ENDED.notify_all();
        }
    }
}

/// Drops all jobs for good, and waits for those under way.
pub(super) fn close() {
    let Some(mut queue) = queue() else { return };
    queue.is_closed = true;
    queue.jobs.clear();
    drop(JOB_ENDED.wait_while(queue, |queue| !queue.busy.is_empty()));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_share_the_spare_cores() {
        let threads = |cores, name: &str, value: &str| {
            threads_for([cores; 2], |it| (it == name).then(|| value.to_owned()))
        };
        assert_eq!([1, 2, 16, 200].map(|cores| threads(cores, "", "").unwrap()), [0, 1, 15, 16]);
        assert_eq!([8, 16, 96].map(|cores| threads(cores, "LOCAL_WORLD_SIZE", "8").unwrap()), [0, 1, 11]);
        let of_slurm = |name: &str| (name == "SLURM_NTASKS_PER_NODE").then(|| "8".to_owned());
        assert_eq!(threads_for([8, 128], of_slurm).unwrap(), 7);
        assert_eq!(threads(16, VARIABLE, "3").unwrap(), 3);
        assert!(threads(16, VARIABLE, "many").unwrap_err().to_string().contains("is `many`"));
    }
}

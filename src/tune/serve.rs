//! The inside of a worker process.

use std::{
    env, io,
    os::{fd::AsFd, unix::net::UnixStream},
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
};

use rustix::process::{Signal, getpid, kill_process};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    channel::{self, GpuFacts, Hello, MaskLayout, Request, WORKER_VARIABLE},
    inspect::Inspected,
    job::{Job, Prepared},
    outcome::{Cause, Rejection},
};
use crate::{
    error::{ErrorKind, Result, ensure, error},
    identity::hash_of_kernels,
    kernels::{self, Config},
    plan::Program,
    problem::Layout,
    verify::HostTensor,
};

/// What a worker needs of a GPU.
pub trait Rig: Sized {
    fn count() -> Result<usize>;

    fn start(ordinal: usize) -> Result<(Self, GpuFacts)>;

    /// Sets up a job's tensors, in place of all earlier tensors and entrants. `inspector` is the cubin of
    /// [`super::inspect::SOURCE`], and `forward` the call that comes before a backward one.
    fn open(&mut self, job: &Arc<Prepared>, inspector: &[u8], forward: Option<&Code>) -> Result<()>;

    /// Checks a candidate and, if it is right, makes it the next entrant. An error means that the
    /// candidate has left the GPU unusable.
    fn enter(&mut self, config: &Config, code: &Code) -> Result<Result<Admitted, Rejection>>;

    /// Runs one round of each of these entrants, back to back, and gives each one's microseconds a call.
    fn lap(&mut self, order: &[usize]) -> Result<Vec<f64>>;
}

/// A program, ready to load.
#[derive(Clone, Debug)]
pub struct Code {
    pub program: Program,
    /// One for each launch, in order.
    pub cubins: Vec<Vec<u8>>,
}

impl Code {
    fn new(program: Program, cubins: Vec<Vec<u8>>) -> Result<Self> {
        ensure!(
            program.launches().count() == cubins.len(),
            Invalid,
            "the worker plans other launches than the tuner"
        );
        Ok(Self { program, cubins })
    }
}

/// A candidate that is right.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Admitted {
    pub inspected: Inspected,
    /// A first, rough time.
    pub call_us: f64,
}

/// Whether a tuner started this process.
pub fn is_worker() -> bool {
    env::var_os(WORKER_VARIABLE).is_some()
}

/// Answers the tuner that started this process. The process ends when that one does.
pub fn serve<R: Rig>() -> Result<()> {
    let unserved = |cause: io::Error| {
        error!(
            Unavailable,
            "no tuner answers this worker: {cause}; unset {WORKER_VARIABLE}, which is internal"
        )
    };
    let ordinal = env::var(WORKER_VARIABLE).unwrap_or_default().parse().map_err(io::Error::other);
    let ordinal = ordinal.map_err(unserved)?;
    let socket = Arc::new(UnixStream::from(io::stdin().as_fd().try_clone_to_owned().map_err(unserved)?));
    socket.take_error().map_err(unserved)?;

    let ((sender, requests), incoming) = (mpsc::channel(), socket.clone());
    thread::spawn(move || {
        while channel::receive(&incoming).is_ok_and(|request| sender.send(request).is_ok()) {}
        end_at_once();
    });
    let answer = |reply: Value| channel::send(&socket, &reply, &[]).unwrap_or_else(|_| end_at_once());

    let started = R::start(ordinal);
    let gpu = started.as_ref().map(|(_, facts)| facts.clone()).map_err(ToString::to_string);
    let gpu_count = R::count().unwrap_or(0);
    let is_broken = gpu_count > 0 && started.as_ref().is_err_and(|it| it.kind() != ErrorKind::Unsupported);
    answer(json!(Hello { release: channel::RELEASE.to_owned(), gpu_count, gpu, is_broken }));
    let Ok((rig, facts)) = started else { return Ok(()) };
    let mut server = Server { rig, facts, ahead: None, present: None };
    for (request, attachments) in requests {
        answer(json!(server.handle(request, attachments)));
    }
    Ok(())
}

/// An orderly exit would have the driver wait for a kernel that hangs.
fn end_at_once() -> ! {
    let _ = kill_process(getpid(), Signal::KILL);
    std::process::abort()
}

struct Server<R> {
    rig: R,
    facts: GpuFacts,
    ahead: Option<(Job, JoinHandle<Result<Prepared>>)>,
    present: Option<(Job, Arc<Prepared>)>,
}

impl<R: Rig> Server<R> {
    fn handle(&mut self, request: Request, mut attachments: Vec<Vec<u8>>) -> Result<Value, Rejection> {
        let fault = |cause| Rejection::new(Cause::Faults, cause);
        let out_of_turn = || error!(Invalid, "the worker got a request out of turn");
        match request {
            Request::Prepare { workload, own_mask } => {
                let sizes = [workload.batch, workload.heads, workload.len_q, workload.len_k];
                let own_mask =
                    own_mask.zip(attachments.pop()).map(|(MaskLayout { dtype, strides }, bytes)| {
                        HostTensor::from_bytes(Layout::new(dtype, sizes, strides, 16), bytes)
                    });
                let (job, gpu_bytes) = (Job { own_mask, ..Job::new(workload) }, self.facts.total_bytes);
                self.ahead = Some((job.clone(), thread::spawn(move || job.prepare(gpu_bytes))));
            }
            Request::Take => {
                self.present = None;
                let (job, preparing) = self.ahead.take().ok_or_else(out_of_turn)?;
                let prepared =
                    preparing.join().map_err(|_| error!(Invalid, "computing the reference failed"))?;
                self.present = Some((job, Arc::new(prepared?)));
            }
            Request::Open => {
                let (job, prepared) = self.present.as_ref().ok_or_else(out_of_turn)?;
                let (inspector, cubins) = attachments.split_first().ok_or_else(out_of_turn)?;
                let forward = job.forward_program(&self.facts.target())?;
                let forward = forward.map(|program| Code::new(program, cubins.to_vec())).transpose()?;
                self.rig.open(prepared, inspector, forward.as_ref())?;
            }
            Request::Enter { config, kernels } => {
                let (_, prepared) = self.present.as_ref().ok_or_else(out_of_turn)?;
                let program = kernels::program(&prepared.inputs.problem, &config, &self.facts.target())?;
                if hash_of_kernels(&program)? != kernels {
                    return Err(error!(Unavailable, "the worker is of another build; run it again").into());
                }
                return Ok(json!(
                    self.rig.enter(&config, &Code::new(program, attachments)?).map_err(fault)??
                ));
            }
            Request::Lap(order) => return Ok(json!(self.rig.lap(&order).map_err(fault)?)),
        }
        Ok(Value::Null)
    }
}

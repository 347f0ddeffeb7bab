//! A worker process as the tuner sees it: asked with a time limit, and replaced when it is lost.

use std::{
    ffi::OsString,
    io,
    os::{
        fd::OwnedFd,
        unix::{net::UnixStream, process::CommandExt},
    },
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

use serde::de::DeserializeOwned;

use super::{
    channel::{self, GpuFacts, Hello, MaskLayout, Request, WORKER_VARIABLE},
    job::Job,
    outcome::{Cause, Rejection},
};
use crate::error::{Error, ErrorKind, Result, ensure, error};

/// A driver that is not kept loaded starts all of a machine's GPUs first.
const START_LIMIT: Duration = Duration::from_secs(120);
/// For inputs and references, which take no GPU and cannot hang.
const HOST_LIMIT: Duration = Duration::from_secs(3600);
/// How long the driver gets to take a killed process off its GPU.
const EXIT_LIMIT: Duration = Duration::from_secs(20);

/// Why a request has no answer.
pub enum Setback {
    /// It cost what was asked about: a candidate, or a job.
    Rejected(Rejection),
    OutOfTime,
    /// No other worker starts on this GPU.
    GpuLost(Error),
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Rejected(error.into())
    }
}

/// One GPU, through one process after another.
pub struct Worker {
    own_command: Vec<OsString>,
    ordinal: usize,
    facts: GpuFacts,
    process: Option<Process>,
    /// No wait goes past this.
    pub(super) deadline: Option<Instant>,
}

struct Process {
    child: Child,
    socket: UnixStream,
    /// The indices of the job that it has, and of the one that it prepares.
    present: Option<usize>,
    ahead: Option<usize>,
}

impl Worker {
    /// For each visible GPU a worker, or why there is none. If the first `is_enough`, there are no others.
    pub fn start_all(
        own_command: &[OsString],
        is_enough: impl Fn(&GpuFacts) -> bool,
    ) -> Result<Vec<Result<Self>>> {
        let adopt = |ordinal, process, hello: Hello| {
            let kind = if hello.is_broken { ErrorKind::Driver } else { ErrorKind::Unavailable };
            let facts = hello.gpu.map_err(|reason| Error::new(kind, reason))?;
            Ok(Self {
                own_command: own_command.to_vec(),
                ordinal,
                facts,
                process: Some(process),
                deadline: None,
            })
        };
        let mut first = Process::spawn(own_command, 0)?;
        let hello = first.hello(START_LIMIT)?;
        let count = if hello.gpu.as_ref().is_ok_and(is_enough) { 1 } else { hello.gpu_count };
        let others: Vec<_> =
            (1..count).map(|ordinal| (ordinal, Process::spawn(own_command, ordinal))).collect();
        let others = others.into_iter().map(|(ordinal, process)| {
            let mut process = process?;
            let hello = process.hello(START_LIMIT)?;
            adopt(ordinal, process, hello)
        });
        Ok([adopt(0, first, hello)].into_iter().chain(others).collect())
    }

    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    pub fn facts(&self) -> &GpuFacts {
        &self.facts
    }

    /// Makes a job the present one, and has the next prepared meanwhile. Each comes with its index.
    pub(super) fn turn_to(&mut self, job: (usize, &Job), next: Option<(usize, &Job)>) -> Result<(), Setback> {
        if self.process()?.present != Some(job.0) {
            self.prepare(job)?;
            let process = self.process()?;
            (process.present, process.ahead) = (None, None);
            self.ask::<()>(&Request::Take, &[], HOST_LIMIT)?;
            self.process()?.present = Some(job.0);
        }
        next.map_or(Ok(()), |next| self.prepare(next))
    }

    fn prepare(&mut self, (index, job): (usize, &Job)) -> Result<(), Setback> {
        if self.process()?.ahead != Some(index) {
            let layout = job.own_mask.as_ref().map(|mask| *mask.layout());
            let own_mask = layout.map(|it| MaskLayout { dtype: it.dtype, strides: it.strides });
            let bytes: Vec<_> = job.own_mask.iter().map(|mask| mask.period()).collect();
            self.ask::<()>(
                &Request::Prepare { workload: job.workload.clone(), own_mask },
                &bytes,
                HOST_LIMIT,
            )?;
            self.process()?.ahead = Some(index);
        }
        Ok(())
    }

    /// A process that faults, dies or takes longer than `limit` is dismissed.
    pub(super) fn ask<T: DeserializeOwned>(
        &mut self,
        request: &Request,
        attachments: &[&[u8]],
        limit: Duration,
    ) -> Result<T, Setback> {
        self.process()?;
        let wait = self.within_deadline(limit)?;
        let process = self.process()?;
        let reply = process.limit_waits(wait).and_then(|socket| {
            channel::send(socket, request, attachments)?;
            channel::receive::<Result<T, Rejection>>(socket)
        });
        let rejection = match reply {
            Ok((Ok(answer), _)) => return Ok(answer),
            Ok((Err(rejection), _)) => rejection,
            Err(cause) if is_timeout(&cause) && wait < limit => return Err(Setback::OutOfTime),
            Err(cause) if is_timeout(&cause) => {
                Rejection::new(Cause::Hangs, format!("it was still running after {limit:.1?}"))
            }
            Err(_) => Rejection::new(Cause::Faults, format!("its worker ended ({})", process.ending())),
        };
        if rejection.spoils_the_process() {
            self.dismiss();
        }
        Err(Setback::Rejected(rejection))
    }

    /// The next request starts another process.
    pub(super) fn dismiss(&mut self) {
        self.process = None;
    }

    fn process(&mut self) -> Result<&mut Process, Setback> {
        let process = self.process.take().map_or_else(|| self.restart(), Ok)?;
        Ok(self.process.insert(process))
    }

    fn restart(&self) -> Result<Process, Setback> {
        tracing::debug!("starting another worker on GPU {}", self.ordinal);
        let wait = self.within_deadline(START_LIMIT)?;
        let started = Process::spawn(&self.own_command, self.ordinal).and_then(|mut process| {
            process.hello(wait)?.gpu.map(|_| process).map_err(|reason| error!(Unavailable, "{reason}"))
        });
        started.or_else(|cause| {
            self.within_deadline(START_LIMIT)?;
            Err(Setback::GpuLost(error!(Unavailable, "GPU {} is lost: {cause}", self.ordinal)))
        })
    }

    fn within_deadline(&self, limit: Duration) -> Result<Duration, Setback> {
        let left = self.deadline.map_or(limit, |deadline| deadline.saturating_duration_since(Instant::now()));
        if left.is_zero() { Err(Setback::OutOfTime) } else { Ok(left.min(limit)) }
    }
}

fn is_timeout(cause: &io::Error) -> bool {
    matches!(cause.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut)
}

impl Process {
    fn spawn(own_command: &[OsString], ordinal: usize) -> Result<Self> {
        let spawn = || {
            let (program, arguments) = own_command.split_first().ok_or(io::ErrorKind::NotFound)?;
            let (socket, theirs) = UnixStream::pair()?;
            let mut command = Command::new(program);
            // The argument is for `ps`. A host may drop it, and must still not start tuning itself.
            command.args(arguments).arg("worker").env(WORKER_VARIABLE, ordinal.to_string());
            // Ctrl-C must not reach it first, which would look like a candidate's fault.
            command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).process_group(0);
            Ok(Self { child: command.spawn()?, socket, present: None, ahead: None })
        };
        spawn().map_err(|cause: io::Error| {
            error!(Unavailable, "cannot start {own_command:?} as a worker: {cause}")
        })
    }

    fn hello(&mut self, limit: Duration) -> Result<Hello> {
        let received = self.limit_waits(limit).and_then(channel::receive::<Hello>);
        let (hello, _) = received.map_err(|cause| match is_timeout(&cause) {
            true => error!(Unavailable, "a worker did not start within {limit:.0?}; check nvidia-smi"),
            false => error!(Unavailable, "a worker ended as it started ({})", self.ending()),
        })?;
        let (theirs, ours) = (&hello.release, channel::RELEASE);
        ensure!(
            *theirs == ours,
            Unavailable,
            "a worker is sdpa-tune {theirs}, and this is {ours}; run it again"
        );
        Ok(hello)
    }

    fn limit_waits(&self, limit: Duration) -> io::Result<&UnixStream> {
        self.socket.set_write_timeout(Some(limit))?;
        self.socket.set_read_timeout(Some(limit))?;
        Ok(&self.socket)
    }

    /// How a process that has closed its socket ended.
    fn ending(&mut self) -> String {
        self.wait(Duration::from_secs(2))
            .map_or_else(|| "it stopped answering".to_owned(), |it| it.to_string())
    }

    fn wait(&mut self, limit: Duration) -> Option<ExitStatus> {
        let start = Instant::now();
        loop {
            match self.child.try_wait() {
                Ok(None) if start.elapsed() < limit => thread::sleep(Duration::from_millis(2)),
                status => return status.ok().flatten(),
            }
        }
    }
}

impl Drop for Process {
    /// Waits, so that its kernels and memory are off the GPU before the next process is on it.
    fn drop(&mut self) {
        // Where the child is only a wrapper, this is what ends the worker.
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
        let _ = self.child.kill();
        self.wait(EXIT_LIMIT);
    }
}

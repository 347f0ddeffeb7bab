//! One problem's tensors on the GPU, and the candidates that were found right on them.

use std::{
    thread,
    time::{Duration, Instant},
};

use super::{
    Venue,
    build::Built,
    inspect::{Inspected, Inspector},
    outcome::{Cause, Rejection},
    race::{ROUND_US, Track},
};
use crate::{
    cuda::{Buffer, Device, Event, Executable, Graph, Stream},
    error::{Error, ErrorKind, Result, error},
    plan::Role,
    verify::{DeviceTensors, Expected, Inputs, POISON},
};

/// A graph holds enough calls to last this long, in microseconds, so that the gaps between graphs vanish.
const GRAPH_US: f64 = 1_000.0;
const MOST_CALLS_A_GRAPH: u32 = 32;

pub struct Bench<'a> {
    entrants: Vec<Entrant>,
    expected: &'a Expected,
    inspector: Inspector,
    tensors: DeviceTensors,
    /// The kernels of the entrants' graphs.
    loaded: Vec<Executable>,
    /// Of growing size. Entrants run one at a time, so each uses the last that there was.
    workspaces: Vec<Buffer>,
    stream: Stream,
    /// The same for all entrants, as calls within a graph overlap a little and graphs do not.
    calls_a_graph: Option<u32>,
    /// How long a round may take before it counts as hanging.
    patience: Duration,
    hung: bool,
}

struct Entrant {
    name: String,
    graph: Graph,
    /// The last known time of one replay, in microseconds.
    replay_us: f64,
}

impl<'a> Bench<'a> {
    /// `inspector` is the cubin of [`super::inspect::SOURCE`].
    pub fn new(device: &Device, inputs: &Inputs, expected: &'a Expected, inspector: &[u8]) -> Result<Self> {
        let (stream, problem) = (Stream::new(device)?, &inputs.problem);
        let products = problem.rows() as f64 * f64::from(problem.len_k()) * f64::from(problem.head_dim());
        Ok(Self {
            entrants: Vec::new(),
            expected,
            inspector: Inspector::new(&stream, inspector, &problem.out, expected)?,
            tensors: DeviceTensors::new(&stream, inputs, 0, false)?,
            loaded: Vec::new(),
            workspaces: Vec::new(),
            stream,
            calls_a_graph: None,
            // No kernel that works is as slow as a million million products a second.
            patience: Duration::from_secs_f64(10.0 + products / 1e12),
            hung: false,
        })
    }

    fn try_enter(&mut self, name: &str, built: &Built) -> Result<Result<Inspected, Rejection>> {
        let device = self.stream.device().clone();
        let executable =
            Executable::load(&device, built.program.clone(), |launch| Ok(&built.cubin(launch).bytes))?;
        self.loaded.push(executable.clone());
        let workspace = self.poisoned_workspace(built.program.workspace_bytes as usize)?;
        let addresses = self.tensors.addresses().with(Role::Workspace, workspace);
        // SAFETY: the buffers were made for this problem and this program, and `self` holds them and
        // the kernels for as long as any graph.
        let call = |stream: &Stream| unsafe { executable.run(stream.raw(), &addresses) };

        self.tensors.poison(&self.stream)?;
        self.time(call)?;
        // SAFETY: `time` waited for the call.
        let inspected = match unsafe { self.inspector.inspect(&self.stream, addresses, self.expected) }? {
            Ok(inspected) => inspected,
            Err(mismatch) => return Ok(Err(Rejection::new(Cause::Wrong, mismatch))),
        };

        // A race may spoil a few rows that the sample misses, but hardly the same ones twice.
        let second_call_us = self.time(call)?;
        // SAFETY: as above.
        if unsafe { self.inspector.inspect(&self.stream, addresses, self.expected) }?.ok() != Some(inspected)
        {
            return Ok(Err(Rejection::new(Cause::Wrong, "a second call gave other bits")));
        }

        let enough = || ((GRAPH_US / second_call_us).ceil() as u32).clamp(1, MOST_CALLS_A_GRAPH);
        let calls = *self.calls_a_graph.get_or_insert_with(enough);
        let graph = self.stream.capture(|| (0..calls).try_for_each(|_| call(&self.stream)))?;
        // A graph's first replay is slow, by enough to matter only where calls are short.
        // SAFETY: as for `call`.
        let replay_us =
            if calls > 1 { self.time(|stream| unsafe { graph.launch(stream) })? } else { second_call_us };
        self.entrants.push(Entrant { name: name.to_owned(), graph, replay_us });
        Ok(Ok(inspected))
    }

    fn poisoned_workspace(&mut self, bytes: usize) -> Result<u64> {
        if self.workspaces.last().is_none_or(|last| last.bytes() < bytes) {
            self.workspaces.push(Buffer::new(self.stream.device(), bytes)?);
        }
        let workspace = &self.workspaces[self.workspaces.len() - 1];
        self.stream.fill(workspace, POISON)?;
        Ok(workspace.address())
    }

    /// Frees everything, unless a kernel hangs: the driver would wait for that.
    pub fn close(self) {
        if self.hung {
            std::mem::forget(self);
        }
    }

    fn time(&mut self, enqueue: impl FnOnce(&Stream) -> Result<()>) -> Result<f64> {
        let start = self.stream.record()?;
        enqueue(&self.stream)?;
        let end = self.stream.record()?;
        self.wait_for(&end)?;
        end.microseconds_since(&start)
    }

    fn wait_for(&mut self, event: &Event) -> Result<()> {
        let start = Instant::now();
        while !event.is_complete()? {
            if start.elapsed() > self.patience {
                self.hung = true;
                return Err(error!(Driver, "it was still running after {} s", self.patience.as_secs()));
            }
            thread::sleep(Duration::from_micros(50));
        }
        Ok(())
    }
}

impl Venue for Bench<'_> {
    fn enter(&mut self, name: &str, built: &Built) -> Result<Result<Inspected, Rejection>> {
        tracing::debug!("checking {name}");
        self.try_enter(name, built).or_else(|cause| {
            if self.hung || self.stream.synchronize().is_err() {
                return Err(blame(name, &cause));
            }
            Ok(Err(cause.into()))
        })
    }
}

impl Track for Bench<'_> {
    /// The whole lap is enqueued at once, so a busy host leaves no gaps in it.
    fn lap(&mut self, order: &[usize]) -> Result<Vec<f64>> {
        let mut start = self.stream.record()?;
        let mut rounds = Vec::new();
        for &index in order {
            let entrant = &self.entrants[index];
            let replays = (ROUND_US / entrant.replay_us.max(10.0)).round().max(1.0);
            // SAFETY: `self` holds what the graph uses, and this function waits for it.
            (0..replays as u32).try_for_each(|_| unsafe { entrant.graph.launch(&self.stream) })?;
            rounds.push((index, replays, self.stream.record()?));
        }
        let calls = f64::from(self.calls_a_graph.unwrap_or(1));
        let mut times = Vec::new();
        for (index, replays, end) in rounds {
            let round_us = self.wait_for(&end).and_then(|()| end.microseconds_since(&start));
            let entrant = &mut self.entrants[index];
            entrant.replay_us = round_us.map_err(|cause| blame(&entrant.name, &cause))? / replays;
            times.push(entrant.replay_us / calls);
            start = end;
        }
        Ok(times)
    }
}

fn blame(name: &str, cause: &Error) -> Error {
    Error::new(ErrorKind::Driver, format!("the GPU is unusable after `{name}`: {cause}"))
}

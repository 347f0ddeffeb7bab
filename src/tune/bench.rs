//! The real GPU: one problem's tensors on it, and the candidates that were found right on them.

use std::{sync::Arc, thread, time::Duration};

use super::{
    channel::GpuFacts,
    inspect::Inspector,
    job::Prepared,
    outcome::{Cause, Rejection},
    race::ROUND_US,
    serve::{Admitted, Code, Rig},
};
use crate::{
    arch::Target,
    cuda::{Buffer, Device, Event, Executable, Graph, Stream},
    error::{Error, Result, error},
    kernels::Config,
    problem::Operand,
    verify::{DeviceTensors, Expected, POISON},
};

/// A graph holds enough calls to last this long, in microseconds, so that the gaps between graphs vanish.
const GRAPH_US: f64 = 1_000.0;
const MOST_CALLS_A_GRAPH: u32 = 32;

pub struct GpuRig {
    device: Device,
    bench: Option<Bench>,
}

struct Bench {
    entrants: Vec<Entrant>,
    job: Arc<Prepared>,
    /// The job's own, and for backward the rows that need the forward call's results.
    expected: Expected,
    inspector: Inspector,
    tensors: DeviceTensors,
    /// Of K and V, which timed calls take turns on with those of `tensors`.
    copies: Vec<DeviceTensors>,
    /// The kernels of the entrants' graphs.
    loaded: Vec<Executable>,
    /// Of growing size. Entrants run one at a time, so each uses the last that there was.
    workspaces: Vec<Buffer>,
    stream: Stream,
    /// The same for all entrants, as calls within a graph overlap a little and graphs do not.
    calls_a_graph: Option<u32>,
}

struct Entrant {
    graph: Graph,
    /// The last known time of one replay, in microseconds.
    replay_us: f64,
}

impl GpuRig {
    fn bench(&mut self) -> Result<&mut Bench> {
        self.bench.as_mut().ok_or_else(|| error!(Invalid, "no problem is on the GPU"))
    }
}

impl Rig for GpuRig {
    fn count() -> Result<usize> {
        Device::count()
    }

    fn start(ordinal: usize) -> Result<(Self, GpuFacts)> {
        let device = Device::open(ordinal)?;
        let (Target { arch, sm_count }, (free_bytes, total_bytes)) = (device.target(), device.memory()?);
        // Without it, other processes only go unnoticed.
        let uuid = device.context().uuid().map(|uuid| spell_uuid(device.name(), bytemuck::cast(uuid.bytes)));
        let uuid = uuid.unwrap_or_default();
        let facts =
            GpuFacts { name: device.name().to_owned(), arch, sm_count, uuid, total_bytes, free_bytes };
        Ok((Self { device, bench: None }, facts))
    }

    fn open(&mut self, job: &Arc<Prepared>, inspector: &[u8], forward: Option<&Code>) -> Result<()> {
        let known = self.bench.take().filter(|old| Arc::ptr_eq(&old.job, job)).map(|old| old.expected);
        let stream = Stream::new(&self.device)?;
        let tensors = DeviceTensors::new(&stream, &job.inputs, 0, false)?;
        if let Some(forward) = forward {
            let about = |cause: Error| cause.about("in the forward call");
            run_once(&stream, forward, &tensors).map_err(about)?;
        }
        let complete = || job.expected.clone().with_sampled_keys(&job.inputs, |it| tensors.read(&stream, it));
        let expected = known.map_or_else(complete, Ok)?;
        let copies = (1..job.copies).map(|_| DeviceTensors::keys_and_values(&stream, &job.inputs));
        let copies = copies.collect::<Result<_>>()?;
        self.bench = Some(Bench {
            entrants: Vec::new(),
            job: job.clone(),
            inspector: Inspector::new(&stream, inspector, &expected)?,
            expected,
            tensors,
            copies,
            loaded: Vec::new(),
            workspaces: Vec::new(),
            stream,
            calls_a_graph: None,
        });
        Ok(())
    }

    fn enter(&mut self, _: &Config, code: &Code) -> Result<Result<Admitted, Rejection>> {
        let bench = self.bench()?;
        // A fault makes every later call fail too.
        bench.enter(code).or_else(|cause| match bench.stream.synchronize() {
            Ok(()) => Ok(Err(cause.into())),
            Err(_) => Err(cause),
        })
    }

    /// The whole lap is enqueued at once, so a busy host leaves no gaps in it.
    fn lap(&mut self, order: &[usize]) -> Result<Vec<f64>> {
        let Bench { entrants, stream, calls_a_graph, .. } = self.bench()?;
        // An idle GPU would start the clock, and then wait for the host to enqueue the first round.
        let lead_in = order.first().map(|&index| &entrants[index]).filter(|it| it.replay_us < ROUND_US / 2.0);
        // SAFETY: the bench holds what the graph uses, and this function waits for it.
        lead_in.map_or(Ok(()), |entrant| unsafe { entrant.graph.launch(stream) })?;
        let mut start = stream.record()?;
        let mut rounds = Vec::new();
        for &index in order {
            let entrant = &entrants[index];
            let replays = (ROUND_US / entrant.replay_us.max(10.0)).round().max(1.0);
            // SAFETY: as above.
            (0..replays as u32).try_for_each(|_| unsafe { entrant.graph.launch(stream) })?;
            rounds.push((index, replays, stream.record()?));
        }
        let calls = f64::from(calls_a_graph.unwrap_or(1));
        let mut times = Vec::new();
        for (index, replays, end) in rounds {
            entrants[index].replay_us = microseconds_between(&start, &end)? / replays;
            times.push(entrants[index].replay_us / calls);
            start = end;
        }
        Ok(times)
    }
}

impl Bench {
    fn enter(&mut self, code: &Code) -> Result<Result<Admitted, Rejection>> {
        let executable = load(self.stream.device(), code)?;
        self.loaded.push(executable.clone());
        let workspace = self.poisoned_workspace(code.program.workspace_bytes as usize)?;
        let (stream, addresses) =
            (&self.stream, self.tensors.addresses().with(Operand::Workspace, workspace));
        // SAFETY: the buffers were made for this problem and this program, and `self` holds them and
        // the kernels for as long as any graph.
        let call_on = |addresses| unsafe { executable.run(stream.raw(), &addresses) };
        let call = || call_on(addresses);
        // SAFETY: the outputs are those of `expected`, and the call before is on the same stream.
        let inspect = || unsafe { self.inspector.inspect(stream, addresses, &self.expected) };

        self.tensors.poison(stream)?;
        let first_us = time(stream, call)?;
        let inspected = match inspect()? {
            Ok(inspected) => inspected,
            Err(mismatch) => return Ok(Err(Rejection::new(Cause::Wrong, mismatch))),
        };

        // Either time may include a pause of this thread.
        let call_us = time(stream, call)?.min(first_us);
        // A race may spoil a few rows that the sample misses, but hardly the same ones twice.
        match inspect()? {
            Ok(second) if second.digest == inspected.digest => {}
            Ok(_) => return Ok(Err(Rejection::new(Cause::Wrong, "a second call gave other bits"))),
            Err(mismatch) => {
                return Ok(Err(Rejection::new(Cause::Wrong, format!("in a second call, {mismatch}"))));
            }
        }

        let enough = || {
            ((GRAPH_US / call_us).ceil() as u32)
                .clamp(1, MOST_CALLS_A_GRAPH)
                .next_multiple_of(self.job.copies)
        };
        let calls = *self.calls_a_graph.get_or_insert_with(enough);
        let turns = self.copies.iter().map(|it| it.in_place_of(addresses)).chain([addresses]);
        let graph = stream.capture(|| turns.cycle().take(calls as usize).try_for_each(call_on))?;
        // A graph's first replay is slow, by enough to matter only where calls are short.
        // SAFETY: as for `call_on`.
        let replay_us = if calls > 1 { time(stream, || unsafe { graph.launch(stream) })? } else { call_us };
        self.entrants.push(Entrant { graph, replay_us });
        Ok(Ok(Admitted { inspected, call_us }))
    }

    fn poisoned_workspace(&mut self, bytes: usize) -> Result<u64> {
        if self.workspaces.last().is_none_or(|last| last.bytes() < bytes) {
            self.workspaces.push(Buffer::new(self.stream.device(), bytes)?);
        }
        let workspace = &self.workspaces[self.workspaces.len() - 1];
        self.stream.fill(workspace, POISON)?;
        Ok(workspace.address())
    }
}

fn load(device: &Device, code: &Code) -> Result<Executable> {
    let mut cubins = code.cubins.iter();
    Executable::load(device, code.program.clone(), |launch| {
        cubins.next().ok_or_else(|| error!(Invalid, "{} came without its code", launch.kernel.name))
    })
}

/// With a workspace of its own.
fn run_once(stream: &Stream, code: &Code, tensors: &DeviceTensors) -> Result<()> {
    let executable = load(stream.device(), code)?;
    let workspace = Buffer::new(stream.device(), code.program.workspace_bytes as usize)?;
    let addresses = tensors.addresses().with(Operand::Workspace, workspace.address());
    // SAFETY: the tensors are those of the program's problem, and all that it uses outlives the wait.
    let enqueued = unsafe { executable.run(stream.raw(), &addresses) };
    enqueued.and(stream.synchronize())
}

fn time(stream: &Stream, enqueue: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = stream.record()?;
    enqueue()?;
    microseconds_between(&start, &stream.record()?)
}

/// Sleeps until `end`, where the driver would spin on a core that could be compiling.
fn microseconds_between(start: &Event, end: &Event) -> Result<f64> {
    while !end.is_complete()? {
        thread::sleep(Duration::from_micros(50));
    }
    end.microseconds_since(start)
}

fn spell_uuid(gpu: &str, bytes: [u8; 16]) -> String {
    let digits = format!("{:032x}", u128::from_be_bytes(bytes));
    let prefix = if gpu.contains(" MIG ") { "MIG" } else { "GPU" };
    format!("{prefix}-{}", [0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &digits[group]).join("-"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_uuid_is_spelled_as_by_nvidia_smi() {
        let bytes = std::array::from_fn(|at| 0x11 * at as u8);
        let spelled = ["NVIDIA H200", "NVIDIA H200 MIG 1g.18gb"].map(|gpu| super::spell_uuid(gpu, bytes));
        assert_eq!(
            spelled,
            ["GPU", "MIG"].map(|prefix| format!("{prefix}-00112233-4455-6677-8899-aabbccddeeff"))
        );
    }
}

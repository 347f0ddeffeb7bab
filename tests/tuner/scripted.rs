//! A device that runs nothing, and behaves as its script says.

use std::{
    collections::HashMap,
    env, fs,
    hash::{DefaultHasher, Hash, Hasher},
    io::Write,
    process,
    sync::Arc,
    thread,
    time::Duration,
};

use sdpa_tune::{
    Error, Operand, Result,
    internals::{
        cuda::Device,
        kernels::Config,
        tune::{Admitted, Cause, Code, GpuFacts, Inspected, Prepared, Rejection, Rig},
    },
};
use serde::{Deserialize, Serialize};

/// Holds the script, as JSON.
pub const VARIABLE: &str = "SDPA_TUNE_TEST_SCRIPT";
/// A line for each thing that a worker does: its process id, its GPU, and the event.
pub const LOG: &str = "events.log";
/// While a file of this name and an ordinal exists, no worker starts on that GPU.
const BROKEN: &str = "broken-";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Script {
    /// The names of the GPUs. None means one.
    pub gpus: Vec<String>,
    /// By config, or by family. Any other takes from 100 to 140 µs.
    pub parts: HashMap<String, Part>,
    /// Whether checks and rounds last as long as on a GPU.
    pub in_real_time: bool,
    pub taken_bytes: u64,
    /// A job of this batch size hangs as it is set up.
    pub stuck_at_batch: Option<u32>,
    /// This GPU faults as a job is set up, and never starts again.
    pub breaking_gpu: Option<usize>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Part {
    Takes(f64),
    /// Writes over the inputs, so that every later candidate is wrong until they are set up again.
    Scribbles,
    /// The fastest, and right, but its bits are not the others'.
    RoundsOtherwise,
    Faults,
    Crashes,
    Hangs,
    /// These two are the fastest, and pass their check.
    FaultsInTheRace,
    HangsInTheRace,
}

pub struct Scripted {
    script: Script,
    ordinal: usize,
    entrants: Vec<Part>,
    is_scribbled: bool,
    has_faulted: bool,
}

fn script() -> Script {
    serde_json::from_str(&env::var(VARIABLE).unwrap()).unwrap()
}

fn driver_error() -> Error {
    Device::open(usize::MAX).unwrap_err()
}

/// For longer than any test waits, but not for ever.
fn hang() -> ! {
    thread::sleep(Duration::from_secs(120));
    process::abort()
}

impl Scripted {
    fn log(&self, event: &str) {
        let mut log = fs::File::options().create(true).append(true).open(LOG).unwrap();
        log.write_all(format!("{} {} {event}\n", process::id(), self.ordinal).as_bytes()).unwrap();
    }

    fn fault_if(&mut self, faults: bool) -> Result<()> {
        self.has_faulted |= faults;
        if self.has_faulted { Err(driver_error()) } else { Ok(()) }
    }

    fn spend(&self, milliseconds: usize) {
        if self.script.in_real_time {
            thread::sleep(Duration::from_millis(milliseconds as u64));
        }
    }
}

impl Rig for Scripted {
    fn count() -> Result<usize> {
        Ok(script().gpus.len().max(1))
    }

    fn start(ordinal: usize) -> Result<(Self, GpuFacts)> {
        if fs::exists(format!("{BROKEN}{ordinal}")).unwrap() {
            return Err(driver_error());
        }
        let script = script();
        let facts = GpuFacts {
            name: script.gpus.get(ordinal).map_or("Scripted A100", |name| name).to_owned(),
            arch: "sm_80".parse()?,
            sm_count: 108,
            uuid: format!("GPU-{ordinal}"),
            total_bytes: 40 << 30,
            free_bytes: (39 << 30) - script.taken_bytes,
        };
        Ok((Self { script, ordinal, entrants: Vec::new(), is_scribbled: false, has_faulted: false }, facts))
    }

    fn open(&mut self, job: &Arc<Prepared>, inspector: &[u8], forward: Option<&Code>) -> Result<()> {
        assert!(inspector.starts_with(b"\x7fELF"));
        assert_eq!(forward.is_some(), job.inputs.tensors.contains_key(&Operand::OutGrad));
        let batch = job.inputs.tensors[&Operand::Q].layout().sizes[0];
        let mask_bytes = job
            .inputs
            .tensors
            .get(&Operand::Mask)
            .map_or(0, |mask| mask.period().iter().map(|&it| it as u64).sum());
        let offsets = job.inputs.tensors.get(&Operand::QueryOffsets).map_or(&[][..], |it| it.period());
        let offsets: Vec<_> =
            offsets.as_chunks().0.iter().map(|&it| i32::from_ne_bytes(it).to_string()).collect();
        self.log(&format!("open batch={batch} mask={mask_bytes} offsets={}", offsets.join(",")));
        if self.script.stuck_at_batch == Some(batch) {
            hang();
        }
        let breaks = self.script.breaking_gpu == Some(self.ordinal);
        if breaks {
            fs::write(format!("{BROKEN}{}", self.ordinal), "").unwrap();
        }
        (self.entrants, self.is_scribbled) = (Vec::new(), false);
        self.fault_if(breaks)
    }

    fn enter(&mut self, config: &Config, code: &Code) -> Result<Result<Admitted, Rejection>> {
        for (launch, cubin) in code.program.launches().zip(&code.cubins) {
            let name = launch.kernel.name.as_bytes();
            assert!(cubin.windows(name.len()).any(|it| it == name), "a launch came with another's cubin");
        }
        let mut hasher = DefaultHasher::new();
        config.hash(&mut hasher);
        let usual = Part::Takes(100.0 + (hasher.finish() % 4000) as f64 / 100.0);
        let parts = &self.script.parts;
        let part = *parts.get(&config.to_string()).or(parts.get(config.family().name())).unwrap_or(&usual);
        self.spend(5);
        self.fault_if(matches!(part, Part::Faults))?;
        match part {
            Part::Crashes => process::exit(3),
            Part::Hangs => hang(),
            Part::Scribbles => self.is_scribbled = true,
            _ => {}
        }
        if self.is_scribbled {
            return Ok(Err(Rejection::new(Cause::Wrong, "Out[0, 0, 0, 0] is 7, not 1")));
        }
        self.entrants.push(part);
        let digest = u64::MAX - u64::from(matches!(part, Part::RoundsOtherwise));
        Ok(Ok(Admitted { inspected: Inspected { error: 0.0, digest }, call_us: 100.0 }))
    }

    fn lap(&mut self, order: &[usize]) -> Result<Vec<f64>> {
        self.spend(4 * order.len());
        let round = |&entrant: &usize| match self.entrants[entrant] {
            Part::Takes(us) => self.fault_if(false).map(|()| us),
            Part::RoundsOtherwise => Ok(1.0),
            Part::HangsInTheRace => hang(),
            _ => self.fault_if(true).map(|()| 1.0),
        };
        order.iter().map(round).collect()
    }
}

//! Runs checks on the simulated GPU of `gpu/`, with no driver between, so that each tensor has its bounds.

pub mod harness;
mod launch;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, OnceLock},
};

use sdpa_tune::internals::{
    plan::{self, Launch, Program, Step},
    render::render,
    verify::{Backend, Piece, Run, Stop},
};
use simulated_gpu::{Kernel, with_plain_instructions};

use self::launch::Memory;

pub type Edit = Box<dyn Fn(String) -> Result<String, String> + Send + Sync>;
type Slot = Arc<OnceLock<Result<Kernel, String>>>;

pub struct Simulator {
    edit: Edit,
    kernels: Mutex<HashMap<plan::Kernel, Slot>>,
    /// Added to each call's seed.
    seed: u64,
}

impl Simulator {
    /// `edit` changes each kernel's source before it is compiled.
    pub fn new(seed: u64, edit: Edit) -> Self {
        Self { edit, kernels: Mutex::default(), seed }
    }

    fn kernel(&self, launch: &Launch) -> Result<Kernel, String> {
        let compile = || {
            let rendered = render(launch).map_err(|error| error.to_string())?;
            Kernel::compile(launch.kernel.name, &(self.edit)(with_plain_instructions(&rendered)?)?)
        };
        let slot = self.kernels.lock().unwrap().entry(launch.kernel.clone()).or_default().clone();
        slot.get_or_init(compile).clone()
    }

    fn execute(&self, program: &Program, memory: &mut Memory, seed: u64) -> Result<(), Stop> {
        let run = |step: &Step| match step {
            Step::Fill { at, words, value } => memory
                .bytes(at.operand, at.offset..at.offset + 4 * words)
                .map(|it| it.copy_from_slice(&value.to_ne_bytes().repeat(*words as usize))),
            Step::Launch(launch) => self.kernel(launch).and_then(|kernel| {
                let ran = launch::run(kernel, launch, memory, seed);
                ran.map_err(|fault| format!("{}: {fault}", launch.kernel.name))
            }),
        };
        program.steps.iter().try_for_each(run).map_err(Stop::Failed)
    }
}

impl Backend for Simulator {
    fn compile(&self, launch: &Launch) -> Result<(), Stop> {
        self.kernel(launch).map(drop).map_err(Stop::Failed)
    }

    fn run(&self, call: &Run) -> Result<Vec<Vec<u8>>, Stop> {
        let mut memory = Memory::new(&call.inputs.buffers(call.program.workspace_bytes, call.with_stats));
        if let Some(forward) = call.forward {
            let mut theirs = Memory::new(&call.inputs.forward().buffers(forward.workspace_bytes, true));
            self.execute(forward, &mut theirs, self.seed)?;
            memory.inherit(theirs);
        }
        self.execute(call.program, &mut memory, self.seed.wrapping_add(call.seed))?;
        let fetch = |(operand, range): &Piece| memory.bytes(*operand, range.clone()).map(|it| it.to_vec());
        call.fetch.iter().map(fetch).collect::<Result<_, _>>().map_err(Stop::Failed)
    }
}

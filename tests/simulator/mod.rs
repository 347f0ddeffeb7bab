//! Runs programs with no GPU: each kernel's own source, compiled for the host against `machine/`.
//!
//! `docs/testing.md` says what is modelled.

mod compiler;
pub mod harness;
mod launch;

use sdpa_tune::internals::{
    plan::{Launch, Program, Step},
    verify::{Backend, Call, Piece, Stop},
};

pub use self::compiler::Edit;
use self::{compiler::Compiler, launch::Memory};

pub struct Simulator {
    compiler: Compiler,
    /// Added to each call's seed.
    seed: u64,
}

impl Simulator {
    /// `edit` changes each kernel's source before it is compiled.
    pub fn new(seed: u64, edit: Edit) -> Result<Self, String> {
        Ok(Self { compiler: Compiler::new(edit)?, seed })
    }

    fn execute(&self, program: &Program, memory: &mut Memory, seed: u64) -> Result<(), Stop> {
        let run = |step: &Step| match step {
            Step::Zero { at, bytes } => {
                memory.bytes(at.role, at.offset..at.offset + bytes).map(|it| it.fill(0))
            }
            Step::Launch(launch) => self.compiler.kernel(launch).and_then(|kernel| {
                let ran = launch::run(self.compiler.machine(), kernel, launch, memory, seed);
                ran.map_err(|fault| format!("{}: {fault}", launch.kernel.name))
            }),
        };
        program.steps.iter().try_for_each(run).map_err(Stop::Failed)
    }
}

impl Backend for Simulator {
    fn compile(&self, launch: &Launch) -> Result<(), Stop> {
        self.compiler.kernel(launch).map(drop).map_err(Stop::Failed)
    }

    fn run(&self, call: &Call) -> Result<Vec<Vec<u8>>, Stop> {
        let mut memory = Memory::new(&call.inputs.buffers(call.program.workspace_bytes, call.with_stats));
        if let Some(forward) = call.forward {
            let mut theirs = Memory::new(&call.inputs.forward().buffers(forward.workspace_bytes, true));
            self.execute(forward, &mut theirs, self.seed)?;
            memory.inherit(theirs);
        }
        self.execute(call.program, &mut memory, self.seed.wrapping_add(call.seed))?;
        let fetch = |(role, range): &Piece| memory.bytes(*role, range.clone()).map(|it| it.to_vec());
        call.fetch.iter().map(fetch).collect::<Result<_, _>>().map_err(Stop::Failed)
    }
}

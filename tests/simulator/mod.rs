//! Runs programs with no GPU: each kernel's own source, compiled for the host against `machine/`.
//!
//! `docs/testing.md` says what is modelled.

mod compiler;
pub mod harness;
mod launch;

use sdpa_tune::internals::{
    plan::{Launch, Step},
    verify::{Backend, Call, Stop},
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
}

impl Backend for Simulator {
    fn compile(&self, launch: &Launch) -> Result<(), Stop> {
        self.compiler.kernel(launch).map(drop).map_err(Stop::Failed)
    }

    fn run(&self, call: &Call) -> Result<Vec<Vec<u8>>, Stop> {
        let mut memory = Memory::new(&call.inputs.buffers(call.program.workspace_bytes, call.with_stats));
        let seed = self.seed.wrapping_add(call.seed);
        for step in &call.program.steps {
            let done = match step {
                Step::Zero { at, bytes } => {
                    memory.bytes(at.role, at.offset..at.offset + bytes).map(|it| it.fill(0))
                }
                Step::Launch(launch) => self.compiler.kernel(launch).and_then(|kernel| {
                    let ran = launch::run(self.compiler.machine(), kernel, launch, &mut memory, seed);
                    ran.map_err(|fault| format!("{}: {fault}", launch.kernel.name))
                }),
            };
            done.map_err(Stop::Failed)?;
        }
        let fetch = |(role, range): &(_, std::ops::Range<u64>)| {
            memory.bytes(*role, range.clone()).map(|it| it.to_vec())
        };
        call.fetch.iter().map(fetch).collect::<Result<_, _>>().map_err(Stop::Failed)
    }
}

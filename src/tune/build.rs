//! Compiles many programs, and each distinct kernel of theirs once.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
};

use rayon::prelude::*;

use super::outcome::{Cause, Rejection, Resources};
use crate::{
    cache::Cache,
    cuda::{Compiler, Cubin},
    error::Result,
    plan::{Kernel, Launch, Program},
};

/// NVRTC behind the disk cache.
#[derive(Clone, Copy)]
pub struct Toolchain<'a> {
    pub compiler: &'a Compiler,
    pub cache: &'a Cache,
}

/// A program and the cubin of each of its launches.
#[derive(Clone, Debug)]
pub struct Built {
    pub program: Arc<Program>,
    cubins: HashMap<Kernel, Arc<Cubin>>,
}

impl Built {
    pub(super) fn new(program: &Arc<Program>, cubin: impl Fn(&Launch) -> Result<Arc<Cubin>>) -> Result<Self> {
        let cubins = program.launches().map(|launch| Ok((launch.kernel.clone(), cubin(launch)?)));
        Ok(Self { program: program.clone(), cubins: cubins.collect::<Result<_>>()? })
    }

    /// `launch` is one of the program's.
    pub fn cubin(&self, launch: &Launch) -> &Cubin {
        &self.cubins[&launch.kernel]
    }

    /// The code of each launch, in order.
    pub(super) fn cubins(&self) -> Vec<&[u8]> {
        self.program.launches().map(|launch| &self.cubin(launch).bytes[..]).collect()
    }

    pub fn resources(&self) -> Resources {
        let most = |of: fn(&Kernel, &Cubin) -> u32| {
            self.cubins.iter().map(|(kernel, cubin)| of(kernel, cubin)).max().unwrap_or(0)
        };
        Resources {
            registers: most(|_, cubin| cubin.registers),
            spilled_bytes: most(|_, cubin| cubin.spilled_bytes),
            shared_bytes: most(|kernel, _| kernel.shared_bytes),
            workspace_bytes: self.program.workspace_bytes,
        }
    }

    /// Why this is not worth timing, if the assembler has said so.
    pub fn flaw(&self) -> Option<Rejection> {
        self.program.launches().find_map(|launch| {
            let (name, cubin) = (launch.kernel.name, self.cubin(launch));
            match cubin.spilled_bytes {
                0 if !cubin.serialized => None,
                0 => Some(Rejection::new(Cause::Serialized, format!("the assembler slowed {name} down"))),
                bytes => Some(Rejection::new(Cause::Spills, format!("{bytes} bytes a thread in {name}"))),
            }
        })
    }
}

/// The kernels of some programs, compiled in the order that the programs came in.
pub struct Builder<'a> {
    toolchain: Toolchain<'a>,
    queue: Vec<&'a Launch>,
    cubins: HashMap<&'a Kernel, OnceLock<Result<Arc<Cubin>>>>,
}

impl<'a> Builder<'a> {
    pub fn new(toolchain: Toolchain<'a>, programs: impl IntoIterator<Item = &'a Program>) -> Self {
        let mut cubins = HashMap::new();
        let launches = programs.into_iter().flat_map(Program::launches);
        let queue =
            launches.filter(|launch| cubins.insert(&launch.kernel, OnceLock::new()).is_none()).collect();
        Self { toolchain, queue, cubins }
    }

    pub fn kernel_count(&self) -> usize {
        self.queue.len()
    }

    /// Works through the queue on all cores, telling `advance` of each kernel.
    pub fn compile_all(&self, advance: impl Fn() + Sync) {
        self.queue.par_iter().with_max_len(1).for_each(|launch| {
            self.cubin(launch);
            advance();
        });
    }

    /// One of the programs. This waits for kernels that are under way, and compiles any that are not.
    pub fn build(&self, program: &Arc<Program>) -> Result<Built> {
        Built::new(program, |launch| self.cubin(launch).clone())
    }

    fn cubin(&self, launch: &Launch) -> &Result<Arc<Cubin>> {
        let Toolchain { compiler, cache } = self.toolchain;
        self.cubins[&launch.kernel].get_or_init(|| cache.cubin(compiler, launch).map(Arc::new))
    }
}

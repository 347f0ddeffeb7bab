//! Compiles many programs, and each distinct kernel of theirs once.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, OnceLock},
    time::{Duration, Instant},
};

use rayon::prelude::*;

use super::outcome::{Cause, Rejection, Resources};
use crate::{
    cache::Cache,
    cuda::{Compiler, Cubin},
    error::Result,
    plan::{Kernel, Launch, Program},
    threads::lock,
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
    fn new(program: &Arc<Program>, cubin: impl Fn(&Launch) -> Result<Arc<Cubin>>) -> Result<Self> {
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
                0 => Some(Rejection::new(
                    Cause::Serialized,
                    format!("ptxas warns of a performance loss in {name}"),
                )),
                bytes => Some(Rejection::new(Cause::Spills, format!("{bytes} bytes a thread in {name}"))),
            }
        })
    }
}

type Cell = Arc<OnceLock<Result<Arc<Cubin>>>>;

/// Threads may share one, and none then compiles a kernel that another has started on.
pub struct Builder<'a> {
    toolchain: Toolchain<'a>,
    /// Every kernel that some thread has started on.
    cells: Mutex<HashMap<Kernel, Cell>>,
    /// How long the slower of the latest kernels took.
    pace: Mutex<Duration>,
}

impl<'a> Builder<'a> {
    pub fn new(toolchain: Toolchain<'a>) -> Self {
        Self { toolchain, cells: Mutex::default(), pace: Mutex::default() }
    }

    /// Compiles these on all cores, telling `advance` of each.
    pub fn compile_all(&self, launches: &[&Launch], advance: impl Fn() + Sync) {
        launches.par_iter().with_max_len(1).for_each(|launch| {
            self.compile_ahead(launch, None);
            advance();
        });
    }

    /// Compiles the kernel, unless another thread has started on it or it would be ready too late.
    pub fn compile_ahead(&self, launch: &Launch, needed_by: Option<Instant>) {
        let is_started = lock(&self.cells).contains_key(&launch.kernel);
        if !is_started && needed_by.is_none_or(|moment| self.could_compile_by(moment)) {
            // Whoever needs the kernel gets the error.
            let _ = self.cubin(launch);
        }
    }

    /// NVRTC cannot be interrupted, so this is asked beforehand.
    pub fn could_compile_by(&self, moment: Instant) -> bool {
        Instant::now() + *lock(&self.pace) < moment
    }

    /// Whether [`build`](Self::build) would return at once.
    pub fn is_ready(&self, program: &Program) -> bool {
        let cells = lock(&self.cells);
        program.launches().all(|launch| cells.get(&launch.kernel).is_some_and(|cell| cell.get().is_some()))
    }

    /// Waits for kernels that are under way, and compiles any that are not.
    pub fn build(&self, program: &Arc<Program>) -> Result<Built> {
        Built::new(program, |launch| self.cubin(launch))
    }

    pub fn cubin(&self, launch: &Launch) -> Result<Arc<Cubin>> {
        let cell = lock(&self.cells).entry(launch.kernel.clone()).or_default().clone();
        let compile = || {
            let (Toolchain { compiler, cache }, start) = (self.toolchain, Instant::now());
            let cubin = cache.cubin(compiler, launch).map(Arc::new);
            let mut pace = lock(&self.pace);
            *pace = start.elapsed().max(pace.mul_f64(0.9));
            cubin
        };
        cell.get_or_init(compile).clone()
    }
}

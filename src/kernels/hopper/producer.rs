//! What `templates/attention/cache_producer.cuh` needs, in both kernels that have it.

use crate::{
    arch::Target,
    error::{Result, ensure},
    kernels::{
        arguments::{Arguments, Geometry, Tiling, sharing_heads},
        mask::MaskSource,
        schedule::Schedule,
    },
    plan::{Program, TensorMap, Value, common_divisor},
    problem::{Operand, Problem},
};

/// The size of a `Job` on a cache.
pub const TASK_BYTES: u32 = 48;

/// How a kernel's tiles are filled from a cache.
#[derive(Clone, Copy)]
pub struct CacheProducer {
    pub tiling: Tiling,
    /// The keys of one tensor copy, unless they are gathered.
    box_rows: Option<u32>,
    /// Whether the other warps have work of their own.
    is_alone: bool,
}

impl CacheProducer {
    /// With `gather`, it uses no tensor copies even where it could.
    pub fn new(problem: &Problem, [block_q, block_k]: [u32; 2], gather: bool) -> Self {
        // A box stays within a page, and within the eight rows over which the swizzle repeats. All pages that
        // divide a block share the kernel of the commonest.
        let rows = match problem.page_keys() {
            None => block_k,
            Some(_) if problem.options.key_starts => 1,
            Some(page) if page.is_multiple_of(block_k) => block_k,
            Some(page) => common_divisor(page.into(), 16) as u32,
        };
        let can_map = [problem.k, problem.v].iter().all(|it| TensorMap::ends(it) < 1 << 31);
        Self {
            tiling: Tiling { pack: sharing_heads(problem), ..Tiling::by_queries(block_q, block_k) },
            box_rows: (rows.is_multiple_of(8) && can_map && !gather).then_some(rows),
            is_alone: problem.is_fp8(),
        }
    }

    pub fn warps(&self) -> u32 {
        if self.box_rows.is_some() { 1 } else { 4 }
    }

    /// One warp cannot start the copies of small pages as fast as the consumers use them.
    fn loading_warps(&self) -> u32 {
        self.box_rows.map_or(4, |rows| (self.tiling.block_k / rows).min(if self.is_alone { 1 } else { 4 }))
    }

    /// The whole call. `arguments` are the kernel's own. With `dynamic`, jobs are taken from a counter.
    pub fn program(
        &self,
        name: &'static str,
        (mut arguments, geometry): (Arguments, Geometry),
        dynamic: bool,
        problem: &Problem,
        target: &Target,
    ) -> Result<Program> {
        let Tiling { block_k, pack, .. } = self.tiling;
        ensure!(
            self.box_rows.is_some() || block_k <= 128,
            Unsupported,
            "gathered keys need a block_k of at most 128"
        );
        let mut program = Program::default();
        let schedule = Schedule::new(problem, target, &mut program)?;
        let jobs = schedule.attach(self.tiling, &mut arguments)?;
        MaskSource::new(problem, false, target, &mut program)?.attach(
            self.tiling,
            &mut program,
            &mut arguments,
        )?;
        arguments.output_scale(problem);
        arguments.constants.extend([
            ("PACKS_HEADS", true.into()),
            ("SPLIT", false.into()),
            ("PRODUCER_WARPS", self.warps().into()),
            // So short a tile is for single steps.
            ("READS_ONCE", (self.tiling.block_q == 64).into()),
            ("LOADING_WARPS", self.loading_warps().into()),
            ("BOX_ROWS", self.box_rows.unwrap_or(1).into()),
        ]);
        arguments.params.extend([
            ("pack", Value::Divisor(pack)),
            ("dynamic", Value::Int(dynamic.into())),
            ("counter", Value::Pointer(schedule.counter(dynamic, &mut program))),
            ("q", Value::tensor(Operand::Q, &problem.q)),
        ]);
        for (operand, layout, units_name) in
            [(Operand::K, problem.k, "k_units"), (Operand::V, problem.v, "v_units")]
        {
            let (source, units) = match self.box_rows {
                Some(rows) => (Value::map(problem, operand, rows), TensorMap::units(&layout).1),
                None => (Value::tensor(operand, &layout), [0; 2]),
            };
            arguments.params.push((operand.name(), source));
            arguments.params.extend(units.map(|count| (units_name, Value::count(count as u32))));
        }
        let geometry = Geometry { blocks: jobs.min(geometry.blocks), ..geometry };
        program.steps.push(arguments.launch(name, target, geometry));
        schedule.finish(&mut program);
        Ok(program)
    }
}

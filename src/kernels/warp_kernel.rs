//! The kernel on warp products, which the `portable` and `decode` families share.

use super::{
    arguments::{Arguments, Geometry, Sections, Tiling},
    invariant,
    mask::MaskSource,
    packed::{ANY_LENGTH, Jobs, Lengths, Listed},
    portions::Portions,
    schedule::Schedule,
    splits::Partials,
    warp_estimate::WarpWork,
};
use crate::{
    arch::Target,
    error::{Result, ensure},
    plan::{Program, Value},
    problem::{DType, Layout, Operand, Problem},
};

/// Half of the smallest L2 among the larger GPUs.
pub const SECTION_BYTES: u64 = 16 << 20;
/// What is left of a thread's 255 after addresses and operands in flight.
pub const FRAGMENT_REGISTERS: u32 = 192;
/// What L2 fetches for each asynchronous copy.
const LINE_BYTES: u32 = 128;

/// One way to run `templates/kernels/warp_forward.cu`.
#[derive(Clone, Copy)]
pub struct WarpKernel {
    /// Warps with rows of their own in a team.
    pub warps: u32,
    /// 2 where each of them has a partner that takes half of the columns.
    pub dim_splits: u32,
    /// Fragments of 16 rows in a warp.
    pub row_tiles: u32,
    pub block_k: u32,
    pub stages: u32,
    pub teams: u32,
    pub scan: bool,
    pub packing: Option<Packing>,
}

/// What `decode` adds, and `portable` where it splits keys.
#[derive(Clone, Copy)]
pub struct Packing {
    pub heads: u32,
    /// A multiple of the teams in a thread block.
    pub splits: u32,
    /// How many keys of each split go to L2 ahead of the kernel's turn, where it can tell which.
    pub prefetch_keys: u32,
}

/// Which keys a split has must not depend on device memory, which the kernel before may be writing.
pub fn can_prefetch(problem: &Problem, scan: bool, target: &Target) -> bool {
    let whole_vectors = |dim: u32| dim > 0 && (dim * problem.k.dtype.bytes()).is_multiple_of(16);
    let reads_device = scan && problem.mask.is_some() || problem.rules.key_lengths || problem.is_ragged();
    target.arch.number() >= 90
        && !reads_device
        && copy_bytes(&[problem.k, problem.v]) == 16
        && whole_vectors(problem.head_dim())
        && whole_vectors(problem.head_dim_v())
}

/// Whether they would if they lay side by side. Strides are not asked, so that one kernel serves all layouts.
fn heads_share_lines(problem: &Problem) -> bool {
    let fills_lines = |dim: u32| (dim * problem.k.dtype.bytes()).is_multiple_of(LINE_BYTES);
    !fills_lines(problem.head_dim()) || !fills_lines(problem.head_dim_v())
}

/// A head dim as `count` pieces, of `width` columns for each of `dim_splits` warps, the last padded with zeros.
#[derive(Clone, Copy)]
struct Pieces {
    count: u32,
    dim_splits: u32,
    width: u32,
}

impl Pieces {
    fn of(dim: u32, dtype: DType, dim_splits: u32) -> Self {
        let count = dim.div_ceil(256 * dim_splits).max(1);
        let step = if dtype.is_fp8() { 32 } else { 16 };
        Self { count, dim_splits, width: dim.div_ceil(count * dim_splits).max(1).next_multiple_of(step) }
    }

    fn columns(self) -> u32 {
        self.count * self.dim_splits * self.width
    }
}

/// Sizes in a team's shared memory. A row's 16 bytes of padding spread rows over the banks.
struct TeamMemory {
    q_pitch: u32,
    kv_pitch: u32,
    ring_at: u32,
    slot_bytes: u32,
    exchange_at: u32,
    bytes: u32,
}

/// The bytes that one copy moves: what `cp.async` can, or else one element.
pub fn copy_bytes(layouts: &[Layout]) -> u32 {
    let widest = layouts.iter().map(Layout::vector_bytes).fold(16, u32::min);
    if widest >= 4 { widest } else { layouts[0].dtype.bytes() }
}

impl WarpKernel {
    pub fn tiling(&self) -> Tiling {
        let pack = self.packing.map_or(1, |packing| packing.heads);
        Tiling { pack, ..Tiling::by_queries(16 * self.row_tiles * self.warps, self.block_k) }
    }

    pub fn splits(&self) -> u32 {
        self.packing.map_or(1, |packing| packing.splits)
    }

    /// Tiles times output slices: the teams that one split takes.
    pub fn teams_per_split(&self, problem: &Problem) -> u64 {
        u64::from(self.tiling().tiles(problem)) * u64::from(self.slices(problem).count)
    }

    fn team_threads(&self) -> u32 {
        32 * self.warps * self.dim_splits
    }

    fn chunks(&self, problem: &Problem) -> Pieces {
        let of_k = Pieces::of(problem.head_dim(), problem.k.dtype, self.dim_splits);
        // A row of V and one of K make one piece.
        Pieces {
            width: of_k.width + if problem.is_latent() { self.slices(problem).width } else { 0 },
            ..of_k
        }
    }

    fn slices(&self, problem: &Problem) -> Pieces {
        Pieces::of(problem.head_dim_v(), problem.v.dtype, self.dim_splits)
    }

    fn memory(&self, problem: &Problem) -> TeamMemory {
        let (chunks, slices) = (self.chunks(problem), self.slices(problem));
        let q_pitch = chunks.columns() * problem.dtype().bytes() + 16;
        let kv_pitch = self.dim_splits * chunks.width.max(slices.width) * problem.k.dtype.bytes() + 16;
        let (ring_at, slot_bytes) = (self.tiling().block_q * q_pitch, self.block_k * kv_pitch);
        let exchange_at = ring_at + self.stages * slot_bytes;
        let exchange_bytes = if self.dim_splits > 1 { self.team_threads() * 4 * self.block_k / 2 } else { 0 };
        let merging = self.packing.is_some() && self.teams > 1;
        let merge_bytes = if merging { self.team_threads() * 4 * (4 + slices.width / 2) } else { 0 };
        let bytes = merge_bytes.max(exchange_at + exchange_bytes);
        TeamMemory { q_pitch, kv_pitch, ring_at, slot_bytes, exchange_at, bytes }
    }

    pub fn shared_bytes(&self, problem: &Problem) -> u32 {
        self.teams * self.memory(problem).bytes
    }

    /// Halves a lone team's rows until shared memory holds it.
    pub fn lower_to_fit(&mut self, problem: &Problem, target: &Target) {
        while self.warps > 1 && self.teams == 1 && self.shared_bytes(problem) > target.arch.shared_bytes() {
            self.warps /= 2;
        }
    }

    /// Of a thread's fragments.
    fn registers(&self, problem: &Problem) -> u32 {
        let per_key_quarters = if problem.dtype() == DType::F32 { 4 } else { 3 };
        let mask_quarters =
            problem.mask.filter(|_| !self.scan).map_or(0, |mask| mask.dtype.bytes().div_ceil(2));
        self.row_tiles
            * (self.slices(problem).width / 2 + self.block_k * (per_key_quarters + mask_quarters) / 4)
    }

    /// Of a lone team with one side.
    pub fn warp_work(&self, problem: &Problem) -> WarpWork {
        let (qk, v) = (self.chunks(problem).columns(), self.slices(problem).columns());
        WarpWork {
            warps: self.warps,
            warp_rows: 16 * self.row_tiles,
            columns: self.block_k,
            depth: qk + v,
            loaded_depth: qk,
            column_warps: 1,
            column_width: qk + v,
            dq: (0, false),
            is_backward: false,
            registers: self.registers(problem),
            shared_bytes: self.shared_bytes(problem),
        }
    }

    /// Whether it fits the GPU.
    pub fn check(&self, problem: &Problem, target: &Target) -> Result<()> {
        let needed = self.registers(problem);
        ensure!(
            needed <= FRAGMENT_REGISTERS,
            Unsupported,
            "its fragments take {needed} registers a thread, of {FRAGMENT_REGISTERS}"
        );
        ensure!(self.dim_splits == 1 || self.row_tiles == 1, Unsupported, "two sides need a warp_rows of 16");
        let divides_sums = self.splits() > 1 || self.dim_splits > 1;
        ensure!(
            !problem.is_invariant() || !divides_sums,
            Unsupported,
            "an invariant call needs one side, and no splits but those of a cache's schedule"
        );
        let warps = self.teams * self.warps * self.dim_splits;
        ensure!(warps <= 8, Unsupported, "it has {warps} warps in a thread block, and the most is 8");
        target.arch.check_shared(self.shared_bytes(problem))
    }

    pub fn program(&self, problem: &Problem, target: &Target) -> Result<Program> {
        invariant::check_block(self.block_k, problem)?;
        let splits = [self.splits(), self.teams];
        if let Some(portions) =
            self.packing.and_then(|_| Portions::of(problem, self.tiling(), splits, target))
        {
            return self.program_in_portions(portions, problem, target);
        }
        let mut program = Program::default();
        if let Some(listed) = self.add_steps(problem, target, ANY_LENGTH, &mut program)? {
            listed.fill_gaps(problem, target, &mut program);
        }
        Ok(program)
    }

    /// Of a packed batch it takes the sequences of `lengths`, and returns their list.
    pub fn add_steps(
        &self,
        problem: &Problem,
        target: &Target,
        lengths: Lengths,
        program: &mut Program,
    ) -> Result<Option<Listed>> {
        self.check(problem, target)?;
        let (tiling, splits, sections) = (self.tiling(), self.splits(), Sections::new(SECTION_BYTES, target));
        let jobs = Jobs::new(problem, tiling, lengths, sections, target, program)?;
        let teams = u64::from(jobs.tiles) * u64::from(self.slices(problem).count) * u64::from(splits);
        ensure!(teams < (1 << 31) - 8, Unsupported, "it has {teams} tiles, more than a launch can number");

        let mut arguments = self.arguments(problem, target, program)?;
        jobs.attach(problem, &mut arguments);
        arguments.constants.push(("LATENT", false.into()));
        if self.packing.is_some() && heads_share_lines(problem) {
            arguments.constants.push(("SHARES_LINES", true.into()));
        }
        let parts = splits.div_ceil(self.teams);
        let partials = Partials::new(problem, parts, self.slices(problem).columns(), program);
        partials.attach(&mut arguments);
        let geometry = self.geometry(problem, (teams as u32).div_ceil(self.teams));
        program.steps.push(arguments.launch("warp_forward", target, geometry));
        partials.combine(parts, problem, target, program);
        Ok(jobs.listed)
    }

    fn program_in_portions(&self, portions: Portions, problem: &Problem, target: &Target) -> Result<Program> {
        self.check(problem, target)?;
        let (mut program, slices) = (Program::default(), self.slices(problem));
        let blocks = u64::from(portions.tiles(problem)) * u64::from(slices.count);
        ensure!(blocks < 1 << 31, Unsupported, "it has {blocks} tiles, more than a launch can number");
        let mut arguments = self.arguments(problem, target, &mut program)?;
        arguments.constants.push(("LATENT", false.into()));
        portions.attach(problem, &mut arguments);
        let partials = portions.partials(problem, slices.columns(), &mut program);
        partials.attach(&mut arguments);
        program.steps.push(arguments.launch("warp_forward", target, self.geometry(problem, blocks as u32)));
        portions.combine(&partials, problem, target, &mut program);
        Ok(program)
    }

    /// A thread block takes a job, and its teams take that job's blocks in turns.
    pub fn program_on_cache(&self, problem: &Problem, target: &Target) -> Result<Program> {
        self.check(problem, target)?;
        invariant::check_block(self.block_k, problem)?;
        let mut program = Program::default();
        let schedule = Schedule::new(problem, target, &mut program)?;
        let mut arguments = self.arguments(problem, target, &mut program)?;
        let blocks = schedule.attach(self.tiling(), &mut arguments)? * self.slices(problem).count;
        program.steps.push(arguments.launch("warp_forward", target, self.geometry(problem, blocks)));
        schedule.finish(&mut program);
        Ok(program)
    }

    fn geometry(&self, problem: &Problem, blocks: u32) -> Geometry {
        let threads = self.team_threads() * self.teams;
        Geometry { blocks, threads, shared_bytes: self.shared_bytes(problem), wants_l1: false }
    }

    /// All but its jobs and their partial results.
    fn arguments(&self, problem: &Problem, target: &Target, program: &mut Program) -> Result<Arguments> {
        let tiling = self.tiling();
        let mut arguments = Arguments::for_attention(problem, tiling);
        MaskSource::new(problem, self.scan, target, program)?.attach(tiling, program, &mut arguments)?;
        let latent = problem.layout(Operand::QLatent).unwrap_or(&problem.q);
        let (chunks, slices, memory) = (self.chunks(problem), self.slices(problem), self.memory(problem));
        arguments.constants.extend([
            ("TRUSTING", problem.is_invariant().into()),
            ("FP8_Q", problem.is_fp8().into()),
            ("KvElement", problem.k.dtype.into()),
            ("TEAM_THREADS", self.team_threads().into()),
            ("DIM_SPLITS", self.dim_splits.into()),
            ("ROW_TILES", self.row_tiles.into()),
            ("STAGES", self.stages.into()),
            ("PACKS_HEADS", self.packing.is_some().into()),
            ("SPLIT", self.packing.is_some().into()),
            ("PREFETCHES", (self.packing.is_some() && can_prefetch(problem, self.scan, target)).into()),
            ("CHUNKS", chunks.count.into()),
            ("CHUNK", chunks.width.into()),
            ("SLICES", slices.count.into()),
            ("SLICE", slices.width.into()),
            ("Q_VECTOR", copy_bytes(&[problem.q, *latent]).into()),
            ("KV_VECTOR", copy_bytes(&[problem.k, problem.v]).into()),
            ("Q_PITCH", memory.q_pitch.into()),
            ("KV_PITCH", memory.kv_pitch.into()),
            ("RING_AT", memory.ring_at.into()),
            ("SLOT_BYTES", memory.slot_bytes.into()),
            ("EXCHANGE_AT", memory.exchange_at.into()),
            ("TEAM_BYTES", memory.bytes.into()),
        ]);
        arguments.output_scale(problem);
        arguments.stretches(problem, invariant::stretch(problem));
        arguments.params.extend([
            ("q", Value::tensor(Operand::Q, &problem.q)),
            ("k", Value::tensor(Operand::K, &problem.k)),
            ("v", Value::tensor(Operand::V, &problem.v)),
            ("pack", Value::Divisor(tiling.pack)),
            ("splits", Value::Divisor(self.splits())),
            ("prefetch_keys", Value::count(self.packing.map_or(0, |packing| packing.prefetch_keys))),
        ]);
        Ok(arguments)
    }
}

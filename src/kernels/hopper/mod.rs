//! The `hopper` family: warpgroup products fed by TMA, on sm_90.

mod estimate;
mod fp8;
mod memory;
pub(super) mod producer;
mod quantise;
mod search;

use producer::CacheProducer;
use quantise::Quantised;

use super::{
    Config, Family, Knob,
    arguments::{Arguments, Geometry, Sections, Tiling, keys_in_reach, sharing_heads},
    config::{SWITCH, knobs},
    invariant,
    mask::MaskSource,
    packed::{self, Jobs, SHORT_LENS},
    portable,
    splits::Partials,
};
use crate::{
    arch::{Arch, Target},
    error::{Result, ensure},
    plan::{Program, Step, TensorMap, Value},
    problem::{Layout, Operand, Problem},
};

pub struct Hopper;

const BLOCK_QS: &[u32] = &[128, 64, 192, 256];
const BLOCK_KS: &[u32] = &[128, 32, 48, 64, 80, 96, 112, 144, 160, 176, 192, 208, 256];

knobs! {
    /// Query rows in a tile: 64 for each consumer warpgroup.
    block_q: u32 = BLOCK_QS,
    /// Keys in a block.
    block_k: u32 = BLOCK_KS,
    /// Buffers for blocks of K, and as many for V.
    stages: u32 = &[2, 3, 4],
    /// Buffers for Q.
    q_stages: u32 = &[1, 2, 3],
    /// Q is held in registers, which frees its buffer for the next tile.
    q_regs: bool = SWITCH,
    /// The output goes through shared memory and TMA.
    o_shared: bool = SWITCH,
    /// Consumers take turns to issue their products.
    pingpong: bool = SWITCH,
    /// A tile's first product is issued with the last of the tile before.
    chain: bool = SWITCH,
    /// Tiles are taken from a counter, not dealt in advance.
    dynamic: bool = SWITCH,
    /// How much of K and V the tiles in flight may span, where long tiles go first.
    section_mib: u32 = &[16, 4, 8, 32],
    /// A mask tensor is scanned first, so that hidden blocks are skipped.
    scan: bool = SWITCH,
    /// A mask's values come through TMA and shared memory.
    bias_shared: bool = SWITCH,
    /// The most heads that alternate in a tile's rows, of those that share K and V.
    pack: u32 = &[1, 2, 4, 8, 16],
    /// In a packed batch, sequences up to this long go to warp products.
    short_len: u32 = SHORT_LENS,
    /// Keys are split until each SM has about this many tiles. With 0, or in a packed batch, they never are.
    /// On a cache its schedule decides.
    tiles_per_sm: u32 = &[0, 1, 2, 3],
    /// On a cache, keys come through cp.async even where their pages suit TMA.
    gather: bool = SWITCH,
    /// 16-bit inputs are first rounded to fp8, if the call allows that.
    quantise: bool = SWITCH,
}

/// The rows that one tile can have under the rule of thumb, which may pack heads.
pub fn rows_to_tile(problem: &Problem) -> u32 {
    problem.typical().len_q().saturating_mul(packed_heads(search::usual_pack(problem), problem))
}

/// The largest power of two, up to `pack`, that divides the heads that share K and V.
fn packed_heads(pack: u32, problem: &Problem) -> u32 {
    1 << (pack | sharing_heads(problem)).trailing_zeros()
}

/// The keys of a first stretch, if the call's sums are made in those.
fn stretch(problem: &Problem) -> Option<u32> {
    if problem.is_fp8() { Some(fp8::STRETCH) } else { invariant::stretch(problem) }
}

impl Knobs {
    /// The rows of a warp must share a scale, so no heads are packed.
    fn quantising(self) -> Self {
        Self { quantise: true, pack: 1, ..self }
    }

    fn groups(&self) -> u32 {
        self.block_q / 64
    }

    fn packed_heads(&self, problem: &Problem) -> u32 {
        packed_heads(self.pack, problem)
    }

    fn tiling(&self, problem: &Problem) -> Tiling {
        Tiling { pack: self.packed_heads(problem), ..Tiling::by_queries(self.block_q, self.block_k) }
    }

    /// Of each tile's keys.
    fn splits(&self, problem: &Problem, target: &Target) -> u32 {
        /// A split must pay for its fp32 results.
        const FEWEST_BLOCKS: u32 = 2;
        if self.tiles_per_sm == 0 || problem.is_ragged() || problem.is_invariant() || problem.is_fp8() {
            return 1;
        }
        let wanted = self.tiles_per_sm * target.sm_count / self.tiling(problem).tiles(problem);
        wanted.min(keys_in_reach(problem).div_ceil(self.block_k) / FEWEST_BLOCKS).max(1)
    }

    /// Without what has no effect, so that it changes no kernel. A split's results go round shared memory. So
    /// do a cache's, and an invariant config must serve whether or not its call runs as one on a cache.
    fn effective(self, problem: &Problem, splits: u32) -> Self {
        let goes_round = splits > 1 || problem.is_invariant() && problem.is_on_cache();
        let tiles_per_sm = if splits > 1 { self.tiles_per_sm } else { 0 };
        Self { o_shared: self.o_shared && !goes_round, tiles_per_sm, ..self }
    }

    /// Registers of a (consumer, producer) thread. Together they fill the register file.
    fn registers(&self, problem: &Problem) -> (u32, u32) {
        match self.groups() {
            1 => (255, 255),
            2 if problem.is_on_cache() => (224, 56),
            _ if problem.is_on_cache() => (152, 56),
            2 if problem.is_fp8() => (232, 40),
            2 => (240, 24),
            3 => (160, 32),
            _ => (112, 32),
        }
    }

    fn cache_producer(&self, problem: &Problem) -> CacheProducer {
        CacheProducer::new(problem, [self.block_q, self.block_k], self.gather)
    }

    /// With the geometry of one thread block for each SM.
    fn arguments(&self, problem: &Problem, tiling: Tiling, target: &Target) -> (Arguments, Geometry) {
        let mut arguments = Arguments::for_attention(problem, tiling);
        arguments.stretches(problem, stretch(problem));
        let (consumer_registers, producer_registers) = self.registers(problem);
        arguments.constants.extend([
            ("TRUSTING", true.into()),
            ("FP8", problem.is_fp8().into()),
            ("QUANTISED", self.quantise.into()),
            ("STAGES", self.stages.into()),
            ("Q_STAGES", self.q_stages.into()),
            ("Q_REGS", self.q_regs.into()),
            ("O_SHARED", self.o_shared.into()),
            ("PINGPONG", self.pingpong.into()),
            ("CHAIN", self.chain.into()),
            ("BIAS_SHARED", self.bias_shared.into()),
            ("CONSUMER_REGISTERS", consumer_registers.into()),
            ("PRODUCER_REGISTERS", producer_registers.into()),
        ]);
        let shared_bytes = self.lay_out(problem, &mut arguments.constants);
        let threads = 128 * (1 + self.groups());
        (arguments, Geometry { blocks: target.sm_count, threads, shared_bytes, wants_l1: false })
    }

    /// Whether the knobs suit each other and the problem, and the kernel fits an SM.
    fn check(&self, problem: &Problem) -> Result<()> {
        Arch::SM_90.check_shared(self.lay_out(problem, &mut Vec::new()))?;
        /// Addresses, counters and the softmax's state.
        const OTHER_REGISTERS: u32 = 20;
        let element_bytes = problem.k.dtype.bytes();
        let q = if self.q_regs { (problem.head_dim() * element_bytes).div_ceil(32) * 4 } else { 0 };
        let needed = problem.head_dim_v() / 2 + self.block_k * (4 + element_bytes) / 8 + q + OTHER_REGISTERS;
        let (owned, _) = self.registers(problem);
        ensure!(needed <= owned, Unsupported, "it needs about {needed} registers a thread, and has {owned}");
        ensure!(
            !problem.is_on_cache() || self.groups() <= 3 && !self.o_shared,
            Unsupported,
            "a cache needs a block_q of at most 192, and no o_shared"
        );
        ensure!(problem.is_on_cache() || !self.gather, Unsupported, "gather needs a cache");
        ensure!(self.pack == 1 || problem.mask.is_none(), Unsupported, "a mask tensor needs a pack of 1");
        ensure!(!self.pingpong || self.groups() > 1, Unsupported, "pingpong needs a block_q of 128 or more");
        ensure!(
            !self.chain || self.q_regs || self.q_stages > 1,
            Unsupported,
            "chain needs q_regs or two q_stages"
        );
        ensure!(
            !self.bias_shared || can_share_bias(problem),
            Unsupported,
            "bias_shared needs a mask of Q's dtype with aligned rows of its own, and no key lengths"
        );
        if problem.is_fp8() { fp8::check(self, problem) } else { Ok(()) }
    }
}

fn can_share_bias(problem: &Problem) -> bool {
    let fits = |mask: Layout| {
        let has_few_axes = mask.batch_axes().rank() <= TensorMap::BATCH_AXES;
        mask.dtype == problem.dtype() && mask.row_alignment() == 16 && mask.strides[2] != 0 && has_few_axes
    };
    problem.mask.is_some_and(fits) && problem.len_k() > 0 && !problem.rules.key_lengths
}

/// What warpgroup products and TMA need, forward and backward.
pub(super) fn supports_operands(problem: &Problem, target: &Target, operands: &[Operand]) -> Result<()> {
    ensure!(target.arch == Arch::SM_90, Unsupported, "hopper needs sm_90, not {}", target.arch);
    let dtype = problem.k.dtype;
    ensure!(
        dtype.is_half() || problem.is_fp8(),
        Unsupported,
        "hopper takes fp16, bf16, or an 8-bit Q, K and V, not K and V of {dtype}"
    );
    // A latent V has a limit of its own.
    for dim in
        [problem.head_dim(), problem.head_dim_v()].into_iter().take(if problem.is_latent() { 1 } else { 2 })
    {
        let fits = (8..=256).contains(&dim) && dim.is_multiple_of(8);
        ensure!(fits, Unsupported, "hopper takes head dims that are multiples of 8 up to 256, not {dim}");
    }
    ensure!(problem.len_k() > 0 && problem.k.sizes[0] > 0, Unsupported, "hopper needs at least one key");
    for &operand in operands {
        let aligned = problem.layout(operand).is_some_and(|layout| {
            layout.vector_bytes() == 16
                && (!problem.is_ragged() || layout.byte_strides()[2] < TensorMap::WRAPPING_STRIDE)
        });
        ensure!(
            aligned,
            Unsupported,
            "hopper needs contiguous rows aligned to 16 bytes, which {operand:?} lacks"
        );
        let (axes, most) = (problem.tensor(operand).batch_axes().rank(), TensorMap::BATCH_AXES);
        ensure!(axes <= most, Unsupported, "hopper takes {most} batch axes, and {operand:?} has {axes}");
    }
    Ok(())
}

impl Family for Hopper {
    fn name(&self) -> &'static str {
        "hopper"
    }

    fn knobs(&self) -> &'static [Knob] {
        Knobs::ALL
    }

    fn decisive_knobs(&self) -> [&'static [&'static str]; 2] {
        [&["scan", "bias_shared", "short_len", "gather"], &["block_q", "block_k", "quantise"]]
    }

    fn for_backward(&self) -> &'static dyn Family {
        &super::backward::HopperBackward
    }

    fn is_fastest_at_scale(&self) -> bool {
        true
    }

    fn is_far_ahead(&self, problem: &Problem, _: &Target) -> bool {
        let typical = problem.typical();
        let scores = typical.rows() * u64::from(typical.len_k());
        let most_queries = if problem.is_packed() { 256 } else { 128 };
        (typical.len_q() > most_queries || typical.len_k() > 512) && scores > 1 << 22
    }

    fn supports(&self, problem: &Problem, target: &Target) -> Result<()> {
        ensure!(!problem.is_latent(), Unsupported, "hopper takes no latent attention");
        // But on a cache, a block that would cross a key length is moved back, which changes its sums.
        ensure!(
            !(problem.is_invariant() && problem.rules.key_lengths)
                || invariant::as_cache(problem, target).is_some(),
            Unsupported,
            "hopper takes an invariant call with key lengths only with one batch axis and no weights"
        );
        if problem.is_fp8() {
            ensure!(problem.dropout() == 0.0, Unsupported, "hopper takes no dropout on 8-bit tensors");
            fp8::check(&Knobs { short_len: 0, ..search::plain_knobs(problem, 64, 64) }, problem)?;
        }
        supports_operands(problem, target, &[Operand::Q, Operand::K, Operand::V, Operand::Out])
    }

    fn suits(&self, problem: &Problem, _: &Target) -> bool {
        let [len_q, len_k] = problem.max_lengths();
        // An invariant call's blocks are wide, so they waste less under the other family's low tiles.
        let is_wasteful = problem.is_invariant() && packed::usual_short_len(problem) > 0 && len_k <= 256;
        problem.is_on_cache() || (len_q > 64 || len_k > 128) && !is_wasteful
    }

    fn default_config(&self, problem: &Problem, target: &Target) -> Config {
        let plain = search::rule_of_thumb(problem, target).into_config(&Self);
        let Ok(rounded) = quantise::rounded_call(problem) else { return plain };
        let quantised = fp8::rule_of_thumb(&rounded, target).quantising().into_config(&Self);
        let [plain_us, quantised_us] = [&plain, &quantised].map(|it| self.estimate(problem, it, target));
        // It costs accuracy, so it must be well ahead.
        if quantised_us.map(|us| 1.1 * us) < plain_us { quantised } else { plain }
    }

    fn estimate(&self, problem: &Problem, config: &Config, target: &Target) -> Option<f32> {
        let knobs = Knobs::of(config);
        if knobs.quantise {
            let rounded = quantise::rounded_call(problem).ok()?;
            return Some(estimate::microseconds(&knobs, &rounded, target) + quantise::microseconds(problem));
        }
        let knobs = knobs.effective(problem, knobs.splits(problem, target));
        (!problem.is_on_cache()).then(|| estimate::microseconds(&knobs, &problem.typical(), target))
    }

    fn with_other_splits(&self, config: &Config) -> Vec<Config> {
        let knobs = Knobs::of(config);
        let choices = if knobs.tiles_per_sm == 0 { 0..=0 } else { 1..=3 };
        choices.map(|tiles_per_sm| Knobs { tiles_per_sm, ..knobs }.into_config(&Self)).collect()
    }

    fn search_space(&self, problem: &Problem, target: &Target) -> Vec<Config> {
        let of_rounded = quantise::rounded_call(problem).into_iter().flat_map(|it| fp8::space(&it, target));
        let quantising = of_rounded.map(Knobs::quantising);
        search::space(problem, target)
            .into_iter()
            .chain(quantising)
            .map(|knobs| knobs.into_config(&Self))
            .collect()
    }

    fn program(&self, problem: &Problem, config: &Config, target: &Target) -> Result<Program> {
        let (knobs, mut program) = (Knobs::of(config), Program::default());
        if !knobs.quantise {
            return knobs.program(problem, None, program, target);
        }
        let (knobs, rounded) = (knobs.quantising(), quantise::rounded_call(problem)?);
        let quantised = Quantised::new(&rounded, &mut program);
        Ok(quantised.before(knobs.program(&rounded, Some(&quantised), program, target)?, problem, target))
    }
}

impl Knobs {
    /// Adds the steps of a call to `program`, which has none yet.
    fn program(
        self,
        problem: &Problem,
        quantised: Option<&Quantised>,
        mut program: Program,
        target: &Target,
    ) -> Result<Program> {
        let splits = self.splits(problem, target);
        let knobs = self.effective(problem, splits);
        knobs.check(problem)?;
        invariant::check_block(knobs.block_k, problem)?;
        if problem.is_on_cache() {
            let producer = knobs.cache_producer(problem);
            let own = knobs.arguments(problem, producer.tiling, target);
            return producer.program("hopper_forward", own, knobs.dynamic, problem, target);
        }
        let tiling @ Tiling { pack, .. } = knobs.tiling(problem);
        let sections = Sections::new(u64::from(knobs.section_mib) << 20, target);
        let (mut arguments, geometry) = knobs.arguments(problem, tiling, target);
        arguments.constants.extend([
            ("PACKS_HEADS", (pack > 1).into()),
            ("PACK", pack.into()),
            ("PRODUCER_WARPS", 1.into()),
        ]);
        quantised.inspect(|it| it.attach(&mut arguments));

        let (lengths, short) = packed::divided(problem, knobs.short_len);
        let jobs = Jobs::new(problem, tiling, lengths, sections, target, &mut program)?;
        let (listed, job_count) = (jobs.listed, jobs.tiles * splits);
        let partials =
            (splits > 1).then(|| Partials::new(problem, splits, problem.head_dim_v(), &mut program));
        if let Some(partials) = &partials {
            arguments.constants.push(("SPLIT", true.into()));
            partials.attach(&mut arguments);
            arguments.params.push(("splits", Value::Divisor(splits)));
        }
        // The counter is a run-time choice, so that one kernel serves few tiles and many.
        let counted = knobs.dynamic && job_count > target.sm_count;
        let counter = listed.map_or_else(|| program.reserve(if counted { 4 } else { 0 }), |it| it.counter);
        jobs.attach(problem, &mut arguments);
        if counted && listed.is_none() {
            program.steps.push(Step::Fill { at: counter, words: 1, value: 0 });
        }
        MaskSource::new(problem, knobs.scan, target, &mut program)?.attach(
            tiling,
            &mut program,
            &mut arguments,
        )?;
        arguments.params.push(("dynamic", Value::Int(counted.into())));
        arguments.output_scale(problem);
        arguments.params.extend([
            ("counter", Value::Pointer(counter)),
            ("q", Value::map_of_heads(problem, Operand::Q, knobs.block_q, pack)),
            ("k", Value::map(problem, Operand::K, knobs.block_k)),
            ("v", Value::map(problem, Operand::V, knobs.block_k)),
            ("out_map", Value::map_of_heads(problem, Operand::Out, 16, pack)),
        ]);
        if knobs.bias_shared {
            arguments.params.push(("bias", Value::map(problem, Operand::Mask, knobs.block_q)));
        }
        let geometry = Geometry { blocks: job_count.min(geometry.blocks), ..geometry };
        program.steps.push(arguments.launch("hopper_forward", target, geometry));
        if let Some(partials) = partials {
            partials.combine(splits, problem, target, &mut program);
        }
        if let Some(short) = short {
            portable::for_short_sequences(knobs.short_len, problem).add_steps(
                problem,
                target,
                short,
                &mut program,
            )?;
        }
        if let Some(listed) = listed {
            listed.fill_gaps(problem, target, &mut program);
        }
        Ok(program)
    }
}

//! The constants and parameters that `templates/attention/` reads in every family.

use crate::{
    arch::{Arch, Target},
    plan::{Constant, Kernel, Launch, Params, Step, Value, common_divisor},
    problem::{Dropout, Operand, Problem},
};

/// A kernel's constants and parameters, as they are gathered.
pub struct Arguments {
    pub constants: Vec<(&'static str, Constant)>,
    pub params: Vec<(&'static str, Value)>,
}

/// How a kernel cuts up the score matrix.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Tiling {
    pub block_q: u32,
    pub block_k: u32,
    /// How many heads alternate in a tile's rows. They must share K and V.
    pub pack: u32,
    /// Where a tile's rows are keys: how many heads those have.
    pub key_heads: Option<u32>,
}

impl Tiling {
    /// Tiles of one head's queries.
    pub fn by_queries(block_q: u32, block_k: u32) -> Self {
        Self { block_q, block_k, pack: 1, key_heads: None }
    }

    pub fn is_by_keys(&self) -> bool {
        self.key_heads.is_some()
    }

    pub fn heads(&self, problem: &Problem) -> u32 {
        self.key_heads.unwrap_or(problem.heads() / self.pack)
    }

    pub fn tile_rows(&self) -> u32 {
        if self.is_by_keys() { self.block_k } else { self.block_q }
    }

    pub fn block_columns(&self) -> u32 {
        if self.is_by_keys() { self.block_q } else { self.block_k }
    }

    /// The memory that a job reads for each column, and how many of its [`heads`](Self::heads) share that.
    pub fn column_bytes(&self, problem: &Problem) -> (u64, u32) {
        let row_bytes = u64::from((problem.head_dim() + problem.head_dim_v()) * problem.k.dtype.bytes());
        match self.key_heads {
            // The sums of dQ take as much again as Q and dO.
            Some(own) => (2 * row_bytes * u64::from(group(problem, own)), 1),
            None => (row_bytes, self.heads(problem) / problem.k.sizes[1]),
        }
    }

    pub fn row_blocks(&self, problem: &Problem) -> u32 {
        self.block_counts(problem)[usize::from(self.is_by_keys())]
    }

    pub fn column_blocks(&self, problem: &Problem) -> u32 {
        self.block_counts(problem)[usize::from(!self.is_by_keys())]
    }

    /// Saturates, which only tiles of keys can make it do.
    pub fn tiles(&self, problem: &Problem) -> u32 {
        problem.batch().saturating_mul(self.heads(problem)).saturating_mul(self.row_blocks(problem))
    }

    fn block_counts(&self, problem: &Problem) -> [u32; 2] {
        [(problem.len_q() * self.pack).div_ceil(self.block_q), problem.len_k().div_ceil(self.block_k)]
    }
}

/// How many heads of queries share one of `heads`.
pub fn group(problem: &Problem, heads: u32) -> u32 {
    problem.heads().checked_div(heads).unwrap_or(0)
}

/// How many consecutive query heads share both their K and their V, as far as a tile may hold them together.
pub fn sharing_heads(problem: &Problem) -> u32 {
    let [of_k, of_v] = [problem.k, problem.v].map(|it| u64::from(group(problem, it.sizes[1])));
    let heads = common_divisor(of_k, of_v);
    // Such rows are numbered in 32 bits, and dropout draws for rows of one head.
    if problem.dropout() == 0.0 && heads * u64::from(problem.len_q()) <= 1 << 29 { heads as u32 } else { 1 }
}

/// The most keys that a sequence's queries see between them.
pub fn keys_in_reach(problem: &Problem) -> u32 {
    let window = problem.rules.band();
    window.map_or(problem.len_k(), |(before, after)| problem.len_k().min(before + after + problem.len_q()))
}

/// Which tiles are in flight together, where long ones go first.
#[derive(Clone, Copy)]
pub struct Sections {
    /// About how much memory their blocks may span.
    pub bytes: u64,
    /// For tiles of keys: the fewest in the last section, which must even out the last wave.
    tail_tiles: u32,
}

impl Sections {
    /// `bytes` is for a GPU of full size. One with fewer SMs has less cache.
    pub fn new(bytes: u64, target: &Target) -> Self {
        const FULL_SIZE: u64 = 128;
        Self { bytes: bytes * u64::from(target.sm_count).min(FULL_SIZE) / FULL_SIZE, tail_tiles: 0 }
    }

    pub fn with_tail(self, tail_tiles: u32) -> Self {
        Self { tail_tiles, ..self }
    }
}

/// What a launch needs besides its arguments.
pub struct Geometry {
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
    /// See [`Kernel::wants_l1`].
    pub wants_l1: bool,
}

impl Arguments {
    pub fn new() -> Self {
        Self { constants: Vec::with_capacity(48), params: Vec::with_capacity(32) }
    }

    /// For a forward kernel, but for its schedule, the mask tensor and [`output_scale`](Self::output_scale).
    pub fn for_attention(problem: &Problem, tiling: Tiling) -> Self {
        let mut arguments = Self::for_scores(problem, tiling);
        arguments.constants.push(("RECOMPUTES", false.into()));
        arguments.output(problem);
        arguments.flag_and_tensor("MAX_SCORES", problem, Operand::MaxScores);
        arguments
    }

    /// For a kernel that recomputes the weights from the row statistics, but for the mask tensor.
    pub fn for_recomputing(problem: &Problem, tiling: Tiling) -> Self {
        let mut arguments = Self::for_scores(problem, tiling);
        arguments.constants.push(("RECOMPUTES", true.into()));
        arguments
    }

    /// For the rules, the transform of the scores and dropout.
    fn for_scores(problem: &Problem, tiling: Tiling) -> Self {
        let mut arguments = Self::new();
        arguments.rules(problem, tiling);
        arguments.scores(problem);
        arguments.score_function(problem);
        arguments.dropout(problem);
        arguments.params.extend([
            ("heads", Value::count(problem.heads())),
            ("group_k", Value::Divisor(group(problem, problem.k.sizes[1]).max(1))),
            ("group_v", Value::Divisor(group(problem, problem.v.sizes[1]).max(1))),
        ]);
        arguments
    }

    /// For `sequence.cuh`.
    pub fn sequences(&mut self, problem: &Problem) {
        self.constants
            .extend([("PACKED", problem.is_ragged().into()), ("CACHED", problem.is_on_cache().into())]);
        self.params.extend([
            ("key_lengths", Value::Pointer(Operand::KeyLengths.into())),
            ("len_q", Value::count(problem.len_q())),
            ("len_k", Value::count(problem.len_k())),
        ]);
        if problem.is_ragged() {
            let arrays = [Operand::QueryLengths, Operand::QueryOffsets];
            self.params.extend(arrays.map(|it| (it.name(), Value::Pointer(it.into()))));
            let of_keys = if problem.is_on_cache() { Operand::NewOffsets } else { Operand::KeyOffsets };
            self.params.push(("key_offsets", Value::Pointer(of_keys.into())));
            self.params.push(("sequences", Value::count(problem.sequences())));
        }
        if problem.is_on_cache() {
            self.params.push(("key_starts", Value::Pointer(Operand::KeyStarts.into())));
            self.params.push(("new_keys", Value::count(problem.options.new_keys.unwrap_or(0) as u32)));
        }
    }

    /// For `pages.cuh`.
    pub fn pages(&mut self, problem: &Problem) {
        self.params.extend([
            ("page_table", Value::tensor_if_any(problem, Operand::PageTable)),
            ("pages", Value::count(problem.k.sizes[0])),
            ("page_keys", Value::Divisor(problem.k.sizes[2].max(1))),
        ]);
    }

    /// For `sequence.cuh` and `rules.cuh`.
    pub fn rules(&mut self, problem: &Problem, tiling: Tiling) {
        let rules = problem.rules;
        // The kernel for the top left serves the other corner too, if the host can move the window there.
        let shift = if problem.options.can_shift_corner() {
            rules.diagonal(0, problem.len_q(), problem.len_k())
        } else {
            0
        };
        self.sequences(problem);
        self.constants.extend([
            ("BLOCK_Q", tiling.block_q.into()),
            ("BLOCK_K", tiling.block_k.into()),
            ("BY_KEYS", tiling.is_by_keys().into()),
            ("BOUNDED_BEFORE", rules.keys_before().is_some().into()),
            ("BOUNDED_AFTER", rules.keys_after().is_some().into()),
            ("BOTTOM_RIGHT", (rules.bottom_right && !problem.options.can_shift_corner()).into()),
            ("CHUNKED", rules.chunk.is_some().into()),
            ("KEY_LENGTHS", rules.key_lengths.into()),
        ]);
        self.params.extend([
            ("keys_before", Value::Int(rules.keys_before().unwrap_or(0) as i32 - shift as i32)),
            ("keys_after", Value::Int(rules.keys_after().unwrap_or(0) as i32 + shift as i32)),
        ]);
        self.params.extend(rules.chunk.map(|keys| ("chunk", Value::Divisor(keys))));
    }

    /// For `finish.cuh` and for storing the output.
    pub fn output(&mut self, problem: &Problem) {
        self.constants.extend([
            ("Element", problem.dtype().into()),
            ("HEAD_DIM_V", problem.head_dim_v().into()),
            ("OUT_ALIGNED", problem.out.has_aligned_fours().into()),
            ("INVARIANT", problem.is_invariant().into()),
        ]);
        self.params.extend([
            ("out", Value::tensor(Operand::Out, &problem.out)),
            ("stats", Value::Pointer(Operand::Stats.into())),
            ("lse", Value::Pointer(Operand::Lse.into())),
        ]);
    }

    /// The rest of what `finish.cuh` needs: V's scale and dropout's gain, as one factor, and the sinks.
    pub fn output_scale(&mut self, problem: &Problem) {
        let is_scaled = problem.dropout() > 0.0 || problem.v.dtype != problem.dtype();
        self.constants.push(("OUT_SCALED", is_scaled.into()));
        self.params
            .push(("out_scale", Value::Float(problem.v_scale() * Dropout::of(problem.dropout()).gain)));
        self.flag_and_tensor("V_SCALES", problem, Operand::VScales);
        let heads_a_scale = || Value::Divisor(group(problem, problem.v.sizes[1]).max(1));
        self.params.extend(problem.options.v_scales.then(|| ("heads_a_v_scale", heads_a_scale())));
        self.flag_and_tensor("SINKS", problem, Operand::Sinks);
    }

    /// Tells a kernel whether the call has the tensor, and passes it under its name.
    pub fn flag_and_tensor(&mut self, flag: &'static str, problem: &Problem, operand: Operand) {
        let layout = problem.layout(operand);
        self.constants.push((flag, layout.is_some().into()));
        self.params.extend(layout.map(|layout| (operand.name(), Value::tensor(operand, layout))));
    }

    fn scores(&mut self, problem: &Problem) {
        // A scale on the device might be any.
        let folds = problem.has_usual_scale() && !problem.options.k_scales && !problem.options.q_scales;
        let prescale = problem.softcap().is_none() && !folds;
        // A softmax cannot tell a cap beyond these bounds from the bound, and it would overflow.
        let (prescale_by, gain) = match problem.softcap().map(|cap| cap.clamp(1e-18, 1e18)) {
            Some(cap) => (problem.scale / cap, cap),
            None if prescale => (problem.scale, 1.0),
            None => (1.0, problem.scale),
        };
        self.constants.extend([
            ("HEAD_DIM", problem.head_dim().into()),
            ("SOFTCAP", problem.softcap().is_some().into()),
            ("PRESCALE", prescale.into()),
        ]);
        self.params.extend([("prescale", Value::Float(prescale_by)), ("gain", Value::Float(gain))]);
        self.flag_and_tensor("Q_SCALES", problem, Operand::QScales);
        self.flag_and_tensor("K_SCALES", problem, Operand::KScales);
        self.flag_and_tensor("ALIBI", problem, Operand::AlibiSlopes);
    }

    fn dropout(&mut self, problem: &Problem) {
        self.constants.push(("DROPOUT", (problem.dropout() > 0.0).into()));
        if problem.dropout() > 0.0 {
            let dropout = Dropout::of(problem.dropout());
            self.params.extend([
                ("seed", Value::Pointer(Operand::Seed.into())),
                ("drop_below", Value::count(dropout.threshold)),
                ("kept_gain", Value::Float(dropout.gain)),
            ]);
        }
    }

    /// For `schedule.cuh`, on a rectangular batch. There must be tiles, and fewer than 2^31.
    pub fn schedule(&mut self, problem: &Problem, tiling: Tiling, sections: Sections) {
        let (heads, row_blocks) = (problem.batch() * tiling.heads(problem), tiling.row_blocks(problem));
        let batch_first = problem.mask.is_some_and(|mask| mask.strides[0] == 0 && mask.strides[1] != 0);
        let (column_bytes, sharing) = tiling.column_bytes(problem);
        let head_bytes =
            column_bytes * u64::from(if tiling.is_by_keys() { problem.len_q() } else { problem.len_k() });
        let sharing = if batch_first { 1 } else { sharing };
        let widest =
            ((sections.bytes / head_bytes.max(1)).max(1) * u64::from(sharing)).min(heads.into()) as u32;
        let section_heads = heads.div_ceil(heads.div_ceil(widest)).next_multiple_of(sharing);
        // Kernels whose rows are queries know no tail: theirs is one more section.
        let tail_tiles = if tiling.is_by_keys() { sections.tail_tiles } else { 0 };
        let tail_heads = tail_tiles.div_ceil(row_blocks).max(section_heads).min(heads);
        let tail_start = heads - tail_heads;
        self.params.extend([
            ("tiles", Value::count(tiling.tiles(problem))),
            ("row_blocks", Value::Divisor(row_blocks)),
            ("section_heads", Value::Divisor(section_heads)),
            ("lead_heads", Value::Divisor((tail_start + section_heads - 1) % section_heads + 1)),
            ("tail_start", Value::count(tail_start)),
            ("tail_heads", Value::Divisor(tail_heads)),
            ("batch_first", Value::Int(batch_first.into())),
            ("neighbours", Value::Divisor(if batch_first { problem.batch() } else { tiling.heads(problem) })),
        ]);
    }

    /// The launch of `templates/kernels/<name>.cu`.
    pub fn launch(mut self, name: &'static str, target: &Target, geometry: Geometry) -> Step {
        let Geometry { blocks, threads, shared_bytes, wants_l1 } = geometry;
        let mut params = Params(self.params);
        self.constants.extend([
            ("NESTED", params.has_nested_tensors().into()),
            ("NESTED_MAPS", params.unify_maps().into()),
        ]);
        let kernel =
            Kernel { name, arch: target.arch, threads, shared_bytes, wants_l1, constants: self.constants };
        Step::Launch(Launch { kernel, blocks, params })
    }
}

/// Whether a usual sequence has several tiles of queries, and of keys.
pub fn has_long_sides(problem: &Problem) -> bool {
    let typical = problem.typical();
    typical.len_q().min(typical.len_k()) > 256
}

/// Hands out parts of a block's shared memory.
#[derive(Default)]
pub struct SharedMemory {
    pub bytes: u32,
}

impl SharedMemory {
    /// The offset of `bytes` more.
    pub fn take(&mut self, bytes: u32) -> Constant {
        self.bytes += bytes;
        (self.bytes - bytes).into()
    }
}

/// The size of a kernel's shared memory, and the constants that lay it out.
pub type SharedLayout = (u32, Vec<(&'static str, Constant)>);

/// The first of `layouts` that sm_90 has room for.
pub fn first_fitting(layouts: impl IntoIterator<Item = SharedLayout>) -> Option<SharedLayout> {
    layouts.into_iter().find(|(bytes, _)| *bytes <= Arch::SM_90.shared_bytes())
}

/// Every way to set one more knob, for building a search space.
pub fn vary<K: Copy, V: Copy>(space: &mut Vec<K>, values: &[V], set: impl Fn(&mut K, V)) {
    let with = |mut knobs: K, value| {
        set(&mut knobs, value);
        knobs
    };
    *space = space
        .iter()
        .flat_map(|&knobs| values.iter().map(move |&value| (knobs, value)))
        .map(|(k, v)| with(k, v))
        .collect();
}

//! How much one problem's measurement says about another.
//!
//! Distances are in doublings: 1 is as far as twice the keys.

use crate::{
    arch::Target,
    function::Function,
    kernels::{self, Config},
    problem::{DType, Operand, Problem},
};

/// A stated maximum may be far too large, so past this it says no more.
const MOST_RAGGED: f32 = 4.0;
/// Of documents, and so of a packed batch that states no maximum.
const USUALLY_RAGGED: f32 = 1.5;

/// Problems of different regimes never share a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Regime {
    backward: bool,
    deterministic: bool,
    invariant: bool,
    allow_fp8: bool,
    dropout: bool,
    /// The head dims of Q and V, rounded up to where other tiles win.
    widths: [u32; 2],
    /// Of Q, and of K and V.
    element_bytes: [u32; 2],
    causal: bool,
    window: bool,
    /// Whether the mask tensor is boolean, if there is one.
    boolean_tensor: Option<bool>,
    /// So that no record that skips nothing serves a mask that may hide most keys.
    needs_scan: bool,
    /// Few query rows share each K/V head, so reading the keys is the work.
    decode_like: bool,
    /// Never on a cache, whose kernels are the same either way.
    is_packed: bool,
    is_on_cache: bool,
    is_latent: bool,
    /// Functions take registers and time of their own, and a mask function hides other blocks than the next.
    functions: [Option<Function>; 2],
}

/// What lookup compares. A mask's contents are not known at dispatch, and strides only decide
/// which configs are legal.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub regime: Regime,
    /// Sequences, the heads of Q, K and V, and the rows of Q and K.
    sizes: [u32; 6],
    /// The most queries and keys that a sequence may have.
    longest: [u32; 2],
    /// log₂ of how far that is above the mean, up to [`MOST_RAGGED`].
    raggedness: f32,
    head_dims: [u32; 2],
    /// Query rows and keys of one head, in a packed batch on average. Where decode-like, a group's heads count as one.
    lengths: [u64; 2],
    /// log₂ of both `lengths` and of the number of such heads in the batch, or in a packed one of their rows.
    position: [f32; 3],
    /// Whether there are rows enough to keep every SM busy several times over.
    fills_gpu: bool,
    dtypes: [DType; 2],
    mask_dtype: Option<DType>,
    mask_broadcast: [bool; 4],
    /// log₂ of the window's width.
    window: f32,
    /// Whether the call is causal, and whether its diagonal starts at the bottom right.
    corner: [bool; 2],
    /// Whether a causal mask hides most keys from few queries, as one from the top left does.
    cut_short: bool,
    /// Whether a tile takes several heads of a group, where no estimate of the time accounts for that.
    is_grouped: bool,
    /// The keys of a page, where there are several.
    page: Option<u32>,
    chunked: bool,
    key_lengths: bool,
    softcap: bool,
    alibi: bool,
    /// Whether its layout or a gradient of the weights rules out the fastest kernels.
    pub is_hampered: bool,
    /// A bit for each tensor that the call has.
    tensors: u64,
}

impl Shape {
    pub fn of(problem: &Problem, target: &Target) -> Self {
        let Problem { q, k, v, mask, rules, options, .. } = problem;
        let is_on_cache = problem.is_on_cache();
        let (is_packed, [len_q, len_k]) = (problem.is_packed() && !is_on_cache, problem.mean_lengths());
        let group = u64::from(problem.heads() / problem.heads_kv().max(1)).max(1);
        // Short sentences are not, or each step of one run might fall on either side.
        let has_few_keys = is_packed && len_k / 4 < len_q;
        let decode_like = match is_on_cache {
            true => kernels::is_decoding(problem),
            false => !options.backward && !has_few_keys && (len_q <= 8 || u64::from(len_q) * group <= 64),
        };
        let packed = if decode_like { group } else { 1 };
        let lengths = [u64::from(len_q) * packed, len_k.into()];
        let heads = u64::from(problem.sequences()) * u64::from(problem.heads()) / packed;
        let width = rules.band().map(|(before, after)| before + after + 1);
        // A window that is open on one side leaves a triangle, as causality does.
        let is_triangle = rules.causal.is_some() || rules.differ_by_query() && width.is_none();
        let head_dims = [problem.head_dim(), problem.head_dim_v()];
        let mut position =
            [lengths[0], lengths[1], if is_packed { heads * lengths[0] } else { heads }].map(log2);
        if is_on_cache {
            // The tallest tile decides the config, and the device divides the keys whatever their bound.
            position =
                [log2(kernels::usual_rows(problem).min(256).into()), position[1] / 4.0, position[2] / 2.0];
        }
        Self {
            regime: Regime {
                backward: options.backward,
                deterministic: options.deterministic,
                invariant: problem.is_invariant(),
                allow_fp8: options.allow_fp8,
                dropout: problem.dropout() > 0.0,
                widths: head_dims.map(|dim| dim.max(64).next_power_of_two()),
                element_bytes: [q.dtype.bytes(), k.dtype.bytes()],
                // From the bottom right, so few queries see nearly all keys.
                causal: is_triangle && !(rules.bottom_right && decode_like),
                window: width.is_some(),
                boolean_tensor: mask.map(|mask| mask.dtype == DType::Bool),
                needs_scan: kernels::needs_scan(problem),
                decode_like,
                is_packed,
                is_on_cache,
                is_latent: problem.is_latent(),
                functions: [options.score, options.keep],
            },
            sizes: [
                problem.sequences(),
                problem.heads(),
                k.sizes[1],
                v.sizes[1],
                q.sizes[2],
                problem.len_k(),
            ],
            longest: problem.max_lengths(),
            raggedness: raggedness(problem),
            head_dims,
            lengths,
            position,
            fills_gpu: heads * lengths[0].div_ceil(128) >= 4 * u64::from(target.sm_count),
            dtypes: [q.dtype, k.dtype],
            mask_dtype: mask.map(|mask| mask.dtype),
            mask_broadcast: mask.map_or([false; 4], |mask| mask.strides.map(|stride| stride == 0)),
            window: log2(width.unwrap_or(1).into()),
            corner: [
                rules.causal.is_some(),
                rules.bottom_right && !(options.can_shift_corner() && len_q == len_k),
            ],
            cut_short: rules.causal.is_some()
                && rules.visible(len_q.saturating_sub(1), len_q, len_k).end < len_k / 2,
            is_grouped: group > 1 && (options.backward || is_packed && !decode_like),
            page: options.page.map(|keys| keys as u32),
            chunked: rules.chunk.is_some(),
            key_lengths: rules.key_lengths,
            softcap: problem.softcap().is_some(),
            alibi: options.alibi_slopes,
            is_hampered: problem.layouts().any(|(operand, layout)| {
                operand.spec().has_head_dim() && kernels::is_awkward(layout)
                    || operand == Operand::WeightsGrad
            }),
            tensors: problem.layouts().map(|(operand, _)| 1 << operand as u32).sum(),
        }
    }

    /// Whether the two are the same to lookup, given that their regime is.
    pub fn is_exactly(&self, other: &Self) -> bool {
        (self.sizes, self.longest) == (other.sizes, other.longest) && self.differences(other) == 0.0
    }

    /// Whether the other's record counts as this one's own. One that paid for a further tensor does not.
    pub fn is_measured_by(&self, other: &Self) -> bool {
        self.is_exactly(other) && other.tensors & !self.tensors == 0
    }

    pub fn has_tensors_of(&self, other: &Self) -> bool {
        self.tensors == other.tensors
    }

    pub fn is_within_double(&self, other: &Self) -> bool {
        // More sequences of the same lengths are more of the same.
        let axes = if self.regime.is_packed && self.fills_gpu && other.fills_gpu { 2 } else { 3 };
        self.offsets(other)[..axes].iter().all(|&offset| offset <= 1.001)
    }

    /// Whether its sequences end anywhere in their tiles, so that no padding or count of tiles can be told.
    pub fn is_ragged(&self) -> bool {
        self.raggedness > 0.25 && !self.regime.decode_like || self.regime.is_on_cache
    }

    /// Whether a sequence of this packed batch may be over twice as long as any that `measured` had.
    pub fn may_outgrow(&self, measured: &Self) -> bool {
        // Decoding splits long keys.
        let axes = if self.regime.decode_like { 1 } else { 2 };
        self.regime.is_packed && (0..axes).any(|axis| self.longest[axis] > 2 * measured.longest[axis])
    }

    /// Whether no sequence has more than a few tiles.
    pub fn is_short(&self) -> bool {
        self.longest[0] <= 512
    }

    /// From this problem to a measured one. It is infinite to a narrower head.
    pub fn distance(&self, other: &Self) -> f32 {
        let [rows, keys, heads] = self.offsets(other);
        // Once the GPU is full, more heads are more of the same.
        let heads = if self.fills_gpu && other.fills_gpu { heads / 2.0 } else { heads };
        (rows * rows + keys * keys + heads * heads).sqrt() + self.differences(other)
    }

    /// The cost of tiles that fit `measured` and leave more padding here: about 1 for a tenth more.
    pub fn padding_penalty(&self, measured: &Self, tiles: Tiles) -> f32 {
        let penalty = |axis: usize| {
            let Some(tile) = tiles.0[axis].filter(|_| !self.is_ragged()) else { return 0.0 };
            // No product is narrower than 16, so shorter lengths all cost the same.
            let padding = |length: u64| length.max(16).next_multiple_of(tile) as f32 / length.max(16) as f32;
            12.0 * (padding(self.lengths[axis]) / padding(measured.lengths[axis]) - 1.02).max(0.0)
        };
        penalty(0) + penalty(1)
    }

    fn offsets(&self, other: &Self) -> [f32; 3] {
        [0, 1, 2].map(|axis| (self.position[axis] - other.position[axis]).abs())
    }

    fn differences(&self, other: &Self) -> f32 {
        let broadcast = |axis: usize| self.mask_broadcast[axis] != other.mask_broadcast[axis];
        let mask_bytes = |shape: &Self| shape.mask_dtype.map(DType::bytes);
        let weights = [
            (self.dtypes != other.dtypes, 0.1),
            (self.corner != other.corner, 0.1),
            (self.is_grouped != other.is_grouped, 1.0),
            (self.page != other.page, 0.1),
            // TMA loads only multiples of 8 keys.
            (self.page.unwrap_or(0).is_multiple_of(8) != other.page.unwrap_or(0).is_multiple_of(8), 1.0),
            (self.chunked != other.chunked, 0.5),
            (self.key_lengths != other.key_lengths, 0.25),
            (self.softcap != other.softcap, 0.75),
            (self.alibi != other.alibi, 0.75),
            (self.cut_short != other.cut_short, 2.0),
            (mask_bytes(self) != mask_bytes(other), 0.5),
            // What won without the fastest kernels says nothing where they run.
            (other.is_hampered && !self.is_hampered, f32::INFINITY),
            (broadcast(0), 0.25),
            (broadcast(1), 0.5),
            // One row for all queries hides nothing from some of them, as a matrix does.
            (broadcast(2), 2.0),
            (broadcast(3), 1.0),
        ];
        let fixed: f32 = weights.iter().filter(|(differs, _)| *differs).map(|(_, weight)| weight).sum();
        // Tiles that fit a wider head fit this one. Those of a narrower head may spill registers here.
        let narrowing = |axis: usize| match [self, other].map(|shape| shape.head_dims[axis]) {
            [ours, theirs] if ours > theirs => f32::INFINITY,
            [ours, theirs] => log2(theirs.into()) - log2(ours.into()),
        };
        let ragged = (self.raggedness - other.raggedness).abs() / 4.0;
        fixed + ragged + (self.window - other.window).abs() / 2.0 + 1.5 * (narrowing(0) + narrowing(1))
    }
}

fn raggedness(problem: &Problem) -> f32 {
    let (rows, mean, most) =
        ([problem.len_q(), problem.len_k()], problem.mean_lengths(), problem.max_lengths());
    let of_axis = |axis: usize| {
        let limit = if most[axis] == rows[axis] { USUALLY_RAGGED } else { MOST_RAGGED };
        (log2(most[axis].into()) - log2(mean[axis].into())).min(limit)
    };
    of_axis(0).max(of_axis(1))
}

fn log2(count: u64) -> f32 {
    (count.max(1) as f32).log2()
}

/// A config's `block_q` and `block_k`, where its family has them.
#[derive(Clone, Copy, Debug)]
pub struct Tiles([Option<u64>; 2]);

impl Tiles {
    pub fn of(config: &Config) -> Self {
        let size = |name| config.knobs().find(|&(knob, size)| knob.name == name && size > 0);
        Self(["block_q", "block_k"].map(|name| size(name).map(|(_, size)| size.into())))
    }
}

//! The one description of a call, and its setters. Python, suites, bundles and the tuner all pass it.

use std::collections::BTreeMap;

use ordered_float::OrderedFloat;
use serde::{Deserialize, Serialize};

use super::{BatchAxes, Causal, DType, Operand, Problem};
use crate::{
    error::Result,
    function::{Function, List, MOST_NUMBERS, MOST_TABLES, Scalar, Table},
};

/// A number that sorts and hashes, so that calls do.
pub type Real = OrderedFloat<f32>;

/// Which attention weights a call returns. They are those that multiply V, so dropout shows in them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Weights {
    /// A matrix for each head.
    #[serde(alias = "per_head")]
    PerHead,
    /// Their mean over the heads, computed without storing each head's.
    Averaged,
}

/// Declares `Options`. Each has its type's default until it is set, and is then left out of files.
macro_rules! options {
    ($($(#[$attribute:meta])* $name:ident: $type:ty,)*) => {
        /// All of a call but where its tensors' elements lie. [`ProblemBuilder`] says what each means.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(deny_unknown_fields)]
        pub struct Options {
            pub dtype: DType,
            /// Q's.
            pub shape: [usize; 4],
            $($(#[$attribute])* #[serde(default, skip_serializing_if = "is_default")] pub $name: $type,)*
        }

        impl Options {
            pub fn new(dtype: DType, shape: [usize; 4]) -> Self {
                Self { dtype, shape, $($name: Default::default(),)* }
            }
        }
    };
}

options! {
    heads_k: Option<usize>,
    heads_v: Option<usize>,
    len_k: Option<usize>,
    head_dim_v: Option<usize>,
    /// Of a packed batch.
    sequences: Option<usize>,
    max_len_q: Option<usize>,
    max_len_k: Option<usize>,
    query_lengths: bool,
    /// In a [`Problem`], `page` implies it.
    cache: bool,
    pages: Option<usize>,
    page: Option<usize>,
    key_starts: bool,
    q_latent: bool,
    new_keys: Option<usize>,
    new_offsets: bool,
    /// The positions of the tables, and the dims that rotate.
    rotary: Option<[usize; 2]>,
    rotary_dtype: Option<DType>,
    rotary_interleaved: bool,
    rotary_positions: bool,
    schedule: bool,
    kv_dtype: Option<DType>,
    /// Q is E4M3 too, and `dtype` is the output's.
    fp8_q: bool,
    /// In a [`Problem`], `scale` includes it.
    q_scale: Option<Real>,
    q_scales: bool,
    allow_fp8: bool,
    /// In a [`Problem`], `scale` includes it, but for one on a cache.
    k_scale: Option<Real>,
    v_scale: Option<Real>,
    k_scales: bool,
    v_scales: bool,
    scale: Option<Real>,
    softcap: Option<Real>,
    score: Option<Function>,
    keep: Option<Function>,
    tables: List<Table, MOST_TABLES>,
    numbers: List<Scalar, MOST_NUMBERS>,
    /// The queries and keys of a block.
    block_mask: Option<[usize; 2]>,
    listed_blocks: Option<usize>,
    alibi_slopes: bool,
    sinks: bool,
    dropout: Real,
    causal: Option<Causal>,
    diagonal: Option<Causal>,
    #[serde(with = "super::rule::window_sides")]
    window: Option<[usize; 2]>,
    chunk: Option<usize>,
    key_lengths: bool,
    mask: Option<DType>,
    mask_prepared: bool,
    weights: Option<Weights>,
    max_scores: bool,
    backward: bool,
    deterministic: bool,
    invariant: bool,
    mask_grad: Option<[usize; 4]>,
    table_grads: List<usize, MOST_TABLES>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Unchecked. [`build`](Self::build) checks it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Call {
    pub options: Options,
    /// In elements. A tensor that has none here is contiguous: in a packed batch or on a cache, with its
    /// heads inside its rows.
    pub strides: BTreeMap<Operand, [usize; 4]>,
    /// In bytes. A tensor that has none here is aligned to 16.
    pub alignment: BTreeMap<Operand, usize>,
    /// Sizes and strides, from the outermost. They take the place of a tensor's first stride.
    pub batch_axes: BTreeMap<Operand, Vec<[usize; 2]>>,
}

impl Call {
    pub fn set_batch_axes(&mut self, operand: Operand, axes: Option<BatchAxes>) {
        let spelled = |(size, stride)| [size as usize, stride as usize];
        match axes {
            Some(axes) => self.batch_axes.insert(operand, axes.iter().rev().map(spelled).collect()),
            None => self.batch_axes.remove(&operand),
        };
    }
}

impl From<Options> for Call {
    fn from(options: Options) -> Self {
        Self { options, strides: BTreeMap::new(), alignment: BTreeMap::new(), batch_axes: BTreeMap::new() }
    }
}

/// Describes a [`Problem`]. Nothing is checked until [`build`](Self::build).
///
/// What concerns only the other direction, or a tensor that the problem lacks, is ignored. So one builder
/// can describe a forward call and, with [`backward`](Self::backward), its gradients.
#[derive(Clone, Debug)]
#[must_use]
pub struct ProblemBuilder(pub(crate) Call);

impl ProblemBuilder {
    /// The number of heads of K and of V. Consecutive query heads share one.
    pub fn heads_kv(self, heads: usize) -> Self {
        self.heads_k_and_v(heads, heads)
    }

    /// Like [`heads_kv`](Self::heads_kv), where K and V differ.
    pub fn heads_k_and_v(self, heads_k: usize, heads_v: usize) -> Self {
        self.with(|it| (it.heads_k, it.heads_v) = (Some(heads_k), Some(heads_v)))
    }

    /// The number of keys and values.
    pub fn len_k(self, len_k: usize) -> Self {
        self.with(|it| it.len_k = Some(len_k))
    }

    /// The head dim of V and of the output.
    pub fn head_dim_v(self, head_dim_v: usize) -> Self {
        self.with(|it| it.head_dim_v = Some(head_dim_v))
    }

    /// The batch is packed (varlen): its one entry holds this many sequences end to end, each of which attends to itself.
    /// So `len_q` and `len_k` count the rows of all. The [offsets](Operand::QueryOffsets) are read on the device,
    /// and one plan or CUDA graph serves any that fit. Sequences may be empty.
    ///
    /// Q, K, V, the output and their gradients lie as (tokens, heads, dim) unless they are given
    /// [`strides`](Self::strides). Causality, windows, chunks, ALiBi and dropout go by the position within a sequence,
    /// and what other calls have for each batch entry, this has for each sequence. It can have no mask tensor or weights.
    ///
    /// A row that no sequence has gets zeros, and a log-sum-exp of `-inf`. If offsets fall or leave the tensors,
    /// or a sequence is longer than [stated](Self::max_lengths), all results of the call are NaN.
    ///
    /// ```no_run
    /// use sdpa_tune::{Causal, DType, Problem, Runtime, Tensors};
    ///
    /// let runtime = Runtime::new(0)?;
    /// let problem = Problem::builder(DType::F32, [1, 8, 1000, 64]).packed(3).max_lengths(600, 600);
    /// let plan = runtime.plan(&problem.causal(Causal::TopLeft).build()?)?;
    ///
    /// let stream = runtime.context().default_stream();
    /// let offsets = stream.clone_htod(&[0, 600, 610, 1000])?;
    /// let (qkv, mut out) = (stream.alloc_zeros::<f32>(512_000)?, stream.alloc_zeros::<f32>(512_000)?);
    /// let mut workspace = stream.alloc_zeros::<u8>(plan.workspace_bytes())?;
    /// let tensors = Tensors::new(&qkv, &qkv, &qkv, &mut out).query_offsets(&offsets).key_offsets(&offsets);
    /// plan.run(&stream, tensors.workspace(&mut workspace))?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn packed(self, sequences: usize) -> Self {
        self.with(|it| it.sequences = Some(sequences))
    }

    /// No sequence of a [`packed`](Self::packed) batch or on a [`cache`](Self::cache) has more queries or keys than
    /// this. It helps to choose the config, and may be far too large. The default is all rows.
    pub fn max_lengths(self, queries: usize, keys: usize) -> Self {
        self.with(|it| (it.max_len_q, it.max_len_k) = (Some(queries), Some(keys)))
    }

    /// Each sequence of a [`packed`](Self::packed) batch uses only its first so many queries. Like
    /// [`key_lengths`](Self::key_lengths) they are read on the device, and clamped to what the offsets leave.
    pub fn query_lengths(self) -> Self {
        self.with(|it| it.query_lengths = true)
    }

    /// K and V are stored in an 8-bit float `dtype`, and stand for their elements times these scales.
    pub fn allow_lowp_kv(self, dtype: DType, k_scale: f32, v_scale: f32) -> Self {
        self.with(|it| {
            (it.kv_dtype, it.k_scale, it.v_scale) = (Some(dtype), Some(k_scale.into()), Some(v_scale.into()))
        })
    }

    /// 8-bit keys are also multiplied by a [scale](Operand::KScales) for each batch entry and head, which is read
    /// on the device. Broadcast them with zeros in their [`strides`](Self::strides).
    pub fn k_scales(self) -> Self {
        self.with(|it| it.k_scales = true)
    }

    /// Like [`k_scales`](Self::k_scales), for the values.
    pub fn v_scales(self) -> Self {
        self.with(|it| it.v_scales = true)
    }

    /// Hides the keys after each query's diagonal.
    pub fn causal(self, corner: Causal) -> Self {
        self.with(|it| it.causal = Some(corner))
    }

    /// Where the diagonal of a [`window`](Self::window), a [`chunk`](Self::chunk) or [`alibi`](Self::alibi) starts, in a call that is not [`causal`](Self::causal).
    /// The default is the top left.
    pub fn diagonal(self, corner: Causal) -> Self {
        self.with(|it| it.diagonal = Some(corner))
    }

    /// Each query sees the key on its [diagonal](Self::diagonal), `before` earlier keys and `after` later ones.
    /// `usize::MAX` leaves a side open. With [`causal`](Self::causal) the diagonal starts at that corner, and no
    /// later key is seen.
    pub fn window(self, before: usize, after: usize) -> Self {
        self.with(|it| it.window = Some([before, after]))
    }

    /// The keys are cut into chunks of this many, from the first on. Each query sees only the chunk that its
    /// [diagonal](Self::diagonal) is in.
    pub fn chunk(self, keys: usize) -> Self {
        self.with(|it| it.chunk = Some(keys))
    }

    /// Each batch entry has its own number of keys, read at run time from an `i32` array on the
    /// device and clamped to `0..=len_k`. So has each sequence of a packed batch, up to what its offsets leave.
    pub fn key_lengths(self) -> Self {
        self.with(|it| it.key_lengths = true)
    }

    /// The call has a mask tensor: [`DType::Bool`], where true attends, or floats to add to the
    /// scores, as `f32` or in Q's dtype. Broadcast it with zeros in its [`strides`](Self::strides).
    pub fn mask(self, dtype: DType) -> Self {
        self.with(|it| (it.mask, it.mask_prepared) = (Some(dtype), false))
    }

    /// Like [`mask`](Self::mask), for a mask that a [`MaskScan`](crate::MaskScan) reads once for many
    /// calls. The config and the result's bits are the same.
    pub fn prepared_mask(self, dtype: DType) -> Self {
        self.mask(dtype).with(|it| it.mask_prepared = true)
    }

    /// Multiplies `Q Kᵀ`. The default is `1 / sqrt(head_dim)`.
    pub fn scale(self, scale: f32) -> Self {
        self.with(|it| it.scale = Some(scale.into()))
    }

    /// Replaces each scaled score `s` by `cap · tanh(s / cap)`, before any mask.
    pub fn softcap(self, cap: f32) -> Self {
        self.with(|it| it.softcap = Some(cap.into()))
    }

    /// ALiBi: takes from each score its head's [slope](Operand::AlibiSlopes) times the distance of its key from
    /// the query's [diagonal](Self::diagonal), after any softcap. There is one slope for each head, unless their
    /// [`strides`](Self::strides) give each batch entry its own. They get no gradient.
    pub fn alibi(mut self) -> Self {
        self.0.strides.entry(Operand::AlibiSlopes).or_insert([0, 1, 0, 0]);
        self.with(|it| it.alibi_slopes = true)
    }

    /// Each row's softmax has one more score, its head's [sink](Operand::Sinks), which has no value. A
    /// [`backward`](Self::backward) call also computes their gradient.
    pub fn sinks(self) -> Self {
        self.with(|it| it.sinks = true)
    }

    /// Drops this share of the weights, and divides the rest by `1 - rate`. Which ones depends only
    /// on a seed and an offset in device memory, and on the batch entry, head, query and key.
    pub fn dropout(self, rate: f32) -> Self {
        self.with(|it| it.dropout = rate.into())
    }

    /// The call also returns the attention weights, in Q's dtype. A [`backward`](Self::backward) call
    /// takes their gradient instead.
    ///
    /// ```no_run
    /// use sdpa_tune::{DType, Problem, Runtime, Tensors, Weights};
    ///
    /// let runtime = Runtime::new(0)?;
    /// let problem = Problem::builder(DType::F32, [32, 8, 20, 64]).len_k(10).weights(Weights::Averaged);
    /// let plan = runtime.plan(&problem.build()?)?;
    ///
    /// let stream = runtime.context().default_stream();
    /// let floats = |per_entry: usize| stream.alloc_zeros::<f32>(32 * per_entry);
    /// let (q, kv, mut out) = (floats(8 * 20 * 64)?, floats(8 * 10 * 64)?, floats(8 * 20 * 64)?);
    /// let (mut stats, mut weights) = (floats(8 * 20 * 2)?, floats(20 * 10)?);
    /// let mut workspace = stream.alloc_zeros::<u8>(plan.workspace_bytes().max(1))?;
    /// let tensors = Tensors::new(&q, &kv, &kv, &mut out).stats(&mut stats).weights(&mut weights);
    /// plan.run(&stream, tensors.workspace(&mut workspace))?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn weights(self, weights: Weights) -> Self {
        self.with(|it| it.weights = Some(weights))
    }

    /// A forward call also returns the [largest score](Operand::MaxScores) of each batch entry and head, as
    /// optimisers that clip scores need.
    pub fn max_scores(self) -> Self {
        self.with(|it| it.max_scores = true)
    }

    /// Computes the gradients of Q, K and V, from the forward call's output and row statistics and
    /// the output's gradient.
    pub fn backward(self) -> Self {
        self.with(|it| it.backward = true)
    }

    /// A backward call gives the same bits every time, as a forward call always does.
    pub fn deterministic(self) -> Self {
        self.with(|it| it.deterministic = true)
    }

    /// A row's output and log-sum-exp have the same bits however it is served. They depend only on its query, the
    /// keys and values that it sees with their positions, the options of the scores, the architecture and the
    /// release. A backward call is [`deterministic`](Self::deterministic).
    ///
    /// It takes fp16 or bf16, and no mask tensor, function, dropout, 8-bit keys or latent attention.
    pub fn invariant(self) -> Self {
        self.with(|it| it.invariant = true)
    }

    /// A backward call also computes the gradient of its float mask, in the mask's dtype. It is summed
    /// over the axes on which `shape` is 1. If the mask is broadcast over some of its
    /// [`batch_axes`](Self::batch_axes), the gradient may have just the entries of the others, in their order.
    pub fn mask_grad(self, shape: [usize; 4]) -> Self {
        self.with(|it| it.mask_grad = Some(shape))
    }

    /// A tensor's strides in elements, in the order of its shape.
    pub fn strides(mut self, operand: Operand, strides: [usize; 4]) -> Self {
        self.0.strides.insert(operand, strides);
        self
    }

    /// The tensor's batch is several axes, each of a `[size, stride]` and from the outermost, in place of the first
    /// of its [`strides`](Self::strides). So a tensor of rank 5 or 6 needs no copy, however it is permuted or
    /// broadcast. Up to three may remain once those that one stride walks are joined.
    ///
    /// ```
    /// use sdpa_tune::{DType, Operand, Problem};
    ///
    /// // 128 images of 4 windows, with a mask for each window.
    /// let problem = Problem::builder(DType::Bf16, [128 * 4, 12, 49, 32])
    ///     .mask(DType::Bool)
    ///     .strides(Operand::Mask, [0, 0, 49, 1])
    ///     .batch_axes(Operand::Mask, &[[128, 0], [4, 49 * 49]])
    ///     .build()?;
    /// # Ok::<(), sdpa_tune::Error>(())
    /// ```
    pub fn batch_axes(mut self, operand: Operand, axes: &[[usize; 2]]) -> Self {
        self.0.batch_axes.insert(operand, axes.to_vec());
        self
    }

    /// What a tensor's address will be a multiple of, in bytes. Only powers of two count, so the
    /// address itself will do. The default, 16, is what the fastest kernels need.
    pub fn alignment(mut self, operand: Operand, bytes: usize) -> Self {
        self.0.alignment.insert(operand, bytes);
        self
    }

    /// Checks the description. One that contradicts itself is [`Invalid`](crate::ErrorKind::Invalid), and
    /// one past a limit [`Unsupported`](crate::ErrorKind::Unsupported).
    pub fn build(&self) -> Result<Problem> {
        self.0.build()
    }

    pub(crate) fn with(mut self, change: impl FnOnce(&mut Options)) -> Self {
        change(&mut self.0.options);
        self
    }
}

//! A call in short: sizes and kinds, with no strides or scales. Suites and the command line spell these.

use std::fmt;

use super::{Causality, Mask, MaskTensor, Packing, Pattern, switches::switches};
use crate::{
    error::Result,
    problem::{Causal, DType, Operand, Options, Problem, ProblemBuilder, Rules},
};

/// The rate of a call with `dropout`. It has no bearing on speed.
const DROPOUT: f32 = 0.1;
/// Backward makes five products where forward makes two.
const BACKWARD_FLOPS: f64 = 2.5;

struct Switch {
    name: &'static str,
    set: fn(ProblemBuilder) -> ProblemBuilder,
}

macro_rules! declare_outline {
    ($($(#[$help:meta])* $switch:ident as $spelling:ident: $set:expr, $is_on:expr;)*) => {
        /// Fields are in the order that records sort by.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct Outline {
            /// The gradients of Q, K and V, in place of the output.
            pub backward: bool,
            /// Only with `backward`, as forward always is.
            pub deterministic: bool,
            pub dropout: bool,
            pub dtype: DType,
            pub kv_dtype: DType,
            pub head_dim: u32,
            pub head_dim_v: u32,
            pub mask: Mask,
            pub causal: Option<Causal>,
            $(pub $switch: bool,)*
            /// The keys of a page. It needs a `packing`, whose keys are those in use, up to `len_k` each.
            pub page: Option<u32>,
            pub packing: Option<Packing>,
            pub len_q: u32,
            pub len_k: u32,
            pub batch: u32,
            pub heads: u32,
            pub heads_kv: u32,
        }

        impl Outline {
            /// Unmasked self-attention on `[batch, heads, length, head_dim]`.
            pub fn new(dtype: DType, [batch, heads, length, head_dim]: [u32; 4]) -> Self {
                Self {
                    backward: false,
                    deterministic: false,
                    dropout: false,
                    $($switch: false,)*
                    dtype,
                    kv_dtype: dtype,
                    head_dim,
                    head_dim_v: head_dim,
                    mask: Mask::default(),
                    causal: None,
                    page: None,
                    packing: None,
                    len_q: length,
                    len_k: length,
                    batch,
                    heads,
                    heads_kv: heads,
                }
            }

            fn with_switches_of(self, options: &Options) -> Self {
                let holds = |is_on: fn(&Options) -> bool| is_on(options);
                Self { $($switch: holds($is_on),)* ..self }
            }

            /// Those that are on.
            fn switches(&self) -> impl Iterator<Item = Switch> {
                let all = [$((self.$switch, Switch { name: stringify!($switch), set: $set }),)*];
                all.into_iter().filter_map(|(is_on, switch)| is_on.then_some(switch))
            }
        }
    };
}
switches!(declare_outline);

impl Outline {
    /// `tensor` is the pattern of its mask.
    pub(super) fn of(problem: &Problem, tensor: Option<MaskTensor>) -> Self {
        let Problem { options, q, k, .. } = problem;
        let (rules, [len_q, len_k]) = (&Rules::stated(options), problem.max_lengths());
        Self {
            backward: options.backward,
            deterministic: options.deterministic,
            dropout: problem.dropout() > 0.0,
            kv_dtype: k.dtype,
            head_dim_v: problem.head_dim_v(),
            mask: Mask { key_lengths: options.key_lengths && !options.cache, ..Mask::of(rules, tensor) },
            causal: rules.causal,
            page: options.cache.then_some(k.sizes[2]),
            packing: Packing::of(problem),
            batch: problem.sequences(),
            len_q,
            len_k,
            heads_kv: problem.heads_kv(),
            ..Self::new(options.dtype, q.sizes).with_switches_of(options)
        }
    }

    /// Q, K, V, the output and their gradients are views of `[batch, length, heads, dim]` memory, as a
    /// projection leaves them. A mask tensor is contiguous in its `mask_shape`.
    pub fn problem(&self) -> Result<Problem> {
        self.packing
            .map_or(Ok(()), |it| it.check(self.batch, [self.len_q, self.len_k], self.page.is_some()))?;
        self.builder().build()
    }

    /// Those of Q, and of K and V, in one batch entry.
    pub fn rows(&self) -> [u32; 2] {
        self.packing.map_or([self.len_q, self.len_k], |it| it.tokens)
    }

    /// What the pattern of a packed batch makes.
    pub(super) fn sequences(&self) -> Vec<[u32; 2]> {
        self.packing.map(|it| it.lengths(self.batch, [self.len_q, self.len_k])).unwrap_or_default()
    }

    /// The [`problem`](Self::problem), still open to change.
    pub fn builder(&self) -> ProblemBuilder {
        let (entries, [queries, keys]) = (self.packing.map_or(self.batch, |_| 1), self.rows());
        let q_shape = [entries, self.heads, queries, self.head_dim].map(|size| size as usize);
        let mut builder = Problem::builder(self.dtype, q_shape)
            .heads_kv(self.heads_kv as usize)
            .len_k(keys as usize)
            .head_dim_v(self.head_dim_v as usize);
        if self.packing.is_some() {
            builder =
                builder.packed(self.batch as usize).max_lengths(self.len_q as usize, self.len_k as usize);
        }
        if let Some(page) = self.page {
            // Each sequence leaves less than a page unused.
            let pages = keys.div_ceil(page.max(1)) as usize + self.batch as usize;
            builder = builder.paged(pages, page as usize).len_k(self.len_k as usize);
        }
        let keys = self.page.unwrap_or(keys);
        for (operand, gradient, sizes) in [
            (Operand::Q, Operand::QGrad, [queries, self.heads, self.head_dim]),
            (Operand::K, Operand::KGrad, [keys, self.heads_kv, self.head_dim]),
            (Operand::V, Operand::VGrad, [keys, self.heads_kv, self.head_dim_v]),
            (Operand::Out, Operand::OutGrad, [queries, self.heads, self.head_dim_v]),
        ] {
            let [length, heads, dim] = sizes.map(|size| size as usize);
            let strides = [length.saturating_mul(heads * dim), dim, heads * dim, 1];
            builder = builder.strides(operand, strides).strides(gradient, strides);
        }
        builder = self.switches().fold(builder, |builder, switch| (switch.set)(builder)).with(|it| {
            (it.backward, it.deterministic, it.causal) = (self.backward, self.deterministic, self.causal);
            it.kv_dtype = (self.kv_dtype != self.dtype).then_some(self.kv_dtype);
            it.dropout = if self.dropout { DROPOUT } else { 0.0 }.into();
            self.mask.set_rules(it);
            it.key_lengths |= self.page.is_some();
        });
        if let Some((tensor, shape)) = self.mask.tensor.zip(self.mask_shape()) {
            let [_, heads, rows, keys] = shape.map(|size| size as usize);
            let mut strides = [heads.saturating_mul(rows * keys), rows * keys, keys, 1];
            (0..3).filter(|&axis| shape[axis] == 1).for_each(|axis| strides[axis] = 0);
            builder = builder.mask(tensor.dtype(self.dtype)).strides(Operand::Mask, strides);
        }
        builder
    }

    /// The shape of the mask tensor before it is broadcast, if there is one.
    fn mask_shape(&self) -> Option<[u32; 4]> {
        let Self { batch, heads, len_q, len_k, .. } = *self;
        self.mask.tensor.map(|tensor| match tensor.pattern {
            Pattern::AllTrue => [batch, 1, len_q, len_k],
            Pattern::Padding => [batch, 1, 1, len_k],
            Pattern::Bias => [1, heads, len_q, len_k],
            Pattern::Window(_) | Pattern::Causal | Pattern::Documents(_) | Pattern::Random => {
                [1, 1, len_q, len_k]
            }
        })
    }

    /// From its queries and keys, over all heads.
    pub(super) fn flops_of_sequence(&self) -> impl Fn([u32; 2]) -> f64 {
        let rules = Rules::of(&self.builder().0.options);
        let per_score = 2.0
            * (f64::from(self.head_dim) + f64::from(self.head_dim_v) * if self.latent { 2.0 } else { 1.0 });
        let forwards = if self.backward { BACKWARD_FLOPS } else { 1.0 };
        move |[queries, keys]| {
            let scores: u64 = (0..queries).map(|row| rules.visible(row, queries, keys).len() as u64).sum();
            forwards * per_score * scores as f64 * f64::from(self.heads)
        }
    }

    /// Whether each sequence takes one step, or a few, so that reading its keys is the work.
    pub fn is_decoding(&self) -> bool {
        const MOST_QUERIES: u32 = 8;
        self.len_q <= MOST_QUERIES && MOST_QUERIES < self.len_k && !self.backward
    }

    /// Of K and V, from its queries and keys.
    pub(super) fn bytes_of_sequence(&self) -> impl Fn([u32; 2]) -> f64 {
        let rules = Rules::of(&self.builder().0.options);
        let columns = f64::from(self.head_dim) + f64::from(self.head_dim_v);
        let per_key = columns * f64::from(self.heads_kv) * f64::from(self.kv_dtype.bytes());
        move |[queries, keys]| {
            let seen = |row| rules.visible(row, queries, keys);
            per_key * queries.checked_sub(1).map_or(0.0, |last| (seen(0).start..seen(last).end).len() as f64)
        }
    }

    /// Its causality, the switches that are on, its mask and dropout, a word each.
    pub fn traits(&self) -> impl Iterator<Item = String> {
        let causal = Causality(self.causal).label().map(str::to_owned);
        let mask = (!self.mask.is_none()).then(|| self.mask.to_string());
        let switches = self.switches().map(|switch| switch.name.replace('_', "-"));
        causal.into_iter().chain(switches).chain(mask).chain(self.dropout.then(|| "dropout".to_owned()))
    }

    /// `bf16 b2 h32/8 s1x4096 d192/128 causal padding`: a second number shows only where it differs. A packed batch
    /// adds its tokens and its pattern, or else `lengths`: `bf16 b24 h8 s2500 d64 t16384 spread causal`.
    pub(super) fn name(&self, lengths: Option<&str>) -> String {
        let mut words = vec![
            pair(self.dtype, '/', self.kv_dtype),
            format!("b{}", self.batch),
            format!("h{}", pair(self.heads, '/', self.heads_kv)),
            format!("s{}", pair(self.len_q, 'x', self.len_k)),
            format!("d{}", pair(self.head_dim, '/', self.head_dim_v)),
        ];
        if let Some(Packing { pattern, tokens: [queries, keys] }) = self.packing {
            words.push(format!("t{}", pair(queries, 'x', keys)));
            words.push(lengths.map_or_else(|| pattern.to_string(), str::to_owned));
        }
        words.extend(self.page.map(|keys| format!("page{keys}")));
        self.with_traits(words)
    }

    /// Its [`name`](Self::name), less its sizes and its mask's pattern. `storage` tells a packed batch or a cache.
    pub fn kind_name(&self, storage: Option<String>) -> String {
        let mut words = vec![
            pair(self.dtype, '/', self.kv_dtype),
            format!("h{}", pair(self.heads, '/', self.heads_kv)),
            format!("d{}", pair(self.head_dim, '/', self.head_dim_v)),
        ];
        words.extend(storage);
        Self { mask: Mask { tensor: None, ..self.mask }, ..*self }.with_traits(words)
    }

    fn with_traits(&self, mut words: Vec<String>) -> String {
        words.extend(self.traits());
        words.extend(self.backward.then(|| "backward".to_owned()));
        words.extend(self.deterministic.then(|| "deterministic".to_owned()));
        words.join(" ")
    }
}

fn pair<T: fmt::Display + PartialEq>(first: T, separator: char, second: T) -> String {
    if first == second { first.to_string() } else { format!("{first}{separator}{second}") }
}

impl fmt::Display for Outline {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.name(None))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{files::parse_toml, workload::Workload};

    fn masked(mask: &str) -> Outline {
        Outline { len_k: 7, mask: mask.parse().unwrap(), ..Outline::new(DType::Bf16, [2, 3, 5, 8]) }
    }

    #[test]
    fn tensors_are_sequence_major_and_masks_broadcast() {
        assert_eq!(masked("none").problem().unwrap().k.strides, [168, 8, 24, 1]);
        let mask = |text| masked(text).problem().unwrap().mask.map(|mask| (mask.dtype, mask.strides));
        assert_eq!(mask("all-true"), Some((DType::Bool, [35, 0, 7, 1])));
        assert_eq!(mask("padding:min"), Some((DType::Bf16, [7, 0, 0, 1])));
        assert_eq!(mask("bias"), Some((DType::Bf16, [0, 35, 7, 1])));
        assert_eq!(mask("window:2"), None);
    }

    #[test]
    fn absurd_sizes_are_an_error() {
        assert!(
            Outline { mask: masked("bias").mask, ..Outline::new(DType::F16, [u32::MAX; 4]) }
                .problem()
                .is_err()
        );
    }

    #[test]
    fn flops_count_what_the_rules_leave() {
        let (per_score, flops) = (2.0 * 16.0 * 6.0, |outline| Workload::from(outline).flops());
        assert_eq!(flops(masked("random")), per_score * 35.0);
        assert_eq!(flops(Outline { causal: Some(Causal::TopLeft), ..masked("none") }), per_score * 15.0);
        assert_eq!(flops(masked("window:2")), per_score * 9.0);
        assert_eq!(flops(Outline { backward: true, ..masked("none") }), 2.5 * per_score * 35.0);
    }

    #[test]
    fn training_keys_reach_the_problem_the_name_and_the_file() {
        let outline = Outline { backward: true, deterministic: true, dropout: true, ..masked("none") };
        let workload = Workload::from(outline);
        let (problem, text) = (workload.problem().unwrap(), toml::to_string(&workload).unwrap());
        assert!(problem.options.deterministic && problem.dropout() > 0.0);
        assert_eq!([Operand::OutGrad, Operand::KGrad].map(|it| problem.tensor(it)), [problem.out, problem.k]);
        assert_eq!(workload.to_string(), "bf16 b2 h3 s5x7 d8 dropout backward deterministic");
        assert_eq!(toml::from_str::<Workload>(&text).unwrap(), workload);
        let forward = text.replace("backward = true", "");
        assert_eq!(toml::from_str::<Workload>(&forward).unwrap(), workload.forward().unwrap());
    }

    #[test]
    fn a_file_may_leave_defaults_out() {
        let text =
            "batch = 2\nheads = 3\nlen_q = 5\nlen_k = 7\nhead_dim = 8\ndtype = 'BFloat16'\nmask = 'bias'";
        let workload: Workload = parse_toml(text, "suite", || 1).unwrap();
        assert_eq!(*workload, masked("bias"));
        assert_eq!(workload.to_string(), "bf16 b2 h3 s5x7 d8 bias");
        assert_eq!(toml::from_str::<Workload>(&toml::to_string(&workload).unwrap()).unwrap(), workload);
    }
}

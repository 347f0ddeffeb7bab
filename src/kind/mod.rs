//! A call less its batch and lengths. Dispatch picks from a small set of kernels for each kind.

mod probes;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, fmt};

pub use probes::Sizes;

use crate::{
    error::Result,
    function::Table,
    problem::{Call, Causal, DType, Layout, Operand, Options, Problem, Rules},
    workload::{LengthPattern, Workload},
};

/// It also lacks the numbers that no kernel depends on, such as a softcap's.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Kind {
    /// Sizes that it lacks are 0.
    options: Options,
    /// Of the tensors that do not lie as usual.
    arrangements: BTreeMap<Operand, Arrangement>,
}

/// What kernels know of where a tensor's elements lie.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Arrangement {
    /// 2 stands for any larger one.
    last_stride: u64,
    vector_bytes: u32,
    /// Only for a mask.
    differs_by_head: bool,
    /// Whether each axis of the batch is broadcast, from the innermost, if it has several.
    batch_axes: Vec<bool>,
}

/// A kind's single steps, or its other calls. Each part has a set of kernels, and kinds that differ only in
/// causality share that of their steps.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Part {
    pub kind: Kind,
    pub has_single_steps: bool,
}

impl Kind {
    pub fn of(problem: &Problem) -> Self {
        let arranged = problem.layouts().filter_map(|(it, layout)| Some((it, Arrangement::of(it, layout)?)));
        Self { options: less_sizes(problem), arrangements: arranged.collect() }
    }

    pub fn parts(&self) -> [Part; 2] {
        [
            Part { kind: self.of_steps(), has_single_steps: true },
            Part { kind: self.clone(), has_single_steps: false },
        ]
    }

    fn of_steps(&self) -> Self {
        let mut options = self.options;
        let rules = Rules::stated(&options);
        let is_aligned = rules.keys_before().is_some();
        options.causal = is_aligned.then_some(Causal::BottomRight);
        options.diagonal = (!is_aligned && options.alibi_slopes).then_some(Causal::BottomRight);
        options.window = options.window.filter(|_| is_aligned);
        Self { options, ..self.clone() }
    }

    /// A call that stands for the kind in files and messages.
    pub fn example(&self) -> Result<Problem> {
        self.at(Sizes::new(2, 512, 1024))
    }

    /// In a packed batch and on a cache, the lengths are those of the longest sequence.
    pub fn at(&self, sizes: Sizes) -> Result<Problem> {
        let Sizes { batch, len_q, len_k, .. } = sizes;
        // Every axis of a nested batch needs two entries.
        let is_nested = self.arrangements.values().any(|it| !it.batch_axes.is_empty());
        let batch = if is_nested { batch.next_multiple_of(4).max(8) } else { batch };
        let tokens = |longest| LengthPattern::Spread(None).usual_tokens(batch, longest) as usize;
        let mut options = self.options;
        (options.shape[0], options.shape[2], options.len_k) =
            (batch as usize, len_q as usize, Some(len_k as usize));
        if options.sequences.is_some() {
            (options.shape[0], options.shape[2], options.sequences) =
                (1, tokens(len_q), Some(batch as usize));
            (options.max_len_q, options.max_len_k) = (Some(len_q as usize), Some(len_k as usize));
            options.len_k = options.len_k.filter(|_| options.cache).or(Some(tokens(len_k)));
        }
        options.pages = options.page.map(|keys| tokens(len_k).div_ceil(keys) + batch as usize);
        options.new_keys = options.new_keys.map(|_| 1);
        let scores = Operand::Mask.shape(&options);
        options.mask_grad = options
            .mask_grad
            .map(|shape| std::array::from_fn(|axis| if shape[axis] == 1 { 1 } else { scores[axis] }));
        if sizes.is_from_top_left && options.can_shift_corner() {
            (options.causal, options.diagonal) = (options.causal.map(|_| Causal::TopLeft), None);
        }
        let mut call = Call::from(options);
        for (&operand, arrangement) in &self.arrangements {
            arrangement.apply(operand, sizes, &mut call);
        }
        call.build()
    }

    /// A phrase for each option in which it differs from `other`, as in `softcap (true here, none there)`.
    pub fn differences(&self, other: &Self) -> Vec<String> {
        let [ours, theirs] = [self, other].map(Self::traits);
        let value =
            |traits: &BTreeMap<String, String>, key| traits.get(key).cloned().unwrap_or("none".to_owned());
        let mut keys: Vec<_> =
            ours.keys().chain(theirs.keys()).filter(|&it| ours.get(it) != theirs.get(it)).collect();
        keys.sort_unstable();
        keys.dedup();
        keys.into_iter()
            .map(|key| format!("{key} ({} here, {} there)", value(&ours, key), value(&theirs, key)))
            .collect()
    }

    /// By the names that calls and the command line have.
    fn traits(&self) -> BTreeMap<String, String> {
        let options = &self.options;
        let [_, heads, _, head_dim] = options.shape;
        let spelled = toml::Table::try_from(options).unwrap_or_default().into_iter();
        let mut traits: BTreeMap<_, _> =
            spelled.map(|(key, value)| (key, value.to_string().replace('"', ""))).collect();
        for sized in ["shape", "len_k", "pages", "new_keys", "heads_k", "heads_v"] {
            traits.remove(sized);
        }
        for valueless in
            ["softcap", "dropout"].into_iter().chain(options.can_shift_corner().then_some("causal"))
        {
            traits.entry(valueless.to_owned()).and_modify(|value| *value = "true".to_owned());
        }
        if traits.remove("sequences").is_some() && !options.cache {
            traits.insert("packed".to_owned(), "true".to_owned());
        }
        if options.cache {
            traits.remove("key_lengths");
        }
        let [heads_k, heads_v] = [options.heads_k, options.heads_v].map(|it| it.unwrap_or(heads));
        let heads_kv =
            if heads_k == heads_v { heads_k.to_string() } else { format!("{heads_k} and {heads_v}") };
        traits.extend(
            [("heads", heads.to_string()), ("heads_kv", heads_kv), ("head_dim", head_dim.to_string())]
                .map(|(key, value)| (key.to_owned(), value)),
        );
        let unusual =
            self.arrangements.iter().filter_map(|(&operand, it)| Some((operand, it.describe(operand)?)));
        traits.extend(unusual.map(|(operand, words)| (format!("the layout of {}", operand.name()), words)));
        traits
    }
}

impl Part {
    pub fn of(problem: &Problem) -> Self {
        let [steps, others] = Kind::of(problem).parts();
        if problem.options.has_single_steps() { steps } else { others }
    }

    /// A quick test that all its calls pass, and few others.
    pub fn may_have(&self, heads: u32, head_dim: u32) -> bool {
        self.kind.options.shape == [0, heads as usize, 0, head_dim as usize]
    }

    /// Calls that between them take every path through the families. The commonest come first.
    pub fn probes(&self) -> impl Iterator<Item = Problem> {
        probes::of(self).into_iter().filter_map(|sizes| self.kind.at(sizes).ok())
    }
}

fn less_sizes(problem: &Problem) -> Options {
    let (given, is_on_cache) = (problem.options, problem.is_on_cache());
    let mut options = Options {
        shape: [0, given.shape[1], 0, given.shape[3]],
        len_k: None,
        // The kernels of ragged batches find out at run time which arrays there are.
        sequences: problem.is_ragged().then_some(0),
        key_lengths: is_on_cache || problem.rules.key_lengths,
        query_lengths: false,
        max_len_q: None,
        max_len_k: None,
        pages: None,
        page: problem.usual_page_keys().map(|keys| keys as usize),
        key_starts: given.key_starts && problem.page_keys().is_some(),
        // A cache's kernels include the one that appends.
        new_keys: is_on_cache.then_some(0),
        new_offsets: false,
        rotary: given.rotary.map(|[_, dims]| [1, dims]),
        rotary_interleaved: false,
        rotary_positions: false,
        schedule: false,
        k_scale: None,
        v_scale: None,
        scale: (!problem.has_usual_scale() && given.softcap.is_none()).then_some(0.0.into()),
        softcap: given.softcap.map(|_| 30.0.into()),
        dropout: if problem.dropout() > 0.0 { 0.1 } else { 0.0 }.into(),
        tables: given.tables.iter().map(Table::less_sizes).collect(),
        numbers: given.numbers.iter().map(|it| it.less_value()).collect(),
        listed_blocks: None,
        mask_prepared: false,
        mask_grad: given.mask_grad.map(|shape| {
            let scores = Operand::Mask.shape(&given);
            std::array::from_fn(|axis| usize::from(axis == 0 || shape[axis] < scores[axis]))
        }),
        ..given
    };
    if options.can_shift_corner() {
        options.causal = options.causal.map(|_| Causal::BottomRight);
        options.diagonal =
            (options.causal.is_none() && options.window.is_some()).then_some(Causal::BottomRight);
    }
    options
}

impl Arrangement {
    /// `None` for a usual tensor, and for one whose layout no kernel depends on.
    fn of(operand: Operand, layout: &Layout) -> Option<Self> {
        let is_mask = operand == Operand::Mask;
        let arrangement = Self {
            last_stride: layout.strides[3].min(2),
            vector_bytes: if is_mask { 16 } else { layout.vector_bytes() },
            differs_by_head: is_mask && layout.strides[1] != 0,
            batch_axes: layout
                .nested
                .iter()
                .flat_map(|it| it.iter())
                .map(|(_, stride)| stride == 0)
                .collect(),
        };
        let widest = Layout::new(layout.dtype, layout.sizes, [0, 0, 0, 1], 16).vector_bytes();
        let is_usual =
            arrangement.vector_bytes == widest && arrangement.last_stride == 1 && layout.nested.is_none();
        (is_mask || operand.spec().has_head_dim() && !is_usual).then_some(arrangement)
    }

    fn apply(&self, operand: Operand, sizes: Sizes, call: &mut Call) {
        let mut shape = operand.shape(&call.options).map(|size| size as u32);
        let mut strides = operand.usual_strides(&call.options);
        if operand == Operand::Mask {
            let repeats = [false, !self.differs_by_head, sizes.has_one_mask_row, self.last_stride == 0];
            (0..4).filter(|&axis| repeats[axis]).for_each(|axis| shape[axis] = 1);
            strides = Layout::contiguous_strides(shape);
            (0..4).filter(|&axis| repeats[axis]).for_each(|axis| strides[axis] = 0);
        }
        let mut strides = strides.map(|stride| (stride * self.last_stride.max(1)) as usize);
        strides[3] = self.last_stride as usize;
        call.strides.insert(operand, strides);
        call.alignment.insert(operand, self.vector_bytes as usize);
        let Some(inner_axes) = self.batch_axes.len().checked_sub(1) else { return };
        // The outermost axis has the smallest stride, so that no two join.
        let mut stride = strides[0];
        let axes = self.batch_axes.iter().rev().enumerate().map(|(place, &is_broadcast)| {
            let size = if place == 0 { shape[0] as usize >> inner_axes } else { 2 };
            let axis = [size, if is_broadcast { 0 } else { stride }];
            stride = stride.saturating_mul(size);
            axis
        });
        call.batch_axes.insert(operand, axes.collect());
    }

    fn describe(&self, operand: Operand) -> Option<String> {
        let rows = match self.last_stride {
            0 => Some("a last stride of 0".to_owned()),
            1 => (operand != Operand::Mask && self.vector_bytes < 16)
                .then(|| format!("rows aligned to {} bytes", self.vector_bytes)),
            _ => Some("a last stride above 1".to_owned()),
        };
        let heads = self.differs_by_head.then(|| "values for each head".to_owned());
        let batch = (!self.batch_axes.is_empty()).then(|| format!("{} batch axes", self.batch_axes.len()));
        rows.into_iter().chain(heads).chain(batch).reduce(|all, next| format!("{all} and {next}"))
    }
}

/// `bf16 h32/8 d128 causal`: the name of a shape, less its sizes.
impl fmt::Display for Kind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A kind that has both corners names neither.
        let (options, sizes) = (&self.options, Sizes { is_from_top_left: true, ..Sizes::new(2, 512, 1024) });
        let Ok(workload) = self.at(sizes).and_then(|problem| Workload::exact(&problem, None)) else {
            return formatter.pad("an empty call");
        };
        let storage = match (options.page, options.cache) {
            (Some(keys), _) => Some(format!("page{keys}")),
            (None, true) => Some("cache".to_owned()),
            (None, false) => options.sequences.map(|_| "packed".to_owned()),
        };
        let mut words = vec![workload.kind_name(storage)];
        words.extend(
            options
                .mask
                .map(|it| if it == DType::Bool { "bool-mask".to_owned() } else { format!("{it}-mask") }),
        );
        words.extend(options.function_words().map(str::to_owned));
        words.extend(options.rotary.map(|_| "rotary".to_owned()));
        words.extend(options.weights.map(|_| "weights".to_owned()));
        words.extend(options.mask_grad.map(|_| "mask-grad".to_owned()));
        let is_odd = |(&operand, it): (&Operand, &Arrangement)| {
            it.describe(operand).is_some() && operand != Operand::Mask
        };
        words.extend(self.arrangements.iter().any(is_odd).then(|| "strided".to_owned()));
        formatter.pad(&words.join(" "))
    }
}

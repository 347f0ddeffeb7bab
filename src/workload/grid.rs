//! Workloads as the command line and suites spell them: a list for a field multiplies out.

use std::{fmt::Display, str::FromStr};

use serde::{Deserialize, Deserializer, de::Error as _};

use super::{
    Causality, LengthPattern, Lengths, Mask, Outline, Packing, Workload,
    lengths::Choices,
    spelling::{self, Cap, Flag, Rate},
    switches::switches,
};
use crate::{
    error::{Result, ensure, error},
    function::{Function, Scalar, Table},
    problem::{Call, DType, Options},
};

pub const MAX_WORKLOADS: usize = 100_000;

macro_rules! declare_grid {
    ($($(#[$help:meta])* $switch:ident as $spelling:ident: $set:expr, $is_on:expr;)*) => {
        /// An empty list is a field that was not given.
        #[derive(Clone, Debug, Default, Deserialize, PartialEq)]
        #[cfg_attr(feature = "cli", derive(clap::Args))]
        #[cfg_attr(feature = "cli", command(next_help_heading = "Problem"))]
        #[serde(default, deny_unknown_fields)]
        pub struct Grid {
            /// Batch entries, or with --lengths sequences [default: 4]
            #[cfg_attr(feature = "cli", arg(long, value_name = "N", value_delimiter = ',', value_parser = spelling::count))]
            #[serde(deserialize_with = "counts")]
            batch: Vec<u32>,

            /// In place of --batch: batch × len_q. With --lengths, the queries of all sequences
            #[cfg_attr(feature = "cli", arg(long, value_name = "N", value_delimiter = ',', value_parser = spelling::count))]
            #[serde(deserialize_with = "counts")]
            tokens: Vec<u32>,

            /// With --lengths, the keys of all sequences [default: tokens × len_k / len_q]
            #[cfg_attr(feature = "cli", arg(long, value_name = "N", value_delimiter = ',', value_parser = spelling::count))]
            #[serde(deserialize_with = "counts")]
            tokens_k: Vec<u32>,

            /// A packed batch: equal, spread, one-long, or your own lengths
            ///
            /// --len-q and --len-k are then the stated maxima, and --batch and --tokens may both be given.
            /// spread:N and one-long:N have a longest sequence of N, under a larger stated maximum. Your own are
            /// numbers joined by commas, or a file of up to 65536 between commas or white space, or in a JSON list.
            #[cfg_attr(feature = "cli", arg(long, value_name = "PATTERN|FILE"))]
            #[serde(deserialize_with = "Choices::of_key")]
            lengths: Vec<Choices>,

            /// A paged cache, with so many keys in a page
            ///
            /// --len-k is then the most keys that a sequence has room for, and --len-q is 1 unless it is given.
            /// --lengths shares out --tokens and --tokens-k; a list of your own gives each sequence's keys.
            #[cfg_attr(feature = "cli", arg(long, value_name = "N", value_delimiter = ',', value_parser = spelling::count))]
            #[serde(deserialize_with = "counts")]
            page: Vec<u32>,

            /// Query heads [default: 16]
            #[cfg_attr(feature = "cli", arg(long, value_name = "N", value_delimiter = ',', value_parser = spelling::count))]
            #[serde(deserialize_with = "counts")]
            heads: Vec<u32>,

            /// In place of --heads: heads × head_dim
            #[cfg_attr(feature = "cli", arg(long, value_name = "N", value_delimiter = ',', value_parser = spelling::count))]
            #[serde(deserialize_with = "counts")]
            hidden: Vec<u32>,

            /// Heads of K and V [default: as Q]
            #[cfg_attr(feature = "cli", arg(long, value_name = "N", value_delimiter = ',', value_parser = spelling::count))]
            #[serde(deserialize_with = "counts")]
            heads_kv: Vec<u32>,

            /// Queries [default: 4096]
            #[cfg_attr(feature = "cli", arg(long, value_name = "N", value_delimiter = ',', value_parser = spelling::count))]
            #[serde(deserialize_with = "counts")]
            len_q: Vec<u32>,

            /// Keys [default: as queries]
            #[cfg_attr(feature = "cli", arg(long, value_name = "N", value_delimiter = ',', value_parser = spelling::count))]
            #[serde(deserialize_with = "counts")]
            len_k: Vec<u32>,

            /// Head dim of Q and K [default: 128]
            #[cfg_attr(feature = "cli", arg(long, value_name = "N", value_delimiter = ',', value_parser = spelling::count))]
            #[serde(deserialize_with = "counts")]
            head_dim: Vec<u32>,

            /// Head dim of V [default: as Q]
            #[cfg_attr(feature = "cli", arg(long, value_name = "N", value_delimiter = ',', value_parser = spelling::count))]
            #[serde(deserialize_with = "counts")]
            head_dim_v: Vec<u32>,

            /// fp16, bf16 or fp32 [default: bf16]
            #[cfg_attr(feature = "cli", arg(long, value_delimiter = ','))]
            #[serde(deserialize_with = "values")]
            dtype: Vec<DType>,

            /// e4m3 (fp8) or e5m2, for K and V in 8 bits [default: as Q]
            #[cfg_attr(feature = "cli", arg(long, value_name = "DTYPE", value_delimiter = ','))]
            #[serde(deserialize_with = "values")]
            kv_dtype: Vec<DType>,

            /// Rules and a generated tensor, joined by +
            ///
            /// Rules: window:W, window:BEFORE:AFTER (a side may be `all`), chunk:N, bottom-right, key-lengths.
            /// Tensors: all-true, window-tensor:W,
            /// causal-tensor, padding, documents:N, random, bias; boolean unless followed by :additive or :min.
            /// For probe, a part may also be a safetensors file: FILE.safetensors or FILE.safetensors:TENSOR.
            #[cfg_attr(feature = "cli", arg(long, value_delimiter = ','))]
            #[serde(deserialize_with = "values")]
            pub mask: Vec<String>,

            /// Query i sees keys 0 to i; with --causal bottom-right, the last query sees them all
            #[cfg_attr(feature = "cli", arg(long, value_name = "CORNER", value_delimiter = ','))]
            #[cfg_attr(feature = "cli", arg(num_args = 0..=1, default_missing_value = "true"))]
            #[serde(deserialize_with = "values")]
            causal: Vec<Causality>,

            $(
                $(#[$help])*
                #[cfg_attr(feature = "cli", arg(long, value_name = "BOOL", value_delimiter = ','))]
                #[cfg_attr(feature = "cli", arg(num_args = 0..=1, default_missing_value = "true"))]
                #[serde(deserialize_with = "values")]
                $switch: Vec<$spelling>,
            )*

            /// A function of each score, as in "score + table0[head] * (key - query)"
            #[cfg_attr(feature = "cli", arg(long, value_name = "EXPR", allow_hyphen_values = true))]
            score: Option<Function>,

            /// Only keys for which this is true are seen, as in "key <= query and (query - key) % 4 == 0"
            #[cfg_attr(feature = "cli", arg(long, value_name = "EXPR", allow_hyphen_values = true))]
            keep: Option<Function>,

            /// A tensor that those index, as in "fp32[16, 257]"; the first is table0
            #[cfg_attr(feature = "cli", arg(long = "table", value_name = "DTYPE[SHAPE]"))]
            tables: Vec<Table>,

            /// A number that they read; the first is number0
            #[cfg_attr(feature = "cli", arg(long = "number", value_name = "N", allow_negative_numbers = true))]
            numbers: Vec<Scalar>,

            /// With --backward, the gradient of this table too
            #[cfg_attr(feature = "cli", arg(long = "table-grad", value_name = "N"))]
            table_grads: Vec<usize>,

            /// Some weights are dropped
            #[cfg_attr(feature = "cli", arg(long, value_name = "BOOL|RATE", value_delimiter = ','))]
            #[cfg_attr(feature = "cli", arg(num_args = 0..=1, default_missing_value = "true"))]
            #[serde(deserialize_with = "values")]
            dropout: Vec<Rate>,

            /// The gradients of Q, K and V, in place of the output
            #[cfg_attr(feature = "cli", arg(long, value_name = "BOOL", value_delimiter = ','))]
            #[cfg_attr(feature = "cli", arg(num_args = 0..=1, default_missing_value = "true"))]
            #[serde(deserialize_with = "values")]
            backward: Vec<Flag>,

            /// Backward gives the same bits every time, as forward always does
            #[cfg_attr(feature = "cli", arg(long, value_name = "BOOL", value_delimiter = ','))]
            #[cfg_attr(feature = "cli", arg(num_args = 0..=1, default_missing_value = "true"))]
            #[serde(deserialize_with = "values")]
            deterministic: Vec<Flag>,

            /// In a suite, in place of all keys but `mask`, `lengths` and `tokens_k`
            #[cfg_attr(feature = "cli", arg(skip))]
            call: Option<Call>,
        }

        impl Grid {
            fn times_switches(&self, product: Product) -> Result<Product> {
                Ok(product)$(.and_then(|it| it.times(&self.$switch, |it, $spelling($switch)| Outline { $switch, ..it })))*
            }
        }
    };
}
switches!(declare_grid);

/// One value or a list of them, each spelled as on the command line.
fn values<'de, T: FromStr<Err: Display>, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<T>, D::Error> {
    parsed(deserializer, str::parse)
}

fn counts<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u32>, D::Error> {
    parsed(deserializer, spelling::count)
}

fn parsed<'de, T, E: Display, D: Deserializer<'de>>(
    deserializer: D,
    read: fn(&str) -> Result<T, E>,
) -> Result<Vec<T>, D::Error> {
    let items = match toml::Value::deserialize(deserializer)? {
        toml::Value::Array(items) if items.is_empty() => {
            return Err(D::Error::custom("the list is empty; give a value, or leave the key out"));
        }
        toml::Value::Array(items) => items,
        item => vec![item],
    };
    let parse = |item: &toml::Value| {
        let text = item.as_str().map_or_else(|| item.to_string(), |text| text.trim().to_lowercase());
        read(&text).map_err(|cause| D::Error::custom(format!("cannot use {item}: {cause}")))
    };
    items.iter().map(parse).collect()
}

/// `default`, unless the key or the `other` that may stand in its place is given.
fn or(given: &[u32], other: &[u32], default: u32) -> Vec<u32> {
    if given.is_empty() && other.is_empty() { vec![default] } else { given.to_vec() }
}

impl Grid {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Like [`workloads`](Self::workloads), with the sizes that the command line may leave out.
    pub fn workloads_with_defaults(&self) -> Result<Vec<Workload>> {
        self.for_each_lengths(|grid| Self {
            batch: or(&grid.batch, &grid.tokens, 4),
            heads: or(&grid.heads, &grid.hidden, 16),
            len_q: or(&grid.len_q, &[], 4096),
            len_k: if grid.page.is_empty() { grid.len_k.clone() } else { or(&grid.len_k, &[], 4096) },
            head_dim: or(&grid.head_dim, &[], 128),
            ..grid
        })
    }

    /// The dtype of Q, that of K and V, and the pages: all that a model's config leaves open.
    pub fn for_model(&self) -> Result<(Option<DType>, Option<DType>, Vec<u32>)> {
        let others = Self {
            dtype: Vec::new(),
            kv_dtype: Vec::new(),
            page: Vec::new(),
            invariant: Vec::new(),
            ..self.clone()
        };
        ensure!(
            others.is_empty() && self.dtype.len().max(self.kv_dtype.len()) <= 1,
            Invalid,
            "--model gives the problems; of their flags it takes only --page, --invariant, one --dtype and one --kv-dtype"
        );
        Ok((self.dtype.first().copied(), self.kv_dtype.first().copied(), self.page.clone()))
    }

    /// A model's `workloads`, in each invariance that is asked for. Those that cannot be invariant are left out there.
    pub fn with_invariance(&self, workloads: Vec<Workload>) -> Result<Vec<Workload>> {
        let asks = |is_on: bool| self.invariant.iter().any(|flag| flag.0 == is_on);
        if !asks(true) {
            return Ok(workloads);
        }
        let made = workloads.iter().map(|it| it.changed(|options| options.invariant = true));
        let (mut covered, refusals): (Vec<_>, Vec<_>) = made.partition(Result::is_ok);
        covered.extend(refusals.into_iter().take(usize::from(covered.is_empty())));
        covered.into_iter().chain(workloads.into_iter().filter(|_| asks(false)).map(Ok)).collect()
    }

    /// For the commands that take a single problem.
    pub fn one_workload(&self) -> Result<Workload> {
        match &self.workloads_with_defaults()?[..] {
            [workload] => Ok(workload.clone()),
            many => Err(error!(Invalid, "the flags describe {} problems; give each one value", many.len())),
        }
    }

    /// Every combination, each a valid problem. Those that share kernels are neighbours.
    pub fn workloads(&self) -> Result<Vec<Workload>> {
        self.for_each_lengths(|grid| grid)
    }

    /// A list of lengths gives the sizes that are left out, before `fill` does.
    fn for_each_lengths(&self, fill: impl Fn(Self) -> Self) -> Result<Vec<Workload>> {
        let (mut bare, is_paged) = (Self { lengths: Vec::new(), ..self.clone() }, !self.page.is_empty());
        if is_paged {
            bare.len_q = or(&self.len_q, &[], 1);
        }
        if self.lengths.is_empty() {
            return fill(bare).with_pattern(is_paged.then_some(LengthPattern::Equal));
        }
        let mut workloads = Vec::new();
        for lengths in self.lengths.iter().flat_map(|it| &it.0) {
            let mut grid = bare.clone();
            if let (Lengths::Listed(list), None) = (lengths, &self.call) {
                let (tokens, longest) = (list.iter().sum(), list.iter().fold(0, |most, &it| it.max(most)));
                grid.batch = or(&self.batch, &[], list.len() as u32);
                let (all, each) = match is_paged {
                    true => (&mut grid.tokens_k, &mut grid.len_k),
                    false => (&mut grid.tokens, &mut grid.len_q),
                };
                (*all, *each) = (or(all, &[], tokens), or(each, &[], longest));
            }
            let sized = fill(grid).with_pattern(Some(lengths.pattern()))?;
            check_count(workloads.len() + sized.len())?;
            for workload in sized {
                workloads.push(workload.with_lengths(Some(lengths))?);
            }
        }
        Ok(workloads)
    }

    fn with_pattern(&self, pattern: Option<LengthPattern>) -> Result<Vec<Workload>> {
        let mut masks = self.mask.iter().map(|mask| mask.parse()).collect::<Result<Vec<Mask>>>()?;
        if let Some(call) = &self.call {
            let others = Self { call: None, mask: Vec::new(), tokens_k: Vec::new(), ..self.clone() };
            let (is_alone, tokens_k) =
                (others.is_empty() && self.tokens_k.len() <= 1, self.tokens_k.first().copied());
            masks.resize(masks.len().max(1), Mask::default());
            return masks.into_iter().map(|mask| Workload::of_call(call, mask, tokens_k, is_alone)).collect();
        }
        self.check_sizes(pattern.is_some())?;
        let share = |whole: u32, part: u32| (whole / part).max(1);
        // A field that has a default sets it too, for a later step to replace.
        let product = Product(vec![Outline::new(DType::Bf16, [0; 4])])
            .times(&self.backward, |it, Flag(backward)| Outline { backward, ..it })?
            .times(&self.deterministic, |it, Flag(asked)| Outline {
                deterministic: asked && it.backward,
                ..it
            })?
            .times(&self.dropout, |it, Rate(dropout)| Outline { dropout, ..it })?
            .times(&self.dtype, |it, dtype| Outline { dtype, kv_dtype: dtype, ..it })?
            .times(&self.kv_dtype, |it, kv_dtype| Outline { kv_dtype, ..it })?
            .times(&self.head_dim, |it, head_dim| Outline { head_dim, head_dim_v: head_dim, ..it })?
            .times(&self.head_dim_v, |it, head_dim_v| Outline { head_dim_v, ..it })?
            .times(&masks, |it, mask| Outline { mask, ..it })?;
        let product = self
            .times_switches(product)?
            .times(&[()], |it, ()| match it.dtype {
                DType::F8E4M3 => Outline { dtype: DType::Bf16, fp8_q: true, ..it },
                _ if it.fp8_q && it.kv_dtype == it.dtype => Outline { kv_dtype: DType::F8E4M3, ..it },
                _ => it,
            })?
            .times(&[()], |it, ()| Outline {
                max_scores: it.max_scores && !it.backward,
                deterministic: it.deterministic || it.invariant && it.backward,
                ..it
            })?
            .times(&self.causal, |it, Causality(causal)| Outline { causal, ..it })?
            .times(&self.len_q, |it, len_q| Outline { len_q, len_k: len_q, ..it })?
            .times(&self.len_k, |it, len_k| Outline { len_k, ..it })?
            .times(&self.page, |it, page| Outline { page: Some(page), ..it })?
            .times(&self.batch, |it, batch| Outline { batch, ..it })?;
        let product = match pattern {
            Some(pattern) => self.times_tokens(product, pattern)?,
            None => {
                product.times(&self.tokens, |it, tokens| Outline { batch: share(tokens, it.len_q), ..it })?
            }
        };
        let product = product
            .times(&self.heads, |it, heads| Outline { heads, heads_kv: heads, ..it })?
            .times(&self.hidden, |it, hidden| {
                let heads = share(hidden, it.head_dim);
                Outline { heads, heads_kv: heads, ..it }
            })?
            .times(&self.heads_kv, |it, heads_kv| Outline { heads_kv, ..it })?;
        product.0.into_iter().map(|outline| self.with_functions(outline.into())).collect()
    }

    /// It checks the workload too.
    fn with_functions(&self, workload: Workload) -> Result<Workload> {
        let (plain, add) = (workload.problem()?.options, |it: &mut Options| {
            (it.score, it.keep) = (self.score, self.keep);
            it.tables = self.tables.iter().copied().collect();
            it.numbers = self.numbers.iter().copied().collect();
            it.table_grads = self.table_grads.iter().copied().collect();
        });
        let mut options = plain;
        add(&mut options);
        if options == plain { Ok(workload) } else { workload.changed(add) }
    }

    /// Of a packed batch, where the pattern makes up for the sequences or the tokens.
    fn times_tokens(&self, product: Product, pattern: LengthPattern) -> Result<Product> {
        let packed = |it: Outline, tokens| {
            let batch =
                if self.batch.is_empty() { pattern.usual_sequences(tokens, it.len_q) } else { it.batch };
            let packing = match it.page {
                Some(_) => Packing { pattern, tokens: [tokens, pattern.usual_tokens(batch, it.len_k)] },
                None => Packing::new(pattern, tokens, [it.len_q, it.len_k]),
            };
            Outline { batch, packing: Some(packing), ..it }
        };
        product
            .times(&[()], |it, ()| packed(it, pattern.usual_tokens(it.batch, it.len_q)))?
            .times(&self.tokens, packed)?
            .times(&self.tokens_k, |it, keys| Outline {
                packing: Some(Packing { pattern, tokens: [it.rows()[0], keys] }),
                ..it
            })
    }

    fn check_sizes(&self, is_packed: bool) -> Result<()> {
        ensure!(
            is_packed || self.tokens_k.is_empty(),
            Invalid,
            "only a packed batch has tokens_k; give its lengths too"
        );
        for (name, given, other_name, other) in
            [("batch", &self.batch, "tokens", &self.tokens), ("heads", &self.heads, "hidden", &self.hidden)]
        {
            let count = usize::from(!given.is_empty()) + usize::from(!other.is_empty());
            ensure!(
                count == 1 || count == 2 && is_packed && name == "batch",
                Invalid,
                "give one of {name} and {other_name}"
            );
        }
        for (name, given) in [("len_q", &self.len_q), ("head_dim", &self.head_dim)] {
            ensure!(!given.is_empty(), Invalid, "{name} is missing");
        }
        ensure!(
            self.page.is_empty() || !self.len_k.is_empty(),
            Invalid,
            "len_k is missing, which a paged cache needs"
        );
        for (name, sizes) in [
            ("page", &self.page),
            ("batch", &self.batch),
            ("tokens", &self.tokens),
            ("heads", &self.heads),
            ("hidden", &self.hidden),
            ("heads_kv", &self.heads_kv),
            ("len_q", &self.len_q),
            ("len_k", &self.len_k),
            ("head_dim", &self.head_dim),
            ("head_dim_v", &self.head_dim_v),
        ] {
            ensure!(
                !sizes.contains(&0),
                Invalid,
                "{name} is 0, which leaves nothing to tune; give 1 or more"
            );
        }
        Ok(())
    }
}

fn check_count(count: usize) -> Result<()> {
    ensure!(
        count <= MAX_WORKLOADS,
        Invalid,
        "the lists multiply out to over {MAX_WORKLOADS} problems; shorten them"
    );
    Ok(())
}

struct Product(Vec<Outline>);

impl Product {
    fn times<T: Copy>(self, values: &[T], with: impl Fn(Outline, T) -> Outline) -> Result<Self> {
        if values.is_empty() {
            return Ok(self);
        }
        check_count(self.0.len() * values.len())?;
        let with = &with;
        Ok(Self(self.0.iter().flat_map(|&it| values.iter().map(move |&value| with(it, value))).collect()))
    }
}

//! From a query to its weights.

use std::ops::Range;

use rayon::prelude::*;

use super::{Elements, Number, Row, Sequences, functions::RowFunctions, key_row, number::rounded};
use crate::problem::{DType, Dropout, Operand, Problem};

/// From this size on a number swallows what is added to it in `f32`, which defines the result.
pub const SWALLOWING_SIZE: f64 = 1e9;

/// A row's softmax, before dropout.
#[derive(Clone, Copy, Debug)]
pub struct Statistics {
    pub row: Row,
    /// The largest score, a sink included, or `-inf` where there is none.
    pub maximum: f64,
    /// The sum of `exp(score - maximum)`.
    pub sum: f64,
    /// The size of the terms that make up the largest score, which bounds its rounding error.
    pub score_size: f64,
    /// The share of the sink, or 0.
    pub sink: Number,
}

impl Statistics {
    /// Whether one key has all but a thousandth of the weight.
    pub fn is_dominated(&self) -> bool {
        (1.0..1.001).contains(&self.sum) && self.sink.exact < 0.5
    }
}

/// One query head of one batch entry, with some of its keys and values.
pub struct Head<'a, E> {
    pub problem: &'a Problem,
    pub elements: &'a E,
    pub sequences: Sequences,
    /// In rising order.
    pub keys: Vec<Key>,
}

pub struct Key {
    pub index: u32,
    pub key: Vec<f32>,
    pub value: Vec<f32>,
}

/// A key that a query sees.
pub struct Score {
    /// Its place among the head's [keys](Head::keys).
    pub place: usize,
    pub exact: f64,
    pub plain: f64,
    bias: f64,
    /// The derivative of the softcap and the score function.
    pub slope: Number,
    /// For each load from a trained table: which that is, its index, and the derivative by it.
    pub table_slopes: Vec<(usize, [u32; 4], Number)>,
    /// What dropout multiplies its share by.
    pub gain: f64,
    /// Its share of the softmax, once that is known.
    pub share: Number,
}

impl Score {
    /// A number after dropout.
    pub fn dropped(&self, number: Number, dtype: DType) -> Number {
        Number { has_terms: self.gain != 0.0, ..number.scaled(self.gain).rounded(dtype) }
    }
}

impl<'a, E: Elements> Head<'a, E> {
    /// Reads those of `keys` that some sequence has.
    pub fn read(
        problem: &'a Problem,
        elements: &'a E,
        [batch, head]: [u32; 2],
        keys: impl IntoParallelIterator<Item = u32>,
    ) -> Self {
        let sequences = Sequences::of(problem, elements, batch).unwrap_or_default();
        let keys = keys.into_par_iter().filter_map(|index| {
            let sequence = sequences.of_key(index)?;
            let [mut key, value] =
                [(Operand::K, problem.k), (Operand::V, problem.v)].map(|(operand, layout)| {
                    let row = [batch, head / (problem.heads() / layout.sizes[1]), index];
                    key_row(problem, elements, sequence, operand, row)
                });
            key.extend(value.iter().filter(|_| problem.is_latent()));
            Some(Key { index, key, value })
        });
        Self { problem, elements, keys: keys.collect(), sequences }
    }

    /// The scores of a query with their shares. The head must have all its keys.
    pub fn softmax(&self, row: Row, query: &[f32]) -> (Vec<Score>, Statistics) {
        let mut scores = self.scores(row, query);
        let sink = self.of_head(Operand::Sinks, row).filter(|&sink| sink != f64::NEG_INFINITY);
        let round = |value| rounded(self.problem.dtype(), value);
        let (shares, maximum, sum) = softmax(scores.iter().map(|score| score.exact).chain(sink));
        let (plain_shares, ..) = softmax(scores.iter().map(|score| score.plain).chain(sink.map(round)));
        let mut shares =
            shares.into_iter().zip(plain_shares).map(|(exact, plain)| Number::new(exact, round(plain)));
        scores.iter_mut().zip(&mut shares).for_each(|(score, share)| score.share = share);
        let highest = scores.iter().max_by(|left, right| left.exact.total_cmp(&right.exact));
        let score_size = highest.map_or(0.0, |score| {
            let terms = query.iter().zip(&self.keys[score.place].key);
            let terms = terms.map(|(&q, &k)| (f64::from(q) * f64::from(k)).abs());
            terms.sum::<f64>() * self.scale(row).abs() * score.slope.exact.abs().max(1.0) + score.bias.abs()
        });
        (scores, Statistics { row, maximum, sum, score_size, sink: shares.next().unwrap_or(Number::ZERO) })
    }

    fn scale(&self, row: Row) -> f64 {
        let of_heads = [Operand::QScales, Operand::KScales].map(|it| self.of_head(it, row).unwrap_or(1.0));
        f64::from(self.problem.scale) * of_heads[0] * of_heads[1]
    }

    /// The number that a tensor with one for each head has for a query, if the call has that tensor and
    /// the query a sequence.
    pub fn of_head(&self, operand: Operand, [_, head, query]: Row) -> Option<f64> {
        let [batches, heads, ..] = self.problem.layout(operand)?.sizes;
        let row = [self.sequences.of_query(query)?.index % batches, head / (self.problem.heads() / heads), 0];
        Some(self.elements.row(operand, row, 0..1)[0].into())
    }

    pub fn scores(&self, row: Row, query: &[f32]) -> Vec<Score> {
        let problem = self.problem;
        let Some(sequence) = self.sequences.of_query(row[2]) else { return Vec::new() };
        let keeps = Dropout::of(problem.dropout())
            .keeps(self.elements.seed(), sequence.index * problem.heads() + row[1]);
        let is_kept = |key: u32| keeps(row[2] - sequence.queries.start, key - sequence.keys.start);
        let round = |value| rounded(problem.dtype(), value);
        let softcap = problem.softcap().map(f64::from);
        let cap = |score: f64| softcap.map_or(score, |cap| cap * (score / cap).tanh());
        let slope = |capped: f64| softcap.map_or(1.0, |cap| 1.0 - (capped / cap).powi(2));
        let (scale, gain) = (self.scale(row), f64::from(Dropout::of(problem.dropout()).gain));
        let visible = sequence.visible(problem, row[2]);
        let alibi_slope = self.of_head(Operand::AlibiSlopes, row).unwrap_or(0.0);
        let diagonal = sequence.diagonal(problem, row[2]);
        let [first, end] =
            [visible.start, visible.end].map(|bound| self.keys.partition_point(|key| key.index < bound));
        let mut functions = RowFunctions::new(problem, self.elements, sequence, row);
        let mut biased: Vec<_> = (first..end).zip(self.biases(row, first..end)).collect();
        biased.retain(|&(place, bias)| bias != f64::NEG_INFINITY && functions.keeps(self.keys[place].index));
        let score = |(place, bias): (usize, f64)| {
            let key = &self.keys[place];
            let dot_product =
                if problem.options.allow_fp8 { Number::coarse_dot_product } else { Number::dot_product };
            let product = dot_product(query, &key.key);
            let exact = cap(product.exact * scale);
            let plain = round(cap(round(round(product.plain.into()) * scale)));
            let slope = Number::new(slope(exact), slope(plain));
            let changed = functions.score(key.index, [exact, plain]);
            let (added, [exact, plain]) = (changed.scores[0] - exact, changed.scores);
            let alibi = -alibi_slope * (i64::from(key.index) - diagonal).abs() as f64;
            let (exact, plain) = (exact + alibi, round(plain + round(alibi)));
            let is_swallowed = bias.abs() >= SWALLOWING_SIZE;
            Score {
                place,
                exact: if is_swallowed { rounded(DType::F32, exact + bias) } else { exact + bias },
                plain: round(plain + bias),
                bias: bias + alibi + added,
                slope: slope.times(changed.slope),
                table_slopes: changed.table_slopes,
                gain: if problem.dropout() == 0.0 || is_kept(key.index) { gain } else { 0.0 },
                share: Number::ZERO,
            }
        };
        let mut scores: Vec<_> = biased.into_iter().map(score).collect();
        // A function may hide a key that way too.
        scores.retain(|it| it.exact != f64::NEG_INFINITY || problem.options.score.is_none());
        scores
    }

    fn biases(&self, row: Row, places: Range<usize>) -> Vec<f64> {
        let Some(mask) = self.problem.layout(Operand::Mask) else { return vec![0.0; places.len()] };
        let runs = self.keys[places].chunk_by(|left, right| left.index + 1 == right.index);
        let read = |run: &[Key]| {
            self.elements.row(Operand::Mask, row, run[0].index..run[0].index + run.len() as u32)
        };
        let bias = |value: f32| if mask.dtype == DType::Bool { value.ln() } else { value };
        runs.flat_map(read).map(|value| bias(value).into()).collect()
    }
}

/// The results for `rows`, head by head. Neighbours that share a head share the reading of its K and V.
pub fn by_head<'a, E: Elements, T: Send>(
    problem: &'a Problem,
    elements: &'a E,
    rows: &[Row],
    compute: impl Fn(&Head<'a, E>, &[Row]) -> T + Sync,
) -> Vec<T> {
    let head = |[batch, head, _]: Row| {
        let keys = Sequences::of(problem, elements, batch).unwrap_or_default().keys();
        Head::read(
            problem,
            elements,
            [batch, head],
            if problem.is_on_cache() { keys } else { 0..problem.len_k() },
        )
    };
    rows.par_chunk_by(|left, right| left[..2] == right[..2])
        .map(|rows| compute(&head(rows[0]), rows))
        .collect()
}

/// The shares, the largest score, and the sum that the shares were divided by.
fn softmax(scores: impl Iterator<Item = f64> + Clone) -> (Vec<f64>, f64, f64) {
    let maximum = scores.clone().fold(f64::NEG_INFINITY, f64::max);
    let mut shares: Vec<f64> = scores.map(|score| (score - maximum).exp()).collect();
    let sum: f64 = shares.iter().sum();
    shares.iter_mut().for_each(|share| *share /= sum);
    (shares, maximum, sum)
}

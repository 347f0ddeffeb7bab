//! The gradients. The plain ones follow autograd's steps, each of which ends in a rounding.
//!
//! A *share* is an element of the softmax, and a *weight* is a share after dropout. A row's *delta* is
//! the sum of its shares, each times its gradient.

use rayon::prelude::*;

use super::{
    Elements, Number, Results, Row, add_row, mask_grad_row,
    softmax::{Head, Score, by_head},
    summed_row,
};
use crate::problem::{Operand, Problem};

/// What a forward call left for one query.
pub struct Saved {
    pub out: Vec<f32>,
    pub maximum: f32,
    pub sum: f32,
}

/// What the queries `rows` add to every gradient. Those of one head should be neighbours.
pub fn gradients(problem: &Problem, elements: &impl Elements, rows: &[Row]) -> Results {
    let heads = by_head(problem, elements, rows, |head, rows| {
        let queries: Vec<_> = rows.par_iter().map(|&row| Query::of_all_keys(head, row)).collect();
        sum_over_queries(head, &queries).into_iter().chain(sum_over_keys(head, &queries)).collect()
    });
    sum_over_heads(problem, heads)
}

/// Like [`gradients`], but without those of K and V.
pub fn row_gradients(problem: &Problem, elements: &impl Elements, rows: &[Row]) -> Results {
    let heads = by_head(problem, elements, rows, |head, rows| {
        sum_over_keys(head, &rows.par_iter().map(|&row| Query::of_all_keys(head, row)).collect::<Vec<_>>())
    });
    sum_over_heads(problem, heads)
}

/// The gradients of a few `keys` and their values, from all queries of `heads`. It trusts what forward
/// saved for each query, and so takes time linear in the lengths. The weights must have no gradient.
pub fn key_gradients(
    problem: &Problem,
    elements: &impl Elements,
    heads: &[[u32; 2]],
    keys: &[u32],
    saved: impl Fn(Row) -> Saved + Sync,
) -> Results {
    let of_head = |&[batch, index]: &[u32; 2]| {
        let head = Head::read(problem, elements, [batch, index], keys.to_vec());
        let rows = (0..problem.len_q()).into_par_iter().map(|query| [batch, index, query]);
        sum_over_queries(
            &head,
            &rows.map(|row| Query::of_some_keys(&head, row, &saved(row))).collect::<Vec<_>>(),
        )
    };
    sum_over_heads(problem, heads.par_iter().map(of_head).collect())
}

/// A query, and a term for each key that it sees.
struct Query {
    row: Row,
    query: Vec<f32>,
    out_grad: Vec<f32>,
    terms: Vec<Term>,
    sink_grad: Number,
}

struct Term {
    /// The key's place in its head.
    place: usize,
    weight: Number,
    /// Which is also the gradient of the mask.
    score_grad: Number,
    /// The gradient of the query's product with the key.
    product_grad: Number,
    /// What it adds to elements of the tables' gradients.
    table_grads: Vec<(usize, [u32; 4], Number)>,
}

impl Query {
    fn read(head: &Head<impl Elements>, row: Row) -> Self {
        let query = head.elements.row(Operand::Q, row, 0..head.problem.head_dim());
        let out_grad = head.elements.row(Operand::OutGrad, row, 0..head.problem.head_dim_v());
        Self { row, query, out_grad, terms: Vec::new(), sink_grad: Number::ZERO }
    }

    fn of_all_keys(head: &Head<impl Elements>, row: Row) -> Self {
        let query = Self::read(head, row);
        let (scores, statistics) = head.softmax(row, &query.query);
        let share_grads = query.share_grads(head, &scores);
        let mut delta = Number::ZERO;
        scores.iter().zip(&share_grads).for_each(|(score, &grad)| delta += score.share.times(grad));
        let sink_grad = statistics.sink.times(query.center(head, delta));
        Self {
            sink_grad: sink_grad.rounded(head.problem.dtype()),
            ..query.with_terms(head, &scores, &share_grads, delta)
        }
    }

    fn of_some_keys(head: &Head<impl Elements>, row: Row, saved: &Saved) -> Self {
        let query = Self::read(head, row);
        let mut scores = head.scores(row, &query.query);
        for score in &mut scores {
            let exact = (score.exact - f64::from(saved.maximum)).exp() / f64::from(saved.sum);
            // Only this score is rounded, so the plain share errs less than in a whole plain softmax.
            let moved = exact * (score.plain - score.exact).clamp(-1.0, 1.0).exp();
            score.share = Number::new(exact, moved / (1.0 - exact + moved)).rounded(head.problem.dtype());
        }
        let share_grads = query.share_grads(head, &scores);
        let delta = Number::dot_product(&query.out_grad, &saved.out);
        query.with_terms(head, &scores, &share_grads, delta)
    }

    fn share_grads(&self, head: &Head<impl Elements>, scores: &[Score]) -> Vec<Number> {
        let (problem, dtype) = (head.problem, head.problem.dtype());
        let weights_grad = problem.layout(Operand::WeightsGrad).map(|layout| {
            let row =
                head.elements.row(Operand::WeightsGrad, summed_row(layout, self.row), 0..problem.len_k());
            (row, f64::from(layout.sizes[1]) / f64::from(problem.heads()))
        });
        let share_grad = |score: &Score| {
            let key = &head.keys[score.place];
            let mut weight_grad = Number::dot_product(&self.out_grad, &key.value).rounded(dtype);
            if let Some((row, portion)) = &weights_grad {
                let given = f64::from(row[key.index as usize]) * portion;
                weight_grad += Number::new(given, given).rounded(dtype);
            }
            score.dropped(weight_grad.rounded(dtype), dtype)
        };
        scores.iter().map(share_grad).collect()
    }

    /// What the softmax's derivative adds to the gradient of each share.
    fn center(&self, head: &Head<impl Elements>, delta: Number) -> Number {
        let lse_grad = head.elements.row(Operand::LseGrad, self.row, 0..1).pop().map_or(0.0, f64::from);
        let mut center = Number::new(lse_grad, lse_grad);
        center += delta.scaled(-1.0);
        center
    }

    fn with_terms(
        self,
        head: &Head<impl Elements>,
        scores: &[Score],
        share_grads: &[Number],
        delta: Number,
    ) -> Self {
        let dtype = head.problem.dtype();
        let center = self.center(head, delta);
        let term = |(score, &(mut grad)): (&Score, &Number)| {
            grad += center;
            let score_grad = score.share.times(grad).rounded(dtype);
            let scaled_grad = score_grad.times(score.slope).rounded(dtype);
            Term {
                place: score.place,
                weight: score.dropped(score.share, dtype),
                score_grad,
                product_grad: scaled_grad.scaled(head.problem.scale.into()).rounded(dtype),
                table_grads: score
                    .table_slopes
                    .iter()
                    .map(|&(table, index, slope)| (table, index, score_grad.times(slope)))
                    .collect(),
            }
        };
        Self { terms: scores.iter().zip(share_grads).map(term).collect(), ..self }
    }
}

/// The gradients of Q, the sinks, the tables and the mask.
fn sum_over_keys(head: &Head<impl Elements>, queries: &[Query]) -> Results {
    let q_grad = |query: &Query| {
        let mut sums = vec![Number::ZERO; query.query.len()];
        query
            .terms
            .iter()
            .for_each(|term| term.product_grad.add_multiple(&head.keys[term.place].key, &mut sums));
        (query.row, sums)
    };
    let mut gradients = Results::from([(Operand::QGrad, queries.par_iter().map(q_grad).collect())]);
    for query in queries.iter().filter(|_| head.problem.options.sinks) {
        add_row(&mut gradients, Operand::SinksGrad, [0, query.row[1], 0], &[query.sink_grad]);
    }
    for &(table, [batch, index, row, column], grad) in
        queries.iter().flat_map(|it| &it.terms).flat_map(|it| &it.table_grads)
    {
        let (operand, columns) = (Operand::TABLE_GRADS[table], head.problem.options.tables[table].sizes()[3]);
        let sums = gradients.entry(operand).or_default().entry([batch, index, row]);
        sums.or_insert_with(|| vec![Number::ZERO; columns as usize])[column as usize] += grad;
    }
    let Some(layout) = head.problem.layout(Operand::MaskGrad) else { return gradients };
    for query in queries {
        let mut sums = vec![Number::ZERO; layout.sizes[3] as usize];
        for term in &query.terms {
            sums[if layout.sizes[3] == 1 { 0 } else { term.place }] += term.score_grad;
        }
        add_row(&mut gradients, Operand::MaskGrad, mask_grad_row(head.problem, layout, query.row), &sums);
    }
    gradients
}

/// One query head's part of the gradients of K and V.
fn sum_over_queries(head: &Head<impl Elements>, queries: &[Query]) -> Results {
    let Some(&Query { row: [batch, index, _], .. }) = queries.first() else { return Results::default() };
    let problem = head.problem;
    let zeros = |dim: u32| vec![vec![Number::ZERO; dim as usize]; head.keys.len()];
    let (mut k, mut v) = (zeros(problem.head_dim()), zeros(problem.head_dim_v()));
    for query in queries {
        for term in &query.terms {
            term.product_grad.add_multiple(&query.query, &mut k[term.place]);
            term.weight.add_multiple(&query.out_grad, &mut v[term.place]);
        }
    }
    let rows = |mut sums: Vec<Vec<Number>>, heads: u32| {
        sums.iter_mut().flatten().for_each(|sum| *sum = sum.rounded(problem.dtype()));
        head.keys.iter().map(|key| [batch, index / (problem.heads() / heads), key.index]).zip(sums).collect()
    };
    [(Operand::KGrad, rows(k, problem.k.sizes[1])), (Operand::VGrad, rows(v, problem.v.sizes[1]))].into()
}

fn sum_over_heads(problem: &Problem, heads: Vec<Results>) -> Results {
    let mut sums = Results::new();
    for (&operand, rows) in heads.iter().flatten() {
        rows.iter().for_each(|(&row, numbers)| add_row(&mut sums, operand, row, numbers));
    }
    for (&operand, rows) in &mut sums {
        let dtype = problem.tensor(operand).dtype;
        rows.values_mut().flatten().for_each(|sum| *sum = sum.rounded(dtype));
    }
    sums
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;
    use crate::{
        problem::{Causal, DType, ProblemBuilder, Use, Weights},
        reference::{attend, unit_roundoff},
    };

    const STEP: f32 = 1.0 / 4096.0;

    /// Multiples of 1/64 between -2 and 2, so that a step adds exactly.
    #[derive(Clone, Copy)]
    struct Nudged<'a> {
        problem: &'a Problem,
        nudge: Option<(Operand, Row, u32, f32)>,
    }

    impl Nudged<'_> {
        fn element(&self, operand: Operand, mut row: Row, mut column: u32) -> f32 {
            if let Some(layout) = self.problem.layout(Operand::MaskGrad).filter(|_| operand == Operand::Mask)
            {
                (row, column) = (summed_row(layout, row), column % layout.sizes[3]);
            }
            let seed =
                row.iter().chain([&column]).fold(operand as u64, |seed, &at| 31 * seed + u64::from(at));
            let nudge = self.nudge.filter(|it| (it.0, it.1, it.2) == (operand, row, column));
            fastrand::Rng::with_seed(seed).fork().i32(-128..=128) as f32 / 64.0 + nudge.map_or(0.0, |it| it.3)
        }

        /// The sum of every result times its gradient.
        fn loss(&self, forward: &Problem) -> f64 {
            let attended = attend(forward, self, &all_rows(forward));
            let mut loss = 0.0;
            for (result, operand) in
                [(Operand::Out, Operand::OutGrad), (Operand::Weights, Operand::WeightsGrad)]
            {
                for (&row, numbers) in attended.results.get(&result).into_iter().flatten() {
                    let grads = self.row(operand, row, 0..numbers.len() as u32);
                    loss +=
                        numbers.iter().zip(grads).map(|(it, grad)| it.exact * f64::from(grad)).sum::<f64>();
                }
            }
            let seeing = attended.statistics.iter().filter(|it| it.sum > 0.0);
            loss + seeing
                .map(|it| (it.maximum + it.sum.ln()) * f64::from(self.element(Operand::LseGrad, it.row, 0)))
                .sum::<f64>()
        }
    }

    impl Elements for Nudged<'_> {
        fn row(&self, operand: Operand, row: Row, columns: Range<u32>) -> Vec<f32> {
            columns.map(|column| self.element(operand, row, column)).collect()
        }

        fn integer(&self, _: Operand, batch: u32) -> i32 {
            [5, 2][batch as usize]
        }

        fn seed(&self) -> [u64; 2] {
            [3, 4]
        }
    }

    fn rows_of([batches, heads, rows, _]: [u32; 4]) -> impl Iterator<Item = Row> {
        (0..batches * heads * rows).map(move |at| [at / rows / heads, at / rows % heads, at % rows])
    }

    fn all_rows(problem: &Problem) -> Vec<Row> {
        rows_of(problem.q.sizes).collect()
    }

    fn small() -> ProblemBuilder {
        Problem::builder(DType::Bf16, [2, 6, 3, 3]).heads_k_and_v(2, 3).len_k(5).head_dim_v(2)
    }

    #[test]
    fn gradients_are_the_slopes_of_the_results() {
        let biased = |shape| small().mask(DType::F32).mask_grad(shape);
        for builder in [
            small(),
            biased([2, 6, 3, 5]).softcap(1.5).scale(-0.7),
            biased([2, 6, 3, 1]).sinks().softcap(1.5).key_lengths().causal(Causal::BottomRight),
            small().alibi().softcap(1.5),
            small().sinks().dropout(0.3).weights(Weights::PerHead),
            biased([1, 6, 1, 5]).dropout(0.3).weights(Weights::PerHead),
            biased([2, 1, 3, 1]).causal(Causal::BottomRight).key_lengths().weights(Weights::Averaged),
        ] {
            let (forward, problem) = (builder.build().unwrap(), &builder.clone().backward().build().unwrap());
            let found = gradients(problem, &Nudged { problem, nudge: None }, &all_rows(problem));
            for (output, layout) in problem.layouts().filter(|(it, _)| it.spec().backward == Use::Write) {
                let (input, sizes, found) =
                    (output.spec().gradient_of.unwrap(), layout.sizes, &found[&output]);
                for (row, column) in rows_of(sizes).flat_map(|row| (0..sizes[3]).map(move |it| (row, it))) {
                    let loss =
                        |step| Nudged { problem, nudge: Some((input, row, column, step)) }.loss(&forward);
                    let slope = (loss(STEP) - loss(-STEP)) / f64::from(2.0 * STEP);
                    let found = found.get(&row).map_or(Number::ZERO, |numbers| numbers[column as usize]);
                    let place = format!("{output:?} {row:?} {column}: {found:?}, {slope}; {builder:?}");
                    assert!((found.exact - slope).abs() < 1e-5, "{place}");
                    assert!(
                        (f64::from(found.plain) - slope).abs() < 30.0 * unit_roundoff(DType::Bf16),
                        "{place}"
                    );
                    assert!(found.has_terms || slope == 0.0, "{place}");
                }
            }
        }
    }

    #[test]
    fn a_few_keys_get_the_same_gradients_from_what_forward_saved() {
        let builder = small().mask(DType::F32).causal(Causal::BottomRight).key_lengths().dropout(0.3);
        let (forward, problem) = (builder.build().unwrap(), &builder.backward().build().unwrap());
        let (elements, rows) = (Nudged { problem, nudge: None }, all_rows(problem));
        let attended = attend(&forward, &elements, &rows);
        let saved = |row| {
            let statistics = attended.statistics.iter().find(|it| it.row == row).unwrap();
            let out = attended.results[&Operand::Out][&row].iter().map(|it| it.exact as f32).collect();
            // As with a kernel's, the maximum need not be the row's.
            Saved {
                out,
                maximum: (statistics.maximum - 2.0) as f32,
                sum: (statistics.sum * 2_f64.exp()) as f32,
            }
        };
        let heads: Vec<_> = (0..12).map(|at| [at / 6, at % 6]).collect();
        let (few, all) = (
            key_gradients(problem, &elements, &heads, &[0, 1, 4], saved),
            gradients(problem, &elements, &rows),
        );
        assert_eq!((few[&Operand::KGrad].len(), few[&Operand::VGrad].len()), (2 * 5, 3 * 5));
        for (few, all) in [Operand::KGrad, Operand::VGrad].map(|it| (&few[&it], &all[&it])) {
            let mut pairs = few.iter().flat_map(|(row, numbers)| numbers.iter().zip(&all[row]));
            assert!(pairs.all(|(few, all)| (few.exact - all.exact).abs() < 1e-5));
        }
    }
}

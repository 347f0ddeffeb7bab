//! Rows that one key dominates, put among a large problem's normal ones.

use fastrand::Rng;

use super::{inputs::Inputs, sample};
use crate::{
    problem::Operand,
    reference::{Row, Sequences, attend, key_row},
};

/// What the chosen key scores, in turn: from where it barely dominates to where weights overflow.
const SCORES: [f32; 4] = [20.0, 24.0, 30.0, 60.0];

impl Inputs {
    /// Points a quarter of the [sampled](super::Expected::sampled_rows) queries at one key each, as trained
    /// models do. They are too few to change a timing.
    ///
    /// A backward problem stays as it is: the large gradients of such rows would excuse errors in the rest. So
    /// does a Q whose rows cannot be replaced one by one.
    pub fn with_dominated_rows(self) -> Self {
        let q = self.problem.q;
        if self.problem.is_backward() || q.strides[3] != 1 || q.may_overlap_itself() {
            return self;
        }
        let mut random = Rng::with_seed(self.problem.rows());
        let chosen = sample::queries(&self).into_iter().step_by(4).zip(SCORES.into_iter().cycle());
        let aimed = chosen.filter_map(|(row, score)| Some((row, self.aimed_query(row, score, &mut random)?)));
        let mut queries: Vec<_> = aimed.collect();

        // A mask may hide the key, and in few dimensions others score as much.
        let rows: Vec<_> = queries.iter().map(|(row, _)| *row).collect();
        let trial = attend(&self.problem, &self.clone().with_queries(&queries), &rows).statistics;
        queries.retain(|(row, _)| trial.iter().any(|it| it.row == *row && it.is_dominated()));
        self.with_queries(&queries)
    }

    /// A query that gives `score` to some key that the rules let it see.
    fn aimed_query(&self, [batch, head, query]: Row, score: f32, random: &mut Rng) -> Option<Vec<f32>> {
        let problem = &self.problem;
        let sequences = Sequences::of(problem, self, batch)?;
        let sequence = sequences.of_query(query)?;
        let index = random.choice(sequence.visible(problem, query))?;
        let key_head = head / (problem.heads() / problem.k.sizes[1]);
        let key = key_row(problem, self, sequence, Operand::K, [batch, key_head, index]);
        let factor = score / (problem.scale * key.iter().map(|it| it * it).sum::<f32>());
        (factor.abs() < 100.0).then(|| key.into_iter().map(|it| factor * it).collect())
    }

    fn with_queries(mut self, queries: &[(Row, Vec<f32>)]) -> Self {
        let q = self.tensors.get_mut(&Operand::Q).expect("every call has queries");
        queries.iter().for_each(|(row, query)| q.replace_row(*row, query.iter().copied()));
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        problem::{Causal, DType, Problem},
        reference::unit_roundoff,
        verify::Expected,
    };

    /// A value in fp8 is often 0. The output then holds only what the other keys add, with their weights rounded.
    #[test]
    fn a_dominated_row_may_err_where_its_key_adds_nothing() {
        let problem = Problem::builder(DType::Bf16, [8, 4, 700, 256]).allow_lowp_kv(DType::F8E4M3, 1.0, 1.0);
        let inputs = Inputs::random(&problem.build().unwrap(), 1).with_dominated_rows();
        let output = Expected::sampled_rows(&inputs).outputs()[0].clone();
        let numbers = output.dominated.keys().flat_map(|row| &output.reference[row]);
        assert!(numbers.into_iter().any(|it| it.exact != 0.0 && it.exact.abs() < 1e-17));

        let slipped = |it: &crate::reference::Number| {
            half::bf16::from_f64(if it.exact.abs() < 1e-17 { 1.01 * it.exact } else { it.exact }).to_f32()
        };
        let rows = output.reference.values().map(|numbers| numbers.iter().map(slipped).collect());
        assert!(output.check_rows(rows).is_ok());
    }

    #[test]
    fn one_rounding_too_many_shows_in_the_sampled_rows() {
        let builder = Problem::builder(DType::Bf16, [2, 4, 700, 64]).heads_kv(2);
        for builder in [builder.clone(), builder.clone().causal(Causal::TopLeft), builder.mask(DType::Bool)] {
            let normal = Inputs::random(&builder.build().unwrap(), 1);
            let outputs = [normal.clone(), normal.with_dominated_rows()]
                .map(|inputs| Expected::sampled_rows(&inputs).outputs()[0].clone());
            let [before, after] = &outputs;
            assert!(after.dominated.len() >= before.dominated.len() + 10, "{}", after.dominated.len());
            assert!(after.tolerance <= before.tolerance);

            let result = |slip: f64| {
                let row = |(row, numbers): (&Row, &Vec<crate::reference::Number>)| {
                    let factor = if after.dominated.contains_key(row) { 1.0 + slip } else { 1.0 };
                    numbers.iter().map(|it| half::bf16::from_f64(it.exact * factor).to_f32()).collect()
                };
                after.check_rows(after.reference.iter().map(row))
            };
            assert!(result(0.0).is_ok());
            assert!(result(0.7 * unit_roundoff(DType::Bf16)).is_err());
        }
    }
}

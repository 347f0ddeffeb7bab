//! Which rows of a large problem are compared with the reference.

use std::{collections::BTreeSet, ops::Range};

use fastrand::Rng;

use super::inputs::Inputs;
use crate::{
    problem::{Layout, Operand, Problem},
    reference::{Elements, Row, Sequences},
};

/// A few hundred queries. Few heads, as reading a head's K and V costs as much as many of its rows.
pub fn queries(inputs: &Inputs) -> BTreeSet<Row> {
    let problem = &inputs.problem;
    if problem.rows() == 0 {
        return BTreeSet::new();
    }
    let [batches, heads, len_q, _] = problem.q.sizes;
    let mut random = Rng::with_seed(problem.rows());
    let mut chosen = vec![[0, 0], [batches - 1, heads - 1], [0, heads - 1], [batches - 1, 0]];
    chosen.extend((0..4).map(|_| [random.u32(..batches), random.u32(..heads)]));
    let edges = sequence_edges(inputs, Operand::QueryOffsets);
    let of_head = |[batch, head]: [u32; 2]| {
        positions(len_q, &mut random).into_iter().chain(edges.clone()).map(move |query| [batch, head, query])
    };
    chosen.into_iter().flat_map(of_head).collect()
}

/// In rising order.
pub fn keys(inputs: &Inputs) -> Vec<u32> {
    let mut keys = positions(inputs.problem.len_k(), &mut Rng::with_seed(inputs.problem.rows()));
    keys.extend(sequence_edges(inputs, Operand::KeyOffsets));
    keys.into_iter().collect()
}

/// In a packed batch, the first and last rows of some sequences and the rows beside them, which a tile that ran
/// over would spoil. Kernels divide sequences by length, so these go from a shortest to a longest.
fn sequence_edges(inputs: &Inputs, offsets: Operand) -> Vec<u32> {
    const STEPS: usize = 4;
    let problem = &inputs.problem;
    let Some(sequences) = Sequences::of(problem, inputs, 0).filter(|_| problem.is_packed()) else {
        return Vec::new();
    };
    let by_keys = offsets == Operand::KeyOffsets;
    let rows_from = |start| match by_keys {
        true => Some(sequences.of_key(start)?.keys.clone()),
        false => Some(sequences.of_query(start)?.queries.clone()),
    };
    let starts = (0..problem.sequences()).map(|index| inputs.integer(offsets, index) as u32);
    let mut all: Vec<Range<u32>> = starts.filter_map(rows_from).collect();
    all.sort_by_key(Range::len);
    let chosen = (0..=STEPS).filter_map(|step| all.get(all.len().saturating_sub(1) * step / STEPS));
    let edges = chosen.flat_map(|it| [it.start.saturating_sub(1), it.start, it.end - 1, it.end]);
    edges.filter(|&row| row < if by_keys { problem.len_k() } else { problem.len_q() }).collect()
}

/// The first and the last query heads, with all that share a head of K or V with them.
pub fn groups(problem: &Problem) -> Vec<[u32; 2]> {
    if problem.rows() == 0 {
        return Vec::new();
    }
    let heads = problem.heads();
    let is_whole =
        |count: &u32| [problem.k, problem.v].iter().all(|it| count.is_multiple_of(heads / it.sizes[1]));
    let count = (1..heads).find(is_whole).unwrap_or(heads);
    let (first, last) =
        ((0..count).map(|head| [0, head]), (heads - count..heads).map(|head| [problem.batch() - 1, head]));
    first.chain(last).collect::<BTreeSet<_>>().into_iter().collect()
}

/// Some rows of the weights or of a mask's gradient, which sum the scores' shape, and the queries that add
/// to them. None if those are too many.
pub fn sums(problem: &Problem, layout: &Layout) -> (Vec<Row>, Vec<Row>) {
    const MOST_QUERIES: u64 = 256;
    let [batches, heads, queries] = [0, 1, 2].map(|axis| problem.q.sizes[axis] / layout.sizes[axis].max(1));
    let terms = u64::from(batches) * u64::from(heads) * u64::from(queries);
    if problem.rows() == 0 || terms > MOST_QUERIES {
        return Default::default();
    }
    let [batch, head, last] = [0, 1, 2].map(|axis| layout.sizes[axis] - 1);
    let mut chosen = positions(last + 1, &mut Rng::with_seed(problem.rows()));
    while chosen.len() as u64 * terms > MOST_QUERIES {
        chosen.pop_first();
    }
    let rows: Vec<_> = chosen.into_iter().map(|row| [batch, head, row]).collect();
    let [firsts, repeats] = problem.mask_grad_entries().firsts_and_repeats();
    let entry = |kept, at| if batches > 1 { (firsts.offset(kept) + repeats.offset(at)) as u32 } else { kept };
    let sources = |&[batch, head, row]: &Row| {
        (0..terms as u32).map(move |at| {
            [entry(batch, at / queries / heads), head + at / queries % heads, row + at % queries]
        })
    };
    let sources = rows.iter().flat_map(sources).collect();
    (rows, sources)
}

/// The edges of a length and of common tiles, and others at random.
fn positions(length: u32, random: &mut Rng) -> BTreeSet<u32> {
    let Some(last) = length.checked_sub(1) else { return BTreeSet::new() };
    let last_tile = last / 64 * 64;
    let edges = [0, 1, 63, 64, 127, 128, 191, 192, last_tile.saturating_sub(1), last_tile, last];
    edges.into_iter().chain((0..21).map(|_| random.u32(..length))).filter(|&at| at < length).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::workload::suite;

    #[test]
    fn a_packed_sample_has_the_ends_of_the_longest_and_the_shortest_sequence() {
        let lengths = [[700; 20].as_slice(), &[3, 0, 9000], &[700; 20]].concat();
        let text = format!("[[problem]]\nheads = 2\nhead_dim = 8\nlengths = {lengths:?}");
        let inputs = Inputs::of_workload(&suite::parse(text.as_bytes(), "mine").unwrap()[0], 0).unwrap();
        let (queries, keys) = (queries(&inputs), keys(&inputs));
        for row in [13_999, 14_000, 14_002, 14_003, 23_002, 23_003] {
            assert!(queries.contains(&[0, 1, row]) && keys.contains(&row), "{row}");
        }
        assert!(queries.len() < 500 && keys.is_sorted());
    }
}

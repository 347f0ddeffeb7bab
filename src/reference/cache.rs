//! Queries, keys and values as attention meets them. On a cache, they are found through pages, appended and turned.

use super::{Elements, Row, Sequence, Sequences};
use crate::problem::{Operand, Problem};

impl Sequence {
    /// The page and the row of one of its keys on a cache, unless that page is outside.
    pub fn place_of(&self, problem: &Problem, elements: &impl Elements, key: u32) -> Option<[u32; 2]> {
        let ([pages, _, page_keys, _], place) = (problem.k.sizes, self.first_place + key - self.keys.start);
        let page = problem.layout(Operand::PageTable).map_or(self.index, |table| {
            elements.integer(Operand::PageTable, self.index * table.sizes[3] + place / page_keys) as u32
        });
        (page < pages).then_some([page, place % page_keys])
    }

    /// Which of the new keys that is, counted from its own first.
    pub fn as_new(&self, key: u32) -> Option<u32> {
        (key + self.new_keys.len() as u32).checked_sub(self.keys.end)
    }
}

/// A row of K or of V, for one of the sequence's keys. It is NaN on a page outside the cache.
pub fn key_row(
    problem: &Problem,
    elements: &impl Elements,
    sequence: &Sequence,
    of: Operand,
    row: Row,
) -> Vec<f32> {
    let ([_, head, key], dim) = (row, problem.tensor(of).sizes[3]);
    if !problem.is_on_cache() {
        return elements.row(of, row, 0..dim);
    }
    match (sequence.place_of(problem, elements, key), sequence.as_new(key)) {
        (None, _) => vec![f32::NAN; dim as usize],
        (Some([page, place]), None) => elements.row(of, [page, head, place], 0..dim),
        (Some(_), Some(nth)) => new_row(problem, elements, sequence, of, [head, nth]),
    }
}

/// Every row that the call writes into K or V.
pub fn appended_rows(problem: &Problem, elements: &impl Elements, of: Operand) -> Vec<(Row, Vec<f32>)> {
    let mut rows = Vec::new();
    for batch in 0..problem.batch() {
        for sequence in Sequences::of(problem, elements, batch).unwrap_or_default().iter() {
            let new = sequence.keys.clone().filter_map(|key| {
                sequence.as_new(key).and_then(|nth| Some((nth, sequence.place_of(problem, elements, key)?)))
            });
            for (nth, [page, place]) in new {
                let of_head =
                    |head| ([page, head, place], new_row(problem, elements, sequence, of, [head, nth]));
                rows.extend((0..problem.tensor(of).sizes[1]).map(of_head));
            }
        }
    }
    rows
}

/// With its latent part behind it.
pub fn query_row(
    problem: &Problem,
    elements: &impl Elements,
    sequence: Option<&Sequence>,
    row: Row,
) -> Vec<f32> {
    let mut query = elements.row(Operand::Q, row, 0..problem.head_dim());
    if let Some(sequence) = sequence.filter(|_| problem.options.rotary.is_some()) {
        let nth = if problem.rules.differ_by_query() { row[2] - sequence.queries.start } else { 0 };
        turn(problem, elements, sequence, nth, &mut query);
        query.iter_mut().for_each(|it| *it = elements.stored(problem.dtype(), *it));
    }
    if problem.is_latent() {
        query.extend(elements.row(Operand::QLatent, row, 0..problem.head_dim_v()));
    }
    query
}

fn new_row(
    problem: &Problem,
    elements: &impl Elements,
    sequence: &Sequence,
    of: Operand,
    [head, nth]: [u32; 2],
) -> Vec<f32> {
    let (source, scales, scale) = match of {
        Operand::K => (Operand::NewK, Operand::KScales, problem.k_scale()),
        _ => (Operand::NewV, Operand::VScales, problem.v_scale()),
    };
    let [entries, _, _, dim] = problem.tensor(source).sizes;
    let mut row =
        elements.row(source, [sequence.index % entries, head, sequence.new_keys.start + nth], 0..dim);
    if of == Operand::K {
        turn(problem, elements, sequence, nth, &mut row);
    }
    let on_device =
        problem.layout(scales).map_or(1.0, |_| elements.row(scales, [sequence.index, head, 0], 0..1)[0]);
    row.into_iter().map(|it| elements.stored(problem.k.dtype, it / (scale * on_device))).collect()
}

/// As the `nth` new key is turned. It rounds as the kernel does, so that the cache can be compared bit for bit.
fn turn(problem: &Problem, elements: &impl Elements, sequence: &Sequence, nth: u32, row: &mut [f32]) {
    let Some([positions, dims]) = problem.options.rotary else { return };
    let start = if problem.options.rotary_positions { Operand::RotaryPositions } else { Operand::KeyLengths };
    let position = i64::from(elements.integer(start, sequence.index)) + i64::from(nth);
    if !(0..positions as i64).contains(&position) {
        return row[..dims].fill(f32::NAN);
    }
    let [cosines, sines] = [Operand::RotaryCos, Operand::RotarySin]
        .map(|it| elements.row(it, [0, 0, position as u32], 0..dims as u32 / 2));
    for (pair, (cosine, sine)) in cosines.into_iter().zip(sines).enumerate() {
        let [first, second] = if problem.options.rotary_interleaved {
            [2 * pair, 2 * pair + 1]
        } else {
            [pair, pair + dims / 2]
        };
        let [x, y] = [row[first], row[second]];
        (row[first], row[second]) = (x.mul_add(cosine, -y * sine), y.mul_add(cosine, x * sine));
    }
}

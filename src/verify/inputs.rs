//! Seeded contents for a problem's tensors.

use std::{collections::BTreeMap, ops::Range};

use super::{
    cache,
    tensor::{HostTensor, POISON, lowest, stored},
};
use crate::{
    error::Result,
    problem::{DType, Layout, OPEN, Operand, Problem, Use},
    reference::{Elements, Row},
    workload::{Fill, MaskTensor, Pattern, Workload},
};

/// Lengths and offsets.
pub type Integers = BTreeMap<Operand, Vec<i32>>;

/// Everything that a call reads, but for what a [forward call](Self::forward) leaves a backward one.
#[derive(Clone, Debug)]
pub struct Inputs {
    pub problem: Problem,
    /// An optional one may be missing.
    pub tensors: BTreeMap<Operand, HostTensor>,
    /// What a scan or a scheduler wrote, where the problem is prepared.
    pub prepared: Option<(Operand, Vec<u8>)>,
}

/// One buffer of a call, and what it holds beforehand.
#[derive(Clone, Copy, Debug)]
pub struct Contents<'a> {
    pub operand: Operand,
    pub bytes: u64,
    /// Repeated to fill the buffer.
    pub period: &'a [u8],
    /// Written over that, by where they start.
    pub patches: &'a BTreeMap<u64, Vec<u8>>,
    /// How far past a multiple of 16 its address must be, to be no better aligned than promised.
    pub misalignment: u32,
    pub writer: Writer,
    /// Whether the call writes some rows of what the host has filled.
    pub is_appended_to: bool,
}

/// Who fills a buffer. One that the host does not fill starts as poison.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writer {
    Host,
    /// The forward call before a backward one.
    Forward,
    Call,
}

/// The tensors that a call writes, but for the statistics and the log-sum-exp.
pub fn written(problem: &Problem) -> impl Iterator<Item = (Operand, Layout)> {
    let is_wanted =
        |it: Operand| writer(problem, it) == Writer::Call && !matches!(it, Operand::Stats | Operand::Lse);
    problem.layouts().filter(move |&(it, _)| is_wanted(it)).map(|(it, &layout)| (it, layout))
}

/// The tensors that the host must fill.
pub fn needed(problem: &Problem) -> impl Iterator<Item = (Operand, Layout)> {
    let is_needed =
        |it: Operand| writer(problem, it) == Writer::Host && !it.spec().is_optional(&problem.options);
    problem.layouts().filter(move |&(it, _)| is_needed(it)).map(|(it, &layout)| (it, layout))
}

fn writer(problem: &Problem, operand: Operand) -> Writer {
    match (operand.spec().use_in(&problem.options), operand.spec().forward) {
        (Use::Write, _) => Writer::Call,
        (_, Use::Write) => Writer::Forward,
        _ => Writer::Host,
    }
}

/// A tensor's usual element, from a standard normal number.
pub fn usual_element(operand: Operand, layout: &Layout, normal: f32) -> f32 {
    match operand {
        // Models have slopes from 1/2 to 1/256.
        Operand::AlibiSlopes => (2.0 * normal - 4.5).clamp(-8.0, -1.0).exp2(),
        Operand::RotaryCos | Operand::RotarySin => normal.sin(),
        _ if layout.dtype == DType::Bool => f32::from(normal > 0.0),
        // As indices, some count from the end.
        _ if matches!(layout.dtype, DType::I32 | DType::I64) => (3.0 * normal).round(),
        _ => normal,
    }
}

fn is_length(operand: Operand, layout: &Layout) -> bool {
    layout.dtype == DType::I32 && !operand.spec().is_of_functions
}

/// For the integers that functions read. A block mask leaves all to the mask function, and a table rises in a dozen
/// steps, as the numbers of documents do.
fn usual_integers(operand: Operand, layout: Layout) -> Option<HostTensor> {
    let [.., columns] = layout.sizes;
    let element = |[.., column]: [u32; 4]| match operand {
        Operand::PartialCounts => OPEN as f32,
        Operand::FullCounts => 0.0,
        Operand::PartialBlocks | Operand::FullBlocks => column as f32,
        _ => (12.0 * column as f32 / columns as f32).floor(),
    };
    matches!(layout.dtype, DType::I32 | DType::I64).then(|| HostTensor::from_fn(layout, element))
}

impl Inputs {
    /// `floats` makes every tensor but the lengths, offsets and pages. Those of `integers` are repeated as needed.
    pub fn new(
        problem: &Problem,
        seed: u64,
        integers: &Integers,
        floats: impl Fn(Operand, Layout) -> HostTensor,
    ) -> Self {
        let tensor = |(operand, layout): (Operand, Layout)| {
            let bytes = match operand {
                Operand::Seed => {
                    let mut random = fastrand::Rng::with_seed(seed);
                    bytemuck::bytes_of(&[random.u64(..), random.u64(..)]).to_vec()
                }
                _ if is_length(operand, &layout) => {
                    return (operand, HostTensor::of_integers(layout, &integers[&operand]));
                }
                _ => return (operand, floats(operand, layout)),
            };
            (operand, HostTensor::from_bytes(layout, bytes))
        };
        Self { problem: *problem, tensors: needed(problem).map(tensor).collect(), prepared: None }
    }

    /// Cheap at any size: normal values, a random mask, and key lengths from a quarter to all. A packed batch has
    /// sequences of equal lengths, all of which are used.
    pub fn random(problem: &Problem, seed: u64) -> Self {
        Self::random_with(problem, seed, Integers::new())
    }

    /// Like [`random`](Self::random), with these lengths or offsets in place of its own.
    pub fn random_with(problem: &Problem, seed: u64, mut integers: Integers) -> Self {
        if problem.is_on_cache() {
            cache::add_usual_integers(problem, seed, &mut integers);
        }
        for (operand, layout) in needed(problem).filter(|(operand, layout)| is_length(*operand, layout)) {
            let (count, [len_q, len_k]) = (layout.sizes[0], problem.mean_lengths());
            let usual = |index: u32| match operand {
                Operand::QueryOffsets => (index * len_q).min(problem.len_q()),
                Operand::KeyOffsets => (index * len_k).min(problem.len_k()),
                _ if problem.is_packed() => OPEN,
                _ => padded_length(index, count, problem.len_k()),
            };
            integers.entry(operand).or_insert_with(|| (0..count).map(|index| usual(index) as i32).collect());
        }
        Self::new(problem, seed, &integers, |operand, layout| {
            let noise = Noise::new(seed, operand);
            usual_integers(operand, layout).unwrap_or_else(|| {
                HostTensor::repeating(layout, |at| usual_element(operand, &layout, noise.normal(at)))
            })
        })
    }

    /// The inputs of the [forward call](forward_of) that comes before a backward one.
    pub fn forward(&self) -> Self {
        self.for_problem(forward_of(&self.problem).expect("the output of a tested call can be written"))
    }

    /// Those of the same tensors that another problem has.
    pub fn for_problem(&self, problem: Problem) -> Self {
        let mut inputs = Self { problem, ..self.clone() };
        inputs.tensors.retain(|&operand, _| problem.layout(operand).is_some());
        inputs
    }

    /// Like [`random`](Self::random), with the workload's own mask and lengths.
    pub fn of_workload(workload: &Workload, seed: u64) -> Result<Self> {
        let (problem, sequences) = (workload.problem()?, workload.sequences());
        let offsets = [(Operand::QueryOffsets, 0), (Operand::KeyOffsets, 1)].map(|(operand, axis)| {
            let mut offsets = vec![0];
            sequences.iter().for_each(|it| offsets.push(offsets[offsets.len() - 1] + it[axis] as i32));
            (operand, offsets)
        });
        let mut integers = Integers::from(offsets);
        if problem.is_on_cache() {
            integers.insert(Operand::KeyLengths, cache::stored_lengths(&problem, &sequences));
        }
        let mut inputs = Self::random_with(&problem, seed, integers);
        if let Some((tensor, layout)) = workload.mask.tensor.zip(inputs.problem.mask) {
            inputs
                .tensors
                .insert(Operand::Mask, generated_mask(tensor, layout, Noise::new(seed, Operand::Mask)));
        }
        Ok(inputs)
    }

    /// Every buffer of a call. Those that it writes on request are there only `with_stats`.
    pub fn buffers(&self, workspace_bytes: u64, with_stats: bool) -> Vec<Contents<'_>> {
        static NO_PATCHES: BTreeMap<u64, Vec<u8>> = BTreeMap::new();
        let poisoned = |operand: Operand, bytes, writer| Contents {
            operand,
            bytes,
            period: &[POISON],
            patches: &NO_PATCHES,
            misalignment: 0,
            writer,
            is_appended_to: operand.spec().is_appended_to(&self.problem.options),
        };
        let laid_out = |(operand, layout): (Operand, &Layout)| {
            let blank = poisoned(operand, layout.span_bytes(), writer(&self.problem, operand));
            let blank = Contents { misalignment: layout.alignment % 16, ..blank };
            if blank.writer != Writer::Host {
                return (with_stats || !operand.spec().is_optional(&self.problem.options)).then_some(blank);
            }
            self.tensors.get(&operand).map(|it| Contents {
                period: it.period(),
                patches: it.patches(),
                ..blank
            })
        };
        let prepared = self.prepared.iter().map(|(operand, period)| Contents {
            period,
            ..poisoned(*operand, period.len() as u64, Writer::Host)
        });
        let workspace = poisoned(Operand::Workspace, workspace_bytes, Writer::Call);
        self.problem.layouts().filter_map(laid_out).chain(prepared).chain([workspace]).collect()
    }
}

/// The least that leaves a backward problem its output and statistics.
pub fn forward_of(problem: &Problem) -> Result<Problem> {
    problem.changed(|it| (it.backward, it.weights, it.max_scores) = (false, None, false))
}

/// From a quarter of the keys in the first batch entry to all in the last.
fn padded_length(batch: u32, batches: u32, keys: u32) -> u32 {
    let padding = u64::from(keys - keys / 4) * u64::from(batches - 1 - batch) / u64::from(batches.max(2) - 1);
    keys - padding as u32
}

/// A generated mask's element, from its index and a standard normal number.
pub fn mask_element(tensor: MaskTensor, layout: Layout) -> impl Fn([u32; 4], f32) -> f32 + Send + Sync {
    let [batches, _, len_q, len_k] = layout.sizes;
    let (visible, hidden) = match tensor.fill {
        Fill::Boolean => (1.0, 0.0),
        Fill::Additive => (0.0, f32::NEG_INFINITY),
        Fill::Min => (0.0, lowest(layout.dtype)),
    };
    let first_key = |query: u32| match tensor.pattern {
        Pattern::Window(width) => (query + 1).saturating_sub(width),
        Pattern::Documents(count) => {
            // Document `n` starts at the share `(n / count)^1.5` of the keys.
            let (count, keys) = (f64::from(count), f64::from(len_k));
            let document = ((f64::from(query) / keys).powf(2.0 / 3.0) * count).floor().min(count - 1.0);
            (((document / count).powf(1.5) * keys).ceil() as u32).min(query)
        }
        _ => 0,
    };
    let first_keys: Vec<_> = (0..len_q).map(first_key).collect();
    move |[batch, _, query, key], normal| {
        let is_visible = match tensor.pattern {
            Pattern::Bias => return normal,
            Pattern::AllTrue => true,
            Pattern::Random => normal > 0.0,
            Pattern::Padding => key < padded_length(batch, batches, len_k),
            Pattern::Causal | Pattern::Window(_) | Pattern::Documents(_) => {
                (first_keys[query as usize]..=query).contains(&key)
            }
        };
        if is_visible { visible } else { hidden }
    }
}

fn generated_mask(tensor: MaskTensor, layout: Layout, noise: Noise) -> HostTensor {
    let element = mask_element(tensor, layout);
    match tensor.pattern {
        Pattern::AllTrue | Pattern::Random | Pattern::Bias => {
            HostTensor::repeating(layout, |at| element([0; 4], noise.normal(at)))
        }
        _ => HostTensor::from_fn(layout, |index| element(index, 0.0)),
    }
}

impl Elements for Inputs {
    fn row(&self, operand: Operand, row: Row, columns: Range<u32>) -> Vec<f32> {
        self.tensors.get(&operand).map_or_else(Vec::new, |tensor| tensor.columns(row, columns))
    }

    fn integer(&self, operand: Operand, index: u32) -> i32 {
        self.tensors[&operand].integer(index)
    }

    fn stored(&self, dtype: DType, value: f32) -> f32 {
        stored(dtype, value)
    }

    fn seed(&self) -> [u64; 2] {
        self.tensors.get(&Operand::Seed).map_or([0; 2], |it| bytemuck::pod_read_unaligned(it.period()))
    }
}

/// Random numbers that depend only on a seed and a position, so any order of asking gives the same.
#[derive(Clone, Copy, Debug)]
pub struct Noise(u64);

impl Noise {
    pub fn new(seed: u64, operand: Operand) -> Self {
        Self(fastrand::Rng::with_seed(seed.wrapping_mul(8) + operand as u64).u64(..))
    }

    /// A position for an element, whatever the tensor's strides.
    pub fn position(index: [u32; 4]) -> u64 {
        index
            .into_iter()
            .fold(0_u64, |position, index| position.wrapping_mul(1_000_003).wrapping_add(index.into()))
    }

    pub fn normal(self, position: u64) -> f32 {
        let mut random = self.at(position);
        (-2.0 * (1.0 - random.f32()).ln()).sqrt() * (std::f32::consts::TAU * random.f32()).cos()
    }

    fn at(self, position: u64) -> fastrand::Rng {
        // The generator mixes neighbouring seeds poorly in its first output.
        fastrand::Rng::with_seed(self.0 ^ position.wrapping_mul(0x9e37_79b9_7f4a_7c15)).fork()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::workload::Outline;

    #[test]
    fn workloads_get_their_mask_patterns() {
        let row = |mask: &str, row| {
            let workload = Outline { mask: mask.parse().unwrap(), ..Outline::new(DType::F16, [2, 3, 8, 8]) };
            Inputs::of_workload(&workload.into(), 0).unwrap().row(Operand::Mask, row, 0..6)
        };
        assert_eq!(row("window-tensor:2", [1, 2, 3]), [0.0, 0.0, 1.0, 1.0, 0.0, 0.0]);
        assert_eq!(row("documents:2", [0, 0, 2]), [1.0, 1.0, 1.0, 0.0, 0.0, 0.0]);
        assert_eq!(row("documents:2", [0, 0, 4]), [0.0, 0.0, 0.0, 1.0, 1.0, 0.0]);
        assert_eq!(row("padding:min", [0, 1, 7])[1..3], [0.0, -65504.0]);
        assert_eq!(row("padding:additive", [1, 1, 7]), [0.0; 6]);
    }

    #[test]
    fn the_noise_is_standard_normal_and_uncorrelated() {
        let draw = |operand| (0..40_000).map(move |at| f64::from(Noise::new(7, operand).normal(at)));
        let mean = |values: Vec<f64>| values.iter().sum::<f64>() / values.len() as f64;
        assert!(mean(draw(Operand::Q).collect()).abs() < 0.02);
        assert!((mean(draw(Operand::Q).map(|x| x * x).collect()) - 1.0).abs() < 0.03);
        for (other, lag) in [(Operand::K, 0), (Operand::Q, 1)] {
            assert!(
                mean(draw(Operand::Q).zip(draw(other).skip(lag)).map(|(x, y)| x * y).collect()).abs() < 0.02
            );
        }
    }
}

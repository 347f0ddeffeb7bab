//! Seeded contents for a problem's tensors.

use std::{collections::BTreeMap, ops::Range};

use super::tensor::{HostTensor, POISON, lowest};
use crate::{
    error::Result,
    plan::Role,
    problem::{DType, Layout, Operand, Problem},
    reference::{Elements, Row},
    workload::{Fill, MaskTensor, Pattern, Workload},
};

/// Everything that a call reads, but for what a [forward call](Self::forward) leaves a backward one.
#[derive(Clone, Debug)]
pub struct Inputs {
    pub problem: Problem,
    pub q: HostTensor,
    pub k: HostTensor,
    pub v: HostTensor,
    pub mask: Option<HostTensor>,
    /// What a scan wrote, where the mask is prepared.
    pub mask_summary: Option<Vec<u8>>,
    /// One for each batch entry, where the problem has that rule.
    pub key_lengths: Option<Vec<i32>>,
    /// The seed and offset of dropout.
    pub seed: [u64; 2],
    pub out_grad: Option<HostTensor>,
    pub weights_grad: Option<HostTensor>,
    /// With one column. A backward call may do without.
    pub lse_grad: Option<HostTensor>,
}

/// One buffer of a call, and what it holds beforehand.
#[derive(Clone, Copy, Debug)]
pub struct Contents<'a> {
    pub role: Role,
    pub bytes: u64,
    /// Repeated to fill the buffer.
    pub period: &'a [u8],
    /// Written over that, by where they start.
    pub patches: &'a BTreeMap<u64, Vec<u8>>,
    /// How far past a multiple of 16 its address must be, to be no better aligned than promised.
    pub misalignment: u32,
    pub writer: Writer,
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
pub fn written(problem: &Problem) -> impl Iterator<Item = (Role, Layout)> {
    let out = problem.backward.is_none().then_some((Role::Out, problem.out));
    let others = [
        (Role::Weights, Operand::Weights),
        (Role::QGrad, Operand::QGrad),
        (Role::KGrad, Operand::KGrad),
        (Role::VGrad, Operand::VGrad),
        (Role::MaskGrad, Operand::MaskGrad),
    ];
    out.into_iter().chain(others.into_iter().filter_map(|(role, it)| Some((role, *problem.layout(it)?))))
}

impl Inputs {
    /// Cheap at any size: normal values, a random mask, and key lengths from a quarter to all.
    pub fn random(problem: &Problem, seed: u64) -> Self {
        let noise = |operand| Noise::new(seed, operand);
        let normal = |operand, layout| HostTensor::repeating(layout, |at| noise(operand).normal(at));
        let mask = |layout: Layout| match layout.dtype {
            DType::Bool => {
                HostTensor::repeating(layout, |at| f32::from(noise(Operand::Mask).chance(at, 0.5)))
            }
            _ => normal(Operand::Mask, layout),
        };
        let optional = |operand| problem.layout(operand).map(|&layout| normal(operand, layout));
        let key_length = |batch| padded_length(batch, problem.batch(), problem.len_k()) as i32;
        Self {
            problem: *problem,
            q: normal(Operand::Q, problem.q),
            k: normal(Operand::K, problem.k),
            v: normal(Operand::V, problem.v),
            mask: problem.mask.map(mask),
            mask_summary: None,
            key_lengths: problem.rules.key_lengths.then(|| (0..problem.batch()).map(key_length).collect()),
            seed: dropout_seed(seed),
            out_grad: optional(Operand::OutGrad),
            weights_grad: optional(Operand::WeightsGrad),
            lse_grad: None,
        }
    }

    /// The inputs of the forward call that comes before a backward one.
    pub fn forward(&self) -> Self {
        let problem = Problem { backward: None, ..self.problem };
        Self { problem, out_grad: None, weights_grad: None, lse_grad: None, ..self.clone() }
    }

    /// Like [`random`](Self::random), with the workload's own mask.
    pub fn of_workload(workload: &Workload, seed: u64) -> Result<Self> {
        let mut inputs = Self::random(&workload.problem()?, seed);
        let generate = |(tensor, layout)| generated_mask(tensor, layout, Noise::new(seed, Operand::Mask));
        inputs.mask = workload.mask.tensor.zip(inputs.problem.mask).map(generate);
        Ok(inputs)
    }

    /// Every buffer of a call. A forward call gets those of the statistics and the log-sum-exp only
    /// `with_stats`, or where it needs them.
    pub fn buffers(&self, workspace_bytes: u64, with_stats: bool) -> Vec<Contents<'_>> {
        static NO_PATCHES: BTreeMap<u64, Vec<u8>> = BTreeMap::new();
        let problem = &self.problem;
        let given = |role, period| Contents {
            role,
            bytes: <[u8]>::len(period) as u64,
            period,
            patches: &NO_PATCHES,
            misalignment: 0,
            writer: Writer::Host,
        };
        let poisoned = |role, bytes, writer| Contents { bytes, writer, ..given(role, &[POISON]) };
        let laid_out = |layout: &Layout, contents| Contents {
            bytes: layout.span_bytes(),
            misalignment: layout.alignment % 16,
            ..contents
        };
        let tensors = [
            (Role::Q, Some(&self.q)),
            (Role::K, Some(&self.k)),
            (Role::V, Some(&self.v)),
            (Role::Mask, self.mask.as_ref()),
            (Role::OutGrad, self.out_grad.as_ref()),
            (Role::WeightsGrad, self.weights_grad.as_ref()),
            (Role::LseGrad, self.lse_grad.as_ref()),
        ];
        let tensors = tensors.into_iter().filter_map(|(role, tensor)| Some((role, tensor?)));
        let mut buffers: Vec<_> = tensors
            .map(|(role, it)| {
                laid_out(it.layout(), Contents { patches: it.patches(), ..given(role, it.period()) })
            })
            .collect();
        buffers.extend(self.mask_summary.iter().map(|summary| given(Role::MaskSummary, summary)));
        buffers.extend(self.key_lengths.iter().map(|it| given(Role::KeyLengths, bytemuck::cast_slice(it))));
        buffers.extend((problem.dropout > 0.0).then(|| given(Role::Seed, bytemuck::cast_slice(&self.seed))));

        buffers.extend(written(problem).map(|(role, it)| laid_out(&it, poisoned(role, 0, Writer::Call))));
        buffers.push(poisoned(Role::Workspace, workspace_bytes, Writer::Call));
        let stats = |writer| poisoned(Role::Stats, problem.stats_bytes(), writer);
        if problem.backward.is_some() {
            let out = laid_out(&problem.out, poisoned(Role::Out, 0, Writer::Forward));
            buffers.extend([out, stats(Writer::Forward)]);
        } else {
            buffers.extend((with_stats || problem.weights.is_some()).then(|| stats(Writer::Call)));
            buffers.extend(with_stats.then(|| poisoned(Role::Lse, 4 * problem.rows(), Writer::Call)));
        }
        buffers
    }

    /// `None` for what a call writes, and for what the problem lacks.
    pub fn tensor(&self, operand: Operand) -> Option<&HostTensor> {
        match operand {
            Operand::Q => Some(&self.q),
            Operand::K => Some(&self.k),
            Operand::V => Some(&self.v),
            Operand::Mask => self.mask.as_ref(),
            Operand::OutGrad => self.out_grad.as_ref(),
            Operand::WeightsGrad => self.weights_grad.as_ref(),
            _ => None,
        }
    }
}

/// With bits in both halves of both words.
pub fn dropout_seed(seed: u64) -> [u64; 2] {
    let mut random = fastrand::Rng::with_seed(seed);
    [random.u64(..), random.u64(..)]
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
        self.tensor(operand).map_or_else(Vec::new, |tensor| tensor.columns(row, columns))
    }

    fn key_length(&self, batch: u32) -> i32 {
        self.key_lengths.as_ref().map_or(i32::MAX, |lengths| lengths[batch as usize])
    }

    fn seed(&self) -> [u64; 2] {
        self.seed
    }

    fn lse_grad(&self, row: Row) -> f32 {
        self.lse_grad.as_ref().map_or(0.0, |tensor| tensor.row(row, 1)[0])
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

    pub fn chance(self, position: u64, probability: f32) -> bool {
        self.at(position).f32() < probability
    }

    fn at(self, position: u64) -> fastrand::Rng {
        // The generator mixes neighbouring seeds poorly in its first output.
        fastrand::Rng::with_seed(self.0 ^ position.wrapping_mul(0x9e37_79b9_7f4a_7c15)).fork()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn workloads_get_their_mask_patterns() {
        let row = |mask: &str, row| {
            let workload =
                Workload { mask: mask.parse().unwrap(), ..Workload::new(DType::F16, [2, 3, 8, 8]) };
            Inputs::of_workload(&workload, 0).unwrap().row(Operand::Mask, row, 0..6)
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

//! Under invariance, no way of serving a sequence changes a bit of what the whole sequence gives.

use std::ops::Range;

use super::{
    case::{Case, Storage},
    inputs::Noise,
    run::{Backend, Run, Runner, Stop},
    tensor::row_bytes,
};
use crate::{
    arch::Arch,
    error::Result,
    kernels::{self, Config},
    problem::{Causal, DType, Operand, Problem, ProblemBuilder},
};

/// What may decide a row's bits, beside the architecture.
#[derive(Clone, Copy, Debug)]
struct Model {
    name: &'static str,
    dtype: DType,
    dims: [usize; 2],
    options: fn(ProblemBuilder) -> ProblemBuilder,
}

const PLAIN: Model = Model { name: "plain", dtype: DType::Bf16, dims: [64, 64], options: |it| it };
/// The first few are enough to reach every path of both kernels.
const MODELS: [Model; 10] = [
    PLAIN,
    Model { name: "window_sinks", options: |it| it.window(700, 0).sinks(), ..PLAIN },
    Model { name: "fp16_softcap_d24", dtype: DType::F16, dims: [24, 24], options: |it| it.softcap(20.0) },
    Model { name: "window_d20", dims: [20, 20], options: |it| it.window(1100, 0).sinks(), ..PLAIN },
    Model { name: "d128", dims: [128, 128], ..PLAIN },
    Model { name: "fp16_d128", dtype: DType::F16, dims: [128, 128], ..PLAIN },
    Model { name: "d256_softcap", dims: [256, 256], options: |it| it.softcap(50.0).window(1023, 0), ..PLAIN },
    Model { name: "d192_128_chunks", dims: [192, 128], options: |it| it.chunk(900), ..PLAIN },
    Model { name: "alibi_d80", dims: [80, 80], options: |it| it.alibi().scale(-0.2), ..PLAIN },
    Model { name: "d512", dims: [512, 512], ..PLAIN },
];
const QUICK_MODELS: usize = 4;

#[derive(Clone, Copy, Debug)]
enum Form {
    Rectangular,
    Misaligned,
    KeyLengths,
    Packed,
    /// On pages of so many keys, or with 0 contiguous.
    Cache(u32),
}

/// One call. Each of its sequences is some queries of the whole sequence, with all keys up to their last.
#[derive(Clone, Debug)]
struct Serving {
    form: Form,
    pieces: Vec<Range<u32>>,
    /// Of the whole's query heads: whole groups, or a part of one.
    heads: Range<u32>,
    sm_count: u32,
    /// The lengths that its schedule was made for are these times the real ones.
    planned_for: Option<i32>,
    /// Its place among the tuner's candidates.
    candidate: usize,
}

/// A model, a sequence drawn for it, and ways to serve that.
#[derive(Clone, Debug)]
pub struct Invariance {
    model: Model,
    arch: Arch,
    seed: u64,
    length: u32,
    /// Query heads, and how many of them share K and V.
    heads: [u32; 2],
    servings: Vec<Serving>,
}

/// Gives numbers below a bound.
struct Draws(blake3::OutputReader);

impl Draws {
    fn below(&mut self, bound: u32) -> u32 {
        let mut bytes = [0; 4];
        self.0.fill(&mut bytes);
        u32::from_le_bytes(bytes) % bound
    }

    fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u32) as usize]
    }

    /// Often at the edge of a block or a stretch.
    fn piece(&mut self, length: u32, most_queries: u32) -> Range<u32> {
        let anywhere = 1 + self.below(length);
        let near_edge = anywhere.next_multiple_of(self.one_of(&[128, 512])) + self.below(3) - 1;
        let end = self.one_of(&[anywhere, near_edge, length, 1 + anywhere % 90]).min(length);
        end.saturating_sub(1 + self.below(most_queries))..end
    }
}

impl Invariance {
    /// `is_thorough` has more models, longer sequences and more calls than a simulator has time for.
    pub fn all(arch: Arch, seed: u64, is_thorough: bool) -> Vec<Self> {
        let models = &MODELS[..if is_thorough { MODELS.len() } else { QUICK_MODELS }];
        models.iter().map(|&model| Self::drawn(model, arch, seed, is_thorough)).collect()
    }

    fn drawn(model: Model, arch: Arch, seed: u64, is_thorough: bool) -> Self {
        let draws = &mut Draws(
            blake3::Hasher::new().update(format!("{seed}{}", model.name).as_bytes()).finalize_xof(),
        );
        let is_long = is_thorough && model.dims[0] <= 128;
        let length = if is_long { 9000 } else { 2100 } + draws.below(if is_thorough { 3000 } else { 200 });
        let group = if is_thorough { draws.one_of(&[2, 3, 4]) } else { 2 };
        let heads = if is_thorough { 2 * group } else { group };
        let forms = [Form::Rectangular, Form::Misaligned, Form::KeyLengths, Form::Packed];
        let forms = forms.into_iter().chain([0, 1, 16, 16, 96].map(Form::Cache));
        let serving = |form| {
            let (count, most_queries) = (draws.one_of(&[1, 2, 5]), draws.one_of(&[1, 5, 300]));
            let mut pieces: Vec<_> = (0..count).map(|_| draws.piece(length, most_queries)).collect();
            let queries = pieces.iter().map(|it| it.len() as u32).min().unwrap_or(1);
            match form {
                Form::Rectangular | Form::Misaligned => pieces = vec![pieces[0].clone(); count.min(2)],
                Form::KeyLengths => pieces.iter_mut().for_each(|it| it.start = it.end - queries),
                _ => {}
            }
            let one = draws.below(heads);
            let shards = [0..heads, heads - group..heads, one..one + 1];
            Serving {
                form,
                pieces,
                heads: shards[draws.below(3) as usize].clone(),
                sm_count: draws.one_of(&[1, 5, 24, if is_thorough { 132 } else { 40 }]),
                planned_for: draws.one_of(&[None, None, Some(0), Some(1), Some(3)]),
                candidate: (draws.below(2) * draws.below(1000)) as usize,
            }
        };
        // Chance may leave no sequence with a job for each stretch.
        let spread = Serving {
            form: Form::Cache(16),
            pieces: Vec::from_iter(Some(length - 16..length)),
            heads: 0..group,
            sm_count: 132,
            planned_for: None,
            candidate: 0,
        };
        let servings =
            forms.cycle().take(if is_thorough { 18 } else { 9 }).map(serving).chain([spread]).collect();
        Self { model, arch, seed, length, heads: [heads, group], servings }
    }

    pub fn name(&self) -> String {
        format!("invariance::{}::{}", self.arch, self.model.name)
    }

    pub fn run(&self, backend: &dyn Backend) -> Result<(), Stop> {
        let whole = Serving {
            form: Form::Rectangular,
            pieces: Vec::from_iter(Some(0..self.length)),
            heads: 0..self.heads[0],
            sm_count: 3,
            planned_for: None,
            candidate: 0,
        };
        let wanted = self.results(&whole, backend)?;
        for serving in &self.servings {
            let got = self.results(serving, backend).map_err(|stop| stop.during(&format!("{serving:?}")))?;
            for (index, piece) in serving.pieces.iter().enumerate() {
                for (head, query) in
                    serving.heads.clone().flat_map(|head| piece.clone().map(move |it| (head, it)))
                {
                    let [batch, row] = serving.place(index, query);
                    if got.row([batch, head - serving.heads.start, row]) != wanted.row([0, head, query]) {
                        return Err(Stop::Failed(format!(
                            "query {query} of head {head} has other bits in {serving:?}\n  config: {}\n  the whole's: {}\n  SDPA_TUNE_TEST_SEED={}",
                            got.config, wanted.config, self.seed
                        )));
                    }
                }
            }
        }
        Ok(())
    }

    fn results(&self, serving: &Serving, backend: &dyn Backend) -> Result<Results, Stop> {
        let case = self.case(serving);
        let (mut inputs, target) = (case.inputs()?, case.target(self.arch));
        let mut candidates = kernels::candidates(&inputs.problem, &target)?;
        let config = candidates.swap_remove(serving.candidate % candidates.len());
        if let Some(factor) = serving.planned_for.filter(|_| inputs.problem.is_on_cache()) {
            let lengths: Vec<_> = serving.pieces.iter().map(|it| factor * it.end as i32).collect();
            let planned = Runner { backend, config: &config, target }
                .prepared(&case.with_key_lengths(&lengths).inputs()?)?;
            (inputs.problem, inputs.prepared) = (planned.problem, planned.prepared);
        }
        let (problem, program) = (inputs.problem, &kernels::program(&inputs.problem, &config, &target)?);
        let fetch = &RESULTS.map(|it| (it, 0..problem.tensor(it).span_bytes()));
        let spans = backend.run(&Run {
            forward: None,
            program,
            inputs: &inputs,
            with_stats: true,
            seed: 0,
            fetch,
        })?;
        Ok(Results { problem, config, spans })
    }

    fn case(&self, serving: &Serving) -> Case {
        let Model { dtype, dims: [dim, dim_v], options, .. } = self.model;
        let (pieces, heads, group) = (&serving.pieces, serving.heads.len(), self.heads[1]);
        let lengths: Vec<_> = pieces.iter().map(|it| [it.len() as i32, it.end as i32]).collect();
        let longest = pieces.iter().map(|it| it.end as usize).max().unwrap_or(0);
        let builder = Problem::builder(dtype, [pieces.len(), heads, pieces[0].len(), dim]).len_k(longest);
        let builder = builder.heads_kv(heads.div_ceil(group as usize)).head_dim_v(dim_v);
        let mut case = Case::new(self.name(), options(builder.causal(Causal::BottomRight).invariant()));
        case.sm_count = serving.sm_count;
        case = match serving.form {
            Form::Rectangular => case,
            Form::Misaligned => {
                case.stored(&[Operand::Q, Operand::K], Storage { offset: 1, ..Storage::CONTIGUOUS })
            }
            Form::KeyLengths => case.with_key_lengths(&Vec::from_iter(lengths.iter().map(|it| it[1]))),
            Form::Packed => case.with_sequences(&lengths),
            Form::Cache(0) => case.on_cache(0, &lengths),
            // All sequences share the pages, which lie in reverse.
            Form::Cache(page) => {
                let pages = (longest as u32).div_ceil(page);
                let paged = case
                    .on_cache(page as usize, &lengths)
                    .change(|it| it.len_k(longest).paged(pages as usize, page as usize));
                paged.with_integers(Operand::PageTable, &Vec::from_iter((0..pages as i32).rev()))
            }
        };
        let (seed, first_head) = (self.seed, serving.heads.start);
        let normal = move |operand, index| Noise::new(seed, operand).normal(Noise::position(index));
        let own = serving.clone();
        // Sharp and huge scores lead some rows down each slow path of a softmax.
        case = case.filled(Operand::Q, move |[batch, head, row, column], _| {
            let query = own.query_at(batch, row);
            [1.0, 1.0, 3.0, 1.0, 12.0, 1.0, 900.0][query as usize % 7]
                * normal(Operand::Q, [0, first_head + head, query, column])
        });
        for operand in [Operand::K, Operand::V] {
            let own = serving.clone();
            case = case.filled(operand, move |[batch, head, row, column], _| {
                normal(operand, [0, first_head / group + head, own.key_at(batch, row), column])
            });
        }
        case.filled(Operand::Sinks, move |[_, head, ..], _| 3.0 * (first_head + head) as f32)
            .filled(Operand::AlibiSlopes, move |[_, head, ..], _| 0.01 * (first_head + head) as f32)
    }
}

impl Serving {
    fn is_packed(&self) -> bool {
        matches!(self.form, Form::Packed | Form::Cache(_))
    }

    /// The batch entry and the row of a piece's query.
    fn place(&self, piece: usize, query: u32) -> [u32; 2] {
        let own = query - self.pieces[piece].start;
        match self.is_packed() {
            true => [0, self.pieces[..piece].iter().map(|it| it.len() as u32).sum::<u32>() + own],
            false => [piece as u32, own],
        }
    }

    fn query_at(&self, batch: u32, row: u32) -> u32 {
        let pieces = self.pieces[if self.is_packed() { 0 } else { batch as usize }..].iter().cloned();
        nth_of(pieces, row)
    }

    fn key_at(&self, batch: u32, row: u32) -> u32 {
        let ends = self.pieces.iter().map(|it| it.end);
        match self.form {
            Form::Packed => nth_of(ends.map(|end| 0..end), row),
            Form::Cache(page @ 1..) => (ends.max().unwrap_or(0).div_ceil(page) - 1 - batch) * page + row,
            _ => row,
        }
    }
}

fn nth_of(mut ranges: impl Iterator<Item = Range<u32>>, index: u32) -> u32 {
    let mut left = index as usize;
    let within = |range: Range<u32>| {
        range.clone().nth(left).or_else(|| {
            left -= range.len();
            None
        })
    };
    ranges.find_map(within).expect("a row is of some piece")
}

const RESULTS: [Operand; 2] = [Operand::Out, Operand::Lse];

struct Results {
    problem: Problem,
    config: Config,
    spans: Vec<Vec<u8>>,
}

impl Results {
    fn row(&self, row: [u32; 3]) -> [&[u8]; 2] {
        [0, 1].map(|place| {
            let bytes = row_bytes(&self.problem.tensor(RESULTS[place]), row);
            &self.spans[place][bytes.start as usize..bytes.end as usize]
        })
    }
}

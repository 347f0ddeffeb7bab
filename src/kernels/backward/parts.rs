//! A result that a kernel writes whole, or in parts for another to add up.

use crate::{
    arch::Target,
    error::{Result, ensure},
    kernels::{
        arguments::{Arguments, Geometry, Tiling},
        packed::{self, Listed},
    },
    plan::{Address, Program, Value},
    problem::{DType, Layout, Operand, Problem},
};

pub struct Destination {
    operand: Operand,
    layout: Layout,
    /// How many there are, and where. Each is a batch of its own, in fp32, with rows of whole fours.
    parts: Option<(u32, Address)>,
}

impl Destination {
    pub fn new(operand: Operand, layout: Layout, parts: u32, program: &mut Program) -> Result<Self> {
        let mut destination = Self { operand, layout, parts: None };
        if parts > 1 {
            let fours = destination.fours();
            let all_batches = u64::from(parts) * u64::from(layout.sizes[0]);
            ensure!(
                fours.max(all_batches) < 1 << 30,
                Unsupported,
                "{operand:?} is too large to be summed in parts"
            );
            destination.parts = Some((parts, program.reserve(16 * fours * u64::from(parts))));
        }
        Ok(destination)
    }

    /// What the kernel stores.
    pub fn dtype(&self) -> DType {
        if self.parts.is_some() { DType::F32 } else { self.layout.dtype }
    }

    /// Whether the kernel may store four elements at a time.
    pub fn is_aligned(&self) -> bool {
        self.parts.is_some() || self.layout.has_aligned_fours()
    }

    pub fn tensor(&self) -> Value {
        match self.parts {
            Some((_, at)) => {
                Value::Tensor(at, Layout::contiguous_strides(self.padded()).map(|stride| 4 * stride))
            }
            None => Value::tensor(self.operand, &self.layout),
        }
    }

    /// Adds the steps that sum the parts of those that have any. Two that are stored alike share a launch.
    pub fn finish(all: &[Self], target: &Target, program: &mut Program) {
        const THREADS: u32 = 128;
        let summed: Vec<_> =
            all.iter().filter_map(|it| Some((it, it.parts.filter(|_| it.fours() > 0)?))).collect();
        let storage = |it: &Self| (it.layout.dtype, it.layout.has_aligned_fours());
        for pair in summed.chunk_by(|a, b| storage(a.0) == storage(b.0)).flat_map(|alike| alike.chunks(2)) {
            let (mut arguments, (dtype, is_aligned)) = (Arguments::new(), storage(pair[0].0));
            arguments.constants.extend([("Element", dtype.into()), ("ALIGNED", is_aligned.into())]);
            let fields = [pair[0], pair[pair.len() - 1]].map(|(it, (parts, at))| {
                let [_, heads, rows, width] = it.layout.sizes;
                [
                    ("result", Value::tensor(it.operand, &it.layout)),
                    ("parts", Value::Pointer(at)),
                    ("part_count", Value::count(parts)),
                    ("count", Value::count(it.fours() as u32)),
                    ("width", Value::count(width)),
                    ("fours", Value::Divisor(width.div_ceil(4))),
                    ("rows", Value::Divisor(rows)),
                    ("heads", Value::Divisor(heads)),
                ]
            });
            let [firsts, seconds] = fields;
            arguments.params.extend(firsts.into_iter().zip(seconds).flat_map(<[_; 2]>::from));
            let blocks = pair.iter().map(|(it, _)| (it.fours() as u32).div_ceil(THREADS)).sum();
            let geometry = Geometry { blocks, threads: THREADS, shared_bytes: 0, wants_l1: true };
            program.steps.push(arguments.launch("sum_parts", target, geometry));
        }
    }

    fn padded(&self) -> [u32; 4] {
        let [batch, heads, rows, width] = self.layout.sizes;
        [batch, heads, rows, width.next_multiple_of(4)]
    }

    fn fours(&self) -> u64 {
        self.padded().map(u64::from).into_iter().fold(1, u64::saturating_mul) / 4
    }
}

/// The sums that the split tiles of a packed batch leave for `sum_splits`: a tile in fp32 for each of their jobs.
pub struct TileParts {
    /// dQ or dK, and dV.
    outputs: [Option<(Operand, Layout)>; 2],
    parts: [Value; 2],
    tiling: Tiling,
    count: u32,
}

impl TileParts {
    /// `room` gives a place for so many bytes.
    pub fn new(
        outputs: [Option<(Operand, Layout)>; 2],
        tiling: Tiling,
        count: u32,
        room: impl FnOnce(u64) -> Address,
    ) -> Self {
        let [qk, v] = outputs.map(|output| {
            let width = output.map_or(0, |(_, layout)| layout.sizes[3].next_multiple_of(4));
            Layout::contiguous_strides([1, count, tiling.tile_rows(), width]).map(|it| 4 * it)
        });
        let at = room(qk[0] + v[0]);
        let parts = [Value::Tensor(at, qk), Value::Tensor(Address { offset: at.offset + qk[0], ..at }, v)];
        Self { outputs, parts, tiling, count }
    }

    /// Of the gradients themselves.
    pub fn is_aligned(&self) -> bool {
        self.outputs.iter().flatten().all(|(_, layout)| layout.has_aligned_fours())
    }

    pub fn params(&self) -> [(&'static str, Value); 2] {
        [("qk_parts", self.parts[0]), ("v_parts", self.parts[1])]
    }

    /// Adds the step that sums them, if there can be any.
    pub fn finish(&self, problem: &Problem, listed: &Listed, target: &Target, program: &mut Program) {
        if self.count == 0 {
            return;
        }
        let mut arguments = packed::of_batch(problem, listed.census);
        arguments
            .constants
            .extend([("Element", problem.dtype().into()), ("ALIGNED", self.is_aligned().into())]);
        arguments.params.extend(self.params());
        for (output, [gradient, width]) in
            self.outputs.into_iter().zip([["qk_grad", "qk_width"], ["v_grad", "v_width"]])
        {
            let (operand, layout) = output.unwrap_or((Operand::Q, Layout { sizes: [0; 4], ..problem.q }));
            arguments.params.extend([
                (gradient, Value::tensor(operand, &layout)),
                (width, Value::count(layout.sizes[3])),
            ]);
        }
        arguments.params.extend([
            ("split_jobs", Value::Pointer(listed.split_jobs)),
            ("by_keys", Value::Int(self.tiling.is_by_keys().into())),
            ("tile_rows", Value::count(self.tiling.tile_rows())),
        ]);
        let geometry = Geometry { blocks: self.count, threads: 512, shared_bytes: 0, wants_l1: true };
        program.steps.push(arguments.launch("sum_splits", target, geometry));
    }
}

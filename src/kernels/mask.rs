//! Mask tensors: the scan that summarises one, and the lists of blocks that a tiling must visit.

use super::{
    arguments::{Arguments, Geometry, Tiling},
    functions::{Keep, MOST_BITS_BYTES},
};
use crate::{
    arch::Target,
    error::{Result, ensure},
    plan::{Address, Program, Value},
    problem::{BatchAxes, DType, Layout, Operand, Problem},
};

pub const CELL: u32 = 64;
const SEGMENT: u32 = 8 * CELL;
const THREADS: u32 = 256;

/// Whether a scan could find anything to skip. A mask that is constant along its rows has no summary.
fn can_scan(problem: &Problem) -> bool {
    problem.mask.is_some_and(|mask| problem.len_k() > 0 && mask.strides[3] != 0)
}

/// The rule of thumb: a scan costs two launches, which a small problem cannot win back.
pub fn is_worth_scanning(rows: u64, keys: u64) -> bool {
    keys > 1024 || keys > 128 && rows.saturating_mul(keys) >= 1 << 23
}

pub fn scan_pays(problem: &Problem) -> bool {
    can_scan(problem) && is_worth_scanning(problem.rows(), problem.len_k().into())
}

/// Whether every config worth storing scans. The tuner's mask has one pattern and a caller's may have
/// another, so reading the values directly competes only on small masks and on a bias for each head.
/// Backward scans that too: it costs a twentieth there, and a decoder's bias hides half of the keys.
pub fn needs_scan(problem: &Problem) -> bool {
    let is_bias = problem.mask.is_some_and(|mask| mask.dtype != DType::Bool && mask.strides[1] != 0);
    scan_pays(problem) && (!is_bias || problem.is_backward())
}

/// The values of the `scan` knob that are worth timing.
pub fn scan_choices(problem: &Problem) -> &'static [bool] {
    if needs_scan(problem) {
        &[true]
    } else if can_scan(problem) && problem.len_k() > CELL {
        &[false, true]
    } else {
        &[false]
    }
}

/// Strides in bytes for a dense array of `sizes`, 0 on axes of size 1, and its size in bytes.
pub fn dense(sizes: [u32; 4], element_bytes: u64) -> ([u64; 4], u64) {
    let strides = Layout::contiguous_strides(sizes);
    let bytes = u64::from(sizes[0]) * strides[0] * element_bytes;
    (std::array::from_fn(|axis| if sizes[axis] > 1 { strides[axis] * element_bytes } else { 0 }), bytes)
}

/// The layout of `templates/attention/summary.cuh`. All parts of one (batch, head) matrix lie
/// together, so that consecutive matrices of a summary are a summary too.
pub struct Summary {
    pub mask: Layout,
    /// The batch entries, heads and rows that are distinct in the mask.
    pub distinct: [u32; 3],
    pub has_bits: bool,
    /// Offsets and strides of the bits, the unmasked keys and the cells.
    parts: [(u64, [u64; 4]); 3],
    pub bytes: u64,
}

impl Summary {
    pub fn of(mask: Layout) -> Self {
        Self::laid_out(mask, true)
    }

    fn of_functions(mask: Layout) -> Self {
        Self::laid_out(mask, Self::of(mask).bytes <= MOST_BITS_BYTES)
    }

    fn laid_out(mask: Layout, has_bits: bool) -> Self {
        let [batch, heads, rows, keys] = mask.distinct().sizes;
        // Rows are adjacent in the bits, so that a warp reads one line for its 16. The scan writes four at
        // a time, which should be a whole sector.
        let padded_rows = if rows > CELL { rows.next_multiple_of(4) } else { rows };
        let ([.., per_cell, per_row], bits_bytes) =
            dense([1, 1, keys.div_ceil(CELL), padded_rows], 8 * u64::from(has_bits));
        let key_bytes = if mask.dtype == DType::Bool { 0 } else { 2 };
        let (unmasked, unmasked_bytes) = dense([1, 1, rows, keys.div_ceil(SEGMENT)], key_bytes);
        let (cells, cells_bytes) = dense([1, 1, rows.div_ceil(CELL), keys.div_ceil(CELL)], 1);
        let cells_at = bits_bytes + unmasked_bytes;
        let matrix_bytes = (cells_at + cells_bytes).next_multiple_of(16);
        let ([per_batch, per_head, ..], bytes) = dense([batch, heads, 1, 1], matrix_bytes);
        let parts = [(0, [0, 0, per_row, per_cell]), (bits_bytes, unmasked), (cells_at, cells)]
            .map(|(offset, [.., row, column])| (offset, [per_batch, per_head, row, column]));
        Self { mask, distinct: [batch, heads, rows], has_bits, parts, bytes }
    }

    /// For a kernel that numbers the batch entries as `entries` has them.
    pub fn params(&self, at: Address, entries: BatchAxes) -> [(&'static str, Value); 3] {
        let part = |index: usize| {
            let (offset, strides) = self.parts[index];
            Value::tensor_over(
                entries.packed(strides[0]),
                Address { offset: at.offset + offset, ..at },
                strides,
            )
        };
        [("mask_bits", part(0)), ("unmasked_keys", part(1)), ("mask_cells", part(2))]
    }

    fn segments(&self) -> u32 {
        self.mask.sizes[3].div_ceil(SEGMENT)
    }

    /// Adds the step that writes the summary, and returns where.
    fn scan_into_workspace(&self, target: &Target, program: &mut Program) -> Result<Address> {
        let at = program.reserve(self.bytes);
        let [batch, heads, rows] = self.distinct;
        let cell_rows = rows.div_ceil(CELL);
        let blocks = u64::from(batch * heads * cell_rows) * u64::from(self.segments());
        ensure!(blocks < 1 << 31, Unsupported, "the mask has {blocks} segments, more than a scan can number");
        let mut arguments = Arguments::new();
        arguments.constants.push(("Mask", self.mask.dtype.into()));
        let distinct = self.mask.distinct();
        arguments.params.extend(self.params(at, distinct.batch_axes()));
        arguments.params.extend([
            ("mask", Value::tensor(Operand::Mask, &distinct)),
            ("mask_end", Value::Pointer(Address { operand: Operand::Mask, offset: self.mask.span_bytes() })),
            ("rows", Value::count(rows)),
            ("columns", Value::count(self.mask.sizes[3])),
            ("segments", Value::Divisor(self.segments())),
            ("cell_rows", Value::Divisor(cell_rows)),
            ("heads", Value::Divisor(heads)),
        ]);
        let geometry =
            Geometry { blocks: blocks as u32, threads: THREADS, shared_bytes: THREADS / 8, wants_l1: true };
        program.steps.push(arguments.launch("scan_mask", target, geometry));
        Ok(at)
    }

    /// How many batch entries and heads differ in what a tile must visit, and how many row blocks.
    fn distinct_tiles(&self, problem: &Problem, tiling: Tiling) -> [u32; 3] {
        let [batch, heads, rows] = self.distinct;
        let rules = problem.rules;
        let rows_differ = rows > 1 || rules.differ_by_query() || tiling.pack > 1 || tiling.is_by_keys();
        [
            if rules.key_lengths { problem.batch() } else { batch },
            heads.div_ceil(tiling.pack),
            if rows_differ { tiling.row_blocks(problem) } else { 1 },
        ]
    }

    /// For a kernel that reads the summary with a thread block for each distinct tile.
    fn tile_arguments(&self, at: Address, problem: &Problem, tiling: Tiling) -> Result<(Arguments, u32)> {
        let sizes @ [_, heads, row_blocks] = self.distinct_tiles(problem, tiling);
        let tiles: u64 = sizes.map(u64::from).iter().product();
        ensure!(tiles < 1 << 31, Unsupported, "the mask has {tiles} tiles, more than a launch can number");
        let mut arguments = Arguments::new();
        arguments.rules(problem, tiling);
        let entries = if problem.rules.key_lengths { self.mask } else { self.mask.distinct() };
        arguments.params.extend(self.params(at, entries.batch_axes()));
        arguments.params.extend([
            ("segments", Value::Divisor(self.segments())),
            ("pack", Value::Divisor(tiling.pack)),
            ("row_blocks", Value::Divisor(row_blocks)),
            ("heads", Value::Divisor(heads)),
        ]);
        Ok((arguments, tiles as u32))
    }
}

fn tile_geometry(blocks: u32, threads: u32) -> Geometry {
    Geometry { blocks, threads, shared_bytes: threads / 8 + threads, wants_l1: false }
}

/// The scan on its own, which leaves the summary as its whole workspace. Where no config would read
/// a summary it has no steps.
pub fn scan_program(problem: &Problem, target: &Target) -> Result<Program> {
    let mut program = Program::default();
    if let Some(&mask) = problem.layout(Operand::Mask).filter(|mask| can_scan(problem) && !mask.is_empty()) {
        Summary::of(mask).scan_into_workspace(target, &mut program)?;
    }
    Ok(program)
}

/// A call's mask tensor and mask function, for all the kernels that apply them.
pub struct MaskSource<'a> {
    problem: &'a Problem,
    target: &'a Target,
    keep: Option<Keep<'a>>,
    /// With its address. Without one, kernels read every value.
    summary: Option<(Summary, Address)>,
    /// The lists of the last tiling, which the next kernel may share.
    listed: Option<(Tiling, Value)>,
}

impl<'a> MaskSource<'a> {
    /// With `scan`, it adds the step that lets kernels skip what is hidden.
    pub fn new(problem: &'a Problem, scan: bool, target: &'a Target, program: &mut Program) -> Result<Self> {
        let keep = Keep::new(problem, target, program)?;
        let mut source = Self { problem, target, keep, summary: None, listed: None };
        if let Some(mask) = problem.mask.filter(|mask| scan && can_scan(problem) && !mask.is_empty()) {
            let keep = source.keep.as_ref().filter(|_| problem.has_mask_of_functions());
            let summary = if keep.is_some() { Summary::of_functions(mask) } else { Summary::of(mask) };
            let at = if let Some(keep) = keep {
                keep.scan(&summary, target, program)?
            } else if problem.options.mask_prepared {
                program.summary_bytes = summary.bytes;
                Operand::MaskSummary.into()
            } else {
                summary.scan_into_workspace(target, program)?
            };
            source.summary = Some((summary, at));
        }
        Ok(source)
    }

    /// Gives a kernel the mask, after adding the steps that list its tiles' blocks.
    pub fn attach(&mut self, tiling: Tiling, program: &mut Program, arguments: &mut Arguments) -> Result<()> {
        let problem = self.problem;
        let scanned = self.summary.is_some();
        arguments.constants.extend([("MASKED", problem.mask.is_some().into()), ("SCANNED", scanned.into())]);
        self.keep.iter().for_each(|keep| keep.attach(scanned, arguments));
        let Some(mask) = problem.mask else { return Ok(()) };
        let is_summarised = scanned && problem.options.mask_prepared && mask.dtype == DType::Bool;
        program.reads_mask |= !is_summarised && !problem.has_mask_of_functions();
        arguments.constants.push(("Mask", mask.dtype.into()));
        if !tiling.is_by_keys() {
            let contiguous = mask.strides[3] == 1;
            arguments.constants.push(("MASK_CONTIGUOUS", contiguous.into()));
            arguments
                .params
                .push(("mask_pairs", Value::Int((mask.vector_bytes() >= 2 * mask.dtype.bytes()).into())));
        }
        arguments.params.push(("mask", Value::tensor(Operand::Mask, &mask)));
        let Some((summary, at)) = &self.summary else {
            arguments.params.push(("mask_bits", Value::Tensor(Operand::Mask.into(), [0; 4])));
            return Ok(());
        };

        let block_k = tiling.block_k;
        let whole_cells = block_k.is_multiple_of(CELL) || CELL.is_multiple_of(block_k);
        ensure!(
            whole_cells,
            Unsupported,
            "a scan needs a block_k that divides {CELL} or is a multiple of it"
        );
        let lists = match self.listed {
            Some((known, lists)) if known == tiling => lists,
            _ => self.list(summary, *at, tiling, program)?,
        };
        arguments.params.extend([summary.params(*at, mask.batch_axes())[0], ("lists", lists)]);
        self.listed = Some((tiling, lists));
        Ok(())
    }

    fn list(&self, summary: &Summary, at: Address, tiling: Tiling, program: &mut Program) -> Result<Value> {
        let Self { problem, target, .. } = *self;
        let additive = summary.mask.dtype != DType::Bool;
        let mut table = |tiling, width, element_bytes| {
            let [batch, heads, row_blocks] = summary.distinct_tiles(problem, tiling);
            let (strides, bytes) = dense([batch, heads, row_blocks, width], element_bytes);
            (program.reserve(bytes), strides)
        };
        let (mut arguments, tiles) = summary.tile_arguments(at, problem, tiling)?;
        let (lists_at, strides) = table(tiling, 1 + tiling.column_blocks(problem), 4);
        let lists = Value::Tensor(lists_at, strides);
        let mut skippable = lists;
        if additive && tiling.is_by_keys() {
            let by_queries = Tiling { key_heads: None, ..tiling };
            let (skippable_at, strides) = table(by_queries, 1, 1);
            skippable = Value::Tensor(skippable_at, strides);
            let (mut arguments, blocks) = summary.tile_arguments(at, problem, by_queries)?;
            arguments.params.push(("skippable", skippable));
            program.steps.push(arguments.launch("mark_skippable", target, tile_geometry(blocks, THREADS)));
        }
        arguments.constants.push(("ADDITIVE", additive.into()));
        arguments.params.extend([
            ("lists", lists),
            ("skippable", skippable),
            ("fewest_blocks", Value::Int((!problem.is_backward()).into())),
        ]);
        // A decoding step has few lists and long ones, and waits for each round of their loads.
        let long = problem.len_q() == 1 && tiling.pack <= CELL && tiling.column_blocks(problem) > THREADS;
        let geometry = tile_geometry(tiles, if long && !tiling.is_by_keys() { 1024 } else { THREADS });
        program.steps.push(arguments.launch("list_blocks", target, geometry));
        let shared = || Value::tensor_over(summary.mask.batch_axes().packed(strides[0]), lists_at, strides);
        Ok(if problem.rules.key_lengths { lists } else { shared() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{arch::Arch, problem::Operand};

    #[test]
    fn a_mask_with_no_summary_has_no_scan() {
        let masked = |shape| Problem::builder(DType::Bf16, shape).len_k(100).prepared_mask(DType::Bool);
        for (builder, launches) in [
            (masked([2, 2, 5, 8]), 1),
            (masked([0, 2, 5, 8]), 0),
            (masked([2, 2, 0, 8]), 0),
            (masked([2, 2, 5, 8]).len_k(0), 0),
            (masked([2, 2, 5, 8]).strides(Operand::Mask, [10, 5, 1, 0]), 0),
        ] {
            let program = scan_program(&builder.build().unwrap(), &Target::typical(Arch::SM_90)).unwrap();
            assert_eq!(program.launches().count(), launches, "{builder:?}");
        }
    }

    #[test]
    fn a_summary_is_those_of_its_matrices_in_order() {
        let of = |sizes| Summary::of(Layout::new(DType::F16, sizes, Layout::contiguous_strides(sizes), 16));
        let (whole, one) = (of([2, 3, 70, 601]), of([1, 1, 70, 601]));
        assert!(whole.bytes == 6 * one.bytes && one.bytes.is_multiple_of(16));
        let stacked = one.parts.map(|(at, [.., row, column])| (at, [3 * one.bytes, one.bytes, row, column]));
        assert_eq!(whole.parts, stacked);
    }

    #[test]
    fn a_summary_takes_about_a_bit_for_each_distinct_element() {
        let sizes = [8, 16, 4096, 4096];
        for (strides, distinct) in [([0, 0, 4096, 1], 4096 * 4096), ([4096, 0, 0, 1], 8 * 4096)] {
            let bits = 8 * Summary::of(Layout::new(DType::Bf16, sizes, strides, 16)).bytes;
            assert!((distinct..distinct * 6 / 5).contains(&bits), "{bits} bits for {distinct} elements");
        }
    }
}

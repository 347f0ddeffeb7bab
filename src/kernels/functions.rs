//! What kernels get of a call's functions, and the steps that turn a mask function into a summary.

use super::{
    arguments::{Arguments, Geometry, Tiling},
    mask::{CELL, Summary, dense},
};
use crate::{
    arch::Target,
    error::{Result, ensure},
    function::{MOST_NUMBERS, Scalar},
    plan::{Address, Constant, Program, Step, Value},
    problem::{Axis, Layout, Operand, Problem},
};

/// In plain operations. A longer score function is called, and not copied for each score.
const LONGEST_INLINED_SCORE: usize = 64;
/// Likewise a longer mask function stays a loop, over four scores at a time, and past the second over single ones.
const LONGEST_UNROLLED_KEEP: usize = 24;
const LONGEST_COPIED_KEEP: usize = 128;
/// Up to so many bytes, a summary has all its bits. Writing those that a block mask tells costs time at larger sizes.
const MOST_FILLED_BYTES: u64 = 16 << 20;
/// Past so many it has none, so that memory stays far below the square of the length.
pub const MOST_BITS_BYTES: u64 = 256 << 20;
const THREADS: u32 = 128;

macro_rules! numbered {
    ($($place:literal)*) => { [$([concat!("number", $place), concat!("divisor", $place)]),*] };
}
const NUMBER_NAMES: [[&str; 2]; MOST_NUMBERS] =
    numbered!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31);

impl Arguments {
    /// The tables and numbers that `functions.cuh` reads.
    fn captures(&mut self, problem: &Problem) {
        let (Some(functions), options) = (problem.functions, &problem.options) else { return };
        let tables = || Operand::TABLES.into_iter().filter_map(|it| Some((it, problem.layout(it)?)));
        self.params
            .extend(tables().map(|(operand, layout)| (operand.name(), Value::tensor(operand, layout))));
        self.params
            .extend(tables().flat_map(|(_, it)| it.sizes).map(|size| ("table_sizes", Value::count(size))));
        for (place, (number, [name, of_divisor])) in options.numbers.iter().zip(NUMBER_NAMES).enumerate() {
            match *number {
                Scalar::Float(value) => self.params.push((name, Value::Float(value.0))),
                Scalar::Int(value) => {
                    self.params.push((name, Value::Int(value)));
                    self.params.extend(
                        functions.divides_by(place).then_some((of_divisor, Value::Divisor(value as u32))),
                    );
                }
            }
        }
    }

    pub(super) fn score_function(&mut self, problem: &Problem) {
        let Some(functions) = problem.functions else { return };
        self.captures(problem);
        if let [Some(code), ..] = functions.code() {
            let is_long = functions.sizes()[0] > LONGEST_INLINED_SCORE;
            self.constants.extend([("SCORE_CODE", Constant::Code(code)), ("SCORE_IS_LONG", is_long.into())]);
        }
    }

    /// For a pass that makes dQ or dK. Just one of a call's passes `adds_to_tables`.
    pub(super) fn score_derivatives(&mut self, problem: &Problem, adds_to_tables: bool) {
        let Some(functions) = problem.functions else { return };
        let [_, slope, terms, _] = functions.code();
        self.constants.extend(slope.map(|code| ("SLOPE_CODE", Constant::Code(code))));
        if let Some(code) = terms.filter(|_| adds_to_tables) {
            self.constants.extend([
                ("TABLE_GRAD_CODE", Constant::Code(code)),
                ("TABLE_TERMS", (functions.terms() as u32).into()),
            ]);
            self.params.extend(table_grads(problem).map(|(it, _)| (it.name(), Value::Pointer(it.into()))));
        }
    }
}

fn table_grads(problem: &Problem) -> impl Iterator<Item = (Operand, &Layout)> {
    Operand::TABLE_GRADS.into_iter().filter_map(|it| Some((it, problem.layout(it)?)))
}

/// Kernels only add to them.
pub fn clear_table_grads(problem: &Problem) -> impl Iterator<Item = Step> {
    table_grads(problem).map(|(operand, layout)| Step::Fill {
        at: operand.into(),
        words: layout.span_bytes() / 4,
        value: 0,
    })
}

/// Whether a block that is partly hidden always has bits, whatever the tiles.
fn has_all_bits(problem: &Problem) -> bool {
    let most = if problem.options.block_mask.is_some() { MOST_FILLED_BYTES } else { MOST_BITS_BYTES };
    problem.mask.is_none_or(|mask| !problem.has_mask_of_functions() || Summary::of(mask).bytes <= most)
}

/// A call's mask function and block mask.
pub struct Keep<'a> {
    problem: &'a Problem,
    /// A byte for each block, and the sizes of a block.
    blocks: Option<(Value, [u32; 2])>,
}

impl<'a> Keep<'a> {
    /// `None` if it has neither. It adds the step that reads the block mask's lists.
    pub fn new(problem: &'a Problem, target: &Target, program: &mut Program) -> Result<Option<Self>> {
        let blocks = problem
            .options
            .block_mask
            .map(|sizes| mark_blocks(problem, target, program).map(|it| (it, sizes.map(|size| size as u32))));
        Ok(Some(Self { problem, blocks: blocks.transpose()? }).filter(|_| problem.options.has_keep()))
    }

    pub fn attach(&self, is_scanned: bool, arguments: &mut Arguments) {
        let (problem, functions) =
            (self.problem, self.problem.functions.expect("a mask function is among them"));
        // After a scan, few blocks need it, and none of their speed is worth its registers.
        let is_rare = is_scanned && problem.has_mask_of_functions();
        arguments.constants.extend([
            ("KEEPS", true.into()),
            ("KEEP_IS_MASK", problem.has_mask_of_functions().into()),
            (
                "UNROLLS_KEEP",
                (!is_rare && self.blocks.is_none() && functions.sizes()[1] <= LONGEST_UNROLLED_KEEP).into(),
            ),
            ("KEEP_IS_LONG", (functions.sizes()[1] > LONGEST_COPIED_KEEP).into()),
            ("BLOCK_MASK", self.blocks.is_some().into()),
        ]);
        arguments.constants.extend(functions.code()[3].map(|code| ("KEEP_CODE", Constant::Code(code))));
        if let Some((states, [queries, keys])) = self.blocks {
            arguments.params.extend([
                ("block_states", states),
                ("block_queries", Value::Divisor(queries)),
                ("block_keys", Value::Divisor(keys)),
            ]);
        }
    }

    /// Adds the step that writes the summary, and returns where.
    pub fn scan(&self, summary: &Summary, target: &Target, program: &mut Program) -> Result<Address> {
        /// As many as an SM holds at once.
        const WARPS_PER_SM: u32 = 32;
        let (problem, at, [batch, heads, rows]) =
            (self.problem, program.reserve(summary.bytes), summary.distinct);
        let [cell_rows, cell_columns] = [rows, problem.len_k()].map(|it| it.div_ceil(CELL));
        let cells = u64::from(batch * heads * cell_rows) * u64::from(cell_columns);
        ensure!(cells < 1 << 31, Unsupported, "the mask has {cells} cells, more than a scan can number");
        let mut arguments = Arguments::new();
        arguments.rules(problem, Tiling::by_queries(CELL, CELL));
        arguments.captures(problem);
        self.attach(true, &mut arguments);
        let are_cells = self.blocks.is_none_or(|(_, sizes)| sizes.iter().all(|it| it.is_multiple_of(CELL)));
        arguments.constants.push(("BLOCKS_ARE_CELLS", are_cells.into()));
        arguments.params.extend(summary.params(at, summary.mask.distinct().batch_axes()));
        arguments.params.extend([
            ("stored", Value::count(u32::from(summary.has_bits) + u32::from(has_all_bits(problem)))),
            ("rows", Value::count(rows)),
            ("cells", Value::count(cells as u32)),
            ("cell_columns", Value::Divisor(cell_columns)),
            ("cell_rows", Value::Divisor(cell_rows)),
            ("heads", Value::Divisor(heads)),
        ]);
        // An odd number of thread blocks keeps one warp from getting all the cells of a column or a diagonal.
        let warps = (cells as u32).min(2 * WARPS_PER_SM * target.sm_count).max((cells as u32).div_ceil(32));
        let geometry = Geometry {
            blocks: warps.div_ceil(THREADS / 32) | 1,
            threads: THREADS,
            shared_bytes: 0,
            wants_l1: true,
        };
        program.steps.push(arguments.launch("scan_function", target, geometry));
        Ok(at)
    }
}

fn mark_blocks(problem: &Problem, target: &Target, program: &mut Program) -> Result<Value> {
    let lists = Operand::BLOCK_LISTS.map(|it| (it, problem.tensor(it)));
    let [batch, heads, rows] =
        [0, 1, 2].map(|axis| lists.iter().map(|(_, it)| it.distinct().sizes[axis]).fold(0, u32::max));
    let columns = Axis::KeyBlocks.size(&problem.options) as u32;
    let count = u64::from(batch * heads) * u64::from(rows);
    ensure!(count < 1 << 30, Unsupported, "the block mask has {count} rows, more than a launch can number");
    let (strides, bytes) = dense([batch, heads, rows, columns], 1);
    let (states, mut arguments) = (Value::Tensor(program.reserve(bytes), strides), Arguments::new());
    arguments
        .params
        .extend(lists.iter().map(|(operand, layout)| (operand.name(), Value::tensor(*operand, layout))));
    arguments.params.extend([
        ("block_states", states),
        ("listed", Value::count(Axis::ListedBlocks.size(&problem.options) as u32)),
        ("columns", Value::count(columns)),
        ("count", Value::count(count as u32)),
        ("rows", Value::Divisor(rows.max(1))),
        ("heads", Value::Divisor(heads.max(1))),
    ]);
    let geometry = Geometry {
        blocks: (count as u32).div_ceil(THREADS / 32),
        threads: THREADS,
        shared_bytes: 0,
        wants_l1: true,
    };
    program.steps.push(arguments.launch("mark_blocks", target, geometry));
    Ok(states)
}

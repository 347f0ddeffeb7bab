//! Results go to standard output; progress and notes go to standard error.

use std::{
    fmt::Display,
    io::{self, Write},
    time::Duration,
};

use comfy_table::{CellAlignment, ColumnConstraint, ContentArrangement, Table};
use console::Term;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::{
    error::{Result, error},
    files::text_variable,
    workload::Workload,
};

/// A reader that has stopped listening, as `head` does, is no error.
pub fn print(text: impl Display) -> Result<()> {
    match writeln!(io::stdout().lock(), "{text}") {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
            Err(error!(File, "cannot write to standard output: {cause}"))
        }
        _ => Ok(()),
    }
}

pub fn print_json(value: &serde_json::Value) -> Result<()> {
    print(format_args!("{value:#}"))
}

pub fn note(text: impl Display) {
    // There is nowhere else to say that this failed.
    let _ = writeln!(io::stderr().lock(), "{text}");
}

/// A heading that starts with `>` aligns its column to the right. The other columns wrap to fit a terminal.
pub fn print_table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Result<()> {
    let mut table = Table::new();
    table.load_preset(comfy_table::presets::NOTHING);
    table.set_header(headings.map(|heading| heading.trim_start_matches('>'))).add_rows(rows);
    for (column, heading) in table.column_iter_mut().zip(headings) {
        column.set_padding((0, 2));
        if heading.starts_with('>') {
            column.set_cell_alignment(CellAlignment::Right);
            column.set_constraint(ColumnConstraint::ContentWidth);
        }
    }
    let terminal = Term::stdout().size_checked().map(|(_, columns)| columns);
    if let Some(columns) = text_variable("COLUMNS").and_then(|it| it.parse().ok()).or(terminal) {
        table.set_content_arrangement(ContentArrangement::Dynamic).set_width(columns);
    }
    print(table.trim_fmt())
}

/// Draws nothing unless standard error is a terminal, and clears itself when dropped.
pub fn progress(steps: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {elapsed} {wide_msg}");
    let bar = ProgressBar::new(steps as u64).with_finish(ProgressFinish::AndClear);
    bar.set_style(style.expect("the template is fixed"));
    bar.enable_steady_tick(Duration::from_millis(250));
    bar
}

pub fn time(us: f64) -> String {
    if us < 1e3 { format!("{us:.1} µs") } else { format!("{:.3} ms", us / 1e3) }
}

pub fn size(bytes: u64) -> String {
    match bytes {
        0..1024 => format!("{bytes} B"),
        1024..0x10_0000 => format!("{:.1} KiB", bytes as f64 / 1024.0),
        _ => format!("{:.1} MiB", bytes as f64 / 1024.0 / 1024.0),
    }
}

/// Of K and V, if the workload decodes.
pub fn gigabytes_a_second(workload: &Workload, us: f64) -> Option<f64> {
    Some(workload.decoding_bytes()? / us / 1e3)
}

pub fn teraflops(flops: f64, us: f64) -> f64 {
    flops / us / 1e6
}

/// `1 kernel`, `2 kernels`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

//! Swaps what a kernel took from `templates/ptx/` for the plain versions in `../ptx/`.

use include_dir::{Dir, File, include_dir};

// Embedded, as the tests also run on hosts with no checkout.
static INSTRUCTIONS: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/../../../templates/ptx");
static PLAIN: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/../ptx");

/// With a marker in place of each file's instructions. A cached kernel outlives a change to their comments, after
/// which their text would no longer be found in it.
pub fn with_marked_instructions(rendered: &str) -> String {
    INSTRUCTIONS
        .files()
        .fold(rendered.to_owned(), |source, file| source.replace(fixed_part(file).trim(), &marker(file)))
}

/// A rendered kernel, whose instructions may be marked already, as C++ for the host.
pub fn with_plain_instructions(rendered: &str) -> Result<String, String> {
    let mut source = with_marked_instructions(rendered);
    for file in INSTRUCTIONS.files() {
        let Some(plain) = PLAIN.get_file(file.path()) else {
            let name = file.path().display();
            return Err(format!("templates/ptx/{name} has no plain version; add tests/simulator/ptx/{name}"));
        };
        source = source.replace(&marker(file), &fixed_part(plain));
    }
    Ok(without_assembly(&source))
}

fn marker(template: &File) -> String {
    format!("#include <ptx/{}>", template.path().display())
}

/// Of the runs of lines that rendering leaves as they are, the one with the most functions.
fn fixed_part(template: &File) -> String {
    let is_rewritten =
        |line: &&str| ["{%", "{{ ", "#include", "// clang-format o"].iter().any(|it| line.contains(it));
    let lines: Vec<_> = template.contents_utf8().unwrap_or_default().split_inclusive('\n').collect();
    let runs = lines.split(is_rewritten).map(<[_]>::concat);
    runs.max_by_key(|run| run.matches("\nDEV ").count() + usize::from(run.starts_with("DEV ")))
        .unwrap_or_default()
}

/// Drops the functions that Tera wrote for each shape of an instruction. A plain version takes any shape.
fn without_assembly(source: &str) -> String {
    let pieces = source.split_inclusive("\n}\n");
    let kept = pieces.map(|piece| match piece.find("  asm ").map(|at| &piece[..at]) {
        Some(before) => &before[..before.rfind("DEV ").unwrap_or(before.len())],
        None => piece,
    });
    kept.collect()
}

//! The example that docs/embedding.md opens with.

use super::Outcome;

#[path = "../../examples/decode.rs"]
mod decode;

pub fn the_page_on_embedding_shows_an_example_that_runs() -> Outcome {
    let page = include_str!("../../docs/embedding.md");
    assert!(
        page.contains(include_str!("../../examples/decode.rs")),
        "copy examples/decode.rs into docs/embedding.md"
    );
    Ok(decode::main()?)
}

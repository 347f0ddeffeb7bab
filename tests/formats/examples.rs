//! The examples of release 0.1.0 must go on running unedited. They are still today's, which are built and
//! tested elsewhere, so this only keeps them from drifting.

macro_rules! released {
    ($($name:literal = $hash:literal,)*) => {
        [$(($name, &include_bytes!(concat!("../../examples/", $name))[..], $hash),)*]
    };
}

#[test]
fn the_released_examples_are_unedited() {
    let examples = released![
        "attention.rs" = "9f5dde2ff48d6fec",
        "cross_attention.py" = "a902849259e681dd",
        "llama.py" = "7601e4d40106ae4c",
        "long_mask.py" = "8b799cbecc2b094c",
        "masked_rows.py" = "30b68b72982d476e",
        "tune-job.yaml" = "5fbe227b6605c726",
        "tune.sbatch" = "698a27235043e0d7",
        "windowed_training.py" = "4d874cf1aed4c8e4",
    ];
    for (name, bytes, hash) in examples {
        assert_eq!(
            &blake3::hash(bytes).to_hex()[..16],
            hash,
            "examples/{name} has changed; keep the released one in tests/formats/released, and test that too"
        );
    }
}

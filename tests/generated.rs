//! `generated/` holds what dispatch picks from the shipped database for a handful of shapes.
//!
//! After changing templates or records, refresh it: `UPDATE_GENERATED=1 cargo test --test generated`

use std::{collections::BTreeMap, env, fs, path::Path};

use assert_cmd::Command;

const SHOWN: [(&str, &str); 4] = [
    ("sm_90-d64-s4096.cu", "--head-dim 64 --len-q 4096"),
    ("sm_90-d128-s1024-causal.cu", "--head-dim 128 --len-q 1024 --causal"),
    ("sm_90-d128-s16384.cu", "--head-dim 128 --len-q 16384"),
    ("sm_90-d256-s4096-causal.cu", "--head-dim 256 --len-q 4096 --causal"),
];

/// With no GPU and no records of the user's, so that every machine gives the same.
fn emit(flags: &str) -> String {
    let empty = tempfile::NamedTempFile::new().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_sdpa-tune"));
    command.env("CUDA_VISIBLE_DEVICES", "").env("SDPA_TUNE_DB", empty.path()).env_remove("SDPA_TUNE_BUNDLE");
    command.args("emit --gpu sm_90 --tokens 16384 --hidden 2048".split(' ')).args(flags.split(' '));
    String::from_utf8(command.assert().success().get_output().stdout.clone()).unwrap()
}

#[test]
fn the_generated_sources_are_fresh() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("generated");
    let fresh: BTreeMap<_, _> = SHOWN.iter().map(|(name, flags)| (folder.join(name), emit(flags))).collect();
    let present = fs::read_dir(&folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    let left_over: Vec<_> = present.filter(|path| !fresh.contains_key(path)).collect();

    if env::var_os("UPDATE_GENERATED").is_some() {
        fs::create_dir_all(&folder).unwrap();
        left_over.iter().for_each(|path| fs::remove_file(path).unwrap());
        fresh.iter().for_each(|(path, source)| fs::write(path, source).unwrap());
        return;
    }
    let changed =
        fresh.iter().filter(|&(path, source)| fs::read_to_string(path).ok().as_ref() != Some(source));
    let stale: Vec<_> = changed.map(|(path, _)| path).chain(&left_over).collect();
    assert!(stale.is_empty(), "stale: {stale:#?}\nrun `UPDATE_GENERATED=1 cargo test --test generated`");
}

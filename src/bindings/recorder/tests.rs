use std::{fs, thread};

use super::*;
use crate::problem::{Operand, ProblemBuilder, Weights};

/// The suite of these calls, after checking that it has the kind of each.
fn recorded(calls: impl IntoIterator<Item = ProblemBuilder>) -> Vec<Workload> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let problems: Vec<_> = calls.into_iter().map(|call| call.build().unwrap()).collect();
    // The second run of a program adds nothing.
    let texts = [(); 2].map(|()| {
        let recorder = Recorder::new(file.path()).unwrap();
        problems.iter().for_each(|problem| recorder.add(problem, None, &[]).unwrap());
        fs::read_to_string(file.path()).unwrap()
    });
    assert_eq!(texts[0], texts[1]);
    let workloads = suite::parse(texts[0].as_bytes(), "recorded").unwrap();
    let kinds: Vec<_> = workloads.iter().map(|it| Kind::of(&it.problem().unwrap())).collect();
    for problem in problems.iter().filter(|it| it.rows() > 0) {
        assert!(kinds.contains(&Kind::of(problem)), "{problem} in {}", texts[0]);
    }
    workloads
}

fn names(workloads: &[Workload]) -> Vec<String> {
    workloads.iter().map(Workload::to_string).collect()
}

fn square(heads: usize, length: usize) -> ProblemBuilder {
    Problem::builder(DType::Bf16, [2, heads, length, 64])
}

#[test]
fn a_call_is_exact_only_where_short_keys_spell_another_kind() {
    let biased = square(3, 96).mask(DType::F32).strides(Operand::Mask, [0, 96 * 96, 96, 1]);
    let calls = [
        square(3, 96).scale(0.3),
        square(3, 96).scale(0.4),
        square(3, 0),
        square(3, 96).weights(Weights::Averaged),
        square(3, 96).weights(Weights::Averaged).scale(0.3),
        square(3, 96).alignment(Operand::K, 2),
        biased.clone(),
        biased.backward().mask_grad([1, 3, 96, 96]),
    ];
    let plain = "bf16 b2 h3 s96 d64";
    let expected =
        ["", " exact", " exact", " bias exact", " bias backward exact"].map(|it| format!("{plain}{it}"));
    assert_eq!(names(&recorded(calls)), expected);
}

#[test]
fn a_growing_cache_takes_an_entry_for_each_doubling() {
    let step = |keys| Problem::builder(DType::Bf16, [4, 32, 1, 128]).heads_kv(8).len_k(keys);
    let keys: Vec<_> = recorded((30..=64).map(step)).iter().map(|it| it.len_k).collect();
    assert_eq!(keys, [32, 64]);
    let masked = |keys| step(keys).mask(DType::F32).strides(Operand::Mask, [keys, 0, 0, 1]);
    let entries = recorded((65..=4096).step_by(7).map(masked));
    assert!(entries.len() == 6, "{:#?}", names(&entries));
}

fn packed(sequences: usize, tokens: usize, longest: usize) -> ProblemBuilder {
    Problem::builder(DType::Bf16, [1, 8, tokens, 64])
        .heads_kv(2)
        .packed(sequences)
        .max_lengths(longest, longest)
}

#[test]
fn packed_batches_that_change_at_every_step_take_a_few_entries() {
    let mut random = fastrand::Rng::with_seed(0);
    let steps = (0..200).flat_map(|_| {
        let step = packed(random.usize(12..48), random.usize(10_000..16_384), random.usize(1400..8192));
        [step.clone(), step.backward()]
    });
    let entries = recorded(steps);
    assert!(entries.len() <= 20, "{:#?}", names(&entries));
}

#[test]
fn a_packed_batch_has_the_pattern_nearest_to_its_offsets() {
    let name = |call: ProblemBuilder, offsets: &[i64]| {
        let file = tempfile::NamedTempFile::new().unwrap();
        Recorder::new(file.path()).unwrap().add(&call.build().unwrap(), None, offsets).unwrap();
        let name = suite::load(file.path().to_str().unwrap()).unwrap()[0].to_string();
        name.split_once("t1500 ").unwrap().1.to_owned()
    };
    assert_eq!(name(packed(4, 1500, 800), &[0, 375, 750, 1125, 1500]), "equal");
    assert_eq!(name(packed(4, 1500, 800), &[0, 200, 1000, 1100, 1500]), "spread");
    assert_eq!(
        name(packed(4, 1500, 800).alignment(Operand::K, 2), &[0, 375, 750, 1125, 1500]),
        "equal exact"
    );
    assert_eq!(
        name(packed(8, 1500, 1500), &[0, 200, 240, 940, 1060, 1220, 1320, 1440, 1500]),
        "one-long:700"
    );
    for unusable in [&[][..], &[0, 900, 100, 1100, 1500], &[i64::MIN, i64::MAX, 0, 0, 0]] {
        assert_eq!(name(packed(4, 1500, 800), unusable), "spread");
    }
}

#[test]
fn many_writers_lose_nothing_and_keep_the_suite_short() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let write = |heads| {
        let recorder = Recorder::new(file.path()).unwrap();
        for length in 100..300 {
            recorder.add(&square(heads, length).build().unwrap(), None, &[]).unwrap();
        }
    };
    thread::scope(|scope| {
        [3, 6].repeat(4).into_iter().for_each(|heads| drop(scope.spawn(move || write(heads))))
    });
    let text = fs::read_to_string(file.path()).unwrap();
    let workloads = suite::parse(text.as_bytes(), "recorded").unwrap();
    assert_eq!(text.matches("[[problem]]").count(), workloads.len());
    for heads in [3, 6] {
        let lengths: Vec<_> = workloads.iter().filter(|it| it.heads == heads).map(|it| it.len_q).collect();
        assert_eq!(lengths[..MAX_EXACT_SIZES], Vec::from_iter(100..108));
        assert!(lengths.len() <= MAX_EXACT_SIZES + 3 * 3 && lengths.contains(&256), "{lengths:?}");
    }
}

#[test]
fn an_edited_suite_is_only_added_to() {
    let text = "\u{feff}# Mine.\r\ninclude = ['dense']\r\n[[problem]]\r\nbatch = 1\r\nheads = 1\r\nhead_dim = 8\r\n\
                len_q = [1, 2] # No line end.";
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(file.path(), text).unwrap();
    Recorder::new(file.path()).unwrap().add(&square(3, 9).build().unwrap(), None, &[]).unwrap();
    let added = "\n[[problem]]\nbatch = 2\nheads = 3\nlen_q = 9\nhead_dim = 64\ndtype = \"bf16\"\n";
    assert_eq!(fs::read_to_string(file.path()).unwrap(), format!("{text}{added}"));
}

#[test]
fn another_kind_of_file_is_left_alone() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for contents in [&b"import torch"[..], b"\xff\xfe", b"[[record]]", b"format = 2", b"problem = []"] {
        fs::write(file.path(), contents).unwrap();
        let refusal = Recorder::new(file.path()).unwrap_err().to_string();
        assert!(refusal.starts_with(&format!("cannot record to {}", file.path().display())), "{refusal}");
        assert_eq!(fs::read(file.path()).unwrap(), contents);
    }
    assert!(Recorder::new("/dev/null".as_ref()).unwrap_err().to_string().contains("not a plain file"));
}

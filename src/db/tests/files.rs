//! Reading, writing and merging records.

use std::{fs, thread};

use super::*;

fn edited(from: &str, to: &str) -> String {
    let text = Database::from_iter([record(square(1024))]).to_string();
    assert!(text.contains(from), "{text}");
    text.replace(from, to)
}

#[test]
fn a_file_is_sorted_and_reads_back() {
    let database: Database = [4096, 512, 1024].map(square).map(record).into_iter().collect();
    let text = database.to_string();
    let places = [512, 1024, 4096].map(|length| text.find(&format!("len_q = {length},")).unwrap());
    assert!(places.is_sorted() && text.lines().count() == 2 + 3 * 7, "{text}");
    assert!(text.contains("pingpong = false"), "{text}");
    assert_eq!(Database::parse(&text, "db").unwrap(), database);
    let untidy = format!(
        "\u{feff}{}",
        text.replace('\n', "\r\n").replace("bf16", "BFloat16").replace("sm_90", "H100")
    );
    assert_eq!(Database::parse(untidy, "db").unwrap(), database);
}

#[test]
fn a_search_is_summed_up_in_one_line() {
    let candidates = Candidates::of([14.0, 10.00004, 30.0, 12.0, 11.5], ["wrong", "spills", "spills"]);
    let database = Database::from_iter([Record { candidates, ..record(square(1024)) }]);
    let line = "candidates = { timed = 5, spread_us = [10.0, 11.5, 12.0, 14.0, 30.0], \
                rejected = { spills = 2, wrong = 1 } }\n";
    assert!(database.to_string().contains(line), "{database}");
    assert_eq!(Database::parse(database.to_string(), "db").unwrap(), database);
}

#[test]
fn a_bad_file_is_named_with_its_line_and_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("mine.toml");
    for (text, words) in [
        (edited("head_dim", "head_dmi"), "line 5: unknown key `head_dmi`; did you mean `head_dim`?"),
        (edited("time_us", "time_ms"), "line 7: unknown key `time_ms`; did you mean `time_us`?"),
        (edited("bf16", "bf61"), "line 5: unknown dtype `bf61`"),
        (edited("= 11.5", "= = 1"), "line 8"),
        (edited("format = 1", "format = 2\nnovelty = 1"), "has format 2"),
        (edited("format = 1", ""), "missing field `format`"),
    ] {
        fs::write(&path, &text).unwrap();
        let message = Database::update(&path, |_| ()).unwrap_err().to_string();
        assert!(message.contains("mine.toml") && message.contains(words), "{message}");
        assert_eq!(fs::read_to_string(&path).unwrap(), text);
    }
}

#[test]
fn an_edited_record_is_skipped_but_survives_a_rewrite() {
    for (from, to, words) in [
        ("block_q = 128", "block_q = 100", "block_q is 100"),
        ("block_q = 128", "block_q = \"1; evil()\"", "give a whole number"),
        ("block_q = 128", "blockq = 128", "did you mean `block_q`"),
        ("\"hopper\"", "\"hoper\"", "did you mean `hopper`"),
        ("head_dim = 128", "head_dim = 512", "512"),
        ("sm_count = 132", "sm_count = 0", "sm_count is 0"),
    ] {
        let database = Database::parse(edited(from, to), "db").unwrap();
        let dispatcher = Dispatcher::new(target(), Some(GPU), [(Source::User, &database)]);
        let reason = database.records().next().unwrap().checked().unwrap_err().to_string();
        assert!(reason.contains(words), "{to}: {reason}");
        assert_eq!(found(&dispatcher, square(1024)), None);
        assert!(database.to_string().contains(to));
    }
}

#[test]
fn a_retired_knob_is_dropped_and_a_misspelt_one_is_reported() {
    let stored =
        |to| Database::parse(edited("block_q =", to), "db").unwrap().records().next().unwrap().config.clone();
    let as_packed = |from, to| StoredConfig::of_line(&tiled(128).to_string().replace(from, to));
    for older in [stored("bygone = 3, block_q ="), as_packed("block_q", "bygone block_q")] {
        assert_eq!(older.parse().unwrap(), tiled(128));
        assert!(older.retired_knobs().eq(["bygone"]));
    }
    for misspelt in [stored("blockq ="), as_packed("block_q", "blockq")] {
        assert!(misspelt.parse().unwrap_err().to_string().contains("did you mean `block_q`"));
    }
}

#[test]
fn a_record_is_stale_only_if_its_own_kernels_differ() {
    let fresh = record(square(1024)).with_current_kernels().unwrap();
    let read = Database::parse(Database::from_iter([fresh.clone()]).to_string(), "db").unwrap();
    assert!(!read.records().next().unwrap().is_stale());
    let of_other_kernels = Record { config: (&tiled(64)).into(), ..fresh };
    assert!(of_other_kernels.is_stale());
    assert_eq!(found(&dispatcher([of_other_kernels]), square(1024)), Some(square(1024)));
}

#[test]
fn concurrent_writers_lose_no_record() {
    let folder = tempfile::tempdir().unwrap();
    let path = &folder.path().join("new/db.toml");
    thread::scope(|scope| {
        for writer in 1..=16 {
            scope.spawn(move || {
                Database::update(path, |it| it.insert(record(square(1024 * writer)))).unwrap()
            });
        }
    });
    assert_eq!(Database::read(path).unwrap().records().len(), 16);
}

#[test]
fn merging_keeps_the_faster_current_record_in_any_order() {
    let timed = |time_us| Record { time_us, ..record(square(1024)) }.with_current_kernels().unwrap();
    let mut stale = timed(1.0);
    stale.measured_on.kernels = "0123".to_owned();
    let mut records = [timed(3.0), stale, timed(2.0)];
    for _ in 0..3 {
        records.rotate_left(1);
        assert_eq!(Database::from_iter(records.clone()), Database::from_iter([timed(2.0)]));
    }
}

#[test]
fn every_shipped_record_is_usable() {
    for record in Database::shipped().unwrap().records() {
        assert!(record.checked().is_ok(), "{}: {:?}", record.workload, record.checked());
        let mut causes = record.candidates.rejected.keys();
        assert!(causes.all(|cause| cause == "spills"), "{}: {:?}", record.workload, record.candidates);
    }
}

#[test]
fn a_file_that_cannot_be_looked_at_is_not_taken_for_an_absent_one() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("loop");
    std::os::unix::fs::symlink(&path, &path).unwrap();
    assert!(Database::read_or_empty(&path).unwrap_err().to_string().contains("cannot read"));
}

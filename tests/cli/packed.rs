//! Packed batches, through each command that takes a problem.

use sdpa_tune::internals::workload::suite;

use super::*;

const PACKED: &str = "--gpu sm_90 --heads 2 --head-dim 16 --lengths";
const NAME: &str = "bf16 b3 h2 s40 d16 t52 listed";

#[test]
fn a_file_of_lengths_is_explained_emitted_and_bundled() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("Lengths.json"), "\u{feff}[12,\r\n0,\r\n40]\r\n").unwrap();
    let explained = sandbox.json(&format!("explain {PACKED} Lengths.json"));
    assert_eq!(explained["shape"], NAME);
    assert_eq!(explained["problem"]["lengths"], serde_json::json!([12, 0, 40]));
    assert!(sandbox.run(&format!("emit {PACKED} 12,0,40")).succeeded().out.contains(NAME));

    sandbox.run(&format!("cache fill {PACKED} Lengths.json")).succeeded();
    sandbox.run(&format!("bundle {PACKED} Lengths.json --out packed.bundle")).succeeded();
    sandbox.run("bundle --verify packed.bundle").succeeded();
    let mut served = sandbox.command(&format!("explain {PACKED} 12,0,40"));
    assert!(finish(served.env("SDPA_TUNE_BUNDLE", "packed.bundle")).succeeded().out.contains("the bundle"));
}

#[test]
fn a_record_keeps_its_lengths_and_the_report_counts_them() {
    let sandbox = Sandbox::new();
    let text = b"[[problem]]\nheads = 125\nhead_dim = 16\nlengths = [30, 0, 40]";
    let workload = suite::parse(text, "mine").unwrap().remove(0);
    let config = kernels::default_config(&workload.problem().unwrap(), &target()).unwrap();
    let record = Record::placeholder(workload.clone(), &config, Machine::new("H100", target(), "13.0"));
    Database::update(&sandbox.path("mine.toml"), |database| database.insert(record)).unwrap();
    assert_eq!(
        Database::read(&sandbox.path("mine.toml")).unwrap().records().next().unwrap().workload,
        workload
    );

    let line = "explain --db mine.toml --gpu sm_90 --heads 125 --head-dim 16 --lengths 30,0,40";
    assert_eq!(sandbox.json(line)["exact"], true);
    sandbox.run("report --db mine.toml").succeeded();
    let page = fs::read_to_string(sandbox.path("out/report.html")).unwrap();
    // 125 heads × 2500 scores × 64 operations in 1 µs.
    assert!(page.contains("b3 h125 s40 d16 t70 listed") && page.contains("20.0"), "{page}");
}

#[test]
fn lengths_that_cannot_be_are_refused() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("lengths"), "12 many").unwrap();
    for (flags, words) in [
        ("lengths", "lengths: length 2 is `many`"),
        ("one-lung", "did you mean `one-long`"),
        ("spread --batch 2 --len-q 10 --tokens 21", "give 10 to 20"),
        ("12,40 --len-q 39", "do not fit"),
        ("spread --mask padding", "takes no mask tensor"),
    ] {
        sandbox.run(&format!("explain {PACKED} {flags}")).refused(words);
    }
}

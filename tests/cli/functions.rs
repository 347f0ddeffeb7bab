//! Score and mask functions, through each command that takes a problem.

use sdpa_tune::internals::workload::suite;

use super::*;

const FLAGS: &str = "--gpu sm_90 --batch 1 --heads 2 --len-q 3000 --head-dim 16 --score s+table0[h]*(j-i) \
    --table fp32[2] --keep (i-j)%number0==0 --number 4";
const SUITE: &str = "[[problem]]\nbatch = 1\nheads = 2\nlen_q = 3000\nhead_dim = 16\n\
    score = 'score + table0[head] * (key - query)'\ntables = ['fp32[2]']\nkeep = '(i - j) % number0 == 0'\nnumbers = [4]";

#[test]
fn they_are_emitted_as_readable_cuda() {
    let source = Sandbox::new().run(&format!("emit {FLAGS}")).succeeded().out;
    for part in
        ["float score_function(", "wrapping_sub(at.key, at.query)", "element<F32>(p.table0", "p.divisor0"]
    {
        assert!(source.contains(part), "no {part} in {source}");
    }
}

#[test]
fn a_suite_and_the_flags_name_one_record() {
    let (sandbox, workload) = (Sandbox::new(), suite::parse(SUITE.as_bytes(), "mine").unwrap().remove(0));
    let config = kernels::default_config(&workload.problem().unwrap(), &target()).unwrap();
    let record = Record::placeholder(workload.clone(), &config, Machine::new("H100", target(), "13.0"));
    Database::update(&sandbox.path("mine.toml"), |database| database.insert(record)).unwrap();
    let stored = Database::read(&sandbox.path("mine.toml")).unwrap();
    assert_eq!(stored.records().next().unwrap().workload, workload);

    let is_exact = |flags: &str| sandbox.json(&format!("explain --db mine.toml {flags}"))["exact"] == true;
    assert!(is_exact(FLAGS) && !is_exact(&FLAGS.replace("(j-i)", "j")));
    sandbox.run("report --db mine.toml").succeeded();
}

#[test]
fn a_bundle_has_the_kernels_of_its_own_functions_only() {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("bundle {FLAGS} --sizes-only --out mine.bundle")).succeeded();
    let verify = |flags: &str| sandbox.run(&format!("bundle --verify mine.bundle --sizes-only {flags}"));
    verify(&FLAGS.replace("--number 4", "--number 9")).succeeded();
    assert_ne!(verify(&FLAGS.replace("==0", "==1")).status, 0);
    assert!(sandbox.run("bundle --list mine.bundle").succeeded().out.contains("scan_function"));
}

#[test]
fn mistakes_are_refused_with_their_place() {
    let sandbox = Sandbox::new();
    for (flags, words) in [
        ("--score s+kye", "character 3"),
        ("--keep i-j", "true or false"),
        ("--score s+table0[h]", "not among the call's 0 tables"),
        ("--score s+table0[h] --table fp32", "fp32[16, 257]"),
        ("--score s*number0 --number half", "is no number"),
        ("--number 3", "give `score` or `keep`"),
    ] {
        sandbox.run(&format!("explain --gpu sm_90 {flags}")).refused(words);
    }
}

//! Paged caches, through each command that takes a problem.

use sdpa_tune::internals::workload::suite;

use super::*;

const PAGED: &str = "--gpu sm_90 --heads 4 --heads-kv 1 --head-dim 16 --page";

#[test]
fn a_cache_is_explained_emitted_and_bundled() {
    let sandbox = Sandbox::new();
    let flags = format!("{PAGED} 16 --lengths 300,0,40");
    let name = "bf16 b3 h4/1 s1x300 d16 t3x340 listed page16";
    assert_eq!(sandbox.json(&format!("explain {flags}"))["shape"], name);
    assert!(sandbox.run(&format!("emit {flags}")).succeeded().out.contains(name));

    sandbox.run(&format!("bundle {flags} --out paged.bundle")).succeeded();
    sandbox.run(&format!("bundle --verify paged.bundle {flags}")).succeeded();
    let listed = sandbox.run("bundle --list paged.bundle").succeeded().out;
    assert!(["list_spans", "finish_spans", "merge_results"].iter().all(|it| listed.contains(it)), "{listed}");
}

#[test]
fn a_record_of_decoding_is_found_and_reported_by_its_bytes() {
    let sandbox = Sandbox::new();
    let text = b"[[problem]]\nheads = 4\nheads_kv = 1\nhead_dim = 16\npage = 5\nlengths = [700, 0, 534]";
    let workload = suite::parse(text, "mine").unwrap().remove(0);
    let config = kernels::default_config(&workload.problem().unwrap(), &target()).unwrap();
    let record = Record::placeholder(workload.clone(), &config, Machine::new("H100", target(), "13.0"));
    Database::update(&sandbox.path("mine.toml"), |database| database.insert(record)).unwrap();
    assert_eq!(
        Database::read(&sandbox.path("mine.toml")).unwrap().records().next().unwrap().workload,
        workload
    );

    assert_eq!(sandbox.json(&format!("explain --db mine.toml {PAGED} 5 --lengths 700,0,534"))["exact"], true);
    sandbox.run("report --db mine.toml").succeeded();
    let page = fs::read_to_string(sandbox.path("out/report.html")).unwrap();
    // 1234 keys × 64 bytes in 1 µs.
    assert!(page.contains("Decoding, by its winner") && page.contains(">79<"), "{page}");
}

#[test]
fn latent_attention_takes_its_own_family() {
    let flags = "--gpu sm_90 --page 64 --latent --heads 128 --heads-kv 1 --head-dim 64 --head-dim-v 512";
    let source = Sandbox::new().run(&format!("emit {flags}")).succeeded().out;
    assert!(source.contains(" hopper_latent("), "{source}");
}

#[test]
fn a_stated_maximum_tells_a_padded_prompt_from_single_steps() {
    let takes_tall_tiles = |longest| {
        let flags =
            format!("{PAGED} 16 --batch 256 --tokens 256 --len-q {longest} --len-k 512 --lengths one-long");
        Sandbox::new().run(&format!("explain {flags}")).succeeded().out.contains("hopper_forward")
    };
    assert_eq!([1, 256].map(takes_tall_tiles), [false, true]);
}

#[test]
fn caches_that_cannot_be_are_refused() {
    let sandbox = Sandbox::new();
    for (flags, words) in [
        ("0", "page"),
        ("16 --backward", "no gradients"),
        ("16 --mask padding", "mask tensor"),
        ("16 --lengths 12,40 --len-k 39", "do not fit"),
        ("16 --batch 2 --len-k 10 --tokens-k 21", "give 1 to 20"),
    ] {
        sandbox.run(&format!("explain {PAGED} {flags}")).refused(words);
    }
    sandbox.run("explain --gpu sm_90 --latent").refused("only a call on a cache");
}

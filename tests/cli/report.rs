//! `sdpa-tune report`.

use super::*;

const DATABASE: &str = include_str!("../formats/database-1.toml");

fn page_of(database: &str) -> String {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("<u>.toml"), database).unwrap();
    sandbox.run("report --db <u>.toml").succeeded();
    fs::read_to_string(sandbox.path("out/report.html")).unwrap()
}

#[test]
fn a_page_shows_rates_gains_spreads_and_rejections() {
    let page = page_of(DATABASE);
    // 2 × 8 heads × 2,001,000 scores × 256 operations in 20 µs.
    for words in
        ["409.8", "×1.250", "+5.0%", "9 timed: median ×1.20, slowest ×2.50; 2 spills; 1 wrong", "<circle"]
    {
        assert!(page.contains(words), "no {words} in {page}");
    }
    assert_eq!(page.matches("<h2>Fixture").count(), 2);
}

#[test]
fn text_from_a_file_stays_text() {
    let marked =
        DATABASE.replace("Fixture", "<u>{{ 6 * 7 }}").replace("spills", "'<u>'").replace("decode", "<u>");
    let page = page_of(&marked);
    assert!(!page.contains("<u>") && page.contains("&lt;u&gt;{{ 6 * 7 }}"), "{page}");
    assert!(page.contains("unknown kernel family `&lt;u&gt;`"), "{page}");
}

#[test]
fn absurd_times_still_give_a_page() {
    for time in ["1e-300", "1e308", "nan"] {
        let page =
            page_of(&DATABASE.replace("time_us = 20.0", &format!("time_us = {time}")).replace("24.0", time));
        assert!(page.contains("bf16 b2 h8 s2000") && !page.contains("NaN%"), "{page}");
    }
}

#[test]
fn with_no_records_of_ones_own_it_shows_the_shipped_ones_and_replaces_only_a_report() {
    let sandbox = Sandbox::with_record();
    for _ in 0..2 {
        assert_eq!(
            sandbox.json("report --out page")["records"],
            Database::shipped().unwrap().records().len()
        );
    }
    let page = fs::read_to_string(sandbox.path("page")).unwrap();
    assert!(page.contains("<polyline") && page.contains("16384 tokens, 16 heads, causal"));
    assert!(["<script", "src=", "href=", "url("].iter().all(|outside| !page.contains(outside)));
    sandbox.run("report --out mine.toml").refused("mine.toml exists and is no report");
}

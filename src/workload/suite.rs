//! Suites: lists of workloads, built in or from a file.

use std::{collections::HashSet, path::Path};

use include_dir::{Dir, include_dir};
use serde::{Deserialize, de::IgnoredAny};

use super::{Grid, Workload, grid::MAX_WORKLOADS};
use crate::{
    error::{Result, ensure, error, suggestion},
    files,
};

static BUILT_IN: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/tuning/suites");

pub const FORMAT: u32 = 1;
pub const MAX_BYTES: u64 = 16 << 20;

pub fn names() -> Vec<&'static str> {
    let suites = BUILT_IN.files().filter_map(|file| file.path().to_str()?.strip_suffix(".toml"));
    let mut names: Vec<_> = suites.collect();
    names.sort_unstable();
    names
}

/// A built-in suite, or else a file.
pub fn load(suite: &str) -> Result<Vec<Workload>> {
    let is_path = suite.contains(['/', '.']) || Path::new(suite).is_file();
    if is_path && !names().contains(&suite) {
        return parse(&files::read_limited(suite.as_ref(), MAX_BYTES)?, suite);
    }
    built_in(suite)
}

fn built_in(name: &str) -> Result<Vec<Workload>> {
    let file = BUILT_IN.get_file(format!("{}.toml", name.trim().to_lowercase()));
    let file =
        file.ok_or_else(|| error!(Invalid, "unknown suite `{name}`; {}", suggestion(name, &names())))?;
    parse(file.contents(), &format!("suite {name}"))
}

pub fn parse(bytes: &[u8], name: &str) -> Result<Vec<Workload>> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Part {
        #[serde(rename = "format")]
        _format: Option<IgnoredAny>,
        #[serde(default)]
        include: Vec<String>,
        #[serde(default)]
        problem: Vec<Grid>,
    }
    let text = files::as_utf8(bytes, name)?;
    files::check_format(text, name, FORMAT)?;
    let (mut workloads, mut own) = (Vec::new(), Vec::new());
    for part in files::parse_parts(text, name) {
        let (Part { include, problem, .. }, part) = part?;
        let located = |cause| error!(File, "{name}, line {}: {cause}", part.line());
        for suite in include {
            workloads.extend(built_in(&suite).map_err(located)?);
        }
        for grid in problem {
            own.extend(grid.workloads().map_err(located)?);
        }
        let count = workloads.len() + own.len();
        ensure!(count <= MAX_WORKLOADS, File, "{name} has over {MAX_WORKLOADS} problems; split it");
    }
    workloads.extend(own);
    ensure!(!workloads.is_empty(), File, "{name} has no problems; add a [[problem]] table");
    Ok(distinct(workloads))
}

pub fn distinct(mut workloads: Vec<Workload>) -> Vec<Workload> {
    let mut seen = HashSet::new();
    workloads.retain(|workload| seen.insert(workload.clone()));
    workloads
}

#[cfg(test)]
mod tests {
    use super::*;

    const SMALL: &str = "[[problem]]\nbatch = 2\nheads = 8\nlen_q = [64, 128]\nhead_dim = 32\n";

    fn shapes(text: &str) -> Vec<String> {
        parse(text.as_bytes(), "mine").unwrap().iter().map(Workload::to_string).collect()
    }

    #[test]
    fn every_built_in_suite_loads() {
        for name in names() {
            assert!(!load(name).unwrap().is_empty(), "{name}");
        }
    }

    #[test]
    fn a_written_workload_reads_back_as_a_suite() {
        let prompts = format!("{SMALL}len_k = 128\npage = 16\nlengths = 'spread'");
        for workload in [load("default").unwrap(), parse(prompts.as_bytes(), "mine").unwrap()].concat() {
            let written = format!("[[problem]]\n{}", toml::to_string(&workload).unwrap());
            assert_eq!(parse(written.as_bytes(), "written").unwrap(), [workload]);
        }
    }

    #[test]
    fn dense_keeps_tokens_and_hidden_size_fixed_and_is_part_of_the_default() {
        let (dense, default) = (load("dense").unwrap(), load("default").unwrap());
        assert_eq!(dense.len(), 18);
        for workload in dense {
            assert_eq!((workload.batch * workload.len_q, workload.heads * workload.head_dim), (16384, 2048));
            assert!(default.contains(&workload));
        }
    }

    #[test]
    fn lists_multiply_out_and_repeats_count_once() {
        assert_eq!(
            shapes(&format!("{SMALL}heads_kv = 2\ncausal = [false, true]\n{SMALL}heads_kv = 2")),
            [
                "bf16 b2 h8/2 s64 d32",
                "bf16 b2 h8/2 s128 d32",
                "bf16 b2 h8/2 s64 d32 causal",
                "bf16 b2 h8/2 s128 d32 causal"
            ]
        );
    }

    #[test]
    fn other_spellings_mean_the_same() {
        let untidy =
            format!("\u{feff}format = 1\n{SMALL}dtype = ' BFloat16'\ncausal = 'FALSE'").replace('\n', "\r\n");
        assert_eq!(shapes(&untidy), shapes(SMALL));
    }

    #[test]
    fn either_causal_corner_is_spelled_and_read_back() {
        let text = format!("{SMALL}len_k = 256\ncausal = [true, 'top-left', 'Bottom_Right']");
        let workloads = parse(text.as_bytes(), "mine").unwrap();
        assert_eq!(workloads.len(), 4);
        assert_eq!(workloads[2].to_string(), "bf16 b2 h8 s64x256 d32 causal=bottom-right");
        assert_eq!(workloads[2].problem().unwrap().rules.visible(0, 64, 256), 0..193);
        for workload in workloads {
            assert_eq!(toml::from_str(&toml::to_string(&workload).unwrap()), Ok(workload));
        }
    }

    #[test]
    fn a_problem_may_be_an_exact_call() {
        let call = "call = { dtype = 'fp16', shape = [1, 2, 9, 8], mask = 'fp32', weights = 'averaged' }";
        let text = format!("[[problem]]\n{call}\nmask = ['bias', 'documents:2:min']");
        assert_eq!(shapes(&text), ["fp16 b1 h2 s9 d8 bias exact", "fp16 b1 h2 s9 d8 documents:2:min exact"]);
        for (more, words) in [
            ("batch = 2", "line 1: a `call` says it all"),
            ("mask = 'window:3'", "only the pattern"),
            ("tokens_k = 9", "on a cache `tokens_k`"),
            ("mask = 'padding'", "no mask of the kind of `padding`"),
        ] {
            let refusal = parse(format!("[[problem]]\n{call}\n{more}").as_bytes(), "mine").unwrap_err();
            assert!(refusal.to_string().contains(words), "{refusal}");
        }
    }

    const HEADS: &str = "[[problem]]\nheads = 2\nhead_dim = 8\n";
    const PACKED_CALL: &str =
        "[[problem]]\ncall = { dtype = 'bf16', shape = [1, 2, 900, 8], sequences = 3, backward = true";

    #[test]
    fn a_packed_problem_is_sized_by_its_keys_or_its_list_and_reads_back() {
        let of_keys = [
            (
                "lengths = ['equal', 'Spread', 'one_long']\nbatch = 4\nlen_q = 96",
                &["b4 h2 s96 d8 t384 equal", "b4 h2 s96 d8 t192 spread", "b4 h2 s96 d8 t114 one-long"][..],
            ),
            ("lengths = 'spread'\ntokens = 192\nlen_q = 96", &["b4 h2 s96 d8 t192 spread"]),
            (
                "lengths = 'spread:50'\nbatch = 9\ntokens = 192\nlen_q = 96\nlen_k = 192",
                &["b9 h2 s96x192 d8 t192x384 spread:50"],
            ),
            (
                "lengths = 'equal'\nbatch = 4\nlen_q = 1\nlen_k = 99\ntokens_k = 200",
                &["b4 h2 s1x99 d8 t4x200 equal"],
            ),
            ("lengths = [[5, 0, 70], [9]]", &["b3 h2 s70 d8 t75 listed", "b1 h2 s9 d8 t9 listed"]),
            (
                "lengths = [5, 0, 70]\nlen_q = 75\nmask = 'key-lengths'",
                &["b3 h2 s75 d8 t75 listed key-lengths"],
            ),
        ];
        let of_calls = [
            ("}", &["b3 h2 s900 d8 t900 spread backward"][..]),
            (
                ", query_lengths = true }\nlengths = 'one-long'",
                &["b3 h2 s900 d8 t900 one-long backward exact"],
            ),
            (", max_len_q = 99 }\nlengths = [1, 99, 7]", &["b3 h2 s99x900 d8 t900 listed backward exact"]),
        ];
        let of_keys = of_keys.map(|(keys, names)| (format!("{HEADS}{keys}"), names));
        for (text, names) in
            of_keys.into_iter().chain(of_calls.map(|(end, names)| (format!("{PACKED_CALL}{end}"), names)))
        {
            assert_eq!(shapes(&text), names.iter().map(|it| format!("bf16 {it}")).collect::<Vec<_>>());
            for workload in parse(text.as_bytes(), "mine").unwrap() {
                assert_eq!(toml::from_str(&toml::to_string(&workload).unwrap()), Ok(workload.clone()));
                assert_eq!(
                    serde_json::from_value::<Workload>(serde_json::json!(workload)).unwrap(),
                    workload
                );
                assert_eq!(workload.forward().unwrap().sequences(), workload.sequences());
            }
        }
    }

    #[test]
    fn a_cache_with_a_function_reads_back_with_its_keys_in_use() {
        let cache = format!("{HEADS}page = 16\nbatch = 4\nlen_k = 256\nscore = 's * 2'\n");
        for (more, keys) in [("", 1024), ("tokens_k = 100", 100), ("lengths = [9, 0, 200, 1]", 210)] {
            let workload = parse(format!("{cache}{more}").as_bytes(), "mine").unwrap().remove(0);
            let sent: Workload = serde_json::from_value(serde_json::json!(workload)).unwrap();
            assert_eq!(sent.sequences().iter().map(|it| it[1]).sum::<u32>(), keys);
            assert_eq!(sent, workload);

            let table = toml::to_string(&std::collections::BTreeMap::from([("problem", [&workload])]));
            assert_eq!(parse(table.unwrap().as_bytes(), "mine").unwrap(), [workload]);
        }
    }

    #[test]
    fn flops_count_the_real_lengths() {
        let flops =
            |keys| parse(format!("{HEADS}causal = true\n{keys}").as_bytes(), "mine").unwrap()[0].flops();
        assert_eq!(flops("lengths = [3, 0, 4]"), 64.0 * (6.0 + 10.0));
        assert_eq!(flops("lengths = 'spread'\nbatch = 3\ntokens = 7\nlen_q = 4"), 64.0 * (10.0 + 3.0 + 1.0));
    }

    #[test]
    fn mistakes_are_named_with_their_line() {
        let thousand = format!("{:?}", (1..=1000).collect::<Vec<_>>());
        for (text, words) in [
            (format!("{SMALL}casual = true"), "line 6: unknown key `casual`; did you mean `causal`?"),
            (format!("{SMALL}dtype = 'bf61'"), "line 6: cannot use \"bf61\""),
            (format!("{SMALL}causal = 'bottom-rihgt'"), "did you mean `bottom-right`"),
            (format!("{SMALL}len_k = -1"), "line 6: cannot use -1"),
            (format!("{SMALL}len_k = []"), "line 6: the list is empty"),
            (format!("{SMALL}{SMALL}heads_kv = 3"), "line 6: Q has 8 heads and K has 3"),
            (format!("{SMALL}len_k = 0"), "line 1: len_k is 0"),
            (format!("{SMALL}tokens = 4096"), "one of batch and tokens"),
            (format!("{SMALL}tokens_k = 4096"), "only a packed batch has tokens_k"),
            (format!("{SMALL}lengths = 'sprad'"), "line 6: unknown lengths `sprad`; did you mean `spread`?"),
            (
                format!("{SMALL}lengths = 'equal'\ntokens = 200"),
                "tokens is 200, with batch 2 and len_q 64; give 64 to 128",
            ),
            (
                format!("{SMALL}lengths = [60, 59, 9]"),
                "3 lengths of up to 60 and 128 in all do not fit 2 sequences",
            ),
            (format!("{HEADS}lengths = [4, -1]"), "line 4: length 2 is `-1`"),
            (format!("{HEADS}lengths = 4"), "give a pattern, or a list"),
            (format!("{HEADS}lengths = 'equal'\nlen_q = 1\nbatch = 4000000000"), "tune one of up to"),
            (format!("{PACKED_CALL} }}\nlengths = [900, 1, 1]"), "do not fit"),
            (
                "[[problem]]\ncall = { dtype = 'bf16', shape = [2, 2, 9, 8], cache = true }\ntokens_k = 19"
                    .to_owned(),
                "give 1 to 18",
            ),
            (
                "[[problem]]\ncall = { dtype = 'bf16', shape = [1, 2, 9, 8] }\nlengths = 'equal'".to_owned(),
                "only a packed call",
            ),
            (format!("{SMALL}len_k = {thousand}\nhead_dim_v = {thousand}"), "over 100000 problems"),
            ("include = ['dens']".to_owned(), "line 1: unknown suite `dens`; did you mean `dense`?"),
            ("format = 2\nnew_key = 1".to_owned(), "has format 2"),
            (String::new(), "has no problems"),
        ] {
            let message = parse(text.as_bytes(), "mine").unwrap_err().to_string();
            assert!(message.starts_with("mine") && message.contains(words), "{message}");
        }
    }
}

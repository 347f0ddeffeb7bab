use std::time::{Duration, Instant};

use proptest::prelude::*;

use super::*;
use crate::{
    problem::{DType, Problem, ProblemBuilder},
    verify::random_functions as random,
};

fn call() -> ProblemBuilder {
    random::with_captures(Problem::builder(DType::F32, [2, 4, 99, 8]))
}

fn refusal(text: &str) -> String {
    text.parse::<Expr>().and_then(|it| call().score(it).build()).expect_err(text).to_string()
}

/// Table 0 holds multiples of 1/64 in no order, each raised by `raised`, and table 1 small integers.
fn evaluate(problem: &Problem, at: Position, score: f64, raised: ([u32; 4], f32)) -> evaluate::Evaluated {
    let load = |place, index @ [.., row, column]: [u32; 4]| match place {
        0 => ((row * 17 + column) * 37 % 128) as f32 / 64.0 - 0.99 + raised.1 * f32::from(index == raised.0),
        _ => column as f32 - 20.0,
    };
    let options = &problem.options;
    Evaluator::new(problem.functions.unwrap(), &options.tables, &options.numbers, load).score(at, score)
}

const AT: Position = Position { batch: 1, head: 2, query: 5, key: 12, queries: 99, keys: 99 };

fn value(text: &str) -> f64 {
    evaluate(&call().score(text.parse().unwrap()).build().unwrap(), AT, 0.5, ([0; 4], 0.0)).score
}

#[test]
fn operators_bind_and_round_as_in_python() {
    let known = [
        ("1 + 2 * 3 ** 2", 19.0),
        ("-2 ** 2", -4.0),
        ("2.0 ** -1 ** 2", 0.5),
        ("(i - j) // 2", -4.0),
        ("(i - j) % 4", 1.0),
        ("j % -5", -3.0),
        ("(i - j) / 2", -3.5),
        ("-7.5 % 2", 0.5),
        ("7.5 // -2", -4.0),
        ("1 // 0.1", 9.0),
        ("3 % inf", 3.0),
        ("1 << 2 + 1 | 1", 9.0),
        ("i < j and not h == 3 or false", 1.0),
        ("~i", -6.0),
        ("int(-2.7)", -2.0),
        ("clamp(j, 0, 10) + where(b, 100, 200)", 110.0),
        ("far = j - i;\n far * far;", 49.0),
        ("1_000 + 1e-1 * 0", 1000.0),
        ("number0 + number1 + s", 8.25),
        ("long(j) * 2147483647 // 2147483647", 12.0),
    ];
    for (text, expected) in known {
        assert_eq!(value(text), expected, "{text}");
    }
}

#[test]
fn nothing_traps_and_no_index_leaves_its_table() {
    let known = [
        ("j // 0 + j % 0", 0.0),
        ("int(1 << 31) // -1 < 0", 1.0),
        ("(j << 99) + (-j >> -1)", -1.0),
        ("table1[-1]", 29.0),
        ("table1[-50]", -20.0),
        ("table1[50]", 29.0),
        ("table1[-51]", 29.0),
        ("table1[long(1) << 32]", 29.0),
    ];
    for (text, expected) in known {
        assert_eq!(value(text), expected, "{text}");
    }
}

#[test]
fn derivatives_are_finite_at_a_flat_branch_and_a_zero_base() {
    for text in ["sqrt(max(0, s - 1))", "float(i - i) ** (2 + table0[h, j] + s)", "(s - 0.5) ** float(i - i)"]
    {
        let problem = call().score(text.parse().unwrap()).backward().table_grad(0).build().unwrap();
        let found = evaluate(&problem, AT, 0.5, ([0; 4], 0.0));
        assert!(found.slope == 0.0 && found.terms.iter().all(|it| it.2 == 0.0), "{text}: {found:?}");
    }
}

#[test]
fn a_mistake_is_named_with_its_place() {
    let known = [
        ("", "character 1 (its end): expected a number"),
        ("score + ", "character 9 (its end)"),
        ("score + querry", "character 9 (`querry`): unknown name `querry`; did you mean `query`"),
        ("(score", "expected `)`"),
        ("score 2", "character 7 (`2`): expected an operator"),
        ("0 < i < j", "comparisons do not chain"),
        ("min(s)", "`min` takes 2, and is given 1"),
        ("key = 1; key", "`key` has a meaning already"),
        ("é + 99999999999999999999", "character 1"),
        ("s + 99999999999999999999", "fits 64 bits"),
        ("s + table2[h]", "`table2[head]` is not among the call's 2 tables"),
        ("table0[h]", "has 1 indices for 2 axes"),
        ("table1[s]", "no integer"),
        ("number2", "not among the call's 2 numbers"),
        ("s & 1", "works on bits"),
        ("i ** j", "power of integers"),
    ];
    for (text, part) in known {
        assert!(refusal(text).contains(part), "{text}: {}", refusal(text));
    }
}

#[test]
fn a_call_refuses_functions_that_it_cannot_run() {
    let parsed = |text: &str| text.parse::<Expr>().unwrap();
    let scored = || call().score(parsed("s + table0[h, j]"));
    let known = [
        (call(), "give `score` or `keep`"),
        (call().keep(parsed("i - j")), "make it true or false"),
        (call().keep(parsed("s > 0")), "leave the score out"),
        (call().number(0).keep(parsed("j % number2 == 0")), "number2 is a divisor"),
        (scored().table(DType::F32, &[0]), "a size from 1"),
        (scored().table(DType::F32, &[1; 5]), "5 axes"),
        ((0..7).fold(scored(), |it, _| it.table(DType::F32, &[1])), "9 tables"),
        (scored().backward().table_grad(1), "no table of floats"),
        (scored().backward().table_grad(0).deterministic(), "no fixed order"),
        (scored().block_mask(0, 64), "1 or more"),
    ];
    for (builder, part) in known {
        let message = builder.build().expect_err(part).to_string();
        assert!(message.contains(part), "{message}");
    }
}

#[test]
fn huge_text_is_refused_at_once() {
    let doubling: String = (0..600).map(|it| format!("x{} = x{it} * x{it};", it + 1)).collect();
    let known = [
        ("s + ".repeat(1 << 20), "the most is 32768"),
        ("(".repeat(30_000), "nested over 64"),
        ("-".repeat(30_000), "nested over 64"),
        ("2 ** ".repeat(6000), "nested over 64"),
        ("s + ".repeat(6000), "over 512 operations"),
        (format!("x0 = s; {doubling} x600"), "over 512 operations"),
    ];
    let start = Instant::now();
    for (text, part) in known {
        assert!(refusal(&text).contains(part), "{}", refusal(&text));
    }
    assert!(start.elapsed() < Duration::from_secs(2));
}

#[test]
fn the_longest_and_the_most_shared_print_as_text_that_reads_back() {
    let deep = (0..250).fold(Expr::score(), |it, step| Expr::from(step) - it);
    let shared = (0..400).fold(Expr::score(), |it, _| it.clone() * it);
    for expr in [deep, shared] {
        assert_eq!(expr.to_string().parse::<Expr>().unwrap(), expr);
        call().score(expr).backward().build().unwrap();
    }
}

const TOKENS: &str = "s i j h x = ; , ( ) [ ] + - * / // % ** << >> < <= == & | ^ ~ and or not 0 1 -1 2.5 1e9 inf nan \
    2147483648 true table0 table1 number0 number1 min where clamp abs tanh int long float bool floor . _ é";

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2000))]

    #[test]
    fn any_text_is_read_or_refused(
        tokens in prop::collection::vec(prop::sample::select(Vec::from_iter(TOKENS.split(' '))), ..9),
        gap in "[ \n]?",
        noise in "\\PC{0,12}",
        seed: u64,
    ) {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut damaged = random::score(&mut random).to_string();
        let at = random.usize(..damaged.len());
        damaged.replace_range(at..damaged.len().min(at + random.usize(..4)), tokens.first().unwrap_or(&""));
        for text in [tokens.join(&gap), noise, damaged] {
            match text.parse::<Expr>() {
                Err(error) => prop_assert!(error.to_string().contains("at character"), "{error}"),
                Ok(expr) => {
                    prop_assert_eq!(&expr.to_string().parse::<Expr>().unwrap(), &expr);
                    if let Ok(problem) = call().score(expr).backward().table_grad(0).build() {
                        evaluate(&problem, AT, 0.5, ([0; 4], 0.0));
                    }
                }
            }
        }
    }

    #[test]
    fn a_function_reads_back_from_its_text(seed: u64) {
        let mut random = fastrand::Rng::with_seed(seed);
        for expr in [random::score(&mut random), random::keep(&mut random)] {
            prop_assert_eq!(expr.to_string().parse::<Expr>().unwrap(), expr);
        }
    }

    #[test]
    fn derivatives_are_finite_differences(seed: u64, query in 0..99_u32, key in 0..99_u32, score in -3.0..3.0) {
        let expr = random::score(&mut fastrand::Rng::with_seed(seed));
        let (problem, at) = (call().score(expr).backward().table_grad(0).build().unwrap(), Position { query, key, ..AT });
        let found = evaluate(&problem, at, score, ([0; 4], 0.0));
        // Beside a kink, a derivative lies between the differences to either side.
        let check = |slope: f64, step: f64, moved: &dyn Fn(f64) -> f64| {
            let [left, right] = [-step, step].map(|it| (moved(it) - found.score) / it);
            let slack = 0.01 * (1.0 + slope.abs()) + (left - right).abs();
            prop_assert!((slope - (left + right) / 2.0).abs() < slack, "{slope}: {left}, {right}; {:?}", problem.options.score);
            Ok(())
        };
        check(found.slope, 1e-6, &|step| evaluate(&problem, at, score + step, ([0; 4], 0.0)).score)?;
        for &(_, index, _) in &found.terms {
            let slope = found.terms.iter().filter(|it| it.1 == index).map(|it| it.2).sum();
            check(slope, 1.0 / 1024.0, &|step| evaluate(&problem, at, score, (index, step as f32)).score)?;
        }
    }
}

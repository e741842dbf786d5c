//! Text and DOT output, graph queries and debugging hooks.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};

use tensor_graph::prelude::*;
use tensor_graph::{Result, petgraph_0_8};

use crate::support::{assert_error_contains, make_vector, run_and_cross_check};

#[test]
fn expressions_display_in_infix_notation() -> Result<()> {
    let g = Graph::new();
    let (x, y) = (g.input("x", F64, shape![]), g.input("y", F64, [3]));
    let texts = [
        ((x - (y - 1.0)) / (x * 2.0), "(x - (y - 1)) / (x * 2)"),
        ((-x).square() * -(x + y).pow(0.5), "(-x)^2 * (-(x + y)^0.5)"),
        ((3.0 * x.pow(4.0) + 5.0 * x).grad(x)?, "5 + 12 * (x^2 * x)"),
        ((x.sin() * x.exp()).grad(x)?, "sin(x) * exp(x) + exp(x) * cos(x)"),
        (y.slice(0, 1..).sum(0), "sum(y[1..3], axis 0)"),
        ((y + x).named("total").sqrt(), "total = y + x\nsqrt(total)"),
    ];
    for (expr, text) in texts {
        assert_eq!(expr.to_string(), text);
    }
    let ir_text = g.program([x.tanh()]).compile()?.to_string();
    assert_eq!(ir_text, "%0 = input(\"x\"): f64()\n%1 = tanh(%0): f64()\nreturn %1");
    Ok(())
}

#[test]
fn dot_output_has_clusters_and_escapes_names() -> Result<()> {
    let g = Graph::new();
    let x = g.input("a \"b\" {c}\n\\N &lt;", F64, [2]);
    let w = g.parameter(&Param::new("w", F64, [2]));
    let scaled = g.group("outer", || g.group("in\"ner", || w * x.abs()));
    let loss = (scaled - g.constant(&make_vector(&[1.0, 2.0]))).square().sum(..);
    let dot = g.to_dot([loss, loss.grad(w)?])?;
    let clusters =
        ["inputs", "parameters", "constants", "expression", "not differentiated", "gradients"];
    for title in clusters.into_iter().chain(["outer", r#"in\"ner"#]) {
        assert!(dot.contains(&format!("graph [label=\"{title}\"")), "no {title} in {dot}");
    }
    assert!(dot.contains(r#"[label="a \"b\" {c}\n\\N &amp;lt;\nf64(2)""#), "{dot}");
    assert!(
        dot.contains(&format!("n{} -> n{} [style=dashed", w.id()?, loss.grad(w)?.id()?))
            && dot.contains("[headlabel=1]")
    );
    Ok(())
}

#[test]
fn queries_find_nodes_and_copy_keeps_only_dependencies() -> Result<()> {
    let g = Graph::new();
    let (a, b) = (g.input("a", F64, [1]), g.input("b", F64, [1]));
    let difference = (b - a).named("difference");
    let (root, other) = (difference * difference, a.sin());
    let ops =
        |exprs: Vec<Expr<'_>>| exprs.iter().map(|x| x.op().unwrap()).collect::<Vec<_>>().join(" ");
    assert!(g.find("difference").unwrap().is(difference) && g.find("b").unwrap().is(b));
    assert!(g.find("c").is_none() && difference.operands()[0].is(b));
    assert_eq!(g.inputs().iter().filter_map(|x| x.name()).collect::<Vec<_>>(), ["a", "b"]);
    assert_eq!(
        [g.roots(), a.users(), root.dependencies()?].map(ops),
        ["mul sin", "sub sin", "input input sub mul"]
    );
    let view = petgraph_0_8::to_digraph(&g);
    assert_eq!(
        (view.node_count(), view.edge_weights().copied().collect()),
        (5, vec![0, 1, 0, 1, 0])
    );

    let (clone, subgraph) = (g.clone(), Graph::new());
    let _ = clone.find("difference").unwrap().cos();
    let copies = subgraph.copy([other, g.uniform(F64, [1])])?;
    assert_eq!((clone.nodes().len(), ops(subgraph.nodes())), (6, "input sin random".into()));
    assert!(!subgraph.copy([g.roots()[2]])?[0].is(copies[1]));
    assert_eq!(
        run_and_cross_check(&copies[..1], &[("a", &make_vector(&[0.0]))]),
        [make_vector(&[0.0])]
    );
    Ok(())
}

#[test]
fn stop_at_non_finite_reports_first_nan_or_infinity() -> Result<()> {
    let g = Graph::new();
    let x = g.input("x", F64, [2]);
    let (root, line) = (x.sqrt(), line!());
    let masked = x.greater(2.0).select(root, f64::NEG_INFINITY).exp().sum(..);
    let mut runner = g.program([masked.grad(x)?]).stop_at_non_finite().compile()?.runner();
    let mut run_at = |value| runner.run(&Params::new(), [("x", &make_vector(&[3.0, value]))]);
    run_at(1.0)?;
    let location = format!("sqrt at {}:{line}", file!());
    assert_error_contains(run_at(-1.0), &[&location, "first NaN"]);
    assert_error_contains(run_at(0.0), &[&format!("gradient of {location}"), "first NaN"]);
    assert_error_contains(run_at(1e9), &["exp at", "first infinity"]);
    assert_error_contains(run_at(f64::NAN), &["input at", "\"x\""]);
    Ok(())
}

#[test]
fn watch_and_trace_receive_intermediate_values() -> Result<()> {
    let g = Graph::new();
    let x = g.input("x", F64, [1]);
    let log = Arc::new(Mutex::new(Vec::new()));
    let (watched, traced) = (log.clone(), log.clone());
    let program = (g.program([-x.square()]))
        .watch(x.square(), move |value| {
            watched.lock().unwrap().push(("watched".into(), value.clone()))
        })
        .trace(move |step| {
            traced.lock().unwrap().push((step.op().to_string(), step.value().clone()))
        });
    let actual = program.compile()?.runner().run(&Params::new(), [("x", &make_vector(&[3.0]))])?;
    assert_eq!(actual, [make_vector(&[-9.0])]);
    let expected = [("input", 3.0), ("square", 9.0), ("neg", -9.0), ("watched", 9.0)];
    assert_eq!(
        *log.lock().unwrap(),
        expected.map(|(op, value)| (op.to_string(), make_vector(&[value])))
    );
    Ok(())
}

/// The library reads `TENSOR_DUMP` once, so this test runs itself again in a child process.
#[test]
fn tensor_dump_writes_each_stage() -> Result<()> {
    if std::env::var_os("TENSOR_DUMP").is_some() {
        let g = Graph::new();
        let y = g.input("x", F32, shape!["n", 3]).softmax(1);
        return g.program([y]).compile()?.plan(&[("n", 5)]).map(drop);
    }
    let run_child = |directory: &Path| {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.arg("tensor_dump_writes_each_stage").env("TENSOR_DUMP", directory).output().unwrap()
    };
    let directory =
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("dump-{}", std::process::id()));
    assert!(run_child(&directory).status.success());
    let mut paths: Vec<_> = fs::read_dir(&directory).unwrap().map(|x| x.unwrap().path()).collect();
    paths.sort();
    let mut remaining = paths.iter();
    for (suffix, expected) in [
        ("-source.txt", "softmax(%0, axis 1): f32(n,3)"),
        ("-simplify.txt", "exp("),
        ("-specialize.txt", "f32(5,3)"),
        ("-lower.txt", "out0: f32"),
        ("-assign_addresses.txt", "arena: "),
        ("-link.txt", "out0: f32"),
    ] {
        let path = remaining.find(|path| path.to_string_lossy().ends_with(suffix)).expect(suffix);
        let text = fs::read_to_string(path).unwrap();
        assert!(text.contains(expected), "expected `{expected}` in {suffix}:\n{text}");
    }
    let output = run_child(&paths[0]);
    assert!(String::from_utf8_lossy(&output.stdout).contains("TENSOR_DUMP: cannot write"));
    fs::remove_dir_all(directory).unwrap();
    Ok(())
}

//! The plans of loops over small tensors, whose time goes to per-instruction overhead.

use tensor_graph::Result;
use tensor_graph::prelude::*;

use crate::support::{
    assert_error_contains, is_cpu_default_device, run_and_cross_check, test_tensor,
};

fn format_plan(outputs: &[Expr<'_>]) -> Result<String> {
    let program = outputs[0].graph().program(outputs).compile()?;
    Ok(program.plan(&[])?.to_string())
}

#[cfg(feature = "jit")]
#[test]
fn jit_decision_counts_the_iterations_of_enclosing_loops() -> Result<()> {
    for (outer_len, executor) in [(5, "interpreted"), (5000, "compiled")] {
        let g = Graph::new();
        let (last, ()) = g.scan_typed(g.input("x", F64, [50])).length(outer_len).run(|x, ()| {
            // The sort keeps the outer loop from becoming scalar code too.
            let inner = g.scan_typed(g.scalar(F64, 0.0)).over(x.sort(0));
            Ok((inner.run(|sum, x| Ok((0.5 * sum + x, sum * x)))?.1, ()))
        })?;
        let plan = format_plan(&[last])?;
        assert!(!is_cpu_default_device() || plan.contains(executor), "{plan}");
    }
    Ok(())
}

#[cfg(feature = "linalg")]
#[test]
fn small_qr_is_scalar_code_with_the_signs_of_the_kernel() -> Result<()> {
    for (shape, scale) in [([4, 4], 1.0), ([3, 2], 1e200), ([1, 1], 1.0)] {
        let g = Graph::new();
        let a = g.input("a", F64, [6, shape[0], shape[1]]);
        let (_, factors) = g.scan_typed(g.eye(F64, shape[1])).over(a).run(|mixing, a| {
            let [q, r] = (a.matmul(mixing) * scale).qr();
            Ok((mixing + 0.1 * r / scale, [q, r / scale, a.triu(0).qr()[1]]))
        })?;
        let plan = format_plan(&factors)?;
        assert!(!is_cpu_default_device() || !plan.contains("in_6_steps"), "{plan}");
        run_and_cross_check(&factors, &[("a", &test_tensor(&[6, shape[0], shape[1]], 0))]);
    }
    Ok(())
}

#[test]
fn slices_of_a_stack_read_its_operands() -> Result<()> {
    let g = Graph::new();
    let x = g.input("x", F64, [500]);
    let [sine, cosine] = g.stack([x.sin(), x.cos()], 1).unstack(1);
    let plan = format_plan(&[sine * cosine])?;
    assert!(!plan.contains("concat") && !plan.contains("copy"), "{plan}");
    run_and_cross_check(&[sine * cosine], &[("x", &test_tensor(&[500], 0))]);
    Ok(())
}

#[test]
fn gradient_of_cond_does_not_run_its_branch_again() -> Result<()> {
    let g = Graph::new();
    let (w, x) = (g.input("w", F64, [20, 20]), g.input("x", F64, [10, 20]));
    let y = g.cond_typed(x.sum(..).greater(0.0), || Ok(x.matmul(w).tanh()), || Ok(x))?;
    let plan = format_plan(&[y.square().sum(..).grad(w)?])?;
    let tanh_count = plan.lines().filter(|line| line.contains("tanh(")).count();
    assert!(!is_cpu_default_device() || tanh_count == 1, "{plan}");
    Ok(())
}

#[cfg(feature = "solvers")]
#[test]
fn batched_ode_step_needs_no_concatenation_or_copy() -> Result<()> {
    let g = Graph::new();
    let times = g.input("times", F64, [50]);
    let states = g.vmap([g.input("starts", F64, [1000, 2])]).run(|start| {
        let derivative = |_, state| {
            let [angle, velocity] = Expr::unstack(state, 0);
            Ok(g.stack([velocity, -angle.sin()], 0))
        };
        Ok([OdeSolver::default().solve(derivative, start[0], times)?.states])
    })?;
    let plan = format_plan(&states)?;
    // The innermost body is indented by three levels.
    let step: Vec<_> = plan.lines().filter(|line| line.starts_with(&" ".repeat(12))).collect();
    let is_fused =
        (1..=16).contains(&step.len()) && !step.iter().any(|line| line.contains("copy("));
    assert!(!is_cpu_default_device() || is_fused || plan.contains("1000 samples"), "{plan}");
    Ok(())
}

#[test]
fn rolls_of_one_source_share_a_halo() -> Result<()> {
    for shape in [[12, 9], [8, 70]] {
        let g = Graph::new();
        let u = g.input("u", F64, shape);
        let (last, ()) = g.scan_typed(u).length(5).run(|u, ()| {
            let source = u.sin();
            let rolls = [(1, 0), (-2, 0), (0, 1), (0, -1), (1, -2), (0, 4)]
                .map(|(down, right)| source.roll(0, down).roll(1, right));
            Ok((rolls.into_iter().fold(u, |sum, roll| 0.5 * sum + roll), ()))
        })?;
        let outputs = [last, last.square().sum(..).grad(u)?];
        run_and_cross_check(&outputs, &[("u", &test_tensor(&shape, 0))]);
    }
    let g = Graph::new();
    let x = g.input("x", F64, [1000]);
    let stencil = x.roll(0, 1) * x.roll(0, -1) - x.roll(0, 2);
    run_and_cross_check(&[stencil], &[("x", &test_tensor(&[1000], 0))]);
    let plan = format_plan(&[stencil])?;
    assert!(!is_cpu_default_device() || plan.matches("copy(").count() == 3, "{plan}");
    Ok(())
}

#[test]
fn rolled_carry_keeps_its_halo() -> Result<()> {
    fn diffuse<'g>(u: Expr<'g>, v: Expr<'g>) -> Expr<'g> {
        0.2 * (u.roll(-2, 1) + u.roll(-2, -2).roll(-1, 1) - u.roll(-1, -3) * v) + 0.5 * u
    }
    for shape in [[1, 20, 16], [3, 9, 70]] {
        let g = Graph::new();
        let (u, v) = (g.input("u", F64, shape), g.input("v", F64, shape));
        let scan = g.scan_typed((u, v)).length(7);
        let ((last, previous), sums) =
            scan.run(|(u, v), ()| Ok(((diffuse(u, v), u), u.sum(..))))?;
        let repeated = g
            .while_loop([u, g.scalar(F64, 0.0)])
            .run(|state| state[1].less(5.0), |state| Ok([diffuse(state[0], v), state[1] + 1.0]))?;
        let reverse_scan = g.scan_typed(v).over(g.arange(F64, 6)).reverse(true);
        let (reversed, ()) = reverse_scan.run(|v, source| Ok((diffuse(v, u) + source, ())))?;
        let outputs = [last, previous, sums, repeated[0], reversed, last.square().sum(..).grad(u)?];
        let inputs = [("u", &test_tensor(&shape, 0)), ("v", &test_tensor(&shape, 1))];
        for outputs in [&outputs[..5], &outputs] {
            run_and_cross_check(outputs, &inputs);
        }
    }
    let g = Graph::new();
    let scan = g.scan_typed(g.input("x", F64, [1000])).length(7);
    let (last, ()) = scan.run(|x, ()| Ok((x.roll(0, 1) * x.roll(0, -1), ())))?;
    let plan = format_plan(&[last])?;
    assert!(!is_cpu_default_device() || plan.contains("(1002)"), "{plan}");
    Ok(())
}

#[test]
fn matmul_with_few_terms_fuses_with_its_consumer() -> Result<()> {
    for term_count in 2..=4 {
        let g = Graph::new();
        let shapes = [[2, 3, term_count], [2, term_count, 70]];
        let (a, b) = (g.input("a", F64, shapes[0]), g.input("b", F64, shapes[1]));
        let y = a.matmul(b).tanh();
        let inputs = [("a", &test_tensor(&shapes[0], 0)), ("b", &test_tensor(&shapes[1], 1))];
        run_and_cross_check(&[y, y.sum(..).grad(a)?, y.sum(..).grad(b)?], &inputs);
        let plan = format_plan(&[y])?;
        assert!(!plan.contains("matmul("), "{plan}");
    }
    Ok(())
}

#[test]
fn hypot_in_scalar_code_neither_overflows_nor_underflows() -> Result<()> {
    let g = Graph::new();
    let scan = g.scan_typed(g.scalar(F64, 0.0)).over(g.input("scales", F64, [50_000]));
    let (_, ratios) = scan.run(|zero, x| Ok((zero * x, (3.0 * x + zero).hypot(4.0 * x) / x)))?;
    let scales = Tensor::from_fn([50_000], |index| 2.0_f64.powi(index as i32 % 2000 - 1000))?;
    let outputs =
        g.program([ratios]).compile()?.runner().run(&Params::new(), [("scales", &scales)])?;
    assert!(outputs[0].all_close(&Tensor::full(F64, [50_000], 5.0)?, 1e-15, 0.0));
    Ok(())
}

#[test]
fn batched_scan_with_indexing_runs_scalar_code_for_each_sample() -> Result<()> {
    let g = Graph::new();
    let (table, noise) = (g.input("table", F64, [3, 3]), g.input("noise", F64, [301, 20, 3]));
    let outputs = g.vmap([noise]).run(|noise| {
        let (last, choices) = g.scan_typed(g.zeros(F64, [3])).over(noise[0]).run(|x, noise| {
            let choice = (x + noise).cumsum(0).argmax(0);
            Ok((0.5 * x + table.take(0, choice), choice))
        })?;
        Ok([last, choices])
    })?;
    let inputs = [("table", &test_tensor(&[3, 3], 0)), ("noise", &test_tensor(&[301, 20, 3], 1))];
    run_and_cross_check(&outputs, &inputs);
    let plan = format_plan(&outputs)?;
    let is_expected = is_cpu_default_device() && cfg!(feature = "jit");
    assert!(!is_expected || plan.contains("301 samples"), "{plan}");
    Ok(())
}

#[test]
fn gradient_of_nested_scalar_scans_matches_interpreter() -> Result<()> {
    let g = Graph::new();
    let (x, weights) = (g.input("x", F64, [70]), g.input("weights", F64, [70]));
    let (last, ()) = g.scan_typed(x).length(6).run(|row, ()| {
        let inner = g.scan_typed(g.scalar(F64, 0.1)).over((row, weights));
        let (_, next) = inner.run(|left, (above, weight)| {
            let value = g.stack([left * weight, above], 0).logsumexp(0).sin();
            Ok((value, value))
        })?;
        Ok((next, ()))
    })?;
    let inputs = [("x", &test_tensor(&[70], 0)), ("weights", &test_tensor(&[70], 1))];
    run_and_cross_check(&last.square().sum(..).grads([x, weights])?, &inputs);
    Ok(())
}

#[test]
fn tiny_ops_in_a_vector_loop_match_interpreter_and_report_bad_indices() -> Result<()> {
    let g = Graph::new();
    let (x, shifts) = (g.input("x", F64, [5000]), g.input("shifts", I64, [6, 2]));
    let (last, ()) = g.scan_typed(x).over(shifts).run(|x, shifts| {
        let index = (shifts * 3).modulo(8).sum(0) + shifts.index(0, 0) / 100;
        Ok((x.sin() + x.take(0, index), ()))
    })?;
    let values = test_tensor(&[5000], 0);
    let valid = Tensor::from_fn([6, 2], |index| index as i64 * 5 - 17)?;
    run_and_cross_check(&[last], &[("x", &values), ("shifts", &valid)]);
    let invalid = Tensor::from_fn([6, 2], |_| -800_i64)?;
    let mut runner = g.program([last]).compile()?.runner();
    let result = runner.run(&Params::new(), [("x", &values), ("shifts", &invalid)]);
    assert_error_contains(result, &["index -8 is out of range", "`shifts`"]);
    Ok(())
}

#[test]
fn tiny_batched_matmuls_match_interpreter() -> Result<()> {
    for [batch, m, k, n] in [[1, 6, 6, 6], [2500, 3, 3, 3], [5, 2, 16, 8], [4, 7, 5, 1]] {
        let g = Graph::new();
        let shapes = [[batch, m, k], [batch, n, k]];
        let [a, b] = [0, 1].map(|index| g.input(["a", "b"][index], F64, shapes[index]));
        let product = a.matmul(b.t());
        let outputs = [a.flip(1).matmul(b.t()) + product.sin(), product.t().matmul(a)];
        let inputs = [("a", &test_tensor(&shapes[0], 0)), ("b", &test_tensor(&shapes[1], 1))];
        run_and_cross_check(&outputs, &inputs);
    }
    Ok(())
}

#[test]
fn batched_while_loop_runs_each_sample_for_its_own_iterations() -> Result<()> {
    let g = Graph::new();
    let inputs = [g.input("starts", I64, [70])];
    let build_collatz = |max_iterations: usize| {
        g.vmap(inputs).run(|start| {
            let outer = g.while_loop([start[0], g.zeros(F64, [2])]).at_most(max_iterations);
            outer.run(
                |x| x[0].not_equal(1),
                |x| {
                    let halving = g.while_loop([3 * x[0] + 1]);
                    let odd = halving.run(|y| (y[0] % 2).equal(0), |y| Ok([y[0] / 2]))?[0];
                    Ok([odd, x[1].flip(0) + odd.cast(F64) * g.arange(F64, 2)])
                },
            )
        })
    };
    let starts = Tensor::from_fn([70], |index| 2 * index as i64 + 1)?;
    let outputs = build_collatz(100)?;
    run_and_cross_check(&outputs, &[("starts", &starts)]);
    let plan = format_plan(&outputs)?;
    assert!(!is_cpu_default_device() || plan.contains("70 samples"), "{plan}");

    // From 27, there are 41 odd numbers.
    let mut runner = g.program(build_collatz(40)?).compile()?.runner();
    assert_error_contains(runner.run(&Params::new(), [("starts", &starts)]), &["limit of 40"]);
    Ok(())
}

#[test]
fn loop_with_masks_along_different_axes_is_not_split_into_samples() -> Result<()> {
    let g = Graph::new();
    let (limits, zeros) = (g.input("limits", I64, [80]), g.zeros(I64, [80, 80]));
    let initial = [limits.greater(0), limits, zeros, zeros];
    let last = g.while_loop(initial).run(
        |x| x[0].any(..),
        |x| {
            let (is_active, remaining) = (x[0], x[1] - 1);
            Ok([
                is_active.select(remaining.greater(0), x[0]),
                is_active.select(remaining, x[1]),
                is_active.unsqueeze(1).select(x[2] + 1, x[2]),
                is_active.unsqueeze(0).select(x[3] + x[2], x[3]),
            ])
        },
    )?;
    let limits = Tensor::from_fn([80], |index| index as i64 % 7)?;
    run_and_cross_check(&last[2..], &[("limits", &limits)]);
    Ok(())
}

#[test]
fn batched_branch_in_a_scan_runs_only_for_its_samples() -> Result<()> {
    let g = Graph::new();
    let (table, noise) = (g.input("table", F64, [4]), g.input("noise", F64, [70, 30]));
    let outputs = g.vmap([noise]).run(|noise| {
        let (last, ()) = g.scan_typed(g.scalar(F64, 0.0)).over(noise[0]).run(|x, noise| {
            // The index is out of range unless the branch is taken.
            let look_up = || Ok(x + table.take(0, (4.0 * noise).floor().cast(I64)));
            Ok((g.cond_typed(noise.greater(0.0), look_up, || Ok(x * noise))?, ()))
        })?;
        Ok([last])
    })?;
    let inputs = [("table", &test_tensor(&[4], 0)), ("noise", &test_tensor(&[70, 30], 1))];
    run_and_cross_check(&outputs, &inputs);
    let plan = format_plan(&outputs)?;
    assert!(!is_cpu_default_device() || plan.contains("70 samples"), "{plan}");
    Ok(())
}

#[test]
fn batched_while_loop_reads_a_large_table_in_place() -> Result<()> {
    let (g, shape) = (Graph::new(), [8, 20_000]);
    let outputs = g.vmap([g.input("tables", F64, shape)]).run(|table| {
        g.while_loop([g.scalar(I64, 0)])
            .run(|index| table[0].take(0, index[0]).less(0.9), |index| Ok([index[0] + 1]))
    })?;
    run_and_cross_check(&outputs, &[("tables", &test_tensor(&shape, 0))]);
    Ok(())
}

//! Benchmarks with indexed updates, nested loops and small factorizations.

use tensor_graph::prelude::*;

use crate::{Inputs, Outputs, value_and_grad};

pub(crate) fn search_sorted<'g>(_: &'g Graph, x: &Inputs<'g>) -> Outputs<'g> {
    Ok(vec![x["a"].searchsorted(x["b"]).cast(F64)])
}

pub(crate) fn solve_tridiagonal<'g>(g: &'g Graph, x: &Inputs<'g>) -> Outputs<'g> {
    let (last, _) = g.scan([x["u"]]).length(100).try_run(|u, _| {
        let zero = g.scalar(F64, 0.0);
        let (_, sweep) = g.scan([zero, zero]).over([x["d"], u[0]]).run(|s, r| {
            let pivot = r[0] + s[0];
            let next = [-1.0 / pivot, (r[1] + s[1]) / pivot];
            (next, next)
        })?;
        let (_, solution) = g.scan([zero]).over(sweep).reverse(true).run(|s, r| {
            let v = r[1] - r[0] * s[0];
            ([v], [v])
        })?;
        Ok((solution, []))
    })?;
    value_and_grad(last[0].square().sum(..), x["d"])
}

pub(crate) fn update_rows<'g>(g: &'g Graph, x: &Inputs<'g>) -> Outputs<'g> {
    Ok(g.scan([x["table"]])
        .over([x["indices"]])
        .run(|t, i| {
            (
                [t[0].scatter_nd(
                    i[0].unsqueeze(0),
                    t[0].take(0, i[0]).sin() + t[0].index(0, 0),
                    ScatterMode::Replace,
                )],
                [],
            )
        })?
        .0)
}

pub(crate) fn flip_spins<'g>(g: &'g Graph, x: &Inputs<'g>) -> Outputs<'g> {
    Ok(g.scan([x["spins"]])
        .over([x["sites"], x["uniforms"]])
        .run(|s, row| {
            let (s, i) = (s[0], row[0]);
            let spin = s.take(0, i);
            let change = 2.0 * spin * (s.take(0, (i + 1) % 16384) + s.take(0, (i + 16383) % 16384));
            (
                [s.scatter(
                    0,
                    i.unsqueeze(0),
                    row[1].less((-change).exp()).select(-spin, spin),
                    ScatterMode::Replace,
                )],
                [],
            )
        })?
        .0)
}

pub(crate) fn align_series<'g>(g: &'g Graph, x: &Inputs<'g>) -> Outputs<'g> {
    let initial = g.concat([g.zeros(F64, [1]), g.full(F64, [200], 1e9)], 0);
    let (last, _) =
        g.scan([initial]).over([(x["a"].unsqueeze(1) - x["b"]).square()]).try_run(|p, costs| {
            let (_, row) = g
                .scan([g.scalar(F64, 1e9)])
                .over([costs[0], p[0].slice(0, 1..), p[0].slice(0, ..-1)])
                .run(|left, r| {
                    let v = r[0] - (-g.stack([left[0], r[1], r[2]], 0)).logsumexp(0);
                    ([v], [v])
                })?;
            Ok(([row[0].pad(0, 1, 0, Padding::Constant(1e9))], []))
        })?;
    value_and_grad(last[0].index(0, -1), x["a"])
}

pub(crate) fn iterate_scf<'g>(g: &'g Graph, x: &Inputs<'g>) -> Outputs<'g> {
    let h = x["h"] + x["h"].t();
    let (_, energies) = g.scan([g.zeros(F64, [60])]).length(15).run(|n, _| {
        let [w, v] = (h + g.eye(F64, 60) * n[0]).eigh();
        ([0.5 * n[0] + 0.5 * v.slice(1, ..30).square().sum(1)], [w.slice(0, ..30).sum(..)])
    })?;
    value_and_grad(energies[0].index(0, -1), x["h"])
}

pub(crate) fn align_points<'g>(_: &'g Graph, x: &Inputs<'g>) -> Outputs<'g> {
    let [u, s, vt] = x["a"].svd();
    value_and_grad(u.matmul(vt).cube().sum(..) + s.sum(..), x["a"])
}

pub(crate) fn compute_lyapunov<'g>(g: &'g Graph, x: &Inputs<'g>) -> Outputs<'g> {
    let (_, logs) = g.scan([g.eye(F64, 4)]).over([x["a"]]).run(|q, m| {
        let [q, r] = m[0].matmul(q[0]).qr();
        ([q], [r.diagonal(0).abs().log()])
    })?;
    value_and_grad(logs[0].sum(0).square().sum(..), x["a"])
}

pub(crate) fn propagate_pulse<'g>(g: &'g Graph, x: &Inputs<'g>) -> Outputs<'g> {
    let h = x["re"].complex(x["im"]);
    let (h, drift) = (h + h.conj().t(), (g.eye(F64, 6) * g.arange(F64, 6)).cast(C128));
    let (last, _) = g.scan([g.eye(C128, 6).index(0, 0)]).over([x["u"]]).run(|s, u| {
        ([((u[0].cast(C128) * h + drift) * c128::new(0.0, -0.1)).expm().matmul(s[0])], [])
    })?;
    value_and_grad(last[0].index(0, 1).abs().square(), x["u"])
}

pub(crate) fn differentiate_control<'g>(g: &'g Graph, x: &Inputs<'g>) -> Outputs<'g> {
    let items = g.vmap([x["x"]]).run(|x| {
        let (last, _) = g.scan(x).length(6).try_run(|s, _| {
            Ok((
                g.cond(
                    s[0].sum(..).greater(0.0),
                    || Ok([s[0].sin() - 0.3 * x[0]]),
                    || Ok([s[0] * s[0].flip(0) + 0.2]),
                )?,
                [],
            ))
        })?;
        Ok([last[0].rfft(0).square().irfft(0, 5).max(..)])
    })?;
    Ok(vec![items[0].square().sum(..).hessian(x["x"])?])
}

//! The program that release 80a588d stored in `fixtures/all-primitives.ckpt`. It uses every primitive
//! of that release and every kind of optimizer state, and compiles against that release too.

use std::sync::Arc;

use tensor_graph::Result;
use tensor_graph::prelude::*;

/// A custom op that doubles its operand.
#[derive(Debug)]
pub(crate) struct Double;

impl CustomOp for Double {
    fn name(&self) -> &str {
        "double"
    }

    fn result_type(&self, operands: &[Type]) -> Result<Type> {
        Ok(operands[0].clone())
    }

    fn run(&self, operands: &[TensorView<'_>], out: &mut TensorViewMut<'_>) -> Result<()> {
        Ok(out.assign(&operands[0].mul(2.0)?)?)
    }
}

pub(crate) fn create_test_tensor(shape: impl Into<Shape>) -> Result<Tensor> {
    Ok(Tensor::from_fn(shape, |index| (index * index % 101) as f64 / 50.5 - 0.99)?)
}

/// Builds the program, whose one input `x` has the shape `[batch, 2, 6, 7]`, and the L-BFGS optimizer
/// of the parameter `lbfgs`.
pub(crate) fn build_program(params: &mut Params) -> Result<(Program, Lbfgs)> {
    let g = Graph::new();
    let x = g.input("x", F64, shape!["batch", 2, 6, 7]);
    let cache = KeyValueCache::new(params, Spec::new("cache").dtype(F64), 1, [1, 2, 64, 7])?;
    let tokens = x.slice(0, ..1);
    let mut outputs = vec![cache.attend(0, [tokens; 3], Attention::new().causal_window(9))];
    outputs.extend(apply_image_ops(x)?);
    outputs.extend(apply_row_ops(x.flatten(1).slice_step(1, 1..20, 3).flip(0))?);
    outputs.extend(apply_matrix_ops(x.index(0, 0).index(0, 1))?);
    let complex =
        params.insert("complex", create_test_tensor([2])?.cast(C128)?, ParamKind::Frozen)?;
    outputs.push((g.parameter(&complex) * c128::new(1.0, 2.0)).imag());

    let mut update = g.assignments();
    for (name, optimizer) in create_optimizers() {
        let weight =
            g.parameter(&params.insert(name, create_test_tensor([5, 2])?, ParamKind::Trainable)?);
        let loss = (weight.take(0, g.arange(I64, 3)) - x.mean(..)).square().sum(..);
        let gradients = Gradients::of(loss, params)?;
        let gradients =
            if name == "accumulated" { gradients.accumulate(2, params)? } else { gradients };
        update = update.and(optimizer.apply(gradients, params)?);
    }
    let weight =
        params.insert("mixed", create_test_tensor([4])?.cast(F16)?, ParamKind::Trainable)?;
    let loss = (g.parameter(&weight) * 0.25).square().sum(..);
    update = update.and(Sgd::new(0.01).apply(Gradients::mixed(loss, params)?, params)?);

    let lbfgs_graph = Graph::new();
    let weight = params.insert("lbfgs", create_test_tensor([6])?, ParamKind::Trainable)?;
    let loss = (lbfgs_graph.parameter(&weight) - lbfgs_graph.arange(F64, 6)).cosh().sum(..);
    Ok((g.program(outputs).with(update).compile()?, Lbfgs::new(loss, 3, params)?))
}

fn create_optimizers<'g>() -> [(&'static str, Box<dyn Solver<'g> + 'g>); 8] {
    [
        ("sgd", Box::new(Sgd::new(0.1).momentum(0.9))),
        ("adam", Box::new(Adam::new(0.1))),
        ("lazy_adam", Box::new(Adam::new(0.1).lazy(true))),
        ("adagrad", Box::new(AdaGrad::new(0.1))),
        ("row_wise_adagrad", Box::new(AdaGrad::new(0.1).row_wise(true))),
        ("rmsprop", Box::new(RmsProp::new(0.01).momentum(0.9).centered(true))),
        ("barzilai_borwein", Box::new(BarzilaiBorwein::new(0.1))),
        ("accumulated", Box::new(Sgd::new(0.1))),
    ]
}

/// Applies convolution, pooling and attention, and differentiates them twice.
fn apply_image_ops(x: Expr<'_>) -> Result<Vec<Expr<'_>>> {
    let filters = x.graph().constant(&create_test_tensor([4, 1, 2, 3])?).variable();
    let options = Sliding::new().stride([1, 2]).dilation([2, 1]).padding([0, 1]);
    let pooled = x.conv(filters, options.groups(2)).max_pool([2, 3], Sliding::new().stride(1));
    let attended = x.attention(x.sin(), x * 0.5, Attention::new().causal(true).scale(0.3));
    let terms = [pooled, attended, x.unfold(2, options), x.slice_step(3, 1.., 2)];
    let [a, b, c, d] = terms.map(|term| term.square().mean(..));
    let gradient = (a + b + c + d).grad(x)?;
    Ok(vec![gradient, gradient.square().sum(..).grad(filters)?])
}

/// Applies reductions, indexing, loops and random numbers to `rows` of shape `[batch, 7]`.
fn apply_row_ops(rows: Expr<'_>) -> Result<Vec<Expr<'_>>> {
    let (g, rows) = (rows.graph(), rows.variable());
    let order = rows.argsort_descending(1);
    let taken = rows.take(1, rows.argmin(1));
    let (_, scanned) = (g.scan([g.ones(F64, [7])]).over([rows]).reverse(true))
        .run(|carry, row| ([carry[0] * row[0].tanh()], [carry[0].exp()]))?;
    let total = rows.abs().sum(..) + 2.0;
    let doubling = g.while_loop([total]).at_most(9);
    let doubled = doubling.run(|y| y[0].less(100.0), |y| Ok([y[0] * 2.0]))?[0];
    let branch = g.cond(total.greater(0.0), || Ok([total.log()]), || Ok([total]))?[0];
    let noise = g.uniform(F64, [7]) + g.normal(F64, [7]) * g.bernoulli(F64, [7], 0.4);
    let rounded = g.with_gradient([rows], |x| Ok(x[0].round()), |_, _, dy| Ok([dy * 3.0]));
    Ok(vec![
        rows.gather(1, order).cumsum(1).softmax(0) + rows.log_softmax(1),
        rows.cumprod(1) + rows.cummin(0) + rows.cummax(1),
        rows.standardize(0.25) * rows.norm(3.0, ..) * rows.dim(0),
        rows.scatter(1, order, rows.cos(), ScatterMode::Add),
        rows.scatter(1, order, rows.cos(), ScatterMode::Max),
        taken.square().sum(..).grad(rows)?,
        g.concat([scanned[0], rows.less(0.1).select(rows, noise.stop_gradient())], 0),
        doubled + branch,
        rounded,
        rows.masked_select(rows.greater(0.0)),
        g.custom(Arc::new(Double), [rows]),
    ])
}

/// Applies linear algebra, Fourier transforms and integer ops to `matrix` of shape `[6, 7]`.
fn apply_matrix_ops(matrix: Expr<'_>) -> Result<Vec<Expr<'_>>> {
    let g = matrix.graph();
    let (indices, vector) = (g.arange(I64, 6), matrix.index(1, 0));
    let diagonal = Sparse::from_triplets([6, 6], indices, indices, vector.exp());
    let definite = matrix.matmul(matrix.t()) + diagonal.to_dense();
    let spectrum = matrix.complex(matrix.cos()).fft(0).ifft(1).irfft(1, 12).rfft(1);
    let integers = (matrix * 100.0).cast(I8);
    Ok(vec![
        definite.solve(matrix) + definite.cholesky().solve_lower(matrix),
        definite.eigh()[0] + matrix.svd()[1] + definite.det() + definite.log_abs_det(),
        matrix.pinv(),
        diagonal.conjugate_gradients(vector, 1e-12, 50),
        spectrum,
        integers.integer_matmul(integers.t(), [g.scalar(I8, 3), g.scalar(I8, -2)]),
        integers.bit_cast(U8),
    ])
}

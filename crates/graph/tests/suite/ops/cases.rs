//! One case for each op.

use std::sync::Arc;

use tensor_graph::ScatterMode::{Add, Replace};
use tensor_graph::prelude::*;

use crate::derivatives::Cube;

pub(super) struct OpCase {
    pub(super) name: &'static str,
    pub(super) shapes: &'static [&'static [usize]],
    pub(super) formula: for<'g> fn(&[Expr<'g>]) -> Expr<'g>,
}

/// Declares cases as `name: |operand shape, ..| formula;`. `fixtures/ops.py` mirrors each name.
macro_rules! cases {
    ($($(#[$when:meta])* $name:ident: |$($x:ident $shape:tt),*| $formula:expr;)*) => {
        pub(super) const CASES: &[OpCase] = &[$($(#[$when])* OpCase {
            name: stringify!($name),
            shapes: &[$(&$shape),*],
            formula: |operands| {
                let &[$($x),*] = operands else { unreachable!() };
                $formula
            },
        }),*];
    };
}

fn make_i64_constant<'g>(anchor: Expr<'g>, values: &[i64], shape: &[usize]) -> Expr<'g> {
    anchor.graph().constant(&Tensor::from_slice(values, shape).unwrap())
}

fn build_rnn_scan<'g>(h: Expr<'g>, xs: Expr<'g>, w: Expr<'g>, reverse: bool) -> Expr<'g> {
    let (last, all) = (h.graph().scan([h]).over([xs]).reverse(reverse))
        .run(|h, x| {
            let next = (h[0].matmul(w.t()) + x[0] * w.sum(0)).tanh();
            ([next], [next * h[0]])
        })
        .unwrap();
    all[0] + last[0]
}

/// Samples in and out of bounds, with each padding mode and each corner alignment.
fn grid_sample_all_padding_modes<'g>(
    x: Expr<'g>,
    grid: Expr<'g>,
    sampling: Interpolation,
) -> Expr<'g> {
    let each = [Border::Zeros, Border::Edge, Border::Reflect].map(|border| {
        [false, true]
            .map(|align| x.grid_sample(grid * 1.7, sampling.border(border).align_corners(align)))
    });
    each.as_flattened()
        .iter()
        .zip(1..)
        .fold(x.sum(..), |sum, (&y, weight)| sum + y / f64::from(weight))
}

fn stack_real_imag(z: Expr<'_>) -> Expr<'_> {
    z.graph().stack([z.real(), z.imag()], -1)
}

#[cfg(feature = "linalg")]
fn make_diagonally_dominant(a: Expr<'_>) -> Expr<'_> {
    a + 3.0 * a.graph().eye(F64, a.dim(-1))
}

/// Returns a real function of both components.
#[cfg(feature = "linalg")]
fn mix_components(z: Expr<'_>) -> Expr<'_> {
    z.real() + 2.0 * z.imag()
}

fn build_tridiagonal(values: Expr<'_>) -> Sparse<'_> {
    let columns = make_i64_constant(values, &[0, 1, 0, 1, 2, 1, 2], &[7]);
    Sparse::from_csr([3, 3], make_i64_constant(values, &[0, 2, 5, 7], &[4]), columns, values)
}

cases! {
    neg: |x [4]| -x;
    abs: |x [4]| x.abs();
    sign: |x [4]| x.sign();
    square: |x [4]| x.square();
    cube: |x [4]| x.cube();
    relu: |x [4]| x.relu();
    ceil: |x [4]| (x * 3.0).ceil();
    floor: |x [4]| (x * 3.0).floor();
    round: |x [4]| (x * 3.0).round();
    recip: |x [4]| (x + 2.0).recip();
    sqrt: |x [4]| (x + 2.0).sqrt();
    rsqrt: |x [4]| (x + 2.0).rsqrt();
    cbrt: |x [4]| (x - 2.0).cbrt();
    exp: |x [4]| x.exp();
    expm1: |x [4]| x.expm1();
    log: |x [4]| (x + 2.0).log();
    log2: |x [4]| (x + 2.0).log2();
    log10: |x [4]| (x + 2.0).log10();
    log1p: |x [4]| (x * 0.5).log1p();
    sin: |x [4]| x.sin();
    cos: |x [4]| x.cos();
    tan: |x [4]| x.tan();
    asin: |x [4]| (x * 0.8).asin();
    acos: |x [4]| (x * 0.8).acos();
    atan: |x [4]| x.atan();
    sinh: |x [4]| x.sinh();
    cosh: |x [4]| x.cosh();
    tanh: |x [4]| x.tanh();
    asinh: |x [4]| x.asinh();
    acosh: |x [4]| (x + 3.0).acosh();
    atanh: |x [4]| (x * 0.8).atanh();
    sigmoid: |x [4]| x.sigmoid();
    softplus: |x [4]| x.softplus();
    erf: |x [4]| x.erf();
    gelu: |x [4]| (x * 2.0).gelu();
    gelu_tanh: |x [4]| (x * 2.0).gelu_tanh();
    lgamma: |x [4]| (x * 3.0).lgamma();
    polygamma: |x [4]| (x + 2.0).digamma() * (x - 1.5).polygamma(2).atan();
    erfc: |x [4]| x.erfc() * (x * 3.0).erfcx();
    erfinv: |x [4]| (x * 0.8).erfinv();
    log_ndtr: |x [4]| (x * 4.0).log_ndtr();
    bessel: |x [4]| x.i0() * x.i1() + (x * 30.0).i0e() - x.i1e();
    gammainc: |x [4]| x.full_like(2.5).gammainc(x * 2.0 + 3.0) * x.full_like(0.4).gammaincc(x + 1.5);
    atan2: |a [6], b [6]| a.atan2(b) * a.hypot(b);
    logaddexp: |a [4], b [4]| a.logaddexp(b) + a.logaddexp(a) * a.xlogy(b + 2.0);
    clamp: |x [6]| x.clamp(-0.5, 0.5);

    add: |a [2, 1], b [3]| a + b;
    sub: |a [2, 3], b []| a - b;
    mul: |a [2, 3], b [2, 1]| a * b;
    div: |a [3], b [2, 3]| a / (b + 2.0);
    rem: |a [6], b [6]| (a * 7.0) % (b + 2.0);
    modulo: |a [6], b [6]| (a * 7.0).modulo(b + 2.0);
    pow: |a [4], b [4]| (a + 2.0).pow(b);
    pow_number: |x [4]| (x + 2.0).pow(-1.5) + x.pow(4.0);
    minimum: |a [6], b [6]| a.minimum(b);
    maximum: |a [6], b [6]| a.maximum(b);
    select: |a [2, 3], b [3]| a.greater(b).select(a.sin(), b);
    logic: |a [8], b [8]| ((a.less(0.0) & b.less_equal(0.5)) ^ (!a.greater_equal(b) | a.equal(b) & a.not_equal(0.0))).select(a, b);
    integers: |x [6]| ((x * 9.0).cast(I32) / 2 % 3).cast(F64) * x;
    stop_gradient: |x [4]| x * x.floor().stop_gradient();
    variable: |x [4]| x.sin().variable() * x;
    random: |x [4]| x * x.graph().uniform(F64, [4]).ceil();

    sum: |x [2, 3, 2]| x.sum([0, -1]);
    prod: |x [2, 3, 3]| x.prod([0, 2]);
    min: |x [3, 4]| x.min(keep(0));
    max: |x [3, 4]| x.max(-1);
    mean: |x [3, 4]| x.mean(..);
    var: |x [3, 4]| x.var(1, 1);
    std: |x [3, 4]| x.std(0, 0);
    norms: |x [3, 4]| x.norm(1.0, 1) + x.norm(2.0, 1) * x.norm(3.0, 1) - x.norm(f64::INFINITY, 1);
    normalize: |x [3, 4]| x.normalize(2.0, 0, 1e-12);
    logsumexp: |x [3, 4]| x.logsumexp(0);
    any_all: |x [3, 2]| (x.greater(0.0).any(1) ^ x.greater(0.0).all(1)).cast(F64);
    argmin: |x [3, 4]| x.argmin(0).cast(F64);
    argmax: |x [2, 3, 2]| x.argmax([0, 2]).cast(F64);
    cumsum: |x [3, 2]| x.cumsum(0);
    sort: |x [2, 4]| x.sort(1);
    top_k: |x [5, 2]| x.top_k(0, 2).0 + x.top_k(0, 2).1.cast(F64);

    reshape: |x [2, 3, 2]| x.t().reshape(shape![-1, x.dim(0)]);
    permute: |x [2, 3, 2]| x.permute([1, 2, 0]);
    move_axis: |x [2, 3, 2]| x.move_axis(-1, 0).flatten(1);
    broadcast_to: |x [2, 1]| x.broadcast_to([2, 2, 3]);
    flip: |x [2, 3]| x.flip(1);
    slice: |x [5, 3]| x.slice(0, 1..).slice(0, ..-1).slice_step(1, .., 2);
    slice_backwards: |x [7]| x.slice_step(0, 1.., -2);
    index: |x [3, 2]| x.index(0, -1) * x.index(0, 0);
    split: |x [2, 6]| { let [a, b, c] = x.chunks(1); a * c + b };
    concat: |a [2, 1], b [2, 2]| a.graph().concat([a, b, a], 1);
    stack: |a [2], b [2]| a.graph().stack([a, b], -1);
    repeat: |x [2, 2]| x.repeat(0, 2).tile(1, 2);
    pad: |x [2, 2]| x.pad(0, 1, 0, Padding::Constant(0.0)).pad(1, 1, 2, Padding::Constant(2.0));
    pad_edge: |x [1, 3]| x.pad(1, 2, 1, Padding::Edge);
    pad_reflect: |x [1, 3]| x.pad(1, 2, 2, Padding::Reflect);
    pad_wrap: |x [1, 3]| x.pad(1, 2, 3, Padding::Wrap);

    take: |x [2, 3]| x.take(1, make_i64_constant(x, &[2, 0, 2, 2], &[2, 2]));
    gather: |x [3, 3]| x.gather(0, make_i64_constant(x, &[2, 0, 2, 1], &[2, 2]));
    scatter: |x [3, 3], v [2, 2]| x.scatter(1, make_i64_constant(x, &[2, 0, 1, 1], &[2, 2]), v, Replace);
    scatter_add: |x [3, 2], v [2, 2]| x.scatter(0, make_i64_constant(x, &[2, 0, 2, 1], &[2, 2]), v, Add);
    gather_nd: |x [2, 3, 2]| x.gather_nd(make_i64_constant(x, &[1, 2, 0, 1, 1, 2], &[3, 2]));
    scatter_nd: |x [2, 3, 2], v [2, 2]| x.scatter_nd(make_i64_constant(x, &[1, 2, 0, 1], &[2, 2]), v, Replace);
    one_hot: |x [3]| make_i64_constant(x, &[2, 0], &[2]).one_hot(F64, 3) * x;
    diagonal: |x [2, 3, 4]| x.diagonal(2) * x.diagonal(-1);
    triangles: |x [3, 4]| x.tril(-1) - x.triu(1);

    matmul: |a [2, 3], b [3, 4]| a.matmul(b);
    matmul_transposed: |a [3, 2], b [4, 3]| a.t().matmul(b.t());
    matmul_batched: |a [2, 1, 2, 3], b [2, 3, 2]| a.matmul(b);
    matmul_vectors: |a [3], b [2, 3, 2], c [2]| a.matmul(b).matmul(c);
    grouped_matmul: |x [5, 2], w [3, 2, 4]| x.grouped_matmul(w, make_i64_constant(x, &[3, 0, 1], &[3]).take(0, x.graph().arange(I64, w.dim(0))));
    grouped_matmul_routed: |x [4, 2], w [3, 2, 2], logits [4, 3]| x.grouped_matmul(w.t(), logits.argmax(1).bincount(w.dim(0)));
    dot: |a [3], b [3]| a.dot(b);
    outer: |a [2], b [3]| a.outer(b);
    tensordot: |a [2, 3, 4], b [4, 2, 2]| a.tensordot(b, &[2, 0], &[0, 1]);
    trace: |x [3, 3]| x.trace();
    einsum: |a [2, 3, 3], b [3, 2], c [2]| a.graph().einsum("...ii,ij,j->j...", [a, b, c]);

    conv: |x [2, 2, 4, 3], w [2, 2, 3, 2]| x.conv(w, Sliding::new().padding([1, 0]).stride([2, 1]));
    conv_groups: |x [1, 4, 4, 4], w [2, 2, 2, 2]| x.conv(w, Sliding::new().groups(2).dilation(2));
    conv_1d: |x [2, 2, 6], w [1, 2, 3]| x.conv(w, Sliding::new().stride(2).padding(1));
    conv_transpose: |x [1, 2, 2, 2], w [2, 1, 3, 2]|
        x.conv_transpose(w, Sliding::new().stride(2).padding(1).output_padding(1).groups(2));
    max_pool: |x [1, 2, 4, 4]| x.relu().max_pool(2, Sliding::new());
    max_pool_ceil: |x [1, 1, 6, 5]| x.max_pool([3, 2], Sliding::new().stride(2).padding(1).ceil(true));
    max_pool_1d: |x [1, 2, 7]| x.max_pool(2, Sliding::new().stride(1).dilation(3));
    avg_pool: |x [1, 2, 4, 4]| x.avg_pool(2, Sliding::new());
    avg_pool_ceil: |x [1, 1, 6, 4]| x.avg_pool(3, Sliding::new().stride(2).padding(1).ceil(true));
    avg_pool_inside: |x [1, 1, 4, 3]| x.avg_pool(2, Sliding::new().padding(1).count_padding(false));
    global_pools: |x [2, 2, 2, 3]| x.global_avg_pool() * x.global_max_pool();
    unfold: |x [1, 2, 2, 3]| x.unfold(2, Sliding::new());
    upsample_nearest: |x [1, 1, 2, 3]| x.upsample_nearest([4, 5]);
    upsample_linear: |x [1, 1, 2, 3]| x.upsample_linear([3, 5]);
    upsample_corners: |x [1, 1, 2, 3]| x.upsample_linear_aligned([4, 2]);
    conv_3d: |x [2, 4, 4, 3, 3], w [2, 2, 2, 3, 2]|
        x.conv(w, Sliding::new().groups(2).stride([2, 1, 1]).padding([1, 1, 0]).dilation([2, 1, 1]));
    conv_transpose_3d: |x [2, 2, 2, 2, 1], w [2, 2, 3, 1, 2]|
        x.conv_transpose(w, Sliding::new().groups(2).stride([2, 1, 2]).padding([1, 0, 0]).output_padding([1, 0, 1]));
    max_pool_3d: |x [1, 2, 5, 4, 3]| x.max_pool([3, 2, 2], Sliding::new().stride(2).padding([1, 0, 1]).ceil(true));
    avg_pool_3d: |x [1, 2, 3, 4, 3]| x.avg_pool([2, 3, 2], Sliding::new().padding(1).count_padding(false));
    resize_nearest: |x [1, 1, 3, 5]| x.resize([4, 2], Interpolation::nearest());
    resize_cubic: |x [1, 1, 3, 5]| x.resize([5, 3], Interpolation::cubic()) * x.resize([5, 3], Interpolation::cubic().align_corners(true));
    resize_antialiased: |x [1, 1, 3, 8]|
        x.resize([4, 3], Interpolation::cubic().antialias(true)) * x.resize([4, 3], Interpolation::linear().antialias(true));
    resize_u8: |x [2, 5, 13]| x.graph().stack([Interpolation::linear(), Interpolation::cubic()]
        .map(|kernel| (x * 127.0 + 128.0).cast(U8).resize([7, 4], kernel.antialias(true)).cast(F64)), 0);
    grid_nearest: |x [2, 2, 3, 4], grid [2, 2, 3, 2]| grid_sample_all_padding_modes(x, grid, Interpolation::nearest());
    grid_linear: |x [2, 2, 3, 4], grid [2, 2, 3, 2]| grid_sample_all_padding_modes(x, grid, Interpolation::linear());
    grid_cubic: |x [2, 2, 3, 4], grid [2, 2, 3, 2]| grid_sample_all_padding_modes(x, grid, Interpolation::cubic());
    grid_3d: |x [1, 2, 2, 3, 4], grid [1, 2, 1, 3, 3]| x.grid_sample(grid, Interpolation::linear());
    affine_grid: |maps [2, 2, 3]| maps.affine_grid([2, 3], Interpolation::linear()) * maps.affine_grid([2, 3], Interpolation::linear().align_corners(true));

    softmax: |x [3, 2]| x.softmax(0);
    log_softmax: |x [2, 3]| x.log_softmax(-1);
    sparsemax: |x [2, 5]| x.sparsemax(1);
    standardize: |x [2, 4]| x.standardize(1e-5);
    attention: |q [2, 2, 2, 3], k [2, 1, 3, 3], v [2, 2, 3, 1]| q.attention(k, v, Attention::new());
    attention_causal: |x [3, 2]| x.attention(x, x, Attention::new().causal(true).scale(2.0));
    attention_shared: |q [2, 4, 3, 2], k [2, 2, 3, 2]| q.attention(k, k.sin(), Attention::new().causal(true));
    attention_window: |q [4, 2, 2], k [2, 4, 2], v [2, 4, 3]| q.attention(k, v, Attention::new().causal_window(2));
    attention_masked: |q [2, 2, 2], k [2, 3, 2], mask [2, 3]| q.attention(k, k, Attention::new().mask(mask));

    complex: |a [2, 3], b [3]| { let z = a.complex(b); z.abs() * z.angle() + (z * z.conj().flip(0)).imag() };
    complex_arithmetic: |a [4], b [4]| { let (z, w) = (a.complex(b), b.complex(2.0)); stack_real_imag((z - w) / (z + w) + z.recip() * c128::new(0.5, 2.0) / b.cast(C128)) };
    complex_powers: |a [6], b [6]| { let z = a.complex(b); stack_real_imag(z.pow(z.flip(0)) + z.pow(-3.0) * z.sqrt() + z.rsqrt() - z.square().sign()) };
    complex_functions: |a [4], b [4]| { let z = a.complex(b); stack_real_imag(z.exp() * z.log() + z.sin() * z.cosh() - z.cos() * z.sinh() + z.tan() * (-z).tanh()) };
    complex_sums: |a [2, 3], b [2, 3]| { let z = a.complex(b); stack_real_imag(z.matmul(z.t().conj().cumsum(0)) + z.mean(1) * z.norm(2.0, ..).cast(C128)) };
    complex_moves: |a [3, 2], b [2]| { let z = a.complex(b).variable(); stack_real_imag(a.greater(0.0).select(z, 1.0).take(0, make_i64_constant(a, &[2, 2], &[2])).pad(1, 1, 0, Padding::Constant(3.0))) };
    complex_scan: |a [3, 2], b [2]| stack_real_imag((a.graph().scan([b.complex(1.0), b]).over([a.complex(b)]))
        .run(|h, x| ([h[0] * x[0] + b.complex(b), h[0].abs()], [h[0] * h[1].cast(C128)])).unwrap().1[0]);
    #[cfg(feature = "fft")] fft: |a [2, 3, 5], b [5]| stack_real_imag(a.complex(b).fft([0, 2]) + a.ifft(1));
    #[cfg(feature = "fft")] rfft: |x [3, 4]| stack_real_imag(x.rfft(..)).sum(-1) * x.rfft(0).abs().sum(..);
    #[cfg(feature = "fft")] irfft: |a [2, 3], b [3]| a.complex(b).irfft(.., a.dim(1) * 2 - 2).sum(0).outer(a.complex(b).irfft(1, a.dim(1) * 2 - 1).sum(0));
    #[cfg(feature = "fft")] stft: |x [2, 11], w [4]| stack_real_imag(x.stft(w, 3));
    #[cfg(feature = "fft")] istft: |a [2, 3, 3], b [3], w [4]| a.complex(b).istft(w + 2.0, 3);
    fftshift: |x [3, 4]| x.fftshift(..) * x.ifftshift(0) + x.graph().fftfreq(F64, x.dim(1), 0.5) * x.graph().rfftfreq(F64, 5, 2.0).sum(0);
    windows: |x [5]| [(Taper::Hann, true), (Taper::Hamming, false), (Taper::Blackman, false)]
        .into_iter().fold(x, |y, (taper, periodic)| y * x + if periodic { x.graph().window(taper, F64, x.dim(0)) } else { x.graph().symmetric_window(taper, F64, x.dim(0)) });

    scan: |h [2, 2], xs [3, 2, 2], w [2, 2]| build_rnn_scan(h, xs, w, false);
    scan_reverse: |h [2], xs [3, 2], w [2, 2]| build_rnn_scan(h, xs, w, true);
    scan_nested: |h [2], xs [2, 2, 2], w [2, 2]| (h.graph().scan([h]).over([xs]))
        .run(|h, xs| ([build_rnn_scan(h[0], xs[0], w, false).sum(0)], [])).unwrap().0[0];
    with_gradient: |m [3], e []| m.graph().with_gradient(
        [m, e * 0.3],
        |x| Ok(m.graph().scan([x[0]]).length(40).run(|y, _| ([x[0] + x[1] * y[0].sin()], []))?.0[0]),
        |x, y, dy| { let dm = dy / (1.0 - x[1] * y.cos()); Ok([dm, (dm * y.sin()).sum(..)]) },
    );
    custom: |x [4]| x.graph().custom(Arc::new(Cube), [x]);

    #[cfg(feature = "linalg")] solve: |a [2, 3, 3], b [3]| (a + 3.0 * a.graph().eye(F64, 3)).solve(b);
    #[cfg(feature = "linalg")] inverse: |a [3, 3]| (a + 3.0 * a.graph().eye(F64, 3)).inverse();
    #[cfg(feature = "linalg")] log_abs_det: |a [2, 3, 3]| (a - 3.0 * a.graph().eye(F64, 3)).log_abs_det();
    #[cfg(feature = "linalg")] cholesky: |a [3, 3]| (a.matmul(a.t()) + a.graph().eye(F64, 3)).cholesky();
    #[cfg(feature = "linalg")] solve_triangular: |a [2, 3, 3], b [3, 2]| make_diagonally_dominant(a).solve_lower(b) * make_diagonally_dominant(a).solve_upper(b);
    #[cfg(feature = "linalg")] cholesky_solve: |a [3, 3], b [3]| make_diagonally_dominant(a).cholesky_or_nan().cholesky_solve(b) + make_diagonally_dominant(a).solve_or_nan(b);
    #[cfg(feature = "linalg")] det: |a [4, 4], b [2, 3, 3], c [2, 2]| a.det() + b.det() * c.det();
    #[cfg(feature = "linalg")] qr_tall: |a [2, 4, 3]| { let [q, r] = a.qr(); q.square().matmul(r.square()) };
    #[cfg(feature = "linalg")] qr_wide: |a [2, 3]| { let [q, r] = a.qr(); q.square().matmul(r.square()) };
    #[cfg(feature = "linalg")] svd_tall: |a [2, 4, 2]| { let [u, s, vt] = a.svd(); (u * s.exp().unsqueeze(-2)).matmul(vt) };
    #[cfg(feature = "linalg")] svd_wide: |a [2, 3]| { let [u, s, vt] = a.svd(); (u.square() * s).matmul(vt.square()) };
    #[cfg(feature = "linalg")] eigh: |a [2, 3, 3]| { let [w, v] = a.eigh(); v.square() * w.unsqueeze(-2) };
    #[cfg(feature = "linalg")] lstsq: |a [4, 2], b [4], c [2]| a.lstsq(b).outer(a.t().lstsq(c));
    #[cfg(feature = "linalg")] pinv: |a [3], b [4]| a.outer(b).pinv();
    expm: |a [2, 3, 3]| (a * a.sum(keep(1..))).expm();

    running: |x [2, 5]| x.cumprod(1) + x.cummax(1) * x.cummin(0);
    roll: |x [3, 4]| x.roll(1, -1) * x.roll(0, 7);
    diff: |x [2, 4]| x.diff(1);
    cross: |a [2, 3], b [3]| a.cross(b);
    meshgrid: |a [2], b [3]| { let [x, y] = a.graph().meshgrid([a, b]); x - y };
    quantile: |x [2, 3, 4]| x.quantile(0.3, [0, 2]) * x.median(2) + x.quantile(1.0, ..);
    searchsorted: |a [5], b [2, 3]| (a.sort(0).searchsorted(b) + a.sort(0).searchsorted_right(a).sum(0)).cast(F64);
    interp: |x [6], xs [4], ys [4]| x.interp(xs.sort(0) * 0.9, ys);
    histogram: |x [3, 4], edges [4]| x.histogram(edges.sort(0)).cast(F64);
    segments: |x [5, 2]| { let ids = make_i64_constant(x, &[2, 0, 2, 2, 0], &[5]); x.segment_sum(ids, 3) * x.segment_mean(ids, 3) + x.segment_max(ids, 3).exp() };
    segment_softmax: |x [5, 2]| x.segment_softmax(make_i64_constant(x, &[2, 0, 2, 2, 0], &[5]), 3);
    scatter_max: |x [3, 2], v [3, 2]| x.scatter(0, make_i64_constant(x, &[2, 0, 2, 1, 0, 1], &[3, 2]), v, ScatterMode::Max);
    sparse: |v [7], x [3, 2]| build_tridiagonal(v).t().matmul(x).matmul(x.t()) * build_tridiagonal(v).to_dense();
    conjugate_gradients: |v [3], b [3]|
        build_tridiagonal((v + make_i64_constant(v, &[4, 0, 0], &[3]).cast(F64)).take(0, make_i64_constant(v, &[0, 1, 1, 0, 2, 2, 0], &[7]))).conjugate_gradients(b, 1e-14, 20);
    bessel_j: |x [4]| (x * 9.0).bessel_j(0) * x.bessel_j(3);
    ndtr: |x [4]| (x * 3.0).ndtr() + (x * 0.49 + 0.5).ndtri();
    betainc: |x [4]| x.full_like(2.5).betainc(3.0, x * 0.4 + 0.5);
    kron: |a [2, 3], b [4]| a.kron(b);
    diag: |x [3], a [2, 3]| x.diag(1) + x.diag(-1).square() * a.diag(1).sum(..);
    trapezoid: |y [3, 2], x [3]| y.trapezoid(x, 0);
    linspace: |a [2], b [2]| a.graph().linspace(F64, a, b, 4);
    associative_scan: |a [2, 7], b [2, 7]| a.graph().associative_scan((a, b), 1, |(a, b), (c, d)| Ok((a * c, c * b + d))).unwrap().1;
    #[cfg(feature = "fft")] dct: |x [2, 5]| x.dct(1) * x.idct(0) + x.dct_ortho(0) * x.idct_ortho(1);
    #[cfg(feature = "linalg")] lu: |a [2, 3, 3]| { let [p, l, u] = a.lu(); p.matmul(l.square()).matmul(u.sin()) };
    #[cfg(feature = "linalg")] slogdet: |a [3, 3, 3]| a.slogdet()[0] * a.slogdet()[1];
    #[cfg(feature = "linalg")] complex_solve: |a [3, 3], b [3, 3]| mix_components(a.complex(b).solve(b.complex(a.sin())));
    #[cfg(feature = "linalg")] complex_det: |a [2, 3, 3], b [2, 3, 3]| mix_components(a.complex(b).det() + b.complex(a).slogdet()[0]) + a.complex(b).log_abs_det();
    #[cfg(feature = "linalg")] complex_eigh: |a [3, 3], b [3, 3]| { let [w, v] = a.complex(b).eigh(); mix_components(v) * w };
    #[cfg(feature = "linalg")] complex_svd: |a [3, 2], b [3, 2]| { let [u, s, vt] = a.complex(b).svd(); (mix_components(u) * s).matmul(mix_components(vt)) };
    #[cfg(feature = "linalg")] eig: |a [4, 4]| { let [w, v] = a.eig(); mix_components(v * w.exp()) };
    #[cfg(feature = "linalg")] complex_eig: |a [3, 3], b [3, 3]| { let [w, v] = a.complex(b).eig(); mix_components(v * w.exp()) };
    #[cfg(feature = "linalg")] sparse_solve: |v [7], b [3, 2]| build_tridiagonal(v).solve(b);
    #[cfg(feature = "solvers")] tridiagonal: |lower [3], diagonal [4], b [4, 2]| b.graph().solve_tridiagonal([lower, diagonal, lower.cos()], b);
    #[cfg(feature = "solvers")] gmres: |a [3, 3], b [3]| LinearSolver::new().tolerance(1e-14).gmres(|x| Ok(make_diagonally_dominant(a).matmul(x)), b).unwrap();
    gammaincinv: |x [4]| x.full_like(2.5).gammaincinv(x * 0.3 + 0.5);
}

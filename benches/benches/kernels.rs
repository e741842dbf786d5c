//! Benchmarks tensor ops against ndarray, on the same values and including output allocation.
//!
//! Each group has `ours` and `ndarray`. Set `TENSOR_THREADS=1` for a single-threaded comparison.

use std::hint::black_box;
use std::time::Duration;

use criterion::Criterion;
use ndarray::{Array, Axis, Dimension, Ix1, Ix2, IxDyn, s};
use tensor_core::{DType, Element, Init, Result, Rng, Tensor};
use tensor_ops::{TensorOps, concat};

/// Returns the same random values as a tensor and as an ndarray array.
fn random_tensor_and_array<T: Element, D: Dimension>(
    shape: &[usize],
) -> Result<(Tensor, Array<T, D>)> {
    let uniform = Init::Uniform { low: 0.0, high: 8.0 };
    let tensor = uniform.tensor(DType::F64, shape, &mut Rng::seeded(0))?.cast(T::DTYPE)?;
    let array =
        Array::from_shape_vec(IxDyn(shape), tensor.to_vec()?).and_then(Array::into_dimensionality);
    Ok((tensor, array.expect("`shape` should have the rank of `D`")))
}

/// Times each row's two expressions, as a group named after the row and the size.
macro_rules! compare {
    ($criterion:ident, $size:expr; $($name:literal: $ours:expr, $theirs:expr;)*) => {$(
        let mut group = $criterion.benchmark_group(format!("{} {}", $name, $size));
        group.bench_function("ours", |bencher| bencher.iter(|| $ours.expect("valid operands")));
        group.bench_function("ndarray", |bencher| bencher.iter(|| black_box($theirs)));
        group.finish();
    )*};
}

fn bench_matrix_ops(criterion: &mut Criterion, size: usize) -> Result<()> {
    let ((x, a), (y, b)) = (
        random_tensor_and_array::<f32, Ix2>(&[size; 2])?,
        random_tensor_and_array::<f32, Ix2>(&[size; 2])?,
    );
    let (mut z, mut c) = random_tensor_and_array::<f32, Ix2>(&[size; 2])?;
    let (row, r) = random_tensor_and_array::<f32, Ix1>(&[size])?;
    let (flat, f) = random_tensor_and_array::<f32, Ix1>(&[size * size])?;
    let (doubles, d) = random_tensor_and_array::<f64, Ix2>(&[size; 2])?;
    let (integers, i) = random_tensor_and_array::<i32, Ix2>(&[size; 2])?;
    let rows: Vec<_> = (0..size).map(|row| row * 7 % size).collect();
    let indices = Tensor::from_fn([size], |row| rows[row] as i64)?;
    let argmax = |row: ndarray::ArrayView1<f32>| {
        (0..row.len()).fold(0, |best, index| if row[index] > row[best] { index } else { best })
    };
    compare! { criterion, format!("{size}x{size}");
        "add": x.add(&y), &a + &b;
        "add in place": z.in_place().add(&y), { c += &b; c[[0, 0]] };
        "axpy": z.in_place().add_scaled(0.5, &y), { c.scaled_add(0.5, &b); c[[0, 0]] };
        "add a row": x.add(&row), &a + &r;
        "add a transpose": x.add(y.t()), &a + &b.t();
        "times a number": x.mul(2), &a * 2.0;
        "less": x.less(4), a.mapv(|a| a < 4.0);
        "i32 add": integers.add(&integers), &i + &i;
        "cast to f64": x.copy_as(DType::F64), a.mapv(f64::from);
        "exp": x.exp(), a.mapv(f32::exp);
        "tanh": x.tanh(), a.mapv(f32::tanh);
        "f64 exp": doubles.exp(), d.mapv(f64::exp);
        "f64 tanh": doubles.tanh(), d.mapv(f64::tanh);
        "sum": x.sum(..), a.sum();
        "i32 sum": integers.sum(..), i.sum();
        "sum of columns": x.sum(0), a.sum_axis(Axis(0));
        "sum of rows": x.sum(1), a.sum_axis(Axis(1));
        "strided sum": x.slice_step(1, .., 2).and_then(|x| x.sum(..)), a.slice(s![.., ..;2]).sum();
        "max": x.max(..), a.fold(f32::MIN, |a, &b| a.max(b));
        "argmax of rows": x.argmax(1), a.map_axis(Axis(1), argmax);
        "variance of columns": x.var(0, 0), a.var_axis(Axis(0), 0.0);
        "take rows": x.take(0, &indices), a.select(Axis(0), &rows);
        "cumsum of rows": x.cumsum(1), { let mut sums = a.clone(); sums.accumulate_axis_inplace(Axis(1), |a, b| *b += a); sums };
        "concat": concat(&[&x, &y], 0), ndarray::concatenate![Axis(0), a, b];
        "dot": flat.dot(&flat), f.dot(&f);
        "matmul": x.matmul(&y), a.dot(&b);
    }
    Ok(())
}

fn main() -> Result<()> {
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(20))
        .measurement_time(Duration::from_millis(100))
        .sample_size(10)
        .nresamples(1001)
        .configure_from_args();
    bench_matrix_ops(&mut criterion, 320)?;
    bench_matrix_ops(&mut criterion, 1000)?;

    let (x, a) = random_tensor_and_array::<f32, Ix2>(&[2048, 2048])?;
    compare! { criterion, "2048x2048";
        "transposing copy": x.t().copy_as(DType::F32), a.t().as_standard_layout().into_owned();
    }
    // ndarray delegates 2-D matmuls to matrixmultiply.
    let ((x, a), (w, b)) = (
        random_tensor_and_array::<f32, Ix2>(&[1, 768])?,
        random_tensor_and_array::<f32, Ix2>(&[768, 3072])?,
    );
    compare! { criterion, "1x768x3072";
        "matmul": x.matmul(&w), a.dot(&b);
    }
    criterion.final_summary();
    Ok(())
}

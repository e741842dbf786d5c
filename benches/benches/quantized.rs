//! Benchmarks matmuls with quantized weights against the f32 matmul with the same weights.

use std::hint::black_box;

use criterion::Criterion;
use tensor_core::{Code, DType, Init, QuantizedTensor, Result, Rng, Scheme, Tensor};
use tensor_ops::kernel::{Rounding, low_precision_matmul, matmul};

const INPUT_FEATURES: usize = 768;
const OUTPUT_FEATURES: usize = 3072;

const SCHEMES: [(&str, Scheme); 5] = [
    ("Q4_0", Scheme::Q4_0),
    ("Q8_0", Scheme::Q8_0),
    ("Q4_K", Scheme::Q4_K),
    ("Q6_K", Scheme::Q6_K),
    ("I8", Scheme::PerChannel(Code::I8, 0)),
];

fn main() -> Result<()> {
    let mut criterion = Criterion::default().configure_from_args();
    let mut rng = Rng::seeded(0);
    let mut random_tensor = |shape: [usize; 2]| {
        Init::Normal { mean: 0.0, std: 1.0 }.tensor(DType::F32, shape, &mut rng)
    };
    let weights = random_tensor([OUTPUT_FEATURES, INPUT_FEATURES])?;
    let f32_weights =
        [("f32 stored (n,k)", weights.t()), ("f32 stored (k,n)", weights.t().contiguous()?)];

    for rows in [1, 8, 128] {
        let (x, mut out) = (
            random_tensor([rows, INPUT_FEATURES])?,
            Tensor::zeros(DType::F32, [rows, OUTPUT_FEATURES])?,
        );
        let (x, mut out) = (x.view(), out.view_mut()?);
        let mut group =
            criterion.benchmark_group(format!("{rows}x{INPUT_FEATURES}x{OUTPUT_FEATURES}"));
        for (name, rhs) in &f32_weights {
            group.bench_function(*name, |bencher| {
                bencher.iter(|| {
                    matmul(black_box(&x), &rhs.view(), 0.0, &mut out).expect("valid shapes")
                });
            });
        }
        for (name, scheme) in SCHEMES {
            let quantized = QuantizedTensor::quantize(&weights, scheme)?;
            let rows = tensor_core::Panel::Quantized(quantized.rows());
            for (suffix, rounding) in [("", Rounding::None), (" by int8", Rounding::Int8)] {
                group.bench_function(format!("{name}{suffix}"), |bencher| {
                    bencher.iter(|| {
                        low_precision_matmul(black_box(&x), &rows, rounding, &mut out)
                            .expect("valid shapes")
                    });
                });
            }
        }
    }
    criterion.final_summary();
    Ok(())
}

use tensor_core::Tensor;

use super::{flatten_index, for_each_case, iter_indices, run_at_all_thread_counts, to_f64_vec};
use crate::attention::{Attention, AttentionOptions};
use crate::simd::has_bf16_dot;

#[test]
fn attention_and_gradients_match_reference() {
    for_each_case(64, |case| {
        let (batch, heads, causal, scale) =
            (case.choose(&[1, 2]), case.choose(&[1, 2]), case.random_bool(), 0.7);
        let [queries, keys] = [0; 2].map(|_| case.choose(&[0, 1, 5, 32, 77, 77]));
        let [key_width, value_width] = [0; 2].map(|_| case.choose(&[0, 1, 3, 16, 20, 21, 21]));
        let shapes @ [q_shape, k_shape, v_shape, y_shape] =
            [(queries, key_width), (keys, key_width), (keys, value_width), (queries, value_width)]
                .map(|(len, width)| [batch, len, heads, width]);
        let (inputs, outputs) = (
            shapes.map(|shape| case.random_row_padded_tensor(&shape)),
            shapes.map(|shape| case.random_row_padded_tensor(&shape)),
        );
        let biases: Vec<_> =
            (0..queries * keys).map(|_| case.choose(&[0.0, 0.5, f64::NEG_INFINITY])).collect();
        let mask = Tensor::from_slice(&biases, [queries, keys]).unwrap().cast(case.dtype).unwrap();
        let mask =
            case.random_bool().then(|| mask.broadcast_to([batch, heads, queries, keys]).unwrap());

        let [q, k, v, dy] = inputs.each_ref().map(to_f64_vec);
        let [mut dq, mut dk, mut dv, mut y] =
            inputs.each_ref().map(|tensor| vec![0.0; tensor.len()]);
        for [b, h, i] in iter_indices([batch, heads, queries]) {
            let offset = |shape, token, d| flatten_index(shape, [b, token, h, d]);
            let weight = |j: usize| {
                let score: f64 = (0..key_width)
                    .map(|d| q[offset(q_shape, i, d)] * k[offset(k_shape, j, d)])
                    .sum();
                let bias = if mask.is_some() { biases[i * keys + j] } else { 0.0 };
                if causal && j > i { 0.0 } else { (score * scale + bias).exp() }
            };
            let total: f64 = (0..keys).map(weight).sum();
            let weights: Vec<_> =
                (0..keys).map(|j| if total > 0.0 { weight(j) / total } else { 0.0 }).collect();
            let weight_grad = |j| {
                (0..value_width)
                    .map(|d| dy[offset(y_shape, i, d)] * v[offset(v_shape, j, d)])
                    .sum::<f64>()
            };
            let mean: f64 = (0..keys).map(|j| weights[j] * weight_grad(j)).sum();
            for (j, weight) in weights.iter().enumerate() {
                let score_grad = weight * (weight_grad(j) - mean) * scale;
                for d in 0..value_width {
                    y[offset(y_shape, i, d)] += weight * v[offset(v_shape, j, d)];
                    dv[offset(v_shape, j, d)] += weight * dy[offset(y_shape, i, d)];
                }
                for d in 0..key_width {
                    dq[offset(q_shape, i, d)] += score_grad * k[offset(k_shape, j, d)];
                    dk[offset(k_shape, j, d)] += score_grad * q[offset(q_shape, i, d)];
                }
            }
        }

        let may_round = case.random_bool();
        let diagonal = causal.then_some(0);
        let options =
            AttentionOptions { scale, diagonal, window: 0, soft_cap: None, dropout: None };
        let [log_sum_exp, mask_gradient] = [2, 0]
            .map(|columns| Tensor::zeros(case.dtype, [batch, heads, queries, columns]).unwrap());
        let run = |prepare: fn(_, _, &[&_]) -> _, inputs: &[&Tensor], outputs: &mut [Tensor]| {
            let layouts: Vec<_> =
                inputs.iter().copied().chain(&*outputs).map(Tensor::layout).collect();
            let kernel: Attention = prepare(case.dtype, options, &layouts);
            run_at_all_thread_counts(&kernel.with_bf16_rounding(may_round), inputs, outputs);
        };
        let [query_gradient, key_gradient, value_gradient, output] = outputs;
        let mut operands: Vec<_> = inputs[..3].iter().chain(&mask).collect();
        let mut results = [output, log_sum_exp];
        run(Attention::new_forward, &operands, &mut results);
        operands.extend([&results[1], &inputs[3]]);
        let mut outputs = [query_gradient, key_gradient, value_gradient, mask_gradient];
        run(Attention::new_backward, &operands, &mut outputs);
        outputs[3] = results[0].clone();
        for (i, (label, expected)) in
            [("dq", dq), ("dk", dk), ("dv", dv), ("y", y)].iter().enumerate()
        {
            match may_round && has_bf16_dot(case.dtype) {
                true => case.assert_within(1e-2, label, &outputs[i], expected),
                false => case.assert_close(label, &outputs[i], expected),
            }
        }
    });
}

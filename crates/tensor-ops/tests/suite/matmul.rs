//! Matmul, einsum and other contractions against naive sums.

use tensor_core::{DType, Result, Scalar, Tensor};
use tensor_ops::{TensorOps, einsum};

use crate::support::{
    all_indices, assert_close, assert_error_contains, build_reference, check_op, get_element,
    reference_sum, run_random_cases, vector_tensor,
};

fn reference_product(dtype: DType, factors: impl Iterator<Item = Scalar>) -> Scalar {
    if dtype.is_float() {
        factors.map(Scalar::to::<f64>).product::<f64>().into()
    } else {
        factors.map(Scalar::to).fold(1, i64::wrapping_mul).into()
    }
}

#[test]
fn matmul_matches_reference() {
    run_random_cases(70, |case| {
        let dtype = case.random_dtype(|dtype| dtype != DType::Bool);
        let dtype = case.choose(&[dtype, DType::F32, DType::F64]);
        let [m, k, n] = [(); 3].map(|()| case.choose(&[0, 1, 1, 1, 2, 3, 6, 7, 13, 17, 33, 70]));
        let batch: &[usize] =
            if m * k * n < 2000 { case.choose(&[&[][..], &[3], &[2, 2]]) } else { &[] };
        let k = if m * k * n > 20_000 { 5 } else { k };
        let mut shapes = [batch.to_vec(), case.random_broadcastable_shape(batch)];
        case.0.shuffle(&mut shapes);
        let a = case.random_small_integers(dtype, &[&shapes[0][..], &[m, k]].concat())?;
        let b = case.random_small_integers(dtype, &[&shapes[1][..], &[k, n]].concat())?;
        let expected = build_reference(dtype, &[batch, &[m, n]].concat(), |index| {
            let (batch, &[i, j]) = index.split_last_chunk().unwrap();
            let factors = |d| {
                [
                    get_element(&a, &[batch, &[i, d]].concat()),
                    get_element(&b, &[batch, &[d, j]].concat()),
                ]
            };
            reference_sum(dtype, (0..k).map(|d| reference_product(dtype, factors(d).into_iter())))
        });
        check_op!(case, a.matmul(&b), expected.clone());

        if dtype.size() > 2 {
            let before = case.random_small_integers(dtype, expected.shape())?;
            let mut out = case.with_random_layout(&before)?;
            a.write_to(&mut out).scaled(1.0, 2.0).matmul(&b)?;
            assert_close(&out, &before.mul(2)?.add(&expected)?, 0.0);
        }
        Ok(())
    });
}

#[test]
fn large_transposed_lhs_matches_reference() -> Result<()> {
    let get_value = |index: usize| (index * index % 7) as f32 - 3.0;
    // Each of two threads has several cache blocks along two axes.
    for [m, k, n] in [[2100, 64, 1100], [150, 530, 531]] {
        let a = Tensor::from_fn([k, m], get_value)?.t();
        let actual = a.matmul(&Tensor::from_fn([k, n], get_value)?)?;
        for index in (0..m * n).step_by(997).chain([m * n - 1]) {
            let (row, column) = (index / n, index % n);
            let terms = (0..k).map(|d| get_value(d * m + row) * get_value(d * n + column));
            assert_eq!(actual.get::<f32>([row, column])?, terms.sum::<f32>());
        }
    }
    Ok(())
}

#[test]
fn batched_small_matmul_matches_reference() {
    run_random_cases(8, |case| {
        let dtype = case.choose(&[DType::F32, DType::F64]);
        let [m, k, n] = [(); 3].map(|()| 1 + case.random_below(3));
        let (a, b) = (
            case.random_small_integers(dtype, &[5000, m, k])?,
            case.random_small_integers(dtype, &[5000, k, n])?,
        );
        let expected = a.unsqueeze(3)?.mul(&b.unsqueeze(1)?)?.sum(2)?;
        assert_close(&a.matmul(&b)?, &expected, 0.0);
        Ok(())
    });
}

/// Evaluates einsum naively. The sizes of the labels `a`, `b`, `c` and so on cycle through 2, 3, 4.
fn reference_einsum(inputs: &[&str], output: &str, operands: &[Tensor]) -> Tensor {
    let dtype = operands[0].dtype();
    let summed: String =
        ('a'..='e').filter(|&c| !output.contains(c) && inputs.concat().contains(c)).collect();
    build_reference(dtype, &shape_for_labels(output), |outer| {
        let terms = all_indices(&shape_for_labels(&summed)).map(|inner| {
            let (labels, index) = (format!("{output}{summed}"), [outer, &inner].concat());
            let operand_index = |term: &str| {
                term.chars().map(|c| index[labels.find(c).unwrap()]).collect::<Vec<_>>()
            };
            reference_product(
                dtype,
                inputs.iter().zip(operands).map(|(term, x)| get_element(x, &operand_index(term))),
            )
        });
        reference_sum(dtype, terms)
    })
}

fn shape_for_labels(term: &str) -> Vec<usize> {
    term.bytes().map(|label| 2 + usize::from(label - b'a') % 3).collect()
}

#[test]
fn random_einsum_equations_match_reference() {
    run_random_cases(60, |case| {
        let dtype = case.choose(&[DType::F32, DType::F64, DType::I32]);
        let mut labels = ['a', 'b', 'c', 'd', 'e'];
        let terms: Vec<String> = (0..=case.random_below(3))
            .map(|_| (0..case.random_below(5)).map(|_| case.choose(&labels)).collect())
            .collect();
        case.0.shuffle(&mut labels);
        let output: String = labels[..case.random_below(6)]
            .iter()
            .filter(|&&c| terms.concat().contains(c))
            .collect();
        let operands: Vec<_> = terms
            .iter()
            .map(|term| case.random_small_integers(dtype, &shape_for_labels(term)))
            .collect::<Result<_>>()?;
        let expected = reference_einsum(
            &terms.iter().map(String::as_str).collect::<Vec<_>>(),
            &output,
            &operands,
        );
        assert_close(
            &einsum(&format!("{}->{output}", terms.join(",")), &operands)?,
            &expected,
            0.0,
        );
        Ok(())
    });
}

#[test]
fn implicit_einsum_and_contractions_match_explicit_equations() {
    type Form = fn(&[Tensor]) -> Result<Tensor>;
    let table: [(&[&str], &str, Form); 12] = [
        (&["cb", "ba"], "ac", |x| einsum("cb, ba", x)),
        (&["aa"], "", |x| einsum("ii", x)),
        (&["deab", "ebc"], "deac", |x| einsum("...ij,...jk", x)),
        (&["abc"], "cba", |x| einsum("i...j->j...i", x)),
        (&["abc"], "a", |x| einsum("i...->i", x)),
        (&["b", "b"], "", |x| x[0].dot(&x[1])),
        (&["ab", "b"], "a", |x| x[0].matmul(&x[1])),
        (&["b", "abc"], "ac", |x| x[0].matmul(&x[1])),
        (&["ab", "c"], "abc", |x| x[0].outer(&x[1])),
        (&["abc", "bdc"], "ad", |x| x[0].tensordot(&x[1], &[-1, 1], &[2, 0])),
        (&["abb"], "a", |x| x[0].trace()),
        (&["abb"], "ab", |x| x[0].diagonal(0)),
    ];
    run_random_cases(2, |case| {
        for (inputs, output, form) in table {
            let operands: Vec<_> = inputs
                .iter()
                .map(|t| case.random_small_integers(DType::F32, &shape_for_labels(t)))
                .collect::<Result<_>>()?;
            assert_close(&form(&operands)?, &reference_einsum(inputs, output, &operands), 0.0);
        }
        Ok(())
    });
}

#[test]
fn diagonal_accepts_offset_and_einsum_broadcasts() -> Result<()> {
    let x = Tensor::from_fn([2, 3], |flat| flat as i32)?;
    for (offset, expected) in [(1, &[1, 5][..]), (-1, &[3]), (3, &[]), (isize::MIN, &[])] {
        assert_eq!(x.diagonal(offset)?, vector_tensor(expected));
    }
    assert_eq!(einsum("ij,j->i", &[&x, &vector_tensor(&[2])])?, vector_tensor(&[6, 24]));
    assert_eq!(
        x.matmul_each(&[vector_tensor(&[1, 0, 0]), vector_tensor(&[0, 0, 1])])?,
        [vector_tensor(&[0, 3]), vector_tensor(&[2, 5])]
    );
    Ok(())
}

#[test]
fn invalid_einsum_equations_report_the_cause() -> Result<()> {
    let x = Tensor::zeros(DType::F32, [2, 3])?;
    for (equation, message) in [
        ("ij", "1 terms for 2 operands"),
        ("ij,jk", "label j has conflicting sizes 3 and 2"),
        ("ijk,ij", "does not match an operand of rank 2"),
        ("ij,ij->k", "label k must be in an operand"),
        ("ij,ij->ii", "only once"),
        ("i1,ij", "only letters"),
    ] {
        assert_error_contains(einsum(equation, &[&x, &x]), message);
    }
    Ok(())
}

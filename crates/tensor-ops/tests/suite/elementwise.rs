//! Elementwise kernels, copies and casts against reference implementations.

use tensor_core::{DType, Result, Scalar, Tensor};
use tensor_ops::TensorOps;
use tensor_ops::kernel::{self, BinaryOp, CompareOp, UnaryOp};

use crate::support::{
    TestCase, assert_close, build_reference, check_op, get_element, get_tolerance, run_random_cases,
};

/// Samples integers from the whole range, or moderate floats with some special values.
fn random_values(case: &mut TestCase, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    if !dtype.is_float() {
        let shift = case.choose(&[0, 32, 56, 62]);
        return case.random_tensor(dtype, shape, |case| case.0.next_u64() as i64 >> shift);
    }
    case.random_tensor(dtype, shape, |case| match case.random_below(12) {
        0 => {
            case.choose(&[0.0, -0.0, 1.0, -2.0, 0.5, 2.5, f64::NAN, f64::INFINITY, -f64::INFINITY])
        }
        _ => case.0.normal() * 2.0,
    })
}

fn to_i128(value: Scalar) -> i128 {
    if value.dtype().is_signed() { value.to::<i64>().into() } else { value.to::<u64>().into() }
}

fn reference_unary(op: UnaryOp, value: Scalar) -> Scalar {
    use UnaryOp::*;
    if !value.dtype().is_float() {
        let x = to_i128(value);
        let result = match op {
            Not if value.dtype() == DType::Bool => 1 - x,
            Not => !x,
            Neg => -x,
            Abs => x.abs(),
            Sign => x.signum(),
            Square => x.wrapping_mul(x),
            Relu => x.max(0),
            _ => x,
        };
        return (result as i64).into();
    }
    let x: f64 = value.to();
    let standard: fn(f64) -> f64 = match op {
        Neg => |x| -x,
        Abs => f64::abs,
        Sign => |x| if x == 0.0 { 0.0 } else { x.signum() },
        Square => |x| x * x,
        Relu => |x| if x < 0.0 { 0.0 } else { x },
        Ceil => f64::ceil,
        Floor => f64::floor,
        Round => f64::round_ties_even,
        Recip => f64::recip,
        Sqrt => f64::sqrt,
        Rsqrt => |x| x.sqrt().recip(),
        Cbrt => f64::cbrt,
        Exp => f64::exp,
        Expm1 => f64::exp_m1,
        Log => f64::ln,
        Log2 => f64::log2,
        Log10 => f64::log10,
        Log1p => f64::ln_1p,
        Sin => f64::sin,
        Cos => f64::cos,
        Tan => f64::tan,
        Asin => f64::asin,
        Acos => f64::acos,
        Atan => f64::atan,
        Sinh => f64::sinh,
        Cosh => f64::cosh,
        Tanh => f64::tanh,
        Asinh => f64::asinh,
        Acosh => f64::acosh,
        Atanh => f64::atanh,
        Sigmoid => |x| 1.0 / (1.0 + (-x).exp()),
        Softplus => |x| x.exp().ln_1p(),
        Erf => libm::erf,
        _ => unreachable!("{op:?} is not tested on floats"),
    };
    standard(x).into()
}

fn reference_binary(op: BinaryOp, a: Scalar, b: Scalar) -> Scalar {
    use BinaryOp::*;
    if a.dtype().is_float() {
        let (a, b): (f64, f64) = (a.to(), b.to());
        return Scalar::from(match op {
            Add => a + b,
            Sub => a - b,
            Mul => a * b,
            Div => a / b,
            Mod if a % b != 0.0 && (a < 0.0) != (b < 0.0) => a % b + b,
            Rem | Mod => a % b,
            Pow => a.powf(b),
            Min | Max if a.is_nan() || b.is_nan() => f64::NAN,
            Min => a.min(b),
            Atan2 => libm::atan2(a, b),
            Hypot => libm::hypot(a, b),
            _ => a.max(b),
        });
    }
    let (a, b) = (to_i128(a), to_i128(b));
    Scalar::from(match op {
        Add => a + b,
        Sub => a - b,
        Mul => a.wrapping_mul(b),
        Div => a / b,
        Rem => a % b,
        Mod => (a % b + b) % b,
        Pow => a.wrapping_pow(b as u32),
        Min => a.min(b),
        Max => a.max(b),
        And => a & b,
        Or => a | b,
        Xor => a ^ b,
        _ => unreachable!("{op:?} is not tested on integers"),
    } as i64)
}

#[test]
fn unary_ops_match_reference() {
    let ops: Vec<_> = UnaryOp::ALL
        .iter()
        .copied()
        .filter(|op| !op.name().starts_with("gelu") && op.special_function().is_none())
        .collect();
    run_random_cases(150, |case| {
        let (dtype, shape) = (case.random_dtype(|_| true), case.random_shape(0));
        let op =
            case.choose(&ops.iter().copied().filter(|op| op.supports(dtype)).collect::<Vec<_>>());
        let x = random_values(case, dtype, &shape)?;
        let expected =
            build_reference(dtype, &shape, |index| reference_unary(op, get_element(&x, index)));
        let mut out = case.poisoned_output(&expected)?;
        kernel::unary(op, &x.view(), &mut out.view_mut()?)?;
        println!("{op:?}");
        assert_close(&out, &expected, get_tolerance(dtype));
        Ok(())
    });
}

#[test]
fn binary_ops_match_reference() {
    let ops: Vec<_> =
        BinaryOp::ALL.iter().copied().filter(|op| op.special_function().is_none()).collect();
    run_random_cases(150, |case| {
        let (op, shape) = (case.choose(&ops), case.random_shape(0));
        let dtype = case.random_dtype(|dtype| op.supports(dtype));
        let a = random_values(case, dtype, &shape)?;
        let b = match op {
            _ if dtype.is_float() => random_values(case, dtype, &shape)?,
            BinaryOp::Pow => {
                case.random_tensor(dtype, &shape, |case| case.random_below(70) as i64)?
            }
            BinaryOp::Div | BinaryOp::Rem | BinaryOp::Mod => {
                case.random_tensor(dtype, &shape, |case| case.choose(&[-7, -2, -1, 1, 3, 100]))?
            }
            _ => random_values(case, dtype, &shape)?,
        };
        let expected = build_reference(dtype, &shape, |index| {
            reference_binary(op, get_element(&a, index), get_element(&b, index))
        });
        let mut out = case.poisoned_output(&expected)?;
        kernel::binary(op, &a.view(), &b.view(), &mut out.view_mut()?)?;
        println!("{op:?}");
        assert_close(&out, &expected, get_tolerance(dtype));
        Ok(())
    });
}

#[test]
fn comparisons_match_reference() {
    run_random_cases(80, |case| {
        let (op, dtype, shape) =
            (case.choose(CompareOp::ALL), case.random_dtype(|_| true), case.random_shape(0));
        let (a, b) =
            (random_values(case, dtype, &shape)?, case.random_small_integers(dtype, &shape)?);
        let expected = build_reference(DType::Bool, &shape, |index| {
            let (a, b) = (get_element(&a, index), get_element(&b, index));
            let order = match dtype.is_float() {
                true => a.to::<f64>().partial_cmp(&b.to()),
                false => Some(to_i128(a).cmp(&to_i128(b))),
            };
            Scalar::from(order.map_or(op == CompareOp::Ne, |order| match op {
                CompareOp::Eq => order.is_eq(),
                CompareOp::Ne => order.is_ne(),
                CompareOp::Lt => order.is_lt(),
                CompareOp::Le => order.is_le(),
                CompareOp::Gt => order.is_gt(),
                CompareOp::Ge => order.is_ge(),
            }))
        });
        let mut out = case.poisoned_output(&expected)?;
        kernel::compare(op, &a.view(), &b.view(), &mut out.view_mut()?)?;
        assert_close(&out, &expected, 0.0);
        Ok(())
    });
}

#[test]
fn select_broadcasts_all_three_operands() {
    run_random_cases(40, |case| {
        let (dtype, shape) = (case.random_dtype(|_| true), case.random_shape(0));
        let [operand_shape, other] =
            [case.random_broadcastable_shape(&shape), case.random_broadcastable_shape(&shape)];
        let condition =
            case.random_tensor(DType::Bool, &operand_shape, |case| case.random_below(2) == 0)?;
        let (on_true, on_false) =
            (random_values(case, dtype, &other)?, random_values(case, dtype, &shape)?);
        let chosen = |index: &[usize]| {
            get_element(
                if get_element(&condition, index).to() { &on_true } else { &on_false },
                index,
            )
        };
        check_op!(
            case,
            condition.select(&on_true, &on_false),
            build_reference(dtype, &shape, chosen)
        );
        Ok(())
    });
}

#[test]
fn in_place_ops_match_reference() {
    run_random_cases(60, |case| {
        let (dtype, shape) =
            (case.random_dtype(|dtype| dtype != DType::Bool), case.random_shape(0));
        let operand_shape = case.random_broadcastable_shape(&shape);
        let (x, other) = (
            case.random_small_integers(dtype, &shape)?,
            case.random_small_integers(dtype, &operand_shape)?,
        );
        let expected = build_reference(dtype, &shape, |index| {
            let squared = reference_unary(UnaryOp::Square, get_element(&x, index)).cast(dtype);
            let difference =
                reference_binary(BinaryOp::Sub, squared, get_element(&other, index)).cast(dtype);
            let raised = reference_binary(BinaryOp::Max, difference, 1.into()).cast(dtype);
            reference_binary(BinaryOp::Min, raised, 12.into())
        });
        let mut actual = case.with_random_layout(&x)?;
        actual.in_place().square()?;
        actual.in_place().sub(&other)?;
        actual.in_place().clamp(1, 12)?;
        assert_close(&actual, &expected, 0.0);
        Ok(())
    });
}

#[test]
fn copies_cast_between_any_dtypes_and_layouts() {
    run_random_cases(40, |case| {
        let (from, to, shape) =
            (case.random_dtype(|_| true), case.random_dtype(|_| true), case.random_shape(0));
        let x = random_values(case, from, &shape)?;
        check_op!(case, x.copy_as(to), build_reference(to, &shape, |index| get_element(&x, index)));
        Ok(())
    });
}

#[test]
fn pow_is_within_one_ulp_and_exact_when_representable() {
    run_random_cases(2, |case| {
        for (dtype, bits) in [(DType::F32, 23), (DType::F64, 52)] {
            let a = case.random_tensor(dtype, &[4000], |case| {
                (case.0.normal() * case.choose(&[0.3, 3.0])).exp()
            })?;
            let b = case.random_tensor(dtype, &[4000], |case| case.0.normal() * 8.0)?;
            let [actual, a, b] = [a.pow(&b)?, a, b].map(|x| crate::support::to_f64_vec(&x));
            for (actual, (a, b)) in actual.into_iter().zip(a.into_iter().zip(b)) {
                let expected = a.powf(b);
                let ulp = (expected.log2().floor() - f64::from(bits)).exp2();
                let is_normal = (1e-37..1e38).contains(&expected);
                assert!(!is_normal || (actual - expected).abs() <= ulp, "{a}^{b} is not {actual}");
            }
            let integers = Tensor::from_fn([250], |i| i as f64)?.cast(dtype)?;
            assert_eq!(integers.pow(3)?, integers.cube()?);
            assert_eq!(integers.square()?.pow(0.5)?, integers);
        }
        Ok(())
    });
}

#[test]
fn atan2_is_within_three_ulp_and_preserves_sign() {
    run_random_cases(2, |case| {
        for (dtype, bits) in [(DType::F32, 23), (DType::F64, 52)] {
            let mut random_operand = || {
                let scales = [0.0, f64::INFINITY, 1e-9, 0.3, 1.0, 1.0, 1.0, 1e9];
                case.random_tensor(dtype, &[4000], |case| case.0.normal() * case.choose(&scales))
            };
            let (y, x) = (random_operand()?, random_operand()?);
            let [actual, y, x] = [y.atan2(&x)?, y, x].map(|x| crate::support::to_f64_vec(&x));
            for (actual, (y, x)) in actual.into_iter().zip(y.into_iter().zip(x)) {
                let expected = libm::atan2(y, x);
                let ulp = (expected.abs().log2().floor() - f64::from(bits)).exp2();
                let has_sign = actual.is_sign_negative() == expected.is_sign_negative();
                assert!(has_sign && (actual - expected).abs() <= 3.0 * ulp, "({x}, {y}): {actual}");
            }
        }
        Ok(())
    });
}

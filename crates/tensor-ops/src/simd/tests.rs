//! Compares lane shuffles and selects with plain arrays, for every vector type.

use std::array::from_fn;
use std::panic::catch_unwind;

use tensor_core::{bf16, f16};

use super::{IsaToken, Real, SimdIsa, Vector, with_isa};

/// Declares a test that runs `$body` for each vector type `$vector` that the CPU supports, with
/// `$isa` bound to its token.
macro_rules! for_each_vector {
    ($(fn $name:ident($isa:ident: $vector:ident) $body:block)*) => {$(
        #[test]
        fn $name() {
            fn check_vector_type<$vector: Vector>($isa: IsaToken<$vector>) $body

            for simd_isa in SimdIsa::available() {
                for is_f64 in [false, true] {
                    with_isa!(simd_isa, if is_f64, isa => check_vector_type(isa));
                }
            }
        }
    )*};
}

fn build_vector<V: Vector>(isa: IsaToken<V>, lane: impl Fn(usize) -> f64) -> V {
    let lanes: [_; 16] = from_fn(|i| V::Elem::cast_from_f64(lane(i)));
    isa.load(&lanes)
}

#[track_caller]
fn assert_lanes<V: Vector>(actual: V, expected: impl Fn(usize) -> f64) {
    let expected =
        from_fn(
            |i| if i < V::LANES { V::Elem::cast_from_f64(expected(i)).cast_to_f64() } else { 0.0 },
        );
    assert_eq!(
        actual.to_array().map(Real::cast_to_f64),
        expected,
        "{}",
        std::any::type_name::<V>()
    );
}

for_each_vector! {
    fn transpose_swaps_rows_and_columns(isa: V) {
        let mut rows = from_fn(|row| build_vector(isa, |column| (16 * row + column) as f64));
        V::transpose(&mut rows);
        for (column, &lanes) in rows.iter().enumerate().take(V::LANES) {
            assert_lanes(lanes, |row| (16 * row + column) as f64);
        }
    }

    fn reduce_lanes_combines_each_lane_once(isa: V) {
        let bits = build_vector(isa, |lane| f64::from(1 << lane));
        assert_lanes(bits.reduce_lanes(|a, b| a + b), |_| f64::from((1 << V::LANES) - 1));
    }

    fn horizontal_sums_store_one_sum_per_lane(isa: V) {
        let rows = from_fn(|row| build_vector(isa, |lane| ((row + 1) << lane) as f64));
        assert_lanes(V::horizontal_sums(rows), |row| ((row + 1) * ((1 << V::LANES) - 1)) as f64);
    }

    fn f16_and_bf16_loads_are_exact(isa: V) {
        let value = |lane: usize| (lane as f64 - 3.0) * 2_f64.powi(2 * lane as i32 - 22);
        assert_lanes(V::load_f16(isa, &from_fn::<_, 16, _>(|lane| f16::from_f64(value(lane)))), value);
        assert_lanes(V::load_bf16(isa, &from_fn::<_, 16, _>(|lane| bf16::from_f64(value(lane)))), value);
    }

    fn select_prefix_fills_remaining_lanes(isa: V) {
        for count in 0..=V::LANES {
            let mixed = build_vector(isa, |lane| lane as f64).select_prefix(count, isa.splat_f64(-1.0));
            assert_lanes(mixed, |lane| if lane < count { lane as f64 } else { -1.0 });
        }
    }

    fn partial_loads_and_stores_touch_only_a_prefix(isa: V) {
        let source = build_vector(isa, |lane| lane as f64 + 1.0);
        for count in 0..=V::LANES {
            let prefix = |rest| move |lane| if lane < count { lane as f64 + 1.0 } else { rest };
            let mut memory = [V::Elem::cast_from_f64(-1.0); 17];
            isa.store_partial(&mut memory[..count], source);
            let loaded = isa.load_partial(&memory[..count]);
            assert_eq!(memory.map(Real::cast_to_f64), from_fn(prefix(-1.0)));
            assert_lanes(loaded, prefix(0.0));
        }
    }

    fn full_loads_and_stores_panic_on_short_slice(isa: V) {
        let short = || vec![V::Elem::default(); V::LANES - 1];
        assert!(catch_unwind(|| _ = isa.load(&short())).is_err());
        assert!(catch_unwind(|| isa.store(&mut short(), isa.splat_f64(1.0))).is_err());
    }

    fn min_and_max_return_second_operand_on_nan(isa: V) {
        let (nan, one) = (isa.splat_f64(f64::NAN), isa.splat_f64(1.0));
        for pick in [V::min, V::max] {
            assert_lanes(pick(nan, one), |_| 1.0);
            assert!(pick(one, nan).to_array()[0].cast_to_f64().is_nan());
        }
    }

    fn any_detects_each_lane(isa: V) {
        for marked in 0..=V::LANES {
            let mask = build_vector(isa, |lane| lane as f64).eq(isa.splat_f64(marked as f64));
            assert_eq!(V::any(mask), marked < V::LANES);
        }
    }

    fn scale_by_power_of_two_covers_subnormals_and_infinity(isa: V) {
        let bias = V::Elem::BIAS as i32;
        for exponent in -3 * bias..=2 * bias {
            let scaled = isa.splat_f64(1.375).scale_by_power_of_two(isa.splat_f64(exponent.into()));
            assert_lanes(scaled, |_| libm::ldexp(1.375, exponent));
        }
    }
}

#[test]
fn isa_override_is_restored_after_panic() {
    for outer in SimdIsa::available() {
        outer.with_override(|| {
            let result = catch_unwind(|| SimdIsa::Portable.with_override(|| panic!("expected")));
            assert!(result.is_err());
            assert_eq!(SimdIsa::current(), outer);
        });
    }
}

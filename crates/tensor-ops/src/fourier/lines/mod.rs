//! Packs the 1-D lines of a strided tensor in groups, transforms them and unpacks the results.

#![expect(unsafe_code, reason = "threads write interleaved lines of one tensor")]

mod packing;

use bytemuck::Pod;
use rustfft::FftNum;
use tensor_core::{Error, Result, TensorView, TensorViewMut};

use self::packing::{LINES_PER_GROUP, LineLayout, Transfer};
use super::Fourier;
use super::plans::FftPlan;
use crate::threads::{
    choose_thread_count, parallel_for_with_threads, split_off_scratch, with_scratch_slice,
};

/// Minimum number of output elements per thread.
const MIN_ELEMENTS_PER_THREAD: usize = 1 << 12;
/// Upper bound on a plan's twiddle table size, in floats per element of a line.
const TWIDDLE_FLOATS_PER_ELEMENT: usize = 16;

/// Transforms each line along `axis`. The caller has validated the dtypes, shapes and `len`.
pub(super) fn transform_lines<T: FftNum + Pod>(
    kind: Fourier,
    axis: usize,
    len: usize,
    x: &TensorView,
    out: &mut TensorViewMut,
) -> Result<()> {
    if out.is_empty() {
        return Ok(());
    }
    // Planning and tasks cannot return errors, so a `len` too large to allocate is rejected here.
    let twiddle_len = len.saturating_mul(TWIDDLE_FLOATS_PER_ELEMENT);
    let to_error = |_| Error::out_of_memory(twiddle_len.saturating_mul(size_of::<T>()));
    std::hint::black_box(&mut Vec::<T>::new()).try_reserve_exact(twiddle_len).map_err(to_error)?;

    let (plan, [is_input_complex, is_output_complex]) =
        (FftPlan::<T>::get_or_create(kind, len), kind.complex_operand_and_result());
    let (input_layout, output_layout) = (
        LineLayout::new(x.layout(), is_input_complex, axis),
        LineLayout::new(out.layout(), is_output_complex, axis),
    );
    let (line_count, thread_count) = (
        out.len() / output_layout.floats_per_line(),
        choose_thread_count(out.len(), MIN_ELEMENTS_PER_THREAD),
    );
    let group_size =
        if input_layout.transform_axis.1.abs().max(output_layout.transform_axis.1.abs()) > 2 {
            line_count.div_ceil(thread_count).min(LINES_PER_GROUP)
        } else {
            1
        };
    // Padding by one cache line avoids set conflicts between rows of power-of-two length.
    let pitch =
        input_layout.floats_per_line().max(output_layout.floats_per_line()).next_multiple_of(16)
            + 16;
    let lines_per_task = group_size * (MIN_ELEMENTS_PER_THREAD / (group_size * len)).max(1);
    parallel_for_with_threads(thread_count, line_count.div_ceil(lines_per_task), |task| {
        let [x, out] = [x.as_ptr(), out.as_ptr()].map(|tensor| tensor.cast::<T>().cast_mut());
        let end = line_count.min((task + 1) * lines_per_task);
        with_scratch_slice(
            2 * group_size * pitch + plan.scratch_len(),
            |mut scratch: &mut [T]| {
                let (packed_input, packed_output) = (
                    split_off_scratch(&mut scratch, group_size * pitch),
                    split_off_scratch(&mut scratch, group_size * pitch),
                );
                for first in (task * lines_per_task..end).step_by(group_size) {
                    let count = group_size.min(end - first);
                    let pack = Transfer::<T, true> { tensor: x, packed: packed_input.as_mut_ptr() };
                    // SAFETY: `x` has these lines, and `packed_input` a row for each.
                    unsafe { input_layout.copy_lines(pack, [first, count, pitch]) };
                    for (x, out) in packed_input
                        .chunks_mut(pitch)
                        .zip(packed_output.chunks_mut(pitch))
                        .take(count)
                    {
                        plan.transform_line(
                            &mut x[..input_layout.floats_per_line()],
                            &mut out[..output_layout.floats_per_line()],
                            scratch,
                        );
                    }
                    let unpack =
                        Transfer::<T, false> { tensor: out, packed: packed_output.as_mut_ptr() };
                    // SAFETY: `packed_output` has a row for each line, which only this task writes.
                    unsafe { output_layout.copy_lines(unpack, [first, count, pitch]) };
                }
            },
        );
    });
    Ok(())
}

//! Reduces every FFT to the one emitted as `DFT`: forward, on `[real/imag, lines, len]`.

use tensor_graph::ir::Fourier;
use tensor_graph::{Dims, Expr, Result, shape};

use super::decompose::pad_to_size;

pub(super) fn decompose_fft<'g>(
    kind: Fourier,
    axis: usize,
    x: Expr<'g>,
    output_shape: &Dims,
) -> Result<Option<Expr<'g>>> {
    let transform = |x: Expr<'g>, kind| x.apply_fourier(kind, axis, x.dim(axis + 1));
    Ok(Some(match kind {
        Fourier::Forward if (axis, output_shape.len()) == (1, 3) => return Ok(None),
        Fourier::Forward => {
            let (rows, last) = x.move_axis(axis + 1, -1).shape_and_axis(-1)?;
            let flat = shape![2, Dims::from(&rows[1..last]).count(), rows[last]];
            let lines =
                x.move_axis(axis + 1, -1).reshape(flat).apply_fourier(kind, 1, rows[last])?;
            lines.reshape(rows).move_axis(-1, axis + 1)
        }
        // Swapping real and imag conjugates up to a factor of i, which the second swap cancels.
        Fourier::Backward => transform(x.flip(0), Fourier::Forward)?.flip(0),
        Fourier::OfReal => {
            let spectrum = transform(x.graph().stack([x, x.zeros_like()], 0), Fourier::Forward)?;
            spectrum.narrow(axis + 1, 0, output_shape[axis + 1])
        }
        Fourier::ToReal => {
            let weighted = x * x.compute_bin_multiplicities(axis + 1, output_shape[axis])?;
            transform(
                pad_to_size(weighted, axis + 1, 0.into(), output_shape[axis], 0.0),
                Fourier::Backward,
            )?
            .index(0, 0)
        }
    }))
}

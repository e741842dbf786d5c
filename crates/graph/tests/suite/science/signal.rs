//! Window functions and the inverse STFT.

use tensor_graph::Result;
use tensor_graph::prelude::*;

use crate::support::{assert_close, run_in_all_modes, test_tensor, to_f64_vec};

#[test]
fn symmetric_windows_have_exact_end_points() -> Result<()> {
    for (taper, end) in [(Taper::Hann, 0.0), (Taper::Hamming, 0.08), (Taper::Blackman, 0.0)] {
        let window = to_f64_vec(&Graph::new().symmetric_window(taper, F64, 17).value()?);
        assert_eq!([window[0], window[8], window[16]], [end, 1.0, end]);
    }
    Ok(())
}

#[test]
fn istft_returns_zero_where_the_window_is_rounding_error() -> Result<()> {
    // The first points of our Blackman window, and of those of PyTorch and NumPy.
    for (dtype, first) in [(F32, 0.0), (F32, -2.98e-8), (F64, -1.39e-17)] {
        let g = Graph::new();
        let rest = g.window(Taper::Blackman, dtype, 16);
        let window = g.arange(I64, 16).equal(0).select(rest + first, rest).value()?;
        let signal = test_tensor(&[64], 0).cast(dtype)?;
        let mut expected = to_f64_vec(&signal);
        expected[0] = 0.0;
        assert_close(&signal.stft(&window, 4)?.istft(&window, 4)?, &expected, 1e-4);
        for actual in
            run_in_all_modes(&[&signal, &window], |x| Ok(vec![x[0].stft(x[1], 4).istft(x[1], 4)]))?
        {
            assert_close(&actual[0], &expected, 1e-4);
        }
    }
    Ok(())
}

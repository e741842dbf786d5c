//! Times saving and loading a 1 GiB checkpoint against raw file I/O of the same size.
//!
//! ```text
//! cargo bench -p tensor-io --no-default-features --bench gibibyte
//! ```

use std::fs::{self, File};
use std::hint::black_box;
use std::io::Write;
use std::time::Instant;

use tensor_core::Tensor;
use tensor_io::{Archive, MappedArchive, Result};

const TENSORS: usize = 256;
const ELEMENTS: usize = 1 << 20;
const ROUNDS: usize = 3;

/// Returns the minimum time of `operation` in milliseconds, calling `prepare` before each round. In
/// a virtual machine, cold memory is several times slower; the first round warms it up.
fn measure_min_ms<T>(prepare: impl Fn(), operation: impl Fn() -> Result<T>) -> Result<f64> {
    (0..ROUNDS).try_fold(f64::INFINITY, |min_ms, _| {
        prepare();
        let start = Instant::now();
        let _dropped_after_timing = black_box(operation()?);
        Ok(min_ms.min(start.elapsed().as_secs_f64() * 1e3))
    })
}

fn main() -> Result<()> {
    let weights = Tensor::from_fn([TENSORS, ELEMENTS], |index| index as f32)?;
    let mut archive = Archive::new();
    for layer in 0..TENSORS {
        archive.insert(format!("layer{layer}.weight"), weights.index(0, layer)?);
    }
    // The system's temporary directory may be a tmpfs, where fsync is free.
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let path = directory.path().join("model.ckpt");
    let remove = || drop(fs::remove_file(&path));

    let write = measure_min_ms(remove, || {
        let mut file = File::create(&path)?;
        file.write_all(weights.as_bytes()?)?;
        Ok(file.sync_all()?)
    })?;
    let save = measure_min_ms(remove, || archive.save(&path))?;
    drop((archive, weights));
    let read = measure_min_ms(|| (), || Ok(fs::read(&path)?))?;
    let load = measure_min_ms(|| (), || Archive::load(&path))?;
    // SAFETY: this program created the file and does not modify it while it is mapped.
    let open = measure_min_ms(|| (), || unsafe { MappedArchive::open(&path) })?;

    println!("save {save:.0} ms, plain synced write {write:.0} ms, ratio {:.2}", save / write);
    println!("load {load:.0} ms, plain read {read:.0} ms, ratio {:.2}", load / read);
    println!("mapped open {open:.2} ms");
    Ok(())
}

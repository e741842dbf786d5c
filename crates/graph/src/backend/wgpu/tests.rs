//! Tests that need the device itself. `cargo xtask wgpu` runs them.

use super::adapter::get_or_open_gpu;
use crate::prelude::*;

#[test]
#[ignore = "needs a wgpu adapter, and destroys its device"]
fn training_resumes_from_host_copies_after_device_loss() -> crate::Result<()> {
    let (g, mut params) = (Graph::new(), Params::new());
    let count = g.parameter(&params.add("count", I32, [], Init::Zeros)?);
    let program = g.program([count]).with(Update::new().assign(count, count + 1));
    let mut runner = program.device(Device::wgpu(0)).compile()?.runner();
    runner.step(&mut params, NO_INPUTS)?;
    let mut unread = params.clone();
    params.value("count")?;

    get_or_open_gpu(0)?.device.destroy();
    for params in [&mut params, &mut unread] {
        let message = runner.step(params, NO_INPUTS).unwrap_err().to_string();
        assert!(message.contains("was lost") && message.contains("checkpoint"), "{message}");
    }
    assert_eq!(runner.step(&mut params, NO_INPUTS)?[0].item::<i32>()?, 1);
    assert_eq!((params.steps(), params.value("count")?.item::<i32>()?), (2, 2));
    Ok(())
}

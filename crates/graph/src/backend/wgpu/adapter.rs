//! Finds and opens adapters.

use std::env;
use std::sync::{Arc, Mutex};

use wgpu::{DeviceType, Features, Limits};

use super::gpu::{Gpu, block_on, lock};
use crate::backend::gpu::ir::KernelOptions;
use crate::{Error, Result};

/// The open GPUs. A lost one is replaced when it is next needed.
static OPEN_GPUS: Mutex<Vec<Arc<Gpu>>> = Mutex::new(Vec::new());

/// Byte offsets within a few pages must fit in 32 bits.
const MAX_PAGE_BYTES: u64 = 1 << 30;
/// Kernels keep some of the limit for their own use.
const RESERVED_SHARED_BYTES: usize = 16;
/// More bindings in one shader would save few dispatches.
const MAX_BINDINGS: u32 = 64;

/// What the shaders of an adapter may use.
#[derive(Clone, Copy, Debug)]
pub(super) struct Capabilities {
    pub(super) options: KernelOptions,
    /// The largest storage binding, rounded down to a power of two.
    pub(super) page_bytes: usize,
    pub(super) max_bindings: usize,
    pub(super) has_f16: bool,
    /// Without it, f64 is emulated.
    pub(super) has_f64: bool,
    /// Whether f32 division and square roots may be off by more than rounding.
    pub(super) has_approximate_division: bool,
    /// False for a driver that runs on the CPU.
    pub(super) is_hardware: bool,
}

impl Capabilities {
    fn new(adapter: &wgpu::AdapterInfo, features: Features, limits: &Limits) -> Self {
        let max_block_size =
            limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x);
        let page_bytes = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size);
        let is_hardware = adapter.device_type != DeviceType::Cpu;
        Self {
            options: KernelOptions {
                // The driver chooses the size of each shader's subgroups.
                subgroup_size: match features.contains(Features::SUBGROUP) {
                    true => adapter.subgroup_min_size.clamp(1, 32) as usize,
                    false => 1,
                },
                // Metal lowers the limit for a shader with many registers, and wgpu does not say how far.
                max_block_size: match adapter.backend {
                    wgpu::Backend::Vulkan | wgpu::Backend::Dx12 => {
                        1 << max_block_size.min(1024).ilog2()
                    }
                    _ => KernelOptions::PORTABLE.max_block_size,
                },
                max_shared_bytes: limits.max_compute_workgroup_storage_size as usize
                    - RESERVED_SHARED_BYTES,
                // A browser has no blocking timer.
                has_autotuning: cfg!(not(target_family = "wasm")),
                ..KernelOptions::PORTABLE
            },
            page_bytes: 1 << page_bytes.min(MAX_PAGE_BYTES).ilog2(),
            // Metal counts the arguments and the buffer sizes among a shader's buffers.
            max_bindings: (limits.max_storage_buffers_per_shader_stage)
                .min(
                    limits
                        .max_buffers_and_acceleration_structures_per_shader_stage
                        .saturating_sub(1),
                )
                .min(MAX_BINDINGS) as usize,
            has_f16: features.contains(Features::SHADER_F16),
            has_f64: features.contains(Features::SHADER_F64 | Features::SHADER_INT64),
            has_approximate_division: is_hardware,
            is_hardware,
        }
    }
}

fn find_open_gpu(index: usize) -> Option<Arc<Gpu>> {
    lock(&OPEN_GPUS).iter().find(|gpu| gpu.index == index && gpu.check_not_lost().is_ok()).cloned()
}

/// Returns adapter `index`, and opens it if necessary. A browser can open it only asynchronously.
pub(super) fn get_or_open_gpu(index: usize) -> Result<Arc<Gpu>> {
    static OPENING: Mutex<()> = Mutex::new(());
    if let Some(gpu) = find_open_gpu(index) {
        return Ok(gpu);
    }
    if cfg!(target_family = "wasm") {
        return Err(Error::Device(format!(
            "`wgpu:{index}` is not open: await `Device::open` first"
        )));
    }
    let _guard = lock(&OPENING);
    block_on(get_or_open_gpu_async(index))
}

pub(super) async fn get_or_open_gpu_async(index: usize) -> Result<Arc<Gpu>> {
    if let Some(gpu) = find_open_gpu(index) {
        return Ok(gpu);
    }
    let gpu = open_gpu(index).await?;
    let mut open_gpus = lock(&OPEN_GPUS);
    open_gpus.retain(|gpu| gpu.check_not_lost().is_ok());
    // Another task may have opened it meanwhile.
    let earlier = open_gpus.iter().find(|gpu| gpu.index == index).cloned();
    Ok(earlier.unwrap_or_else(|| open_gpus.push_mut(gpu).clone()))
}

/// Returns the adapters of one graphics API, fastest first.
async fn list_adapters() -> Vec<wgpu::Adapter> {
    if wgpu::Instance::enabled_backend_features().is_empty()
        || (cfg!(target_family = "wasm") && !wgpu::util::is_browser_webgpu_supported().await)
    {
        return Vec::new();
    }
    let descriptor = wgpu::InstanceDescriptor {
        flags: wgpu::InstanceFlags::empty(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    };
    let instance = wgpu::Instance::new(descriptor.with_env());
    let mut adapters = instance.enumerate_adapters(wgpu::Backends::all()).await;
    adapters.sort_by_cached_key(|adapter| match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu => 1,
        DeviceType::VirtualGpu | DeviceType::Other => 2,
        DeviceType::Cpu => 3,
    });
    // Windows lists each GPU for Vulkan and for Direct3D.
    let api = adapters.first().map(|adapter| adapter.get_info().backend);
    adapters.retain(|adapter| Some(adapter.get_info().backend) == api);
    adapters
}

/// Opens adapter `index` as a new device, which shares nothing with earlier ones.
async fn open_gpu(index: usize) -> Result<Arc<Gpu>> {
    let adapters = list_adapters().await;
    let adapter = adapters.get(index).ok_or_else(|| {
        let names: Vec<_> = adapters.iter().map(|adapter| adapter.get_info().name).collect();
        Error::Device(match names.len() {
            0 if cfg!(target_family = "wasm") => "this browser offers no WebGPU adapter: enable WebGPU, or use the device `cpu`".into(),
            0 => "wgpu found no adapter: install a Vulkan, Metal or Direct3D 12 driver, or use the device `cpu`".into(),
            count => format!("there is no adapter {index}: the index must be below {count}, for {names:?}"),
        })
    })?;
    let is_baseline = env::var_os("TENSOR_WGPU_BASELINE").is_some_and(|value| value == "1");
    let optional =
        Features::SUBGROUP | Features::SHADER_F16 | Features::SHADER_F64 | Features::SHADER_INT64;
    let (info, (required_features, required_limits)) = (
        adapter.get_info(),
        match is_baseline {
            true => (Features::empty(), Limits::defaults().or_worse_values_from(&adapter.limits())),
            false => (adapter.features() & optional, adapter.limits()),
        },
    );
    let capabilities = Capabilities::new(&info, required_features, &required_limits);
    let descriptor =
        wgpu::DeviceDescriptor { required_features, required_limits, ..Default::default() };
    let (device, queue) = adapter.request_device(&descriptor).await.map_err(|error| {
        Error::Device(format!(
            "cannot open {}: {error}; update its driver, or use another device",
            info.name
        ))
    })?;
    Ok(Gpu::new(index, info.name, capabilities, device, queue))
}

//! Compiles shaders, and shares them between plans.

use std::sync::{Arc, Mutex, OnceLock};

use rustc_hash::FxHashMap;

use super::gpu::{Gpu, lock};
use super::shader::ShaderSource;
use crate::Result;
use crate::backend::inspect::dump_stage;

/// Beyond this many shaders, the cache drops those that no plan uses.
const MAX_CACHED_SHADERS: usize = 1024;

#[derive(Debug)]
pub(super) struct Pipeline {
    pub(super) pipeline: wgpu::ComputePipeline,
    pub(super) layout: wgpu::BindGroupLayout,
}

/// A shader, which is compiled when it is first needed.
#[derive(Debug)]
pub(super) struct Shader {
    pub(super) source: Arc<ShaderSource>,
    pipeline: OnceLock<Pipeline>,
}

#[derive(Default)]
pub(super) struct PipelineCache(Mutex<FxHashMap<Arc<ShaderSource>, Arc<Shader>>>);

impl PipelineCache {
    pub(super) fn intern_shader(&self, source: ShaderSource) -> Arc<Shader> {
        let (mut shaders, source) = (lock(&self.0), Arc::new(source));
        if shaders.len() >= MAX_CACHED_SHADERS && !shaders.contains_key(&source) {
            shaders.retain(|_, shader| Arc::strong_count(shader) > 1);
        }
        let shader = || Arc::new(Shader { source: source.clone(), pipeline: OnceLock::new() });
        shaders.entry(source.clone()).or_insert_with(shader).clone()
    }
}

impl Shader {
    pub(super) fn is_compiled(&self) -> bool {
        self.pipeline.get().is_some()
    }

    pub(super) fn get_or_compile(&self, gpu: &Gpu) -> Result<&Pipeline> {
        if let Some(pipeline) = self.pipeline.get() {
            return Ok(pipeline);
        }
        dump_stage("wgsl", &self.source.code)?;
        let pipeline = gpu.capture_errors(|| compile_pipeline(&gpu.device, &self.source))?;
        Ok(self.pipeline.get_or_init(|| pipeline))
    }
}

fn compile_pipeline(device: &wgpu::Device, source: &ShaderSource) -> Pipeline {
    let descriptor = wgpu::ShaderModuleDescriptor {
        label: None,
        source: wgpu::ShaderSource::Wgsl((&*source.code).into()),
    };
    // SAFETY: generated kernels terminate, check every index that they load, and access only their
    // operands, all of whose pages are bound.
    let module = unsafe {
        device.create_shader_module_trusted(descriptor, wgpu::ShaderRuntimeChecks::unchecked())
    };
    let pages = source
        .is_written
        .iter()
        .map(|&is_written| wgpu::BufferBindingType::Storage { read_only: !is_written });
    let declare = |(ty, binding)| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
        count: None,
    };
    let entries: Vec<_> =
        pages.chain([wgpu::BufferBindingType::Uniform]).zip(0..).map(declare).collect();
    let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
        label: None,
        entries: &entries,
    });
    let pipeline_layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
        bind_group_layouts: &[Some(&layout)],
        ..Default::default()
    });
    let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: None,
        layout: Some(&pipeline_layout),
        module: &module,
        entry_point: None,
        compilation_options: wgpu::PipelineCompilationOptions {
            constants: &[],
            zero_initialize_workgroup_memory: false,
        },
        cache: None,
    });
    Pipeline { pipeline, layout }
}

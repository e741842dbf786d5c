//! Binds kernels to memory, within the adapter's limits on bindings.

use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use rustc_hash::{FxHashMap, FxHashSet};
use tensor_ops::kernel::parallel_for;

use super::Command;

use crate::backend::gpu::kernels::GeneratedKernel;
use crate::backend::gpu::schedule::MAX_FUSED_INSTRUCTIONS;
use crate::backend::wgpu::gpu::{Gpu, lock};
use crate::backend::wgpu::memory::{Address, Memory};
use crate::backend::wgpu::pipelines::{Pipeline, Shader};
use crate::backend::wgpu::shader::{
    GRID_WIDTH, PartBindings, ShaderPart, render_shader, stores_to_operand,
};
use crate::plan::BufferView;
use crate::{Error, Result};

/// Up to this magnitude, sums of a few indices still fit in an i32.
const MAX_INDEX: usize = 1 << 29;
/// The largest alignment that an adapter may require of a binding.
const ARGUMENT_ALIGNMENT: usize = 256;

/// The first element of an operand, and the offsets from it of the bytes that a kernel may access.
#[derive(Clone)]
pub(super) struct Operand {
    pub(super) address: Address,
    pub(super) extent: Range<isize>,
}

impl Operand {
    pub(super) fn from_view(
        address: Address,
        BufferView { layout, dtype, .. }: &BufferView,
    ) -> Self {
        let (size, mut extent) = (dtype.size() as isize, 0..0);
        if !layout.is_empty() {
            let spans = layout
                .shape()
                .iter()
                .zip(layout.strides())
                .map(|(&len, stride)| (len as isize - 1) * stride * size);
            extent = spans.clone().map(|span| span.min(0)).sum()
                ..size + spans.map(|span| span.max(0)).sum::<isize>();
        }
        Self { address, extent }
    }

    pub(super) fn from_bytes(address: Address, bytes: usize) -> Self {
        Self { address, extent: 0..bytes as isize }
    }

    /// Returns its pages, and the offset of its first element from the start of those.
    fn locate_pages(&self, page_bytes: usize) -> (&[wgpu::Buffer], usize) {
        let Address { pages, offset } = &self.address;
        if self.extent.is_empty() || pages.len() == 1 {
            return (&pages[..1], if self.extent.is_empty() { 0 } else { *offset });
        }
        let [first, last] = [self.extent.start, self.extent.end - 1]
            .map(|byte| offset.wrapping_add_signed(byte) / page_bytes);
        (&pages[first..=last], offset - first * page_bytes)
    }
}

/// A kernel with its operands.
#[derive(Clone)]
pub(super) struct Part<'a> {
    pub(super) kernel: &'a GeneratedKernel,
    /// Whether the plan owns `kernel`, so that its address identifies it.
    pub(super) is_planned: bool,
    pub(super) operands: Vec<Operand>,
    /// The address of the status, if the kernel can fail or is guarded.
    pub(super) status: Option<Address>,
    pub(super) key: Option<Address>,
    pub(super) is_guarded: bool,
    pub(super) check: usize,
}

impl Part<'_> {
    fn list_pages(&self, page_bytes: usize) -> impl Iterator<Item = &wgpu::Buffer> {
        let headers = self.status.iter().chain(&self.key).map(|address| &address.pages[0]);
        self.operands
            .iter()
            .flat_map(move |operand| operand.locate_pages(page_bytes).0)
            .chain(headers)
    }
}

/// The shaders of a plan, keyed by the address and the bindings of each of their kernels.
pub(in crate::backend::wgpu) type ShaderIndex =
    Mutex<FxHashMap<Vec<(usize, PartBindings)>, Arc<Shader>>>;

/// A dispatch whose shader may not yet be compiled.
pub(super) struct PlannedDispatch {
    pub(super) shader: Arc<Shader>,
    pages: Vec<wgpu::Buffer>,
    /// A range of [`Dispatcher::arguments`].
    arguments: Range<usize>,
    block_count: usize,
}

#[derive(Debug)]
pub(in crate::backend::wgpu) struct Dispatch {
    pipeline: wgpu::ComputePipeline,
    bind_group: wgpu::BindGroup,
    block_count: usize,
}

impl Dispatch {
    pub(in crate::backend::wgpu) fn encode(&self, pass: &mut wgpu::ComputePass<'_>) {
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.bind_group, &[]);
        let [width, height] =
            [self.block_count.min(GRID_WIDTH), self.block_count.div_ceil(GRID_WIDTH)];
        pass.dispatch_workgroups(width as u32, height as u32, 1);
    }
}

/// Collects the commands of a recording.
pub(super) struct Dispatcher<'a> {
    gpu: &'a Arc<Gpu>,
    shaders: &'a ShaderIndex,
    pub(super) commands: Vec<Command>,
    /// The memory that only these commands use.
    pub(super) scratch: Vec<Arc<Memory>>,
    pub(super) dispatches: Vec<PlannedDispatch>,
    arguments: Vec<u8>,
}

impl<'a> Dispatcher<'a> {
    pub(super) fn new(gpu: &'a Arc<Gpu>, shaders: &'a ShaderIndex) -> Self {
        let (commands, scratch, dispatches, arguments) = Default::default();
        Self { gpu, shaders, commands, scratch, dispatches, arguments }
    }

    pub(super) fn allocate_scratch(&mut self, bytes: usize) -> Result<Arc<Memory>> {
        Ok(self.scratch.push_mut(Arc::new(Memory::new(self.gpu, bytes)?)).clone())
    }

    fn count_bindings(&self, parts: &[Part<'_>]) -> usize {
        let pages = parts.iter().flat_map(|part| part.list_pages(self.gpu.capabilities.page_bytes));
        #[expect(clippy::mutable_key_type, reason = "a buffer is hashed by its identity")]
        let distinct: FxHashSet<_> = pages.collect();
        distinct.len()
    }

    /// Adds independent kernels with one block size, in as few dispatches as their bindings allow.
    pub(super) fn add_kernels(&mut self, mut parts: Vec<Part<'_>>) -> Result<()> {
        parts.retain(|part| part.kernel.grid.blocks > 0);
        let (max_bindings, mut rest) = (self.gpu.capabilities.max_bindings, &parts[..]);
        while !rest.is_empty() {
            let fits = |&count: &usize| self.count_bindings(&rest[..count]) <= max_bindings;
            let count = (1..=rest.len().min(MAX_FUSED_INSTRUCTIONS)).take_while(fits).count();
            match count {
                0 => self.add_staged_kernel(rest[0].clone())?,
                _ => self.add_dispatch(&rest[..count])?,
            }
            rest = &rest[count.max(1)..];
        }
        Ok(())
    }

    /// Adds a kernel with too many bindings. Its smallest allocations are copied into one, and back.
    fn add_staged_kernel(&mut self, mut part: Part<'_>) -> Result<()> {
        let (capabilities, binding_count) =
            (self.gpu.capabilities, self.count_bindings(std::slice::from_ref(&part)));
        let is_header =
            |address: &Address| part.status.iter().chain(&part.key).any(|header| header == address);
        let mut candidates = Vec::new();
        for operand in &part.operands {
            let start = Address { offset: 0, ..operand.address.clone() };
            if start.pages.len() == 1 && !is_header(&start) && !candidates.contains(&start) {
                candidates.push(start);
            }
        }
        let count_bytes = |start: &Address| start.pages[0].size() as usize;
        candidates.sort_by_key(count_bytes);
        // The staging memory takes bindings too.
        let fits = |&count: &usize| {
            let bytes: usize = candidates[..count].iter().map(count_bytes).sum();
            binding_count - count + bytes.div_ceil(capabilities.page_bytes)
                <= capabilities.max_bindings
        };
        let count = (1..=candidates.len()).find(fits).ok_or_else(|| {
            Error::Device(format!(
                "a kernel needs {binding_count} bindings of up to {} bytes, but {:?} allows {}: use a smaller batch, or another device",
                capabilities.page_bytes, self.gpu, capabilities.max_bindings
            ))
        })?;
        let staging = self.allocate_scratch(candidates[..count].iter().map(count_bytes).sum())?;
        let (mut staged, mut copies_back) = (staging.start.clone(), Vec::new());
        for original in &candidates[..count] {
            let (bytes, mut is_written) = (count_bytes(original), false);
            for (index, Operand { address, .. }) in part.operands.iter_mut().enumerate() {
                if Arc::ptr_eq(&address.pages, &original.pages) {
                    *address = staged.add_offset(address.offset);
                    is_written |= stores_to_operand(&part.kernel.body, index);
                }
            }
            self.commands.push(Command::Copy(original.clone(), staged.clone(), bytes));
            copies_back
                .extend(is_written.then(|| Command::Copy(staged.clone(), original.clone(), bytes)));
            staged = staged.add_offset(bytes);
        }
        self.add_dispatch(&[part])?;
        self.commands.extend(copies_back);
        Ok(())
    }

    fn add_dispatch(&mut self, parts: &[Part<'_>]) -> Result<()> {
        let capabilities = &self.gpu.capabilities;
        let (mut pages, mut arguments, mut block_count) = (Vec::<wgpu::Buffer>::new(), vec![0], 0);
        let mut bind_page = |page: &wgpu::Buffer| {
            pages.iter().position(|other| other == page).unwrap_or_else(|| {
                pages.push(page.clone());
                pages.len() - 1
            })
        };
        let mut shader_parts = Vec::new();
        for Part { kernel, operands, status, key, is_guarded, check, .. } in parts {
            let located: Vec<_> =
                operands.iter().map(|x| x.locate_pages(capabilities.page_bytes)).collect();
            let max_offset = located.iter().map(|&(_, offset)| offset).max().unwrap_or(0);
            if kernel.body.max_index > MAX_INDEX || u32::try_from(max_offset).is_err() {
                return Err(Error::Device(format!(
                    "wgpu has 32-bit indices, so a kernel can address at most {MAX_INDEX} elements of a tensor, got {}: \
                     use a smaller batch, or another device",
                    kernel.body.max_index
                )));
            }
            arguments
                .extend([block_count, block_count + kernel.grid.blocks, *check].map(|x| x as u32));
            arguments.extend(located.iter().map(|&(_, offset)| offset as u32));
            arguments.extend(kernel.arguments.iter().map(|&size| size as u32));
            block_count += kernel.grid.blocks;
            let bindings = PartBindings {
                operands: located
                    .iter()
                    .map(|(pages, _)| pages.iter().map(&mut bind_page).collect())
                    .collect(),
                key: key.as_ref().map(|address| bind_page(&address.pages[0])),
                status: status.as_ref().map(|address| bind_page(&address.pages[0])),
                is_guarded: *is_guarded,
            };
            shader_parts.push(ShaderPart {
                body: &kernel.body,
                size_count: kernel.arguments.len(),
                bindings,
            });
        }
        let render = || {
            let sizes = [parts[0].kernel.grid.block_size, pages.len()];
            self.gpu.pipelines.intern_shader(render_shader(&shader_parts, sizes, capabilities))
        };
        let shader = if parts.iter().all(|part| part.is_planned) {
            let identify = |part: &ShaderPart<'_>| {
                (std::ptr::from_ref(part.body).addr(), part.bindings.clone())
            };
            lock(self.shaders)
                .entry(shader_parts.iter().map(identify).collect())
                .or_insert_with(render)
                .clone()
        } else {
            render()
        };
        let start = self.arguments.len();
        self.arguments.extend(arguments.iter().flat_map(|argument| argument.to_le_bytes()));
        self.arguments.resize(self.arguments.len().next_multiple_of(ARGUMENT_ALIGNMENT), 0);
        self.commands.push(Command::Dispatch(self.dispatches.len()));
        let arguments = start..self.arguments.len();
        self.dispatches.push(PlannedDispatch { shader, pages, arguments, block_count });
        Ok(())
    }

    /// Compiles the new shaders in parallel, and creates the bind group of each dispatch.
    pub(super) fn create_dispatches(&self) -> Result<Vec<Dispatch>> {
        let gpu = self.gpu;
        let mut shaders: Vec<_> =
            self.dispatches.iter().map(|x| &x.shader).filter(|x| !x.is_compiled()).collect();
        shaders.sort_unstable_by_key(|shader| Arc::as_ptr(shader));
        shaders.dedup_by_key(|shader| Arc::as_ptr(shader));
        // A shader that fails is compiled again below, which returns its error.
        parallel_for(shaders.len(), |index| _ = shaders[index].get_or_compile(gpu));
        let pipelines = self.dispatches.iter().map(|dispatch| dispatch.shader.get_or_compile(gpu));
        let pipelines = pipelines.collect::<Result<Vec<_>>>()?;
        gpu.capture_errors(|| {
            let buffer = gpu.device.create_buffer(&wgpu::BufferDescriptor {
                label: None,
                size: self.arguments.len().max(ARGUMENT_ALIGNMENT) as u64,
                usage: wgpu::BufferUsages::UNIFORM | wgpu::BufferUsages::COPY_DST,
                mapped_at_creation: false,
            });
            gpu.queue.write_buffer(&buffer, 0, &self.arguments);
            let create_dispatch = |(planned, compiled): (&PlannedDispatch, &Pipeline)| {
                let (offset, size) = (
                    planned.arguments.start as u64,
                    NonZeroU64::new(planned.arguments.len() as u64),
                );
                let arguments = wgpu::BindingResource::Buffer(wgpu::BufferBinding {
                    buffer: &buffer,
                    offset,
                    size,
                });
                let resources =
                    planned.pages.iter().map(wgpu::Buffer::as_entire_binding).chain([arguments]);
                let entries: Vec<_> = resources
                    .zip(0..)
                    .map(|(resource, binding)| wgpu::BindGroupEntry { binding, resource })
                    .collect();
                let descriptor = wgpu::BindGroupDescriptor {
                    label: None,
                    layout: &compiled.layout,
                    entries: &entries,
                };
                Dispatch {
                    pipeline: compiled.pipeline.clone(),
                    bind_group: gpu.device.create_bind_group(&descriptor),
                    block_count: planned.block_count,
                }
            };
            self.dispatches.iter().zip(pipelines).map(create_dispatch).collect()
        })
    }
}

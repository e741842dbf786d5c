//! CUDA streams, events and captured graphs.
//!
//! An [`Address`] is trusted: only this backend creates them, from memory that it owns.

use std::ffi::c_void;
use std::ptr;

use cudarc::driver::sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
use cudarc::driver::sys::{
    self, CUevent_flags, CUstream_flags, CUstreamCaptureMode, CUstreamCaptureStatus,
};

use super::{Address, Gpu, Kernel, call_with_out_param, check_cuda_status, ensure_or_device_error};
use crate::Result;
use crate::backend::gpu::kernels::Grid;

pub(crate) type GraphNode = sys::CUgraphNode;

#[derive(Clone, Copy, Default)]
pub(crate) struct LaunchOptions {
    /// The dynamic shared memory of each block.
    pub(crate) shared_bytes: usize,
    /// Whether the kernel calls `wait_for_predecessors`, so that its launch can overlap them.
    pub(crate) starts_early: bool,
}

/// Declares an RAII wrapper for a driver handle.
macro_rules! handle {
    ($name:ident($raw:ty), $destroy:path) => {
        #[derive(Debug)]
        pub(crate) struct $name(&'static Gpu, pub(super) $raw);

        // SAFETY: a handle belongs to a context, not to a thread.
        unsafe impl Send for $name {}
        // SAFETY: a runner uses its handles only while it is borrowed mutably.
        unsafe impl Sync for $name {}

        impl Drop for $name {
            fn drop(&mut self) {
                // SAFETY: `self` owns the handle, and in-flight work completes without it.
                self.0.release_in_gpu_context(|| unsafe { $destroy(self.1) });
            }
        }
    };
}

handle!(Stream(sys::CUstream), sys::cuStreamDestroy_v2);
handle!(Event(sys::CUevent), sys::cuEventDestroy_v2);
handle!(Graph(sys::CUgraphExec), sys::cuGraphExecDestroy);

impl Stream {
    pub(crate) fn new(gpu: &'static Gpu) -> Result<Self> {
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the call initializes one handle on success.
        Ok(Self(gpu, unsafe { call_with_out_param(|out| sys::cuStreamCreate(out, flags)) }?))
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        // SAFETY: `self` owns a valid stream.
        check_cuda_status(unsafe { sys::cuStreamSynchronize(self.1) })
    }

    /// Makes later work on this stream wait for the work that `event` has recorded.
    pub(crate) fn wait_for_event(&self, event: &Event) -> Result<()> {
        // SAFETY: the event and the stream are valid, owned handles.
        check_cuda_status(unsafe { sys::cuStreamWaitEvent(self.1, event.1, 0) })
    }

    /// Copies `bytes` to the device after all queued work, and synchronizes.
    pub(crate) fn upload(&self, bytes: &[u8], to: Address) -> Result<()> {
        if !bytes.is_empty() {
            // SAFETY: the bytes are borrowed until the copy has ended.
            check_cuda_status(unsafe {
                sys::cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), self.1)
            })?;
        }
        self.synchronize()
    }

    /// Copies from the device into `bytes` after all queued work, and synchronizes.
    pub(crate) fn download(&self, from: Address, bytes: &mut [u8]) -> Result<()> {
        if !bytes.is_empty() {
            // SAFETY: the bytes are borrowed until the copy has ended.
            check_cuda_status(unsafe {
                sys::cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), from, bytes.len(), self.1)
            })?;
        }
        self.synchronize()
    }

    /// Enqueues a copy. Either side may be pinned host memory.
    pub(crate) fn copy_async(&self, from: Address, to: Address, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: every `Address` points to memory that this backend owns.
        check_cuda_status(unsafe { sys::cuMemcpyAsync(to, from, bytes, self.1) })
    }

    pub(crate) fn zero_async(&self, start: Address, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: every `Address` points to memory that this backend owns.
        check_cuda_status(unsafe { sys::cuMemsetD8Async(start, 0, bytes, self.1) })
    }

    /// # Safety
    /// `arguments` must match the parameters of `kernel`, whose accesses must stay in bounds.
    pub(crate) unsafe fn launch(
        &self,
        kernel: Kernel,
        grid: Grid,
        options: LaunchOptions,
        arguments: &mut [Address],
    ) -> Result<()> {
        let mut pointers: Vec<_> =
            arguments.iter_mut().map(|argument| ptr::from_mut(argument).cast()).collect();
        // SAFETY: the caller guarantees that `arguments` match `kernel`.
        unsafe { self.launch_with_pointers(kernel, grid, options, &mut pointers) }
    }

    /// # Safety
    /// As for [`Self::launch`], with a pointer to each argument.
    pub(crate) unsafe fn launch_with_pointers(
        &self,
        kernel: Kernel,
        Grid { blocks, block_size }: Grid,
        LaunchOptions { shared_bytes, starts_early }: LaunchOptions,
        pointers: &mut [*mut c_void],
    ) -> Result<()> {
        ensure_or_device_error(i32::try_from(blocks).is_ok(), || {
            format!("a kernel launch supports at most {} blocks, got {blocks}", i32::MAX)
        })?;
        if blocks == 0 {
            return Ok(());
        }
        // SAFETY: the attribute is plain data. The caller guarantees that `pointers` match `kernel`,
        // and the driver copies the arguments.
        check_cuda_status(unsafe {
            let mut attribute: sys::CUlaunchAttribute = std::mem::zeroed();
            attribute.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            attribute.value.programmaticStreamSerializationAllowed = 1;
            let config = sys::CUlaunchConfig {
                gridDimX: blocks as u32,
                gridDimY: 1,
                gridDimZ: 1,
                blockDimX: block_size as u32,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: shared_bytes as u32,
                hStream: self.1,
                attrs: &mut attribute,
                numAttrs: (starts_early && self.0.properties.has_dependent_launch()).into(),
            };
            sys::cuLaunchKernelEx(&config, kernel.0, pointers.as_mut_ptr(), ptr::null_mut())
        })
    }

    /// Captures the work that `enqueue` submits to the stream, without running it.
    pub(crate) fn capture_graph(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        // SAFETY: the capture is ended even after an error, and its graph is destroyed once.
        unsafe {
            check_cuda_status(sys::cuStreamBeginCapture_v2(
                self.1,
                CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
            ))?;
            let queued = enqueue();
            let captured = call_with_out_param(|out| sys::cuStreamEndCapture(self.1, out));
            let graph = captured.and_then(|graph| {
                let ready =
                    call_with_out_param(|out| sys::cuGraphInstantiateWithFlags(out, graph, 0));
                sys::cuGraphDestroy(graph);
                Ok(Graph(self.0, ready?))
            });
            queued.and(graph)
        }
    }

    /// Makes the next captured operation depend on exactly `nodes`.
    ///
    /// # Safety
    /// `nodes` must belong to the stream's active capture.
    pub(crate) unsafe fn set_capture_dependencies(&self, nodes: &[GraphNode]) -> Result<()> {
        const REPLACE: u32 = 1;
        let first = if nodes.is_empty() { ptr::null_mut() } else { nodes.as_ptr().cast_mut() };
        // SAFETY: the caller guarantees that `nodes` belong to the active capture.
        check_cuda_status(unsafe {
            sys::cuStreamUpdateCaptureDependencies_v2(
                self.1,
                first,
                ptr::null(),
                nodes.len(),
                REPLACE,
            )
        })
    }

    /// Returns the nodes that the next captured operation would depend on.
    pub(crate) fn get_capture_dependencies(&self) -> Result<Vec<GraphNode>> {
        Ok(self.get_capture_info()?.1)
    }

    /// Creates the variable that a kernel sets to control a conditional node of the active capture.
    pub(crate) fn create_conditional_handle(&self) -> Result<sys::CUgraphConditionalHandle> {
        let (graph, _) = self.get_capture_info()?;
        // SAFETY: the call initializes one handle on success, which the graph owns.
        unsafe {
            call_with_out_param(|out| {
                sys::cuGraphConditionalHandleCreate(out, graph, self.0.context, 0, 0)
            })
        }
    }

    /// Captures a node that repeats while `handle` is nonzero. Its body is the work that
    /// `enqueue_body` submits to the stream that it is given.
    ///
    /// # Safety
    /// `handle` must belong to the active capture, and to no other node. Earlier work, and the body,
    /// must set it.
    pub(crate) unsafe fn capture_while_node(
        &self,
        handle: sys::CUgraphConditionalHandle,
        enqueue_body: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<()> {
        let (body_stream, (graph, dependencies)) = (Self::new(self.0)?, self.get_capture_info()?);
        // SAFETY: the parameters are plain data, whose unused bytes must be zero. The node owns its
        // body, and the body's capture is ended even after an error.
        unsafe {
            let mut parameters: sys::CUgraphNodeParams = std::mem::zeroed();
            parameters.type_ = sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_CONDITIONAL;
            let conditional = &mut parameters.__bindgen_anon_1.conditional;
            conditional.type_ = sys::CUgraphConditionalNodeType::CU_GRAPH_COND_TYPE_WHILE;
            (conditional.handle, conditional.size, conditional.ctx) = (handle, 1, self.0.context);
            let (first, count) = (dependencies.as_ptr(), dependencies.len());
            let node = call_with_out_param(|out| {
                sys::cuGraphAddNode_v2(out, graph, first, ptr::null(), count, &mut parameters)
            })?;
            self.set_capture_dependencies(&[node])?;
            check_cuda_status(sys::cuStreamBeginCaptureToGraph(
                body_stream.1,
                *parameters.__bindgen_anon_1.conditional.phGraph_out,
                ptr::null(),
                ptr::null(),
                0,
                CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
            ))?;
            let queued = enqueue_body(&body_stream);
            queued.and(
                call_with_out_param(|out| sys::cuStreamEndCapture(body_stream.1, out)).map(drop),
            )
        }
    }

    /// Returns the graph of the active capture, and the dependencies of its next node.
    fn get_capture_info(&self) -> Result<(sys::CUgraph, Vec<GraphNode>)> {
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let (mut first, mut edges, mut count) = (ptr::null(), ptr::null(), 0);
        let (id, mut graph) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the driver's list of `count` nodes is valid until the next call on the stream.
        unsafe {
            check_cuda_status(sys::cuStreamGetCaptureInfo_v3(
                self.1,
                &mut status,
                id,
                &mut graph,
                &mut first,
                &mut edges,
                &mut count,
            ))?;
            let nodes = if count == 0 { &[] } else { std::slice::from_raw_parts(first, count) };
            Ok((graph, nodes.to_vec()))
        }
    }
}

impl Graph {
    /// # Safety
    /// The captured memory and kernels must still be alive.
    pub(crate) unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the caller guarantees that the captured memory and kernels are alive.
        check_cuda_status(unsafe { sys::cuGraphLaunch(self.1, stream.1) })
    }
}

impl Event {
    pub(crate) fn new(gpu: &'static Gpu) -> Result<Self> {
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the call initializes one handle on success.
        Ok(Self(gpu, unsafe { call_with_out_param(|out| sys::cuEventCreate(out, flags)) }?))
    }

    /// Records the event after all work queued on `stream`.
    pub(crate) fn record(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the event and the stream are valid, owned handles.
        check_cuda_status(unsafe { sys::cuEventRecord(self.1, stream.1) })
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        // SAFETY: `self` owns a valid event.
        check_cuda_status(unsafe { sys::cuEventSynchronize(self.1) })
    }
}

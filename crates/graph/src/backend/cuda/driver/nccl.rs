//! The all-reduce of data-parallel training, with NCCL.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::{Mutex, PoisonError};

use cudarc::driver::sys::CUstream;
use cudarc::nccl::sys::{ncclDataType_t as DataType, ncclRedOp_t as Reduction};
use tensor_core::DType;

use super::library::declare_library;
use super::support_kernels::SupportKernels;
use super::{Address, Gpu, PerGpu, Stream, ensure_or_device_error};
use crate::backend::cuda::native::{LoadedCall, NativeCall};
use crate::ir::{AllReduceMean, ProcessGroup};
use crate::{Error, Result};

/// Each release adds status codes, so they are not an enum.
type Status = c_int;
type RawCommunicator = *mut c_void;

#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId([u8; 128]);

/// The f64 fields of `RankState` in `kernels/all_reduce.cu`.
const RANK_STATE_LEN: usize = 2;

declare_library!(Nccl("nccl") -> Status {
    ncclGetErrorString(Status) -> *const c_char;
    ncclGetUniqueId(*mut UniqueId);
    ncclCommInitRank(*mut RawCommunicator, c_int, UniqueId, c_int);
    ncclGroupStart();
    ncclGroupEnd();
    ncclAllReduce(Address, Address, usize, DataType, Reduction, RawCommunicator, CUstream);
});

impl Nccl {
    fn check_status(&self, status: Status) -> Result<()> {
        ensure_or_device_error(status == 0, || {
            // SAFETY: the call returns a static string for every status.
            let message = unsafe { CStr::from_ptr((self.ncclGetErrorString)(status)) };
            format!(
                "NCCL failed with `{}`; check that each rank has its own GPU, such as \
                 `Device::cuda(world.local_rank())`",
                message.to_string_lossy()
            )
        })
    }
}

/// A GPU's connection to the other ranks. A process joins at most one job.
#[derive(Debug)]
pub(crate) struct Communicator {
    library: &'static Nccl,
    /// A communicator may be used by one thread at a time.
    raw: Mutex<RawCommunicator>,
}

// SAFETY: any thread may use the communicator while it holds the lock.
unsafe impl Send for Communicator {}
// SAFETY: any thread may use the communicator while it holds the lock.
unsafe impl Sync for Communicator {}

impl Communicator {
    /// Returns the communicator of `gpu`, whose context must be current, or `None` if `group` has one
    /// rank. All ranks must make their first call together, outside any stream capture.
    pub(crate) fn get_or_connect(
        gpu: &Gpu,
        group: &dyn ProcessGroup,
    ) -> Result<Option<&'static Self>> {
        static COMMUNICATORS: PerGpu<Communicator> = PerGpu::new();
        let connect = || {
            let library = Nccl::get_or_load(gpu.properties.driver_version)?;
            let (mut id, mut raw) = (UniqueId([0; _]), ptr::null_mut());
            if group.rank() == 0 {
                // SAFETY: the call writes one id.
                library.check_status(unsafe { (library.ncclGetUniqueId)(&mut id) })?;
            }
            group.broadcast_from_root(&mut id.0)?;
            let (size, rank) = (group.size() as c_int, group.rank() as c_int);
            // SAFETY: the call writes one handle.
            let status = unsafe { (library.ncclCommInitRank)(&mut raw, size, id, rank) };
            library.check_status(status)?;
            Ok(Self { library, raw: Mutex::new(raw) })
        };
        (group.size() > 1).then(|| COMMUNICATORS.get_or_create(gpu.index, connect)).transpose()
    }

    /// Enqueues one collective that sums each of `arrays`: its source, destination, length and type.
    ///
    /// # Safety
    /// The addresses must be valid.
    unsafe fn sum_over_ranks(
        &self,
        stream: &Stream,
        arrays: [(Address, Address, usize, DataType); 2],
    ) -> Result<()> {
        let (library, raw) =
            (self.library, self.raw.lock().unwrap_or_else(PoisonError::into_inner));
        // SAFETY: the caller guarantees valid addresses, and the group is ended even after an error.
        unsafe {
            library.check_status((library.ncclGroupStart)())?;
            let queued = arrays.into_iter().try_for_each(|(from, to, len, data_type)| {
                let all_reduce = library.ncclAllReduce;
                library.check_status(all_reduce(
                    from,
                    to,
                    len,
                    data_type,
                    Reduction::ncclSum,
                    *raw,
                    stream.1,
                ))
            });
            queued.and(library.check_status((library.ncclGroupEnd)()))
        }
    }
}

/// The operands are the weighted values, the weight, the means and a workspace.
#[derive(Clone, Debug)]
pub(crate) struct NcclAllReduce {
    pub(crate) op: AllReduceMean,
    pub(crate) dtype: DType,
    pub(crate) len: usize,
}

impl NcclAllReduce {
    /// The workspace holds the total weight, and then the state of each rank.
    pub(crate) fn compute_workspace_bytes(&self) -> usize {
        (1 + RANK_STATE_LEN * self.op.group.size()) * size_of::<f64>()
    }
}

impl NativeCall for NcclAllReduce {
    fn name(&self) -> &'static str {
        "NCCL"
    }

    /// The sum and the division each read and write the values.
    fn count_traffic_bytes(&self, operand_bytes: &[usize]) -> usize {
        4 * operand_bytes[0]
    }

    fn can_overwrite(&self, output: usize, input: usize) -> bool {
        [output, input] == [2, 0]
    }

    fn as_all_reduce(&self) -> Option<&AllReduceMean> {
        Some(&self.op)
    }

    fn create_error(&self, value: i64) -> Error {
        const REASON_COUNT: i64 = 3;
        let rank = value / REASON_COUNT;
        Error::Invalid(match value % REASON_COUNT {
            0 => format!(
                "cannot average over the ranks: rank {rank} has failed; see its error output"
            ),
            1 => format!("`weight` must be finite and non-negative, but is not on rank {rank}"),
            _ => "`weight` must be positive on at least one rank, got 0 on every rank".into(),
        })
    }

    fn load(&self, gpu: &'static Gpu) -> Result<Box<dyn LoadedCall>> {
        if self.op.group.size() > 1 {
            Nccl::get_or_load(gpu.properties.driver_version)?;
        }
        let kernels = SupportKernels::get_or_load(gpu, include_str!("../kernels/all_reduce.cu"))?;
        Ok(Box::new(LoadedAllReduce { call: self.clone(), gpu, kernels }))
    }
}

#[derive(Debug)]
struct LoadedAllReduce {
    call: NcclAllReduce,
    gpu: &'static Gpu,
    kernels: &'static SupportKernels,
}

impl LoadedCall for LoadedAllReduce {
    unsafe fn launch(&self, stream: &Stream, operands: &[Address]) -> Result<()> {
        let Self { call: NcclAllReduce { op, dtype, len }, gpu, kernels } = self;
        let &[values, weight, means, total_weight, status, check] = operands else {
            unreachable!("an all-reduce has four operands and a check, got {operands:?}")
        };
        let (rank, rank_count) = (op.group.rank() as u64, op.group.size());
        let states = total_weight + size_of::<f64>() as Address;
        let (data_type, divide) = match dtype {
            DType::F64 => (DataType::ncclFloat64, "divide_f64"),
            _ => (DataType::ncclFloat32, "divide_f32"),
        };
        let communicator = Communicator::get_or_connect(gpu, &*op.group)?;
        // SAFETY: the arguments match the kernels, and the caller guarantees valid `operands`.
        unsafe {
            kernels.launch(
                stream,
                "write_rank_states",
                rank_count,
                &[rank, weight, status, states],
            )?;
            if let Some(communicator) = communicator {
                let states = (states, states, RANK_STATE_LEN * rank_count, DataType::ncclFloat64);
                communicator.sum_over_ranks(stream, [states, (values, means, *len, data_type)])?;
            }
            let arguments = [rank_count as u64, states, total_weight, status, check];
            kernels.launch(stream, "check_rank_states", 1, &arguments)?;
            let sums = if communicator.is_some() { means } else { values };
            kernels.launch(stream, divide, *len, &[sums, total_weight, means])
        }
    }
}

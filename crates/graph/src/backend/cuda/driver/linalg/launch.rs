//! The sequence of routines and kernels for each [`LinalgOp`](crate::ir::LinalgOp).

use super::libraries::{BlasRoutine, SolverOperands, SolverRoutine, Triangle};
use super::{LinalgCall, LoadedLinalg, Scratch};
use crate::Result;
use crate::backend::cuda::driver::{Address, Stream};
use crate::ir::LinalgOp::*;

/// A batch of f64 matrices: its address, then its matrix, row and column strides.
#[derive(Clone, Copy)]
struct Matrices(Address, [usize; 3]);

impl Matrices {
    fn row_major(address: Address, rows: usize, columns: usize) -> Self {
        Self(address, [rows * columns, columns, 1])
    }

    fn column_major(address: Address, rows: usize, columns: usize) -> Self {
        Self::row_major(address, columns, rows).transpose()
    }

    fn transpose(self) -> Self {
        let Self(address, [matrix_stride, row_stride, column_stride]) = self;
        Self(address, [matrix_stride, column_stride, row_stride])
    }

    fn skip_rows(self, row_count: usize) -> Self {
        Self(add_offset::<f64>(self.0, row_count * self.1[1]), self.1)
    }

    fn get_address(self, matrix_index: usize) -> Address {
        add_offset::<f64>(self.0, matrix_index * self.1[0])
    }
}

fn add_offset<T>(address: Address, element_count: usize) -> Address {
    address + (element_count * size_of::<T>()) as Address
}

/// Which elements a copy replaces.
#[derive(Clone, Copy, PartialEq)]
enum CopyMask {
    None,
    /// Zeros replace the elements above the diagonal.
    LowerTriangle,
    /// This value fills each matrix that is flagged as non-finite.
    FillFlagged(f64),
}

/// The state of one launch, whose addresses are valid.
pub(super) struct Launcher<'a> {
    loaded: &'a LoadedLinalg,
    call: LinalgCall,
    stream: &'a Stream,
    inputs: &'a [Address],
    result: Address,
    workspace: Address,
    /// The address of the status and the number of the check, if the call can fail.
    check: &'a [Address],
}

impl<'a> Launcher<'a> {
    /// # Safety
    /// `operands` must be valid for the call.
    pub(super) unsafe fn new(
        loaded: &'a LoadedLinalg,
        stream: &'a Stream,
        operands: &'a [Address],
    ) -> Self {
        let call = loaded.call;
        let (inputs, rest) = operands.split_at(1 + usize::from(call.op.has_rhs()));
        Self {
            loaded,
            call,
            stream,
            inputs,
            result: rest[0],
            workspace: rest[1],
            check: &rest[2..],
        }
    }

    pub(super) fn launch_op(&self) -> Result<()> {
        let LinalgCall { op, matrix_count, rows, .. } = self.call;
        match op {
            Cholesky | IsDefinite => self.factorize_cholesky(),
            Lu => self.factorize_lu(),
            Qr => self.factorize_qr(),
            Eigh | Svd => self.decompose_spectrally(),
            LuSolve | LuSolveTransposed => self.solve_with_lu(),
            SolveLower | SolveUpper => {
                self.copy_rhs(self.result)?;
                let triangle = Triangle { is_lower: op == SolveLower, ..Triangle::default() };
                self.solve_triangular(triangle, rows, self.result)
            }
            Det | LogDet => {
                let arguments = [self.inputs[0], rows as u64, (op == LogDet).into(), self.result];
                self.launch_kernel("compute_determinants", matrix_count, &arguments)
            }
            Solve | Pinv | Eig | ComplexEig | ComplexEigh | ComplexSvd | ComplexLogDet => {
                unreachable!("{op:?} is not lowered to one call")
            }
        }
    }

    fn factorize_cholesky(&self) -> Result<()> {
        let LinalgCall { op, matrix_count, rows, .. } = self.call;
        let (factors, info) =
            (self.copy_input(CopyMask::LowerTriangle)?, self.locate(Scratch::Info));
        if self.call.is_batched() {
            let addresses = self.list_addresses(factors, Scratch::LhsAddresses)?;
            self.launch_solver(
                SolverRoutine::BatchedCholesky { batch_len: matrix_count },
                addresses,
                0,
            )?;
        } else {
            self.launch_for_each_matrix(factors, |_| SolverRoutine::Cholesky)?;
        }
        self.launch_kernel(
            "flag_invalid_pivots",
            matrix_count * rows,
            &[factors.0, rows as u64, info],
        )?;
        if op == IsDefinite {
            return self.launch_kernel("store_is_zero", matrix_count, &[info, self.result]);
        }
        let result = Matrices::row_major(self.result, rows, rows);
        self.copy_matrices([rows, rows], factors, result, CopyMask::LowerTriangle)?;
        self.check_info()
    }

    fn factorize_lu(&self) -> Result<()> {
        let LinalgCall { matrix_count, rows: size, .. } = self.call;
        let (factors, swaps) = (self.copy_input(CopyMask::None)?, self.locate(Scratch::Vectors));
        if self.call.is_batched() {
            let a = self.list_addresses(factors, Scratch::LhsAddresses)?;
            let info = self.locate(Scratch::Info);
            self.launch_blas(BlasRoutine::BatchedLu {
                size,
                a,
                swaps,
                info,
                batch_len: matrix_count,
            })?;
        } else {
            self.launch_for_each_matrix(factors, |index| SolverRoutine::Lu {
                swaps: add_offset::<i32>(swaps, index * size),
            })?;
        }
        let result = Matrices::row_major(self.result, size + 2, size);
        self.copy_matrices([size, size], factors, result, CopyMask::None)?;
        self.launch_kernel("pack_lu_pivots", matrix_count, &[swaps, size as u64, self.result])
    }

    fn factorize_qr(&self) -> Result<()> {
        let LinalgCall { rows, columns, .. } = self.call;
        let factors = self.copy_input(CopyMask::None)?;
        let scales = Matrices::row_major(self.locate(Scratch::Vectors), 1, columns);
        let result = Matrices::row_major(self.result, rows + columns, columns);
        self.launch_for_each_matrix(factors, |index| SolverRoutine::Qr {
            scales: scales.get_address(index),
        })?;
        let r_transposed = result.skip_rows(rows);
        self.copy_matrices(
            [columns, columns],
            factors.transpose(),
            r_transposed,
            CopyMask::LowerTriangle,
        )?;
        self.launch_for_each_matrix(factors, |index| SolverRoutine::GenerateQ {
            scales: scales.get_address(index),
        })?;
        self.copy_matrices([rows, columns], factors, result, CopyMask::None)
    }

    /// Computes `Eigh` or `Svd`. Both give NaN for a matrix with a non-finite element.
    fn decompose_spectrally(&self) -> Result<()> {
        let LinalgCall { op, matrix_count, rows, columns, .. } = self.call;
        let (flags, matrix_len, rank) =
            (self.locate(Scratch::Flags), rows * columns, rows.min(columns));
        self.stream.zero_async(flags, matrix_count * size_of::<i32>())?;
        let arguments = [self.inputs[0], matrix_len as u64, flags];
        self.launch_kernel("flag_non_finite", matrix_count * matrix_len, &arguments)?;
        let matrices = self.copy_input(CopyMask::FillFlagged(0.0))?;
        let values = Matrices::row_major(self.locate(Scratch::Vectors), 1, rank);
        let blocks = if op == Eigh {
            self.launch_for_each_matrix(matrices, |index| SolverRoutine::Eigh {
                values: values.get_address(index),
            })?;
            vec![(1, values), (rows, matrices)]
        } else {
            let u = Matrices::column_major(self.locate(Scratch::U), rows.max(columns), rank);
            let vt = Matrices::column_major(self.locate(Scratch::Vt), rank, rank);
            self.launch_for_each_matrix(matrices, |index| {
                let [values, u, vt] = [values, u, vt].map(|x| x.get_address(index));
                SolverRoutine::Svd { values, u, vt }
            })?;
            let [u, v] = if rows < columns { [vt.transpose(), u] } else { [u, vt.transpose()] };
            vec![(rows, u), (1, values), (columns, v)]
        };
        let result_rows = blocks.iter().map(|(row_count, _)| row_count).sum();
        let mut result = Matrices::row_major(self.result, result_rows, rank);
        for (row_count, block) in blocks {
            self.copy_matrices([row_count, rank], block, result, CopyMask::FillFlagged(f64::NAN))?;
            result = result.skip_rows(row_count);
        }
        self.check_info()
    }

    fn solve_with_lu(&self) -> Result<()> {
        let LinalgCall { op, matrix_count, rows, rhs_columns, .. } = self.call;
        let is_transposed = op == LuSolveTransposed;
        let info = self.locate(Scratch::Info);
        self.stream.zero_async(info, matrix_count * size_of::<i32>())?;
        let permute_rows = |from| {
            let sizes = [rows as u64, rhs_columns as u64, is_transposed.into()];
            let arguments = [&self.inputs[..1], &sizes, &[from, self.result, info]].concat();
            self.launch_kernel("permute_rows", matrix_count * rows * rhs_columns, &arguments)
        };
        let solve = |is_lower, rhs| {
            let triangle = Triangle { is_lower, has_unit_diagonal: is_lower, is_transposed };
            self.solve_triangular(triangle, rows + 2, rhs)
        };
        if is_transposed {
            let rhs = self.locate(Scratch::Matrices);
            self.copy_rhs(rhs)?;
            solve(false, rhs)?;
            solve(true, rhs)?;
            permute_rows(rhs)?;
        } else {
            permute_rows(self.inputs[1])?;
            solve(true, self.result)?;
            solve(false, self.result)?;
        }
        self.check_info()
    }

    /// Overwrites `rhs` with the solutions for the first input, whose matrices have `stored_rows`.
    fn solve_triangular(&self, triangle: Triangle, stored_rows: usize, rhs: Address) -> Result<()> {
        let LinalgCall { matrix_count, rows: size, rhs_columns, .. } = self.call;
        let a = Matrices::row_major(self.inputs[0], stored_rows, size);
        let b = Matrices::row_major(rhs, size, rhs_columns);
        let solve = |a, b, batch_len| {
            self.launch_blas(BlasRoutine::SolveTriangular {
                triangle,
                size,
                rhs_columns,
                a,
                b,
                batch_len,
            })
        };
        if matrix_count > 1 && self.call.is_batched() {
            let a = self.list_addresses(a, Scratch::LhsAddresses)?;
            return solve(a, self.list_addresses(b, Scratch::RhsAddresses)?, Some(matrix_count));
        }
        (0..matrix_count)
            .try_for_each(|index| solve(a.get_address(index), b.get_address(index), None))
    }

    fn locate(&self, part: Scratch) -> Address {
        add_offset::<u8>(
            self.workspace,
            self.call.compute_scratch_sizes()[..part as usize].iter().sum(),
        )
    }

    /// Returns a column-major copy of the input. A wide matrix is transposed, as `Svd` requires.
    fn copy_input(&self, mask: CopyMask) -> Result<Matrices> {
        let LinalgCall { rows, columns, .. } = self.call;
        let input = Matrices::row_major(self.inputs[0], rows, columns);
        let input = if rows < columns { input.transpose() } else { input };
        let shape @ [rows, columns] = [rows.max(columns), rows.min(columns)];
        let copy = Matrices::column_major(self.locate(Scratch::Matrices), rows, columns);
        self.copy_matrices(shape, input, copy, mask).map(|()| copy)
    }

    fn copy_rhs(&self, to: Address) -> Result<()> {
        let LinalgCall { matrix_count, rows, rhs_columns, .. } = self.call;
        self.stream.copy_async(
            self.inputs[1],
            to,
            matrix_count * rows * rhs_columns * size_of::<f64>(),
        )
    }

    fn copy_matrices(
        &self,
        [rows, columns]: [usize; 2],
        from: Matrices,
        to: Matrices,
        mask: CopyMask,
    ) -> Result<()> {
        let mut arguments =
            vec![rows as u64, columns as u64, (mask == CopyMask::LowerTriangle).into()];
        arguments.extend(match mask {
            CopyMask::FillFlagged(value) => [self.locate(Scratch::Flags), value.to_bits()],
            _ => [0; 2],
        });
        for Matrices(address, strides) in [from, to] {
            arguments.push(address);
            arguments.extend(strides.map(|stride| stride as u64));
        }
        self.launch_kernel("copy_matrices", self.call.matrix_count * rows * columns, &arguments)
    }

    /// Stores the address of each of `matrices` in `list`, and returns the list's address.
    fn list_addresses(&self, matrices: Matrices, list: Scratch) -> Result<Address> {
        let arguments = [self.locate(list), matrices.0, matrices.1[0] as u64];
        self.launch_kernel("list_matrix_addresses", self.call.matrix_count, &arguments)?;
        Ok(arguments[0])
    }

    fn check_info(&self) -> Result<()> {
        let arguments = [&[self.locate(Scratch::Info)], self.check].concat();
        self.launch_kernel("check_info", self.call.matrix_count, &arguments)
    }

    fn launch_kernel(&self, name: &str, thread_count: usize, arguments: &[u64]) -> Result<()> {
        // SAFETY: this module passes the kernel's parameters, with addresses within the operands.
        unsafe { self.loaded.kernels.launch(self.stream, name, thread_count, arguments) }
    }

    fn launch_blas(&self, routine: BlasRoutine) -> Result<()> {
        let handle = self.loaded.cublas.expect("cuBLAS is loaded for this op");
        // SAFETY: this module passes addresses within the operands.
        unsafe { handle.launch(self.stream, routine, self.locate(Scratch::Library)) }
    }

    fn launch_for_each_matrix(
        &self,
        matrices: Matrices,
        routine: impl Fn(usize) -> SolverRoutine,
    ) -> Result<()> {
        (0..self.call.matrix_count).try_for_each(|index| {
            self.launch_solver(routine(index), matrices.get_address(index), index)
        })
    }

    fn launch_solver(
        &self,
        routine: SolverRoutine,
        matrix: Address,
        matrix_index: usize,
    ) -> Result<()> {
        let LinalgCall { rows, columns, .. } = self.call;
        let operands = SolverOperands {
            matrix,
            rows: rows.max(columns),
            columns: rows.min(columns),
            info: add_offset::<i32>(self.locate(Scratch::Info), matrix_index),
            workspace: self.locate(Scratch::Library),
            workspace_bytes: self.call.compute_scratch_sizes()[Scratch::Library as usize],
        };
        let handle = self.loaded.cusolver.expect("cuSOLVER is loaded for this op");
        // SAFETY: this module passes addresses within the operands.
        unsafe { handle.launch(self.stream, routine, &operands) }
    }
}

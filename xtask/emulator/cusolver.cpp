// Emulates the f64 factorizations of libcusolver and libcublas with textbook algorithms, in LAPACK's
// storage formats.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>
#include <vector>

#include "emulator.h"

namespace emulator {
namespace {

enum Status { Success = 0, InvalidValue = 3, ExecutionFailed = 6, NotSupported = 9 };
enum { Lower = 0, Right = 1, ComputesVectors = 1 };
constexpr int MAX_JACOBI_SWEEPS = 60;

struct Handle { void *stream = nullptr, *workspace = nullptr; };

// A column-major matrix.
struct Matrix {
    double* data;
    int rows, columns, leading_dim;

    double& operator()(int row, int column) const { return data[size_t(column) * leading_dim + row]; }
    bool is_valid() const { return rows > 0 && columns > 0 && leading_dim >= rows && is_allocated(data, (size_t(columns - 1) * leading_dim + rows) * sizeof(double)); }
    double multiply_columns(int a, int b) const { return std::inner_product(&(*this)(0, a), &(*this)(rows, a), &(*this)(0, b), 0.0); }
    void swap_columns(int a, int b) const { std::swap_ranges(&(*this)(0, a), &(*this)(rows, a), &(*this)(0, b)); }
    void rotate_columns(int a, int b, double cosine, double sine) const {
        for (int i = 0; i < rows; i++) {
            const double x = (*this)(i, a), y = (*this)(i, b);
            (*this)(i, a) = cosine * x - sine * y, (*this)(i, b) = sine * x + cosine * y;
        }
    }
    void transpose() const {
        for (int j = 0; j < columns; j++)
            for (int i = 0; i < j; i++) std::swap((*this)(i, j), (*this)(j, i));
    }
    void set_identity() const {
        for (int j = 0; j < columns; j++)
            for (int i = 0; i < rows; i++) (*this)(i, j) = i == j;
    }
};

int get_workspace_len(int rows, int columns) { return rows * columns + 64; }

// Queues a cuSOLVER routine, which returns its `info`.
int submit_routine(Handle* handle, Matrix a, double* workspace, int workspace_len, int* info, std::function<int()> routine) {
    const size_t bytes = get_workspace_len(a.rows, a.columns) * sizeof(double);
    if (!a.is_valid() || workspace_len * sizeof(double) < bytes || !is_allocated(workspace, bytes) || !is_allocated(info, sizeof(int))) return InvalidValue;
    return submit_work(handle->stream, [=] { memset(workspace, 0xff, bytes), *info = routine(); }) == 0 ? Success : ExecutionFailed;
}

// Queues `routine` for each index of a batch, whose addresses are in device memory.
int submit_batch(Handle* handle, double** addresses, int batch_len, std::function<void(int)> routine) {
    if (batch_len < 1 || !is_allocated(addresses, batch_len * sizeof(double*))) return InvalidValue;
    return submit_work(handle->stream, [=] { for (int index = 0; index < batch_len; index++) routine(index); }) == 0 ? Success : ExecutionFailed;
}

// Like some of cuSOLVER's kernels, it accepts a NaN pivot, and overwrites the other triangle.
int factorize_cholesky(Matrix a) {
    for (int j = 0; j < a.rows; j++)
        for (int i = j; i < a.rows; i++) {
            double value = a(i, j);
            for (int k = 0; k < j; k++) value -= a(i, k) * a(j, k);
            if (i == j && value <= 0) return j + 1;
            a(j, i) = NAN, a(i, j) = i == j ? sqrt(value) : value / a(j, j);
        }
    return 0;
}

int factorize_lu(Matrix a, int* swaps) {
    int info = 0;
    for (int k = 0; k < a.rows; k++) {
        const int pivot = std::max_element(&a(k, k), &a(a.rows, k), [](double x, double y) { return fabs(x) < fabs(y); }) - &a(0, k);
        swaps[k] = pivot + 1;
        for (int j = 0; j < a.rows; j++) std::swap(a(k, j), a(pivot, j));
        if (a(k, k) == 0 && info == 0) info = k + 1;
        for (int i = k + 1; i < a.rows && a(k, k) != 0; i++) a(i, k) /= a(k, k);
        for (int j = k + 1; j < a.rows; j++)
            for (int i = k + 1; i < a.rows; i++) a(i, j) -= a(i, k) * a(k, j);
    }
    return info;
}

// Overwrites `b` with the `x` for which `x op(a) = b`.
void solve_from_right(Matrix a, Matrix b, bool is_lower, bool is_transposed, bool has_unit_diagonal) {
    const auto get_column = [&](int step) { return is_lower != is_transposed ? a.rows - 1 - step : step; };
    for (int step = 0; step < a.rows; step++)
        for (int i = 0, j = get_column(step); i < b.rows; i++) {
            for (int earlier = 0, k; earlier < step; earlier++) k = get_column(earlier), b(i, j) -= b(i, k) * (is_transposed ? a(j, k) : a(k, j));
            if (!has_unit_diagonal) b(i, j) /= a(j, j);
        }
}

// Applies the Householder reflector that is stored below `a(k, k)` to a column.
void reflect_column(Matrix a, int k, double scale, double* column) {
    const double product = scale * std::inner_product(&a(k + 1, k), &a(a.rows, k), column + k + 1, column[k]);
    for (int i = k; i < a.rows; i++) column[i] -= product * (i == k ? 1 : a(i, k));
}

int factorize_qr(Matrix a, double* scales) {
    for (int k = 0; k < a.columns; k++) {
        const double tail = std::accumulate(&a(k + 1, k), &a(a.rows, k), 0.0, [](double norm, double x) { return hypot(norm, x); });
        const double head = a(k, k), diagonal = tail == 0 ? head : -copysign(hypot(head, tail), head);
        scales[k] = tail == 0 ? 0 : (diagonal - head) / diagonal, a(k, k) = diagonal;
        for (int i = k + 1; i < a.rows && tail != 0; i++) a(i, k) /= head - diagonal;
        for (int j = k + 1; j < a.columns; j++) reflect_column(a, k, scales[k], &a(0, j));
    }
    return 0;
}

int generate_q(Matrix a, const double* scales) {
    for (int j = a.columns - 1; j >= 0; j--) {
        std::vector<double> column(a.rows);
        column[j] = 1;
        for (int k = j; k >= 0; k--) reflect_column(a, k, scales[k], column.data());
        std::ranges::copy(column, &a(0, j));
    }
    return 0;
}

// Diagonalizes the symmetric matrix with elements `get_element`. `rotate` applies a Jacobi rotation.
void run_jacobi_sweeps(int size, auto get_element, auto rotate) {
    bool has_rotated = true;
    for (int sweep = 0; sweep < MAX_JACOBI_SWEEPS && std::exchange(has_rotated, false); sweep++)
        for (int q = 0; q < size; q++)
            for (int p = 0; p < q; p++) {
                const double pp = get_element(p, p), qq = get_element(q, q), pq = get_element(p, q);
                if (fabs(pq) <= 1e-16 * sqrt(fabs(pp)) * sqrt(fabs(qq))) continue;
                const double ratio = (qq - pp) / (2 * pq), tangent = copysign(1, ratio) / (fabs(ratio) + hypot(1, ratio));
                rotate(p, q, 1 / hypot(1, tangent), tangent / hypot(1, tangent)), has_rotated = true;
            }
}

// Sorts `values` by `compare`, and the columns of `matrices` with them.
void sort_columns(double* values, auto compare, std::vector<Matrix> matrices) {
    for (int k = 0; k < matrices[0].columns; k++) {
        const int first = std::min_element(values + k, values + matrices[0].columns, compare) - values;
        std::swap(values[k], values[first]);
        for (const Matrix& matrix : matrices)
            if (first != k) matrix.swap_columns(k, first);
    }
}

int decompose_symmetric(Matrix vectors, double* values) {
    const int size = vectors.rows;
    std::vector<double> elements(size * size);
    const Matrix a{elements.data(), size, size, size};
    for (int j = 0; j < size; j++)
        for (int i = j; i < size; i++) a(i, j) = a(j, i) = vectors(i, j);
    vectors.set_identity();
    run_jacobi_sweeps(size, a, [&](int p, int q, double cosine, double sine) {
        vectors.rotate_columns(p, q, cosine, sine), a.rotate_columns(p, q, cosine, sine);
        for (int j = 0; j < size; j++) {
            const double x = a(p, j), y = a(q, j);
            a(p, j) = cosine * x - sine * y, a(q, j) = sine * x + cosine * y;
        }
        a(p, q) = a(q, p) = 0;
    });
    for (int k = 0; k < size; k++) values[k] = a(k, k);
    return sort_columns(values, std::less(), {vectors}), 0;
}

int decompose_singular(Matrix a, double* values, Matrix u, Matrix v) {
    v.set_identity();
    run_jacobi_sweeps(a.columns, [&](int p, int q) { return a.multiply_columns(p, q); },
                      [&](int p, int q, double cosine, double sine) { a.rotate_columns(p, q, cosine, sine), v.rotate_columns(p, q, cosine, sine); });
    for (int k = 0; k < a.columns; k++) values[k] = sqrt(a.multiply_columns(k, k));
    sort_columns(values, std::greater(), {a, v});
    // The columns are orthogonal, so QR normalizes them, and replaces those that are zero.
    std::vector<double> scales(a.columns), signs(a.columns);
    factorize_qr(a, scales.data());
    for (int k = 0; k < a.columns; k++) signs[k] = copysign(1, a(k, k));
    generate_q(a, scales.data());
    for (int j = 0; j < a.columns; j++)
        for (int i = 0; i < a.rows; i++) u(i, j) = signs[j] * a(i, j), a(i, j) = NAN;
    return v.transpose(), 0;
}

}  // namespace

extern "C" {

int cuStreamSynchronize(void* stream);

int cusolverDnCreate(Handle** handle) { return current_context ? (*handle = new Handle, Success) : InvalidValue; }
int cublasCreate_v2(Handle** handle) { return cusolverDnCreate(handle); }
int cusolverDnSetStream(Handle* handle, void* stream) { return handle->stream = stream, Success; }
// This restores the default workspace, which concurrent launches would share.
int cublasSetStream_v2(Handle* handle, void* stream) { return *handle = {stream, nullptr}, Success; }
int cublasSetWorkspace_v2(Handle* handle, void* workspace, size_t bytes) {
    return uintptr_t(workspace) % 256 == 0 && is_allocated(workspace, bytes) ? (handle->workspace = workspace, Success) : InvalidValue;
}

int cusolverDnDpotrf_bufferSize(Handle*, int, int n, double*, int, int* len) { return *len = get_workspace_len(n, n), Success; }
int cusolverDnDgetrf_bufferSize(Handle*, int m, int n, double*, int, int* len) { return *len = get_workspace_len(m, n), Success; }
int cusolverDnDgeqrf_bufferSize(Handle*, int m, int n, double*, int, int* len) { return *len = get_workspace_len(m, n), Success; }
int cusolverDnDorgqr_bufferSize(Handle*, int m, int n, int, double*, int, double*, int* len) { return *len = get_workspace_len(m, n), Success; }
int cusolverDnDsyevd_bufferSize(Handle*, int, int, int n, double*, int, double*, int* len) { return *len = get_workspace_len(n, n), Success; }
int cusolverDnDgesvd_bufferSize(Handle*, int m, int n, int* len) { return *len = get_workspace_len(m, n), Success; }

int cusolverDnDpotrf(Handle* handle, int fill, int n, double* data, int lda, double* workspace, int len, int* info) {
    const Matrix a{data, n, n, lda};
    return fill == Lower ? submit_routine(handle, a, workspace, len, info, [=] { return factorize_cholesky(a); }) : NotSupported;
}
int cusolverDnDpotrfBatched(Handle* handle, int fill, int n, double** a, int lda, int* info, int batch_len) {
    if (fill != Lower || lda < n || !is_allocated(info, batch_len * sizeof(int))) return InvalidValue;
    return submit_batch(handle, a, batch_len, [=](int index) { info[index] = factorize_cholesky({a[index], n, n, lda}); });
}

int cusolverDnDgetrf(Handle* handle, int m, int n, double* data, int lda, double* workspace, int* swaps, int* info) {
    const Matrix a{data, m, n, lda};
    if (m != n || !is_allocated(swaps, n * sizeof(int))) return InvalidValue;
    return submit_routine(handle, a, workspace, get_workspace_len(m, n), info, [=] { return factorize_lu(a, swaps); });
}
int cublasDgetrfBatched(Handle* handle, int n, double** a, int lda, int* swaps, int* info, int batch_len) {
    if (lda < n || !handle->workspace || !is_allocated(swaps, sizeof(int) * batch_len * n) || !is_allocated(info, batch_len * sizeof(int))) return InvalidValue;
    return submit_batch(handle, a, batch_len, [=](int index) { info[index] = factorize_lu({a[index], n, n, lda}, swaps + index * n); });
}

int cublasDtrsm_v2(Handle* handle, int side, int fill, int transposed, int unit, int m, int n, const double* alpha, double* a, int lda, double* b, int ldb) {
    const Matrix triangle{a, n, n, lda}, rhs{b, m, n, ldb};
    if (side != Right || *alpha != 1 || !handle->workspace || !triangle.is_valid() || !rhs.is_valid()) return InvalidValue;
    return submit_work(handle->stream, [=] { solve_from_right(triangle, rhs, fill == Lower, transposed, unit); }) == 0 ? Success : ExecutionFailed;
}
int cublasDtrsmBatched(Handle* handle, int side, int fill, int transposed, int unit, int m, int n, const double* alpha, double** a, int lda, double** b,
                       int ldb, int batch_len) {
    if (side != Right || *alpha != 1 || !handle->workspace || lda < n || ldb < m || !is_allocated(b, batch_len * sizeof(double*))) return InvalidValue;
    return submit_batch(handle, a, batch_len, [=](int index) { solve_from_right({a[index], n, n, lda}, {b[index], m, n, ldb}, fill == Lower, transposed, unit); });
}

int cusolverDnDgeqrf(Handle* handle, int m, int n, double* data, int lda, double* scales, double* workspace, int len, int* info) {
    const Matrix a{data, m, n, lda};
    if (m < n || !is_allocated(scales, n * sizeof(double))) return InvalidValue;
    return submit_routine(handle, a, workspace, len, info, [=] { return factorize_qr(a, scales); });
}
int cusolverDnDorgqr(Handle* handle, int m, int n, int k, double* data, int lda, double* scales, double* workspace, int len, int* info) {
    const Matrix a{data, m, n, lda};
    if (m < n || k != n || !is_allocated(scales, n * sizeof(double))) return InvalidValue;
    return submit_routine(handle, a, workspace, len, info, [=] { return generate_q(a, scales); });
}

// The iterative routines synchronize, so they invalidate a stream capture.
int cusolverDnDsyevd(Handle* handle, int mode, int fill, int n, double* data, int lda, double* values, double* workspace, int len, int* info) {
    const Matrix a{data, n, n, lda};
    if (mode != ComputesVectors || fill != Lower || !is_allocated(values, n * sizeof(double))) return InvalidValue;
    return submit_routine(handle, a, workspace, len, info, [=] { return decompose_symmetric(a, values); }) ?: cuStreamSynchronize(handle->stream);
}
int cusolverDnDgesvd(Handle* handle, char u_job, char vt_job, int m, int n, double* data, int lda, double* values, double* u_data, int ldu, double* vt_data,
                     int ldvt, double* workspace, int len, double*, int* info) {
    const Matrix a{data, m, n, lda}, u{u_data, m, n, ldu}, vt{vt_data, n, n, ldvt};
    if (u_job != 'S' || vt_job != 'S' || m < n || !u.is_valid() || !vt.is_valid() || !is_allocated(values, n * sizeof(double))) return InvalidValue;
    return submit_routine(handle, a, workspace, len, info, [=] { return decompose_singular(a, values, u, vt); }) ?: cuStreamSynchronize(handle->stream);
}

}  // extern "C"
}  // namespace emulator

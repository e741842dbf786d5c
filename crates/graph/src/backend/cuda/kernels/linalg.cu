// Converts between the packed results of `LinalgOp` and those of cuSOLVER and cuBLAS.
// The first parameter of each kernel is its thread count.

extern "C" __global__ void list_matrix_addresses(i64 matrix_count, double** addresses, double* first, i64 stride) {
    if (const i64 matrix = get_thread_index(); matrix < matrix_count) addresses[matrix] = first + matrix * stride;
}

extern "C" __global__ void flag_non_finite(i64 element_count, const double* elements, i64 matrix_len, int* flags) {
    const i64 index = get_thread_index();
    if (index < element_count && !is_finite(elements[index])) flags[index / matrix_len] = 1;
}

// Copies strided matrices, or only their lower triangles and zeros. If `flags` is not null, each
// flagged matrix is filled with `flagged_value`.
extern "C" __global__ void copy_matrices(i64 element_count, i64 rows, i64 columns, i64 is_lower, const int* flags, double flagged_value,
                                         const double* from, i64 from_matrix_stride, i64 from_row_stride, i64 from_column_stride,
                                         double* to, i64 to_matrix_stride, i64 to_row_stride, i64 to_column_stride) {
    const i64 index = get_thread_index(), matrix = index / columns / rows, row = index / columns % rows, column = index % columns;
    if (index >= element_count) return;
    const double value = is_lower && column > row ? 0 : from[matrix * from_matrix_stride + row * from_row_stride + column * from_column_stride];
    to[matrix * to_matrix_stride + row * to_row_stride + column * to_column_stride] = flags && flags[matrix] ? flagged_value : value;
}

// Makes `info` nonzero for a Cholesky factor with a NaN or infinite pivot, which cuSOLVER may accept.
extern "C" __global__ void flag_invalid_pivots(i64 pivot_count, const double* factors, i64 size, int* info) {
    const i64 index = get_thread_index();
    if (index < pivot_count && !is_finite(factors[index * size + index % size])) info[index / size] = 1;
}

extern "C" __global__ void store_is_zero(i64 matrix_count, const int* info, double* result) {
    if (const i64 matrix = get_thread_index(); matrix < matrix_count) result[matrix] = info[matrix] == 0;
}

// Reports the first matrix whose `info` is nonzero.
extern "C" __global__ void check_info(i64 matrix_count, const int* info, Status* status, u64 check) {
    const i64 matrix = get_thread_index();
    if (matrix >= matrix_count || info[matrix] == 0) return;
    for (i64 earlier = matrix - 1; earlier >= 0; earlier--)
        if (info[earlier] != 0) return;
    fail_check(status, check, matrix);
}

// Writes the last two rows of each packed LU: the row permutation, and values whose product is the
// determinant. `swaps` has LAPACK's one-based row interchanges.
extern "C" __global__ void pack_lu_pivots(i64 matrix_count, const int* swaps, i64 size, double* packed) {
    const i64 matrix = get_thread_index();
    if (matrix >= matrix_count) return;
    double *factors = packed + matrix * (size + 2) * size, *order = factors + size * size, *pivots = order + size;
    bool is_singular = false;
    for (i64 k = 0; k < size; k++) order[k] = k, is_singular |= factors[k * size + k] == 0;
    for (i64 k = 0; k < size; k++) {
        const i64 swap = swaps[matrix * size + k] - 1, other = swap > k && swap < size ? swap : k;
        const double row = order[other], pivot = factors[k * size + k];
        order[other] = order[k], order[k] = row;
        pivots[k] = is_singular ? 0 : other == k ? pivot : -pivot;
    }
}

extern "C" __global__ void compute_determinants(i64 matrix_count, const double* packed, i64 size, i64 is_log, double* result) {
    const i64 matrix = get_thread_index();
    if (matrix >= matrix_count) return;
    const double* pivots = packed + (matrix * (size + 2) + size + 1) * size;
    double product = 1, sign = 1, log_sum = 0;
    for (i64 k = 0; k < size; k++) product *= pivots[k], sign *= copysign(1.0, pivots[k]), log_sum += log(fabs(pivots[k]));
    // A partial product may overflow or underflow although the determinant does not.
    const bool is_normal = is_finite(product) && fabs(product) >= 0x1p-1022;
    result[matrix] = is_log ? log_sum : is_normal ? product : sign * exp(log_sum);
}

// Applies the row permutation of each packed LU, or its inverse. It sets the `info` of a singular one.
extern "C" __global__ void permute_rows(i64 element_count, const double* packed, i64 size, i64 columns, i64 is_inverse,
                                        const double* from, double* to, int* info) {
    const i64 index = get_thread_index(), matrix = index / columns / size, row = index / columns % size;
    if (index >= element_count) return;
    const double* order = packed + (matrix * (size + 2) + size) * size;
    if (order[size + row] == 0) info[matrix] = 1;
    // A loaded program may contain arbitrary values.
    const i64 other = index + ((order[row] >= 0 && order[row] < size ? i64(order[row]) : row) - row) * columns;
    to[is_inverse ? other : index] = from[is_inverse ? index : other];
}

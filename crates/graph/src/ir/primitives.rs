//! The table of primitives, which holds the only declaration of each.
//!
//! [`Op`](super::Op), its names, its printed attributes and its serialization are generated from
//! it. Every other rule is an exhaustive match, so rustc reports each one that a new primitive
//! needs.

/// Passes the table to the macro `$reader`. It lists, by family, `"stored name" => Variant` with
/// the variant's fields, each as `field as "stored name": Type`. Checkpoints contain the stored
/// names, so those must never change; Rust names may.
#[doc(hidden)]
#[macro_export]
macro_rules! with_primitives {
    ($reader:ident) => { $reader! {
        /// Ops without operands.
        Leaf {
            /// A value that the caller supplies to each run.
            "input" => Input(name as "name": Arc<str>),
            /// A slot of [`Params`](crate::Params): a weight, optimizer state or a running
            /// statistic.
            "parameter" => Parameter(name as "name": Arc<str>),
            /// A contiguous tensor.
            "constant" => Constant(value as "value": BitwiseEq<Arc<Tensor>>),
            /// A number of rank 0, in the node's dtype.
            "literal" => Literal(value as "value": BitwiseEq<Scalar>),
            /// A dimension's value, as a number of rank 0.
            "size" => Size(dim as "length": Dim),
            /// 0, 1, 2, … of rank 1.
            "iota" => Iota,
            /// Random samples keyed by seed, step, `stream` and element index.
            "random" => Random {
                distribution as "distribution": Distribution,
                stream as "stream": u64,
            },
            /// An argument of a [`Body`].
            "argument" => Argument(index as "index": usize),
        }

        /// Elementwise ops. Their operands have the result's shape.
        Elementwise {
            /// `(x)`.
            "unary" => Unary(op as "function": UnaryOp),
            /// `(a, b)`.
            "binary" => Binary(op as "function": BinaryOp),
            /// `(a, b)`.
            "compare" => Compare(op as "function": CompareOp),
            /// `(condition, if true, if false)`.
            "select" => Select,
            /// `(x)` in the node's dtype.
            "cast" => Cast,
            /// `(x)` unchanged, with no gradient.
            "stop_gradient" => StopGradient,
            /// `(x)` unchanged. It is never deduplicated or rewritten, so it can be a `grad`
            /// target.
            "variable" => Variable,
        }

        /// Reductions, cumulative ops and sorting.
        Reduction {
            /// `(x)`. The sorted `axes` are kept with size 1.
            "reduce" => Reduce { op as "function": ReduceOp, axes as "axes": AxisList },
            /// `(x)`: the index of the first minimum or maximum. `axis` is kept with size 1.
            "arg_reduce" => ArgReduce { op as "function": ReduceOp, axis as "axis": usize },
            /// `(x)`: the inclusive cumulative sum, product, minimum or maximum.
            "running" => CumulativeReduce { op as "function": ReduceOp, axis as "axis": usize },
            /// `(x)`: the indices that sort `axis`, stably.
            "argsort" => ArgSort { axis as "axis": usize, descending as "descending": bool },
        }

        /// Ops that only change the layout through which their operand is read.
        View {
            /// `(x)` in the node's shape.
            "reshape" => Reshape,
            /// `(x)`: axis `i` of the result is axis `axes[i]` of `x`.
            "permute" => Permute(axes as "axes": AxisList),
            /// `(x)` of the same rank, with axes of size 1 broadcast.
            "broadcast" => Broadcast,
            /// `(x)`: indices `start + i * step` of `axis`, for a positive `step`.
            "slice" => Slice {
                axis as "axis": usize,
                start as "start": Dim,
                step as "step": usize,
            },
            /// `(x)` with `axis` reversed.
            "flip" => Flip { axis as "axis": usize },
        }

        /// Ops that write their operands at fixed offsets of a larger result.
        Placement {
            /// `(x)` written at indices `start + i * step` of zeros: the adjoint of `Slice`.
            "pad" => Pad { axis as "axis": usize, start as "start": Dim, step as "step": usize },
            /// One or more operands, concatenated along `axis`.
            "concat" => Concat { axis as "axis": usize },
        }

        /// Ops whose operand 1 holds i64 indices. An out-of-range index fails the run.
        Indexing {
            /// `(x, indices of rank 1)`.
            "take" => Take { axis as "axis": usize },
            /// `(values, indices of rank 1)`, added into zeros: the adjoint of `Take`.
            "take_add" => IndexAdd { axis as "axis": usize },
            /// `(x, indices)`, whose shapes differ along `axis` only.
            "gather" => Gather { axis as "axis": usize },
            /// `(base, indices, values)`, the last two of one shape.
            "scatter" => Scatter { axis as "axis": usize, mode as "mode": ScatterMode },
        }

        /// Ops that are linear in each of their first two operands. Half-precision operands
        /// accumulate in f32. The result has their dtype or, unless the op is grouped, f32.
        Bilinear {
            /// `(a, b)` of equal rank and equal batch axes.
            "matmul" => MatMul,
            /// `(x [M,K], w [G,K,N], i64 sizes [G])`: each group of consecutive rows times its
            /// matrix, and zeros after the last group. Invalid sizes fail the run.
            "grouped_matmul" => GroupedMatMul,
            /// `(x [M,K], dy [M,N], i64 sizes [G])`: `xᵀ dy` over each group's rows, as `[G,K,N]`.
            "grouped_matmul_weight_grad" => GroupedMatMulWeightGrad,
            /// `(x [N,C,H,W], w [O,C/groups,kh,kw])`.
            "conv" => Conv { window as "window": Window, groups as "groups": usize },
            /// `(dy, w)`.
            "conv_input_grad" => ConvInputGrad {
                window as "window": Window,
                groups as "groups": usize,
            },
            /// `(x, dy)`.
            "conv_weight_grad" => ConvWeightGrad {
                window as "window": Window,
                groups as "groups": usize,
            },
        }

        /// Ops that build or split complex numbers. Other complex ops are decomposed when built.
        ComplexParts {
            /// `(real parts, imaginary parts)`.
            "complex" => Complex,
            /// `(z)`: its real parts, or its imaginary ones.
            "part" => ComplexPart { imaginary as "imaginary": bool },
        }

        /// Ops that slide a window over each channel of an NCHW input.
        Pooling {
            /// `(x)`.
            "max_pool" => MaxPool(window as "window": Window),
            /// `(x, dy)`: `dy` added at the first maximum of each window of `x`.
            "max_pool_scatter" => MaxPoolScatter(window as "window": Window),
            /// `(x, t)`: `t` at the first maximum of each window of `x`.
            "max_pool_gather" => MaxPoolGather(window as "window": Window),
            /// `(x [N,C,H,W])` to `[N,C,kh,kw,oh,ow]`.
            "unfold" => Unfold(window as "window": Window),
            /// The adjoint of `Unfold`.
            "fold" => Fold(window as "window": Window),
        }

        /// Ops that [`decompose`](crate::decompose) into simpler primitives.
        Composite {
            /// `(x)`.
            "softmax" => Softmax { axis as "axis": usize },
            /// `(x)`.
            "log_softmax" => LogSoftmax { axis as "axis": usize },
            /// `(x)` with mean 0 and variance 1 along its last axis.
            "normalize" => Normalize { eps as "eps": BitwiseEq<f64> },
            /// `(x)`: the `p`-norm, for a finite positive `p`. The sorted `axes` are kept with size
            /// 1.
            "norm" => Norm { p as "p": BitwiseEq<f64>, axes as "axes": AxisList },
            /// `(sorted sequences [B,N], values [B,M])`: the leftmost or rightmost insertion index
            /// of each value in its sequence, as i64. NaN is largest.
            "search_sorted" => SearchSorted { is_right as "right": bool },
            /// [`AttentionOperands`](super::AttentionOperands). The results are the output
            /// `[B,Tq,H,Dv]` and the [log-sum-exp](AttentionConfig::LOG_SUM_EXP_RESULT).
            "attention" => Attention(config as "config": AttentionConfig),
            /// `(the operands of attention.., its two results.., dy)`. The results are the
            /// gradients of the queries, the keys, the values, and the bias if there is one.
            "attention_grad" => AttentionGrad(config as "config": AttentionConfig),
            /// `(q [B,T,H,D], k [B,S,G,D], v, cached k [B,C,G,D], cached v, cache_len [B]
            /// [, additive mask [B,H,T,C+S]])`: attends to the first `cache_len` cached keys and
            /// then the new keys, each shared by `H / G` heads. The last query aligns with the last
            /// key. Each attends to the `window` keys that end at its own, or to all of those if
            /// `window` is 0.
            "cached_attention" => CachedAttention {
                window as "window": usize,
                scale as "scale": BitwiseEq<f64>,
                soft_cap as "soft_cap": Option<BitwiseEq<f64>>,
            },
            /// `(y, xs.., captured..)`: `y` unchanged. `rule` returns the gradient with respect to
            /// each of `xs`. Its arguments are the gradient of `y`, and then these operands.
            "with_gradient" => CustomVjp(rule as "rule": BitwiseEq<Arc<IrGraph>>),
            /// `(x, b, captured..)`: `x` unchanged, which solves `A x = b` or, if `is_adjoint`,
            /// `Aᴴ x = b`. `rule` maps a vector `v` and `captured` to `A v`, `A⁻¹ v` and optionally
            /// `A⁻ᴴ v`, from which its derivatives are built.
            "linear_solve" => LinearSolve {
                rule as "rule": BitwiseEq<Arc<IrGraph>>,
                is_adjoint as "adjoint": bool,
            },
        }

        /// A loop.
        Loop {
            /// `(carries.., sequences.., invariants..)`. The results are the final carries, and then
            /// the other outputs of the body, stacked along a new axis 0.
            "scan" => Scan(body as "body": BitwiseEq<Arc<Body>>),
        }

        /// Ops that select a result.
        Projection {
            /// `(node)`: one result of a node that [has multiple](Op::has_multiple_results).
            "output" => Output(index as "index": usize),
        }

        /// Opaque ops, which the compiler does not analyze.
        Opaque {
            /// Batched linear algebra.
            "linalg" => Linalg(op as "function": LinalgOp),
            /// `(x)`, floats. A complex side has its components on an axis 0 that `axis` does not
            /// count.
            "fourier" => Fourier { kind as "kind": Fourier, axis as "axis": usize },
            /// `(values, b, rows, columns)`: the vector or matrix `x` for which the sparse matrix,
            /// or its transpose, times `x` is `b`. It uses a Cholesky or an LU factorization.
            "sparse_solve" => SparseSolve {
                is_positive_definite as "positive_definite": bool,
                is_transposed as "transposed": bool,
            },
            /// `(values, b, rows, columns[, guess])`: the vector `x` for which the sparse matrix
            /// times `x` is `b`. The iteration starts at the best multiple of `guess`.
            "conjugate_gradients" => ConjugateGradients {
                tolerance as "tolerance": BitwiseEq<f64>,
                max_iterations as "steps": usize,
            },
            /// `(a [M,K], b [K,N], a_zero [M], b_zero [N])`: `(a - a_zero) (b - b_zero)`. The zero
            /// points and the result are i32; `a` and `b` are u8 or i8. An f32 `a` is cast to u8.
            "integer_matmul" => IntegerMatMul,
            /// `(x)`, whose bits are read as the node's dtype.
            "bit_cast" => BitCast,
            /// `(x)` unchanged, a rank-0 i64 that is the value of the dimension `name`. An
            /// `IrGraph` that uses the dimension also contains this node, before all uses.
            "measure" => BindDim(name as "name": Arc<str>),
            /// A custom (user-defined) op.
            "custom" => Custom(name as "name": BitwiseEq<Arc<dyn CustomKernel>>),
        }
    }};
}

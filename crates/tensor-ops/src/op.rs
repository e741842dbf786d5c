//! The elementwise, reduction and linear algebra op enums that kernels and graphs share.

/// Declares an op enum with a stable name per variant, used in errors, IR dumps and files.
macro_rules! define_op_enum {
    (
        $(#[$doc:meta])*
        $enum_name:ident { $($(#[$variant_doc:meta])* $op:ident = $name:literal,)* }
    ) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $enum_name {
            $(#[doc = concat!("`", $name, "`.")] $(#[$variant_doc])* $op,)*
        }

        impl $enum_name {
            /// Every variant.
            pub const ALL: &[Self] = &[$(Self::$op),*];

            /// Returns the op's stable name.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$op => $name,)*
                }
            }

            /// Returns the op with this stable name.
            pub fn from_name(name: &str) -> Option<Self> {
                Self::ALL.iter().copied().find(|op| op.name() == name)
            }
        }
    };
}

define_op_enum! {
    /// A function of one element, with a result of the same dtype.
    UnaryOp {
        Neg = "neg",
        Abs = "abs",
        Sign = "sign",
        Square = "square",
        Relu = "relu",
        Ceil = "ceil",
        Floor = "floor",
        /// Rounds ties to even.
        Round = "round",
        /// Logical on bools, bitwise on integers.
        Not = "not",
        Recip = "recip",
        Sqrt = "sqrt",
        Rsqrt = "rsqrt",
        Cbrt = "cbrt",
        Exp = "exp",
        Expm1 = "expm1",
        Log = "log",
        Log2 = "log2",
        Log10 = "log10",
        Log1p = "log1p",
        Sin = "sin",
        Cos = "cos",
        Tan = "tan",
        Asin = "asin",
        Acos = "acos",
        Atan = "atan",
        Sinh = "sinh",
        Cosh = "cosh",
        Tanh = "tanh",
        Asinh = "asinh",
        Acosh = "acosh",
        Atanh = "atanh",
        Sigmoid = "sigmoid",
        Softplus = "softplus",
        Erf = "erf",
        Gelu = "gelu",
        /// The approximation of `gelu` by `tanh`.
        GeluTanh = "gelu_tanh",
        /// The derivative of `gelu_tanh`.
        GeluTanhGrad = "gelu_tanh_slope",
        Lgamma = "lgamma",
        Erfc = "erfc",
        Erfcx = "erfcx",
        Erfinv = "erfinv",
        LogNdtr = "log_ndtr",
    }
}

define_op_enum! {
    /// A function of two elements of one dtype, with a result of that dtype. Integers wrap.
    BinaryOp {
        Add = "add",
        Sub = "sub",
        Mul = "mul",
        /// Integers round towards zero.
        Div = "div",
        /// The remainder with the sign of the dividend, as Rust's `%`.
        Rem = "rem",
        /// The remainder with the sign of the divisor, as Python's `%`.
        Mod = "mod",
        Pow = "pow",
        /// NaN propagates.
        Min = "minimum",
        /// NaN propagates.
        Max = "maximum",
        /// Logical on bools, bitwise on integers.
        And = "and",
        /// Logical on bools, bitwise on integers.
        Or = "or",
        /// Logical on bools, bitwise on integers.
        Xor = "xor",
        Atan2 = "atan2",
        Hypot = "hypot",
        /// The operands are `(order, x)`.
        Polygamma = "polygamma",
        /// The operands are `(order, x)`.
        BesselI = "bessel_i",
        /// `bessel_i` times `exp(-|x|)`.
        BesselIScaled = "bessel_i_scaled",
        /// The operands are `(shape, x)`.
        GammaP = "gammainc",
        /// The operands are `(shape, x)`.
        GammaQ = "gammaincc",
        /// The derivative of `gammainc` with respect to the shape.
        GammaPGrad = "gammainc_slope",
        /// The operands are `(shape, probability)`.
        GammaQuantile = "gammaincinv",
        /// The operands are `(rate, probability)`.
        PoissonQuantile = "poisson_quantile",
        /// The operands are `(order, x)`.
        BesselJ = "bessel_j",
    }
}

define_op_enum! {
    /// A comparison of two elements of one dtype, with a bool result.
    CompareOp {
        Eq = "eq",
        Ne = "ne",
        Lt = "lt",
        Le = "le",
        Gt = "gt",
        Ge = "ge",
    }
}

define_op_enum! {
    /// A reduction of many elements to one of the same dtype.
    ReduceOp {
        Sum = "sum",
        Prod = "prod",
        /// NaN propagates. An empty reduction gives the dtype's maximum value.
        Min = "min",
        /// NaN propagates. An empty reduction gives the dtype's minimum value.
        Max = "max",
    }
}

define_op_enum! {
    /// A function of the matrices in the last two axes. Multiple results are stacked along the
    /// rows. A complex operand or result has the rows of its real parts, and then those of its
    /// imaginary parts.
    LinalgOp {
        /// `(a, b)`: the matrix `x` with `a x = b`.
        Solve = "solve",
        /// `(a, b)`: `Solve` for the lower triangle of `a`.
        SolveLower = "solve_lower",
        /// `(a, b)`: `Solve` for the upper triangle of `a`.
        SolveUpper = "solve_upper",
        /// `(a)`: the logarithm of the determinant's magnitude.
        LogDet = "log_det",
        Det = "det",
        /// `(a)`: the lower factor, read from the lower triangle.
        Cholesky = "cholesky",
        /// `(a)`: 1 if `Cholesky` would succeed, and 0 otherwise.
        IsDefinite = "is_definite",
        /// `(a)`: `q`, and then `r` transposed.
        Qr = "qr",
        /// `(a)`: `u`, the singular values and `v`.
        Svd = "svd",
        /// `(a)`: the eigenvalues and the eigenvectors, read from the lower triangle.
        Eigh = "eigh",
        /// `(a)`: the pseudo-inverse.
        Pinv = "pinv",
        /// `(a)`: both factors, the row permutation, and values whose product is the determinant.
        Lu = "lu",
        /// `(lu, b)`: `Solve` using a result of `Lu`.
        LuSolve = "lu_solve",
        /// `(lu, b)`: the same for the transposed matrix.
        LuSolveTransposed = "lu_solve_transposed",
        /// `(a)`: the complex eigenvalues, sorted by real part and then by imaginary part, and the
        /// right eigenvectors with any scale.
        Eig = "eig",
        /// `(a)`: `Eig` of a complex matrix.
        ComplexEig = "complex_eig",
        /// `(a)`: `Eigh` of a complex matrix.
        ComplexEigh = "complex_eigh",
        /// `(a)`: `Svd` of a complex matrix.
        ComplexSvd = "complex_svd",
        /// `(a)`: a complex logarithm of the determinant, as a matrix with one element.
        ComplexLogDet = "complex_log_det",
    }
}

impl LinalgOp {
    /// Returns whether the op takes a right-hand side as its second operand.
    pub fn has_rhs(self) -> bool {
        use LinalgOp::*;
        matches!(self, Solve | SolveLower | SolveUpper | LuSolve | LuSolveTransposed)
    }

    /// Returns whether the op has a branchless implementation for small matrices.
    pub fn has_branchless_form(self) -> bool {
        use LinalgOp::*;
        matches!(self, Solve | SolveLower | SolveUpper | LogDet | Det | Cholesky)
    }
}

//! Declares each operation once, for both `TensorOps` and `Writer`.

/// Expands a table of operations into methods of `TensorOps` and `Writer`. An entry's closure
/// receives the first operand and the output.
macro_rules! declare_ops {
    (
        $(#[$trait_doc:meta])*
        pub trait TensorOps { $($plain:tt)* }
        unary { $($unary:ident $unary_op:ident $unary_doc:literal)* }
        binary { $($binary:ident $binary_op:ident $binary_doc:literal)* }
        compare { $($compare:ident $compare_op:ident $compare_doc:literal)* }
        others { $($others:tt)* }
    ) => {
        declare_ops! {
            @methods $(#[$trait_doc])* { $($plain)* }
            $(#[doc = $unary_doc] fn $unary() = |x, out| {
                elementwise::apply_unary(UnaryOp::$unary_op, x, out)
            };)*
            $(#[doc = $binary_doc] fn $binary(other: impl Operand) = |x, out| {
                elementwise::apply_binary(BinaryOp::$binary_op, x, other.to_operand_value(), out)
            };)*
            $(#[doc = $compare_doc] fn $compare(other: impl Operand) = |x, out| {
                elementwise::apply_compare(CompareOp::$compare_op, x, other.to_operand_value(), out)
            };)*
            $($others)*
        }
    };
    (
        @methods $(#[$trait_doc:meta])* { $($plain:tt)* }
        $(
            $(#[$doc:meta])*
            fn $name:ident $(<$($generic:ident: $bound:ident),*>)? ($($argument:ident: $type:ty),*)
                = |$x:ident, $out:ident| $body:expr;
        )*
    ) => {
        $(#[$trait_doc])*
        pub trait TensorOps: Viewable + Sized {
            $($plain)*
            $(
                $(#[$doc])*
                ///
                /// # Errors
                /// Fails if a dtype, a shape or an argument is invalid, or allocation fails.
                fn $name $(<$($generic: $bound),*>)? (&self, $($argument: $type),*) -> Result<Tensor> {
                    Output::run_to_new_tensor(stringify!($name), &self.as_view(), |$x, $out| $body)
                }
            )*
        }

        #[allow(clippy::should_implement_trait, reason = "these are fallible, unlike operators")]
        impl Writer<'_> {$(
            #[doc = concat!("Writes the result of [`TensorOps::", stringify!($name), "`].")]
            ///
            /// # Errors
            /// Fails if the operation fails, or the output's dtype or shape differs from the
            /// result's.
            pub fn $name $(<$($generic: $bound),*>)? (self, $($argument: $type),*) -> Result<()> {
                self.run_op(stringify!($name), |$x, $out| $body)
            }
        )*}
    };
}
pub(super) use declare_ops;

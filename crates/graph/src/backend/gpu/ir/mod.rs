//! The kernel IR: typed, structured code for one thread of a block.
//!
//! Values are scalars in SSA form, and only loads and stores have a vector width. A generator
//! unrolls register tiles while it builds, so the IR needs no private arrays. It contains only
//! numbers, never user-supplied text.

mod builder;
mod formulas;
mod value;

use std::sync::Arc;

use smallvec::SmallVec;
use tensor_core::DType;

pub(crate) use self::builder::{Builder, KernelOptions, Variable};
pub(crate) use self::formulas::{apply_elementwise, combine, get_identity, has_formula};
pub(crate) use self::value::Value;
use crate::ir::{BinaryOp, CompareOp, UnaryOp};

/// The type of a value. Half-precision and complex values can only be moved or converted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Type {
    /// A signed integer that holds [`KernelBody::max_index`]. Only nonnegative ones are divided.
    Index,
    Scalar(DType),
}

impl From<DType> for Type {
    fn from(dtype: DType) -> Self {
        Self::Scalar(dtype)
    }
}

impl Type {
    pub(crate) fn is_float(self) -> bool {
        matches!(self, Self::Scalar(dtype) if dtype.is_float())
    }
}

/// An operand of an expression or a statement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Atom {
    pub(crate) ty: Type,
    pub(crate) kind: AtomKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum AtomKind {
    /// An integer or a bool. For any other type it is 0.
    Integer(i64),
    /// The bits of an f64, which is rounded to the atom's type.
    Float(u64),
    /// An index into the launch's size arguments.
    Argument(usize),
    /// The index of the thread in its block.
    Thread,
    /// The index of the block among those of this kernel.
    Block,
    /// A u32 of the run's random key: the low and high half of the seed, then of the step.
    KeyWord(usize),
    Register(usize),
}

/// Memory that is accessed as elements of `dtype`, whatever the dtype of the tensor in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Array {
    pub(crate) memory: Memory,
    pub(crate) dtype: DType,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Memory {
    /// Starts at the first element of the instruction's operand with this index.
    Operand(usize),
    /// Starts at this byte offset in the block's shared memory.
    Shared(usize),
}

/// Signed overflow and integer division by zero are undefined. `formulas` avoids both.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Expression {
    /// `Not`, `Neg`, or a function of the C math library.
    Unary(UnaryOp, Atom),
    /// An operator or a function of the C math library.
    Binary(BinaryOp, Atom, Atom),
    Compare(CompareOp, Atom, Atom),
    Select([Atom; 3]),
    ShiftLeft(Atom, Atom),
    ShiftRight(Atom, Atom),
    /// `a * b + c` of floats. No other expression is contracted, so a value that several kernels
    /// recompute is bit-identical in all of them.
    MultiplyAdd([Atom; 3]),
    /// `Exp` or `Recip` of an f32 by one hardware instruction, which flushes subnormals to zero.
    Approximate(UnaryOp, Atom),
    /// PTX's `mma.m16n8k8` on the four left, two right and four accumulator elements of each thread.
    /// A whole subgroup must run it together. Only `Extract` can use the result.
    MultiplyTf32Fragments(Box<[Atom; 10]>),
    /// A C cast, or a conversion between f32 and half precision.
    Convert(Atom),
    BitCast(Atom),
    /// `width` consecutive elements that are aligned to their total size, or zeros if `predicate`
    /// is false. If `width` is not 1, only `Extract` can use the result.
    Load {
        array: Array,
        index: Atom,
        width: usize,
        predicate: Atom,
    },
    Extract(Atom, usize),
    /// The value of the thread whose index is this one's xor `mask`. Each aligned group of `width`
    /// threads must run it together.
    ShuffleXor {
        value: Atom,
        mask: usize,
        width: usize,
    },
    /// The current value of a variable.
    Read(Atom),
}

#[derive(Debug)]
pub(crate) enum Statement {
    Let(Atom, Expression),
    /// Declares a variable with its initial value.
    Declare(Atom, Atom),
    Assign(Atom, Atom),
    /// Stores consecutive elements that are aligned to their total size.
    Store {
        array: Array,
        index: Atom,
        values: SmallVec<Atom, 1>,
    },
    /// Starts a copy of what an [`Expression::Load`] would return, to shared memory.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only CUDA reads it"))]
    CopyAsync {
        source: (Array, Atom),
        destination: (Array, Atom),
        width: usize,
        predicate: Atom,
    },
    /// Makes a group of the thread's copies since the last wait, and waits for all but this many
    /// latest groups. Other threads also need a barrier.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only CUDA reads it"))]
    WaitForCopies(usize),
    If(Atom, Vec<Statement>),
    /// `unroll` is a hint of how many iterations to overlap.
    For {
        counter: Atom,
        start: Atom,
        end: Atom,
        step: Atom,
        #[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only CUDA reads it"))]
        unroll: usize,
        body: Vec<Statement>,
    },
    /// Runs one block of another kernel, which has no check. Its shared memory starts this one's.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only CUDA reads it"))]
    Call {
        body: Arc<KernelBody>,
        block: Atom,
        /// The first element of each operand.
        operands: Vec<(Array, Atom)>,
        arguments: Vec<Atom>,
    },
    /// Repeats its body until a `Break`.
    Loop(Vec<Statement>),
    Break,
    /// Waits for all threads of the block, and makes their stores to shared memory visible. On CUDA
    /// that includes their other stores.
    Barrier,
    /// Records that the kernel's check failed on this i64, unless an earlier check did.
    Fail(Atom),
}

#[derive(Debug, Default)]
pub(crate) struct KernelBody {
    pub(crate) statements: Vec<Statement>,
    pub(crate) shared_bytes: usize,
    /// Bounds the magnitude of every size and offset. An index is at most the sum of a few.
    pub(crate) max_index: usize,
}

//! Scalar code: SSA statements in nested loops.

use tensor_core::DType;

use super::operator::Operator;

/// A scalar SSA value. Addresses are `i64`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Value(pub(super) u32);

impl Value {
    pub(super) fn index(self) -> usize {
        self.0 as usize
    }
}

/// A base address and a byte offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct MemoryOperand {
    pub(super) address: Value,
    pub(super) offset: i32,
}

/// The definition of a value. None of these can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Source {
    /// These bits, zero-extended.
    Constant(u64),
    /// The address of an input or an output.
    Operand(usize),
    /// The address of this word of the scratch memory.
    Scratch(usize),
    /// A memory load. After a store to its location, a load must use a newly defined address, so
    /// that it is neither hoisted nor merged with an earlier one.
    Load(MemoryOperand),
    /// An operator with fewer than three operands repeats the last one.
    Apply(Operator, [Value; 3]),
}

#[derive(Debug)]
pub(super) enum Statement {
    Define(Value, Source),
    Store(MemoryOperand, Value),
    /// Ends the run with a [`Failure`] if `failed` is true.
    Check {
        failed: Value,
        fault: usize,
        detail: Value,
    },
    Loop(Loop),
}

/// `if enter { do { body } while repeat }`.
#[derive(Debug)]
pub(super) struct Loop {
    pub(super) enter: Value,
    pub(super) carries: Vec<Carry>,
    pub(super) body: Vec<Statement>,
    pub(super) repeat: Value,
}

/// A loop-carried value. Neither a `next` nor the loop's `repeat` is a `current` of the same loop,
/// so carries can be updated sequentially.
#[derive(Clone, Copy, Debug)]
pub(super) struct Carry {
    /// The value before the loop.
    pub(super) initial: Value,
    /// The value at the start of an iteration.
    pub(super) current: Value,
    /// The value at the end of an iteration.
    pub(super) next: Value,
    /// The value after the loop.
    pub(super) last: Value,
}

#[derive(Debug)]
pub(super) struct ScalarCode {
    pub(super) statements: Vec<Statement>,
    /// The dtype of each value.
    pub(super) dtypes: Vec<DType>,
    /// The use count of each value.
    pub(super) uses: Vec<u32>,
    /// The size of the scratch memory, in 8-byte words.
    pub(super) scratch_words: usize,
}

impl ScalarCode {
    /// Returns the number of operator applications in the code.
    pub(super) fn operation_count(&self) -> usize {
        fn count_operations(statement: &Statement) -> usize {
            match statement {
                Statement::Define(_, Source::Apply(..)) => 1,
                Statement::Loop(Loop { body, .. }) => body.iter().map(count_operations).sum(),
                _ => 0,
            }
        }
        self.statements.iter().map(count_operations).sum()
    }
}

/// The failed check that ended a run.
#[derive(Clone, Copy, Debug)]
pub(super) struct Failure {
    pub(super) fault: usize,
    pub(super) detail: i64,
}

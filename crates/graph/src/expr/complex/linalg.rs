//! Complex matrices as the real operands and results of [`LinalgOp`]s.

use crate::Expr;
use crate::ir::LinalgOp;

impl Expr<'_> {
    /// Returns the conjugate transpose of the last two axes.
    pub(crate) fn adjoint(self) -> Self {
        self.conj().t()
    }

    /// Returns real matrices with the rows of the real parts, then those of the imaginary parts.
    pub(crate) fn stack_complex_rows(self) -> Self {
        self.graph.concat([self.real(), self.imag()], -2)
    }

    /// Returns the real and the imaginary parts of a result of [`Self::stack_complex_rows`].
    pub(crate) fn split_component_rows(self) -> [Self; 2] {
        let half = self.dim(-2) / 2;
        [self.narrow(-2, 0, half), self.narrow(-2, half, half)]
    }

    /// Inverts [`Self::stack_complex_rows`].
    pub(crate) fn unstack_complex_rows(self) -> Self {
        let [re, im] = self.split_component_rows();
        re.complex(im)
    }

    /// Solves a complex system as a real one of twice the size.
    pub(super) fn solve_complex_system(self, b: Self) -> Self {
        let rotated = (-self.imag()).complex(self.real());
        let matrix = self.graph.concat([self, rotated].map(Self::stack_complex_rows), -1);
        matrix.apply_linalg(LinalgOp::Solve, &[b.stack_complex_rows()]).unstack_complex_rows()
    }
}

//! `linspace`, `diag`, `kron`, `unstack` and `meshgrid`.

use tensor_core::DType::{self, F64, I64};
use tensor_core::Position;

use crate::error::{bail, ensure};
use crate::{Dim, Dims, Expr, Graph, Operand, Padding};

impl Graph {
    /// Returns `len` evenly spaced floats along a new axis 0. The first is exactly `start`, and the
    /// last is exactly `stop`. Both may be expressions.
    #[track_caller]
    pub fn linspace<'g>(
        &'g self,
        dtype: DType,
        start: impl Operand<'g>,
        stop: impl Operand<'g>,
        len: impl Into<Dim>,
    ) -> Expr<'g> {
        self.define("linspace", || {
            ensure!(dtype.is_float(), "`dtype` must be a float, got {dtype}");
            let (start, stop) =
                (self.operand_to_expr(start, F64)?, self.operand_to_expr(stop, F64)?);
            let (len, start, stop) = (len.into(), start.cast(F64), stop.cast(F64));
            let (distance, last) = (stop - start, (len - 1).max(1));
            let indices = (0..distance.rank()?).fold(self.arange(F64, len), |x, _| x.unsqueeze(-1));
            Ok(indices.equal(last).select(stop, start + indices * (distance / last)).cast(dtype))
        })
    }
}

impl Expr<'_> {
    /// Builds a matrix with this vector on diagonal `offset`, or extracts that
    /// [`diagonal`](Self::diagonal) of this matrix, as NumPy does.
    #[track_caller]
    pub fn diag(self, offset: isize) -> Self {
        self.graph.define("diag", || match self.rank()? {
            1 => Ok(self.diag_embed(offset)),
            2 => Ok(self.diagonal(offset)),
            _ => bail!(
                "`self` must be a vector or a matrix, got shape {}; use `diag_embed` or `diagonal`",
                self.shape()?
            ),
        })
    }

    /// Builds square matrices with the last axis on diagonal `offset`, and zeros elsewhere.
    #[track_caller]
    pub fn diag_embed(self, offset: isize) -> Self {
        self.graph.define("diag_embed", || {
            let (before, after) = (Dim::from(offset).max(0), (-Dim::from(offset)).max(0));
            let columns = self.pad(-1, before, after, Padding::Constant(0.0)).unsqueeze(-2);
            let indices = self.graph.arange(I64, columns.dim(-1));
            Ok((indices - indices.unsqueeze(1)).equal(Dim::from(offset)).select(columns, 0))
        })
    }

    /// Computes the Kronecker product. The operand of lower rank gets leading axes of size 1.
    #[track_caller]
    pub fn kron(self, other: Self) -> Self {
        self.graph.define("kron", || {
            let rank = self.rank()?.max(other.rank()?);
            let [a, b] = [self.shape()?, other.shape()?]
                .map(|shape| shape.splice(0..0, &vec![Dim::ONE; rank - shape.len()]));
            let left: Dims = a.iter().flat_map(|&len| [len, Dim::ONE]).collect();
            let right: Dims = b.iter().flat_map(|&len| [Dim::ONE, len]).collect();
            let shape: Dims = a.iter().zip(b.iter()).map(|(&a, &b)| a * b).collect();
            Ok((self.reshape(left) * other.reshape(right)).reshape(shape))
        })
    }

    /// Splits `axis`, which must have size `N`, into its slices: the inverse of
    /// [`stack`](Graph::stack).
    ///
    /// ```
    /// use tensor_graph::prelude::*;
    ///
    /// let g = Graph::new();
    /// let [x, y, z] = g.input("points", F32, shape!["n", 3]).unstack(1);
    /// assert_eq!((x * y + z).shape()?, shape!["n"]);
    /// # Ok::<(), tensor_graph::Error>(())
    /// ```
    #[track_caller]
    #[doc(alias = "unbind")]
    pub fn unstack<const N: usize>(self, axis: impl Position) -> [Self; N] {
        let g = self.graph;
        let slices = g.try_define("unstack", || {
            let (shape, axis) = self.shape_and_axis(axis)?;
            ensure!(
                !shape[axis].is_provably_unequal(N.into()),
                "axis {axis} must have size {N}, one for each result, got shape {shape}"
            );
            let checked = self.reshape(shape.with_dim(axis, N));
            Ok(std::array::from_fn(|index| checked.index(axis, index)))
        });
        slices.unwrap_or_else(|error| [g.create_poisoned_expr(error); N])
    }
}

impl Graph {
    /// Builds coordinate grids from `vectors`, as NumPy does with `indexing="ij"`. The results are
    /// broadcast views and use no memory.
    #[track_caller]
    pub fn meshgrid<'g, const N: usize>(&'g self, vectors: [Expr<'g>; N]) -> [Expr<'g>; N] {
        let (shape, mut grids) = (vectors.iter().map(|x| x.dim(0)).collect::<Dims>(), vectors);
        for (axis, grid) in grids.iter_mut().enumerate() {
            *grid = self.define("meshgrid", || {
                for (index, vector) in vectors.iter().enumerate() {
                    ensure!(
                        vector.rank()? == 1,
                        "`vectors[{index}]` must have rank 1, got shape {}",
                        vector.shape()?
                    );
                }
                Ok((axis + 1..N).fold(vectors[axis], |x, _| x.unsqueeze(-1)).broadcast_to(&shape))
            });
        }
        grids
    }
}

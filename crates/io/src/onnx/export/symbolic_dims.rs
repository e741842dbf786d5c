//! Emits symbolic dims as ONNX values, computed from the shapes of the model's inputs.

use tensor_core::Tensor;
use tensor_graph::ir::BinaryOp;
use tensor_graph::{Dim, Result};

use super::writer::{GraphWriter, make_int_attribute};

impl GraphWriter<'_> {
    /// Emits `dims` as a vector.
    pub(super) fn emit_dim_vector(&mut self, dims: &[Dim]) -> Result<String> {
        if let Some(sizes) = dims.iter().map(|dim| dim.fixed()).collect::<Option<Vec<_>>>() {
            return self.emit_constant(&Tensor::from_vec(sizes, [dims.len()])?);
        }
        // Emit the dims into the outermost graph, so that they are in scope in every scan body.
        let bodies = self.graphs.split_off(1);
        let elements = dims.iter().map(|&dim| self.emit_dim(dim)).collect::<Result<Vec<_>>>();
        self.graphs.extend(bodies);
        Ok(self.emit_op("Concat", &elements?, [make_int_attribute("axis", 0)]))
    }

    /// Emits `dim` as a scalar.
    pub(super) fn emit_dim_scalar(&mut self, dim: Dim) -> Result<String> {
        let vector = self.emit_dim_vector(&[dim])?;
        Ok(self.emit_op("Squeeze", &[vector], []))
    }

    /// Emits `dim` as a one-element vector.
    fn emit_dim(&mut self, dim: Dim) -> Result<String> {
        if let Some(cached) = self.dim_values.get(&dim) {
            return Ok(cached.clone());
        }
        let value = match (dim.name(), dim.as_binary_op()) {
            (Some(name), _) => self.emit_symbolic_dim(&name)?,
            (None, Some((op, a, b))) => {
                let operands = [self.emit_dim(a)?, self.emit_dim(b)?];
                self.emit_dim_arithmetic(op, operands)
            }
            (None, None) => self.emit_dim_vector(&[dim])?,
        };
        self.dim_values.insert(dim, value.clone());
        Ok(value)
    }

    fn emit_dim_arithmetic(&mut self, op: BinaryOp, [a, b]: [String; 2]) -> String {
        if op != BinaryOp::Div {
            return self.emit_op(&super::emit::capitalize(&op.name()[..3]), &[a, b], []);
        }
        // ONNX division rounds towards zero, whereas `Dim` division rounds down.
        let remainder = self.emit_op("Mod", &[&a, &b], []);
        let multiple = self.emit_op("Sub", &[a, remainder], []);
        self.emit_op("Div", &[multiple, b], [])
    }

    /// Solves for the symbol `name` from an input axis of size `coefficient * name + offset`,
    /// preferring the axis with the fewest symbols in `offset`.
    fn emit_symbolic_dim(&mut self, name: &str) -> Result<String> {
        let solvable =
            self.unused_input_axes.iter().enumerate().filter_map(|(index, &(.., dim))| {
                let evaluate_at =
                    |value| dim.evaluate(&|other| Some(if other == name { value } else { 0 }));
                let coefficient = evaluate_at(1)?
                    .checked_sub(evaluate_at(0)?)
                    .filter(|&coefficient| coefficient != 0)?;
                let offset = dim - Dim::from(name) * coefficient;
                (!offset.names().contains(&name.into())).then_some((index, coefficient, offset))
            });
        let Some((index, coefficient, offset)) =
            solvable.min_by_key(|(.., offset)| offset.names().len())
        else {
            bail!(
                "symbolic dim `{name}` cannot be derived from the shape of an input; declare an \
                 input with an axis of size `{name}`"
            );
        };
        // Each axis is used once, to prevent infinite recursion between two symbols.
        let (input, axis, _) = self.unused_input_axes.remove(index);
        let mut value = self.emit_op(
            "Shape",
            &[input],
            [make_int_attribute("start", axis), make_int_attribute("end", axis + 1)],
        );
        for (op, operand, identity) in [("Sub", offset, 0), ("Div", coefficient.into(), 1)] {
            if operand.fixed() != Some(identity) {
                let operand = self.emit_dim(operand)?;
                value = self.emit_op(op, &[value, operand], []);
            }
        }
        Ok(value)
    }
}

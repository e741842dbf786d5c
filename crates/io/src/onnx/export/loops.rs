//! Loops and branches, as `Scan`, `Loop` and `If`.

use tensor_core::DType::{Bool, I64};
use tensor_core::Tensor;
use tensor_graph::ir::{Body, LoopKind, Op};
use tensor_graph::{Dim, Expr, Result, Type, shape};

use super::writer::{
    GraphWriter, make_attribute, make_int_attribute, make_ints_attribute, make_value_info,
};
use crate::onnx::proto::{self, Attribute, AttributeKind};

/// A loop that is being exported. Its body captures loop invariants from the enclosing graph.
struct LoopExport<'a> {
    body: &'a Body,
    operands: &'a [String],
    /// The indices of the outputs to emit. Unused outputs, such as residuals saved for a gradient,
    /// are omitted.
    live_outputs: Vec<usize>,
    /// The per-iteration type of each live output.
    types: Vec<Type>,
}

impl GraphWriter<'_> {
    /// Emits a loop, and returns the value name of each output.
    pub(super) fn emit_loop(
        &mut self,
        scan: Expr<'_>,
        body: &Body,
        operands: &[String],
    ) -> Result<Vec<String>> {
        let (step, users) = (&body.graph, scan.users());
        let is_read =
            |index| users.iter().any(|user| user.match_op::<1>(&Op::Output(index)).is_some());
        let live_outputs: Vec<_> =
            (0..step.outputs.len()).filter(|&i| i < body.carry_count || is_read(i)).collect();
        let types =
            live_outputs.iter().map(|&index| step.nodes[step.outputs[index]].ty()).collect();
        let export = LoopExport { body, operands, live_outputs, types };
        let rows = scan.operands().into_iter().skip(body.carry_count).take(body.sequence_count);
        let rows = rows
            .map(|x| Ok(Type::new(x.dtype()?, &x.shape()?[1..])))
            .collect::<Result<Vec<_>>>()?;

        let written = match (body.kind, body.length.fixed()) {
            (LoopKind::Scan, _) if (-body.length).is_negative() => {
                self.emit_scan(&export, &rows)?
            }
            // ONNX Runtime does not support a zero-length `Scan`.
            (LoopKind::Scan, _) => self
                .emit_dim_scalar(body.length)
                .and_then(|len| self.emit_guarded_scan(&len, &export, &rows))?,
            (LoopKind::Counted, Some(1)) => {
                self.emit_guarded_scan(&operands[operands.len() - 1], &export, &rows)?
            }
            _ => self.emit_while_loop(&export)?,
        };
        let mut values = vec![String::new(); step.outputs.len()];
        export.live_outputs.iter().zip(written).for_each(|(&index, value)| values[index] = value);
        Ok(values)
    }

    fn emit_scan(&mut self, export: &LoopExport<'_>, rows: &[Type]) -> Result<Vec<String>> {
        let (body, explicit_count) =
            (export.body, export.body.carry_count + export.body.sequence_count);
        let (mut inputs, mut types) = (
            export.operands[..explicit_count].to_vec(),
            [&export.types[..body.carry_count], rows].concat(),
        );
        if body.sequence_count == 0 {
            // `Scan` infers its trip count from a scan input, so it needs at least one.
            inputs.push(self.emit_iota(body.length)?);
            types.push(Type::new(I64, shape![]));
        }
        let step = self.emit_subgraph("body", &types, &export.types, |writer, input_names| {
            writer.emit_loop_body(
                export,
                &[&input_names[..explicit_count], &export.operands[explicit_count..]].concat(),
            )
        })?;
        let (sequences, results) =
            (inputs.len() - body.carry_count, export.live_outputs.len() - body.carry_count);
        let mut attributes = vec![step, make_int_attribute("num_scan_inputs", sequences)];
        for (name, count) in
            [("scan_input_directions", sequences), ("scan_output_directions", results)]
        {
            attributes.extend(
                (body.reverse && count > 0).then(|| make_ints_attribute(name, &vec![1; count])),
            );
        }
        Ok(self.emit_multi_output_op("Scan", &inputs, export.live_outputs.len(), attributes))
    }

    /// Emits an `If` that runs the scan if `count` is positive, and otherwise returns the initial
    /// carries and zero-filled stacked outputs.
    fn emit_guarded_scan(
        &mut self,
        count: &str,
        export: &LoopExport<'_>,
        rows: &[Type],
    ) -> Result<Vec<String>> {
        let types: Vec<_> = export
            .live_outputs
            .iter()
            .filter_map(|&index| export.body.output_type(index))
            .collect();
        let then_branch = self.emit_subgraph("then_branch", &[], &types, |writer, _| {
            writer.emit_scan(export, rows)
        })?;
        let else_branch = self.emit_subgraph("else_branch", &[], &types, |writer, _| {
            let mut values = export.operands[..export.body.carry_count].to_vec();
            for ty in &types[export.body.carry_count..] {
                values.push(
                    writer.emit_dim_vector(&ty.shape).map(|shape| writer.emit_zeros(&shape, ty))?,
                );
            }
            Ok(values)
        })?;
        let zero = self.emit_dim_scalar(0.into())?;
        let condition = self.emit_op("Greater", &[count, &zero], []);
        Ok(self.emit_multi_output_op(
            "If",
            &[condition],
            types.len(),
            vec![then_branch, else_branch],
        ))
    }

    /// Emits a while loop or a counted loop as `Loop`.
    fn emit_while_loop(&mut self, export: &LoopExport<'_>) -> Result<Vec<String>> {
        let (LoopExport { body, operands, .. }, carries) = (export, export.body.carry_count);
        let (mut limit, mut condition) = (self.emit_dim_scalar(body.length)?, operands[0].clone());
        if body.kind == LoopKind::Counted {
            let zero = self.emit_dim_scalar(0.into())?;
            limit = self.emit_op("Clip", &[&operands[operands.len() - 1], &zero, &limit], []);
            condition = self.emit_constant(&Tensor::scalar(true))?;
        } else {
            let first_iteration = self.emit_dim_scalar(0.into())?;
            condition = self.emit_iteration_limit_check(&condition, &first_iteration, &limit)?;
        }
        let [counter, condition_type] = [I64, Bool].map(|dtype| [Type::new(dtype, shape![])]);
        let (input_types, output_types) = (
            [&counter, &condition_type, &export.types[..carries]].concat(),
            [&condition_type, &export.types[..]].concat(),
        );
        let step =
            self.emit_subgraph("body", &input_types, &output_types, |writer, input_names| {
                let mut row = input_names[0].clone();
                if body.reverse {
                    let one = writer.emit_dim_scalar(Dim::ONE)?;
                    row = [row, one].iter().fold(limit.clone(), |difference, subtrahend| {
                        writer.emit_op("Sub", &[&difference, subtrahend], [])
                    });
                }
                let mut arguments = [&input_names[2..], &operands[carries..]].concat();
                for sequence in &mut arguments[carries..carries + body.sequence_count] {
                    *sequence = writer.emit_op("Gather", &[&*sequence, &row], []);
                }
                let mut values = writer.emit_loop_body(export, &arguments)?;
                let mut should_continue = input_names[1].clone();
                if body.kind == LoopKind::While {
                    let one = writer.emit_dim_scalar(Dim::ONE)?;
                    let next_iteration = writer.emit_op("Add", &[&input_names[0], &one], []);
                    should_continue =
                        writer.emit_iteration_limit_check(&values[0], &next_iteration, &limit)?;
                }
                values.insert(0, should_continue);
                Ok(values)
            })?;
        let inputs = [&[limit, condition], &operands[..carries]].concat();
        let mut values =
            self.emit_multi_output_op("Loop", &inputs, export.live_outputs.len(), vec![step]);
        for (value, ty) in values.iter_mut().zip(&export.types).skip(carries) {
            *value = self.pad_stacked_output(value, body, ty)?;
        }
        Ok(values)
    }

    /// Returns `condition`, but fails if it is true and `iteration` has reached `limit`. ONNX has
    /// no assertion, so the failure is an out-of-range index in a node with a descriptive name.
    fn emit_iteration_limit_check(
        &mut self,
        condition: &str,
        iteration: &str,
        limit: &str,
    ) -> Result<String> {
        let is_at_limit = self.emit_op("GreaterOrEqual", &[iteration, limit], []);
        let is_failure = self.emit_op("And", &[condition, &is_at_limit], []);
        let terms = [condition.into(), is_failure].map(|flag| self.emit_cast(flag, I64));
        let index = self.emit_op("Add", &terms, []);
        let table = self.emit_constant(&Tensor::from_vec(vec![false, true], [2])?)?;
        let output = self.generate_value_name();
        let node = self.push_node("Gather", &[table, index], std::slice::from_ref(&output), vec![]);
        node.name = format!("{output}: a while loop must end within its iteration limit");
        Ok(output)
    }

    /// Orders the rows of the executed iterations, and pads them with zeros to the maximum count.
    fn pad_stacked_output(&mut self, stacked: &str, body: &Body, ty: &Type) -> Result<String> {
        let (executed, length) = (
            self.emit_op("Shape", &[stacked], [make_int_attribute("end", 1)]),
            self.emit_dim_vector(&[body.length])?,
        );
        let (remaining, row) =
            (self.emit_op("Sub", &[&length, &executed], []), self.emit_dim_vector(&ty.shape)?);
        let [executed, remaining] = [executed, remaining]
            .map(|rows| self.emit_op("Concat", &[&rows, &row], [make_int_attribute("axis", 0)]));
        // After zero iterations, a runtime may not know the shape of a row.
        let mut rows =
            self.emit_op("Reshape", &[stacked, &executed], [make_int_attribute("allowzero", 1)]);
        if body.reverse {
            rows = self.emit_flip(&[rows], 0)?;
        }
        let zeros = self.emit_zeros(&remaining, ty);
        Ok(self.emit_op("Concat", &[rows, zeros], [make_int_attribute("axis", 0)]))
    }

    fn emit_zeros(&mut self, shape: &str, like: &Type) -> String {
        let floats = self.emit_op("ConstantOfShape", &[shape], []);
        self.emit_cast(floats, like.dtype)
    }

    fn emit_loop_body(
        &mut self,
        export: &LoopExport<'_>,
        arguments: &[String],
    ) -> Result<Vec<String>> {
        let roots: Vec<_> =
            export.live_outputs.iter().map(|&index| export.body.graph.outputs[index]).collect();
        self.emit_nodes(&export.body.graph.nodes, &roots, arguments)
    }

    /// Returns a graph attribute. `write` emits its nodes, given the names of its inputs.
    fn emit_subgraph(
        &mut self,
        name: &str,
        input_types: &[Type],
        output_types: &[Type],
        write: impl FnOnce(&mut Self, &[String]) -> Result<Vec<String>>,
    ) -> Result<Attribute> {
        let input_names: Vec<_> = input_types.iter().map(|_| self.generate_value_name()).collect();
        self.graphs.push(Vec::new());
        let mut output = Vec::new();
        for (value, ty) in write(self, &input_names)?.iter().zip(output_types) {
            let name = self.generate_value_name();
            output.push(self.emit_output(&name, value, ty));
        }
        let input = input_names
            .iter()
            .zip(input_types)
            .map(|(name, ty)| make_value_info(name, ty))
            .collect();
        let graph = proto::Graph {
            name: self.generate_value_name(),
            node: self.finish_graph(),
            input,
            output,
            ..Default::default()
        };
        Ok(Attribute { g: Some(Box::new(graph)), ..make_attribute(name, AttributeKind::Graph) })
    }

    fn emit_multi_output_op(
        &mut self,
        op: &str,
        inputs: &[String],
        count: usize,
        attributes: Vec<Attribute>,
    ) -> Vec<String> {
        let outputs: Vec<_> = (0..count).map(|_| self.generate_value_name()).collect();
        self.push_node(op, inputs, &outputs, attributes);
        outputs
    }
}

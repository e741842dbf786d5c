//! Pretty-prints expressions in infix notation.

use std::fmt;

use rustc_hash::FxHashMap;

use crate::Expr;
use crate::expr::NodeStore;
use crate::ir::{BinaryOp, CompareOp, Node, NodeId, Op, UnaryOp, format_attributes};

/// A subexpression longer than this is printed on its own line.
const MAX_INLINE_LEN: usize = 72;
/// A subexpression with several uses is repeated inline if it is no longer than this.
const MAX_REPEATED_LEN: usize = 12;

/// Operator precedence, from lowest to highest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Precedence {
    Comparison,
    Sum,
    Product,
    Sign,
    Power,
    Atom,
}

type Formatted = (String, Precedence);

/// Writes the expression in infix notation, with implicit broadcasts. Subexpressions that are long,
/// reused or [named](Expr::named) come first, each on its own line.
impl fmt::Display for Expr<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let root = match self.id() {
            Ok(root) => root,
            Err(error) => return write!(f, "<{error}>"),
        };
        let (ids, store) =
            (self.graph.collect_dependencies(&[root], |_| false), self.graph.store());
        let names = store.collect_names_by_node();
        let mut uses = FxHashMap::<NodeId, usize>::default();
        ids.iter()
            .flat_map(|&id| &store[id].operands)
            .for_each(|&x| *uses.entry(x).or_default() += 1);
        let (mut texts, mut lines) = (FxHashMap::<NodeId, Formatted>::default(), 0);
        for id in ids {
            let node = &store[id];
            let operands: Vec<_> = node.operands.iter().map(|x| &texts[x]).collect();
            let is_implicit = is_reduction_squeeze(&store, node)
                || id != root && is_broadcast_alignment(&store, node);
            let mut text = match self.graph.expr(id).as_splat() {
                Some(number) if number.to::<f64>() < 0.0 => (number.to_string(), Precedence::Sign),
                Some(number) => (number.to_string(), Precedence::Atom),
                None if is_implicit => operands[0].clone(),
                None => format_node(node, &operands),
            };
            let max_len = if uses.get(&id) > Some(&1) { MAX_REPEATED_LEN } else { MAX_INLINE_LEN };
            let is_long = !node.operands.is_empty() && text.0.len() > max_len;
            if id != root && (is_long || names.contains_key(&id)) {
                lines += 1;
                let name = names.get(&id).map_or(format!("t{lines}"), |name| name.to_string());
                writeln!(f, "{name} = {}", text.0)?;
                text = (name, Precedence::Atom);
            }
            texts.insert(id, text);
        }
        f.write_str(&texts[&root].0)
    }
}

impl fmt::Debug for Expr<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.id() {
            Ok(id) => write!(f, "%{id} = {}", self.graph.node(id)),
            Err(error) => write!(f, "<{error}>"),
        }
    }
}

/// Returns whether `node` only aligns its operand for broadcasting, or marks it as a variable.
pub(crate) fn is_broadcast_alignment(store: &NodeStore, node: &Node) -> bool {
    match node.op {
        Op::Broadcast | Op::Variable => true,
        Op::Reshape => {
            let from = &store[node.operands[0]].shape;
            let (short, long) = if from.len() < node.shape.len() {
                (from, &node.shape)
            } else {
                (&node.shape, from)
            };
            long.ends_with(short)
                && long[..long.len() - short.len()].iter().all(|len| len.fixed() == Some(1))
        }
        _ => false,
    }
}

/// Returns whether `node` only squeezes the axes that its operand reduced.
pub(crate) fn is_reduction_squeeze(store: &NodeStore, node: &Node) -> bool {
    let (Op::Reshape, &[operand]) = (&node.op, &node.operands[..]) else { return false };
    let reduced_axes = match &store[operand].op {
        Op::Reduce { axes, .. } => &axes[..],
        Op::ArgReduce { axis, .. } => std::slice::from_ref(axis),
        _ => return false,
    };
    let rest =
        store[operand].shape.iter().enumerate().filter(|(axis, _)| !reduced_axes.contains(axis));
    rest.map(|(_, len)| len).eq(node.shape.iter())
}

pub(crate) fn infix_symbol(op: &Op) -> Option<&'static str> {
    lookup_infix_operator(op).map(|(symbol, _)| symbol)
}

fn lookup_infix_operator(op: &Op) -> Option<(&'static str, Precedence)> {
    Some(match op {
        Op::Binary(BinaryOp::Add) => ("+", Precedence::Sum),
        Op::Binary(BinaryOp::Sub) => ("-", Precedence::Sum),
        Op::Binary(BinaryOp::Mul) => ("*", Precedence::Product),
        Op::Binary(BinaryOp::Div) => ("/", Precedence::Product),
        Op::Binary(BinaryOp::Rem) => ("%", Precedence::Product),
        Op::MatMul => ("@", Precedence::Product),
        Op::Compare(CompareOp::Eq) => ("==", Precedence::Comparison),
        Op::Compare(CompareOp::Ne) => ("!=", Precedence::Comparison),
        Op::Compare(CompareOp::Lt) => ("<", Precedence::Comparison),
        Op::Compare(CompareOp::Le) => ("<=", Precedence::Comparison),
        Op::Compare(CompareOp::Gt) => (">", Precedence::Comparison),
        Op::Compare(CompareOp::Ge) => (">=", Precedence::Comparison),
        _ => return None,
    })
}

fn format_node(node: &Node, operands: &[&Formatted]) -> Formatted {
    let format_operand = |index: usize, min_precedence: Precedence| match operands[index] {
        (text, precedence) if *precedence < min_precedence => format!("({text})"),
        (text, _) => text.clone(),
    };
    if let Some((symbol, precedence)) = lookup_infix_operator(&node.op) {
        let right = match precedence {
            Precedence::Comparison => Precedence::Sum,
            Precedence::Sum => Precedence::Product,
            _ => Precedence::Power,
        };
        return (
            format!(
                "{} {symbol} {}",
                format_operand(0, precedence.max(Precedence::Sum)),
                format_operand(1, right)
            ),
            precedence,
        );
    }
    let atom = |index| format_operand(index, Precedence::Atom);
    match &node.op {
        Op::Input(name) | Op::Parameter(name) => (name.to_string(), Precedence::Atom),
        Op::Size(dim) => {
            (dim.to_string(), if dim.name().is_some() { Precedence::Atom } else { Precedence::Sum })
        }
        Op::Unary(UnaryOp::Neg) => {
            (format!("-{}", format_operand(0, Precedence::Power)), Precedence::Sign)
        }
        Op::Unary(UnaryOp::Square) => (format!("{}^2", atom(0)), Precedence::Power),
        Op::Binary(BinaryOp::Pow) => (format!("{}^{}", atom(0), atom(1)), Precedence::Power),
        &Op::Slice { axis, start, step: 1 } => {
            let range = format!("{}{start}..{}", ":, ".repeat(axis), start + node.shape[axis]);
            (format!("{}[{range}]", atom(0)), Precedence::Atom)
        }
        op => {
            let result = match op {
                Op::Cast => Some(node.dtype.to_string()),
                Op::Reshape | Op::Broadcast | Op::Slice { .. } | Op::Pad { .. } => {
                    Some(node.shape.to_string())
                }
                _ => operands.is_empty().then(|| node.shape.to_string()),
            };
            let parts = operands
                .iter()
                .map(|(text, _)| text.clone())
                .chain(format_attributes(op))
                .chain(result);
            (format!("{}({})", op.name(), parts.collect::<Vec<_>>().join(", ")), Precedence::Atom)
        }
    }
}

//! Graph export in Graphviz's DOT language.

use std::collections::BTreeMap;
use std::fmt::Write;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::expr::{NodeStore, infix_symbol, is_broadcast_alignment, is_reduction_squeeze};
use crate::ir::{Body, Node, NodeId, Op, format_attributes};
use crate::{Expr, Graph, Result};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    Input,
    Parameter,
    Constant,
    Expression,
    Undifferentiated,
    Gradient,
}

impl Role {
    /// Returns the cluster's title, its background color and its nodes' fill color.
    fn title_and_colors(self) -> [&'static str; 3] {
        match self {
            Self::Input => ["inputs", "#f0f8ee", "#c7e6c0"],
            Self::Parameter => ["parameters", "#fdfaeb", "#f7e9a8"],
            Self::Constant => ["constants", "#f6f6f6", "#e0e0e0"],
            Self::Expression => ["expression", "#f0f5fc", "#c9dcf5"],
            Self::Undifferentiated => ["not differentiated", "#f6f3fa", "#ddd3ec"],
            Self::Gradient => ["gradients", "#fdf3ee", "#f8d2bd"],
        }
    }
}

/// A DOT cluster, with a nested cluster for each user-defined group.
#[derive(Default)]
struct Cluster<'a> {
    nodes: Vec<NodeId>,
    groups: BTreeMap<&'a str, Cluster<'a>>,
}

impl Graph {
    /// Renders `outputs` and their dependencies as DOT, for Graphviz: `dot -Tsvg graph.dot`.
    ///
    /// Clusters hold the inputs, parameters, constants, the expression, the gradients, and the
    /// undifferentiated nodes; [groups](Self::group) are nested clusters. A dashed edge leads from
    /// a gradient to the node that it is taken with respect to. Scalar constants are inlined in
    /// their consumers, and broadcasts are omitted. The body of a loop or a branch is a separate
    /// cluster, with dotted edges from its results.
    ///
    /// # Errors
    /// If an output is poisoned, or belongs to another graph.
    #[doc(alias = "graphviz")]
    pub fn to_dot<'g>(&'g self, outputs: impl AsRef<[Expr<'g>]>) -> Result<String> {
        let mut text = String::from(PREAMBLE);
        self.write_dot_nodes(self.resolve_ids(outputs.as_ref())?, "n", &mut text)?;
        Ok(text + "}\n")
    }

    /// Appends the nodes and their edges to `text`. Each DOT ID is `prefix` and the node ID.
    /// Returns the nodes that represent `outputs`.
    fn write_dot_nodes(
        &self,
        outputs: Vec<NodeId>,
        prefix: &str,
        text: &mut String,
    ) -> Result<Vec<NodeId>> {
        let (ids, store) = (self.collect_dependencies(&outputs, |_| false), self.store());
        let names = store.collect_names_by_node();
        // The node that represents each node, or `None` for an inlined scalar constant.
        let mut representative = FxHashMap::<NodeId, Option<NodeId>>::default();
        let mut label_nodes = FxHashMap::default();
        for &id in &ids {
            let target = match &store[id] {
                node if is_reduction_squeeze(&store, node) => {
                    label_nodes.insert(node.operands[0], id);
                    Some(node.operands[0])
                }
                _ if outputs.contains(&id) || names.contains_key(&id) => Some(id),
                _ if self.expr(id).as_splat().is_some() => None,
                Node { op: Op::Variable, .. } => Some(id),
                node if is_broadcast_alignment(&store, node) => representative[&node.operands[0]],
                _ => Some(id),
            };
            representative.insert(id, target);
        }
        let shown = ids.into_iter().filter(|id| representative[id] == Some(*id)).collect();
        let mut writer = DotWriter {
            graph: self,
            store: &store,
            outputs,
            names,
            representative,
            label_nodes,
            shown,
            prefix,
            text,
        };
        writer.write_nodes_and_edges().expect("writing to a `String` cannot fail");
        for &id in &writer.shown {
            if let Op::Scan(body) = &store[id].op {
                write_loop_body(body, &store[id], &format!("{prefix}{id}"), writer.text)?;
            }
        }
        Ok(writer.outputs.iter().filter_map(|output| writer.representative[output]).collect())
    }
}

/// Writes the body of the loop `node`, whose DOT ID is `name`.
fn write_loop_body(body: &Body, node: &Node, name: &str, text: &mut String) -> Result<()> {
    let (graph, prefix) = (Graph::new(), format!("{name}_"));
    graph.set_stabilize(false);
    // Omit pass-through arguments, such as a gradient's residuals, which would clutter the output.
    let is_computed = |x: &Expr<'_>| !x.operands().is_empty();
    let outputs: Vec<_> = graph.import(&body.graph)?.0.into_iter().filter(is_computed).collect();
    let outputs = graph.resolve_ids(&outputs)?;
    let title = quote_dot_string(&format!("body of {}", node.origin.op()));
    *text +=
        &format!("subgraph cluster_{name} {{\ngraph [label={title}, style=\"rounded,dotted\"]\n");
    let results = graph.write_dot_nodes(outputs, &prefix, text)?;
    *text += "}\n";
    text.extend(results.iter().map(|id| format!("{prefix}{id} -> {name} [style=dotted]\n")));
    Ok(())
}

struct DotWriter<'a> {
    graph: &'a Graph,
    store: &'a NodeStore,
    outputs: Vec<NodeId>,
    names: FxHashMap<NodeId, &'a str>,
    representative: FxHashMap<NodeId, Option<NodeId>>,
    /// A reduction is labeled with the name and the shape of the node that squeezes its axes.
    label_nodes: FxHashMap<NodeId, NodeId>,
    shown: Vec<NodeId>,
    prefix: &'a str,
    text: &'a mut String,
}

const PREAMBLE: &str = r##"digraph {
graph [fontname=Helvetica, fontsize=11, fontcolor="#555555", labeljust=l, newrank=true, ranksep=0.45, nodesep=0.3]
node [fontname=Helvetica, fontsize=11, shape=box, style="rounded,filled", color="#666666", margin="0.1,0.04", height=0.3]
edge [fontname=Helvetica, fontsize=9, color="#666666", fontcolor="#666666", arrowsize=0.6, labeldistance=1.9, labelangle=18]
"##;

impl<'a> DotWriter<'a> {
    fn write_nodes_and_edges(&mut self) -> std::fmt::Result {
        let n = self.prefix;
        for (role, cluster) in self.build_clusters() {
            self.write_cluster(role.title_and_colors()[0], &cluster, role)?;
        }
        for &id in &self.shown {
            let node = &self.store[id];
            let sources =
                node.operands.iter().map(|operand| self.representative[operand]).enumerate();
            let sources: Vec<_> =
                sources.filter_map(|(index, source)| Some((index, source?))).collect();
            for (position, source) in &sources {
                let label = if sources.len() > 1 {
                    format!(" [headlabel={position}]")
                } else {
                    String::new()
                };
                writeln!(self.text, "{n}{source} -> {n}{id}{label}")?;
            }
        }
        let mut linked = FxHashSet::default();
        for (gradient, source) in &self.store.gradients {
            if let Some(Some(gradient)) = self.representative.get(gradient)
                && self.representative.get(source) == Some(&Some(*source))
                && self.store[*gradient].origin.is_gradient()
                && linked.insert(gradient)
            {
                let style = r##"style=dashed, color="#d9794a", dir=back, arrowtail=empty"##;
                writeln!(self.text, "{n}{source} -> {n}{gradient} [{style}]")?;
            }
        }
        Ok(())
    }

    fn build_clusters(&self) -> BTreeMap<Role, Cluster<'a>> {
        let store = self.store;
        let differentiated: FxHashSet<_> =
            store.gradients.iter().map(|&(_, source)| source).collect();
        let has_gradients = self.shown.iter().any(|&id| store[id].origin.is_gradient());
        let mut clusters = BTreeMap::<Role, Cluster<'a>>::new();
        for &id in &self.shown {
            let node = &store[id];
            let role = match node.op {
                Op::Input(_) | Op::Argument(_) => Role::Input,
                Op::Parameter(_) => Role::Parameter,
                _ if node.origin.is_gradient() => Role::Gradient,
                Op::Constant(_) | Op::Literal(_) | Op::Size(_) | Op::Iota => Role::Constant,
                Op::Scan(_) => Role::Expression,
                _ if has_gradients && !differentiated.contains(&id) => Role::Undifferentiated,
                _ => Role::Expression,
            };
            let path =
                node.origin.group().into_iter().flat_map(|path| path.splitn(MAX_GROUP_DEPTH, '/'));
            let outermost = clusters.entry(role).or_default();
            path.fold(outermost, |cluster, name| cluster.groups.entry(name).or_default())
                .nodes
                .push(id);
        }
        clusters
    }

    fn write_cluster(
        &mut self,
        title: &str,
        cluster: &Cluster<'_>,
        role: Role,
    ) -> std::fmt::Result {
        let ([_, background, fill], unique) = (role.title_and_colors(), self.text.len());
        writeln!(self.text, "subgraph cluster_{unique} {{")?;
        let style =
            format!(r##"style="rounded,filled", color="#bbbbbb", fillcolor="{background}""##);
        writeln!(self.text, "graph [label={}, {style}]", quote_dot_string(title))?;
        for &id in &cluster.nodes {
            let (label, width) = (
                quote_dot_string(&self.format_label(id)),
                1 + usize::from(self.outputs.contains(&self.find_label_node(id))),
            );
            let n = self.prefix;
            writeln!(self.text, "{n}{id} [label={label}, fillcolor=\"{fill}\", penwidth={width}]")?;
        }
        cluster
            .groups
            .iter()
            .try_for_each(|(name, inner)| self.write_cluster(name, inner, role))?;
        writeln!(self.text, "}}")
    }

    fn find_label_node(&self, id: NodeId) -> NodeId {
        *self.label_nodes.get(&id).unwrap_or(&id)
    }

    fn format_label(&self, id: NodeId) -> String {
        let node = &self.store[id];
        let number = |&operand: &NodeId| {
            self.graph.expr(operand).as_splat().filter(|_| self.representative[&operand].is_none())
        };
        let numbers: Vec<_> = node.operands.iter().map(number).collect();
        let operands = numbers.iter().map(|number| number.map_or("□".into(), |x| x.to_string()));
        let operands: Vec<String> = operands.collect();
        let description = match (&node.op, infix_symbol(&node.op)) {
            (Op::Input(name) | Op::Parameter(name), _) => name.to_string(),
            (op, _) if numbers.iter().all(Option::is_none) => op.name().into(),
            (_, Some(symbol)) => operands.join(&format!(" {symbol} ")),
            (op, None) => format!("{}({})", op.name(), operands.join(", ")),
        };
        let name = self
            .names
            .get(&self.find_label_node(id))
            .map(|name| format!("{name} = "))
            .unwrap_or_default();
        let options = format_attributes(&node.op)
            .filter(|_| !matches!(node.op, Op::Input(_) | Op::Parameter(_)));
        let ty = (!node.op.has_multiple_results())
            .then(|| self.store[self.find_label_node(id)].ty().to_string());
        [name + &description].into_iter().chain(options).chain(ty).collect::<Vec<_>>().join("\n")
    }
}

/// Groups that nest deeper share one cluster.
const MAX_GROUP_DEPTH: usize = 16;

/// Escapes `text` as a DOT string. Graphviz interprets entities even in plain strings.
fn quote_dot_string(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        '\n' => r"\n".into(),
        '&' => "&amp;".into(),
        _ if c.is_control() => format!("\\{}", c.escape_default()),
        _ => c.into(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

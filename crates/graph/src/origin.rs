//! The source location of a node.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use rustc_hash::FxHashMap;

/// The call site in the user's program that created a node.
#[derive(Clone, Debug)]
#[doc(alias = "SourceLocation")]
pub struct Origin(pub(crate) Arc<CallSite>);

#[derive(Clone, Debug)]
pub(crate) struct CallSite {
    pub(crate) op: &'static str,
    pub(crate) location: &'static Location<'static>,
    pub(crate) group: Option<Arc<str>>,
    /// Whether a derivative rule created the node.
    pub(crate) is_gradient: bool,
}

impl Origin {
    /// Creates the origin of a node that is loaded from a file.
    #[doc(hidden)]
    #[track_caller]
    pub fn for_stored_op(group: Option<&str>) -> Self {
        let (location, group) = (Location::caller(), group.map(Arc::from));
        Self(Arc::new(CallSite { op: "stored op", location, group, is_gradient: false }))
    }

    /// Returns the name of the op that was called.
    pub fn op(&self) -> &'static str {
        self.0.op
    }

    /// Returns the file and line of the call.
    pub fn location(&self) -> &'static Location<'static> {
        self.0.location
    }

    /// Returns the [group](crate::Graph::group) in which the call was made.
    pub fn group(&self) -> Option<&str> {
        self.0.group.as_deref()
    }

    pub(crate) fn is_gradient(&self) -> bool {
        self.0.is_gradient
    }

    pub(crate) fn with_group(&self, group: Option<Arc<str>>) -> Self {
        Self(Arc::new(CallSite { group, ..*self.0 }))
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_gradient() {
            write!(f, "gradient of ")?;
        }
        write!(f, "{}", self.op())?;
        if let Some(group) = self.group() {
            write!(f, " in `{group}`")?;
        }
        write!(f, " at {}", self.location())
    }
}

/// Interns origins by the addresses of their parts, so that the nodes of a call site share one.
#[derive(Clone, Default)]
pub(crate) struct OriginTable(FxHashMap<([usize; 4], bool), Origin>);

impl OriginTable {
    pub(crate) fn intern_origin(&mut self, site: CallSite) -> Origin {
        let group = site.group.as_ref().map_or(0, |group| group.as_ptr().addr());
        let location = std::ptr::from_ref(site.location).addr();
        let key = ([site.op.as_ptr().addr(), site.op.len(), location, group], site.is_gradient);
        self.0.entry(key).or_insert_with(|| Origin(Arc::new(site))).clone()
    }
}

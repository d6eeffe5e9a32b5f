//! A doubly linked list whose links live in the metadata, never in the pages themselves.

use zerocopy::{FromBytes, IntoBytes, KnownLayout};

/// The null link. No region contains this frame, since a range's end is exclusive.
const NONE: u32 = u32::MAX;

#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout)]
#[repr(C)]
pub(super) struct Links {
    pub next: u32,
    pub previous: u32,
}

/// Where the links of a list's members are kept.
pub(super) trait Nodes {
    fn links(&mut self, frame: u32) -> &mut Links;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum End {
    Head,
    Tail,
}

#[derive(Clone, Copy)]
pub(super) struct List {
    head: u32,
    tail: u32,
    len: u32,
}

impl List {
    pub const EMPTY: Self = Self { head: NONE, tail: NONE, len: 0 };

    pub fn len(&self) -> u32 {
        self.len
    }

    #[inline]
    pub fn peek(&self, end: End) -> Option<u32> {
        (self.len > 0).then_some(if end == End::Head { self.head } else { self.tail })
    }

    pub fn push(&mut self, nodes: &mut impl Nodes, frame: u32, end: End) {
        let links = self.links_at(end);
        *nodes.links(frame) = links;
        self.attach(nodes, frame, links);
    }

    pub fn remove(&mut self, nodes: &mut impl Nodes, frame: u32) {
        let links = *nodes.links(frame);
        self.detach(nodes, links);
    }

    /// The links for a new node at `end`. This, `attach` and `detach` are for callers that have
    /// already looked up the node's metadata.
    #[inline(always)]
    pub fn links_at(&self, end: End) -> Links {
        match end {
            End::Head => Links { next: self.head, previous: NONE },
            End::Tail => Links { next: NONE, previous: self.tail },
        }
    }

    #[inline(always)]
    pub fn attach(&mut self, nodes: &mut impl Nodes, frame: u32, links: Links) {
        self.relink(nodes, links, frame, frame);
        self.len += 1;
    }

    #[inline(always)]
    pub fn detach(&mut self, nodes: &mut impl Nodes, links: Links) {
        self.relink(nodes, links, links.next, links.previous);
        self.len -= 1;
    }

    /// Sets the previous neighbour's `next` to `forward`, and the next neighbour's `previous` to
    /// `backward`. Where there is no neighbour, it sets the list's head or tail instead.
    #[inline(always)]
    fn relink(&mut self, nodes: &mut impl Nodes, neighbours: Links, forward: u32, backward: u32) {
        match neighbours.previous {
            NONE => self.head = forward,
            previous => nodes.links(previous).next = forward,
        }
        match neighbours.next {
            NONE => self.tail = backward,
            next => nodes.links(next).previous = backward,
        }
    }
}

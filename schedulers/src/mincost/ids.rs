//! Ids, and the tables that they index.

use std::marker::PhantomData;
use std::ops::{Index, IndexMut};

use super::{Cost, MAX_TASKS};

pub trait Id: Copy {
    fn at(index: usize) -> Self;
    fn index(self) -> usize;
}

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident),*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $name(pub(super) u32);

        impl Id for $name {
            fn at(index: usize) -> Self {
                Self(index as u32)
            }

            fn index(self) -> usize {
                self.0 as usize
            }
        }
    )*};
}

ids! {
    Vertex,
    Arc,
    /// One unit of supply, with an arc to each of its choices.
    Task,
    /// An arc, or the way back along it.
    Way
}

impl Arc {
    pub(super) fn way(self) -> Way {
        Way(self.0 * 2)
    }
}

impl Way {
    pub fn back(self) -> Self {
        Self(self.0 ^ 1)
    }
}

/// An id and a cost in one word. Large solves are bound by the memory that they read, and most of it is these.
#[derive(Clone, Copy, Debug, Default)]
pub struct Costed<I>(i64, PhantomData<I>);

impl<I: Id> Costed<I> {
    const ID_BITS: u32 = MAX_TASKS.ilog2();

    pub fn new(id: I, cost: Cost) -> Self {
        Self(cost << Self::ID_BITS | id.index() as i64, PhantomData)
    }

    pub fn id(self) -> I {
        I::at(self.0 as usize % MAX_TASKS)
    }

    pub fn cost(self) -> Cost {
        self.0 >> Self::ID_BITS
    }
}

#[derive(Debug)]
pub struct Table<I, T> {
    pub rows: Vec<T>,
    id: PhantomData<I>,
}

impl<I, T> Default for Table<I, T> {
    fn default() -> Self {
        Self { rows: Vec::new(), id: PhantomData }
    }
}

impl<I: Id, T> Table<I, T> {
    pub fn next_id(&self) -> I {
        I::at(self.rows.len())
    }

    /// Replaces a row, or adds the next.
    pub fn put(&mut self, id: I, row: T) {
        match self.rows.get_mut(id.index()) {
            Some(old) => *old = row,
            None => self.rows.push(row),
        }
    }
}

impl<I: Id, T> Index<I> for Table<I, T> {
    type Output = T;

    fn index(&self, id: I) -> &T {
        &self.rows[id.index()]
    }
}

impl<I: Id, T> IndexMut<I> for Table<I, T> {
    fn index_mut(&mut self, id: I) -> &mut T {
        &mut self.rows[id.index()]
    }
}

//! A radix heap. Most entries of a search are never taken out, so putting one in must be cheap.

const BUCKETS: usize = u64::BITS as usize;

/// Keys are below 2^63, and never below the last that was taken.
#[derive(Debug)]
pub struct RadixHeap<T> {
    /// By the highest bit in which a key differs from `floor`.
    buckets: [Vec<(u64, T)>; BUCKETS],
    filled: u64,
    floor: u64,
}

impl<T> Default for RadixHeap<T> {
    fn default() -> Self {
        Self { buckets: std::array::from_fn(|_| Vec::new()), filled: 0, floor: 0 }
    }
}

impl<T: Copy> RadixHeap<T> {
    pub fn floor(&self) -> u64 {
        self.floor
    }

    #[inline]
    pub fn push(&mut self, key: u64, item: T) {
        debug_assert!(key >= self.floor);
        let bucket = (u64::BITS - (key ^ self.floor).leading_zeros()) as usize;
        self.buckets[bucket].push((key, item));
        self.filled |= 1 << bucket;
    }

    pub fn pop_at_floor(&mut self) -> Option<T> {
        self.buckets[0].pop().map(|(_, item)| item)
    }

    /// Goes on to the least key above the floor, if there is one.
    pub fn raise_floor(&mut self) -> bool {
        self.filled &= !1;
        if self.filled == 0 {
            return false;
        }
        let lowest = self.filled.trailing_zeros() as usize;
        self.filled ^= 1 << lowest;
        let mut entries = std::mem::take(&mut self.buckets[lowest]);
        self.floor = entries.iter().fold(u64::MAX, |least, &(key, _)| least.min(key));
        entries.drain(..).for_each(|(key, item)| self.push(key, item));
        self.buckets[lowest] = entries;
        true
    }

    pub fn clear(&mut self) {
        while self.filled != 0 {
            self.buckets[self.filled.trailing_zeros() as usize].clear();
            self.filled &= self.filled - 1;
        }
        self.floor = 0;
    }
}

//! Memory aligned to cache lines, and its reuse from one operation to the next.

use std::collections::TryReserveError;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u8; 64]);

pub struct Buffer<T> {
    lines: Vec<Line>,
    len: usize,
    home: Option<Recycler>,
    item: PhantomData<T>,
}

/// A pool of buffers. Fresh memory costs a page fault every 4 KiB, which would rival the arithmetic done on it.
#[derive(Clone, Default)]
pub struct Recycler(Arc<Mutex<Vec<Vec<Line>>>>);

impl<T: Pod> Buffer<T> {
    pub fn zeroed(len: usize) -> Self {
        Self { lines: vec![Line::zeroed(); Self::lines(len)], len, home: None, item: PhantomData }
    }

    pub fn try_zeroed(len: usize) -> Result<Self, TryReserveError> {
        let mut lines = Vec::new();
        lines.try_reserve_exact(Self::lines(len))?;
        lines.resize(Self::lines(len), Line::zeroed());
        Ok(Self { lines, len, home: None, item: PhantomData })
    }

    fn lines(len: usize) -> usize {
        (len * size_of::<T>()).div_ceil(size_of::<Line>())
    }
}

impl Recycler {
    /// The contents are whatever was left there.
    pub fn take<T: Pod>(&self, len: usize) -> Buffer<T> {
        let wanted = Buffer::<T>::lines(len);
        let mut idle = self.0.lock();
        idle.sort_unstable_by_key(Vec::len);
        // The smallest that fits, or else the largest, grown.
        let index = idle.partition_point(|lines| lines.len() < wanted).min(idle.len().saturating_sub(1));
        let mut lines = if idle.is_empty() { Vec::new() } else { idle.swap_remove(index) };
        drop(idle);
        if lines.len() < wanted {
            lines = vec![Line::zeroed(); wanted];
        }
        Buffer { lines, len, home: Some(self.clone()), item: PhantomData }
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        if let Some(Recycler(idle)) = &self.home {
            idle.lock().push(std::mem::take(&mut self.lines));
        }
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&bytemuck::cast_slice::<_, u8>(&self.lines)[..self.len * size_of::<T>()])
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(
            &mut bytemuck::cast_slice_mut::<_, u8>(&mut self.lines)[..self.len * size_of::<T>()],
        )
    }
}

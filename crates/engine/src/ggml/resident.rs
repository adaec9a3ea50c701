//! Matrices that stay on the device: weights and caches.

use std::ops::Range;
use std::rc::Rc;

use bytemuck::Pod;
use whisper_rs_sys as sys;

use super::{Context, Device, Error, Type};

/// A matrix's memory lives as long as any clone, and every program that uses the matrix holds one.
#[derive(Clone)]
pub struct Resident(Rc<Allocation>);

struct Allocation {
    raw: *mut sys::ggml_tensor,
    buffer: sys::ggml_backend_buffer_t,
    rows: usize,
    row_bytes: usize,
    device: Device,
    _context: Context,
}

impl Resident {
    /// The rows hold arbitrary numbers until they are written or cleared, and are never used as indices.
    pub fn new(device: &Device, kind: Type, columns: usize, rows: usize) -> Result<Self, Error> {
        let row_bytes = kind.row_size(columns).expect("a row is whole blocks");
        let context = Context::new(1);
        let raw = context.matrix(kind, columns, rows);
        // SAFETY: both are valid, and the buffer is freed with the allocation.
        let buffer = unsafe { sys::ggml_backend_alloc_ctx_tensors(context.0, device.backend()) };
        if buffer.is_null() {
            return Err(Error::OutOfMemory);
        }
        let device = device.clone();
        Ok(Self(Rc::new(Allocation { raw, buffer, rows, row_bytes, device, _context: context })))
    }

    pub fn from_f32(device: &Device, columns: usize, values: &[f32]) -> Result<Self, Error> {
        let resident = Self::new(device, Type::F32, columns, values.len() / columns)?;
        resident.write(0, values);
        Ok(resident)
    }

    pub fn write<T: Pod>(&self, first_row: usize, values: &[T]) {
        assert!(first_row < self.0.rows);
        // SAFETY: the tensor has its memory.
        unsafe {
            self.0.device.upload(self.0.raw, first_row * self.0.row_bytes, bytemuck::cast_slice(values))
        }
    }

    pub fn read<T: Pod>(&self, rows: Range<usize>) -> Vec<T> {
        assert!(rows.start <= rows.end && rows.end <= self.0.rows);
        let mut values = vec![T::zeroed(); rows.len() * self.0.row_bytes / size_of::<T>()];
        let offset = rows.start * self.0.row_bytes;
        // SAFETY: the tensor has its memory, and the range is within it.
        unsafe { self.0.device.download(self.0.raw, offset, bytemuck::cast_slice_mut(&mut values)) };
        values
    }

    pub fn clear(&self, rows: Range<usize>) {
        assert!(rows.start <= rows.end && rows.end <= self.0.rows);
        let row_bytes = self.0.row_bytes;
        // SAFETY: the tensor has its memory, and the range is within it.
        unsafe {
            sys::ggml_backend_tensor_memset(self.0.raw, 0, rows.start * row_bytes, rows.len() * row_bytes)
        }
    }

    pub(super) fn raw_on(&self, device: &Device) -> *mut sys::ggml_tensor {
        assert!(self.0.device.shares_memory_with(device), "the matrix is on another device");
        self.0.raw
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: no program that uses the memory is left.
        unsafe { sys::ggml_backend_buffer_free(self.buffer) }
    }
}

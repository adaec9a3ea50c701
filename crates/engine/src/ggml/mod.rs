//! A small safe wrapper over whisper.cpp's tensor library. No other code holds ggml's pointers.
//!
//! A `Resident` owns its memory. A `Tensor` exists only while its `Program` is described, and cannot
//! reach another. Row indices are checked before they go to the device, since ggml trusts them.
//! ggml aborts the process on shapes that do not fit, so shapes never depend on unchecked input.

mod device;
mod graph;
mod log;
mod program;
mod replay;
mod resident;
mod tensor;
#[cfg(test)]
mod tests;

use whisper_rs_sys as sys;
use whisperq_model::Fault;

pub use device::Device;
pub use graph::{Graph, IndexInput, Input, Output};
pub use program::{Program, Results, Scratch, Workspace};
pub use replay::Replay;
pub use resident::Resident;
pub use tensor::{Indices, Tensor};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the device is out of memory")]
    OutOfMemory,
    #[error("the device cannot run the operation {0}")]
    Unsupported(String),
    #[error("the device failed with status {0}")]
    Failed(i32),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        match error {
            Error::OutOfMemory => Self::OutOfMemory,
            other => Self::Failed(other.to_string()),
        }
    }
}

/// An element type. Only valid ones can be made.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Type(sys::ggml_type);

impl Type {
    pub const F32: Self = Self(sys::ggml_type_GGML_TYPE_F32);
    pub const F16: Self = Self(sys::ggml_type_GGML_TYPE_F16);
    const I32: Self = Self(sys::ggml_type_GGML_TYPE_I32);

    /// The matrices' type, from the code in a model file's header.
    pub fn of_file(code: usize) -> Option<Self> {
        // SAFETY: the call aborts on unknown codes; these are f32, f16, and the plain and k quantisations.
        matches!(code, 0..=3 | 7..=14).then(|| Self(unsafe { sys::ggml_ftype_to_ggml_type(code as _) }))
    }

    pub fn id(self) -> usize {
        self.0 as usize
    }

    fn traits(self) -> &'static sys::ggml_type_traits {
        // SAFETY: an entry of a static table, at a valid index.
        unsafe { &*sys::ggml_get_type_traits(self.0) }
    }

    pub fn is_quantised(self) -> bool {
        self.traits().is_quantized
    }

    /// In bytes. `None` unless `values` fill whole blocks.
    pub fn row_size(self, values: usize) -> Option<usize> {
        let block = self.traits().blck_size as usize;
        values.is_multiple_of(block).then(|| values / block * self.traits().type_size)
    }

    pub fn to_f32(self, bytes: &[u8], out: &mut [f32]) {
        use half::slice::HalfFloatSliceExt;
        assert_eq!(self.row_size(out.len()), Some(bytes.len()));
        let Some(convert) = self.traits().to_float else {
            return bytemuck::cast_slice_mut(out).copy_from_slice(bytes);
        };
        // A model file's tensors start at any byte.
        let mut aligned = vec![0u32; bytes.len().div_ceil(4)];
        bytemuck::cast_slice_mut(&mut aligned)[..bytes.len()].copy_from_slice(bytes);
        if self == Self::F16 {
            // Unlike ggml's, this conversion uses the processor's instruction.
            return bytemuck::cast_slice::<_, half::f16>(&aligned)[..out.len()].convert_to_f32_slice(out);
        }
        // SAFETY: the input is aligned and, by the assertion, holds exactly `out.len()` values.
        unsafe { convert(aligned.as_ptr().cast(), out.as_mut_ptr(), out.len() as i64) }
    }
}

/// Holds descriptions of tensors, but not their data.
struct Context(*mut sys::ggml_context);

impl Context {
    /// Has room for `capacity` tensors and a graph of them.
    fn new(capacity: usize) -> Self {
        // SAFETY: plain calls; ggml aborts if it cannot allocate the descriptions.
        Self(unsafe {
            let mem_size =
                capacity * sys::ggml_tensor_overhead() + sys::ggml_graph_overhead_custom(capacity, false);
            sys::ggml_init(sys::ggml_init_params {
                mem_size,
                mem_buffer: std::ptr::null_mut(),
                no_alloc: true,
            })
        })
    }

    fn matrix(&self, kind: Type, columns: usize, rows: usize) -> *mut sys::ggml_tensor {
        assert!([columns, rows].iter().all(|size| (1..1 << 30).contains(size)));
        // SAFETY: the context is valid, and the size in bytes cannot overflow.
        unsafe { sys::ggml_new_tensor_2d(self.0, kind.0, columns as i64, rows as i64) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: whatever holds one of its tensors holds the context too.
        unsafe { sys::ggml_free(self.0) }
    }
}

/// # Safety
/// `text` must point to a C string.
unsafe fn read_c_string(text: *const std::ffi::c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { std::ffi::CStr::from_ptr(text) }.to_string_lossy().trim().to_owned()
}

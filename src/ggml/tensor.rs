//! Tensors and the operations that the model uses. A result belongs to the context of `self`.

use whisper_rs_sys as sys;

use super::{Context, Type};

#[derive(Clone)]
pub struct Tensor {
    raw: *mut sys::ggml_tensor,
    context: Context,
}

/// Describes an operation on `$tensor`.
macro_rules! operation {
    ($function:ident($tensor:expr $(, $argument:expr)*)) => {
        // SAFETY: it only describes, in a valid context that keeps its arguments alive.
        $tensor.context.own(unsafe { sys::$function($tensor.context.raw(), $tensor.raw $(, $argument)*) })
    };
}

impl Tensor {
    pub(super) fn new(raw: *mut sys::ggml_tensor, context: Context) -> Self {
        Self { raw, context }
    }

    pub(super) fn raw(&self) -> *mut sys::ggml_tensor {
        self.raw
    }

    pub(super) fn context(&self) -> &Context {
        &self.context
    }

    fn with(&self, other: &Self) -> *mut sys::ggml_tensor {
        self.context.adopt(other).raw
    }

    pub fn shape(&self) -> [usize; 4] {
        // SAFETY: the description lives as long as its context.
        unsafe { (*self.raw).ne.map(|size| size as usize) }
    }

    pub(super) fn bytes(&self) -> usize {
        // SAFETY: as in `shape`.
        unsafe { sys::ggml_nbytes(self.raw) }
    }

    /// Each row of `self` times each row of `matrix`.
    pub fn times(&self, matrix: &Self) -> Self {
        let matrix = self.context.adopt(matrix);
        operation!(ggml_mul_mat(matrix, self.raw))
    }

    pub fn add(&self, other: &Self) -> Self {
        operation!(ggml_add(self, self.with(other)))
    }

    pub fn mul(&self, other: &Self) -> Self {
        operation!(ggml_mul(self, self.with(other)))
    }

    pub fn norm(&self, epsilon: f32) -> Self {
        operation!(ggml_norm(self, epsilon))
    }

    pub fn gelu(&self) -> Self {
        operation!(ggml_gelu(self))
    }

    /// In place.
    pub fn clamp(&self, least: f32, most: f32) -> Self {
        operation!(ggml_clamp(self, least, most))
    }

    pub fn softmax(&self, scale: f32, mask: Option<&Self>) -> Self {
        operation!(ggml_soft_max_ext(
            self,
            mask.map_or(std::ptr::null_mut(), |mask| self.with(mask)),
            scale,
            0.0
        ))
    }

    pub fn argmax(&self) -> Self {
        operation!(ggml_argmax(self))
    }

    /// `self` is the queries. The result has heads and queries swapped.
    pub fn fused_attention(&self, keys: &Self, values: &Self, mask: &Self, scale: f32) -> Self {
        let result = operation!(ggml_flash_attn_ext(
            self,
            self.with(keys),
            self.with(values),
            self.with(mask),
            scale,
            0.0,
            0.0
        ));
        // SAFETY: sets a parameter of the operation just described.
        unsafe { sys::ggml_flash_attn_ext_set_prec(result.raw, sys::ggml_prec_GGML_PREC_F32) };
        result
    }

    pub fn get_rows(&self, indices: &Self) -> Self {
        operation!(ggml_get_rows(self, self.with(indices)))
    }

    /// In place.
    pub fn set_rows(&self, indices: &Self, rows: &Self) -> Self {
        operation!(ggml_set_rows(self, self.with(rows), self.with(indices)))
    }

    pub fn with_zero_row(&self) -> Self {
        operation!(ggml_pad(self, 0, 1, 0, 0))
    }

    pub fn repeat(&self, shape: [usize; 4]) -> Self {
        let [a, b, c, d] = shape.map(|size| size as i64);
        operation!(ggml_repeat_4d(self, a, b, c, d))
    }

    pub fn reshape(&self, shape: [usize; 4]) -> Self {
        let [a, b, c, d] = shape.map(|size| size as i64);
        operation!(ggml_reshape_4d(self, a, b, c, d))
    }

    /// `strides` are for the three outer dimensions; they and `offset` count elements.
    pub fn view(&self, shape: [usize; 4], strides: [usize; 3], offset: usize) -> Self {
        // SAFETY: as in `shape`.
        let size = unsafe { sys::ggml_element_size(self.raw) };
        let last: usize = shape[1..].iter().zip(strides).map(|(count, stride)| (count - 1) * stride).sum();
        assert!((offset + last + shape[0]) * size <= self.bytes());
        let [a, b, c, d] = shape.map(|size| size as i64);
        operation!(ggml_view_4d(
            self,
            a,
            b,
            c,
            d,
            strides[0] * size,
            strides[1] * size,
            strides[2] * size,
            offset * size
        ))
    }

    /// Some columns of a contiguous matrix.
    pub fn columns(&self, first: usize, count: usize) -> Self {
        let [width, rows, ..] = self.shape();
        self.view([count, rows, 1, 1], [width, width * rows, width * rows], first)
    }

    /// Swaps a dimension with the next.
    pub fn swap(&self, dimension: usize) -> Self {
        let mut order = [0, 1, 2, 3];
        order.swap(dimension, dimension + 1);
        operation!(ggml_permute(self, order[0], order[1], order[2], order[3]))
    }

    pub fn contiguous(&self) -> Self {
        operation!(ggml_cont(self))
    }

    /// The result is contiguous.
    pub fn cast(&self, kind: Type) -> Self {
        operation!(ggml_cast(self, kind.0))
    }
}

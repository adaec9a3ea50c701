//! Tensors and the operations that the model uses. Shapes have the innermost dimension first.

use std::ops::Range;

use whisper_rs_sys as sys;

use super::{Graph, Output, Type};

#[derive(Clone, Copy)]
pub struct Tensor<'g> {
    graph: Graph<'g>,
    raw: *mut sys::ggml_tensor,
}

/// Row numbers that are known to be below a bound.
#[derive(Clone, Copy)]
pub struct Indices<'g> {
    tensor: Tensor<'g>,
    bound: usize,
}

/// Describes an operation on `$tensor`.
macro_rules! operation {
    ($function:ident($tensor:expr $(, $argument:expr)*)) => {
        // SAFETY: the call only describes an operation. By their brand, the arguments live as long as the result.
        Tensor::new($tensor.graph, unsafe { sys::$function($tensor.graph.0.context.0, $tensor.raw $(, $argument)*) })
    };
}

impl<'g> Indices<'g> {
    pub(super) fn new(tensor: Tensor<'g>, bound: usize) -> Self {
        Self { tensor, bound }
    }

    /// The indices are read back as `u32`.
    pub fn output(self) -> Output {
        self.tensor.graph.output(self.tensor)
    }

    fn into_rows_of(self, matrix: Tensor<'g>) -> *mut sys::ggml_tensor {
        assert!(self.bound <= matrix.shape()[1], "the indices may pass the last row");
        self.tensor.raw
    }
}

impl<'g> Tensor<'g> {
    pub(super) fn new(graph: Graph<'g>, raw: *mut sys::ggml_tensor) -> Self {
        Self { graph, raw }
    }

    pub(super) fn raw(self) -> *mut sys::ggml_tensor {
        self.raw
    }

    pub fn shape(self) -> [usize; 4] {
        // SAFETY: the description lives as long as its graph.
        unsafe { (*self.raw).ne.map(|size| size as usize) }
    }

    pub fn kind(self) -> Type {
        // SAFETY: as in `shape`.
        Type(unsafe { (*self.raw).type_ })
    }

    /// For operations that assume contiguous input, which ggml checks only in a debug build.
    fn expect_contiguous(self) {
        // SAFETY: as in `shape`.
        assert!(unsafe { sys::ggml_is_contiguous(self.raw) });
    }

    /// Whether the device can run the operation that makes this tensor.
    pub fn is_supported(self) -> bool {
        // SAFETY: both are valid.
        unsafe { sys::ggml_backend_supports_op(self.graph.0.device.backend(), self.raw) }
    }

    /// Each row of `self` times each row of `matrix`, summed in f32.
    pub fn times(self, matrix: Self) -> Self {
        let product = operation!(ggml_mul_mat(matrix, self.raw));
        // SAFETY: sets a parameter of the operation just described.
        unsafe { sys::ggml_mul_mat_set_prec(product.raw, sys::ggml_prec_GGML_PREC_F32) };
        product
    }

    /// `times`, as a batch of two products with the same matrix. The rows must be even in number.
    pub fn times_in_halves(self, matrix: Self) -> Self {
        let [inputs, rows, ..] = self.shape();
        let [columns, outputs, ..] = matrix.shape();
        let twice = matrix.broadcast([columns, outputs, 2, 1]);
        self.reshape([inputs, rows / 2, 2, 1]).times(twice).reshape([outputs, rows, 1, 1])
    }

    pub fn add(self, other: Self) -> Self {
        let sum = operation!(ggml_add(self, other.raw));
        // SAFETY: sets a parameter that sums do not use. Where CUDA fuses a product with the sum after
        // it, it looks here for the product's precision.
        unsafe { (*sum.raw).op_params[0] = sys::ggml_prec_GGML_PREC_F32 as i32 };
        sum
    }

    /// The sum of any view and a contiguous `bias` that is repeated to its shape, as a contiguous tensor of `kind`.
    ///
    /// On CUDA this is one kernel, which rounds `bias` to `kind` first. ggml's copies and casts are far slower there.
    pub fn add_as(self, kind: Type, bias: Self) -> Self {
        if kind == Type::F16 && self.graph.is_cuda() {
            return bias.to_f16().broadcast(self.shape()).add(self);
        }
        // Metal's sum aborts on a view.
        let sum = if cfg!(feature = "metal") { self.contiguous() } else { self }.add(bias);
        if kind == Type::F16 { sum.to_f16() } else { sum }
    }

    /// Adds to each row the one of `table` that `indices` names for it.
    pub fn add_rows(self, table: Self, indices: Indices<'g>) -> Self {
        let indices = indices.into_rows_of(table);
        assert!([self.kind(), table.kind()] == [Type::F32; 2]);
        operation!(ggml_add_id(self, table.raw, indices))
    }

    pub fn mul(self, other: Self) -> Self {
        operation!(ggml_mul(self, other.raw))
    }

    pub fn norm(self, epsilon: f32) -> Self {
        operation!(ggml_norm(self, epsilon))
    }

    pub fn gelu(self) -> Self {
        self.expect_contiguous();
        operation!(ggml_gelu(self))
    }

    pub fn silu(self) -> Self {
        self.expect_contiguous();
        operation!(ggml_silu(self))
    }

    pub fn relu(self) -> Self {
        self.expect_contiguous();
        operation!(ggml_relu(self))
    }

    pub fn sigmoid(self) -> Self {
        self.expect_contiguous();
        operation!(ggml_sigmoid(self))
    }

    pub fn tanh(self) -> Self {
        self.expect_contiguous();
        operation!(ggml_tanh(self))
    }

    pub fn leaky_relu(self, slope: f32) -> Self {
        self.expect_contiguous();
        operation!(ggml_leaky_relu(self, slope, false))
    }

    pub fn abs(self) -> Self {
        self.expect_contiguous();
        operation!(ggml_abs(self))
    }

    pub fn sqrt(self) -> Self {
        self.expect_contiguous();
        operation!(ggml_sqrt(self))
    }

    pub fn scale(self, factor: f32) -> Self {
        self.expect_contiguous();
        operation!(ggml_scale(self, factor))
    }

    /// The highest of each `count` rows, column by column.
    pub fn max_of_rows(self, count: usize) -> Self {
        self.expect_contiguous();
        let count = count as i32;
        operation!(ggml_pool_2d(self, sys::ggml_op_pool_GGML_OP_POOL_MAX, 1, count, 1, count, 0.0, 0.0))
    }

    /// The patches of `[width, height, channels, images]` that `filter`, `[width, height, channels, outputs]`, covers. The
    /// result is `[a patch, width, height, images]`. Each pair is for the width and the height.
    pub fn patches(
        self,
        filter: Self,
        stride: [usize; 2],
        padding: [usize; 2],
        dilation: [usize; 2],
    ) -> Self {
        self.expect_contiguous();
        let [s, p, d] = [stride, padding, dilation].map(|pair| pair.map(|size| size as i32));
        operation!(ggml_im2col(filter, self.raw, s[0], s[1], p[0], p[1], d[0], d[1], true, Type::F32.0))
    }

    /// Each row's sum.
    pub fn sum_rows(self) -> Self {
        self.expect_contiguous();
        operation!(ggml_sum_rows(self))
    }

    /// A depthwise convolution of `[channels, width, height, images]` by `[channels, width, height]`, whose
    /// sizes are odd. Zeros lie beyond each image's edges.
    pub fn depthwise(self, filter: Self, stride: usize) -> Self {
        let [channels, width, ..] = self.shape();
        let [filters, across, down, _] = filter.shape();
        self.expect_contiguous();
        filter.expect_contiguous();
        // ggml tells that channels come last by the strides, which must all differ.
        assert!(channels == filters && channels > 1 && width > stride);
        assert!([self.kind(), filter.kind()] == [Type::F32; 2]);
        let image = operation!(ggml_permute(self, 2, 0, 1, 3));
        let filter = filter.reshape([1, channels, across, down]);
        let filter = operation!(ggml_permute(filter, 2, 3, 0, 1));
        let [stride, across, down] = [stride, across / 2, down / 2].map(|size| size as i32);
        let result =
            operation!(ggml_conv_2d_dw_direct(filter, image.raw, stride, stride, across, down, 1, 1));
        operation!(ggml_permute(result, 1, 2, 0, 3))
    }

    pub fn softmax(self, scale: f32, mask: Option<Self>) -> Self {
        let mask = mask.map_or(std::ptr::null_mut(), |mask| mask.raw);
        operation!(ggml_soft_max_ext(self, mask, scale, 0.0))
    }

    /// Clamps in place to ±10,000, and finds each row's highest column. Clamping removes NaN, for
    /// which ggml would give an index out of range.
    pub fn clamp_and_argmax(self) -> (Self, Indices<'g>) {
        self.expect_contiguous();
        let clamped = operation!(ggml_clamp(self, -1e4, 1e4));
        let best = operation!(ggml_argmax(clamped));
        // Computing it now keeps any later write in place from coming between the two.
        self.graph.compute(best);
        (clamped, Indices::new(best, self.shape()[0]))
    }

    /// Each row's value in the column that `columns` names for it.
    pub fn pick(self, columns: Indices<'g>) -> Self {
        let [width, rows, ..] = self.shape();
        let tensor = columns.tensor.reshape([1, rows, 1, 1]);
        self.reshape([1, width, rows, 1]).get_rows(Indices { tensor, ..columns })
    }

    /// `self` is the queries, and the rest is f16. The result has heads and queries swapped.
    pub fn fused_attention(self, keys: Self, values: Self, mask: Self, scale: f32) -> Self {
        // ggml checks none of these.
        assert!(keys.shape() == values.shape());
        assert!(mask.shape() == [keys.shape()[1], self.shape()[1], 1, self.shape()[3]]);
        assert!([self, keys, values, mask].map(Self::kind) == [Type::F32, Type::F16, Type::F16, Type::F16]);
        let result = operation!(ggml_flash_attn_ext(self, keys.raw, values.raw, mask.raw, scale, 0.0, 0.0));
        // SAFETY: sets a parameter of the operation just described.
        unsafe { sys::ggml_flash_attn_ext_set_prec(result.raw, sys::ggml_prec_GGML_PREC_F32) };
        result
    }

    /// The result is f32.
    pub fn get_rows(self, indices: Indices<'g>) -> Self {
        let indices = indices.into_rows_of(self);
        operation!(ggml_get_rows(self, indices))
    }

    /// Overwrites rows in place.
    pub fn set_rows(self, indices: Indices<'g>, rows: Self) -> Self {
        let indices = indices.into_rows_of(self);
        operation!(ggml_set_rows(self, rows.raw, indices))
    }

    /// Overwrites `self` in place.
    pub fn copy_from(self, source: Self) -> Self {
        operation!(ggml_cpy(source, self.raw))
    }

    /// The rows of `self` and then those of `other`.
    pub fn concat(self, other: Self) -> Self {
        self.join(other, 1)
    }

    pub fn join(self, other: Self, dimension: usize) -> Self {
        operation!(ggml_concat(self, other.raw, dimension as i32))
    }

    pub fn with_zero_row(self) -> Self {
        self.expect_contiguous();
        operation!(ggml_pad(self, 0, 1, 0, 0))
    }

    /// Adds no node if the shape is the same, because one would come between fused operations.
    pub fn reshape(self, shape: [usize; 4]) -> Self {
        let count = shape.into_iter().fold(1, usize::saturating_mul);
        assert!(count == self.shape().iter().product::<usize>());
        let [a, b, c, d] = shape.map(|size| size as i64);
        if shape == self.shape() { self } else { operation!(ggml_reshape_4d(self, a, b, c, d)) }
    }

    /// `strides` are for the three outer dimensions; they and `offset` count elements.
    pub fn view(self, shape: [usize; 4], strides: [usize; 3], offset: usize) -> Self {
        assert!(!self.kind().is_quantised() && !shape.contains(&0));
        // SAFETY: as in `shape`.
        let (size, bytes) = unsafe { (sys::ggml_element_size(self.raw), sys::ggml_nbytes(self.raw)) };
        let spans = shape[1..].iter().zip(strides).map(|(count, stride)| (count - 1).saturating_mul(stride));
        let end = spans.chain([offset, shape[0]]).fold(0, usize::saturating_add);
        assert!(end <= bytes / size, "the view passes the end");
        let [a, b, c, d] = shape.map(|size| size as i64);
        let [row, matrix, batch] = strides.map(|stride| stride * size);
        operation!(ggml_view_4d(self, a, b, c, d, row, matrix, batch, offset * size))
    }

    /// A view that repeats the outer dimensions of size 1.
    fn broadcast(self, shape: [usize; 4]) -> Self {
        self.expect_contiguous();
        let own = self.shape();
        assert!(own[0] == shape[0] && (1..4).all(|at| own[at] == shape[at] || own[at] == 1));
        let strides = [1, 2, 3].map(|at| if own[at] == shape[at] { own[..at].iter().product() } else { 0 });
        let view = self.view(own, strides, 0);
        // SAFETY: the view is new, and a dimension grows only where its stride is 0.
        unsafe { (*view.raw).ne = shape.map(|size| size as i64) };
        view
    }

    /// Some columns of a contiguous matrix.
    pub fn columns(self, columns: Range<usize>) -> Self {
        let [width, rows, ..] = self.shape();
        self.view([columns.len(), rows, 1, 1], [width, width * rows, width * rows], columns.start)
    }

    /// Some rows of a contiguous matrix.
    pub fn rows(self, rows: Range<usize>) -> Self {
        let width = self.shape()[0];
        let count = rows.len();
        self.view([width, count, 1, 1], [width, width * count, width * count], rows.start * width)
    }

    /// Swaps a dimension with the next. The result is a copy, because many operations assume contiguous rows.
    pub fn swap(self, dimension: usize) -> Self {
        let mut order = [0, 1, 2, 3];
        order.swap(dimension, dimension + 1);
        self.permute(order)
    }

    /// Moves each dimension to the place that `order` has for it, in a copy.
    pub fn permute(self, order: [i32; 4]) -> Self {
        operation!(ggml_permute(self, order[0], order[1], order[2], order[3])).contiguous()
    }

    pub fn contiguous(self) -> Self {
        operation!(ggml_cont(self))
    }

    /// The result is contiguous.
    pub fn to_f16(self) -> Self {
        operation!(ggml_cast(self, Type::F16.0))
    }
}

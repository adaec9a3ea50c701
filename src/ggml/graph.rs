//! Where tensors live, and how their operations are run.

use std::cell::{Cell, RefCell};
use std::ptr::null_mut;
use std::rc::Rc;

use bytemuck::Pod;
use whisper_rs_sys as sys;

use super::{Device, Error, Tensor, Type, owned};

/// Holds the descriptions of tensors, and after `allocate` their data.
#[derive(Clone)]
pub struct Context(Rc<Arena>);

struct Arena {
    raw: *mut sys::ggml_context,
    capacity: usize,
    device: Device,
    buffer: Cell<sys::ggml_backend_buffer_t>,
    /// Other contexts, whose tensors ours point to.
    uses: RefCell<Vec<Context>>,
}

impl Context {
    /// Has room for `capacity` tensors.
    pub fn new(device: &Device, capacity: usize) -> Self {
        // SAFETY: plain calls; ggml aborts if it cannot allocate the descriptions.
        let raw = unsafe {
            let mem_size =
                capacity * sys::ggml_tensor_overhead() + sys::ggml_graph_overhead_custom(capacity, false);
            sys::ggml_init(sys::ggml_init_params { mem_size, mem_buffer: null_mut(), no_alloc: true })
        };
        Self(Rc::new(Arena {
            raw,
            capacity,
            device: device.clone(),
            buffer: Cell::new(null_mut()),
            uses: RefCell::default(),
        }))
    }

    /// `shape` has the innermost dimension first, as everywhere in ggml.
    pub fn tensor(&self, kind: Type, shape: &[usize]) -> Tensor {
        let shape: Vec<i64> = shape.iter().map(|size| *size as i64).collect();
        // SAFETY: the context is valid and the rank is the length of `shape`.
        self.own(unsafe { sys::ggml_new_tensor(self.raw(), kind.0, shape.len() as i32, shape.as_ptr()) })
    }

    /// A tensor that is written before each run of a `Program`.
    pub fn input(&self, kind: Type, shape: &[usize]) -> Tensor {
        let tensor = self.tensor(kind, shape);
        // SAFETY: sets a flag on a valid tensor.
        unsafe { sys::ggml_set_input(tensor.raw()) };
        tensor
    }

    /// Lets operations on `tensor` be described in this context instead of its own.
    pub fn adopt(&self, tensor: &Tensor) -> Tensor {
        let mut uses = self.0.uses.borrow_mut();
        if ![self].into_iter().chain(uses.iter()).any(|context| context.raw() == tensor.context().raw()) {
            uses.push(tensor.context().clone());
        }
        self.own(tensor.raw())
    }

    /// Gives all its tensors memory on the device, for as long as it lives.
    pub fn allocate(&self) -> Result<(), Error> {
        assert!(self.0.buffer.get().is_null());
        // SAFETY: both are valid, and the buffer is freed with the context.
        let buffer = unsafe { sys::ggml_backend_alloc_ctx_tensors(self.raw(), self.0.device.backend()) };
        self.0.buffer.set(buffer);
        if buffer.is_null() { Err(Error::OutOfMemory) } else { Ok(()) }
    }

    /// For a tensor of this context, after `allocate`.
    pub fn write<T: Pod>(&self, tensor: &Tensor, values: &[T]) {
        assert!(!self.0.buffer.get().is_null());
        self.set(tensor, bytemuck::cast_slice(values));
    }

    /// Zeroes one index of the outermost dimension, of `parts`. For use as `write`.
    pub fn clear(&self, tensor: &Tensor, part: usize, parts: usize) {
        assert!(!self.0.buffer.get().is_null() && tensor.context().raw() == self.raw());
        let size = tensor.bytes() / parts;
        // SAFETY: the data lives as long as this context, and ggml checks the range.
        unsafe { sys::ggml_backend_tensor_memset(tensor.raw(), 0, part * size, size) }
    }

    fn set(&self, tensor: &Tensor, bytes: &[u8]) {
        assert!(tensor.context().raw() == self.raw() && tensor.bytes() == bytes.len());
        // SAFETY: the callers keep the tensor's data alive, and the sizes agree.
        unsafe { sys::ggml_backend_tensor_set(tensor.raw(), bytes.as_ptr().cast(), 0, bytes.len()) }
    }

    pub(super) fn raw(&self) -> *mut sys::ggml_context {
        self.0.raw
    }

    pub(super) fn own(&self, raw: *mut sys::ggml_tensor) -> Tensor {
        Tensor::new(raw, self.clone())
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: every tensor holds its context, so none is left. A null buffer is allowed.
        unsafe {
            sys::ggml_backend_buffer_free(self.buffer.get());
            sys::ggml_free(self.raw);
        }
    }
}

/// Device memory for a program's intermediate results, handed on from one program to the next.
pub struct Scratch(sys::ggml_gallocr_t, Device);

impl Scratch {
    pub fn new(device: &Device) -> Self {
        // SAFETY: the backend is valid, and is kept alive beside the allocator.
        Self(
            unsafe { sys::ggml_gallocr_new(sys::ggml_backend_get_default_buffer_type(device.backend())) },
            device.clone(),
        )
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // SAFETY: a program that uses the memory owns this.
        unsafe { sys::ggml_gallocr_free(self.0) }
    }
}

/// A graph with its memory, ready to run any number of times.
pub struct Program {
    context: Context,
    graph: *mut sys::ggml_cgraph,
    scratch: Scratch,
}

impl Program {
    /// Computes `effects` in order, and then `outputs`, which can be read after a run.
    pub fn new(
        context: &Context,
        effects: &[Tensor],
        outputs: &[&Tensor],
        scratch: Scratch,
    ) -> Result<Self, Error> {
        // SAFETY: the graph lies in the context, which keeps alive every tensor that it reaches.
        unsafe {
            let graph = sys::ggml_new_graph_custom(context.raw(), context.0.capacity, false);
            for output in outputs {
                sys::ggml_set_output(output.raw());
                if !(*output.raw()).view_src.is_null() {
                    sys::ggml_set_output((*output.raw()).view_src);
                }
            }
            for root in effects.iter().chain(outputs.iter().copied()) {
                sys::ggml_build_forward_expand(graph, context.adopt(root).raw());
            }
            let mut nodes = (0..sys::ggml_graph_n_nodes(graph))
                .map(|index| context.own(sys::ggml_graph_node(graph, index)));
            if let Some(node) = nodes.find(|node| !scratch.1.supports(node)) {
                return Err(Error::Unsupported(owned(sys::ggml_op_desc(node.raw()))));
            }
            if !sys::ggml_gallocr_alloc_graph(scratch.0, graph) {
                return Err(Error::OutOfMemory);
            }
            Ok(Self { context: context.clone(), graph, scratch })
        }
    }

    /// A run may overwrite its inputs, so all are written anew before each.
    pub fn write<T: Pod>(&self, input: &Tensor, values: &[T]) {
        self.context.set(input, bytemuck::cast_slice(values));
    }

    pub fn run(&self) -> Result<(), Error> {
        // SAFETY: the graph and its memory are ours.
        match unsafe { sys::ggml_backend_graph_compute(self.scratch.1.backend(), self.graph) } {
            sys::ggml_status_GGML_STATUS_SUCCESS => Ok(()),
            sys::ggml_status_GGML_STATUS_ALLOC_FAILED => Err(Error::OutOfMemory),
            status => Err(Error::Failed(status)),
        }
    }

    pub fn read<T: Pod>(&self, output: &Tensor, range: std::ops::Range<usize>) -> Vec<T> {
        assert!(output.context().raw() == self.context.raw());
        let mut values = vec![T::zeroed(); range.len()];
        let (offset, size) = (range.start * size_of::<T>(), range.len() * size_of::<T>());
        // SAFETY: the data is in our scratch memory, ggml checks the range, and `values` fits it.
        unsafe { sys::ggml_backend_tensor_get(output.raw(), values.as_mut_ptr().cast(), offset, size) };
        values
    }

    pub fn into_scratch(self) -> Scratch {
        self.scratch
    }
}

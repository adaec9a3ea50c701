//! A graph while it is described, and the handles to its inputs and outputs that outlast that.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering};

use whisper_rs_sys as sys;

use super::{Context, Device, Indices, Resident, Tensor, Type};

/// `'g` is a brand: it is invariant and `Program::build` makes a new one each time, so tensors of two
/// graphs have different types, and none can leave the closure that describes its graph.
#[derive(Clone, Copy)]
pub struct Graph<'g>(pub(super) &'g Description, pub(super) PhantomData<Cell<&'g ()>>);

pub(super) struct Description {
    id: u64,
    pub context: Context,
    pub graph: *mut sys::ggml_cgraph,
    pub device: Device,
    pub inputs: RefCell<Vec<*mut sys::ggml_tensor>>,
    pub outputs: RefCell<Vec<*mut sys::ggml_tensor>>,
    residents: RefCell<Vec<Resident>>,
}

/// An entry in one program's inputs or outputs. Any other program refuses it.
#[derive(Clone, Copy)]
pub(super) struct Handle {
    program: u64,
    index: usize,
}

#[derive(Clone, Copy)]
pub struct Input(pub(super) Handle);

/// An input of row numbers, with the bound that they must be below.
#[derive(Clone, Copy)]
pub struct IndexInput(pub(super) Handle, pub(super) usize);

#[derive(Clone, Copy)]
pub struct Output(pub(super) Handle);

impl Description {
    pub fn new(device: &Device, capacity: usize) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let context = Context::new(capacity);
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            // SAFETY: the context was sized for this graph, and outlives it.
            graph: unsafe { sys::ggml_new_graph_custom(context.0, capacity, false) },
            context,
            device: device.clone(),
            inputs: RefCell::default(),
            outputs: RefCell::default(),
            residents: RefCell::default(),
        }
    }

    pub fn index(&self, handle: Handle) -> usize {
        assert_eq!(handle.program, self.id, "the handle is another program's");
        handle.index
    }

    fn register(&self, list: &RefCell<Vec<*mut sys::ggml_tensor>>, raw: *mut sys::ggml_tensor) -> Handle {
        let mut list = list.borrow_mut();
        list.push(raw);
        Handle { program: self.id, index: list.len() - 1 }
    }
}

impl<'g> Graph<'g> {
    pub fn is_cuda(self) -> bool {
        self.0.device.is_cuda()
    }

    pub fn is_gpu(self) -> bool {
        self.0.device.is_gpu()
    }

    pub fn resident(self, resident: &Resident) -> Tensor<'g> {
        self.0.residents.borrow_mut().push(resident.clone());
        Tensor::new(self, resident.raw_on(&self.0.device))
    }

    /// A matrix of f32 that is written before each run.
    pub fn input(self, columns: usize, rows: usize) -> (Input, Tensor<'g>) {
        let (handle, tensor) = self.new_input(Type::F32, columns, rows);
        (Input(handle), tensor)
    }

    /// `count` row numbers below `bound`, which are written before each run.
    pub fn indices(self, count: usize, bound: usize) -> (IndexInput, Indices<'g>) {
        assert!(i32::try_from(bound).is_ok());
        let (handle, tensor) = self.new_input(Type::I32, count, 1);
        (IndexInput(handle, bound), Indices::new(tensor, bound))
    }

    fn new_input(self, kind: Type, columns: usize, rows: usize) -> (Handle, Tensor<'g>) {
        let raw = self.0.context.matrix(kind, columns, rows);
        // SAFETY: sets a flag on a valid tensor.
        unsafe { sys::ggml_set_input(raw) };
        (self.0.register(&self.0.inputs, raw), Tensor::new(self, raw))
    }

    /// Adds `tensor` to the graph, after everything added before.
    pub fn compute(self, tensor: Tensor<'g>) {
        // SAFETY: by its brand, the tensor and all that it reaches are kept alive by this description.
        unsafe { sys::ggml_build_forward_expand(self.0.graph, tensor.raw()) }
    }

    /// As `compute`, and the result can be read after a run.
    pub fn output(self, tensor: Tensor<'g>) -> Output {
        let raw = tensor.raw();
        // SAFETY: reads and sets flags of valid tensors.
        unsafe {
            sys::ggml_set_output(raw);
            if !(*raw).view_src.is_null() {
                sys::ggml_set_output((*raw).view_src);
            }
        }
        self.compute(tensor);
        Output(self.0.register(&self.0.outputs, raw))
    }
}

//! A graph with its memory, and running it.

use std::marker::PhantomData;
use std::ops::Range;
use std::time::Instant;

use bytemuck::Pod;
use whisper_rs_sys as sys;

use super::graph::Description;
use super::{Device, Error, Graph, IndexInput, Input, Output, read_c_string};

/// Device memory for a program's intermediate results, handed on from one program to the next.
pub struct Scratch(sys::ggml_gallocr_t, Device);

impl Scratch {
    pub fn new(device: &Device) -> Self {
        // SAFETY: the backend is valid, and is kept alive beside the allocator.
        let allocator =
            unsafe { sys::ggml_gallocr_new(sys::ggml_backend_get_default_buffer_type(device.backend())) };
        Self(allocator, device.clone())
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // SAFETY: a program that uses the memory owns this.
        unsafe { sys::ggml_gallocr_free(self.0) }
    }
}

/// Holds the latest program, and hands its scratch memory on to the next.
pub struct Workspace {
    device: Device,
    program: Option<Program>,
}

impl Workspace {
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), program: None }
    }

    /// Replaces the program with one from `Program::build`. The memory is freed if that fails.
    pub fn build<T>(
        &mut self,
        capacity: usize,
        describe: impl for<'g> FnOnce(Graph<'g>) -> T,
    ) -> Result<(&mut Program, T), Error> {
        let scratch = self.program.take().map_or_else(|| Scratch::new(&self.device), Program::into_scratch);
        let (program, handles) = Program::build(scratch, capacity, describe)?;
        Ok((self.program.insert(program), handles))
    }

    pub fn program(&self) -> Option<&Program> {
        self.program.as_ref()
    }

    pub fn program_mut(&mut self) -> Option<&mut Program> {
        self.program.as_mut()
    }
}

/// Ready to run any number of times, on the stream that its scratch memory was made for.
pub struct Program {
    description: Description,
    scratch: Scratch,
    /// Whether each input has been written. A run may overwrite inputs, so all are written again before each run.
    written: Vec<bool>,
}

/// A run's outputs, until the program is written to, run or taken apart.
pub struct Results<'a>(&'a Program);

impl Program {
    /// `describe` may make up to `capacity` tensors, and returns the handles that it wants to keep.
    pub fn build<T>(
        scratch: Scratch,
        capacity: usize,
        describe: impl for<'g> FnOnce(Graph<'g>) -> T,
    ) -> Result<(Self, T), Error> {
        let description = Description::new(&scratch.1, capacity);
        let handles = describe(Graph(&description, PhantomData));
        let written = vec![false; description.inputs.borrow().len()];
        let program = Self { description, scratch, written };
        let graph = program.description.graph;
        let Scratch(allocator, device) = &program.scratch;
        // SAFETY: the description keeps alive every tensor that the graph reaches.
        unsafe {
            let supported = |node: &sys::ggml_tensor| sys::ggml_backend_supports_op(device.backend(), node);
            if let Some(node) = program.nodes().find(|node| !supported(node)) {
                return Err(Error::Unsupported(read_c_string(sys::ggml_op_desc(node))));
            }
            // Unless told to plan anew, ggml reuses the plan of any earlier graph with as many nodes.
            if !sys::ggml_gallocr_reserve(*allocator, graph)
                || !sys::ggml_gallocr_alloc_graph(*allocator, graph)
            {
                return Err(Error::OutOfMemory);
            }
        }
        Ok((program, handles))
    }

    /// `parts`, end to end, are all of the input's values.
    pub fn write<'a>(&mut self, input: Input, parts: impl IntoIterator<Item = &'a [f32]>) {
        self.upload(self.description.index(input.0), parts.into_iter().map(bytemuck::cast_slice));
    }

    pub fn write_indices(&mut self, input: IndexInput, indices: impl IntoIterator<Item = usize>) {
        let checked = |index: usize| {
            assert!(index < input.1, "the row {index} is out of bounds");
            index as i32
        };
        let indices: Vec<i32> = indices.into_iter().map(checked).collect();
        self.upload(self.description.index(input.0), [bytemuck::cast_slice(&indices)]);
    }

    fn upload<'a>(&mut self, index: usize, parts: impl IntoIterator<Item = &'a [u8]>) {
        let raw = self.description.inputs.borrow()[index];
        let mut offset = 0;
        // SAFETY: the input has memory in our scratch, unless nothing that is computed depends on it.
        unsafe {
            for part in parts {
                if !(*raw).data.is_null() {
                    self.scratch.1.upload(raw, offset, part);
                }
                offset += part.len();
            }
            assert_eq!(offset, sys::ggml_nbytes(raw), "an input is written whole");
        }
        self.written[index] = true;
    }

    pub fn run(&mut self) -> Result<Results<'_>, Error> {
        assert!(self.written.iter().all(|written| *written), "an input was not written");
        self.written.fill(false);
        let began = Instant::now();
        // SAFETY: the graph and its memory are ours, and all its indices have been checked.
        let status =
            unsafe { sys::ggml_backend_graph_compute(self.scratch.1.backend(), self.description.graph) };
        self.scratch.1.record(|usage| usage.computing += began.elapsed());
        match status {
            sys::ggml_status_GGML_STATUS_SUCCESS => Ok(Results(self)),
            sys::ggml_status_GGML_STATUS_ALLOC_FAILED => Err(Error::OutOfMemory),
            status => Err(Error::Failed(status)),
        }
    }

    /// The nodes that do work, which views do not.
    pub fn operations(&self) -> usize {
        const VIEWS: [sys::ggml_op; 4] = [
            sys::ggml_op_GGML_OP_VIEW,
            sys::ggml_op_GGML_OP_RESHAPE,
            sys::ggml_op_GGML_OP_PERMUTE,
            sys::ggml_op_GGML_OP_TRANSPOSE,
        ];
        self.nodes().filter(|node| !VIEWS.contains(&node.op)).count()
    }

    fn nodes(&self) -> impl Iterator<Item = &sys::ggml_tensor> {
        let graph = self.description.graph;
        // SAFETY: the nodes live as long as the description, and change only while it is built or run.
        unsafe { (0..sys::ggml_graph_n_nodes(graph)).map(move |index| &*sys::ggml_graph_node(graph, index)) }
    }

    /// Consumes the program, so no tensor that points into the memory survives.
    pub fn into_scratch(self) -> Scratch {
        self.scratch
    }
}

impl Results<'_> {
    pub fn read<T: Pod>(&self, output: Output, range: Range<usize>) -> Vec<T> {
        let mut values = vec![T::zeroed(); range.len()];
        self.read_into(output, range.start, &mut values);
        values
    }

    pub fn read_into<T: Pod>(&self, output: Output, first: usize, values: &mut [T]) {
        let description = &self.0.description;
        let raw = description.outputs.borrow()[description.index(output.0)];
        let offset = first.saturating_mul(size_of::<T>());
        let size = size_of_val(values);
        // SAFETY: the output has been computed in our scratch memory, and the range is within it.
        unsafe {
            assert!(offset.saturating_add(size) <= sys::ggml_nbytes(raw));
            description.device.download(raw, offset, bytemuck::cast_slice_mut(values));
        }
    }
}

#[cfg(test)]
mod test_support {
    use super::*;

    impl Program {
        /// By ggml's rule for CUDA graphs: no sum may have a second term of several rows.
        pub fn is_capturable(&self) -> bool {
            // SAFETY: a sum has two terms, which live as long as the description.
            self.nodes()
                .all(|node| node.op != sys::ggml_op_GGML_OP_ADD || unsafe { (*node.src[1]).ne[1] } == 1)
        }

        /// By ggml's rule for CUDA: the pairs of sums that run as one kernel.
        pub fn fused_sums(&self) -> usize {
            let fuse = |(first, second): &(&sys::ggml_tensor, &sys::ggml_tensor)| {
                // SAFETY: as in `is_capturable`.
                let layout = |sum: &sys::ggml_tensor| unsafe { ((*sum.src[1]).ne, (*sum.src[1]).nb) };
                [first.op, second.op] == [sys::ggml_op_GGML_OP_ADD; 2]
                    && std::ptr::eq(second.src[0], *first)
                    && layout(first) == layout(second)
            };
            self.nodes().zip(self.nodes().skip(1)).filter(fuse).count()
        }
    }
}

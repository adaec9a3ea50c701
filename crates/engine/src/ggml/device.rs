//! A ggml back end and its device.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, ensure};
use whisper_rs_sys as sys;

use super::read_c_string;

/// The CPU or one GPU, ready to compute.
#[derive(Clone)]
pub struct Device(Rc<Handles>);

struct Handles {
    device: sys::ggml_backend_dev_t,
    backend: sys::ggml_backend_t,
    is_gpu: bool,
    is_cuda: bool,
    pads: bool,
    threads: usize,
    usage: Rc<Cell<Usage>>,
}

/// Totals over all of a device's streams.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub uploaded_bytes: usize,
    pub downloaded_bytes: usize,
    /// From launching each graph until it is done.
    pub computing: Duration,
}

impl Device {
    /// Opens the GPU that whisper.cpp would take, or else the CPU. `gpu` can demand or forbid a GPU.
    /// ggml crashes on a processor that it was not compiled for, so callers of this and of `find_gpu` check that first.
    pub fn open(gpu: Option<bool>, threads: usize) -> Result<Self> {
        let found = first_gpu().filter(|_| gpu != Some(false));
        ensure!(
            found.is_some() || gpu != Some(true),
            "engine.device is \"gpu\", but this build finds none; it needs the Cargo feature cuda, vulkan or metal, and a driver"
        );
        // SAFETY: the registry's devices live as long as the process, and nulls are checked.
        unsafe {
            let cpu =
                || sys::ggml_backend_dev_by_type(sys::ggml_backend_dev_type_GGML_BACKEND_DEVICE_TYPE_CPU);
            let device = found.unwrap_or_else(cpu);
            ensure!(!device.is_null(), "ggml has no CPU device");
            Self::with_stream(device, found.is_some(), threads, Rc::default())
        }
    }

    /// The description of the GPU that `open` would take. This makes no context on it.
    pub fn find_gpu(gpu: Option<bool>) -> Option<String> {
        // SAFETY: the device is the registry's.
        first_gpu().filter(|_| gpu != Some(false)).map(|device| unsafe { describe(device) })
    }

    /// The same device with a queue of its own. On CUDA that has its own captured graph.
    pub fn new_stream(&self) -> Result<Self> {
        // SAFETY: the device is valid.
        unsafe { Self::with_stream(self.0.device, self.0.is_gpu, self.0.threads, self.0.usage.clone()) }
    }

    /// # Safety
    /// `device` must come from ggml's registry, and be its CPU unless `is_gpu`.
    unsafe fn with_stream(
        device: sys::ggml_backend_dev_t,
        is_gpu: bool,
        threads: usize,
        usage: Rc<Cell<Usage>>,
    ) -> Result<Self> {
        // SAFETY: the caller's promise, and the null is checked.
        unsafe {
            let backend = sys::ggml_backend_dev_init(device, std::ptr::null());
            let name = read_c_string(sys::ggml_backend_dev_name(device));
            ensure!(!backend.is_null(), "cannot open the device {name}");
            if !is_gpu {
                sys::ggml_backend_cpu_set_n_threads(backend, threads as i32);
            }
            let is_cuda = name.starts_with("CUDA");
            Ok(Self(Rc::new(Handles { device, backend, is_gpu, is_cuda, pads: is_gpu, threads, usage })))
        }
    }

    /// The same device, given the large passes and rounded shapes that a GPU gets. No clone of it may exist yet.
    pub fn with_padding(mut self) -> Self {
        Rc::get_mut(&mut self.0).expect("the device is new").pads = true;
        self
    }

    /// Whether windows are padded into large passes, and shapes rounded so that a step's graph lasts.
    pub fn pads(&self) -> bool {
        self.0.pads
    }

    pub fn is_cuda(&self) -> bool {
        self.0.is_cuda
    }

    pub fn is_gpu(&self) -> bool {
        self.0.is_gpu
    }

    pub fn description(&self) -> String {
        // SAFETY: the device is valid.
        unsafe { describe(self.0.device) }
    }

    /// In bytes. The CPU reports all of the machine's memory.
    pub fn free_memory(&self) -> usize {
        let mut free = 0;
        let mut total = 0;
        // SAFETY: the device is valid and the two results are ours.
        unsafe { sys::ggml_backend_dev_memory(self.0.device, &mut free, &mut total) };
        free
    }

    /// In bytes. No tensor can be larger.
    pub fn largest_buffer(&self) -> usize {
        // SAFETY: the backend is valid.
        unsafe { sys::ggml_backend_get_max_size(self.0.backend) }
    }

    pub fn usage(&self) -> Usage {
        self.0.usage.get()
    }

    pub(super) fn record(&self, add: impl FnOnce(&mut Usage)) {
        let mut usage = self.usage();
        add(&mut usage);
        self.0.usage.set(usage);
    }

    pub(super) fn shares_memory_with(&self, other: &Self) -> bool {
        self.0.device == other.0.device
    }

    /// # Safety
    /// `tensor` must have memory on this device. ggml checks the range, but not for overflow.
    pub(super) unsafe fn upload(&self, tensor: *mut sys::ggml_tensor, offset: usize, bytes: &[u8]) {
        assert!(offset.checked_add(bytes.len()).is_some());
        // SAFETY: the caller's promise.
        unsafe { sys::ggml_backend_tensor_set(tensor, bytes.as_ptr().cast(), offset, bytes.len()) };
        self.record(|usage| usage.uploaded_bytes += bytes.len());
    }

    /// # Safety
    /// `tensor` must have memory on this device, and the range must be within it.
    pub(super) unsafe fn download(&self, tensor: *mut sys::ggml_tensor, offset: usize, bytes: &mut [u8]) {
        // SAFETY: the caller's promise.
        unsafe { sys::ggml_backend_tensor_get(tensor, bytes.as_mut_ptr().cast(), offset, bytes.len()) };
        self.record(|usage| usage.downloaded_bytes += bytes.len());
    }

    pub(super) fn backend(&self) -> sys::ggml_backend_t {
        self.0.backend
    }
}

fn first_gpu() -> Option<sys::ggml_backend_dev_t> {
    const GPUS: [sys::ggml_backend_dev_type; 2] = [
        sys::ggml_backend_dev_type_GGML_BACKEND_DEVICE_TYPE_GPU,
        sys::ggml_backend_dev_type_GGML_BACKEND_DEVICE_TYPE_IGPU,
    ];
    // Making the registry already logs.
    super::log::install();
    // SAFETY: the indices are the registry's, and its devices live as long as the process.
    unsafe {
        let mut devices = (0..sys::ggml_backend_dev_count()).map(|index| sys::ggml_backend_dev_get(index));
        devices.find(|device| GPUS.contains(&sys::ggml_backend_dev_type(*device)))
    }
}

/// # Safety
/// `device` must come from ggml's registry.
unsafe fn describe(device: sys::ggml_backend_dev_t) -> String {
    // SAFETY: the caller's promise, and both calls return the device's own C strings.
    unsafe {
        let name = read_c_string(sys::ggml_backend_dev_name(device));
        format!("{name}: {}", read_c_string(sys::ggml_backend_dev_description(device)))
    }
}

impl Drop for Handles {
    fn drop(&mut self) {
        // SAFETY: whatever uses the backend holds these handles.
        unsafe { sys::ggml_backend_free(self.backend) }
    }
}

#[cfg(test)]
mod test_support {
    use super::*;

    impl Device {
        /// The CPU, given the shapes and products that CUDA would get.
        pub fn posing_as_cuda() -> Self {
            let mut device = Self::open(Some(false), 1).unwrap().with_padding();
            Rc::get_mut(&mut device.0).unwrap().is_cuda = true;
            device
        }
    }
}

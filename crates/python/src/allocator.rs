//! Takes large blocks straight from the system, as a worker has glibc do.
//!
//! In glibc's heaps, audio of all lengths leaves holes that are never given back. The worker's cure is a setting for the whole
//! process, which a library must leave alone: NumPy's arrays would pay for it. This allocator serves only the extension.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr::null_mut;

const LARGE_BYTES: usize = 128 << 10;
/// No system has smaller pages.
const PAGE_BYTES: usize = 4096;

struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

fn is_mapped(size: usize, layout: Layout) -> bool {
    size >= LARGE_BYTES && layout.align() <= PAGE_BYTES
}

fn or_null(mapping: *mut libc::c_void) -> *mut u8 {
    if mapping == libc::MAP_FAILED { null_mut() } else { mapping.cast() }
}

fn map(size: usize) -> *mut u8 {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: a new anonymous mapping, at an address that the system chooses.
    or_null(unsafe { libc::mmap(null_mut(), size, access, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0) })
}

// SAFETY: a block's layout alone says whether it is a mapping, so each goes back to where it came from. Mappings begin at a
// page and are zeroed. All else is passed on to the system's allocator with the caller's own promises.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if is_mapped(layout.size(), layout) { map(layout.size()) } else { unsafe { System.alloc(layout) } }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        if is_mapped(layout.size(), layout) {
            map(layout.size())
        } else {
            unsafe { System.alloc_zeroed(layout) }
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if is_mapped(layout.size(), layout) {
            unsafe { libc::munmap(block.cast(), layout.size()) };
        } else {
            unsafe { System.dealloc(block, layout) }
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        unsafe {
            match (is_mapped(layout.size(), layout), is_mapped(size, layout)) {
                (false, false) => System.realloc(block, layout, size),
                (true, true) => {
                    or_null(libc::mremap(block.cast(), layout.size(), size, libc::MREMAP_MAYMOVE))
                }
                _ => {
                    let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
                    if !moved.is_null() {
                        moved.copy_from_nonoverlapping(block, size.min(layout.size()));
                        self.dealloc(block, layout);
                    }
                    moved
                }
            }
        }
    }
}

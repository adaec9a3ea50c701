//! A convolution over time and frequency bins, before a back end stores it its own way.

pub struct Convolution {
    pub taps: Taps,
    /// By output, tap in time, tap in bins and input channel.
    pub weights: Vec<f32>,
    pub bias: Vec<f32>,
}

/// Each pair is for time and for bins.
#[derive(Clone, Copy)]
pub struct Taps {
    pub size: [usize; 2],
    pub stride: [usize; 2],
    /// In time.
    pub dilation: usize,
    /// Zeros lie beyond the edges, so that each input is the middle of a patch.
    pub pads: bool,
}

impl Taps {
    /// A linear layer's.
    pub const ONE: Self = Self { size: [1, 1], stride: [1, 1], dilation: 1, pads: false };

    /// From the first tap to the last.
    fn reach(self) -> [usize; 2] {
        [(self.size[0] - 1) * self.dilation, self.size[1] - 1]
    }

    /// On each side.
    pub fn padding(self) -> [usize; 2] {
        self.reach().map(|reach| if self.pads { reach / 2 } else { 0 })
    }

    pub fn output_size(self, input: [usize; 2]) -> [usize; 2] {
        [0, 1].map(|axis| {
            (input[axis] + 2 * self.padding()[axis] - self.reach()[axis] - 1) / self.stride[axis] + 1
        })
    }
}
